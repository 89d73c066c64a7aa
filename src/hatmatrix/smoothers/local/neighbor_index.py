"""A nearest-neighbour index that extends each search until it includes every tie."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from hatmatrix.engine.design_block import iter_batch_indices
from hatmatrix.engine.primitives.neighbors import BruteForceSearch, TreeSearch, argsort_spatially
from hatmatrix.engine.sampling import hash_to_uniform
from hatmatrix.errors import LimitError
from hatmatrix.smoothers.feature_scaler import FeatureScaler, argsort_rows
from hatmatrix.smoothers.in_memory import TrainingArrays, map_tasks

MAX_BRUTE_FORCE_POINTS = 250_000
# In more dimensions a tree visits most points anyway.
_MAX_TREE_REGRESSORS = 10


class Neighborhoods(NamedTuple):
    """For some queries, points in order of distance, and the cumulative count of their rows."""

    queries: np.ndarray
    distances: np.ndarray
    indices: np.ndarray
    row_counts: np.ndarray

    def get_radius(self, k: int) -> np.ndarray:
        """Return the distance of the k-th nearest row, or of the last if there are fewer."""
        rank = np.count_nonzero(self.row_counts[:, : min(k, self.indices.shape[1]) - 1] < k, axis=1)
        return self.distances[np.arange(len(rank)), rank]


class NeighborIndex:
    """The distinct training points, each with the sums of w and of w y over its rows."""

    def __init__(self, arrays: TrainingArrays, tolerance: float) -> None:
        self.tolerance, order = tolerance, argsort_rows(arrays.points)
        points = arrays.points[order]
        is_first = np.append(True, (points[1:] != points[:-1]).any(axis=1))
        self.points, self.size = points[is_first], int(is_first.sum())
        self.row_points = np.empty(arrays.n, np.intp)
        self.row_points[order] = is_first.cumsum() - 1
        many_levels = points.shape[1] > 4 * _MAX_TREE_REGRESSORS and self.size <= 20_000
        self._uses_tree = len(arrays.scaler.regressors) <= _MAX_TREE_REGRESSORS and not many_levels
        if self._uses_tree:
            order = argsort_spatially(_make_sort_coordinates(self.points, arrays.scaler))
            self.points, self.row_points = self.points[order], order.argsort()[self.row_points]
        elif self.size > MAX_BRUTE_FORCE_POINTS:
            raise LimitError(
                f"with over {_MAX_TREE_REGRESSORS} regressors KNN compares every pair of rows, and "
                f"{self.size:,} distinct rows exceed its limit of {MAX_BRUTE_FORCE_POINTS:,}. Fit "
                "a sample, drop regressors, or use Forest."
            )
        self._search = (TreeSearch if self._uses_tree else BruteForceSearch)(self.points)
        self._row_counts = np.bincount(self.row_points) if self.size < arrays.n else None
        self.weight_sums = np.bincount(self.row_points, arrays.weights)
        self.response_sums = np.bincount(self.row_points, arrays.weights * arrays.y)

    def get_tie_tolerance(self, radius: np.ndarray) -> np.ndarray:
        return self.tolerance + 1e-12 * radius

    def map_neighborhoods[T](
        self, points: np.ndarray, k: int, function: Callable[[Neighborhoods], T]
    ) -> list[T]:
        """Apply `function` to batches of neighbourhoods that include all ties with the k-th row."""

        def search_batch(count: int, queries: np.ndarray) -> tuple[T, np.ndarray]:
            distances, indices = self._search.find_nearest(points[queries], count)
            if self._row_counts is None:
                row_counts = np.broadcast_to(np.arange(1, count + 1), indices.shape)
            else:
                row_counts = self._row_counts.take(indices).cumsum(axis=1)
            batch = Neighborhoods(queries, distances, indices, row_counts)
            radius = batch.get_radius(k)
            retry = distances[:, -1] <= radius + self.get_tie_tolerance(radius)
            retry &= count < self.size
            if retry.any():
                batch = Neighborhoods(*(field[~retry] for field in batch))
            return function(batch), queries[retry]

        results: list[T] = []
        pending, count = np.arange(len(points)), k + 1
        while len(pending) or not results:
            count = min(count, self.size)
            width = count * 8 if self._uses_tree else max(self.size, count * points.shape[1])
            batches = [pending[batch] for batch in iter_batch_indices(len(pending), width)] or [
                pending
            ]
            values, retries = zip(*map_tasks(partial(search_batch, count), batches), strict=True)
            results += values
            pending, count = np.concatenate(retries), 2 * count + 4
        return results

    def evaluate_queries(
        self, points: np.ndarray, k: int, function: Callable[[Neighborhoods], np.ndarray]
    ) -> np.ndarray:
        """Return the values of `function`, with the last axis in the order of `points`."""
        results = self.map_neighborhoods(points, k, lambda batch: (batch.queries, function(batch)))
        values = np.empty((*results[0][1].shape[:-1], len(points)))
        for queries, batch_values in results:
            values[..., queries] = batch_values
        return values


def _make_sort_coordinates(points: np.ndarray, scaler: FeatureScaler) -> np.ndarray:
    """Return coordinates on which a k-d tree splits factor levels first, and always in half."""
    count = len(scaler.numeric)
    columns, cell_count = list(points.T[: count if scaler.factors else None]), 1
    for k, factor in enumerate(scaler.factors, count):
        cell_count *= factor.level_count
        codes = points[:, scaler.regressor_indices == k] @ np.arange(1, factor.width + 1)
        # If levels have few rows, the search must visit other levels too.
        columns.append(codes * (10 if 200 * cell_count < len(points) else 2 / factor.level_count))
    # The jitter breaks ties, at which SciPy would split away from the median.
    return np.column_stack(columns) + 1e-7 * hash_to_uniform(np.arange(len(points)))[:, None]
