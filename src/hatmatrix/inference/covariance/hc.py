"""The heteroskedasticity-consistent sandwich estimators, HC0 to HC3."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from hatmatrix.engine.accumulators import AccumulatorFactory
from hatmatrix.engine.block import Block
from hatmatrix.engine.hc_weights import compute_hc_weights
from hatmatrix.engine.transform import IDENTITY
from hatmatrix.inference.covariance import unit_leverage
from hatmatrix.inference.covariance.classical import make_basic_options
from hatmatrix.inference.covariance.estimate import CovarianceEstimate, WhitenedCovariance
from hatmatrix.inference.covariance.estimator import (
    CovarianceEstimator,
    PassResult,
    run_residual_pass,
)
from hatmatrix.inference.df.hc import HIGH_LEVERAGE, MAX_EXACT_ROWS, RowSatterthwaite
from hatmatrix.inference.df.satterthwaite import (
    Satterthwaite,
    find_low_df_reason,
    sum_outer_products,
)
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.linear.residual_pass import ResidualPassOptions, compute_residuals_and_leverages
from hatmatrix.records import Record
lazy from hatmatrix.inference.df.sampling import SamplingRowSatterthwaite

# The power of 1 - h that divides each squared residual.
LEVERAGE_POWERS = {"HC3": 2, "HC2": 1, "HC1": 0, "HC0": 0}


@dataclass(frozen=True)
class HC(CovarianceEstimator):
    kind: str

    @property
    def label(self) -> str:
        return self.kind

    @property
    def leverage_power(self) -> int:
        return LEVERAGE_POWERS[self.kind]

    def estimate_in_pass(
        self, model: LeastSquaresOperator, extra: AccumulatorFactory
    ) -> PassResult:
        satterthwaite: Any = self._make_satterthwaite(model)
        has_df_sums = satterthwaite and not model.has_sampling_weights
        options = (
            satterthwaite.make_options()
            if has_df_sums
            else make_basic_options(model, self.leverage_power)
        )
        statistics, extra_result = run_residual_pass(model, options, extra)
        df = model.residual_df or np.nan
        factor = model.totals.n / df if self.kind == "HC1" else 1.0
        se = np.sqrt(statistics.variance * factor) * model.solution.unscaled_se
        rows = unit_leverage.find_unit_leverage_rows(model, statistics)
        affected = unit_leverage.find_affected_coefficients(model, rows)
        notes = unit_leverage.make_notes(model, rows, affected)
        table = se, satterthwaite.compute_coefficient_df(statistics) if satterthwaite else df
        se, df_column = (model.to_design_order(np.where(affected, np.nan, each)) for each in table)
        description = self.format_description(", Satterthwaite df" * bool(satterthwaite))
        estimate = HCEstimate(model, self, se, df_column, description, notes, satterthwaite)
        estimate.unit_leverage_rows, estimate.factor = rows, factor
        estimate.mean_square = statistics.rss / model.totals.n or 1.0
        return estimate, statistics, extra_result

    def format_description(self, details: str) -> str:
        return (
            f"robust ({self.kind}{details}), which allow for heteroskedasticity and "
            "misspecification"
        )

    def find_unreliability_reason(self, model: LeastSquaresOperator) -> str | None:
        if LEVERAGE_POWERS[self.kind]:
            return None
        return find_low_df_reason(HC("HC2").estimate(model), self.kind, "rows", "cov='HC3'")

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(record.get("covariance", str))

    def load_estimate(self, record: Record, model: LeastSquaresOperator) -> CovarianceEstimate:
        return CovarianceEstimate.from_record(record, model, self, self._make_satterthwaite(model))

    def _make_satterthwaite(self, model: LeastSquaresOperator) -> Satterthwaite | None:
        kind = SamplingRowSatterthwaite if model.has_sampling_weights else RowSatterthwaite
        return kind(model, self.leverage_power) if self.leverage_power else None


class HCEstimate(CovarianceEstimate):
    """The residual pass gives only the diagonal, so the full matrix is computed on first use."""

    unit_leverage_rows: Block | None
    factor: float
    mean_square: float

    @property
    def is_row_sum(self) -> bool:
        model, satterthwaite = self.model, self.satterthwaite
        return (
            satterthwaite is not None
            and satterthwaite.max_leverage <= HIGH_LEVERAGE
            and model.totals.row_count > MAX_EXACT_ROWS
            and model.transform is IDENTITY
            and not model.has_sampling_weights
        )

    @cached_property
    def covariance(self) -> WhitenedCovariance:
        model, power = self.model, LEVERAGE_POWERS[self.estimator.label]
        weights = partial(
            _compute_meat_weights, ResidualPassOptions(model.solution), power, self.mean_square
        )
        matrix = sum_outer_products(model, weights) * (self.mean_square * self.factor)
        directions = unit_leverage.compute_row_directions(model, self.unit_leverage_rows)
        return WhitenedCovariance(matrix, directions)


def _compute_meat_weights(
    options: ResidualPassOptions, power: int, mean_square: float, block: Block
) -> np.ndarray:
    """Weights are relative to `mean_square`, since products of four values could overflow."""
    residuals, leverage = compute_residuals_and_leverages(options, block)
    weights, counts = (1.0 if each is None else each for each in (block.weights, block.counts))
    return compute_hc_weights(residuals, leverage, weights, counts, power, 0.0)[0] / mean_square
