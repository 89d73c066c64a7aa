"""A fast validity check of delimited text."""

import mmap
import re
import sys

import numpy as np

from hatmatrix.engine.dispatch import should_use_kernel
lazy from hatmatrix.engine.kernels.csv_fields import check_field_counts

_BYTES_PER_CELL = 16
_MAX_REGEX_BYTES = 1 << 18


def will_load_numba(data: bytes | mmap.mmap) -> bool:
    """Return whether `is_verified_rectangular` will first spend about 0.4 s loading Numba."""
    return should_use_kernel(len(data) // _BYTES_PER_CELL) and "numba" not in sys.modules


def is_verified_rectangular(
    data: bytes | mmap.mmap, offset: int, delimiter: str, width: int
) -> bool:
    """Return True only if each record after `offset` has `width` fields and regular quotes, and
    is neither blank nor a comment. False means that the records need a full scan.
    """
    if should_use_kernel(len(data) // _BYTES_PER_CELL):
        return bool(
            check_field_counts(np.frombuffer(data, np.uint8, offset=offset), ord(delimiter), width)
        )
    if len(data) > _MAX_REGEX_BYTES:
        return False
    rows, separator = b"\n" + data[offset:].removesuffix(b"\n"), delimiter.encode()
    if b'"' in rows:
        quoted = rb'"(?<![^%b\n]")(?:[^"]++|"")*+"(?![^%b\r\n])' % (separator, separator)
        rows = re.sub(quoted, b"", rows)
    structure = rows.translate(None, bytes(range(256)).translate(None, b'\n"#' + separator))
    has_blank = re.search(rb"\n[ \t\r%s]*(?![^\n])" % separator, rows)
    return not has_blank and structure == (b"\n" + separator * (width - 1)) * structure.count(b"\n")
