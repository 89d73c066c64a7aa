"""Search for a formula edit that lowers the out-of-sample RMSE by more than selection explains."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hatmatrix.data.columns import to_categorical
from hatmatrix.data.in_memory import InMemorySource
from hatmatrix.diagnostics.check.alternatives import Alternative
from hatmatrix.diagnostics.check.formula_edits import (
    find_changed_terms,
    format_edited_formula,
    format_formula,
    get_term_texts,
    iter_edits,
)
from hatmatrix.diagnostics.check.specification_test import CheckedFit
from hatmatrix.diagnostics.check.term_result import MIN_GAIN, TermResult
from hatmatrix.diagnostics.cross_validation import (
    Fold,
    FoldPlan,
    PairedScores,
    is_factor,
    plan_folds,
    sample_rows,
)
from hatmatrix.diagnostics.observations import compute_observations
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.design_builder import build_model_frame
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.inference.covariance.estimator import CovarianceEstimator
from hatmatrix.linear.least_squares import fit_least_squares
lazy from hatmatrix.inference.covariance.cluster import Cluster

_MAX_ROWS = 20_000
_MAX_STEPS = 6
# The test is of a paired difference in held-out error, whose mean is negative for a useless term.
# At this level such a column passes with probability 0.005, and a gain from one row never does.
_CONFIDENCE = 0.85
_MIN_RMSE_GAIN = MIN_GAIN / 4  # a fraction of the RMSE

type Terms = tuple[str, ...]


class Suggestion(NamedTuple):
    """A better formula, its out-of-sample RMSE, and that of the fit by the same method."""

    formula: str
    cv_rmse: float
    before: float


class SearchResult(NamedTuple):
    """A suggestion, the faults whose edits it contains, and the terms that it adds and removes."""

    suggestion: Suggestion
    faults: list[TermResult]
    changes: tuple[list[str], list[str]]


class FormulaSearch:
    """Scores edits of a linear fit's formula on a sample of the rows.

    With a time column, later rows are predicted from earlier ones. With clusters that have no
    fixed effects, entire clusters are held out. Otherwise residuals are leave-one-out.
    """

    def __init__(
        self, fit: CheckedFit, dependence: CovarianceEstimator | None, time: str | None = None
    ) -> None:
        self._fit, design = fit, fit.operator.design
        self._formula, self._terms = design.formula, get_term_texts(design.formula)
        self._columns = list(dependence.required_columns) if dependence else []
        self.time = time or (dependence.time_column if dependence else None)
        self._cluster = next(iter(dependence.cluster_columns), None) if dependence else None
        self._held_out_cluster = None if is_factor(design, self._cluster) else self._cluster
        if design.formula.absorbed:
            # Held-out rows need their own effects, and a combination of columns is not a column.
            names, self._held_out_cluster = fit.operator.training.source.names, None
            self._columns = [name for name in self._columns if name in names]
            self._cluster = self._cluster if self._cluster in names else None
        self._widths: dict[Terms, int | None] = {}
        # A trial costs O(columns^3).
        self.max_steps = _MAX_STEPS if len(design.names) < 500 else 1

    def estimate_gain(self, alternative: Alternative) -> float:
        """Return the fraction of the mean squared error that the selected edit removes."""
        terms = self._select_edit(self._terms, alternative)
        if terms == self._terms:
            return 0.0
        return 1 - (self._scores.rmse[terms] / self._scores.rmse[self._terms]) ** 2

    def suggest_formula(self, faults: Sequence[TermResult]) -> SearchResult | None:
        """Edit each fault in turn."""
        terms = self._terms
        edited: list[TermResult] = []
        for fault in [f for f in faults if not f.alternative.is_fitted_value][: self.max_steps]:
            if (selected := self._select_edit(terms, fault.alternative)) != terms:
                terms, edited = selected, [*edited, fault]
        if not edited:
            return None
        formula = format_formula(self._formula, terms)
        if self.time is not None:
            after, before = (self._scores.rmse[key] for key in (terms, self._terms))
        else:
            # Only clusters change `cv_rmse`, so the cheapest estimator of each kind serves.
            cov = Cluster(self._cluster, kind="CR1") if self._cluster else "HC1"
            try:
                after = self._fit.refit(formula=formula, cov=cov).cv_rmse
                is_comparable = self._fit.covariance_estimator.cluster_columns[:1] == (
                    (self._cluster,) if self._cluster else ()
                )
                before = (self._fit if is_comparable else self._fit.refit(cov=cov)).cv_rmse
            except HatmatrixError:
                # Such as the logarithm of a zero that was not in the sample.
                return None
        if not after**2 <= (1 - MIN_GAIN) * before**2:
            return None
        suggestion = Suggestion(format_edited_formula(self._formula, terms), after, before)
        return SearchResult(suggestion, edited, find_changed_terms(self._formula, terms))

    def _select_edit(self, terms: Terms, alternative: Alternative) -> Terms:
        """Select one edit of `terms` by penalized RMSE. Return it if its gain is significant."""
        if self._score_terms(terms) is None:
            return terms
        rmse, row_count = self._scores.rmse, self._sample.size
        # Cross-validation charges a column about as much as AIC does. This raises it to BIC.
        column_penalty = (math.log(row_count) - 2) / (2 * row_count)
        criteria = {
            candidate: rmse[candidate] * math.exp(column_penalty * width)
            for candidate in (edit.apply(terms) for edit in iter_edits(self._formula, alternative))
            if (width := self._score_terms(candidate))
            and rmse[candidate] < (1 - _MIN_RMSE_GAIN) * rmse[terms]
        }
        best = min(criteria, key=criteria.__getitem__, default=terms)
        return best if self._scores.is_better(best, terms, _MIN_RMSE_GAIN, _CONFIDENCE) else terms

    def _score_terms(self, terms: Terms) -> int | None:
        """Add a model to the scores and return its column count, or None if it is unusable."""
        if terms not in self._widths:
            self._widths[terms] = None
            with suppress(HatmatrixError):
                text = format_formula(self._formula, terms)
                missing = "impute" if self._fit.operator.design.states.imputation.values else "drop"
                frame = build_model_frame(
                    text,
                    self._sample,
                    self._fit.statistics.weights,
                    missing=missing,
                    allows_absorbed=True,
                )
                residuals, is_unpredictable = self._compute_residuals(frame)
                if terms == self._terms:
                    self._baseline = residuals, is_unpredictable
                is_lost = is_unpredictable & ~self._baseline[1]
                # An edit earns nothing on rows that it cannot predict, and must predict new times.
                if not (self.time and is_lost.any()):
                    self._scores.add_model(terms, np.where(is_lost, self._baseline[0], residuals))
                    self._widths[terms] = len(frame.design.names)
        return self._widths[terms]

    def _compute_residuals(self, frame: ModelFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return held-out residuals, and a mask of rows with leverage 1 or an unseen level."""
        if self._plan is None:
            rows = compute_observations(fit_least_squares(frame))
            residuals = np.full(self._sample.size, np.nan)
            residuals[rows["row"]] = rows["loo_residual"]
            return np.nan_to_num(residuals), np.isnan(residuals)
        folds = [Fold.from_split(frame, self._sample, split) for split in self._plan.splits]
        return (
            np.concatenate([f.compute_residuals(fit_least_squares(f.training)) for f in folds]),
            np.concatenate([np.bincount(fold.query_rows) > 1 for fold in folds]),
        )

    @cached_property
    def _sample(self) -> InMemorySource:
        rate, mask = _MAX_ROWS / self._fit.statistics.n, None
        if self._formula.absorbed and rate < 1:
            rate, mask = self._fit.operator.sample_levels(rate)
        return sample_rows(
            self._fit.operator.training.rows, rate, self._columns, expand_counts=True, mask=mask
        )

    @cached_property
    def _plan(self) -> FoldPlan | None:
        if self.time is None and self._held_out_cluster is None:
            return None
        return plan_folds(self._sample, self._held_out_cluster, self.time)

    @cached_property
    def _scores(self) -> PairedScores[Terms]:
        sample, name = self._sample, self._fit.statistics.weights
        rows = groups = np.arange(sample.size)
        if self._plan is not None:
            rows, groups = self._plan.test_rows, self._plan.groups
        elif self._cluster is not None:
            groups = to_categorical(sample.values[self._cluster]).codes
        weights = np.ones(sample.size) if name is None else sample.get_numbers(name)
        return PairedScores(weights[rows], groups[rows])
