"""The interface of a table that can be read repeatedly, in chunks."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.data.change_detection import ChangeDetector, make_edit_error
from hatmatrix.data.columns import Column, Values
from hatmatrix.data.provenance import Provenance
from hatmatrix.data.readers import Role
from hatmatrix.data.text import PAGE_ROWS
from hatmatrix.engine import driver
from hatmatrix.engine.accumulators import AccumulatorFactory
from hatmatrix.engine.dispatch import should_use_kernel
from hatmatrix.errors import DataError, quote, suggest_name

_INDEX_NAME = re.compile(r"__index_level_\d+__|__null_dask_index__")


class Chunk(NamedTuple):
    """The raw values of some columns, in `size` consecutive rows from index `start`."""

    start: int
    size: int
    columns: Mapping[str, Values]


class ChunkingOptions(NamedTuple):
    """The maximum rows per chunk, and the maximum partitions (one accumulator each) per pass."""

    max_rows: int = PAGE_ROWS
    max_partitions: int = 32


class Source(ABC):
    """A table of input data.

    Attributes
    ----------
    names : sequence of str
        The names of all columns.
    size : int
        The row count, known after the first call of `require_columns`.
    index_names : collection of str
        The columns that hold a pandas index, which ``.`` in a formula skips.
    is_mutable : bool
        Whether the caller can edit the values in place.
    is_distributed : bool
        Whether passes run on Dask, so that the rows must not be gathered in one process.
    paths : sequence
        The files that it reads.
    provenance : Provenance
        The paths as passed, which no output may overwrite.
    """

    label = "the data"
    names: Sequence[str]
    size: int
    index_names: Collection[str] = ()
    is_mutable = False
    is_distributed = False
    paths: Sequence[str | os.PathLike[str]] = ()
    provenance = Provenance()

    def __init__(self) -> None:
        self.columns: dict[str, Column] = {}

    @abstractmethod
    def _open_columns(self, roles: Mapping[str, Role]) -> Mapping[str, Column]:
        """Return the columns in `roles`, all of which are in `names`."""

    def require_columns(self, roles: Mapping[str, Role]) -> None:
        """Add the columns in `roles` to `columns`, or raise a `DataError` for an unknown name.

        If no column is required, the first readable one is opened to count the rows.
        """
        if not roles and not self.columns:
            for name in self.names[:-1]:
                with suppress(DataError):
                    return self.require_columns({name: "label"})
            roles = dict.fromkeys(self.names[-1:], "label")
        new_roles = {name: role for name, role in roles.items() if name not in self.columns}
        if unknown := new_roles.keys() - self.names:
            name = next(name for name in new_roles if name in unknown)
            suggestion = suggest_name(name, self.names)
            raise DataError(f"there is no column {quote(name)} in {self.label}. {suggestion}")
        if new_roles:
            self.columns = {**self.columns, **self._open_columns(new_roles)}

    def get_variable_names(self) -> list[str]:
        """Return the columns that ``.`` in a formula may stand for."""
        return [n for n in self.names if n not in self.index_names and not _INDEX_NAME.fullmatch(n)]

    def head(self, names: Sequence[str], row_count: int) -> Chunk:
        """Return at most the first `row_count` rows."""
        return self._read_chunk(names, 0, min(row_count, self.size, PAGE_ROWS))

    def fold(
        self, names: Sequence[str], factory: AccumulatorFactory, chunking: ChunkingOptions
    ) -> Any:
        """Run an accumulator over chunks of these columns, and return its result."""
        bounds = compute_chunk_bounds(self.size, chunking.max_rows)
        chunk_count = len(bounds) - 1
        partition_count = min(chunk_count, chunking.max_partitions) if chunk_count > 3 else 1
        partitions = [
            partial(self._iter_chunks, names, bounds[first : last + 1])
            for first, last in split_range(chunk_count, partition_count)
        ]
        return driver.fold_partitions(partitions, factory)

    def fold_verified(
        self,
        names: Sequence[str],
        factory: AccumulatorFactory,
        chunking: ChunkingOptions,
        verified: Collection[str],
    ) -> Any:
        """Run `fold`, and raise if a `verified` column differs from an earlier such pass."""
        return self._change_detector.run_pass(
            lambda composite: self.fold(names, composite, chunking), factory, verified, chunking
        )

    @cached_property
    def _change_detector(self) -> ChangeDetector:
        return ChangeDetector(make_edit_error, should_use_kernel(self.size * len(self.columns)))

    def describe_row_location(self, row: int) -> str:
        """Return the location of the row with index `row`, for an error message."""
        return f"row {row} (counting from 0)"

    @property
    def notes(self) -> Sequence[str]:
        """Notes for the summary on how the table was read."""
        return ()

    @property
    def pandas_index(self) -> Any:
        """The index, if the user passed a pandas frame."""
        return None

    def _get_column_index(self, name: str) -> int:
        if self.names.count(name) > 1:
            raise DataError(f"the data have several columns named {quote(name)}. Rename them.")
        return self.names.index(name)

    def _iter_chunks(self, names: Sequence[str], bounds: Sequence[int]) -> Iterator[Chunk]:
        return (self._read_chunk(names, start, stop) for start, stop in pairwise(bounds))

    def _read_chunk(self, names: Sequence[str], start: int, stop: int) -> Chunk:
        return Chunk(start, stop - start, {n: self.columns[n].read(start, stop) for n in names})


def split_range(length: int, part_count: int) -> Iterator[tuple[int, int]]:
    """Return the start and stop of `part_count` near-equal parts of ``range(length)``."""
    return pairwise([length * k // part_count for k in range(part_count + 1)])


def compute_chunk_bounds(size: int, max_rows: int) -> list[int]:
    """Return row indices that split each page into near-equal chunks of about `max_rows`."""
    if size <= min(max_rows, PAGE_ROWS):
        return [0, size]
    step = -(-PAGE_ROWS // -(-PAGE_ROWS // max_rows))
    # An odd multiple of 8 keeps a block's columns aligned and avoids cache set conflicts.
    step += (8 - step) % 16
    starts = np.add.outer(np.arange(0, size, PAGE_ROWS), np.arange(0, PAGE_ROWS, step)).ravel()
    return [*starts[starts < size].tolist(), size]
