"""Evaluate a fit on the training rows with some inputs set or differentiated."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from hatmatrix.data.columns import Values
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.layout import IndicatorColumns
from hatmatrix.formula.derivatives import Differentiator, has_input
from hatmatrix.formula.design import Design
from hatmatrix.formula.expressions import Evaluator
from hatmatrix.formula.syntax import Node
from hatmatrix.model.operator import Operator
lazy from hatmatrix.prediction.effects.retransformation import Retransformation

_MAX_DISTINCT_VALUES = 64
_MAX_STACKED_ARRAYS = 32
# The half-width of a central difference, as a fraction of the variable's scale.
_RELATIVE_STEP = 1e-4

type Columns = Mapping[str, Values]


class ColumnSummary(NamedTuple):
    """`distinct` lists the values if there are few, and is otherwise None."""

    size: float
    mean: float
    sd: float
    low: float
    high: float
    distinct: np.ndarray | None

    @classmethod
    def from_values(cls, values: np.ndarray, counts: np.ndarray | None) -> Self:
        if not (is_finite := np.isfinite(values)).all():
            values, counts = values[is_finite], None if counts is None else counts[is_finite]
        if not len(values):
            return cls(0, 0.0, 0.0, np.inf, -np.inf, values)
        mean = np.average(values, weights=counts)
        sd = np.average((values - mean) ** 2, weights=counts) ** 0.5
        is_discrete = len(np.unique(values[:200])) <= _MAX_DISTINCT_VALUES
        size = len(values) if counts is None else counts.sum()
        distinct = np.unique(values)[: _MAX_DISTINCT_VALUES + 1] if is_discrete else None
        return cls(size, mean, sd, values.min(), values.max(), distinct)

    @classmethod
    def from_parts(cls, parts: Sequence[Self]) -> Self:
        sizes, means, sds, lows, highs = np.array([part[:5] for part in parts]).T
        mean = sizes @ means / sizes.sum()
        sd = math.sqrt(sizes @ (sds**2 + (means - mean) ** 2) / sizes.sum())
        lists = [part.distinct for part in parts if part.distinct is not None]
        distinct = np.unique(np.concatenate(lists)) if len(lists) == len(parts) else None
        if distinct is not None and len(distinct) > _MAX_DISTINCT_VALUES:
            distinct = None
        return cls(sizes.sum(), mean, sd, lows.min(), highs.max(), distinct)

    @property
    def is_binary(self) -> bool:
        return self.distinct is not None and self.distinct.tolist() == [0, 1]

    @property
    def spacing(self) -> float:
        """The median distance between adjacent values, or 0 for a continuous variable."""
        if self.distinct is None or len(self.distinct) < 2:
            return 0.0
        return float(np.median(np.diff(self.distinct)))


class Slope(NamedTuple):
    """The derivative with respect to an input, or its difference quotient over `width`."""

    name: str
    column: int | None
    summary: ColumnSummary | None = None
    width: float = 0.0

    def get_values(self, design: Design, columns: Columns) -> np.ndarray:
        node = design.formula.input_nodes[self.name]
        values = Evaluator(columns, design.states).evaluate_numeric(node)
        return values if self.column is None else values[self.column]

    def shift_columns(
        self, design: Design, columns: Columns, relative_step: float
    ) -> tuple[Columns, Columns, np.ndarray]:
        """Return the rows at the upper and lower ends of the difference, and 1 / its width."""
        assert self.summary is not None
        x, (_, _, sd, low, high, _) = self.get_values(design, columns), self.summary
        # A variable of one sign may be in a logarithm, whose scale is the distance from zero.
        floor = 0.0 if low * high > 0 else 1.0 if low == 0 else np.inf
        step = self.width / 2 or relative_step * np.minimum(sd or 1.0, np.maximum(abs(x), floor))
        ends = [x + step, x - step]
        if self.width and self.summary.is_binary and step >= 1:
            ends = [np.ones_like(x), np.zeros_like(x)]
        elif self.width and low < high:
            ends = [
                np.minimum(ends[0], np.maximum(x, high)),
                np.maximum(ends[1], np.minimum(x, low)),
            ]
        inverse_width = 1 / (ends[0] - ends[1])
        if self.column is not None:
            is_column = np.arange(design.matrix_widths[self.name]) == self.column
            ends = [
                np.where(is_column, end[:, None], np.asarray(columns[self.name])) for end in ends
            ]
        upper, lower = ({**columns, self.name: end} for end in ends)
        return upper, lower, inverse_width


class Scenario(NamedTuple):
    """The prediction, or its `slope`, with each column in `settings` set to its one value.

    Terms that do not depend on the column `focus` cancel from the estimate, and may be omitted.
    """

    settings: Columns
    focus: str | None = None
    slope: Slope | None = None

    def set_columns(self, block: Block) -> Columns:
        if not self.settings:
            return block.extras
        indices = np.zeros(block.size, np.intp)
        return {**block.extras, **{n: value.take(indices, 0) for n, value in self.settings.items()}}


class RowWeights(NamedTuple):
    """The group and weight of each row in the averages. None means one group, or equal weights."""

    groups: np.ndarray | None
    group_count: int
    weights: np.ndarray | None

    def sum_by_group(self, values: np.ndarray) -> np.ndarray:
        if self.groups is None:
            return np.array([values.sum() if self.weights is None else values @ self.weights])
        values = values if self.weights is None else values * self.weights
        return np.bincount(self.groups, values, self.group_count)

    def expand_groups(self, values: np.ndarray) -> np.ndarray:
        """Map shape (..., m) to (..., groups, m): weighted, and zero outside each row's group."""
        values = (values if self.weights is None else values * self.weights)[..., None, :]
        if self.groups is None:
            return values
        return np.where(self.groups == np.arange(self.group_count)[:, None], values, 0.0)


class TermEvaluator:
    """For a prediction linear in the design columns. Evaluates only the terms in focus."""

    def __init__(self, operator: Operator, scenarios: Sequence[Scenario]) -> None:
        self._design, self._scenarios = operator.design, scenarios
        # The offset is one more column, with the coefficient 1.
        self.coefficients = np.append(np.nan_to_num(np.asarray(operator.get_coefficients())), 1.0)
        formula = self._design.formula
        self._dependents = {
            name: {node.text: node for node in formula.variables if has_input(node, name)}
            for name in self._design.inputs
        }
        self._group_indices = {
            focus: [
                k
                for k, (numbers, factors) in enumerate(self._design.encodings)
                if focus is None or any(v in self._dependents[focus] for v, _ in numbers + factors)
            ]
            for focus in {scenario.focus for scenario in scenarios}
        }

    def sum_columns(self, block: Block, rows: RowWeights) -> np.ndarray:
        """Return shape (scenarios, groups, design columns + 1), with the offset last."""
        sums = np.zeros((len(self._scenarios), rows.group_count, len(self.coefficients)))
        cached: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        for k, indices, array in self._iter_entries(block):
            if isinstance(array, IndicatorColumns):
                cells = array.index + (0 if rows.groups is None else rows.groups * len(indices))
                values = array.values if rows.weights is None else array.values * rows.weights
                totals = np.bincount(cells, values, rows.group_count * len(indices))
                sums[k][:, indices] += totals.reshape(rows.group_count, -1)
                continue
            if id(array) not in cached:
                if len(cached) > _MAX_STACKED_ARRAYS:
                    cached.clear()
                cached[id(array)] = array, rows.sum_by_group(array)
            sums[k, :, indices[0]] += cached[id(array)][1]
        return sums

    def compute_values(self, block: Block) -> np.ndarray:
        """Return shape (scenarios, m). Interactions share arrays, so one product serves many."""
        values, count = None, len(self._scenarios)
        shared: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        for k, indices, array in self._iter_entries(block):
            if isinstance(array, IndicatorColumns):
                values = np.zeros((count, block.size)) if values is None else values
                values[k] += self.coefficients[indices].take(array.index) * array.values
                continue
            if id(array) not in shared:
                if len(shared) > _MAX_STACKED_ARRAYS:
                    values, shared = _add_products(values, shared), {}
                shared[id(array)] = array, np.zeros(count)
            shared[id(array)][1][k] += self.coefficients[indices[0]]
        return _add_products(values, shared or {0: (np.zeros(block.size), np.zeros(count))})

    def _iter_entries(self, block: Block) -> Iterator[tuple[int, Any, Any]]:
        """Yield a scenario's index, some design columns, and an array to add to those."""
        design, ones = self._design, np.ones(block.size)
        observed = design.evaluate_variables(block.extras)
        for k, scenario in enumerate(self._scenarios):
            columns, slope = scenario.set_columns(block), scenario.slope
            variables = observed
            if scenario.settings:
                variables = observed | self._evaluate_dependents(columns, scenario.settings, True)
            if slope is None:
                if design.formula.intercept and scenario.focus is None:
                    yield k, [0], ones
                entries = self._iter_terms(scenario.focus, columns, variables, None)
            elif slope.width:
                entries = self._iter_differences(slope, columns, variables)
            else:
                entries = self._iter_derivatives(slope, columns, variables, ones)
            yield from ((k, *entry) for entry in entries)

    def _evaluate_dependents(self, columns: Columns, names: Any, is_set: bool) -> dict[str, Any]:
        evaluator = Evaluator(columns, self._design.states)
        nodes = [node for name in names for node in self._dependents[name].values()]
        if is_set:
            nodes += [v for v in self._design.formula.variables if v.is_call_to("is.na")]
        return {node.text: evaluator.evaluate(node) for node in nodes}

    def _iter_terms(
        self, focus: str | None, columns: Columns, variables: Mapping[str, Any], factor: Any
    ) -> Iterator[tuple[Any, Any]]:
        design = self._design
        for index in self._group_indices[focus]:
            array = design.encode_group(design.encodings[index], variables, factor)
            yield design.groups[index].columns, array
        for offset in design.formula.offsets:
            values = Evaluator(columns, design.states).evaluate_numeric(offset)
            yield [-1], values if factor is None else values * factor

    def _iter_differences(
        self, slope: Slope, columns: Columns, variables: dict[str, Any]
    ) -> Iterator[tuple[Any, Any]]:
        upper, lower, inverse_width = slope.shift_columns(self._design, columns, 0.0)
        for end, factor in ((upper, inverse_width), (lower, -inverse_width)):
            shifted = variables | self._evaluate_dependents(end, [slope.name], False)
            yield from self._iter_terms(slope.name, end, shifted, factor)

    def _iter_derivatives(
        self, slope: Slope, columns: Columns, variables: dict[str, Any], ones: np.ndarray
    ) -> Iterator[tuple[Any, Any]]:
        """Apply the product rule: a group is linear in each of its variables."""
        design = self._design
        seed: Any = 1.0
        if slope.column is not None:
            seed = np.eye(design.matrix_widths[slope.name])[slope.column, :, None]
        approximate = partial(_compute_central_difference, design, slope, columns)
        evaluator = Evaluator(columns, design.states)
        differentiate = Differentiator(evaluator, slope.name, seed, approximate).differentiate
        derivatives = {
            text: seed if node.kind == "name" else differentiate(node)
            for text, node in self._dependents[slope.name].items()
        }
        for index in self._group_indices[slope.name]:
            numbers, factors = design.encodings[index]
            for k, (text, column) in enumerate(numbers):
                if (factor := derivatives.get(text)) is None:
                    continue
                if column is not None:
                    factor = np.broadcast_to(factor, variables[text].shape)[column]
                is_one = isinstance(factor, float) and factor == 1
                others: Any = numbers[:k] + numbers[k + 1 :], factors
                array = design.encode_group(others, variables, None if is_one else factor * ones)
                yield design.groups[index].columns, ones if array is None else array
        for offset in design.formula.offsets:
            yield [-1], differentiate(offset) * ones


def _add_products(total: Any, shared: Mapping[int, tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    arrays, coefficients = (np.array(each, float) for each in zip(*shared.values(), strict=True))
    product = coefficients.T @ arrays
    if not np.isfinite(product[0].sum()):
        # That estimate is null already, and must not spread to the others through 0 × NaN.
        product = coefficients.T @ np.nan_to_num(arrays, posinf=0.0, neginf=0.0)
    return product if total is None else total + product


def _compute_central_difference(design: Design, slope: Slope, columns: Columns, node: Node) -> Any:
    *ends, inverse_width = slope.shift_columns(design, columns, _RELATIVE_STEP / 10)
    upper, lower = (Evaluator(end, design.states).evaluate_numeric(node) for end in ends)
    return (upper - lower) * inverse_width


class RowEvaluator:
    """For any fit: encodes and predicts whole rows, and takes slopes as central differences."""

    def __init__(
        self,
        operator: Operator,
        scenarios: Sequence[Scenario],
        retransformation: Retransformation | None,
    ) -> None:
        self._operator, self._scenarios = operator, scenarios
        self._retransformation = retransformation

    def compute_values(self, block: Block) -> np.ndarray:
        """Return shape (scenarios, m), with NaN in a scenario that has an unpredictable row."""
        values = np.zeros((len(self._scenarios), block.size))
        for k, factor, prediction, _, _ in self._iter_points(block, False):
            values[k] += factor * prediction
        return values

    def sum_rows(self, block: Block, rows: RowWeights) -> np.ndarray:
        """Return `Operator.sum_rows` of the linearized averages: shape (scenarios, groups, q)."""
        sums: list[Any] = [0.0] * len(self._scenarios)
        for k, factor, _, gradient, matrix in self._iter_points(block, True):
            coefficients = rows.expand_groups(
                np.nan_to_num(factor * gradient) * np.ones(block.size)
            )
            sums[k] = sums[k] + self._operator.sum_rows(matrix, coefficients)
        return np.array(sums)

    def _iter_points(self, block: Block, is_linearized: bool) -> Iterator[tuple[Any, ...]]:
        """Yield a scenario's index, a factor, the outcome, its gradient and the encoded rows."""
        operator, design, outcome = self._operator, self._operator.design, self._retransformation
        step = _RELATIVE_STEP if outcome is None else outcome.relative_step or _RELATIVE_STEP
        for k, scenario in enumerate(self._scenarios):
            columns = scenario.set_columns(block)
            points: list[tuple[Columns, Any]] = [(columns, 1.0)]
            evaluator, nodes = Evaluator(columns, design.states), design.formula.variables
            indicators = {v.text: evaluator.evaluate(v) for v in nodes if v.is_call_to("is.na")}
            if scenario.slope is not None:
                upper, lower, inverse_width = scenario.slope.shift_columns(design, columns, step)
                points = [(upper, inverse_width), (lower, -inverse_width)]
            for point, factor in points:
                variables = design.evaluate_variables(point) | indicators
                matrix, offset, is_usable = self._encode_rows(block, point, variables)
                prediction: Any = 0.0
                gradient: Any = 1.0
                if outcome is not None or not is_linearized:
                    prediction = operator.predict(matrix) + (0.0 if offset is None else offset)
                if outcome is not None and is_usable:
                    prediction, gradient = outcome.apply(
                        block, point, variables, prediction, is_linearized
                    )
                yield k, factor if is_usable else np.nan, prediction, gradient, matrix

    def _encode_rows(
        self, block: Block, columns: Columns, variables: Mapping[str, Any]
    ) -> tuple[DesignBlock, np.ndarray | None, bool]:
        """If a row is unusable, return the observed rows in place of the scenario's."""
        operator = self._operator
        arrays, offset = operator.design.evaluate(columns, variables)
        matrix, is_usable = operator.encode_rows(operator.layout, arrays, block.size, columns)
        if (is_usable is None or is_usable.all()) and (offset is None or np.isfinite(offset).all()):
            return matrix, offset, True
        arrays = operator.design.evaluate(block.extras)[0]
        return (
            operator.encode_rows(operator.layout, arrays, block.size, block.extras)[0],
            None,
            False,
        )
