"""Connect a fit to its forecaster, its forward error and their record in a model file."""

from dataclasses import replace
from functools import partial
from typing import Any

from hatmatrix.diagnostics.fit_statistics import FitStatistics
from hatmatrix.errors import DataError, NeedsRowsError, OptionError, quote, warn
from hatmatrix.formula.design import unwrap_factor
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.linear.least_squares import fit_least_squares
from hatmatrix.model.operator import Operator
from hatmatrix.model.spec import ModelSpec
from hatmatrix.prediction.forecast.forecaster import Forecaster
from hatmatrix.prediction.forecast.origins import Estimator
from hatmatrix.records import Record
lazy from hatmatrix.diagnostics.forward_error import estimate_forward_error
lazy from hatmatrix.engine.threads import limit_blas_threads
lazy from hatmatrix.results.fit import Fit
lazy from hatmatrix.results.fitting import fit_frame
lazy from hatmatrix.serialization import forecast_record


def make_forecaster(fit: Fit, time: str) -> Forecaster | None:
    """Return None if `time` has fixed effects, which no later row can have."""
    spec, design = fit.spec, fit.operator.design
    factors = [unwrap_factor(v) for v in design.formula.variables if v.text in design.levels]
    factors += [key for factor in design.formula.absorbed for key in factor.keys]
    if any(node.kind == "name" and node.name == time for node in factors):
        return None
    is_ordinary = spec.smoother is None and spec.noise is None and not design.formula.absorbed
    is_ordinary &= spec.sampling_weights is None
    is_flexible = spec.smoother is not None and not spec.smoother.streams
    estimator = Estimator(partial(_fit_operator, spec), is_ordinary, is_flexible)
    rho = fit.rho if hasattr(spec.noise, "time") else None  # type: ignore[attr-defined]
    return Forecaster(fit.operator, time, spec.panel, spec.weights, estimator, rho)


def _fit_operator(spec: ModelSpec, frame: ModelFrame) -> tuple[Operator, float | None]:
    """A noise matrix is not subset, so its refits are by ordinary least squares."""
    if hasattr(spec.noise, "time"):
        fit: Any = fit_frame(replace(spec, cov=None), frame)
        return fit.operator, fit.rho
    if spec.smoother is None:
        with frame.layout.configure_execution():
            return fit_least_squares(frame), None
    with limit_blas_threads():
        return spec.smoother.fit(frame), None


def make_no_forecast_error(fit: Fit) -> Exception:
    if (time := fit.time_column) is None:
        return OptionError(
            "forecast needs a time column. Fit with time= (--time), and panel= (--panel) if the "
            "data hold several series."
        )
    if make_forecaster(fit, time) is None:
        return OptionError(
            f"time={quote(time)} has fixed effects, so a later period cannot be forecast. Replace "
            "them with a trend or calendar terms."
        )
    return NeedsRowsError("the model file predates forecasts. Fit the model again, and save it.")


def compute_forward_statistics(fit: Fit, forecaster: Forecaster) -> FitStatistics | None:
    """Return the fit's statistics with the forward RMSE, unless there are too few times."""
    try:
        scores = estimate_forward_error(forecaster)
    except DataError as error:
        # A fit must still print after its data were edited or deleted.
        warn(f"cv_rmse is not the forward RMSE, which needs the training rows: {error}")
        return None
    return scores and fit.statistics._replace(**scores._asdict())


def to_record(fit: Fit, forecaster: Forecaster, include_data: bool) -> dict[str, Any]:
    """With the rows in the file, everything is estimated again when it is needed."""
    if include_data:
        return {}
    forward = fit.forward_statistics
    return {
        "state": forecast_record.to_record(forecaster),
        "forward_error": forward and {name: getattr(forward, name) for name in _FORWARD_KEYS},
    }


def restore(fit: Fit, forecaster: Forecaster, record: Record) -> None:
    if fit.operator.has_rows:
        return
    forecast_record.restore(forecaster, record.get_record("state"))
    forward = None
    if record.has("forward_error"):
        saved = record.get_record("forward_error")
        scores: Any = {name: saved.get(name, kind) for name, kind in _FORWARD_KEYS.items()}
        forward = fit.statistics._replace(**scores)
    vars(fit)["forward_statistics"] = forward


_FORWARD_KEYS = {"cv_rmse": float, "constant_cv_rmse": float, "cv_method": str}
