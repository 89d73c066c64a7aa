"""Predictions in the original units of the response, and their linearization."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hatmatrix.engine.block import Block
from hatmatrix.prediction.original_units import ResponseInverse
from hatmatrix.prediction.predictor import Predictor
from hatmatrix.prediction.residual_sample import build_features
from hatmatrix.prediction.smearing import Smearing


class Retransformation:
    """The mean of ``predict(original_units=True)``, for the rows of a training block."""

    def __init__(self, predictor: Predictor) -> None:
        self._design, self._is_weighted = predictor.operator.design, predictor.weights is not None
        self._inverse = ResponseInverse(self._design)
        self.is_smeared = not self._inverse.is_affine
        self._step = 1e-3 * predictor.sigma if self.is_smeared else 1.0
        # The residual model has jumps, which a narrower difference would turn into outliers.
        self.relative_step = 0.02 * self.is_smeared
        if self.is_smeared:
            self._distribution = predictor.residual_distribution
            self._calibration = predictor.smearing_calibration

    def apply(
        self,
        block: Block,
        columns: Mapping[str, Any],
        variables: Mapping[str, Any],
        prediction: np.ndarray,
        needs_gradient: bool = True,
    ) -> tuple[np.ndarray, Any]:
        """Return the mean, and its derivative with respect to `prediction`."""
        shifts = [0.0, self._step, -self._step][: 3 if needs_gradient else 1]
        if self.is_smeared:
            weights = block.weights if self._is_weighted else None
            features = build_features(self._design, columns, variables, prediction, weights)
            scale = 1.0 if weights is None else weights**-0.5
            smearing = Smearing(
                self._inverse, self._distribution, features, scale, self._calibration
            )
            means: Any = [smearing.compute_mean(shift) for shift in shifts]
        else:
            means = self._inverse.apply(prediction, np.array(shifts)[:, None])
        return means[0], (means[1] - means[2]) / (2 * self._step) if needs_gradient else None

    def compute_working_residuals(self, block: Block, residuals: np.ndarray) -> np.ndarray:
        """Return the residuals in original units, divided by the derivative of the mean."""
        response = block.response + (0.0 if block.offset is None else block.offset)
        variables = self._design.evaluate_variables(block.extras)
        mean, gradient = self.apply(block, block.extras, variables, response - residuals)
        observed = self._inverse.apply(response, np.zeros((1, 1)))[0]
        working = (observed - mean) / gradient
        return np.where(np.isfinite(working), working, residuals)
