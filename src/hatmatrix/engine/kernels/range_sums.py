"""The two passes of least squares over many ranges of rows, in tiles that stay in the cache."""

import numpy as np

from hatmatrix.engine import hc_weights
from hatmatrix.engine.kernels.jit import helper, kernel
from hatmatrix.engine.kernels.simd import (
    add_product,
    add_scaled,
    load,
    load4,
    store,
    to_tuple,
    zeros,
    zeros4,
)

_TILE = 136
_compute_hc_weights = helper(hc_weights.compute_hc_weights)


@helper
def _sum_lanes(vector: np.ndarray) -> float:
    a, b, c, d = to_tuple(vector)
    return (a + c) + (b + d)


@helper
def _add_dots(
    left: np.ndarray, right: np.ndarray, size: int, is_lower: bool, total: np.ndarray
) -> None:
    """Add ``left @ right.T`` to `total`, whose sides are multiples of 4 and of 3."""
    for a in range(0, total.shape[0], 4):
        for b in range(0, min(total.shape[1], a + 4) if is_lower else total.shape[1], 3):
            s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = s30 = s31 = s32 = zeros4()
            for i in range(0, size, 4):
                r0, r1, r2 = load4(right, b, i), load4(right, b + 1, i), load4(right, b + 2, i)
                v = load4(left, a, i)
                s00, s01 = add_product(s00, v, r0), add_product(s01, v, r1)
                s02, v = add_product(s02, v, r2), load4(left, a + 1, i)
                s10, s11 = add_product(s10, v, r0), add_product(s11, v, r1)
                s12, v = add_product(s12, v, r2), load4(left, a + 2, i)
                s20, s21 = add_product(s20, v, r0), add_product(s21, v, r1)
                s22, v = add_product(s22, v, r2), load4(left, a + 3, i)
                s30, s31 = add_product(s30, v, r0), add_product(s31, v, r1)
                s32 = add_product(s32, v, r2)
            sums = (s00, s01, s02, s10, s11, s12, s20, s21, s22, s30, s31, s32)
            for k in range(12):
                total[np.uint64(a + k // 3), np.uint64(b + k % 3)] += _sum_lanes(sums[k])


@helper
def _multiply(directions: np.ndarray, tile: np.ndarray, size: int, out: np.ndarray) -> None:
    """Set `out` to ``directions @ tile``. `directions` has a multiple of 4 rows."""
    for a in range(0, len(directions), 4):
        for i in range(0, size, 8):
            s0 = s1 = s2 = s3 = zeros()
            for j in range(directions.shape[1]):
                v = load(tile, j, i)
                s0 = add_scaled(s0, directions[a, j], v)
                s1 = add_scaled(s1, directions[a + 1, j], v)
                s2 = add_scaled(s2, directions[a + 2, j], v)
                s3 = add_scaled(s3, directions[a + 3, j], v)
            store(out, a, i, s0)
            store(out, a + 1, i, s1)
            store(out, a + 2, i, s2)
            store(out, a + 3, i, s3)


@helper
def _load_tile(
    values: np.ndarray,
    start: int,
    size: int,
    centre: np.ndarray,
    scale: np.ndarray,
    tile: np.ndarray,
) -> int:
    """Fill `tile` with centred, scaled rows. Return `size`, padded by zeros to a multiple of 8."""
    intercept, padded = len(centre) - len(values), size + -size % 8
    for i in range(size * intercept):
        tile[0, i] = scale[i]
    for j in range(len(values)):
        shift, row = centre[j + intercept], np.uint64(j + intercept)
        for i in range(size):
            tile[row, i] = (values[j, np.uint64(start + i)] - shift) * scale[i]
    for i in range(size, padded):
        for j in range(len(centre)):
            tile[j, i] = 0.0
    return padded


@kernel
def add_range_products(
    values: np.ndarray,
    weights: np.ndarray,
    counts: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    sizes: np.ndarray,
    centres: np.ndarray,
    grams: np.ndarray,
) -> None:
    """Add each range to its row count and to the lower triangle of its Gram matrix.

    With an intercept, the first row that a range contributes becomes its centre.
    """
    width = centres.shape[1]
    intercept = width - len(values)
    tile, scale = np.zeros((width + 3, _TILE)), np.ones(_TILE)
    total = np.zeros((width + -width % 4, width + -width % 3))
    for index in range(len(starts)):
        if starts[index] == stops[index]:
            continue
        if intercept and not sizes[index]:
            for j in range(len(values)):
                centres[index, j + 1] = values[j, starts[index]]
        total[:] = 0.0
        for start in range(starts[index], stops[index], _TILE):
            size = min(_TILE, stops[index] - start)
            sizes[index] += counts[start : start + size].sum() if len(counts) else size
            for i in range(size if len(weights) or len(counts) else 0):
                weight = weights[start + i] if len(weights) else 1.0
                scale[i] = np.sqrt(weight * counts[start + i] if len(counts) else weight)
            padded = _load_tile(values, start, size, centres[index], scale, tile)
            _add_dots(tile, tile, padded, True, total)
        for a in range(width):
            for b in range(a + 1):
                grams[index, a, b] += total[a, b]


@kernel
def add_range_residuals(
    values: np.ndarray,
    weights: np.ndarray,
    counts: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    centres: np.ndarray,
    directions: np.ndarray,
    power: int,
    is_exact: np.ndarray,
    sums: np.ndarray,
    rss: np.ndarray,
    max_leverage: np.ndarray,
) -> None:
    """Add each range's residual sums, as `compute_hc_weights` defines them.

    Parameters
    ----------
    directions : ndarray of shape (ranges, 2 p + k, p)
        The whitener, the influence of each coefficient, and the coefficients of each response.
    is_exact : ndarray of shape (ranges,)
        Whether to sum the moments that give the exact df, and not only their bound.
    sums : ndarray of shape (ranges, 2 + k + moments, p)
        For each coefficient: the quartic sum, the trace, the variance for each response, and
        the moment of each pair of whitened columns.
    """
    width, response_count = directions.shape[2], rss.shape[1]
    direction_count, term_count = directions.shape[1], sums.shape[1]
    tile, scale = np.zeros((centres.shape[1], _TILE)), np.ones(_TILE)
    padded_directions = np.zeros((direction_count + -direction_count % 4, width))
    projections = np.zeros((len(padded_directions), _TILE))
    squares, terms = np.zeros((width + 2, _TILE)), np.zeros((term_count + 3, _TILE))
    totals = np.zeros((term_count + 3, width + -width % 3))
    leverage, copies = np.zeros(_TILE), np.ones(_TILE)
    inflation, quartic, peaks = np.zeros(_TILE), np.zeros(_TILE), np.zeros(_TILE)
    for index in range(len(starts)):
        if starts[index] == stops[index]:
            continue
        for a in range(direction_count):
            for j in range(width):
                padded_directions[a, j] = directions[index, a, j]
        used = (term_count if is_exact[index] else 2 + response_count) - 1
        total, moment_factor = totals[: used + -used % 4], np.float64(is_exact[index])
        total[:] = 0.0
        peaks[:] = 0.0
        for start in range(starts[index], stops[index], _TILE):
            size = min(_TILE, stops[index] - start)
            for i in range(size if len(weights) else 0):
                scale[i] = np.sqrt(weights[start + i])
            for i in range(size if len(counts) else 0):
                copies[i] = counts[start + i]
            size = _load_tile(values, start, size, centres[index], scale, tile)
            for i in range(min(stops[index] - start, size), size):
                copies[i] = 1.0
            _multiply(padded_directions, tile, size, projections)
            leverage[:] = 0.0
            for j in range(width):
                for i in range(size):
                    leverage[i] += projections[j, i] ** 2
            for i in range(size):
                factors = _compute_hc_weights(1.0, leverage[i], 1.0, 1.0, power, 1.0)
                inflation[i], terms[0, i] = factors[0] * copies[i], factors[1] * copies[i]
                quartic[i] = factors[2] * copies[i]
            for i in range(size):
                peaks[i] = max(peaks[i], leverage[i])
                # The moments include each row's pair with itself.
                quartic[i] -= moment_factor * inflation[i] ** 2 * leverage[i] / copies[i]
            for j in range(width):
                subtotal, row = 0.0, np.uint64(width + j)
                for i in range(size):
                    square = projections[row, i] ** 2
                    squares[j, i] = square
                    subtotal += square * square * quartic[i]
                sums[index, 0, j] += subtotal
            for k in range(response_count):
                subtotal, row, fitted = 0.0, np.uint64(width + k), np.uint64(2 * width + k)
                for i in range(size):
                    square = (tile[row, i] - projections[fitted, i]) ** 2
                    terms[k + 1, i] = square * inflation[i]
                    subtotal += square * copies[i]
                rss[index, k] += subtotal
            row = np.uint64(1 + response_count)
            for a in range(width if is_exact[index] else 0):
                for b in range(a + 1):
                    for i in range(0, size, 8):
                        product = add_product(
                            zeros(), load(projections, a, i), load(projections, b, i)
                        )
                        weighted = add_product(zeros(), product, load(inflation[None], 0, i))
                        store(terms, np.intp(row), i, weighted)
                    row += np.uint64(1)
            _add_dots(terms, squares, size, False, total)
        for a in range(used):
            for j in range(width):
                sums[index, a + 1, j] += total[a, j]
        for i in range(min(_TILE, stops[index] - starts[index])):
            max_leverage[index] = max(max_leverage[index], peaks[i])
