"""AR(1) errors: the setting, the Prais-Winsten factor, and the REML estimate of rho."""

import math
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from scipy.linalg import lapack
lazy from scipy.optimize import minimize_scalar

from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.errors import DataError, OptionError, quote, validate_keywords
from hatmatrix.linear.least_squares import fit_least_squares
from hatmatrix.linear.whitening.context import RowContext, TimeGetter, Window

_MAX_RHO = 1 - 1e-7

type _Pairs = dict[float, np.ndarray]
"""By step count: rows stacked on their predecessors. The series' first row has the key inf."""


@dataclass(frozen=True, init=False)
class AR1:
    """Stationary errors whose correlation is `rho` to the power of the steps between two rows.

    Parameters
    ----------
    time : str
        A column of distinct numbers or dates. A step is the median gap between them.
    rho : float, optional
        By default it is estimated by restricted maximum likelihood (REML).
    """

    time: str
    rho: float | None

    @validate_keywords
    def __init__(self, time: str, rho: float | None = None) -> None:
        if not isinstance(time, str):
            raise OptionError(f"time must be the name of a column, got a {type(time).__name__}.")
        if rho is not None and not (isinstance(rho, float | Real) and -1 < float(rho) < 1):
            raise OptionError(f"rho must be strictly between -1 and 1, got {quote(rho)}.")
        object.__setattr__(self, "time", time)
        object.__setattr__(self, "rho", None if rho is None else float(rho))


class AR1Factor:
    """The Prais-Winsten transform: each row minus rho^steps times its predecessor, rescaled."""

    def __init__(self, step: float, rho: float, times: np.ndarray) -> None:
        self._order = _find_time_order(times)
        steps = _count_steps(np.diff(times[self._order]), step)
        correlations = np.full(len(steps), rho)
        correlations[steps > 1] **= steps[steps > 1]
        self._diagonal = np.append(1.0, 1 / np.sqrt(1 - correlations**2))
        self._subdiagonal = -correlations * self._diagonal[1:]

    def multiply(self, values: np.ndarray) -> np.ndarray:
        return self._multiply_bidiagonal(values, slice(1, None), slice(-1))

    def multiply_transposed(self, values: np.ndarray) -> np.ndarray:
        return self._multiply_bidiagonal(values, slice(-1), slice(1, None))

    def compute_precisions(self) -> np.ndarray:
        precisions = np.empty(len(self._diagonal))
        precisions[self._order] = self._diagonal**2 + np.append(self._subdiagonal**2, 0.0)
        return precisions

    def _multiply_bidiagonal(self, values: np.ndarray, target: slice, source: slice) -> np.ndarray:
        result = np.empty(values.shape)
        for column, out in zip(values, result, strict=True):
            ordered = column[self._order]
            product = ordered * self._diagonal
            product[target] += self._subdiagonal * ordered[source]
            out[self._order] = product
        return result


def find_time_step(context: RowContext) -> float:
    """Return the lower median of the gaps between times."""
    gaps, order = context.gaps, context.gaps.argsort()
    if not (len(gaps) and gaps.min() > 0 and np.isfinite(gaps.max())):
        raise DataError(
            f"AR1 needs one series, but the values of time={quote(context.columns[0])} are not all "
            "finite and distinct. For a panel, use ols() with hm.Cluster or hm.HAC."
        )
    cumulative = context.gap_counts[order].cumsum()
    return float(gaps[order[cumulative.searchsorted(cumulative[-1] / 2)]])


def compute_log_determinant(context: RowContext, step: float, rho: float) -> float:
    return float(context.gap_counts @ np.log1p(-(rho ** (2 * _count_steps(context.gaps, step)))))


def estimate_rho(context: RowContext, step: float) -> float:
    """Maximize the restricted likelihood, from the cross-products of consecutive rows."""
    operator = fit_least_squares(context.frame)
    solution, n, width = operator.solution, operator.totals.n, operator.solution.rank + 1
    if solution.is_exact_fit or n <= width:
        return 0.0
    # Orthonormal columns, then the OLS residual, whose pivot is the GLS residual sum of squares.
    directions = np.zeros((width, width))
    directions[:-1, 1:] = solution.whitener.T
    directions[-1] = np.append(1.0, -solution.working_coefficients)
    window = context.get_window(solution.basis, context.columns)
    if context.is_complete:
        pairs = _pair_rows(directions, step, window, True)
    else:
        measure = partial(_pair_block_rows, directions, step, window, context.get_times)
        factory = partial(ReduceAccumulator, measure, _merge_pairs)
        (pairs,) = context.frame.scan_blocks(factory, solution.basis, context.columns)
    first = pairs.pop(math.inf)
    steps = np.repeat(list(pairs), [rows.shape[1] for rows in pairs.values()])
    current, previous = np.hstack(list(pairs.values())).reshape(2, width, -1)
    powers = np.append(np.full(width - 1, 2.0), 2 * (n - width + 1))

    def compute_deviance(angle: float) -> float:
        rho = _MAX_RHO * math.sin(angle)
        correlations = rho**steps
        whitened = (current - correlations * previous) / np.sqrt(1 - correlations**2)
        upper, status = lapack.dpotrf(first @ first.T + whitened @ whitened.T)
        if status:
            return math.inf
        return powers @ np.log(upper.diagonal()) + compute_log_determinant(context, step, rho)

    grid = np.linspace(-np.pi / 2, np.pi / 2, 21)
    best = int(np.argmin([compute_deviance(angle) for angle in grid]))
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, 20)]
    result = minimize_scalar(compute_deviance, bounds=bounds, options={"xatol": 1e-10})
    return _MAX_RHO * math.sin(result.x)


def _find_time_order(times: np.ndarray) -> Any:
    return slice(None) if (times[1:] > times[:-1]).all() else times.argsort()


def _count_steps(gaps: np.ndarray, step: float) -> np.ndarray:
    return np.maximum(np.round(gaps / step), 1)


def _pair_block_rows(
    directions: np.ndarray, step: float, edges: Window, get_times: TimeGetter, block: Block
) -> tuple[_Pairs]:
    window, rows = edges.extend_block(get_times, block)
    window = Window(*(array[..., : rows.stop] for array in window))
    return (_pair_rows(directions, step, window, rows.start == 0),)


def _pair_rows(directions: np.ndarray, step: float, window: Window, is_first: bool) -> _Pairs:
    order = _find_time_order(window.times)
    columns = (directions @ window.columns)[:, order]
    steps = _count_steps(np.diff(window.times[order]), step)
    distinct, counts = np.unique(steps, return_counts=True)
    groups: list[Any] = [slice(None)] * len(distinct)
    if len(distinct) > 1:
        groups = np.split(steps.argsort(kind="stable"), counts.cumsum()[:-1])
    pairs = {
        count: _compress_rows(np.vstack([columns[:, 1:][:, rows], columns[:, :-1][:, rows]]))
        for count, rows in zip(distinct.tolist(), groups, strict=True)
    }
    return pairs | {math.inf: columns[:, :1].copy()} if is_first else pairs


def _merge_pairs(a: _Pairs, b: _Pairs) -> _Pairs:
    return a | b | {key: _compress_rows(np.hstack([a[key], b[key]])) for key in a if key in b}


def _compress_rows(columns: np.ndarray) -> np.ndarray:
    """For shape (k, m) with large m, return k rows that have the same cross-products."""
    if columns.shape[1] <= 4 * len(columns):
        return columns
    gram = columns @ columns.T
    norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1.0))
    eigenvalues, eigenvectors = np.linalg.eigh(gram / norms / norms[:, None])
    return norms[:, None] * eigenvectors * np.sqrt(eigenvalues.clip(0))
