"""Forward-mode differentiation of formula expressions with respect to one input column."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from hatmatrix.formula.expressions import Evaluator, get_arguments, iter_row_inputs
from hatmatrix.formula.syntax import Node

_DERIVATIVES: dict[str, Callable[[Any], Any]] = {
    "log": np.reciprocal,
    "log1p": lambda x: 1 / (1 + x),
    "log2": lambda x: 1 / (x * np.log(2)),
    "log10": lambda x: 1 / (x * np.log(10)),
    "sqrt": lambda x: 0.5 / np.sqrt(x),
    "square": lambda x: 2 * x,
    "abs": np.sign,
    "sin": np.cos,
    "cos": lambda x: -np.sin(x),
    **dict.fromkeys(["exp", "expm1"], np.exp),
    **dict.fromkeys(["I", "offset", "as.numeric", "center"], lambda x: 1.0),
}
_ARITHMETIC = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "^": np.power}
_STEP_FUNCTIONS = ("floor", "ceiling", "sign", "C", "year", "quarter", "month", "weekday", "hour")


def has_input(node: Node, name: str) -> bool:
    """Return whether `node` depends on the value of column `name`, not only on its presence."""
    return not node.is_call_to("is.na") and name in iter_row_inputs(node)


def is_piecewise_constant(node: Node, name: str) -> bool:
    """Return whether the derivative of `node` with respect to `name` is zero almost everywhere."""
    if not has_input(node, name) or node.is_call_to(*_STEP_FUNCTIONS):
        return True
    if node.kind == "chain" and not set(node.operators) <= {*_ARITHMETIC, "%%"}:
        return True
    return bool(node.children) and all(is_piecewise_constant(c, name) for c in node.children)


class Differentiator:
    """Differentiates with respect to column `name`, whose own derivative is `seed`.

    `approximate` returns the central difference of a node that has no rule here, such as a spline.
    """

    def __init__(
        self, evaluator: Evaluator, name: str, seed: Any, approximate: Callable[[Node], Any]
    ) -> None:
        self._evaluate, self._name = evaluator.evaluate_numeric, name
        self._seed, self._approximate = seed, approximate

    def differentiate(self, node: Node) -> Any:
        """Return a scalar or an array that broadcasts to the value of `node`."""
        if is_piecewise_constant(node, self._name):
            return 0.0
        if node.kind == "name":
            return self._seed
        if node.kind == "prefix":
            return self.differentiate(node.children[0]) * {"-": -1, "!": 0}.get(node.name, 1)
        if node.kind == "chain" and "%%" not in node.operators:
            first, *rest = ((self._evaluate(c), self.differentiate(c)) for c in node.children)
            return reduce(_apply_operator, zip(node.operators, rest, strict=True), first)[1]
        if node.is_call_to(*_DERIVATIVES) and len(node.children) == 1:
            (x,) = node.children
            return _multiply(self.differentiate(x), _DERIVATIVES[node.name](self._evaluate(x)))
        if node.is_call_to("ifelse"):
            test, yes, no = (get_arguments(node)[key] for key in ("test", "yes", "no"))
            return np.where(self._evaluate(test), self.differentiate(yes), self.differentiate(no))
        return self._approximate(node)


def _multiply(derivative: Any, factor: Any) -> Any:
    """A derivative of zero gives zero, even where `factor` is not finite."""
    if np.ndim(derivative) == 0 and derivative in (0, 1):
        return factor if derivative else 0.0
    return np.where(derivative == 0, 0.0, derivative * factor)


def _apply_operator(left: tuple[Any, Any], operation: tuple[str, Any]) -> tuple[Any, Any]:
    """Combine two pairs of a value and its derivative."""
    (a, da), (symbol, (b, db)) = left, operation
    value = _ARITHMETIC[symbol](a, b)
    if symbol in "+-":
        return value, _ARITHMETIC[symbol](da, db)
    if symbol == "*":
        return value, _multiply(da, b) + _multiply(db, a)
    if symbol == "/":
        return value, (da - _multiply(db, value)) / b
    by_exponent = _multiply(db, value * np.log(a)) if np.any(db) else 0.0
    return value, _multiply(da, b * a ** (b - 1)) + by_exponent
