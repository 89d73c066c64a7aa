"""Scale the model's standard error at each horizon to its errors at earlier origins."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from hatmatrix.engine.sampling import hash_to_uniform
from hatmatrix.formula.expressions import Evaluator
from hatmatrix.formula.inputs import take_rows
from hatmatrix.model.operator import Operator
from hatmatrix.prediction.forecast.autoregression import ResidualState, estimate_state
from hatmatrix.prediction.forecast.origins import (
    Columns,
    CumulativeModels,
    Estimator,
    OriginModels,
    RefittedModels,
    has_fixed_column_space,
)
from hatmatrix.prediction.forecast.recursion import Feedback, get_recursion
from hatmatrix.prediction.forecast.series import Series

MAX_HORIZON = 750
_MAX_ROWS, _MAX_FLEXIBLE_ROWS = 20_000, 10_000
_CUMULATIVE_ORIGINS, _REFITTED_ORIGINS, _MIN_ORIGINS = 32, 12, 3
_FIRST_ORIGIN_FRACTION = 1 / 3
_MAX_PATH_CELLS = 20_000
_MIN_DF, _DF_PER_WINDOW = 3.0, 1.5
# The weight of an origin halves this many times between the last origin and the first.
_HALF_LIFE_COUNT = 4


class Calibration(NamedTuple):
    """For horizons 1, 2, ...: the multiplier of the standard error, and the df of Student's t.

    `df` is NaN where too few origins had an error to measure.
    """

    multipliers: np.ndarray
    df: np.ndarray

    def look_up(self, horizons: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the multiplier and df of each horizon, and whether it is uncalibrated."""
        multipliers, limit = np.append(1.0, self.multipliers), len(self.df)
        indices = np.minimum(horizons, limit).astype(np.intp)
        df = np.where(horizons > limit, np.nan, np.append(np.nan, self.df)[indices])
        # Past the table, the multiplier keeps the growth rate of the table's second half.
        exponent = 0.25
        if limit > 1:
            growth = multipliers[limit] / multipliers[limit // 2]
            exponent = min(np.log(growth) / np.log(limit / (limit // 2)), 1.0)
        extension = np.maximum(horizons / max(limit, 1), 1) ** exponent
        return multipliers[indices] * extension, np.fmax(df, _MIN_DF), np.isnan(df)


class RollingOrigins:
    """Repeats the forecast at earlier origins. No result depends on the other horizons requested.

    `max_horizon` is the longest horizon that fits twice after the first origin.
    """

    def __init__(
        self, operator: Operator, estimator: Estimator, series: Series, max_order: int
    ) -> None:
        self._recursion = get_recursion(operator.design)
        self._operator, self._estimator, self._max_order = operator, estimator, max_order
        self._series = series.subsample(_MAX_FLEXIBLE_ROWS if estimator.is_flexible else _MAX_ROWS)
        self._is_cumulative = estimator.is_ordinary and has_fixed_column_space(operator.design)
        self.origins = self._select_origins()
        self.max_horizon = 0
        if len(self.origins):
            span = self._series.distinct_periods[-1] - self.origins[0]
            self.max_horizon = int(min(max(span // 2, 1), MAX_HORIZON, self._recursion.max_horizon))

    def calibrate(self, steps: int, feedback: Feedback, of_level: bool) -> Calibration:
        """Calibrate `steps` horizons of the response, or of the level that it differences."""
        if not steps or not len(self._models.origins):
            return Calibration(np.ones(steps), np.full(steps, np.nan))
        origins, scores = self._models.origins, self.compute_scores(steps, feedback, of_level)
        is_scored, horizons = np.isfinite(scores), np.arange(1, steps + 1)
        decay = 0.5 ** (_HALF_LIFE_COUNT * (origins[-1] - origins) / (np.ptp(origins) + 1))
        totals = np.where(is_scored, np.abs(scores), 0.0).sum(axis=1) @ decay
        weights = is_scored.sum(axis=1) @ decay
        # Horizon h pools those from h / 2 to h. The mean absolute error resists outliers.
        sums = np.cumsum([np.append(0, totals), np.append(0, weights)], axis=1)
        totals, weights = sums[:, horizons] - sums[:, horizons // 2]
        ratios = np.sqrt(np.pi / 2) * totals / np.maximum(weights, 1e-9)
        has_origin = is_scored.any(axis=1)
        origin_counts = has_origin.sum(axis=1)
        first = np.where(has_origin, origins, origins[-1]).min(axis=1)
        spans = np.where(has_origin, origins, origins[0]).max(axis=1) - first + 1
        # Errors at origins less than a horizon apart overlap, and count as fewer.
        df = np.maximum(np.minimum(_DF_PER_WINDOW * spans / horizons, origin_counts), _MIN_DF)
        # Units are correlated, so they count as fewer too.
        df *= np.sqrt(scores.shape[1])
        is_calibrated = origin_counts >= _MIN_ORIGINS
        multipliers = np.maximum.accumulate(np.maximum((df * ratios + 1) / (df + 1), 1))
        return Calibration(multipliers, np.where(is_calibrated, df, np.nan))

    def compute_scores(self, steps: int, feedback: Feedback, of_level: bool) -> np.ndarray:
        """Return forecast errors over their standard errors: shape (steps, paths, origins)."""
        series, models, design = self._series, self._models, self._operator.design
        (units, ranks), recursion = self._paths, self._recursion
        periods = models.origins + np.arange(1, steps + 1)[:, None, None]
        cells = series.cell_index.find_rows(*np.broadcast_arrays(units[:, None], periods))
        is_observed = (cells >= 0) & (ranks[:, None] < series.cell_sizes[cells])
        is_observed &= series.periods[series.units.searchsorted(units), None] <= models.origins
        rows = np.where(is_observed, series.cell_starts[cells] + ranks[:, None], 0)
        columns = take_rows(
            {name: series.source.values[name] for name in design.kinds}, rows.ravel()
        )
        corrections, variances = (
            array.transpose(1, 2, 0)
            for array in self._state.forecast_residuals(steps, units, feedback, of_level)
        )
        corrections = np.where(is_observed, corrections, np.nan).reshape(steps, -1)
        forecasts, leverages = np.empty((2, *corrections.shape))
        actual = series.response[rows]

        def predict_step(current: Columns, step: int) -> np.ndarray:
            predictions, leverages[step] = models.predict(current, forecasts.shape[1])
            forecasts[step] = predictions + corrections[step]
            return np.asarray(forecasts[step])

        if recursion.can_iterate and (recursion.feeds_back or of_level):
            _, levels = recursion.iterate(columns, steps, predict_step)
            if of_level and recursion.level is not None:
                evaluator = Evaluator(series.source.values, design.states)
                forecasts, actual = levels, evaluator.evaluate_numeric(recursion.level)[rows]
        else:
            forecasts, leverages = models.predict(columns, rows.size)
            forecasts = forecasts + corrections.ravel()
        variances = variances * (1 / series.weights[rows] + leverages.reshape(rows.shape))
        with np.errstate(all="ignore"):
            return np.asarray((actual - forecasts.reshape(rows.shape)) / np.sqrt(variances))

    def _select_origins(self) -> np.ndarray:
        series = self._series
        periods = series.distinct_periods
        row_counts = np.cumsum(np.bincount(periods.searchsorted(series.periods)))
        width = len(self._operator.design.names) if self._estimator.is_ordinary else 0
        min_rows = min(1.5 * width + 3, max(0.75 * row_counts[-1], width + 2))
        first = max(int(len(periods) * _FIRST_ORIGIN_FRACTION), row_counts.searchsorted(min_rows))
        candidates = periods[first:-1]
        count = _CUMULATIVE_ORIGINS if self._is_cumulative else _REFITTED_ORIGINS
        if len(candidates) <= count:
            return candidates
        # Equal spacing could put every origin in the same season.
        bounds = np.arange(count + 1) * len(candidates) // count
        jitter = hash_to_uniform(np.arange(count)) * np.diff(bounds)
        return candidates[bounds[:-1] + jitter.astype(np.intp)]

    @cached_property
    def _paths(self) -> tuple[np.ndarray, np.ndarray]:
        """The unit of each simulated path, and the rank of its row within each cell."""
        series = self._series
        unit_count = int(series.units[-1]) + 1
        max_count = max(_MAX_PATH_CELLS // self.max_horizon, 1)
        rank_count = min(int(np.ceil(series.cell_sizes.mean())), -(-max_count // unit_count))
        units = np.unique(
            np.linspace(0, unit_count - 1, min(unit_count, max_count)).astype(np.intp)
        )
        units = units[np.isin(units, series.units)] if unit_count > 1 else units
        return units.repeat(rank_count), np.tile(np.arange(rank_count), len(units))

    @cached_property
    def _models(self) -> OriginModels:
        if self._is_cumulative:
            return CumulativeModels(self._operator, self._series, self.origins)
        frame = self._operator.training.rows
        return RefittedModels(frame, self._estimator, self._series, self.origins)

    @cached_property
    def _state(self) -> ResidualState:
        series, models = self._series, self._models
        ends = models.origins[:, None].repeat(series.units[-1] + 1, axis=1)
        return estimate_state(series, models.residuals, ends, self._max_order, models.rho)
