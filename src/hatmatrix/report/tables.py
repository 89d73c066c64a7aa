"""Coefficient tables for one fit or several side by side."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

from hatmatrix.display.summary import format_number
from hatmatrix.errors import (
    OptionError,
    quote,
    validate_choice,
    validate_integer,
    validate_keywords,
)
from hatmatrix.report.selection import (
    Labels,
    ModelEstimates,
    list_fixed_effects,
    read_models,
    select_names,
)
from hatmatrix.report.table_formats import RENDERERS, Cell, TableContent

_STATISTICS = {
    "n": "Rows",
    "cv_rmse": "Out-of-sample RMSE",
    "r2": "R²",
    "within_r2": "Within R²",
    "sigma": "Residual SD",
    "loglik": "Log-likelihood",
    "effective_df": "Effective df",
}
_WEIGHTS = {"weights": "Weights", "sampling_weights": "Sampling weights", "counts": "Counts"}
_DEFAULT_STATISTICS, _DEFAULT_STARS = ("n", "cv_rmse", "within_r2"), (0.05, 0.01, 0.001)
# The description is the only record of the cluster counts in a model file.
_CLUSTER_COUNTS = re.compile(r"(?:\(|of )([\d,]+(?: and [\d,]+)?) clusters")


@validate_keywords
def table(
    fits: Any,
    format: str = "markdown",
    *,
    keep: str | Sequence[str] | None = None,
    drop: str | Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    stars: bool | Sequence[float] = False,
    statistics: Sequence[str] | None = None,
    digits: int | None = None,
    decimals: int | None = None,
) -> str:
    """Return estimates with their standard errors in brackets, a column for each fit.

    Parameters
    ----------
    fits
        A linear fit, an `Inference` or `Estimates`; a list of them; or a mapping from column
        headings to them.
    format : {"markdown", "latex", "html"}
        LaTeX uses the booktabs package.
    keep, drop : str or list of str, optional
        Terms or coefficients. `keep` also sets their order. By default all are shown, except that
        dummies that serve as fixed effects make one row.
    labels : mapping, optional
        Text for the names of coefficients, variables, responses and statistics.
    stars : bool or list of float
        The p-values below which an estimate gets one more star. True is 0.05, 0.01 and 0.001.
    statistics : list of str, optional
        From "n", "cv_rmse", "r2", "within_r2", "sigma", "loglik" and "effective_df". By default,
        "n", "cv_rmse" and any "within_r2".
    digits, decimals : int, optional
        Significant digits (by default 4), or else a fixed number of decimals.
    """
    render = RENDERERS[validate_choice("format", format, list(RENDERERS))]
    format_value, thresholds = _make_formatter(digits, decimals), _parse_stars(stars)
    models, relabel = read_models(fits), Labels(labels).format_name
    rows = [
        [Cell(""), *(Cell(model.heading) for model in models)],
        [Cell("Response"), *(Cell(relabel(_get_response(model))) for model in models)],
    ]
    for name in (names := select_names(models, keep, drop)):
        values, errors = [Cell(relabel(name))], [Cell("")]
        for model in models:
            estimate = model.estimates.get(name)
            star_count = sum(estimate.p < p for p in thresholds) if estimate else 0
            values.append(Cell(format_value(estimate.value) if estimate else "", star_count))
            has_value = estimate and not math.isnan(estimate.value)
            errors.append(Cell(f"({format_value(estimate.se)})" if estimate and has_value else ""))
        rows += [values, errors]
    body_row_count = len(rows)
    for name, cells in (
        *_iter_fixed_effect_rows(models, names, relabel),
        *_iter_statistic_rows(models, statistics, format_value, relabel),
        *_iter_method_rows(models, relabel),
    ):
        if any(cells):
            rows.append([Cell(relabel(name)), *map(Cell, cells)])
    return render(TableContent(rows, body_row_count, thresholds))


def _make_formatter(digits: int | None, decimals: int | None) -> Callable[[float], str]:
    if decimals is None:
        digits = validate_integer("digits", 4 if digits is None else digits, 2, 17)
        return partial(format_number, digits=digits)
    if digits is not None:
        raise OptionError(f"digits={digits} and decimals={decimals} conflict. Pass one of them.")
    decimals = validate_integer("decimals", decimals, 0, 17)
    return lambda value: "-" if math.isnan(value) else f"{value:z.{decimals}f}"


def _parse_stars(stars: Any) -> Sequence[float]:
    if isinstance(stars, bool | None):
        return _DEFAULT_STARS if stars else ()
    thresholds = list(stars) if isinstance(stars, Iterable) else [stars]
    if not all(isinstance(p, Real) and 0 < float(p) < 1 for p in thresholds):
        raise OptionError(
            f"stars must be True, False or p-values such as [0.1, 0.05, 0.01], got {quote(stars)}."
        )
    return sorted(set(map(float, thresholds)), reverse=True)


def _get_response(model: ModelEstimates) -> str:
    return getattr(model.result, "response", model.design.formula.response.label)


type _Row = tuple[str, list[str]]


def _iter_fixed_effect_rows(
    models: Sequence[ModelEstimates], shown: Sequence[str], relabel: Callable[[str], str]
) -> Iterator[_Row]:
    shown_terms = {m.estimates[name].term for m in models for name in shown if name in m.estimates}
    for term in list_fixed_effects(models):
        if term not in shown_terms or any(term in model.absorbed for model in models):
            is_present = (term in m.absorbed + m.dummy_terms + m.nuisance_terms for m in models)
            yield f"{relabel(term)} fixed effects", ["Yes" if p else "No" for p in is_present]


def _iter_statistic_rows(
    models: Sequence[ModelEstimates],
    statistics: Any,
    format_value: Callable[[float], str],
    relabel: Callable[[str], str],
) -> Iterator[_Row]:
    statistics = _DEFAULT_STATISTICS if statistics is None else statistics
    is_list = isinstance(statistics, Iterable) and not isinstance(statistics, str)
    for requested in statistics if is_list else [statistics]:
        name = validate_choice("statistic", requested, list(_STATISTICS))
        values = [getattr(model.fit, name, None) for model in models]
        cells = ["" if v is None else f"{v:,}" if name == "n" else format_value(v) for v in values]
        yield _STATISTICS[name] if relabel(name) == name else name, cells


def _iter_method_rows(
    models: Sequence[ModelEstimates], relabel: Callable[[str], str]
) -> Iterator[_Row]:
    for keyword, name in _WEIGHTS.items():
        yield name, [relabel(getattr(model.fit.spec, keyword, None) or "") for model in models]
    yield "Standard errors", [_get_covariance_label(model, relabel) for model in models]
    counts = (_CLUSTER_COUNTS.search(model.result.description) for model in models)
    yield "Clusters", [match[1] if match else "" for match in counts]


def _get_covariance_label(model: ModelEstimates, relabel: Callable[[str], str]) -> str:
    estimator = (model.result if model.has_coefficients else model.fit).covariance_estimator
    if estimator is None:
        return ""
    label, columns = estimator.label, estimator.cluster_columns
    label = label.replace(
        f"by {' and '.join(columns)}", f"by {' and '.join(map(relabel, columns))}"
    )
    return label if model.fit.spec.noise is None else f"GLS, {label}".removesuffix(", classical")
