"""The result of `estimate_contrast`, `estimate_effects` and `estimate_means`."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import scipy
lazy from matplotlib.figure import Figure

from hatmatrix.data.output_frames import make_table
from hatmatrix.display.coefficients import format_df
from hatmatrix.display.summary import (
    Summary,
    format_level,
    format_number,
    format_probability,
    truncate_middle,
)
from hatmatrix.errors import (
    format_count,
    quote_list,
    validate_integer,
    validate_keywords,
    validate_level,
)
from hatmatrix.prediction.effects.functionals import Functionals, Statistics
from hatmatrix.prediction.effects.grouping import format_value
lazy from hatmatrix.display.estimate_plot import plot_estimates
lazy from hatmatrix.prediction.effects.multiplicity import (
    compute_tukey_p_values,
    compute_tukey_quantiles,
)
lazy from hatmatrix.prediction.effects.weights import compute_weights, explain_groups, explain_rows

COLUMN_NAMES = ("term", "estimate", "se", "df", "t", "p", "lower", "upper")
_MAX_PRINTED_ROWS = 40


class Estimates:
    """Estimates with their standard errors, each a weighted sum of the observed responses.

    Attributes
    ----------
    description : str
        The standard errors, in words. Empty if there are none.
    notes : tuple of str
        The reference levels, the widths of differences, and why any value is null.
    labels : tuple of str
        For each estimate, its term with the values of `by` and `at`.
    fit : Fit
    n : int
    response : str
    """

    def __init__(
        self,
        title: str,
        keys: Mapping[str, list[Any]],
        statistics: Statistics,
        functionals: Functionals,
        repeat: Callable[[Any], Estimates],
        description: str,
        notes: Sequence[str] = (),
        mean_count: int = 0,
    ) -> None:
        self._title, self._keys, self._statistics, self._repeat = title, keys, statistics, repeat
        self._functionals, self._mean_count, context = functionals, mean_count, functionals.context
        self.n, self.response = context.n, context.operator.design.formula.response.label
        self.fit, self._uses_pandas, self.description = (
            context.fit,
            context.uses_pandas,
            description,
        )
        cells = [[f"{n} = {format_value(v)}" for v in keys[n]] for n in keys if n != "term"]
        self.labels = tuple(map(", ".join, zip(keys["term"], *cells, strict=True)))
        self.notes = (
            *notes,
            *self._describe_nulls("estimate", statistics.null_reasons),
            *self._describe_nulls("standard error or interval", statistics.no_se_reasons),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def to_frame(self, level: float = 0.95) -> Any:
        """Return `term`, any `by` and `at` columns, and `estimate, se, df, t, p, lower, upper`."""
        return make_table(self.columns(level), self._uses_pandas, nulls=True)

    def columns(self, level: float = 0.95) -> dict[str, Any]:
        """Return the columns of `to_frame` as lists and arrays."""
        validate_level(level)
        estimate, se, df = (values.copy() for values in self._statistics[:3])
        t = estimate / np.where(se > 0, se, np.nan)
        if self._mean_count > 2:
            p = compute_tukey_p_values(t, df, self._mean_count)
            margin = se * compute_tukey_quantiles(level, df, self._mean_count)
        else:
            p = 2 * scipy.special.stdtr(df, -np.abs(t))
            margin = -se * scipy.special.stdtrit(df, (1 - level) / 2)
        numbers = estimate, se, df, t, p, estimate - margin, estimate + margin
        keys = {name: list(values) for name, values in self._keys.items()}
        return keys | dict(zip(COLUMN_NAMES[1:], numbers, strict=True))

    def get_weights(self) -> np.ndarray:
        """Return the array (estimates) × (rows used) that, times the response, gives the estimates.

        The response and the estimates are less any offset. A nonlinear estimate has the weights of
        its linearization, and a null one has NaN.
        """
        return compute_weights(self._functionals)

    @validate_keywords
    def explain(self, top: int | None = None, *, by: str | Sequence[str] | None = None) -> Any:
        """Return the rows, or the groups of rows, that each estimate rests on.

        Parameters
        ----------
        top : int, optional
            Keep this many for each estimate, largest absolute weight first. By default, 10 rows or
            all groups.
        by : str or list of str, optional
            Any columns of the data. The result then has `row_count`, `weight`,
            `negative_row_count`, `negative_weight` and `contribution` for each group, in place of
            `row`, `weight`, `response`, `contribution` and the regressors.
        """
        top = None if top is None else validate_integer("top", top, 1, 2**63 - 1)
        if by is None:
            indices, columns = explain_rows(self._functionals, top or 10)
        else:
            indices, columns = explain_groups(self._functionals, by, top)
        table = {name: [keys[k] for k in indices.tolist()] for name, keys in self._keys.items()}
        for name in table.keys() & columns.keys():
            table = {f"{key} (estimate)" if key == name else key: v for key, v in table.items()}
        return make_table(table | columns, self._uses_pandas)

    @validate_keywords
    def plot(self, level: float = 0.95) -> Figure:
        """Draw the estimates with their intervals, against the values of any `by` and `at`."""
        is_difference = not self._title.startswith("Adjusted means")
        keys = {name: list(map(format_value, values)) for name, values in self._keys.items()}
        title = f"{self._title}: {self._outcome}"
        return plot_estimates(self.columns(level), keys, title, level, is_difference)

    def summary(self, level: float = 0.95) -> Summary:
        """Return what `print` shows, with intervals at this level."""
        columns, count = self.columns(level), min(len(self), _MAX_PRINTED_ROWS)
        table = [[*self._keys, "estimate", "se", f"{format_level(level)} from", "to", "df", "p"]]
        table += (
            [
                *(truncate_middle(format_value(columns[name][k]), 40) for name in self._keys),
                *(format_number(columns[name][k]) for name in ("estimate", "se", "lower", "upper")),
                format_df(columns["df"][k]),
                format_probability(columns["p"][k]),
            ]
            for k in range(count)
        )
        footer = [f"Standard errors: {self.description}."] if self.description else []
        if not self.description:
            table = [row[: len(self._keys) + 1] for row in table]
        elif self._mean_count > 2:
            footer.append(
                f"Intervals and p-values are adjusted for {self._mean_count} means (Tukey)."
            )
        if count < len(self):
            table.append([f"... and {len(self) - count:,} more, in to_frame() and in --json"])
        header = f"{self._title}: {self._outcome}, {format_count(self.n, 'row')}."
        return Summary([header], table, footer, self.notes)

    def __getstate__(self) -> dict[str, Any]:
        """Operators do not pickle, so a copy that needs its weights repeats the call on `fit`."""
        return {name: value for name, value in vars(self).items() if name != "_functionals"}

    @cached_property
    def _functionals(self) -> Functionals:
        return self._repeat(self.fit)._functionals

    def __repr__(self) -> str:
        return self.summary().text()

    def _repr_html_(self) -> str:
        return self.summary().html()

    @property
    def _outcome(self) -> str:
        return truncate_middle(self.response, 60)

    def _describe_nulls(self, noun: str, reasons: Mapping[str, np.ndarray]) -> list[str]:
        notes = []
        for reason, mask in reasons.items():
            if labels := [self.labels[k] for k in np.flatnonzero(mask)]:
                subject = "" if len(labels) == len(self) else f" for {quote_list(labels, 4)}"
                notes.append(f"No {noun}{subject}: {reason}.")
        return notes
