"""The intercept-only model, against which every other smoother is measured."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.layout import Layout
from hatmatrix.engine.totals import Totals, compute_totals
from hatmatrix.formula.design import Design
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.model.operator import BlockFunction, Operator, RowDiagnostics
from hatmatrix.model.smoother import Smoother
from hatmatrix.records import Record


@dataclass(frozen=True)
class Constant(Smoother):
    """The weighted mean of the response, whatever the regressors are."""

    streams = True

    def fit(self, rows: ModelFrame) -> ConstantOperator:
        if not (sums := rows.scan_blocks(partial(ReduceAccumulator, compute_totals))):
            raise rows.inputs.make_no_rows_error()
        sums = Totals.from_sums(sums)
        return ConstantOperator(rows.design, rows.layout, rows, sums.mean, sums.total_weight)


class ConstantOperator(Operator):
    kind, method, settings = "constant", "Constant", Constant()

    def __init__(
        self, design: Design, layout: Layout, rows: ModelFrame | None, mean: float, weight: float
    ) -> None:
        super().__init__(design, layout, rows)
        self._mean, self._total_weight = mean, weight

    def predict(self, new: DesignBlock) -> np.ndarray:
        return np.full(new.size, self._mean)

    def compute_unscaled_variance(self, new: DesignBlock) -> np.ndarray:
        return np.full(new.size, 1 / self._total_weight)

    def estimate_mean_squared_error(self, new: DesignBlock, error_variance: Any) -> np.ndarray:
        if self._variance is None:
            return super().estimate_mean_squared_error(new, error_variance)
        return np.full(new.size, self._variance)

    @cached_property
    def _variance(self) -> float | None:
        """The HC3 variance of the mean. Format 1 does not store it."""
        return (
            float(self.scan_blocks(partial(ReduceAccumulator, self._sum_scores))[0])
            if self.has_rows
            else None
        )

    def _sum_scores(self, block: Block) -> tuple[float]:
        _, leverage, held_out = self.compute_row_diagnostics(block)
        squares = (np.nan_to_num(held_out) * leverage) ** 2
        return (squares.sum() if block.counts is None else squares @ block.counts,)

    def make_weight_function(self, new: DesignBlock) -> BlockFunction:
        return partial(_compute_weights, self._total_weight, new.size)

    def compute_row_diagnostics(self, block: Block) -> RowDiagnostics:
        weights = np.ones(block.size) if block.weights is None else block.weights
        return RowDiagnostics.from_loo_formula(
            block.response - self._mean, weights / self._total_weight
        )

    def to_record(self) -> dict[str, Any]:
        return {"mean": self._mean, "mass": self._total_weight, "variance": self._variance}

    @classmethod
    def from_record(
        cls, record: Record, design: Design, layout: Layout, rows: ModelFrame | None
    ) -> Self:
        mean, weight = record.get("mean", float), record.get("mass", float)
        record.check(np.isfinite(mean) and weight > 0, "mean")
        operator = cls(design, layout, rows, mean, weight)
        if (variance := record.get_optional("variance", float)) is not None:
            record.check(0 <= variance < np.inf, "variance")
            operator._variance = variance
        return operator


def _compute_weights(total_weight: float, new_count: int, block: Block) -> np.ndarray:
    weights = np.ones(block.size) if block.total_weights is None else block.total_weights
    return np.tile(weights / total_weight, (new_count, 1))
