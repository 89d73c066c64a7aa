"""The best linear predictor of one variable from others, given only means and covariances."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any, Self

import numpy as np

from hatmatrix.data.opening import open_source
from hatmatrix.data.readers import File
from hatmatrix.data.source import ChunkingOptions
from hatmatrix.display.summary import Summary, format_number
from hatmatrix.engine.accumulators import ListAccumulator
from hatmatrix.errors import OptionError, format_count, quote_list, validate_keywords, warn
from hatmatrix.theory.columns import as_numbers, require_numbers
from hatmatrix.theory.result import Columns, Result, format_table
from hatmatrix.theory.validation import align_moments, as_float_array, get_labels
from hatmatrix.theory.whitening import SequentialResiduals, whiten


@dataclass(frozen=True, eq=False, repr=False)
class BestLinearPredictor(Result):
    """E[Y] + slopes · (x − E[X]). Print it for a summary.

    Attributes
    ----------
    names : tuple of str
        Of the regressors and, last, the response.
    """

    names: tuple[str, ...]
    _mean: np.ndarray
    _cov: np.ndarray
    _residuals: SequentialResiduals
    _pandas: bool = False

    @classmethod
    def _from_moments(
        cls, names: tuple[str, ...], mean: np.ndarray, cov: np.ndarray, pandas: bool
    ) -> Self:
        # numpy.cov gives a constant column a variance at the rounding level of its mean.
        is_nonconstant = np.sqrt(cov.diagonal()) > 10 * np.finfo(float).eps * np.abs(mean)
        cov = cov * np.outer(is_nonconstant, is_nonconstant)
        return cls(names, mean, cov, SequentialResiduals.from_covariance(cov), pandas)

    @property
    def slopes(self) -> np.ndarray:
        """One for each regressor: 0 for one that is `aliased`."""
        return 0.0 - self._residuals.directions[:-1, -1]

    @property
    def intercept(self) -> float:
        return float(self._mean[-1] - self._mean[:-1] @ self.slopes)

    @property
    def error_variance(self) -> float:
        """The variance of Y minus its prediction."""
        return float(self._residuals.variances[-1])

    @property
    def aliased(self) -> tuple[str, ...]:
        """The regressors that are constant, or linear combinations of earlier ones."""
        return tuple(self.names[k] for k in np.flatnonzero(~self._residuals.is_independent[:-1]))

    @property
    def component_slopes(self) -> np.ndarray:
        """The slopes on ``whiten(Var[X], "principal") @ x``, which are its covariances with Y."""
        if len(self.names) == 1:
            return np.empty(0)
        return whiten(self._cov[:-1, :-1], "principal") @ self._cov[:-1, -1]

    def predict(self, x: Any) -> Any:
        """Return a number for one point, or an array for a matrix or a table with a row for each.

        A table's columns are matched by name. A point that violates an exact linear dependency
        among the regressors is not estimable, and gets NaN.
        """
        points = self._to_points(x)
        centred = points - self._mean[:-1]
        predictions = self._mean[-1] + centred @ self.slopes
        null_space = self._residuals.directions[:-1, :-1][:, ~self._residuals.is_independent[:-1]]
        tolerance = 1e-4 * np.sqrt(self._cov.diagonal()[:-1]) + 1e-10 * np.abs(points)
        is_nonestimable = (np.abs(centred @ null_space) > tolerance @ np.abs(null_space)).any(
            axis=-1
        )
        if is_nonestimable.any():
            warn(
                f"no prediction for {format_count(int(is_nonestimable.sum()), 'point')} outside "
                f"the range of cov, where the others determine {quote_list(self.aliased)} exactly."
            )
        predictions = np.where(is_nonestimable, np.nan, predictions)
        return predictions if predictions.ndim else float(predictions)

    def summary(self) -> Summary:
        error = format_error_variance(self.error_variance, self._cov[-1, -1])
        note = f"the slopes are not unique. Aliased: {quote_list(self.aliased)}."
        heading = f"Best linear predictor of {self.names[-1]}"
        return Summary(
            [heading], format_table(self._get_columns()), [error], [note] if self.aliased else []
        )

    def _get_columns(self) -> Columns:
        estimates = np.append(self.intercept, self.slopes)
        return {"term": ["Intercept", *self.names[:-1]], "coefficient": estimates}

    def _to_points(self, x: Any) -> np.ndarray:
        names = self.names[:-1]
        if getattr(x, "ndim", 0) == 1 and get_labels(x):  # one row of a pandas frame
            return self._to_points(dict(x))[0]
        if _is_table(x):
            source = open_source(x, names)
            # The columns X[0], X[1], ... of a 2-D array are all read as X.
            column_names = [
                *{n if n in source.names else n.rpartition("[")[0] or n: 0 for n in names}
            ]
            require_numbers(source, column_names)
            factory = partial(
                ListAccumulator, lambda chunk: np.column_stack(as_numbers(chunk, column_names))
            )
            x = np.concatenate(source.fold(column_names, factory, ChunkingOptions()))
        points = as_float_array(x, "x", 0, 1, 2, finite=False)
        if len(names) == 1 and points.ndim < 2:
            points = points[..., None]
        if points.shape[-1:] != (len(names),):
            raise OptionError(
                f"x has shape {points.shape}, for {format_count(len(names), 'regressor')}. "
                "Give one value for each, or a row of them for each point."
            )
        return points


def format_error_variance(error: float, variance: float) -> str:
    baseline = format_number(variance)
    return f"Error variance: {format_number(error)}, against {baseline} for the mean alone."


def _is_table(x: Any) -> bool:
    first = x[0] if isinstance(x, list | tuple) and x else x
    is_file = isinstance(first, str | PathLike | File)
    return is_file or hasattr(x, "collect_schema") or hasattr(x, "schema") or bool(get_labels(x))


@validate_keywords
def best_linear_predictor(
    mean: Any, cov: Any, names: Sequence[str] | None = None
) -> BestLinearPredictor:
    """Return the linear predictor of the last variable with the least mean squared error.

    Parameters
    ----------
    mean : array of shape (p + 1,)
    cov : array of shape (p + 1, p + 1)
        The response is last in both. `cov` may be singular.
    names : sequence of str, optional
        By default the labels of `mean` or `cov`, or else x1, x2, ..., y.
    """
    means, matrix, labels = align_moments(mean, cov, names)
    labels = labels or (*(f"x{k}" for k in range(1, len(means))), "y")
    pandas = hasattr(cov, "iloc") or hasattr(mean, "iloc")
    return BestLinearPredictor._from_moments(labels, means, matrix, pandas)
