"""Tukey's adjustment for all pairwise comparisons of k means, vectorized over the df.

SciPy's `studentized_range` takes about a second for each quantile.
"""

from functools import lru_cache

import numpy as np
import scipy

_MAX_RANGE = 50.0


@lru_cache(maxsize=8)
def _build_range_tail(mean_count: int) -> scipy.interpolate.CubicSpline:
    """Return the log tail probability of the range of `mean_count` standard normal values."""
    ranges, maximum = np.linspace(0, _MAX_RANGE, 2_001)[:, None], np.arange(-9, 35, 0.125)
    log_cdf = scipy.special.log_ndtr(maximum)
    density = mean_count * np.exp((mean_count - 1) * log_cdf - maximum**2 / 2) / (2 * np.pi) ** 0.5
    with np.errstate(divide="ignore"):
        log_inside = np.log1p(-np.exp(scipy.special.log_ndtr(maximum - ranges) - log_cdf))
    tail = -np.expm1((mean_count - 1) * log_inside) @ density * 0.125
    return scipy.interpolate.CubicSpline(ranges[:, 0], np.log(tail))


def compute_tukey_p_values(t: np.ndarray, df: np.ndarray, mean_count: int) -> np.ndarray:
    """Return the probability that the largest pairwise |t| exceeds each of `t`."""
    # The trapezoidal rule in the logarithm of the estimated standard deviation.
    df = np.minimum(df, 1e9)[:, None]
    log_sd = np.linspace(-7 / np.sqrt(df) - 25 / df, 5.5 / np.sqrt(df), 400, axis=1)[..., 0]
    density = np.exp(df * (log_sd - np.expm1(2 * log_sd) / 2))
    ranges = np.minimum(np.abs(t)[:, None] * np.sqrt(2) * np.exp(log_sd), _MAX_RANGE)
    tail = np.exp(_build_range_tail(mean_count)(ranges))
    return np.minimum(np.vecdot(tail, density) / density.sum(axis=1), 1.0)


def compute_tukey_quantiles(level: float, df: np.ndarray, mean_count: int) -> np.ndarray:
    """Return the multiples of the standard errors that give simultaneous coverage `level`."""
    df, inverse = np.unique(df, return_inverse=True)
    # The unadjusted and the Bonferroni quantiles bracket it.
    tail = (1 - level) / 2
    low, high = (-scipy.special.stdtrit(df, tail / k) for k in (1, mean_count**2 / 2))
    for _ in range(36):
        middle = np.sqrt(low * high)
        is_low = compute_tukey_p_values(middle, df, mean_count) > 1 - level
        low, high = np.where(is_low, middle, low), np.where(is_low, high, middle)
    return high[inverse]
