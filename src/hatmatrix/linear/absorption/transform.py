"""The transform that subtracts the fixed effects from each block, by table lookup."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from hatmatrix.data.columns import Values
from hatmatrix.engine.accumulators import AccumulatorFactory, MappedAccumulator
from hatmatrix.engine.block import Block, ColumnTransform
from hatmatrix.engine.design_block import EMPTY, DesignBlock
from hatmatrix.engine.kernels import effect_tables
from hatmatrix.engine.transform import BlockTransform
from hatmatrix.linear.absorption.encoding import NO_VALUES, EffectEncoder, make_aligned
from hatmatrix.linear.absorption.solver import EffectSolver
from hatmatrix.linear.absorption.system import EffectSystem

CODES = "\0absorbed codes"
"""The key in `Block.extras` of the level codes, shape (rows, factors)."""


def pad_width(width: int) -> int:
    return width + -width % 4


def attach_codes(encoder: EffectEncoder, block: Block) -> Block | None:
    """Return a copy of a training block with its `CODES`, and without its singletons."""
    codes, block = encoder.find_block_codes(block), copy(block)
    block.extras = {**block.extras, CODES: codes.T}
    if not encoder.singleton_count or codes.min() >= 0:
        return block
    rows = np.flatnonzero(codes.min(axis=0) >= 0)
    return block.take(rows) if len(rows) else None


def get_entries(encoder: EffectEncoder, block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns and the values of a training block's entries of D."""
    extras = block.extras
    codes = extras[CODES].T if CODES in extras else encoder.find_codes(extras, block.size)
    return encoder.encode(codes, extras)


def multiply_table(
    table: np.ndarray, index: np.ndarray, values: np.ndarray, width: int
) -> np.ndarray:
    """Return the first `width` columns of D `table`, with shape (width, rows)."""
    product = np.zeros((width, index.shape[1]))
    effect_tables.subtract_effects(product, NO_VALUES, index, values, table, product)
    return np.negative(product, out=product)


class LevelSumAccumulator:
    """Accumulates D'WZ, where Z is the `width` responses and dense columns of the blocks."""

    def __init__(self, encoder: EffectEncoder, width: int) -> None:
        self._encoder = encoder
        self._table = make_aligned((encoder.width + len(encoder.slots), pad_width(width)))

    def update(self, block: Block) -> None:
        weights = EMPTY if block.total_weights is None else block.total_weights
        columns = map(np.ascontiguousarray, (block.responses, block.matrix.dense))
        effect_tables.add_level_sums(
            *columns, weights, *get_entries(self._encoder, block), self._table
        )

    def merge(self, other: Self) -> None:
        self._table += other._table

    def finish(self) -> np.ndarray:
        return self._table


class Absorption(BlockTransform):
    """Residualizes centred blocks on the effects, and then applies `basis`.

    Attributes
    ----------
    table : ndarray
        The effects of the response and then of each regressor, for each column of D. One more row
        for each slot stands for an unknown level, in `table_with_averages`.
    nesting : ndarray of shape (factors, factors)
        Whether each level of the first factor lies within one level of the second.
    """

    def __init__(
        self,
        encoder: EffectEncoder,
        system: EffectSystem,
        table: np.ndarray,
        rank: int,
        nesting: np.ndarray,
    ) -> None:
        self.encoder, self.system, self.table = encoder, system, table
        self.added_df, self.nesting = rank, nesting
        self.basis: ColumnTransform | None = None
        self.required_columns = encoder.column_names

    @cached_property
    def solver(self) -> EffectSolver:
        return EffectSolver(self.system, self.encoder)

    @cached_property
    def null_vectors(self) -> np.ndarray:
        averages = np.zeros((len(self.encoder.slots), 4))
        return self.fill_averages(np.vstack([self.solver.find_null_vectors(), averages]))

    def with_basis(self, basis: ColumnTransform | None) -> Self:
        transform = copy(self)
        transform.basis = basis
        return transform

    def wrap_accumulator(
        self, factory: AccumulatorFactory, view: ColumnTransform | None, extras: Sequence[str]
    ) -> AccumulatorFactory:
        # Dask sends this to each worker, which needs neither the system nor its factorization.
        subtract = partial(_subtract_effects, self.encoder, self.table, self.basis)
        return partial(MappedAccumulator, subtract, factory)

    def solve(self, sums: np.ndarray, squares: np.ndarray) -> np.ndarray:
        """Overwrite the result of a `LevelSumAccumulator` with the effects."""
        self.solver.solve(sums[: self.encoder.width], squares)
        return sums

    def solve_rows(self, new: DesignBlock) -> np.ndarray:
        """Return a table of (D'WD)⁻ d, with a column for the entries d of each new row."""
        sums = np.zeros((len(self.table), pad_width(new.size)))
        np.add.at(sums, (new.index, np.arange(new.size)), new.values)
        return self.solve_sums(sums)

    def solve_sums(self, sums: np.ndarray) -> np.ndarray:
        """Overwrite a table of combinations of rows of D with (D'WD)⁻ times it."""
        for k, slot in enumerate(self.encoder.slots):
            if (average := sums[self.encoder.width + k]).any():
                sizes = self.encoder.sizes[slot.factor]
                sums[slot.columns] += np.outer(sizes / sizes.sum(), average)
        # The order of magnitude of d'(D'WD)⁻d, with a margin, is the scale of the tolerances.
        scale = 1e2 * np.median(self.system.scales[: self.encoder.slots[0].size])
        return self.solve(sums, scale * np.einsum("ij,ij->j", sums, sums))

    @cached_property
    def table_with_averages(self) -> np.ndarray:
        return self.fill_averages(self.table)

    def fill_averages(self, table: np.ndarray) -> np.ndarray:
        """Set the last rows of a table to each slot's mean effects over the training rows."""
        for k, slot in enumerate(self.encoder.slots):
            sizes = self.encoder.sizes[slot.factor]
            table[self.encoder.width + k] = sizes @ table[slot.columns] / sizes.sum()
        return table

    def encode_new_rows(
        self, columns: Mapping[str, Values], size: int, accepts_unseen: bool = False
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the entries of D, and a mask of the rows whose sum of effects is estimable."""
        encoder = self.encoder
        codes = encoder.find_codes(columns, size)
        index, values = encoder.encode(codes, columns)
        values = values if len(values) else np.ones(index.shape)
        is_valid = codes.min(axis=0) >= 0
        if not is_valid.all():
            for k, slot in enumerate(encoder.slots):
                index[k, codes[slot.factor] < 0] = encoder.width + k
        is_valid |= accepts_unseen
        for mask in encoder.reader.find_undefined(columns).values():
            is_valid &= ~mask
        distances = np.abs(multiply_table(self.null_vectors, index, values, 4)).max(axis=0)
        return index, values, is_valid & (distances <= 1e-4 * np.abs(values).sum(axis=0))

    def compute_prediction_weights(
        self, new: Any, directions: np.ndarray, block: Block
    ) -> np.ndarray:
        """`new` is the result of `solve_rows`, or None for rows without effects."""
        weights = block.matrix.multiply(directions)
        if new is not None:
            weights += multiply_table(new, *get_entries(self.encoder, block), len(weights))
        return weights if block.total_weights is None else weights * block.total_weights


def _subtract_effects(
    encoder: EffectEncoder, table: np.ndarray, basis: ColumnTransform | None, raw: Block
) -> Block | None:
    if (block := attach_codes(encoder, raw)) is None:
        return None
    out = np.empty((1 + len(block.matrix.dense), block.size))
    columns = map(np.ascontiguousarray, (block.responses, block.matrix.dense))
    effect_tables.subtract_effects(*columns, *get_entries(encoder, block), table, out)
    block.matrix, block.responses = DesignBlock(out[1:]), out[:1]
    return block if basis is None or basis.shift is not None else basis.transform_block(block)
