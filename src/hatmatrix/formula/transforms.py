"""Stateful transforms: each is fitted to the training data once, and then frozen."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.formula import splines
from hatmatrix.formula.arguments import (
    InvalidArgumentError,
    require_boolean,
    require_integer,
    require_numbers,
)
from hatmatrix.formula.splines import State
from hatmatrix.formula.statistics import ColumnStatistics, CountedValues

_MAX_DEGREE = 30


class Transform(NamedTuple):
    """`fit(sample, **options)` returns a JSON-compatible state for `apply(x, state)`.

    With no `apply` it is a statistic: its value is ``state["value"]`` for every row.
    """

    parameters: tuple[str, ...]
    fit: Callable[..., State]
    apply: Callable[[np.ndarray, State], np.ndarray] | None = None


def _fit_quantile(sample: ColumnStatistics, probs: Any = None) -> State:
    probabilities = require_numbers(probs, "probs")
    if not 0 < len(probabilities) <= 200 or probabilities.min() < 0 or probabilities.max() > 1:
        raise InvalidArgumentError("probs must be up to 200 numbers from 0 to 1")
    quantiles = sample.compute_quantiles(probabilities).tolist()
    return {"value": quantiles if isinstance(probs, list) else quantiles[0]}


def _fit_scale(sample: ColumnStatistics, center: Any = True, scale: Any = True) -> State:
    moments = sample.moments
    shift = moments.mean * center if isinstance(center, bool) else _require_scalar(center, "center")
    if isinstance(scale, bool):
        about_shift = np.hypot(moments.deviation_norm, (moments.mean - shift) * moments.size**0.5)
        divisor = float(about_shift) / max(moments.size - 1, 1) ** 0.5 if scale else 1.0
    else:
        divisor = _require_scalar(scale, "scale")
    if not divisor:
        raise InvalidArgumentError("the values do not vary, so there is no scale. Remove the term")
    return {"centre": shift, "scale": divisor}


def _fit_standardize(sample: ColumnStatistics) -> State:
    """As in patsy, which divides by n where R's scale() divides by n - 1."""
    return _fit_scale(sample, scale=sample.moments.deviation_norm / sample.moments.size**0.5)


def _require_scalar(value: Any, name: str) -> float:
    if isinstance(value, list):
        raise InvalidArgumentError(f"{name} must be TRUE, FALSE or one number")
    return float(require_numbers(value, name)[0])


def _apply_scale(x: np.ndarray, state: State) -> np.ndarray:
    return (x - state["centre"]) / state["scale"]


def _fit_poly(sample: ColumnStatistics, degree: Any = 1, raw: Any = False) -> State:
    """Find the three-term recurrence of the orthogonal polynomials, one pass for each degree."""
    degree = require_integer(degree, "degree", 1, _MAX_DEGREE)
    if require_boolean(raw, "raw"):
        return {"powers": degree}
    size, mean, deviation_norm, _, _ = sample.moments
    state: State = {"centre": mean, "scale": deviation_norm / size**0.5, "size": size, "steps": []}
    shift = 0.0
    for current_degree in range(degree):
        trial = {**state, "steps": [*state["steps"], [shift, 1.0]]}
        squares, first_moment = (
            sample.compute_sums(partial(_compute_last_moments, trial))
            if deviation_norm
            else (0.0, 0.0)
        )
        if not squares > 1e-16:
            raise InvalidArgumentError(
                f"degree must be less than the {current_degree + 1} distinct values, got {degree}"
            )
        state["steps"].append([shift, float(squares) ** 0.5])
        shift = float(first_moment / squares)
    return state


def _compute_last_moments(state: State, values: CountedValues) -> tuple[float, float]:
    squares = _evaluate_polynomials(values.numbers, state)[-1] ** 2
    return values.sum_weighted(squares), values.sum_weighted(
        squares * _apply_scale(values.numbers, state)
    )


def _evaluate_polynomials(x: np.ndarray, state: State) -> np.ndarray:
    if "powers" in state:
        return np.array([x**power for power in range(1, state["powers"] + 1)])
    u = _apply_scale(x, state)
    columns = np.empty((len(state["steps"]), len(x)))
    earlier, current, last_norm = 0.0, state["size"] ** -0.5, 0.0
    for column, (shift, norm) in zip(columns, state["steps"], strict=True):
        column[:] = ((u - shift) * current - last_norm * earlier) / norm
        earlier, current, last_norm = current, column, norm
    return columns


TRANSFORMS = {
    "mean": Transform(("x",), lambda sample: {"value": sample.moments.mean}),
    "sd": Transform(("x",), lambda sample: {"value": sample.moments.sd}),
    "var": Transform(("x",), lambda sample: {"value": sample.moments.sd * sample.moments.sd}),
    "min": Transform(("x",), lambda sample: {"value": sample.moments.low}),
    "max": Transform(("x",), lambda sample: {"value": sample.moments.high}),
    "median": Transform(("x",), partial(_fit_quantile, probs=0.5)),
    "quantile": Transform(("x", "probs"), _fit_quantile),
    "center": Transform(("x",), partial(_fit_scale, scale=False), _apply_scale),
    "scale": Transform(("x", "center", "scale"), _fit_scale, _apply_scale),
    "standardize": Transform(("x",), _fit_standardize, _apply_scale),
    "poly": Transform(("x", "degree", "raw"), _fit_poly, _evaluate_polynomials),
    "bs": Transform(
        ("x", "df", "knots", "degree", "intercept", "boundary"),
        splines.fit_bs,
        splines.evaluate_basis,
    ),
    "ns": Transform(
        ("x", "df", "knots", "intercept", "boundary"), splines.fit_ns, splines.evaluate_basis
    ),
}
