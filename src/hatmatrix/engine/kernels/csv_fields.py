"""Count the fields of delimited text, as `data.readers.records` does, at the speed of memory."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy import uint64 as u

from hatmatrix.engine.kernels.jit import helper, intrinsic, kernel

_TAB, _LF, _CR, _SPACE, _QUOTE, _HASH = b'\t\n\r "#'


@intrinsic
def _match_bytes(typing_context: Any, address: Any, byte: Any) -> Any:
    """Return a bit for each of the 64 bytes from an address: whether it is `byte`."""

    def emit_comparison(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, position = ir.VectorType(ir.IntType(8), 64), ir.IntType(32)
        blank, byte = ir.Constant(vector, ir.Undefined), builder.trunc(arguments[1], ir.IntType(8))
        first = builder.insert_element(blank, byte, position(0))
        broadcast = builder.shuffle_vector(first, blank, ir.VectorType(position, 64)([0] * 64))
        loaded = builder.load(builder.inttoptr(arguments[0], vector.as_pointer()), align=1)
        return builder.bitcast(builder.icmp_unsigned("==", loaded, broadcast), ir.IntType(64))

    return types.uint64(types.uintp, types.int64), emit_comparison


@intrinsic
def _count_set_bits(typing_context: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, arguments: builder.ctpop(arguments[0])


@helper
def _is_data(text: np.ndarray, at: int, separator: int) -> bool:
    """Return whether the line that starts here is neither blank nor, perhaps, a comment."""
    start = at
    while at < len(text) and text[at] in (separator, _SPACE, _TAB, _CR, _QUOTE):
        at += 1
    return at < len(text) and text[at] != _LF and text[start] != _HASH


@kernel
def check_field_counts(text: np.ndarray, separator: int, width: int) -> bool:
    """Return whether every record has `width` fields and valid quotes, and holds data."""
    size, start, fields = len(text), 0, 1
    tail = np.zeros(64, np.uint8)
    for k in range(size % 64):
        tail[k] = text[size - size % 64 + k]
    tail[size % 64] = _LF if size and text[-1] != _LF else 0
    inside, was_edge, was_closing = u(0), u(1), u(0)  # Carried from the previous 64 bytes.
    for at in range(0, size + 1, 64):
        address = text.ctypes.data + u(at) if at + 64 <= size else tail.ctypes.data
        delimiters, lines = _match_bytes(address, separator), _match_bytes(address, _LF)
        quotes = _match_bytes(address, _QUOTE)
        edges = delimiters | lines | quotes
        if quotes | inside | was_closing:
            quoted = quotes
            for shift in range(6):
                quoted ^= quoted << u(1 << shift)
            quoted ^= inside
            closing = quotes & ~quoted
            followers = edges | _match_bytes(address, _CR)
            if quotes & quoted & ~(edges << u(1) | was_edge):
                return False
            if (closing << u(1) | was_closing) & ~followers:
                return False
            inside, was_closing = u(0) - (quoted >> u(63)), closing >> u(63)
            delimiters, lines = delimiters & ~quoted, lines & ~quoted
        was_edge = edges >> u(63)
        while lines:
            before = lines - u(1) & ~lines
            if fields + _count_set_bits(delimiters & before) != width or not _is_data(
                text, start, separator
            ):
                return False
            start, fields = at + _count_set_bits(before) + 1, 1
            delimiters, lines = delimiters & ~before, lines & lines - u(1)
        fields += _count_set_bits(delimiters)
    return (
        len(tail) > 0 and start >= size
    )  # Naming `tail` keeps it alive while its address is used.
