"""Tick positions and labels for integers, dates, large numbers and percentages."""

import numpy as np
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, ScalarFormatter

_STEPS = [1, 2, 2.5, 5, 10]


def get_date_offset(is_date: bool) -> float:
    """Return what converts days since 1970 to Matplotlib's dates, whose epoch is a setting."""
    return float(date2num(np.datetime64("1970-01-01"))) if is_date else 0.0


def set_input_ticks(axis: Axis, values: np.ndarray, is_date: bool, bin_count: int = 7) -> None:
    """Set the ticks of a regressor: dates, or only integers if all `values` are."""
    if is_date:
        axis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=6))
        axis.set_major_formatter(ConciseDateFormatter(locator))
        return
    is_integer = bool(np.all(values[np.isfinite(values)] % 1 == 0))
    steps, bin_count = ([1, 2, 5, 10], bin_count) if is_integer else (_STEPS, min(bin_count, 6))
    axis.set_major_locator(MaxNLocator(bin_count, steps=steps, integer=is_integer, min_n_ticks=1))
    axis.set_major_formatter(_NumberFormatter())


def set_value_ticks(axis: Axis, log_rate: float | None = None, bin_count: int = 6) -> None:
    """Set the ticks of a value. With `log_rate`, call this after the data are drawn."""
    locator = MaxNLocator(bin_count + (log_rate is not None), steps=_STEPS)
    if log_rate is None:
        axis.set_major_locator(locator)
        axis.set_major_formatter(_NumberFormatter())
        return
    ticks = np.clip(log_rate * np.array(locator.tick_values(*axis.get_view_interval())), -4.6, 14)
    changes = {max(float(f"{change:.1g}"), -0.99) for change in np.expm1(ticks.round(12))}
    axis.set_major_locator(FixedLocator([np.log1p(change) / log_rate for change in changes]))
    axis.set_major_formatter(
        FuncFormatter(lambda x, _: f"{100 * np.expm1(log_rate * x):+,g}%".replace("+0%", "0"))
    )


class _NumberFormatter(ScalarFormatter):
    """No offset, and thousands separators from 10,000 up, so that years have none."""

    def __init__(self) -> None:
        super().__init__(useOffset=False)
        self.set_powerlimits((-4, 8))

    def format_ticks(self, values: list[float]) -> list[str]:
        if 10_000 <= np.abs(values).max(initial=0) < 1e8 and all(v % 1 == 0 for v in values):
            self.set_locs(values)
            return [self.fix_minus(f"{value:z,.0f}") for value in values]
        return super().format_ticks(values)
