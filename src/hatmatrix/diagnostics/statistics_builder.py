"""Compute a fit's statistics from sums over its residuals."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hatmatrix.diagnostics.fit_statistics import FitStatistics
from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.totals import Totals, compute_null_sums_of_squares, compute_totals
from hatmatrix.errors import format_count, quote
from hatmatrix.linear.aliasing import describe_aliasing
from hatmatrix.linear.dummy_hint import MIN_NOTED_LEVELS, make_absorption_hint
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.linear.residual_pass import ResidualStatistics
from hatmatrix.model.operator import Operator


class GoodnessOfFit(NamedTuple):
    loglik: float
    r2: float


class _ResidualSums(NamedTuple):
    """Weighted sums over the rows. An unscored row has no held-out residual."""

    hat_trace: float
    squares: float
    held_out_squares: float
    constant_held_out_squares: float
    unscored_count: float
    unscored_weight: float


def compute_smoother_statistics(operator: Operator) -> FitStatistics:
    """Return the statistics of any operator, from one pass over its residuals."""
    # An operator that keeps its totals saves a pass.
    row_totals = getattr(operator, "totals", None)
    if not isinstance(row_totals, Totals):
        row_totals = Totals.from_sums(
            operator.scan_blocks(partial(ReduceAccumulator, compute_totals))
        )
    sums = operator.scan_blocks(
        partial(ReduceAccumulator, partial(_sum_residuals, operator, row_totals))
    )
    return _make_statistics(operator, row_totals, _ResidualSums(*map(float, sums)), operator.notes)


def compute_linear_statistics(
    model: LeastSquaresOperator,
    residual_statistics: ResidualStatistics,
    constant_squares: Sequence[float],
    unit_leverage_rows: Block | None,
) -> tuple[FitStatistics, GoodnessOfFit]:
    """Return the statistics of least squares, whose residual pass has already made the sums."""
    row_totals, squares, unscored = model.totals, residual_statistics.rss, unit_leverage_rows
    total_squares, constant_held_out = map(float, constant_squares)
    count = weight = 0.0 if unscored is None else unscored.size
    if unscored is not None and unscored.total_weights is not None:
        weight = float(unscored.total_weights.sum())
    rank = float(model.solution.rank)
    sums = _ResidualSums(rank, squares, residual_statistics.press, constant_held_out, count, weight)
    # Without an intercept, R² is relative to a prediction of zero, as in R.
    mean_squares = row_totals.mean * row_totals.response_sum
    total_squares += 0 if model.layout.intercept else mean_squares
    return _make_statistics(model, row_totals, sums, make_linear_notes(model)), GoodnessOfFit(
        loglik=compute_log_likelihood(row_totals, squares),
        r2=max(1 - squares / total_squares, 0.0)
        if total_squares > mean_squares * 1e-30
        else math.nan,
    )


def compute_log_likelihood(row_totals: Totals, rss: float) -> float:
    log_variance = math.log(2 * math.pi * rss / row_totals.n) if rss else -math.inf
    return (row_totals.log_weight_sum - row_totals.n * (1 + log_variance)) / 2


def get_aliased_names(model: LeastSquaresOperator) -> tuple[str, ...]:
    names = model.design.names
    kept = (
        set(model.design_indices.tolist())
        if model.solution.rank < len(names)
        else range(len(names))
    )
    return tuple(name for index, name in enumerate(names) if index not in kept)


def _make_statistics(
    operator: Operator, row_totals: Totals, sums: _ResidualSums, notes: Sequence[str]
) -> FitStatistics:
    frame, cv_method = operator.training.rows, operator.cv_method
    if sums.unscored_count:
        reason = "of leverage 1" if operator.settings is None else "with no held-out prediction"
        cv_method += f", without {format_count(int(sums.unscored_count), 'row')} {reason}"
    residual_df, scored_weight = (
        row_totals.n - sums.hat_trace,
        row_totals.total_weight - sums.unscored_weight,
    )
    is_scored = sums.unscored_count < row_totals.row_count
    # The rows that are held out also chose the settings. Mallows' Cp prices that at 2 σ² df / n.
    optimism = 1 + 2 * operator.tuning_df / row_totals.n
    cv_mse = optimism * sums.held_out_squares / scored_weight if is_scored else math.nan
    return FitStatistics(
        method=operator.method,
        n=row_totals.n,
        rows=row_totals.row_count,
        dropped_rows=frame.dropped_rows,
        weights=frame.inputs.weights,
        has_sampling_weights=frame.inputs.has_sampling_weights,
        counts=frame.inputs.counts,
        effective_df=sums.hat_trace,
        sigma=math.sqrt(sums.squares / residual_df) if residual_df > 1e-8 else math.nan,
        cv_rmse=math.sqrt(cv_mse),
        constant_cv_rmse=math.sqrt(sums.constant_held_out_squares / row_totals.total_weight),
        cv_method=cv_method,
        notes=(*frame.notes, *frame.inputs.make_dropped_rows_notes(frame.dropped_rows), *notes),
    )


def _sum_residuals(operator: Operator, row_totals: Totals, block: Block) -> _ResidualSums:
    residuals, leverages, held_out = operator.compute_row_diagnostics(block)
    weights = block.total_weights

    def sum_squares(values: np.ndarray) -> float:
        return values @ (values if weights is None else values * weights)

    count, weight, held_out_squares = 0, 0.0, sum_squares(held_out)
    if math.isnan(held_out_squares):
        is_unscored = np.isnan(held_out)
        count = int(is_unscored.sum())
        weight = count if weights is None else weights[is_unscored].sum()
        held_out_squares = sum_squares(np.where(is_unscored, 0.0, held_out))
    trace = leverages.sum() if block.counts is None else leverages @ block.counts
    constant = compute_null_sums_of_squares(row_totals, block)[1]
    return _ResidualSums(trace, sum_squares(residuals), held_out_squares, constant, count, weight)


def make_linear_notes(model: LeastSquaresOperator) -> list[str]:
    notes = describe_aliasing(model.design, model.layout, model.solution.null_space)
    if hint := make_absorption_hint(model.design, MIN_NOTED_LEVELS):
        notes.append(hint)
    if len(erased := model.solution.null_space.near_constant_columns):
        name = model.design.names[int(np.min(model.layout.order[erased]))]
        notes.append(
            f"{quote(name)} varies so little for its size that rounding may have erased what it "
            "adds. If it is a power or a product, use center() or poly()."
        )
    if not model.residual_df:
        notes.append(
            "There are as many coefficients as rows, so no standard errors can be estimated."
        )
    elif model.solution.is_exact_fit:
        notes.append(
            "The fit is perfect: the response is an exact function of the terms, so the residual "
            "variance is zero and there is nothing to test."
        )
    return notes
