"""The public results of hypothesis tests and of the analysis of variance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hatmatrix.data.output_frames import make_table
from hatmatrix.display.summary import Summary, format_number, format_probability, truncate_middle
from hatmatrix.errors import OptionError, quote
from hatmatrix.inference.covariance.estimate import CovarianceEstimate
from hatmatrix.inference.hypothesis.parser import parse_restrictions
from hatmatrix.inference.hypothesis.wald import WaldTest, run_wald_tests, whiten_restrictions

_COLUMNS = ("statistic", "df_num", "df_denom", "p")


@dataclass(frozen=True, eq=False, repr=False)
class TestTable:
    """A table of F tests. Print it, or take `to_frame()`."""

    _title: str
    _heading: str
    _labels: Sequence[str]
    _tests: Sequence[WaldTest]
    _description: str
    _pandas: bool

    @property
    def notes(self) -> tuple[str, ...]:
        """The reason for each test that is NaN."""
        pairs = zip(self._labels, self._tests, strict=True)
        return tuple(f"No test of {quote(label)}: {t.note}." for label, t in pairs if t.note)

    def to_frame(self) -> Any:
        """Return `statistic` (F), `df_num`, `df_denom` and `p`, after the term or hypothesis."""
        values = {name: np.array([getattr(t, name) for t in self._tests]) for name in _COLUMNS}
        return make_table({self._heading: list(self._labels), **values}, self._pandas)

    def __getitem__(self, column: str) -> Any:
        return self.to_frame()[column]

    def summary(self) -> Summary:
        table = [[self._heading, "F", "df", "denominator df", "p"]]
        for label, test in zip(self._labels, self._tests, strict=True):
            denominator = "-" if math.isnan(test.df_denom) else f"{test.df_denom:.1f}"
            values = (
                format_number(test.statistic),
                str(test.df_num),
                denominator.removesuffix(".0"),
            )
            table.append([truncate_middle(label, 48), *values, format_probability(test.p)])
        return Summary([self._title], table, [f"Standard errors: {self._description}."], self.notes)

    def __repr__(self) -> str:
        return self.summary().text()

    def _repr_html_(self) -> str:
        return self.summary().html()


class HypothesisTest(TestTable):
    """The test of one hypothesis, which may have several restrictions."""

    @property
    def statistic(self) -> float:
        """F. For a single restriction it is t²."""
        return self._tests[0].statistic

    @property
    def df_num(self) -> int:
        """The number of restrictions, not counting those that the others imply."""
        return self._tests[0].df_num

    @property
    def df_denom(self) -> float:
        return self._tests[0].df_denom

    @property
    def p(self) -> float:
        return self._tests[0].p


def run_hypothesis_test(
    estimate: CovarianceEstimate, hypothesis: Any, pandas: bool
) -> HypothesisTest:
    parts = hypothesis if isinstance(hypothesis, list | tuple) else [hypothesis]
    if not all(isinstance(part, str) for part in parts):
        raise OptionError(
            f"hypothesis must be text such as 'a = b, c = 0', or a list of strings; "
            f"got {quote(hypothesis)}."
        )
    text = ", ".join(parts)
    matrix, values = parse_restrictions(text, estimate.model.design.names)
    tests = _run_tests(estimate, [(matrix, values, 0)])
    return HypothesisTest("Wald test", "hypothesis", [text], tests, estimate.description, pandas)


def run_anova(estimate: CovarianceEstimate, pandas: bool) -> TestTable:
    """Test each term given all the others, except those that contain it."""
    design, estimated = estimate.model.design, set(estimate.model.design_indices.tolist())
    spans = [[k for k in span if k in estimated] for span in design.term_columns.values()]
    terms = [set(term) for term in design.formula.terms]
    hypotheses = []
    for term, columns in zip(terms, spans, strict=True):
        containing = [
            k for other, span in zip(terms, spans, strict=True) if term < other for k in span
        ]
        hypotheses.append(
            (make_selection_matrix(containing + columns, len(design.names)), 0.0, len(containing))
        )
    title = "Each term, given all that do not contain it (type II)"
    tests = _run_tests(estimate, hypotheses)
    return TestTable(title, "term", list(design.term_columns), tests, estimate.description, pandas)


def make_selection_matrix(columns: Sequence[int], width: int) -> np.ndarray:
    """Return the restrictions that each select one of these coefficients."""
    return (np.array(columns, int)[:, None] == np.arange(width)).astype(float)


def _run_tests(
    estimate: CovarianceEstimate,
    hypotheses: Sequence[tuple[np.ndarray, Any, int]],
) -> list[WaldTest]:
    from_table = [_test_single_coefficient(estimate, *hypothesis) for hypothesis in hypotheses]
    remaining = [
        whiten_restrictions(estimate.model, *h)
        for h, t in zip(hypotheses, from_table, strict=True)
        if not t
    ]
    joint = iter(run_wald_tests(estimate, remaining))
    return [test or next(joint) for test in from_table]


def _test_single_coefficient(
    estimate: CovarianceEstimate,
    matrix: np.ndarray,
    values: Any,
    conditioning_count: int,
) -> WaldTest | None:
    """Test a single coefficient from the coefficient table, with no pass over the rows."""
    if conditioning_count or np.count_nonzero(matrix) != 1:
        return None
    k = int(np.flatnonzero(matrix)[0])
    if not estimate.se[k] > 0:
        return None
    model = estimate.model
    distance = model.to_design_order(model.solution.coefficients) - values / matrix[0, k]
    statistic, df = float(distance[k] / estimate.se[k]) ** 2, float(estimate.df[k])
    p = estimate.compute_p_values(distance)[k]
    return WaldTest(statistic, 1, df, float(p))
