"""Rows of leverage 1. Their residuals are zero, so their error variance is not estimable."""

import numpy as np

from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import iter_batch_indices
from hatmatrix.engine.hc_weights import UNIT_LEVERAGE_THRESHOLD
from hatmatrix.errors import format_count
from hatmatrix.inference.covariance.estimate import format_coefficient_names
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.linear.residual_pass import (
    ResidualPassOptions,
    ResidualStatistics,
    compute_residuals_and_leverages,
)

# The smallest fraction of a coefficient's classical variance that one row owes to no rounding.
_ROW_INFLUENCE_TOLERANCE = 1e-16


def find_unit_leverage_rows(
    model: LeastSquaresOperator, statistics: ResidualStatistics
) -> Block | None:
    if statistics.high_leverage_rows is None or statistics.max_leverage < UNIT_LEVERAGE_THRESHOLD:
        return None
    leverage = compute_residuals_and_leverages(
        ResidualPassOptions(model.solution), statistics.high_leverage_rows
    )[1]
    indices = np.flatnonzero(leverage >= UNIT_LEVERAGE_THRESHOLD)
    return statistics.high_leverage_rows.take(indices) if len(indices) else None


def compute_row_directions(model: LeastSquaresOperator, rows: Block | None) -> np.ndarray:
    """Return the whitened unit directions that these unit-leverage rows determine."""
    if rows is None:
        return np.empty((0, model.solution.rank))
    directions = rows.matrix.multiply(model.solution.whitener.T).T
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def find_affected_coefficients(model: LeastSquaresOperator, rows: Block | None) -> np.ndarray:
    """Mask the coefficients that depend on the responses of these rows."""
    influence = model.solution.influence
    affected = np.zeros(len(influence), bool)
    if rows is None:
        return affected
    for batch in map(rows.take, iter_batch_indices(rows.size, len(influence))):
        scale = 1.0 if batch.total_weights is None else np.sqrt(batch.total_weights)
        fractions = (batch.matrix.multiply(influence) * scale) ** 2
        affected |= (fractions > _ROW_INFLUENCE_TOLERANCE).any(axis=1)
    return affected


def make_notes(model: LeastSquaresOperator, rows: Block | None, affected: np.ndarray) -> list[str]:
    if rows is None or not model.residual_df:
        return []
    location = model.training.source.describe_row_location(int(rows.row_indices[0]))
    return [
        f"The robust standard error of {format_coefficient_names(model, affected)} is NaN: the "
        f"estimate depends on {format_count(rows.size, 'row')} of leverage 1 "
        f"({'the first is ' * (rows.size > 1)}{location}), whose error variance is not estimable. "
        "Merge rare levels, or pass cov='classical'."
    ]
