"""Replace each cluster's rows by a square root of their cross-products.

Cluster-robust estimators depend on the cross-products only, so a cluster of a million rows costs
no more than one with as many rows as there are columns.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.inference.covariance.groups import (
    Groups,
    combine_keys,
    group_keys,
    group_sorted_keys,
)
from hatmatrix.linear.solver import Solution

_BATCH_CELLS = 1 << 20
# Up to this many values, padding costs less than a batch for each size of group.
_MAX_PADDED_CELLS = 1 << 15


class ClusterRows(NamedTuple):
    """Working rows and their residuals, times the square root of their total weight."""

    keys: np.ndarray
    matrix: DesignBlock
    residuals: np.ndarray

    def take(self, rows: np.ndarray) -> ClusterRows:
        return ClusterRows(self.keys[rows], self.matrix.take(rows), self.residuals[rows])


def make_cluster_rows(
    solution: Solution, keys: np.ndarray, block: Block, weights: np.ndarray | None
) -> ClusterRows:
    matrix, residuals = block.matrix, solution.compute_residuals(block)
    if weights is None:
        return ClusterRows(keys, matrix, residuals)
    scale = np.sqrt(weights)
    values = matrix.values * scale if matrix.sparse_width else matrix.values
    return ClusterRows(
        keys, matrix._replace(dense=matrix.dense * scale, values=values), residuals * scale
    )


class CompressionAccumulator:
    """Accumulates `ClusterRows`, compressing rows that have the same key and factor levels."""

    def __init__(self) -> None:
        self._parts: list[ClusterRows] = []

    def update(self, rows: ClusterRows) -> None:
        self._add(_compress_rows(rows))

    def merge(self, other: Self) -> None:
        for part in other._parts:
            self._add(part)

    def finish(self) -> ClusterRows:
        return (
            self._parts[0]
            if len(self._parts) == 1
            else _compress_rows(_concatenate_rows(self._parts))
        )

    def _add(self, rows: ClusterRows) -> None:
        self._parts.append(rows)
        first, *rest = (part.matrix.dense.size + len(part.keys) for part in self._parts)
        if first + sum(rest) > max(4 * _BATCH_CELLS, 3 * first):
            self._parts = [self.finish()]


def _compress_rows(rows: ClusterRows) -> ClusterRows:
    matrix, cell_keys = rows.matrix, rows.keys
    for index in matrix.index:
        cell_keys = combine_keys(cell_keys, index)
    d, width = len(matrix.dense), len(matrix.dense) + len(matrix.index) + 1
    groups = group_keys(cell_keys)
    compressed_size = np.minimum(np.bincount(groups.codes), width).sum()
    if 2 * compressed_size > matrix.size or matrix.size * (d + 1) <= _MAX_PADDED_CELLS // 8:
        return rows
    parts = []
    for members, is_row in _iter_padded_groups(groups, width):
        if members.shape[1] <= width:
            parts.append(rows.take(members[is_row]))
            continue
        selected = matrix.take(members.ravel())
        entries = np.vstack([selected.dense, *selected.values, rows.residuals[members.ravel()]])
        entries = entries.reshape(width, *members.shape)
        entries *= is_row
        roots = _compute_square_roots(entries.transpose(1, 0, 2) @ entries.transpose(1, 2, 0))
        columns = np.ascontiguousarray(roots.reshape(-1, width).T)
        first = np.repeat(members[:, 0], width)
        compressed = matrix.with_dense(columns[:d])
        if matrix.sparse_width:
            compressed = compressed._replace(
                index=matrix.index.take(first, 1), values=columns[d:-1]
            )
        parts.append(ClusterRows(rows.keys[first], compressed, columns[-1]))
    return _concatenate_rows(parts)


def _concatenate_rows(parts: Sequence[ClusterRows]) -> ClusterRows:
    dense, index, values = (np.concatenate([p.matrix[k] for p in parts], axis=1) for k in range(3))
    matrix = parts[0].matrix._replace(dense=dense, index=index, values=values)
    residuals = np.concatenate([part.residuals for part in parts])
    return ClusterRows(np.concatenate([part.keys for part in parts]), matrix, residuals)


def _iter_padded_groups(
    groups: Groups, width: int, extra_width: int = 0
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield row indices of similar-sized groups, shape (groups, size), and a mask of non-padding.

    A batch has about `_BATCH_CELLS` values if a row has `width + extra_width * size`.
    """
    sizes = np.bincount(groups.codes)
    # NumPy sorts 16-bit numbers in linear time.
    digits = [
        (groups.codes >> bit).astype(np.uint16) for bit in range(0, len(sizes).bit_length(), 16)
    ]
    order = np.lexsort(digits)
    starts = np.cumsum(sizes) - sizes
    granularity = 1 << np.maximum(np.log2(sizes).astype(int) - 3, 0)
    padded = np.where(sizes <= width, sizes, -(-sizes // granularity) * granularity)
    if len(sizes) * sizes.max() * width <= _MAX_PADDED_CELLS:
        padded[:] = sizes.max()
    for size in np.unique(padded).tolist():
        same_size, steps = np.flatnonzero(padded == size), np.arange(size)
        batch = max(_BATCH_CELLS // (size * (width + extra_width * size)), 1)
        for first in range(0, len(same_size), batch):
            indices = same_size[first : first + batch, None]
            is_row = steps < sizes[indices]
            yield order[starts[indices] + steps * is_row], is_row


def _compute_square_roots(products: np.ndarray) -> np.ndarray:
    """Return square matrices whose cross-products are these, which may be singular."""
    lengths = np.sqrt(np.diagonal(products, axis1=1, axis2=2))
    scale = np.where(lengths > 0, lengths, 1.0)
    scaled = products / scale[:, None] / scale[..., None]
    try:
        # A jitter at rounding level usually lets Cholesky succeed, ten times faster than eigh.
        lower = np.linalg.cholesky(scaled + 1e-14 * np.eye(len(scale.T)))
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(scaled)
        lower = vectors * np.sqrt(np.maximum(values, 0))[:, None]
    return lower.mT * lengths[:, None]


class ClusterBatch(NamedTuple):
    """b clusters of r rows, each in the k working columns in which it is nonzero.

    Attributes
    ----------
    columns : ndarray of shape (b, k), or (1, k) if they are the same for all
        The dense ones are first. Padding is column 0, with entries of zero.
    rows : ndarray of shape (b, r, k)
    residuals : ndarray of shape (b, r)
    """

    keys: np.ndarray
    columns: np.ndarray
    rows: np.ndarray
    residuals: np.ndarray

    def take(self, indices: np.ndarray) -> ClusterBatch:
        columns = self.columns if len(self.columns) == 1 else self.columns[indices]
        return ClusterBatch(
            self.keys[indices], columns, self.rows[indices], self.residuals[indices]
        )

    def multiply(self, directions: np.ndarray) -> np.ndarray:
        """Multiply the rows by shape (all working columns, j)."""
        return self.rows @ directions[self.columns]


def iter_cluster_batches(rows: ClusterRows) -> Iterator[ClusterBatch]:
    """Yield every cluster once, with no more rows than columns."""
    matrix = rows.matrix
    d = len(matrix.dense)
    for members, is_row in _iter_padded_groups(group_keys(rows.keys), d + 1, len(matrix.index)):
        columns, entry_indices = _find_nonzero_columns(matrix, members)
        count, size = members.shape
        width = columns.shape[1] + 1
        products = np.zeros((count, width, width)) if size > width else None
        step = max(_BATCH_CELLS // width, width)
        for chunk in (np.s_[:, start : start + step] for start in range(0, size, step)):
            entries = np.zeros((*members[chunk].shape, width))
            entries[..., :d] = matrix.dense.take(members[chunk], axis=1).transpose(1, 2, 0)
            entries[..., -1] = rows.residuals[members[chunk]]
            for entry_index, values in zip(entry_indices, matrix.values, strict=True):
                np.put_along_axis(
                    entries, entry_index[chunk][..., None], values[members[chunk], None], 2
                )
            entries *= is_row[chunk][..., None]
            if products is not None:
                products += entries.mT @ entries
        compressed = entries if products is None else _compute_square_roots(products)
        yield ClusterBatch(
            rows.keys[members[:, 0]], columns, compressed[..., :-1], compressed[..., -1]
        )


def _find_nonzero_columns(
    matrix: DesignBlock, members: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's nonzero columns, and each sparse entry's index among them."""
    d, count = len(matrix.dense), len(members)
    if not matrix.sparse_width:
        return np.arange(d)[None], np.empty(0)
    pair_codes = matrix.index[:, members] + np.arange(count)[:, None] * matrix.sparse_width
    pairs = group_sorted_keys(pair_codes.ravel())
    group, column = np.divmod(pairs.keys, matrix.sparse_width)
    entry_index = d + np.arange(len(group)) - np.searchsorted(group, group)
    columns = np.zeros((count, entry_index.max() + 1), np.intp)
    columns[:, :d], columns[group, entry_index] = np.arange(d), d + column
    return columns, entry_index[pairs.codes].reshape(pair_codes.shape)
