"""CR2 and CR3 for fits that are too large for the exact method, from sums by cluster.

Clusters of high leverage in the residualized regressors are adjusted exactly, and the others to
first order. The leverage of effects that cross the clusters is corrected for on average.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hatmatrix.engine.accumulators import MappedAccumulator, ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.sampling import hash_to_uniform
from hatmatrix.inference.absorbed.clustering import Clustering
from hatmatrix.inference.covariance import cluster_leverage
from hatmatrix.inference.covariance.cluster_compression import (
    ClusterRows,
    CompressionAccumulator,
    make_cluster_rows,
)
from hatmatrix.inference.covariance.groups import group_by_time
from hatmatrix.inference.df.cluster import compute_cluster_df
from hatmatrix.linear.absorption.encoding import EffectEncoder
from hatmatrix.linear.absorption.transform import get_entries, multiply_table
from hatmatrix.linear.solver import Solution

_HIGH_LEVERAGE = 0.01
# A single treated cluster beside period effects has the leverage 1 - 1 / G.
_MAX_LEVERAGE = 0.999
_MIN_CORRELATION_EIGENVALUE = 0.05
_PROBED_CLUSTERS, _MAX_PROBES, _MAX_PROBE_CELLS = 1_000, 64, 50_000_000


class LargeClusters:
    def __init__(self, clustering: Clustering) -> None:
        self._clustering, solution = clustering, clustering.model.solution
        # The coefficients' own influence gives their df in the same pass, if it is a good basis.
        self._basis = solution.correlation_factor
        smallest = np.linalg.eigvalsh(self._basis @ self._basis.T).min(initial=1.0)
        if smallest < _MIN_CORRELATION_EIGENVALUE:
            self._basis, smallest = np.eye(solution.rank), 1.0
        self._scores, self._squares = clustering.sum_scores(self._basis @ solution.whitener.T)
        self._is_high = self._squares @ np.ones(solution.rank) > _HIGH_LEVERAGE * smallest
        self._systems = []
        if self._is_high.any():
            self._scores[self._is_high] = self._squares[self._is_high] = 0.0
            select = partial(_select_rows, solution, clustering.find_codes, self._is_high)
            rows = clustering.model.scan_blocks(
                partial(MappedAccumulator, select, CompressionAccumulator), clustering.columns
            )
            self._systems = cluster_leverage.compute_eigensystems(
                solution, rows, True, _MAX_LEVERAGE
            )
        self.nonestimable_directions = cluster_leverage.find_single_cluster_directions(
            solution, self._systems
        )

    def compute_covariance(self, power: float) -> np.ndarray:
        clustering, inverse = self._clustering, np.linalg.inv(self._basis)
        solution = clustering.model.solution
        if clustering.count <= _MAX_PROBES:
            scores = self._scores * (1 + power * self._squares) @ inverse.T
            if self._systems:
                high = cluster_leverage.compute_adjusted_scores(solution, self._systems, power)
                scores[high.keys] = high.dense.T @ solution.whitener
            return adjust_for_effects(clustering, scores.T @ scores, power, scores)
        matrix = np.zeros(inverse.shape)
        for start in range(0, clustering.count, 4_096):
            rows = slice(start, start + 4_096)
            scores = self._scores[rows] * (1 + power * self._squares[rows])
            matrix += scores.T @ scores
        matrix = inverse @ matrix @ inverse.T
        if self._systems:
            matrix += cluster_leverage.compute_adjusted_meat(solution, self._systems, power)
        return adjust_for_effects(clustering, matrix, power)

    def compute_df(self, contrasts: np.ndarray) -> np.ndarray:
        """Return the df of each set of whitened contrasts: shape (sets, q, rank)."""
        solution, q = self._clustering.model.solution, contrasts.shape[1]
        if q == 1 and np.array_equal(contrasts[:, 0], self._basis):
            totals = 2 * np.einsum("gj,gj->j", self._squares, self._squares)
        elif q == 1:
            totals = 2 * (self._sum_products(contrasts[:, 0], contrasts[0, 0])[1] ** 2).sum(axis=0)
        else:
            totals = np.array([self._sum_joint_terms(each) for each in contrasts])
        if self._systems:
            with np.errstate(divide="ignore"):
                totals += q * (q + 1) / compute_cluster_df(solution, self._systems, contrasts)
        return np.clip(q * (q + 1) / totals, 1, self._clustering.count - 1)

    def _sum_joint_terms(self, contrasts: np.ndarray) -> float:
        """Return Σ tr K² + (tr K)² over the Gram matrices K of the low-leverage clusters."""
        total, traces = 0.0, 0.0
        for k, contrast in enumerate(contrasts):
            products = self._sum_products(contrasts, contrast)[0]
            total, traces = total + (products**2).sum(), traces + products[:, k]
        return total + np.sum(traces**2)

    def _sum_products(self, contrasts: np.ndarray, other: np.ndarray) -> list[np.ndarray]:
        whitener = self._clustering.model.solution.whitener
        sums = self._clustering.sum_scores(contrasts @ whitener.T, whitener @ other)
        return [each[~self._is_high] for each in sums]


def _select_rows(
    solution: Solution, find_codes: Any, mask: np.ndarray, block: Block
) -> ClusterRows | None:
    codes = find_codes(block).astype(np.int64)
    if not len(rows := np.flatnonzero(mask[codes])):
        return None
    return make_cluster_rows(solution, codes, block, block.total_weights).take(rows)


def adjust_for_effects(
    clustering: Clustering, matrix: np.ndarray, power: float, scores: np.ndarray | None = None
) -> np.ndarray:
    """Multiply a whitened covariance by the mean of (I - H_gg)^-`power` of the crossed effects.

    Given the clusters' `scores`, also correct each to first order for its own H_gg.
    """
    if clustering.is_nested.all() or not len(matrix):
        return matrix
    mean = min(clustering.mean_leverage, 0.99)
    if mean < 0.01 and 2 * clustering.count >= _PROBED_CLUSTERS:
        return matrix / (1 - mean) ** (2 * power)
    leverage, corrections = _estimate_leverage(clustering)
    if scores is not None and corrections is not None:
        scores = scores + power * (corrections - scores @ leverage)
        matrix = scores.T @ scores
    leverages, axes = np.linalg.eigh(leverage)
    factors = 1 / (1 - leverages.clip(0, 0.99))
    if power == 1:
        # Rows of high leverage have small residualized regressors, which lowers `leverages`.
        factors /= 1 - leverages.clip(mean, 0.99)
    root = axes * np.sqrt(factors) @ axes.T
    return root @ matrix @ root


def adjust_time_blocks(model: Any, time: str, starts: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply `adjust_for_effects` to a jackknife whose blocks of times begin at `starts`."""
    by_time = Clustering.from_column(model, time, "any")
    find_codes = partial(_find_time_blocks, time, starts)
    blocks = by_time._replace(count=len(starts), find_codes=find_codes, columns={time: "any"})
    return adjust_for_effects(blocks, matrix, 1)


def _find_time_blocks(time: str, starts: np.ndarray, block: Block) -> np.ndarray:
    times, codes = group_by_time(block, time)
    return (starts.searchsorted(times, "right") - 1).take(codes)


def _estimate_leverage(clustering: Clustering) -> tuple[np.ndarray, np.ndarray | None]:
    """Return Σ U_g' P U_g, for the whitened rows U_g and the projection P on the effects.

    With a random sign for each cluster, the terms between clusters have mean zero. The signs of
    several probes form a Hadamard matrix, so that with few clusters those terms cancel exactly.
    In that case, also return U_g' P_gg e_g for each cluster.
    """
    model, rank = clustering.model, clustering.model.solution.rank
    limit = min(_PROBED_CLUSTERS / clustering.count * 8, 2 * clustering.count - 1, _MAX_PROBES)
    count = 1 << int(np.log2(max(min(limit, _MAX_PROBE_CELLS / (model.encoder.width * rank)), 1)))
    codes = np.arange(clustering.count)
    parity = np.bitwise_count(np.arange(count)[:, None] & codes) + (hash_to_uniform(codes) < 0.5)
    signs = 1.0 - 2 * (parity & 1)
    probe = partial(_make_probes, model.solution.whitener, clustering.find_codes, signs)
    table = model.fit_effects(probe, count * rank, clustering.columns)
    measure = partial(
        _sum_fitted_products, model.encoder, model.solution, clustering.find_codes, table, signs
    )
    total, corrections = model.scan_blocks(partial(ReduceAccumulator, measure), clustering.columns)
    return total / count, corrections / count if count >= clustering.count else None


def _make_probes(
    whitener: np.ndarray, find_codes: Callable[[Block], np.ndarray], signs: np.ndarray, block: Block
) -> np.ndarray:
    whitened = block.matrix.multiply(whitener.T)
    return (signs[:, None, find_codes(block)] * whitened).reshape(-1, block.size)


def _sum_fitted_products(
    encoder: EffectEncoder,
    solution: Solution,
    find_codes: Callable[[Block], np.ndarray],
    table: np.ndarray,
    signs: np.ndarray,
    block: Block,
) -> tuple[np.ndarray, np.ndarray]:
    (count, cluster_count), rank = signs.shape, solution.rank
    total, corrections = np.zeros((rank, rank)), np.zeros((cluster_count, rank))
    for batch in block.iter_batches((1 << 22) // (count * rank) + 1):
        scale = 1.0 if batch.total_weights is None else np.sqrt(batch.total_weights)
        fitted = multiply_table(table, *get_entries(encoder, batch), count * rank)
        fitted = fitted.reshape(count, rank, -1) * scale
        total += (fitted @ fitted.mT).sum(axis=0)
        if count >= cluster_count:
            codes, residuals = find_codes(batch), solution.compute_residuals(batch) * scale
            own = np.einsum("kji,ki->ij", fitted, signs[:, codes])
            np.add.at(corrections, codes, own * residuals[:, None])
    return total, corrections
