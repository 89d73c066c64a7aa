"""Satterthwaite df and CR2 under sampling weights, whose working model has equal error variances.

With U the whitened rows before weighting, the residuals then have the covariance
Ω = I + Z C Z', where Z = [U, W U] and C = [[U'W²U, -I], [-I, 0]]. For a unit's adjusted influence
a_g, K_gh = a_g' Ω_gh a_h, which between two units is B_g C B_h' with B_g = a_g' Z_g.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from operator import add
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.engine.accumulators import MappedAccumulator, ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock, iter_batch_indices
from hatmatrix.engine.hc_weights import compute_leverage_inflation
from hatmatrix.inference.covariance.cluster_compression import (
    ClusterRows,
    CompressionAccumulator,
    iter_cluster_batches,
)
from hatmatrix.inference.covariance.groups import group_by_cluster
from hatmatrix.inference.df import summaries
from hatmatrix.inference.df.hc import MAX_EXACT_ROWS
from hatmatrix.inference.df.satterthwaite import Satterthwaite, sum_outer_products
from hatmatrix.linear.least_squares import LeastSquaresOperator

_MAX_CELLS = 1 << 24
_MAX_PASSES = 16
# With more units than `MAX_EXACT_ROWS`, pairs are negligible below this leverage.
_MIN_PAIRED_LEVERAGE = 0.02


class Units(NamedTuple):
    """b units of r rows. `z` has shape (b, r, 2 p), and `omega`, Ω_gg, shape (b, r, r).

    `influence`, of shape (b, r, p), times a whitened contrast is a_g.
    """

    z: Any
    omega: np.ndarray
    influence: np.ndarray
    copies: np.ndarray


class SamplingSatterthwaite(Satterthwaite):
    @abstractmethod
    def sum_over_units(self, measure: Callable[[Units], Sequence[Any]]) -> Sequence[Any]:
        """Add up the tuples that `measure` returns."""

    @cached_property
    def _kernel(self) -> np.ndarray:
        """The matrix C."""
        squares = sum_outer_products(self.model, _square_weights)
        identity = np.eye(len(squares))
        return np.block([[squares, -identity], [-identity, 0 * identity]])

    @cached_property
    def summary(self) -> summaries.DfSummary:
        with self.model.layout.configure_execution():
            self.read_units()
            return (
                summaries.build_approximation(self)
                if len(self._kernel)
                else summaries.ConstantDf(1.0)
            )

    def read_units(self) -> Callable[..., Sequence[Any]]:
        return self.sum_over_units

    def compute_df(self, contrast_sets: Sequence[np.ndarray]) -> list[np.ndarray]:
        self.read_units()
        return [self._compute_set_df(contrasts) for contrasts in contrast_sets]

    def _compute_set_df(self, contrasts: np.ndarray) -> np.ndarray:
        set_count, q, p = contrasts.shape
        step = _MAX_CELLS // max(self.unit_count * q * 2 * p, 1)
        is_exact = step * _MAX_PASSES >= set_count and (
            self.unit_count <= MAX_EXACT_ROWS or self.max_leverage > _MIN_PAIRED_LEVERAGE
        )
        step, df = step if is_exact else set_count, np.empty(set_count)
        for first in range(0, set_count, max(step, 1)):
            subset = contrasts[first : first + step]
            if q > 1:
                expectation = self.sum_over_units(partial(_measure_units, None, subset))[0]
                subset = np.linalg.solve(np.linalg.cholesky(expectation), subset)
            kernel = self._kernel if is_exact else None
            expectation, total, parts = self.sum_over_units(partial(_measure_units, kernel, subset))
            if is_exact:
                by_set = np.concatenate(parts).swapaxes(0, 1)
                total += [_sum_all_pairs(each, self._kernel) for each in by_set]
            with np.errstate(all="ignore"):
                df[first : first + step] = q * (q + 1) * expectation[:, 0, 0] ** 2 / total
        return df.clip(1)


class SamplingRowSatterthwaite(SamplingSatterthwaite):
    def __init__(self, model: LeastSquaresOperator, power: int) -> None:
        super().__init__(model)
        self.power = power

    def compute_coefficient_df(self, statistics: Any) -> np.ndarray:
        self.max_leverage = statistics.max_leverage
        df = self.compute_df([self.model.solution.correlation_factor[:, None]])[0]
        return np.minimum(df, self.model.residual_df)

    def sum_over_units(self, measure: Callable[[Units], Sequence[Any]]) -> Sequence[Any]:
        convert = partial(_make_row_units, self.model.solution.whitener, self._kernel, self.power)
        return self.model.scan_blocks(
            partial(MappedAccumulator, convert, partial(ReduceAccumulator, measure, add))
        )


class SamplingClusterSatterthwaite(SamplingSatterthwaite):
    def __init__(self, model: LeastSquaresOperator, column: str) -> None:
        super().__init__(model)
        self._column = column

    def compute_meat(self) -> np.ndarray:
        """Return the whitened CR2 covariance."""
        scores = [np.vecmat(e, units.influence).reshape(len(e), -1) for units, e in self._units]
        return np.asarray(sum(each.T @ each for each in scores))

    def read_units(self) -> Callable[..., Sequence[Any]]:
        self.unit_count = sum(len(residuals) for _, residuals in self._units)
        return self.sum_over_units

    def sum_over_units(self, measure: Callable[[Units], Sequence[Any]]) -> Sequence[Any]:
        accumulator = ReduceAccumulator(measure, add)
        for units, _ in self._units:
            accumulator.update(units)
        return accumulator.finish()

    @cached_property
    def _units(self) -> list[tuple[Units, np.ndarray]]:
        """Batches of compressed clusters, each with its residuals."""
        convert = partial(_make_cluster_rows, self.model.solution, self._column)
        rows = self.model.scan_blocks(
            partial(MappedAccumulator, convert, CompressionAccumulator), {self._column: "label"}
        )
        return list(self._iter_units(rows))

    def _iter_units(self, rows: ClusterRows) -> Iterator[tuple[Units, np.ndarray]]:
        self.max_leverage, p = 0.0, self.model.solution.rank
        for _, _, z, residuals in iter_cluster_batches(rows):
            omega = np.eye(z.shape[1]) + z @ self._kernel @ z.mT
            values, vectors = np.linalg.eigh(omega)
            # A generalized inverse drops the directions that the cluster alone determines.
            factors = np.where(values > 1e-8, values, np.inf) ** -0.5
            influence = vectors * factors[:, None] @ (vectors.mT @ z[..., p:])
            leverage = np.einsum("brp,brp->b", z[..., :p], z[..., p:]).max()
            self.max_leverage = max(self.max_leverage, leverage)
            yield Units(z, omega, influence, np.ones(len(z))), residuals


def _square_weights(block: Block) -> np.ndarray:
    return block.total_weights * block.weights  # type: ignore[operator]


def _make_row_units(whitener: np.ndarray, kernel: np.ndarray, power: int, block: Block) -> Units:
    rows, weights = block.matrix.multiply(whitener.T), block.weights
    leverage = np.einsum("ij,ij->j", rows, rows) * weights
    omega = 1 - 2 * leverage + np.einsum("ij,ij->j", kernel[: len(rows), : len(rows)] @ rows, rows)
    if block.added_leverage is not None:
        leverage, omega = leverage + block.added_leverage, (omega - block.added_leverage).clip(0)
    influence = rows * (weights * np.sqrt(compute_leverage_inflation(leverage, power)))
    copies = np.ones(block.size) if block.counts is None else block.counts
    stack = partial(_stack_rows, rows, weights)
    return Units(stack, omega[:, None, None], influence.T[:, None], copies)


def _stack_rows(rows: np.ndarray, weights: Any) -> np.ndarray:
    return np.concatenate([rows, rows * weights]).T[:, None]


def _make_cluster_rows(solution: Any, column: str, block: Block) -> ClusterRows:
    rows = block.matrix.multiply(solution.whitener.T)
    scale = 1.0 if block.counts is None else np.sqrt(block.counts)
    stacked = DesignBlock(np.concatenate([rows, rows * block.weights]) * scale)
    keys = group_by_cluster(block, column).row_keys
    return ClusterRows(keys, stacked, solution.compute_residuals(block) * scale)


def _measure_units(
    kernel: np.ndarray | None, contrasts: np.ndarray, units: Units
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Return Σ K_gg, the terms of each unit with itself, and B, of shape (units, sets, q, 2 p).

    Without a `kernel`, the second approximates the terms of all pairs, and the third is empty.
    """
    (set_count, q, p), (count, size, _) = contrasts.shape, units.influence.shape
    if kernel is None and size == q == 1:
        squares = (contrasts[:, 0] @ units.influence[:, 0].T) ** 2
        weights = units.omega.ravel() * units.copies
        return (squares @ weights)[:, None, None], 2 * squares**2 @ weights, []
    expectation, total, parts = np.zeros((set_count, q, q)), np.zeros(set_count), []
    z = units.z() if callable(units.z) else units.z
    for k in iter_batch_indices(count, set_count * q * max(size, 2 * p)):
        flat = (units.influence[k] @ contrasts.reshape(-1, p).T).mT
        a, copies = flat.reshape(len(k), set_count, q, size), units.copies[k]
        own = (flat @ units.omega[k]).reshape(a.shape) @ a.mT
        expectation += np.tensordot(copies, own, 1)
        total += copies @ _sum_traces(own, a @ a.mT if kernel is None else own)
        if kernel is not None:
            b = (flat @ z[k]).reshape(-1, 2 * p)
            cross = (b @ kernel).reshape(-1, set_count, q, 2 * p) @ (
                b := b.reshape(-1, set_count, q, 2 * p)
            ).mT
            total -= copies @ _sum_traces(cross, cross)
            parts.append(b * np.sqrt(copies)[:, None, None, None])
    return expectation, total, parts


def _sum_traces(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return tr(AB) + tr A tr B, over the last two axes."""
    return np.einsum("...st,...ts", first, second) + np.einsum("...ss,...tt", first, second)


def _sum_all_pairs(b: np.ndarray, kernel: np.ndarray) -> float:
    """Sum the terms of B_g C B_h' over all g and h, for `b` of shape (units, q, 2 p)."""
    count, q, width = b.shape
    mapped = b.reshape(-1, width) @ kernel
    if count <= width or (q * width) ** 2 > _MAX_CELLS:
        total = 0.0
        for k in iter_batch_indices(count, count * q * q):
            pairs = (b[k].reshape(-1, width) @ mapped.T).reshape(len(k), q, count, q).swapaxes(1, 2)
            total += _sum_traces(pairs, pairs).sum()
        return total
    flat = (each.reshape(count, -1) for each in (b, mapped))
    first, second = ((each.T @ each).reshape(q, width, q, width) for each in flat)
    return float(np.vdot(first, second + second.swapaxes(0, 2)))
