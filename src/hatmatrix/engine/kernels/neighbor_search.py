"""k-nearest-neighbour search for spatially sorted queries.

A heap spends its time on mispredicted branches. Instead the radius is estimated from the previous
query's, the points within it are collected without branching, and they are bucket-sorted.
"""

import numpy as np

from hatmatrix.engine.kernels.jit import helper, kernel

LEAF_SIZE = 32


@helper
def _compute_box_distance(point: np.ndarray, boxes: np.ndarray, node: int) -> float:
    total = 0.0
    for j in range(len(point)):
        total += max(boxes[node, 0, j] - point[j], point[j] - boxes[node, 1, j], 0.0) ** 2
    return total


@helper
def _bucket_sort(squares: np.ndarray, indices: np.ndarray, count: int, starts: np.ndarray) -> None:
    """Sort the first `count` of row 0 into row 1. Row 2 of `indices` is for their buckets."""
    largest = 1e-290
    for i in range(count):
        largest = max(largest, squares[0, i])
    scale = 3 * count / largest
    starts[: 3 * count + 3] = 0
    for i in range(count):
        indices[2, i] = np.intp(squares[0, i] * scale)
        starts[np.uint64(indices[2, i] + 1)] += 1
    for k in range(3 * count + 2):
        starts[k + 1] += starts[k]
    for i in range(count):
        bucket = np.uint64(indices[2, i])
        squares[1, starts[bucket]], indices[1, starts[bucket]] = squares[0, i], indices[0, i]
        starts[bucket] += 1
    for i in range(1, count):
        square, index, at = squares[1, i], indices[1, i], i
        while at and squares[1, at - 1] > square:
            squares[1, at], indices[1, at] = squares[1, at - 1], indices[1, at - 1]
            at -= 1
        squares[1, at], indices[1, at] = square, index


@kernel
def search_neighbors(
    columns: np.ndarray,
    bounds: np.ndarray,
    boxes: np.ndarray,
    points: np.ndarray,
    distance: np.ndarray,
    index: np.ndarray,
) -> None:
    """Fill `distance` and `index`, shape (queries, neighbours), nearest first.

    Leaf k holds ``columns[:, bounds[k]:bounds[k + 1]]``, at most `LEAF_SIZE` finite points.
    `boxes` has the corners of a full binary tree over the leaves: node k has children 2k, 2k + 1.
    """
    neighbor_count, leaves = distance.shape[1], len(bounds) - 1
    capacity = 3 * neighbor_count + LEAF_SIZE
    squares, indices = (
        np.empty((2, capacity + LEAF_SIZE)),
        np.empty((3, capacity + LEAF_SIZE), np.intp),
    )
    starts, stack = np.empty(3 * (capacity + LEAF_SIZE) + 3, np.intp), np.empty(128, np.intp)
    in_leaf, limit = np.empty(LEAF_SIZE), np.inf
    for q in range(len(points)):
        point = points[q]
        for attempt in range(3):
            count, depth, stack[0] = 0, 1, 1
            while depth:
                depth -= 1
                node = stack[depth]
                if node < leaves:
                    left = _compute_box_distance(point, boxes, 2 * node)
                    right = _compute_box_distance(point, boxes, 2 * node + 1)
                    stack[depth] = 2 * node + (left < right)
                    depth += max(left, right) <= limit
                    stack[depth] = 2 * node + (left >= right)
                    depth += min(left, right) <= limit
                    continue
                first = bounds[node - leaves]
                size = bounds[node - leaves + 1] - first
                in_leaf[:] = 0.0
                for j in range(len(point)):
                    values = columns[j, first : first + size]
                    for i in range(size):
                        in_leaf[i] += (values[i] - point[j]) ** 2
                for i in range(size):
                    squares[0, np.uint64(count)], indices[0, np.uint64(count)] = (
                        in_leaf[i],
                        first + i,
                    )
                    count += in_leaf[i] <= limit
                if count > capacity:
                    _bucket_sort(squares, indices, count, starts)
                    for i in range(neighbor_count):
                        squares[0, i], indices[0, i] = squares[1, i], indices[1, i]
                    count, limit = neighbor_count, squares[1, neighbor_count - 1]
            if count >= neighbor_count:
                break
            limit = np.inf if attempt else 2 * limit
        _bucket_sort(squares, indices, count, starts)
        for i in range(neighbor_count):
            distance[q, i], index[q, i] = np.sqrt(squares[1, i]), indices[1, i]
        limit = 1.3 * squares[1, neighbor_count - 1]
