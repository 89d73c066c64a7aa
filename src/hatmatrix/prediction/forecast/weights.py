"""The weights that the forecast of the residual adds to those of the regression."""

from functools import partial

import numpy as np

from hatmatrix.data.source import Source
from hatmatrix.data.transformed import TransformedSource
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.errors import warn
from hatmatrix.formula.inputs import take_rows
from hatmatrix.model.operator import BlockFunction
from hatmatrix.prediction.forecast.autoregression import compute_residual_weights
from hatmatrix.prediction.forecast.forecaster import Forecaster
from hatmatrix.prediction.forecast.later_rows import MAX_STEPS, LaterRows
from hatmatrix.prediction.forecast.origins import encode_columns


class ForecastWeights:
    """A residual is a response less a weighted sum, so a forecast of it is a weighted sum too.

    The autoregression is held fixed. `source` holds the new rows with their iterated lags.
    """

    def __init__(self, forecaster: Forecaster, source: Source) -> None:
        self._forecaster, self._later = forecaster, LaterRows(forecaster, source)
        self.source = TransformedSource(source, self._later.compute_columns(False, False))
        self._is_active = bool(
            (self._later.horizons > 0).any() and forecaster.state.coefficients.any()
        )
        if self._is_active and forecaster.estimator.is_flexible:
            self._is_active = False
            warn(
                "the weights of rows later than the training data omit the forecast of the "
                "residual, because this smoother's held-out residuals have weights of their own."
            )

    def make_weight_function(self, rows: np.ndarray, matrix: DesignBlock) -> BlockFunction:
        """Return that of the new rows with these indices and this design matrix."""
        function = self._forecaster.operator.make_weight_function(matrix)
        if not self._is_active:
            return function
        forecaster, series, timeline = (
            self._forecaster,
            self._forecaster.series,
            self._forecaster.timeline,
        )
        units, horizons = self._later.units[rows], self._later.horizons[rows]
        is_later = (horizons > 0) & (units >= 0)
        parts = []
        for unit in np.unique(units[is_later]):
            queries = np.flatnonzero(is_later & (units == unit))
            steps = np.minimum(horizons[queries], MAX_STEPS).astype(np.intp)
            end = timeline.periods[unit] // timeline.stride
            recent, weights = compute_residual_weights(series, forecaster.state, unit, end, steps)
            if len(recent):
                columns = take_rows(series.source.values, recent)
                matrix, _ = encode_columns(forecaster.operator, columns, len(recent))
                fitted = forecaster.operator.make_weight_function(matrix)
                parts.append((queries, weights, series.source_rows[recent], fitted))
        return partial(_add_residual_weights, function, parts)


def _add_residual_weights(function: BlockFunction, parts: list[tuple], block: Block) -> np.ndarray:
    total = np.array(function(block))
    for queries, weights, recent_rows, fitted in parts:
        total[queries] += weights @ ((recent_rows[:, None] == block.row_indices) - fitted(block))
    return total
