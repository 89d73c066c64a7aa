"""Least squares as a `Smoother`."""

from dataclasses import dataclass

from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.linear.least_squares import LeastSquaresOperator, fit_least_squares
from hatmatrix.model.smoother import Smoother


@dataclass(frozen=True)
class Linear(Smoother):
    """Least squares: the fit is the `LinearFit` that `ols` gives."""

    streams = True

    def fit(self, rows: ModelFrame) -> LeastSquaresOperator:
        return fit_least_squares(rows)
