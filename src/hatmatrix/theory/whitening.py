"""Square roots of a covariance matrix, and their inverses, which whiten.

All are rotations of the Cholesky factor. It is computed from the correlation matrix, so the
numerical rank does not depend on the variables' units.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from hatmatrix.errors import validate_choice, validate_keywords
from hatmatrix.linear.cholesky import MIN_RELIABLE_PIVOT, compute_residual_directions
from hatmatrix.theory.validation import as_covariance_matrix

_FORMS = {"symmetric": "symmetric", "principal": "principal", "cholesky": "cholesky"}
_FORMS |= {"zca": "symmetric", "pca": "principal"}


class SequentialResiduals(NamedTuple):
    """Each of p variables, regressed on those before it.

    Attributes
    ----------
    directions : ndarray of shape (p, p)
        Column j is the combination of the variables that is the residual of variable j.
    variances : ndarray of shape (p,)
        Of the residuals.
    kept : ndarray of shape (p,)
        False for a variable that is a linear combination of earlier ones.
    """

    directions: np.ndarray
    variances: np.ndarray
    is_independent: np.ndarray

    @classmethod
    def from_covariance(cls, cov: np.ndarray) -> SequentialResiduals:
        scale = np.sqrt(np.where(cov.diagonal() > 0, cov.diagonal(), 1.0))
        directions, pivots = compute_residual_directions(cov / scale / scale[:, None])
        return cls(
            directions * scale / scale[:, None],
            pivots * cov.diagonal(),
            pivots >= MIN_RELIABLE_PIVOT,
        )

    @property
    def root(self) -> np.ndarray:
        """The Cholesky factor, of shape (p, rank)."""
        lower = solve_triangular(self.directions, np.eye(len(self.is_independent))).T
        return (lower * np.sqrt(self.variances))[:, self.is_independent]

    @property
    def whitener(self) -> np.ndarray:
        """Its left inverse, of shape (rank, p)."""
        return (
            self.directions[:, self.is_independent] / np.sqrt(self.variances[self.is_independent])
        ).T


@validate_keywords
def matrix_sqrt(cov: Any, form: str = "symmetric") -> np.ndarray:
    """Return a square matrix B with B B' = cov. It turns white noise z into B z, with this cov.

    With cov = W Λ W', the forms are "symmetric" (W Λ^½ W'), "principal" (W Λ^½, largest
    component first) and "cholesky" (lower triangular). `cov` may be singular.
    """
    form = _FORMS[validate_choice("form", form, list(_FORMS))]
    decomposition = SequentialResiduals.from_covariance(as_covariance_matrix(cov, "cov"))
    root, square = decomposition.root, np.zeros_like(decomposition.directions)
    if form == "cholesky":
        square[:, decomposition.is_independent] = root
        return square
    axes, rotation = _compute_principal_axes(root)
    square[:, : len(rotation)] = root @ rotation.T
    return square if form == "principal" else root @ rotation.T @ axes.T


@validate_keywords
def whiten(cov: Any, form: str = "symmetric") -> np.ndarray:
    """Return A with A cov A' = I, so that A x has uncorrelated entries of variance 1.

    It is the inverse of ``matrix_sqrt(cov, form)``. If `cov` is singular, the principal and
    Cholesky forms have as many rows as its rank, and the symmetric form is the pseudo-inverse.
    """
    form = _FORMS[validate_choice("form", form, list(_FORMS))]
    decomposition = SequentialResiduals.from_covariance(as_covariance_matrix(cov, "cov"))
    if form == "cholesky":
        return decomposition.whitener
    axes, rotation = _compute_principal_axes(decomposition.root)
    principal = rotation @ decomposition.whitener
    if not decomposition.is_independent.all():
        principal = principal @ axes @ axes.T
    return principal if form == "principal" else axes @ principal


def _compute_principal_axes(root: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return U and V' of root = U S V', with the largest entry of each axis positive."""
    axes, _, rotation = np.linalg.svd(root, full_matrices=False)
    signs = np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(len(rotation))])
    return axes * signs, rotation * signs[:, None]
