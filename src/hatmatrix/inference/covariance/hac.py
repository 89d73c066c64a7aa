"""Heteroskedasticity- and autocorrelation-consistent (HAC) estimators."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Self

import numpy as np

from hatmatrix.engine import driver
from hatmatrix.engine.accumulators import AccumulatorFactory
from hatmatrix.engine.block import Block
from hatmatrix.errors import (
    OptionError,
    format_count,
    quote,
    require_column_name,
    validate_integer,
    validate_keywords,
)
from hatmatrix.inference.covariance import groups
from hatmatrix.inference.covariance.classical import make_basic_options
from hatmatrix.inference.covariance.estimate import CovarianceEstimate, format_coefficient_names
from hatmatrix.inference.covariance.estimator import (
    PassResult,
    run_residual_pass,
)
from hatmatrix.inference.covariance.groups import Groups, GroupSums
from hatmatrix.inference.covariance.scores import (
    ScoreCovariance,
    ScoreSumEstimator,
    make_single_group_notes,
)
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.records import Record
lazy from hatmatrix.inference.covariance.block_jackknife import BlockJackknifeEstimate
lazy from hatmatrix.inference.covariance.persistence import PeriodSums

# A 95% interval covers about 90% when its variance estimate is this fraction of the true one.
_MIN_VARIANCE_FRACTION = 0.7
_MIN_EFFECTIVE_TIMES = 12


@dataclass(frozen=True, init=False)
class HAC(ScoreSumEstimator):
    """Standard errors that allow for heteroskedasticity and autocorrelation.

    Parameters
    ----------
    time : str
        A column of numbers or dates. Rows of the same time may be correlated too.
    lags : int, optional
        The maximum lag, in distinct times, of a Newey-West (for panels, Driscoll-Kraay) estimator.
        The default is a block jackknife, which keeps its coverage on persistent series.
    """

    time: str
    lags: int | None

    @validate_keywords
    def __init__(self, time: str, lags: int | None = None) -> None:
        lags = None if lags is None else validate_integer("lags", lags, 0, 10**9)
        vars(self).update(time=require_column_name("time", time), lags=lags)

    @property
    def label(self) -> str:
        return f"HAC in {self.time}"

    @property
    def time_column(self) -> str:
        return self.time

    def group_rows(self, block: Block) -> list[Groups]:
        return [groups.group_by_time(block, self.time)]

    def get_lag_count(self, time_count: int) -> int:
        """Return `lags`, or else the default for Bartlett weights, ⌈1.3 √T⌉ - 1."""
        # In integers, since 1.3 √100 is not exactly 13 in floating point.
        default = min(math.isqrt(169 * time_count - 1) // 10, time_count - 1)
        return default if self.lags is None else self.lags

    def compute_score_covariance(self, sums: Sequence[GroupSums]) -> ScoreCovariance:
        count = len(sums[0].keys)
        groups.require_multiple_groups(self.time, count, "time")
        lags = self.get_lag_count(count)
        if lags >= count:
            raise OptionError(
                f"lags is {lags:,}, but {quote(self.time)} has only {count:,} distinct times. "
                "Pass fewer lags, or omit lags."
            )
        matrix = _compute_bartlett_sum(sums[0].sort_by_key(), lags)
        return ScoreCovariance(matrix, min(1.5 * count / (lags + 1), count - 1))

    def estimate_in_pass(
        self, model: LeastSquaresOperator, extra: AccumulatorFactory
    ) -> PassResult:
        if self.lags is None:
            statistics, extra_result = run_residual_pass(model, make_basic_options(model), extra)
            periods = PeriodSums(model, self.time)
            return BlockJackknifeEstimate.from_periods(self, periods), statistics, extra_result
        covariance, df, (count,), statistics, extra_result = self._estimate_from_scores(
            model, extra, model.totals.n
        )
        method = "Newey-West" if count == model.totals.n else "Driscoll-Kraay"
        description = self.format_description(f"{method}, {format_count(self.lags, 'lag')}", count)
        notes = make_single_group_notes(model, covariance.nonestimable_directions, [self.time])
        estimate = CovarianceEstimate.from_covariance(
            model, self, covariance, df, description, notes
        )
        return estimate, statistics, extra_result

    def format_description(self, method: str, time_count: int) -> str:
        return (
            f"HAC ({method} over {time_count:,} values of {quote(self.time)}), which allow for "
            "heteroskedasticity and autocorrelation"
        )

    def find_unreliability_reason(self, model: LeastSquaresOperator) -> str | None:
        with model.layout.configure_execution():
            periods = PeriodSums(model, self.time)
            persistence = periods.measure_persistence()
        contrasts = model.solution.correlation_factor
        # The intercept matters only in a model that has no other coefficient.
        relevant = (model.design_indices >= model.layout.intercept) | (len(contrasts) == 1)
        if (mask := relevant & persistence.is_spurious_trend(contrasts)).any():
            return (
                f"the residuals may have a unit root, so no standard error of the trend in "
                f"{format_coefficient_names(model, mask)} is reliable; model the differences"
            )
        if self.lags is None:
            return None
        rho, span = (
            np.clip(persistence.compute_autocorrelation(contrasts), 0, 0.9999),
            self.lags + 1,
        )
        # Of the long-run variance of AR(1) scores, Bartlett weights recover this fraction.
        fraction = 1 - 2 * rho * (1 - rho**span) / (span * (1 - rho**2))
        is_short = (rho > 0.5) & (len(periods.times) * (1 - rho) < _MIN_EFFECTIVE_TIMES * (1 + rho))
        if (mask := relevant & ((fraction < _MIN_VARIANCE_FRACTION) | is_short)).any():
            return (
                f"lags={self.lags} understates the variance of "
                f"{format_coefficient_names(model, mask)}, whose scores have an autocorrelation of "
                f"{rho[mask].max():.2f}; omit lags to use the block jackknife"
            )
        return None

    def to_record(self) -> dict[str, Any]:
        return {"covariance": "HAC", "settings": {"time": self.time, "lags": self.lags}}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        settings = record.get_record("settings")
        return cls(settings.get("time", str), settings.get_optional("lags", int))

    def load_estimate(self, record: Record, model: LeastSquaresOperator) -> CovarianceEstimate:
        # Format 1 holds a Newey-West estimate even without lags.
        kind = BlockJackknifeEstimate if record.has("jackknife") else CovarianceEstimate
        return kind.from_record(record, model, self)


def _compute_bartlett_sum(sums: GroupSums, lags: int) -> np.ndarray:
    """Two times k apart share lags + 1 - k windows, so moving sums give Bartlett's weights."""
    span, end = lags + 1, len(sums.keys) + lags
    step = max((1 << 18) // max(sums.width, 1), 256, span)

    def sum_windows(start: int) -> np.ndarray:
        cumulative = sums.get_dense_slice(start - span, min(start + step, end))
        cumulative.cumsum(axis=1, out=cumulative)
        windows = cumulative[:, span:] - cumulative[:, :-span]
        return windows @ windows.T

    tasks = [partial(sum_windows, start) for start in range(0, end, step)]
    return reduce(np.add, driver.iter_parallel(tasks, "Summing over lags")) / span
