"""The wild cluster bootstrap with the null imposed (Cameron, Gelbach and Miller, 2008).

If the estimates of orthonormal contrasts C are a distance d from their null values, imposing
those adds M_g C'd to the score of cluster g, where M_g is its whitened cross-products. So no draw
needs the rows: G × G matrices are enough.
"""

import numpy as np

from hatmatrix.inference.covariance.bootstrap import Bootstrap
from hatmatrix.inference.covariance.cluster_compression import ClusterRows, iter_cluster_batches
from hatmatrix.inference.resampling import multipliers
from hatmatrix.inference.resampling.pivots import TIE_FACTOR, RestrictedWildStatistics
from hatmatrix.linear.least_squares import LeastSquaresOperator

MAX_RESTRICTED_CLUSTERS = 200


class RestrictedWildBootstrap:
    def __init__(self, model: LeastSquaresOperator, rows: ClusterRows, cov: Bootstrap) -> None:
        self._model, self._whitener = model, model.solution.whitener
        self._batches = list(iter_cluster_batches(rows))
        keys = np.concatenate([batch.keys for batch in self._batches])
        self._signs = multipliers.make_sign_multipliers(len(keys), cov.seed)(keys, range(cov.draws))
        self._scores = self._multiply_by_whitened_rows(
            [batch.residuals[..., None] for batch in self._batches]
        )[:, 0]

    def _multiply_by_whitened_rows(self, vectors: list[np.ndarray]) -> np.ndarray:
        """Multiply q vectors over each cluster's rows by its whitened rows: shape (G, q, rank)."""
        parts = []
        for batch, batch_vectors in zip(self._batches, vectors, strict=True):
            working = np.zeros((len(batch_vectors), batch_vectors.shape[2], len(self._whitener)))
            # In reverse, so that the zero padding of column 0 is written before its real entry.
            products = (batch_vectors.mT @ batch.rows)[..., ::-1]
            np.put_along_axis(working, batch.columns[:, None, ::-1], products, 2)
            parts.append(working)
        return np.tensordot(np.concatenate(parts), self._whitener, 1)

    def _compute_cluster_moments(self, contrasts: np.ndarray) -> np.ndarray:
        """Return C M_g."""
        return self._multiply_by_whitened_rows(
            [batch.multiply(self._whitener @ contrasts.T) for batch in self._batches]
        )

    def _compute_draws(
        self, contrasts: np.ndarray, moments: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each draw's estimates (q, B) and its clusters' influence on them (G, q, B)."""
        influence = (scores @ contrasts.T)[..., None] * self._signs[:, None]
        return influence.sum(axis=0), influence - np.tensordot(moments @ scores.T, self._signs, 1)

    def compute_statistics(self, estimable: np.ndarray) -> RestrictedWildStatistics:
        """Return statistics that test each `estimable` coefficient against any null value."""
        model = self._model
        values = np.zeros((5, self._signs.shape[1], len(model.design.names)))
        scale = np.linalg.norm(self._scores @ model.solution.correlation_factor.T, axis=0)
        for k in np.flatnonzero(estimable):
            contrast = model.solution.correlation_factor[k, None]
            moments = self._compute_cluster_moments(contrast)
            a, constant_term = self._compute_draws(
                contrast, moments, self._scores / (scale[k] or 1.0)
            )
            b, linear_term = self._compute_draws(contrast, moments, moments[:, 0])
            squares = [
                (u * v).sum(axis=0)
                for u, v in ((constant_term,) * 2, (constant_term, linear_term), (linear_term,) * 2)
            ]
            values[..., model.design_indices[k]] = np.concatenate([a, b, *squares])
        return RestrictedWildStatistics(
            values, model.to_design_order(scale * model.solution.unscaled_se)
        )

    def compute_p_value(self, contrasts: np.ndarray, distance: np.ndarray) -> float:
        """Return the p-value of a joint hypothesis."""
        moments, influence = self._compute_cluster_moments(contrasts), self._scores @ contrasts.T
        observed = distance @ np.linalg.pinv(influence.T @ influence) @ distance
        estimates, draw_influence = self._compute_draws(
            contrasts, moments, self._scores + distance @ moments
        )
        inverses = np.linalg.pinv(draw_influence.T @ draw_influence.T.mT, hermitian=True)
        statistics = np.einsum("sb,bst,tb->b", estimates, inverses, estimates)
        return float((1 + (statistics >= TIE_FACTOR * observed).sum()) / (1 + len(statistics)))
