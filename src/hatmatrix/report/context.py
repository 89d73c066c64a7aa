"""The template context of the report."""

import base64
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.diagnostics.effect_plots import make_effect_panels
from hatmatrix.display.coefficients import select_coefficient_rows
from hatmatrix.display.formatting import to_row_dicts
from hatmatrix.display.panels import CurvePanel
from hatmatrix.errors import HatmatrixError, OptionError
from hatmatrix.formula.term_spans import list_term_spans
from hatmatrix.model_selection import Comparison, compare
from hatmatrix.report.coverage import get_holdout_columns, measure_coverage
from hatmatrix.report.recommendation import make_recommendation
from hatmatrix.report.svg_renderer import SvgRenderer
from hatmatrix.report.units import ResponseUnits, format_percent_change
from hatmatrix.results.fit import Fit
from hatmatrix.results.linear import LinearFit

# One for each kind of gain: shrinkage, curves and interactions. The others are far slower.
DEFAULT_SMOOTHERS = ("Constant", "Linear", "Ridge", "Spline", "Boosting")
# These keep the page under 3 MB whatever the model.
_MAX_EFFECTS, _MAX_RESIDUAL_PLOTS = 12, 9
_MAX_COEFFICIENTS, _MAX_ROWS_WITH_DUMMIES = 200, 30
_MAX_UNFOLDED_COEFFICIENTS = 40


class Image(NamedTuple):
    """A data URL, and its size in pixels."""

    url: str
    width: int
    height: int


def build_context(fit: Fit, smoothers: Any, renderer: SvgRenderer) -> dict[str, Any]:
    """Return the names that the template uses."""
    is_gls, units = fit.spec.noise is not None, ResponseUnits(fit)
    # The specification test cannot allow for an arbitrary error covariance matrix.
    check = None if is_gls and fit.spec.time_column is None else fit.check()
    inference = fit.inference() if isinstance(fit, LinearFit) else None
    effects, effects_note = make_effect_panels(
        fit, _MAX_EFFECTS, original_units=bool(units.inverse)
    )
    curves = [panel for panel in effects if isinstance(panel, CurvePanel)]
    bounds = [e.lower for p in curves for e in (p.estimate, *(s.estimate for s in p.series)) if e]
    predictors = [panel.regressor for panel in curves if panel.regressor]
    residuals = check.make_residual_panels(_MAX_RESIDUAL_PLOTS) if check else []
    renderer.submit_panels([*effects, *(units.convert_panel(panel) for _, panel in residuals)])
    coverage = _get_result_or_error(lambda: measure_coverage(fit, predictors, units.inverse))
    comparison = _get_result_or_error(lambda: _compare_smoothers(fit, smoothers))
    coefficients = _build_coefficient_rows(fit, units) if isinstance(fit, LinearFit) else []
    recommendation = make_recommendation(fit, check, comparison)
    images = map(_to_image, renderer.collect_images())
    return {
        "fit": fit,
        "is_gls": is_gls,
        "units": units,
        "formula": fit.operator.design.formula,
        "check": check,
        "worst": check and check.worst_fault,
        "recommendation": recommendation,
        "inference": inference,
        "effects": [(panel.regressor, next(images)) for panel in effects],
        "effects_note": effects_note,
        "has_band": any(np.isfinite(lower).any() for lower in bounds),
        "has_missing_band": any(np.isnan(lower).any() for lower in bounds),
        "coefficients": coefficients,
        "folds_coefficients": len(coefficients) > _MAX_UNFOLDED_COEFFICIENTS,
        "residuals": [(term, next(images)) for term, _ in residuals],
        "comparison": comparison,
        "coverage": coverage,
        "influential": to_row_dicts(check.influential_rows)[:5] if check and not is_gls else [],
        "describe_row": fit.operator.training.source.describe_row_location,
        "from_file": bool(fit.operator.training.source.paths),
    }


def _build_coefficient_rows(fit: LinearFit, units: ResponseUnits) -> list[dict[str, Any] | str]:
    """Return the rows of the table, with a `percent` for each if the response is a logarithm."""
    design, rows = fit.operator.design, to_row_dicts(fit.inference().columns())
    terms = zip(design.formula.terms, design.term_columns.values(), strict=True)
    for term, columns in terms if units.log_rate else ():
        for k in columns:
            log_ratio = units.log_rate * rows[k]["estimate"]
            if len(term) == 1 and term[0].is_call_to("log") and len(term[0].children) == 1:
                change = format_percent_change(log_ratio * np.log(1.01))
                rows[k]["percent"] = change and f"{change} per 1%"
            elif not any(variable.is_call_to("bs", "ns", "poly") for variable in term):
                rows[k]["percent"] = format_percent_change(log_ratio)
    spans = list_term_spans(design)
    selected = select_coefficient_rows(spans, _MAX_COEFFICIENTS, _MAX_ROWS_WITH_DUMMIES)
    return [k if isinstance(k, str) else rows[k] for k in selected]


def _compare_smoothers(fit: Fit, smoothers: Any) -> Comparison:
    spec, (cluster, time) = fit.spec, get_holdout_columns(fit)
    if fit.operator.design.formula.absorbed:
        raise OptionError("the other methods cannot allow for absorbed fixed effects.")
    run_comparison = partial(
        compare,
        fit.formula,
        fit.operator.training.source,
        weights=spec.weights,
        counts=spec.counts,
        sampling_weights=spec.sampling_weights,
        cluster=None if time else cluster,
        time=time,
        panel=spec.panel if time else None,
        missing=spec.missing,
    )
    # The recommendation needs the error of the fit's own smoother on the same folds.
    own = spec.smoother or fit.smoother
    if smoothers is not None:
        return run_comparison([*smoothers, own])
    try:
        return run_comparison([*DEFAULT_SMOOTHERS, own])
    except HatmatrixError:
        return run_comparison(None)  # This leaves out the smoothers that fail, with a note.


def _get_result_or_error(section: Callable[[], Any]) -> Any:
    """Return the section's result, or its error message, so that other sections still render."""
    try:
        return section()
    except HatmatrixError as error:
        return str(error)


def _to_image(svg: bytes) -> Image:
    points = re.findall(rb'(?:width|height)="([\d.]+)pt"', svg)[:2]
    url = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return Image(url, *(round(float(size) / 0.72) for size in points))
