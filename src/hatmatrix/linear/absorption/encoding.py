"""The indicator columns D of the absorbed factors, as a few entries in each row."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.data.columns import Values
from hatmatrix.engine.block import Block
from hatmatrix.formula.expressions import iter_row_inputs
from hatmatrix.linear.absorption.levels import KeyReader, LevelIndex

NO_VALUES = np.empty((0, 0))
"""The kernels' substitute for entries that are all 1."""


def make_aligned(shape: int | tuple[int, ...]) -> np.ndarray:
    """Return zeros that start at a cache line, so that no vector of 4 straddles two."""
    buffer = np.zeros((size := int(np.prod(shape))) + 8)
    start = -buffer.ctypes.data % 64 // 8
    return buffer[start : start + size].reshape(shape)


class Slot(NamedTuple):
    """One term of a factor, with a column of D for each level. `variable` 0 is the constant."""

    factor: int
    variable: int
    offset: int
    size: int

    @property
    def columns(self) -> slice:
        return slice(self.offset, self.offset + self.size)


class EffectEncoder:
    """Encodes rows as entries of D. Factors with more columns come first.

    Attributes
    ----------
    factors, indexes, sizes : list
        In formula order. `sizes` has the row count of each level.
    row_codes : tuple or None
        The codes of the training rows and the range of each block, which save a lookup.
    """

    def __init__(
        self,
        reader: KeyReader,
        indexes: Sequence[LevelIndex],
        sizes: Sequence[np.ndarray],
        singleton_count: int,
    ) -> None:
        self.reader, self.factors, self.indexes = reader, reader.factors, indexes
        self.sizes, self.singleton_count = sizes, singleton_count
        nodes = reader.design.formula.absorbed_nodes
        self.column_names = tuple({name: None for node in nodes for name in iter_row_inputs(node)})
        self.row_codes: tuple[np.ndarray, dict[int, slice]] | None = None
        self.widths = [
            len(i) * (1 + len(f.slopes)) for i, f in zip(indexes, self.factors, strict=True)
        ]
        self.order = sorted(range(len(indexes)), key=lambda k: -self.widths[k])
        self.slots: list[Slot] = []
        self.width = 0
        for k in self.order:
            for variable in (0, *(1 + reader.slopes.index(z) for z in self.factors[k].slopes)):
                self.slots.append(Slot(k, variable, self.width, len(indexes[k])))
                self.width += len(indexes[k])

    def get_slots(self, factor: int) -> list[Slot]:
        return [slot for slot in self.slots if slot.factor == factor]

    def find_codes(self, columns: Mapping[str, Values], size: int) -> np.ndarray:
        """Return shape (factors, `size`), with -1 for an unknown level."""
        codes = np.empty((len(self.factors), size), np.int32)
        for factor, index, out in zip(self.factors, self.indexes, codes, strict=True):
            index.find_codes(self.reader.read_keys(factor, columns), out)
        return codes

    def find_block_codes(self, block: Block) -> np.ndarray:
        if self.row_codes is not None:
            span = self.row_codes[1].get(int(block.positions[0]))
            if span is not None and span.stop - span.start == block.size:
                return self.row_codes[0][:, span]
        return self.find_codes(block.extras, block.size)

    def encode(
        self, codes: np.ndarray, columns: Mapping[str, Values]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the column and the value of each entry: shape (slots, rows), or `NO_VALUES`."""
        index = np.empty((len(self.slots), codes.shape[1]), np.int32)
        for slot, out in zip(self.slots, index, strict=True):
            np.add(codes[slot.factor], slot.offset, out=out)
        if not self.reader.slopes:
            return index, NO_VALUES
        return index, self.reader.read_variables(columns)[[slot.variable for slot in self.slots]]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"row_codes": None}
