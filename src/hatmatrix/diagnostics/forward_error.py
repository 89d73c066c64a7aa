"""The out-of-sample RMSE of a fit with a time column: later rows predicted from earlier ones."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from hatmatrix.diagnostics.cross_validation import Fold, plan_folds, sample_rows
from hatmatrix.errors import DataError, HatmatrixError, quote
from hatmatrix.formula.expressions import Evaluator
from hatmatrix.prediction.forecast.forecaster import Forecaster

_MAX_ROWS, _MAX_FLEXIBLE_ROWS = 100_000, 10_000


class ForwardError(NamedTuple):
    cv_rmse: float
    constant_cv_rmse: float
    cv_method: str


def estimate_forward_error(forecaster: Forecaster) -> ForwardError | None:
    """Score the regression on the folds of ``compare(time=)``. Return None if none can be fitted.

    The design is learned, and the smoother tuned, again in each fold.
    """
    frame, estimator = forecaster.operator.training.rows, forecaster.estimator
    inputs, design = frame.inputs, frame.design
    forecaster.verify_rows()
    rate = (_MAX_FLEXIBLE_ROWS if estimator.is_flexible else _MAX_ROWS) / inputs.source.size
    sample = sample_rows(frame, rate)
    try:
        plan = plan_folds(sample, None, forecaster.time)
    except DataError:
        return None
    weights = np.ones(sample.size)
    for name in filter(None, (inputs.weights, inputs.counts)):
        weights = weights * sample.get_numbers(name)
    evaluate = Evaluator(sample.values, design.states).evaluate_numeric
    response = evaluate(design.formula.response) - sum(map(evaluate, design.formula.offsets))
    totals = np.zeros(3)
    for split in plan.splits:
        with suppress(HatmatrixError):
            fold = Fold.from_split(frame, sample, split)
            residuals = fold.compute_residuals(estimator.fit(fold.training)[0])
            train, test = split.train, split.test[np.isfinite(residuals)]
            deviations = response[test] - np.average(response[train], weights=weights[train])
            columns = [np.ones(len(test)), residuals[np.isfinite(residuals)], deviations]
            totals += np.square(columns) @ weights[test]
    if not totals[0]:
        return None
    method = f"forward RMSE: later rows predicted from earlier ones, by {quote(forecaster.time)}"
    if rate < 1:
        method += f", on a sample of {sample.size:,} rows"
    return ForwardError(math.sqrt(totals[1] / totals[0]), math.sqrt(totals[2] / totals[0]), method)
