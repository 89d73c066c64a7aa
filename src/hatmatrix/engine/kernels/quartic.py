"""A homogeneous polynomial of degree 4, by Horner's rule."""

import numpy as np

from hatmatrix.engine.kernels.jit import kernel
from hatmatrix.engine.kernels.simd import LANES, add_product, add_scaled, load, store, zeros


@kernel
def evaluate(coefficients: np.ndarray, points: np.ndarray, out: np.ndarray) -> None:
    """Implement `evaluate_quartic`. Four vectors of points share each load of a coefficient."""
    width, size = points.shape
    z, sums = np.zeros((width, 4 * LANES)), np.zeros((1, 4 * LANES))
    products = np.empty((width * (width + 1) // 2, 4 * LANES))
    for start in range(0, size, 4 * LANES):
        count = min(4 * LANES, size - start)
        for j in range(width):
            for lane in range(count):
                z[j, lane] = points[j, start + lane]
        pair = 0
        for j in range(width):
            for k in range(j, width):
                for at in range(0, 4 * LANES, LANES):
                    store(products, pair, at, add_product(zeros(), load(z, j, at), load(z, k, at)))
                pair += 1
        index, first_pair = np.uint64(0), 0
        total_a = total_b = total_c = total_d = zeros()
        for j in range(width):
            for i in range(j + 1):
                a = b = c = d = zeros()
                for pair in range(first_pair, len(products)):
                    coefficient = coefficients[index]
                    index += np.uint64(1)
                    a = add_scaled(a, coefficient, load(products, pair, 0))
                    b = add_scaled(b, coefficient, load(products, pair, LANES))
                    c = add_scaled(c, coefficient, load(products, pair, 2 * LANES))
                    d = add_scaled(d, coefficient, load(products, pair, 3 * LANES))
                pair = i * width - i * (i + 1) // 2 + j
                total_a = add_product(total_a, a, load(products, pair, 0))
                total_b = add_product(total_b, b, load(products, pair, LANES))
                total_c = add_product(total_c, c, load(products, pair, 2 * LANES))
                total_d = add_product(total_d, d, load(products, pair, 3 * LANES))
            first_pair += width - j
        store(sums, 0, 0, total_a)
        store(sums, 0, LANES, total_b)
        store(sums, 0, 2 * LANES, total_c)
        store(sums, 0, 3 * LANES, total_d)
        for lane in range(count):
            out[start + lane] = sums[0, lane]
