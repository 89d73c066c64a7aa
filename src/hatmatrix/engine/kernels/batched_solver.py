"""Solve many small normal equations at once, one in each lane, and reject the doubtful ones."""

import numpy as np

from hatmatrix.engine.kernels.jit import kernel

# Rounding in a coefficient is about epsilon times its variance inflation factor.
_MAX_INFLATION = 1e5
_MIN_SQUARES, _MAX_SQUARES = 1e-120, 1e120


@kernel
def solve_lanes(
    gram: np.ndarray,
    centre: np.ndarray,
    intercept: bool,
    epsilon: float,
    whitener: np.ndarray,
    coefficients: np.ndarray,
    is_constant: np.ndarray,
    margin: np.ndarray,
) -> None:
    """Solve for p regressors and k responses. The last axis of every array is the lane.

    Parameters
    ----------
    gram : ndarray of shape (p + k, p + k, lanes)
        The lower triangle of the cross-products of the columns, less `centre`. It is overwritten.
    centre : ndarray of shape (p + k, lanes)
        One of the rows if there is an intercept, and otherwise zero.
    whitener : ndarray of shape (p, p, lanes)
        Its lower triangle receives the inverse of the Cholesky factor.
    coefficients : ndarray of shape (k, p, lanes)
        Receives those of the centred columns.
    is_constant : ndarray of shape (p, lanes)
        Receives 1 for a column that equals its centre in every row. Its coefficient is zero.
    margin : ndarray of shape (lanes,)
        Is below 1 only if the solution is accurate, and the general solver would alias no
        other column: its rule implies a residual norm below 20 p epsilon times some raw norm.
    """
    width, size, lanes = len(whitener), len(gram), len(margin)
    rounding = (20 * width * epsilon) ** 2
    limits = np.empty((width, lanes))
    margin[:] = 0.0
    for j in range(width):
        for i in range(lanes):
            squares = gram[j, j, i]
            raw = 2 * (squares + gram[0, 0, i] * centre[j, i] ** 2) if intercept else squares
            is_constant[j, i] = squares == 0
            limits[j, i] = max(squares / _MAX_INFLATION, raw * rounding) * (squares != 0)
            is_in_range = (squares == 0) | ((squares > _MIN_SQUARES) & (squares < _MAX_SQUARES))
            margin[i] += 0.0 if is_in_range else 1.0
            gram[j, j, i] = squares + (squares == 0)

    for j in range(width):
        for a in range(j, size):
            for b in range(j):
                for i in range(lanes):
                    gram[a, j, i] -= gram[a, b, i] * gram[j, b, i]
        for i in range(lanes):
            whitener[j, j, i] = 1 / np.sqrt(gram[j, j, i])
        for a in range(j + 1, size):
            for i in range(lanes):
                gram[a, j, i] *= whitener[j, j, i]

    for j in range(width):
        for a in range(j + 1, width):
            for i in range(lanes):
                whitener[a, j, i] = gram[a, j, i] * whitener[j, j, i]
            for b in range(j + 1, a):
                for i in range(lanes):
                    whitener[a, j, i] += gram[a, b, i] * whitener[b, j, i]
            for i in range(lanes):
                whitener[a, j, i] *= -whitener[a, a, i]
        for a in range(j, width):
            for i in range(lanes):
                margin[i] += whitener[a, j, i] ** 2 * limits[j, i]
        for response in range(size - width):
            for i in range(lanes):
                coefficients[response, j, i] = whitener[j, j, i] * gram[width + response, j, i]
            for a in range(j + 1, width):
                for i in range(lanes):
                    coefficients[response, j, i] += whitener[a, j, i] * gram[width + response, a, i]
