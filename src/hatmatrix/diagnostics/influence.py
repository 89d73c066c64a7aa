"""Influence measures and variance inflation factors for least squares."""

from functools import partial
from typing import Any

import numpy as np

from hatmatrix.diagnostics.observations import Columns, compute_observations
from hatmatrix.engine.block import Block
from hatmatrix.errors import LimitError
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.model.operator import RowDiagnostics

MAX_DFBETAS = 500_000_000


def compute_row_influence(
    sigma: float, df: int, rank: int, block: Block, diagnostics: RowDiagnostics
) -> dict[str, np.ndarray]:
    """Return studentized residuals and Cook's distances, NaN for a row of leverage 1."""
    squared, deleted_variance = _compute_variance_ratios(sigma, df, block, diagnostics)
    return {
        "studentized": np.sign(diagnostics.residual) * np.sqrt(squared / deleted_variance),
        "cooks_distance": squared * diagnostics.leverage / (1 - diagnostics.leverage) / rank,
    }


def _compute_variance_ratios(
    sigma: float, df: int, block: Block, diagnostics: RowDiagnostics
) -> tuple[Any, Any]:
    """Return each squared standardized residual, and its leave-one-out variance over σ²."""
    weights = 1.0 if block.weights is None else block.weights
    squared = weights * (diagnostics.residual / sigma) * (diagnostics.held_out_residual / sigma)
    return squared, np.maximum(df - squared, 0) / (df - 1) if df > 1 else np.nan


def compute_influence(model: LeastSquaresOperator, sigma: float) -> Columns:
    """Return each row's leverage, studentized residual, Cook's distance and DFBETAS."""
    row_count, rank = model.totals.row_count, model.solution.rank
    if row_count * rank > MAX_DFBETAS:
        raise LimitError(
            f"the DFBETAS of {row_count:,} rows on {rank:,} coefficients exceed the limit of "
            f"{MAX_DFBETAS:,} values. Use observations(), which has Cook's distances."
        )
    columns = compute_observations(model, partial(_compute_dfbetas, model, sigma))
    return {k: v for k, v in columns.items() if k not in ("fitted", "residual", "loo_residual")}


def _compute_dfbetas(
    model: LeastSquaresOperator, sigma: float, block: Block, diagnostics: RowDiagnostics
) -> Columns:
    df, solution = model.residual_df, model.solution
    scale = (
        diagnostics.held_out_residual
        / sigma
        / np.sqrt(_compute_variance_ratios(sigma, df, block, diagnostics)[1])
    )
    dfbetas = block.matrix.multiply(solution.influence)
    dfbetas *= scale if block.weights is None else scale * block.weights
    names = model.design.names
    return {
        **compute_row_influence(sigma, df, solution.rank, block, diagnostics),
        **{
            f"dfbetas[{names[model.design_indices[k]]}]": dfbetas[k]
            for k in np.argsort(model.design_indices)
        },
    }


def compute_vif(model: LeastSquaresOperator) -> dict[str, Any]:
    """Return each term's generalized variance inflation factor (Fox and Monette, 1992).

    With C the correlations of the slopes' estimates, it is det(C) det(C⁻¹) over the term's columns.
    """
    is_slope = model.design_indices >= model.layout.intercept
    indices, root = (
        model.design_indices[is_slope],
        np.linalg.qr(model.solution.correlation_factor[is_slope].T, mode="r"),
    )
    factors: Any = root, np.linalg.inv(root).T
    df, log_vifs = [], []
    for span in model.design.term_columns.values():
        in_term = (indices >= span.start) & (indices < span.stop)
        diagonals = [np.diag(np.linalg.qr(factor[:, in_term], mode="r")) for factor in factors]
        df.append(int(in_term.sum()))
        log_vifs.append(2 * np.log(np.abs(diagonals)).sum() if df[-1] == len(span) else np.inf)
    with np.errstate(over="ignore"):
        return {
            "term": list(model.design.term_columns),
            "df": np.array(df, int),
            "vif": np.exp(log_vifs),
            "se_factor": np.exp(np.array(log_vifs) / 2 / np.maximum(df, 1)),
        }
