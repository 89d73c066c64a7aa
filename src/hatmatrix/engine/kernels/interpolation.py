"""Three linear interpolations on shared knots."""

import numpy as np

from hatmatrix.engine.kernels.jit import kernel

_TILE = 512


@kernel
def add_piecewise_linear(
    x: np.ndarray, knots: np.ndarray, values: np.ndarray, out: np.ndarray
) -> None:
    """Add ``np.interp(x, knots, values[c])`` to each of the three rows of `out`."""
    slopes = np.empty((len(knots) - 1, 3))
    for k in range(len(knots) - 1):
        for c in range(3):
            slopes[k, c] = (values[c, k + 1] - values[c, k]) / (knots[k + 1] - knots[k])
    low, high = knots[0], knots[-1]
    segments = np.empty(_TILE, np.uint64)
    for start in range(0, len(x), _TILE):
        tile = slice(start, start + _TILE)
        batch, first, second, third = x[tile], out[0, tile], out[1, tile], out[2, tile]
        # Counting knots needs no branch, so it runs on vector lanes.
        segments[:] = 0
        for knot in knots[1:-1]:
            for i in range(len(batch)):
                segments[i] += np.uint64(batch[i] >= knot)
        for i in range(len(batch)):
            k = segments[i]
            distance = min(max(batch[i], low), high) - knots[k]
            first[i] += values[0, k] + slopes[k, 0] * distance
            second[i] += values[1, k] + slopes[k, 1] * distance
            third[i] += values[2, k] + slopes[k, 2] * distance
