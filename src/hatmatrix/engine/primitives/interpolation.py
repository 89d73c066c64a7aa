"""Binning, range tests and linear interpolation of one column."""

import numpy as np

from hatmatrix.engine.dispatch import should_use_kernel
lazy from hatmatrix.engine.kernels import interpolation, new_rows


def find_bins(x: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the number of sorted `edges`, at most 255, that each value equals or exceeds."""
    if len(x) < 200:
        return edges.searchsorted(x, "right")
    # Counting is five times as fast as a binary search, whose branches are mispredicted.
    return (x >= edges[:, None]).view(np.uint8).sum(0, np.uint8).astype(np.intp)


def locate_segments(x: np.ndarray, knots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each value's segment index, and its fraction of that segment, clipped to [0, 1]."""
    x = np.minimum(np.maximum(x, knots[0], dtype=float), knots[-1])
    segments = find_bins(x, knots[1:-1])
    return segments, (x - knots.take(segments)) / (knots[1:] - knots[:-1]).take(segments)


def add_piecewise_linear(
    x: np.ndarray, knots: np.ndarray, values: np.ndarray, out: np.ndarray
) -> None:
    """Add ``np.interp(x, knots, values[c])`` to each of the three rows of `out`."""
    if should_use_kernel():
        interpolation.add_piecewise_linear(np.require(x, float, ["C", "A"]), knots, values, out)
    else:
        segments, fractions = locate_segments(x, knots)
        out += values.take(segments, axis=1)
        out += (values[:, 1:] - values[:, :-1]).take(segments, axis=1) * fractions


def mark_out_of_range(x: np.ndarray, low: float, high: float, mask: np.ndarray) -> None:
    """Set `mask` where `x` is below `low` or above `high`."""
    if len(x) == 1:
        mask[0] = mask[0] or not low <= float(x[0]) <= high
    elif x.dtype == np.float64 and x.flags.aligned and should_use_kernel():
        new_rows.mark_outside(x, low, high, mask)
    else:
        mask |= (x < np.float64(low)) | (x > np.float64(high))
