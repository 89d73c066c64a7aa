"""Describe the terms of a design for summaries, tables and plots."""

from hatmatrix.display.coefficients import TermSpan
from hatmatrix.formula.design import Design


def list_term_spans(design: Design) -> list[TermSpan]:
    """Return every term in column order, with any intercept first."""
    spans = [TermSpan("Intercept", range(1))] if design.formula.intercept else []
    for term, item in zip(design.formula.terms, design.term_columns.items(), strict=True):
        level_counts = [len(design.levels.get(variable.text, ())) for variable in term]
        is_explicit = term[0].alias == "i"
        is_dummies = not is_explicit and min(level_counts) > (2 if len(term) > 1 else 0)
        spans.append(TermSpan(*item, is_dummies, is_explicit))
    return spans
