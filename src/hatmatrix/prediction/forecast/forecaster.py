"""What a fit needs to forecast: estimated from its rows on first use, or read from a model file."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from hatmatrix.engine.accumulators import CompositeAccumulator
from hatmatrix.formula.inputs import take_rows
from hatmatrix.model.operator import Operator
from hatmatrix.prediction.extrapolation import ExtrapolationDetector
from hatmatrix.prediction.forecast.autoregression import ResidualState, estimate_state
from hatmatrix.prediction.forecast.calibration import Calibration, RollingOrigins
from hatmatrix.prediction.forecast.origins import Estimator, compute_residuals, predict_columns
from hatmatrix.prediction.forecast.recursion import Feedback, Recursion, get_recursion
from hatmatrix.prediction.forecast.series import Series, read_series, read_timeline
from hatmatrix.prediction.forecast.timeline import Timeline

_MIN_CROSS_SECTION_ROWS, _MIN_CELL_ROWS = 200, 3
_FEEDBACK_ROWS = 100


@dataclass(eq=False)
class Forecaster:
    """`rho` fixes the autoregression of the residuals to that of a GLS fit."""

    operator: Operator
    time: str
    panel: str | None
    weights: str | None
    estimator: Estimator
    rho: float | None = None
    calibrations: dict[bool, Calibration] = field(default_factory=dict)
    """The longest table so far, by whether it is of the level of a differenced response."""

    @cached_property
    def timeline(self) -> Timeline:
        return read_timeline(self.operator.training.rows, self.time, self.panel)

    @property
    def recursion(self) -> Recursion:
        return get_recursion(self.operator.design)

    @cached_property
    def mean_square(self) -> float:
        """The mean squared residual of a row of weight 1."""
        series = self.series
        return float(series.weights * series.counts @ self._residuals**2 / series.counts.sum())

    @cached_property
    def state(self) -> ResidualState:
        """The state at the end of the data. Its last unit stands for any unknown one."""
        ends = self.timeline.periods[None] // self.timeline.stride
        rho = None if self.rho is None else np.array([self.rho])
        state = estimate_state(self.series, self._residuals[None], ends, self._max_order, rho)
        marginal = max(self.mean_square - state.within_variance[0], state.variance.mean())
        recent = np.concatenate([state.recent, np.zeros_like(state.recent[:, :, :1])], axis=2)
        return state._replace(recent=recent, variance=np.append(state.variance, marginal)[None])

    @cached_property
    def feedback(self) -> Feedback:
        series, columns = self.series, {}
        if self.recursion.can_iterate:
            latest = series.periods.argsort(kind="stable")[-_FEEDBACK_ROWS:]
            columns = take_rows(series.source.values, latest)
        return self.recursion.estimate_feedback(
            columns, lambda moved, size: predict_columns(self.operator, moved, size)[0]
        )

    @cached_property
    def is_cross_section(self) -> bool:
        """Whether there are many rows for each time, whose variance may follow the regressors."""
        series = self.series
        min_rows = max(_MIN_CROSS_SECTION_ROWS, _MIN_CELL_ROWS * len(series.cell_starts))
        return len(series.units) >= min_rows

    @cached_property
    def max_horizon(self) -> int:
        """The longest horizon that the history can calibrate."""
        return self._rolling_origins.max_horizon

    def calibrate(self, max_horizon: float, of_level: bool = False) -> Calibration:
        """Return a table that reaches `max_horizon`, or else the longest possible."""
        steps, known = int(min(max_horizon, self.max_horizon)), self.calibrations.get(of_level)
        if known is None or len(known.df) < steps:
            known = self._rolling_origins.calibrate(steps, self.feedback, of_level)
            self.calibrations[of_level] = known
        return known

    def exclude_time(self, detector: ExtrapolationDetector) -> ExtrapolationDetector:
        """Return a detector of the inputs other than the time and the lags of the response."""
        excluded = {self.time, *self.recursion.lags}
        ranges = {name: bounds for name, bounds in detector.ranges.items() if name not in excluded}
        return replace(detector, ranges=ranges, leverage_model=None)

    def verify_rows(self) -> None:
        """Run an empty pass, which raises if the training data were edited after the fit."""
        if (training := self.operator.training).source.is_mutable:
            training.scan_blocks(
                CompositeAccumulator, dict.fromkeys(training.rows.inputs.names, "any")
            )

    @cached_property
    def series(self) -> Series:
        self.verify_rows()
        return read_series(self.operator.training.rows, self.timeline)

    @cached_property
    def _residuals(self) -> np.ndarray:
        rows = self.series.source_rows if self.estimator.is_flexible else None
        return compute_residuals(self.operator, self.series, rows)

    @cached_property
    def _rolling_origins(self) -> RollingOrigins:
        return RollingOrigins(self.operator, self.estimator, self.series, self._max_order)

    @cached_property
    def _max_order(self) -> int:
        """One lag more than a year of months, or than a day of hours."""
        timeline, series = self.timeline, self.series
        is_intraday = timeline.grid.unit != "number" and timeline.grid.step < 1
        period_count = len(series.distinct_periods)
        return min(25 if is_intraday or period_count > 1_000 else 13, max(period_count // 4, 1))
