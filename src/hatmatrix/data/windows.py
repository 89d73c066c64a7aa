"""Sort rows by group and time, and find the window that ends at each period."""

import re
from numbers import Integral
from typing import Any, NamedTuple
lazy import datetime

import numpy as np

from hatmatrix.data.times import MICROSECONDS_PER_DAY, localize_days, to_days, to_wall_clock
from hatmatrix.engine.primitives.group_sort import sort_by_code
from hatmatrix.errors import OptionError, quote

_DAYS = {"ms": 1 / 86_400_000, "s": 1 / 86_400, "m": 1 / 1440, "min": 1 / 1440, "h": 1 / 24}
_DAYS |= {"d": 1, "w": 7}
_MONTHS = {"mo": 1, "q": 3, "y": 12}


class Duration(NamedTuple):
    """Whole days and months follow the wall clock, and other durations follow elapsed time."""

    days: float = 0.0
    months: int = 0
    is_elapsed: bool = False

    def subtract_from(self, times: np.ndarray, time_zone: str | None) -> np.ndarray:
        if self.is_elapsed:
            return times - self.days
        local = to_wall_clock(times, time_zone) - self.days
        if self.months:
            dates = np.floor(local).astype("datetime64[D]")
            months = dates.astype("datetime64[M]")
            first, following = (
                to_days(months - np.timedelta64(self.months - k, "M")) for k in (0, 1)
            )
            local = np.minimum(first + to_days(dates - months), following - 1) + local % 1
        return localize_days(local, time_zone)


def parse_window(window: Any) -> int | Duration | None:
    if window is None:
        return None
    if isinstance(window, np.timedelta64 | datetime.timedelta):
        if (days := float(to_days(np.array([window], "timedelta64[us]"))[0])) > 0:
            return Duration(days, is_elapsed=not days.is_integer())
    elif isinstance(window, Integral) and not isinstance(window, bool) and int(window) > 0:
        return min(int(window), 2**60)
    elif isinstance(window, str) and (
        match := re.fullmatch(r"([1-9][0-9]{0,5}) ?(ms|s|m|min|mo|[hdwqyHDW])", window.strip())
    ):
        count, unit = int(match[1]), match[2].lower()
        if unit in _MONTHS:
            return Duration(months=count * _MONTHS[unit])
        return Duration(count * _DAYS[unit], is_elapsed=_DAYS[unit] < 1)
    raise OptionError(
        f"window is {quote(window)}. Give a positive number of periods, None to expand, or a "
        "duration such as '90d', in ms, s, m, h, d, w, mo, q or y."
    )


class Windows(NamedTuple):
    """One window for each distinct time of each group. Bounds are indices into `order`.

    Attributes
    ----------
    order : ndarray or None
        The rows that have a group and a time, sorted by both. None for all rows, as they are.
    is_full : ndarray of bool
        False until a group has as many periods as a window that is a count.
    """

    order: np.ndarray | None
    groups: np.ndarray
    times: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    is_full: np.ndarray


def find_windows(
    times: np.ndarray,
    groups: np.ndarray | None,
    window: int | Duration | None,
    time_zone: str | None = None,
) -> Windows:
    """`groups` has a code for each row, or -1. A duration's window is (time - duration, time]."""
    order, group_stops = None, np.array([len(times)])
    is_increasing = groups is None and (times[1:] > times[:-1]).all() and times[0] == times[0]
    if is_increasing:
        stops = np.arange(1, len(times) + 1)
    else:
        codes = np.where(np.isfinite(times), 0 if groups is None else groups, -1)
        order, bounds = sort_by_code(codes, int(codes.max()) + 1)
        is_last = np.zeros(len(order), bool)
        is_last[bounds[bounds > 0] - 1] = True
        if not (is_last[:-1] | (times[order[1:]] >= times[order[:-1]])).all():
            by_time = times.argsort(kind="stable")
            order = by_time[sort_by_code(codes[by_time], len(bounds) - 1)[0]]
        times = times[order]
        is_last[:-1] |= times[1:] != times[:-1]
        stops = np.flatnonzero(is_last) + 1
        times, group_stops = times[stops - 1], stops.searchsorted(bounds[1:], "right")
    period_counts = np.diff(group_stops, prepend=0)
    group_starts = group_stops - period_counts
    first_periods = group_starts.repeat(period_counts) if len(group_starts) > 1 else np.intp(0)
    is_full = np.ones(len(stops), bool)
    if isinstance(window, Duration):
        # Half a microsecond absorbs the rounding of days.
        cutoffs = window.subtract_from(times, time_zone) + 0.5 / MICROSECONDS_PER_DAY
        cutoffs += 2 * np.spacing(np.abs(cutoffs))
        periods = np.empty(len(stops), np.intp)
        for start, stop in zip(group_starts.tolist(), group_stops.tolist(), strict=True):
            periods[start:stop] = start + times[start:stop].searchsorted(cutoffs[start:stop])
        # A cutoff that is clipped to the end of a month must not readmit a period.
        np.maximum.accumulate(periods, out=periods)
    else:
        periods = np.arange(1, len(stops) + 1)
        periods -= window or len(stops)
        is_full = is_full if window is None else periods >= first_periods
        np.maximum(periods, first_periods, out=periods)
    starts = periods if is_increasing else np.append(0, stops)[periods]
    codes = np.arange(len(period_counts), dtype=np.int32).repeat(period_counts)
    return Windows(order, codes, times, starts, stops, is_full)
