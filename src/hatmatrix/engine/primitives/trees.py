"""Traversal of binary trees that are stored as arrays."""

import numpy as np

from hatmatrix.engine.dispatch import should_use_kernel
lazy from hatmatrix.engine.kernels import tree_traversal

MAX_DEPTH = 200
_NO_MASKS = np.empty(0, bool)


def traverse_trees(
    points: np.ndarray,
    features: np.ndarray,
    thresholds: np.ndarray,
    children: np.ndarray,
    roots: np.ndarray,
    mask_offsets: np.ndarray | None = None,
    level_masks: np.ndarray = _NO_MASKS,
) -> np.ndarray:
    """Return the leaf of each point under each root: shape (roots, points).

    A node with a mask offset of 0 or more splits on a level index, and sends it right if
    ``level_masks[offset + index]``.
    """
    leaves = np.repeat(roots[:, None], len(points), axis=1)
    if should_use_kernel(leaves.size // 4 + 2 * points.size):
        points = np.ascontiguousarray(points)
        tree_traversal.traverse_trees(
            points, features, thresholds, children, MAX_DEPTH, leaves, mask_offsets, level_masks
        )
        return leaves
    flat, values, active = leaves.reshape(-1), points.ravel(), np.arange(leaves.size)
    nodes, offsets = flat.copy(), active % max(len(points), 1) * points.shape[1]
    for _ in range(MAX_DEPTH):
        x = values.take(offsets + features.take(nodes))
        is_right = x > thresholds.take(nodes)
        if mask_offsets is not None:
            indices = np.flatnonzero((starts := mask_offsets.take(nodes)) >= 0)
            is_right[indices] = level_masks.take(starts[indices] + x[indices].astype(np.intp))
        nodes, parents = children.take(2 * nodes + is_right), nodes
        moved = nodes != parents
        # Compacting the active set pays only once half of it has reached a leaf.
        if np.count_nonzero(moved) <= len(nodes) // 2:
            flat[active] = nodes
            active, nodes, offsets = active[moved], nodes[moved], offsets[moved]
            if not len(nodes):
                break
    flat[active] = nodes
    return leaves
