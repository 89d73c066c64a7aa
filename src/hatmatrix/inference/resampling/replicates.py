"""Refit to many resamples at once. A resample is a multiplier for each unit: a row or a cluster.

Everything is in whitened coordinates, and a draw is the deviation from the estimates.
"""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.engine import driver
from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import iter_batch_indices
from hatmatrix.inference.covariance.cluster_compression import (
    ClusterRows,
    iter_cluster_batches,
    make_cluster_rows,
)
from hatmatrix.inference.covariance.estimate import is_nonestimable
from hatmatrix.inference.covariance.groups import combine_keys, group_sorted_keys
from hatmatrix.inference.resampling.multipliers import Multipliers
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.linear.solver import Solution

type Measure = Callable[[ClusterRows], Any]
type UnitReducer = Callable[[Measure], Any]
"""Sums a measure, an array or a list, over batches of complete units."""

_MAX_CELLS = 1 << 24
_ROWS_PER_PARTITION = 8_192
# A resample with less than this fraction of the information in a direction has none.
_MIN_INFORMATION = 1e-9


def make_row_reducer(
    model: LeastSquaresOperator, compute_residuals: Callable[[Block], np.ndarray] | None = None
) -> UnitReducer:
    """Make a unit of each copy of a row. `compute_residuals` replaces the residuals."""

    def sum_measure(measure: Measure) -> Any:
        measure_block = partial(_measure_rows, model.solution, compute_residuals, measure)
        return model.scan_blocks(partial(ReduceAccumulator, measure_block, add))[0]

    return sum_measure


def _measure_rows(
    solution: Solution,
    compute_residuals: Callable[[Block], np.ndarray] | None,
    measure: Measure,
    block: Block,
) -> tuple[Any]:
    rows = make_cluster_rows(solution, block.row_indices, block, block.weights)
    if compute_residuals is not None:
        rows = rows._replace(residuals=compute_residuals(block))
    if block.counts is None:
        return (measure(rows),)
    return (reduce(add, map(measure, _expand_counts(rows, block.counts))),)


def _expand_counts(rows: ClusterRows, counts: np.ndarray) -> Iterator[ClusterRows]:
    ends = np.cumsum(counts.astype(np.int64))
    for copies in iter_batch_indices(int(ends[-1]), len(rows.matrix.dense) + 1):
        sources = ends.searchsorted(copies, "right")
        yield rows.take(sources)._replace(
            keys=combine_keys(rows.keys[sources], ends[sources] - copies)
        )


def make_cluster_reducer(rows: ClusterRows) -> UnitReducer:
    groups = group_sorted_keys(rows.keys)
    count = min(-(-len(rows.keys) // _ROWS_PER_PARTITION), len(groups.keys), 32)

    def iter_partition(index: int) -> Iterator[ClusterRows]:
        yield rows.take(np.flatnonzero(groups.codes % count == index))

    def sum_measure(measure: Measure) -> Any:
        partitions = [partial(iter_partition, index) for index in range(count)]
        accumulator = partial(ReduceAccumulator, lambda batch: (measure(batch),), add)
        return driver.fold_partitions(partitions, accumulator)[0]

    return sum_measure


class Draws(NamedTuple):
    """The results of B draws.

    Attributes
    ----------
    deviations : ndarray of shape (B, rank)
    undetermined : ndarray of shape (B, rank)
        Masks the coefficients that a resample does not determine.
    null_projection_sum : ndarray of shape (rank, rank)
        The sum over draws of the projection on the directions that they do not determine.
    variances : ndarray of shape (B, rank) or None
        Of each coefficient by the draw's own HC0 or CR0 sandwich, relative to `unscaled_se`².
    """

    deviations: np.ndarray
    undetermined: np.ndarray
    null_projection_sum: np.ndarray
    variances: np.ndarray | None


def run_pairs_bootstrap(
    solution: Solution, units: UnitReducer, multipliers: Multipliers, count: int, studentize: bool
) -> Draws:
    """Refit with each unit counted as often as its multiplier says."""
    rank, whitener = solution.rank, solution.whitener
    deviations, undetermined = np.empty((count, rank)), np.zeros((count, rank), bool)
    null_sum, variances = np.zeros((rank, rank)), np.empty((count, rank))
    for draws in _split_draws(count, (rank + 1) ** 2):
        lower = units(partial(_sum_cross_products, multipliers, draws))
        products = whitener.T @ (np.tril(lower) + np.tril(lower, -1).mT)[:, 1:]
        information, vectors = np.linalg.eigh(products[..., 1:] @ whitener)
        is_null = information < _MIN_INFORMATION
        inverse = vectors / np.where(is_null, np.inf, information)[:, None] @ vectors.mT
        deviations[draws] = (inverse @ products[..., :1])[..., 0]
        for draw in np.flatnonzero(is_null.any(axis=1)):
            null_vectors = vectors[draw][:, is_null[draw]]
            undetermined[draws[draw]] = is_nonestimable(solution.correlation_factor, null_vectors.T)
            null_sum += null_vectors @ null_vectors.T
        if studentize:
            breads = inverse @ solution.correlation_factor.T
            variances[draws] = units(
                partial(
                    _sum_squared_influence,
                    whitener,
                    multipliers,
                    draws,
                    deviations[draws],
                    breads,
                    True,
                )
            )
    return Draws(deviations, undetermined, null_sum, variances if studentize else None)


def run_multiplier_bootstrap(
    solution: Solution, units: UnitReducer, multipliers: Multipliers, count: int, studentize: bool
) -> Draws:
    """Refit to the fitted values plus each unit's residuals times its multiplier."""
    whitener, draws = solution.whitener, range(count)
    deviations = units(partial(_sum_scores, multipliers, draws)).T @ whitener
    variances = None
    if studentize:
        breads = solution.correlation_factor.T
        variances = units(
            partial(_sum_squared_influence, whitener, multipliers, draws, deviations, breads, False)
        )
    return Draws(
        deviations, np.zeros(deviations.shape, bool), np.zeros((solution.rank,) * 2), variances
    )


def compute_observed_variances(solution: Solution, units: UnitReducer) -> np.ndarray:
    """Return what `Draws.variances` would be for the observed data."""
    settings = range(1), np.zeros((1, solution.rank)), solution.correlation_factor.T, False
    measure = partial(_sum_squared_influence, solution.whitener, _make_unit_multipliers, *settings)
    return units(measure)[0]


def _make_unit_multipliers(keys: np.ndarray, draws: range) -> np.ndarray:
    return np.ones((len(keys), len(draws)))


def _split_draws(count: int, cells_per_draw: int) -> list[range]:
    step = max(_MAX_CELLS // cells_per_draw // 4, 1) * 4
    return [range(first, min(first + step, count)) for first in range(0, count, step)]


def _sum_cross_products(multipliers: Multipliers, draws: range, rows: ClusterRows) -> np.ndarray:
    """Return the lower triangle of each draw's cross-products of [residuals, rows]."""
    matrix = rows.matrix
    lower = np.zeros((len(draws), matrix.width + 1, matrix.width + 1))
    if matrix.sparse_width:
        for indices in iter_batch_indices(matrix.size, len(draws), 1 << 22):
            part, weights = matrix.take(indices), multipliers(rows.keys[indices], draws).T
            for total, values in zip(lower, np.ascontiguousarray(weights), strict=True):
                part.add_cross_products(
                    total, values, rows.residuals[None, indices[0] : indices[-1] + 1]
                )
        return lower
    first, second = np.tril_indices(matrix.width + 1)
    packed = np.zeros((len(first), len(draws)))
    for indices in iter_batch_indices(matrix.size, len(draws), max(1 << 17, 4 * packed.size // 3)):
        dense = np.vstack([rows.residuals[indices], matrix.dense[:, indices[0] : indices[-1] + 1]])
        packed += (dense[first] * dense[second]) @ multipliers(rows.keys[indices], draws)
    lower[:, first, second] = packed.T
    return lower


def _sum_scores(multipliers: Multipliers, draws: range, rows: ClusterRows) -> np.ndarray:
    total = np.zeros((rows.matrix.width, len(draws)))
    for indices in iter_batch_indices(len(rows.keys), len(draws), max(1 << 17, 2 * total.size)):
        keys, part, residuals = rows.take(indices)
        values = part.values * residuals if part.sparse_width else part.values
        scores = part._replace(dense=part.dense * residuals, values=values)
        total += scores.multiply_transposed(multipliers(keys, draws))
    return total


def _sum_squared_influence(
    whitener: np.ndarray,
    multipliers: Multipliers,
    draws: range,
    deviations: np.ndarray,
    breads: np.ndarray,
    are_counts: bool,
    rows: ClusterRows,
) -> np.ndarray:
    """Use each draw's own residuals. If `are_counts`, the multipliers repeat units."""
    total = np.zeros(deviations.shape)
    for batch in iter_cluster_batches(rows):
        for indices in iter_batch_indices(len(batch.keys), deviations.size, 1 << 18):
            part = batch.take(indices)
            whitened, values = part.multiply(whitener), multipliers(part.keys, draws)
            residuals = part.residuals[:, None] * (1.0 if are_counts else values[..., None])
            residuals = residuals - deviations @ whitened.mT
            scores = residuals * whitened if whitened.shape[1] == 1 else residuals @ whitened
            squares = scores.swapaxes(0, 1) @ breads
            squares *= squares
            total += (values.T[:, None] @ squares)[:, 0] if are_counts else squares.sum(axis=1)
    return total
