"""Splines, evaluated one tile of rows at a time.

The product kernels take a block's arrays; `linear_columns`, its dense columns without a spline;
`splines`, as `BSplineColumns` packs them; and `codes`, the level of each row in each factor that
multiplies a spline. B-spline columns follow the block's own. A band is four adjacent columns,
outside which a row's B-splines are zero: a curve has one, and a tensor product four.
"""

from typing import Any

import numpy as np

from hatmatrix.engine.kernels.jit import helper, kernel
from hatmatrix.engine.kernels.simd import add_scaled, load4, store, to_tuple, zeros4

_TILE = 512
_1, _2, _3 = np.arange(1, 4, dtype=np.uint64)


@helper
def _find_intervals(x: np.ndarray, knots: np.ndarray, out: np.ndarray) -> None:
    """Count the knots at or below each x. They are padded with infinity to a power of two."""
    out[:] = 0
    step = np.uint64(len(knots) // 2)
    # Bisecting all rows in lockstep leaves no branch to mispredict.
    while step:
        for i in range(len(out)):
            out[i] += step * np.uint64(knots[out[i] + step - _1] <= x[i])
        step >>= _1


@helper
def _evaluate_polynomials(table: np.ndarray, row: Any, degree: int, t: float) -> Any:
    """Return four polynomials at t. ``table[row]`` holds their coefficients, power by power."""
    values = load4(table, row, 4 * degree)
    for power in range(degree - 1, -1, -1):
        values = add_scaled(load4(table, row, 4 * power), t, values)
    return values


@kernel
def evaluate_splines(x: np.ndarray, knots: np.ndarray, tables: np.ndarray, out: np.ndarray) -> None:
    """Fill four rows of `out` from each table. The outer intervals extend indefinitely."""
    intervals, last = np.empty(_TILE, np.uint64), np.uint64(tables.shape[1])
    degree = tables.shape[2] // 4 - 1
    for start in range(0, len(x), _TILE):
        tile = x[start : start + _TILE]
        _find_intervals(tile, knots, intervals[: len(tile)])
        for j in range(len(tables)):
            table, a, b = tables[j], out[4 * j, start:], out[4 * j + 1, start:]
            c, d = out[4 * j + 2, start:], out[4 * j + 3, start:]
            for i in range(len(tile)):
                knot = max(min(intervals[i], last), _1) - _1
                values = _evaluate_polynomials(table, knot, degree, tile[i] - knots[knot])
                a[i], b[i], c[i], d[i] = to_tuple(values)


@helper
def _evaluate_bands(
    dense: np.ndarray,
    codes: np.ndarray,
    start: int,
    m: int,
    splines: Any,
    first: np.ndarray,
    bands: np.ndarray,
) -> None:
    """For each band and row, set the index of its first column and the four values."""
    _, specs, all_knots, tables, products = splines
    for k in range(len(specs)):
        j, x, size = specs[k, 0], dense[specs[k, 1], start:], specs[k, 2]
        knots, table, indices = all_knots[k], tables[k].reshape(-1, 16), first[j]
        first_column = np.uint64(specs[k, 3])
        _find_intervals(x, knots, indices[:m])
        scale = 1 / (knots[size - 1] - knots[0])
        for i in range(m):
            interval = min(indices[i], np.uint64(size))
            knot = max(interval, _1) - _1
            t = (x[i] - knots[knot]) * scale
            store(bands, j, 4 * i, _evaluate_polynomials(table, interval, 3, t))
            indices[i] = min(knot, np.uint64(size - 2)) + first_column
    for product in products:
        j, inner, outer, component = product[0], product[1], product[2], product[3]
        first_column, stride = np.uint64(product[4]), np.uint64(product[5])
        for i in range(m):
            if component < 0:
                level, scale = np.uint64(codes[outer, start + i]), 1.0
            else:
                level = first[outer, i] + np.uint64(component)
                scale = bands[outer, 4 * i + component]
            store(bands, j, 4 * i, add_scaled(zeros4(), scale, load4(bands, inner, 4 * i)))
            first[j, i] = first_column + level * stride + first[inner, i]


@helper
def _allocate_bands(splines: Any) -> tuple[np.ndarray, np.ndarray]:
    count = len(splines[1]) + len(splines[4])
    return np.empty((count, _TILE), np.uint64), np.empty((count, 4 * _TILE + 8))


@helper
def _accumulate_band(total: np.ndarray, row: Any, column: Any, scale: float, band: Any) -> None:
    store(total, row, column, add_scaled(load4(total, row, column), scale, band))


@helper
def _compute_dot(left: Any, right: Any) -> float:
    a, b = to_tuple(left), to_tuple(right)
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


@kernel
def add_spline_products(
    responses: np.ndarray,
    dense: np.ndarray,
    index: np.ndarray,
    values: np.ndarray,
    linear_columns: np.ndarray,
    splines: Any,
    codes: np.ndarray,
    weights: np.ndarray,
    total: np.ndarray,
) -> None:
    """Add the products that involve a B-spline to the upper triangle of `total`.

    Its rows and columns start with the responses.
    """
    count, offset = splines[0], np.uint64(len(responses))
    width = offset + np.uint64(len(dense))
    first, bands = _allocate_bands(splines)
    ones = np.ones(_TILE)
    for start in range(0, dense.shape[1], _TILE):
        m = min(_TILE, dense.shape[1] - start)
        w = weights[start:] if len(weights) else ones
        _evaluate_bands(dense, codes, start, m, splines, first, bands)
        for j in range(count):
            for i in range(m):
                column, row = offset + first[j, i], np.uint64(start + i)
                band = add_scaled(zeros4(), w[i], load4(bands, j, 4 * i))
                for r in range(len(responses)):
                    _accumulate_band(total, r, column, responses[r, row], band)
                for k in linear_columns:
                    _accumulate_band(total, offset + k, column, dense[k, row], band)
                for s in range(len(index)):
                    _accumulate_band(
                        total, width + np.uint64(index[s, row]), column, values[s, row], band
                    )
                for k in range(j + 1):
                    other_column, (a, b, c, d) = (
                        offset + first[k, i],
                        to_tuple(load4(bands, k, 4 * i)),
                    )
                    _accumulate_band(total, other_column, column, a, band)
                    _accumulate_band(total, other_column + _1, column, b, band)
                    _accumulate_band(total, other_column + _2, column, c, band)
                    _accumulate_band(total, other_column + _3, column, d, band)


@kernel
def add_spline_forms(
    dense: np.ndarray,
    index: np.ndarray,
    values: np.ndarray,
    linear_columns: np.ndarray,
    splines: Any,
    codes: np.ndarray,
    vector: np.ndarray,
    matrix: np.ndarray,
    linear: np.ndarray,
    quadratic: np.ndarray,
) -> None:
    """For each row z, add the terms with a B-spline of `vector` z and of z' `matrix` z.

    `vector` has one row. If `quadratic` is empty, `matrix` is not read.
    """
    count, width = splines[0], np.uint64(len(dense))
    first, bands = _allocate_bands(splines)
    for start in range(0, dense.shape[1], _TILE):
        m = min(_TILE, dense.shape[1] - start)
        _evaluate_bands(dense, codes, start, m, splines, first, bands)
        for j in range(count):
            for i in range(m):
                column, band, row = first[j, i], load4(bands, j, 4 * i), np.uint64(start + i)
                linear[row] += _compute_dot(load4(vector, 0, column), band)
                if not len(quadratic):
                    continue
                total = zeros4()
                for k in linear_columns:
                    total = add_scaled(total, dense[k, row], load4(matrix, k, column))
                for s in range(len(index)):
                    level = width + np.uint64(index[s, row])
                    total = add_scaled(total, values[s, row], load4(matrix, level, column))
                for k in range(j + 1):
                    other_column, (a, b, c, d) = first[k, i], to_tuple(load4(bands, k, 4 * i))
                    term = add_scaled(zeros4(), a, load4(matrix, other_column, column))
                    term = add_scaled(term, b, load4(matrix, other_column + _1, column))
                    term = add_scaled(term, c, load4(matrix, other_column + _2, column))
                    term = add_scaled(term, d, load4(matrix, other_column + _3, column))
                    # The sum is doubled below, which suits only pairs of different bands.
                    total = add_scaled(total, 1.0 if k < j else 0.5, term)
                quadratic[row] += 2 * _compute_dot(total, band)
