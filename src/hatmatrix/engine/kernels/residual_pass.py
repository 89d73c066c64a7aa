"""Residuals, leverages and the sums for HC covariances, while a tile of rows is in cache."""

import numpy as np

from hatmatrix.engine.hc_weights import compute_hc_weights
from hatmatrix.engine.kernels.jit import helper, kernel
from hatmatrix.engine.kernels.simd import LANES, add_scaled, load, store, zeros

_TILE = 256
_compute_hc_weights = helper(compute_hc_weights)


@helper
def _multiply_tile(
    directions: np.ndarray, dense: np.ndarray, start: int, m: int, out: np.ndarray
) -> None:
    """Set `out` to ``directions.T @ dense`` for m rows. The direction count is a multiple of 4."""
    vector_end = m - m % LANES
    for i in range(0, vector_end, LANES):
        for j in range(0, len(out), 4):
            a = b = c = d = zeros()
            for k in range(len(dense)):
                x = load(dense, k, start + i)
                first = np.uint64(j)
                a = add_scaled(a, directions[k, first], x)
                b = add_scaled(b, directions[k, first + np.uint64(1)], x)
                c = add_scaled(c, directions[k, first + np.uint64(2)], x)
                d = add_scaled(d, directions[k, first + np.uint64(3)], x)
            store(out, j, i, a)
            store(out, j + 1, i, b)
            store(out, j + 2, i, c)
            store(out, j + 3, i, d)
    for i in range(vector_end, m):
        for j in range(len(out)):
            total = 0.0
            for k in range(len(dense)):
                total += directions[k, j] * dense[k, start + i]
            out[j, i] = total


@kernel
def accumulate_residuals(
    dense: np.ndarray,
    index: np.ndarray,
    values: np.ndarray,
    response: np.ndarray,
    weights: np.ndarray,
    counts: np.ndarray,
    added_leverage: np.ndarray,
    dense_directions: np.ndarray,
    sparse_directions: np.ndarray,
    scale: np.ndarray,
    inverse: np.ndarray,
    power: int,
    leverage_threshold: float,
    per_row: np.ndarray,
    sparse_terms: np.ndarray,
    sums: np.ndarray,
) -> tuple[float, float]:
    """Update a `ResidualAccumulator` with one block, and return its RSS and PRESS.

    Direction 0 gives the fitted value, and direction k + 1, times ``scale[k]``, row k of `inverse`.
    `dense_directions` is transposed. `per_row` gets the residual, the leverage and, if it has
    5 rows, the HC weights. `sparse_terms` gets `inverse` times the row, at its sparse columns.
    `sums` gets the three sums for each direction.
    """
    width, size = dense.shape
    projections = np.empty((dense_directions.shape[1], _TILE + LANES))
    factors = np.empty((3, _TILE + LANES))
    variance, trace, quartic = factors[0], factors[1], factors[2]
    ones = np.empty(_TILE)
    ones[:] = 1.0
    rss = press = 0.0
    for start in range(0, size, _TILE):
        m = min(_TILE, size - start)
        residual, leverage = per_row[0, start:], per_row[1, start:]
        _multiply_tile(dense_directions, dense, start, m, projections)
        for i in range(m):
            leverage[i] = 0.0
        for s in range(len(index)):
            column, value, level_terms = (
                index[s, start:],
                values[s, start:],
                sparse_terms[s, start:],
            )
            for i in range(m):
                level_terms[i] = 0.0
            for j in range(len(sparse_directions)):
                a, direction = projections[j], sparse_directions[j]
                x, unit = (dense[j - 1, start:], scale[j - 1]) if 0 < j <= width else (ones, 0.0)
                for i in range(m):
                    entry = direction[np.uint64(column[i])]
                    a[i] += entry * value[i]
                    level_terms[i] += unit * entry * x[i]
            for t in range(len(index)):
                other, other_value = index[t, start:], values[t, start:]
                for i in range(m):
                    entry = inverse[np.uint64(width + column[i]), np.uint64(width + other[i])]
                    level_terms[i] += entry * other_value[i]
            for i in range(m):
                leverage[i] += value[i] * level_terms[i]
        for k in range(width):
            x, a, unit = dense[k, start:], projections[k + 1], scale[k]
            for i in range(m):
                leverage[i] += unit * a[i] * x[i]

        w = weights[start:] if len(weights) else ones
        c = counts[start:] if len(counts) else ones
        y = response[start:]
        for i in range(m):
            residual[i] = y[i] - projections[0, i]
            leverage[i] *= w[i]
        for i in range(m if len(added_leverage) else 0):
            leverage[i] += added_leverage[start + i]
        for i in range(m):
            hc_weights = _compute_hc_weights(
                residual[i], leverage[i], w[i], c[i], power, leverage_threshold
            )
            variance[i], trace[i], quartic[i] = hc_weights[0], hc_weights[1], hc_weights[2]
            rss += c[i] * w[i] * residual[i] * residual[i]
            press += hc_weights[3]
        for k in range(len(per_row) - 2):
            out, factor = per_row[2 + k, start:], factors[k]
            for i in range(m):
                out[i] = factor[i]

        for j in range(1, sums.shape[1]):
            a = projections[j]
            first = second = third = 0.0
            for i in range(m):
                square = a[i] * a[i]
                first += square * variance[i]
                second += square * trace[i]
                third += square * square * quartic[i]
            sums[0, j] += first
            sums[1, j] += second
            sums[2, j] += third
    return rss, press


@kernel
def accumulate_sparse_sums(
    dense: np.ndarray,
    index: np.ndarray,
    values: np.ndarray,
    sparse_terms: np.ndarray,
    unscaled_se: np.ndarray,
    influence: np.ndarray,
    factors: np.ndarray,
    is_exact: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add a² times factors 0 and 1, and a⁴ times factor 2, for the sparse coefficients.

    A row adds to the coefficients of its levels only, unless it is in `is_exact` or at a
    reference level. `influence` is transposed, with a row for each column of the block, and
    padded with zeros to a multiple of 16 columns.
    """
    width, size = dense.shape
    buffer = np.empty((1, influence.shape[1]))
    a = buffer[0, : sums.shape[1]]
    row = np.empty(width + len(index))
    columns = np.empty(len(row), np.intp)
    for i in range(size):
        first, second, third = factors[0, i], factors[1, i], factors[2, i]
        full = is_exact[i]
        for s in range(len(index)):
            full |= values[s, i] == 0.0
        if not full:
            for s in range(len(index)):
                level = np.uint64(index[s, i])
                square = (sparse_terms[s, i] / unscaled_se[level]) ** 2
                sums[0, level] += square * first
                sums[1, level] += square * second
                sums[2, level] += square * square * third
            continue
        for k in range(width):
            row[k], columns[k] = dense[k, i], k
        for s in range(len(index)):
            row[width + s], columns[width + s] = values[s, i], width + index[s, i]
        for j in range(0, influence.shape[1], 2 * LANES):
            left = right = zeros()
            for k in range(len(row)):
                left = add_scaled(left, row[k], load(influence, columns[k], j))
                right = add_scaled(right, row[k], load(influence, columns[k], j + LANES))
            store(buffer, 0, j, left)
            store(buffer, 0, j + LANES, right)
        for j in range(len(a)):
            square = a[j] * a[j]
            sums[0, j] += square * first
            sums[1, j] += square * second
            sums[2, j] += square * square * third
