"""The training means at which `predict_terms` centres each term."""

from functools import partial
from typing import Any

import numpy as np

from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.model.operator import Operator


def compute_term_means(operator: Operator) -> np.ndarray:
    """Return the weighted training mean of each of `list_terms`, and then the baseline."""
    sum_block = partial(_sum_block, operator)
    sums, response, weight = operator.training.rows.scan_blocks(
        partial(ReduceAccumulator, sum_block)
    )
    # With absorbed effects the terms omit a part, and the fitted values average to the response.
    baseline = response if operator.design.formula.absorbed else sums.sum()
    return np.append(sums, baseline) / weight


def _sum_block(operator: Operator, block: Block) -> tuple[Any, ...]:
    weights = np.ones(block.size) if block.total_weights is None else block.total_weights
    sums = operator.compute_term_values(block.matrix) @ weights
    return sums, block.response @ weights, weights.sum()
