"""Iterate a model whose formula has lags of its response."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.data.columns import Values
from hatmatrix.errors import OptionError
from hatmatrix.formula.design import Design
from hatmatrix.formula.expressions import Evaluator, iter_row_inputs
from hatmatrix.formula.inputs import take_rows
from hatmatrix.formula.syntax import Node
from hatmatrix.prediction.original_units import ResponseInverse, parse_step

type Columns = Mapping[str, Values]
type Inversion = Callable[[np.ndarray, Evaluator], np.ndarray]


class Feedback(NamedTuple):
    """The slopes of the target on its lags at `periods`, which carry errors to later steps.

    `response_slopes` are those with the response held fixed, as 1 is for ``diff(y)``.
    """

    periods: np.ndarray
    slopes: np.ndarray
    response_slopes: np.ndarray

    def propagate(self, impulses: np.ndarray, of_level: bool) -> np.ndarray:
        """Return the impulse response of the forecast, given the residual's: (origins, steps)."""
        steps = impulses.shape[1]
        if not (is_used := self.periods < steps).any():
            return impulses
        periods, slopes = self.periods[is_used], self.slopes[is_used]
        levels = np.vstack([impulses.T, np.zeros((periods.max(), len(impulses)))])
        for step in range(periods.min(), steps):
            levels[step] += slopes @ levels[step - periods]
        if of_level or not self.response_slopes.any():
            return levels[:steps].T
        lagged = levels[np.arange(steps)[:, None] - periods]
        return np.asarray(levels[:steps] - self.response_slopes[is_used] @ lagged).T


NO_FEEDBACK = Feedback(np.empty(0, np.intp), np.empty(0), np.empty(0))


class Recursion:
    """How the first column of the response, the `target`, follows from a forecast.

    Attributes
    ----------
    lags : dict
        The periods of each lag column of `target`, by its name.
    feeds_back : bool
        Whether a regressor or offset reads one of `lags`.
    can_iterate : bool
        Whether the response can be solved for `target`.
    level : Node or None
        If the response is a difference, the function of `target` that it is a difference of.
    """

    def __init__(self, design: Design) -> None:
        self._design, formula = design, design.formula
        self.target = next(iter_row_inputs(formula.response))
        self.lags = {
            name: shift.periods
            for name, shift in formula.shifts.items()
            if shift.column == self.target and shift.periods > 0
        }
        self.feeds_back = not self.lags.keys().isdisjoint(design.inputs)
        self._steps: list[Inversion] = []
        self._level_step_count = 0
        self.level: Node | None = None
        self.can_iterate = False
        if self.lags and design.kinds[self.target] == "number":
            with suppress(OptionError), np.errstate(all="ignore"):
                self._parse_response(formula.response)
                self.can_iterate = True

    @property
    def max_horizon(self) -> float:
        """The longest horizon at which the lags are known or can be iterated."""
        return min(self.lags.values()) if self.feeds_back and not self.can_iterate else np.inf

    def estimate_feedback(
        self, columns: Columns, predict: Callable[[Columns, int], np.ndarray]
    ) -> Feedback:
        """Measure slopes on training rows, by moving one lag at a time to the row's own target."""
        if not self.can_iterate:
            return NO_FEEDBACK
        size, copies = len(columns[self.target]), len(self.lags) + 1
        moved = take_rows(columns, np.tile(np.arange(size), copies))
        copy_indices = np.arange(copies).repeat(size)
        target = np.asarray(columns[self.target], float)
        changes = np.array([target - np.asarray(columns[name]) for name in self.lags])
        for index, name in enumerate(self.lags, 1):
            lagged = np.asarray(moved[name])
            moved[name] = np.where(copy_indices == index, np.tile(target, copies), lagged)
        with np.errstate(all="ignore"):
            responses, slopes = predict(moved, size * copies), []
            for values in (responses, np.tile(responses[:size], copies)):
                targets = self._solve_target(values, moved)[0].reshape(copies, size)
                products = np.nansum((targets[1:] - targets[0]) * changes, axis=1)
                slopes.append(
                    np.nan_to_num(products / np.vecdot(changes, changes), posinf=0, neginf=0)
                )
        return Feedback(np.array([*self.lags.values()]), *slopes)

    def iterate(
        self,
        columns: Columns,
        steps: int,
        predict: Callable[[Columns, int], np.ndarray],
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Run paths whose rows are in `columns`, ordered by step and then by path.

        `predict` maps the columns of a step to the response. Return the lag columns, in which
        forecasts replace every value later than the origin, and the forecasts of `level`.
        """
        lags = {name: np.array(columns[name], float).reshape(steps, -1) for name in self.lags}
        path_count = next(iter(lags.values())).shape[1]
        targets, levels = np.empty((2, steps, path_count))
        others = [name for name in columns if name not in lags]
        with np.errstate(all="ignore"):
            for step in range(steps):
                rows = slice(step * path_count, (step + 1) * path_count)
                current = {name: columns[name][rows] for name in others}
                for name, periods in self.lags.items():
                    if periods <= step:
                        lags[name][step] = targets[step - periods]
                    current[name] = lags[name][step]
                targets[step], levels[step] = self._solve_target(predict(current, step), current)
        return lags, levels

    def _solve_target(self, values: np.ndarray, columns: Columns) -> tuple[np.ndarray, np.ndarray]:
        """Return the target and the level at which the response has these values."""
        evaluator, level = Evaluator(columns, self._design.states), values
        for index, invert in enumerate(self._steps, 1):
            values = invert(values, evaluator)
            level = values if index == self._level_step_count else level
        return values, level

    def _parse_response(self, node: Node) -> None:
        """Append the inverse of each operation between `node` and `target`, outermost first."""
        is_additive = True
        while set(iter_row_inputs(node)) != {self.target}:
            indices = [k for k, c in enumerate(node.children) if self.target in iter_row_inputs(c)]
            if len(indices) != 1:
                raise OptionError(node.text)
            if node.kind == "chain" and set(node.operators) <= set("+-*/"):
                is_additive &= set(node.operators) <= set("+-")
                self._steps.append(_make_chain_inverse(node, indices[0]))
            elif not node.is_call_to("I"):
                is_additive = False
                if (parsed := parse_step(node, self._design)) is None or not parsed[0].direction:
                    raise OptionError(node.text)
                self._steps.append(_ignore_columns(parsed[0].invert))
            node = node.children[indices[0]]
        self._level_step_count = len(self._steps)
        if node.kind != "name":
            self._steps.append(_ignore_columns(ResponseInverse(self._design, node).invert))
        in_response = set(iter_row_inputs(self._design.formula.response))
        if is_additive and self._level_step_count and in_response <= {self.target, *self.lags}:
            self.level = node


@lru_cache(maxsize=16)
def get_recursion(design: Design) -> Recursion:
    return Recursion(design)


def _ignore_columns(invert: Callable[[np.ndarray], np.ndarray]) -> Inversion:
    return lambda values, _: invert(values[None])[0]


def _make_chain_inverse(node: Node, index: int) -> Inversion:
    """Solve a sum or a product for its operand `index`."""
    is_sum = node.operators[0] in "+-"
    operators = ("+" if is_sum else "*", *node.operators)
    undo: dict[str, Any] = {"+": np.subtract, "-": np.add, "*": np.divide, "/": np.multiply}
    others = [(undo[operators[k]], c) for k, c in enumerate(node.children) if k != index]

    def invert(values: np.ndarray, evaluator: Evaluator) -> np.ndarray:
        values = reduce(lambda x, o: o[0](x, evaluator.evaluate_numeric(o[1])), others, values)
        return {"-": np.negative, "/": np.reciprocal}.get(operators[index], np.asarray)(values)

    return invert
