"""Reconcile the specification test and the comparison of smoothers into one recommendation."""

import math
from typing import Literal, NamedTuple

from hatmatrix.diagnostics.check import Check
from hatmatrix.model_selection import Comparison
from hatmatrix.results.fit import Fit

_MIN_GAIN = 0.01
# Another smoother loses the coefficients, so it must beat a formula edit by this fraction of RMSE.
_MIN_GAIN_OVER_FORMULA = 0.03


class Recommendation(NamedTuple):
    """What to do, and the out-of-sample RMSE before and after.

    `current` is the fit's row in the comparison, and `better` any significantly better smoother.
    """

    action: Literal["keep", "edit_formula", "change_smoother"]
    before: float = math.nan
    after: float = math.nan
    current: str = ""
    better: str = ""


def make_recommendation(
    fit: Fit, check: Check | None, comparison: Comparison | str
) -> Recommendation:
    """`comparison` is an error message if none could be made."""
    result = Recommendation("keep") if isinstance(comparison, str) else _rank_fit(fit, comparison)
    if check and (suggestion := check.suggestion):
        ratio = suggestion.cv_rmse / suggestion.before
        # The two hold out different rows, so the smoother must win by its gain and by its RMSE.
        expected = min(ratio * result.before, suggestion.cv_rmse)
        if not result.after < (1 - _MIN_GAIN_OVER_FORMULA) * expected:
            before, after = suggestion.before, suggestion.cv_rmse
            return result._replace(action="edit_formula", before=before, after=after)
    return result


def _rank_fit(fit: Fit, comparison: Comparison) -> Recommendation:
    names = comparison.columns["smoother"]
    rmse, se = (
        dict(zip(names, comparison.columns[k], strict=True)) for k in ("rmse", "se_difference")
    )
    smoother = fit.spec.smoother or fit.smoother
    current = smoother.name if smoother.name in rmse else type(smoother).__name__
    if current not in rmse:
        return Recommendation("keep")
    for name in (comparison.recommended, names[0]):
        # The comparison has itself tested every smoother against the linear one.
        if current == "Linear":
            is_better = comparison.recommended != current
        else:
            margin = max(2 * math.hypot(se[current], se[name]), _MIN_GAIN * rmse[current])
            is_better = rmse[current] - rmse[name] > margin
        if is_better:
            return Recommendation("change_smoother", rmse[current], rmse[name], current, name)
    return Recommendation("keep", current=current)
