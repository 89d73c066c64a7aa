"""Intervals and p-values from a bootstrap's draws, in place of the t distribution."""

from typing import Any, NamedTuple

import numpy as np

# A draw that repeats the data must count as equally extreme, in spite of rounding.
TIE_FACTOR = 1 - 1e-9


class BootstrapDeviations(NamedTuple):
    """Plausible values of each coefficient less its estimate, shape (draws, columns), or NaN."""

    values: np.ndarray

    def to_record(self) -> dict[str, Any]:
        return {"values": self.values}

    def compute_p_values(self, distance: np.ndarray) -> np.ndarray:
        """Return the two-sided p-values of estimates this far above their null values."""
        tails = np.minimum((self.values <= -distance).sum(0), (self.values >= -distance).sum(0))
        return np.minimum(2 * (1 + tails) / (1 + np.isfinite(self.values).sum(0)), 1.0)

    def compute_interval_offsets(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the bounds of the values that are not rejected, less the estimates."""
        ordered, count = np.sort(self.values, axis=0), np.isfinite(self.values).sum(axis=0)
        tail_count = np.floor((count + 1) * (1 - level) / 2 / TIE_FACTOR).astype(int)
        lower, upper = ordered[
            [tail_count - 1, np.minimum(count - tail_count, count - 1)], range(len(count))
        ]
        return np.where(tail_count, lower, -np.inf), np.where(tail_count, upper, np.inf)


class RestrictedWildStatistics(NamedTuple):
    """The wild cluster bootstrap with the hypothesis imposed, for every hypothesis at once.

    Attributes
    ----------
    values : ndarray of shape (5, draws, columns)
        If the data's statistic is t, a draw's is (a + b t) / √(c + 2 d t + e t²) for these five.
    scale : ndarray of shape (columns,)
        The standard errors that convert distances to such statistics.
    """

    values: np.ndarray
    scale: np.ndarray

    def to_record(self) -> dict[str, Any]:
        return {"values": self.values, "scale": self.scale}

    def compute_p_values(self, distance: np.ndarray) -> np.ndarray:
        return self._compute_p_values_at(distance / np.where(self.scale > 0, self.scale, np.nan))

    def _compute_p_values_at(self, t: np.ndarray) -> np.ndarray:
        a, b, c, d, e = self.values
        is_extreme = (a + b * t) ** 2 >= TIE_FACTOR * t * t * (c + (2 * d + e * t) * t)
        return (1 + is_extreme.sum(axis=0)) / (1 + len(a))

    def compute_interval_offsets(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        scale = np.where(self.scale > 0, self.scale, np.nan)
        upper_t, lower_t = (self._find_critical_values(level, sign) for sign in (1, -1))
        return -upper_t * scale, lower_t * scale

    def _find_critical_values(self, level: float, sign: int) -> np.ndarray:
        """Bisect for the first t that is rejected, by its arctangent since there may be none."""
        angle, step = np.full(len(self.scale), np.pi / 4), np.pi / 8
        for _ in range(40):
            is_accepted = self._compute_p_values_at(sign * np.tan(angle)) * TIE_FACTOR > 1 - level
            angle, step = angle + np.where(is_accepted, step, -step), step / 2
        return np.where(angle > np.pi / 2 - 1e-3, np.inf, np.tan(angle))
