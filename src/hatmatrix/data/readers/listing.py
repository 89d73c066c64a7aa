"""Expand a list of paths and directories into files."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
lazy from urllib.parse import unquote

from hatmatrix.data.readers.byte_source import translate_read_errors
from hatmatrix.data.readers.file_info import FileInfo
from hatmatrix.data.readers.options import File
from hatmatrix.errors import DataError, escape_nonprintable, quote, quote_list

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# Formats whose directories keep deleted and uncommitted files: marker, name and suggested reader.
_TABLE_FORMATS = [
    ("_delta_log", "", "a Delta Lake", "polars.scan_delta"),
    (".hoodie", "", "a Hudi", "its own library"),
    ("metadata", "*.metadata.json*", "an Iceberg", "polars.scan_iceberg"),
    ("snapshot", "snapshot-*", "a Paimon", "its own library"),
]


def list_files(files: Sequence[File], required: Sequence[str]) -> tuple[list[FileInfo], list[str]]:
    """Return the files in order, and notes on any that were skipped in a directory."""
    infos, notes = [], []
    # Messages give full paths only where base names would be ambiguous.
    has_duplicates = len({os.path.basename(file.path) for file in files}) < len(files)
    for file in files:
        if file.path == "-" or not os.path.isdir(os.path.expanduser(file.path)):
            infos.append(
                FileInfo(file, required, os.fsdecode(file.path) if has_duplicates else None)
            )
            continue
        directory = parent = Path(os.path.abspath(os.path.expanduser(file.path)))
        with translate_read_errors(escape_nonprintable(directory.name)):
            while "=" in parent.name or parent.name == "data":  # It may be part of a table.
                _refuse_table_format(parent := parent.parent)
            paths = sorted(_iter_data_files(directory), key=_get_natural_sort_key)
        if not paths:
            raise DataError(f"the directory {quote(file.path, 300)} has no files. Check the path.")
        parquet = [path for path in paths if path.suffix.lower() in (".parquet", ".parq", ".pq")]
        if parquet and len(parquet) < len(paths):
            skipped = [path.name for path in sorted(set(paths).difference(parquet))]
            notes.append(f"Left out what is not named as Parquet: {quote_list(skipped, 4)}.")
        for path in parquet or paths:
            relative = path.relative_to(directory)
            pairs = [part.split("=", 1) for part in relative.parts[:-1] if "=" in part]
            columns = {unquote(k): None if v == _HIVE_NULL else unquote(v) for k, v in pairs}
            name = (directory.name / relative).as_posix()
            infos.append(FileInfo(replace(file, path=path), required, name, columns))
    return infos, notes


def _iter_data_files(directory: Path) -> Iterator[Path]:
    """Skip the auxiliary files of writers, such as _SUCCESS and .crc files."""
    _refuse_table_format(directory)
    for path in directory.iterdir():
        if not path.name.startswith((".", "_")) or (path.is_dir() and "=" in path.name):
            yield from _iter_data_files(path) if path.is_dir() else [path]


def _refuse_table_format(directory: Path) -> None:
    for marker, pattern, name, reader in _TABLE_FORMATS:
        if (directory / marker).is_dir() and (
            not pattern or any((directory / marker).glob(pattern))
        ):
            raise DataError(
                f"{quote(directory, 300)} is {name} table, whose files include deleted rows. "
                f"Read it with {reader}, and pass the frame."
            )


def _get_natural_sort_key(path: Path) -> list[list[int | str]]:
    """Sort part.2 before part.10, which is the order in which they were written."""
    return [
        [int(token) if k % 2 else token for k, token in enumerate(re.split("([0-9]+)", part))]
        for part in path.parts
    ]
