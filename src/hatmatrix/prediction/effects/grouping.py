"""The groups of training rows that `by` defines: the observed combinations of some columns."""

import datetime
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from hatmatrix.data.categorical import get_sort_key
from hatmatrix.data.columns import Column, Values, to_categorical
from hatmatrix.data.readers import Role
from hatmatrix.data.times import to_wall_clock
from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.errors import DataError, LimitError, quote, quote_list, require_column_name
from hatmatrix.model.operator import Operator


class Grouping(NamedTuple):
    """Groups in sorted order. A missing value is a level of its own, None, and comes last.

    Attributes
    ----------
    levels : mapping
        For each column, the index of each of its levels.
    keys : ndarray of shape (groups,)
        Each group's level indices, as one mixed-radix integer.
    """

    levels: Mapping[str, Mapping[Any, int]] = {}
    keys: np.ndarray = np.zeros(1, np.intp)

    @classmethod
    def from_columns(cls, operator: Operator, by: Any, max_count: int) -> Self:
        """Find the groups of `by`, which is None, a column name or a list, in one pass."""
        requested = [] if by is None else by if isinstance(by, list | tuple) else [by]
        if not (names := list(dict.fromkeys(require_column_name("by", n) for n in requested))):
            return cls()
        (cells,) = operator.scan_blocks(
            partial(
                ReduceAccumulator,
                partial(_list_cells, names, max_count),
                partial(_merge_cells, names, max_count),
            ),
            dict.fromkeys(names, "label"),
        )
        levels, indices = {}, []
        for name, values in zip(names, zip(*cells, strict=True), strict=True):
            observed, declared = set(values), operator.training.source.columns[name].metadata.levels
            ordered = [*declared, *sorted(observed - {None}, key=get_sort_key), None]
            known = dict.fromkeys(level for level in ordered if level in observed)
            levels[name] = {level: k for k, level in enumerate(known)}
            indices.append([levels[name][value] for value in values])
        return cls(levels, np.sort(np.ravel_multi_index(indices, [*map(len, levels.values())])))

    @property
    def size(self) -> int:
        return len(self.keys)

    @property
    def roles(self) -> dict[str, Role]:
        return dict.fromkeys(self.levels, "label")

    def find_groups(self, columns: Mapping[str, Values]) -> np.ndarray | None:
        """Return each row's group index, or None if there is one group."""
        keys: Any = 0
        for name, known in self.levels.items():
            keys = keys * len(known) + to_categorical(columns[name]).get_indices(known) % len(known)
        return self.keys.searchsorted(keys) if self.size > 1 else None

    def list_values(self, columns: Mapping[str, Column]) -> dict[str, list[Any]]:
        """Return each group's value of each column, for a table."""
        if not self.levels:
            return {}
        indices = np.unravel_index(self.keys, [*map(len, self.levels.values())])
        values = [to_python_values(list(known), columns[n]) for n, known in self.levels.items()]
        return {
            name: [levels[k] for k in index]
            for name, levels, index in zip(self.levels, values, indices, strict=True)
        }


def to_python_values(levels: Sequence[Any], column: Column) -> list[Any]:
    """Return levels as values of one type: days become dates, and integers among floats, floats."""
    if column.kind == "date":
        days = to_wall_clock(np.array(levels, float), column.metadata.time_zone)
        times = np.round(days * 86_400e3).astype("datetime64[ms]")
        return (times if (days % 1 > 0).any() else times.astype("datetime64[D]")).tolist()
    if any(isinstance(level, float) for level in levels):
        return [float(level) if isinstance(level, int) else level for level in levels]
    return list(levels)


def format_value(value: Any) -> str:
    if isinstance(value, datetime.date):
        return value.isoformat()
    return (
        f"{value:.10g}" if isinstance(value, float) else "missing" if value is None else str(value)
    )


def _list_cells(names: Sequence[str], max_count: int, block: Block) -> tuple[set]:
    for name in names:
        if getattr(block.extras[name], "ndim", 1) > 1:
            raise DataError(f"by={quote(name)} is a 2-D array. Pass a single column.")
    factors = [to_categorical(block.extras[name]) for name in names]
    shape = [len(factor.levels) + 1 for factor in factors]
    keys = np.unique(np.ravel_multi_index([f.codes for f in factors], shape, "wrap"))
    _check_count(names, max_count, len(keys))
    columns = (
        [factor.levels[k] if k < len(factor.levels) else None for k in codes.tolist()]
        for factor, codes in zip(factors, np.unravel_index(keys, shape), strict=True)
    )
    return (set(zip(*columns, strict=True)),)


def _merge_cells(names: Sequence[str], max_count: int, first: set, second: set) -> set:
    _check_count(names, max_count, len(cells := first | second))
    return cells


def _check_count(names: Sequence[str], max_count: int, count: int) -> None:
    if count > max_count:
        raise LimitError(
            f"the values of {quote_list(names)} form more than {max_count:,} groups, which is the "
            "limit here. Use a coarser column, or set a numeric one to a few values with at=."
        )
