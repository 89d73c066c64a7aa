"""The regression splines `bs` and `ns`, with the knots and bases of R's functions."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
lazy from scipy.interpolate import BSpline, PPoly

from hatmatrix.formula.arguments import (
    InvalidArgumentError,
    require_boolean,
    require_integer,
    require_numbers,
)
from hatmatrix.formula.statistics import ColumnStatistics
lazy from hatmatrix.engine.primitives.bspline import evaluate_piecewise_polynomials

_MAX_SPLINE_COLUMNS = 200
type State = dict[str, Any]


def fit_bs(
    sample: ColumnStatistics,
    df: Any = None,
    knots: Any = None,
    degree: Any = 3,
    intercept: Any = False,
    boundary: Any = None,
) -> State:
    degree = require_integer(degree, "degree", 1, 10)
    intercept = require_boolean(intercept, "intercept")
    all_knots = _select_knots(sample, df, knots, boundary, base_df=degree + intercept)
    return {"knots": all_knots, "degree": degree, "intercept": intercept, "natural": False}


def fit_ns(
    sample: ColumnStatistics,
    df: Any = None,
    knots: Any = None,
    intercept: Any = False,
    boundary: Any = None,
) -> State:
    intercept = require_boolean(intercept, "intercept")
    all_knots = _select_knots(sample, df, knots, boundary, base_df=1 + intercept)
    return {"knots": all_knots, "degree": 3, "intercept": intercept, "natural": True}


def _select_knots(
    sample: ColumnStatistics, df: Any, knots: Any, boundary: Any, base_df: int
) -> list[float]:
    """Return the lower boundary, the inner knots and the upper boundary."""
    extremes = [sample.moments.low, sample.moments.high]
    ends = np.sort(
        require_numbers(extremes if boundary is None else boundary, "the boundary knots")
    )
    if len(ends) != 2 or ends[0] == ends[1]:
        raise InvalidArgumentError(
            f"boundary must be two distinct values, got {ends.tolist()} (the default is the "
            "column's range). Pass boundary = c(low, high), or use a linear term"
        )
    low, high = ends.tolist()
    if knots is not None:
        inner = np.sort(require_numbers(knots, "knots"))
        if len(inner) > _MAX_SPLINE_COLUMNS or not ((low < inner) & (inner < high)).all():
            raise InvalidArgumentError(
                f"give at most {_MAX_SPLINE_COLUMNS} knots, between {low:g} and {high:g}"
            )
        return [low, *inner.tolist(), high]
    count = 0 if df is None else require_integer(df, "df", base_df, _MAX_SPLINE_COLUMNS) - base_df
    if not count:
        return [low, high]
    inside = sample.restrict_range(low, high)
    if not inside.moments.size:
        raise InvalidArgumentError("no value lies between the boundary knots. Widen them")
    inner = inside.compute_quantiles(np.arange(1, count + 1) / (count + 1))
    # Ties can put a knot on the boundary, where it adds nothing. R moves it in likewise.
    distinct = np.unique([low, *inner, high])
    inner[inner == low] = low + (distinct[1] - low) / 8
    inner[inner == high] = high - (high - distinct[-2]) / 8
    return [low, *inner.tolist(), high]


def evaluate_basis(x: np.ndarray, state: State) -> np.ndarray:
    """Return the columns, shape (k, m). Outside the boundary `bs` is polynomial, `ns` linear."""
    polynomials = _build_polynomials(
        tuple(state["knots"]), state["degree"], state["intercept"], state["natural"]
    )
    return evaluate_piecewise_polynomials(polynomials, x)


@lru_cache(maxsize=64)
def _build_polynomials(
    knots: tuple[float, ...], degree: int, intercept: bool, natural: bool
) -> Any:
    """Return all columns as one piecewise polynomial."""
    padded = np.pad(knots, degree, mode="edge")
    ends = [knots[0], knots[-1]]
    basis_coefficients = np.eye(len(knots) + degree - 1)[:, 0 if intercept else 1 :]
    if natural:
        # Keep the combinations that have no curvature at either end.
        curvature = BSpline(padded, basis_coefficients, degree)(ends, 2)
        basis_coefficients = (
            basis_coefficients @ np.linalg.qr(curvature.T, mode="complete")[0][:, 2:]
        )
    spline, breaks = BSpline(padded, basis_coefficients, degree), np.unique(knots)
    table = np.array([spline(breaks, k) / math.factorial(k) for k in range(degree + 1)])
    if not natural:
        return PPoly(table[::-1, :-1], breaks)
    # A linear segment at each end. The first has zero length, and extrapolates to the left.
    table = np.concatenate([table[:, :1], table], axis=1)
    table[2:, [0, -1]] = 0.0
    return PPoly(table[::-1], np.pad(breaks, 1, mode="edge"))
