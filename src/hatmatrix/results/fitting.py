"""The one path from a `ModelSpec` and data to a `Fit`."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

from hatmatrix.data.opening import attach_client
from hatmatrix.diagnostics.statistics_builder import compute_smoother_statistics
from hatmatrix.errors import (
    OptionError,
    UnknownOptionError,
    quote,
    require_column_name,
    suggest_name,
    validate_choice,
    warn,
)
from hatmatrix.formula.design_builder import build_model_frame
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.formula.responses import has_several_responses
from hatmatrix.inference.covariance.registry import resolve_estimator
from hatmatrix.linear.dummy_hint import MIN_WARNED_LEVELS, make_absorption_hint
from hatmatrix.linear.least_squares import fit_least_squares
from hatmatrix.model.spec import ModelSpec
from hatmatrix.results.fit import Fit, wrap_operator
from hatmatrix.results.linear import LinearFit
lazy from hatmatrix.engine.threads import limit_blas_threads
lazy from hatmatrix.linear.whitening.autoregressive import AR1
lazy from hatmatrix.results.absorbed import AbsorbedFit
lazy from hatmatrix.results.collection_fitting import fit_collection
lazy from hatmatrix.results.generalized import fit_generalized
lazy from hatmatrix.smoothers.registry import as_smoother


def fit_model(spec: ModelSpec, data: Any, client: Any = None) -> Fit | Any:
    """Validate `spec` and fit it. With `by` or ``cbind()``, return a `FitCollection`."""
    spec, data = normalize_spec(spec), attach_client(data, client)
    if spec.by is not None or has_several_responses(spec.formula):
        return fit_collection(spec, data)
    frame = build_frame(spec, data)
    is_ordinary = spec.smoother is None and spec.noise is None
    if is_ordinary and (hint := make_absorption_hint(frame.design, MIN_WARNED_LEVELS)):
        warn(f"this fit will be slow: {hint}")
    return fit_frame(spec, frame)


def refit_model(spec: ModelSpec, data: Any, client: Any, changes: Mapping[str, Any]) -> Fit | Any:
    options = [option.name for option in fields(ModelSpec)]
    for name in changes.keys() - options:
        raise UnknownOptionError(f"there is no option {quote(name)}. {suggest_name(name, options)}")
    return fit_model(replace(spec, **changes), data, client)


def build_frame(
    spec: ModelSpec,
    source: Any,
    required: Mapping[str, Any] = {},
    make_frame: Callable[..., Any] = ModelFrame,
    attach_lags: Callable[..., Any] | None = None,
) -> Any:
    """Learn the design of a normalized `spec`. Rows that lack a `required` column are dropped."""
    auxiliary_columns = dict(required)
    auxiliary_columns |= {} if spec.cov is None else resolve_estimator(spec.cov).required_columns
    if spec.noise is not None and isinstance(spec.noise, AR1):
        auxiliary_columns[spec.noise.time] = "any"
    return build_model_frame(
        spec.formula,
        source,
        spec.weight_column,
        spec.counts,
        auxiliary_columns,
        time=spec.time_column,
        panel=spec.panel,
        missing=spec.missing,
        has_sampling_weights=spec.sampling_weights is not None,
        allows_absorbed=spec.smoother is None and spec.noise is None,
        allows_smooths=spec.smoother is not None and spec.smoother.fits_smooths,
        make_frame=make_frame,
        attach_lags=attach_lags,
    )


def normalize_spec(spec: ModelSpec) -> ModelSpec:
    """Return `spec` with names resolved to objects. Raise for options that do not combine."""
    if spec.missing != "drop":
        spec = replace(spec, missing=validate_choice("missing", spec.missing, ["drop", "impute"]))
    for name, column in (("time", spec.time), ("panel", spec.panel)):
        if column is not None:
            require_column_name(name, column)
    if spec.time is not None and spec.time == spec.panel:
        raise OptionError(f"time and panel are both {quote(spec.time)}. Name two columns.")
    if spec.sampling_weights is not None:
        require_column_name("sampling_weights", spec.sampling_weights)
        if spec.weights is not None or spec.noise is not None:
            raise OptionError(
                f"sampling_weights cannot be combined with {'weights' if spec.weights else 'noise'}"
                ", which models the error variances. Pass only one of them."
            )
    if spec.cov is not None:
        spec = replace(spec, cov=resolve_estimator(spec.cov).option)
    if spec.smoother is None:
        return spec
    smoother = as_smoother(spec.smoother)
    if smoother.name == "Linear":
        return replace(spec, smoother=None)
    for name in ("cov", "noise"):
        if getattr(spec, name) is not None:
            raise OptionError(
                f"{name} applies to least squares, not to smoother={smoother.name}. Pass "
                f"{name}=None, or use the Linear smoother."
            )
    return replace(spec, smoother=smoother)


def fit_frame(spec: ModelSpec, frame: ModelFrame) -> Fit:
    """Fit a normalized `spec` to a model frame that was built for it."""
    # Tuning takes many small products, which BLAS threads slow down even on small data.
    is_tuned = spec.smoother is not None and frame.layout.width <= 1_000
    with limit_blas_threads() if is_tuned else frame.layout.configure_execution():
        if spec.noise is not None:
            return fit_generalized(spec, frame)
        fit_operator = fit_least_squares if spec.smoother is None else spec.smoother.fit
        return make_fit(spec, fit_operator(frame))


def make_fit(spec: ModelSpec, operator: Any) -> Fit:
    """Compute the statistics of the operator that was fitted for `spec`, and wrap it."""
    if spec.smoother is None:
        kind = AbsorbedFit if operator.design.formula.absorbed else LinearFit
        return kind._from_operator(operator, spec)
    return wrap_operator(operator, compute_smoother_statistics(operator), spec)
