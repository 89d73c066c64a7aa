"""The bytes of a file or of standard input, decompressed."""

import importlib
import io
import mmap
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO
lazy import zipfile

from hatmatrix.data.readers.temporary_file import TemporaryBuffer
from hatmatrix.errors import DataError, HatmatrixError, LimitError, escape_nonprintable, quote

type Buffer = bytes | mmap.mmap

# A compressed file may expand to the larger of this size and this multiple of its own.
MIN_DECOMPRESSION_LIMIT = 256 << 20
MAX_COMPRESSION_RATIO = 200
MAX_BINARY_BYTES = 8 << 30
MAX_UNSPLIT_TEXT_BYTES = 256 << 20
"""Text of more bytes than this is split into partitions."""
MAX_IN_MEMORY_BYTES = 192 << 20
"""Columns are kept in memory if together they take no more bytes than this."""
BLOCK_BYTES = 1 << 20

_COMPRESSION_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh[1-9]1AY&SY)|(?P<lzma>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)


class ByteSource:
    """Bytes in memory, or on disk with no open file handle.

    Attributes
    ----------
    parent : (Content, int) or None
        For a slice, the content that it was taken from and its offset there.
    is_decoded : bool
        Whether the bytes are known to be UTF-8 with no byte-order mark.
    """

    def __init__(
        self, name: str, storage: bytes | Path | TemporaryBuffer, is_decoded: bool = False
    ) -> None:
        self.name, self.storage, self.is_decoded = name, storage, is_decoded
        self.parent: tuple[ByteSource, int] | None = None
        if isinstance(storage, Path):
            self.size = os.path.getsize(storage)
        else:
            self.size = len(storage) if isinstance(storage, bytes) else storage.size

    def with_storage(self, storage: bytes | Path | TemporaryBuffer) -> ByteSource:
        """Return content with other bytes but the same name and line numbering."""
        content = ByteSource(self.name, storage, self.is_decoded)
        content.parent = self.parent
        return content

    def with_blocks(self, blocks: Iterable[bytes], max_bytes: int = sys.maxsize) -> ByteSource:
        """Return `with_storage` of `blocks`, in a temporary file if they are large."""
        memory, scratch, size = io.BytesIO(), None, 0
        for block in blocks:
            size += len(block)
            _check_size(size, max_bytes, self.name)
            if scratch is None and size > MAX_UNSPLIT_TEXT_BYTES:
                scratch = TemporaryBuffer(self.name)
                scratch.append(memory.getvalue())
                memory.close()
            (scratch.append if scratch else memory.write)(block)
        return self.with_storage(scratch or memory.getvalue())

    def slice(self, start: int, stop: int) -> ByteSource:
        content = self.with_storage(self.read(start, stop))
        content.parent = self, start
        return content

    def read(self, start: int, stop: int) -> bytes:
        """Copy a byte range. Unlike mapped pages, the copy does not stay resident."""
        if isinstance(self.storage, bytes):
            return self.storage[start:stop]
        if isinstance(self.storage, TemporaryBuffer):
            return self.storage.read(start, stop)
        with self.storage.open("rb") as stream:
            stream.seek(start)
            return stream.read(stop - start)

    def iter_blocks(self, stop: int) -> Iterator[bytes]:
        return (self.read(i, min(i + BLOCK_BYTES, stop)) for i in range(0, stop, BLOCK_BYTES))

    def count_lines_before(self, offset: int) -> int:
        """Count the lines of the file before `offset`. This reads them all, so call it lazily."""
        count = sum(block.count(b"\n") for block in self.iter_blocks(offset))
        return count + (self.parent[0].count_lines_before(self.parent[1]) if self.parent else 0)

    def find_line_offset(self, line_count: int) -> int:
        """Return the offset after the first `line_count` lines, or else the size."""
        size = 1 << 12
        while len(lines := self.read(0, size).split(b"\n", line_count)) <= line_count:
            if size >= self.size:
                return self.size
            size *= 16
        return min(size, self.size) - len(lines[-1])

    def get_buffer(self) -> Buffer:
        """Return all the bytes, without copying them."""
        if isinstance(self.storage, TemporaryBuffer):
            return self.storage.map_into_memory()
        if not isinstance(self.storage, Path):
            return self.storage
        with self.storage.open("rb") as stream:
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)

    def open_stream(self) -> IO[bytes]:
        """Open the bytes. With a stream, no library can interpret the path as a glob or URL."""
        if isinstance(self.storage, TemporaryBuffer):
            _check_size(self.size, MAX_BINARY_BYTES, self.name)
        return (
            self.storage.open("rb")
            if isinstance(self.storage, Path)
            else io.BytesIO(self.get_buffer())
        )


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert any library exception on a damaged file, Rust panics included, to `DataError`."""
    try:
        yield
    except HatmatrixError, KeyboardInterrupt, SystemExit, GeneratorExit, MemoryError:
        raise
    except OSError as error:
        reason = _format_reason(error.strerror or error)
        raise DataError(f"{name} cannot be read: {reason}.") from error
    except BaseException as error:
        raise DataError(
            f"{name} is damaged or truncated ({_format_reason(error)}). Export or copy it again."
        ) from error


def _format_reason(error: object) -> str:
    return escape_nonprintable(str(error).strip().partition("\n")[0][:200]) or type(error).__name__


def load_bytes(path: Path | None, name: str) -> ByteSource:
    """Return the decompressed bytes of `path`, or of standard input if it is None."""
    if path is None:
        return _decompress(_read_stream(sys.stdin.buffer, name))
    try:
        status = path.stat()
    except FileNotFoundError, NotADirectoryError, ValueError:
        raise DataError(f"there is no file {quote(path, 300)}. Check the path.") from None
    if stat.S_ISREG(status.st_mode):
        return _decompress(ByteSource(name, path if status.st_size else b""))
    if not stat.S_ISFIFO(status.st_mode):
        raise DataError(f"{quote(path, 300)} is not a regular file or a pipe. Check the path.")
    with path.open("rb") as pipe:
        return _decompress(_read_stream(pipe, name))


def _decompress(content: ByteSource) -> ByteSource:
    head, name = content.read(0, 10), content.name
    max_bytes = max(MIN_DECOMPRESSION_LIMIT, MAX_COMPRESSION_RATIO * content.size)
    if match := _COMPRESSION_MAGIC.match(head):
        codec = importlib.import_module(f"compression.{match.lastgroup}")
        with content.open_stream() as compressed, codec.open(compressed) as stream:
            return _read_stream(stream, name, max_bytes)
    if head.startswith(b"PK\x03\x04"):
        with content.open_stream() as compressed, zipfile.ZipFile(compressed) as archive:
            members = [m for m in archive.infolist() if not m.is_dir()]
            members = [m for m in members if not m.filename.startswith("__MACOSX/")]
            _check_size(sum(member.file_size for member in members), max_bytes, name)
            if any(member.flag_bits & 1 for member in members):
                raise make_encrypted_error(name)
            if len(members) == 1:
                with archive.open(members[0]) as stream:
                    return _read_stream(stream, name, max_bytes)
            workbook_members = {"[Content_Types].xml", "content.xml", "encrypted-package"}
            if workbook_members.isdisjoint(archive.namelist()):
                raise DataError(f"{name} contains several files. Extract the one to read.")
    return content


def make_encrypted_error(name: str) -> DataError:
    return DataError(f"{name} is encrypted. Open it with its password and save a copy without one.")


def _read_stream(stream: IO[bytes], name: str, max_bytes: int = sys.maxsize) -> ByteSource:
    return ByteSource(name, b"").with_blocks(
        iter(partial(stream.read, BLOCK_BYTES), b""), max_bytes
    )


def _check_size(size: int, max_bytes: int, name: str) -> None:
    if size > max_bytes:
        raise LimitError(
            f"{name} decompresses to more than the limit of {max_bytes >> 20:,} MB for a file of "
            "its size. Decompress it first, and pass the result."
        )
