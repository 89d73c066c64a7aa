"""The first pass over a partition: count its rows, and summarize each requested column."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from hatmatrix.data.readers.non_data_rows import Footer, SummaryLabel
from hatmatrix.data.readers.options import Role
from hatmatrix.data.readers.partitions import FilePartition, RawColumn, needs_inference
from hatmatrix.data.readers.reader import Reader

_MAX_COMPLETE_SAMPLE = 5_000
_PARTIAL_SAMPLE = 200


@dataclass
class ColumnScan:
    """What one partition shows of one column."""

    dtype: pl.DataType  # String if type inference is needed; Null if all values are missing.
    is_declared: bool  # By the format, so that digits can be text.
    missing_tokens: set[str] = field(default_factory=set)
    sample: list[str] = field(default_factory=list)  # The first distinct values of text.
    is_complete: bool = True  # Whether `sample` has all of them.
    is_point_ambiguous: bool = False
    has_unquoted_na: bool = False
    total: float = math.nan  # The sum and the last of parsed numbers, to detect a row of totals.
    last: float = math.nan


class PartitionScan(NamedTuple):
    row_count: int
    columns: dict[str, ColumnScan]
    notes: list[str]
    first_label: SummaryLabel | None
    footer: Footer | None


def scan_partition(
    roles: Mapping[str, Role], as_text: Collection[str], partition: FilePartition
) -> PartitionScan:
    file, scans = partition.file, {}
    with file.guard_read():
        reader = partition.open_reader()
        row_count = reader.get_row_count() if partition.is_batched else None
        for name, role in roles.items() if partition.is_batched else ():
            if (index := file.get_index(name)) < file.width and not file.options.missing:
                dtype = reader.get_empty_column(index).dtype
                if not needs_inference(dtype, role, reader):
                    scans[name] = ColumnScan(dtype, True)
        if unread := {name: role for name, role in roles.items() if name not in scans}:
            columns, tokens = partition.read_columns(reader, unread, as_text)
            for name, column in columns.items():
                is_declared = reader.has_stored_types and file.get_index(name) < file.width
                scans[name] = ColumnScan(column.values.dtype, is_declared, tokens[name])
                _summarize_column(column, scans[name], reader)
                row_count = len(column.values if column.codes is None else column.codes)
    return PartitionScan(row_count or 0, scans, reader.notes, reader.first_label, reader.footer)


def _summarize_column(column: RawColumn, scan: ColumnScan, reader: Reader) -> None:
    values = column.values
    if values.null_count() == len(values) and not (scan.is_declared and scan.dtype != pl.String):
        scan.dtype = pl.Null()
    elif scan.dtype == pl.String:
        values = values.drop_nulls() if values.has_nulls() else values
        scan.is_complete = len(values) <= _MAX_COMPLETE_SAMPLE
        sample = values if scan.is_complete else values.head(_PARTIAL_SAMPLE)
        scan.sample = list(dict.fromkeys(sample.to_list()))
        scan.is_point_ambiguous = reader.is_point_ambiguous
        may_have_na = "NA" in scan.sample or not scan.is_complete
        scan.has_unquoted_na = not may_have_na or reader.has_unquoted_na()
    elif reader.footer is not None and (last := values[-1]) is not None:
        scan.total, scan.last = float(values.sum()), last
