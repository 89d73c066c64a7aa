"""What a model file without training rows still reveals about individual rows."""

from functools import partial

import numpy as np

from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.hc_weights import UNIT_LEVERAGE_THRESHOLD
from hatmatrix.engine.transform import IDENTITY
from hatmatrix.errors import ModelFileError, format_count, quote_list, warn
from hatmatrix.formula.design import unwrap_factor
from hatmatrix.inference.covariance.unit_leverage import find_affected_coefficients
from hatmatrix.linear.least_squares import LeastSquaresOperator, fit_least_squares
from hatmatrix.model.operator import Operator
from hatmatrix.prediction.predictor import Predictor
lazy from hatmatrix.linear.absorption.labels import list_rare_levels

_MIN_LEVEL_ROWS = 5


def check_not_identifying(operator: Operator) -> None:
    """Raise if a row has leverage 1, since the model file would reproduce its response."""
    design, models = operator.design, [operator]
    # Shrinkage can be inverted from the file, and GLS whitening spreads a row over its
    # neighbours, so ordinary least squares on the design must pass too.
    # A tree's file has no coefficients, and no leaf isolates a rare level below `min_leaf`.
    if not operator.is_step_function and getattr(operator, "transform", None) is not IDENTITY:
        models.insert(0, fit_least_squares(operator.training.rows))
    for model in models:
        count, affected = model.scan_blocks(
            partial(ReduceAccumulator, partial(_find_unit_leverage, model))
        )
        if count:
            terms = [term for term, span in design.term_columns.items() if affected[span].any()]
            terms += [factor.label for factor in design.formula.absorbed]
            terms = [term for term in terms if term != "Intercept"] or ["Intercept"]
            raise ModelFileError(
                f"the model file would reproduce the response of {format_count(int(count), 'row')} "
                f"with leverage 1, through {quote_list(terms)}. Merge rare levels or simplify the "
                "model. To save it regardless, pass allow_identifying=True (--allow-identifying)."
            )


def _find_unit_leverage(model: Operator, block: Block) -> tuple[int, np.ndarray]:
    """Return the number of unit-leverage rows, and a 0/1 mask of the columns that they affect."""
    rows = np.flatnonzero(model.compute_leverages(block) >= UNIT_LEVERAGE_THRESHOLD)
    affected = np.full(len(model.design.names), float(len(rows) > 0))
    if len(rows) and isinstance(model, LeastSquaresOperator):
        affected = np.nan_to_num(
            model.to_design_order(find_affected_coefficients(model, block.take(rows)))
        )
    return len(rows), affected


def warn_of_rare_levels(predictor: Predictor) -> None:
    design, sizes = predictor.operator.design, predictor.extrapolation_detector.level_sizes
    rare = [
        f"{unwrap_factor(variable).label}[{design.format_level(variable, level)}]"
        for variable in design.formula.variables
        if variable.text in sizes
        for level, rows in zip(design.levels[variable.text], sizes[variable.text][0], strict=True)
        if rows < _MIN_LEVEL_ROWS
    ]
    if isinstance(operator := predictor.operator, LeastSquaresOperator) and design.formula.absorbed:
        rare += list_rare_levels(operator, _MIN_LEVEL_ROWS)
    if rare:
        warn(
            f"the model file names levels with under {_MIN_LEVEL_ROWS} rows, and reveals much "
            f"about those rows: {quote_list(rare, 5)}. Merge them before you share it."
        )
