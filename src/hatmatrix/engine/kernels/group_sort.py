"""Counting sort by group code."""

import numba
import numpy as np

from hatmatrix.engine.kernels.gather import to_pointer
from hatmatrix.engine.kernels.jit import kernel


@kernel
def rank_by_code(codes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    cursors = np.zeros(count + 2, np.intp)
    for code in codes:
        cursors[np.uint64((code if code >= 0 else count) + 1)] += 1
    for group in range(count):
        cursors[group + 1] += cursors[group]
    ranks, bounds = np.empty(len(codes), np.intp), cursors[: count + 1].copy()
    for row in range(len(codes)):
        slot = np.uint64(codes[row] if codes[row] >= 0 else count)
        ranks[row] = cursors[slot]
        cursors[slot] += 1
    return ranks, bounds


@kernel
def scatter_addresses(addresses: np.ndarray, ranks: np.ndarray, out: np.ndarray) -> float:
    """Set ``out[j, ranks]`` to the float64 values at `addresses[j]`, and return their sum."""
    total = 0.0
    for j in range(len(addresses)):
        column = numba.carray(to_pointer(addresses[j]), len(ranks), np.float64)
        for start in range(0, len(ranks), 512):
            stop = min(start + 512, len(ranks))
            for i in range(start, stop):
                total += column[np.uint64(i)]
            for i in range(start, stop):
                out[j, np.uint64(ranks[np.uint64(i)])] = column[np.uint64(i)]
    return total
