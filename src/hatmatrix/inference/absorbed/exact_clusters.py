"""CR2 and CR3 as in the fit with dummies, without forming them.

Effects that are nested in the clusters are projected out first, which changes neither estimator
(Pustejovsky and Tipton, 2018, theorem 2). The others join the regressors in each H_gg.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import numpy as np

from hatmatrix.engine.accumulators import MappedAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock, iter_batch_indices
from hatmatrix.engine.kernels import effect_tables
from hatmatrix.inference.absorbed.clustering import Clustering
from hatmatrix.inference.covariance import cluster_leverage
from hatmatrix.inference.covariance.cluster_compression import (
    ClusterBatch,
    ClusterRows,
    CompressionAccumulator,
)
from hatmatrix.inference.covariance.estimate import is_nonestimable
from hatmatrix.inference.covariance.groups import group_sorted_keys
from hatmatrix.inference.df.cluster import compute_cluster_df
from hatmatrix.linear.absorption.encoding import EffectEncoder
from hatmatrix.linear.absorption.leverage import compute_inverse_root
from hatmatrix.linear.absorption.transform import get_entries
from hatmatrix.linear.solver import Solution

MAX_CLUSTERS, MAX_CROSSED_EFFECTS = 5_000, 1_000
_MAX_ROWS, _MAX_CLUSTERS_OF_ANY_SIZE, _MAX_WORK = 200_000, 500, 3e8


def can_be_exact(clustering: Clustering) -> bool:
    model, count, crossed = clustering.model, clustering.count, clustering.crossed_count
    rows = model.totals.row_count
    slot_count = sum(slot.factor != clustering.nested_factor for slot in model.encoder.slots)
    width = model.solution.rank + min(crossed, slot_count * rows / count)
    return (
        count <= (MAX_CLUSTERS if rows <= _MAX_ROWS else _MAX_CLUSTERS_OF_ANY_SIZE)
        and crossed <= MAX_CROSSED_EFFECTS
        and count * width**2 * min(width, rows / count) <= _MAX_WORK
    )


class ExactClusters:
    """The clusters' eigensystems in the whitened regressors and the crossed effects.

    `whitener`, `gram_inverse` and `rank` describe those columns as a `Solution` would.
    """

    def __init__(self, clustering: Clustering) -> None:
        model = clustering.model
        self._slope_count = p = model.solution.rank
        measure = partial(_make_rows, model.encoder, model.solution, clustering.find_codes)
        rows = model.scan_blocks(
            partial(MappedAccumulator, measure, CompressionAccumulator), clustering.columns
        )
        rows, nested = _separate_nested(rows, clustering)
        batches, size = (
            list(_iter_batches(rows, nested, clustering.count)),
            p + clustering.crossed_count,
        )
        gram = np.zeros(size * size)
        for batch in batches:
            cells = batch.columns[:, :, None] * size + batch.columns[:, None]
            gram += np.bincount(cells.ravel(), (batch.rows.mT @ batch.rows).ravel(), len(gram))
        norms = np.bincount(rows.matrix.index.ravel(), rows.matrix.values.ravel() ** 2, size - p)
        root = compute_inverse_root(gram.reshape(size, size)[p:, p:], norms)
        self.rank = p + root.shape[1]
        self.whitener = np.eye(size, self.rank)
        self.whitener[p:, p:] = root
        self.gram_inverse = self.whitener @ self.whitener.T
        self._solution = cast(Solution, self)
        self.systems = cluster_leverage.decompose_batches(self._solution, batches)
        self._directions = cluster_leverage.find_single_cluster_directions(
            self._solution, self.systems
        )

    @property
    def nonestimable_directions(self) -> np.ndarray:
        """In the whitened regressors, without those that rounding explains."""
        directions = self._directions[:, : self._slope_count]
        return directions[np.vecdot(directions, directions) > 1e-10]

    def compute_covariance(self, power: float) -> np.ndarray:
        scores = self._compute_scores(np.eye(self._slope_count, self.rank), power)
        return scores.T @ scores

    def compute_df(self, contrasts: np.ndarray) -> np.ndarray:
        """Return the df of each set of whitened contrasts of the slopes: shape (sets, q, rank)."""
        padding = (0, 0), (0, 0), (0, self.rank - contrasts.shape[2])
        return compute_cluster_df(self._solution, self.systems, np.pad(contrasts, padding))

    def compute_mean_statistics(
        self, rows: DesignBlock, power: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the variance and the CR2 df for whitened rows, if no effect is nested."""
        contrasts = rows.multiply(self.whitener.T).T
        lengths = np.linalg.norm(contrasts, axis=1)
        contrasts /= lengths[:, None]
        variances = (self._compute_scores(contrasts, power) ** 2).sum(axis=0) * lengths**2
        variances[is_nonestimable(contrasts, self._directions)] = np.nan
        return variances, self.compute_df(contrasts[:, None])

    def _compute_scores(self, contrasts: np.ndarray, power: float) -> np.ndarray:
        directions = self.whitener @ contrasts.T
        return np.concatenate(
            [
                np.vecmat(batch.residuals / complement**power, batch.multiply(directions))
                for batch, complement in self.systems
            ]
        )


def _make_rows(
    encoder: EffectEncoder, solution: Solution, find_codes: Any, block: Block
) -> ClusterRows:
    index, values = get_entries(encoder, block)
    scale = np.ones(block.size) if block.total_weights is None else np.sqrt(block.total_weights)
    values = (values if len(values) else np.ones(index.shape)) * scale
    matrix = DesignBlock(
        block.matrix.multiply(solution.whitener.T) * scale, index, values, encoder.width
    )
    return ClusterRows(
        find_codes(block).astype(np.int64), matrix, solution.compute_residuals(block) * scale
    )


def _separate_nested(
    rows: ClusterRows, clustering: Clustering
) -> tuple[ClusterRows, tuple[Any, Any]]:
    """Sort by cluster and nested level, and split off the nested factor's values and codes."""
    encoder, factor = clustering.model.encoder, clustering.nested_factor
    is_nested = np.array([slot.factor == factor for slot in encoder.slots])
    codes = rows.matrix.index[is_nested.argmax()] * is_nested.any()
    order = np.argsort(rows.keys * encoder.width + codes, kind="stable")
    rows = rows.take(order)
    dense, index, values, _ = rows.matrix
    crossed = index[~is_nested].astype(np.int64)
    if factor is not None:
        crossed -= encoder.widths[factor] * (crossed > encoder.get_slots(factor)[0].offset)
    matrix = DesignBlock(dense, crossed, values[~is_nested], clustering.crossed_count)
    return rows._replace(matrix=matrix), (values[is_nested], codes[order].astype(np.int64))


def _iter_batches(rows: ClusterRows, nested: tuple[Any, Any], count: int) -> Iterator[ClusterBatch]:
    """Yield each cluster in its own nonzero columns, with no more rows than columns."""
    (dense, index, values, width), p = rows.matrix, len(rows.matrix.dense)
    owners = columns = ranks = np.empty(0, np.int64)
    if width:
        pairs = group_sorted_keys((rows.keys * width + index).ravel())
        owners, columns = np.divmod(pairs.keys, width)
        ranks = p + np.arange(len(owners)) - owners.searchsorted(owners)
        index = ranks[pairs.codes].reshape(index.shape)
    bounds = rows.keys.searchsorted(np.arange(count + 1))
    widths = p + np.bincount(owners, minlength=count)
    heights = np.maximum(np.minimum(np.diff(bounds), widths), 1)
    buckets = np.ceil(2 * np.log2(heights)) * 100 + np.ceil(np.log2(np.maximum(widths, 1)))
    arrays = np.vstack([dense, rows.residuals]), index, values, *nested
    for bucket in np.unique(buckets):
        members = np.flatnonzero(buckets == bucket)
        height, width = int(heights[members].max()), int(widths[members].max())
        for clusters in (
            members[k] for k in iter_batch_indices(len(members), width * width, 1 << 18)
        ):
            out = np.zeros((len(clusters), height, width + 1))
            effect_tables.reduce_cluster_grams(*arrays, bounds[clusters], bounds[clusters + 1], out)
            used = max(int(out.any(axis=(0, 2)).sum()), 1)
            own = np.zeros((len(clusters), width), np.intp)
            own[:, :p], is_member = np.arange(p), np.isin(owners, clusters)
            own[clusters.searchsorted(owners[is_member]), ranks[is_member]] = p + columns[is_member]
            yield ClusterBatch(clusters, own, out[:, :used, :-1], out[:, :used, -1])
