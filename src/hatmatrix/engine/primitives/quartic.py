"""A homogeneous polynomial of degree 4 at many points."""

import math

import numpy as np

from hatmatrix.engine.dispatch import should_use_kernel
lazy from hatmatrix.engine.kernels import quartic


def evaluate_quartic(coefficients: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Evaluate at each column z of `points`.

    `coefficients` are those of z_i z_j z_k z_l with i ≤ j ≤ k ≤ l, sorted by (j, i, k, l).
    """
    width, size = points.shape
    if should_use_kernel(points.size):
        values = np.empty(size)
        quartic.evaluate(np.require(coefficients, requirements=["C", "W"]), points, values)
        return values
    first, second = np.triu_indices(width)
    products, values, start = points[first] * points[second], np.zeros(size), 0
    for j in range(width):
        count = math.comb(width - j + 1, 2)
        table = coefficients[start : (start := start + (j + 1) * count)].reshape(j + 1, count)
        values += np.einsum("ij,ij->j", table @ products[-count:], points[: j + 1]) * points[j]
    return values
