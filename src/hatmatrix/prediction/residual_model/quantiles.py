"""Conditional quantiles: a location and two scales, calibrated on held-out folds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from hatmatrix.prediction.residual_model.additive import AdditiveModel, Features
from hatmatrix.prediction.residual_model.backfitting import (
    MIN_ROWS,
    AdditiveFit,
    FoldData,
    Summands,
    TrainingResiduals,
    combine_fits,
    fit_location_scale,
)

# The probabilities at which the calibration is stored, as normal scores.
NORMAL_SCORES = np.linspace(-4, 4, 161)
_TAIL = 0.05
_RAMP = 0.5
# The average of the folds' fits is more accurate than each, so pure held-out scores overcover
# (92% for 90% at 200 rows). Each fold's fit is moved this far towards the average.
_BLEND = 0.2


class QuantileModel(NamedTuple):
    """`scores` are quantiles of the deviation from the location, over the scale on its side."""

    model: AdditiveModel
    scores: np.ndarray

    @classmethod
    def fit(cls, data: TrainingResiduals, features: Features) -> QuantileModel:
        """Fit without each fold in turn, score the fold, and average the fits."""
        terms, residuals, inflation, _ = data
        if len(residuals) < MIN_ROWS:
            return cls(combine_fits(terms, []), _calibrate_scores(residuals * inflation))
        folds = _assign_folds(data)
        count = folds.max() + 1
        fits = [_fit_components(FoldData(data, np.flatnonzero(folds != k))) for k in range(count)]
        scores = np.empty(len(residuals))
        for fold in range(count):
            held_out = np.flatnonzero(folds == fold)
            weights = _BLEND / count + (1 - _BLEND) * (np.arange(count) == fold)
            model = combine_fits(terms, zip(weights, fits, strict=True))
            location, low, high = model.evaluate(features, held_out)
            deviations = (residuals[held_out] - location) * inflation[held_out]
            scores[held_out] = deviations / np.where(deviations < 0, low, high)
        average = combine_fits(terms, [(1 / count, fit) for fit in fits])
        return cls(average, _calibrate_scores(scores))

    def bound_moments(self, features: Features) -> tuple[np.ndarray, ...]:
        """Return the minimum and maximum mean, and maximum SD, that fit each row's quantiles."""
        location, low, high = self.model.evaluate(features)
        weights = np.exp(-(NORMAL_SCORES**2) / 2)
        sides = np.array([np.minimum(self.scores, 0), np.maximum(self.scores, 0)])
        first, second = (part @ weights / weights.sum() for part in (sides, sides**2))
        variance = np.maximum(second[0] * low**2 + second[1] * high**2, 1e-24)
        return (
            location + 1.5 * first[0] * low,
            location + 1.5 * first[1] * high,
            2 * np.sqrt(variance),
        )

    def compute_quantiles(
        self, features: Features, probabilities: Sequence[float], factor: np.ndarray | None
    ) -> np.ndarray:
        location, low, high = self.model.evaluate(features)
        out = np.empty((len(probabilities), len(location)))
        scores = np.interp(scipy.special.ndtri(probabilities), NORMAL_SCORES, self.scores)
        for quantile, score in zip(out, scores, strict=True):
            np.multiply(low if score < 0 else high, score, out=quantile)
        if factor is not None:
            out *= factor
        out += location
        return out


def _calibrate_scores(scores: np.ndarray) -> np.ndarray:
    """Return the quantiles at `NORMAL_SCORES`, taking rank r of n as probability r / (n + 1)."""
    n, probabilities = len(scores), scipy.special.ndtr(NORMAL_SCORES)
    quantiles = np.interp(probabilities * (n + 1), np.arange(1, n + 1), np.sort(scores))
    # Extrapolate beyond the extreme scores with the tails of Student's t.
    df = np.clip(n - 2, 1, 5)
    last = scipy.special.stdtrit(df, max(n / (n + 1), 0.6))
    quantiles *= np.maximum(np.abs(scipy.special.stdtrit(df, probabilities)) / last, 1)
    # If most residuals are tied, both bounds could otherwise fall on one side of the tie.
    quantiles = np.where(probabilities < 0.15, np.minimum(quantiles, 0), quantiles)
    quantiles = np.where(probabilities > 0.85, np.maximum(quantiles, 0), quantiles)
    return np.sort(quantiles)


def _assign_folds(data: TrainingResiduals) -> np.ndarray:
    """Assign rows or clusters to folds by residual rank, so that row order is irrelevant."""
    terms, residuals, _, clusters = data
    # Residuals that differ only by rounding are ordered by the features.
    tie_breaker = sum(term.cells * (1e-8 * np.sqrt(j + np.pi)) for j, term in enumerate(terms[:30]))
    key, members = residuals + tie_breaker, np.arange(len(residuals))
    if clusters is not None:
        key, members = np.bincount(clusters, np.abs(residuals) + tie_breaker), clusters
    folds = np.empty(len(key), int)
    folds[key.argsort()] = np.arange(len(key)) % (5 if len(residuals) < 5_000 else 2)
    return folds[members]


def _fit_components(sample: FoldData) -> Summands:
    """Return the location, and the log distances from it to the 5% and 95% quantiles.

    Both tails share a robust scale, and each has its own correction to it.
    """
    location, log_scale = fit_location_scale(sample, cap=2.0, floor=1e-3)
    standardized = sample.compute_deviations(location.values) * np.exp(-log_scale.values)
    return [
        [location],
        *([log_scale, _fit_tail(sample, distances)] for distances in (-standardized, standardized)),
    ]


def _fit_tail(sample: FoldData, distances: np.ndarray) -> AdditiveFit:
    """Minimize the quantile loss, smoothed over a relative width of `_RAMP`."""

    def compute_score(log_bound: np.ndarray) -> tuple[np.ndarray, float]:
        ramp = (distances * np.exp(-log_bound) - 1) / _RAMP + 0.5
        exceedance = ramp.clip(0, 1)
        density = np.count_nonzero(exceedance == ramp) / len(ramp) / _RAMP
        return exceedance - _TAIL, max(density, 0.15)

    rank = int((1 - _TAIL) * len(distances))
    start = max(np.partition(distances, rank)[rank], 0.05)
    return AdditiveFit(sample, np.log(start), max_step=0.7).fit(compute_score)
