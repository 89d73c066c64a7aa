"""Accumulators: statistics that are updated block by block and merged in row order."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import numpy as np


class Accumulator(Protocol):
    """Mergeable state for one pass over the rows."""

    def update(self, block: Any, /) -> object:
        """Add one block."""

    def merge(self, other: Self, /) -> None:
        """Merge the accumulator of the rows that follow this one's."""

    def finish(self) -> Any:
        """Return the result."""


type AccumulatorFactory = Callable[[], Accumulator]


class ReduceAccumulator:
    """Reduces the tuples that `function` returns for each block, elementwise with `combine`."""

    def __init__(
        self,
        function: Callable[[Any], Sequence[Any]],
        combine: Callable[[Any, Any], Any] = np.add,
    ) -> None:
        self._function = function
        self._combine = combine
        self._totals: Sequence[Any] = ()

    def update(self, block: Any) -> None:
        self._add_values(self._function(block))

    def merge(self, other: Self) -> None:
        self._add_values(other._totals)

    def finish(self) -> Sequence[Any]:
        return self._totals

    def _add_values(self, values: Sequence[Any]) -> None:
        if self._totals and values:
            values = [self._combine(a, b) for a, b in zip(self._totals, values, strict=True)]
        self._totals = values or self._totals


class ListAccumulator:
    """Lists `function(block)` in row order, omitting None."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._items: list[Any] = []

    def update(self, block: Any) -> None:
        item = self._function(block)
        if item is not None:
            self._items.append(item)

    def merge(self, other: Self) -> None:
        self._items += other._items

    def finish(self) -> list[Any]:
        return self._items


class CompositeAccumulator:
    """Several accumulators that share one pass."""

    def __init__(self, *factories: AccumulatorFactory) -> None:
        self._members = [factory() for factory in factories]

    def update(self, block: Any) -> None:
        for member in self._members:
            member.update(block)

    def merge(self, other: Self) -> None:
        for member, other_member in zip(self._members, other._members, strict=True):
            member.merge(other_member)

    def finish(self) -> list[Any]:
        return [member.finish() for member in self._members]


class MappedAccumulator:
    """Passes `convert(block)` to another accumulator, unless it is None."""

    def __init__(self, convert: Callable[[Any], Any], factory: AccumulatorFactory) -> None:
        self._convert = convert
        self._inner = factory()

    def update(self, block: Any) -> None:
        converted = self._convert(block)
        if converted is not None:
            self._inner.update(converted)

    def merge(self, other: Self) -> None:
        self._inner.merge(other._inner)

    def finish(self) -> Any:
        return self._inner.finish()
