"""Rewrite whitespace-aligned text with one delimiter between fields."""

from functools import partial
from itertools import pairwise

import numpy as np

from hatmatrix.data.readers.byte_source import ByteSource
from hatmatrix.engine import driver

BLOCK_BYTES = 1 << 19
_TAB, _LF, _CR, _SPACE = b"\t\n\r "


def collapse_whitespace(content: ByteSource, delimiter: str) -> ByteSource:
    """Strip lines and replace whitespace by `delimiter`. A tab replaces only runs of 2 or more."""
    data = content.get_buffer()
    bounds = {data.find(b"\n", i) + 1 for i in range(BLOCK_BYTES, len(data), BLOCK_BYTES)}
    spans = pairwise(sorted({0, *bounds, len(data)}))
    tasks = [partial(_collapse_block, content, *span, ord(delimiter)) for span in spans]
    return content.with_blocks(driver.iter_parallel(tasks, "Reading the columns") if tasks else ())


def _collapse_block(content: ByteSource, start: int, stop: int, delimiter: int) -> bytes:
    data = np.frombuffer(b"\n%s\n" % content.read(start, stop), np.uint8)
    is_space = (data == _SPACE) | (data == _TAB) | (data == _CR)
    is_delimiter = is_space[1:-1] & (is_space[:-2] | (delimiter == _SPACE))
    replaced = data[1:-1] + is_delimiter * (np.uint8(delimiter) - data[1:-1])
    # Keep the last byte of each run, unless it ends a line.
    result = replaced.take(np.flatnonzero(~(is_space[1:-1] & (is_space[2:] | (data[2:] == _LF)))))
    is_indent = (result == _SPACE) | (result == _TAB)
    is_indent[1:] &= result[:-1] == _LF
    return (result[~is_indent] if is_indent.any() else result).tobytes()
