"""Satterthwaite df for HC2 and HC3, where each row is a unit.

tr K² sums (a_i·a_k)² (I - H)_ik² over all pairs of rows. Pairs with a high-leverage row are summed
exactly, and so are all others when that is cheap. Otherwise they are bounded by Σ |a|⁴ (1 - h),
which is tight when leverages are low.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import add
from typing import Any

import numpy as np

from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import iter_batch_indices
from hatmatrix.engine.hc_weights import UNIT_LEVERAGE_THRESHOLD, compute_leverage_inflation
from hatmatrix.engine.quadratic_form import make_quadratic_form
from hatmatrix.inference.df.satterthwaite import Satterthwaite, sum_outer_products
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.linear.residual_pass import (
    ResidualAccumulator,
    ResidualPassOptions,
    ResidualStatistics,
    compute_residuals_and_leverages,
)
lazy from hatmatrix.inference.df import polynomial

MAX_EXACT_ROWS = 5_000
# Just above a tenth, so that rounding does not split a level of ten rows.
HIGH_LEVERAGE = 0.1 + 1e-9
# Budgets in multiply-adds.
_EXACT_BUDGET = 2e8
_PASS_BUDGET = 2e9


def has_exact_df(n: Any, p: Any) -> Any:
    """Return whether the coefficients' df are exact at n rows and rank p, which may be arrays."""
    return (n <= MAX_EXACT_ROWS) & ((n * n * p <= _EXACT_BUDGET) | (n * p**3 / 2 <= _EXACT_BUDGET))


class RowSatterthwaite(Satterthwaite):
    def __init__(self, model: LeastSquaresOperator, power: int) -> None:
        super().__init__(model)
        self.power = power

    def make_options(self) -> ResidualPassOptions:
        """Return the options of the residual pass that `compute_coefficient_df` requires."""
        n, p = self.model.totals.n, self.model.solution.rank
        pair_cost, moment_cost = n * n * p, n * p**3 / 2
        self._uses_moments = False
        if not has_exact_df(n, p):
            # Where a pass is expensive and most leverages are high, only outliers are paired.
            threshold = min(1.5 * p / n, 0.5) if n * p * p > _PASS_BUDGET else 0.0
            thresholds = max(threshold, HIGH_LEVERAGE), min(4 * p / n, 0.01)
        else:
            self._uses_moments = moment_cost <= pair_cost
            # Moments lose digits to cancellation as a leverage nears 1.
            thresholds = 0.9 * self._uses_moments, 0.0
        self._options = ResidualPassOptions(self.model.solution, self.power, *thresholds)
        return self._options

    def compute_coefficient_df(self, statistics: ResidualStatistics) -> np.ndarray:
        model, options = self.model, self._options
        solution, self.max_leverage = model.solution, statistics.max_leverage
        # A skipped row's squared influence is at most its leverage times the skipped fraction.
        uncertainty = statistics.skipped_fraction**2 * options.shortcut_leverage
        if (
            options.shortcut_leverage > 0
            and (uncertainty > np.maximum(statistics.quartic / 100, 1e-5)).any()
        ):
            options = ResidualPassOptions(solution, self.power, options.leverage_threshold)
            statistics = model.scan_blocks(partial(ResidualAccumulator, options))
        total = statistics.quartic + statistics.skipped_fraction**2 / model.totals.n
        if self._uses_moments:
            moments, excess = model.scan_blocks(
                partial(ReduceAccumulator, partial(_sum_low_moments, options))
            )
            total += (moments * moments).sum(axis=(0, 1)) - excess
        if statistics.high_leverage_rows is not None:
            paired, unpaired = self._limit_paired_rows(statistics.high_leverage_rows, _PASS_BUDGET)
            if unpaired is not None:
                accumulator = ResidualAccumulator(ResidualPassOptions(solution, self.power))
                for batch in iter_batch_indices(unpaired.size, options.dense_width):
                    accumulator.update(unpaired.take(batch))
                total += accumulator.finish().quartic
            pairs = _PairSums(model, self.power, solution.influence[:, None], paired)
            total += model.scan_blocks(partial(ReduceAccumulator, pairs.sum_paired_terms))[0]
        with np.errstate(all="ignore"):
            return np.minimum(statistics.trace**2 / total, model.residual_df)

    def compute_df(self, contrast_sets: Sequence[np.ndarray]) -> list[np.ndarray]:
        model, solution, rows = self.model, self.model.solution, self.model.totals.row_count
        is_exact = rows <= MAX_EXACT_ROWS and rows * rows * solution.rank <= 2 * _PASS_BUDGET
        options = ResidualPassOptions(
            solution, leverage_threshold=-1.0 if is_exact else HIGH_LEVERAGE
        )
        if (
            paired := model.scan_blocks(partial(ResidualAccumulator, options)).high_leverage_rows
        ) is not None:
            paired = self._limit_paired_rows(paired, 2 * _PASS_BUDGET)[0]
        weights = partial(_compute_trace_weights, options, self.power)
        expectation, results = sum_outer_products(model, weights), []
        for contrasts in contrast_sets:
            factors, q = (
                np.linalg.cholesky(contrasts @ expectation @ contrasts.mT),
                len(contrasts[0]),
            )
            directions = np.linalg.solve(factors, contrasts) @ solution.whitener.T
            pairs = _PairSums(model, self.power, directions, paired)
            (total,) = model.scan_blocks(partial(ReduceAccumulator, pairs.sum_all_terms))
            results.append(np.maximum(q * (q + 1) / 2 / total, 1.0))
        return results

    def read_units(self) -> Callable[..., Sequence[Any]]:
        if self.max_leverage == np.inf:
            self.max_leverage = self.model.scan_blocks(
                partial(ResidualAccumulator, ResidualPassOptions(self.model.solution))
            ).max_leverage
        return self._sum_over_units

    def _sum_over_units(self, measure: Callable[..., Sequence[Any]]) -> Sequence[Any]:
        options = ResidualPassOptions(self.model.solution)
        return self.model.scan_blocks(
            partial(ReduceAccumulator, partial(_measure_rows, options, measure), add)
        )

    def _limit_paired_rows(self, rows: Block, budget: float) -> tuple[Block, Block | None]:
        """Split off the rows of lowest leverage that exceed the budget."""
        solution = self.model.solution
        count = max(int(budget / (self.model.totals.row_count * solution.rank)), 64)
        if rows.size <= count:
            return rows, None
        leverage = compute_residuals_and_leverages(ResidualPassOptions(solution), rows)[1]
        # Unit-leverage rows contribute nothing, so they come last.
        order = np.argsort(
            -np.round(leverage, 9) * (leverage < UNIT_LEVERAGE_THRESHOLD), kind="stable"
        )
        return rows.take(np.sort(order[:count])), rows.take(order[count:])


class _PairSums:
    """Sums the terms of tr K² for working `directions` of shape (sets, q, width)."""

    def __init__(
        self, model: LeastSquaresOperator, power: int, directions: np.ndarray, paired: Block | None
    ) -> None:
        self._power, self._directions, self._paired = power, directions, paired
        self._compute_forms = make_quadratic_form(model.solution.gram_inverse)
        if paired is not None:
            scale, _, inflation, counts = self._get_row_factors(paired)
            self._hat_rows = (paired.matrix.multiply(model.solution.gram_inverse) * scale).T
            self._influence = paired.matrix.multiply(directions) * (
                scale * np.sqrt(inflation * counts)
            )
            self._squares = self._influence[:, 0] ** 2

    def sum_all_terms(self, block: Block) -> tuple[np.ndarray]:
        total = (
            np.zeros(len(self._directions))
            if self._paired is None
            else self.sum_paired_terms(block)[0]
        )
        for batch in block.iter_batches(max((1 << 20) // self._directions[..., 0].size, 16)):
            scale, leverage, inflation, counts = self._get_row_factors(batch)
            weights = inflation**2 * counts * (1 - leverage)
            if self._paired is not None:
                weights[np.isin(batch.row_indices, self._paired.row_indices)] = 0.0
            squared_norms = ((batch.matrix.multiply(self._directions) * scale) ** 2).sum(axis=1)
            total += squared_norms**2 @ weights
        return (total,)

    def sum_paired_terms(self, block: Block) -> tuple[np.ndarray]:
        """Sum the terms of each paired row i and row k of `block`, counting (k, i) if unpaired."""
        assert self._paired is not None
        sets, q, _ = self._directions.shape
        total, paired = np.zeros(sets), self._paired.row_indices
        for batch in block.iter_batches(max((1 << 18) // (len(paired) + sets * q), 16)):
            scale, leverage, inflation, counts = self._get_row_factors(batch)
            indices = np.minimum(batch.row_indices.searchsorted(paired), batch.size - 1)
            is_present = batch.row_indices[indices] == paired
            own = indices[is_present]
            terms = batch.matrix.multiply(self._hat_rows)
            if batch.weights is not None:
                terms *= scale
            terms *= terms
            # A row's own term is (1 - h)², and h² with each of its other copies.
            own_terms = ((1 - leverage) ** 2 + (counts - 1) * leverage**2) / counts
            terms[is_present, own] = own_terms[own]
            factors = 2 * inflation * counts
            factors[own] /= 2
            terms *= factors
            influence = batch.matrix.multiply(self._directions)
            if batch.weights is not None:
                influence *= scale
            if q == 1:
                total += np.vecdot(np.square(influence[:, 0]) @ terms.T, self._squares)
            else:
                total += ((self._influence.mT @ influence) ** 2 * terms).sum(axis=(1, 2))
        return (total,)

    def _get_row_factors(self, block: Block) -> tuple[Any, np.ndarray, np.ndarray, Any]:
        """Return √weight, the leverage, 1 / (1 - h)^power and the count of each row."""
        weights, counts = (1.0 if each is None else each for each in (block.weights, block.counts))
        leverage = _add_transform_leverage(block, self._compute_forms(block.matrix) * weights)
        return np.sqrt(weights), leverage, compute_leverage_inflation(leverage, self._power), counts


def _add_transform_leverage(block: Block, leverage: np.ndarray) -> np.ndarray:
    """A transform's parameters count in each row's leverage, but not between rows."""
    return leverage if block.added_leverage is None else leverage + block.added_leverage


def _compute_trace_weights(options: ResidualPassOptions, power: int, block: Block) -> np.ndarray:
    leverage = compute_residuals_and_leverages(options, block)[1]
    weights = compute_leverage_inflation(leverage, power - 1)
    return weights if block.total_weights is None else weights * block.total_weights


def _whiten_rows(options: ResidualPassOptions, block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted whitened rows, shape (rank, m), and their leverages."""
    whitened = block.matrix.multiply(options.solution.whitener.T)
    if block.weights is not None:
        whitened *= np.sqrt(block.weights)
    return whitened, _add_transform_leverage(block, np.einsum("ij,ij->j", whitened, whitened))


def _measure_rows(
    options: ResidualPassOptions, measure: Callable[..., Any], block: Block
) -> Sequence[Any]:
    whitened, leverage = _whiten_rows(options, block)
    complement = np.where(leverage < UNIT_LEVERAGE_THRESHOLD, 1 - leverage, np.inf)
    counts = np.ones(block.size) if block.counts is None else block.counts
    return measure(polynomial.UnitBatch(whitened.T[:, None], complement[:, None], counts, counts))


def _sum_low_moments(options: ResidualPassOptions, block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Return Σ a² u u' over low-leverage whitened rows u, and about Σ a⁴ h.

    The squared norm of the first sums a_i² a_k² H_ik² over pairs. The second is the amount by
    which the bound exceeds the remaining terms.
    """
    whitened, leverage = _whiten_rows(options, block)
    squares = block.matrix.multiply(options.solution.influence)
    squares *= squares
    inflation = compute_leverage_inflation(leverage, options.power) * (
        leverage <= options.leverage_threshold
    )
    squares *= inflation if block.total_weights is None else inflation * block.total_weights
    p = len(whitened)
    # Pairing each column with the one k further on, cyclically, covers the symmetric matrix in
    # half the steps. Steps 0 and p/2 include their own transposes; the rest count twice.
    moments = np.empty((p // 2 + 1, p, p))
    doubled = np.concatenate([whitened, whitened])
    for k, moment in enumerate(moments):
        np.matmul(whitened * doubled[k : k + p], squares.T, out=moment)
    moments[1 : (p + 1) // 2] *= math.sqrt(2)
    squares *= squares
    added = block.added_leverage
    excess = leverage if added is None else leverage - added * (2 * leverage - added)
    return moments, squares @ (excess if block.counts is None else excess / block.counts)
