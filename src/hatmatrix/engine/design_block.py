"""A block of design-matrix rows, with operations that cost about its non-zero entries."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
lazy from scipy.sparse import csc_array

from hatmatrix.engine.dispatch import should_use_kernel
lazy from hatmatrix.engine.kernels import gram
lazy from hatmatrix.engine.kernels.gather import take_columns

# Up to this many dense columns the kernels beat BLAS, whose time goes to packing.
MAX_KERNEL_WIDTH = 64

# Up to this many, a general product is faster than a symmetric one.
_MAX_GEMM_WIDTH = 10

_EMPTY_INDEX = np.empty((0, 0), np.int32)
_EMPTY_2D = np.empty((0, 0))
EMPTY = np.empty(0)
"""The kernels' substitute for None."""


class DesignBlock(NamedTuple):
    """m rows of a design matrix in column-major order: dense columns, then sparse ones.

    Attributes
    ----------
    dense : ndarray of shape (d, m)
    index, values : ndarray of shape (s, m)
        Row i holds ``values[k, i]`` in column ``d + index[k, i]``. A factor takes one slot k,
        whatever its level count; its reference level has the value zero.
    sparse_width : int
        The number of sparse columns.
    """

    dense: np.ndarray
    index: np.ndarray = _EMPTY_INDEX  # type: ignore[assignment]
    values: np.ndarray = _EMPTY_2D
    sparse_width: int = 0

    @property
    def width(self) -> int:
        return len(self.dense) + self.sparse_width

    @property
    def size(self) -> int:
        return int(self.dense.shape[1])

    def with_dense(self, dense: np.ndarray) -> DesignBlock:
        return DesignBlock(dense, self.index, self.values, self.sparse_width)

    def take(self, rows: np.ndarray) -> Self:
        """Return the rows at these indices."""
        if should_use_kernel() and self.dense.flags.c_contiguous:
            dense = take_columns(self.dense, rows, np.empty((len(self.dense), len(rows))))
        else:
            dense = self.dense.take(rows, axis=1)
        if not self.sparse_width:
            return self._replace(dense=dense)
        index, values = self.index.take(rows, axis=1), self.values.take(rows, axis=1)
        return self._replace(dense=dense, index=index, values=values)

    def map_entries(
        self, function: Callable[[np.ndarray, np.ndarray], np.ndarray], operands: np.ndarray
    ) -> DesignBlock:
        """Apply ``function(entry, operands[its column])`` to the stored entries."""
        d, values = len(self.dense), self.values
        if self.sparse_width:
            values = function(values, operands[d:][self.index])
        return self._replace(dense=function(self.dense, operands[:d, None]), values=values)

    def find_finite_rows(self) -> np.ndarray:
        """Return the mask of rows in which every entry is finite."""
        finite = np.isfinite(np.ones(len(self.dense)) @ self.dense)
        return finite & np.isfinite(self.values).all(axis=0) if self.sparse_width else finite

    def compute_max_abs(self) -> np.ndarray:
        """Return the maximum absolute value of each column."""
        dense = np.maximum(self.dense.max(axis=1, initial=0), -self.dense.min(axis=1, initial=0))
        if not self.sparse_width:
            return dense
        sparse = np.zeros(self.sparse_width)
        np.maximum.at(sparse, self.index.ravel(), np.abs(self.values).ravel())
        return np.concatenate([dense, sparse])

    def to_dense(self) -> np.ndarray:
        """Return all columns as an array of shape (width, m)."""
        if not self.sparse_width:
            return self.dense
        sparse = np.zeros((self.sparse_width, self.size))
        for index, values in zip(self.index, self.values, strict=True):
            sparse[index, np.arange(self.size)] += values
        return np.concatenate([self.dense, sparse])

    def multiply(self, directions: np.ndarray) -> np.ndarray:
        """Return X v for each row v of `directions`: shape (..., width) gives (..., m)."""
        if not self.sparse_width:
            return directions @ self.dense
        d = len(self.dense)
        product = directions[..., :d] @ self.dense
        for index, values in zip(self.index, self.values, strict=True):
            product += directions[..., d + index] * values
        return product

    def multiply_by_group(
        self, coefficients: np.ndarray, groups: np.ndarray, group_count: int
    ) -> np.ndarray:
        """Return X b as a sum over `groups`, one for each column: shape (group_count, m)."""
        product, d, rows = np.zeros((group_count, self.size)), len(self.dense), np.arange(self.size)
        for column, coefficient, group in zip(self.dense, coefficients, groups, strict=False):
            product[group] += coefficient * column
        if self.sparse_width:
            for index, values in zip(self.index, self.values, strict=True):
                product[groups[d:][index], rows] += coefficients[d:][index] * values
        return product

    def multiply_transposed(self, vectors: np.ndarray) -> np.ndarray:
        """Return X'V: shape (m,) gives (width,), and (m, k) gives (width, k)."""
        product = self.dense @ vectors
        if not self.sparse_width:
            return product
        starts = np.arange(self.size + 1) * len(self.index)
        entries = (self.values.T.ravel(), self.index.T.ravel(), starts)
        return np.concatenate(
            [product, csc_array(entries, (self.sparse_width, self.size)) @ vectors]
        )

    def add_cross_products(
        self, total: np.ndarray, weights: np.ndarray | None, responses: np.ndarray = _EMPTY_2D
    ) -> None:
        """Add Z' diag(weights) Z to the lower triangle of `total`, for Z = [responses, X].

        The upper triangle is undefined afterwards.
        """
        k, end = len(responses), len(responses) + len(self.dense)
        kernel_weights = EMPTY if weights is None else weights
        if self.sparse_width:
            gram.add_sparse_products(responses, *self[:3], kernel_weights, total)
        if end <= MAX_KERNEL_WIDTH and should_use_kernel(self.dense.size):
            arrays = (np.ascontiguousarray(array, float) for array in (responses, self.dense))
            gram.add_dense_products(*arrays, kernel_weights, total)
            return
        if end <= _MAX_GEMM_WIDTH:
            columns = np.concatenate([responses, self.dense]) if k else self.dense
            total[:end, :end] += columns @ (columns * (1.0 if weights is None else weights)).T
            return
        scaled = self.dense if weights is None else self.dense * np.sqrt(weights)
        total[k:end, k:end] += scaled @ scaled.T
        if k:
            weighted = (responses if weights is None else responses * weights).T
            total[:end, :k] += np.concatenate([responses @ weighted, self.dense @ weighted])


def iter_batch_indices(size: int, width: int, cells: int = 1 << 20) -> Iterator[np.ndarray]:
    """Yield the row indices of consecutive batches of about `cells` values, at `width` a row."""
    step = max(cells // max(width, 1), 16)
    for start in range(0, size, step):
        yield np.arange(start, min(start + step, size))


def symmetrize_lower(square: np.ndarray) -> np.ndarray:
    """Return the symmetric matrix that has this lower triangle."""
    indices = np.arange(len(square))
    return np.where(indices[:, None] >= indices, square, square.T)
