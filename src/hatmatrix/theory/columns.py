"""Columns of any source, as NumPy arrays."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hatmatrix.data.categorical import Categorical
from hatmatrix.data.in_memory import InMemorySource
from hatmatrix.data.source import Chunk, Source
from hatmatrix.errors import DataError, quote


def require_numbers(source: Source, names: Sequence[str]) -> None:
    source.require_columns(dict.fromkeys(names, "number"))
    for name in names:
        if source.columns[name].kind == "category":
            raise DataError(
                f"column {quote(name)} holds categories, and moments need numbers. Leave it out, "
                "or replace it with columns of 0 and 1."
            )


def as_numbers(chunk: Chunk, names: Sequence[str]) -> list[np.ndarray]:
    """Return each column of a chunk, and of any 2-D array in it. True and False are 1 and 0."""
    arrays: list[np.ndarray] = []
    for values in map(chunk.columns.__getitem__, names):
        if isinstance(values, Categorical):
            values = values.map_levels(values.levels, np.nan, float)
        arrays.extend(values.T if values.ndim == 2 else [values])
    return arrays


class ColumnArrays(Mapping[str, np.ndarray]):
    """The columns as a user's function sees them: ``d["x"]`` or ``d.x`` is a NumPy array."""

    def __init__(self, source: InMemorySource) -> None:
        self._source = source

    def __getitem__(self, name: str) -> np.ndarray:
        self._source.require_columns({name: "any"})
        column = self._source.columns[name]
        values = column.read(0, self._source.size)
        if not isinstance(values, Categorical):
            return values.astype(float)
        if column.kind == "boolean":
            booleans = values.map_levels(values.levels, np.nan, float)
            return booleans if np.isnan(booleans).any() else booleans.astype(bool)
        return values.map_levels(values.levels, None, object)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __contains__(self, name: object) -> bool:
        return name in self._source.names

    def __iter__(self) -> Iterator[str]:
        return iter(self._source.names)

    def __len__(self) -> int:
        return len(self._source.names)
