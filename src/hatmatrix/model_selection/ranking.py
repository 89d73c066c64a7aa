"""Choose the smoother to recommend."""

from collections.abc import Mapping, Sequence
from functools import partial

from hatmatrix.diagnostics.cross_validation import PairedScores
from hatmatrix.display.formatting import format_percent

LINEAR, CONSTANT = "Linear", "Constant"
# A smaller relative gain in RMSE is not worth losing the coefficients, however significant.
_MIN_GAIN = 0.01
# Not adjusted for multiplicity: if the linear model is true, each alternative has a higher risk.
_CONFIDENCE = 0.975


def recommend_candidate(
    scores: PairedScores[str],
    complexity: Mapping[str, tuple[int, float]],
    linear_names: Sequence[str],
    constant: str | None,
) -> tuple[str, str]:
    """Return a name and the advice in words. `complexity` is ordered by RMSE, lowest first.

    Of `linear_names`, the least-squares fits, take the simplest that no other significantly beats.
    Keep it unless another smoother does. Then apply the one-standard-error rule.
    """
    rmse, best, linear = scores.rmse, next(iter(complexity)), None
    is_better = partial(scores.is_better, min_fraction=_MIN_GAIN, confidence=_CONFIDENCE)
    for name in sorted(linear_names, key=complexity.__getitem__):
        if not any(is_better(other, name) for other in linear_names):
            linear = name
            break
    if linear and not any(is_better(name, linear) for name in complexity):
        chosen, text = linear, f"Use {linear}: no other smoother is significantly better."
        if len(linear_names) > 1:
            text = f"Use {linear}. It is the simplest formula that no model significantly beats."
    else:
        max_rmse = (1 - _MIN_GAIN) * rmse[linear] if linear else float("inf")
        candidates = (
            name
            for name in complexity
            if rmse[name] <= min(rmse[best] + scores.compute_se(name, best), max_rmse)
            and not is_better(best, name)
        )
        chosen = min(candidates, key=complexity.__getitem__, default=best)
        text = f"Use {chosen}."
        if linear:
            gain = format_percent(1 - rmse[chosen] / rmse[linear])
            baseline = f"{LINEAR}'s" if linear == LINEAR else f"that of {linear}"
            text += f" Its RMSE is {gain} below {baseline}."
        if chosen != best:
            text += f" It is the simplest within one standard error of the best, {best}."
        elif not linear:
            text += " It has the lowest RMSE of these."
    if constant and chosen != constant and not is_better(chosen, constant):
        text += " It is not significantly better than the intercept-only model, though."
    return chosen, text
