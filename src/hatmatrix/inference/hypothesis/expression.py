"""Evaluate an expression of coefficients, such as ``-b / (2 * c)``, with its gradient."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hatmatrix.errors import LimitError, OptionError, quote
from hatmatrix.formula.names import normalize_name
from hatmatrix.inference.hypothesis.parser import MAX_LENGTH, Parser

# Each function with its derivative.
_FUNCTIONS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "exp": (np.exp, np.exp),
    "expm1": (np.expm1, np.exp),
    "log": (np.log, np.reciprocal),
    "log1p": (np.log1p, lambda x: 1 / (1 + x)),
    "log10": (np.log10, lambda x: 1 / (x * np.log(10))),
    "sqrt": (np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    "abs": (np.abs, np.sign),
}
_CALL = re.compile(rf"({'|'.join(_FUNCTIONS)})\s*\(")


def evaluate_expression(text: str, names: Sequence[str], coefficients: np.ndarray) -> np.ndarray:
    """Return the gradient with respect to the coefficients, followed by the value."""
    if len(text) > MAX_LENGTH:
        raise LimitError(f"the expression is past the limit of {MAX_LENGTH:,} characters.")
    result = _ExpressionParser(text, names, coefficients).parse_equations()
    if len(result) > 1:
        raise OptionError(f"{quote(text)} has {len(result)} expressions. Pass them as a list.")
    return result[0]


class _ExpressionParser(Parser):
    """Forward-mode differentiation: an expression is its gradient, and then its value."""

    subject, example = "expression", "an expression such as 'a - b' or 'a / b'"

    def __init__(self, text: str, names: Sequence[str], coefficients: np.ndarray) -> None:
        super().__init__(text, names)
        self._coefficients = coefficients

    def _parse_product(self) -> np.ndarray:
        left = self._parse_signed()
        while operator := self._accept("*", "/"):
            right = self._parse_signed()
            right = right if operator == "*" else _apply(right, 1 / right[-1], -(right[-1] ** -2))
            left = np.append(left[:-1] * right[-1] + right[:-1] * left[-1], left[-1] * right[-1])
        return left

    def _parse_atom(self) -> np.ndarray:
        base = self._parse_call()
        if not self._accept("^", "**"):
            return base
        self._depth += 1
        self._check_depth()
        exponent = self._parse_signed()
        self._depth -= 1
        a, b = base[-1], exponent[-1]
        power = _apply(base, a**b, b * a ** (b - 1))
        if exponent[:-1].any():
            power[:-1] += exponent[:-1] * a**b * np.log(a)
        return power

    def _parse_call(self) -> np.ndarray:
        """The name of a coefficient, such as ``log(x)``, takes precedence over a call."""
        call = _CALL.match(self._text, self._position)
        if call is None or normalize_name(self._scan_name().strip(), self._names) in self._names:
            return super()._parse_atom()
        self._position = call.end()
        argument = self._parse_parenthesized()
        return _apply(argument, *(function(argument[-1]) for function in _FUNCTIONS[call[1]]))

    def _parse_coefficient(self, factor: float) -> np.ndarray:
        result = super()._parse_coefficient(factor)
        result[-1] = result[:-1] @ self._coefficients
        return result


def _apply(argument: np.ndarray, value: float, derivative: float) -> np.ndarray:
    gradient = argument[:-1]
    return np.append(np.where(gradient == 0, 0.0, gradient * derivative), value)
