"""Partitions of a file, which any thread or machine can read alone. A small file is one."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from hatmatrix.data.readers import byte_source as limits
from hatmatrix.data.readers.column_cache import ColumnCache
from hatmatrix.data.readers.file_info import FileInfo
from hatmatrix.data.readers.formats import open_reader
from hatmatrix.data.readers.options import Role
from hatmatrix.data.readers.reader import Reader, clear_name, evaluate_on
from hatmatrix.data.readers.tokens import PADDING
from hatmatrix.engine import driver

PARTITION_ROWS = 200_000
MIN_THREADED_ROWS = 20_000
_MIN_ENCODED_ROWS = 2_000


class RawColumn(NamedTuple):
    """A column before type inference. Text is stripped, and dictionary-encoded if it repeats."""

    values: pl.Series
    codes: pl.Series | None = None

    def expand(self, values: pl.Series) -> pl.Series:
        """Return for each row the element of `values` that corresponds to its value."""
        return values if self.codes is None else values.gather(self.codes)


@dataclass
class FilePartition:
    """Consecutive rows of a file.

    Attributes
    ----------
    reader : Reader or None
        None if it would hold a file's bytes in memory; the file is then opened for each use.
    rows : slice
        The data rows, which exclude any row of totals.
    cache : ColumnCache or None
        Parsed columns by `index` and name. None on a cluster.
    """

    file: FileInfo
    reader: Reader | None
    has_stored_types: bool
    is_batched: bool = False  # Whether typed columns are decoded in batches on each pass.
    index: int = 0
    file_index: int = 0
    rows: slice = slice(None)
    cache: ColumnCache | None = None

    def open_reader(self) -> Reader:
        file = self.file
        return self.reader or open_reader(file.load_bytes(), file.options, file.required)

    def get_cached(self, *key: Any) -> pl.Series | None:
        if self.cache is None or (self.index, *key) not in self.cache:
            return None
        return self.cache.fetch((self.index, *key))

    def set_cached(self, values: pl.Series, *key: Any) -> None:
        if self.cache is not None:
            self.cache.store((self.index, *key), values)

    def load_columns(
        self, roles: Mapping[str, Role], as_text: Collection[str]
    ) -> dict[str, RawColumn]:
        """Return `read_columns`, from the cache where possible."""
        columns = {
            name: RawColumn(values, self.get_cached(name, "codes"))
            for name in roles
            if (values := self.get_cached(name)) is not None
        }
        with self.file.guard_read():
            if absent := {name: role for name, role in roles.items() if name not in columns}:
                columns |= self.read_columns(self.open_reader(), absent, as_text)[0]
        return columns

    def read_columns(
        self, reader: Reader, roles: Mapping[str, Role], as_text: Collection[str]
    ) -> tuple[dict[str, RawColumn], dict[str, set[str]]]:
        """Read and cache columns, and return them with the tokens that became null.

        The columns in `as_text` stay strings, unless the format stores their type.
        """
        file, columns, tokens = self.file, {}, {}
        indices = {name: file.get_index(name) for name in roles}
        own_roles: dict[int, Role] = {
            index: "text" if name in as_text and not reader.has_stored_types else roles[name]
            for name, index in indices.items()
            if index < file.width
        }
        if own_roles or (row_count := reader.get_row_count()) is None:
            own_roles = own_roles or {0: "text"}
            series = dict(zip(own_roles, reader.read(own_roles), strict=True))
            row_count = len(next(iter(series.values())))
        for name, index in indices.items():
            values = (
                series[index] if index < file.width else self.repeat_hive_value(index, row_count)
            )
            is_text = index >= file.width or needs_inference(values.dtype, own_roles[index], reader)
            columns[name] = RawColumn(values.cast(pl.String) if is_text else values)
        texts = {name: c.values for name, c in columns.items() if c.values.dtype == pl.String}
        apply: Any = driver.parallel_map if texts and row_count > MIN_THREADED_ROWS else map
        columns |= zip(texts, apply(_encode_text, texts.values()), strict=True)
        for name, (values, codes) in columns.items():
            tokens[name] = set(reader.missing_tokens.get(indices[name], ()))
            values = mask_missing(values, file.options.missing_texts, tokens[name])
            columns[name] = RawColumn(values, codes)
            if not self.is_batched or name in texts:
                if codes is not None:
                    self.set_cached(codes, name, "codes")
                self.set_cached(values, name)
        return columns, tokens

    def repeat_hive_value(self, index: int, row_count: int) -> pl.Series:
        value = self.file.hive_columns[self.file.header[index]]
        return pl.repeat(value, row_count, dtype=pl.String, eager=True)

    def iter_batches(self, roles: Mapping[str, Role]) -> Iterator[dict[str, pl.Series]]:
        """Yield columns whose stored types are final, in bounded memory."""
        missing, row_count = self.file.options.missing_texts, 0
        with self.file.guard_read():
            reader = self.open_reader()
            for batch in reader.iter_batches({self.file.get_index(n): r for n, r in roles.items()}):
                yield {
                    n: mask_missing(v, missing, set()) for n, v in zip(roles, batch, strict=True)
                }
                row_count += len(batch[0])
            if row_count != reader.get_row_count():
                raise ValueError(
                    f"it has {row_count:,} rows where {reader.get_row_count():,} are declared"
                )

    def describe_row(self, row: int, with_file: bool = False) -> str:
        """Describe the location of `row`, counted among `rows`."""
        with self.file.guard_read():
            location = self.open_reader().describe_row_location(row + (self.rows.start or 0))
        return f"{location} of {self.file.name}" if with_file else location


def split_file(file: FileInfo, is_only_file: bool, is_distributed: bool) -> Sequence[FilePartition]:
    """Return the partitions of `file`, and set its header."""
    content = file.load_bytes()
    with file.guard_read():
        is_on_disk = isinstance(content.storage, Path)
        if (
            is_only_file and content.size < limits.MAX_IN_MEMORY_BYTES // 2_000
        ):  # Saves system calls.
            content = content.with_storage(content.read(0, content.size))
        reader = open_reader(content, file.options, file.required)
        if reader.has_stored_types:
            # Compressed tightly, a short file may hold very many rows.
            fits_in_memory = (
                8 * (reader.get_row_count() or 0) * len(reader.names) <= limits.MAX_IN_MEMORY_BYTES
            )
            can_split = is_on_disk and not (is_only_file and fits_in_memory)
        else:
            can_split = reader.is_portable or not is_distributed
        parts = reader.split(PARTITION_ROWS) if can_split else [reader]
        file.set_header(parts[0].names)
    if parts[0] is not reader:
        return [
            FilePartition(file, part, reader.has_stored_types, reader.has_stored_types)
            for part in parts
        ]
    is_retained = is_only_file or not file.version or (is_on_disk and reader.has_stored_types)
    return [FilePartition(file, reader if is_retained else None, reader.has_stored_types)]


def needs_inference(dtype: pl.DataType, role: Role, reader: Reader) -> bool:
    """Return whether a column of `dtype` is typed from its text."""
    if dtype == pl.String or not reader.has_stored_types:
        return role == "text" or not dtype.is_numeric()
    return isinstance(dtype, pl.Categorical | pl.Enum) and role in ("number", "text")


def mask_missing(values: pl.Series, missing: Sequence[str], tokens: set[str]) -> pl.Series:
    """Replace the `missing` values by null, and add those that occur to `tokens`."""
    if not missing:
        return values
    values, listed = clear_name(values), pl.Series(missing)
    if isinstance(values.dtype, pl.String | pl.Categorical | pl.Enum):
        mask = values.cast(pl.String).is_in(listed.implode())
    elif values.dtype.is_numeric():
        # Compare at the column's precision: -999.9 as float32, and long integers exactly.
        codes = (
            listed.str.replace(",", ".").str.replace(r"\.0*$", "").cast(values.dtype, strict=False)
        )
        mask = values.is_in(codes.drop_nulls().implode())
    else:
        return values
    tokens.update(
        token.removesuffix(".0") for token in values.filter(mask).unique().cast(pl.String)
    )
    return pl.select(pl.when(~mask).then(values)).to_series()


def _encode_text(text: pl.Series) -> RawColumn:
    text, codes = clear_name(text), None
    if len(text) > _MIN_ENCODED_ROWS:
        head = text.head(_MIN_ENCODED_ROWS)
        if head.n_unique() < 0.97 * len(head):
            distinct = text.drop_nulls().unique(maintain_order=True)
            text, codes = distinct, text.cast(pl.Enum(distinct)).to_physical()
    return RawColumn(evaluate_on(text, pl.first().str.strip_chars(PADDING)), codes)
