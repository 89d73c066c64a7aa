"""Natural cubic splines in terms of B-splines, extended linearly beyond their knots."""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import solve_triangular
lazy from scipy.interpolate import BSpline

_MAX_GAP_WEIGHT = 1e4


class NaturalSpline(NamedTuple):
    """The natural cubic splines on k knots, scaled to [0, 1].

    Attributes
    ----------
    table : ndarray of shape (k + 1, 4, 4)
        The k + 2 B-splines as piecewise polynomials, in the form that `BSplineColumns` takes.
    basis : ndarray of shape (k + 2, k)
        Their combinations that have no curvature at the ends.
    identity : ndarray of shape (k,)
        The coefficients in `basis` of f(x) = x.
    penalty_root : ndarray of shape (k - 2, k)
        Maps such coefficients to a vector whose squared norm is the integrated squared curvature.
    """

    table: np.ndarray
    basis: np.ndarray
    identity: np.ndarray
    penalty_root: np.ndarray

    @classmethod
    def from_knots(cls, knots: np.ndarray, weights_gaps: bool = False) -> Self:
        """With `weights_gaps`, curvature costs more between knots that are unusually far apart."""
        size, x = len(knots), (knots - knots[0]) / (knots[-1] - knots[0])
        padded = np.pad(x, 3, mode="edge")
        splines = BSpline(padded, np.eye(size + 2), 3)
        taylor = np.stack([splines(x, power) / math.factorial(power) for power in range(4)], 1)
        left_knots = np.append(0, np.arange(size))
        nonzero = np.minimum(left_knots, size - 2)[:, None, None] + np.arange(4)
        table = np.take_along_axis(taylor[left_knots], nonzero, axis=2)
        table[[0, -1], 2:] = 0.0

        curvature, basis = 2 * taylor[:, 2], np.eye(size + 2)[:, 1:-1].copy()
        basis[0] = -curvature[0, 1:-1] / curvature[0, 0]
        basis[-1] = -curvature[-1, 1:-1] / curvature[-1, -1]
        # Curvature is linear between knots, so its square integrates to a tridiagonal form.
        gaps = np.diff(x)
        if weights_gaps:
            gaps *= ((gaps / (2 * np.median(gaps))) ** 4).clip(1, _MAX_GAP_WEIGHT)
        form = np.diag((gaps[:-1] + gaps[1:]) / 3) + np.diag(gaps[1:-1] / 6, -1)
        penalty_root = np.linalg.cholesky(form).T @ curvature[1:-1] @ basis
        return cls(table, basis, (padded[2:-4] + padded[3:-3] + padded[4:-2]) / 3, penalty_root)

    def diagonalize_penalty(self, gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the Demmler-Reinsch basis for the B-splines' `gram`, and its nonzero penalties.

        It is orthonormal on the rows, and starts with the constant and the linear function.
        Squaring the singular values only at the end allows very uneven knots.
        """
        gram = self.basis.T @ gram @ self.basis
        upper = np.linalg.cholesky(gram + np.diag(1e-13 * gram.diagonal() + 1e-16 * gram.max())).T
        null_space = np.column_stack([np.ones(len(gram)), self.identity])
        splines = solve_triangular(upper, np.linalg.qr(upper @ null_space, mode="complete")[0])
        _, values, axes = np.linalg.svd(self.penalty_root @ splines[:, 2:])
        splines[:, 2:] = splines[:, 2:] @ axes.T
        return self.basis @ splines, np.maximum(values / values[:1], 1e-15) ** 2

    def diagonalize_at_knots(self) -> tuple[np.ndarray, np.ndarray]:
        """Return that basis and its penalties with the knots as the rows, less the constant.

        The knots include the extremes, so the penalty is not weak where rows are sparse.
        """
        size = len(self.identity)
        columns = np.minimum(np.arange(size), size - 2)[:, None] + np.arange(4)
        values = np.zeros((size, size + 2))
        np.put_along_axis(values, columns, self.table[1:, 0], axis=1)
        basis, penalties = self.diagonalize_penalty(values.T @ values)
        return basis[:, 1:], np.append(0.0, penalties)
