"""Least squares on unpenalized columns and penalized terms, solved from their Gram matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from hatmatrix.linear.cholesky import MIN_RELIABLE_PIVOT, compute_residual_directions
from hatmatrix.smoothers.penalized.operator import PenalizedSolution
from hatmatrix.smoothers.penalized.reml import RemlProblem

# Keeps the penalized Gram matrix positive definite when terms are collinear.
_JITTER = 1e-11


class PenalizedTerm(NamedTuple):
    """c combinations of the q columns, with norms near 1, under m diagonal penalties.

    Attributes
    ----------
    basis : ndarray of shape (q, c)
    penalties : ndarray of shape (m, c)
    log_multiplier : float
        The logarithm of the factor on every penalty: NaN to tune each, and -inf for none.
    is_pooled : bool
        Whether it has one penalty, whose multiplier it shares with the other such terms.
    """

    basis: np.ndarray
    penalties: np.ndarray
    log_multiplier: float = np.nan
    is_pooled: bool = False


class TermsFit(NamedTuple):
    """`log_multipliers` (that of its first penalty) and `df` have an entry for each term."""

    solution: PenalizedSolution
    log_multipliers: np.ndarray
    df: np.ndarray
    tuning_df: float
    is_aliased: np.ndarray  # for each unpenalized column


def solve_terms(
    gram: np.ndarray, unpenalized: np.ndarray, terms: Sequence[PenalizedTerm], n: int
) -> TermsFit:
    """Fit the columns `unpenalized`, shape (q, u), and `terms`. `gram` starts with the response."""
    yy, yx, gram = gram[0, 0], gram[0, 1:], gram[1:, 1:]
    is_penalized = np.array([t.log_multiplier != -np.inf and t.basis.size > 0 for t in terms], bool)
    penalized = [term for term, flag in zip(terms, is_penalized, strict=True) if flag]
    free_bases = (term.basis for term in terms if term.log_multiplier == -np.inf)
    linear, is_kept = _orthonormalize_columns(np.hstack([unpenalized, *free_bases]), gram)
    basis = np.hstack([np.empty((len(gram), 0)), *(term.basis for term in penalized)])
    basis -= linear @ (linear.T @ gram @ basis)
    scores, basis_gram = yx @ linear, basis.T @ gram @ basis

    penalties, fixed, first_rows, first_columns = _stack_penalties(penalized)
    # The residuals of an exact linear fit are rounding error, which must not be fitted.
    rss = rss if (rss := yy - scores @ scores) > 1e-13 * yy else 0.0
    jittered = basis_gram + _JITTER * np.eye(len(basis_gram))
    problem = RemlProblem(jittered, yx @ basis, rss, penalties, n - len(scores))
    # Settings record one penalty for each term, and reproduce a fit only if it has converged.
    tolerance = 0.05 if any(len(term.penalties) > 1 for term in penalized) else 1e-4
    logs, tuning_df = problem.select_log_penalties(fixed, tolerance)

    lower = problem.compute_cholesky(logs)
    whitener = lapack.dtrtri(lower, lower=1)[0].T if penalized else lower
    root, weighted = np.hstack([linear, basis @ whitener]), basis_gram @ whitener
    shrinkage = np.eye(root.shape[1])
    shrinkage[len(scores) :, len(scores) :] = whitener.T @ weighted
    log_multipliers, df = np.array([term.log_multiplier for term in terms]), np.zeros(len(terms))
    log_multipliers[is_penalized] = logs[first_rows]
    df[is_penalized] = np.add.reduceat(np.vecdot(whitener, weighted), first_columns)
    solution = PenalizedSolution(root @ (yx @ root), root, shrinkage)
    return TermsFit(solution, log_multipliers, df, tuning_df, ~is_kept[: unpenalized.shape[1]])


def _stack_penalties(terms: Sequence[PenalizedTerm]) -> tuple[np.ndarray, ...]:
    """Return all penalties, their fixed logarithms, and each term's first row and column."""
    rows, columns = np.cumsum([(0, 0), *(term.penalties.shape for term in terms)], axis=0).T
    penalties, fixed = np.zeros((rows[-1], columns[-1])), np.empty(rows[-1])
    if len(pooled := np.flatnonzero([term.is_pooled for term in terms])):
        rows[pooled] = rows[pooled[0]]
    for k, term in enumerate(terms):
        span = slice(rows[k], rows[k] + len(term.penalties))
        penalties[span, columns[k] : columns[k + 1]], fixed[span] = (
            term.penalties,
            term.log_multiplier,
        )
    used = np.flatnonzero(penalties.any(axis=1))
    return penalties[used], fixed[used], used.searchsorted(rows[:-1]), columns[:-1]


def _orthonormalize_columns(columns: np.ndarray, gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a basis of `columns` that is orthonormal under `gram`, and which are independent."""
    gram = columns.T @ gram @ columns
    norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1.0))
    directions, pivots = compute_residual_directions(gram / norms / norms[:, None])
    is_kept = pivots >= MIN_RELIABLE_PIVOT
    return (columns / norms) @ (directions[:, is_kept] / np.sqrt(pivots[is_kept])), is_kept
