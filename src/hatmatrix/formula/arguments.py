"""The arguments of a function in a formula: matching them to parameters, and checking them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hatmatrix.errors import FormulaError, quote, suggest_name
from hatmatrix.formula.syntax import Node

# R's and patsy's names for the same parameters.
_PARAMETER_ALIASES = {
    "Boundary.knots": "boundary",
    "include_intercept": "intercept",
    "ref": "reference",
    "rescale": "scale",
    "q": "probs",
}


class InvalidArgumentError(Exception):
    """An argument of a formula function is invalid. The caller adds the text of the call."""


def bind_arguments(node: Node, parameters: Sequence[str], required: int = 1) -> dict[str, Node]:
    """Match the arguments of a call to parameters: first by name, then the rest in order."""
    bound: dict[str, Node] = {}
    for keyword, argument in zip(node.keywords, node.children, strict=True):
        # Statistics always skip missing values. pmin and pmax read na.rm themselves.
        if keyword is None or (keyword == "na.rm" and argument.value is True):
            continue
        name = _PARAMETER_ALIASES.get(keyword, keyword)
        if name not in parameters:
            raise FormulaError(
                f"{node.name}() has no argument {quote(keyword)}. "
                + suggest_name(keyword, parameters)
            )
        if bound.setdefault(name, argument) is not argument:
            raise FormulaError(f"{quote(node.text)} gives {quote(keyword)} twice. Remove one.")
    unnamed = [a for keyword, a in zip(node.keywords, node.children, strict=True) if not keyword]
    free = [name for name in parameters if name not in bound]
    bound.update(zip(free, unnamed, strict=False))
    if len(unnamed) > len(free) or not all(name in bound for name in parameters[:required]):
        raise FormulaError(
            f"{quote(node.text)} has too {'many' if len(unnamed) > len(free) else 'few'} "
            f"arguments. It takes {node.name}({', '.join(parameters)})."
        )
    return bound


def require_integer(value: Any, name: str, minimum: int, maximum: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not minimum <= value <= maximum
    ):
        raise InvalidArgumentError(
            f"{name} must be an integer from {minimum} to {maximum}, got {value!r}"
        )
    if value != math.floor(value):
        raise InvalidArgumentError(f"{name} must be an integer, got {value!r}")
    return int(value)


def require_boolean(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        raise InvalidArgumentError(f"{name} must be TRUE or FALSE, got {value!r}")
    return value


def require_numbers(value: Any, name: str) -> np.ndarray:
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, int | float) and math.isfinite(item) for item in items):
        raise InvalidArgumentError(f"{name} must be numbers, as in c(1, 2), got {value!r}")
    return np.array(items, float)
