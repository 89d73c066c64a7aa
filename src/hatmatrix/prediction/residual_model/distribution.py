"""Any quantile or expectation of the residual, given the features."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.engine.threads import limit_blas_threads
from hatmatrix.errors import warn
from hatmatrix.prediction.residual_model.additive import AdditiveModel, Features, validate_floats
from hatmatrix.prediction.residual_model.backfitting import MIN_ROWS, TrainingResiduals
from hatmatrix.prediction.residual_model.moments import QUADRATURE_WEIGHTS, MomentModel
from hatmatrix.prediction.residual_model.quantiles import NORMAL_SCORES, QuantileModel
from hatmatrix.prediction.residual_model.subgroups import Subgroups, SubgroupSample, add_corrections
from hatmatrix.prediction.residual_model.terms import build_terms


class ResidualSample(NamedTuple):
    """Residuals scaled to weight 1: e / √(1 - h) if `leverage` is set, and else held out.

    Rows of one cluster share a fold. A row is sampled at any rate above its entry in `keys`.
    """

    features: Features
    residuals: np.ndarray
    clusters: np.ndarray | None = None
    leverage: np.ndarray | None = None
    response: np.ndarray | None = None
    keys: np.ndarray | None = None

    def split_residuals(self, scale: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the raw residuals over `scale`, and their factors 1 / sqrt(1 - leverage)."""
        leverage = np.zeros(len(self.residuals)) if self.leverage is None else self.leverage
        deflation = np.sqrt(np.maximum(1 - leverage, 1e-8))
        return self.residuals * deflation / (scale or 1), 1 / deflation

    def measure_boundary_masses(self) -> np.ndarray:
        """Return the fractions of the rows at the minimum and maximum response, if 5 rows are."""
        if (y := self.response) is None:
            return np.zeros(2)
        tolerance = 1e-9 * np.ptp(y)
        counts = np.array([np.sum(y <= y.min() + tolerance), np.sum(y >= y.max() - tolerance)])
        return counts * ((counts >= 5) | (counts.sum() == len(y))) / len(y)


class StratifiedSample(NamedTuple):
    """The uniform sample at `rate`, and more rows of each small subgroup."""

    sample: ResidualSample
    rate: float
    subgroups: Sequence[Subgroups]


@dataclass(frozen=True, eq=False)
class ResidualDistribution:
    """The quantile and moment models, both of the residuals divided by `scale`."""

    sample_size: int
    scale: float
    quantile_model: QuantileModel
    fit_moments: Callable[[], MomentModel]

    @classmethod
    def fit(
        cls, sample: ResidualSample, stratified: StratifiedSample | None = None
    ) -> ResidualDistribution:
        """Fit the additive model to a uniform `sample`, and correct it in subgroups."""
        features, magnitudes = sample.features, np.abs(sample.residuals)
        scale = float(max(np.quantile(magnitudes, 0.7), 1e-3 * magnitudes.mean()))
        clusters = _encode_clusters(features, sample.clusters)
        masses = sample.measure_boundary_masses()
        has_point_mass = (masses >= 1 / 3) | (masses.sum() > 1 - 1e-9)
        with limit_blas_threads():
            terms = build_terms(features, scale) if len(magnitudes) >= MIN_ROWS else []
            data = TrainingResiduals(terms, *sample.split_residuals(scale), clusters)
            model, scores = QuantileModel.fit(data, features)
            rows = None
            if stratified is not None and len(magnitudes) >= MIN_ROWS:
                extended, rate, subgroups = stratified
                assert extended.keys is not None
                ids = (
                    None
                    if clusters is None
                    else np.unique_inverse(np.asarray(extended.clusters))[1]
                )
                residuals, is_uniform = extended.split_residuals(scale), extended.keys < rate
                rows = SubgroupSample(extended.features, *residuals, ids, is_uniform, subgroups)
                model = add_corrections(
                    model, rows, for_moments=False, can_narrow=not has_point_mass.any()
                )
            fit_moments = partial(MomentModel.fit, data, rows)
            if stratified is not None and stratified.rate < 1:
                # The stratified sample is too large to retain until the moments are requested.
                fit_moments = partial(MomentModel, *fit_moments())
        # A bound calibrated exactly onto a point mass would cover all of it or none.
        scores *= np.where(scores < 0, *np.where(has_point_mass, 1.25, 1.0))
        return cls(len(magnitudes), scale, QuantileModel(model, scores), fit_moments)

    @cached_property
    def moments(self) -> MomentModel:
        with limit_blas_threads():
            return self.fit_moments()

    def compute_quantiles(
        self, features: Features, probabilities: Sequence[float], factor: np.ndarray | None = None
    ) -> np.ndarray:
        """Return shape (probabilities, m). `factor` scales the deviations from the location."""
        quantiles = self.quantile_model.compute_quantiles(features, probabilities, factor)
        quantiles *= self.scale
        return quantiles

    def warn_of_short_tails(self, probabilities: Sequence[float]) -> None:
        """Warn if a quantile lies beyond the most extreme residual."""
        tail = min(min(p, 1 - p) for p in probabilities)
        if self.sample_size < (required := math.ceil(1 / max(tail, 1e-18) - 1 - 1e-6)):
            warn(
                f"a tail probability of {100 * tail:.3g}% requires {required:,} rows, and the fit "
                f"has {self.sample_size:,} residuals, so the bounds are extrapolated."
            )

    def compute_expectation(
        self, features: Features, function: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Return the expectation of a function of the error, at each row."""
        mean, sd, _ = self.moments.model.evaluate(features)
        return QUADRATURE_WEIGHTS @ function(self.moments.compute_nodes(mean, sd) * self.scale)

    def compute_smearing_nodes(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's quadrature nodes, and the sampling variance of its log SD.

        One outlier can dominate the fitted moments at the end of a feature's range, so they are
        kept near those that the row's quantiles imply.
        """
        mean, sd, exp_variance = self.moments.model.evaluate(features)
        min_mean, max_mean, max_sd = self.quantile_model.bound_moments(features)
        nodes = self.moments.compute_nodes(mean.clip(min_mean, max_mean), np.minimum(sd, max_sd))
        return nodes * self.scale, np.maximum(np.log(exp_variance), 0)

    def to_record(self) -> dict[str, Any]:
        return {
            "rows": self.sample_size,
            "unit": self.scale,
            "envelope": self.quantile_model.model.to_record(),
            "scores": self.quantile_model.scores.tolist(),
            "moments": self.moments.model.to_record(),
            "nodes": self.moments.nodes.tolist(),
            "limits": self.moments.limits.tolist(),
        }

    @classmethod
    def from_record(cls, record: dict, numbers: int, levels: Sequence[int]) -> ResidualDistribution:
        """Read an untrusted record, or raise ValueError."""
        try:
            rows, scale = record["rows"], float(validate_floats(record["unit"], ()))
            quantile_model = QuantileModel(
                AdditiveModel.from_record(record["envelope"], numbers, levels),
                validate_floats(record["scores"], NORMAL_SCORES.shape),
            )
            moments = partial(
                MomentModel,
                AdditiveModel.from_record(record["moments"], numbers, levels),
                validate_floats(record["nodes"], QUADRATURE_WEIGHTS.shape),
                validate_floats(record["limits"], (2,)),
            )
        except (KeyError, IndexError, TypeError, OverflowError) as error:
            raise ValueError("the residual model is malformed") from error
        if type(rows) is not int or not 1 <= rows < 2**63 or scale < 0:
            raise ValueError("the residual model has an invalid 'rows' or 'unit'")
        if (quantile_model.scores[1:] < quantile_model.scores[:-1]).any():
            raise ValueError("the residual model's 'scores' are not sorted")
        if "corrections" not in record["moments"]:
            # Format 1 has no sampling variances: assume 4 df for a curve, and equal level sizes.
            for _, knots, values in moments.args[0].effects:
                values[2] = values[1].any() * (values.shape[1] if knots is None else 4) / (2 * rows)
        return cls(rows, scale, quantile_model, moments)


def _encode_clusters(features: Features, clusters: np.ndarray | None) -> np.ndarray | None:
    """Return cluster codes, or None if a factor determines them, so no cluster can be new."""
    if clusters is None:
        return None
    ids = np.unique(clusters, return_inverse=True)[1]
    for codes, size in zip(features.codes, features.levels, strict=True):
        cluster_by_level = np.zeros(size, int)
        cluster_by_level[codes] = ids
        if (cluster_by_level[codes] == ids).all():
            return None
    return ids if ids.any() else None
