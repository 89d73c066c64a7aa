"""Sandwich estimators that sum the scores within groups: clusters or times."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from hatmatrix.engine.accumulators import AccumulatorFactory, CompositeAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.errors import quote
from hatmatrix.inference.covariance.classical import make_basic_options
from hatmatrix.inference.covariance.estimate import (
    WhitenedCovariance,
    format_coefficient_names,
    is_nonestimable,
)
from hatmatrix.inference.covariance.estimator import CovarianceEstimator
from hatmatrix.inference.covariance.groups import (
    Groups,
    GroupSumAccumulator,
    GroupSums,
    choose_score_scale,
    sum_by_group,
)
from hatmatrix.inference.df.satterthwaite import sum_outer_products
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.linear.residual_pass import (
    ResidualAccumulator,
    ResidualPassOptions,
    ResidualStatistics,
)


class ScoreCovariance(NamedTuple):
    """The covariance of the sum of all scores; with two cluster columns, also by each alone."""

    matrix: np.ndarray
    df: float
    one_way: Sequence[np.ndarray] = ()


class ScoreSumEstimator(CovarianceEstimator):
    @property
    def dependence(self) -> Self:
        return self

    @abstractmethod
    def group_rows(self, block: Block) -> list[Groups]:
        """Return the groups of each required column and, for two columns, of their pairs."""

    @abstractmethod
    def compute_score_covariance(self, sums: Sequence[GroupSums]) -> ScoreCovariance:
        """Combine the score sums of each grouping that `group_rows` returns."""

    def _estimate_from_scores(
        self, model: LeastSquaresOperator, extra: AccumulatorFactory, numerator: int
    ) -> tuple[WhitenedCovariance, float, list[int], ResidualStatistics, Any]:
        """Return the covariance times `numerator` / residual df, its df and the group counts."""
        residual_pass = partial(_ResidualScorePass, make_basic_options(model), self)
        (statistics, sums), extra_result = model.scan_blocks(
            partial(CompositeAccumulator, residual_pass, extra), self.required_columns
        )
        scale, whitener = choose_score_scale(statistics.rss), model.solution.whitener
        meat = self.compute_score_covariance([each.divide(scale) for each in sums])
        factor = scale**2 * numerator / (model.residual_df or np.nan)
        matrix, *one_way = (
            whitener.T @ m @ whitener * factor for m in (meat.matrix, *meat.one_way)
        )
        sums = sums[: len(self.required_columns)]
        directions = [self._find_single_group_directions(model, *each) for each in enumerate(sums)]
        covariance = WhitenedCovariance(matrix, np.concatenate(directions), tuple(one_way))
        return covariance, meat.df, [len(each.keys) for each in sums], statistics, extra_result

    def _find_single_group_directions(
        self, model: LeastSquaresOperator, grouping: int, sums: GroupSums
    ) -> np.ndarray:
        """Return the whitened directions whose support lies in one group, in O(rank²) memory.

        Candidates are groups with tr H_gg ≥ 1. With D a diagonal matrix that gives each candidate
        a distinct scalar, v qualifies if and only if D X v is a nonzero multiple of X v.
        """
        candidates = np.sort(sums.keys[sums.scalar_sums > 1 - 1e-6])
        if not len(candidates):
            return np.empty((0, model.solution.rank))
        weights = partial(self._compute_group_scalars, grouping, candidates)
        first, second = (
            sum_outer_products(model, partial(weights, power), self.required_columns)
            for power in (1, 2)
        )
        scalars, vectors = np.linalg.eigh(first)
        variances = np.einsum("ij,ij->j", second @ vectors, vectors) - scalars**2
        return vectors.T[(variances < 1e-10) & (scalars > 0.5 / len(candidates))]

    def _compute_group_scalars(
        self, grouping: int, candidates: np.ndarray, power: int, block: Block
    ) -> np.ndarray:
        keys, codes = self.group_rows(block)[grouping]
        indices = np.minimum(candidates.searchsorted(keys), len(candidates) - 1)
        scalars = (candidates[indices] == keys) * (indices + 1) / len(candidates)
        return (scalars**power).take(codes) * (
            1.0 if block.total_weights is None else block.total_weights
        )


def make_single_group_notes(
    model: LeastSquaresOperator, directions: np.ndarray, columns: Sequence[str]
) -> list[str]:
    if not (mask := is_nonestimable(model.solution.correlation_factor, directions)).any():
        return []
    return [
        f"The standard error of {format_coefficient_names(model, mask)} is NaN: the estimate "
        "depends on a term that is nonzero for only one value of "
        f"{' or '.join(map(quote, columns))}, such as its own dummy, so its variance is "
        "not estimable."
    ]


class ScoreAccumulator:
    """Sums scores in each grouping. `update` takes a block and the arguments of `summed`."""

    def __init__(self, estimator: ScoreSumEstimator) -> None:
        self._estimator = estimator
        self._sums = [GroupSumAccumulator() for _ in range(2 * len(estimator.required_columns) - 1)]

    def update(self, scores: tuple[Block, DesignBlock, np.ndarray, np.ndarray]) -> None:
        for sums, groups in zip(self._sums, self._estimator.group_rows(scores[0]), strict=True):
            sums.update(sum_by_group(groups, *scores[1:]))

    def merge(self, other: Self) -> None:
        for sums, other_sums in zip(self._sums, other._sums, strict=True):
            sums.merge(other_sums)

    def finish(self) -> list[GroupSums]:
        return [sums.finish() for sums in self._sums]


class _ResidualScorePass(ResidualAccumulator):
    """A residual pass that also sums the scores and the leverages of each group."""

    def __init__(self, options: ResidualPassOptions, estimator: ScoreSumEstimator) -> None:
        super().__init__(options)
        self._scores = ScoreAccumulator(estimator)

    def update(self, block: Block) -> Any:
        residuals, leverage = super().update(block)
        factor = residuals if block.total_weights is None else residuals * block.total_weights
        leverage = leverage if block.counts is None else leverage * block.counts
        self._scores.update((block, block.matrix, factor, leverage))

    def merge(self, other: Any) -> None:
        super().merge(other)
        self._scores.merge(other._scores)

    def finish(self) -> Any:
        return super().finish(), self._scores.finish()
