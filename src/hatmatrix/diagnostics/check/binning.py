"""Quantile bins of a regressor. A pass over the rows keeps only sums by bin."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from hatmatrix.display.formatting import format_range, format_value, truncate_end
from hatmatrix.engine.primitives.binning import assign_bins
from hatmatrix.formula.predictors import InputVariable

BIN_COUNT = 64
GROUP_COUNT = 8
"""Bins are merged into this many groups where two regressors are crossed."""
_MIN_GROUP_ROWS = 8
# Bins halve towards the tails, which hold most of the range of a skewed regressor.
_TAIL = 0.5 ** np.arange(6, 0, -1) / 48
_PROBABILITIES = np.concatenate([_TAIL, np.arange(1, 48) / 48, 1 - _TAIL[::-1]])


@dataclass(frozen=True, eq=False)
class Binning:
    """The bins of one regressor, with the size, minimum, mean and maximum of each in a sample.

    For a factor, `edges` holds the bin of each level, by decreasing frequency.
    """

    regressor: InputVariable
    edges: np.ndarray
    sizes: np.ndarray
    minima: np.ndarray
    means: np.ndarray
    maxima: np.ndarray

    @classmethod
    def from_sample(cls, regressor: InputVariable, values: np.ndarray) -> Self:
        if regressor.levels:
            counts = np.bincount(values, minlength=len(regressor.levels))
            bins = np.minimum(np.argsort(np.argsort(-counts, kind="stable")), BIN_COUNT - 1)
            indices = np.arange(bins.max() + 1.0)
            return cls(regressor, bins, np.bincount(bins, counts), indices, indices, indices)
        values = np.sort(values)
        # Equal fitted values differ by a rounding error that depends on the residual.
        tolerance = 0.0 if regressor.node else 1e-9 * np.abs(values[[0, -1]]).max()
        starts = np.flatnonzero(np.diff(values) > tolerance) + 1
        if len(starts) >= BIN_COUNT:
            nearest = starts.searchsorted(_PROBABILITIES * len(values) - 0.5)
            starts = np.unique(starts[np.minimum(nearest, len(starts) - 1)])
        bounds = np.concatenate([[0], starts, [len(values)]])
        minima, maxima, sizes = values[bounds[:-1]], values[bounds[1:] - 1], np.diff(bounds)
        edges = maxima[:-1] + (minima[1:] - maxima[:-1]) * 0.499
        means = np.add.reduceat(values, bounds[:-1]) / sizes
        return cls(regressor, edges, sizes, minima, means, maxima)

    @property
    def is_factor(self) -> bool:
        return bool(self.regressor.levels)

    def assign_bins(self, values: np.ndarray) -> np.ndarray:
        if self.is_factor:
            return self.edges.astype(np.uint8).take(values)
        return assign_bins(values, self.edges)

    @cached_property
    def ranks(self) -> np.ndarray:
        """The midrank of each bin, from 0 to 1."""
        return (np.cumsum(self.sizes) - self.sizes / 2) / self.sizes.sum()

    @cached_property
    def groups(self) -> np.ndarray:
        """The group of each bin."""
        groups = np.arange(len(self.sizes))
        if self.is_factor:
            frequent_count = int(np.count_nonzero(self.sizes >= _MIN_GROUP_ROWS))
            groups = np.minimum(groups, min(max(frequent_count, 1), GROUP_COUNT - 1))
        elif len(groups) > GROUP_COUNT:
            groups = np.unique((self.ranks * GROUP_COUNT).astype(int), return_inverse=True)[1]
        return groups.astype(np.uint8)

    @cached_property
    def contrasts(self) -> np.ndarray:
        """Centred functions of the group, shape (GROUP_COUNT, k): its rank, or its dummies."""
        fractions = np.bincount(self.groups, self.sizes, GROUP_COUNT) / self.sizes.sum()
        if self.is_factor:
            return (np.eye(GROUP_COUNT) - fractions)[:, : self.groups[-1]]
        return (np.cumsum(fractions) - fractions / 2 - 0.5)[:, None]

    def format_bins(self, bins: np.ndarray) -> str:
        """Return the level, or the range of values, of consecutive `bins`."""
        if not self.is_factor:
            return format_range(self.minima[bins[0]], self.maxima[bins[-1]], self.regressor.is_date)
        level, *others = np.flatnonzero(np.isin(self.edges, bins))
        return "a rarer level" if others else truncate_end(self.regressor.levels[level])

    def format_group(self, group: int, *, as_mean: bool = False) -> str:
        bins = np.flatnonzero(self.groups == group)
        if as_mean and not self.is_factor:
            mean = np.average(self.means[bins], weights=self.sizes[bins])
            is_integer = not (self.minima % 1).any() and not (self.maxima % 1).any()
            return format_value(round(mean) if is_integer else mean, 3, self.regressor.is_date)
        return self.format_bins(bins)
