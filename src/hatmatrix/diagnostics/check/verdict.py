"""Conclusions from the tests: the verdict on the mean, and which outputs can be trusted."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from hatmatrix.diagnostics.check.assumptions import Assumption
from hatmatrix.diagnostics.check.specification_test import (
    CheckedFit,
    CheckStatistics,
    get_dependence,
    get_skip_reason,
    is_least_squares,
    run_specification_test,
)
from hatmatrix.display.formatting import format_list, format_p_value
from hatmatrix.engine.dispatch import declare_workload
from hatmatrix.errors import HatmatrixError

_QUICK_CHECK_ROWS, _MAX_QUICK_CHECK_WIDTH = 5_000, 300
_MIN_ASYMPTOTIC_DF = 30


class Trust(NamedTuple):
    """Whether an output is valid as it stands, and why."""

    trusted: bool
    reason: str


def format_verdict(fit: CheckedFit, statistics: CheckStatistics) -> str:
    """Return the conclusion about the mean, as a clause."""
    if not (terms := statistics.terms):
        return "there is nothing for the fit to miss along its regressors"
    model = "the linear model" if is_least_squares(fit) else "the fit"
    p = format_p_value(min(term.p for term in terms))
    if faults := [term for term in terms if term.is_fault]:
        return f"{model} misses {faults[0].describe_pattern()} ({p})"
    if statistics.inconclusive_reason:
        return statistics.inconclusive_reason
    if labels := format_list([term.label for term in terms if term.is_significant]):
        return f"{model} is adequate: its departure in {labels} is real ({p}) but negligible"
    return f"no sign that {model} misses anything ({p})"


def format_check_summary(fit: CheckedFit) -> str:
    """Return the verdict from a sample of the rows in one line, or why there is none."""
    if fit.operator.layout.width > _MAX_QUICK_CHECK_WIDTH:
        return "Check: not run on so many coefficients. Run 'hatmatrix check'."
    if reason := get_skip_reason(fit):
        return f"Check: not run, because {reason}."
    try:
        # The sample is too small to repay loading more kernels.
        with fit.operator.layout.configure_execution(), declare_workload(0):
            statistics = run_specification_test(fit, get_dependence(fit), _QUICK_CHECK_ROWS)
    except HatmatrixError as error:
        return f"Check: not run, because {error}"
    scope = f" of {statistics.row_count:,} random rows" if statistics.row_count != fit.n else ""
    scope += "" if is_least_squares(fit) else " (approximate)"
    advice = " See 'hatmatrix check'." if any(term.is_fault for term in statistics.terms) else ""
    return f"Check{scope}: {format_verdict(fit, statistics)}.{advice}"


def assess_trust(
    fit: CheckedFit, statistics: CheckStatistics, assumptions: Mapping[str, Assumption]
) -> dict[str, Trust]:
    failed = {name for name, assumption in assumptions.items() if assumption.holds is False}
    is_misspecified, has_influential_row = "mean" in failed, "no dominant row" in failed
    influential = Trust(False, "one row dominates the fit; check that row, and refit without it")
    predictions = Trust(True, "no part of the data is clearly predicted too high or too low")
    if is_misspecified:
        predictions = Trust(False, "they are too high in some regions and too low in others")
    elif has_influential_row:
        predictions = influential
    elif assumptions["mean"].holds is None:
        predictions = Trust(False, "correlated rows can hide a pattern; look at the residuals")
    if not is_least_squares(fit):
        return {"predictions": predictions}

    condition = ", if rows are independent" if assumptions["independence"].holds is None else ""
    estimator, is_dependent = fit.covariance_estimator, "independence" in failed
    is_untestable = any(math.isnan(c.p) for c in statistics.correlations)
    is_modelled = all(c.column in estimator.required_columns for c in statistics.correlations)
    dependence = "rows are correlated" if is_dependent else "rows may be correlated"
    robust = Trust(True, f"they allow for unequal variances{condition}")
    if has_influential_row:
        robust = influential
    elif (is_dependent or is_untestable) and not is_modelled:
        robust = Trust(False, f"{dependence}; refit with clustered or HAC standard errors")
    elif reason := estimator.find_unreliability_reason(fit.operator):
        robust = Trust(False, reason)
    elif is_dependent or is_untestable:
        robust = Trust(True, "this fit's standard errors allow for correlated rows")
    elif is_misspecified:
        robust = Trust(True, f"for the best linear approximation, not the true shape{condition}")

    is_small = fit.n - fit.effective_df < _MIN_ASYMPTOTIC_DF
    violations = {
        "the model misses a pattern": is_misspecified,
        "variances are unequal": "even spread" in failed,
        dependence: is_dependent or is_untestable,
        "one row dominates the fit": has_influential_row,
        "so few rows need normal errors": is_small and "Gaussian tails" in failed,
    }
    classical = Trust(True, f"no assumption is rejected{condition}")
    if reasons := [reason for reason, is_present in violations.items() if is_present]:
        classical = Trust(False, format_list(reasons, 5))
    elif "Gaussian tails" in failed:
        classical = Trust(True, f"for coefficients{condition}; not for prediction intervals")
    return {"predictions": predictions, "robust errors": robust, "classical errors": classical}
