"""Coefficients with their standard errors under one covariance estimator."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hatmatrix.data.output_frames import make_term_table
from hatmatrix.display.coefficients import format_coefficient_table
from hatmatrix.display.summary import Summary
from hatmatrix.errors import validate_keywords, validate_level
from hatmatrix.formula.names import CoefficientMapping
from hatmatrix.formula.term_spans import list_term_spans
from hatmatrix.inference.covariance.estimate import CovarianceEstimate
lazy from hatmatrix.inference.hypothesis.region import Region
lazy from hatmatrix.inference.hypothesis.results import (
    HypothesisTest,
    TestTable,
    run_anova,
    run_hypothesis_test,
)


class Inference:
    """The coefficient table of `fit` under one covariance."""

    def __init__(self, estimate: CovarianceEstimate, pandas: bool, fit: Any) -> None:
        self.fit = fit
        self._estimate, self._model, self._pandas = estimate, estimate.model, pandas
        self._design = estimate.model.design

    @property
    def se(self) -> Mapping[str, float]:
        """Standard errors by name, NaN where one cannot be estimated."""
        return CoefficientMapping(self._design.names, self._estimate.se)

    @property
    def covariance_estimator(self) -> Any:
        return self._estimate.estimator

    @property
    def description(self) -> str:
        """The covariance estimator and its df, in words."""
        return self._estimate.description

    @property
    def notes(self) -> tuple[str, ...]:
        """Caveats about these standard errors."""
        return tuple(self._estimate.notes)

    @cached_property
    def vcov(self) -> np.ndarray:
        """The covariance matrix of the coefficients, NaN where the standard error is."""
        se = self._estimate.se
        factor = self._model.solution.correlation_factor
        correlations = self._model.to_correlation_matrix(
            factor @ self._estimate.covariance.matrix @ factor.T
        )
        matrix = se[:, None] * correlations * se
        matrix.flags.writeable = False
        return matrix

    @cached_property
    def draws(self) -> np.ndarray:
        """A bootstrap's coefficients, a row for each draw. NaN where one is undetermined."""
        draws = self._estimate.draws
        draws.flags.writeable = False
        return draws

    @property
    def degenerate(self) -> int:
        """How many of a bootstrap's resamples leave some coefficient undetermined."""
        return int(np.isnan(self.draws[:, self._model.design_indices]).any(axis=1).sum())

    def test(self, hypothesis: str | Sequence[str]) -> HypothesisTest:
        """Test linear restrictions together, as in ``test("a = b, 2 * c + d = 1")``.

        The result has `statistic` (F), `df_num`, `df_denom` and `p`. A name alone is taken as zero.
        """
        return run_hypothesis_test(self._estimate, hypothesis, self._pandas)

    def estimate_contrast(self, expression: str | Sequence[str] | Mapping[str, str]) -> Any:
        """Return the `Estimates` of `Fit.estimate_contrast`, under this covariance."""
        return self.fit._estimate_contrast(expression, self._estimate)

    def anova(self) -> TestTable:
        """Test each term's coefficients together, given all terms that do not contain it."""
        return run_anova(self._estimate, self._pandas)

    @validate_keywords
    def region(self, names: Sequence[str], level: float = 0.95) -> Region:
        """Return the joint confidence region of some coefficients, with `contains` and `plot`."""
        return Region(self._estimate, names, level, self._pandas)

    def to_frame(self, level: float = 0.95) -> Any:
        """Return `term, estimate, se, df, t, p, lower, upper`, with intervals at this level."""
        return make_term_table(self.columns(level), self._pandas)

    def columns(self, level: float = 0.95) -> dict[str, Any]:
        """Return the columns of `to_frame` as a list of names and arrays."""
        validate_level(level)
        estimates = self._model.to_design_order(self._model.solution.coefficients)
        se, df = self._estimate.se.copy(), self._estimate.df.copy()
        t = estimates / np.where(se > 0, se, np.nan)
        p = self._estimate.compute_p_values(estimates)
        lower, upper = self._estimate.compute_interval_offsets(level)
        return {
            "term": list(self._design.names),
            "estimate": estimates,
            "se": se,
            "df": df,
            "t": t,
            "p": p,
            "lower": estimates + lower,
            "upper": estimates + upper,
        }

    def summary(self, level: float = 0.95, *, max_rows: int | None = None) -> Summary:
        """Return what `print` shows, or as many as `max_rows` coefficients."""
        terms = list_term_spans(self._design)
        table = format_coefficient_table(self.columns(level), level, terms, max_rows)
        return Summary([], table, [f"Standard errors: {self.description}."], self.notes)

    def __repr__(self) -> str:
        return self.summary().text()

    def _repr_html_(self) -> str:
        return self.summary().html()
