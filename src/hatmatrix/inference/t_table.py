"""The columns of a long coefficient table, from estimates, standard errors and df."""

from functools import lru_cache

import numpy as np
import scipy

from hatmatrix.engine.driver import parallel_map

T_COLUMNS = ("estimate", "se", "df", "t", "p", "lower", "upper")
_MIN_INTERPOLATED_DF, _MIN_INTERPOLATED_ROWS, _TASK_ROWS = 4.0, 200, 16_000


def compute_t_columns(
    estimate: np.ndarray, se: np.ndarray, df: np.ndarray, level: float
) -> dict[str, np.ndarray]:
    t = estimate / np.where(se > 0, se, np.nan)
    p, margin = np.empty((2, len(t)))

    def fill_rows(start: int) -> None:
        rows = slice(start, start + _TASK_ROWS)
        p[rows] = 2 * scipy.special.stdtr(df[rows], -np.abs(t[rows]))
        margin[rows] = se[rows] * _compute_critical_values(df[rows], level)

    parallel_map(fill_rows, range(0, max(len(t), 1), _TASK_ROWS), "Computing p-values")
    columns = estimate, se, df, t, p, estimate - margin, estimate + margin
    return dict(zip(T_COLUMNS, columns, strict=True))


def _compute_critical_values(df: np.ndarray, level: float) -> np.ndarray:
    if len(df) < _MIN_INTERPOLATED_ROWS:
        return -scipy.special.stdtrit(df, (1 - level) / 2)
    values = np.exp(_interpolate_log_quantile(level)(1 / np.maximum(df, _MIN_INTERPOLATED_DF)))
    is_low = df < _MIN_INTERPOLATED_DF
    values[is_low] = -scipy.special.stdtrit(df[is_low], (1 - level) / 2)
    return values


@lru_cache(maxsize=8)
def _interpolate_log_quantile(level: float) -> np.polynomial.Chebyshev:
    """The quantile function is slow, and its logarithm is smooth in 1 / df."""
    return np.polynomial.Chebyshev.interpolate(
        lambda inverse: np.log(-scipy.special.stdtrit(1 / inverse, (1 - level) / 2)),
        16,
        [0, 1 / _MIN_INTERPOLATED_DF],
    )
