"""Degrees of freedom for CR2, of one contrast (Satterthwaite) or of several together (HTZ).

Let the columns of a_g be cluster g's influence on q orthonormal contrasts, adjusted for leverage,
and K_gh = a_g'(I - H)_gh a_h. Then df = q (q + 1) / Σ [tr(K_gh²) + (tr K_gh)²] over all pairs of
clusters. Between two clusters K_gh = -B_g B_h', where B_g = a_g' times g's whitened rows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import add
from typing import Any

import numpy as np

from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.engine.design_block import iter_batch_indices
from hatmatrix.inference.covariance import cluster_leverage
from hatmatrix.inference.covariance.cluster_leverage import ClusterEigensystem
from hatmatrix.inference.covariance.estimate import is_nonestimable
from hatmatrix.inference.df.satterthwaite import Satterthwaite
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.linear.solver import Solution
lazy from hatmatrix.inference.df.polynomial import UnitBatch

_MAX_WORK = 5e10
_MAX_CELLS = 1 << 24


class ClusterSatterthwaite(Satterthwaite):
    def __init__(self, model: LeastSquaresOperator, column: str) -> None:
        super().__init__(model)
        self._column = column

    def compute_df(self, contrast_sets: Sequence[np.ndarray]) -> list[np.ndarray]:
        solution = self.model.solution
        systems = cluster_leverage.compute_eigensystems(
            solution, cluster_leverage.read_clusters(self.model, self._column).rows
        )
        directions, results = cluster_leverage.find_single_cluster_directions(solution, systems), []
        for contrasts in contrast_sets:
            estimable = ~is_nonestimable(contrasts[:, 0], directions)
            results.append(df := np.full(len(contrasts), np.nan))
            df[estimable] = compute_cluster_df(solution, systems, contrasts[estimable])
        return results

    def read_units(self) -> Callable[..., Sequence[Any]]:
        clusters = cluster_leverage.read_clusters(self.model, self._column)
        systems = cluster_leverage.compute_eigensystems(self.model.solution, clusters.rows)
        self.max_leverage = get_max_leverage(systems)
        self.unit_count = len(clusters.response_sums.keys)
        return partial(self._sum_over_units, clusters, systems)

    def _sum_over_units(
        self,
        clusters: cluster_leverage.Clusters,
        systems: Sequence[ClusterEigensystem],
        measure: Callable[..., Any],
    ) -> Sequence[Any]:
        accumulator, sums = ReduceAccumulator(measure, add), clusters.response_sums
        for batch, complement in systems:
            rows, copies = batch.multiply(self.model.solution.whitener), np.ones(len(complement))
            row_counts = sums.scalar_sums[sums.keys.searchsorted(batch.keys)]
            accumulator.update(UnitBatch(rows, complement, copies, row_counts))
        return accumulator.finish()


def get_max_leverage(systems: Sequence[ClusterEigensystem]) -> float:
    return max(float(np.abs(1 - system.complement).max()) for system in systems)


def is_exact(set_count: int, q: int, p: int, clusters: int) -> bool:
    """Return whether summing all pairs is within the limits. If not, df is a lower bound."""
    work = (
        set_count
        * clusters
        * q
        * q
        * p
        * (clusters if _should_enumerate_pairs(q, p, clusters) else p)
    )
    return work <= _MAX_WORK and _count_cells(q, p, clusters) <= _MAX_CELLS


def _should_enumerate_pairs(q: int, p: int, clusters: int) -> bool:
    """Return whether to sum the pairs directly, rather than from the moments of B."""
    return clusters <= p or (q * p) ** 2 > _MAX_CELLS


def _count_cells(q: int, p: int, clusters: int) -> int:
    return max(q * p * (clusters if _should_enumerate_pairs(q, p, clusters) else q * p), 1)


def compute_cluster_df(
    solution: Solution, systems: Sequence[ClusterEigensystem], contrasts: np.ndarray
) -> np.ndarray:
    """Return the df of each set of whitened contrasts, given as shape (sets, q, rank)."""
    set_count, q, p = contrasts.shape
    clusters = sum(len(system.complement) for system in systems)
    exact, enumerate_pairs = (
        is_exact(set_count, q, p, clusters),
        _should_enumerate_pairs(q, p, clusters),
    )
    step = max(_MAX_CELLS // _count_cells(q, p, clusters), 1) if exact else max(set_count, 1)
    total = np.empty(set_count)
    for first in range(0, set_count, step):
        subset = contrasts[first : first + step]
        total[first : first + step] = _sum_terms(solution, systems, subset, exact, enumerate_pairs)
    return np.clip(q * (q + 1) / total, 1, None)


def _sum_terms(
    solution: Solution,
    systems: Sequence[ClusterEigensystem],
    contrasts: np.ndarray,
    exact: bool,
    enumerate_pairs: bool,
) -> np.ndarray:
    set_count, q, p = contrasts.shape
    directions = solution.whitener @ contrasts.reshape(-1, p).T
    total, isolated = np.zeros(set_count), []
    moments = np.zeros((set_count, q * p, q * p) if exact and not enumerate_pairs else 0)
    width = set_count * q * (p if exact else q)
    for batch, complement in (part for system in systems for part in system.iter_batches(width)):
        influence = (batch.multiply(directions) * np.isfinite(complement)[..., None]).mT
        adjusted = influence / np.sqrt(complement)[:, None]
        diagonal = _compute_gram_matrices(influence, set_count)
        total += _sum_trace_products(
            diagonal, diagonal if exact else _compute_gram_matrices(adjusted, set_count)
        )
        if not exact:
            continue
        cross_terms = (adjusted @ batch.multiply(solution.whitener)).reshape(-1, set_count, q, p)
        # Moments include each pair with itself. At high leverage, subtracting it loses digits.
        is_isolated = (complement.min(axis=1) < 0.01) | enumerate_pairs
        isolated.append(cross_terms[is_isolated])
        if not enumerate_pairs:
            cross_terms[is_isolated] = 0.0
            moments += _compute_moments(cross_terms)
            total -= _sum_trace_products(*[cross_terms @ cross_terms.mT] * 2)
    if not exact:
        return total
    cross_terms = np.concatenate(isolated)
    if not enumerate_pairs:
        first, second = (
            m.reshape(-1, q, p, q, p)
            for m in (moments, moments + 2 * _compute_moments(cross_terms))
        )
        total += np.einsum("jsitk,jsitk->j", first, second + second.swapaxes(1, 3))
    return total + [_sum_pair_terms(cross_terms[:, k]) for k in range(set_count)]


def _compute_gram_matrices(influence: np.ndarray, set_count: int) -> np.ndarray:
    by_set = influence.reshape(len(influence), set_count, -1, influence.shape[2])
    return by_set @ by_set.mT


def _sum_trace_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Sum tr(AB) + tr A tr B over the clusters, for shapes (clusters, sets, q, q)."""
    return np.einsum("gjst,gjts->j", first, second) + np.einsum("gjss,gjtt->j", first, second)


def _compute_moments(cross_terms: np.ndarray) -> np.ndarray:
    clusters, set_count, q, p = cross_terms.shape
    flat = cross_terms.reshape(clusters, set_count, q * p).swapaxes(0, 1)
    return flat.mT @ flat


def _sum_pair_terms(cross_terms: np.ndarray) -> float:
    """Sum the terms of all pairs of different clusters, given B as shape (clusters, q, rank)."""
    clusters, q, p = cross_terms.shape
    flat, total = cross_terms.reshape(-1, p), 0.0
    for indices in iter_batch_indices(clusters, clusters * q * q):
        blocks = (cross_terms[indices].reshape(-1, p) @ flat.T).reshape(
            len(indices), q, clusters, q
        )
        blocks[np.arange(len(indices)), :, indices] = 0.0
        total += _sum_trace_products(*[blocks.swapaxes(1, 2)] * 2).sum()
    return total
