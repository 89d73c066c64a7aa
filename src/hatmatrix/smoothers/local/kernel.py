"""Local polynomial regression with a Gaussian kernel."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock, iter_batch_indices
from hatmatrix.engine.layout import Layout
from hatmatrix.formula.design import Design
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.model.operator import BlockFunction, RowDiagnostics, RowFunction
from hatmatrix.model.smoother import Smoother
from hatmatrix.records import Record
from hatmatrix.smoothers import in_memory
from hatmatrix.smoothers.feature_scaler import argsort_rows, select_evenly
from hatmatrix.smoothers.in_memory import TrainingArrays, concatenate_vectors, map_tasks
from hatmatrix.smoothers.local import bandwidths
from hatmatrix.smoothers.local.bins import Bins, partition_points
from hatmatrix.smoothers.local.operator import LocalOperator
from hatmatrix.smoothers.local.polynomial import (
    NEGLIGIBLE_WEIGHT,
    BinMoments,
    LocalFits,
    LocalSolver,
    PolynomialBasis,
    group_by_origin,
)
from hatmatrix.smoothers.tree_arrays import TreeArrays

MAX_EXACT_ROWS = 5_000
_MAX_BINS, _MAX_UNIVARIATE_BINS = 4_096, 512
_MAX_TUNING_PAIRS = 1 << 20
_METHODS = ("Local mean", "Local linear regression", "Local quadratic regression")


@dataclass(frozen=True)
class Kernel(Smoother):
    """Local polynomial regression with a Gaussian kernel.

    Parameters
    ----------
    degree : {0, 1, 2}
    bandwidth : float, sequence or mapping, optional
        The kernel's standard deviation, in each regressor's units: one for all the numeric
        regressors, one for each, or by name. Two levels of a factor are one unit apart. Any that
        is omitted minimizes the leave-one-out RMSE.
    """

    degree: int = 1
    bandwidth: bandwidths.Bandwidth = field(default=None, hash=False)

    def __post_init__(self) -> None:
        self._validate_integer("degree", 0, 2)
        object.__setattr__(self, "bandwidth", bandwidths.validate_bandwidth(self.bandwidth))

    def fit(self, rows: ModelFrame) -> KernelOperator:
        arrays = TrainingArrays.read_frame(rows, "Kernel")
        fixed = bandwidths.invert_bandwidth(self.bandwidth, arrays.scaler)
        basis, n = PolynomialBasis(arrays.scaler, self.degree), arrays.n
        # Set by benchmarks/studies/tuning_optimism.py.
        tuning_df = 1.5 * bandwidths.count_searched_bandwidths(fixed) ** 0.25

        def compute_moments(bin_count: int | None) -> BinMoments:
            tree = None if bin_count is None else partition_points(arrays.points, bin_count)
            return BinMoments(arrays, Bins(arrays.points, tree), basis)

        if arrays.scaler.width > 1 or n <= 128:
            moments = compute_moments(None if n <= MAX_EXACT_ROWS else _MAX_BINS)
            return KernelOperator(moments, _tune_bandwidths(moments, fixed), tuning_df)
        # In one dimension few bins suffice, as long as each is narrower than the bandwidth.
        bin_count = min(3 * math.isqrt(n), _MAX_UNIVARIATE_BINS)
        moments = compute_moments(bin_count)
        inverses = _tune_bandwidths(moments, fixed)
        if 3 * moments.bins.median_radius * inverses.sum() > 1:
            moments = compute_moments(min(8 * bin_count, _MAX_BINS))
            inverses = _tune_bandwidths(moments, fixed)
        # A local mean is constant within a bin, so it needs fine bins to hide the steps.
        if n <= MAX_EXACT_ROWS or not self.degree:
            moments = compute_moments(None if n <= MAX_EXACT_ROWS else _MAX_BINS)
        return KernelOperator(moments, inverses, tuning_df)


def _tune_bandwidths(moments: BinMoments, fixed: np.ndarray) -> np.ndarray:
    arrays, bins, scaler = moments.arrays, moments.bins, moments.arrays.scaler
    if bins.size == 1:
        return np.nan_to_num(fixed)
    count = max(_MAX_TUNING_PAIRS // bins.size, 256)
    if bins.tree is None:
        scored = arrays.sample_rows(count)
    else:
        scored = argsort_rows(bins.centroids)[select_evenly(bins.size, count)]
    total_weight = np.bincount(bins.row_bins, arrays.weights)[scored].sum()

    def compute_losses(inverses: np.ndarray) -> np.ndarray:
        inverses = bandwidths.expand_to_coordinates(inverses, scaler)
        return (
            LocalSolver(moments, inverses, use_float32=True).compute_losses(scored) / total_weight
        )

    # Outliers inflate the SD, so the smallest bandwidth follows the median spacing of the bins.
    spacings = np.diff(np.sort(bins.centroids[:, : len(scaler.numeric)].T))
    spans = [np.median(gaps) * len(gaps) for x in spacings if len(gaps := x[x > 1e-9])]
    min_width = min([1.0, *spans]) * min(0.1, bins.size ** (-1 / max(len(spans), 1)) / 4)
    min_width = max(min_width, bins.median_radius / 2 if len(spans) == 1 else 0.0)
    grid = 27.1 / 2.5 ** np.arange(max(math.log(27.1 / min_width, 2.5), 1) + 1)
    with np.errstate(all="ignore"):
        return bandwidths.select_bandwidths(fixed, arrays, compute_losses, grid)


class KernelOperator(LocalOperator):
    """A point inside a bin uses the fit at that bin's centroid. Any other gets its own fit."""

    kind = "local polynomial"

    def __init__(self, moments: BinMoments, inverses: np.ndarray, tuning_df: float = 0.0) -> None:
        super().__init__(moments.arrays)
        self.tuning_df = tuning_df
        self._inverses, self._bins, self._basis = inverses, moments.bins, moments.basis
        self._solver = LocalSolver(moments, bandwidths.expand_to_coordinates(inverses, self.scaler))
        self.settings = Kernel(self._basis.degree, bandwidths.to_bandwidth(inverses, self.scaler))
        details = bandwidths.format_bandwidth(self.settings.bandwidth)
        if self._bins.tree is not None:
            details += f"; {self._bins.size:,} bins"
        self.method = f"{_METHODS[self._basis.degree]} ({details})"

    def with_response(self, arrays: TrainingArrays) -> KernelOperator:
        return KernelOperator(BinMoments(arrays, self._bins, self._basis), self._inverses)

    @cached_property
    def _centroid_fits(self) -> LocalFits:
        batches = (
            self._bins.centroids[k] for k in iter_batch_indices(self._bins.size, self._bins.size)
        )
        fits = map_tasks(self._solver.fit_at, batches)
        return LocalFits(*map(np.concatenate, zip(*fits, strict=True)))

    def _get_fits(self, points: np.ndarray) -> LocalFits:
        bins = self._bins.find_bins(points)
        if len(outside := np.flatnonzero(bins < 0)) == len(points):
            return self._solver.fit_at(points)
        fits = self._centroid_fits.take(bins)
        if len(outside):
            for target, values in zip(fits, self._solver.fit_at(points[outside]), strict=True):
                target[outside] = values
        return fits

    def _iter_batches(self, row_count: int) -> Iterator[np.ndarray]:
        return iter_batch_indices(row_count, self._basis.size**2 + 28)

    def _map_fits(self, function: Callable[..., np.ndarray], points: np.ndarray) -> np.ndarray:
        batches = (points[rows] for rows in self._iter_batches(len(points)))
        with np.errstate(under="ignore"):
            return concatenate_vectors(function(self._get_fits(x), x) for x in batches)

    def predict_points(self, points: np.ndarray) -> np.ndarray:
        return self._map_fits(lambda fits, x: self._solver.evaluate_fits(fits, x)[0], points)

    def compute_unscaled_variance(self, new: DesignBlock) -> np.ndarray:
        variance = self._map_fits(self._solver.compute_variance, self.scaler.transform(new))
        return variance / self.arrays.weight_scale

    def _factor_weights(self, new: DesignBlock) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each new row's origin, its weight coefficients and its kernel on every bin."""
        points = self.scaler.transform(new)
        fits, kernels = self._get_fits(points), np.empty((new.size, self._bins.size))
        for batch, kernel in self._solver.iter_kernels(fits.centre, fits.origin):
            kernels[batch] = np.where(kernel > NEGLIGIBLE_WEIGHT, kernel, 0.0)
        return fits.origin, self._solver.compute_weight_coefficients(fits, points), kernels

    def make_weight_function(self, new: DesignBlock) -> BlockFunction:
        origins, coefficients, kernels = self._factor_weights(new)
        arrays, groups = self.arrays, group_by_origin(origins)

        def compute_weights(block: Block) -> np.ndarray:
            rows = arrays.find_rows(block)
            weights = kernels.take(self._bins.row_bins[rows], axis=1)
            if block.total_weights is not None:
                weights *= block.total_weights / arrays.weight_scale
            for group in groups:
                terms = self._basis.evaluate_terms(arrays.points[rows] - origins[group[0]])
                weights[group] *= coefficients[group] @ terms
            return weights

        return compute_weights

    def fit_responses(self, responses: BlockFunction) -> RowFunction:
        """Sum the responses into each bin's moments once, if those fit in memory."""
        bins, basis, arrays = self._bins, self._basis, self.arrays
        # An unbinned row is its own centroid, where all terms but the first are zero.
        size = 1 if bins.tree is None else basis.size
        if bins.size * size > in_memory.MAX_RESPONSE_SUMS:
            return super().fit_responses(responses)
        values = (basis.evaluate_terms(bins.offsets)[:size] * arrays.weights).T.ravel()
        indices = (bins.row_bins[:, None] * size + np.arange(size)).ravel()
        rows = np.arange(arrays.n).repeat(size)
        to_moments = self.make_sparse_weights(values, indices, rows, bins.size * size)
        sums = self.multiply_responses(to_moments, responses)

        def predict_responses(new: DesignBlock) -> np.ndarray:
            origins, coefficients, kernels = self._factor_weights(new)
            weights = np.repeat(kernels[:, :, None], size, axis=2)
            for group in group_by_origin(origins):
                shifts = basis.make_shift_matrices(bins.centroids - origins[group[0]])
                weights[group] *= np.tensordot(coefficients[group], shifts[:, :, :size], (1, 1))
            return weights.reshape(new.size, len(sums)) @ sums

        return predict_responses

    def compute_all_diagnostics(self) -> RowDiagnostics:
        solver, arrays, centroid_fits = self._solver, self.arrays, self._centroid_fits
        diagnostics = np.empty((3, arrays.n))

        def fill_batch(indices: np.ndarray) -> None:
            rows = slice(indices[0], indices[-1] + 1)
            bins, points, y = self._bins.row_bins[rows], arrays.points[rows], arrays.y[rows]
            fits = centroid_fits.take(bins)
            fitted, _, distance, damping = solver.evaluate_fits(fits, points)
            leverage = (1 + damping * distance) * arrays.weights[rows] / fits.total_weight
            residual = y - fitted
            held_out = residual / (1 - leverage)
            # e / (1 - h) fails where removing the row would damp the correction.
            refit = np.flatnonzero((leverage > 0.51) | (distance > fits.row_count))
            # A refit excludes the entire bin, so for a bin of several rows it is a last resort.
            refit = refit[(self._bins.counts[bins[refit]] == 1) | (leverage[refit] > 0.9)]
            if len(refit):
                fits = solver.fit_at(fits.centre[refit], bins[refit])
                predictions = solver.evaluate_fits(fits, points[refit])[0]
                held_out[refit] = y[refit] - predictions if self._bins.size > 1 else np.nan
            diagnostics[0, rows], diagnostics[1, rows] = residual, leverage
            diagnostics[2, rows] = held_out

        map_tasks(fill_batch, self._iter_batches(arrays.n))
        return RowDiagnostics(*diagnostics)

    def to_record(self) -> dict[str, Any]:
        return self.scaler.to_record() | {
            "degree": self._basis.degree,
            "sharpness": self._inverses,
            "bins": self._bins.tree and self._bins.tree.to_record(),
        }

    @classmethod
    def from_record(
        cls, record: Record, design: Design, layout: Layout, rows: ModelFrame | None
    ) -> Self:
        arrays, tree = TrainingArrays.from_record(record, rows, "Kernel"), None
        if record.has("bins"):
            tree = TreeArrays.from_record(record.get_record("bins"), arrays.scaler.width)
        record.check(tree.size < 2 * _MAX_BINS if tree else arrays.n <= MAX_EXACT_ROWS, "bins")
        basis = PolynomialBasis(arrays.scaler, Kernel(record.get("degree", int)).degree)
        moments = BinMoments(arrays, Bins(arrays.points, tree), basis)
        return cls(moments, bandwidths.read_inverses(record, arrays.scaler))
