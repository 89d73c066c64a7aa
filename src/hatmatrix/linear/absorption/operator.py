"""The least-squares operator with absorbed fixed effects."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from hatmatrix.data.columns import Values
from hatmatrix.data.readers import Role
from hatmatrix.engine.accumulators import AccumulatorFactory, ListAccumulator, MappedAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.layout import Layout
from hatmatrix.engine.sampling import hash_to_uniform
from hatmatrix.engine.totals import Totals
from hatmatrix.formula.design import Design
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.linear.absorption.encoding import NO_VALUES, EffectEncoder
from hatmatrix.linear.absorption.transform import (
    CODES,
    Absorption,
    LevelSumAccumulator,
    attach_codes,
    multiply_table,
    pad_width,
)
from hatmatrix.linear.basis import Basis
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.linear.solver import Solution
from hatmatrix.model.operator import BlockFunction, RowDiagnostics, RowFunction
from hatmatrix.model.training import TrainingData
from hatmatrix.records import Record
lazy from hatmatrix.linear.absorption import labels
lazy from hatmatrix.linear.absorption import record as absorption_record
lazy from hatmatrix.linear.absorption.leverage import EffectLeverage

_MAX_BATCH_CELLS = 1 << 22
_SAMPLED_ROWS_PER_LEVEL = 20


class AbsorbedOperator(LeastSquaresOperator):
    """`solution` holds the slopes, and the training blocks are residualized on the effects.

    A new row has its residualized regressors as dense columns and its effects as sparse ones, so
    its prediction is linear in both. `compute_unscaled_variance` covers the dense part only.

    Attributes
    ----------
    centring : Basis
        Applied to the rows before the effects are subtracted.
    sums_of_squares : tuple
        Of the response about its mean, about the effects, and about the fit.
    absorbed_columns : sequence of int
        The design columns that the effects span.
    """

    transform: Absorption
    stored_df: int | None = None
    absorbed_columns: Sequence[int] = ()

    def __init__(
        self,
        design: Design,
        layout: Layout,
        rows: ModelFrame | None,
        solution: Solution,
        totals: Totals,
        absorption: Absorption,
        centring: Basis,
        sums_of_squares: Sequence[float],
    ) -> None:
        super().__init__(
            design, layout, None, solution, totals, absorption.with_basis(solution.basis)
        )
        self.encoder, self.centring, self.sums_of_squares = (
            absorption.encoder,
            centring,
            sums_of_squares,
        )
        self._training = None if rows is None else TrainingData(rows, centring)

    @property
    def residual_df(self) -> int:
        return super().residual_df if self.stored_df is None else self.stored_df

    @cached_property
    def leverage(self) -> EffectLeverage:
        return EffectLeverage(self.transform, self.fit_effects)

    @cached_property
    def level_labels(self) -> list[labels.LevelLabels]:
        return labels.read_labels(self)

    def with_residual_df(self, df: int) -> Self:
        model = copy(self)
        model.stored_df = df
        return model

    def scan_blocks(self, factory: AccumulatorFactory, extras: Mapping[str, Role] = {}) -> Any:
        """Of `extras`, the label of a combination or an expression stands for its level codes."""
        if derived := {
            factor.label: k
            for k, factor in enumerate(self.encoder.factors)
            if factor.label in extras and factor.label not in self.training.source.names
        }:
            factory = partial(MappedAccumulator, partial(_add_code_columns, derived), factory)
            extras = {name: role for name, role in extras.items() if name not in derived}
        return super().scan_blocks(factory, extras)

    def scan_centred(self, factory: AccumulatorFactory, extras: Mapping[str, Role] = {}) -> Any:
        """Scan the training blocks with their `CODES`, before the effects are subtracted."""
        extras = {**dict.fromkeys(self.encoder.column_names, "any"), **extras}
        attach = partial(MappedAccumulator, partial(attach_codes, self.encoder), factory)
        return self.training.scan_blocks(attach, extras)

    def sample_levels(self, rate: float) -> tuple[float, np.ndarray]:
        """Plan a sample of a fraction `rate` that keeps several rows of each level that it has.

        Return the rate within the sampled levels of the largest factor, and a mask of their rows.
        """
        factor = self.encoder.order[0]
        rows_per_level = self.totals.n / len(self.encoder.indexes[factor])
        level_rate = min(rate * max(rows_per_level / _SAMPLED_ROWS_PER_LEVEL, 1), 1.0)
        select = partial(_select_levels, factor, level_rate)
        mask = np.zeros(self.training.source.size, bool)
        mask[np.concatenate(self.scan_centred(partial(ListAccumulator, select)))] = True
        return rate / level_rate, mask

    def fit_effects(
        self, get_columns: BlockFunction, width: int, extras: Mapping[str, Role] = {}
    ) -> np.ndarray:
        """Return the table of effects of other columns, which have shape (`width`, block rows)."""
        sums = partial(_ColumnSumAccumulator, self.encoder, width, get_columns)
        return self.transform.solve(*self.scan_blocks(sums, extras))

    def encode_rows(
        self, layout: Layout, arrays: Sequence[Any], size: int, columns: Mapping[str, Values] = {}
    ) -> tuple[DesignBlock, np.ndarray | None]:
        """An unknown level is masked, and takes the average effect."""
        index, values, usable = self.transform.encode_new_rows(columns, size, self.accepts_unseen)
        table = self.transform.table_with_averages
        raw = layout.assemble_block(size, arrays, self.centring.shift)[0]
        raw = DesignBlock(raw.dense - multiply_table(table, index, values, 1 + raw.width)[1:])
        if not (is_finite := raw.find_finite_rows()).all():
            raw.dense[:, ~is_finite], usable = 0.0, usable & is_finite
        if (is_estimable := self.is_estimable(raw)) is not None:
            usable &= is_estimable
        return DesignBlock(self.solution.basis.apply(raw).dense, index, values, len(table)), usable

    def iter_unseen_levels(
        self, columns: Mapping[str, Values], size: int
    ) -> Iterator[tuple[str, list[str], np.ndarray]]:
        codes = self.encoder.find_codes(columns, size)
        for factor, row in zip(self.encoder.factors, codes, strict=True):
            if len(rows := np.flatnonzero(row < 0)):
                yield (
                    factor.label,
                    labels.describe_rows(self.encoder.reader, factor, columns, rows),
                    rows,
                )

    def compute_level_variance(self, new: DesignBlock) -> np.ndarray:
        encoder, variances = self.encoder, np.zeros(new.size)
        for k, slot in enumerate(encoder.slots):
            effects, sizes = self.transform.table[slot.columns, 0], encoder.sizes[slot.factor]
            variance = np.cov(effects, aweights=sizes, ddof=0)
            variances += (new.index[k] == encoder.width + k) * new.values[k] ** 2 * variance
        return variances

    def predict(self, new: DesignBlock) -> np.ndarray:
        within = self.solution.predict(DesignBlock(new.dense))
        if not new.sparse_width:
            return within
        effects = multiply_table(self.transform.table_with_averages, new.index, new.values, 1)[0]
        return within + (effects + self.centring.response_centre[0])

    def compute_unscaled_variance(self, new: DesignBlock) -> np.ndarray:
        return super().compute_unscaled_variance(DesignBlock(new.dense))

    def make_added_variance(self) -> RowFunction:
        self.leverage.compute_tables(for_training=False)
        return self._compute_effect_variances

    def _compute_effect_variances(self, new: DesignBlock) -> np.ndarray:
        encoder, variances = self.encoder, np.zeros(new.size)
        if not new.sparse_width:
            return variances
        is_plain = np.zeros(new.size, bool)
        if len(new.index) == len(encoder.slots):
            offsets, sizes = np.array([slot[2:] for slot in encoder.slots]).T[..., None]
            is_plain = ((offsets <= new.index) & (new.index < offsets + sizes)).all(axis=0)
            plain = new.take(np.flatnonzero(is_plain))
            variances[is_plain] = self.leverage.compute_variances(plain.index, plain.values)
        for row in np.flatnonzero(~is_plain):
            single = new.take(np.array([row]))
            table = self.transform.fill_averages(self.transform.solve_rows(single))
            variances[row] = multiply_table(table, single.index, single.values, 1)[0, 0]
        return variances

    def make_weight_function(self, new: DesignBlock) -> BlockFunction:
        table = self.transform.solve_rows(new) if new.sparse_width else None
        directions = new.dense.T @ self.solution.gram_inverse
        return partial(self.transform.compute_prediction_weights, table, directions)

    def to_row_sums(self, gradients: np.ndarray) -> np.ndarray:
        return np.pad(super().to_row_sums(gradients), ((0, 0), (0, len(self.transform.table))))

    def make_sum_weight_function(self, sums: np.ndarray) -> BlockFunction:
        slopes, effects = np.split(sums, [self.solution.rank], axis=1)
        table = np.zeros((len(self.transform.table), pad_width(len(sums))))
        table[: effects.shape[1], : len(sums)] = effects.T
        solved = self.transform.solve_sums(table) if table.any() else None
        directions = slopes @ self.solution.gram_inverse
        return partial(self.transform.compute_prediction_weights, solved, directions)

    def compute_row_diagnostics(self, block: Block) -> RowDiagnostics:
        within = self.compute_unscaled_variance(block.matrix)
        leverages = self.leverage.compute_leverages(block)
        leverages += within if block.weights is None else within * block.weights
        # The effects' leverage has fewer correct digits than the threshold for leverage 1 assumes.
        leverages[leverages > 1 - 1e-8] = 1.0
        return RowDiagnostics.from_loo_formula(self.solution.compute_residuals(block), leverages)

    def to_record(self) -> dict[str, Any]:
        return super().to_record() | {"absorbed": absorption_record.to_record(self)}

    @classmethod
    def from_record(
        cls, record: Record, design: Design, layout: Layout, rows: ModelFrame | None
    ) -> Self:
        slopes = LeastSquaresOperator.from_record(record, design, layout, None)
        build = partial(cls, design, layout, rows, slopes.solution, slopes.totals)
        return absorption_record.from_record(record.get_record("absorbed"), design, build)


def _select_levels(factor: int, rate: float, block: Block) -> np.ndarray:
    return block.row_indices[hash_to_uniform(block.extras[CODES][:, factor], 1) < rate]


def _add_code_columns(factors: Mapping[str, int], block: Block) -> Block:
    codes = block.extras[CODES]
    block.extras = {**block.extras, **{name: codes[:, k] for name, k in factors.items()}}
    return block


class _ColumnSumAccumulator(LevelSumAccumulator):
    """Also sums squares, for other columns than the block's, in batches that keep them small."""

    def __init__(self, encoder: EffectEncoder, width: int, get_columns: BlockFunction) -> None:
        super().__init__(encoder, width)
        self._get_columns, self._squares = get_columns, np.zeros(pad_width(width))

    def update(self, block: Block) -> None:
        for batch in block.iter_batches(_MAX_BATCH_CELLS // len(self._squares)):
            columns, weights = self._get_columns(batch), batch.total_weights
            super().update(batch.with_columns(DesignBlock(NO_VALUES), columns))
            weighted = columns if weights is None else columns * weights
            self._squares[: len(columns)] += np.vecdot(columns, weighted)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._squares += other._squares

    def finish(self) -> Any:
        return super().finish(), self._squares
