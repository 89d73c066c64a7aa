"""The score test of one alternative: do its basis functions predict the residuals?

With Z̃ the functions projected off the design, s = Z̃'We has mean zero if the model is correct.
Its variance is estimated in several ways, and the smallest statistic is used:

- homoskedastic, which over-rejects under heteroskedasticity;
- HC2, which over-rejects under skewness, since rows on the short side look precise;
- for a curve, with a smooth variance function, which allows for both;
- by cluster or time, for dependent rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hatmatrix.diagnostics.check.alternatives import Alternative
from hatmatrix.diagnostics.check.bin_sums import BinSums, CheckSums
from hatmatrix.engine.scipy_routines import lapack, special
from hatmatrix.linear.cholesky import compute_residual_directions

# A function that the design spans but for this fraction would only cost a degree of freedom.
_MIN_RESIDUAL_FRACTION = 0.03
_VARIANCE_BANDWIDTH = 0.12  # in ranks from 0 to 1
_FAMILY_WEIGHTS = (0.4, 0.25, 0.35)  # nested bases, sinusoids, Gaussians
# Times this, the harmonic mean of p-values is about a valid p-value under any dependence.
_HARMONIC_MEAN_FACTOR = 1.3


def orthonormalize(gram: np.ndarray) -> np.ndarray:
    """Return the Gram-Schmidt coefficients for a Gram matrix: zero for a dependent column."""
    norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), np.inf))
    directions, pivots = compute_residual_directions(gram / norms / norms[:, None])
    return directions / norms[:, None] / np.sqrt(np.where(pivots > 1e-9, pivots, np.inf))


class Scores(NamedTuple):
    """An alternative's basis, orthonormal under the weights, and its score."""

    basis: np.ndarray  # shape (bins, k)
    sizes: Sequence[int]  # of the nested bases
    slopes: np.ndarray  # of each function on the design, shape (k, width)
    gram: np.ndarray  # Z̃'WZ̃
    score: np.ndarray
    variances: tuple[np.ndarray, ...]  # of `score`; the most general estimate is last
    shapes: Sequence[np.ndarray]  # families of combinations to test singly, shape (k, count)


def compute_scores(
    alternative: Alternative, bins: BinSums, sums: CheckSums, whitener: np.ndarray, max_size: int
) -> Scores:
    basis, sizes = alternative.make_basis(max_size)
    basis = basis @ orthonormalize((basis.T * bins.weight) @ basis)
    weighted = basis.T * bins.weight
    projection = basis.T @ bins.weighted_columns @ whitener
    slopes = projection @ whitener.T
    gram = weighted @ basis - projection @ projection.T
    cross = basis.T @ bins.variance_columns @ slopes.T
    robust = (basis.T * bins.variance) @ basis + slopes @ sums.meat @ slopes.T
    variance = sums.moments[2] / sums.moments[0]
    variances = [gram * variance, robust - cross - cross.T]
    if alternative.is_curve:
        ranks = alternative.binnings[0].ranks
        used = slice(len(ranks))
        kernel = np.exp(-0.5 * ((ranks[:, None] - ranks) / _VARIANCE_BANDWIDTH) ** 2)
        weights = bins.weight[used]
        excess = kernel @ bins.variance[used] / (kernel @ weights) - variance
        means = basis[used] - bins.weighted_columns[used] @ slopes.T / weights[:, None]
        variances.insert(1, gram * variance + (means.T * (weights * excess)) @ means)
    score = bins.score @ basis - slopes @ sums.design_score
    shapes = [weighted @ family for family in alternative.make_shapes(sizes[-1])]
    return Scores(basis, sizes, slopes, gram, score, tuple(variances), shapes)


def run_score_test(scores: Scores, rss: float) -> tuple[float, float, int]:
    """Return the combined p-value, the gain, and the best basis size (0 if nothing is testable)."""
    variances = np.array(scores.variances)
    nested, risks, gain, last_rank = [], {}, 0.0, 0
    for size in scores.sizes:
        eigenvalues, vectors = np.linalg.eigh(scores.gram[:size, :size])
        is_kept = eigenvalues > _MIN_RESIDUAL_FRACTION
        if (rank := int(is_kept.sum())) == last_rank:
            continue
        whitener, last_rank = vectors[:, is_kept] / np.sqrt(eigenvalues[is_kept]), rank
        score = scores.score[:size] @ whitener
        covariances = whitener.T @ variances[:, :size, :size] @ whitener
        nested.append(special.chdtrc(rank, _compute_min_statistic(score, covariances)))
        # Each coefficient costs twice its variance out of sample, as in Mallows' Cp.
        penalty = covariances[-1].trace() / rss
        remaining = max(1 - score @ score / rss, 0) * (1 + 2 * penalty)
        risks[size], gain = remaining * (1 + penalty / 2), max(gain, 1 - remaining)
    if not nested:
        return np.nan, 0.0, 0

    families = [np.array(nested)]
    for shapes in scores.shapes:
        shapes = shapes[:, np.vecdot(shapes.T, shapes.T @ scores.gram - 0.1 * shapes.T) > 0]
        variance = (shapes * (variances @ shapes)).sum(axis=1).max(axis=0, initial=1e-300)
        # erfc gives the χ²(1) tail many times faster.
        families.append(special.erfc(np.abs(scores.score @ shapes) / np.sqrt(2 * variance)))
    weights = np.array([w for w, p in zip(_FAMILY_WEIGHTS, families, strict=False) if len(p)])
    inverses = [np.mean(1 / p.clip(1e-300)) for p in families if len(p)]
    factor = _HARMONIC_MEAN_FACTOR if sum(map(len, families)) > 1 else 1.0
    p = min(factor * weights.sum() / (weights @ inverses), 1.0)
    return float(p), float(gain), min(risks, key=risks.__getitem__)


def _compute_min_statistic(score: np.ndarray, variances: np.ndarray) -> float:
    """Return the smallest s' V⁻¹ s over the positive definite `variances`."""
    ridge = 1e-12 * variances.max() * np.eye(len(score))
    solutions = (lapack.dposv(variance, score) for variance in variances + ridge)
    return min((score @ x for _, x, status in solutions if not status), default=np.inf)
