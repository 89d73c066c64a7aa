"""Give new rows the columns that turn their regression predictions into forecasts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hatmatrix.data.categorical import Categorical
from hatmatrix.data.columns import Values, to_column
from hatmatrix.data.history import take_or_missing, to_time_values
from hatmatrix.data.in_memory import concatenate_values, gather_columns
from hatmatrix.data.source import Source
from hatmatrix.data.transformed import AppendedColumns
from hatmatrix.errors import DataError, LimitError, quote, quote_list
from hatmatrix.formula.expressions import iter_row_inputs
from hatmatrix.prediction.coercion import coerce_column, get_input_roles
from hatmatrix.prediction.forecast.forecaster import Forecaster
from hatmatrix.prediction.forecast.origins import predict_columns
from hatmatrix.prediction.forecast.recursion import Columns, Recursion
from hatmatrix.prediction.lagged_rows import coerce_keys, compute_new_shifts, get_key_roles
from hatmatrix.prediction.new_rows import FORECAST_COLUMNS

HORIZON, CORRECTION, SCALE, DF, IS_UNCALIBRATED = FORECAST_COLUMNS
MAX_STEPS, MAX_PATH_CELLS = 100_000, 20_000_000


def has_earlier_rows(source: Source) -> bool:
    """Return whether a source with `FORECAST_COLUMNS` has a row that is no forecast."""
    horizons: Any = gather_columns(source, [HORIZON])[HORIZON] if source.size else np.empty(0)
    return not (horizons > 0).all()


class LaterRows:
    """The keys of new rows, and their `horizons`: 0 for a row within the training period."""

    def __init__(self, forecaster: Forecaster, source: Source) -> None:
        self._forecaster, self.source, timeline = forecaster, source, forecaster.timeline
        if timeline.panel is not None and timeline.panel not in source.names:
            timeline = replace(timeline, panel=None, periods=timeline.periods.max(keepdims=True))
        source.require_columns(roles := get_key_roles(timeline))
        raw = dict.fromkeys(roles, np.empty(0))
        raw |= gather_columns(source, list(roles)) if source.size else {}  # type: ignore[arg-type]
        self.keys = coerce_keys(forecaster.operator.design, timeline, source, raw)
        units, self._periods = timeline.locate_rows(self.keys)
        self.units = np.where(timeline.panel == forecaster.panel, np.maximum(units, -1), -1)
        times = to_time_values(self.keys[timeline.time], timeline.time)
        self.horizons = timeline.compute_horizons(units, self._periods, times)
        self._rows = np.flatnonzero(self.horizons > 0)

    def compute_columns(self, with_scale: bool, original_units: bool) -> AppendedColumns:
        """Return `FORECAST_COLUMNS` and the lag columns that the source lacks.

        With `original_units`, the forecast of a differenced response is that of its level.
        """
        forecaster, rows, recursion = self._forecaster, self._rows, self._forecaster.recursion
        shifts = compute_new_shifts(forecaster.operator.design, self.source)
        if not len(rows):
            return shifts
        of_level = original_units and recursion.level is not None
        horizons = self.horizons[rows]
        steps = int(min(horizons.max(), MAX_STEPS))
        units, slots = np.unique(self.units[rows], return_inverse=True)
        if steps * len(units) > MAX_PATH_CELLS:
            raise LimitError(
                f"{steps:,} steps of {len(units):,} units exceed the limit of {MAX_PATH_CELLS:,} "
                "forecasts. Forecast fewer units at once."
            )
        (corrections,), (variances,) = forecaster.state.forecast_residuals(
            steps, units, forecaster.feedback, of_level
        )
        if units[0] < 0:
            # An unknown unit has no recent residuals, so its variance is the marginal one.
            variances[:, 0] = variances[0, 0]
        cells = np.minimum(horizons, steps).astype(np.intp) - 1, slots
        values: dict[str, Any] = {name: np.zeros(self.source.size) for name in FORECAST_COLUMNS}
        values[HORIZON][rows], values[CORRECTION][rows] = horizons, corrections[cells]
        if of_level or not recursion.lags.keys().isdisjoint(shifts.columns):
            lags, offsets = self._iterate(recursion, shifts.values, corrections, units, cells)
            shifts.values = {**shifts.values, **lags}
            values[CORRECTION][rows] += offsets if of_level else 0.0
        if with_scale:
            table = forecaster.calibrate(horizons.max(), of_level)
            multipliers, values[DF][rows], values[IS_UNCALIBRATED][rows] = table.look_up(horizons)
            values[SCALE][rows] = multipliers * np.sqrt(variances[cells])
        types = dict.fromkeys(FORECAST_COLUMNS, to_column(np.empty(0), HORIZON))
        return AppendedColumns({**shifts.columns, **types}, {**shifts.values, **values})

    def _iterate(
        self,
        recursion: Recursion,
        shifts: Columns,
        corrections: np.ndarray,
        units: np.ndarray,
        cells: tuple[np.ndarray, np.ndarray],
    ) -> tuple[dict[str, Values], np.ndarray]:
        """Return the lags of the response for all rows, and the later ones' level less response."""
        forecaster, rows, steps = self._forecaster, self._rows, len(corrections)
        timeline, operator = forecaster.timeline, forecaster.operator
        # A row of an unknown unit, or off the grid, is on no path and keeps its lags.
        last = timeline.get_last_periods(units)
        periods = last + timeline.stride * np.arange(1, steps + 1)[:, None]
        is_on_path = (periods[cells] == self._periods[rows]) & (self.units[rows] >= 0)
        indices = np.where(is_on_path, cells[0] * len(units) + cells[1], -1)
        path_rows = np.full(periods.size + 1, -1)
        path_rows[indices] = rows
        self._reject_repeats(rows[is_on_path], path_rows[indices[is_on_path]])
        columns = self._build_paths(recursion, shifts, path_rows[:-1], units, periods)
        forecasts, levels = np.full((2, *periods.shape), np.nan)

        def predict_step(current: Columns, step: int) -> np.ndarray:
            forecasts[step] = predict_columns(operator, current, len(units))[0] + corrections[step]
            return np.asarray(forecasts[step])

        if recursion.can_iterate:
            iterated, levels = recursion.iterate(columns, steps, predict_step)
            columns |= {name: lags.ravel() for name, lags in iterated.items()}
        # New rows may hold the response, which a forecast must not see.
        selected = np.arange(self.source.size)
        selected[rows[is_on_path]] = self.source.size + np.flatnonzero(is_on_path)
        lags = {
            name: concatenate_values([shifts[name], take_or_missing(columns[name], indices)])
            for name in recursion.lags.keys() & shifts.keys()
        }
        offsets = np.append(levels - forecasts, np.nan)[indices]
        return {name: values.take(selected, 0) for name, values in lags.items()}, offsets

    def _build_paths(
        self,
        recursion: Recursion,
        shifts: Columns,
        path_rows: np.ndarray,
        units: np.ndarray,
        periods: np.ndarray,
    ) -> dict[str, Values]:
        """Return a row for each step and unit: a new row, or else one that has only its keys."""
        design, timeline = self._forecaster.operator.design, self._forecaster.timeline
        history, all_units = design.history, np.tile(units, len(periods))
        if history is None:
            raise DataError(
                f"the fit has no past values of {quote(recursion.target)} to forecast from. Fit "
                "data that have that column, not its lags."
            )
        codes = Categorical(all_units, timeline.unit_levels)
        known_units = codes.get_indices(history.unit_codes) if timeline.panel else all_units
        defaults: dict[str, Values] = {
            name: history.look_up_values(shift, known_units, periods.ravel())
            for name, shift in design.formula.shifts.items()
        }
        columns = {name: defaults[name] for name in recursion.lags}
        given = {**self._read_inputs(recursion), **shifts}
        for name in (given.keys() | defaults.keys()) - columns.keys():
            if name == timeline.time and isinstance(given[name], np.ndarray):
                defaults[name] = timeline.grid.to_times(periods.ravel())
            elif name == timeline.panel:
                any_row = np.zeros(len(units), np.intp)
                any_row[units.searchsorted(self.units[self._rows])] = self._rows
                defaults[name] = given[name].take(np.tile(any_row, len(periods)), 0)
            if name not in given:
                columns[name] = defaults[name]
            elif name in defaults and path_rows.min() < 0:
                both = concatenate_values([defaults[name], given[name]])
                indices = np.where(path_rows < 0, np.arange(periods.size), periods.size + path_rows)
                columns[name] = both.take(indices, 0)
            else:
                columns[name] = take_or_missing(given[name], path_rows)
        return columns

    def _read_inputs(self, recursion: Recursion) -> Mapping[str, Values]:
        design, source = self._forecaster.operator.design, self.source
        in_response = set(iter_row_inputs(design.formula.response)) - {recursion.target}
        roles = dict.fromkeys(in_response if recursion.can_iterate else (), "number")
        roles |= get_input_roles(design)
        absent = [name for name in roles if name not in source.names]
        if required := [name for name in absent if name not in design.formula.shifts]:
            raise DataError(f"the forecast needs {quote_list(required)}. Add to {source.label}.")
        source.require_columns({n: role for n, role in roles.items() if n not in absent})  # type: ignore[misc]
        names = [name for name in roles if name not in absent]
        columns = gather_columns(source, names) if names else {}
        return {name: coerce_column(design, source, name, columns[name]) for name in names}

    def _reject_repeats(self, rows: np.ndarray, path_rows: np.ndarray) -> None:
        """Rows may repeat a time, as scenarios do, unless a later row needs it as a lag."""
        if not (is_repeated := rows != path_rows).any():
            return
        units, periods = self.units, self._periods
        last = np.full(units.max() + 1, -np.inf)
        np.maximum.at(last, units[rows], periods[rows])
        for k in np.flatnonzero(is_repeated & (periods[rows] < last[units[rows]]))[:1]:
            own = replace(self._forecaster.timeline, units=units, periods=periods)
            raise own.make_repeat_error([rows[k], path_rows[k]], self.source.describe_row_location)
