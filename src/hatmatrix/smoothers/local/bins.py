"""Adaptive bins of the training points: narrow where rows are dense, and never empty."""

import numpy as np

from hatmatrix.engine.dispatch import declare_workload
from hatmatrix.engine.primitives.trees import MAX_DEPTH
from hatmatrix.smoothers.feature_scaler import argsort_rows, select_evenly
from hatmatrix.smoothers.in_memory import map_tasks
from hatmatrix.smoothers.tree_arrays import TreeArrays

_SAMPLE_ROWS_PER_BIN = 16
_EXTREME_ROW_COUNT = 32


def partition_points(points: np.ndarray, max_leaves: int) -> TreeArrays:
    """Split the nodes with the largest SD × row count at their means, up to `max_leaves` leaves."""
    points = _sample_points(points, max_leaves * _SAMPLE_ROWS_PER_BIN)
    columns, rows = np.ascontiguousarray(points.T), np.arange(len(points))
    max_size = 2 * max_leaves - 1
    features, thresholds = np.zeros(max_size, np.intp), np.zeros(max_size)
    children = np.repeat(np.arange(max_size)[:, None], 2, axis=1)
    nodes, size = np.zeros(len(points), np.intp), 1
    # Fixed tie-breakers: rounding would break ties differently in other units.
    tie_breaker = 1 - 1e-6 * np.arange(len(columns))[:, None]
    for _ in range(MAX_DEPTH):
        counts = np.maximum(np.bincount(nodes, minlength=size), 1)
        means = np.array([np.bincount(nodes, x, size) for x in columns]) / counts
        deviations = (x - mean.take(nodes) for x, mean in zip(columns, means, strict=True))
        squares = np.array([np.bincount(nodes, x**2, size) for x in deviations])
        sd = np.sqrt(squares / counts) * tie_breaker
        sd[sd <= 1e-10 * np.abs(means)] = 0.0
        priority = sd.max(axis=0) * counts * (1 - 1e-7 * np.arange(size))
        if size == max_size or not priority.any():
            break
        parents = np.flatnonzero(priority > 0.61 * priority[priority > 0].mean())
        parents = np.sort(parents[np.argsort(-priority[parents])[: (max_size - size) // 2]])
        axes = features[parents] = sd[:, parents].argmax(axis=0)
        thresholds[parents] = means[axes, parents] + 1e-5 * sd[axes, parents]
        children[parents] = size + np.arange(2 * len(parents)).reshape(-1, 2)
        size += 2 * len(parents)
        is_right = columns.take(features.take(nodes) * len(rows) + rows) > thresholds.take(nodes)
        nodes = children.take(2 * nodes + is_right)
    return TreeArrays(features[:size], thresholds[:size], children[:size])


def _sample_points(points: np.ndarray, count: int) -> np.ndarray:
    """Sample evenly, and add the extremes so that outliers get bins of their own."""
    n, ends = len(points), np.arange(_EXTREME_ROW_COUNT)
    if n <= count + 2 * len(ends):
        return points
    ranks = np.concatenate([ends, select_evenly(n, count), n - 1 - ends])
    if points.shape[1] == 1:
        return np.sort(points, axis=0)[ranks]
    return points[argsort_rows(points)[ranks]]


class Bins:
    """Points grouped by the non-empty leaves of `tree`. With no tree, each point is a bin.

    `row_bins` gives each point's bin, and `offsets` its displacement from the bin's centroid.
    """

    def __init__(self, points: np.ndarray, tree: TreeArrays | None) -> None:
        self.tree, n = tree, len(points)
        if tree is None:
            self.row_bins, self.counts = np.arange(n), np.ones(n, np.intp)
            self.centroids, self.offsets = points, np.zeros(points.shape)
            self._squared_radii = np.zeros(n)
            return
        leaves = np.hstack(map_tasks(tree.find_leaves, np.array_split(points, n // 200_000 + 1)))
        counts = np.bincount(leaves, minlength=tree.size)
        self._leaf_bins = np.maximum(np.cumsum(counts > 0) - 1, 0)
        self.row_bins, self.counts = self._leaf_bins.take(leaves), counts[counts > 0]
        sums = [np.bincount(self.row_bins, x) for x in points.T]
        self.centroids = np.column_stack(sums) / self.counts[:, None]
        self.offsets = points - self.centroids.take(self.row_bins, axis=0)
        self._squared_radii = np.zeros(self.size)
        np.maximum.at(self._squared_radii, self.row_bins, multiply_rows(self.offsets, self.offsets))

    @property
    def size(self) -> int:
        return len(self.counts)

    @property
    def median_radius(self) -> float:
        """The median over the rows of their bin's radius."""
        order = self._squared_radii.argsort()
        middle = self.counts[order].cumsum().searchsorted(len(self.row_bins) / 2)
        return float(np.sqrt(self._squared_radii[order[middle]]))

    def find_bins(self, points: np.ndarray) -> np.ndarray:
        """Return each point's bin, or -1 if the point is outside that bin's radius."""
        if self.tree is None:
            return np.full(len(points), -1)
        with declare_workload(2 * self.offsets.size):
            bins = self._leaf_bins.take(self.tree.find_leaves(points))
        offsets = points - self.centroids.take(bins, axis=0)
        is_inside = multiply_rows(offsets, offsets) <= self._squared_radii.take(bins) * (1 + 1e-6)
        return np.where(is_inside, bins, -1)


def multiply_rows(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the dot product of each pair of rows. For short rows this beats `np.vecdot`."""
    return np.einsum("ij,ij->i", a, b)
