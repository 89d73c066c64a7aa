"""The base of readers over a byte range of line-oriented text."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Self

from hatmatrix.data.readers import byte_source as limits
from hatmatrix.data.readers.byte_source import ByteSource
from hatmatrix.data.readers.options import File
from hatmatrix.data.readers.reader import Reader
from hatmatrix.data.readers.records import find_record_start

PARTITION_BYTES = 16 << 20


class TextReader(Reader):
    """The records in bytes `_start` to `_stop` of `text`, which come from `prepare_text`."""

    def __init__(self, text: ByteSource, file: File) -> None:
        super().__init__()
        self._text, self._file = text, file
        self._start, self._stop = 0, text.size
        self.is_portable = isinstance(text.storage, Path)

    def _split_bytes(self, delimiter: str | None) -> Sequence[Self]:
        """Split large text between records. With a `delimiter`, fields may be quoted."""
        if self._text.size <= limits.MAX_UNSPLIT_TEXT_BYTES:
            return [self]
        size = self._stop - self._start
        count = max(size // PARTITION_BYTES, 1)
        offsets = (self._start + size * k // count for k in range(1, count))
        bounds = {find_record_start(self._text, offset, delimiter) for offset in offsets}
        partitions = []
        for start, stop in pairwise(
            [self._start, *sorted(bound for bound in bounds if bound < self._stop), self._stop]
        ):
            partitions.append(partition := copy.copy(self))
            partition._start, partition._stop = start, stop
        return partitions
