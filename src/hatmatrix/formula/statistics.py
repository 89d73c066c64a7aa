"""Exact statistics of one variable, in passes that take bounded memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.engine.accumulators import (
    AccumulatorFactory,
    ListAccumulator,
    MappedAccumulator,
    ReduceAccumulator,
)
from hatmatrix.engine.histogram import Histogram, compute_histograms

_MAX_SORTED_VALUES = 1 << 20


class CountedValues(NamedTuple):
    """Finite numbers, and how often each occurs if that is not once."""

    numbers: np.ndarray
    counts: np.ndarray | None

    def sum_weighted(self, terms: np.ndarray) -> float:
        return float(terms.sum() if self.counts is None else terms @ self.counts)

    def select_rows(self, mask: np.ndarray) -> CountedValues:
        return CountedValues(self.numbers[mask], None if self.counts is None else self.counts[mask])


class Moments(NamedTuple):
    size: float
    mean: float
    deviation_norm: float  # the root of the summed squared deviations, which cannot overflow
    low: float
    high: float

    @property
    def sd(self) -> float:
        return self.deviation_norm / (self.size - 1) ** 0.5 if self.size > 1 else 0.0


@dataclass(frozen=True)
class ColumnStatistics:
    """A variable's values. `fold` runs an accumulator over them, as `CountedValues`."""

    fold: Callable[[AccumulatorFactory], Any]

    @cached_property
    def moments(self) -> Moments:
        (moments,) = self.fold(partial(ReduceAccumulator, _compute_moments, _merge_moments)) or (
            Moments(0, 0, 0, 0, 0),
        )
        return moments

    def compute_sums(self, measure: Callable[[CountedValues], Sequence[float]]) -> Sequence[float]:
        return self.fold(partial(ReduceAccumulator, measure))

    def restrict_range(self, low: float, high: float) -> ColumnStatistics:
        if low <= self.moments.low and self.moments.high <= high:
            return self
        return ColumnStatistics(
            lambda factory: self.fold(
                partial(MappedAccumulator, partial(_select_in_range, low, high), factory)
            )
        )

    def compute_quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        """Return R's default quantiles, which interpolate between order statistics."""
        position = (self.moments.size - 1) * probabilities
        below = np.floor(position)
        ranks = np.append(below, np.minimum(below + 1, self.moments.size - 1))
        lower, upper = self._select_order_statistics(ranks).reshape(2, -1)
        return lower + (position - below) * (upper - lower)

    def _select_order_statistics(self, ranks: np.ndarray) -> np.ndarray:
        """Subdivide the bins that hold `ranks` until few enough values remain to sort."""
        size, _, _, *ends = self.moments
        histogram = Histogram(*np.array([[size], ends[:1], ends[1:]]))

        def select_bins(histogram: Histogram, max_size: int = _MAX_SORTED_VALUES) -> np.ndarray:
            counts, low, high = histogram
            bins = counts.cumsum().searchsorted(ranks, "right")
            mask = np.isin(np.arange(len(counts)), bins) & (low < high)
            return mask & (counts[mask].sum() > max_size)

        if select_bins(histogram).any():
            histogram = compute_histograms(self.fold, _get_values, {0: ends}, select_bins)[0]
        counts, low, high = histogram
        bins, mask = counts.cumsum().searchsorted(ranks, "right"), select_bins(histogram, 0)
        if not mask.any():
            return low[bins]
        batches = self.fold(
            partial(ListAccumulator, partial(_select_in_bins, low[mask], high[mask]))
        )
        numbers = np.concatenate([batch.numbers for batch in batches])
        ranks = ranks - (counts * ~mask).cumsum()[bins]
        if batches[0].counts is not None:
            cumulative = np.concatenate([b.counts for b in batches])[numbers.argsort()].cumsum()
            ranks = cumulative.searchsorted(ranks, "right")
        numbers.sort()
        return np.where(mask[bins], numbers.take(ranks.astype(np.intp), mode="clip"), low[bins])


def _compute_moments(values: CountedValues) -> tuple[Moments]:
    x = values.numbers
    size = len(x) if values.counts is None else float(values.counts.sum())
    low, high = float(x.min()), float(x.max())
    mean = low + values.sum_weighted(x - low) / size
    scale = high - low or 1.0
    return (
        Moments(
            size, mean, scale * values.sum_weighted(((x - mean) / scale) ** 2) ** 0.5, low, high
        ),
    )


def _merge_moments(a: Moments, b: Moments) -> Moments:
    size, difference = a.size + b.size, b.mean - a.mean
    deviation_norm = float(
        np.hypot(
            np.hypot(a.deviation_norm, b.deviation_norm),
            difference * (a.size * b.size / size) ** 0.5,
        )
    )
    return Moments(
        size,
        a.mean + difference * b.size / size,
        deviation_norm,
        min(a.low, b.low),
        max(a.high, b.high),
    )


def _select_in_range(low: float, high: float, values: CountedValues) -> CountedValues | None:
    inside = values.select_rows((low <= values.numbers) & (values.numbers <= high))
    return inside if len(inside.numbers) else None


def _get_values(values: CountedValues, column: int) -> CountedValues:
    return values


def _select_in_bins(low: np.ndarray, high: np.ndarray, values: CountedValues) -> CountedValues:
    x = values.numbers
    upper = high[0] if len(low) == 1 else high.take(low.searchsorted(x, "right") - 1)
    return values.select_rows((low[0] <= x) & (x <= upper))
