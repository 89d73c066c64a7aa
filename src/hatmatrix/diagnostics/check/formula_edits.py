"""Candidate formula edits for a pattern in the residuals."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hatmatrix.diagnostics.check.alternatives import Alternative
from hatmatrix.formula.absorbed import split_absorbed
from hatmatrix.formula.expressions import iter_row_inputs
from hatmatrix.formula.grammar import parse_formula
from hatmatrix.formula.terms import Formula


class Edit(NamedTuple):
    add: str
    remove: frozenset[str] = frozenset()

    def apply(self, terms: Sequence[str]) -> tuple[str, ...]:
        """Insert `add` at the index of the first removed term, or else append it."""
        edited = (self.add if term in self.remove else term for term in terms)
        return tuple(dict.fromkeys([*edited, self.add]))


def get_term_texts(formula: Formula) -> tuple[str, ...]:
    return tuple(":".join(variable.text for variable in term) for term in formula.terms)


def format_formula(formula: Formula, terms: Sequence[str]) -> str:
    """Return the formula with `terms`, written out in full, in place of its own."""
    has_constant = formula.intercept or formula.absorbed
    others = (node.text for node in (*(s.node for s in formula.smooths), *formula.offsets))
    return _join_sides(formula, " + ".join([*([] if has_constant else ["0"]), *terms, *others]))


def format_edited_formula(formula: Formula, terms: Sequence[str]) -> str:
    """Return the same model as `format_formula`, keeping any ``.``, ``*`` or other shorthand."""
    right = split_absorbed(formula.text, parse_formula(formula.text)[1])[0]
    is_sum = right.kind == "chain" and set(right.operators) == {"+"}
    # Each summand is one term, though perhaps spelled otherwise, as lag(x) is lag(x, 1).
    if not formula.dot and (len(right.children) if is_sum else 1) == len(formula.terms):
        return format_formula(formula, terms)
    added, removed = find_changed_terms(formula, terms)
    return _join_sides(formula, " + ".join([" - ".join([right.text, *removed]), *added]))


def find_changed_terms(formula: Formula, terms: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the terms that `terms` adds to the formula, and those that it removes."""
    own = get_term_texts(formula)
    return [term for term in terms if term not in own], [term for term in own if term not in terms]


def _join_sides(formula: Formula, right: str) -> str:
    absorbed = " + ".join(factor.text for factor in formula.absorbed)
    return f"{formula.response.text} ~ {right or 1}" + f" | {absorbed}" * bool(absorbed)


def iter_edits(formula: Formula, alternative: Alternative) -> Iterator[Edit]:
    """Yield the edits that could fit an alternative, simplest first."""
    nodes = [binning.regressor.node for binning in alternative.binnings]
    if (node := nodes[0]) is None:
        return
    binning, x = alternative.binnings[0], node.text
    if any(binning.regressor.column is not None for binning in alternative.binnings):
        # A formula cannot name one column of an array.
        yield from [Edit(f"I({x}^2)")] if alternative.is_curve else []
        return
    if not alternative.is_curve:
        yield Edit(":".join(node.text for node in nodes if node))
        return
    inner = node.children[0].text if node.is_call_to("I") else x
    inputs = set(iter_row_inputs(node))
    main_effects = [term[0] for term in formula.terms if len(term) == 1]
    # With several inputs, another term of those inputs may not be a function of this one.
    replaced = frozenset(
        v.text
        for v in main_effects
        if v == node or (len(inputs) == 1 and set(iter_row_inputs(v)) == inputs)
    )
    if x not in replaced:
        yield Edit(x)
    if not binning.regressor.is_date:
        yield Edit(f"I(({inner})^2)" if node.is_call_to("I") else f"I({x}^2)")
        if binning.minima[0] > 0 and node.kind == "name":
            yield Edit(f"log({x})", replaced)
    if len(binning.sizes) <= 12:
        yield Edit(f"C({x})", replaced)
    for df in (3, 5, 8, 12, 20):
        if df < len(binning.sizes) - 1 and df <= binning.sizes.sum() / 6:
            yield Edit(f"ns({inner}, df = {df})", replaced)
