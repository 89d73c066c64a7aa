"""Exact nearest-neighbour searches. `find_nearest` returns distances and indices, nearest first."""

from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy.spatial import KDTree

from hatmatrix.engine.dispatch import should_use_kernel
lazy from hatmatrix.engine.kernels.neighbor_search import LEAF_SIZE, search_neighbors

_MAX_KERNEL_NEIGHBORS = 256


def argsort_spatially(points: np.ndarray) -> np.ndarray:
    """Return the leaf order of a k-d tree, in which nearby points are adjacent in memory."""
    return KDTree(points, 16).indices


class TreeSearch:
    """A k-d tree search of `points`, which are in the order of `argsort_spatially`."""

    def __init__(self, points: np.ndarray) -> None:
        self._points = points

    def find_nearest(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        cell_count = self._points.size + 2 * len(self._points)
        if count > _MAX_KERNEL_NEIGHBORS or not should_use_kernel(cell_count):
            distances, indices = self._tree.query(queries, count)
            return distances.reshape(-1, count), indices.reshape(-1, count)
        shape = len(queries), count
        distances, indices = np.empty(shape), np.empty(shape, np.intp)
        search_neighbors(*self._bounding_boxes, queries, distances, indices)
        return distances, indices

    @cached_property
    def _tree(self) -> Any:
        return KDTree(self._points, 16)

    @cached_property
    def _bounding_boxes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The transposed points, the leaf boundaries and the box of each node of a full tree."""
        points, bounds = self._points, np.array([0, len(self._points)])
        while np.diff(bounds).max() > LEAF_SIZE:
            bounds = np.sort(np.append(bounds, (bounds[:-1] + bounds[1:]) // 2))
        count = len(bounds) - 1
        boxes = np.zeros((2 * count, 2, points.shape[1]))
        boxes[count:, 0] = np.minimum.reduceat(points, bounds[:-1])
        boxes[count:, 1] = np.maximum.reduceat(points, bounds[:-1])
        while count := count // 2:
            pairs = boxes[2 * count : 4 * count].reshape(count, 4, -1)
            boxes[count : 2 * count] = np.stack([pairs.min(axis=1), pairs.max(axis=1)], axis=1)
        return points.T.copy(), bounds, boxes


class BruteForceSearch:
    """A search by matrix products, which beats a tree in many dimensions."""

    def __init__(self, points: np.ndarray) -> None:
        self._points, self._half_norms = points, np.einsum("ij,ij->i", points, points) / 2

    def find_nearest(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        keys = queries @ self._points.T
        indices = np.subtract(self._half_norms, keys, out=keys).argpartition(count - 1)[:, :count]
        # The products lose too many digits to detect ties, so recompute from differences.
        differences = self._points[indices] - queries[:, None]
        distances = np.sqrt(np.einsum("ijk,ijk->ij", differences, differences))
        order = distances.argsort()
        return np.take_along_axis(distances, order, 1), np.take_along_axis(indices, order, 1)
