"""The history of the response, followed by its forecast band."""

from typing import Any

import numpy as np

from hatmatrix.data.history import to_time_values
from hatmatrix.data.in_memory import InMemorySource
from hatmatrix.data.source import Source
from hatmatrix.display.panels import CurvePanel, IntervalEstimate, Series
from hatmatrix.errors import quote_list
from hatmatrix.formula.expressions import Evaluator
from hatmatrix.formula.syntax import make_name
from hatmatrix.prediction.forecast.forecaster import Forecaster
from hatmatrix.prediction.forecast.table import (
    compute_forecasts,
    list_unknown_inputs,
    make_future_rows,
)
from hatmatrix.prediction.new_rows import UNCALIBRATED
from hatmatrix.prediction.predict import PredictionOptions
from hatmatrix.prediction.predictor import Predictor

_MAX_UNITS, _MAX_STEPS, _MAX_PERIODS = 3, 24, 240


def make_forecast_panels(
    predictor: Predictor, new: Any, level: float, original_units: bool
) -> list[CurvePanel]:
    """Return a panel for each of the first units. Without `new`, inputs keep their last values."""
    forecaster = predictor.forecaster
    if forecaster is None or not (new is not None or forecaster.timeline.is_regular):
        return []
    timeline, series, design = forecaster.timeline, forecaster.series, predictor.operator.design
    note = ""
    if new is None:
        new, note = _make_default_rows(forecaster)
    options = PredictionOptions.parse("prediction", level, None, None, original_units)
    later, results = compute_forecasts(predictor, new, options)
    response = make_name(forecaster.recursion.target) if original_units else design.formula.response
    observed = Evaluator(series.source.values, design.states).evaluate_numeric(response)
    past_times, times = (
        to_time_values(columns[timeline.time], timeline.time)
        for columns in (series.source.values, later.keys)
    )
    if (results["flag"].codes == UNCALIBRATED).any():
        note = f"{note} The longest horizons are uncalibrated.".strip()
    units = np.unique(later.units[(later.units >= 0) & np.isfinite(results["prediction"])])
    panels = []
    for unit in units[:_MAX_UNITS]:
        rows = np.flatnonzero(later.units == unit)
        rows = rows[times[rows].argsort()]
        length = max(_MAX_PERIODS, 4 * later.horizons[rows].max())
        start = timeline.periods[unit] // timeline.stride - length
        past = np.flatnonzero((series.units == unit) & (series.periods > start))
        # The rows of one period are drawn as their mean.
        _, first, cells = np.unique(series.periods[past], return_index=True, return_inverse=True)
        means = np.bincount(cells, observed[past]) / np.bincount(cells)
        history = IntervalEstimate(means, *np.full((2, len(means)), np.nan))
        band = IntervalEstimate(*(results[name][rows] for name in options.column_names))
        title = ""
        if timeline.panel is not None:
            title = f"{timeline.panel} {timeline.unit_levels[unit]} (of {len(timeline.periods):,})"
        curves = [
            Series("history", past_times[past[first]], history),
            Series(f"forecast, {100 * level:g}%", times[rows], band),
        ]
        is_date = timeline.types[timeline.time].kind == "date"
        panels.append(
            CurvePanel(
                timeline.time,
                response.label,
                is_date=is_date,
                title=title,
                series=curves,
                note=note,
            )
        )
    return panels


def _make_default_rows(forecaster: Forecaster) -> tuple[Source, str]:
    series = forecaster.series
    steps = int(np.clip(len(series.distinct_periods) // 6, 2, _MAX_STEPS))
    units = np.unique(series.units)[:_MAX_UNITS]
    future = make_future_rows(forecaster, steps, units)
    last_rows = (series.units.searchsorted(units, "right") - 1).repeat(steps)
    held = list_unknown_inputs(forecaster, steps)
    # A column that the formula only lags is not in the series, but its lags are.
    shifts = forecaster.operator.design.formula.shifts
    names = [name for name, shift in shifts.items() if shift.column in held]
    sources = {shifts[name].column: name for name in names} | {
        name: name for name in held if name in series.source.values
    }
    values = {name: series.source.values[s].take(last_rows, 0) for name, s in sources.items()}
    types = {name: series.source.columns[source] for name, source in sources.items()}
    rows = InMemorySource.from_values(future.values | values, future.columns | types)
    return rows, f"With {quote_list(held, 3)} held at the last value." if held else ""
