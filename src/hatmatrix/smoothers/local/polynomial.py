"""Kernel-weighted least squares about any point, from the moments of bins of rows.

A row has the kernel weight of its bin's centroid but its own polynomial terms, so a binned fit is
still a least-squares fit and reproduces polynomials exactly.

With z the terms and μ, Σ their local mean and covariance, the prediction is the local mean of y
plus the correction β'(z - μ). Its variance is about D² / N times the error variance, where
D² = (z - μ)' Σ⁻¹ (z - μ) and N is the local row count. Above `_MAX_CORRECTION_VARIANCE` the
correction is damped, so far from the data the prediction tends to the mean of the nearest rows.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from hatmatrix.engine.design_block import iter_batch_indices
from hatmatrix.errors import LimitError
from hatmatrix.smoothers.feature_scaler import FeatureScaler
from hatmatrix.smoothers.in_memory import TrainingArrays, map_tasks
from hatmatrix.smoothers.local.bins import Bins, multiply_rows

MAX_TERMS = 70
_MAX_TERMS_WITH_FACTORS = 32
_MAX_CORRECTION_VARIANCE = 9.0
# Smaller exponents would lead to subnormal arithmetic, which is slow.
_MIN_EXPONENT, _MIN_FLOAT32_EXPONENT = -300.0, -85.0
NEGLIGIBLE_WEIGHT = 2 * np.exp(_MIN_EXPONENT)
# By degree: moments stay accurate within this many bandwidths of their origin.
_MAX_ORIGIN_DISTANCE = (1024, 128, 12)
_TASK_ROWS = 125_000


class PolynomialBasis:
    """The terms 1, x and, for degree 2, products of regressors. Small factors are linear."""

    def __init__(self, scaler: FeatureScaler, degree: int) -> None:
        self.degree, count = degree, len(scaler.numeric)
        linear = list(np.flatnonzero(scaler.sd > 0)[: count * degree])
        self._left, self._right = np.triu_indices(len(linear) * (degree == 2))
        self.size = 1 + len(linear) + len(self._left)
        if self.size > MAX_TERMS:
            raise LimitError(
                f"degree={degree} with {count} regressors gives {self.size:,} terms, and the limit "
                f"is {MAX_TERMS}. Lower degree, or use KernelRidge."
            )
        factors = enumerate(scaler.factors, count)
        for extra, k in sorted((factor.level_count - 1, k) for k, factor in factors):
            if degree and self.size + extra <= _MAX_TERMS_WITH_FACTORS:
                linear += list(np.flatnonzero(scaler.regressor_indices == k)[:extra])
                self.size += extra
        self._linear, self.upper = np.array(linear, np.intp), np.triu_indices(self.size)
        self._packed = np.empty((self.size, self.size), np.intp)
        self._packed[self.upper] = self._packed.T[self.upper] = np.arange(len(self.upper[0]))

    def evaluate_terms(self, points: np.ndarray) -> np.ndarray:
        """Return shape (size, points)."""
        terms, linear = np.empty((self.size, len(points))), points.T[self._linear]
        terms[0], terms[1 : 1 + len(linear)] = 1.0, linear
        terms[1 + len(linear) :] = linear[self._left] * linear[self._right]
        return terms

    def make_shift_matrices(self, shifts: np.ndarray) -> np.ndarray:
        """Return for each shift v the matrix that maps the terms of x to those of x + v."""
        matrices = np.tile(np.eye(self.size), (len(shifts), 1, 1))
        matrices[:, :, 0] = self.evaluate_terms(shifts).T
        products = np.arange(1 + len(self._linear), self.size)
        matrices[:, products, 1 + self._left] += shifts[:, self._linear[self._right]]
        matrices[:, products, 1 + self._right] += shifts[:, self._linear[self._left]]
        return matrices

    def unpack_moments(self, packed: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the sums of z z', of z y and of 1."""
        return packed[:, self._packed], packed[:, -1 - self.size : -1], packed[:, -1]


class BinMoments:
    """Each bin's weighted sums of z z' and z y, and its row count, packed in one row."""

    def __init__(self, arrays: TrainingArrays, bins: Bins, basis: PolynomialBasis) -> None:
        self.arrays, self.bins, self.basis = arrays, bins, basis
        if bins.tree is None:
            self.response_squares = arrays.weights * arrays.y**2
            return

        def sum_rows(start: int) -> np.ndarray:
            rows = slice(start, start + _TASK_ROWS)
            z, y = basis.evaluate_terms(bins.offsets[rows]), arrays.y[rows]
            weighted = z * arrays.weights[rows]
            pairs = [(weighted[i], z[j]) for i, j in zip(*basis.upper, strict=True)]
            pairs += [*((term, y) for term in weighted), (weighted[0] * y, y)]
            return np.array([np.bincount(bins.row_bins[rows], a * b, bins.size) for a, b in pairs])

        tasks = map_tasks(sum_rows, range(0, arrays.n, _TASK_ROWS))
        *sums, self.response_squares = np.sum(tasks, axis=0)
        self._about_centroids = np.column_stack([*sums, bins.counts])

    def shift_to(self, origin: np.ndarray, selection: np.ndarray | slice) -> np.ndarray:
        """Return the packed moments of the selected bins, with z measured from `origin`."""
        basis, arrays = self.basis, self.arrays
        shifts, (i, j) = self.bins.centroids[selection] - origin, basis.upper
        if self.bins.tree is None:
            z = basis.evaluate_terms(shifts)
            weighted = z * arrays.weights[selection]
            return np.vstack([weighted[i] * z[j], weighted * arrays.y[selection], z[0]]).T
        zz, zy, counts = basis.unpack_moments(self._about_centroids[selection])
        matrices = basis.make_shift_matrices(shifts)
        zz = matrices @ zz @ matrices.mT
        return np.column_stack([zz[:, i, j], _apply_matrices(matrices, zy), counts])

    @cached_property
    def about_zero(self) -> np.ndarray:
        return self.shift_to(np.zeros(1), slice(None))


class LocalFits(NamedTuple):
    """One solved polynomial for each kernel centre, with terms measured from `origin`.

    `whitener` is W with W'W = Σ⁻¹. Σ⁻¹ itself would lose the digits of collinear terms.
    """

    centre: np.ndarray
    origin: np.ndarray
    total_weight: np.ndarray
    row_count: np.ndarray
    z_mean: np.ndarray
    whitener: np.ndarray
    y_mean: np.ndarray
    slopes: np.ndarray

    def take(self, indices: np.ndarray) -> Self:
        return type(self)(*(field.take(indices, axis=0) for field in self))


class LocalSolver:
    """Fits local polynomials, given an inverse bandwidth for each coordinate.

    With `use_float32` the kernel is evaluated faster, and accurately enough for tuning.
    """

    def __init__(self, moments: BinMoments, inverses: np.ndarray, use_float32: bool = False):
        self.moments, self.bins, self.basis = moments, moments.bins, moments.basis
        self._inverses, self._use_float32 = inverses, use_float32
        is_numeric = np.arange(len(inverses)) < len(moments.arrays.scaler.numeric)
        self._origin_density = inverses * is_numeric / (2 * _MAX_ORIGIN_DISTANCE[self.basis.degree])

    def fit_at(self, centres: np.ndarray, excluded_bins: np.ndarray | None = None) -> LocalFits:
        origins = self._select_origins(centres)
        zz, zy, count = self._sum_moments(centres, origins, excluded_bins)
        weight = zz[:, 0, 0].copy()
        z_mean, y_mean = zz[:, 0, 1:] / weight[:, None], zy[:, 0] / weight
        covariance = zz[:, 1:, 1:] / weight[:, None, None]
        scale = np.sqrt(np.abs(np.einsum("ijj->ij", covariance))) + 1e-60
        covariance -= z_mean[:, :, None] * z_mean[:, None]
        whitener = _invert_cholesky(covariance / scale[..., None] / scale[:, None]) / scale[:, None]
        whitened = _apply_matrices(whitener, zy[:, 1:] / weight[:, None] - z_mean * y_mean[:, None])
        slopes = _apply_matrices(whitener.mT, whitened)
        return LocalFits(centres, origins, weight, count, z_mean, whitener, y_mean, slopes)

    def evaluate_fits(self, fits: LocalFits, points: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the prediction, W (z - μ), D² and the damping factor, at one point per fit."""
        deviation = self.basis.evaluate_terms(points - fits.origin)[1:].T - fits.z_mean
        whitened = _apply_matrices(fits.whitener, deviation)
        distance, limit = (
            multiply_rows(whitened, whitened),
            _MAX_CORRECTION_VARIANCE * fits.row_count,
        )
        damping = limit / np.maximum(distance, limit)
        prediction = fits.y_mean + damping * multiply_rows(deviation, fits.slopes)
        return prediction, whitened, distance, damping

    def compute_weight_coefficients(self, fits: LocalFits, points: np.ndarray) -> np.ndarray:
        """Return g such that a row's prediction weight is g'z times its weight and its kernel."""
        _, whitened, _, damping = self.evaluate_fits(fits, points)
        slopes = _apply_matrices(fits.whitener.mT, whitened) * damping[:, None]
        intercept = 1 - multiply_rows(slopes, fits.z_mean)
        return np.column_stack([intercept, slopes]) / fits.total_weight[:, None]

    def compute_variance(self, fits: LocalFits, points: np.ndarray) -> np.ndarray:
        g = self.compute_weight_coefficients(fits, points)
        centres, inverse = np.unique(fits.centre, axis=0, return_inverse=True)
        zz, _, _ = self._sum_moments(centres, self._select_origins(centres), power=2)
        return np.maximum(multiply_rows(g, _apply_matrices(zz[inverse.ravel()], g)), 0.0)

    def compute_losses(self, bin_indices: np.ndarray) -> np.ndarray:
        """Return each bin's sum of squared leave-one-out residuals: exact for a bin of one row."""
        moments, counts = self.moments, self.bins.counts[bin_indices]
        centres = self.bins.centroids[bin_indices]
        origins = self._select_origins(centres)
        zz, zy, _ = self.basis.unpack_moments(
            moments.shift_to(origins, bin_indices)
            if origins.any()
            else moments.about_zero[bin_indices]
        )

        def compute_rss(fits: LocalFits, subset: np.ndarray, damping: Any = 1.0) -> np.ndarray:
            slopes = (fits.slopes.T * damping).T
            beta = np.column_stack([fits.y_mean - multiply_rows(slopes, fits.z_mean), slopes])
            change = multiply_rows(beta, _apply_matrices(zz[subset], beta) - 2 * zy[subset])
            return moments.response_squares[bin_indices[subset]] + change

        losses = np.full(len(centres), np.nan)
        if len(subset := np.flatnonzero(counts > 1)):
            fits = self.fit_at(centres[subset])
            shift = -_apply_matrices(fits.whitener, fits.z_mean)
            whitener = np.concatenate([shift[:, :, None], fits.whitener], axis=2)
            distances = np.einsum("ijk,ijk->i", whitener @ zz[subset], whitener)
            leverage = (zz[subset, 0, 0] + distances) / fits.total_weight / counts[subset]
            leverage[leverage >= 0.45] = np.nan
            losses[subset] = compute_rss(fits, subset) / (1 - leverage) ** 2
        # Single rows, and bins of high mean leverage, are refitted without the bin.
        if len(subset := np.flatnonzero(np.isnan(losses))):
            fits = self.fit_at(centres[subset], bin_indices[subset])
            losses[subset] = compute_rss(fits, subset, self.evaluate_fits(fits, centres[subset])[3])
        return losses

    def iter_kernels(
        self, centres: np.ndarray, origins: np.ndarray, excluded_bins: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield indices of centres with one origin, and their kernels on all bins (maximum 1)."""
        for group in group_by_origin(origins):
            origin = origins[group[0]]
            right = (self.bins.centroids - origin) * self._inverses
            right = np.vstack([right.T, multiply_rows(right, right) / -2])
            left = np.ones((len(group), len(right)))
            left[:, :-1] = (centres[group] - origin) * self._inverses
            for batch in iter_batch_indices(
                len(group), self.bins.size, 1 << (16 if self.basis.size < 4 else 18)
            ):
                # The exponent omits the centre's squared norm, which the normalization cancels.
                exponent = left[batch] @ right
                if excluded_bins is not None:
                    exponent[np.arange(len(batch)), excluded_bins[group[batch]]] = -1e38
                exponent -= exponent.max(axis=1, keepdims=True)
                if self._use_float32:
                    single = exponent.astype(np.float32)
                    np.maximum(single, _MIN_FLOAT32_EXPONENT, out=single)
                    exponent[:] = np.exp(single, out=single)
                else:
                    np.exp(np.maximum(exponent, _MIN_EXPONENT, out=exponent), out=exponent)
                yield group[batch], exponent

    def _select_origins(self, centres: np.ndarray) -> np.ndarray:
        density = self._origin_density
        return np.rint(centres * density) / np.where(density > 0, density, 1.0) + 0.0

    def _sum_moments(
        self, centres: np.ndarray, origins: np.ndarray, excluded_bins: Any = None, power: int = 1
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        sums = np.empty((len(centres), self.moments.about_zero.shape[1]))
        negligible = 1e-36 if self._use_float32 else NEGLIGIBLE_WEIGHT
        for batch, kernel in self.iter_kernels(centres, origins, excluded_bins):
            packed, origin = self.moments.about_zero, origins[batch[0]]
            if origin.any():
                support = np.flatnonzero(kernel.max(axis=0) > negligible)
                kernel, packed = kernel[:, support], self.moments.shift_to(origin, support)
            sums[batch] = (kernel if power == 1 else kernel**power) @ packed
        return self.basis.unpack_moments(sums)


def group_by_origin(origins: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each set of equal rows."""
    if not origins.any():
        return [np.arange(len(origins))][: len(origins)]
    order = np.lexsort(origins.T)
    return np.split(order, 1 + np.flatnonzero(np.diff(origins[order], axis=0).any(axis=1)))


def _invert_cholesky(covariance: np.ndarray, jitter: float = 1e-13) -> np.ndarray:
    """Return inverse Cholesky factors. `jitter` on the diagonal keeps singular ones finite."""
    if (size := covariance.shape[1]) == 1:
        return (np.abs(covariance) + jitter) ** -0.5
    try:
        lower = np.linalg.cholesky(covariance + jitter * np.eye(size))
    except np.linalg.LinAlgError:
        if jitter > 1:
            raise
        return _invert_cholesky(covariance, 100 * jitter)
    inverse = np.zeros(lower.shape)
    for k in range(size):
        inverse[:, k, :k], inverse[:, k, k] = -(lower[:, k, None, :k] @ inverse[:, :k, :k])[:, 0], 1
        inverse[:, k] /= lower[:, k, k, None]
    return inverse


def _apply_matrices(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ijk,ik->ij", matrices, vectors)
