"""The mean square of the interactions that an additive fit omits, estimated from its residuals."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
lazy from scipy.sparse import csr_array

from hatmatrix.engine.design_block import DesignBlock

_MAX_FUNCTIONS = 80
MAX_TERM_FUNCTIONS = 4


class InteractionProbe(NamedTuple):
    """A few smooth functions of each term, whitened together so that products are near orthogonal.

    `functions` has a row of coefficients for each, and `groups` the index of its term.
    """

    functions: np.ndarray
    means: np.ndarray
    groups: np.ndarray

    @classmethod
    def from_bases(
        cls, bases: Sequence[np.ndarray], gram: np.ndarray, constant: np.ndarray
    ) -> Self | None:
        """Take the last columns of each basis, which are the smoothest. None for a single term."""
        if len(bases := [basis for basis in bases if basis.size][:_MAX_FUNCTIONS]) < 2:
            return None
        count = min(_MAX_FUNCTIONS // len(bases), MAX_TERM_FUNCTIONS - (len(bases) > 4))
        bases = [basis[:, -count:] for basis in bases]
        functions, sums = np.hstack(bases), gram @ constant
        means = sums @ functions / (sums @ constant or 1.0)
        products = functions.T @ gram @ functions - np.outer(means, sums @ functions)
        norms = np.sqrt(np.where(products.diagonal() > 0, products.diagonal(), np.inf))
        values, axes = np.linalg.eigh(products / norms / norms[:, None])
        # The symmetric root changes each function least. The floor allows for collinear ones.
        whitener = axes / np.sqrt(values.clip(1e-6)) @ axes.T / norms
        groups = np.repeat(np.arange(len(bases)), [basis.shape[1] for basis in bases])
        return cls(whitener @ functions.T, whitener @ means, groups)

    def sum_products(
        self,
        columns: DesignBlock,
        residuals: np.ndarray,
        weights: np.ndarray,
        variances: np.ndarray,
    ) -> np.ndarray:
        """Return the score of each product, its variance, and its squared norm: shape (3, k, k)."""
        dense_width, starts = len(columns.dense), np.arange(columns.size + 1) * len(columns.index)
        values = self.functions[:, :dense_width] @ columns.dense - self.means[:, None]
        if columns.sparse_width:
            entries = columns.values.T.ravel(), columns.index.T.ravel(), starts
            sparse = csr_array(entries, (columns.size, columns.sparse_width))
            values += (sparse @ self.functions[:, dense_width:].T).T
        squares = values**2
        scores = values * (weights * residuals) @ values.T
        return np.array([scores, squares * variances @ squares.T, squares * weights @ squares.T])

    def estimate_sum_of_squares(self, sums: np.ndarray) -> float:
        scores, variances, norms = sums
        # Pooling by pair of terms makes the result independent of each term's choice of basis.
        members = 1.0 * (np.unique(self.groups)[:, None] == self.groups)
        excess, norms, counts = (
            members @ values @ members.T for values in (scores**2 - variances, norms, norms**0)
        )
        is_pair = np.triu(norms > 1e-12 * norms.max(), 1)
        return max(float(np.sum((excess * counts)[is_pair] / norms[is_pair])), 0.0)
