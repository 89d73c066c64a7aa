"""The ridge solver: in principal components, every penalty is solved at once."""

from typing import NamedTuple

import numpy as np

from hatmatrix.smoothers.penalized.operator import PenalizedSolution


class Spectrum(NamedTuple):
    """The r principal components of q columns.

    Attributes
    ----------
    directions : ndarray of shape (q, r)
        Combinations of the columns that are orthonormal on the rows.
    scores, penalties : ndarray of shape (r,)
        The response's coefficient on each, which is shrunk by 1 / (1 + alpha * penalty).
    rss : float
        The residual sum of squares with no penalty.
    """

    directions: np.ndarray
    scores: np.ndarray
    penalties: np.ndarray
    rss: float

    def compute_shrinkage(self, alphas: np.ndarray | float) -> np.ndarray:
        return 1 / (1 + np.multiply.outer(alphas, self.penalties))

    def solve_ridge(self, alpha: float) -> PenalizedSolution:
        shrinkage = self.compute_shrinkage(alpha)
        root = self.directions * np.sqrt(shrinkage)
        return PenalizedSolution(root @ (self.scores * np.sqrt(shrinkage)), root, shrinkage)

    def estimate_tuning_df(self, alpha: float) -> float:
        """Return the degrees of freedom spent on an `alpha` that minimizes an estimate of the MSE.

        This is Stein's lemma, with the Gauss-Newton curvature of that estimate in log alpha.
        """
        shrinkage = self.compute_shrinkage(alpha)
        weights = (shrinkage * (1 - shrinkage) * self.scores) ** 2
        return float(2 * (1 - shrinkage) @ weights / (weights.sum() or 1.0))

    def compute_gcv(self, alphas: np.ndarray, n: int) -> np.ndarray:
        shrinkage = self.compute_shrinkage(alphas)
        rss = self.rss + (1 - shrinkage) ** 2 @ self.scores**2
        return rss / (1 - shrinkage.sum(axis=1) / n) ** 2

    def compute_reml_criterion(self, alphas: np.ndarray, df: int) -> np.ndarray:
        """Return a negative power of each restricted likelihood, on the scale of an RSS."""
        shrinkage, squares = self.compute_shrinkage(alphas), self.scores**2
        rss = (self.rss + (1 - shrinkage) @ squares).clip(1e-13 * (self.rss + squares.sum()))
        # Interpolating every row is as likely as pure error. A weak prior prefers the latter.
        log_prior = 2 * np.log((1 - shrinkage.sum(axis=1) / df).clip(1e-300))
        cost = np.log1p(1 / np.outer(alphas, self.penalties)).sum(axis=1) - log_prior
        return rss * np.exp((cost / df).clip(0, 100))
