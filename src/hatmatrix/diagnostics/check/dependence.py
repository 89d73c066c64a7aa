"""Clustered or serially correlated rows: score variances, and residual correlations."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import linalg

from hatmatrix.diagnostics.check.alternatives import Alternative, assign_alternative_bins
from hatmatrix.diagnostics.check.residuals import ResidualBlock
from hatmatrix.diagnostics.check.score_test import Scores
from hatmatrix.engine.accumulators import AccumulatorFactory, MappedAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.scipy_routines import special
lazy from hatmatrix.inference.covariance.groups import sum_by_group
lazy from hatmatrix.inference.covariance.hac import HAC
lazy from hatmatrix.inference.covariance.scores import (
    ScoreAccumulator,
    ScoreCovariance,
    ScoreSumEstimator,
)

# Per function fitted, over the time count. Set by simulating a trend on a random walk.
_RHO_MARGIN = 16


class DependentVariance:
    """Estimates score variances on a sample. `group_count` is its effective number of clusters."""

    def __init__(
        self, dependence: ScoreSumEstimator, block: Block, sample: ResidualBlock, is_sample: bool
    ) -> None:
        self._sample, self._groups = sample, dependence.group_rows(block)
        estimators, self._time_ranks = [dependence], None
        if dependence.time_column is not None:
            self._time_ranks = np.unique(self._groups[0].row_keys, return_inverse=True)[1]
            # The fit's lags may be too few, and do not apply to a sample of the times.
            estimators = [HAC(dependence.time_column), *estimators * (not is_sample)]
        ones = np.ones((1, block.size))
        df = {estimator: self._compute_covariance(estimator, ones).df for estimator in estimators}
        self._estimator = min(df, key=df.__getitem__)
        self.group_count = int(df[self._estimator] + 1)

    def add_variances(self, alternative: Alternative, scores: Scores) -> Scores:
        sample = self._sample
        (bins,) = assign_alternative_bins([alternative], sample)
        functions = scores.basis.T[:, bins] - sample.matrix.multiply(scores.slopes)
        covariance = self._compute_covariance(self._estimator, functions)
        variances = [*covariance.one_way, covariance.matrix]
        if self._time_ranks is not None:
            slopes = np.linalg.pinv(scores.gram, 1e-9, hermitian=True) @ scores.score
            residuals = sample.residual - slopes @ functions
            ar1 = _estimate_ar1_variance(functions, residuals, sample.weights, self._time_ranks)
            variances.insert(0, ar1)
        return scores._replace(variances=(*scores.variances, *variances))

    def _compute_covariance(
        self, estimator: ScoreSumEstimator, functions: np.ndarray
    ) -> ScoreCovariance:
        rows = self._sample
        terms = DesignBlock(functions), rows.weights * rows.residual, rows.counts
        return estimator.compute_score_covariance([sum_by_group(g, *terms) for g in self._groups])


def _estimate_ar1_variance(
    functions: np.ndarray, residuals: np.ndarray, weights: np.ndarray, ranks: np.ndarray
) -> np.ndarray:
    """Return the covariance of the scores if the mean error at each time is AR(1).

    No kernel estimator holds its size near a unit root. `residuals` are those of the alternative,
    so that a pattern in `functions`, shape (k, rows), is not mistaken for persistence.
    """
    means = np.bincount(ranks, weights * residuals) / np.bincount(ranks, weights)
    sums = np.array([np.bincount(ranks, weights * function) for function in functions])
    rho = means[1:] @ means[:-1] / (means[:-1] @ means[:-1] + 1e-300)
    innovation_variance = np.mean((means[1:] - rho * means[:-1]) ** 2)
    # Each smooth function that was fitted biases rho down. Use an upper confidence limit.
    rho = np.clip(rho * (1 + _RHO_MARGIN * len(sums) / len(means)), 0, 1 - 1 / len(means))
    # The response of the scores to the innovation at each time.
    responses = linalg.solve_banded((0, 1), np.outer([-rho, 1], np.ones(len(means))), sums.T)
    responses[0] /= np.sqrt(1 - rho**2)
    return innovation_variance * responses.T @ responses


class Correlation(NamedTuple):
    """Of residuals within the groups of `column` or, if `is_serial`, at consecutive times.

    `inflation` multiplies the variance of a mean. The numbers are NaN if the groups have fixed
    effects, which force their residuals to sum to zero.
    """

    column: str
    is_serial: bool
    value: float
    inflation: float
    p: float


def estimate_correlations(
    dependence: ScoreSumEstimator,
    scan: Callable[[AccumulatorFactory], Any],
    compute_residuals: Callable[[Block], ResidualBlock],
) -> list[Correlation]:
    results, powers = [], partial(_compute_powers, compute_residuals)
    groupings = scan(partial(MappedAccumulator, powers, partial(ScoreAccumulator, dependence)))
    for name, sums in zip(dependence.required_columns, groupings, strict=False):
        (totals, squares, fourths, scores, score_squares), sizes = sums.dense, sums.scalar_sums
        if scores @ scores < 1e-12 * score_squares.sum():
            results.append(Correlation(name, False, np.nan, np.nan, np.nan))
            continue
        mean_square, pair_count = squares.sum() / sizes.sum(), sizes @ (sizes - 1)
        if pair_count and (variance := 2 * (squares @ squares - fourths.sum())) > 0:
            # Under independence the sum of squared totals is approximately a scaled χ².
            inflation, df = totals @ totals / squares.sum(), 2 * squares.sum() ** 2 / variance
            value = min((totals @ totals - squares.sum()) / pair_count / mean_square, 1.0)
            p = special.chdtrc(df, df * inflation)
            results.append(Correlation(name, False, value, inflation, p))
        if dependence.time_column is not None:
            products = totals[1:] * totals[:-1]
            value = products.sum() / (totals @ totals + 1e-300)
            p = special.chdtrc(1, products.sum() ** 2 / (products @ products + 1e-300))
            results.append(Correlation(name, True, value, (1 + value) / (1 - value), p))
    return results


def _compute_powers(compute_residuals: Callable[[Block], ResidualBlock], block: Block) -> Any:
    rows = compute_residuals(block)
    z, score = rows.standardized, rows.weights * rows.residual
    columns = np.array([z, z**2, (z**2) ** 2, score, score**2])
    return block, DesignBlock(columns), rows.counts, rows.counts
