"""An additive fit's prediction as a baseline plus one centred value for each term."""

from functools import partial
from typing import Any

import numpy as np

from hatmatrix.data.output_frames import make_table
from hatmatrix.data.transformed import TransformedSource
from hatmatrix.errors import OptionError
from hatmatrix.model.operator import Operator
from hatmatrix.prediction.new_rows import NewBlock, NewRows, open_new_source
from hatmatrix.prediction.predict import (
    FORECAST_COLUMNS,
    PredictionOptions,
    compute_predictions,
    derive_columns,
)
from hatmatrix.prediction.predictor import Predictor


def predict_terms(predictor: Predictor, new: Any) -> Any:
    """Return the frame of `Fit.predict_terms`."""
    operator, formula = predictor.operator, predictor.operator.design.formula
    if not (names := operator.list_terms()):
        raise OptionError(
            "predict_terms needs a fit that is a sum of terms: least squares, Ridge or Spline. "
            f"For {type(operator.settings).__name__}, use explain() or estimate_effects()."
        )
    names = ["baseline", *(name + " (term)" * (name == "baseline") for name in names[1:])]
    if formula.absorbed:
        names.append(" + ".join(factor.label for factor in formula.absorbed))
    if formula.offsets:
        names.append(" + ".join(offset.text for offset in formula.offsets))
    source = open_new_source(operator.design, new)
    options = PredictionOptions(None, 0.95, "local", (), False)
    if predictor.forecaster and (derived := derive_columns(predictor, source, options)).columns:
        source = TransformedSource(source, derived)
    decompose = partial(_decompose_block, operator, predictor.term_means, len(names))
    values = np.hstack(
        [np.empty((len(names), 0)), *NewRows(operator, source).map_blocks(decompose)]
    )
    columns, index = dict(zip(names, values, strict=True)), source.pandas_index
    if FORECAST_COLUMNS[0] in source.columns:
        predictions = compute_predictions(predictor, source, options)[0]["prediction"]
        columns["residual forecast"] = predictions - values.sum(axis=0)
    return make_table(columns, index is not None, index, nulls=True)


def _decompose_block(
    operator: Operator, means: np.ndarray, width: int, new: NewBlock
) -> np.ndarray:
    result, size = np.full((width, len(new.flags)), np.nan), new.matrix.size
    if not size:
        return result
    arrays, _ = operator.design.evaluate(new.columns, new.variables)
    raw, _, _ = operator.layout.with_row_count(size).assemble_block(size, arrays, None)
    values = operator.compute_term_values(raw) - means[:-1, None]
    values[0] = means[-1]
    extras = [] if new.offset is None else [new.offset]
    if operator.design.formula.absorbed:
        extras.insert(0, operator.predict(new.matrix) - values.sum(axis=0))
    result[:, new.usable] = np.vstack([values, *extras])
    return result
