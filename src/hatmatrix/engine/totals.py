"""Sums over the rows, and the sums of squares of the intercept-only model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.engine.block import Block


class Totals(NamedTuple):
    """Sums over the rows used."""

    row_count: int
    n: int  # with each row repeated by its count
    total_weight: float
    response_sum: float
    log_weight_sum: float

    @classmethod
    def from_sums(cls, sums: Sequence[Any], response_index: int = 0) -> Totals:
        rows, n, weight, responses, log_weights = sums
        response = np.ravel(responses)[response_index]
        return cls(int(rows), int(n), float(weight), float(response), float(log_weights))

    @property
    def mean(self) -> float:
        return self.response_sum / self.total_weight


def compute_totals(block: Block) -> tuple[Any, ...]:
    counts, weights = block.counts, block.total_weights
    log_weights = 0.0
    if block.weights is not None:
        logs = np.log(block.weights)
        log_weights = logs.sum() if counts is None else logs @ counts
    return (
        block.size,
        block.size if counts is None else counts.sum(),
        block.size if weights is None else weights.sum(),
        block.raw_responses.sum(axis=1) if weights is None else block.raw_responses @ weights,
        log_weights,
    )


def compute_null_sums_of_squares(totals: Totals, block: Block) -> tuple[float, float]:
    """Return the intercept-only model's weighted RSS and leave-one-out sum of squares."""
    residuals, weights = block.response - totals.mean, block.total_weights
    squares = residuals @ (residuals if weights is None else residuals * weights)
    if block.weights is None:
        return squares, squares * (totals.n / (totals.n - 1)) ** 2 if totals.n > 1 else np.nan
    residuals /= 1 - block.weights / totals.total_weight
    return squares, residuals @ (residuals * weights)
