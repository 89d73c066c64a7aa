"""The least-squares solver: factorize the design once, then solve for each response."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.engine import extended_precision
from hatmatrix.engine.accumulators import CompositeAccumulator, ReduceAccumulator
from hatmatrix.engine.block import Block, BlockSource, NormalEquations, NormalEquationsAccumulator
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.layout import Layout
from hatmatrix.engine.totals import Totals, compute_totals
from hatmatrix.linear.basis import Basis
from hatmatrix.linear.factorization import (
    EPSILON,
    MAX_PASSES,
    RELAXED_TOLERANCES,
    STRICT_TOLERANCES,
    Factorization,
    Tolerances,
    compute_normal_equations,
    factorize_design,
)

MAGNITUDE_LIMITS = (1e-140, 1e145)


class NoRowsError(ArithmeticError):
    """No row is usable."""


class OutOfRangeError(ArithmeticError):
    """The squares of a column leave the range of float64. Responses follow the design's columns."""

    def __init__(self, column_index: int) -> None:
        self.column_index = column_index


class Solution:
    """One response's coefficients on a `Factorization`, whose attributes it shares.

    Attributes
    ----------
    working_coefficients : ndarray of shape (rank,)
        Of the working response on the working columns.
    coefficients : ndarray of shape (rank,)
        Of the raw response on the raw columns ``basis.columns``.
    perfect : bool
        Whether the residuals are within the rounding error of the data.
    """

    def __init__(
        self,
        factorization: Factorization,
        basis: Basis,
        working_coefficients: np.ndarray,
        coefficients: np.ndarray,
        perfect: bool,
    ) -> None:
        self.factorization, self.basis, self.rank = factorization, basis, basis.width
        self.working_coefficients, self.coefficients = working_coefficients, coefficients
        self.is_exact_fit, self.null_space = perfect, factorization.null_space
        self.whitener, self.gram_inverse = factorization.whitener, factorization.gram_inverse
        self.correlation_factor, self.influence = (
            factorization.correlation_factor,
            factorization.influence,
        )
        self.unscaled_se = factorization.unscaled_se

    def compute_residuals(self, block: Block) -> np.ndarray:
        """Return the residuals of a block in the working basis: exactly zero for an exact fit."""
        if self.is_exact_fit:
            return np.zeros(block.size)
        return block.responses[0] - block.matrix.multiply(self.working_coefficients)

    def predict(self, new: DesignBlock) -> np.ndarray:
        """Return the predictions of the raw response for rows in the working basis."""
        return new.multiply(self.prediction_coefficients) + self.basis.response_centre[0]

    @cached_property
    def prediction_coefficients(self) -> np.ndarray:
        """Of the centred response on the working columns."""
        subtracted = self.basis.response_coefficients
        if subtracted is None:
            return self.working_coefficients
        return self.working_coefficients + self.basis.to_working(subtracted[0])


class _Projection(NamedTuple):
    """A working response regressed on the working columns."""

    working_coefficients: np.ndarray
    raw_coefficients: np.ndarray
    growth: float  # the norm of the terms that cancel in the residual, in working columns
    residual_bound: float  # an upper bound on the norm of the residual
    rounding: float  # the residual norm that rounding in the data can explain
    is_exact: bool
    is_accurate: bool


def solve_least_squares(
    rows: BlockSource, priority: np.ndarray, first_pass: tuple[NormalEquations, Any] | None = None
) -> list[tuple[Solution, Totals]]:
    """Regress each response on the design. `priority` is as in `factorize_design`.

    Costs one pass and O(p³) for a well-conditioned problem, and a few more passes otherwise.
    `first_pass` is the result of that pass over the raw columns, if the caller has made it.
    """
    layout = rows.layout
    tolerances = STRICT_TOLERANCES if layout.is_small else RELAXED_TOLERANCES
    basis = Basis.from_sample(layout, rows.read_head())
    products = partial(NormalEquationsAccumulator, layout.width, layout.response_count)
    equations, sums = first_pass or rows.scan_blocks(
        partial(CompositeAccumulator, products, partial(ReduceAccumulator, compute_totals)), basis
    )
    if not sums:
        raise NoRowsError
    all_totals = [Totals.from_sums(sums, index) for index in range(layout.response_count)]
    raw_norms = _compute_raw_norms(rows, basis, equations)
    factorization, basis, equations, amplification = factorize_design(
        rows,
        basis,
        equations,
        raw_norms[: layout.width],
        all_totals[0].total_weight,
        priority,
        tolerances,
    )

    project = partial(_project, factorization, raw_norms, layout, tolerances)
    indices = range(layout.response_count)
    projections = [project(basis, equations, index) for index in indices]
    for _ in range(MAX_PASSES):
        if all(projection.is_accurate for projection in projections):
            break
        subtracted = np.array([projection.raw_coefficients for projection in projections])
        basis = replace(
            basis, response_centre=np.zeros(len(indices)), response_coefficients=subtracted
        )
        equations = compute_normal_equations(rows, basis)
        projections = [project(basis, equations, index) for index in indices]

    unscaled_se, gradients = factorization.unscaled_se, None
    bases = [basis.select_response(index) for index in indices]
    needs_refinement = partial(_needs_refinement, unscaled_se, amplification, tolerances, sums[1])
    if any(map(needs_refinement, bases, projections, strict=True)):
        compute = partial(_compute_gradients, [each.raw_coefficients for each in projections])
        gradients = rows.scan_blocks(
            partial(ReduceAccumulator, compute, extended_precision.add_exactly)
        )

    results = []
    for index, projection in enumerate(projections):
        coefficients = projection.raw_coefficients[basis.columns]
        if gradients is not None:
            gradient = basis.convert_cross_products(gradients[index])
            coefficients += unscaled_se * (factorization.influence @ gradient)
        if projection.is_exact:
            # A coefficient that rounding in the response can explain is zero.
            coefficients[np.abs(coefficients) <= projection.rounding * unscaled_se] = 0.0
        estimates = projection.working_coefficients, coefficients, projection.is_exact
        results.append((Solution(factorization, bases[index], *estimates), all_totals[index]))
    return results


def _compute_raw_norms(rows: BlockSource, basis: Basis, equations: NormalEquations) -> np.ndarray:
    """Return the norms of the raw columns and then of the responses, and check their range."""
    layout, (xx, yx, yy) = rows.layout, equations
    squares = np.concatenate([xx.diagonal(), yy])
    with np.errstate(all="ignore"):
        if layout.intercept:
            centre = np.zeros(len(squares))
            centre[: layout.dense_width], centre[layout.width :] = (
                basis.centre,
                basis.response_centre,
            )
            squares += centre * (2 * np.concatenate([xx[0], yx[:, 0]]) + centre * xx[0, 0])
        norms = np.sqrt(np.abs(squares))
    low, high = MAGNITUDE_LIMITS
    if not low < norms.min() <= norms.max() < high:
        (max_abs,) = rows.scan_blocks(partial(ReduceAccumulator, compute_max_abs, np.maximum))
        unsafe = ~(norms < high) | ((norms <= low) & (max_abs > 0))
        if unsafe.any():
            raise OutOfRangeError(layout.find_design_index(unsafe))
    return norms


def compute_max_abs(block: Block) -> tuple[np.ndarray]:
    """Return the maximum absolute value of each regressor and then of each response."""
    return (np.append(block.matrix.compute_max_abs(), np.abs(block.responses).max(axis=1)),)


def _project(
    factorization: Factorization,
    raw_norms: np.ndarray,
    layout: Layout,
    tolerances: Tolerances,
    basis: Basis,
    equations: NormalEquations,
    index: int,
) -> _Projection:
    scores, yy = equations.yx[index] @ factorization.whitener, float(equations.yy[index])
    working = factorization.whitener @ scores
    raw = basis.to_raw(working)
    if basis.response_coefficients is not None:
        raw += basis.response_coefficients[index]
    elif layout.intercept:
        raw[0] += basis.response_centre[index]
    rss = max(yy - float(scores @ scores), 0.0)
    growth = yy + float((working * equations.xx.diagonal()) @ working)
    bound = math.sqrt(rss + 50 * EPSILON * growth)
    x_terms, y_norm = np.abs(raw) * raw_norms[: layout.width], raw_norms[layout.width + index]
    term_norm = y_norm + x_terms.sum()
    by_value = layout.response_rounding[index] * y_norm + x_terms @ layout.rounding
    rounding = min(layout.response_epsilon[index] * term_norm, by_value)
    is_exact = bool(bound <= max(10 * EPSILON * term_norm, rounding))
    # Residuals are formed row by row, so a response tolerates more cancellation than a regressor.
    is_accurate = is_exact or growth <= tolerances.amplification**2 * rss
    return _Projection(working, raw, math.sqrt(growth), bound, rounding, is_exact, is_accurate)


def _needs_refinement(
    unscaled_se: np.ndarray,
    amplification: float,
    tolerances: Tolerances,
    row_count: float,
    basis: Basis,
    projection: _Projection,
) -> bool:
    """Return whether the estimated rounding error of any coefficient exceeds `tolerances`."""
    is_strict = tolerances is STRICT_TOLERANCES
    is_residualized = len(basis.residualized_indices) > 0 or basis.response_coefficients is not None
    if not basis.width:
        return False
    if projection.is_exact or (is_residualized and is_strict):
        return True
    rounding = unscaled_se * (EPSILON / 2 * math.sqrt(amplification) * projection.growth)
    centring = np.abs(projection.working_coefficients[: len(basis.centre)]) @ np.abs(basis.centre)
    rounding[0] += EPSILON / 2 * (centring + abs(basis.response_centre[0]))
    magnitude = np.abs(projection.raw_coefficients[basis.columns])
    # Some coefficients are near zero by chance; digits far below their standard error are moot.
    se = unscaled_se * (projection.residual_bound / math.sqrt(row_count))
    if is_residualized or (is_strict and (row_count <= 100 or amplification > 100)):
        se = np.minimum(se, magnitude)
    bound = np.maximum(tolerances.relative * magnitude, tolerances.relative_to_se * se)
    return bool(np.count_nonzero(rounding > bound))


def _compute_gradients(
    coefficients: list[np.ndarray], block: Block
) -> list[extended_precision.DoubleDouble]:
    """Return X'W(y - Xb) for each response of a raw block, in extended precision."""
    gradients, weights = [], block.total_weights
    for response, estimates in zip(block.responses, coefficients, strict=True):
        negated_fit = extended_precision.multiply_block(block.matrix, -estimates, 2)
        high, low = extended_precision.normalize_pair(
            extended_precision.add_exactly(negated_fit, (response, extended_precision.ZERO))
        )
        if weights is not None:
            high, remainder = extended_precision.multiply_exactly(high, weights)
            low = low * weights + remainder
        gradients.append(extended_precision.multiply_block_transposed(block.matrix, (high, low), 2))
    return gradients
