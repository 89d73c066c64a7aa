"""The coefficients of sliding windows, in time that is independent of their length.

A window is a suffix of the rows up to a pivot row, plus a prefix of the rows after it. No expired
row is subtracted, so an outlier leaves no rounding error behind. The pivot is in every window
that uses it, and is their centre.
"""

import numpy as np

from hatmatrix.engine.kernels.batched_solver import solve_lanes
from hatmatrix.engine.kernels.jit import kernel
from hatmatrix.engine.kernels.simd import add_scaled, load4, store

_LANES = 72
# Of the response's sum of squares: a smaller residual, or a smaller term, is mostly rounding error.
_MIN_RESIDUAL_FRACTION, _MIN_TERM_FRACTION = 1e-10, 1e-12


@kernel
def solve_windows(
    values: np.ndarray,
    weights: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    first: int,
    last: int,
    epsilon: float,
    coefficients: np.ndarray,
    last_fitted: np.ndarray,
    is_accepted: np.ndarray,
) -> None:
    """Solve windows `first` to `last`, skipping empty ones. Their bounds must not decrease.

    `coefficients` has shape (p, windows). `last_fitted` is the fit at each window's last row.
    """
    width = len(coefficients)
    size = width + 1
    intercept, stride = size - len(values), size + -size % 4
    last_start, slot_count = starts[first:last].max(), 0
    for window in range(first, last):
        slot_count = max(slot_count, min(stops[window], last_start + 1) - starts[window])
    # Row 0 is the prefix sum, and row 1 + j the suffix sum from row `base + j` of the data.
    sums = np.empty((slot_count + 2, size * stride))
    row, pivot_row = np.zeros((1, stride)), np.zeros(size)
    row[0, 0] = 1.0
    gram, centre = np.ones((size, size, _LANES)), np.zeros((size, _LANES))
    whitener, solution = np.zeros((width, width, _LANES)), np.zeros((1, width, _LANES))
    is_constant, margin = np.zeros((width, _LANES)), np.zeros(_LANES)
    shifts, fitted = np.zeros(_LANES), np.zeros(_LANES)
    rss, min_term = np.zeros(_LANES), np.zeros(_LANES)

    def add_row(index: int, source: int, target: int) -> None:
        for j in range(len(values)):
            column = np.uint64(j + intercept)
            row[0, column] = values[j, np.uint64(index)] - pivot_row[column]
        weight = weights[index] if len(weights) else 1.0
        for b in range(0, size, 4):
            vector = load4(row, 0, b)
            for a in range(b, size):
                at, scalar = a * stride + b, weight * row[0, np.uint64(a)]
                store(sums, target, at, add_scaled(load4(sums, source, at), scalar, vector))

    pivot, base, added = -1, 0, 0
    for batch in range(first, last, _LANES):
        lanes = min(_LANES, last - batch)
        for lane in range(lanes):
            start, stop = starts[batch + lane], stops[batch + lane]
            if start == stop:
                continue
            if start > pivot:
                pivot, base, added = stop - 1, start, stop
                for j in range(len(values) * intercept):
                    pivot_row[j + 1] = values[j, pivot]
                sums[0] = 0.0
                source = 0
                for index in range(pivot, start - 1, -1):
                    target = 1 + min(index, last_start + 1) - base
                    add_row(index, source, target)
                    source = target
            for index in range(added, stop):
                add_row(index, 0, 0)
            added, slot = stop, np.uint64(1 + start - base)
            for a in range(size):
                centre[a, lane] = pivot_row[a]
                for b in range(a + 1):
                    entry = np.uint64(a * stride + b)
                    gram[a, b, lane] = sums[0, entry] + sums[slot, entry]

        solve_lanes(gram, centre, intercept == 1, epsilon, whitener, solution, is_constant, margin)
        for lane in range(lanes):
            shifts[lane] = fitted[lane] = centre[width, lane] + intercept * solution[0, 0, lane]
        for j in range(intercept, width):
            for lane in range(lanes):
                output, slope = np.uint64(batch + lane), solution[0, j, lane]
                latest = values[np.uint64(j - intercept), np.uint64(max(stops[output] - 1, 0))]
                shifts[lane] -= slope * centre[j, lane]
                fitted[lane] += slope * (latest - centre[j, lane])
                coefficients[j, output] = np.nan if is_constant[j, lane] else slope
        for lane in range(lanes):
            rss[lane] = gram[width, width, lane]
            min_term[lane] = shifts[lane] ** 2 * gram[0, 0, lane] if intercept else np.inf
        for j in range(width):
            for lane in range(lanes):
                rss[lane] -= gram[width, j, lane] ** 2
                term = solution[0, j, lane] ** 2 * gram[j, j, lane]
                is_slope = (j >= intercept) & (is_constant[j, lane] == 0)
                min_term[lane] = min(min_term[lane], term if is_slope else np.inf)
        for lane in range(lanes):
            output, squares = np.uint64(batch + lane), gram[width, width, lane]
            is_accurate = (rss[lane] >= _MIN_RESIDUAL_FRACTION * squares) | (
                min_term[lane] >= _MIN_TERM_FRACTION * squares
            )
            if intercept:
                coefficients[0, output] = shifts[lane]
            last_fitted[output] = fitted[lane]
            is_accepted[output] = is_accurate & (margin[lane] < 1) & (abs(fitted[lane]) < np.inf)
