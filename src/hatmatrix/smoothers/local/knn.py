"""The mean response of the k nearest rows."""

from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
lazy from scipy.sparse import csr_array

from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.layout import Layout
from hatmatrix.errors import LimitError, OptionError, format_count
from hatmatrix.formula.design import Design
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.model.operator import RowDiagnostics
from hatmatrix.model.smoother import Smoother
from hatmatrix.records import Record
from hatmatrix.smoothers.in_memory import SparseOperator, TrainingArrays, select_simplest_minimum
from hatmatrix.smoothers.local.neighbor_index import Neighborhoods, NeighborIndex
from hatmatrix.smoothers.local.operator import LocalOperator

MAX_PAIRS = 500_000_000
# The variance of a mean of 200 rows adds 0.25% to the RMSE, so a larger k would gain little.
_K_CANDIDATES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 18, 22, 27, 33, 40, 50, 64, 80, 110, 150, 200)
_MAX_TUNING_ROWS = 4_000


@dataclass(frozen=True)
class KNN(Smoother):
    """The mean of the `k` nearest rows, with regressors measured in standard deviations.

    Rows that tie for the k-th distance share the remaining weight. By default `k` minimizes the
    leave-one-out RMSE.
    """

    k: int | None = None

    def __post_init__(self) -> None:
        self._validate_integer("k", 1)

    def fit(self, rows: ModelFrame) -> KNNOperator:
        arrays, k = TrainingArrays.read_frame(rows, "KNN"), self.k or 0
        if k > arrays.n:
            raise OptionError(
                f"k={k:,} exceeds the {format_count(arrays.n, 'usable row')}. Lower k, or "
                "omit it to have it tuned."
            )
        index = NeighborIndex(arrays, arrays.scaler.compute_distance_tolerance(rows.layout))
        if k > _K_CANDIDATES[-1] and index.size * min(k, index.size) > MAX_PAIRS:
            raise LimitError(
                f"k={k:,} for {index.size:,} distinct rows exceeds the limit of {MAX_PAIRS:,} "
                "pairs. Lower k, or use Kernel, which averages many rows cheaply."
            )
        operator = KNNOperator(arrays, index, k or _select_k(arrays, index))
        # Set by benchmarks/studies/tuning_optimism.py.
        operator.tuning_df = 0.0 if k else 2.0
        return operator


class KNNOperator(LocalOperator, SparseOperator):
    kind = "neighbours"

    def __init__(self, arrays: TrainingArrays, index: NeighborIndex, k: int) -> None:
        super().__init__(arrays)
        self._index, self._k, self.settings = index, k, KNN(k)
        self.method = f"Nearest neighbours (k = {k:,})"
        # In more dimensions the neighbours' residuals show less of the bias. Set by simulation.
        self.bias_inflation = 1.0 + len(self.scaler.regressors)

    def with_response(self, arrays: TrainingArrays) -> KNNOperator:
        index = copy(self._index)
        index.response_sums = np.bincount(index.row_points, arrays.weights * arrays.y)
        return KNNOperator(arrays, index, self._k)

    def predict_points(self, points: np.ndarray) -> np.ndarray:
        def compute_means(batch: Neighborhoods) -> np.ndarray:
            sums = _CumulativeSums(self._index, batch).sum_nearest(self._k)
            return sums.response / sums.weight

        return self._index.evaluate_queries(points, self._k, compute_means)

    def compute_group_weights(self, new: DesignBlock) -> Any:
        def list_entries(batch: Neighborhoods) -> tuple[np.ndarray, ...]:
            sums = _CumulativeSums(self._index, batch).sum_nearest(self._k)
            query, rank = np.nonzero(np.arange(batch.indices.shape[1]) < sums.tie_stop[:, None])
            fractions = np.where(rank < sums.tie_start[query], 1.0, sums.tie_fraction[query])
            return fractions / sums.weight[query], batch.queries[query], batch.indices[query, rank]

        entries = self._index.map_neighborhoods(self.scaler.transform(new), self._k, list_entries)
        values, queries, points = map(np.concatenate, zip(*entries, strict=True))
        return csr_array((values, (queries, points)), (new.size, self._index.size))

    @cached_property
    def membership(self) -> Any:
        index = self._index
        return self.make_sparse_weights(self.arrays.weights, index.row_points, ..., index.size)

    def compute_all_diagnostics(self) -> RowDiagnostics:
        index, arrays, k = self._index, self.arrays, self._k
        # With k = n, a held-out row has only k - 1 neighbours.
        loo_k = max(min(k, arrays.n - 1), 1)

        def sum_batch(batch: Neighborhoods) -> np.ndarray:
            sums = _CumulativeSums(index, batch, excluded=batch.queries)
            return np.array([*sums.sum_nearest(k)[:3], *sums.sum_nearest(loo_k, held_out=1)[:3]])

        sums = index.evaluate_queries(index.points, k + 1, sum_batch)[:, index.row_points]
        weight, response, fraction = sums[:3]
        weight = weight + fraction * index.weight_sums[index.row_points]
        fitted = (response + fraction * index.response_sums[index.row_points]) / weight
        held_out = _compute_loo_residuals(arrays, index, np.arange(arrays.n), sums[3:])
        return RowDiagnostics(arrays.y - fitted, fraction * arrays.weights / weight, held_out)

    def to_record(self) -> dict[str, Any]:
        return {**self.scaler.to_record(), "k": self._k, "rounding": self._index.tolerance}

    @classmethod
    def from_record(
        cls, record: Record, design: Design, layout: Layout, rows: ModelFrame | None
    ) -> Self:
        arrays = TrainingArrays.from_record(record, rows, "KNN")
        k, tolerance = record.get("k", int), record.get("rounding", float)
        record.check(0 < k <= arrays.n, "k")
        record.check(0 <= tolerance < np.inf, "rounding")
        return cls(arrays, NeighborIndex(arrays, tolerance), k)


class _NeighborSums(NamedTuple):
    """Sums of w and w y over the k nearest rows, and the fraction for which each point counts."""

    weight: np.ndarray
    response: np.ndarray
    nearest_fraction: np.ndarray
    tie_start: np.ndarray
    tie_stop: np.ndarray
    tie_fraction: np.ndarray


class _CumulativeSums:
    """Cumulative sums of w and w y in order of distance, without each query's `excluded` point."""

    def __init__(self, index: NeighborIndex, batch: Neighborhoods, excluded: Any = None) -> None:
        self._index, self._batch = index, batch
        self._offsets = np.arange(len(batch.indices)) * batch.indices.shape[1] - 1
        self._sums = index.weight_sums.take(batch.indices), index.response_sums.take(batch.indices)
        if excluded is not None:
            mask = batch.indices == excluded[:, None]
            self._sums[0][mask] = self._sums[1][mask] = 0.0
        for values in self._sums:
            values.cumsum(axis=1, out=values)

    def sum_nearest(self, k: int, held_out: int = 0) -> _NeighborSums:
        """Sum over `k` rows, not counting `held_out` rows at the nearest point."""
        batch = self._batch
        radius = batch.get_radius(k + held_out)[:, None]
        tolerance = self._index.get_tie_tolerance(radius)
        start = np.count_nonzero(batch.distances[:, : k + 1] < radius - tolerance, axis=1)
        stop = np.count_nonzero(batch.distances <= radius + tolerance, axis=1)

        def take_bounds(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return sums.take(self._offsets + start) * (start > 0), sums.take(self._offsets + stop)

        closer, within = take_bounds(batch.row_counts)
        closer = closer - held_out * (start > 0)
        fraction = (k - closer) / (within - held_out - closer)
        weight, response = (
            (1 - fraction) * low + fraction * high for low, high in map(take_bounds, self._sums)
        )
        nearest_fraction = np.where(start > 0, 1.0, fraction)
        return _NeighborSums(weight, response, nearest_fraction, start, stop, fraction)


def _compute_loo_residuals(
    arrays: TrainingArrays, index: NeighborIndex, rows: np.ndarray, sums: np.ndarray
) -> np.ndarray:
    """`sums` holds the first three fields of `_NeighborSums`, without each row's own point."""
    weight, response, fraction = sums
    points, w, y = index.row_points[rows], arrays.weights[rows], arrays.y[rows]
    response = response + fraction * (index.response_sums[points] - w * y)
    return y - response / (weight + fraction * (index.weight_sums[points] - w))


def _select_k(arrays: TrainingArrays, index: NeighborIndex) -> int:
    """Return the k with the lowest leave-one-out RMSE. One search serves many candidates."""
    if arrays.n == 1:
        return 1
    rows = arrays.sample_rows(_MAX_TUNING_ROWS)
    points, inverse = np.unique(index.row_points[rows], return_inverse=True)

    def sum_batch(candidates: list[int], batch: Neighborhoods) -> np.ndarray:
        sums = _CumulativeSums(index, batch, points[batch.queries])
        return np.array([sums.sum_nearest(k, held_out=1)[:3] for k in candidates])

    for max_k in (64, _K_CANDIDATES[-1]):
        candidates = sorted({min(k, max_k, arrays.n - 1) for k in _K_CANDIDATES})
        function = partial(sum_batch, candidates)
        sums = index.evaluate_queries(index.points[points], candidates[-1] + 1, function)
        squares = [_compute_loo_residuals(arrays, index, rows, s[:, inverse]) ** 2 for s in sums]
        scores = np.average(squares, axis=1, weights=arrays.weights[rows])
        if (k := candidates[select_simplest_minimum(scores, arrays.variance)]) < max_k:
            break
    return k
