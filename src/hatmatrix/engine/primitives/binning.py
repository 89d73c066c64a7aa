"""Assign rows to a few bins, and sum columns by bin."""

import numpy as np

from hatmatrix.engine.dispatch import should_use_kernel
lazy from hatmatrix.engine.kernels import cells


def assign_bins(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the number of `edges` below each value, as uint8."""
    if not should_use_kernel(values.size):
        # With so few edges, comparing them all is faster than a binary search.
        return (values > edges[:, None]).view(np.uint8).sum(axis=0, dtype=np.uint8)
    bins = np.empty(len(values), np.uint8)
    cells.find_cells(np.require(values, np.float64, ["C", "W"]), edges, bins)
    return bins


def add_by_bin(
    scalars: np.ndarray, dense: np.ndarray, factors: np.ndarray, bins: np.ndarray, out: np.ndarray
) -> None:
    """Add row i of `scalars`, then of `dense` times each factor, to ``out[k, bins[k, i]]``."""
    if should_use_kernel(dense.size):
        cells.add_by_cell(scalars, dense, factors, bins, out)
        return
    rows = np.concatenate([scalars, *(dense * factor for factor in factors)]).T.copy()
    for table, indices in zip(out, bins, strict=True):
        sizes = np.bincount(indices, minlength=len(table))
        starts = (np.cumsum(sizes) - sizes)[sizes > 0]
        table[sizes > 0] += np.add.reduceat(rows.take(indices.argsort(kind="stable"), 0), starts)
