"""The base of `KNN` and `Kernel`: local weights that do not depend on the response."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.smoothers.in_memory import InMemoryOperator, TrainingArrays
from hatmatrix.smoothers.penalized.operator import UNDETECTED_DF

_MAX_MEAN_INTERVAL_DIMENSION = 4


class LocalOperator(InMemoryOperator):
    needs_rows = True
    mean_interval_refusal: str | None = None
    bias_inflation = 1.0
    """The multiple of the mean squared plug-in bias that is added at every point."""

    def __init__(self, arrays: TrainingArrays) -> None:
        super().__init__(arrays.frame.design, arrays.frame.layout, arrays.frame, arrays.scaler)
        self.attach_arrays(arrays)
        if arrays.frame.inputs.has_sampling_weights:
            self.mean_interval_refusal = "its variance formula does not hold under sampling_weights"
        if (count := len(self.scaler.numeric)) > _MAX_MEAN_INTERVAL_DIMENSION:
            self.mean_interval_refusal = (
                f"the formula has {count} numeric regressors, and with more than "
                f"{_MAX_MEAN_INTERVAL_DIMENSION} the bias of a local average cannot be estimated"
            )

    @abstractmethod
    def predict_points(self, points: np.ndarray) -> np.ndarray:
        """Predict the centred response at points in the scaler's coordinates."""

    @abstractmethod
    def with_response(self, arrays: TrainingArrays) -> LocalOperator:
        """Return the same weights, applied to ``arrays.y``."""

    def predict(self, new: DesignBlock) -> np.ndarray:
        return self.predict_points(self.scaler.transform(new)) + self.arrays.y_mean

    def estimate_mean_squared_error(self, new: DesignBlock, error_variance: Any) -> np.ndarray:
        bias, allowance = self._bias
        return (
            self.compute_unscaled_variance(new) * error_variance
            + bias.predict(new) ** 2
            + allowance
        )

    @cached_property
    def _bias(self) -> tuple[LocalOperator, float]:
        """The smoothed residuals, which estimate the bias, and an allowance for what they miss."""
        arrays = self.arrays
        residual, _, held_out = self.compute_all_diagnostics()
        bias = self.with_response(replace(arrays, y=residual, y_mean=0.0))
        squared_bias = np.mean(bias.predict_points(arrays.points[arrays.sample_rows(2_000)]) ** 2)
        variance = arrays.weights @ np.nan_to_num(held_out) ** 2 / arrays.n
        undetected = UNDETECTED_DF * len(self.scaler.regressors) ** 0.5 * variance / arrays.n
        return bias, self.bias_inflation * squared_bias + undetected
