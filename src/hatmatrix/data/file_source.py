"""One table in any number of files of any size."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from operator import call
from typing import Any

import polars as pl

from hatmatrix.data.columns import Column, to_column
from hatmatrix.data.partitioned import Partition, PartitionedSource, ThreadExecutor, without_values
from hatmatrix.data.readers import Role
from hatmatrix.data.readers import byte_source as limits
from hatmatrix.data.readers.column_cache import ColumnCache
from hatmatrix.data.readers.file_info import FileInfo
from hatmatrix.data.readers.partitions import MIN_THREADED_ROWS, FilePartition, split_file
from hatmatrix.data.readers.scanning import ColumnScan, PartitionScan, scan_partition
from hatmatrix.data.readers.schema import (
    ColumnSchema,
    concatenate,
    find_common_dtype,
    iter_typed_batches,
)
from hatmatrix.data.readers.text_column import TextColumn
from hatmatrix.data.readers.totals import TotalsDetector
from hatmatrix.data.readers.type_inference import InferredType, infer_type
from hatmatrix.data.source import Chunk, ChunkingOptions, Source
from hatmatrix.engine import driver
from hatmatrix.engine.accumulators import AccumulatorFactory
from hatmatrix.errors import format_count, quote_list


class FileSource(PartitionedSource):
    """Files whose rows follow one another, with columns matched by name.

    Parameters
    ----------
    levels : mapping
        For new rows, the levels of a fit, to which text is matched.
    can_hold : bool
        Whether to keep the columns in memory if the first ones requested are small.
    """

    def __init__(
        self,
        files: Sequence[FileInfo],
        executor: ThreadExecutor,
        levels: Mapping[str, Sequence[str]] = {},
        notes: Sequence[str] = (),
        can_hold: bool = True,
    ) -> None:
        super().__init__(executor)
        is_only_file = len(files) == 1 and not self.is_distributed
        split = partial(split_file, is_only_file=is_only_file, is_distributed=self.is_distributed)
        groups = list(executor.map(split, files))
        self.files = [group[0].file for group in groups]
        self.partitions = [partition for group in groups for partition in group]
        self.paths = [file.path for file in self.files if file.path]
        self.schemas: dict[str, ColumnSchema] = {}
        suffix = f" and {format_count(len(files) - 1, 'more file')}" if len(files) > 1 else ""
        self.label = files[0].name + suffix
        self.names = list({name: None for file in self.files for name in file.indices})
        self.index_names = [n for g in groups if g[0].reader for n in g[0].reader.index_names]
        self._levels, self._notes = levels, dict.fromkeys(notes)
        self._is_held = can_hold and not self.is_distributed
        self._is_whole = is_only_file and len(self.partitions) == 1 and not groups[0][0].is_batched
        self._cache = None if self.is_distributed else ColumnCache(self.label, 0)
        file_indices = [index for index, group in enumerate(groups) for _ in group]
        for index, partition in enumerate(self.partitions):
            partition.index, partition.file_index = index, file_indices[index]
            partition.cache = self._cache

    def _open_columns(self, roles: Mapping[str, Role]) -> Mapping[str, Column]:
        for file in self.files:
            for name in roles:
                file.get_index(name)
        is_first = not self.schemas
        if self._cache is not None and is_first:
            self._cache.free_bytes = self._get_cache_size(len(roles))
        scans = self._infer_schemas(roles)
        if is_first:
            self._trim_totals(scans)
            self._set_partition_sizes(
                len(range(s.row_count)[p.rows]) for p, s in zip(self.partitions, scans, strict=True)
            )
            self._is_held &= (
                self._is_whole or 8 * self.size * len(roles) <= limits.MAX_IN_MEMORY_BYTES
            )
        if not self._is_held or not self.size:
            return {name: without_values(self._make_column(name, None)) for name in roles}
        parts = self._executor.map(
            partial(_load_batches, {n: self.schemas[n] for n in roles}), self.partitions
        )
        batches = [batch for part in parts for batch in part]
        if self._cache is not None:
            self._cache.clear()
        return {n: self._make_column(n, concatenate([b[n] for b in batches])) for n in roles}

    def _get_partitions(self, names: Sequence[str]) -> Sequence[Partition]:
        return [partial(_iter_frames, self._get_schemas(names, p), p) for p in self.partitions]

    def head(self, names: Sequence[str], row_count: int) -> Chunk:
        return (Source if self._is_held else PartitionedSource).head(self, names, row_count)

    def fold(
        self, names: Sequence[str], factory: AccumulatorFactory, chunking: ChunkingOptions
    ) -> Any:
        return (Source if self._is_held and self.size else PartitionedSource).fold(
            self, names, factory, chunking
        )

    def describe_row_location(self, row: int) -> str:
        index = bisect_right(self._starts, row) - 1
        return self.partitions[index].describe_row(row - self._starts[index], len(self.files) > 1)

    @property
    def notes(self) -> Sequence[str]:
        return list(self._notes)

    def _get_schemas(
        self, names: Sequence[str], partition: FilePartition
    ) -> dict[str, ColumnSchema]:
        return {name: self.schemas[name].restrict_to(partition.index) for name in names}

    def _get_cache_size(self, column_count: int) -> float:
        """Return the bytes of parsed columns to keep in memory before using a temporary file."""
        if self._is_whole:
            return math.inf
        row_count = sum(p.reader.estimate_row_count() for p in self.partitions if p.reader)
        if 8 * row_count * column_count > limits.MAX_IN_MEMORY_BYTES:
            return 0  # Holding a part would cost memory and save little.
        return limits.MAX_IN_MEMORY_BYTES // (1 if self._is_held else 12)

    def _infer_schemas(self, roles: Mapping[str, Role]) -> list[PartitionScan]:
        """Read the columns in `roles` once, and add their schemas and notes."""
        scans = list(self._executor.map(partial(scan_partition, roles, ()), self.partitions))
        self._rescan_as_text(roles, scans)
        columns = {}
        for name, role in roles.items():
            pairs = [
                (p, scan.columns[name]) for p, scan in zip(self.partitions, scans, strict=True)
            ]
            if pairs := [(p, scan) for p, scan in pairs if scan.dtype == pl.String]:
                columns[name] = TextColumn(name, role, pairs, self._executor.map)
        is_threaded = self._is_whole and columns and scans[0].row_count > MIN_THREADED_ROWS
        apply: Any = driver.parallel_map if is_threaded else map
        results = apply(lambda c: infer_type(c, self._levels.get(c.name)), columns.values())
        inferred = dict(zip(columns, results, strict=True))

        schemas, names_by_tokens = {}, defaultdict(list)
        for name, role in roles.items():
            column_scans = [scan.columns[name] for scan in scans]
            schemas[name] = self._make_schema(name, role, column_scans, inferred.get(name))
            tokens = {token for scan in column_scans for token in scan.missing_tokens}
            tokens |= columns[name].missing_tokens if name in columns else set()
            names_by_tokens[tuple(sorted(tokens - {""}))].append(name)
        self.schemas = self.schemas | schemas
        for partition, scan in zip(self.partitions, scans, strict=True):
            self._add_notes(scan.notes, partition.file)
        for listed, names in names_by_tokens.items():
            if listed:
                self._add_notes([f"Read {quote_list(listed)} as missing in {quote_list(names)}."])
        self._add_notes([note for column in columns.values() for note in column.notes])
        return scans

    def _rescan_as_text(self, roles: Mapping[str, Role], scans: Sequence[PartitionScan]) -> None:
        """Where a column is text in any partition, the numbers parsed in others are tentative."""
        undeclared = [
            (index, name, column.dtype)
            for index, scan in enumerate(scans)
            for name, column in scan.columns.items()
            if not column.is_declared
        ]
        text_names = {name for _, name, dtype in undeclared if dtype == pl.String}
        pending: dict[int, dict[str, Role]] = defaultdict(dict)
        for index, name, dtype in undeclared:
            if name in text_names and dtype.is_numeric():
                pending[index][name] = roles[name]
        tasks = [partial(scan_partition, r, r, self.partitions[k]) for k, r in pending.items()]
        for index, scan in zip(pending, self._executor.map(call, tasks), strict=False):
            scans[index].columns.update(scan.columns)

    def _make_schema(
        self, name: str, role: Role, scans: Sequence[ColumnScan], inferred: InferredType | None
    ) -> ColumnSchema:
        dtypes: dict[pl.DataType, str] = {}
        for partition, scan in zip(self.partitions, scans, strict=True):
            is_text = inferred and scan.dtype == pl.String
            for dtype in inferred.dtypes if inferred and is_text else {scan.dtype} - {pl.Null()}:
                dtypes.setdefault(dtype, partition.file.name)
        nulls = frozenset(index for index, scan in enumerate(scans) if scan.dtype == pl.Null)
        converters = inferred.converters if inferred else {}
        return ColumnSchema(role, find_common_dtype(name, dtypes), converters, nulls)

    def _trim_totals(self, scans: Sequence[PartitionScan]) -> None:
        for _, group in groupby(self.partitions, lambda partition: partition.file_index):
            partitions = list(group)
            file_scans = [scans[partition.index] for partition in partitions]
            detector = TotalsDetector(partitions, file_scans, self.schemas, self._executor.map)
            self._add_notes(detector.trim_rows(), partitions[0].file)

    def _make_column(self, name: str, values: pl.Series | None) -> Column:
        """Return a column with the schema's type and the files' metadata."""
        dtype = self.schemas[name].dtype
        is_exact = values is not None and values.dtype == dtype
        column = to_column(values if is_exact else pl.Series(dtype=dtype), name)
        for partition in self.partitions:
            if (
                partition.has_stored_types
                and (index := partition.file.get_index(name)) < partition.file.width
            ):
                with partition.file.guard_read():
                    column = partition.open_reader().add_metadata(index, column)
        if values is None or is_exact:
            return column
        return column._replace(read=to_column(values, name).conform_to(column).read)

    def _add_notes(self, notes: Sequence[str], file: FileInfo | None = None) -> None:
        prefix = f"{file.name}: " if file and len(self.files) > 1 else ""
        self._notes |= {prefix + note: None for note in notes}


def _iter_frames(schemas: Mapping[str, ColumnSchema], partition: FilePartition) -> Iterator[Any]:
    return map(pl.DataFrame, iter_typed_batches(schemas, partition))


def _load_batches(schemas: Mapping[str, ColumnSchema], partition: FilePartition) -> list[Any]:
    return list(iter_typed_batches(schemas, partition))
