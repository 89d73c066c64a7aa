"""The serial correlation of residuals, regressors and scores, each summed within distinct times."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hatmatrix.engine.accumulators import CompositeAccumulator, MappedAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.inference.covariance import groups
from hatmatrix.inference.covariance.groups import Groups, GroupSumAccumulator, GroupSums
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.linear.solver import Solution

# Added to relative sums of squares, so that a series of rounding errors has no autocorrelation.
_RIDGE = 1e-9
_CHUNK_CELLS = 1 << 17
# The Dickey-Fuller statistic T (1 - ρ) of a detrended random walk almost never exceeds this.
_UNIT_ROOT_BOUND = 40


class Persistence(NamedTuple):
    """Gives the lag-1 autocorrelation of the score series of any contrast.

    Attributes
    ----------
    moments : ndarray of shape (2 or 4, rank, rank)
        The lag-0 and lag-1 whitened moments of the regressors; in a panel, then of the scores,
        whose persistence within units need not show in the summed residuals.
    """

    time_count: int
    residual_autocorrelation: float
    moments: np.ndarray

    def compute_autocorrelation(self, contrasts: np.ndarray) -> np.ndarray:
        return self.combine_forms(np.vecdot(contrasts @ self.moments, contrasts))

    def combine_forms(self, forms: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        """Return the autocorrelations, given the contrasts' quadratic forms in each moment."""
        regressor, *score = (
            self.correct_bias(lagged / np.where(square > 0, square, 1.0))
            for square, lagged in zip(forms[::2], forms[1::2], strict=True)
        )
        product = regressor * self.correct_bias(self.residual_autocorrelation)
        return np.maximum(product, *score) if score else product

    def compute_mean_autocorrelation(self) -> float:
        """Return the autocorrelation of a panel's scores, pooled over all directions."""
        square, lagged = np.trace(self.moments[-2:], axis1=1, axis2=2)
        return float(self.correct_bias(lagged / square))

    def correct_bias(self, rho: np.ndarray | float) -> np.ndarray:
        return np.clip(rho + (1 + 3 * rho) / self.time_count, -1.0, 1.0)

    def is_spurious_trend(self, contrasts: np.ndarray) -> np.ndarray:
        """Mask unit contrasts with a trend component, if the residuals may be a random walk."""
        rho, count = self.residual_autocorrelation, self.time_count
        # Each further regressor biases ρ down.
        bound = _UNIT_ROOT_BOUND + 2 * np.clip(contrasts.shape[1] - 2, 0, 5)
        has_unit_root = rho > 0.5 and count * (1 - rho) < bound
        # Trends are the directions with T (1 - ρ) < 0.5, which is smoother than a random walk.
        square, lagged = self.moments[:2]
        values, vectors = np.linalg.eigh(count * (square - lagged) - 0.5 * square)
        return has_unit_root & (((contrasts @ vectors[:, values < -0.01]) ** 2).sum(axis=1) > 0.1)


class PeriodSums:
    """The working rows of each distinct time, summed and divided by the root of their weight."""

    def __init__(self, model: LeastSquaresOperator, time: str) -> None:
        self.model, self.time = model, time
        self._sums, residual_sums = self._sum_by_time(_sum_rows, _sum_residuals)
        self.times, self._scale = self._sums.keys, self._sums.scalar_sums**-0.5
        groups.require_multiple_groups(time, len(self.times), "time")
        residuals, self._rss = residual_sums.dense[0] * self._scale, residual_sums.scalar_sums.sum()
        self._between_rss = float(residuals @ residuals)
        divisor = self._between_rss + _RIDGE * self._rss
        self._rho = float(residuals[1:] @ residuals[:-1] / divisor) if divisor else 0.0
        self._moments = self._whiten(_compute_lag_moments(self._sums, self._scale))

    def measure_persistence(self) -> Persistence:
        model, count = self.model, len(self.times)
        moments = [self._moments]
        if count < model.totals.row_count and self._rss:
            scale = np.full(count, (self._rss / model.totals.n) ** -0.5)
            (scores,) = self._sum_by_time(_sum_scores)
            moments.append(self._whiten(_compute_lag_moments(scores, scale)))
        stacked = np.concatenate(moments)
        stacked[::2] += _RIDGE * np.eye(model.solution.rank)
        return Persistence(count, self._rho, stacked)

    def estimate_pooled_covariance(self, within_factor: float) -> np.ndarray:
        """Return the whitened covariance under stationary errors whose period means are AR(1).

        `within_factor` multiplies the variance of the deviations from those means.
        """
        model, between_rss, rho = self.model, self._between_rss, self._rho
        rho = min(max(rho + (1 + 3 * rho) / len(self.times), 0.0), 1.0)
        projection = self._moments[0]
        between_df = len(self.times) - np.trace(projection)
        within_df = max(model.residual_df - between_df, 1)
        within = max(self._rss - between_rss, 0) / within_df * within_factor
        total, carry = np.zeros(projection.shape), np.zeros((self._sums.width, 1))
        for values in _iter_chunks(self._sums, self._scale, 0):
            # The recursion filtered[t] = values[t] + ρ filtered[t - 1], by doubling.
            filtered = values.copy()
            filtered[:, :1] += rho * carry
            for step in (1 << k for k in range((values.shape[1] - 1).bit_length())):
                filtered[:, step:] += rho**step * filtered[:, :-step]
            total, carry = total + filtered @ values.T, filtered[:, -1:]
        lagged = self._whiten(total)
        between = (lagged + lagged.T - projection) * (between_rss / max(between_df, 1))
        return between + within * (np.eye(len(projection)) - projection)

    def find_absorbed_directions(self) -> np.ndarray:
        """Return the whitened directions of the period means, if the model fits them all."""
        projection = self._moments[0]
        if np.trace(projection) < len(self.times) - 0.5:
            return projection[:0]
        values, vectors = np.linalg.eigh(projection)
        return vectors.T[values > 0.5]

    def _whiten(self, matrix: np.ndarray) -> np.ndarray:
        return self.model.solution.whitener.T @ matrix @ self.model.solution.whitener

    def _sum_by_time(self, *measures: Callable[[_TimedBlock], GroupSums]) -> list[GroupSums]:
        accumulators = partial(
            CompositeAccumulator,
            *(partial(MappedAccumulator, each, GroupSumAccumulator) for each in measures),
        )
        prepare = partial(_make_timed_block, self.model.solution, self.time)
        results = self.model.scan_blocks(
            partial(MappedAccumulator, prepare, accumulators), {self.time: "any"}
        )
        return [sums.sort_by_key() for sums in results]


class _TimedBlock(NamedTuple):
    times: Groups
    matrix: DesignBlock
    weights: np.ndarray
    residuals: np.ndarray


def _make_timed_block(solution: Solution, time: str, block: Block) -> _TimedBlock:
    weights = np.ones(block.size) if block.total_weights is None else block.total_weights
    residuals = solution.compute_residuals(block)
    return _TimedBlock(groups.group_by_time(block, time), block.matrix, weights, residuals)


def _sum_rows(block: _TimedBlock) -> GroupSums:
    return groups.sum_by_group(block.times, block.matrix, block.weights, block.weights)


def _sum_residuals(block: _TimedBlock) -> GroupSums:
    times, _, weights, residuals = block
    return groups.sum_by_group(times, DesignBlock(residuals[None]), weights, weights * residuals**2)


def _sum_scores(block: _TimedBlock) -> GroupSums:
    return groups.sum_by_group(
        block.times, block.matrix, block.weights * block.residuals, block.weights
    )


def _iter_chunks(sums: GroupSums, scale: np.ndarray, overlap: int) -> Iterator[np.ndarray]:
    step, count = max(_CHUNK_CELLS // max(sums.width, 1), 256), len(scale)
    for start in range(0, count, step):
        start, stop = max(start - overlap, 0), min(start + step, count)
        yield sums.get_dense_slice(start, stop) * scale[start:stop]


def _compute_lag_moments(sums: GroupSums, scale: np.ndarray) -> np.ndarray:
    """Return Σ z z' and its lag-1 counterpart Σ z z' - ½ Σ Δz Δz', which has no end effect."""
    moments = np.zeros((2, sums.width, sums.width))
    for index, values in enumerate(_iter_chunks(sums, scale, 1)):
        new, differences = values[:, min(index, 1) :], np.diff(values)
        moments += new @ new.T
        moments[1] -= differences @ differences.T / 2
    return moments
