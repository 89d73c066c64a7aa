"""A stable sort of rows by group code. Rows with a negative code sort last."""

from collections.abc import Sequence

import numpy as np

from hatmatrix.engine.dispatch import should_use_kernel
from hatmatrix.engine.driver import parallel_map
lazy from hatmatrix.engine.kernels import gather, group_sort

_MIN_PARALLEL_ROWS = 200_000


def rank_by_code(codes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's index after the sort, and the bounds of the `count` groups."""
    if should_use_kernel(len(codes)):
        return group_sort.rank_by_code(np.require(codes, np.intp, ["C", "W"]), count)
    codes = np.where(codes < 0, count, codes)
    order = codes.argsort(kind="stable")
    return invert_permutation(order), codes[order].searchsorted(np.arange(count + 1))


def sort_by_code(codes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted indices of the rows that are in a group, and the groups' bounds."""
    ranks, bounds = rank_by_code(codes, count)
    return invert_permutation(ranks)[: bounds[-1]], bounds


def invert_permutation(permutation: np.ndarray) -> np.ndarray:
    inverse = np.empty_like(permutation)
    inverse[permutation] = np.arange(len(permutation))
    return inverse


def scatter_columns(
    columns: Sequence[np.ndarray], ranks: np.ndarray | None
) -> tuple[np.ndarray, bool]:
    """Stack `columns` as float64, with row i at index `ranks[i]`. Also return if all is finite."""
    out = np.empty((len(columns), len(columns[0])))
    if not should_use_kernel(out.size):
        out[:, slice(None) if ranks is None else ranks] = columns
        return out, bool(np.isfinite(out).all())

    def copy_columns(indices: slice) -> float:
        if ranks is None:
            return gather.gather_columns(columns[indices], np.zeros(len(out)), out[indices])
        # One call for all columns keeps threads from queueing for the GIL.
        arrays = [np.require(column, np.float64, ["C", "A"]) for column in columns[indices]]
        addresses = np.array([array.ctypes.data for array in arrays], np.int64)
        return float(group_sort.scatter_addresses(addresses, ranks, out[indices]))

    if out.shape[1] < _MIN_PARALLEL_ROWS:
        return out, bool(np.isfinite(copy_columns(slice(None))))
    totals = parallel_map(copy_columns, [slice(k, k + 1) for k in range(len(out))])
    return out, bool(np.isfinite(totals).all())
