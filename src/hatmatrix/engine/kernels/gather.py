"""Copy many columns into one block with a single call that releases the GIL."""

from collections.abc import Sequence

import numba
import numpy as np

from hatmatrix.engine.kernels.checksum import checksum_requests, compute_row_key, hash_value
from hatmatrix.engine.kernels.jit import helper, kernel
from hatmatrix.engine.kernels.simd import to_pointer

_TYPE_CODES = {np.dtype(np.float64): 0, np.dtype(np.int64): 1, np.dtype(np.float32): 2}
_CHECKSUM_CODE = 3  # Contiguous float64, whose checksum is requested.
_STRIDED_TILE = 256


def gather_columns(columns: Sequence[np.ndarray], shift: np.ndarray, out: np.ndarray) -> float:
    """Set ``out[j] = columns[j] - shift[j]`` and return the sum. A single value is broadcast.

    A call for each column would make threads queue for the GIL, and Numba would compile anew
    for each length of tuple. So the kernel is given addresses. `copies` keeps the converted
    arrays alive.
    """
    size, strided = out.shape[1], False
    copies = []
    table: list[int] = []
    first_row, requests = checksum_requests.get((0, {}))
    for column in columns:
        code, stride = _TYPE_CODES.get(column.dtype), column.strides[0]
        if code is None or stride < 0 or not column.flags.aligned:
            column, code, stride = column.astype(np.float64), 0, 8
            copies.append(column)
        if len(column) != size:
            (_,), stride = column, 0
        step = stride // column.itemsize
        strided |= step > 1
        if code == 0 and step == 1 and id(column) in requests:
            code = _CHECKSUM_CODE
        table += column.ctypes.data, step, code
    # Columns of a row-major array share cache lines, so they are interleaved in short tiles.
    tile = _STRIDED_TILE if strided else max(size, 1)
    checksums = np.zeros(len(columns), np.uint64)
    addresses = np.array(table, np.int64).reshape(-1, 3)
    total = _gather_addresses(addresses, shift, tile, first_row, checksums, out)
    for column, code, checksum in zip(columns, table[2::3], checksums.tolist(), strict=True):
        if code == _CHECKSUM_CODE:
            requests[id(column)] = checksum
    return float(total)


@helper
def _copy(source: np.ndarray, step: int, shift: float, out: np.ndarray) -> float:
    total = 0.0
    if step == 1:
        for i in range(len(out)):
            value = np.float64(source[i])
            out[i] = value - shift
            total += value
    elif step == 0:
        total = np.float64(source[0])
        out[:] = total - shift
    else:
        for i in range(len(out)):
            value = np.float64(source[np.uint64(i * step)])
            out[i] = value - shift
            total += value
    return total


@helper
def _copy_with_checksum(
    source: np.ndarray, first_row: int, shift: float, out: np.ndarray
) -> tuple[float, np.uint64]:
    total, checksum, key = 0.0, np.uint64(0), compute_row_key(first_row)
    for i in range(len(out)):
        value = np.float64(source[i])
        out[i] = value - shift
        total += value
        checksum += hash_value(value.view(np.uint64), key)
        key += compute_row_key(0)
    return total, checksum


@kernel
def _gather_addresses(
    table: np.ndarray,
    shift: np.ndarray,
    tile: int,
    first_row: int,
    checksums: np.ndarray,
    out: np.ndarray,
) -> float:
    total = 0.0
    for start in range(0, out.shape[1], tile):
        for j in range(len(table)):
            address, step, code = table[j, 0], table[j, 1], table[j, 2]
            target = out[j, start : start + tile]
            first = to_pointer(address + start * step * (4 if code == 2 else 8))
            span = (len(target) - 1) * step + 1
            if code == 0:
                total += _copy(numba.carray(first, span, np.float64), step, shift[j], target)
            elif code == _CHECKSUM_CODE:
                source = numba.carray(first, span, np.float64)
                sums = _copy_with_checksum(source, first_row + start, shift[j], target)
                total += sums[0]
                checksums[j] += sums[1]
            elif code == 1:
                total += _copy(numba.carray(first, span, np.int64), step, shift[j], target)
            else:
                total += _copy(numba.carray(first, span, np.float32), step, shift[j], target)
    return total


@kernel
def take_columns(dense: np.ndarray, rows: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Set `out` to ``dense[:, rows]``, in half NumPy's time: the rows are not checked."""
    for j in range(len(dense)):
        for i in range(len(rows)):
            out[j, i] = dense[j, np.uint64(rows[i])]
    return out
