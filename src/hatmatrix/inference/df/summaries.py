"""Choose, save and load a summary that gives Satterthwaite's df without the rows."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.quadratic_form import make_quadratic_form
from hatmatrix.errors import DataError
from hatmatrix.inference.df.hc import MAX_EXACT_ROWS
from hatmatrix.inference.df.polynomial import PolynomialDf, build_polynomial
from hatmatrix.inference.df.ratio import DfFunction, RatioDf, calibrate_ratio, select_probes
from hatmatrix.inference.df.satterthwaite import Satterthwaite
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.records import Record

# Above this, df change a 95% interval by 0.12% at most.
_LARGE_DF = 1_000
MAX_POLYNOMIAL_RANK = 24
_MAX_POLYNOMIAL_WORK = 2e9

type DfSummary = PolynomialDf | RatioDf | ConstantDf | InterpolatedDf


class ConstantDf(NamedTuple):
    df: float
    identifies_rows: bool = False

    def make_function(self, whitener: np.ndarray) -> DfFunction:
        return self.get_df

    def get_df(self, rows: DesignBlock) -> float:
        return self.df

    def to_record(self) -> dict[str, Any]:
        return {"constant": self.df}


def build_summary(satterthwaite: Satterthwaite) -> DfSummary:
    """Return the cheapest summary whose error in a 95% interval is negligible, if there is one."""
    model, rank = satterthwaite.model, satterthwaite.model.solution.rank
    if not rank:
        return ConstantDf(1.0)
    is_large = model.totals.row_count > MAX_EXACT_ROWS
    if not (is_large and satterthwaite.max_leverage < 1 / _LARGE_DF):
        sum_over_units = satterthwaite.read_units()
    if is_large and satterthwaite.max_leverage < 1 / _LARGE_DF:
        return ConstantDf(1 / satterthwaite.max_leverage - 1)
    is_affordable = satterthwaite.unit_count * rank**4 <= _MAX_POLYNOMIAL_WORK
    if rank > MAX_POLYNOMIAL_RANK or not is_affordable:
        return build_approximation(satterthwaite)
    if is_large and satterthwaite.unit_count > _LARGE_DF and satterthwaite.max_leverage < 0.02:
        return build_approximation(satterthwaite)
    try:
        return build_polynomial(model, satterthwaite.power, sum_over_units)
    except np.linalg.LinAlgError:
        raise DataError(
            "the moments of the training rows overflow, so the df of a mean cannot be computed. "
            "Rescale the columns, and fit again."
        ) from None


def build_approximation(satterthwaite: Satterthwaite) -> RatioDf | ConstantDf:
    probes = select_probes(satterthwaite)
    min_df = probes.df.min() if len(probes.df) else 1.0
    if not len(probes.df) or min_df > _LARGE_DF:
        return ConstantDf(float(min_df))
    return calibrate_ratio(satterthwaite, probes)


class InterpolatedDf(NamedTuple):
    """For model files of format 1, which hold only the df of the coefficients.

    A contrast's df is their harmonic mean, weighted by its squared correlation with each slope.
    What no slope accounts for has the largest df.
    """

    slopes: np.ndarray
    slope_df: np.ndarray
    max_df: float
    identifies_rows: bool = False

    def make_function(self, whitener: np.ndarray) -> DfFunction:
        directions = self.slopes @ whitener.T
        matrices = [directions.T * weight @ directions for weight in (1.0, 1 / self.slope_df)]
        norm, total, inverse = map(make_quadratic_form, [whitener @ whitener.T, *matrices])
        return partial(self._evaluate, norm, total, inverse)

    def _evaluate(
        self, norm: DfFunction, total: DfFunction, inverse: DfFunction, rows: DesignBlock
    ) -> np.ndarray:
        divisor = np.maximum(norm(rows), 1e-300)
        explained = total(rows) / divisor
        slope_part = inverse(rows) / divisor / np.maximum(explained, 1)
        return 1 / (slope_part + np.maximum(1 - explained, 0) / self.max_df)

    def to_record(self) -> None:
        return None


def load_summary(
    record: Record, model: LeastSquaresOperator, coefficient_df: np.ndarray
) -> DfSummary:
    rank = model.solution.rank
    if not record.has("mean_df"):
        df = coefficient_df[model.design_indices]
        min_df, max_df = np.fmin.reduce(df, initial=np.nan), np.fmax.reduce(df, initial=np.nan)
        if not min_df < min(max_df, _LARGE_DF):
            return ConstantDf(float(min_df))
        is_slope = np.isfinite(df) & (model.design_indices >= model.layout.intercept)
        return InterpolatedDf(
            model.solution.correlation_factor[is_slope], df[is_slope], float(max_df)
        )
    record = record.get_record("mean_df")
    if record.has("constant"):
        return ConstantDf(record.get("constant", float))
    if record.has("ratio"):
        return RatioDf(record.get_floats("ratio", (2, rank, rank)))
    record.check(0 < rank <= MAX_POLYNOMIAL_RANK, "polynomial")
    coefficients = record.get_floats("polynomial", (math.comb(rank + 3, 4),))
    return PolynomialDf(record.get_floats("transform", (rank, rank)), coefficients)
