"""Gram-Schmidt in column order, from cross-products that may be singular."""

import numpy as np

from hatmatrix.engine.scipy_routines import lapack

# A pivot below this is mostly rounding error, so later columns are not regressed on its column.
MIN_RELIABLE_PIVOT = 1e-11


def compute_residual_directions(correlations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Regress each column on the reliable ones before it.

    Parameters
    ----------
    correlations : ndarray of shape (q, q)
        Cross-products of columns of norm 1 (or 0).

    Returns
    -------
    directions : ndarray of shape (q, q)
        Upper triangular with a unit diagonal. Column j is the combination that is the residual.
    pivots : ndarray of shape (q,)
        The squared norm of each residual.
    """
    if not len(correlations):
        return correlations, np.empty(0)
    factor, pivots = _factorize_semidefinite(correlations)
    directions = lapack.dtrtri(factor)[0]
    directions *= factor.diagonal()
    return directions, pivots


def _factorize_semidefinite(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cholesky's upper factor, with a row of the identity for each unreliable pivot."""
    factor, status = lapack.dpotrf(gram)
    pivots = factor.diagonal() ** 2
    if not status and pivots.min() >= MIN_RELIABLE_PIVOT:
        return factor, pivots
    if len(gram) == 1:
        return np.ones((1, 1)), np.maximum(gram[0], 0.0)

    # Halving keeps the work in BLAS however many columns are unreliable.
    half = len(gram) // 2
    top, top_pivots = _factorize_semidefinite(gram[:half, :half])
    reliable = np.flatnonzero(top_pivots >= MIN_RELIABLE_PIVOT)
    right = np.zeros((half, len(gram) - half))
    if len(reliable):
        leading = top[np.ix_(reliable, reliable)]
        right[reliable] = lapack.dtrtrs(leading, gram[reliable, half:], trans=1)[0]
    bottom, bottom_pivots = _factorize_semidefinite(gram[half:, half:] - right.T @ right)
    factor = np.block([[top, right], [np.zeros_like(right.T), bottom]])
    return factor, np.append(top_pivots, bottom_pivots)
