"""The models that a fit needs for flags and intervals, each fitted on first use."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.errors import DataError
from hatmatrix.model.operator import Operator
from hatmatrix.prediction.extrapolation import ExtrapolationDetector
from hatmatrix.prediction.intervals import ResidualBootstrap
from hatmatrix.prediction.residual_model.distribution import ResidualDistribution
from hatmatrix.prediction.residual_sample import ClusterResiduals, ResidualSampler, count_features
from hatmatrix.prediction.smearing import SmearingCalibration
from hatmatrix.prediction.term_means import compute_term_means
from hatmatrix.records import Record

if TYPE_CHECKING:
    from hatmatrix.prediction.forecast.forecaster import Forecaster

type MeanFunction = Callable[[DesignBlock], tuple[np.ndarray, np.ndarray | float]]
"""Maps working rows to the standard errors and df of the fitted mean."""
_NO_RESIDUALS = (
    "every training row has leverage 1, so the error variance is not estimable and there is no "
    "interval. Fit more rows, or fewer terms."
)


@dataclass(eq=False)
class Predictor:
    """`weights` names a column, and `sigma` and `residual_df` serve classical intervals.

    `cluster_holdout` is set if new rows come from new clusters, and `make_mean_error` if the fit
    has a covariance estimator, and `forecaster` if it has a time column.
    """

    operator: Operator
    n: int
    weights: str | None
    sigma: float
    residual_df: float
    cluster_holdout: ClusterResiduals | None = None
    make_mean_error: Callable[[], MeanFunction] | None = None
    has_sampling_weights: bool = False
    forecaster: Forecaster | None = None

    @cached_property
    def extrapolation_detector(self) -> ExtrapolationDetector:
        return ExtrapolationDetector.fit(self.operator)

    @property
    def residual_distribution(self) -> ResidualDistribution:
        if (distribution := self._residual_models[0]) is None:
            raise DataError(_NO_RESIDUALS)
        return distribution

    @property
    def smearing_calibration(self) -> SmearingCalibration | None:
        return self._residual_models[1]

    @cached_property
    def mean_error(self) -> MeanFunction | None:
        return self.make_mean_error and self.make_mean_error()

    @cached_property
    def bootstrap(self) -> ResidualBootstrap:
        if (
            sample := ResidualSampler(self.operator, self.n, self.cluster_holdout).draw_sample()
        ) is None:
            raise DataError(_NO_RESIDUALS)
        return ResidualBootstrap(self.operator, sample.residuals)

    @cached_property
    def _residual_models(self) -> tuple[ResidualDistribution | None, SmearingCalibration | None]:
        sampler = ResidualSampler(self.operator, self.n, self.cluster_holdout)
        if (sample := sampler.draw_sample()) is None:
            return None, None
        stratified = sampler.stratify_sample(sample, self.extrapolation_detector.level_sizes)
        distribution = ResidualDistribution.fit(sample, stratified)
        scale = 1.0 if self.weights is None else np.exp(-sample.features.numbers[-1] / 2)
        design = self.operator.design
        return distribution, SmearingCalibration.fit(design, distribution, sample, scale)

    @cached_property
    def term_means(self) -> np.ndarray:
        return compute_term_means(self.operator)

    def to_record(self) -> dict[str, Any]:
        # A model file of format 1 has none.
        has_means = "term_means" in vars(self) or (
            self.operator.has_rows and self.operator.list_terms()
        )
        distribution, calibration = self._residual_models
        return {
            "domain": self.extrapolation_detector.to_record(self.operator),
            "noise": distribution and distribution.to_record(),
            "smearing": calibration and calibration.to_record(),
            "term_means": self.term_means if has_means else None,
        }

    def restore(self, record: Record) -> None:
        """Read the models from a model file instead of fitting them."""
        domain, distribution, calibration = record.get_record("domain"), None, None
        self.extrapolation_detector = ExtrapolationDetector.from_record(domain, self.operator)
        if record.has("noise"):
            counts = count_features(self.operator.design, self.weights is not None)
            distribution = ResidualDistribution.from_record(record.get("noise", dict), *counts)
        if record.has("smearing"):
            calibration = SmearingCalibration.from_record(record.get_record("smearing"))
        self._residual_models = distribution, calibration
        if record.has("term_means"):
            shape = (len(self.operator.list_terms()) + 1,)
            self.term_means = record.get_floats("term_means", shape, finite=False)
