"""The variance and df of averages, from each row's influence on them.

A row's influence has two parts. The *score* is its weight times its residual. The *deviation* is
its own value less the average, times its share of the rows, plus the influence that the fit's
covariance does not cover. The variance of the scores is replaced by that of the fit's covariance
estimator, with its leverage corrections, and the correlation of the two parts is kept.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.inference.covariance.groups import GroupSums
from hatmatrix.inference.covariance.scores import ScoreAccumulator, ScoreSumEstimator

_ESTIMATES_PER_PRODUCT = 64


class Influence(NamedTuple):
    """The influence of m rows on k estimates. A row's includes that of all its copies.

    Attributes
    ----------
    weights, deviations : ndarray of shape (k, m)
        `deviations` is None if there are none. Both may be overwritten.
    residuals, inflation, complement : ndarray of shape (m,)
        Residuals that times the root of `inflation` have the error variance; 1 - leverage.
    bias_residuals : ndarray of shape (m,) or None
        Their weighted sum estimates the bias.
    shares : ndarray of shape (groups, m)
        Each row's fraction of each group.
    """

    block: Block
    weights: np.ndarray
    deviations: np.ndarray | None
    residuals: np.ndarray
    inflation: np.ndarray
    complement: np.ndarray
    bias_residuals: np.ndarray | None
    shares: np.ndarray


class InfluenceSums(NamedTuple):
    """Sums over independent units, for each estimate. `concentration` is Σ share²."""

    score_variance: np.ndarray
    score_df: np.ndarray
    deviation_variance: np.ndarray
    deviation_df: np.ndarray
    covariance: np.ndarray
    bias: np.ndarray
    concentration: np.ndarray
    unscaled_variance: np.ndarray

    def add_deviations(self, variance: np.ndarray, df: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the total variance and df, given those of the scores."""
        added = self.deviation_variance
        correlation = self.covariance / np.sqrt(self.score_variance) / np.sqrt(added)
        total = variance + added + self.bias**2
        total += 2 * np.nan_to_num(correlation).clip(-1, 1) * np.sqrt(variance) * np.sqrt(added)
        fraction = np.nan_to_num(added / (variance + added))
        inverse_df = (1 - fraction) ** 2 / df + np.nan_to_num(fraction**2 / self.deviation_df)
        return total.clip(0), np.minimum(1 / inverse_df, np.fmax(df, self.deviation_df) + 0 * df)


class InfluenceAccumulator:
    """Accumulates `InfluenceSums`, within the clusters or times of any `dependence`."""

    def __init__(
        self,
        iter_influence: Callable[[Block], Iterator[Influence]],
        dependence: ScoreSumEstimator | None,
    ) -> None:
        self._iter_influence, self._dependence = iter_influence, dependence
        self._row_sums = ReduceAccumulator(_sum_rows)
        self._group_sums = dependence and ScoreAccumulator(dependence)

    def update(self, block: Block) -> None:
        for influence in self._iter_influence(block):
            if self._group_sums:
                scores = influence.weights * (influence.residuals * np.sqrt(influence.inflation))
                deviations = 0 * scores if influence.deviations is None else influence.deviations
                stacked = DesignBlock(np.concatenate([scores, deviations, influence.shares]))
                ones = np.ones(stacked.size)
                self._group_sums.update((influence.block, stacked, ones, ones))
            self._row_sums.update(influence)

    def merge(self, other: Self) -> None:
        self._row_sums.merge(other._row_sums)
        if self._group_sums and other._group_sums:
            self._group_sums.merge(other._group_sums)

    def finish(self) -> InfluenceSums:
        (scores, trace, quartic, covariance, squares, fourth, bias), concentration = (
            self._row_sums.finish()
        )
        with np.errstate(all="ignore"):
            score_df, deviation_df = trace**2 / quartic, _compute_df(squares, fourth)
            factor: Any = 1.0
            if self._dependence and self._group_sums:
                sums, count = self._group_sums.finish(), len(scores)
                scores, squares, covariance, max_df = _combine_groups(self._dependence, sums, count)
                coarsest = min(sums, key=lambda each: len(each.keys))
                powers = coarsest.dense[count : 2 * count] ** 2
                deviation_df = _compute_df(powers.sum(axis=1), np.vecdot(powers, powers))
                deviation_df, score_df = np.fmin(deviation_df, max_df), np.fmin(score_df, max_df)
                concentration = (coarsest.dense[2 * count :] ** 2).sum(axis=1)
                factor = 1 - 1 / len(coarsest.keys)
            # Deviations from their own average are too small by this factor.
            concentration = np.tile(concentration, len(scores) // len(concentration))
            factor = np.where(concentration < 1 - 1e-9, factor / (1 - concentration), 1.0)
            deviation_df = np.fmin(deviation_df, 1 / concentration - 1).clip(1)
        deviations = squares * factor, deviation_df, covariance * np.sqrt(factor)
        return InfluenceSums(scores, score_df, *deviations, bias, concentration, trace)


def _compute_df(squares: np.ndarray, fourth_powers: np.ndarray) -> np.ndarray:
    """Return the df of a sum of squares: the count for normal terms, less for heavy tails."""
    return 3 * squares**2 / fourth_powers - 2


def _sum_rows(influence: Influence) -> tuple[np.ndarray, np.ndarray]:
    block, weights, deviations, residuals, inflation, complement, bias_residuals, shares = influence
    sums = np.zeros((7, len(weights)))
    per_copy = np.ones(block.size) if block.counts is None else 1 / block.counts
    if bias_residuals is not None:
        sums[6] = weights @ bias_residuals
    if deviations is not None:
        sums[3] = (weights * deviations) @ (residuals * np.sqrt(inflation) * per_copy)
        squares = np.square(deviations, out=deviations)
        sums[4] = squares @ per_copy
        sums[5] = (
            np.square(squares, out=squares) @ per_copy**3
            if block.counts is not None
            else np.vecdot(squares, squares)
        )
    # As in `compute_hc_weights`, in terms of the weights on the responses.
    factor = inflation * per_copy
    unit = factor if block.weights is None else factor / block.weights
    squares = np.square(weights, out=weights)
    sums[0], sums[1] = squares @ (factor * residuals**2), squares @ (unit * complement)
    sums[2] = np.square(squares, out=squares) @ (unit**2 * complement * per_copy)
    return sums, shares**2 @ per_copy


def _combine_groups(
    dependence: ScoreSumEstimator, sums: list[GroupSums], count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Return the variances of the scores and of the deviations, their covariances, and the df."""
    parts = []
    for indices in np.array_split(np.arange(count), -(-count // _ESTIMATES_PER_PRODUCT)):
        rows = np.append(indices, count + indices)
        matrix, df, one_way = dependence.compute_score_covariance(
            [each._replace(dense=each.dense[rows]) for each in sums]
        )
        variances = matrix.diagonal()
        if one_way:
            variances = np.where(variances < 0, np.maximum(*one_way).diagonal(), variances)
        parts.append([*variances.clip(0).reshape(2, -1), matrix.diagonal(len(indices))])
    scores, deviations, covariances = np.concatenate(parts, axis=1)
    return scores, deviations, covariances, df
