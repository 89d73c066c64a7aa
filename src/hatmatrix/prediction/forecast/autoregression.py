"""Autoregressions of residuals, pooled over units, for a batch of forecast origins at once."""

from typing import NamedTuple

import numpy as np

from hatmatrix.prediction.forecast.recursion import NO_FEEDBACK, Feedback
from hatmatrix.prediction.forecast.series import Series

# The innovation variance of a unit is an exponentially weighted mean over its last periods.
_VARIANCE_WINDOW, _VARIANCE_HALF_LIFE = 48, 12.0
# The pooled variance counts as this many periods, if there are too few units to estimate that.
_PRIOR_PERIODS, _MIN_UNITS = 20.0, 5
_TINY = 1e-290


class ResidualState(NamedTuple):
    """What each origin knows of the residuals. Variances are those of a row of weight 1.

    Attributes
    ----------
    coefficients : ndarray of shape (origins, order)
    recent : ndarray of shape (origins, order, units)
        The last residuals, oldest first. A missing one is replaced by its forecast.
    variance : ndarray of shape (origins, units)
        Of the innovations.
    within_variance : ndarray of shape (origins,)
        Of rows about the mean of their cell. It is zero unless times repeat.
    """

    coefficients: np.ndarray
    recent: np.ndarray
    variance: np.ndarray
    within_variance: np.ndarray

    def forecast_residuals(
        self, steps: int, units: np.ndarray, feedback: Feedback, of_level: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return their forecasts, and the variance of the full forecast's error.

        Both have shape (origins, steps, units).
        """
        origin_count, order = self.coefficients.shape
        # The last column is the impulse response.
        paths = np.zeros((origin_count, order + steps, len(units) + 1))
        paths[:, :order, :-1] = self.recent[:, :, units]
        impulses = np.eye(1, steps).repeat(origin_count, axis=0)
        if order:
            paths[:, order - 1, -1] = 1.0
            weights = np.ascontiguousarray(self.coefficients[:, None, ::-1])
            for step in range(steps):
                paths[:, order + step, None] = weights @ paths[:, step : order + step]
            impulses = paths[:, order - 1 : -1, -1]
        with np.errstate(all="ignore"):
            growth = np.cumsum(feedback.propagate(impulses, of_level) ** 2, axis=1)[:, :, None]
        variance = growth * self.variance[:, None, units] + self.within_variance[:, None, None]
        return paths[:, order:, :-1], variance


def estimate_state(
    series: Series,
    residuals: np.ndarray,
    ends: np.ndarray,
    max_order: int,
    rho: np.ndarray | None = None,
) -> ResidualState:
    """Estimate each origin's state from the periods up to its `ends`, shape (origins, units).

    `residuals` has shape (origins, rows). `rho` fixes an AR(1) coefficient for each origin.
    """
    starts = series.cell_starts
    is_known = series.periods[starts] <= ends.max(axis=1, keepdims=True)
    means, cell_weights, within_variance = _average_cells(series, residuals, is_known)
    coefficients, pooled = _run_burg(series, np.where(is_known, means, 0.0), is_known, max_order)
    if rho is not None:
        coefficients = rho[:, None]
    order = coefficients.shape[1]
    pooled = pooled * is_known.sum(axis=1) / (is_known @ (1 / cell_weights)) + _TINY

    ages = _list_window_ages(series, order)[:, None]
    cells = series.cell_index.find_rows(np.arange(ends.shape[1]), ends[:, None, :] - ages)
    window = np.where(cells < 0, np.nan, means[np.arange(len(ends))[:, None, None], cells])
    innovations = window[:, order:].copy()
    for lag in np.flatnonzero(coefficients.any(axis=0)) + 1:
        coefficient = coefficients[:, lag - 1, None, None]
        innovations -= np.where(coefficient, coefficient * window[:, order - lag : -lag], 0.0)
    squares = innovations**2 * cell_weights[cells[:, order:]]
    variance = _estimate_unit_variances(squares, pooled[:, None])
    return ResidualState(coefficients, _fill_gaps(window, coefficients), variance, within_variance)


def compute_residual_weights(
    series: Series, state: ResidualState, unit: int, end: float, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return rows of `series`, and the weight of their residuals in the forecast of each step."""
    coefficients = state.coefficients
    order = coefficients.shape[1]
    periods = end - _list_window_ages(series, order)
    is_observed = series.cell_index.find_rows(np.array(unit), periods) >= 0
    # The forecast is linear, so each observed period is forecast alone, as a unit of its own.
    window = np.where(is_observed[:, None], np.eye(len(periods)), np.nan)[None]
    basis = state._replace(
        recent=_fill_gaps(window, coefficients), variance=np.ones((1, len(periods)))
    )
    weights = basis.forecast_residuals(steps.max(), np.arange(len(periods)), NO_FEEDBACK, False)[0][
        0
    ]
    start, stop = series.units.searchsorted([unit, unit + 1])
    rows = start + np.flatnonzero(np.isin(series.periods[start:stop], periods[weights.any(axis=0)]))
    indices = periods.searchsorted(series.periods[rows])
    row_weights = series.weights[rows] * series.counts[rows]
    fractions = row_weights / np.bincount(indices, row_weights)[indices] if len(rows) else 0.0
    return rows, weights[steps - 1][:, indices] * fractions


def _list_window_ages(series: Series, order: int) -> np.ndarray:
    span = int(series.distinct_periods[-1] - series.distinct_periods[0]) + 1
    return np.arange(min(_VARIANCE_WINDOW, span) + order)[::-1]


def _average_cells(
    series: Series, residuals: np.ndarray, is_known: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean residual and mean weight of each cell, and the variance within cells."""
    starts, weights = series.cell_starts, series.weights * series.counts
    if len(starts) == series.counts.sum():
        return residuals, weights, np.zeros(len(residuals))
    totals, sizes = np.add.reduceat(weights, starts), np.add.reduceat(series.counts, starts)
    means = np.add.reduceat(residuals * weights, starts, axis=1) / totals
    deviations = residuals - means.repeat(series.cell_sizes, axis=1)
    squares = np.add.reduceat(deviations**2 * weights, starts, axis=1)
    return means, totals / sizes, np.sum(squares, axis=1, where=is_known) / (is_known @ sizes)


def _run_burg(
    series: Series, means: np.ndarray, is_known: np.ndarray, max_order: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients and innovation variance of the order with the lowest BIC.

    Burg's recursion always gives a stationary model, and needs only runs of consecutive periods.
    """
    starts, origin_count = series.cell_starts, len(means)
    is_first = np.ones(len(starts), bool)
    is_first[1:] = (np.diff(series.units[starts]) != 0) | (np.diff(series.periods[starts]) != 1)
    indices = np.arange(len(starts))
    run_lengths = indices - np.maximum.accumulate(indices * is_first)
    has_breaks = is_first[1:].any()
    max_order = min(max_order, int(run_lengths.max()))
    known = is_known.astype(float)
    counts = known @ (run_lengths[:, None] >= np.arange(max_order + 1))
    reflections = np.zeros((origin_count, max_order + 1))
    forward = backward = means
    for order in range(1, max_order + 1):
        mask, forward = known[:, order:], forward[:, 1:]
        if has_breaks:
            mask = mask * (run_lengths[order:] >= order)
            forward = forward * mask
        backward = backward[:, :-1] * mask
        total = np.vecdot(forward, forward) + np.vecdot(backward, backward) + _TINY
        reflections[:, order] = reflection = 2 * np.vecdot(forward, backward) / total
        reflection = reflection[:, None]
        forward, backward = forward - reflection * backward, backward - reflection * forward
    log_ratios = np.log(np.maximum(1 - reflections**2, 1e-12))
    penalty = np.log(counts[:, :1]) + 1e9 * (counts < 3 * np.arange(max_order + 1))
    orders = np.cumsum(counts * log_ratios + penalty, axis=1).argmin(axis=1)
    is_used = np.arange(max_order + 1) <= orders[:, None]
    coefficients = (reflections * is_used)[:, 1 : orders.max() + 1]
    for lag in range(1, coefficients.shape[1]):
        coefficients[:, :lag] -= coefficients[:, lag, None] * coefficients[:, lag - 1 :: -1]
    variance = np.vecdot(means, means) / counts[:, 0] * np.exp(np.vecdot(log_ratios, is_used))
    return coefficients, variance


def _estimate_unit_variances(squares: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """Shrink each unit's recent mean of `squares`, shape (origins, periods, units), in logs."""
    decay = 0.5 ** (np.arange(squares.shape[1])[::-1] / _VARIANCE_HALF_LIFE)
    is_observed = squares == squares
    sizes = decay @ is_observed
    means = decay @ np.where(is_observed, squares, 0.0) / (sizes + _TINY)
    log_ratios = np.log(np.maximum(means / pooled, 1e-12))
    if squares.shape[2] < _MIN_UNITS:
        return pooled * np.exp(np.maximum(log_ratios, -7) * sizes / (sizes + _PRIOR_PERIODS))
    # Empirical Bayes: units may differ in scale by orders of magnitude, or not at all.
    has_data = means > 1e-12 * pooled
    fractions = has_data / np.maximum(has_data.sum(axis=1, keepdims=True), 1)
    df = np.maximum(sizes, 1)
    log_ratios += 1 / df + 1 / (3 * df**2)
    sampling_variance = 2 / df + 2 / df**2 + 1 / df**3
    centre = np.vecdot(fractions, log_ratios)[:, None]
    excess = np.vecdot(fractions, (log_ratios - centre) ** 2 - sampling_variance)[:, None]
    between = np.maximum(excess, 0)
    shrinkage = has_data * between / (between + sampling_variance)
    return pooled * np.exp(centre + shrinkage * (log_ratios - centre))


def _fill_gaps(window: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Return the last `order` periods of `window`, with forecasts in place of NaN."""
    order, length = coefficients.shape[1], window.shape[1]
    is_missing = np.isnan(window)
    if is_missing[:, length - order :].any():
        window = np.where(is_missing, 0.0, window)
        for step in np.flatnonzero(is_missing[:, order:].any(axis=(0, 2))) + order:
            forecast = (coefficients[:, None, ::-1] @ window[:, step - order : step])[:, 0]
            window[:, step] += is_missing[:, step] * forecast
    return window[:, length - order :]
