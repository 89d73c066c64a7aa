"""Invert the response expression, to map values back to the units of its column."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.errors import OptionError, quote
from hatmatrix.formula.design import Design
from hatmatrix.formula.expressions import Evaluator, get_arguments, iter_row_inputs
from hatmatrix.formula.syntax import Node

_INVERSES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "log1p": np.expm1,
    "exp": lambda x: np.log(np.maximum(x, 0)),
    "expm1": lambda x: np.log1p(np.maximum(x, -1)),
    "asinh": np.sinh,
    "arcsinh": np.sinh,
}
_LOG_BASES = {"log": np.e, "log2": 2.0, "log10": 10.0}
# A rational function: the coefficients of its numerator and denominator, highest power first.
type Rational = tuple[np.ndarray, np.ndarray]


class _Step(NamedTuple):
    """The inverse of one operation. A `direction` of 0 or NaN means that there is none."""

    invert: Callable[[np.ndarray], np.ndarray]
    direction: float = 1.0
    is_affine: bool = False


class ResponseInverse:
    """The inverse of a response that is a monotone function of one column."""

    def __init__(self, design: Design, expression: Node | None = None) -> None:
        node = response = expression or design.formula.response
        self._steps: list[_Step] = []
        if len(columns := sorted(set(iter_row_inputs(response)))) != 1:
            raise OptionError(
                f"original_units=True needs a response that depends on one column, and "
                f"{quote(response.text)} depends on {', '.join(map(quote, columns))}. Compute the "
                "quantity to predict as a column, and transform that in the formula."
            )
        while node.kind != "name":
            with np.errstate(all="ignore"):
                parsed = parse_step(node, design)
            if parsed is None or not abs(parsed[0].direction) > 0:
                raise OptionError(
                    f"original_units=True cannot invert {quote(node.text)} in the response. Use "
                    "logarithms, roots, odd powers and arithmetic with constants, or omit "
                    "original_units."
                )
            step, node = parsed
            self._steps.append(step)
        self.is_increasing = sum(step.direction < 0 for step in self._steps) % 2 == 0
        self.is_affine = all(step.is_affine for step in self._steps)

    def apply(self, prediction: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return the inverse at `prediction` (m,) plus `offsets` (k, m)."""
        return self.invert(np.vstack([prediction, prediction + offsets]))[1:]

    def invert(self, values: np.ndarray) -> np.ndarray:
        """Invert `values` (k, m). Row 0 selects the branch, if the inverse has a pole."""
        for step in self._steps:
            values = step.invert(values)
        return values


def parse_step(node: Node, design: Design) -> tuple[_Step, Node] | None:
    """Return the inverse of the outermost operation, and its operand that is not constant."""
    evaluate = Evaluator({}, design.states).evaluate_numeric
    if _is_arithmetic(node):
        operands: set[Node] = set()
        numerator, denominator = _to_rational(node, evaluate, operands)
        if len(operands) != 1 or max(len(numerator), len(denominator)) > 2:
            return None
        (a, b), (c, d) = (np.r_[0, 0, part][-2:] for part in (numerator, denominator))
        return _Step(partial(_invert_ratio, a, b, c, d), a * d - b * c, c == 0), operands.pop()
    if node.kind not in ("call", "chain") or (node.kind == "chain" and node.operators != ("^",)):
        return None
    operand, *others = node.children if node.kind == "chain" else _order_arguments(node)
    if node.kind == "chain" or node.is_call_to("power"):
        if _is_constant(operand):
            rate = np.log(evaluate(operand))
            return _Step(lambda x: _INVERSES["exp"](x) / rate, rate), others[0]
        return (_invert_power(evaluate(others[0])), operand) if _is_constant(others[0]) else None
    if node.is_call_to("center", "scale", "standardize"):
        shift, scale = (design.states[node.text][key] for key in ("centre", "scale"))
        return _Step(lambda x: x * scale + shift, scale, True), operand
    if node.name in _LOG_BASES and all(map(_is_constant, others)):
        rate = np.log(evaluate(others[0]) if others else _LOG_BASES[node.name])
        return _Step(lambda x: np.exp(x * rate), rate), operand
    if node.is_call_to("sqrt"):
        return _invert_power(0.5), operand
    return (_Step(_INVERSES[node.name]), operand) if node.name in _INVERSES else None


def _order_arguments(node: Node) -> Sequence[Node]:
    by_name = dict(get_arguments(node))
    return [by_name.pop("x", node), *by_name.values()]


def _is_constant(node: Node) -> bool:
    return not any(iter_row_inputs(node))


def _is_arithmetic(node: Node) -> bool:
    if node.kind == "chain":
        return set(node.operators) <= set("+-*/")
    return node.is_call_to("I", "as.numeric") or (node.kind == "prefix" and node.value != "!")


def _to_rational(node: Node, evaluate: Callable[[Node], Any], operands: set[Node]) -> Rational:
    """Return arithmetic as a rational function of its non-constant `operands`, and collect them."""
    if _is_constant(node):
        return np.array([evaluate(node)]), np.ones(1)
    if not _is_arithmetic(node):
        operands.add(node)
        return np.array([1.0, 0.0]), np.ones(1)
    first, *rest = (_to_rational(child, evaluate, operands) for child in node.children)
    if node.kind != "chain":
        return (-first[0] if node.value == "-" else first[0]), first[1]
    return reduce(_combine_rationals, zip(node.operators, rest, strict=True), first)


def _combine_rationals(left: Rational, operation: tuple[str, Rational]) -> Rational:
    (a, b), (operator, (c, d)) = left, operation
    if operator == "*":
        return np.convolve(a, c), np.convolve(b, d)
    if operator == "/":
        return (a, c) if np.array_equal(b, d) else (np.convolve(a, d), np.convolve(b, c))
    c = c if operator == "+" else -c
    return np.polyadd(np.convolve(a, d), np.convolve(c, b)), np.convolve(b, d)


def _invert_ratio(a: float, b: float, c: float, d: float, x: np.ndarray) -> np.ndarray:
    """Invert (a u + b) / (c u + d). Values across the pole from row 0 map to infinity."""
    if c == 0:
        return (d * x - b) / a
    denominator = a - c * x
    side = np.sign(denominator[0])
    return (a * d - b * c) / c / (side * np.abs(np.maximum(side * denominator, 0))) - d / c


def _invert_power(exponent: float) -> _Step:
    """Even powers have no inverse. A fractional power implies a base that is not negative."""
    if exponent % 2 == 0:
        return _Step(np.positive, 0.0)

    def invert(x: np.ndarray) -> np.ndarray:
        side = np.sign(x if exponent > 0 else x[0]) if exponent % 1 == 0 else 1.0
        return side * np.maximum(side * x, 0) ** (1 / exponent)

    return _Step(invert, exponent, exponent == 1)
