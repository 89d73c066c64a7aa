"""Blocks of residuals with their regressors, and a bounded sample of the training rows."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hatmatrix.data.in_memory import concatenate_values
from hatmatrix.data.readers import Role
from hatmatrix.engine.accumulators import ListAccumulator
from hatmatrix.engine.block import Block, concatenate_blocks
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.sampling import sample_row_indices
from hatmatrix.formula.predictors import InputVariable, evaluate_inputs
from hatmatrix.model.operator import Operator

FITTED_VALUE = InputVariable("fitted value")


class ResidualBlock(NamedTuple):
    """Residuals in units of the fit's RMSE, so that their fourth powers cannot overflow.

    They are orthogonal to `matrix`. Other smoothers than least squares supply held-out residuals,
    and `matrix` is then a constant. `values` has one array for each regressor.
    """

    matrix: DesignBlock
    row_indices: np.ndarray
    weights: np.ndarray
    counts: np.ndarray
    residual: np.ndarray
    leverage: np.ndarray
    values: list[np.ndarray]

    @property
    def inflation(self) -> np.ndarray:
        """1 / (1 - h), or zero for a row of leverage 1."""
        return (self.leverage < 1) / np.maximum(1 - self.leverage, 1e-12)

    @property
    def standardized(self) -> np.ndarray:
        """Residuals with equal variances, if the weights are the precisions."""
        return self.residual * np.sqrt(self.weights * self.inflation)


def compute_residual_block(
    operator: Operator, is_linear: bool, scale: float, inputs: Sequence[InputVariable], block: Block
) -> ResidualBlock:
    """`FITTED_VALUE` may be the last of `inputs`."""
    residual, leverage, held_out = operator.compute_row_diagnostics(block)
    values = evaluate_inputs(operator.design, [v for v in inputs if v.node], block.extras)
    if len(values) < len(inputs):
        values.append(block.response - residual + (0.0 if block.offset is None else block.offset))
    matrix, ones = block.matrix, np.ones(block.size)
    if not is_linear:
        matrix = DesignBlock(ones[None])
        residual, leverage = np.nan_to_num(held_out), np.isnan(held_out).astype(float)
    weights, counts = (ones if v is None else v for v in (block.weights, block.counts))
    return ResidualBlock(
        matrix, block.row_indices, weights, counts, residual / scale, leverage, values
    )


def sample_training_block(operator: Operator, rate: float, extras: Mapping[str, Role]) -> Block:
    """Return a random fraction `rate` of the training rows, with counts expanded to rows."""
    blocks = operator.scan_blocks(partial(ListAccumulator, partial(_sample_block, rate)), extras)
    block = concatenate_blocks(blocks)
    block.extras = {name: concatenate_values([b.extras[name] for b in blocks]) for name in extras}
    return block


def _sample_block(rate: float, block: Block) -> Block | None:
    block = block.take(sample_row_indices(block, rate))
    block.counts = None
    return block if block.size else None
