"""The result of a least-squares fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

from hatmatrix.data.output_frames import make_table
from hatmatrix.diagnostics.fit_statistics import FitStatistics
from hatmatrix.diagnostics.influence import compute_influence, compute_row_influence, compute_vif
from hatmatrix.diagnostics.observations import Columns, compute_observations
from hatmatrix.diagnostics.statistics_builder import (
    GoodnessOfFit,
    compute_linear_statistics,
    get_aliased_names,
)
from hatmatrix.display.summary import Summary
from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.engine.totals import compute_null_sums_of_squares
from hatmatrix.formula.names import CoefficientMapping
from hatmatrix.inference.covariance.default import select_default_covariance
from hatmatrix.inference.covariance.estimate import CovarianceEstimate
from hatmatrix.inference.covariance.estimator import CovarianceEstimator
from hatmatrix.inference.covariance.registry import load_estimate, resolve_estimator
from hatmatrix.inference.covariance.unit_leverage import find_unit_leverage_rows
from hatmatrix.inference.result import Inference
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.model.spec import ModelSpec
from hatmatrix.records import Record
from hatmatrix.results.fit import Fit
lazy from hatmatrix.prediction.predictor import Predictor
lazy from hatmatrix.prediction.residual_sample import ClusterResiduals


@dataclass(frozen=True, eq=False, repr=False)
class LinearFit(Fit):
    """A least-squares fit, as `ols` returns it. Print it for a summary."""

    operator: LeastSquaresOperator
    _goodness: GoodnessOfFit
    _covariance_estimate: CovarianceEstimate

    @classmethod
    def _from_operator(cls, model: LeastSquaresOperator, spec: ModelSpec) -> Self:
        notes: tuple[str, ...] = ()
        cov = spec.cov
        if cov is None:
            cov, notes = select_default_covariance(
                model.training.rows.inputs, spec.panel, spec.time
            )
        estimator = resolve_estimator(cov)
        null_accumulator = partial(
            ReduceAccumulator, partial(compute_null_sums_of_squares, model.totals)
        )
        estimate, pass_statistics, null_sums = estimator.estimate_in_pass(model, null_accumulator)
        unit_leverage_rows = find_unit_leverage_rows(model, pass_statistics)
        statistics, goodness = compute_linear_statistics(
            model, pass_statistics, null_sums, unit_leverage_rows
        )
        statistics = statistics._replace(notes=(*statistics.notes, *notes)) if notes else statistics
        return cls(model, statistics, goodness, estimate, spec=spec)

    @classmethod
    def _from_record(
        cls, record: Record, model: LeastSquaresOperator, statistics: FitStatistics, spec: ModelSpec
    ) -> Self:
        goodness = GoodnessOfFit(record.get("loglik", float), record.get("r2", float))
        estimate = load_estimate(record.get_record("errors"), model)
        cov = estimate.estimator.option
        spec = replace(spec, cov=None if cov == "HC3" else cov)
        return cls(model, statistics, goodness, estimate, spec=spec)

    @property
    def covariance_estimator(self) -> CovarianceEstimator:
        return self._covariance_estimate.estimator

    @property
    def coef(self) -> Mapping[str, float]:
        """Coefficients by name, in column order. An aliased one is NaN."""
        model = self.operator
        return CoefficientMapping(model.design.names, model.get_coefficients())

    @property
    def se(self) -> Mapping[str, float]:
        """Standard errors under the fit's covariance, NaN where one cannot be estimated."""
        return self.inference().se

    @property
    def aliased(self) -> tuple[str, ...]:
        """The columns that were dropped because they are collinear with others."""
        return get_aliased_names(self.operator)

    @property
    def sigma(self) -> float:
        """The residual standard deviation; with weights, that of a row of weight 1."""
        return self.statistics.sigma

    @property
    def loglik(self) -> float:
        """The Gaussian log-likelihood at its maximum."""
        return self._goodness.loglik

    @property
    def r2(self) -> float:
        """R². It mostly measures the variance of the regressors: prefer `cv_rmse`."""
        return self._goodness.r2

    @property
    def notes(self) -> tuple[str, ...]:
        """Caveats about the data, the fit and its standard errors, as the summary prints them."""
        return (*self.statistics.notes, *self._covariance_estimate.notes)

    def inference(self, cov: str | CovarianceEstimator | None = None) -> Inference:
        """Return the coefficient table under a covariance; by default, the fit's own."""
        estimate = self._covariance_estimate
        if cov is not None and (estimator := resolve_estimator(cov)) != estimate.estimator:
            estimate = estimator.estimate(self._independent)
        return Inference(estimate, self._uses_pandas, self)

    def influence(self) -> Any:
        """Return a frame of each row's influence on the fit.

        Its columns are `row`, `leverage`, `studentized`, `cooks_distance`, and `dfbetas[name]` for
        each coefficient: how far the row moves it, in classical standard errors.
        """
        return self._make_row_table(compute_influence(self._independent, self.sigma))

    def vif(self) -> Any:
        """Return a frame of how much the other terms inflate each term's variance.

        Its columns are `term`, `df`, `vif`, and `se_factor`, which is what the standard errors
        are multiplied by and can be compared between terms of different widths.
        """
        return make_table(compute_vif(self._independent), self._uses_pandas)

    def to_frame(self, level: float = 0.95) -> Any:
        """Return the coefficient table: short for ``inference().to_frame(level)``."""
        return self.inference().to_frame(level)

    def summary(self, level: float = 0.95, *, max_rows: int | None = None) -> Summary:
        """Return what `print` shows, with intervals at `level` and up to `max_rows` coefficients.

        By default there are at most 50. The dummies of wide factors are the first to be omitted.
        """
        _, table, footer, _ = self.inference().summary(level, max_rows=max_rows)
        statistics = self._cv_statistics
        return Summary(
            statistics.format_heading(self.formula),
            table,
            [*footer, statistics.format_cv_rmse()],
            self.notes,
        )

    def _make_estimation_context(self, covariance: CovarianceEstimate | None = None) -> Any:
        return super()._make_estimation_context(covariance or self._covariance_estimate)

    @property
    def _independent(self) -> LeastSquaresOperator:
        """The model on the rows that least squares was applied to."""
        return self.operator

    @property
    def _holdout_statistics(self) -> FitStatistics:
        """The fit statistics, with whole clusters held out if the estimator has clusters."""
        statistics = self.statistics
        if self.covariance_estimator.time_column is not None:
            return statistics._replace(cv_method=f"{statistics.cv_method}, for rows among these")
        if not self.covariance_estimator.cluster_columns:
            return statistics
        if (holdout := self._covariance_estimate.cluster_holdout) is None:
            return statistics._replace(
                cv_method=f"{statistics.cv_method}, for new rows of known clusters"
            )
        return statistics._replace(
            cv_rmse=holdout.cv_rmse,
            constant_cv_rmse=holdout.constant_cv_rmse,
            cv_method=holdout.method,
        )

    @cached_property
    def predictor(self) -> Predictor:
        holdout = self._covariance_estimate.cluster_holdout
        return replace(
            Fit.predictor.func(self),  # type: ignore[attr-defined]
            cluster_holdout=holdout
            and ClusterResiduals(
                self.covariance_estimator.cluster_columns[:1], holdout.compute_residuals
            ),
            make_mean_error=self._covariance_estimate.make_mean_function,
        )

    @property
    def _row_influence(self) -> Callable[..., Columns]:
        model = self.operator
        return partial(compute_row_influence, self.sigma, model.residual_df, model.solution.rank)

    def _compute_observations(self) -> Columns:
        return compute_observations(self.operator, self._row_influence)

    def _get_extra_records(self) -> dict[str, Any]:
        estimate = self._covariance_estimate.to_record()
        return {
            **super()._get_extra_records(),
            "linear": {"loglik": self.loglik, "r2": self.r2, "errors": estimate},
        }
