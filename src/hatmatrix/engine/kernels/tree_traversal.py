"""Batched traversal of binary trees."""

import numpy as np

from hatmatrix.engine.kernels.jit import kernel

_TILE = 32


@kernel
def traverse_trees(
    points: np.ndarray,
    coordinate: np.ndarray,
    threshold: np.ndarray,
    children: np.ndarray,
    steps: int,
    nodes: np.ndarray,
    mask_offsets: np.ndarray | None,
    level_masks: np.ndarray,
) -> None:
    """Move each entry of `nodes`, shape (trees, points), down to its leaf."""
    for tree in range(len(nodes)):
        for start in range(0, len(points), _TILE):
            # Interleaving the points overlaps their cache misses.
            tile, current = points[start : start + _TILE], nodes[tree, start : start + _TILE]
            for _ in range(steps):
                moved = 0
                for i in range(len(current)):
                    node = np.uint64(current[i])
                    value = tile[i, np.uint64(coordinate[node])]
                    right = value > threshold[node]
                    if mask_offsets is not None:
                        # Loading from index 0 at a numeric split avoids a mispredicted branch.
                        is_factor = mask_offsets[node] >= 0
                        index = (mask_offsets[node] + np.int64(value)) * is_factor
                        right = (right & (not is_factor)) | (
                            level_masks[np.uint64(index)] & is_factor
                        )
                    child = children[node, np.uint64(right)]
                    moved |= child ^ current[i]
                    current[i] = child
                if not moved:
                    break
