"""A temporary file with no name, so that the system removes it however the process ends."""

import mmap
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO
lazy import tempfile

from hatmatrix.errors import DataError, quote


class TemporaryBuffer:
    """Bytes that were copied out of the file of this `name`. Threads may share it."""

    def __init__(self, name: str) -> None:
        self.size = 0
        self._name, self._lock = name, threading.Lock()
        with self._translate_write_errors():
            self._file = tempfile.TemporaryFile(prefix="hatmatrix-")  # noqa: SIM115
        weakref.finalize(self, _close_file, self._file)

    def append(self, data: bytes | memoryview) -> tuple[int, int]:
        """Return the byte range of `data` in the file."""
        with self._lock, self._translate_write_errors():
            self._file.seek(self.size)
            self._file.write(data)
            self._file.flush()
            self.size += len(data)
            return self.size - len(data), self.size

    def read(self, start: int, stop: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(stop - start)

    def map_into_memory(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(
                f"cannot keep a working copy of {self._name} in {quote(tempfile.tempdir, 200)}: "
                f"{error.strerror or error}. Free disk space, or set TMPDIR to another directory."
            ) from None


def _close_file(file: IO[bytes]) -> None:
    with suppress(OSError):  # On a full disk, closing tries the last write again.
        file.close()
