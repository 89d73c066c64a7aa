"""The whitening factor of an explicit covariance matrix."""

from typing import Any, Self

import numpy as np
from scipy.linalg import lapack

from hatmatrix.errors import LimitError, OptionError

MAX_MATRIX_ROWS = 30_000
_BAND_ROWS = 128


class CholeskyFactor:
    """The inverse Cholesky factor of `noise` at `row_indices`, scaled to a mean variance of 1."""

    def __init__(self, noise: Any, row_count: int, row_indices: np.ndarray) -> None:
        if row_count > MAX_MATRIX_ROWS:
            raise LimitError(
                f"a noise matrix is limited to {MAX_MATRIX_ROWS:,} rows, and the data have "
                f"{row_count:,}. Use hm.AR1, or ols() with weights, hm.Cluster or hm.HAC."
            )
        matrix = _validate_covariance(noise, row_count, row_indices)
        variances = matrix.diagonal()
        scale = variances.mean()
        # One copy, in the memory order that LAPACK overwrites in place.
        upper, status = lapack.dpotrf(np.divide(matrix, scale, order="C").T, overwrite_a=True)
        if status or not (upper.diagonal() ** 2 > 1e-14 * variances / scale).all():
            raise OptionError(
                "noise is not positive definite: a combination of rows has zero or negative "
                "variance. Check the matrix, or add a small constant to its diagonal."
            )
        self.log_determinant = float(2 * np.log(upper.diagonal()).sum())
        self._inverse = lapack.dtrtri(upper, overwrite_c=True)[0]

    def get_factor(self, times: np.ndarray) -> Self:
        return self

    def multiply(self, values: np.ndarray) -> np.ndarray:
        return values @ self._inverse

    def multiply_transposed(self, values: np.ndarray) -> np.ndarray:
        return values @ self._inverse.T

    def compute_precisions(self) -> np.ndarray:
        return np.einsum("ij,ij->i", self._inverse, self._inverse)


def to_dense_matrix(noise: Any) -> np.ndarray:
    return np.asarray(noise.toarray() if hasattr(noise, "toarray") else noise, float)


def _validate_covariance(noise: Any, row_count: int, row_indices: np.ndarray) -> np.ndarray:
    """Return the submatrix at `row_indices`, if it is finite and symmetric."""
    try:
        matrix = noise if hasattr(noise, "toarray") else to_dense_matrix(noise)
    except TypeError, ValueError:
        raise OptionError(
            f"noise must be a covariance matrix or hm.AR1(time), got a {type(noise).__name__}."
        ) from None
    if matrix.shape != (row_count, row_count):
        raise OptionError(
            f"noise has shape {matrix.shape}, but needs a row and a column for each of the "
            f"data's {row_count:,} rows. For heteroskedastic, independent rows, use ols(weights=)."
        )
    matrix = to_dense_matrix(matrix)
    matrix = matrix if len(row_indices) == row_count else matrix[np.ix_(row_indices, row_indices)]
    if not (np.isfinite(matrix).all() and matrix.diagonal().min() > 0):
        raise OptionError("noise must be finite, with a positive diagonal. Correct the matrix.")
    sd = np.sqrt(matrix.diagonal())
    # One band at a time stays in cache, and needs no second matrix.
    for start in range(0, len(matrix), _BAND_ROWS):
        band, rest = slice(start, start + _BAND_ROWS), slice(start, None)
        tolerance = np.outer(1e-6 * sd[band], sd[rest])
        if (differs := np.abs(matrix[band, rest] - matrix[rest, band].T) > tolerance).any():
            i, k = row_indices[start + np.argwhere(differs)[0]]
            raise OptionError(
                f"noise is not symmetric: [{i}, {k}] and [{k}, {i}] differ. Correct the matrix."
            )
    return matrix
