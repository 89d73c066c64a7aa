"""Solve several responses that have the same rows and regressors on one factorization."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hatmatrix.engine import driver
from hatmatrix.engine.accumulators import AccumulatorFactory, ListAccumulator, MappedAccumulator
from hatmatrix.engine.block import Block, ColumnTransform
from hatmatrix.engine.totals import Totals
from hatmatrix.formula.design import Design
from hatmatrix.formula.expressions import Evaluator, iter_row_inputs
from hatmatrix.formula.inputs import take_rows
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.formula.rounding import compute_rounding_errors
from hatmatrix.linear.aliasing import compute_alias_priority
from hatmatrix.linear.solver import Solution, solve_least_squares


def solve_responses(frame: ModelFrame, designs: Sequence[Design]) -> list[tuple[Solution, Totals]]:
    """Regress the response of each of `designs` on the rows and regressors of `frame`.

    Raises an `ArithmeticError` if any response is not finite or is out of range.
    """
    priority = compute_alias_priority(frame.design)[frame.layout.order]
    return solve_least_squares(_StackedResponses(frame, designs), priority)


class _StackedResponses:
    """The blocks of a frame, with the responses of `designs` in place of its own."""

    def __init__(self, frame: ModelFrame, designs: Sequence[Design]) -> None:
        self._frame, self._designs = frame, designs
        self._names = list({n: None for d in designs for n in iter_row_inputs(d.formula.response)})
        # `is_small` stays that of one response, since it selects the solver's tolerances.
        self.layout = layout = copy(frame.layout)
        errors = np.array([compute_rounding_errors(d, frame.inputs.source) for d in designs])
        layout.response_epsilon, layout.response_rounding = errors[:, :, -1].T
        layout.response_count = len(designs)
        self._blocks: list[Block] | None = None
        if layout.is_small:
            self._blocks = self.scan_blocks(partial(ListAccumulator, copy))

    def read_head(self) -> Block | None:
        if self._blocks is not None:
            return self._blocks[0] if self._blocks else None
        if (head := self._frame.read_head()) is None:
            return None
        rows = head.row_indices
        columns = self._frame.inputs.source.head(self._names, int(rows[-1]) + 1).columns
        return _stack_responses(self._designs, None, replace(head, extras=take_rows(columns, rows)))

    def scan_blocks(
        self,
        factory: AccumulatorFactory,
        view: ColumnTransform | None = None,
        extras: Sequence[str] = (),
    ) -> Any:
        if self._blocks is not None:
            blocks = self._blocks if view is None else [*map(view.transform_block, self._blocks)]
            return driver.fold_partitions([blocks.__iter__], factory)
        stack = partial(_stack_responses, self._designs, view)
        mapped = partial(MappedAccumulator, stack, factory)
        return self._frame.scan_blocks(mapped, None, self._names)


def _stack_responses(
    designs: Sequence[Design], view: ColumnTransform | None, block: Block
) -> Block:
    responses = np.empty((len(designs), block.size))
    with np.errstate(all="ignore"):
        for row, design in zip(responses, designs, strict=True):
            evaluator = Evaluator(block.extras, design.states)
            row[:] = evaluator.evaluate_numeric(design.formula.response)
        if block.offset is not None:
            responses -= block.offset
    if not np.isfinite(responses).all():
        raise FloatingPointError("a response is not finite")
    block = replace(block, responses=responses, raw_responses=responses, extras={})
    return block if view is None else view.transform_block(block)
