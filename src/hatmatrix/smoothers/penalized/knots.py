"""Spline knots for many columns at once, from their streamed histograms."""

import math
from functools import partial

import numpy as np

from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.histogram import Histogram, compute_histograms
from hatmatrix.formula.model_frame import ModelFrame

# The total over all the splines, except that each has at least ten.
_MAX_KNOTS = 240
# The fraction of the knots that is spaced uniformly, so that a long tail gets some too.
_UNIFORM_FRACTION = 0.25
_MIN_GROUP_SIZE = 5


def summarize_columns(
    rows: ModelFrame, columns: list[int], max_df: float, has_interactions: bool
) -> tuple[dict[int, Histogram], int]:
    """Return a histogram of each of the dense `columns`, and the default knot count of a curve."""
    if not (
        summary := rows.scan_blocks(
            partial(ReduceAccumulator, partial(_summarize_block, columns), _merge_summaries)
        )
    ):
        raise rows.inputs.make_no_rows_error()
    low, high, n = summary[0]
    # Several splines with a knot for every few rows would fit each other's errors.
    count = _MAX_KNOTS if len(columns) < 2 else max(min(_MAX_KNOTS, n / 4) / len(columns), 10)
    # REML takes cubic time in the columns, of which an interaction adds many.
    count = int(
        min(count, max(math.cbrt(n), 20) if has_interactions else max(4 * math.cbrt(n), 40))
    )
    count = math.ceil(1.5 * max_df) if max_df > count else count
    ranges = dict(zip(columns, zip(low, high, strict=True), strict=True))
    histograms = compute_histograms(
        rows.scan_blocks, _get_column, ranges, lambda h: h.counts > n / count, max_passes=5
    )
    return histograms, count


def _summarize_block(columns: list[int], block: Block) -> tuple[tuple]:
    values = [block.matrix.dense[k] for k in columns]
    n = block.size if block.counts is None else block.counts.sum()
    return (([x.min() for x in values], [x.max() for x in values], n),)


def _merge_summaries(a: tuple, b: tuple) -> tuple:
    return np.minimum(a[0], b[0]), np.maximum(a[1], b[1]), a[2] + b[2]


def _get_column(block: Block, column: int) -> tuple[np.ndarray, np.ndarray | None]:
    return block.matrix.dense[column], block.counts


def distribute_knots(histogram: Histogram, count: int) -> np.ndarray:
    """Return up to `count` knots, including the extremes."""
    if len(histogram.counts) < 3:
        return np.unique([histogram.low[0], histogram.high[-1]])
    if len(values := _anonymize_values(histogram)) <= count:
        return values
    # A value with many ties can still be only one knot.
    weights = np.minimum(histogram.counts, histogram.counts.sum() / count)
    ranks = weights.cumsum() - weights / 2
    position = (1 - _UNIFORM_FRACTION) * (ranks - ranks[0]) / (ranks[-1] - ranks[0])
    position += _UNIFORM_FRACTION * (values - values[0]) / (values[-1] - values[0])
    indices = np.interp(np.linspace(0, 1, count), position, np.arange(len(values)))
    return values[np.unique((indices + 0.5001).astype(np.intp))]


def _anonymize_values(histogram: Histogram) -> np.ndarray:
    """Return a value for each bin, interpolated between the means of groups of 5 or more rows.

    Knots go into the model file, which must not list the data. The extremes stay as they are.
    """
    counts, low, high = histogram
    counts, middle, last = counts[1:-1], (low / 2 + high / 2)[1:-1], len(low) - 1
    starts = np.diff((counts.cumsum() - counts) // _MIN_GROUP_SIZE, prepend=-1) > 0
    groups = np.cumsum(starts | (counts >= _MIN_GROUP_SIZE))
    size, index, total = (np.bincount(groups, counts * v) for v in (1, np.arange(1, last), middle))
    kept = size >= _MIN_GROUP_SIZE
    nodes, means = index[kept] / size[kept], total[kept] / size[kept]
    return np.interp(np.arange(last + 1), [0, *nodes, last], [low[0], *means, high[-1]])
