"""The result of generalized least squares."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from hatmatrix.diagnostics.fit_statistics import FitStatistics
from hatmatrix.diagnostics.observations import Columns, compute_observations
from hatmatrix.diagnostics.statistics_builder import GoodnessOfFit
from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.errors import NeedsRowsError, OptionError, quote, validate_keywords
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.inference.covariance.groups import group_by_time
from hatmatrix.inference.covariance.hac import HAC
from hatmatrix.linear.least_squares import LeastSquaresOperator, fit_least_squares, to_dense_frame
from hatmatrix.linear.whitening import autoregressive
from hatmatrix.linear.whitening.autoregressive import AR1, AR1Factor
from hatmatrix.linear.whitening.cholesky import CholeskyFactor, to_dense_matrix
from hatmatrix.linear.whitening.context import RowContext
from hatmatrix.linear.whitening.whitener import PrecisionProducts, Whitener
from hatmatrix.model.spec import ModelSpec
from hatmatrix.records import Record
from hatmatrix.results.linear import LinearFit

_MAX_PICKLED_MATRIX_ROWS = 1_000


class UnsavedNoise:
    """The `noise` of a loaded fit whose model file does not hold it."""


@dataclass(frozen=True, eq=False, repr=False)
class GeneralizedFit(LinearFit):
    """What `gls` returns. Other covariances and influence apply to the whitened rows."""

    _rho: float | None
    _saves_matrix: bool = False

    @property
    def rho(self) -> float | None:
        """The correlation of AR(1) errors one step apart, or None for a covariance matrix."""
        return self._rho

    @validate_keywords
    def save(
        self, path: Any, *, include_data: bool = False, allow_identifying: bool = False
    ) -> None:
        """As `Fit.save`. A covariance matrix is written only with `include_data`."""
        fit = self._include_matrix(include_data)
        LinearFit.save(fit, path, include_data=include_data, allow_identifying=allow_identifying)

    def reduce_to_record(self, include_data: bool) -> Any:
        return LinearFit.reduce_to_record(self._include_matrix(include_data), include_data)

    def _include_matrix(self, include_data: bool) -> GeneralizedFit:
        return replace(self, _saves_matrix=True) if include_data and self.rho is None else self

    @property
    def _pickles_rows(self) -> bool:
        is_small = self.operator.training.source.size <= _MAX_PICKLED_MATRIX_ROWS
        return super()._pickles_rows and (is_small or self.rho is not None)

    @property
    def _independent(self) -> LeastSquaresOperator:
        return self._covariance_estimate.model

    def _compute_observations(self) -> Columns:
        whitened = compute_observations(self._independent, self._row_influence)
        return whitened | compute_observations(self.operator)

    def _get_checked_fit(self) -> LinearFit:
        """The specification test runs on the OLS fit, with a HAC covariance."""
        frame = self.operator.training.rows
        if self.rho is None:
            raise OptionError(
                "check() does not support a noise matrix. Check the formula with ols(), and "
                "cov=hm.Cluster(...) or hm.HAC(...) for correlated rows."
            )
        spec = replace(self.spec, cov=HAC(self.spec.noise.time), noise=None)
        return LinearFit._from_operator(fit_least_squares(frame), spec)

    def _get_extra_records(self) -> dict[str, Any]:
        noise = self.spec.noise
        record: dict[str, Any]
        if isinstance(noise, AR1):
            record = {"time": noise.time, "rho": self.rho, "is_estimated": noise.rho is None}
        else:
            record = {"matrix": to_dense_matrix(noise) if self._saves_matrix else None}
        return super()._get_extra_records() | {"noise": record}


def fit_generalized(spec: ModelSpec, frame: ModelFrame) -> GeneralizedFit:
    """Take the coefficient table from the whitened rows, and predictions from the observed ones."""
    if spec.counts is not None:
        raise OptionError(f"counts={quote(spec.counts)} cannot be combined with noise. Omit it.")
    whitener, rho, log_determinant = _make_whitener(spec.noise, to_dense_frame(frame))
    whitened = fit_least_squares(whitener.context.frame, whitener)
    fit = LinearFit._from_operator(whitened, replace(spec, cov=spec.cov or "classical"))
    operator, estimate = _to_observed_operator(whitened, whitener), fit._covariance_estimate
    # Holding out whitened rows is not holding out observed ones.
    estimate.cluster_holdout = None
    if estimate.estimator.assumes_homoskedasticity:
        assumption = _describe_noise(spec.noise, rho)
        estimate.description = f"classical, which assume a correct model and {assumption}"
    press, weight = operator.scan_blocks(partial(ReduceAccumulator, partial(_sum_press, operator)))
    scope = "" if estimate.estimator.time_column else ", for rows among these"
    statistics = fit.statistics._replace(
        method="Generalized least squares",
        cv_rmse=math.sqrt(press / weight) if weight else math.nan,
        cv_method=f"leave-one-out RMSE{scope}",
    )
    goodness = GoodnessOfFit(fit.loglik - log_determinant / 2, _compute_r2(fit))
    fit = replace(fit, operator=operator, statistics=statistics, _goodness=goodness, spec=spec)
    return _to_generalized_fit(fit, rho)


def load_generalized_fit(
    record: Record, operator: LeastSquaresOperator, statistics: FitStatistics, spec: ModelSpec
) -> GeneralizedFit:
    noise: Any = UnsavedNoise()
    rho, whitened = None, operator
    # Format 1 holds nothing of the error covariance.
    saved = record.get_record("noise") if record.has("noise") else None
    if saved is not None and saved.has("time"):
        rho = AR1(saved.get("time", str), saved.get("rho", float)).rho
        noise = AR1(saved.get("time", str), None if saved.get("is_estimated", bool) else rho)
    elif saved is not None and saved.has("matrix"):
        noise = saved.get_floats("matrix", (None, None), finite=False)
    if operator.has_rows:
        record.check(not operator.layout.sparse, "sparse")
        fitted_noise = noise if rho is None else AR1(noise.time, rho)
        whitener = _make_whitener(fitted_noise, operator.training.rows)[0]
        whitened = operator.with_transform(whitener)
        operator = _to_observed_operator(whitened, whitener)
    fit = LinearFit._from_record(record.get_record("linear"), whitened, statistics, spec)
    cov = fit.covariance_estimator.option
    spec = replace(spec, noise=noise, cov=None if cov == "classical" else cov)
    return _to_generalized_fit(replace(fit, operator=operator, spec=spec), rho)


def _to_generalized_fit(fit: LinearFit, rho: float | None) -> GeneralizedFit:
    return GeneralizedFit(**vars(fit), _rho=rho)


def _to_observed_operator(
    whitened: LeastSquaresOperator, whitener: Whitener
) -> LeastSquaresOperator:
    return whitened.with_transform(PrecisionProducts(whitener.context, whitener.make_factor))


def _make_whitener(noise: Any, frame: ModelFrame) -> tuple[Whitener, float | None, float]:
    """Return the transform, any AR(1) correlation, and the log determinant of the covariance."""
    if isinstance(noise, UnsavedNoise):
        raise NeedsRowsError(
            "the model file does not hold the error covariance of this gls fit. Pass noise= to "
            "refit(), or fit again and save with include_data=True."
        )
    if not isinstance(noise, AR1):
        context = RowContext(frame)
        row_indices = context.get_window(None, ()).row_indices
        factor = CholeskyFactor(noise, frame.inputs.source.size, row_indices)
        return Whitener(context, factor.get_factor), None, factor.log_determinant
    context = RowContext(frame, noise.time, partial(_get_times, noise.time))
    step = autoregressive.find_time_step(context)
    rho = autoregressive.estimate_rho(context, step) if noise.rho is None else noise.rho
    log_determinant = autoregressive.compute_log_determinant(context, step, rho)
    return Whitener(context, partial(AR1Factor, step, rho)), rho, log_determinant


def _get_times(name: str, block: Block) -> np.ndarray:
    return group_by_time(block, name).row_keys


def _describe_noise(noise: Any, rho: float | None) -> str:
    if rho is None:
        return "the given error covariance"
    source = "an estimated" if noise.rho is None else "a given"
    return f"AR(1) errors along {quote(noise.time)}, with {source} correlation of {rho:.4g}"


def _sum_press(operator: LeastSquaresOperator, block: Block) -> tuple[float, float]:
    """Return the weighted sum of squared leave-one-out residuals, and the sum of their weights."""
    residuals = operator.compute_row_diagnostics(block).held_out_residual
    weights = np.isfinite(residuals) * (1.0 if block.weights is None else block.weights)
    return weights @ np.nan_to_num(residuals) ** 2, weights.sum()


def _compute_r2(fit: LinearFit) -> float:
    """Return R² of the whitened rows, about their GLS mean if there is an intercept."""
    operator = fit.operator
    scores = np.linalg.solve(operator.solution.whitener, operator.solution.prediction_coefficients)
    explained = float(np.sum(scores[operator.layout.intercept :] ** 2))
    total = explained + fit.sigma**2 * operator.residual_df
    return explained / total if total and not math.isnan(fit.r2) else math.nan
