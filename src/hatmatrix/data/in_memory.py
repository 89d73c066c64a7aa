"""The source for columns that the library itself holds: samples, stored rows and batches."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, Self

import numpy as np

from hatmatrix.data.categorical import Categorical, concatenate_categoricals
from hatmatrix.data.columns import Column, Values, to_column
from hatmatrix.data.integers import concatenate_numbers
from hatmatrix.data.readers import Role
from hatmatrix.data.source import Chunk, ChunkingOptions, Source
from hatmatrix.engine.accumulators import ListAccumulator


class InMemorySource(Source):
    """Columns in memory, optionally a range of the rows of a `parent` source.

    The parent supplies the label, the notes and row locations, which start at its `first_row`.
    """

    def __init__(
        self,
        columns: Mapping[str, Column],
        size: int,
        parent: Source | None = None,
        first_row: int = 0,
    ) -> None:
        self.columns, self.names, self.size = dict(columns), list(columns), size
        self._parent, self._first_row = parent, first_row
        self._max_rows: int | None = None
        if parent is not None:
            self.label, self.index_names = parent.label, parent.index_names
            self.provenance = parent.provenance

    @classmethod
    def from_values(cls, values: Mapping[str, Values], templates: Mapping[str, Column]) -> Self:
        """Hold `values`, with the kinds and metadata of the columns in `templates`."""
        columns = {name: hold_values(templates[name], column) for name, column in values.items()}
        source = cls(columns, len(next(iter(values.values()))))
        source.values = dict(values)
        return source

    @classmethod
    def from_source(cls, parent: Source, max_rows: int | None = None) -> Self:
        """Load each column of `parent` when it is required: every row, or the first `max_rows`."""
        source = cls({}, 0, parent)
        source.names, source._max_rows = parent.names, max_rows
        return source

    @classmethod
    def from_batch(cls, frame: Any, parent: Source, first_row: int) -> Self:
        """Hold a frame of the rows of `parent` that start at `first_row`."""
        columns = {n: to_column(frame[n], n).conform_to(parent.columns[n]) for n in frame.columns}
        return cls(columns, len(frame), parent, first_row)

    @cached_property
    def values(self) -> dict[str, Values]:
        """The full values of the required columns."""
        return gather_columns(self, list(self.columns))

    def get_numbers(self, name: str) -> np.ndarray:
        """Return a column as float64, also if it holds booleans or numeric levels."""
        values = self.values[name]
        if isinstance(values, Categorical):
            return values.map_levels(values.levels, np.nan, float)
        return np.array(values, float)

    def take(self, rows: np.ndarray) -> InMemorySource:
        selected = {name: values.take(rows, 0) for name, values in self.values.items()}
        return InMemorySource.from_values(selected, self.columns)

    def with_column(self, name: str, values: np.ndarray) -> InMemorySource:
        """Return these rows with one column added or replaced."""
        source = InMemorySource({**self.columns, name: to_column(values, name)}, len(values), self)
        source.names = list(dict.fromkeys([*self.names, name]))
        return source

    def describe_row_location(self, row: int) -> str:
        if self._parent is None:
            return super().describe_row_location(row)
        return self._parent.describe_row_location(self._first_row + row)

    @property
    def notes(self) -> Sequence[str]:
        return () if self._parent is None else self._parent.notes

    def _open_columns(self, roles: Mapping[str, Role]) -> Mapping[str, Column]:
        parent, names = self._parent, list(roles)
        assert parent is not None
        parent.require_columns(roles)
        vars(self).pop("values", None)
        values: Mapping[str, Values]
        if not parent.size:
            values = dict.fromkeys(names, np.empty(0))
        elif self._max_rows is None:
            self.size, values = parent.size, gather_columns(parent, names)
        else:
            _, self.size, values = parent.head(names, self._max_rows)
        return {name: hold_values(parent.columns[name], values[name]) for name in names}


def gather_columns(
    source: Source,
    names: Sequence[str],
    select: Callable[[Chunk], Mapping[str, Values]] = attrgetter("columns"),
) -> dict[str, Values]:
    """Return full columns, or the concatenation of what `select` returns for each chunk."""
    chunks = source.fold(names, partial(ListAccumulator, select), ChunkingOptions())
    return {name: concatenate_values([chunk[name] for chunk in chunks]) for name in names}


def concatenate_values(parts: Sequence[Any]) -> Values:
    return (
        concatenate_categoricals(parts)
        if isinstance(parts[0], Categorical)
        else concatenate_numbers(parts)
    )


def hold_values(template: Column, values: Values) -> Column:
    """Return a column of `values` with the kind and metadata of `template`."""
    return template._replace(read=partial(_slice_values, values))


def _slice_values(values: Values, start: int, stop: int) -> Values:
    return values[start:stop]
