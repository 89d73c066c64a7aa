"""Standardized coordinates for the smoothers that measure distances between rows."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.layout import Layout
from hatmatrix.formula.design import Design
from hatmatrix.records import Record

# In standard deviations. Beyond it all training rows are equidistant, and powers would overflow.
_MAX_COORDINATE = 1e15
# Outliers are winsorized this many 5%-95% ranges beyond that range before scaling.
_WINSOR_RANGES = 10


class Regressor(NamedTuple):
    """A numeric column or a factor. `columns` index a raw block."""

    name: str
    columns: np.ndarray
    level_count: int = 0  # 0 if numeric; includes a reference level that has no column

    @property
    def width(self) -> int:
        return self.level_count if self.level_count > 2 else 1


@dataclass(frozen=True, eq=False)
class FeatureScaler:
    """A transform to coordinates that are invariant to units and to reference levels.

    Numeric regressors come first, standardized; a constant one is zero. Any two levels of a factor
    are √2 apart, which is also the RMS distance between two standardized values.
    """

    numeric: list[Regressor]
    factors: list[Regressor]
    mean: np.ndarray
    sd: np.ndarray

    @classmethod
    def from_matrix(cls, design: Design, layout: Layout, matrix: DesignBlock) -> Self:
        numeric, factors = _list_regressors(design, layout)
        (mean, sd), columns = np.zeros((2, len(numeric))), matrix.to_dense()
        for j, regressor in enumerate(numeric):
            x = columns[regressor.columns[0]]
            low, high = (np.partition(x, k)[k] for k in (len(x) // 20, -1 - len(x) // 20))
            if margin := _WINSOR_RANGES * (high - low):
                x = x.clip(low - margin, high + margin)
            if span := x.max() - x.min():
                mean[j] = x.mean()
                sd[j] = span * ((x - mean[j]) / span).std()
        return cls(numeric, factors, mean, sd)

    @property
    def regressors(self) -> list[Regressor]:
        return [*self.numeric, *self.factors]

    @property
    def width(self) -> int:
        """The number of coordinates. With no regressors there is one, which is always zero."""
        return max(len(self.regressor_indices), 1)

    @cached_property
    def regressor_indices(self) -> np.ndarray:
        """The regressor that each coordinate belongs to."""
        widths = [regressor.width for regressor in self.regressors]
        return np.repeat(np.arange(len(widths)), widths)

    @cached_property
    def scales(self) -> np.ndarray:
        """The length of a unit step in these coordinates, in each regressor's own units."""
        return np.append(np.where(self.sd > 0, self.sd, 1.0), [math.sqrt(0.5)] * len(self.factors))

    def transform(self, matrix: DesignBlock) -> np.ndarray:
        """Return points of shape (rows, width)."""
        columns, points = matrix.to_dense(), np.zeros((matrix.size, self.width))
        for j, regressor in enumerate(self.numeric):
            if self.sd[j] > 0:
                x = (columns[regressor.columns[0]] - self.mean[j]) / self.sd[j]
                points[:, j] = x.clip(-_MAX_COORDINATE, _MAX_COORDINATE, out=x)
        start = len(self.numeric)
        for factor in self.factors:
            dummies = columns[factor.columns]
            if factor.level_count > len(dummies):
                dummies = np.vstack([1 - dummies.sum(axis=0), dummies])
            if factor.level_count <= 2:
                dummies = dummies[-1:] * math.sqrt(2)
            points[:, start : start + factor.width] = dummies.T
            start += factor.width
        return points

    def compute_distance_tolerance(self, layout: Layout) -> float:
        """Return the distance that rounding of the inputs could account for."""
        epsilon = layout.epsilon[[regressor.columns[0] for regressor in self.numeric]]
        magnitudes = 4 + np.abs(self.mean) / self.scales[: len(self.numeric)]
        return 2 * float(np.linalg.norm(epsilon * magnitudes))

    def to_record(self) -> dict[str, Any]:
        return {"centre": self.mean, "deviation": self.sd}

    @classmethod
    def from_record(cls, record: Record, design: Design, layout: Layout) -> Self:
        numeric, factors = _list_regressors(design, layout)
        mean, sd = (record.get_floats(key, (len(numeric),)) for key in ("centre", "deviation"))
        record.check((sd >= 0).all(), "deviation")
        return cls(numeric, factors, mean, sd)


def _list_regressors(design: Design, layout: Layout) -> tuple[list[Regressor], list[Regressor]]:
    """Return the numeric regressors and the factors."""
    terms, indices, numeric, factors = design.formula.terms, np.argsort(layout.order), [], []
    main_effects = {term[0] for term in terms if len(term) == 1}
    for term, (label, columns) in zip(terms, design.term_columns.items(), strict=True):
        levels = [len(design.levels[v.text]) for v in term if v.text in design.levels]
        if levels and len(term) > 1 and main_effects.issuperset(term):
            # These smoothers fit such interactions, whose columns depend on the reference level.
            continue
        if len(levels) == len(term):
            level_count = len(columns) + (len(columns) < math.prod(levels))
            factors.append(Regressor(label, indices[columns], level_count))
        else:
            numeric += [Regressor(design.names[k], indices[[k]]) for k in columns]
    return numeric, factors


def argsort_rows(values: np.ndarray) -> np.ndarray:
    """Return an order of the rows that depends only on their values, with equal rows adjacent."""
    # No small integers combine these to zero, so distinct lattice points get distinct keys.
    direction = np.exp(np.sin(np.arange(values.shape[1])) / 2)
    return np.einsum("ij,j->i", values, direction).argsort()


def select_evenly(size: int, count: int) -> np.ndarray:
    """Return up to `count` evenly spaced indices below `size`."""
    count = min(count, size)
    return (2 * np.arange(count) + 1) * size // (2 * count)
