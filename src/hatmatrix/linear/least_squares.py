"""The least-squares operator."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from hatmatrix.data.readers import Role
from hatmatrix.engine.accumulators import AccumulatorFactory
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.layout import Layout
from hatmatrix.engine.quadratic_form import make_quadratic_form
from hatmatrix.engine.totals import Totals
from hatmatrix.engine.transform import IDENTITY, BlockTransform, TransformedSource
from hatmatrix.formula.design import Design
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.linear.aliasing import compute_alias_priority
from hatmatrix.linear.projection import Projection
from hatmatrix.linear.residual_pass import ResidualPassOptions, compute_residuals_and_leverages
from hatmatrix.linear.solution_record import solution_from_record, solution_to_record
from hatmatrix.linear.solver import NoRowsError, OutOfRangeError, Solution, solve_least_squares
from hatmatrix.model.operator import BlockFunction, Operator, RowDiagnostics, RowFunction
from hatmatrix.records import Record
lazy from hatmatrix.linear.absorption.fitting import fit_absorbed


class LeastSquaresOperator(Operator):
    """A solved regression. Its training blocks are in the working basis, after `transform`.

    Attributes
    ----------
    design_indices : ndarray of shape (rank,)
        The design column of each working column.
    """

    kind = "least squares"

    def __init__(
        self,
        design: Design,
        layout: Layout,
        rows: ModelFrame | None,
        solution: Solution,
        totals: Totals,
        transform: BlockTransform = IDENTITY,
    ) -> None:
        super().__init__(design, layout, rows, solution.basis)
        self.solution, self.totals, self.transform = solution, totals, transform
        self.design_indices = layout.order[solution.basis.columns]

    @property
    def residual_df(self) -> int:
        return self.totals.n - self.solution.rank - self.transform.added_df

    @property
    def has_sampling_weights(self) -> bool:
        """Whether the weights of the training blocks are sampling weights. False without rows."""
        return self.has_rows and self.training.rows.inputs.has_sampling_weights

    def with_transform(self, transform: BlockTransform) -> LeastSquaresOperator:
        """Return the same solution, with training blocks that pass through `transform`."""
        state = self.training.rows, self.solution, self.totals
        return LeastSquaresOperator(self.design, self.layout, *state, transform)

    def scan_blocks(self, factory: AccumulatorFactory, extras: Mapping[str, Role] = {}) -> Any:
        if self.transform is not IDENTITY:
            extras = {**dict.fromkeys(self.transform.required_columns, "any"), **extras}
            factory = self.transform.wrap_accumulator(factory, self.view, list(extras))
        return super().scan_blocks(factory, extras)

    def to_design_order(self, values: np.ndarray | float) -> np.ndarray:
        """Return values of the working columns in design order, with NaN for aliased columns."""
        ordered = np.full(len(self.design.names), np.nan)
        ordered[self.design_indices] = values
        return ordered

    def to_correlation_matrix(self, covariance: np.ndarray) -> np.ndarray:
        """Return a covariance of the working columns as correlations, in design order."""
        sd = np.sqrt(np.maximum(covariance.diagonal(), 0))
        sd[sd == 0] = np.inf
        ordered = np.zeros((len(self.design.names),) * 2)
        ordered[np.ix_(self.design_indices, self.design_indices)] = covariance / sd / sd[:, None]
        np.fill_diagonal(ordered, 1.0)
        return (ordered + ordered.T) / 2

    def get_coefficients(self) -> np.ndarray:
        return self.to_design_order(self.solution.coefficients)

    def is_estimable(self, raw: DesignBlock) -> np.ndarray | None:
        null_space = self.solution.null_space
        return null_space.is_estimable(raw) if len(null_space.tolerance) else None

    def predict(self, new: DesignBlock) -> np.ndarray:
        return self.solution.predict(new)

    @property
    def leverage_model(self) -> Operator:
        return self

    def compute_calibration_data(self, block: Block, n: int) -> tuple[Any, ...]:
        residual, leverage, held_out = self.compute_row_diagnostics(block)
        return block.response - residual, held_out * np.sqrt(1 - leverage), leverage

    def compute_unscaled_variance(self, new: DesignBlock) -> np.ndarray:
        return self._unscaled_variance(new)

    @cached_property
    def _unscaled_variance(self) -> RowFunction:
        return make_quadratic_form(self.solution.gram_inverse)

    def make_weight_function(self, new: DesignBlock) -> BlockFunction:
        directions = new.multiply(self.solution.whitener.T).T @ self.solution.whitener.T
        return partial(self.transform.compute_prediction_weights, new, directions)

    def sum_rows(self, new: DesignBlock, coefficients: np.ndarray) -> np.ndarray:
        return new.multiply_transposed(coefficients.T).T

    def make_sum_weight_function(self, sums: np.ndarray) -> BlockFunction:
        return self.make_weight_function(DesignBlock(np.ascontiguousarray(sums.T)))

    def fit_responses(self, responses: BlockFunction) -> RowFunction:
        if self.transform is not IDENTITY:
            return super().fit_responses(responses)
        return Projection(self.solution.whitener).fit_responses(self, responses)

    def compute_row_diagnostics(self, block: Block) -> RowDiagnostics:
        solution = self.solution
        estimates = solution.working_coefficients, solution.gram_inverse
        if (loo := self.transform.compute_leave_one_out(block, *estimates)) is not None:
            residuals = solution.compute_residuals(block)
            return RowDiagnostics(residuals, loo[0], residuals + loo[1])
        residuals, leverages = compute_residuals_and_leverages(self._residual_options, block)
        return RowDiagnostics.from_loo_formula(residuals, leverages)

    @cached_property
    def _residual_options(self) -> ResidualPassOptions:
        return ResidualPassOptions(self.solution)

    def to_record(self) -> dict[str, Any]:
        return solution_to_record(self.solution) | {"totals": np.array(self.totals, float)}

    @classmethod
    def from_record(
        cls, record: Record, design: Design, layout: Layout, rows: ModelFrame | None
    ) -> Self:
        solution = solution_from_record(record, layout)
        totals = Totals.from_sums(record.get_floats("totals", (5,)).tolist())
        is_positive = totals.row_count > 0 and totals.total_weight > 0
        record.check(is_positive and totals.n >= solution.rank, "totals")
        return cls(design, layout, rows, solution, totals)


def fit_least_squares(
    rows: ModelFrame, transform: BlockTransform = IDENTITY
) -> LeastSquaresOperator:
    if rows.design.formula.absorbed:
        return fit_absorbed(rows)
    source = rows if transform is IDENTITY else TransformedSource(rows, transform)
    priority = compute_alias_priority(rows.design)[rows.layout.order]
    try:
        [(solution, totals)] = solve_least_squares(source, priority)
    except NoRowsError:
        raise rows.inputs.make_no_rows_error() from None
    except OutOfRangeError as error:
        raise rows.make_range_error(error.column_index) from None
    return LeastSquaresOperator(rows.design, rows.layout, rows, solution, totals, transform)


def to_dense_frame(frame: ModelFrame) -> ModelFrame:
    """Return the same rows with dense indicator columns, for a transform that mixes levels."""
    if not frame.layout.sparse:
        return frame
    dense = ModelFrame(frame.inputs, frame.design, sparse=())
    dense.notes = frame.notes
    return dense
