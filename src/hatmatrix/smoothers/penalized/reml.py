"""Selection of several penalties by restricted maximum likelihood (REML).

Cross-validation has flat, noisy minima and occasionally undersmooths badly; REML seldom does.
With Λ the diagonal penalty and M = C + Λ, it minimizes over the logarithms of the penalties

    residual df × log(y'y - b' M⁻¹ b) + log |M| - log |Λ|.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

_MAX_ITERATIONS = 60
# Beyond this factor a penalty no longer changes its curve.
_PENALTY_RANGE = 1e6
# For each penalty. The estimate is unbounded where the criterion is flat.
_MAX_TUNING_DF = 3.0


class _Point(NamedTuple):
    logs: np.ndarray
    value: float
    lower: np.ndarray  # the Cholesky factor L of M
    scores: np.ndarray  # L⁻¹ b, divided by the square root of the penalized RSS


class RemlProblem(NamedTuple):
    """C, b and y'y for the penalized columns, with the unpenalized ones projected out.

    Λ is ``exp(logs) @ penalties``. Each row of `penalties` is zero outside its own term, and the
    columns have norms near 1.
    """

    gram: np.ndarray
    xy: np.ndarray
    yy: float
    penalties: np.ndarray
    residual_df: float

    def compute_cholesky(self, logs: np.ndarray) -> np.ndarray:
        matrix = self.gram.copy()
        matrix.ravel()[:: len(matrix) + 1] += np.exp(logs) @ self.penalties
        lower, status = lapack.dpotrf(matrix.T, lower=1, overwrite_a=1)
        if status:
            raise np.linalg.LinAlgError("the penalized Gram matrix is not positive definite")
        return lower

    def select_log_penalties(self, fixed: np.ndarray, tolerance: float) -> tuple[np.ndarray, float]:
        """Replace each NaN in `fixed`, by Newton's method from the best of a few starts.

        It stops when no derivative exceeds `tolerance`. Also return the degrees of freedom spent.
        """
        if not (is_free := np.isnan(fixed)).any():
            return fixed, 0.0
        ranked = [-np.sort(-row[row > 0]) for row in self.penalties]
        low, high = np.where(is_free, np.transpose(list(map(_get_bounds, ranked))), fixed)
        if self.residual_df < 2 or not self.yy > 0:
            return high, 0.0
        # From a smooth start the search would miss a high frequency, so rough ones are tried too.
        starts = [
            np.clip([-np.log(p[-1 - int(fraction * len(p))]) for p in ranked], low, high)
            for fraction in (0.0, 0.1, 0.25, 0.5, 0.8)
        ]
        point = min(map(self._evaluate_criterion, starts), key=lambda point: point.value)
        for _ in range(_MAX_ITERATIONS):
            logs, (gradient, hessian, sensitivity) = point.logs, self._compute_derivatives(point)
            active = np.where(gradient > 0, logs > low, logs < high) & (
                np.abs(gradient) > tolerance
            )
            if not active.any():
                break
            curvature, axes = np.linalg.eigh(hessian[np.ix_(active, active)])
            step = np.zeros(len(logs))
            step[active] = -axes @ (gradient[active] @ axes / np.maximum(np.abs(curvature), 1e-6))
            step /= max(np.abs(step).max() / 4, 1)
            # Toward an infinite penalty the criterion decays as 1 / penalty, so steps stay at 1.
            step[(np.abs(step - 1) < 0.1) & (np.abs(gradient) < 0.1)] = 8.0
            for halvings in range(8):
                trial = self._evaluate_criterion(np.clip(logs + step / 2**halvings, low, high))
                # The tolerance keeps rounding, and so the units, from deciding on the step.
                if trial.value < point.value + 1e-6 + 1e-12 * self.residual_df:
                    break
            else:
                break
            point = trial
        # By Stein's lemma the cost is the trace of d(fitted values)/d(logs) × d(logs)/dy.
        free = np.ix_(is_free, is_free)
        curvature, axes = np.linalg.eigh(hessian[free])
        costs = np.vecdot(axes.T, axes.T @ sensitivity[free]) / np.maximum(curvature, 1e-2)
        return point.logs, float(costs.clip(0, _MAX_TUNING_DF).sum())

    def _evaluate_criterion(self, logs: np.ndarray) -> _Point:
        lower = self.compute_cholesky(logs)
        scores = lapack.dtrtrs(lower, self.xy, lower=1)[0]
        rss = max(self.yy - scores @ scores, 0.0) + 1e-12 * self.yy
        log_determinant = np.log(lower.diagonal() ** 2 / (np.exp(logs) @ self.penalties)).sum()
        value = self.residual_df * np.log(rss / self.yy) + log_determinant
        return _Point(logs, value, lower, scores / np.sqrt(rss))

    def _compute_derivatives(self, point: _Point) -> tuple[np.ndarray, ...]:
        """Return the gradient, the Hessian, and -d(gradient)/dy × d(fitted values)/d(logs)."""
        parts = np.exp(point.logs)[:, None] * self.penalties
        fractions = parts / (total := parts.sum(axis=0))
        # On this scale the inverse is Λ^½ M⁻¹ Λ^½, and a squared coefficient is its penalty.
        root = lapack.dtrtri(point.lower, lower=1)[0]
        root *= np.sqrt(total)
        coefficients, triangle = point.scores @ root, lapack.dlauum(root, lower=1, overwrite_c=1)[0]
        inverse = triangle + triangle.T
        np.fill_diagonal(inverse, triangle.diagonal())
        beta = fractions * coefficients
        squares, changes = beta @ coefficients, beta @ inverse
        gradient = self.residual_df * squares + fractions @ (inverse.diagonal() - 1)
        cross = 2 * changes @ beta.T
        hessian = np.diag(gradient) - self.residual_df * (cross + np.outer(squares, squares))
        hessian += fractions @ (fractions - fractions @ inverse**2).T
        return gradient, hessian, self.residual_df * (cross - 2 * changes @ changes.T)


def _get_bounds(penalties: np.ndarray) -> tuple[float, float]:
    """Return the log penalties at which a spline is unpenalized, and linear."""
    return -np.log(_PENALTY_RANGE * penalties[0]), np.log(_PENALTY_RANGE / penalties[-1])


def compute_df(penalties: np.ndarray, log_penalty: float) -> float:
    """Return the effective degrees of freedom of one spline by itself: 2 if it is linear."""
    return float(2 + np.sum(1 / (1 + np.exp(log_penalty) * penalties)))


def find_log_penalty(penalties: np.ndarray, df: float | None) -> float:
    """Invert `compute_df` by bisection. Return NaN if `df` is None."""
    if df is None:
        return np.nan
    low, high = np.add(_get_bounds(penalties), (-20, 20))
    for _ in range(52):
        middle = (low + high) / 2
        low, high = (middle, high) if compute_df(penalties, middle) > df else (low, middle)
    return high
