"""The result of least squares with absorbed fixed effects."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

from hatmatrix.data.output_frames import make_table
from hatmatrix.diagnostics.fit_statistics import FitStatistics
from hatmatrix.diagnostics.influence import compute_row_influence
from hatmatrix.diagnostics.observations import Columns
from hatmatrix.diagnostics.statistics_builder import (
    GoodnessOfFit,
    compute_log_likelihood,
    compute_smoother_statistics,
    make_linear_notes,
)
from hatmatrix.display.summary import Summary, format_number
from hatmatrix.errors import format_count, quote, quote_list
from hatmatrix.inference.absorbed.estimate import estimate_covariance
from hatmatrix.inference.covariance.default import select_default_covariance
from hatmatrix.inference.covariance.registry import resolve_estimator
from hatmatrix.linear.absorption.operator import AbsorbedOperator
from hatmatrix.model.spec import ModelSpec
from hatmatrix.results.linear import LinearFit
lazy from hatmatrix.linear.absorption.labels import tabulate_effects

# Above these sizes, printing a fit does not compute its leverages.
_MAX_SUMMARY_EFFECTS, _MAX_SUMMARY_ROWS = 1_000, 500_000


class _LazyStatistics(FitStatistics):
    """Computes the fields that need leverages when they are first read."""

    model: AbsorbedOperator

    @cached_property
    def _held_out(self) -> FitStatistics:
        with self.model.layout.configure_execution():
            return compute_smoother_statistics(self.model)

    cv_rmse = property(lambda self: self._held_out.cv_rmse)
    constant_cv_rmse = property(lambda self: self._held_out.constant_cv_rmse)
    cv_method = property(lambda self: self._held_out.cv_method)

    def _replace(self, **changes: Any) -> Any:
        return FitStatistics(*(changes.get(name, getattr(self, name)) for name in self._fields))


@dataclass(frozen=True, eq=False, repr=False)
class AbsorbedFit(LinearFit):
    """A least-squares fit whose formula has fixed effects after ``|``."""

    operator: AbsorbedOperator

    @classmethod
    def _from_operator(cls, model: Any, spec: ModelSpec) -> Self:
        frame, totals, encoder = model.training.rows, model.totals, model.encoder
        notes: tuple[str, ...] = ()
        cov = spec.cov
        if cov is None:
            counts = {
                f.label: len(i) for f, i in zip(encoder.factors, encoder.indexes, strict=True)
            }
            unit = spec.panel or encoder.factors[0].label
            cov, notes = select_default_covariance(frame.inputs, unit, spec.time, counts.get(unit))
        estimate = estimate_covariance(resolve_estimator(cov), model)
        total, _, rss = model.sums_of_squares
        statistics = _LazyStatistics(
            method=model.method,
            n=totals.n,
            rows=totals.row_count,
            dropped_rows=frame.dropped_rows,
            weights=frame.inputs.weights,
            counts=frame.inputs.counts,
            effective_df=float(totals.n - model.residual_df),
            sigma=math.sqrt(rss / model.residual_df) if model.residual_df > 0 else math.nan,
            cv_rmse=math.nan,
            constant_cv_rmse=math.nan,
            cv_method="",
            notes=(*frame.notes, *_make_notes(model), *notes),
            has_sampling_weights=model.has_sampling_weights,
        )
        statistics.model = model
        goodness = GoodnessOfFit(compute_log_likelihood(totals, rss), _compute_r2(rss, total))
        return cls(model, statistics, goodness, estimate, spec=spec)

    @property
    def absorbed(self) -> Mapping[str, int]:
        """The number of levels of each absorbed factor, after singletons are removed."""
        encoder = self.operator.encoder
        return {f.label: len(i) for f, i in zip(encoder.factors, encoder.indexes, strict=True)}

    @property
    def singletons(self) -> int:
        """The number of rows removed because each was alone in a level, directly or in turn."""
        return self.operator.encoder.singleton_count

    @property
    def within_r2(self) -> float:
        """The fraction of the variance left by the fixed effects that the regressors explain."""
        total, within, rss = self.operator.sums_of_squares
        return _compute_r2(rss, within) if within > 1e-20 * total else math.nan

    def get_fixed_effects(self) -> Any:
        """Return a frame of `factor`, `level`, `estimate`, `row_count` and `component`.

        The first factor holds the intercept, and the first level of each other one is zero. Effects
        can be compared only within a connected component of the two largest factors. Components
        are numbered from 0 by decreasing size; -1 marks a level that spans several.
        """
        return make_table(tabulate_effects(self.operator), self._uses_pandas)

    def summary(self, level: float = 0.95, *, max_rows: int | None = None) -> Summary:
        """Return what `print` shows, with intervals at `level` and up to `max_rows` terms."""
        _, table, footer, _ = self.inference().summary(level, max_rows=max_rows)
        statistics, model = self.statistics, self.operator
        heading = statistics.format_heading(self.formula)
        if self.singletons:
            heading[1] = f"{heading[1][:-1]}; {format_count(self.singletons, 'singleton')} removed."
        factors = [
            f"{factor.label} ({format_count(count, 'level')}"
            + "".join(f", slope on {slope.label}" for slope in factor.slopes)
            + ")"
            for factor, count in zip(model.encoder.factors, self.absorbed.values(), strict=True)
        ]
        heading.append(f"Absorbed fixed effects: {', '.join(factors)}.")
        is_quick = not isinstance(statistics, _LazyStatistics) or (
            model.transform.system.size <= _MAX_SUMMARY_EFFECTS
            and statistics.rows <= _MAX_SUMMARY_ROWS
        )
        rmse = "Out-of-sample RMSE: computed on first use, as cv_rmse."
        footer = [
            *footer,
            f"Within R²: {format_number(self.within_r2, 3)}.",
            self._cv_statistics.format_cv_rmse() if is_quick else rmse,
        ]
        return Summary(heading, table if model.design.names else [], footer, self.notes)

    @property
    def _holdout_statistics(self) -> FitStatistics:
        method = f"{self.statistics.cv_method}, for new rows of known levels"
        return self.statistics._replace(cv_method=method)

    @property
    def _row_influence(self) -> Callable[..., Columns]:
        rank = self.n - self.operator.residual_df
        return partial(compute_row_influence, self.sigma, self.operator.residual_df, rank)


def _compute_r2(rss: float, total: float) -> float:
    return max(1 - rss / total, 0.0) if total > 0 else math.nan


def _make_notes(model: AbsorbedOperator) -> list[str]:
    notes, encoder = [], model.encoder
    if names := [model.design.names[k] for k in sorted(model.absorbed_columns)]:
        labels = ", ".join(quote(factor.label) for factor in encoder.factors)
        notes.append(
            f"Aliased, so left out: {quote_list(names, 6)}. The fixed effects of {labels} absorb "
            f"{'it' if len(names) == 1 else 'them'}."
        )
    return notes + make_linear_notes(model)
