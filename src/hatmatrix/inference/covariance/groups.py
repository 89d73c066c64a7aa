"""The cluster or time of each row, and sums within those groups.

A group's key depends on its value alone, so blocks need no shared list of levels.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
lazy from scipy.sparse import csr_array, vstack

from hatmatrix.data import text
from hatmatrix.data.categorical import Categorical
from hatmatrix.data.columns import Values, find_missing
from hatmatrix.data.integers import compute_group_keys, get_exact_values
from hatmatrix.data.time_values import to_time_values
from hatmatrix.engine.accumulators import ListAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.dispatch import should_use_kernel
from hatmatrix.engine.factorize import factorize_keys
from hatmatrix.engine.hashing import mix_bits
from hatmatrix.engine.primitives.group_sums import add_rows_by_group
from hatmatrix.errors import DataError, quote
from hatmatrix.linear.least_squares import LeastSquaresOperator

_MAX_PENDING_CELLS = 1 << 22


class Groups(NamedTuple):
    """Row i of a block is in the group ``keys[codes[i]]``. Every key is used."""

    keys: np.ndarray
    codes: np.ndarray

    @property
    def row_keys(self) -> np.ndarray:
        return self.keys.take(self.codes)


def combine_keys(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return one key for each pair of keys."""
    return mix_bits(mix_bits(first.view(np.uint64)) + second.astype(np.uint64)).view(np.int64)


def group_by_cluster(block: Block, name: str, stable: bool = False) -> Groups:
    """With `stable`, text has the same keys in every release, so that a seed keeps its draws."""
    values = get_key_column(block, name)
    if isinstance(values, Categorical):
        present = group_keys(values.codes.astype(np.int64))
        # Workers may differ in their version of Polars, and so in its hashes.
        if should_use_kernel() and not stable and not block.distributed:
            return Groups(
                text.hash_levels(values.levels).view(np.int64)[present.keys], present.codes
            )
        texts = (
            str(values.levels[k]).encode(errors="surrogatepass") for k in present.keys.tolist()
        )
        keys = np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64, len(present.keys))
        return Groups(keys.view(np.int64), present.codes)
    return group_keys(compute_group_keys(values))


def group_by_time(block: Block, name: str) -> Groups:
    """Return groups whose keys are the times themselves."""
    times = get_exact_values(to_time_values(get_key_column(block, name), name))
    # Integers stay exact. Adding zero makes -0.0 the same time as 0.0.
    times = times.astype(np.int64) if times.dtype.kind in "iu" else times.astype(float) + 0.0
    if (times[1:] > times[:-1]).all():
        return Groups(times, np.arange(len(times)))
    return group_keys(times)


def require_multiple_groups(name: str, count: int, noun: str = "cluster") -> None:
    if count < 2:
        raise DataError(
            f"{quote(name)} has the same value in every row used, and a covariance cannot be "
            f"estimated from a single {noun}. Choose another column, or another cov."
        )


def count_clusters(model: LeastSquaresOperator, name: str) -> int:
    keys = model.scan_blocks(
        partial(ListAccumulator, partial(_list_cluster_keys, name)), {name: "label"}
    )
    return len(np.unique(np.concatenate(keys)))


def _list_cluster_keys(name: str, block: Block) -> np.ndarray:
    return group_by_cluster(block, name).keys


def choose_score_scale(rss: float) -> float:
    """Return a divisor that keeps squared scores within the range of float64."""
    return 1.0 if rss == 0 or 1e-16 < rss < 1e16 else rss**0.5


def get_key_column(block: Block, name: str) -> Values:
    values = block.extras[name]
    if not isinstance(values, Categorical) and values.ndim > 1:
        raise DataError(
            f"{quote(name)} has {values.shape[1]} columns. A cluster or time takes one."
        )
    if (missing := find_missing(values)) is not None:
        raise DataError(
            f"{quote(name)} is missing in row {block.row_indices[missing.argmax()]} (counting from "
            "0), which the fit used. Pass the estimator to the fit itself, as in "
            "ols(..., cov=...), which drops such rows."
        )
    return values


def group_keys(keys: np.ndarray) -> Groups:
    """Group equal 64-bit keys, in no stated order."""
    indices, codes = factorize_keys(keys)
    return Groups(keys[indices], codes)


def group_sorted_keys(keys: np.ndarray) -> Groups:
    """Group equal integers, in ascending order."""
    low = keys.min()
    if (span := int(keys.max()) - int(low)) >= 8 * len(keys):
        return Groups(*np.unique(keys, return_inverse=True))
    offsets, is_present = keys - low, np.zeros(span + 1, bool)
    is_present[offsets] = True
    return Groups(np.flatnonzero(is_present) + low, (np.cumsum(is_present) - 1).take(offsets))


class GroupSums(NamedTuple):
    """The summed rows of u groups.

    Attributes
    ----------
    dense : ndarray of shape (d, u)
    sparse : sparse array of shape (u, sparse width), or None
    scalar_sums : ndarray of shape (u,)
        The sums of an additional scalar for each row.
    """

    keys: np.ndarray
    dense: np.ndarray
    sparse: Any
    scalar_sums: np.ndarray

    @property
    def width(self) -> int:
        return len(self.dense) + (0 if self.sparse is None else self.sparse.shape[1])

    def get_dense_slice(self, start: int, stop: int) -> np.ndarray:
        """Return all columns for a range of groups, zero-padded past either end."""
        result = np.zeros((self.width, stop - start))
        low, high = (min(max(end, 0), len(self.keys)) for end in (start, stop))
        if low < high:
            view = result[:, low - start : high - start]
            view[: len(self.dense)] = self.dense[:, low:high]
            if self.sparse is not None:
                view[len(self.dense) :] = self.sparse[low:high].toarray().T
        return result

    def divide(self, divisor: float) -> GroupSums:
        if divisor == 1:
            return self
        sparse = None if self.sparse is None else self.sparse / divisor
        return self._replace(dense=self.dense / divisor, sparse=sparse)

    def sort_by_key(self) -> GroupSums:
        """Return the groups in the order of their keys."""
        if (self.keys[1:] > self.keys[:-1]).all():
            return self
        order = self.keys.argsort()
        sparse = None if self.sparse is None else self.sparse[order]
        return GroupSums(self.keys[order], self.dense.T[order].T, sparse, self.scalar_sums[order])

    def compute_cross_products(self) -> np.ndarray:
        dense_block = self.dense @ self.dense.T
        if self.sparse is None:
            return dense_block
        cross_block = self.sparse.T @ self.dense.T
        return np.block(
            [[dense_block, cross_block.T], [cross_block, (self.sparse.T @ self.sparse).toarray()]]
        )


def sum_by_group(
    groups: Groups, matrix: DesignBlock, factor: np.ndarray, scalars: np.ndarray
) -> GroupSums:
    """Sum the rows of a matrix, each times its factor, within groups."""
    count, codes = len(groups.keys), groups.codes
    dense = np.zeros((count, len(matrix.dense)))
    add_rows_by_group(matrix.dense, factor, codes, dense)
    sparse = None
    if matrix.sparse_width:
        coordinates = (np.tile(codes, len(matrix.index)), matrix.index.ravel())
        sparse = csr_array(
            ((matrix.values * factor).ravel(), coordinates), (count, matrix.sparse_width)
        )
    return GroupSums(groups.keys, dense.T, sparse, np.bincount(codes, scalars, count))


class GroupSumAccumulator:
    """Accumulates `GroupSums`. Memory grows with the number of groups only."""

    def __init__(self) -> None:
        self._parts: list[GroupSums] = []

    def update(self, sums: GroupSums) -> None:
        self._parts.append(sums)
        # Merging only when the pending parts outweigh the first keeps the total work linear.
        pending_count = sum(len(part.keys) for part in self._parts[1:])
        if pending_count > max(
            4 * len(self._parts[0].keys), _MAX_PENDING_CELLS // max(sums.width, 1)
        ):
            self._parts = [self.finish()]

    def merge(self, other: Self) -> None:
        for part in other._parts:
            self.update(part)

    def finish(self) -> GroupSums:
        return _merge_sums(self._parts)


def _merge_sums(parts: Sequence[GroupSums]) -> GroupSums:
    if len(parts) == 1:
        return parts[0]
    keys = np.concatenate([part.keys for part in parts])
    scalar_sums = np.concatenate([part.scalar_sums for part in parts])
    sparse, width = parts[0].sparse, len(parts[0].dense)
    if sparse is not None:
        sparse = vstack([part.sparse for part in parts], "csr")
    if (keys[1:] > keys[:-1]).all():
        return GroupSums(
            keys, np.concatenate([part.dense.T for part in parts]).T, sparse, scalar_sums
        )
    groups = group_keys(keys)
    if sparse is not None:
        entries = sparse.tocoo()
        coordinates = (groups.codes[entries.row], entries.col)
        sparse = csr_array((entries.data, coordinates), (len(groups.keys), sparse.shape[1]))
    dense = np.zeros((len(groups.keys), width))
    ends = np.cumsum([len(part.keys) for part in parts])
    for part, codes in zip(parts, np.split(groups.codes, ends), strict=False):
        add_rows_by_group(part.dense, np.ones(len(codes)), codes, dense)
    return GroupSums(groups.keys, dense.T, sparse, np.bincount(groups.codes, scalar_sums))
