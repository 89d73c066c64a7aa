"""The mean in original units: the inverse response, averaged over each row's error distribution."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

from hatmatrix.errors import OptionError
from hatmatrix.formula.design import Design
from hatmatrix.prediction.original_units import ResponseInverse
from hatmatrix.prediction.residual_model.additive import Features
from hatmatrix.prediction.residual_model.distribution import ResidualDistribution, ResidualSample
from hatmatrix.prediction.residual_model.moments import QUADRATURE_WEIGHTS
from hatmatrix.records import Record

_STEP = 0.05
# The mean lies between the lower and upper Riemann sums of the row's quantile function.
_TAIL = [0.001, 0.002, 0.005, 0.01, 0.05, 0.1, 0.25]
_PROBABILITIES = [*_TAIL, 0.5, *(1 - p for p in reversed(_TAIL))]
_WIDTHS = np.diff([0, *_PROBABILITIES[1:-1], 1])
# The variance of the smearing factor is estimated mostly from the few largest residuals.
_SMEARING_DF = 8


class SmearingCalibration(NamedTuple):
    """Corrects the mean of a response with a point mass at one end, such as ``log1p(hours)``.

    Its errors are no location-scale family. They are clipped to the response's `limits`, the point
    mass first. The mean's distance from that mass is then multiplied by `ratios`, given at `knots`.
    """

    limits: np.ndarray
    knots: np.ndarray
    ratios: np.ndarray

    @classmethod
    def fit(
        cls, design: Design, distribution: ResidualDistribution, sample: ResidualSample, scale: Any
    ) -> Self | None:
        response, masses = sample.response, sample.measure_boundary_masses()
        if response is None or not 0.1 <= masses.max() < 1 - 10 / len(response):
            return None
        try:
            inverse = ResponseInverse(design)
        except OptionError:
            return None
        if inverse.is_affine:
            return None
        limits = np.roll([response.min(), response.max()], masses.argmax())
        identity = cls(limits, np.zeros(1), np.ones(1))
        with np.errstate(all="ignore"):
            smearing = Smearing(inverse, distribution, sample.features, scale, identity)
            observed = np.abs(inverse.apply(response, np.zeros((1, 1)))[0] - smearing.origin)
        # Each bin has at least 100 rows off the point mass, unless there is only one.
        is_off = response != limits[0]
        count = min(max(is_off.sum() // 100, 1), 6)
        edges = np.quantile(smearing.distance[is_off], np.arange(1, count) / count)
        bins = np.unique_inverse((edges * (1 + 1e-9)).searchsorted(smearing.distance))[1]
        sizes, fitted, actual = (np.bincount(bins, x) for x in (None, smearing.distance, observed))
        return cls(limits, fitted / sizes, actual / fitted) if (fitted > 0).all() else None

    def to_record(self) -> dict[str, Any]:
        return {"limits": self.limits, "knots": self.knots, "ratios": self.ratios}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        knots = record.get_floats("knots", (None,))
        if not len(knots):
            raise ValueError("the smearing calibration has no knots")
        return cls(
            record.get_floats("limits", (2,)), knots, record.get_floats("ratios", knots.shape)
        )


class Smearing:
    """Duan's retransformation for some rows. `scale` is 1 / sqrt(weight)."""

    def __init__(
        self,
        inverse: ResponseInverse,
        distribution: ResidualDistribution,
        features: Features,
        scale: np.ndarray | float,
        calibration: SmearingCalibration | None,
    ) -> None:
        self._inverse, self._prediction = inverse, features.numbers[0]
        nodes, self._log_sd_variance = distribution.compute_smearing_nodes(features)
        self._nodes, self._sample_size = nodes * scale, float(distribution.sample_size)
        self._quantiles = distribution.compute_quantiles(features, _PROBABILITIES) * scale
        self.origin, self._ratio, self._is_calibrated = 0.0, np.ones(1), calibration is not None
        if calibration is not None:
            # The end without the point mass does not limit an extrapolation.
            low, high = np.sort(calibration.limits)[:, None] - self._prediction
            if calibration.limits[0] < calibration.limits[1]:
                self._nodes = self._nodes.clip(low, np.maximum(high, 0))
            else:
                self._nodes = self._nodes.clip(np.minimum(low, 0), high)
            self.origin = inverse.apply(calibration.limits[:1], np.zeros((1, 1))).item()
            self.distance = np.abs(self._integrate_inverse(self._nodes)[0] - self.origin)
            self._ratio = np.interp(self.distance, calibration.knots, calibration.ratios)
            self._sample_size /= len(calibration.knots)

    def compute_mean(self, shift: np.ndarray | float = 0.0) -> np.ndarray:
        """Return the mean if the prediction were higher by `shift`, within the row's quantiles."""
        quantiles = np.sort(self._inverse.apply(self._prediction, self._quantiles + shift), axis=0)
        sums = np.array([_WIDTHS @ quantiles[:-1], _WIDTHS @ quantiles[1:]])
        # Beside a point mass the quantiles are too coarse for that, and the mean is calibrated.
        limits = np.where(np.isfinite(sums) & (not self._is_calibrated), sums, quantiles[[0, -1]])
        mean = self._integrate_inverse(self._nodes + shift)[0]
        return np.clip(self.origin + (mean - self.origin) * self._ratio, *limits)

    def compute_bounds(
        self, offsets: np.ndarray, probabilities: Sequence[float], row_count: int
    ) -> list[np.ndarray]:
        """Map the `offsets` of a mean interval back, adding the variance of the smearing factor.

        The delta method expresses that variance as one of the prediction.
        """
        deviations = self._nodes - QUADRATURE_WEIGHTS @ self._nodes
        variance = QUADRATURE_WEIGHTS @ deviations**2
        step = _STEP * np.sqrt(variance)
        mean, value_variance = self._integrate_inverse(self._nodes)
        changes = step, -step, _STEP * deviations
        above, below, stretched = (self._integrate_inverse(self._nodes + x)[0] for x in changes)
        slope = (above - below) / (2 * step)
        # The error variance over row_count is in the interval of the prediction already.
        pooled = np.maximum(value_variance / slope**2 / self._sample_size - variance / row_count, 0)
        local = ((stretched - mean) / _STEP / slope) ** 2 * self._log_sd_variance
        extra = np.nan_to_num(pooled + local, posinf=0.0)
        scores = scipy.special.stdtrit(_SMEARING_DF, probabilities)
        return [
            self.compute_mean(np.sign(score) * np.sqrt(offset**2 + score**2 * extra))
            for offset, score in zip(offsets, scores, strict=True)
        ]

    def _integrate_inverse(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and variance of the inverse, over the nodes where it is finite."""
        values = self._inverse.apply(self._prediction, nodes)
        is_finite = np.isfinite(values)
        values[~is_finite] = 0.0
        total = QUADRATURE_WEIGHTS @ is_finite
        mean = QUADRATURE_WEIGHTS @ values / total
        return mean, QUADRATURE_WEIGHTS @ (is_finite * (values - mean) ** 2) / total
