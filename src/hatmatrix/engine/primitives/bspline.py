"""Products with cubic B-spline columns, which the kernels evaluate on the fly and never store."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.engine.design_block import EMPTY, DesignBlock, iter_batch_indices
from hatmatrix.engine.dispatch import should_use_kernel
from hatmatrix.engine.layout import Layout
from hatmatrix.engine.quadratic_form import make_quadratic_form
lazy from hatmatrix.engine.kernels.bspline import (
    add_spline_forms,
    add_spline_products,
    evaluate_splines,
)


def evaluate_piecewise_polynomials(polynomials: Any, x: np.ndarray) -> np.ndarray:
    """Return the k functions of a `scipy.interpolate.PPoly` at `x`, shape (k, len(x))."""
    order, interval_count, count = polynomials.c.shape
    if not should_use_kernel(len(x) * (count + 1)):
        return np.asarray(polynomials(x)).T
    knots = np.full(1 << interval_count.bit_length(), np.inf)
    knots[:interval_count] = polynomials.x[:-1]
    padded = np.zeros((order, interval_count, count + -count % 4))
    padded[..., :count] = polynomials.c[::-1]
    tables = padded.reshape(order, interval_count, -1, 4).transpose(2, 1, 0, 3).copy()
    out = np.empty((padded.shape[2], len(x)))
    x = np.require(x, np.float64, ["C", "W"])
    evaluate_splines(x, knots, tables.reshape(len(tables), interval_count, -1), out)
    return out[:count]


class SquaredNorm:
    """Computes |root' z|² for each row z. A shorter z is treated as padded with zeros."""

    def __init__(self, root: np.ndarray) -> None:
        self.root = root
        self._form: Any = None

    @cached_property
    def gram(self) -> np.ndarray:
        return self.root @ self.root.T

    def __call__(self, rows: DesignBlock) -> np.ndarray:
        root = self.root[: rows.width]
        if 2 * root.shape[1] < rows.width or not should_use_kernel(rows.dense.size):
            scores = (root.T @ dense for _, dense in _iter_dense_batches(rows))
            return np.concatenate([EMPTY, *(np.einsum("ij,ij->j", s, s) for s in scores)])
        self._form = self._form or make_quadratic_form(root @ root.T)
        return self._form(rows)


class BSplineBasis(NamedTuple):
    """The k + 2 B-splines of a dense column, on k knots.

    `table` has shape (k + 1, 4, 4): by interval and power, the coefficients of the four nonzero
    B-splines.
    """

    column: int
    knots: np.ndarray
    table: np.ndarray

    @property
    def width(self) -> int:
        return len(self.knots) + 2

    def evaluate_band(self, matrix: DesignBlock) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and values of each row's nonzero B-splines: shape (4, m) each."""
        x, knots = matrix.dense[self.column], self.knots
        interval = knots.searchsorted(x, "right")
        knot = np.maximum(interval - 1, 0)
        t = (x - knots[knot]) / (knots[-1] - knots[0])
        a, b, c, d = self.table.transpose(1, 2, 0).take(interval, axis=2)
        return np.minimum(knot, len(knots) - 2) + np.arange(4)[:, None], a + t * (
            b + t * (c + t * d)
        )


class LevelBasis(NamedTuple):
    """The `width` indicators of a factor. A row z has the level ``z @ decoder + shift``."""

    decoder: np.ndarray
    shift: float
    width: int

    def compute_codes(self, matrix: DesignBlock) -> np.ndarray:
        codes = np.nan_to_num(matrix.multiply(self.decoder) + (self.shift + 0.5), copy=False)
        return codes.clip(0, self.width - 1).astype(np.int32)

    def evaluate_band(self, matrix: DesignBlock) -> tuple[np.ndarray, np.ndarray]:
        return self.compute_codes(matrix)[None], np.ones((1, matrix.size))


type BasisProduct = tuple[BSplineBasis | LevelBasis, BSplineBasis]
"""The Kronecker product of an outer and an inner basis, in each row."""


class BSplineColumns:
    """The B-splines of `curves` and then of `products`, appended to a block's own columns.

    The kernels skip the dense columns of `curves`, so their coefficients must be zero. `starts`
    holds the index of the first column of each curve and product, and then the total width.
    """

    def __init__(
        self, layout: Layout, curves: Sequence[BSplineBasis], products: Sequence[BasisProduct] = ()
    ) -> None:
        self.curves, self.products = curves, products
        self.columns = np.array([curve.column for curve in curves], np.intp)
        widths = [curve.width for curve in curves] + [a.width * b.width for a, b in products]
        self.starts = np.cumsum([layout.width, *widths])
        self.width = int(self.starts[-1])
        self._linear = np.delete(np.arange(layout.dense_width, dtype=np.uint64), self.columns)

    def expand_columns(self, matrix: DesignBlock) -> DesignBlock:
        bands = [curve.evaluate_band(matrix) for curve in self.curves]
        for outer, inner in self.products:
            (i, u), (j, v) = outer.evaluate_band(matrix), inner.evaluate_band(matrix)
            bands.append(
                (np.concatenate(i[:, None] * inner.width + j), np.concatenate(u[:, None] * v))
            )
        if not bands:
            return matrix
        starts = self.starts - len(matrix.dense)
        bands = [(i + start, u) for (i, u), start in zip(bands, starts, strict=False)]
        index, values = zip(*[matrix[1:3]] * bool(matrix.sparse_width), *bands, strict=True)
        index = np.concatenate(index, dtype=np.int32)
        return DesignBlock(matrix.dense, index, np.concatenate(values), int(starts[-1]))

    def add_cross_products(
        self,
        upper: np.ndarray,
        matrix: DesignBlock,
        weights: np.ndarray | None,
        responses: np.ndarray,
    ) -> None:
        """Add those of [responses, matrix, B-splines] to the upper triangle of `upper`."""
        if not self._should_use_kernel(matrix):
            for rows, dense in _iter_dense_batches(self.expand_columns(matrix)):
                columns = np.vstack([responses[:, rows], dense])
                if weights is not None:
                    columns *= np.sqrt(weights[rows])
                upper += columns @ columns.T
            return
        lower = np.zeros((len(responses) + matrix.width,) * 2)
        matrix.add_cross_products(lower, weights, responses)
        upper[: len(lower), : len(lower)] += lower.T
        weights = EMPTY if weights is None else weights
        add_spline_products(responses, *self._get_arguments(matrix), weights, upper)

    def compute_forms(
        self, matrix: DesignBlock, coefficients: np.ndarray, norm: SquaredNorm | None
    ) -> tuple[np.ndarray, Any]:
        """Return z'coefficients for each expanded row z, and `norm` of z if one is passed."""
        if not self._should_use_kernel(matrix):
            columns = self.expand_columns(matrix)
            return columns.multiply(coefficients), norm and norm(columns)
        linear, vector = matrix.multiply(coefficients[: matrix.width]), coefficients[None]
        gram, squares = (norm.gram, norm(matrix)) if norm else (vector, EMPTY)
        add_spline_forms(*self._get_arguments(matrix), vector, gram, linear, squares)
        return linear, squares

    def _should_use_kernel(self, matrix: DesignBlock) -> bool:
        # A product turns two columns into hundreds, which NumPy would multiply as dense ones.
        expanded_cells = matrix.size * self.width // 4 if self.products else 0
        return should_use_kernel(max(matrix.dense.size, expanded_cells))

    def _get_arguments(self, matrix: DesignBlock) -> tuple[Any, ...]:
        factors = [outer for outer, _ in self.products if isinstance(outer, LevelBasis)]
        codes = np.array([factor.compute_codes(matrix) for factor in factors], np.int32, ndmin=2)
        return *matrix[:3], self._linear, self._packed, codes

    @cached_property
    def _packed(self) -> tuple[Any, ...]:
        """The band count, splines, knots, tables and product bands, as the kernels read them.

        The splines that only enter products are evaluated into slots after the counted bands.
        """
        count = len(self.curves)
        band_count = count + sum(1 if isinstance(a, LevelBasis) else 4 for a, _ in self.products)
        splines, factor_count = list(self.curves), 0
        bands: list[tuple[int, ...]] = []
        for (outer, inner), start in zip(self.products, self.starts[count:], strict=False):
            slot = band_count + len(splines) - count
            splines.append(inner)
            if isinstance(outer, LevelBasis):
                sources, factor_count = [(factor_count, -1)], factor_count + 1
            else:
                sources = [(slot + 1, component) for component in range(4)]
                splines.append(outer)
            for source in sources:
                bands.append((count + len(bands), slot, *source, start, inner.width))
        # Knots are padded to a power of two for bisection.
        size = 1 << max((len(spline.knots) for spline in splines), default=0).bit_length()
        knots, tables = np.full((len(splines), size), np.inf), np.zeros((len(splines), size, 4, 4))
        specs = np.empty((len(splines), 4), np.intp)
        for k, (column, values, table) in enumerate(splines):
            knots[k, : len(values)], tables[k, : len(table)] = values, table
            slot, start = (k, self.starts[k]) if k < count else (k + len(bands), 0)
            specs[k] = slot, column, len(values), start
        return band_count, specs, knots, tables, np.array(bands, np.intp).reshape(-1, 6)


def _iter_dense_batches(matrix: DesignBlock) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for rows in iter_batch_indices(matrix.size, matrix.width):
        yield rows, (matrix if len(rows) == matrix.size else matrix.take(rows)).to_dense()
