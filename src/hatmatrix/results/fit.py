"""What every fit can do, whichever smoother made it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
lazy from matplotlib.figure import Figure

from hatmatrix.data.output_frames import make_table
from hatmatrix.diagnostics.fit_statistics import FitStatistics
from hatmatrix.diagnostics.observations import Columns, compute_observations
from hatmatrix.display.summary import Summary, format_number
from hatmatrix.errors import validate_keywords
from hatmatrix.formula.names import CoefficientMapping
from hatmatrix.model.operator import Operator
from hatmatrix.model.spec import ModelSpec
from hatmatrix.records import FORMAT_VERSION, to_json_compatible
lazy from hatmatrix.diagnostics.check.result import Check, run_check
lazy from hatmatrix.diagnostics.check.verdict import format_check_summary
lazy from hatmatrix.diagnostics.effect_plots import make_effect_panels
lazy from hatmatrix.diagnostics.evaluation import Evaluation, evaluate
lazy from hatmatrix.diagnostics.forecast_plots import make_forecast_panels
lazy from hatmatrix.diagnostics.weight_plots import make_weight_panels
lazy from hatmatrix.display.plots import plot_panels
lazy from hatmatrix.inference.covariance.estimate import CovarianceEstimate
lazy from hatmatrix.model.smoother import Smoother
lazy from hatmatrix.prediction import explanation, term_values
lazy from hatmatrix.prediction.effects.averages import Averager
lazy from hatmatrix.prediction.effects.contrasts import estimate_contrasts
lazy from hatmatrix.prediction.effects.estimates import Estimates
lazy from hatmatrix.prediction.effects.functionals import EstimationContext, select_dependence
lazy from hatmatrix.prediction.forecast.table import make_forecast_table
lazy from hatmatrix.prediction.predict import PredictionOptions, predict
lazy from hatmatrix.prediction.predictor import Predictor
lazy from hatmatrix.results import forecasting
lazy from hatmatrix.results.fitting import refit_model
lazy from hatmatrix.results.loading import from_record
lazy from hatmatrix.serialization import fit_record
lazy from hatmatrix.serialization.migrations import migrate_model
lazy from hatmatrix.smoothers.least_squares import Linear

_MAX_PICKLED_CELLS = 10_000_000
# What users of other libraries try first.
_ATTRIBUTE_HINTS = {
    **dict.fromkeys(["params", "coef_", "coefficients", "intercept_"], "coef"),
    **dict.fromkeys(["resid", "residuals", "fittedvalues", "fitted"], "observations()"),
    **dict.fromkeys(["pvalues", "tvalues", "conf_int"], "to_frame()"),
    "bse": "se",
    "nobs": "n",
    "rsquared": "r2",
    "get_prediction": "predict(new, interval='prediction')",
}


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A fitted smoother. Print it for a summary."""

    operator: Operator
    statistics: FitStatistics
    spec: ModelSpec = field(kw_only=True)
    """The call that made this fit."""

    @property
    def formula(self) -> str:
        """The formula, as it was given."""
        return self.operator.design.formula.text

    @property
    def n(self) -> int:
        """The number of rows used; with `counts`, their sum."""
        return self.statistics.n

    @property
    def dropped(self) -> int:
        """The number of rows dropped for a missing value."""
        return self.statistics.dropped_rows.missing

    @property
    def effective_df(self) -> float:
        """The trace of the hat matrix: for least squares, the coefficients estimated."""
        return self.statistics.effective_df

    @property
    def cv_rmse(self) -> float:
        """The estimated out-of-sample RMSE: of later rows, new clusters, or else held-out rows."""
        return self._cv_statistics.cv_rmse

    @property
    def constant_cv_rmse(self) -> float:
        """The same for the intercept-only model (added to any offset)."""
        return self._cv_statistics.constant_cv_rmse

    @property
    def time_column(self) -> str | None:
        """The column of `time`, `AR1` or `HAC`, or else the only date column in the formula."""
        design = self.operator.design
        dates = [name for name in design.inputs if design.kinds[name] == "date"]
        dates = [name for name in dates if name not in design.formula.shifts]
        return self.spec.time_column or (dates[0] if len(dates) == 1 else None)

    @cached_property
    def forward_statistics(self) -> FitStatistics | None:
        """`statistics` with the RMSE of later rows predicted from earlier ones, if there is one."""
        forecaster = None if self.time_column is None else self.predictor.forecaster
        return forecasting.compute_forward_statistics(self, forecaster) if forecaster else None

    @property
    def smoother(self) -> Smoother:
        """The smoother's settings, with those that were chosen from the data filled in."""
        return self.operator.settings or Linear()

    @property
    def covariance_estimator(self) -> Any:
        """The estimator of the coefficients' covariance. None except for least squares."""
        return None

    @property
    def notes(self) -> tuple[str, ...]:
        """What to know about the data and the fit. The summary prints these."""
        return self.statistics.notes

    def refit(self, data: Any = None, *, client: Any = None, **changes: Any) -> Fit:
        """Repeat the call that made this fit, and tune again whatever it tuned.

        Parameters
        ----------
        data : optional
            By default, the training data.
        client : dask.distributed.Client, optional
            As for `ols`.
        **changes
            New values for fields of `ModelSpec`, such as ``formula=`` or ``smoother=``.
        """
        data = self.operator.training.source if data is None else data
        return refit_model(self.spec, data, client, changes)

    @validate_keywords
    def predict(
        self,
        new: Any,
        *,
        interval: str | None = None,
        level: float = 0.95,
        method: str | None = None,
        quantiles: Sequence[float] | float | None = None,
        original_units: bool = False,
        unseen: str | None = None,
    ) -> Any:
        """Return a frame with one row for each row of `new`, in order.

        Its columns are `prediction`, any `lower` and `upper`, any quantiles (`q0.1`, ...), and
        `flag`: null, "extrapolation", "imputed", or with a null prediction "missing", "unseen
        level" or "not estimable". A row later than the training data gets its `forecast`.

        Parameters
        ----------
        new
            Any kind of data that a fit takes. Columns are matched by name.
        interval : {"prediction", "mean"}, optional
            For a new observation, or for the mean of such observations. "mean" adds `se`.
        method : {"local", "classical", "bootstrap"}, optional
            "local", the default, follows the size and shape of the noise from row to row; for the
            mean it uses the fit's covariance. "classical" assumes constant Gaussian noise.
        quantiles : sequence of float, optional
            Of a new observation.
        original_units : bool
            Invert the transform of the response. `prediction` is then still a mean.
        unseen : {"average"}, optional
            For a level that training lacked, average the predictions at the training levels,
            weighted by their frequency. The row keeps its flag.
        """
        return predict(
            self.predictor,
            new,
            PredictionOptions.parse(interval, level, method, quantiles, original_units, unseen),
        )

    @validate_keywords
    def forecast(
        self,
        new: Any = None,
        *,
        steps: int | None = None,
        level: float = 0.95,
        quantiles: Sequence[float] | float | None = None,
        original_units: bool = False,
    ) -> Any:
        """Forecast rows later than the training data, with intervals calibrated at earlier origins.

        The columns are the time and any panel, `horizon`, `prediction`, `lower`, `upper`, any
        quantiles, and `flag`: as for `predict`, or "uncalibrated" if the history is too short.

        Parameters
        ----------
        new : optional
            The future rows. Any values of the response in them are ignored.
        steps : int, optional
            In place of `new`: the next periods of each unit, if the formula needs no other column.
        quantiles, original_units
            As for `predict`. The original units of ``diff(y)`` are those of ``y``.
        """
        options = PredictionOptions.parse("prediction", level, None, quantiles, original_units)
        if self.predictor.forecaster is None:
            raise forecasting.make_no_forecast_error(self)
        return make_forecast_table(self.predictor, new, steps, options, self._uses_pandas)

    def predict_terms(self, new: Any) -> Any:
        """Return `baseline` and a column for each term, which sum to the prediction.

        Each term is centred at its training mean, so `baseline` is the mean fitted value. Absorbed
        effects and offsets get a column each. A row that has no prediction is null.
        """
        return term_values.predict_terms(self.predictor, new)

    @validate_keywords
    def evaluate(
        self,
        data: Any,
        *,
        level: float = 0.95,
        by: str | Sequence[str] | None = None,
        original_units: bool = False,
        unseen: str | None = None,
    ) -> Evaluation:
        """Score predictions and prediction intervals on held-out rows, overall and by subgroup.

        Parameters
        ----------
        data
            New rows, with the response.
        level, original_units, unseen
            As for `predict`.
        by : str or list of str, optional
            Columns of `data`, each defining subgroups. By default the prediction, the flag and
            each input.
        """
        options = PredictionOptions.parse("prediction", level, None, None, original_units, unseen)
        statistics = self.statistics._replace(cv_rmse=self.cv_rmse)
        return evaluate(self.predictor, statistics, data, options, by)

    def prediction_weights(self, new: Any) -> np.ndarray:
        """Return the array (rows of `new`) × (rows used) that, times the response, predicts.

        The response and the prediction are less any offset. An unpredictable row is all NaN.
        """
        return explanation.compute_prediction_weights(self.predictor, new, self.statistics.rows)

    @validate_keywords
    def explain(self, new: Any, top: int = 10) -> Any:
        """Return the `top` observations that carry each prediction, largest absolute weight first.

        The columns are `query` (the position in `new`), `row` (the position in the training
        data), `weight`, `response`, `contribution`, and that row's regressors.
        """
        return explanation.explain(self.predictor, new, top, self.statistics.rows)

    def estimate_contrast(self, expression: str | Sequence[str] | Mapping[str, str]) -> Estimates:
        """Estimate functions of the coefficients, such as ``"a - b"`` or ``"-a / (2 * b)"``.

        `expression` may be a list, or a mapping from labels. A nonlinear one uses the delta method.
        """
        return self._estimate_contrast(expression, None)

    @validate_keywords
    def estimate_effects(
        self,
        variables: str | Sequence[str] | None = None,
        *,
        by: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        variance: str = "unconditional",
        original_units: bool = False,
        width: float | None = None,
    ) -> Estimates:
        """Average over the rows each number's derivative, or each level's contrast with the first.

        Parameters
        ----------
        variables : str or list of str, optional
            Input columns. By default, all.
        by : str or list of str, optional
            Average within the groups of these columns, which need not be in the formula.
        at : mapping, optional
            Set these inputs in every row, to each combination of the given values.
        variance : {"unconditional", "conditional"}
            Whether the rows' covariates are a sample from a population, or are held fixed.
        original_units : bool
            As in `predict`.
        width : float, optional
            Use a difference over this width in place of a derivative. Step functions always do,
            by default over half a standard deviation.
        """
        context = self._make_estimation_context()
        averager = Averager(context, self.predictor, by, variance, original_units)
        return averager.estimate_effects(variables, at, width)

    @validate_keywords
    def estimate_means(
        self,
        variable: str,
        *,
        by: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        contrast: str | None = None,
        variance: str = "unconditional",
        original_units: bool = False,
    ) -> Estimates:
        """Average the predictions with `variable` set to each of its levels in every row.

        Parameters
        ----------
        variable : str
            A factor, or a number that has few values or is a key of `at`.
        by, at, variance, original_units
            As in `estimate_effects`.
        contrast : {"pairwise", "reference"}, optional
            Return differences of the means: all, with Tukey's adjustment, or from the first.
        """
        context = self._make_estimation_context()
        averager = Averager(context, self.predictor, by, variance, original_units)
        return averager.estimate_means(variable, at, contrast)

    def observations(self) -> Any:
        """Return a frame with a line for each row used.

        Its columns are `row` (the position in the input), `fitted`, `residual`, `leverage` and
        `loo_residual`. A linear fit adds `studentized` and `cooks_distance`.
        """
        return self._make_row_table(self._compute_observations())

    @validate_keywords
    def check(self, *, cluster: str | None = None, time: str | None = None) -> Check:
        """Test whether the residuals average zero everywhere, then the other assumptions.

        Parameters
        ----------
        cluster, time : str, optional
            A column by which rows may be related. By default, that of the fit's covariance.
        """
        return run_check(self._get_checked_fit(), cluster, time)

    def summarize_check(self) -> str:
        """Return the verdict of `check` in one line, from a sample of about 5,000 rows."""
        return format_check_summary(self._get_checked_fit())

    @validate_keywords
    def plot(
        self,
        variables: str | Sequence[str] | None = None,
        *,
        by: str | None = None,
        original_units: bool = False,
        level: float = 0.95,
        new: Any = None,
    ) -> Figure:
        """Draw the prediction along each input, with the others at typical values.

        With a time column, and no `variables` or `by`, the history and its forecast come first.

        Parameters
        ----------
        variables : str or list of str, optional
            Inputs of the formula. By default, the nine with the largest effects.
        by : str, optional
            Another input: a curve for each of its levels, or for three percentiles of a number.
        original_units : bool
            Invert the transform of the response.
        level : float
            Of the intervals.
        new : optional
            The future rows to forecast. By default, other inputs keep their last values.
        """
        forecasts = []
        if new is not None and self.predictor.forecaster is None:
            raise forecasting.make_no_forecast_error(self)
        if self.predictor.forecaster and (new is not None or (variables is None and by is None)):
            forecasts = make_forecast_panels(self.predictor, new, level, original_units)
        panels, note = make_effect_panels(
            self, 9 - len(forecasts), variables, by, original_units=original_units, level=level
        )
        return plot_panels([*forecasts, *panels], note)

    def plot_weights(self, new: Any) -> Figure:
        """Draw the weight of each observation in the prediction for one new row."""
        return plot_panels(make_weight_panels(self.predictor, new, self.statistics.rows))

    @validate_keywords
    def save(
        self,
        path: str | os.PathLike[str],
        *,
        include_data: bool = False,
        allow_identifying: bool = False,
    ) -> None:
        """Write a model file, which `load` reads.

        The file is not anonymous: it holds level names, ranges and quantiles.

        Parameters
        ----------
        include_data : bool
            Store the training rows too.
        allow_identifying : bool
            Save even if a row has leverage 1, in which case the file reproduces its response.
        """
        more = self._get_extra_records() | self._get_forecast_record(include_data)
        fit_record.save(
            path, self.predictor, self.statistics, more, include_data, allow_identifying
        )

    def summary(self) -> Summary:
        """Return what `print` shows."""
        statistics = self._cv_statistics
        size = f"Effective degrees of freedom: {format_number(statistics.effective_df, 3)}."
        return Summary(
            [*statistics.format_heading(self.formula), size, statistics.format_cv_rmse()],
            [],
            [],
            self.notes,
        )

    def to_frame(self) -> Any:
        """Return the figures of the summary, as one row."""
        figures = ("method", "n", "effective_df", "cv_rmse", "constant_cv_rmse")
        return make_table(
            {name: [getattr(self._cv_statistics, name)] for name in figures}, self._uses_pandas
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as a model file does, with the rows if they are in memory."""
        operator = self.operator
        if operator.has_rows and operator.training.source.is_distributed:
            # A task that mentions a fit must not set off passes of its own as it is sent.
            return super().__reduce_ex__(protocol)
        return self.reduce_to_record(
            operator.needs_rows or (operator.has_rows and self._pickles_rows)
        )

    def __deepcopy__(self, memo: Any) -> Fit:
        return self

    @property
    def _pickles_rows(self) -> bool:
        return (
            self.operator.training.source.size * self.operator.layout.dense_width
            <= _MAX_PICKLED_CELLS
        )

    def reduce_to_record(self, include_data: bool) -> Any:
        """Return pickle's ``(function, arguments)`` for this fit, with or without its rows."""
        more = self._get_extra_records() | self._get_forecast_record(include_data)
        record = fit_record.to_record(self.predictor, self.statistics, more, include_data)
        return _unpickled, (to_json_compatible(record), FORMAT_VERSION)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            hint = f" Use {_ATTRIBUTE_HINTS[name]}." if name in _ATTRIBUTE_HINTS else ""
            raise AttributeError(
                f"a {type(self).__name__} has no attribute {name!r}.{hint}", name=name, obj=self
            )

    def __repr__(self) -> str:
        return self.summary().text()

    def _repr_html_(self) -> str:
        return self.summary().html()

    @cached_property
    def predictor(self) -> Predictor:
        statistics = self.statistics
        df, time = statistics.n - statistics.effective_df, self.time_column
        return Predictor(
            self.operator,
            statistics.n,
            None if statistics.has_sampling_weights else statistics.weights,
            statistics.sigma,
            df if df > 0 else np.nan,
            has_sampling_weights=statistics.has_sampling_weights,
            forecaster=None if time is None else forecasting.make_forecaster(self, time),
        )

    @property
    def _cv_statistics(self) -> FitStatistics:
        return self.forward_statistics or self._holdout_statistics

    @property
    def _holdout_statistics(self) -> FitStatistics:
        return self.statistics

    def _get_forecast_record(self, include_data: bool) -> dict[str, Any]:
        if (forecaster := self.predictor.forecaster) is None:
            return {}
        return {"forecast": forecasting.to_record(self, forecaster, include_data)}

    @property
    def _uses_pandas(self) -> bool:
        """Whether the fit was given a pandas frame."""
        return self.operator.has_rows and self.operator.training.source.pandas_index is not None

    def _estimate_contrast(
        self, expression: Any, covariance: CovarianceEstimate | None
    ) -> Estimates:
        return estimate_contrasts(self._make_estimation_context(covariance), expression)

    def _make_estimation_context(
        self, covariance: CovarianceEstimate | None = None
    ) -> EstimationContext:
        dependence = select_dependence(self.operator, self.spec, covariance)
        return EstimationContext(
            self,
            self.operator,
            covariance,
            dependence,
            self.n,
            self.statistics.rows,
            self._uses_pandas,
        )

    def _get_checked_fit(self) -> Fit:
        return self

    def _compute_observations(self) -> Columns:
        return compute_observations(self.operator)

    def _make_row_table(self, columns: Columns) -> Any:
        index = self.operator.training.source.pandas_index
        return make_table(
            columns, index is not None, None if index is None else index[columns["row"]]
        )

    def _get_extra_records(self) -> dict[str, Any]:
        spec = self.spec
        record = {"time": spec.time, "panel": spec.panel, "missing": spec.missing}
        records: dict[str, Any] = {"spec": {**record, "is_default_cov": spec.cov is None}}
        if (smoother := spec.smoother) is None:
            return records
        requested = {"name": type(smoother).__name__, "settings": smoother.as_dict()}
        return records | {"requested_smoother": requested}


class PenalizedFit(Fit):
    """A fit whose prediction is linear in the design's columns, though not by least squares."""

    @property
    def coef(self) -> Mapping[str, float]:
        """Coefficients by name, in column order and in the columns' own units."""
        coefficients = self.operator.get_coefficients()
        assert coefficients is not None
        return CoefficientMapping(self.operator.design.names, coefficients)


def wrap_operator(operator: Operator, statistics: FitStatistics, spec: ModelSpec) -> Fit:
    return (Fit if operator.get_coefficients() is None else PenalizedFit)(
        operator, statistics, spec=spec
    )


def _unpickled(model: dict[str, Any], version: int = 1) -> Fit:
    """Pickles refer to this function by module and name. Those of format 1 pass no `version`."""
    return from_record(migrate_model(model, version))
