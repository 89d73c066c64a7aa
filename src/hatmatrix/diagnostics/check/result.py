"""The result of `fit.check()`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

from hatmatrix.data.output_frames import make_table
from hatmatrix.diagnostics.check import assumptions
from hatmatrix.diagnostics.check.assumptions import Assumption
from hatmatrix.diagnostics.check.formula_search import FormulaSearch, SearchResult, Suggestion
from hatmatrix.diagnostics.check.specification_test import (
    CheckedFit,
    CheckStatistics,
    get_dependence,
    get_skip_reason,
    is_least_squares,
    run_specification_test,
)
from hatmatrix.diagnostics.check.term_result import MIN_GAIN, TermResult
from hatmatrix.diagnostics.check.verdict import Trust, assess_trust, format_verdict
from hatmatrix.display.formatting import format_list, format_percent
from hatmatrix.display.summary import Summary, format_number, format_probability
from hatmatrix.errors import DataError, OptionError, escape_nonprintable, format_count, quote
lazy from hatmatrix.diagnostics.check.plots import make_residual_panel
lazy from hatmatrix.display.panels import CurvePanel, HeatmapPanel
lazy from hatmatrix.display.plots import plot_panels
lazy from hatmatrix.inference.covariance.cluster import Cluster
lazy from hatmatrix.inference.covariance.hac import HAC

_MAX_PRINTED_TERMS = 8
_LOW_POWER_ROWS, _LOW_POWER_GROUPS = 100, 30
_ASSUMPTION_LABELS = {
    "even spread": "Homoskedasticity (constant variance)",
    "independence": "Independence",
    "Gaussian tails": "Normality",
    "no dominant row": "No influential row",
}


def run_check(fit: CheckedFit, cluster: str | None = None, time: str | None = None) -> Check:
    if cluster is not None and time is not None:
        raise OptionError(
            f"check() takes cluster or time, not both; got cluster={quote(cluster)} and "
            f"time={quote(time)}. Run it once for each."
        )
    dependence = get_dependence(fit) if time is None else HAC(time)
    dependence = dependence if cluster is None else Cluster(cluster)
    fit.operator.training  # noqa: B018 (raises if the rows were not saved)
    if get_skip_reason(fit):
        return Check(fit, None, None)
    search = None
    if is_least_squares(fit):
        is_forward = cluster is None and time is None and fit.forward_statistics
        search = FormulaSearch(fit, dependence, fit.time_column if is_forward else None)
    with fit.operator.layout.configure_execution():
        statistics = run_specification_test(fit, dependence)
        terms = statistics.terms
        # Binning understates a steep curve, so the worst terms' gains are also measured by fitting.
        for k, term in enumerate(terms[: search.max_steps if search else 0]):
            if search and term.is_significant and term.gain >= MIN_GAIN / 2:
                gain = max(term.gain, search.estimate_gain(term.alternative))
                terms[k] = replace(term, gain=gain)
    terms.sort(key=TermResult.get_sort_key)
    return Check(fit, statistics, search)


@dataclass(frozen=True, eq=False, repr=False)
class Check:
    """Tests for misspecification and of the classical assumptions. Print it for a summary."""

    _fit: CheckedFit
    _statistics: CheckStatistics | None
    _search: FormulaSearch | None

    @property
    def p(self) -> float:
        """The p-value, over all terms, of a correct mean. NaN if the check could not run."""
        return min((term.p for term in self._terms), default=1.0 if self._statistics else np.nan)

    @property
    def verdict(self) -> str:
        """The conclusion about the mean, in one sentence."""
        if self._statistics is None:
            return f"The check was not run, because {get_skip_reason(self._fit)}."
        clause = format_verdict(self._fit, self._statistics)
        return f"{clause[0].upper()}{clause[1:]}."

    @property
    def faults(self) -> tuple[str, ...]:
        """The terms whose departure is both significant and not negligible, worst first."""
        return tuple(term.label for term in self._terms if term.is_fault)

    @property
    def worst_fault(self) -> TermResult | None:
        """The test result of the first of `faults`."""
        return next((term for term in self._terms if term.is_fault), None)

    @property
    def suggestion(self) -> Suggestion | None:
        """A `formula` that edits only terms in `faults` and has a significantly lower `cv_rmse`."""
        return self._search_result[0] if self._search_result else None

    @property
    def formula(self) -> str | None:
        """The suggested formula, or None."""
        return self.suggestion.formula if self.suggestion else None

    @property
    def formula_changes(self) -> tuple[list[str], list[str]]:
        """The terms that `formula` adds, and those that it removes."""
        return self._search_result.changes if self._search_result else ([], [])

    @cached_property
    def assumptions(self) -> dict[str, Assumption]:
        """By name: whether each `holds` (None if not checked), the `detail`, and any `p`."""
        if (statistics := self._statistics) is None:
            return {}
        holds = False if self.faults else None if statistics.inconclusive_reason else True
        return {
            "mean": Assumption(holds, self.verdict, self.p),
            "even spread": assumptions.run_homoskedasticity_test(statistics),
            "independence": assumptions.run_independence_test(statistics.correlations),
            "Gaussian tails": assumptions.run_normality_test(statistics.full_sums),
            "no dominant row": assumptions.assess_influence(self.influential_rows),
        }

    @cached_property
    def trust(self) -> dict[str, Trust]:
        """For predictions, and robust and classical standard errors: `trusted` and `reason`."""
        statistics = self._statistics
        return assess_trust(self._fit, statistics, self.assumptions) if statistics else {}

    @cached_property
    def influential_rows(self) -> dict[str, np.ndarray]:
        """`row, residual, leverage, cooks_distance` of the ten most influential rows."""
        if self._statistics is None or not is_least_squares(self._fit):
            return {"row": np.empty(0, np.int64)}
        fit, table = self._fit.statistics, self._statistics.full_sums.influential
        row, residual, leverage, distance = table[table[:, 3] > 0].T
        return {
            "row": row.astype(np.int64),
            "residual": residual * fit.cv_rmse,
            "leverage": leverage,
            "cooks_distance": distance * (fit.cv_rmse / fit.sigma) ** 2 / max(fit.effective_df, 1),
        }

    @property
    def notes(self) -> tuple[str, ...]:
        """The limitations of this check."""
        if (statistics := self._statistics) is None:
            return ()
        row_count, n, notes = statistics.row_count, self._fit.n, []
        if row_count != n:
            notes.append(f"The mean was tested on a random sample of {row_count:,} of {n:,} rows.")
        unit, min_count = "rows", _LOW_POWER_ROWS
        if statistics.group_count != row_count:
            unit, min_count = "independent clusters or time blocks", _LOW_POWER_GROUPS
        if statistics.group_count < min_count and self._terms and self.assumptions["mean"].holds:
            notes.append(f"With so few {unit}, only a large departure would be detected.")
        if not is_least_squares(self._fit):
            notes.append("For this smoother the test uses held-out residuals, so p is approximate.")
        return tuple(notes)

    def to_frame(self) -> Any:
        """Return `term, p, gain`, worst first. Each `p` is adjusted for all the terms tested.

        `gain` is the fraction of the out-of-sample mean squared error that the term would remove.
        """
        source = self._fit.operator.training.source
        return make_table(self.columns(), source.pandas_index is not None)

    def columns(self) -> dict[str, Any]:
        """Return the columns of `to_frame` as arrays."""
        return {
            "term": np.array([term.label for term in self._terms], str),
            "p": np.array([term.p for term in self._terms]),
            "gain": np.array([term.gain for term in self._terms]),
        }

    def make_residual_panels(
        self, max_count: int
    ) -> list[tuple[TermResult, CurvePanel | HeatmapPanel]]:
        """Return the worst terms with their panels. A pair is included only if it is a fault."""
        if (statistics := self._statistics) is None:
            return []
        terms = [term for term in self._terms if term.is_fault or not term.is_pair] or self._terms
        return [(term, make_residual_panel(term, statistics.sample)) for term in terms[:max_count]]

    def plot(self) -> Figure:
        """Plot the smoothed residuals against the worst terms, with simultaneous 95% bands."""
        if not self._terms:
            raise DataError(f"there is nothing to plot. {self.verdict}")
        return plot_panels([panel for _, panel in self.make_residual_panels(6)])

    def summary(self) -> Summary:
        """Return what `print` shows."""
        heading = self._fit.statistics.format_heading(self._fit.formula)
        above = [*heading, "", self.verdict, *self._format_advice()]
        if self._statistics is None:
            return Summary(above, [], [])
        table = [["misspecification test", "p", "gain", ""]]
        count = min(max(sum(term.is_significant for term in self._terms), 3), _MAX_PRINTED_TERMS)
        for term in self._terms[:count]:
            status = "at fault" if term.is_fault else "negligible" * term.is_significant
            gain = format_percent(term.gain) if term.is_significant else "-"
            table.append([term.label, format_probability(term.p), gain, status])
        if (rest := len(self._terms) - count) > 0:
            table.append([f"... and {format_count(rest, 'more term')}, in to_frame() and --json"])
        below = []
        for name, label in _ASSUMPTION_LABELS.items():
            answer, evidence = assumptions.format_assumption(self.assumptions[name])
            below.append(f"{label}? {answer.capitalize()}: {evidence}.")
        below.append("")
        for name, (trusted, reason) in self.trust.items():
            label = name.replace("errors", "standard errors")
            below.append(f"Trust the {label}? {'Yes' if trusted else 'No'}: {reason}.")
        return Summary(above, table if self._terms else [], below, self.notes)

    def __repr__(self) -> str:
        # The formula is not wrapped, so that it can be pasted.
        formula = f"\n\nTry:\n  {escape_nonprintable(self.formula)}" if self.formula else ""
        return self.summary().text() + formula

    def _repr_html_(self) -> str:
        above, table, below, notes = self.summary()
        formula = ["", f"Try: {self.formula}"] if self.formula else []
        return Summary(above, table, [*below, *formula], notes).html()

    @property
    def _terms(self) -> list[TermResult]:
        return self._statistics.terms if self._statistics else []

    @cached_property
    def _search_result(self) -> SearchResult | None:
        with self._fit.operator.layout.configure_execution():
            faults = [term for term in self._terms if term.is_fault]
            return self._search.suggest_formula(faults) if self._search else None

    def _format_advice(self) -> list[str]:
        if (worst := self.worst_fault) is None:
            return []
        lines = [
            f"It is {worst.describe_location()}.",
            f"Fitting that pattern would remove {format_percent(worst.gain)} of the squared error.",
        ]
        if self._search is None:
            return [*lines, "Try a more flexible setting, or compare smoothers."]
        kind = "forward" if self._search.time else "out-of-sample"
        if self._search_result is None:
            advice = "Transform the response, or compare smoothers."
            return [*lines, f"No formula edit lowers the {kind} RMSE significantly. {advice}"]
        (_, after, before), edited, _ = self._search_result
        if worst not in edited and not worst.alternative.is_fitted_value:
            lines.append(f"No edit of that term lowers the {kind} RMSE significantly.")
        return [
            *lines,
            f"The formula below edits {format_list([term.label for term in edited], 6)}, and "
            f"lowers the {kind} RMSE from {format_number(before)} to {format_number(after)}.",
        ]
