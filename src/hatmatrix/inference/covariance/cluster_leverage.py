"""Each cluster's block H_gg of the hat matrix, and leave-one-cluster-out residuals."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.engine import driver
from hatmatrix.engine.accumulators import CompositeAccumulator, MappedAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock, iter_batch_indices
from hatmatrix.errors import format_count, quote
from hatmatrix.inference.covariance.cluster_compression import (
    ClusterBatch,
    ClusterRows,
    CompressionAccumulator,
    iter_cluster_batches,
    make_cluster_rows,
)
from hatmatrix.inference.covariance.groups import (
    Groups,
    GroupSumAccumulator,
    GroupSums,
    choose_score_scale,
    group_by_cluster,
    require_multiple_groups,
    sum_by_group,
)
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.linear.solver import Solution
from hatmatrix.records import Record

_MIN_PARALLEL_CELLS = 1 << 14
# An eigenvalue of H_gg above this is 1 up to rounding: the cluster alone determines that direction.
_MAX_LEVERAGE = 1 - 1e-8


class ClusterHoldout(NamedTuple):
    """The out-of-sample RMSE when whole clusters are held out.

    Attributes
    ----------
    method : str
        For the summary, in place of "leave-one-out RMSE".
    compute_residuals : callable or None
        Maps a working block with the cluster column to each row's held-out residual (NaN if it has
        none) and cluster index. None in a fit loaded without its rows.
    """

    cv_rmse: float
    constant_cv_rmse: float
    method: str
    compute_residuals: Callable[[Block], tuple[np.ndarray, np.ndarray]] | None = None

    def to_record(self) -> dict[str, Any]:
        rmse = {"cv_rmse": self.cv_rmse, "constant_cv_rmse": self.constant_cv_rmse}
        return {**rmse, "method": self.method}

    @classmethod
    def from_record(cls, record: Record) -> ClusterHoldout:
        rmse = record.get("cv_rmse", float), record.get("constant_cv_rmse", float)
        return cls(*rmse, record.get("method", str))


class ClusterEigensystem(NamedTuple):
    """Clusters whose rows are rotated to make their block of the hat matrix diagonal.

    Attributes
    ----------
    complement : ndarray of shape (b, r)
        1 - h, or infinity for h = 1, so that division drops the row as a generalized inverse would.
    """

    batch: ClusterBatch
    complement: np.ndarray

    def iter_batches(self, width: int) -> Iterator[ClusterEigensystem]:
        """Yield batches that stay small when multiplied by `width` directions."""
        for indices in iter_batch_indices(len(self.complement), self.batch.rows.shape[2] * width):
            yield ClusterEigensystem(self.batch.take(indices), self.complement[indices])


class Clusters(NamedTuple):
    """The clusters of one column.

    Attributes
    ----------
    response_sums : GroupSums
        Weighted powers 0, 1 and 2 of the centred response; the scalar sums count the rows.
    """

    name: str
    group_rows: Callable[[Block], Groups]
    rows: ClusterRows
    response_sums: GroupSums


def read_clusters(model: LeastSquaresOperator, name: str, stable: bool = False) -> Clusters:
    group_rows = partial(group_by_cluster, name=name, stable=stable)
    accumulators = partial(
        CompositeAccumulator,
        partial(MappedAccumulator, partial(_make_rows, model.solution), CompressionAccumulator),
        partial(
            MappedAccumulator, partial(_sum_response_powers, model.totals.mean), GroupSumAccumulator
        ),
    )
    rows, response = model.scan_blocks(
        partial(MappedAccumulator, partial(_group_block, group_rows), accumulators), {name: "label"}
    )
    require_multiple_groups(name, len(response.keys))
    return Clusters(name, group_rows, rows, response.sort_by_key())


def _group_block(group_rows: Callable[[Block], Groups], block: Block) -> tuple[Block, Groups]:
    return block, group_rows(block)


def _make_rows(solution: Solution, grouped_block: tuple[Block, Groups]) -> ClusterRows:
    block, groups = grouped_block
    return make_cluster_rows(solution, groups.row_keys, block, block.total_weights)


def _sum_response_powers(mean: float, grouped_block: tuple[Block, Groups]) -> GroupSums:
    block, groups = grouped_block
    ones, deviation = np.ones(block.size), block.response - mean
    weights = ones if block.total_weights is None else block.total_weights
    powers = DesignBlock(np.array([ones, deviation, deviation**2]))
    return sum_by_group(groups, powers, weights, ones)


def compute_eigensystems(
    solution: Solution,
    rows: ClusterRows,
    diagonalize: bool = True,
    max_leverage: float = _MAX_LEVERAGE,
) -> list[ClusterEigensystem]:
    """Unless `diagonalize`, the result serves only for leave-one-cluster-out residuals."""
    return decompose_batches(solution, list(iter_cluster_batches(rows)), diagonalize, max_leverage)


def decompose_batches(
    solution: Solution,
    batches: Sequence[ClusterBatch],
    diagonalize: bool = True,
    max_leverage: float = _MAX_LEVERAGE,
) -> list[ClusterEigensystem]:
    compute = partial(_compute_eigensystem, solution, diagonalize, max_leverage)
    if sum(batch.rows.size for batch in batches) < _MIN_PARALLEL_CELLS:
        return list(map(compute, batches))
    return driver.parallel_map(compute, batches)


def _compute_eigensystem(
    solution: Solution, diagonalize: bool, max_leverage: float, batch: ClusterBatch
) -> ClusterEigensystem:
    inverse = solution.gram_inverse[batch.columns[:, :, None], batch.columns[:, None, :]]
    hat = batch.rows @ inverse @ batch.rows.mT
    if diagonalize or np.trace(hat, axis1=1, axis2=2).max() > 0.9:
        leverage, eigenvectors = np.linalg.eigh(hat)
        complement = np.where(leverage < max_leverage, 1 - leverage, np.inf)
        residuals = np.vecmat(batch.residuals, eigenvectors)
        return ClusterEigensystem(
            batch._replace(rows=eigenvectors.mT @ batch.rows, residuals=residuals), complement
        )
    # No eigenvalue is near 1, so a solve gives the held-out residuals in a fifth of the time.
    residuals = np.linalg.solve(np.eye(hat.shape[1]) - hat, batch.residuals[..., None])[..., 0]
    return ClusterEigensystem(batch._replace(residuals=residuals), np.ones(residuals.shape))


def find_single_cluster_directions(
    solution: Solution, systems: Sequence[ClusterEigensystem]
) -> np.ndarray:
    """Return the whitened directions that one cluster alone determines."""
    directions = [np.empty((0, solution.rank))]
    for batch, complement in systems:
        columns = np.broadcast_to(batch.columns, (len(complement), batch.columns.shape[1]))
        for cluster, row in zip(*np.nonzero(np.isinf(complement)), strict=True):
            directions.append(batch.rows[cluster, row, None] @ solution.whitener[columns[cluster]])
    return np.concatenate(directions)


def compute_adjusted_scores(
    solution: Solution, systems: Sequence[ClusterEigensystem], power: float
) -> GroupSums:
    """Return each cluster's score from its residuals times (I - H) to the power -`power`.

    The scalar sum is their sum of squares, or NaN if the cluster alone determines a direction.
    """
    d, scores = len(solution.basis.centre), GroupSumAccumulator()
    sparse_width = solution.basis.width - d
    for batch, complement in systems:
        residuals = batch.residuals / complement**power
        local_scores = (residuals[:, None] @ batch.rows)[:, 0].T
        index = np.maximum(batch.columns[:, d:] - d, 0).T
        matrix = DesignBlock(local_scores[:d], index, local_scores[d:], sparse_width)
        squares = np.where(
            np.isinf(complement).any(axis=1), np.nan, np.vecdot(residuals, residuals)
        )
        groups = Groups(batch.keys, np.arange(len(complement)))
        scores.update(sum_by_group(groups, matrix, np.ones(len(complement)), squares))
    return scores.finish().sort_by_key()


def compute_adjusted_meat(
    solution: Solution, systems: Sequence[ClusterEigensystem], power: float
) -> np.ndarray:
    """Return the whitened cross-products of `compute_adjusted_scores`."""
    scale = choose_score_scale(sum(float((batch.residuals**2).sum()) for batch, _ in systems))
    meat = compute_adjusted_scores(solution, systems, power).divide(scale).compute_cross_products()
    return solution.whitener.T @ meat @ solution.whitener * scale**2


def compute_holdout(model: LeastSquaresOperator, name: str) -> ClusterHoldout | None:
    with model.layout.configure_execution():
        clusters = read_clusters(model, name)
        return summarize_holdout(
            model, clusters, compute_eigensystems(model.solution, clusters.rows, diagonalize=False)
        )


def summarize_holdout(
    model: LeastSquaresOperator, clusters: Clusters, systems: Sequence[ClusterEigensystem]
) -> ClusterHoldout | None:
    """Return the RMSE on new clusters, or None if most have their own terms in the model."""
    scores = compute_adjusted_scores(model.solution, systems, 1)
    is_predictable = np.isfinite(scores.scalar_sums)
    if 2 * is_predictable.sum() <= len(is_predictable):
        return None
    weights, first, second = clusters.response_sums.dense
    shift = first / (model.totals.total_weight - weights)
    null_press = (second + 2 * shift * first + weights * shift**2)[is_predictable].sum()
    method = f"RMSE with each {quote(clusters.name)} left out in turn"
    if not is_predictable.all():
        omitted = format_count(int((~is_predictable).sum()), "cluster")
        method += f", without {omitted} that the others cannot predict"
    return ClusterHoldout(
        math.sqrt(scores.scalar_sums[is_predictable].sum() / weights[is_predictable].sum()),
        math.sqrt(null_press / weights[is_predictable].sum()),
        method,
        partial(_compute_holdout_residuals, model.solution, clusters.group_rows, scores),
    )


def _compute_holdout_residuals(
    solution: Solution, group_rows: Callable[[Block], Groups], scores: GroupSums, block: Block
) -> tuple[np.ndarray, np.ndarray]:
    keys = group_rows(block).row_keys
    cluster = np.minimum(scores.keys.searchsorted(keys), len(scores.keys) - 1)
    residuals = solution.compute_residuals(block)
    d = len(scores.dense)
    for rows in iter_batch_indices(block.size, block.matrix.width):
        influence = block.matrix.take(rows).multiply(solution.gram_inverse)
        residuals[rows] += np.einsum("ij,ij->j", influence[:d], scores.dense[:, cluster[rows]])
        if scores.sparse is not None:
            residuals[rows] += (scores.sparse[cluster[rows]] * influence[d:].T).sum(axis=1)
    return np.where(np.isfinite(scores.scalar_sums[cluster]), residuals, np.nan), cluster
