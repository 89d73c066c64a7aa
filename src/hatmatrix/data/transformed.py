"""Columns that are derived from other rows, and the source that adds them to its parent's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from hatmatrix.data.columns import Column, Values
from hatmatrix.data.readers import Role
from hatmatrix.data.source import Chunk, ChunkingOptions, Source
from hatmatrix.engine.accumulators import AccumulatorFactory, MappedAccumulator


class SourceTransform(ABC):
    """Derives columns for any chunk of a source, so that partition boundaries do not matter.

    Attributes
    ----------
    columns : mapping
        The kind and metadata of each derived column.
    required : sequence of str
        The columns of the chunk that `derive_columns` reads.
    """

    columns: Mapping[str, Column]
    required: Sequence[str] = ()

    @abstractmethod
    def derive_columns(self, chunk: Chunk, names: Sequence[str]) -> Mapping[str, Values]:
        """Return these derived columns for the rows of `chunk`."""


class AppendedColumns(SourceTransform):
    """Columns that were computed in advance. The source starts at their row `first_row`."""

    def __init__(
        self, columns: Mapping[str, Column], values: Mapping[str, Values], first_row: int = 0
    ) -> None:
        self.columns, self.values, self._first_row = columns, values, first_row

    def derive_columns(self, chunk: Chunk, names: Sequence[str]) -> Mapping[str, Values]:
        start = self._first_row + chunk.start
        return {name: self.values[name][start : start + chunk.size] for name in names}


class TransformedSource(Source):
    """The rows of `parent`, with the columns of `transform` added. Read it by `fold` and `head`."""

    def __init__(self, parent: Source, transform: SourceTransform) -> None:
        self.parent, self.transform = parent, transform
        self.columns = {**parent.columns, **transform.columns}
        self.names = [*parent.names, *(n for n in transform.columns if n not in parent.names)]
        self.size, self.label, self.paths = parent.size, parent.label, parent.paths
        self.index_names = {*parent.index_names, *self.names[len(parent.names) :]}
        self.is_mutable, self.is_distributed = parent.is_mutable, parent.is_distributed
        self.provenance = parent.provenance

    def _open_columns(self, roles: Mapping[str, Role]) -> Mapping[str, Column]:
        self.parent.require_columns(roles)
        return {name: self.parent.columns[name] for name in roles}

    def head(self, names: Sequence[str], row_count: int) -> Chunk:
        chunk = self.parent.head(self._list_parent_names(names), row_count)
        return _add_columns(self.transform, names, chunk)

    def fold(
        self, names: Sequence[str], factory: AccumulatorFactory, chunking: ChunkingOptions
    ) -> Any:
        mapped = partial(MappedAccumulator, partial(_add_columns, self.transform, names), factory)
        return self.parent.fold(self._list_parent_names(names), mapped, chunking)

    def describe_row_location(self, row: int) -> str:
        return self.parent.describe_row_location(row)

    @property
    def notes(self) -> Sequence[str]:
        return self.parent.notes

    @property
    def pandas_index(self) -> Any:
        return self.parent.pandas_index

    def _list_parent_names(self, names: Sequence[str]) -> list[str]:
        own = [name for name in names if name not in self.transform.columns]
        return [*dict.fromkeys([*own, *self.transform.required])] if len(own) < len(names) else own


def _add_columns(transform: SourceTransform, names: Sequence[str], chunk: Chunk) -> Chunk:
    if derived := [name for name in names if name in transform.columns]:
        columns = {**chunk.columns, **transform.derive_columns(chunk, derived)}
        return chunk._replace(columns={name: columns[name] for name in names})
    return chunk
