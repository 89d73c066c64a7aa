"""Adaptive histograms of streamed columns, from which quantiles and spline knots follow.

Memory is bounded, and the result depends neither on units nor on the order of the rows.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.engine.accumulators import AccumulatorFactory, ReduceAccumulator

# Irrational offsets keep round numbers off the edges, where rounding would choose their bin.
_EDGES = (np.arange(2_000) + 0.5**0.5) / (2_000 + 1 / np.pi**2)


class Histogram(NamedTuple):
    """The row count, minimum and maximum of each non-empty bin, so that ties are seen exactly."""

    counts: np.ndarray
    low: np.ndarray
    high: np.ndarray


def compute_histograms(
    scan: Callable[[AccumulatorFactory], Any],
    get_column: Callable[[Any, int], tuple[np.ndarray, np.ndarray | None]],
    ranges: Mapping[int, Any],
    select_bins: Callable[[Histogram], np.ndarray],
    max_passes: int = 1_000,
) -> dict[int, Histogram]:
    """Return a histogram for each column in `ranges`, subdividing the bins that are selected.

    ``get_column(block, column)`` returns finite values and their counts, or None for ones.
    """
    edges = {column: _subdivide_range(low, high, _EDGES) for column, (low, high) in ranges.items()}
    histograms = {}
    while edges and (max_passes := max_passes - 1) >= 0:
        tables = scan(
            partial(ReduceAccumulator, partial(_count_bins, get_column, edges), _merge_bins)
        )
        edges, previous = {}, edges
        for column, table in zip(previous, tables, strict=True):
            _, low, high = histograms[column] = Histogram(*table[:, table[0] > 0])
            if (selected := select_bins(histograms[column]) & (low < high)).any():
                finer = _subdivide_range(low[selected, None], high[selected, None], _EDGES[::4])
                edges[column] = np.union1d(previous[column], finer)
    return histograms


def _subdivide_range(low: Any, high: Any, fractions: np.ndarray) -> np.ndarray:
    # Halving first avoids overflow in high - low.
    return 2 * (low / 2 + (high / 2 - low / 2) * fractions)


def _count_bins(get_column: Callable, edges: Mapping[int, np.ndarray], block: Any) -> list:
    tables = []
    for column, boundaries in edges.items():
        values, counts = get_column(block, column)
        cumulative = None if counts is None else np.append(0, counts[values.argsort()].cumsum())
        values = np.sort(values)
        bounds = np.concatenate([[0], values.searchsorted(boundaries), [len(values)]])
        counts = np.diff(bounds if cumulative is None else cumulative[bounds])
        low = np.where(counts > 0, values.take(bounds[:-1], mode="clip"), np.inf)
        high = np.where(counts > 0, values[bounds[1:] - 1], -np.inf)
        tables.append(np.array([counts, low, high]))
    return tables


def _merge_bins(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.array([a[0] + b[0], np.minimum(a[1], b[1]), np.maximum(a[2], b[2])])
