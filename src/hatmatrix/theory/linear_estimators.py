"""Compare a linear estimator with the best linear unbiased estimator."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hatmatrix.display.summary import Summary
from hatmatrix.errors import OptionError, quote_list, validate_keywords
from hatmatrix.formula.design_builder import build_model_frame
from hatmatrix.linear.least_squares import fit_least_squares
from hatmatrix.theory.result import Columns, Result, format_table
from hatmatrix.theory.validation import (
    as_covariance_matrix,
    as_float_array,
    as_positive_array,
    get_labels,
)
from hatmatrix.theory.whitening import SequentialResiduals


@dataclass(frozen=True, eq=False, repr=False)
class GaussMarkov(Result):
    """The sampling properties of C y, for y = X β + ε. All arrays have shape (p, p).

    Attributes
    ----------
    unbiased : bool
        Whether C X = I, to rounding.
    bias : ndarray
        C X − I: times β, it is the bias.
    covariance, best_covariance : ndarray
        Of C y, and of generalized least squares.
    excess : ndarray
        Their difference. It is positive semidefinite if the estimator is unbiased.
    """

    names: tuple[str, ...]
    unbiased: bool
    bias: np.ndarray
    covariance: np.ndarray
    best_covariance: np.ndarray
    excess: np.ndarray
    _pandas: bool = False

    def summary(self) -> Summary:
        verdict = (
            "Unbiased (C X = I), so no variance can be below the best."
            if self.unbiased
            else "Biased (C X is not I), so a variance may be below the best unbiased one."
        )
        return Summary([verdict], format_table(self._get_columns()), [])

    def _get_columns(self) -> Columns:
        return {
            "term": list(self.names),
            "variance": self.covariance.diagonal(),
            "best": self.best_covariance.diagonal(),
            "excess": self.excess.diagonal(),
        }


@validate_keywords
def gauss_markov(X: Any, C: Any, noise: Any = None) -> GaussMarkov:
    """Test whether C y is unbiased for β, and compute its covariance in excess of GLS's.

    Parameters
    ----------
    X : array of shape (n, p)
        The design, including any intercept column. It must have full rank.
    C : array of shape (p, n)
    noise : float, array of shape (n,) or array of shape (n, n), optional
        The error variance: a scalar, one per row, or a covariance matrix. By default 1.
    """
    design, weights = as_float_array(X, "X", 1, 2), np.atleast_2d(as_float_array(C, "C", 1, 2))
    design = design.reshape(len(design), -1)
    n, p = design.shape
    if weights.shape != (p, n):
        raise OptionError(
            f"X has shape {(n, p)}, so C must have shape {(p, n)}, and it has {weights.shape}. "
            "Give C a row for each coefficient and a column for each observation."
        )
    names = tuple(get_labels(X) or (f"X[{k}]" for k in range(p)))
    bias = weights @ design - np.eye(p)
    magnitudes = np.outer(np.linalg.norm(weights, axis=1), np.linalg.norm(design, axis=0))
    unbiased = bool((np.abs(bias) <= 1e-10 * magnitudes).all())

    design, weights = _whiten_errors(design, weights, 1.0 if noise is None else noise)
    model = fit_least_squares(build_model_frame("y ~ 0 + X", {"X": design, "y": np.zeros(n)}))
    if aliased := [name for k, name in enumerate(names) if k not in model.design_indices]:
        raise OptionError(
            f"in X, earlier columns determine {quote_list(aliased)}, so no estimator is unbiased. "
            "Remove those columns."
        )
    root = (model.solution.correlation_factor * model.solution.unscaled_se[:, None])[
        model.design_indices.argsort()
    ]
    actual, best = weights @ weights.T, root @ root.T
    # Computed as a Gram matrix, a small excess avoids cancellation and stays semidefinite.
    difference = weights - root @ (design @ root).T
    excess = difference @ difference.T if unbiased else actual - best
    return GaussMarkov(names, unbiased, bias, actual, best, excess, hasattr(X, "iloc"))


def _whiten_errors(
    design: np.ndarray, weights: np.ndarray, noise: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return X and C for the transformed response whose error covariance is I."""
    n, shape = len(design), as_float_array(noise, "noise").shape
    if shape not in ((), (n,), (n, n)):
        raise OptionError(
            f"noise has shape {shape}, and X has {n:,} rows. Give one variance, one for each row, "
            f"or a matrix of shape {(n, n)}."
        )
    if len(shape) < 2:
        sd = np.sqrt(as_positive_array(noise, "noise"))
        return (design.T / sd).T, weights * sd
    decomposition = SequentialResiduals.from_covariance(as_covariance_matrix(noise, "noise"))
    if not decomposition.is_independent.all():
        raise OptionError(
            f"noise is singular: row {decomposition.is_independent.argmin()} depends on earlier "
            "rows. Remove that row, or add a little variance to the diagonal."
        )
    return decomposition.whitener @ design, weights @ decomposition.root
