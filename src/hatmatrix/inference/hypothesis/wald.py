"""Wald tests of several restrictions at once, under any covariance."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from hatmatrix.errors import OptionError, quote
from hatmatrix.inference.covariance.estimate import CovarianceEstimate, is_nonestimable
from hatmatrix.linear.least_squares import LeastSquaresOperator

_SINGULAR_TOLERANCE = 1e-11


class WhitenedRestrictions(NamedTuple):
    """Restrictions, transformed to be uncorrelated under the classical covariance.

    Attributes
    ----------
    directions : ndarray of shape (q, rank)
        Orthonormal, in whitened coordinates.
    distance : ndarray of shape (q,)
        The estimates less their null values.
    transform : ndarray of shape (q, restrictions)
        Maps the original restrictions to these.
    """

    directions: np.ndarray
    distance: np.ndarray
    transform: np.ndarray


def whiten_restrictions(
    model: LeastSquaresOperator,
    matrix: np.ndarray,
    values: np.ndarray | float,
    conditioning_count: int = 0,
) -> WhitenedRestrictions:
    """Orthonormalize R β = r, and drop the span of the first `conditioning_count` rows."""
    solution = model.solution
    aliased = np.isnan(model.to_design_order(0.0)) & matrix.any(axis=0)
    if aliased.any():
        raise OptionError(
            f"{quote(model.design.names[aliased.argmax()])} is aliased, so it has no estimate to "
            "test. Omit it, or remove from the formula the terms that it is collinear with."
        )
    working = matrix[:, model.design_indices]
    basis, triangle = np.linalg.qr((working * solution.unscaled_se @ solution.correlation_factor).T)
    transform = np.linalg.inv(triangle).T[conditioning_count:]
    return WhitenedRestrictions(
        basis.T[conditioning_count:],
        transform @ (working @ solution.coefficients - values),
        transform,
    )


class WaldTest(NamedTuple):
    """A test. F is the squared length of `standardizer` times the distance."""

    statistic: float
    df_num: int
    df_denom: float
    p: float
    note: str | None = None
    standardizer: np.ndarray | None = None


def run_wald_tests(
    estimate: CovarianceEstimate, hypotheses: Sequence[WhitenedRestrictions], use_draws: bool = True
) -> list[WaldTest]:
    """Test each hypothesis. Unless `use_draws`, a bootstrap gives only its covariance."""
    factors = [_compute_inverse_root(estimate, hypothesis.directions) for hypothesis in hypotheses]
    testable = [
        h.directions for h, f in zip(hypotheses, factors, strict=True) if not isinstance(f, str)
    ]
    distributions, tests = iter(estimate.compute_joint_df(testable) if testable else ()), []
    for (directions, distance, _), factor in zip(hypotheses, factors, strict=True):
        q = len(directions)
        df, scale = (math.nan, math.nan) if isinstance(factor, str) else next(distributions)
        # Below 1 denominator df, the covariance has fewer df than there are restrictions.
        if df < 1 - 1e-6:
            factor = f"too few rows, clusters or times determine it to test {q} restrictions"
        if isinstance(factor, str):
            tests.append(WaldTest(math.nan, q, math.nan, math.nan, factor))
            continue
        standardizer = factor * math.sqrt(scale / q)
        statistic = float(((standardizer @ distance) ** 2).sum())
        p = estimate.compute_joint_p_value(directions, distance) if use_draws else None
        p = float(special.fdtrc(q, df, statistic)) if p is None else p
        tests.append(WaldTest(statistic, q, df, p, None, standardizer))
    return tests


def _compute_inverse_root(estimate: CovarianceEstimate, directions: np.ndarray) -> np.ndarray | str:
    """Return an inverse square root of the contrasts' covariance, or the reason it has none."""
    if not len(directions):
        return "all its columns are aliased"
    covariance = estimate.covariance
    is_missing = is_nonestimable(directions, covariance.nonestimable_directions).any()
    if is_missing or not np.isfinite(covariance.matrix).all():
        return "it involves a coefficient whose variance is not estimable"
    values, vectors = np.linalg.eigh(estimate.compute_joint_covariance(directions))
    if values[0] <= _SINGULAR_TOLERANCE * values[-1]:
        return (
            "the covariance of the estimates is singular or indefinite, as it is for an exact fit, "
            "or with too few clusters, times or draws for the number of restrictions"
        )
    return (vectors / np.sqrt(values)).T
