"""Per-row quadratic forms and range checks."""

import numpy as np

from hatmatrix.engine.kernels.jit import kernel
from hatmatrix.engine.kernels.simd import LANES, add_product, add_scaled, load, store, zeros

_TILE = 512


@kernel
def evaluate_quadratic_form(dense: np.ndarray, upper: np.ndarray, out: np.ndarray) -> None:
    """Set ``out[0, i]`` to x' `upper` x for each row x, skipping the zeros of the triangle.

    `upper` has at least as many columns, rounded up to a multiple of four.
    """
    width, size = dense.shape
    vector_end = size - size % LANES
    for i in range(0, vector_end, LANES):
        total = zeros()
        for j in range(0, width, 4):
            a = b = c = d = zeros()
            first = np.uint64(j)
            for k in range(min(j + 4, width)):
                x = load(dense, k, i)
                a = add_scaled(a, upper[k, first], x)
                b = add_scaled(b, upper[k, first + np.uint64(1)], x)
                c = add_scaled(c, upper[k, first + np.uint64(2)], x)
                d = add_scaled(d, upper[k, first + np.uint64(3)], x)
            total = add_product(total, a, load(dense, j, i))
            if j + 1 < width:
                total = add_product(total, b, load(dense, j + 1, i))
            if j + 2 < width:
                total = add_product(total, c, load(dense, j + 2, i))
            if j + 3 < width:
                total = add_product(total, d, load(dense, j + 3, i))
        store(out, 0, i, total)
    for i in range(vector_end, size):
        out[0, i] = 0.0
        for j in range(width):
            for k in range(j + 1):
                out[0, i] += upper[k, j] * dense[k, i] * dense[j, i]


@kernel
def add_sparse_terms(
    dense: np.ndarray, index: np.ndarray, values: np.ndarray, matrix: np.ndarray, out: np.ndarray
) -> None:
    """Add the terms of x' `matrix` x that involve a sparse column."""
    width, size = dense.shape
    first = np.uint64(width)
    for start in range(0, size, _TILE):
        forms = out[start : start + _TILE]
        for s in range(len(index)):
            levels, entries = index[s, start:], values[s, start:]
            for k in range(width):
                x, matrix_row = dense[k, start:], matrix[k, width:]
                for i in range(len(forms)):
                    forms[i] += 2 * entries[i] * x[i] * matrix_row[np.uint64(levels[i])]
            for t in range(s + 1):
                other_levels, other_entries, multiplicity = (
                    index[t, start:],
                    values[t, start:],
                    1.0 + (t < s),
                )
                for i in range(len(forms)):
                    entry = matrix[first + np.uint64(levels[i]), first + np.uint64(other_levels[i])]
                    forms[i] += multiplicity * entries[i] * other_entries[i] * entry


@kernel
def mark_outside(values: np.ndarray, low: float, high: float, outside: np.ndarray) -> None:
    for i in range(len(values)):
        outside[i] |= (values[i] < low) | (values[i] > high)
