"""Integer codes for 64-bit keys."""

import numpy as np

from hatmatrix.engine.dispatch import should_use_kernel
lazy from hatmatrix.engine.kernels.group_by import factorize_by_hash


def factorize_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one row index for each distinct key, in unspecified order, and each row's code."""
    if should_use_kernel(2 * len(keys)):
        rows, codes = np.empty((2, len(keys)), np.intp)
        bits = np.require(keys, requirements=["C", "W"]).view(np.uint64)
        return rows[: factorize_by_hash(bits, rows, codes)], codes
    distinct, codes = np.unique(keys, return_inverse=True)
    rows = np.empty(len(distinct), np.intp)
    rows[codes] = np.arange(len(keys))
    return rows, codes
