"""Linear functionals of a fit: their weights on the responses, and their standard errors."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.data.readers import Role
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.hc_weights import compute_leverage_inflation
from hatmatrix.errors import quote
from hatmatrix.inference.covariance.estimate import CovarianceEstimate
from hatmatrix.inference.covariance.scores import ScoreSumEstimator
from hatmatrix.model.operator import BlockFunction, Operator
from hatmatrix.model.spec import ModelSpec
from hatmatrix.prediction.effects.variance import Influence, InfluenceAccumulator, InfluenceSums
lazy from hatmatrix.inference.covariance.default import select_default_covariance
lazy from hatmatrix.inference.covariance.hac import HAC
lazy from hatmatrix.inference.covariance.registry import resolve_estimator

_UNDEFINED = (
    "the fit has no finite value for it: a row is outside the domain of a transform, at a point "
    "with no derivative (pass width=), or in a cell that the data do not determine"
)
_ALIASED = (
    "it is not estimable, since it depends on an aliased coefficient or on one that is collinear "
    "with it, as for an empty cell of an interaction"
)
_NO_VARIANCE = (
    "it depends on a row of leverage 1, or on a term that is nonzero in only one cluster or time, "
    "so its variance is not estimable"
)
_NO_LEVEL_VARIANCE = (
    "it includes absorbed effects, whose variance is estimable under clustering only with "
    "variance='unconditional', and over several clusters"
)


class EstimationContext(NamedTuple):
    """What estimates need of a fit. `covariance` is None except for least squares."""

    fit: Any
    operator: Operator
    covariance: CovarianceEstimate | None
    dependence: ScoreSumEstimator | None
    n: int
    row_count: int
    uses_pandas: bool

    @property
    def description(self) -> str:
        """Completes "Standard errors: ". Empty if there are none."""
        if self.covariance is not None:
            return self.covariance.description
        if self.operator.effect_interval_refusal:
            return ""
        columns = self.dependence.required_columns if self.dependence else ()
        within = "".join(f" and dependence along {quote(name)}" for name in columns)
        return f"robust to heteroskedasticity{within}, and widened by the estimated smoothing bias"

    def measure_influence(self, block: Block, weight_function: BlockFunction) -> Influence:
        """Return the influence of a block, with no deviations."""
        covariance, ones = self.covariance, np.ones(block.size)
        power = 2 if covariance is None else covariance.leverage_power
        if covariance is not None and not power:
            residuals, leverage = covariance.model.solution.compute_residuals(block), 0 * ones
        else:
            residuals, leverage, _ = self.operator.compute_row_diagnostics(block)
        inflation = compute_leverage_inflation(leverage, power)
        bias_residuals = residuals if covariance is None else None
        row_values = residuals, inflation, 1 - leverage, bias_residuals, ones[None] / self.n
        return Influence(block, weight_function(block), None, *row_values)


def select_dependence(
    operator: Operator, spec: ModelSpec, covariance: CovarianceEstimate | None
) -> ScoreSumEstimator | None:
    """Return the dependence between rows. A smoother has that of the default covariance."""
    if covariance is None:
        cov = select_default_covariance(operator.training.rows.inputs, spec.panel, spec.time)[0]
        return resolve_estimator(cov).dependence
    time = getattr(spec.noise, "time", None)
    return covariance.estimator.dependence or (time and HAC(time))


class Statistics(NamedTuple):
    """For each estimate. `reasons` maps a cause to the mask of the estimates that it nulls."""

    estimate: np.ndarray
    se: np.ndarray
    df: np.ndarray
    null_reasons: Mapping[str, np.ndarray]
    no_se_reasons: Mapping[str, np.ndarray]


def scan_influence(
    context: EstimationContext,
    iter_influence: Callable[[Block], Iterator[Influence]],
    roles: Mapping[str, Role] = {},
) -> InfluenceSums:
    dependence = context.dependence
    roles = {**roles, **(dependence.required_columns if dependence else {})}
    accumulator = partial(InfluenceAccumulator, iter_influence, dependence)
    return context.operator.scan_blocks(accumulator, roles)


class Functionals:
    """Estimates, with a function that returns their `Operator.sum_rows`, called on first use."""

    def __init__(
        self, context: EstimationContext, values: np.ndarray, compute_sums: Callable[[], np.ndarray]
    ) -> None:
        self.context, self._compute_sums = context, compute_sums
        self.null_reasons = {_UNDEFINED: ~np.isfinite(values)}
        self.values = np.where(np.isfinite(values), values, np.nan)

    @cached_property
    def sums(self) -> np.ndarray:
        with self.context.operator.layout.configure_execution():
            return np.where(np.isnan(self.values)[:, None], 0.0, self._compute_sums())

    def make_weight_function(self, indices: np.ndarray) -> BlockFunction:
        return self.context.operator.make_sum_weight_function(self.sums[indices])

    def compute_statistics(
        self,
        scan: Callable[[BlockFunction], InfluenceSums],
        has_deviations: bool = False,
        is_unconditional: bool = False,
    ) -> Statistics:
        """`scan` sums the influence of the rows, given their weights."""
        operator, covariance = self.context.operator, self.context.covariance
        is_null, sums, reason = np.isnan(self.values), None, _NO_VARIANCE
        if covariance is None and operator.effect_interval_refusal:
            variance = df = np.full(len(is_null), np.nan)
            reason = operator.effect_interval_refusal
        elif covariance is None:
            sums = scan(operator.make_debiased_weight_function(self.sums))
            variance, df = sums.score_variance, sums.score_df
        elif self.sums[:, covariance.model.solution.rank :].any():
            sums, reason = scan(operator.make_sum_weight_function(self.sums)), _NO_LEVEL_VARIANCE
            variance, df = self._compute_absorbed_variance(covariance, sums, is_unconditional)
        else:
            sums = scan(operator.make_sum_weight_function(self.sums)) if has_deviations else None
            if sums is not None and covariance.is_row_sum and np.isfinite(sums.score_df).all():
                variance, df = sums.score_variance, sums.score_df
            else:
                whitener = covariance.model.solution.whitener
                contrasts = self.sums[:, : len(whitener)] @ whitener
                variance, df = covariance.compute_contrast_statistics(contrasts)
        df = np.fmin(df, self.context.n - 1).clip(1)
        if sums is not None:
            variance, df = sums.add_deviations(variance, df)
        se, df = (
            np.where(is_null | np.isnan(variance), np.nan, x) for x in (np.sqrt(variance), df)
        )
        return Statistics(self.values, se, df, self.null_reasons, {reason: np.isnan(se) & ~is_null})

    def _compute_absorbed_variance(
        self, covariance: CovarianceEstimate, sums: InfluenceSums, is_unconditional: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the variance and df of estimates that include absorbed effects."""
        residual_df = covariance.model.residual_df
        if covariance.estimator.assumes_homoskedasticity:
            variance = self.context.fit.sigma**2 * sums.unscaled_variance
            return variance, np.full(len(variance), residual_df)
        if self.context.dependence is None:
            factor = self.context.n / residual_df if covariance.estimator.label == "HC1" else 1.0
            return sums.score_variance * factor, np.fmin(sums.score_df, residual_df)
        # Residuals sum to zero within a level, so its error shows only in the deviations.
        is_estimable = is_unconditional & (sums.concentration < 1 - 1e-9)
        return np.where(is_estimable, sums.score_variance, np.nan), sums.score_df


class LinearFunctionals(Functionals):
    """Functionals given by their `gradients` with respect to the coefficients, in design order."""

    def __init__(
        self, context: EstimationContext, values: np.ndarray, gradients: np.ndarray
    ) -> None:
        operator, is_finite = context.operator, np.isfinite(gradients).all(axis=1)
        raw = np.where(is_finite[:, None], gradients, 0.0)[:, operator.layout.order]
        super().__init__(
            context, np.where(is_finite, values, np.nan), partial(operator.to_row_sums, raw)
        )
        if (is_estimable := operator.is_estimable(DesignBlock(raw.T.copy()))) is not None:
            self.null_reasons[_ALIASED] = ~is_estimable & ~np.isnan(self.values)
            self.values[~is_estimable] = np.nan
