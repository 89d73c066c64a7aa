"""Fit with absorbed effects: find the levels, solve for the effects, regress what they leave."""

import math
from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.data.columns import find_missing
from hatmatrix.data.source import Chunk
from hatmatrix.engine.accumulators import (
    AccumulatorFactory,
    CompositeAccumulator,
    MappedAccumulator,
    ReduceAccumulator,
)
from hatmatrix.engine.block import (
    Block,
    ColumnTransform,
    NormalEquations,
    NormalEquationsAccumulator,
)
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.layout import Layout
from hatmatrix.engine.totals import compute_totals
from hatmatrix.errors import DataError, quote
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.linear.absorption.cells import (
    CellAccumulator,
    Cells,
    remove_singletons,
    reuse_thread_pool,
)
from hatmatrix.linear.absorption.encoding import NO_VALUES, EffectEncoder
from hatmatrix.linear.absorption.levels import KeyReader
from hatmatrix.linear.absorption.operator import AbsorbedOperator
from hatmatrix.linear.absorption.solver import EffectSolver
from hatmatrix.linear.absorption.system import EffectSystem
from hatmatrix.linear.absorption.transform import Absorption, LevelSumAccumulator, attach_codes
from hatmatrix.linear.aliasing import compute_alias_priority
from hatmatrix.linear.basis import Basis
from hatmatrix.linear.solver import MAGNITUDE_LIMITS, OutOfRangeError, Solution, solve_least_squares

_HEAD_ROWS = 2_000
# Subtracting the effects' cross-products loses digits, unless this much of every direction is left.
_MIN_WITHIN_FRACTION = 1e-3


class _WithinSource(NamedTuple):
    """The residualized rows, with a pass's column transform applied last."""

    frame: ModelFrame
    centring: Basis
    absorption: Absorption
    layout: Layout

    def read_head(self) -> None:
        return None

    def scan_blocks(
        self,
        factory: AccumulatorFactory,
        view: ColumnTransform | None = None,
        extras: Sequence[str] = (),
    ) -> Any:
        wrapped = self.absorption.with_basis(view).wrap_accumulator(factory, view, extras)
        return self.frame.scan_blocks(wrapped, self.centring, self.absorption.required_columns)


def fit_absorbed(frame: ModelFrame) -> AbsorbedOperator:
    """Make a pass for the levels, one for their sums, and more for an ill-conditioned design."""
    design, layout, head = frame.design, frame.layout, frame.read_head()
    centring = _choose_centring(layout.width, head)
    # Reading the keys alone is much faster, and is correct unless some row turns out to be dropped.
    is_complete = head is not None and head.size == head.positions[-1] + 1
    for is_assumed_complete in (True, False) if is_complete else (False,):
        encoder, cells, is_checked = _read_levels(frame, centring, is_assumed_complete)
        table, gram, totals = _sum_by_level(frame, centring, encoder)
        if is_checked or not frame.dropped_rows.missing:
            break
    if not (is_in_range := gram.diagonal() < MAGNITUDE_LIMITS[1] ** 2).all():
        raise frame.make_range_error(layout.find_design_index(np.roll(~is_in_range, -1)))
    with reuse_thread_pool():
        solver = EffectSolver(EffectSystem.from_cells(cells, encoder), encoder)
        squares = np.pad(gram.diagonal(), (0, table.shape[1] - len(gram)))
        within = gram - solver.solve(table[: encoder.width], squares)[: len(gram), : len(gram)]
    factors, rank = range(len(encoder.factors)), _count_effects(cells, encoder, solver)
    nesting = np.array([[cells.is_nested(inner, outer) for outer in factors] for inner in factors])
    absorption = Absorption(encoder, solver.system, table, rank, nesting)
    absorption.solver = solver

    source, norms = (
        _WithinSource(frame, centring, absorption, copy(layout)),
        np.sqrt(gram.diagonal()),
    )
    equations = NormalEquations(within[1:, 1:], within[:1, 1:], within[0, :1])
    scale = np.where(norms > 0, norms, np.inf)
    if (
        layout.is_small
        or np.linalg.eigvalsh(within / scale / scale[:, None])[0] < _MIN_WITHIN_FRACTION
    ):
        equations = source.scan_blocks(partial(NormalEquationsAccumulator, layout.width))
    is_absorbed = _set_rounding_errors(source, equations, norms, totals[2], solver.tolerance)
    priority = compute_alias_priority(design)[layout.order]
    try:
        [(solution, totals)] = solve_least_squares(source, priority, (equations, totals))
    except OutOfRangeError as error:
        raise frame.make_range_error(error.column_index) from None
    is_absorbed &= (norms[1:] > 0) | (centring.centre != 0)
    others = tuple(pair for pair in solution.null_space.dependencies if not is_absorbed[pair[0]])
    solution.null_space = null_space = solution.null_space._replace(dependencies=others)
    null_space.tolerance[:, 0] = 1e-6 * np.abs(null_space.directions) @ norms[1:]
    null_space.tolerance[:] *= [1 / math.sqrt(totals.total_weight), 0.0]
    total = squares[0] - totals.total_weight * (totals.mean - centring.response_centre[0]) ** 2
    sums_of_squares = total, equations.yy[0], _compute_rss(source, solution, equations)
    model = AbsorbedOperator(
        design,
        layout,
        frame,
        solution,
        totals,
        absorption,
        centring,
        [*map(float, sums_of_squares)],
    )
    model.absorbed_columns = layout.order[is_absorbed].tolist()
    return model


def _choose_centring(width: int, head: Block | None) -> Basis:
    if head is None:
        return Basis.from_centres(width, np.zeros(width), np.zeros(1))
    return Basis.from_centres(width, head.matrix.dense.mean(axis=1), head.responses.mean(axis=1))


def _sum_by_level(
    frame: ModelFrame, centring: Basis, encoder: EffectEncoder
) -> tuple[np.ndarray, np.ndarray, Any]:
    """Return D'WZ and Z'WZ for the centred response and regressors Z, and the totals."""
    # Each partition has its own sums for every level.
    frame.limit_partitions(max(frame.inputs.source.size // (8 * encoder.width), 2))
    accumulators = partial(
        CompositeAccumulator,
        partial(LevelSumAccumulator, encoder, 1 + frame.layout.width),
        partial(NormalEquationsAccumulator, frame.layout.width),
        partial(ReduceAccumulator, compute_totals),
    )
    attach = partial(MappedAccumulator, partial(attach_codes, encoder), accumulators)
    table, (xx, yx, yy), totals = frame.scan_blocks(attach, centring, encoder.column_names)
    return table, np.block([[yy[None], yx], [yx.T, xx]]), totals


def _to_key_block(chunk: Chunk) -> Block | None:
    if any(find_missing(values) is not None for values in chunk.columns.values()):
        return None
    positions = range(chunk.start, chunk.start + chunk.size)
    return Block(DesignBlock(NO_VALUES), NO_VALUES, NO_VALUES, positions, extras=chunk.columns)


def _read_levels(
    frame: ModelFrame, centring: Basis, is_assumed_complete: bool
) -> tuple[EffectEncoder, Cells, bool]:
    """Also return whether the rows that the fit drops were left out."""
    reader, inputs = KeyReader(frame.design, frame.design.formula.absorbed), frame.inputs
    names, accumulator, all_cells = inputs.auxiliary_columns, partial(CellAccumulator, reader), None
    with np.errstate(all="ignore"):
        reader.infer_encoding(inputs.source.head(names, _HEAD_ROWS).columns)
    is_weighted = inputs.weights is not None or inputs.counts is not None
    if is_assumed_complete and reader.is_plain and not (is_weighted or frame.layout.is_small):
        all_cells = frame.scan_columns(
            names, partial(MappedAccumulator, _to_key_block, accumulator)
        )
    if is_checked := all_cells is None or all_cells.sizes[0].sum() < inputs.source.size:
        all_cells = frame.scan_blocks(accumulator, centring, names)
    if all_cells is None:
        raise inputs.make_no_rows_error()
    cells, codes = remove_singletons(all_cells)
    if not cells.codes.size:
        level_counts = [len(index) for index in all_cells.indexes]
        label = reader.factors[int(np.argmax(level_counts))].label
        raise DataError(
            f"every row is a singleton, which its own fixed effect fits exactly: {quote(label)} "
            "has too many levels. After '|', name factors whose levels repeat. Instrumental "
            "variables are not supported."
        )
    singleton_count = all_cells.codes.shape[1] - cells.codes.shape[1]
    encoder = EffectEncoder(reader, cells.indexes, cells.sizes, singleton_count)
    if cells.spans is not None and not inputs.source.is_distributed:
        encoder.row_codes = codes, cells.spans
    return encoder, cells, is_checked


def _count_effects(cells: Cells, encoder: EffectEncoder, solver: EffectSolver) -> int:
    """Return the rank of D, or an upper bound from the components of each pair of factors."""
    system, order = solver.system, encoder.order
    rank = int(np.count_nonzero(system.scales))
    if solver.rank is not None and len(encoder.slots) != 2:
        return rank + solver.rank
    for slot in encoder.slots[len(system.orthogonalizer) :]:
        start = slot.offset - system.eliminated_count
        redundant = [int((system.inverse_diagonal[start : start + slot.size] == 0).sum())]
        for earlier in order[: order.index(slot.factor)]:
            if any(other.variable == slot.variable for other in encoder.get_slots(earlier)):
                redundant.append(cells.count_components(earlier, slot.factor))
        rank += slot.size - int(max(redundant))
    return rank


def _set_rounding_errors(
    source: _WithinSource,
    equations: NormalEquations,
    norms: np.ndarray,
    total_weight: float,
    tolerance: float,
) -> np.ndarray:
    """Tell the solver how few digits the residualized columns have. Mask those that have none."""
    layout, within = source.layout, np.sqrt(np.append(equations.yy, equations.xx.diagonal()))
    centres = np.append(source.centring.response_centre, source.centring.centre)
    raw_norms = norms + np.abs(centres) * math.sqrt(total_weight)
    errors = np.append(layout.response_rounding, layout.rounding) * raw_norms
    errors += (1e-10 if tolerance else 1e-14) * norms
    epsilon = 3 * tolerance + errors / np.maximum(within, errors + 1e-300)
    is_absorbed = epsilon[1:] >= 0.1
    equations.xx[is_absorbed] = equations.xx[:, is_absorbed] = equations.yx[:, is_absorbed] = 0.0
    # These become unit vectors of pure error, so they are aliased with no other column.
    equations.xx[is_absorbed, is_absorbed] = 1.0
    layout.epsilon = layout.rounding = np.where(is_absorbed, 1.0, epsilon[1:])
    layout.response_epsilon = layout.response_rounding = 10 * epsilon[:1]
    return is_absorbed


def _compute_rss(source: _WithinSource, solution: Solution, equations: NormalEquations) -> float:
    if solution.is_exact_fit:
        return 0.0
    columns, coefficients = solution.basis.columns, solution.coefficients
    rss = equations.yy[0] - equations.yx[0, columns] @ coefficients
    if 1e3 * rss < equations.yy[0] + equations.xx.diagonal()[columns] @ coefficients**2:
        sum_squares = partial(ReduceAccumulator, partial(_sum_squared_residuals, solution))
        (rss,) = source.scan_blocks(sum_squares, solution.basis)
    return float(rss)


def _sum_squared_residuals(solution: Solution, block: Block) -> tuple[float]:
    residuals, weights = solution.compute_residuals(block), block.total_weights
    return (residuals @ (residuals if weights is None else residuals * weights),)
