"""Wiener prediction: the best linear predictor, with the moments of a stationary series."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import solve_toeplitz, toeplitz

from hatmatrix.display.summary import Summary, format_number
from hatmatrix.errors import (
    LimitError,
    OptionError,
    format_count,
    validate_integer,
    validate_keywords,
)
from hatmatrix.theory.best_linear import (
    BestLinearPredictor,
    best_linear_predictor,
    format_error_variance,
)
from hatmatrix.theory.result import Columns, Result, format_table
from hatmatrix.theory.validation import as_covariance_matrix, as_float_array

MAX_ORDER = 5_000
_MIN_INNOVATION_FRACTION = 1e-6
_BATCH_SIZE = 8_192


@dataclass(frozen=True, eq=False, repr=False)
class WienerFilter(Result):
    """Predicts `horizon` steps past the latest value. Print it for a summary.

    Attributes
    ----------
    weights : ndarray
        Of the past values, most recent first.
    intercept : float
        Zero unless the means were estimated from a series.
    """

    horizon: int
    weights: np.ndarray
    intercept: float
    error_variance: float
    _variance: float
    _singular: BestLinearPredictor | None = None

    def predict(self, history: Any) -> float:
        """Return the prediction that follows a series, given in time order: oldest first."""
        past, order = as_float_array(history, "history", 1, finite=False), len(self.weights)
        if len(past) < order:
            raise OptionError(
                f"history has {format_count(len(past), 'value')}. Give at least the last {order:,}."
            )
        past = past[::-1][:order]
        if self._singular:
            return float(self._singular.predict(past[None])[0])
        return float(self.intercept + self.weights @ past)

    def summary(self) -> Summary:
        heading = (
            f"Wiener prediction, {format_count(self.horizon, 'step')} past the latest value (lag 0)"
        )
        error = format_error_variance(self.error_variance, self._variance)
        notes = self._singular.summary().notes if self._singular else ()
        intercept = [f"Intercept: {format_number(self.intercept)}."] if self.intercept else []
        return Summary([heading], format_table(self._get_columns()), [*intercept, error], notes)

    def _get_columns(self) -> Columns:
        return {"lag": np.arange(len(self.weights)), "weight": self.weights}


@validate_keywords
def wiener(
    autocovariance: Any,
    horizon: int = 1,
    *,
    order: int | None = None,
    cross_covariance: Any = None,
    target_variance: float | None = None,
) -> WienerFilter:
    """Predict a stationary series x of mean zero from its past, or another series y from x's past.

    Parameters
    ----------
    autocovariance : array
        Cov[x(t + k), x(t)] for k = 0, 1, 2, ...
    horizon : int
        How many steps past the latest value. For another series it may be 0.
    order : int, optional
        How many past values to use. By default, as many as the lags given allow.
    cross_covariance, target_variance : array and float, optional
        To predict y: Cov[y(t + k), x(t)] for k = 0, 1, 2, ..., and Var[y].
    """
    auto = as_float_array(autocovariance, "autocovariance", 1)
    if (cross_covariance is None) != (target_variance is None):
        raise OptionError("to predict another series, give cross_covariance and target_variance.")
    is_univariate = cross_covariance is None
    horizon = validate_integer("horizon", horizon, int(is_univariate))
    name = "autocovariance" if is_univariate else "cross_covariance"
    cross = auto if is_univariate else as_float_array(cross_covariance, name, 1)
    variance = auto[0] if is_univariate else as_float_array(target_variance, "target_variance", 0)
    max_order = min(len(auto), len(cross) - horizon)
    order = max(max_order, 1) if order is None else validate_integer("order", order, 1)
    if order > max_order:
        raise OptionError(
            f"{format_count(order, 'weight')} at horizon {horizon:,} would need autocovariance "
            f"up to lag {order - 1:,} and {name} up to lag {horizon + order - 1:,}. Give more "
            "lags, starting from lag 0, or lower the horizon or the order."
        )
    _check_order(order)
    try:
        available = auto[: min(order + horizon, MAX_ORDER)]
        if not (is_nonsingular := _is_nonsingular(available)):
            as_covariance_matrix(toeplitz(available), "autocovariance")
        return _solve_filter(
            auto[:order], cross[horizon : horizon + order], variance, horizon, is_nonsingular
        )
    except OptionError:
        raise OptionError(
            "no stationary series has these covariances: their Toeplitz matrix is not positive "
            "semidefinite. Start from lag 0, and compute sample covariances with the divisor n at "
            "every lag, as wiener_from_series does."
        ) from None


@validate_keywords
def wiener_from_series(
    series: Any, order: int, horizon: int = 1, *, target: Any = None
) -> WienerFilter:
    """Estimate the predictor from `order` past values of an evenly spaced series, oldest first.

    It predicts the series itself, or a `target` observed at the same times. These are the
    Yule-Walker estimates: means are removed, and every covariance has the divisor n.
    """
    x = as_float_array(series, "series", 1, finite=False)
    y = x if target is None else as_float_array(target, "target", 1, finite=False)
    order, horizon = (
        validate_integer("order", order, 1),
        validate_integer("horizon", horizon, int(target is None)),
    )
    _check_order(order)
    n = len(x)
    if len(y) != n:
        raise OptionError(f"series has {n:,} values and target {len(y):,}. Give the same times.")
    if order + horizon > n:
        raise OptionError(
            f"series has {format_count(n, 'value')}, and order + horizon is {order + horizon:,}. "
            "Lower them, or give a longer series."
        )
    x_mean = _compute_mean(x, "series")
    y_mean = x_mean if target is None else _compute_mean(y, "target")
    if target is None and horizon <= order:
        auto = _sum_lagged_products(x, x_mean, x, x_mean, order + horizon) / n
        auto, cross, variance = auto[:order], auto[horizon:], auto[0]
    else:
        auto = _sum_lagged_products(x, x_mean, x, x_mean, order) / n
        cross = _sum_lagged_products(x[: n - horizon], x_mean, y[horizon:], y_mean, order) / n
        (variance,) = _sum_lagged_products(y, y_mean, y, y_mean, 1) / n
    return _solve_filter(auto, cross, variance, horizon, _is_nonsingular(auto), (x_mean, y_mean))


def _compute_mean(values: np.ndarray, name: str) -> float:
    """Return the mean, exactly for a constant series. Raise if a value is missing."""
    with np.errstate(all="ignore"):
        mean, first = values.mean(), values[0]
    if not np.isfinite(mean):
        as_float_array(values, name)
    return first + (values - first).mean() if abs(mean - first) < 1e-9 * abs(first) else mean


def _sum_lagged_products(
    x: np.ndarray, x_mean: float, y: np.ndarray, y_mean: float, lags: int
) -> np.ndarray:
    """Sum the products of the deviations of x(t) and y(t + k), in cache-sized batches."""
    total = np.zeros(lags)
    for start in range(0, len(x), _BATCH_SIZE):
        size = min(_BATCH_SIZE, len(x) - start)
        leading = np.zeros(size + lags - 1)
        available = y[start : start + len(leading)]
        np.subtract(available, y_mean, out=leading[: len(available)])
        current = leading[:size] if x is y else x[start : start + size] - x_mean
        total += np.correlate(leading, current)
    return total


def _check_order(order: int) -> None:
    if order > MAX_ORDER:
        raise LimitError(f"order is {order:,}. Pass an order of at most {MAX_ORDER:,}.")


def _is_nonsingular(auto: np.ndarray) -> bool:
    """Return whether every innovation variance is positive, by Schur's recursion."""
    forward, backward, threshold = auto[1:], auto[:-1], _MIN_INNOVATION_FRACTION * auto[0]
    innovation_variance = auto[0]
    while len(forward) and innovation_variance > threshold:
        reflection = forward[0] / innovation_variance
        innovation_variance -= reflection * forward[0]
        forward, backward = (
            (forward - reflection * backward)[1:],
            (backward - reflection * forward)[:-1],
        )
    return bool(innovation_variance > threshold > 0)


def _solve_filter(
    auto: np.ndarray,
    cross: np.ndarray,
    variance: Any,
    horizon: int,
    is_nonsingular: bool,
    means: tuple[float, float] = (0.0, 0.0),
) -> WienerFilter:
    """Use Levinson's recursion, O(order²), or near singularity a dense O(order³) solve."""
    variance = float(variance)
    if is_nonsingular:
        weights = solve_toeplitz(auto, cross, check_finite=False)
        if (error := float(variance - cross @ weights)) >= 0:
            intercept = float(means[1] - means[0] * weights.sum())
            return WienerFilter(horizon, weights, intercept, error, variance)
    joint = np.block([[toeplitz(auto), cross[:, None]], [cross, variance]])
    names = [*(f"lag {k}" for k in range(len(auto))), "target"]
    best = best_linear_predictor(np.repeat(means, [len(auto), 1]), joint, names)
    return WienerFilter(horizon, best.slopes, best.intercept, best.error_variance, variance, best)
