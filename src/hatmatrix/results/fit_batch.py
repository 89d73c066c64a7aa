"""The results of one model on many subsets of the rows: groups or windows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hatmatrix.engine.progress import Progress
from hatmatrix.errors import HatmatrixError
from hatmatrix.inference.t_table import T_COLUMNS, compute_t_columns
from hatmatrix.results.fit import Fit
from hatmatrix.results.linear import LinearFit

SMOOTHER_COLUMNS = ("effective_df", "cv_rmse", "constant_cv_rmse")
# A library such as scikit-learn or LAPACK refuses some subsets with its own exception.
FIT_ERRORS = (HatmatrixError, ArithmeticError, ValueError)


@dataclass(eq=False)
class FitBatch:
    """The summaries of the fits, and a function that builds the `Fit` at an index.

    Attributes
    ----------
    terms : sequence of str
        The names of the coefficients. For a smoother, its name alone.
    table : ndarray of shape (fits, 3, terms)
        Each estimate, standard error and df. For a smoother, `SMOOTHER_COLUMNS`.
    sizes : ndarray of shape (fits,)
        Each fit's `n`, or zero if it failed.
    covariances : list of str
        The labels of the estimators that were used. Empty for a smoother.
    """

    terms: Sequence[str]
    table: np.ndarray
    sizes: np.ndarray
    build_fit: Callable[[int], Fit]
    covariances: list[str] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)
    first_error: Exception | None = None

    def fit_each(self, indices: Iterable[int]) -> None:
        """Fill in these fits by the general solver, and record those that fail."""
        indices = list(indices)
        with Progress(len(indices), "Fitting") as progress:
            for done, index in enumerate(indices):
                progress.show(done)
                try:
                    self._add_fit(index, self.build_fit(index))
                except FIT_ERRORS as error:
                    self.failures[index] = str(error)
                    self.first_error = self.first_error or error
                    self.table[index], self.sizes[index] = np.nan, 0

    def _add_fit(self, index: int, fit: Fit) -> None:
        if isinstance(fit, LinearFit):
            estimate = fit._covariance_estimate
            self.table[index] = fit.operator.get_coefficients(), estimate.se, estimate.df
            if estimate.estimator.label not in self.covariances:
                self.covariances.append(estimate.estimator.label)
        else:
            self.table[index, :, 0] = [getattr(fit, name) for name in SMOOTHER_COLUMNS]
        self.sizes[index] = fit.n

    def compute_columns(self, indices: np.ndarray, level: float) -> dict[str, np.ndarray]:
        """Return the numeric columns of the table, with a row for each term of these fits."""
        table = self.table if len(indices) == len(self.table) else self.table[indices]
        first, second, third = (table[:, k].flatten() for k in range(3))
        if not self.covariances:
            columns = zip(SMOOTHER_COLUMNS, (first, second, third), strict=True)
            return {"n": self.sizes[indices].astype(np.int64), **dict(columns)}
        if not any("ootstrap" in label for label in self.covariances):
            return compute_t_columns(first, second, third, level)
        # A bootstrap's p-values and bounds come from its draws.
        values = np.full((len(T_COLUMNS), len(indices), len(self.terms)), np.nan)
        for row in np.flatnonzero(self.sizes[indices]):
            fit: Any = self.build_fit(int(indices[row]))
            values[:, row] = [*map(fit.inference().columns(level).get, T_COLUMNS)]
        return dict(zip(T_COLUMNS, values.reshape(len(T_COLUMNS), -1), strict=True))
