"""The two block transforms of generalized least squares.

The error covariance is W^(-1/2) Σ W^(-1/2) for weights W, with T'T the inverse of Σ. Blocks keep
their weights, so both transforms act on rows times √W and then divide by it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from hatmatrix.engine.accumulators import AccumulatorFactory, MappedAccumulator
from hatmatrix.engine.block import Block, ColumnTransform
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.transform import BlockTransform
from hatmatrix.linear.whitening.context import RowContext, Window

# No column name contains a null character.
_PRECISION_KEY = "\0precision"


class WhiteningFactor(Protocol):
    """T for some rows. It acts on arrays of shape (columns, rows)."""

    def multiply(self, values: np.ndarray) -> np.ndarray: ...

    def multiply_transposed(self, values: np.ndarray) -> np.ndarray: ...

    def compute_precisions(self) -> np.ndarray:
        """Return the diagonal of T'T."""


class Whitener(BlockTransform):
    """Replaces [y, X] by T [y, X], whose errors are uncorrelated.

    `make_factor` maps the times of consecutive rows to their `WhiteningFactor`.
    """

    def __init__(
        self, context: RowContext, make_factor: Callable[[np.ndarray], WhiteningFactor]
    ) -> None:
        self.context, self.make_factor = context, make_factor
        self.required_columns = context.columns
        self._cache: tuple[ColumnTransform | None, np.ndarray, np.ndarray] | None = None

    def wrap_accumulator(
        self, factory: AccumulatorFactory, view: ColumnTransform | None, extras: Sequence[str]
    ) -> AccumulatorFactory:
        if (cache := self._cache) is None or cache[0] is not view:
            window = self.context.get_window(view, extras)
            if not self.context.is_complete:
                return partial(MappedAccumulator, partial(self._stream_block, window), factory)
            cache = self._cache = view, window.row_indices, self._transform_window(window)
        return partial(MappedAccumulator, partial(self._look_up_block, *cache[1:]), factory)

    def _stream_block(self, edges: Window, block: Block) -> Block:
        window, rows = edges.extend_block(self.context.get_times, block)
        return self._update_block(block, self._transform_window(window)[:, rows])

    def _look_up_block(self, row_indices: np.ndarray, table: np.ndarray, block: Block) -> Block:
        start = row_indices.searchsorted(block.positions[0])
        rows = slice(start, start + block.size)
        if not np.array_equal(row_indices[rows], block.row_indices):
            return self._update_block(block, table[:, row_indices.searchsorted(block.row_indices)])
        return self._update_block(block, table[:, rows])

    def _transform_window(self, window: Window) -> np.ndarray:
        return self.make_factor(window.times).multiply(window.columns)

    def _update_block(self, block: Block, columns: np.ndarray) -> Block:
        columns = columns if block.weights is None else columns / np.sqrt(block.weights)
        columns = np.ascontiguousarray(columns)
        return block.with_columns(DesignBlock(columns[1:]), columns[:1])


class PrecisionProducts(Whitener):
    """Leaves the rows as observed, and attaches P [y, X] and diag(P) for the error precision P."""

    def compute_prediction_weights(
        self, new: DesignBlock, directions: np.ndarray, block: Block
    ) -> np.ndarray:
        return directions @ block.extras[_PRECISION_KEY].T[1:-1]

    def compute_leave_one_out(
        self, block: Block, coefficients: np.ndarray, gram_inverse: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        products = block.extras[_PRECISION_KEY].T
        py, px, precisions = products[0], products[1:-1], products[-1]
        influence = gram_inverse @ px
        leverages = np.einsum("ij,ij->j", influence, block.matrix.dense)
        # Leaving a row out equals adding its indicator column, with this pivot and coefficient.
        pivots = precisions - np.einsum("ij,ij->j", influence, px)
        shifts = (py - coefficients @ px) / np.where(pivots > 1e-10 * precisions, pivots, np.nan)
        return leverages, leverages * shifts

    def _transform_window(self, window: Window) -> np.ndarray:
        factor = self.make_factor(window.times)
        products = factor.multiply_transposed(factor.multiply(window.columns))
        return np.vstack([products, factor.compute_precisions()])

    def _update_block(self, block: Block, columns: np.ndarray) -> Block:
        if block.weights is not None:
            columns = columns * np.sqrt(block.weights)
            columns[-1] *= np.sqrt(block.weights)
        block = block.with_columns(block.matrix, block.responses)
        block.extras = {**block.extras, _PRECISION_KEY: columns.T}
        return block
