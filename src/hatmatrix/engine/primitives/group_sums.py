"""Sums of rows within groups."""

import numpy as np

from hatmatrix.engine.dispatch import should_use_kernel
lazy from hatmatrix.engine.kernels.group_by import add_by_group


def add_rows_by_group(
    dense: np.ndarray, factor: np.ndarray, codes: np.ndarray, totals: np.ndarray
) -> None:
    """Add ``factor[i] * dense[:, i]`` to ``totals[codes[i]]``."""
    if should_use_kernel(dense.size):
        add_by_group(dense, factor, codes, totals)
        return
    for total, column in zip(totals.T, dense * factor, strict=True):
        total += np.bincount(codes, column, len(total))
