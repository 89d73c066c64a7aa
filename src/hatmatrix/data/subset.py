"""Sources over some rows of another. Their errors locate a row in the parent."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from hatmatrix.data.categorical import Categorical
from hatmatrix.data.columns import Column, Values
from hatmatrix.data.in_memory import concatenate_values, gather_columns, hold_values
from hatmatrix.data.readers import Role
from hatmatrix.data.source import Chunk, ChunkingOptions, Source
from hatmatrix.engine.accumulators import AccumulatorFactory, ListAccumulator, MappedAccumulator


class RowSelection:
    """The distinct `rows` of `parent`, in that order. Each column is copied on first use."""

    def __init__(self, parent: Source, rows: np.ndarray, values: Mapping[str, Values] = {}) -> None:
        self.parent, self.rows, self._values = parent, rows, dict(values)

    def load_columns(self, roles: Mapping[str, Role]) -> Mapping[str, Values]:
        if names := [name for name in roles if name not in self._values]:
            self.parent.require_columns({name: roles[name] for name in names})
            if 2 * len(self.rows) > self.parent.size and not self.parent.is_distributed:
                columns, order = gather_columns(self.parent, names), self.rows
            else:
                ascending = np.sort(self.rows)
                subset = StreamedSubset(self.parent, ascending)
                columns, order = gather_columns(subset, names), ascending.searchsorted(self.rows)
            self._values |= {name: columns.pop(name).take(order, 0) for name in names}
        return self._values


class _Subset(Source):
    def __init__(self, parent: Source, rows: np.ndarray) -> None:
        super().__init__()
        self._parent, self._rows, self.size = parent, rows, len(rows)
        self.names, self.index_names, self.label = parent.names, parent.index_names, parent.label
        self.paths, self.provenance = parent.paths, parent.provenance

    def describe_row_location(self, row: int) -> str:
        return self._parent.describe_row_location(int(self._rows[row]))

    @cached_property
    def pandas_index(self) -> Any:
        index = self._parent.pandas_index
        return None if index is None else index[self._rows]


class SubsetSource(_Subset):
    """A range of a `RowSelection`, in memory."""

    def __init__(self, selection: RowSelection, start: int, stop: int) -> None:
        super().__init__(selection.parent, selection.rows[start:stop])
        self._selection, self._range = selection, slice(start, stop)

    def _open_columns(self, roles: Mapping[str, Role]) -> Mapping[str, Column]:
        values, templates = self._selection.load_columns(roles), self._parent.columns
        return {
            name: hold_values(templates[name], _drop_unused_levels(values[name][self._range]))
            for name in roles
        }


def _drop_unused_levels(values: Values) -> Values:
    """Work on a factor is linear in its levels, which may far outnumber the rows of a subset."""
    if not isinstance(values, Categorical) or len(values.levels) <= max(len(values), 2):
        return values
    used, codes = np.unique(np.append(values.codes, -1), return_inverse=True)
    return Categorical(codes[:-1] - 1, [values.levels[code] for code in used[1:].tolist()])


class StreamedSubset(_Subset):
    """The ascending `rows` of `parent`, which each pass reads again."""

    def __init__(self, parent: Source, rows: np.ndarray) -> None:
        super().__init__(parent, rows)
        self.columns, self.is_distributed = dict(parent.columns), parent.is_distributed

    def _open_columns(self, roles: Mapping[str, Role]) -> Mapping[str, Column]:
        self._parent.require_columns(roles)
        return {name: self._parent.columns[name] for name in roles}

    def head(self, names: Sequence[str], row_count: int) -> Chunk:
        first = StreamedSubset(self._parent, self._rows[:row_count])
        chunks = first.fold(names, partial(ListAccumulator, lambda c: c.columns), ChunkingOptions())
        return Chunk(0, first.size, {n: concatenate_values([c[n] for c in chunks]) for n in names})

    def fold(
        self, names: Sequence[str], factory: AccumulatorFactory, chunking: ChunkingOptions
    ) -> Any:
        mapped = partial(MappedAccumulator, partial(_select_rows, self._rows), factory)
        return self._parent.fold(names, mapped, chunking)


def _select_rows(rows: np.ndarray, chunk: Chunk) -> Chunk | None:
    start, stop = rows.searchsorted([chunk.start, chunk.start + chunk.size]).tolist()
    if start == stop:
        return None
    offsets = rows[start:stop] - chunk.start
    return Chunk(start, stop - start, {n: v.take(offsets, 0) for n, v in chunk.columns.items()})
