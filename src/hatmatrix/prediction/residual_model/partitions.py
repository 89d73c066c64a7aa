"""The subgroups in which coverage is tested: levels, tails and gaps, and interaction cells."""

from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np

from hatmatrix.prediction.residual_model.additive import Axis, Features, Partition
from hatmatrix.prediction.residual_model.terms import smooth_order_statistics

MIN_CELL_ROWS = 8
_MAX_NUMERIC_FEATURES = 100
_MAX_INTERACTIONS = 12
_MAX_INTERACTION_CELLS = 2_500
_TAIL_RANKS = 2 ** np.arange(10)
# Tails with fewer rows than this are sampled as one stratum, and subdivided afterwards.
_MIN_TAIL_STRATUM = 256


def build_partitions(
    features: Features, interactions: Iterable[Sequence[tuple[bool, int]]], rate: float
) -> list[Partition]:
    """Return partitions by each factor, each numeric feature's tails, and pairs of features.

    `features` is a uniform sample at `rate`. `interactions` lists the variables of the model's
    terms, each as (is_factor, index); these take priority over other pairs.
    """
    levels = features.levels
    coarse = {(True, j): Axis(j, None) for j, count in enumerate(levels) if count > 1}
    partitions = [Partition((axis,), levels) for axis in coarse.values()]
    ranks = _TAIL_RANKS[_MIN_TAIL_STRATUM * rate <= _TAIL_RANKS]
    # Feature 0 is the fitted value, which is known only for sampled rows.
    for j in range(1, min(len(features.numbers), _MAX_NUMERIC_FEATURES + 1)):
        values = np.sort(np.asarray(features.numbers[j], float))
        count = len(values)
        gaps = _find_gap_edges(values)
        tails = _find_tail_edges(values, ranks[ranks <= count / 32])
        partitions.append(Partition((Axis(j, np.union1d(gaps, tails)),), levels))
        tails = _find_tail_edges(values, np.array([count // 40, count // 10, count // 3]))
        coarse[False, j] = Axis(j, np.union1d(gaps, tails))
    # Pairs of factors come first, and pairs of numeric features last.
    pairs = sorted(combinations(list(coarse)[:10], 2), key=lambda pair: -pair[0][0] - pair[1][0])
    pairs = [pair for pair in pairs if pair[0][0] or len(coarse) <= 4]
    crossed = [
        Partition(tuple(coarse[key] for key in sorted(keys)), levels)
        for keys in dict.fromkeys(map(frozenset, (*interactions, *pairs)))
        if len(keys) > 1 and keys <= coarse.keys()
    ]
    return partitions + [p for p in crossed if p.size <= _MAX_INTERACTION_CELLS][:_MAX_INTERACTIONS]


def refine_tails(partition: Partition, features: Features, magnitudes: np.ndarray) -> Partition:
    """Split each tail of one numeric feature at the change point of the residual `magnitudes`."""
    (feature, edges), *others = partition.axes
    count = min(len(magnitudes) // 4, 2 * _MIN_TAIL_STRATUM)
    if others or edges is None or count < 2 * MIN_CELL_ROWS:
        return partition
    values = np.asarray(features.numbers[feature], float)
    ordered = np.sort(values)
    for sign, limit in (1, ordered[count]), (-1, ordered[-1 - count]):
        rows = np.flatnonzero(values < limit if sign > 0 else values > limit)
        rows = rows[np.argsort(sign * values[rows])]
        tail, ranks = values[rows], np.arange(1, len(rows))
        midpoints, is_distinct = (
            (tail[1:] + tail[:-1]) / 2,
            ~np.isclose(tail[1:], tail[:-1], 1e-12, 0),
        )
        if (is_allowed := is_distinct & (ranks >= MIN_CELL_ROWS)).any():
            sums = np.cumsum(magnitudes[rows] - magnitudes[rows].mean())[:-1]
            statistic = is_allowed * (1e-9 + sums**2 / ranks / (len(rows) - ranks))
            edges = np.append(edges, midpoints[statistic.argmax()])
        elif len(rows):
            edges = np.append(edges, (tail[-1] + limit) / 2)
    return Partition((Axis(feature, np.unique(edges)),), features.levels)


def _find_tail_edges(values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return edges that leave at most `ranks` of the sorted `values` in each tail."""
    # The tolerance keeps tied values in one cell, and is positive for a constant sample too.
    tolerance = 1e-9 * (values[-1] - values[0]) + 1e-14 * abs(values[0]) + 1e-300
    edges = smooth_order_statistics(values, np.concatenate([ranks, len(values) - 1 - ranks]))
    return edges + np.repeat([-tolerance, tolerance], len(ranks))


def _find_gap_edges(values: np.ndarray) -> np.ndarray:
    """Return the ends of wide intervals that hold at most 1% of the sorted `values`."""
    ranks = np.arange(1, 100) * (len(values) - 1) // 100
    percentiles = np.sort(smooth_order_statistics(values, ranks))
    widths, edges = np.diff(percentiles), [np.empty(0)]
    for gap in np.flatnonzero(widths > widths.sum() / 8.5):
        grid = percentiles[gap] + widths[gap] * np.linspace(1e-6, 1 - 1e-6, 6)
        # Subdivide a gap whose sampled rows may be the fringe of the dense region beside it.
        edges.append(grid if np.ptp(values.searchsorted(grid)) > 30 else grid[[0, -1]])
    return np.concatenate(edges)
