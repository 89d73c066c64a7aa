"""Quantized inputs for trees and networks.

Training is chaotic: a change in the last digit can give another tree or network. Values rounded to
a coarse grid are identical to the last bit in any units.
"""

import numpy as np

from hatmatrix.engine.sampling import hash_to_uniform

# It moves round numbers away from the midpoints, where rounding is unstable.
_GRID_FACTOR = 1.0000937


def quantize_values(values: np.ndarray, bits: int) -> np.ndarray:
    return np.rint(values * (2.0**bits * _GRID_FACTOR)) / 2.0**bits


def quantize_response(y: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the centred, scaled and rounded response, and the size of its unit."""
    y = y - np.median(y)
    scale = float(np.abs(y).mean()) or 1.0
    return quantize_values(y / scale, 18), scale / _GRID_FACTOR


def rank_values(x: np.ndarray, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each value's rank, and the threshold above each rank.

    Beyond `max_count` distinct values, ranks are merged into bins of about equal size.
    """
    values, inverse, counts = np.unique(x, return_inverse=True, return_counts=True)
    gaps = np.diff(values)
    # No threshold fits between 0.3 and 0.1 + 0.2.
    breaks = np.flatnonzero(gaps > 1e-13 * (1 + np.abs(values[1:])))
    if len(breaks) >= max_count:
        quantiles = counts.cumsum()[breaks] * max_count // len(x)
        breaks = breaks[np.diff(quantiles, prepend=0) > 0]
    ranks = breaks.searchsorted(np.arange(len(values))).astype(np.float32)
    # Just past the midpoint, so that rounding cannot move a new value that lies on it.
    return ranks[inverse], np.append(values[breaks] + 0.50001 * gaps[breaks], 0.0)


def quantize_weights(weights: np.ndarray) -> np.ndarray:
    mantissas, exponents = np.frexp(weights * 0.7310586)
    return np.ldexp(quantize_values(mantissas, 10), exponents)


def sample_indices(size: int, max_count: int, seed: int) -> np.ndarray:
    """Return a sorted random sample of up to `max_count` indices below `size`."""
    keys, last = hash_to_uniform(np.arange(size), seed), min(size, max_count) - 1
    return np.flatnonzero(keys <= np.partition(keys, last)[last])
