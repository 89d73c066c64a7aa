"""The penalty on a factor: the sum of the squared deviations of its levels from their mean.

It is the ridge penalty on orthonormal contrasts. Those are written here as combinations of the
design's columns, so no fit depends on the coding or on the reference level.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from scipy.linalg import helmert

from hatmatrix.engine.layout import Layout
from hatmatrix.engine.totals import Totals
from hatmatrix.errors import OptionError, quote
from hatmatrix.formula.design import Design
from hatmatrix.formula.syntax import Node
from hatmatrix.formula.terms import Term
from hatmatrix.model.smoother import is_number
from hatmatrix.smoothers.penalized.terms import PenalizedTerm

# A relative eigenvalue below this belongs to a contrast that the rows do not determine.
_RANK_TOLERANCE = 1e-11


def validate_penalty(name: str, value: Any) -> None:
    if value is not None and not (is_number(value) and value >= 0):
        raise OptionError(
            f"{name} must be zero or more, got {quote(value)}. Omit it to have it tuned."
        )


def to_log(alpha: float | None) -> float:
    """Return a setting as the `log_multiplier` of a `PenalizedTerm`."""
    return np.nan if alpha is None else math.log(alpha) if alpha else -np.inf


def list_factor_terms(design: Design) -> dict[str, Term]:
    """Return the terms that have a factor, by name. ``i()`` keeps its reference: it is none."""
    return {
        name: term
        for name, term in zip(design.term_columns, design.formula.terms, strict=True)
        if any(v.text in design.levels for v in term) and all(v.alias != "i" for v in term)
    }


class FactorCoding:
    """Expresses functions of the levels as combinations of the columns of a raw block."""

    def __init__(self, design: Design, layout: Layout) -> None:
        self._design, self._width, self._terms = design, layout.width, design.formula.terms
        indices = np.argsort(layout.order)
        spans = (indices[span.start : span.stop] for span in design.term_columns.values())
        self.columns = dict(zip(self._terms, spans, strict=True))

    def make_constant(self) -> np.ndarray:
        """Return the combination that is 1 in every row, shape (p, 1). Zero if there is none."""
        return self.express_product({})

    def make_terms(
        self, terms: Iterable[Term], gram: np.ndarray, totals: Totals
    ) -> list[PenalizedTerm]:
        """Return `terms` with their penalties. `gram` is that of the raw block's p columns."""
        constant = self.make_constant()
        means, results = constant.T @ gram / totals.total_weight, []
        for term in terms:
            basis = self.express_product({v: self._make_contrasts(term, v) for v in term})
            basis -= constant @ (mean := means @ basis)
            used = np.flatnonzero(basis.any(axis=1))
            products = basis[used].T @ gram[np.ix_(used, used)] @ basis[used]
            squares = products.diagonal() + totals.total_weight * mean[0] ** 2
            scales = self._compute_scales(term, squares / totals.total_weight)
            values, axes = np.linalg.eigh(products / scales / scales[:, None])
            is_kept = values > _RANK_TOLERANCE * (squares / scales**2).max()
            basis = basis / scales @ (axes[:, is_kept] / np.sqrt(values[is_kept]))
            penalties = totals.total_weight / totals.n / values[None, is_kept]
            results.append(PenalizedTerm(basis, penalties))
        return results

    def express_product(self, functions: Mapping[Node, np.ndarray], stop: Any = None) -> np.ndarray:
        """Return the products of `functions`, the first varying fastest, from terms before `stop`.

        Each function has a row for each level of its variable, or for each of its columns. A
        contrast is a constant plus a combination of coded columns, so a product of contrasts also
        draws on the terms of lower order.
        """
        result = np.zeros((self._width, math.prod(f.shape[1] for f in functions.values())))
        if not functions and self._design.formula.intercept:
            result[0] = 1.0
            return result
        for index, term in enumerate(self._terms[:stop]):
            others = [variable for variable in term if variable not in functions]
            if len(term) - len(others) < len(functions) or not all(
                self._is_fully_coded(term, variable) for variable in others
            ):
                continue
            codings = {v: self._get_coding(term, v) for v in term}
            parts = [_split_constant(c, functions.get(v)) for v, c in codings.items()]
            for choice in itertools.product((0, 1), repeat=len(term)):
                matrices = [part[k] for part, k in zip(parts, choice, strict=True)]
                if not all(matrix.any() for matrix in matrices):
                    continue
                product = reduce(np.kron, reversed(matrices))
                if all(choice):
                    result[self.columns[term]] += product
                else:
                    lower_order = dict(itertools.compress(codings.items(), choice))
                    result += self.express_product(lower_order, index) @ product
            break
        return result

    def _get_coding(self, term: Term, variable: Node) -> np.ndarray:
        if variable.text in self._design.levels:
            return self._design.get_coding(term, variable)
        return np.eye(self._design.widths.get(variable.text, 1))

    def _is_fully_coded(self, term: Term, variable: Node) -> bool:
        levels = self._design.levels.get(variable.text, ())
        return len(levels) == self._get_coding(term, variable).shape[1]

    def _make_contrasts(self, term: Term, variable: Node) -> np.ndarray:
        level_count, column_count = self._get_coding(term, variable).shape
        return np.eye(level_count) if level_count == column_count else helmert(level_count).T

    def _compute_scales(self, term: Term, mean_squares: np.ndarray) -> np.ndarray:
        """Return the RMS of each column's numeric multiplier, so that its units are irrelevant."""
        axes = tuple(k for k, v in enumerate(term) if v.text in self._design.levels)
        if len(axes) == len(term):
            return np.ones(len(mean_squares))
        shape = [self._get_coding(term, variable).shape[1] for variable in term]
        sums = mean_squares.reshape(shape, order="F").sum(axes, keepdims=True)
        return np.broadcast_to(np.sqrt(np.where(sums > 0, sums, 1.0)), shape).ravel(order="F")


def _split_constant(coding: np.ndarray, functions: np.ndarray | None) -> Sequence[np.ndarray]:
    """Return c and D such that `functions`, by default a column of ones, is ``c + coding @ D``."""
    functions = np.ones((len(coding), 1)) if functions is None else functions
    if len(coding) == coding.shape[1]:
        return np.zeros((1, functions.shape[1])), functions
    return np.split(
        np.linalg.solve(np.column_stack([np.ones(len(coding)), coding]), functions), [1]
    )
