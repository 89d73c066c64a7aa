"""Kernel ridge regression with a Gaussian kernel, of low rank when there are many rows."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg import lapack
lazy from scipy.spatial.distance import cdist

from hatmatrix.display.summary import format_number
from hatmatrix.engine.design_block import DesignBlock, iter_batch_indices
from hatmatrix.engine.layout import Layout
from hatmatrix.formula.design import Design
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.model.smoother import Smoother
from hatmatrix.records import Record
from hatmatrix.smoothers.in_memory import TrainingArrays
from hatmatrix.smoothers.local import bandwidths
from hatmatrix.smoothers.local.bins import Bins, partition_points
from hatmatrix.smoothers.penalized.feature_ridge import (
    FeatureModel,
    FeatureRidgeOperator,
    validate_alpha,
)

MAX_RANK = 5_000
_MAX_TUNING_RANK, _MAX_TUNING_ROWS = 160, 2_000


@dataclass(frozen=True)
class KernelRidge(Smoother):
    """Least squares plus `alpha` times the squared norm of the curve, in a Gaussian kernel's space.

    The intercept is not penalized, and weights are scaled to a mean of 1.

    Parameters
    ----------
    alpha : float, optional
    bandwidth : float, sequence or mapping, optional
        As for `Kernel`. By default both are tuned by REML.
    rank : int
        The fit is exact up to this many rows. Beyond, it uses at most this many centres.
    """

    alpha: float | None = None
    bandwidth: bandwidths.Bandwidth = field(default=None, hash=False)
    rank: int = 500

    def __post_init__(self) -> None:
        validate_alpha(self.alpha)
        self._validate_integer("rank", 1, MAX_RANK)
        object.__setattr__(self, "bandwidth", bandwidths.validate_bandwidth(self.bandwidth))

    def fit(self, rows: ModelFrame) -> KernelRidgeOperator:
        arrays = TrainingArrays.read_frame(rows, "KernelRidge")
        inverses = bandwidths.invert_bandwidth(self.bandwidth, arrays.scaler)
        # Set by benchmarks/studies/tuning_optimism.py.
        tuning_df = 0.6 * (bandwidths.count_searched_bandwidths(inverses) + (self.alpha is None))

        def fit_model(centres: np.ndarray, inverses: np.ndarray, sample: np.ndarray) -> Any:
            inverses = bandwidths.expand_to_coordinates(inverses, arrays.scaler)
            features = NystroemFeatures.from_centres(centres, inverses)
            return FeatureModel.fit_reml(features, arrays, sample, self.alpha)

        if np.isnan(inverses).any():
            centres = _select_centres(arrays.points, min(self.rank, _MAX_TUNING_RANK))
            sample, count = arrays.sample_rows(_MAX_TUNING_ROWS), len(inverses)
            grid = 4.1 * np.sqrt(count) / 2.0 ** np.arange(5 + 6 // count)
            inverses = bandwidths.select_bandwidths(
                inverses,
                arrays,
                lambda trial: np.array(fit_model(centres, trial, sample)[2:]),
                grid,
            )
        centres = _select_centres(arrays.points, self.rank)
        model, alpha, _ = fit_model(centres, inverses, np.arange(arrays.n))
        operator = KernelRidgeOperator(arrays, inverses, model, alpha, self.rank)
        operator.tuning_df = tuning_df
        return operator


class NystroemFeatures(NamedTuple):
    """Features whose inner products are the kernel, projected on its span at `centres`."""

    centres: np.ndarray
    inverses: np.ndarray
    whitener: np.ndarray

    @classmethod
    def from_centres(cls, centres: np.ndarray, inverses: np.ndarray) -> Self:
        """Drop the centres whose basis functions are combinations of the others."""
        kernel = _compute_kernel(centres, centres, inverses)
        lower, order, rank, _ = lapack.dpstrf(kernel, 1e-12, lower=1)
        inverse = lapack.dtrtri(np.tril(lower[:rank, :rank]), lower=1)[0]
        return cls(centres[order[:rank] - 1], inverses, inverse.T)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return _compute_kernel(points, self.centres, self.inverses) @ self.whitener


def _compute_kernel(points: np.ndarray, centres: np.ndarray, inverses: np.ndarray) -> np.ndarray:
    exponent = cdist(points * inverses, centres * inverses, "sqeuclidean")
    # Smaller kernel values would lead to subnormal arithmetic, which is slow.
    np.minimum(exponent, 300.0, out=exponent)
    return np.exp(np.multiply(exponent, -0.5, out=exponent), out=exponent)


def _select_centres(points: np.ndarray, rank: int) -> np.ndarray:
    return points if len(points) <= rank else Bins(points, partition_points(points, rank)).centroids


class KernelRidgeOperator(FeatureRidgeOperator):
    kind = "kernel ridge"
    # Its centres are training rows, or the means of a few.
    needs_rows = True
    mean_interval_refusal = None

    def __init__(
        self, arrays: TrainingArrays, inverses: np.ndarray, model: Any, alpha: float, rank: int
    ) -> None:
        super().__init__(arrays.frame.design, arrays.frame.layout, arrays.frame, arrays.scaler)
        self.attach_arrays(arrays).set_model(model)
        self._inverses, bandwidth = inverses, bandwidths.to_bandwidth(inverses, self.scaler)
        self.settings = KernelRidge(alpha, bandwidth, rank)
        details = f"alpha = {format_number(alpha, 3)}; {bandwidths.format_bandwidth(bandwidth)}"
        if arrays.n > rank:
            details += f"; {len(model.mean):,} centres"
        self.method = f"Kernel ridge regression ({details})"

    def estimate_mean_squared_error(self, new: DesignBlock, error_variance: Any) -> np.ndarray:
        # The data do not reduce the part of the prior variance that the centres do not span.
        points, unspanned = self.scaler.transform(new), np.empty(new.size)
        for rows in iter_batch_indices(new.size, 1, self.batch_rows):
            unspanned[rows] = 1 - (self.model.feature_map(points[rows]) ** 2).sum(axis=1)
        prior_variance = error_variance / (self.settings.alpha * self.arrays.weight_scale)
        total = super().estimate_mean_squared_error(new, error_variance)
        return total + unspanned.clip(0) * prior_variance

    def to_record(self) -> dict[str, Any]:
        return self.scaler.to_record() | {
            "alpha": self.settings.alpha,
            "rank": self.settings.rank,
            "sharpness": self._inverses,
            "centres": self.model.feature_map.centres,
            "whitener": self.model.feature_map.whitener,
            "readout": self.model.to_record(),
        }

    @classmethod
    def from_record(
        cls, record: Record, design: Design, layout: Layout, rows: ModelFrame | None
    ) -> Self:
        arrays = TrainingArrays.from_record(record, rows, "KernelRidge")
        inverses = bandwidths.read_inverses(record, arrays.scaler)
        centres = record.get_floats("centres", (None, arrays.scaler.width))
        record.check(0 < len(centres) <= MAX_RANK, "centres")
        whitener = record.get_floats("whitener", (len(centres), None))
        by_coordinate = bandwidths.expand_to_coordinates(inverses, arrays.scaler)
        features = NystroemFeatures(centres, by_coordinate, whitener)
        model = FeatureModel.from_record(record.get_record("readout"), features, whitener.shape[1])
        return cls(arrays, inverses, model, record.get("alpha", float), record.get("rank", int))
