"""What ``te(a, b)`` and ``s(x, by=g)`` add to the main effects of their variables.

Each is the product of two bases, less the functions of one variable alone. A tensor product has a
penalty on the curvature along each variable. A curve by level has one for each level's deviation
from the common curve, and one for the deviations of the slopes.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from hatmatrix.engine.histogram import Histogram
from hatmatrix.engine.layout import Layout
from hatmatrix.engine.primitives.bspline import BasisProduct, BSplineBasis, LevelBasis
from hatmatrix.errors import FormulaError, quote
from hatmatrix.formula.design import Design
from hatmatrix.formula.smooths import MAX_KNOTS, Smooth
from hatmatrix.linear.basis import Basis
from hatmatrix.records import Record
from hatmatrix.smoothers.penalized.factors import FactorCoding
from hatmatrix.smoothers.penalized.knots import distribute_knots
from hatmatrix.smoothers.penalized.natural_spline import NaturalSpline
from hatmatrix.smoothers.penalized.terms import PenalizedTerm

# With more levels, their curves share one penalty.
_MAX_SEPARATE_PENALTIES = 12
_LEVEL_KNOT_BUDGET = 300


def list_interactions(design: Design) -> list[Smooth]:
    """Return the smooths of two variables. Raise for a variable that cannot have a curve."""
    for smooth in design.formula.smooths:
        for k, variable in enumerate(smooth.variables):
            is_factor = variable.text in design.levels
            if variable.text in design.widths or (is_factor and (smooth.is_tensor or not k)):
                raise FormulaError(
                    f"in {quote(smooth.node.text)}, {quote(variable.label)} must be one numeric "
                    f"column, and it {'is a factor' if is_factor else 'has several'}. "
                    + ("For a curve for each level, write s(x, by=g)." * is_factor)
                    + ("Write a term for each column." * (not is_factor))
                )
    return [smooth for smooth in design.formula.smooths if len(smooth.variables) == 2]


def get_numeric_columns(smooth: Smooth, design: Design, coding: FactorCoding) -> list[int]:
    numeric = (variable for variable in smooth.variables if variable.text not in design.levels)
    return [int(coding.columns[(variable,)][0]) for variable in numeric]


class Interaction(NamedTuple):
    """`knots` holds those of each numeric variable of `smooth`, by its column in a raw block."""

    smooth: Smooth
    knots: dict[int, np.ndarray]
    splines: list[NaturalSpline]

    @classmethod
    def from_knots(cls, smooth: Smooth, knots: dict[int, np.ndarray]) -> Self:
        return cls(smooth, knots, list(map(NaturalSpline.from_knots, knots.values())))

    @classmethod
    def from_histograms(
        cls, smooth: Smooth, design: Design, histograms: Mapping[int, Histogram]
    ) -> Self | None:
        """Place the knots. Return None if a variable is constant."""
        if min(len(histogram.counts) for histogram in histograms.values()) < 2:
            return None
        n = next(iter(histograms.values())).counts.sum()
        if smooth.is_tensor:
            default = int(np.clip(3.6 * n**0.122, 6, 16))
            counts = [count or default for count in smooth.knot_counts]
        else:
            level_count = len(design.levels.get(smooth.variables[1].text, "z"))
            default = int(np.clip(math.cbrt(n / level_count) / 2, 10, 25))
            default = min(default, max(_LEVEL_KNOT_BUDGET // level_count, 5))
            # A spline on two knots is linear, as the effect of a numeric `by` is.
            counts = [smooth.knot_counts[0] or default, 2]
        pairs = zip(histograms.items(), counts, strict=False)
        return cls.from_knots(smooth, {k: distribute_knots(h, count) for (k, h), count in pairs})

    def to_record(self) -> dict[str, Any]:
        return {str(k): values for k, values in enumerate(self.knots.values())}

    @classmethod
    def from_record(cls, record: Record, smooth: Smooth, columns: list[int]) -> Self:
        knots = {column: record.get_floats(str(k), (None,)) for k, column in enumerate(columns)}
        valid = all(2 <= len(x) <= MAX_KNOTS and (np.diff(x) > 0).all() for x in knots.values())
        record.check(valid, "knots")
        return cls.from_knots(smooth, knots)

    def make_product(self, design: Design, layout: Layout, view: Basis) -> BasisProduct:
        """Return its columns, for blocks that `view` has centred."""
        inner, *others = (
            BSplineBasis(column, knots - view.centre[column], spline.table)
            for (column, knots), spline in zip(self.knots.items(), self.splines, strict=True)
        )
        if others:
            return others[0], inner
        level_count = len(design.levels[(factor := self.smooth.variables[1]).text])
        codes = np.arange(float(level_count))[:, None]
        decoder = FactorCoding(design, layout).express_product({factor: codes})[:, 0]
        shift = decoder[: len(view.centre)] @ view.centre
        return LevelBasis(decoder, shift, level_count), inner

    def make_term(self, gram: np.ndarray, span: slice) -> tuple[np.ndarray, PenalizedTerm]:
        """Return its unpenalized columns and its penalized term. `span` holds its columns."""
        (inner, penalty), *others = (spline.diagonalize_at_knots() for spline in self.splines)
        if others:
            outer, outer_penalty = others[0]
            product = np.kron(outer, inner)
            penalties = np.array(
                [np.tile(penalty, outer.shape[1]), outer_penalty.repeat(len(penalty))]
            )
        else:
            levels = np.eye((span.stop - span.start) // len(inner))
            product = np.kron(levels, inner)
            groups = levels if len(levels) <= _MAX_SEPARATE_PENALTIES else np.ones(len(levels))
            penalties = np.vstack([np.kron(groups, penalty), np.tile(penalty == 0, len(levels))])
        mean_square = np.vdot(product, gram[span, span] @ product) / product.shape[1]
        basis = np.zeros((len(gram), product.shape[1]))
        basis[span] = product / np.sqrt(mean_square)
        is_penalized = penalties.any(axis=0)
        penalties = penalties[np.ix_(penalties.any(axis=1), is_penalized)]
        return basis[:, ~is_penalized], PenalizedTerm(basis[:, is_penalized], penalties)
