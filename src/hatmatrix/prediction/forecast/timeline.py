"""The time grid of a fit, and the last period of each unit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from hatmatrix.data.categorical import get_sort_key
from hatmatrix.data.columns import Column, Values, to_categorical
from hatmatrix.data.history import History, to_time_values
from hatmatrix.data.time_grid import TimeGrid, infer_time_grid

_MIN_OBSERVED_FRACTION = 0.2
_MAX_BINS = 200
_BIN_TOLERANCE = 0.5


@dataclass(frozen=True, eq=False)
class Timeline(History):
    """A history with no values, and one row for each unit at its last observed response."""

    @classmethod
    def from_keys(
        cls,
        keys: Mapping[str, Values],
        time: str,
        panel: str | None,
        time_type: Column,
        history: History | None,
    ) -> Self:
        """`keys` holds the time and panel of the rows with a response. Lags keep their grid."""
        times = to_time_values(keys[time], time)
        levels, units = [], np.zeros(len(times), np.intp)
        if panel is not None:
            labels = to_categorical(keys[panel])
            levels = sorted(set(labels.get_observed_levels()), key=get_sort_key)
            units = labels.get_indices({level: code for code, level in enumerate(levels)})
        grid = _select_grid(np.unique(times), time_type) if history is None else history.grid
        periods, stride = grid.to_periods(times), 1
        last = np.full(max(len(levels), 1), -np.inf)
        np.fmax.at(last, units, periods)
        if grid.tolerance == _BIN_TOLERANCE:
            last[:] = last.max()
        elif history is not None:
            stride = history.stride
        elif panel is not None:
            stride = int(np.gcd.reduce((last.take(units) - periods).astype(np.int64))) or 1
        types = {time: time_type}
        return cls(time, panel, grid, types, levels, np.arange(len(last)), last, {}, stride)

    @property
    def is_regular(self) -> bool:
        return self.grid.tolerance != _BIN_TOLERANCE

    def get_last_periods(self, units: np.ndarray) -> np.ndarray:
        """An unknown unit has a negative code, and gets the last period of all."""
        return np.where(units < 0, self.periods.max(), self.periods.take(units, mode="clip"))

    def compute_horizons(
        self, units: np.ndarray, periods: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        """Return the steps since each row's unit ended: 0 if it is not later, NaN with no time."""
        last = self.get_last_periods(units)
        steps = periods - last
        if (off_grid := np.flatnonzero(np.isnan(periods) & np.isfinite(times))).size:
            mean_step = np.diff(self.grid.to_times(np.array([0, 60])))[0] / 60
            steps[off_grid] = (times[off_grid] - self.grid.to_times(last[off_grid])) / mean_step
        return np.maximum(np.ceil(steps / self.stride), 0)


def _select_grid(times: np.ndarray, time_type: Column) -> TimeGrid:
    """Return the grid of sorted, distinct `times`, or equal bins that end at the last of them."""
    is_date, zone = time_type.kind == "date", time_type.metadata.time_zone
    if (grid := infer_time_grid(times, is_date, zone)) is not None:
        first, last = grid.to_periods(times[[0, -1]])
        if len(times) > _MIN_OBSERVED_FRACTION * (last - first):
            return grid
    step = float(times[-1] - times[0]) / min(len(times) // 2, _MAX_BINS)
    origin = float(times[-1]) - step * (_BIN_TOLERANCE - 1e-6)
    return TimeGrid("elapsed" if is_date else "number", origin, step, _BIN_TOLERANCE, zone)
