"""Rebuild a fit from a model file."""

from dataclasses import replace
from typing import Any

from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.model.spec import ModelSpec
from hatmatrix.records import Record
from hatmatrix.results.fit import Fit, wrap_operator
from hatmatrix.results.linear import LinearFit
from hatmatrix.serialization import fit_record
from hatmatrix.smoothers.registry import as_smoother
lazy from hatmatrix.results import collection_record, forecasting
lazy from hatmatrix.results.absorbed import AbsorbedFit
lazy from hatmatrix.results.generalized import load_generalized_fit


def load_model(record: Record) -> Fit | Any:
    return (collection_record.from_record if record.has("collection") else from_record)(record)


def from_record(record: Record) -> Fit:
    operator, statistics = fit_record.restore(record)
    # Format 1 holds the tuned settings only.
    smoother = operator.settings
    if record.has("requested_smoother"):
        requested = record.get_record("requested_smoother")
        settings = requested.get("settings", dict)
        smoother = as_smoother(requested.get("name", str)).with_settings(settings)
    spec = ModelSpec(operator.design.formula.text, smoother, statistics.weights, statistics.counts)
    if statistics.has_sampling_weights:
        spec = replace(spec, weights=None, sampling_weights=statistics.weights)
    saved = record.get_record("spec") if record.has("spec") else None
    if saved is not None:
        time, panel = saved.get_optional("time", str), saved.get_optional("panel", str)
        spec = replace(spec, time=time, panel=panel, missing=saved.get("missing", str))
    fit = wrap_operator(operator, statistics, spec)
    if record.has("linear"):
        if not isinstance(operator, LeastSquaresOperator):
            raise ValueError("it has coefficients, but is not a least-squares fit")
        if statistics.method == "Generalized least squares":
            fit = load_generalized_fit(record, operator, statistics, spec)
        else:
            kind = AbsorbedFit if operator.design.formula.absorbed else LinearFit
            fit = kind._from_record(record.get_record("linear"), operator, statistics, spec)
        if saved is not None:
            cov = None if saved.get("is_default_cov", bool) else fit.covariance_estimator.option
            fit = replace(fit, spec=replace(fit.spec, cov=cov))
    fit.predictor.restore(record.get_record("prediction"))
    if not record.has("forecast"):
        fit.predictor.forecaster = None
    elif (forecaster := fit.predictor.forecaster) is not None:
        forecasting.restore(fit, forecaster, record.get_record("forecast"))
    return fit
