"""Cross-products of a block's columns, added to the lower triangle of a total."""

import numba
import numpy as np

from hatmatrix.engine.kernels.jit import helper, kernel
from hatmatrix.engine.kernels.simd import to_pointer

_TILE = 1024


@helper
def _get_column(responses: np.ndarray, dense: np.ndarray, index: int) -> np.ndarray:
    """Return a column of [responses, dense], or the last one for an `index` past the end."""
    index = min(index, len(responses) + len(dense) - 1)
    return responses[index] if index < len(responses) else dense[index - len(responses)]


@helper
def _view_tile(addresses: np.ndarray, index: int, start: int, size: int) -> np.ndarray:
    """A view from an address, unlike a slice, needs no atomic reference counting."""
    return numba.carray(to_pointer(addresses[index] + 8 * start), size, np.float64)


@kernel
def add_dense_products(
    responses: np.ndarray, dense: np.ndarray, weights: np.ndarray, total: np.ndarray
) -> None:
    """Add the products of dense columns, three by three so that nine sums stay in registers.

    `responses` and `dense` must be C-contiguous float64 arrays.
    """
    width, size = len(responses) + len(dense), dense.shape[1]
    addresses = np.empty(width + 2, np.int64)
    for k in range(width + 2):
        addresses[k] = _get_column(responses, dense, k).ctypes.data
    weighted = np.empty((3, _TILE))
    sums = np.zeros((width + 2, width + 2))
    for start in range(0, size, _TILE):
        stop = min(start + _TILE, size)
        m = stop - start
        for a in range(0, width, 3):
            # Past the last column, repeat it: those sums land in the margin of `sums`.
            u0 = _view_tile(addresses, a, start, m)
            u1 = _view_tile(addresses, a + 1, start, m)
            u2 = _view_tile(addresses, a + 2, start, m)
            if len(weights):
                w = weights[start:stop]
                w0, w1, w2 = weighted[0, :m], weighted[1, :m], weighted[2, :m]
                for i in range(m):
                    w0[i], w1[i], w2[i] = u0[i] * w[i], u1[i] * w[i], u2[i] * w[i]
                u0, u1, u2 = w0, w1, w2
            for b in range(0, a + 1, 3):
                v0 = _view_tile(addresses, b, start, m)
                v1 = _view_tile(addresses, b + 1, start, m)
                v2 = _view_tile(addresses, b + 2, start, m)
                s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = 0.0
                for i in range(m):
                    s00, s01, s02 = s00 + u0[i] * v0[i], s01 + u0[i] * v1[i], s02 + u0[i] * v2[i]
                    s10, s11, s12 = s10 + u1[i] * v0[i], s11 + u1[i] * v1[i], s12 + u1[i] * v2[i]
                    s20, s21, s22 = s20 + u2[i] * v0[i], s21 + u2[i] * v1[i], s22 + u2[i] * v2[i]
                products = (s00, s01, s02, s10, s11, s12, s20, s21, s22)
                for k in range(9):
                    sums[a + k // 3, b + k % 3] += products[k]
    for a in range(width):
        for b in range(a + 1):
            total[a, b] += sums[a, b]


@kernel
def add_sparse_products(
    responses: np.ndarray,
    dense: np.ndarray,
    index: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    total: np.ndarray,
) -> None:
    """Add the products that involve a sparse column."""
    width, size = len(responses) + len(dense), dense.shape[1]
    first = np.uint64(width)
    by_level = np.zeros((width + 3, len(total) - width))
    weighted = np.empty(size)
    for s in range(len(index)):
        levels = index[s]
        for i in range(size):
            weighted[i] = values[s, i] * (weights[i] if len(weights) else 1.0)
        for k in range(0, width, 4):
            x0, x1 = _get_column(responses, dense, k), _get_column(responses, dense, k + 1)
            x2, x3 = _get_column(responses, dense, k + 2), _get_column(responses, dense, k + 3)
            s0, s1, s2, s3 = by_level[k], by_level[k + 1], by_level[k + 2], by_level[k + 3]
            for i in range(size):
                level, value = np.uint64(levels[i]), weighted[i]
                s0[level] += value * x0[i]
                s1[level] += value * x1[i]
                s2[level] += value * x2[i]
                s3[level] += value * x3[i]
        # Later slots hold later columns, so these fall in the lower triangle.
        for t in range(s + 1):
            other_levels, entries = index[t], values[t]
            for i in range(size):
                row, column = first + np.uint64(levels[i]), first + np.uint64(other_levels[i])
                total[row, column] += weighted[i] * entries[i]
    for j in range(by_level.shape[1]):
        for k in range(width):
            total[width + j, k] += by_level[k, j]
