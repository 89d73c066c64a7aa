"""A text column across all partitions, with the map-reduce operations of type inference."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import filterfalse
from typing import Any, NamedTuple

import polars as pl

from hatmatrix.data.readers.options import Role
from hatmatrix.data.readers.partitions import FilePartition, RawColumn
from hatmatrix.data.readers.scanning import ColumnScan
from hatmatrix.data.readers.tokens import MISSING_VALUE_PATTERN
from hatmatrix.errors import DataError, LimitError, quote

MAX_DISTINCT_VALUES = 1_000_000
"""Of a partitioned column that is neither numbers nor dates, unless it is used as labels."""

type Map = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]
"""Applies a function to items, on threads or on a cluster, and yields the results in order."""


class Cell(NamedTuple):
    partition_index: int
    row: int
    text: str


class TextColumn:
    """The partitions in which a column is text. Inference adds to `notes` and `missing_tokens`."""

    def __init__(
        self,
        name: str,
        role: Role,
        scans: Sequence[tuple[FilePartition, ColumnScan]],
        map_function: Map,
    ) -> None:
        self.name, self.role = name, role
        self.partitions = {partition.index: partition for partition, _ in scans}
        self.scans = {partition.index: scan for partition, scan in scans}
        self.sample = list({value: None for _, scan in scans for value in scan.sample})
        self.is_complete = all(scan.is_complete for _, scan in scans)
        self.notes: list[str] = []
        self.missing_tokens: set[str] = set()
        self._map = map_function

    @cached_property
    def present_sample(self) -> list[str]:
        return list(filterfalse(re.compile(MISSING_VALUE_PATTERN).match, self.sample))

    def map(self, make_function: Callable[[FilePartition], Callable[..., Any]]) -> Iterator[Any]:
        """Yield ``make_function(partition)(raw_column, partition)`` for each partition."""
        items = [(make_function(partition), partition) for partition in self.partitions.values()]
        return iter(self._map(partial(_apply, self.name, self.role), items))

    @cached_property
    def value_counts(self) -> pl.DataFrame:
        """Each distinct `text`, with its `count` and its first `partition` and `row`, in order."""
        frames: list[pl.DataFrame] = []
        for frame in self.map(lambda _: _count_values):
            frames.append(frame)
            if sum(map(len, frames[1:])) > len(frames[0]):
                frames = [_merge_counts(frames)]
                self.check_distinct_count(len(frames[0]))
        return _merge_counts(frames) if len(frames) > 1 else frames[0]

    def check_distinct_count(self, count: int) -> None:
        is_limited = self.role in ("number", "any") and len(self.partitions) > 1
        if is_limited and count > MAX_DISTINCT_VALUES:
            raise LimitError(
                f"column {quote(self.name)} in {self.get_file_name()} is text with more than "
                f"{MAX_DISTINCT_VALUES:,} distinct values. If it is an identifier, omit it; if it "
                "holds numbers or dates, convert it."
            )

    def get_present_values(self) -> pl.Series:
        """Return all distinct values that would not be missing among numbers."""
        text = self.value_counts["text"]
        return text.filter(~text.str.contains(MISSING_VALUE_PATTERN))

    def has_match(self, pattern: str) -> bool:
        if any(map(re.compile(pattern).search, self.present_sample)):
            return True
        return not self.is_complete and self.get_present_values().str.contains(pattern).any()

    def matches_all(self, pattern: str) -> bool:
        return all(map(re.compile(pattern).search, self.present_sample)) and (
            self.is_complete or self.get_present_values().str.contains(pattern).all()
        )

    def find_cell(self, text: str) -> Cell:
        row = self.value_counts.row(by_predicate=pl.col("text") == text, named=True)
        return Cell(row["partition"], row["row"], text)

    def describe_cell(self, cell: Cell) -> str:
        location = self.partitions[cell.partition_index].describe_row(cell.row)
        return f"{location} has {quote(cell.text)}"

    def get_file_name(self, cell: Cell | None = None) -> str:
        return self.partitions[cell.partition_index if cell else min(self.partitions)].file.name

    def make_error(self, problem: str, cell: Cell, advice: str) -> DataError:
        return DataError(
            f"column {quote(self.name)} in {self.get_file_name(cell)} {problem} "
            f"{self.describe_cell(cell)}{advice}"
        )


def _apply(name: str, role: Role, item: tuple[Callable[..., Any], FilePartition]) -> Any:
    function, partition = item
    return function(partition.load_columns({name: role}, [name])[name], partition)


def _count_values(column: RawColumn, partition: FilePartition) -> pl.DataFrame:
    rows = column.expand(column.values)[partition.rows].to_frame("text").with_row_index("row")
    groups = rows.drop_nulls().group_by("text", maintain_order=True)
    counts = groups.agg(pl.first("row"), count=pl.len().cast(pl.Int64))
    return counts.with_columns(partition=partition.index)


def _merge_counts(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    groups = pl.concat(frames).group_by("text", maintain_order=True)
    return groups.agg(pl.first("row"), pl.sum("count"), pl.first("partition"))
