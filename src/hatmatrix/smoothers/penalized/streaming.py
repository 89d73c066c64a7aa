"""What `Ridge` and `Spline` share: centred passes over the rows, and a record without them."""

from functools import partial
from typing import Any, Self

import numpy as np

from hatmatrix.engine.accumulators import (
    AccumulatorFactory,
    CompositeAccumulator,
    ReduceAccumulator,
)
from hatmatrix.engine.layout import Layout
from hatmatrix.engine.primitives.bspline import SquaredNorm
from hatmatrix.engine.totals import Totals, compute_totals
from hatmatrix.formula.design import Design
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.linear.basis import Basis
from hatmatrix.linear.solver import MAGNITUDE_LIMITS, compute_max_abs
from hatmatrix.records import Record
from hatmatrix.smoothers.penalized.operator import PenalizedOperator, PenalizedSolution


class StreamingOperator(PenalizedOperator):
    view: Basis
    totals: Totals | None = None

    def __init__(
        self,
        design: Design,
        layout: Layout,
        rows: ModelFrame | None,
        view: Basis,
        solution: PenalizedSolution,
    ) -> None:
        super().__init__(design, layout, rows, view)
        self.solution, self.response_centre = solution, float(view.response_centre[0])

    @property
    def effect_interval_refusal(self) -> str | None:  # type: ignore[override]
        return self.mean_interval_refusal

    def to_record(self) -> dict[str, Any]:
        record = {"centre": np.append(self.response_centre, self.view.centre)}
        if terms := self.mse_terms:
            return record | self.solution.to_record() | {"mse_root": terms[0].root, "mse": terms[1]}
        return record | self.solution.to_record()

    @classmethod
    def read_solution(
        cls, record: Record, design: Design, layout: Layout, rows: ModelFrame | None, width: int
    ) -> Self:
        """Restore what `to_record` writes here, for a solution in `width` columns."""
        view = read_view(record, layout)
        operator = cls(design, layout, rows, view, PenalizedSolution.from_record(record, width))
        # Format 1 lacks these: without the rows, its intervals for the mean omit the bias.
        if (constant := record.get_optional("mse", float)) is not None:
            record.check(0 <= constant < np.inf, "mse")
            root = record.get_floats("mse_root", operator.solution.root.shape)
            operator.mse_terms = SquaredNorm(root), constant
        return operator


def read_view(record: Record, layout: Layout) -> Basis:
    centre = record.get_floats("centre", (1 + layout.dense_width,))
    return Basis.from_centres(layout.width, centre[1:], centre[:1])


def make_centring(rows: ModelFrame) -> Basis:
    """Return a transform that centres the dense columns on their first rows, given an intercept."""
    if (head := rows.read_head()) is not None:
        (sizes,), (low, high) = compute_max_abs(head), MAGNITUDE_LIMITS
        _reject_columns(rows, (sizes > 0) & ((sizes < low) | (sizes > high)))
    return Basis.from_sample(rows.layout, head)


def scan_with_totals(
    rows: ModelFrame, view: Basis, factory: AccumulatorFactory
) -> tuple[Any, Totals]:
    result, sums = rows.scan_blocks(
        partial(CompositeAccumulator, factory, partial(ReduceAccumulator, compute_totals)), view
    )
    if not sums:
        raise rows.inputs.make_no_rows_error()
    return result, Totals.from_sums(sums)


def check_overflow(rows: ModelFrame, squares: np.ndarray) -> None:
    """Reject infinite sums of squares. `squares` starts with the response's and the columns'."""
    _reject_columns(rows, ~np.isfinite(np.roll(squares[: 1 + rows.layout.width], -1)))


def _reject_columns(rows: ModelFrame, mask: np.ndarray) -> None:
    if mask.any():
        raise rows.make_range_error(rows.layout.find_design_index(mask))
