"""Read Parquet and Arrow IPC files. Only the requested columns are decoded and converted."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import polars as pl
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from hatmatrix.data.arrow_types import (
    copy_unsupported,
    format_categories,
    get_declared_levels,
    get_pandas_columns,
    is_native_field,
    to_polars_series,
)
from hatmatrix.data.columns import Column, refuse_on_error, unwrap_extension
from hatmatrix.data.readers.byte_source import ByteSource
from hatmatrix.data.readers.options import Role
from hatmatrix.data.readers.reader import Reader
from hatmatrix.errors import DataError

_BATCH_CELLS = 250_000
_BUFFER_BYTES = 1 << 16


class Columnar(Reader):
    """A file, or a range of its rows. `kind` is "parquet", "ipc" or "stream".

    Polars is the faster decoder, but fails on a file with any column of a type that it lacks.
    PyArrow reads those files, and decodes a long row group in batches.
    """

    has_stored_types = True
    _keeps_unsupported = False

    def __init__(self, content: ByteSource, kind: str) -> None:
        super().__init__()
        self._content, self._kind = content, kind
        self._rows: range | None = None
        self._row_groups: range | None = None
        self._footer: Any = None
        self._schema: Any = None
        try:
            with self._open_arrow() as file:
                self._footer = file.metadata if kind == "parquet" else None
                self._schema = file.schema_arrow if kind == "parquet" else file.schema
        except pa.ArrowNotImplementedError:  # Polars' 128-bit integers
            self.names = self._scan().collect_schema().names()
        else:
            self.names = self._schema.names
        self.index_names, self._categorical_names = get_pandas_columns(self._schema)
        self._uses_polars = self._schema is None or (
            all(map(is_native_field, self._schema))
            and len(set(self.names)) == len(self.names)
            # Polars rejects the index -1, which pandas stores under a missing category.
            and (
                kind == "parquet" or not any(pa.types.is_dictionary(t) for t in self._schema.types)
            )
        )

    def get_row_count(self) -> int:
        return self._row_count if self._rows is None else len(self._rows)

    def describe_row_location(self, row: int) -> str:
        return super().describe_row_location(row + (self._rows.start if self._rows else 0))

    def split(self, max_rows: int) -> list[Self]:
        """Return readers of consecutive ranges of about `max_rows` rows, or of whole row groups."""
        if self._footer is None:
            if not self._uses_polars or self._kind == "stream":
                return [self]
            bounds = [0, *range(max_rows, self.get_row_count(), max_rows), self.get_row_count()]
            return [self._select_rows(range(*pair), None) for pair in pairwise(bounds)]
        readers = []
        first_group = start = stop = 0
        for group in range(1, self._footer.num_row_groups + 1):
            stop += self._footer.row_group(group - 1).num_rows
            if stop - start >= max_rows or group == self._footer.num_row_groups:
                readers.append(self._select_rows(range(start, stop), range(first_group, group)))
                first_group, start = group, stop
        return readers or [self]

    def get_empty_column(self, index: int) -> pl.Series:
        if self._schema is None:
            return pl.Series(dtype=self._scan().collect_schema().dtypes()[index])
        return self._convert(index, pa.nulls(0, self._schema.field(index).type))

    def read(self, roles: Mapping[int, Role]) -> list[pl.Series]:
        if self._uses_polars and self._row_groups is None:
            scan = self._scan()
            if self._rows is not None:
                scan = scan[self._rows.start : self._rows.stop]
            # Planning a projection takes as long as reading a small file.
            is_full = len(roles) == len(self.names)
            frame = (scan if is_full else scan.select(pl.nth(list(roles)))).collect()
            # Short columns are made contiguous once, rather than in every pass.
            columns = (frame.rechunk() if frame.height < 65_000 else frame).get_columns()
            columns = [columns[index] for index in roles] if is_full else columns
            if self._schema is not None and not self._categorical_names:
                return columns
            return list(map(self._convert, roles, columns, strict=True))
        batches = list(self.iter_batches(roles))
        return [pl.concat(parts) for parts in zip(*batches, strict=True)]

    def iter_batches(self, roles: Mapping[int, Role]) -> Iterator[list[pl.Series]]:
        """Yield at least one batch of the requested columns."""
        if self._uses_polars and self._row_groups is None:
            yield self.read(roles)
        elif not self.get_row_count():
            yield list(map(self.get_empty_column, roles))
        else:
            size = min(max(_BATCH_CELLS // len(roles), 2_000), 65_000)
            for batch in self._iter_arrow_batches(list(roles), size, self._row_groups):
                yield [self._convert(k, batch.column(self.names[k])) for k in roles]

    def iter_verbatim_batches(self, column_count: int) -> Iterator[Sequence[pl.Series]]:
        reader = copy(self)
        reader._keeps_unsupported = True
        return reader.iter_batches(dict.fromkeys(range(column_count), "text"))

    def add_metadata(self, index: int, column: Column) -> Column:
        """Add what the Polars dtype lacks: the time zone, and the order of categories."""
        if self._schema is None:
            return column
        field = self._schema.field(index)
        if pa.types.is_dictionary(field.type):
            return column.to_category(get_declared_levels(field, self._iter_dictionaries(index)))
        if field.name in self._categorical_names:
            # Parquet keeps the dictionary of text columns only.
            return column.to_category()
        if zone := getattr(field.type, "tz", None):
            return column.with_metadata(time_zone=zone)
        return column

    @cached_property
    def _row_count(self) -> int:
        if self._footer is not None:
            return int(self._footer.num_rows)
        if self._uses_polars:
            return int(self._scan().select(pl.len()).collect().item())
        return sum(map(len, self._iter_arrow_batches([0])))

    def _select_rows(self, rows: range, row_groups: range | None) -> Self:
        reader = copy(self)
        reader._rows, reader._row_groups = rows, row_groups
        return reader

    def _convert(self, index: int, values: Any) -> pl.Series:
        name, series = self.names[index], values
        try:
            with refuse_on_error(name, values):
                if not isinstance(series, pl.Series):
                    series = to_polars_series(series, self._schema.field(index))
                if isinstance(series.dtype, pl.Extension):
                    series = unwrap_extension(series, name)
                if name in self._categorical_names and series.dtype.is_temporal():
                    series = format_categories(series.to_arrow())
        except DataError:
            if not self._keeps_unsupported:
                raise
            series = copy_unsupported(values)
        return pl.Series(name, series)

    def _get_path(self) -> str | None:
        """Return the path, which is absolute and so no URL, if the libraries can encode it."""
        path = str(self._content.storage) if isinstance(self._content.storage, Path) else None
        return path if path and path.isprintable() else None

    def _scan(self) -> pl.LazyFrame:
        if self._kind == "stream":
            with self._content.open_stream() as stream:
                return pl.read_ipc_stream(stream).lazy()
        scan = pl.scan_parquet if self._kind == "parquet" else pl.scan_ipc
        return scan(
            self._get_path() or self._content.open_stream(), glob=False, hive_partitioning=False
        )

    @contextmanager
    def _open_arrow(self, indices: Sequence[int] = ()) -> Iterator[Any]:
        path = self._get_path()
        with pa.OSFile(path) if path else self._content.open_stream() as stream:
            if self._kind == "parquet":
                yield pq.ParquetFile(
                    stream,
                    metadata=self._footer,
                    buffer_size=_BUFFER_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
            else:
                open_ipc = pa.ipc.open_stream if self._kind == "stream" else pa.ipc.open_file
                yield open_ipc(stream, options=pa.ipc.IpcReadOptions(included_fields=list(indices)))

    def _iter_arrow_batches(
        self, indices: Sequence[int], size: int = 1, row_groups: Sequence[int] | None = None
    ) -> Iterator[Any]:
        with self._open_arrow(indices) as file:
            if self._kind == "parquet":
                names = [self.names[index] for index in indices]
                yield from file.iter_batches(size, row_groups, names, use_threads=False)
            elif self._kind == "stream":
                yield from file
            else:
                yield from map(file.get_batch, range(file.num_record_batches))

    def _iter_dictionaries(self, index: int) -> Iterator[Any]:
        if self._footer is None:
            yield from (batch.column(0).dictionary for batch in self._iter_arrow_batches([index]))
            return
        for group in self._row_groups or range(self._footer.num_row_groups):
            for batch in self._iter_arrow_batches([index], 1_024, [group]):
                if len(dictionary := batch.column(0).dictionary):
                    yield dictionary
                    break
