"""One file's identity: its display name, its column indices, and whether it has changed."""

import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from hatmatrix.data.readers.byte_source import ByteSource, load_bytes, translate_read_errors
from hatmatrix.data.readers.header import index_columns
from hatmatrix.data.readers.options import File
from hatmatrix.errors import DataError, escape_nonprintable, quote, suggest_name


class FileInfo:
    """A file as it was when it was opened.

    Attributes
    ----------
    hive_columns : mapping
        Constant columns from directory names such as year=2020. They follow the file's own.
    header, width
        All column names, and the count of the file's own, once `set_header` has been called.
    version : tuple or None
        Changes when the file is rewritten. None for a pipe.
    """

    def __init__(
        self,
        options: File,
        required: Sequence[str],
        name: str | None = None,
        hive_columns: Mapping[str, str | None] = {},
    ) -> None:
        path = os.fsdecode(options.path)
        self.options, self.required, self.hive_columns = options, required, hive_columns
        self.name = escape_nonprintable(name or os.path.basename(path) or path)
        if options.path == "-":
            self.name = "standard input"
        with translate_read_errors(self.name):
            self.path = None if options.path == "-" else _resolve_path(path)
        self.version: tuple[int, ...] | None = None

    def load_bytes(self) -> ByteSource:
        with translate_read_errors(self.name):
            self.version = self.version or (_get_version(self.path) if self.path else None)
            return load_bytes(self.path, self.name)

    def set_header(self, names: Sequence[str]) -> None:
        self.header = [*names, *(name for name in self.hive_columns if name not in names)]
        self.width, self.indices = len(names), index_columns(self.header, self.required)

    def get_index(self, name: str) -> int:
        if name not in self.indices:
            raise DataError(
                f"{self.name} has no column {quote(name)}. {suggest_name(name, self.indices)}"
            )
        first, *others = self.indices[name]
        if others:
            raise DataError(
                f"{self.name} has duplicate headers: columns {first + 1} and {others[0] + 1} are "
                f"both named {quote(name)}. Rename or delete one of them."
            )
        return first

    @contextmanager
    def guard_read(self) -> Iterator[None]:
        """Name the file in any exception, and refuse to mix two versions of it."""
        with translate_read_errors(self.name):
            self._check_version()
            try:
                yield
            finally:
                self._check_version()

    def _check_version(self) -> None:
        if self.path and self.version and _get_version(self.path) != self.version:
            raise DataError(f"{self.name} has changed or gone since it was opened. Fit again.")


def _get_version(path: Path) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return None
    is_regular = stat.S_ISREG(status.st_mode)
    return (status.st_ino, status.st_size, status.st_mtime_ns) if is_regular else None


def _resolve_path(path: str) -> Path:
    if "://" in path and not os.path.exists(path):
        raise DataError(f"{quote(path, 300)} is a URL, and nothing is fetched. Download it first.")
    if path.startswith("~") and not os.path.exists(path):
        path = os.path.expanduser(path)
    return Path(path if os.path.isabs(path) else os.path.join(os.getcwd(), path))
