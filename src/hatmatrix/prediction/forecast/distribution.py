"""The predictive distribution of the rows of a block that are later than the training data."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

from hatmatrix.formula.design import Design
from hatmatrix.prediction.forecast.later_rows import (
    CORRECTION,
    DF,
    HORIZON,
    IS_UNCALIBRATED,
    SCALE,
)
from hatmatrix.prediction.intervals import compute_t_quantiles
from hatmatrix.prediction.new_rows import UNCALIBRATED, NewBlock
from hatmatrix.prediction.original_units import ResponseInverse
from hatmatrix.prediction.predictor import Predictor
from hatmatrix.prediction.residual_model.distribution import ResidualDistribution
from hatmatrix.prediction.residual_sample import build_features

_NODE_COUNT = 64


class BlockForecaster(NamedTuple):
    """With `distribution`, the variance follows the regressors, relative to `mean_square`."""

    design: Design
    has_leverage: bool
    distribution: ResidualDistribution | None
    mean_square: float

    @classmethod
    def from_predictor(cls, predictor: Predictor, with_scale: bool) -> Self:
        forecaster = predictor.forecaster
        assert forecaster is not None
        # With no residual df, `residual_distribution` raises the error that explains it.
        is_local = with_scale and (forecaster.is_cross_section or np.isnan(predictor.residual_df))
        distribution = predictor.residual_distribution if is_local else None
        has_leverage = forecaster.estimator.is_ordinary
        return cls(predictor.operator.design, has_leverage, distribution, forecaster.mean_square)

    def overwrite_later_rows(
        self,
        values: list[np.ndarray],
        new: NewBlock,
        mean: np.ndarray,
        leverage: Any,
        probabilities: Sequence[float],
        inverse: ResponseInverse | None,
    ) -> list[np.ndarray]:
        """Return `values`, the mean and each quantile, with forecasts in the later rows."""
        columns: Any = new.columns
        variance: Any = 1.0 if new.weights is None else 1 / new.weights
        if self.distribution is not None:
            features = build_features(self.design, columns, new.variables, mean, new.weights)
            local = self.distribution.compute_expectation(features, np.square)
            variance = variance * local / self.mean_square
        scale = columns[SCALE] * np.sqrt(variance + (leverage if self.has_leverage else 0.0))
        centre, offsets = mean + columns[CORRECTION], np.zeros((1 + len(probabilities), len(mean)))
        if probabilities:
            offsets[1:] = compute_t_quantiles(scale, np.maximum(columns[DF], 1), probabilities)
            flags = new.flags[new.usable]
            new.flags[new.usable] = np.where(columns[IS_UNCALIBRATED], UNCALIBRATED, flags)
        with np.errstate(over="ignore"):
            forecasts = centre + offsets if inverse is None else inverse.apply(centre, offsets)
            if inverse is not None and not inverse.is_affine:
                # Student's t has no exponential moment, so the mean is taken under a normal law.
                forecasts[0] = inverse.apply(centre, _get_normal_nodes() * scale).mean(axis=0)
        return list(np.where(columns[HORIZON] > 0, forecasts, values if values else np.nan))


@cache
def _get_normal_nodes() -> np.ndarray:
    nodes = scipy.special.ndtri((np.arange(_NODE_COUNT) + 0.5) / _NODE_COUNT)
    return np.asarray(nodes / nodes.std())[:, None]
