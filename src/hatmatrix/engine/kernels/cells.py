"""Sort rows into cells, and sum columns by cell."""

import numpy as np

from hatmatrix.engine.kernels.jit import kernel

_TILE = 256


@kernel
def find_cells(values: np.ndarray, edges: np.ndarray, out: np.ndarray) -> None:
    """Count the edges below each value. With so few edges, comparing them all beats a search."""
    for first in range(0, len(values), _TILE):
        tile = values[first : first + _TILE]
        below = np.zeros(len(tile), np.int64)
        for edge in edges:
            for i in range(len(tile)):
                below[i] += tile[i] > edge
        for i in range(len(tile)):
            out[first + i] = below[i]


@kernel
def add_by_cell(
    plain: np.ndarray, dense: np.ndarray, factors: np.ndarray, cells: np.ndarray, out: np.ndarray
) -> None:
    """Add to ``out[k, cells[k, i]]`` row i of `plain`, then that of `dense` times each factor."""
    size, width = cells.shape[1], out.shape[2]
    rows = np.empty((_TILE, width))
    for first in range(0, size, _TILE):
        count = min(_TILE, size - first)
        for j in range(len(plain)):
            for i in range(count):
                rows[i, j] = plain[j, first + i]
        for f in range(len(factors)):
            for j in range(len(dense)):
                at = len(plain) + f * len(dense) + j
                for i in range(count):
                    rows[i, at] = dense[j, first + i] * factors[f, first + i]
        # One table at a time, so that it stays in the nearest cache.
        for k in range(len(cells)):
            table = out[k]
            for i in range(count):
                target, row = table[cells[k, first + i]], rows[i]
                for j in range(width):
                    target[j] += row[j]
