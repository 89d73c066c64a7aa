"""Detect new rows that lie outside the training data."""

from collections.abc import Mapping
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from hatmatrix.engine.accumulators import CompositeAccumulator, ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.primitives.interpolation import mark_out_of_range
from hatmatrix.engine.threads import limit_blas_threads
from hatmatrix.formula.design import Design
from hatmatrix.linear.least_squares import LeastSquaresOperator, fit_least_squares
from hatmatrix.model.operator import Operator
from hatmatrix.prediction.coercion import get_input_roles
from hatmatrix.prediction.new_rows import NewBlock
from hatmatrix.records import Record

# A training row that is encoded again may differ from itself by rounding.
_RELATIVE_TOLERANCE = 1e-7
type Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class ExtrapolationDetector:
    """Flags a row if an input is out of range, or its leverage exceeds every training row's.

    Leverage is taken under `leverage_model`, less the part due to the row's factor levels: one
    rare level would otherwise set the maximum. `ranges` holds the minimum and maximum of each
    numeric input, and `level_sizes` the row count and total weight of each level of each factor.
    """

    ranges: Arrays
    level_sizes: Arrays
    leverage_model: Operator | None
    max_leverage: float

    @classmethod
    def fit(cls, operator: Operator) -> Self:
        design, frame, model = operator.design, operator.training.rows, operator.leverage_model
        # With nearly as many columns as rows, every new row has high leverage.
        if model is None and 2 * len(design.names) <= frame.inputs.source.size:
            # Aliased columns take many small factorizations, which BLAS threads slow down.
            with limit_blas_threads() if len(design.names) <= 1_000 else nullcontext():
                model = fit_least_squares(frame)
        names, roles = _list_numeric_inputs(design), get_input_roles(design)
        factory = partial(
            CompositeAccumulator,
            partial(ReduceAccumulator, partial(_compute_ranges, names), np.fmin),
            partial(ReduceAccumulator, partial(_count_levels, design)),
        )
        extremes, sizes = operator.scan_blocks(factory, roles)
        ranges = {name: np.array([x[0], -x[1]]) for name, x in zip(names, extremes, strict=True)}
        level_sizes = dict(zip(design.levels, sizes, strict=True))
        if model is None:
            return cls(ranges, level_sizes, None, np.inf)
        maximum = partial(ReduceAccumulator, partial(_find_max_leverage, model, level_sizes), max)
        (max_leverage,) = model.scan_blocks(maximum, roles if design.levels else {})
        return cls(ranges, level_sizes, model, max_leverage)

    def flag_rows(self, new: NewBlock, leverage: np.ndarray | None) -> np.ndarray:
        """Return a mask of the rows to flag. `leverage` is computed if it is None."""
        model, size = self.leverage_model, new.matrix.size
        mask = np.zeros(size, bool)
        for name, low, high in self._bounds:
            values: Any = new.columns[name]
            if values.ndim == 2:
                mask |= ((values < low) | (values > high)).any(axis=1)
            elif size > 1 or not np.isnan(values[0]):
                mark_out_of_range(values, low, high, mask)
        if model is None:
            return mask
        if leverage is None:
            arrays, _ = model.design.evaluate(new.columns, new.variables)
            matrix, is_estimable = model.encode_rows(
                model.layout.with_row_count(size), arrays, size
            )
            leverage = model.compute_unscaled_variance(matrix)
            mask |= False if is_estimable is None else ~is_estimable
        of_levels = _compute_level_leverage(model.design, self.level_sizes, new.variables)
        return mask | (leverage > (self.max_leverage + of_levels) * (1 + _RELATIVE_TOLERANCE))

    @cached_property
    def _bounds(self) -> list[tuple[Any, ...]]:
        return [(name, *(x.tolist() if x.ndim == 1 else x)) for name, x in self.ranges.items()]

    def to_record(self, operator: Operator) -> dict[str, Any]:
        model = self.leverage_model
        return {
            "ranges": self.ranges,
            "level_sizes": self.level_sizes,
            "geometry": None if model is None or model is operator else _remove_response(model),
            "reach": self.max_leverage,
        }

    @classmethod
    def from_record(cls, record: Record, operator: Operator) -> Self:
        design, model = operator.design, operator.leverage_model
        if record.has("geometry"):
            stored = record.get_record("geometry")
            model = LeastSquaresOperator.from_record(stored, design, operator.layout, None)
        shapes = {name: (2, width) for name, width in design.matrix_widths.items()}
        ranges = {
            name: record.get_record("ranges").get_floats(name, shapes.get(name, (2,)), False)
            for name in _list_numeric_inputs(design)
        }
        sizes = {
            text: record.get_record("level_sizes").get_floats(text, (2, len(levels)))
            for text, levels in design.levels.items()
        }
        return cls(ranges, sizes, model, record.get("reach", float))


def _remove_response(model: Operator) -> dict[str, Any]:
    """Return its record as of a zero response. The coefficients could reveal a row's response."""
    record = {key: copy(value) for key, value in model.to_record().items()}
    record["coefficients"][:] = record["residual"][1:] = record["centre"][0] = 0.0
    record["recipes"][record["derived"] == 0, 1:] = 0.0
    return record


def _list_numeric_inputs(design: Design) -> list[str]:
    return [name for name in design.inputs if design.kinds[name] in ("number", "date", "matrix")]


def _compute_ranges(names: list[str], block: Block) -> list[np.ndarray]:
    columns = (block.extras[name] for name in names)
    return [np.array([np.fmin.reduce(x), -np.fmax.reduce(x).astype(float)], float) for x in columns]


def _count_levels(design: Design, block: Block) -> list[np.ndarray]:
    variables = design.evaluate_variables(block.extras) if design.levels else {}
    sizes, weights = [], (block.counts, block.total_weights)
    for text, known in design.level_indices.items():
        codes = variables[text].get_indices(known)
        sizes.append(np.array([np.bincount(codes, w, len(known)) for w in weights], float))
    return sizes


def _compute_level_leverage(design: Design, sizes: Arrays, variables: Mapping[str, Any]) -> Any:
    return sum(
        (1 / sizes[text][1])
        .take(variables[text].get_level_indices(known), mode="clip")
        .take(variables[text].codes)
        for text, known in design.level_indices.items()
    )


def _find_max_leverage(model: Operator, sizes: Arrays, block: Block) -> tuple[float]:
    variables = model.design.evaluate_variables(block.extras) if model.design.levels else {}
    of_levels = _compute_level_leverage(model.design, sizes, variables)
    return (float((model.compute_unscaled_variance(block.matrix) - of_levels).max()),)
