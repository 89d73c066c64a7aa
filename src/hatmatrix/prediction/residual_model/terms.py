"""Binned features, so that smoothing against one costs a single bincount over the rows."""

from typing import NamedTuple

import numpy as np
import scipy

from hatmatrix.engine.primitives.interpolation import locate_segments
from hatmatrix.prediction.residual_model.additive import Features

# Knots are denser in the tails, where variance and lack of fit change fastest.
_KNOT_PROBABILITIES = np.array([0, 1, 4, 10, 20, 30, 40, 50, 60, 70, 80, 90, 96, 99, 100]) / 100
_CELLS_PER_SEGMENT = 18  # The maximum for which a cell index fits in uint8.
_MAX_NUMERIC_TERMS = 100
# Candidates for the prior variance of a term, in units of the variance of the overall mean.
_PRIORS = 2.0 ** np.arange(-1, 24)


class Term(NamedTuple):
    """One feature. If numeric, `basis` has a row for each cell, and independent unit priors."""

    feature: int
    cells: np.ndarray
    size: int
    knots: np.ndarray | None = None
    basis: np.ndarray | None = None

    def select_knot_values(self, by_cell: np.ndarray) -> np.ndarray:
        return by_cell if self.knots is None else by_cell[::_CELLS_PER_SEGMENT]


def build_terms(features: Features, residual_scale: float) -> list[Term]:
    """Return a term for each non-constant feature, or fewer if the design is too wide."""
    numbers = list(enumerate(features.numbers))
    if len(numbers) > max(_MAX_NUMERIC_TERMS, len(numbers[0][1]) / 2):
        # The fitted value is first, and any weight last.
        numbers = [numbers[0], numbers[-1]]
    # The rounding error of a fitted value, y - e, depends on y: knots must not resolve it.
    tolerance = 1e-10 * residual_scale
    terms = [_build_numeric_term(j, np.asarray(x, float), tolerance * (j == 0)) for j, x in numbers]
    factors = enumerate(zip(features.codes, features.levels, strict=True))
    return [term for term in terms if term is not None] + [
        Term(j, np.array(codes, np.intp), int(size)) for j, (codes, size) in factors if size > 1
    ]


def smooth_order_statistics(ordered: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return means of 5 neighbours, so that a model file lists no interior value of one row."""
    window = ordered.take(ranks + np.arange(-2, 3)[:, None], mode="clip")
    tolerance = 1e-10 * (window[4] - window[0]) + 1e-14 * np.abs(window[2])
    is_tied = (np.abs(window - window[2]) <= tolerance).sum(axis=0) >= 3
    return np.where(is_tied, window[2], window.mean(axis=0))


def _build_numeric_term(feature: int, x: np.ndarray, min_tolerance: float) -> Term | None:
    ordered = np.sort(x)
    ranks = np.rint(_KNOT_PROBABILITIES * (len(x) - 1)).astype(int)
    knots = smooth_order_statistics(ordered, ranks)
    # Values that differ only by rounding are one knot.
    tolerance = 1e-14 * np.abs(knots) + 1e-10 * (knots[-4] - knots[3]) + min_tolerance
    is_distinct = np.append(True, np.diff(knots) > tolerance[1:])
    knots, tolerance = knots[is_distinct], tolerance[is_distinct]
    if len(knots) < 2:
        return None
    knot_cells = np.arange(len(knots)) * _CELLS_PER_SEGMENT
    segments, fractions = locate_segments(x, knots)
    # The irregular offset keeps gridded data off the boundaries between cells.
    cells = ((segments + fractions) * _CELLS_PER_SEGMENT + 0.50137).astype(np.uint8)

    # The prior is a linear trend plus a Matérn process, in normal scores so that it has no units.
    ranks = ordered.searchsorted(knots - tolerance) + ordered.searchsorted(
        knots + tolerance, "right"
    )
    scores = np.clip(scipy.special.ndtri(ranks / (2 * len(x))), -3.5, 3.5)
    distances = np.abs(scores[:, None] - scores)
    prior = 0.5 * np.outer(scores, scores) + (1 + distances) * np.exp(-distances) * 2
    root = np.linalg.cholesky(prior + 0.003 * np.eye(len(knots)))
    hat_basis = 1 - np.abs(np.arange(knot_cells[-1] + 1)[:, None] - knot_cells) / _CELLS_PER_SEGMENT
    return Term(feature, cells, len(hat_basis), knots, np.maximum(hat_basis, 0) @ root)


class TermSmoother:
    """Smooths a response against one term, with the prior variance of maximum marginal likelihood.

    In a weighted orthogonal basis with eigenvalues l, the projections s have variances l + r l^2
    times the error variance, for relative prior variance r. The estimate is s r / (1 + r l).
    """

    def __init__(self, term: Term, cells: np.ndarray, weights: np.ndarray | None = None) -> None:
        self.cells = cells
        self.cell_weights = eigenvalues = np.bincount(cells, weights, term.size).astype(float)
        self.total_weight = self.cell_weights.sum()
        self.basis = None
        if term.basis is not None:
            basis = term.basis - self.cell_weights @ term.basis / self.total_weight
            eigenvalues, rotation = np.linalg.eigh((basis.T * self.cell_weights) @ basis)
            self.basis = basis @ rotation
        priors = _PRIORS[:, None] / self.total_weight
        inflation = 1 + priors * np.maximum(eigenvalues, 0)
        self.shrinkage = priors / inflation
        self.cost = np.log(inflation).sum(axis=1)

    def build_contrast(self) -> np.ndarray:
        """Return a typical function of the term, centred, at each row."""
        indices = np.arange(len(self.cell_weights))
        by_cell = np.cos(2.4 * indices) if self.basis is None else self.basis[:, -1]
        return (by_cell - self.cell_weights @ by_cell / self.total_weight).take(self.cells)

    def sum_by_cell(self, weighted_response: np.ndarray) -> np.ndarray:
        return np.bincount(self.cells, weighted_response, len(self.cell_weights))

    def smooth(
        self, sums: np.ndarray, variance: float, min_prior: float = 0.0
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the deviance explained, the fit in each cell, and each basis function's shrinkage.

        `variance` is the error variance, and `min_prior` the minimum prior variance.
        """
        mean = sums.sum() / self.total_weight
        projections = sums - self.cell_weights * mean if self.basis is None else sums @ self.basis
        gains = self.shrinkage @ projections**2 / variance - self.cost
        first = (
            _PRIORS[:-1].searchsorted(min_prior * self.total_weight / variance) if min_prior else 0
        )
        best = first + gains[first:].argmax()
        effect = self.shrinkage[best] * projections
        if self.basis is None:
            effect += mean - self.cell_weights @ effect / self.total_weight
        else:
            effect = self.basis @ effect + mean
        return float(gains[best]), effect, self.shrinkage[best]
