"""The multiplier of each unit, a row or a cluster, in each draw of a bootstrap.

It is fixed by the seed, the unit's key and the draw, so threads and blocks cannot change it.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from hatmatrix.engine.primitives.random_table import TABLE_SIZE, draw_values

type Multipliers = Callable[[np.ndarray, range], np.ndarray]
"""Maps m keys and a range of draws that starts at a multiple of 4 to shape (m, draws)."""

_PROBABILITIES = (np.arange(TABLE_SIZE) + 0.5) / TABLE_SIZE
_MIN_RADEMACHER_UNITS = 13


def make_multinomial_multipliers(keys: np.ndarray, draws: int, seed: int) -> Multipliers:
    """Count how often each of these units, and no other, is sampled with replacement."""
    probabilities = np.full(len(keys), 1 / len(keys))
    counts = np.random.default_rng(seed).multinomial(len(keys), probabilities, draws)
    return partial(_look_up_counts, np.sort(keys), np.ascontiguousarray(counts.T, np.int16))


def make_poisson_multipliers(seed: int) -> Multipliers:
    """Draw independent counts of mean 1, the limit of resampling from many units."""
    cumulative = np.cumsum([math.exp(-1) / math.factorial(k) for k in range(12)])
    return partial(draw_values, cumulative.searchsorted(_PROBABILITIES).astype(np.uint8), seed)


def make_sign_multipliers(unit_count: int, seed: int) -> Multipliers:
    """Draw ±1, or Webb's six values if there would be too few patterns of signs."""
    magnitudes = np.ones(1) if unit_count >= _MIN_RADEMACHER_UNITS else np.sqrt([0.5, 1.0, 1.5])
    return make_empirical_multipliers(np.concatenate([magnitudes, -magnitudes]), 1.0, seed)


def make_empirical_multipliers(values: np.ndarray, sd: float, seed: int) -> Multipliers:
    """Draw from `values`, centred and scaled to the standard deviation `sd`."""
    table = np.sort(values)[(_PROBABILITIES * len(values)).astype(np.intp)]
    table -= table.mean()
    return partial(draw_values, table * (sd / (table.std() or 1.0)), seed)


def _look_up_counts(
    sorted_keys: np.ndarray, counts: np.ndarray, keys: np.ndarray, draws: range
) -> np.ndarray:
    return counts[sorted_keys.searchsorted(keys), draws.start : draws.stop].astype(float)
