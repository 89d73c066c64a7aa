"""The model as it would have been fitted at earlier times, from the rows known then."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from hatmatrix.data.columns import Values
from hatmatrix.engine.accumulators import ListAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.design import Design, get_min_count
from hatmatrix.formula.design_builder import relearn_design
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.formula.transforms import TRANSFORMS
from hatmatrix.model.operator import Operator
from hatmatrix.prediction.forecast.series import Series

type Columns = Mapping[str, Values]
_MAX_CUMULATIVE_WIDTH = 100
# In orthonormal coordinates. A row that needs a direction with no data gets a huge leverage.
_RIDGE, _MAX_LEVERAGE = 1e-11, 1e4


class Estimator(NamedTuple):
    """How a fit was made.

    Attributes
    ----------
    fit : callable
        Tunes and fits a model frame. Returns the operator, and any AR(1) error correlation.
    is_ordinary : bool
        Whether it is plain least squares, whose leverage is part of the forecast variance.
    is_flexible : bool
        Whether its in-sample residuals may be far smaller than held-out ones.
    """

    fit: Callable[[ModelFrame], tuple[Operator, float | None]]
    is_ordinary: bool
    is_flexible: bool


class OriginModels(Protocol):
    """A model for each of `origins`, with `residuals` of shape (origins, rows) up to there."""

    origins: np.ndarray
    residuals: np.ndarray
    rho: np.ndarray | None

    def predict(self, columns: Columns, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Predict `size` rows, which cycle through the origins. Also return their leverages."""


def encode_columns(
    operator: Operator, columns: Columns, size: int
) -> tuple[DesignBlock, np.ndarray | float]:
    """Return the rows, and their offset, which is NaN if a row cannot be predicted."""
    arrays, offset = operator.design.evaluate(columns)
    matrix, is_usable = operator.encode_rows(
        operator.layout.with_row_count(size), arrays, size, columns
    )
    constant = 0.0 if offset is None else offset
    return matrix, constant if is_usable is None else np.where(is_usable, constant, np.nan)


def predict_columns(
    operator: Operator, columns: Columns, size: int, with_leverage: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return predictions, with NaN for unpredictable rows, and leverages or zeros."""
    matrix, offset = encode_columns(operator, columns, size)
    rows: Any = slice(None)
    if np.ndim(offset):
        matrix = matrix.take(rows := np.flatnonzero(np.isfinite(offset)))
    predictions, leverages = np.zeros((2, size))
    if matrix.size:
        predictions[rows] = operator.predict(matrix)
        if with_leverage:
            leverages[rows] = operator.compute_unscaled_variance(matrix)
    return predictions + offset, leverages


def compute_residuals(
    operator: Operator, series: Series, training_rows: np.ndarray | None
) -> np.ndarray:
    """Return residuals, held out if the index of each row in the training data is given."""
    residuals = np.full(len(series.units), np.nan)
    if training_rows is not None:
        held_out = np.full(operator.training.source.size, np.nan)
        factory = partial(ListAccumulator, partial(_get_held_out_residuals, operator))
        for rows, values in operator.scan_blocks(factory):
            held_out[rows] = values
        residuals = held_out[training_rows]
    if (is_missing := np.isnan(residuals)).any():
        fitted, _ = predict_columns(operator, series.source.values, len(residuals))
        residuals = np.where(is_missing, series.response - fitted, residuals)
    return np.where(np.isfinite(residuals), residuals, 0.0)


def _get_held_out_residuals(operator: Operator, block: Block) -> tuple[np.ndarray, np.ndarray]:
    return block.row_indices, operator.compute_row_diagnostics(block).held_out_residual


class RefittedModels:
    """Learns the design, tunes and fits at each origin. An origin where that fails is omitted."""

    def __init__(
        self, frame: ModelFrame, estimator: Estimator, series: Series, origins: np.ndarray
    ) -> None:
        self._has_leverage = estimator.is_ordinary
        self._operators: list[Operator] = []
        self.residuals = np.zeros((len(origins), len(series.units)))
        kept, correlations = [], []
        for index, origin in enumerate(origins):
            known = series.take(rows := np.flatnonzero(series.periods <= origin))
            with suppress(HatmatrixError):
                operator, rho = estimator.fit(relearn_design(frame, known.source))
                indices = np.arange(len(rows)) if estimator.is_flexible else None
                self.residuals[index, rows] = compute_residuals(operator, known, indices)
                self._operators.append(operator)
                kept.append(index)
                correlations.append(rho)
        self.origins, self.residuals = origins[kept], self.residuals[kept]
        self.rho = None if None in correlations else np.array(correlations)

    def predict(self, columns: Columns, size: int) -> tuple[np.ndarray, np.ndarray]:
        results, count = np.empty((2, size)), len(self._operators)
        for index, operator in enumerate(self._operators):
            rows = np.arange(index, size, count)
            own = {name: values.take(rows, 0) for name, values in columns.items()}
            results[:, rows] = predict_columns(operator, own, len(rows), self._has_leverage)
        return results[0], results[1]


class CumulativeModels:
    """Least squares at every origin, from cumulative sums of cross-products."""

    rho: np.ndarray | None = None

    def __init__(self, operator: Any, series: Series, origins: np.ndarray) -> None:
        self._operator, self.origins = operator, origins
        matrix, offset = encode_columns(operator, series.source.values, len(series.units))
        residuals = series.response - operator.predict(matrix) - offset
        basis = matrix.multiply(operator.solution.whitener.T)
        order = series.periods.argsort(kind="stable")
        scaled = (np.vstack([basis, residuals]) * np.sqrt(series.weights * series.counts)).T[order]
        stops = series.periods[order].searchsorted(origins, "right").tolist()
        parts = (scaled[start:stop] for start, stop in zip([0, *stops], stops, strict=False))
        products = np.cumsum([part.T @ part for part in parts], axis=0)
        self._inverses = np.linalg.inv(products[:, :-1, :-1] + _RIDGE * np.eye(len(basis)))
        # Each origin's coefficients less the full fit's, which keeps their rounding error small.
        self._changes = np.matvec(self._inverses, products[:, :-1, -1])
        self.residuals = residuals - self._changes @ basis
        self._max_leverage = _MAX_LEVERAGE / series.weights.mean()

    def predict(self, columns: Columns, size: int) -> tuple[np.ndarray, np.ndarray]:
        operator = self._operator
        matrix, offset = encode_columns(operator, columns, size)
        basis = matrix.multiply(operator.solution.whitener.T).T
        basis = basis.reshape(-1, *self._changes.shape).swapaxes(0, 1)
        leverages = np.vecdot(basis @ self._inverses, basis).T.ravel()
        predictions = operator.predict(matrix) + np.matvec(basis, self._changes).T.ravel() + offset
        return np.where(leverages < self._max_leverage, predictions, np.nan), leverages


def has_fixed_column_space(design: Design) -> bool:
    """Return whether the design spans the same space whichever rows it is learned from."""
    formula, states = design.formula, design.states
    if not 0 < len(design.names) <= _MAX_CUMULATIVE_WIDTH or states.imputation.incomplete:
        return False
    if design.levels and any(map(get_min_count, formula.variables)):
        return False
    for term in (*formula.terms, *((offset,) for offset in formula.offsets)) if states else ():
        stateful = [n for v in term for n in v.iter_nodes() if n.is_call_to(*TRANSFORMS)]
        is_affine = formula.intercept and term[0].is_call_to("center", "scale", "poly")
        if stateful and not (is_affine and stateful == [*term] == [term[0]]):
            return False
    return True
