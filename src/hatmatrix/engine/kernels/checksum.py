"""Checksums of many columns with a single call that releases the GIL."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numba
import numpy as np

from hatmatrix.engine.kernels.jit import helper, kernel
from hatmatrix.engine.kernels.simd import to_pointer

_KEY_STEP = 0x9E3779B97F4A7C15

# The first row index of the current chunk, and the checksums of its columns by `id`. A kernel that
# reads a whole column anyway replaces its None, which saves a second read from memory.
checksum_requests: ContextVar[tuple[int, dict[int, int | None]]] = ContextVar("checksum_requests")


def run_with_checksums(
    function: Callable[[], object], columns: Sequence[np.ndarray], first_row: int
) -> list[int]:
    """Call `function`, which may read `columns`, and return their checksums."""
    checksums: dict[int, Any] = dict.fromkeys(map(id, columns))
    with checksum_requests.set((first_row, checksums)):
        function()
    if unread := [column for column in columns if checksums[id(column)] is None]:
        computed = compute_checksums(unread, first_row).tolist()
        checksums |= zip(map(id, unread), computed, strict=True)
    return [checksums[id(column)] for column in columns]


def compute_checksums(columns: Sequence[np.ndarray], first_row: int) -> np.ndarray:
    """Return a checksum of each contiguous column of 8-byte values. Those of chunks add up."""
    table = np.array([(column.ctypes.data, len(column)) for column in columns], np.int64)
    checksums = np.empty(len(columns), np.uint64)
    _sum_products(table, first_row, checksums)
    return checksums


@helper
def _add_product_of_halves(bits: np.uint64) -> np.uint64:
    """XXH3's accumulation step, whose 32-bit multiplication vectorizes."""
    return (bits & np.uint64(0xFFFFFFFF)) * (bits >> np.uint64(32)) + bits


@helper
def compute_row_key(row: int) -> np.uint64:
    """The keys of consecutive rows differ by the key of row 0."""
    return np.uint64(row + 1) * np.uint64(_KEY_STEP)


@helper
def hash_value(bits: np.uint64, key: np.uint64) -> np.uint64:
    """Return one row's term of a checksum."""
    # The keys are linear in the row index, so after one round some edits would cancel.
    return _add_product_of_halves(_add_product_of_halves(bits ^ key))


@kernel
def _sum_products(table: np.ndarray, first_row: int, checksums: np.ndarray) -> None:
    """Sum a hash of each value and its row index. `table` has each column's address and length."""
    for j in range(len(table)):
        values = numba.carray(to_pointer(table[j, 0]), table[j, 1], np.uint64)
        total, key = np.uint64(0), compute_row_key(first_row)
        for i in range(len(values)):
            total += hash_value(values[i], key)
            key += compute_row_key(0)
        checksums[j] = total
