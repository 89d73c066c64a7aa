"""The Beta-Bernoulli posterior of a success probability."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from hatmatrix.display.summary import Summary
from hatmatrix.errors import LimitError, OptionError, validate_keywords, validate_level
from hatmatrix.theory.result import Columns, Result, format_table
from hatmatrix.theory.validation import as_float_array, as_positive_array, check_elements

_MAX_BROADCAST_SIZE = 10_000_000


@dataclass(frozen=True, eq=False, repr=False)
class BetaPosterior(Result):
    """The posterior Beta(a, b). Each statistic is a scalar, or an array over groups."""

    a: Any
    b: Any
    _groups: list[Any]
    _pandas: bool = False

    @property
    def mean(self) -> Any:
        return self.a / (self.a + self.b)

    @property
    def map(self) -> Any:
        """The mode. It is NaN if the density is flat, or has a peak at both ends."""
        a_excess, b_excess = np.maximum(self.a - 1, 0), np.maximum(self.b - 1, 0)
        with np.errstate(invalid="ignore"):
            mode = a_excess / (a_excess + b_excess)
        # With one parameter at 1 and the other below it, the density is monotone.
        is_monotone = (np.maximum(self.a, self.b) == 1) & (self.a != self.b)
        return np.where(is_monotone, self.a > self.b, mode)[()]

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """Return the bounds of the equal-tailed credible interval."""
        validate_level(level)
        tail = (1 - level) / 2
        # Counts repeat from group to group, and a quantile costs far more than a sort.
        pairs, inverse = np.unique(np.ravel(self.a + 1j * self.b), return_inverse=True)
        lower, upper = (
            quantile(pairs.real, pairs.imag, tail)[inverse].reshape(np.shape(self.a))[()]
            for quantile in (special.betaincinv, special.betainccinv)
        )
        return lower, upper

    def to_frame(self, level: float = 0.95) -> Any:
        """Return a row for each group: `group, a, b, map, mean, lower, upper`."""
        return self._make_frame(self._get_columns(level))

    def summary(self) -> Summary:
        heading = "Posterior Beta(a, b) of the success probability, with a 95% credible interval"
        return Summary([heading], format_table(self._get_columns()), [])

    def _get_columns(self, level: float = 0.95) -> Columns:
        lower, upper = self.interval(level)
        statistics = {"a": self.a, "b": self.b, "map": self.map, "mean": self.mean}
        statistics |= {"lower": lower, "upper": upper}
        return {"group": self._groups, **{name: np.ravel(v) for name, v in statistics.items()}}


@validate_keywords
def beta_bernoulli(successes: Any, trials: Any, a: Any = 1.0, b: Any = 1.0) -> BetaPosterior:
    """Update a Beta(a, b) prior, by default uniform. Any argument may be an array of groups."""
    arguments = [as_float_array(successes, "successes"), as_float_array(trials, "trials")]
    for counts, name in zip(arguments, ("successes", "trials"), strict=True):
        check_elements(
            (counts >= 0) & (counts % 1 == 0), counts, name, "Give a count: 0, 1, 2, ..."
        )
    arguments += [as_positive_array(a, "a"), as_positive_array(b, "b")]
    shapes = ", ".join(str(values.shape) for values in arguments)
    try:
        success_counts, trial_counts, prior_a, prior_b = np.broadcast_arrays(*arguments)
    except ValueError:
        raise OptionError(
            f"successes, trials, a and b have shapes {shapes}. Give each as one number, or one "
            "for each group."
        ) from None
    if success_counts.size > max(_MAX_BROADCAST_SIZE, *(values.size for values in arguments)):
        raise LimitError(
            f"the shapes {shapes} broadcast to {success_counts.size:,} groups, past the limit of "
            f"{_MAX_BROADCAST_SIZE:,}. Give each argument as a flat list, one value per group."
        )
    indexes = [v.index for v in (successes, trials, a, b) if hasattr(v, "iloc")]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise OptionError("the series have different indexes. Put the groups in the same order.")
    check_elements(
        success_counts <= trial_counts,
        success_counts,
        "successes",
        "It cannot exceed the number of trials.",
    )
    groups = list(
        indexes[0]
        if indexes and len(indexes[0]) == success_counts.size
        else range(success_counts.size)
    )
    return BetaPosterior(
        prior_a + success_counts, prior_b + (trial_counts - success_counts), groups, bool(indexes)
    )
