"""Plot the coefficients of several fits, and event studies in time order."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

from hatmatrix.display.panels import CurvePanel, IntervalEstimate, Series
from hatmatrix.display.summary import format_level
from hatmatrix.errors import OptionError, validate_keywords
from hatmatrix.formula.design import unwrap_factor
from hatmatrix.report.selection import Labels, ModelEstimates, read_models, select_names
lazy from hatmatrix.display.plots import plot_panels

_MAX_COEFFICIENTS = 60


@validate_keywords
def plot_coefficients(
    fits: Any,
    *,
    keep: str | Sequence[str] | None = None,
    drop: str | Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    level: float = 0.95,
) -> Figure:
    """Draw estimates with their intervals, a colour for each fit.

    A term ``i(f)`` or ``i(f, x)`` whose levels are numbers or dates is an event study: it gets a
    panel in time order, with its reference at zero.

    Parameters
    ----------
    fits, keep, drop, labels
        As for `table`. The intercept is drawn only if `keep` names it.
    """
    models, relabel = read_models(fits, level), Labels(labels).format_name
    names = select_names(models, keep, drop)
    if keep is None and len(names) > 1:
        names = [name for name in names if name != "Intercept"]
    if not names:
        raise OptionError(f"keep={keep!r} and drop={drop!r} leave no coefficient to plot.")
    value_label = f"estimate with {format_level(level)} interval"
    has_legend = len(models) > 1
    panels: dict[str, CurvePanel] = {}
    remaining, selected = dict.fromkeys(names), set(names)
    for model in models:
        label = model.heading * has_legend
        for term, (axis, times, references) in _find_event_studies(model).items():
            if times := {name: time for name, time in times.items() if name in selected}:
                panel = panels.get(term) or _make_event_panel(
                    model, relabel(axis), value_label, axis
                )
                # Empty series keep each model's colour the same in every panel.
                series = list(panel.series or [_make_series("", m, {}) for m in models])
                series[models.index(model)] = _make_series(label, model, times, references)
                title = relabel(term) * (term != axis)
                shown_references = set(references) & set(series[models.index(model)].grid)
                reference = max(shown_references, default=panel.query_position)
                panels[term] = panel._replace(series=series, title=title, query_position=reference)
                remaining = {name: None for name in remaining if name not in times}
    shown = list(remaining)[:_MAX_COEFFICIENTS]
    if shown:
        positions = {name: float(k) for k, name in enumerate(shown)}
        series = [_make_series(m.heading * has_legend, m, positions) for m in models]
        levels = [relabel(name) for name in shown]
        panels[""] = CurvePanel("", value_label, levels=levels, baseline=0.0, series=series)
    note = f"The first {len(shown)} of {len(remaining):,} coefficients. Choose others with keep=."
    return plot_panels(list(panels.values()), note * (len(shown) < len(remaining)))


def _find_event_studies(
    model: ModelEstimates,
) -> dict[str, tuple[str, dict[str, float], list[float]]]:
    """Return, by term, the factor's label, each coefficient's time, and the reference times."""
    design, studies = model.design, {}
    terms = zip(design.formula.terms, design.term_columns.items(), strict=True)
    for (factor, *_), (term, columns) in terms if model.has_coefficients else ():
        if factor.alias != "i":
            continue
        times = [_to_time(level) for level in design.levels[factor.text]]
        reference_count = int(design.states[factor.text]["reference_count"])
        if len(times) - reference_count == len(columns):
            named = zip(design.names[columns.start :], times[reference_count:], strict=False)
            finite = {name: time for name, time in named if math.isfinite(time)}
            if len(finite) > len(columns) / 2:
                studies[term] = unwrap_factor(factor).label, finite, times[:reference_count]
    return studies


def _to_time(level: Any) -> float:
    with suppress(ValueError):
        return math.nan if isinstance(level, bool) else float(level)
    return math.nan


def _make_event_panel(model: ModelEstimates, label: str, value_label: str, name: str) -> CurvePanel:
    is_date = model.design.kinds.get(name) == "date"
    return CurvePanel(label, value_label, is_date=is_date, baseline=0.0, is_discrete=True)


def _make_series(
    label: str,
    model: ModelEstimates,
    positions: Mapping[str, float],
    references: Sequence[float] = (),
) -> Series:
    rows = [
        (position, estimate.value, estimate.lower, estimate.upper)
        for name, position in positions.items()
        if (estimate := model.estimates.get(name))
    ]
    if references:
        # A reference far from every period, such as -1000, only marks the untreated rows.
        first, last = min(positions.values()), max(positions.values())
        margin = max(last - first, min(abs(time - first) for time in references))
        near = (time for time in references if first - margin <= time <= last + margin)
        rows += [(time, 0.0, math.nan, math.nan) for time in near]
    grid, value, lower, upper = np.array(sorted(rows)).reshape(-1, 4).T
    return Series(label, grid, IntervalEstimate(value, lower, upper))
