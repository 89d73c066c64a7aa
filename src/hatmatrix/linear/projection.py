"""The weights of a fit that is linear in some columns, whether penalized or not.

With A the inverse of their cross-products plus any penalty, row i has the weight z' A zᵢ wᵢ at z.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.model.operator import RESPONSE_BATCH_ROWS, BlockFunction, Operator, RowFunction


def _return_unchanged(matrix: DesignBlock) -> DesignBlock:
    return matrix


class Projection(NamedTuple):
    """`root` times its transpose is A, and `columns` makes z of a block's matrix."""

    root: np.ndarray
    columns: Callable[[DesignBlock], DesignBlock] = _return_unchanged

    def make_weight_function(self, new: DesignBlock) -> BlockFunction:
        return partial(
            self.compute_weights, self.columns(new).multiply(self.root.T).T @ self.root.T
        )

    def fit_responses(self, operator: Operator, responses: BlockFunction) -> RowFunction:
        (products,) = operator.scan_blocks(
            partial(ReduceAccumulator, partial(self._compute_products, responses))
        )
        coefficients = products @ self.root @ self.root.T
        return lambda new: self.columns(new).multiply(coefficients).T

    def compute_weights(self, directions: np.ndarray, block: Block) -> np.ndarray:
        weights, row_weights = self.columns(block.matrix).multiply(directions), block.total_weights
        return weights if row_weights is None else weights * row_weights

    def _compute_products(self, responses: BlockFunction, block: Block) -> tuple[Any]:
        total: Any = 0.0
        for batch in block.iter_batches(RESPONSE_BATCH_ROWS):
            values = (
                responses(batch)
                if batch.total_weights is None
                else responses(batch) * batch.total_weights[:, None]
            )
            total += self.columns(batch.matrix).multiply_transposed(values).T
        return (total,)
