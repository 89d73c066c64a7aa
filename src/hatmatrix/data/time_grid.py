"""Number the periods of a regular time index, and convert between times and period numbers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from hatmatrix.data.times import MICROSECONDS_PER_DAY, localize_days, to_wall_clock
from hatmatrix.errors import format_count

Unit = Literal["number", "elapsed", "wall_clock", "business_day", "month"]

# A common divisor that fewer of the consecutive times are apart by is not the frequency.
_MIN_ADJACENT_FRACTION = 0.1
# Of a step. Rounded decimal years and jittered timestamps are within the second.
_EXACT_TOLERANCE, _JITTER_TOLERANCE = 1e-6, 0.3
_DURATIONS = {"week": 7.0, "day": 1.0, "hour": 1 / 24, "minute": 1 / 1440, "second": 1 / 86_400}


@dataclass(frozen=True)
class TimeGrid:
    """Period k is at ``origin + k * step``, on the scale that `unit` names.

    Attributes
    ----------
    unit : str
        "number"; "elapsed" or "wall_clock", in days; "business_day"; or "month".
    tolerance : float
        The largest distance of a time from its period, as a fraction of `step`.
    weekmask : str
        For "business_day", which days from Monday to Sunday count.
    day : int
        For "month", the day of the month, clipped to the month's length.
    time_of_day : float
        For "business_day" and "month", as a fraction of a day.
    """

    unit: Unit
    origin: float
    step: float
    tolerance: float = _EXACT_TOLERANCE
    time_zone: str | None = None
    weekmask: str = "1111111"
    day: int = 1
    time_of_day: float = 0.0

    def to_periods(self, times: np.ndarray) -> np.ndarray:
        """Return period numbers as floats, with NaN for a time that is missing or off the grid."""
        times = np.asarray(times, np.float64)
        is_valid = np.abs(times) < (np.inf if self.unit == "number" else 1e8)
        if self.unit not in ("number", "elapsed"):
            times = to_wall_clock(np.where(is_valid, times, 0.0), self.time_zone)
        if self.unit == "month":
            times = _to_dates(times).astype("datetime64[M]").astype(np.float64)
        elif self.unit == "business_day":
            is_valid &= np.is_busday(_to_dates(times), self.weekmask)
            times = _count_business_days(_to_dates(times), self.weekmask)
        with np.errstate(invalid="ignore"):
            exact = (times - self.origin) / self.step
            periods = np.rint(exact)
            rounding = 4 * np.spacing(abs(self.origin)) / self.step
            is_valid &= np.abs(exact - periods) <= self.tolerance + rounding
        return np.where(is_valid, periods, np.nan)

    def to_times(self, periods: np.ndarray) -> np.ndarray:
        """Return the time of each period: a number, or for dates the days since 1970."""
        times = self.origin + np.asarray(periods, np.float64) * self.step
        if self.unit == "number":
            return times
        if self.unit == "month":
            months = times.astype(np.int64).astype("datetime64[M]")
            first, following = (m.astype("datetime64[D]") for m in (months, months + _ONE_MONTH))
            dates = np.minimum(first + (self.day - 1) * _ONE_DAY, following - _ONE_DAY)
            roll: Any = "forward" if self.day < 16 else "backward"
            times = np.busday_offset(dates, 0, roll, self.weekmask).astype(np.float64)
        elif self.unit == "business_day":
            dates = np.busday_offset(_EPOCH, times.astype(np.int64), "forward", self.weekmask)
            times = dates.astype(np.float64)
        times = np.round((times + self.time_of_day) * MICROSECONDS_PER_DAY) / MICROSECONDS_PER_DAY
        return times if self.unit == "elapsed" else localize_days(times, self.time_zone)

    def describe_step(self) -> str:
        """Return the length of a period, such as "3 months"."""
        if self.unit == "number":
            return f"{self.step:g}"
        if self.unit == "month" and self.step % 12 == 0:
            return format_count(int(self.step) // 12, "year")
        if self.unit in ("month", "business_day"):
            return format_count(int(self.step), self.unit.replace("_", " "))
        for noun, days in _DURATIONS.items():
            if abs((count := self.step / days) - round(count)) < 1e-3 < count:
                return format_count(round(count), noun)
        return f"{count:g} seconds"


_EPOCH, _ONE_DAY, _ONE_MONTH = np.datetime64(0, "D"), np.timedelta64(1, "D"), np.timedelta64(1, "M")


def infer_time_grid(times: np.ndarray, is_date: bool, time_zone: str | None) -> TimeGrid | None:
    """Return the coarsest grid that holds the sorted, distinct, finite `times`, if any does."""
    if len(times) < 2:
        unit: Unit = "wall_clock" if is_date else "number"
        return TimeGrid(
            unit, float(to_wall_clock(times, time_zone).sum()), 1.0, time_zone=time_zone
        )
    for grid in _iter_date_grids(times, time_zone) if is_date else _iter_number_grids(times):
        gaps = np.diff(grid.to_periods(times))
        is_count = grid.unit == "number" and grid.step == 1 and grid.tolerance == _EXACT_TOLERANCE
        if (gaps >= 1).all() and (is_count or np.mean(gaps == 1) >= _MIN_ADJACENT_FRACTION):
            return grid
    return None


def _iter_number_grids(times: np.ndarray) -> Iterator[TimeGrid]:
    if np.abs(times).max() < 2**53 and (times == np.rint(times)).all():
        yield TimeGrid("number", float(times[0]), _find_common_step(times))
    yield from _iter_approximate_grids("number", times, None)


def _iter_date_grids(times: np.ndarray, time_zone: str | None) -> Iterator[TimeGrid]:
    wall_clock = to_wall_clock(times, time_zone)
    dates = _to_dates(wall_clock)
    # Hours follow elapsed time across a change of clocks, whereas days follow the wall clock.
    scales: dict[Unit, np.ndarray] = {"elapsed": times, "wall_clock": wall_clock}
    fixed = [
        TimeGrid(unit, float(days[0]), step / MICROSECONDS_PER_DAY, time_zone=time_zone)
        for unit, days in scales.items()
        if (step := _find_common_step(np.round(days * MICROSECONDS_PER_DAY)))
    ]
    fixed.sort(key=lambda grid: (-grid.step, (grid.unit == "elapsed") == (grid.step >= 1)))
    gaps = np.diff(dates.astype(np.int64))
    time_of_day = float(wall_clock[-1] % 1)
    if gaps.min() >= 25:
        months = dates.astype("datetime64[M]")
        days = (dates - months).astype(np.int64) + 1
        is_month_end = (dates + _ONE_DAY).astype("datetime64[M]") > months
        day = 31 if is_month_end.all() else int(days.max())
        is_exact = ((days == day) | is_month_end).all()
        if not is_exact:
            # Every 4 weeks, or every 30 days, is not monthly.
            yield from (grid for grid in fixed if grid.step >= 28)
        is_rolled = not is_exact and np.is_busday(dates).all()
        if is_rolled:
            day = 31 if days.min() > 24 else int(days.min())
        if step := _find_common_step(indices := months.astype(np.float64)):
            weekmask = "1111100" if is_rolled else "1111111"
            yield TimeGrid("month", indices[0], step, 0.0, time_zone, weekmask, day, time_of_day)
    if gaps.min() == 1 and "0" in (weekmask := _find_weekmask(dates)):
        origin = _count_business_days(dates[:1], weekmask)[0]
        yield TimeGrid("business_day", origin, 1.0, 0.0, time_zone, weekmask, 1, time_of_day)
    yield from fixed
    yield from _iter_approximate_grids("elapsed", times, time_zone)


def _iter_approximate_grids(
    unit: Unit, times: np.ndarray, time_zone: str | None
) -> Iterator[TimeGrid]:
    gaps = np.diff(times)
    for guess in (gaps.min(), np.median(gaps)):
        step = (times[-1] - times[0]) / np.rint(gaps / guess).sum()
        yield TimeGrid(unit, float(times[0]), float(step), _JITTER_TOLERANCE, time_zone)


def _find_weekmask(dates: np.ndarray) -> str:
    """Omit the weekdays that never occur, if the series is long enough for that to be a rule."""
    counts = np.bincount((dates.astype(np.int64) + 3) % 7, minlength=7)
    weekmask = "".join("1" if count else "0" for count in counts)
    if dates[-1] - dates[0] >= 28 * _ONE_DAY:
        return weekmask
    spans_weekend = np.busday_count(dates[0], dates[-1], "0000011") > 0
    return "1111100" if weekmask.endswith("00") and spans_weekend else "1111111"


def _find_common_step(integers: np.ndarray) -> float:
    return float(np.gcd.reduce(np.diff(integers).astype(np.int64)))


def _to_dates(days: np.ndarray) -> np.ndarray:
    return np.floor(days).astype(np.int64).astype("datetime64[D]")


def _count_business_days(dates: np.ndarray, weekmask: str) -> np.ndarray:
    """Count from the first business day of 1970, as `busday_offset` does."""
    first = np.busday_offset(_EPOCH, 0, "forward", weekmask)
    return np.asarray(np.busday_count(first, dates, weekmask), np.float64)
