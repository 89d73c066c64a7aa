"""Calendar terms and Fourier terms, which follow the wall clock of a date's time zone."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hatmatrix.data.categorical import MISSING, Categorical
from hatmatrix.data.times import MICROSECONDS_PER_DAY
from hatmatrix.formula.arguments import InvalidArgumentError, require_integer

_MAX_ORDER = 200


def _count_months(times: np.ndarray) -> np.ndarray:
    return times.astype("datetime64[M]").astype(np.int64)


# The levels, and a function from datetime64 to level indices. 1 January 1970 was a Thursday.
CALENDAR_FACTORS: dict[str, tuple[range, Callable[[np.ndarray], np.ndarray]]] = {
    "quarter": (range(1, 5), lambda times: _count_months(times) // 3),
    "month": (range(1, 13), _count_months),
    "weekday": (range(1, 8), lambda times: times.astype("datetime64[D]").astype(np.int64) + 3),
    "hour": (range(24), lambda times: times.astype("datetime64[h]").astype(np.int64)),
}


def extract_calendar_field(field: str, days: np.ndarray) -> Any:
    """Return the year as numbers, or another field as a factor."""
    is_valid = np.abs(days) < 1e8
    microseconds = np.round(np.where(is_valid, days, 0.0) * MICROSECONDS_PER_DAY)
    times = microseconds.astype(np.int64).view("datetime64[us]")
    if field == "year":
        return np.where(is_valid, _count_months(times) // 12 + 1970.0, np.nan)
    levels, count = CALENDAR_FACTORS[field]
    return Categorical(np.where(is_valid, count(times) % len(levels), MISSING), levels)


def evaluate_fourier_basis(times: np.ndarray, period: Any, order: Any = 1) -> np.ndarray:
    """Return the sine and then the cosine of each harmonic: shape (2 * order, rows)."""
    if isinstance(period, bool) or not isinstance(period, int | float) or not 0 < period < np.inf:
        raise InvalidArgumentError(f"period must be a positive number, got {period!r}")
    harmonics = np.arange(1, require_integer(order, "order", 1, _MAX_ORDER) + 1)[:, None]
    angles = 2 * np.pi * harmonics * (np.mod(times, period) / period)
    basis = np.stack([np.sin(angles), np.cos(angles)], axis=1)
    # At the Nyquist frequency one column is rounding error alone. As zeros, it is aliased.
    rounding = 16 * np.finfo(float).eps * harmonics * (1 + np.abs(times) / period)
    basis[np.abs(basis) < np.minimum(rounding, 1e-6)[:, None]] = 0.0
    return basis.reshape(2 * len(harmonics), len(times))
