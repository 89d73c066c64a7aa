"""HC0 to HC3 with the leverage of the effects, and their Satterthwaite df.

With a the adjusted influence of each row, df = (Σ a² (1 - h))² / T(a²), where
T(v) = Σ v_i v_k (I - H)_ik². H is the sum of a block for each level of the largest factor, and of
U U' for the whitened regressors and other effects.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
lazy from scipy.sparse import csr_array

from hatmatrix.engine.accumulators import ListAccumulator, ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.hc_weights import compute_leverage_inflation
from hatmatrix.linear.absorption.operator import AbsorbedOperator
from hatmatrix.linear.absorption.transform import get_entries, multiply_table

MAX_EXACT_ROWS, _MAX_EXACT_WORK = 200_000, 2e9
type Influence = Callable[[Block], np.ndarray]
"""Maps a block to shape (k, rows): the weight of each response in k estimates, over its own."""


class RowSandwich:
    """`power` is that of 1 - h, which divides each squared residual."""

    def __init__(self, model: AbsorbedOperator, power: int) -> None:
        self._model, self._power = model, power
        rows, width = model.totals.row_count, model.solution.rank + model.transform.system.size
        self.has_exact_df = (
            model.leverage.is_exact
            and rows <= MAX_EXACT_ROWS
            and rows * width**2 <= _MAX_EXACT_WORK
        )
        model.leverage.compute_tables(for_training=True)

    def make_influence(self, contrasts: np.ndarray) -> Influence:
        return partial(_multiply_rows, contrasts @ self._model.solution.whitener.T)

    def sum_products(self, influence: Influence, is_diagonal: bool = False) -> list[np.ndarray]:
        """Return the covariance, its mean for errors of variance 1, and the unit-leverage part."""
        measure = partial(self._sum_block_products, influence, is_diagonal)
        return list(self._model.scan_blocks(partial(ReduceAccumulator, measure)))

    def compute_df(self, contrasts: np.ndarray) -> np.ndarray:
        """Return the df of each set of whitened contrasts: shape (sets, q, rank)."""
        expectation, q = self._expectation, contrasts.shape[1]
        ridge = 1e-300 * np.eye(q)
        contrasts = np.linalg.solve(
            np.linalg.cholesky(contrasts @ expectation @ contrasts.mT + ridge), contrasts
        )
        totals = sum(
            self.sum_pair_terms(
                self.make_influence(contrasts.reshape(-1, len(expectation))),
                self.make_influence(contrasts[:, k].repeat(q, axis=0)),
            )
            for k in range(q)
        )
        return np.maximum(q * (q + 1) / 2 / np.reshape(totals, (-1, q)).sum(axis=1), 1.0)

    def sum_pair_terms(self, first: Influence, second: Influence) -> np.ndarray:
        """Return T(v) for each v that is a product of adjusted influences."""
        model = self._model
        if not self.has_exact_df:
            measure = partial(self._sum_approximate_terms, first, second)
            total, level_sums = model.scan_blocks(partial(ReduceAccumulator, measure))
            return total + (level_sums**2).sum(axis=1)
        parts = model.scan_blocks(partial(ListAccumulator, partial(self._multiply, first, second)))
        products, leverage, counts = (
            np.concatenate(each, axis=-1) for each in zip(*parts, strict=True)
        )
        codes, terms, whitened = self._whitened_rows
        totals = products**2 @ (counts * (1 - 2 * leverage))
        for k, weights in enumerate(products * counts):
            totals[k] += (((whitened.T * weights) @ whitened) ** 2).sum()
            for term in terms.T:
                by_level = csr_array((weights * term, (codes, np.arange(len(codes)))))
                totals[k] += (
                    2 * ((by_level @ whitened) ** 2).sum() + ((by_level @ terms) ** 2).sum()
                )
        return totals

    @cached_property
    def _expectation(self) -> np.ndarray:
        return self.sum_products(self.make_influence(np.eye(self._model.solution.rank)))[1]

    @cached_property
    def _whitened_rows(self) -> list[np.ndarray]:
        _ = self._model.leverage.root_table
        parts = self._model.scan_blocks(partial(ListAccumulator, self._whiten_block))
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    def _whiten_block(self, block: Block) -> tuple[np.ndarray, ...]:
        model, entries = self._model, get_entries(self._model.encoder, block)
        terms, scales = model.leverage.whiten_largest(*entries)
        effects = multiply_table(model.leverage.root_table, *entries, model.leverage.root.shape[1])
        whitened = np.vstack([block.matrix.multiply(model.solution.whitener.T), effects])
        scale = 1.0 if block.weights is None else np.sqrt(block.weights)
        return entries[0][0], (terms * np.sqrt(scales) * scale).T, (whitened * scale).T

    def _get_factors(self, block: Block) -> tuple[Any, ...]:
        residuals, leverage, _ = self._model.compute_row_diagnostics(block)
        weights, counts = (
            np.ones(block.size) if v is None else v for v in (block.weights, block.counts)
        )
        return (
            residuals,
            leverage,
            weights,
            counts,
            weights * compute_leverage_inflation(leverage, self._power),
        )

    def _sum_block_products(
        self, influence: Influence, is_diagonal: bool, block: Block
    ) -> list[np.ndarray]:
        (residuals, leverage, weights, counts, inflation), rows = (
            self._get_factors(block),
            influence(block),
        )
        factors = (
            inflation * weights * residuals**2,
            inflation * (1 - leverage),
            weights * (leverage == 1),
        )
        if is_diagonal:
            return [rows**2 @ (counts * factor) for factor in factors]
        return [(rows * (counts * factor)) @ rows.T for factor in factors]

    def _multiply(
        self, first: Influence, second: Influence, block: Block
    ) -> tuple[np.ndarray, ...]:
        _, leverage, _, counts, inflation = self._get_factors(block)
        return first(block) * second(block) * inflation, leverage, counts

    def _sum_approximate_terms(
        self, first: Influence, second: Influence, block: Block
    ) -> tuple[Any, Any]:
        """Pairs within a level are summed through its mean, and the other pairs are bounded."""
        products, leverage, counts = self._multiply(first, second, block)
        encoder = self._model.encoder
        codes = get_entries(encoder, block)[0][0]
        own = self._model.transform.system.scales[codes] * (
            1.0 if block.weights is None else block.weights
        )
        remainder = np.maximum(leverage * (1 - leverage) - own * (1 - own), 0)
        total = products**2 @ (counts * ((1 - leverage) ** 2 - own**2 + remainder))
        level_sums = [
            np.bincount(codes, each, encoder.slots[0].size) for each in products * (counts * own)
        ]
        return total, np.reshape(level_sums, (len(products), encoder.slots[0].size))


def _multiply_rows(directions: np.ndarray, block: Block) -> np.ndarray:
    return block.matrix.multiply(directions)
