"""Which of several linearly dependent columns is aliased, and the note that reports it."""

import math

import numpy as np

from hatmatrix.engine.layout import Layout
from hatmatrix.errors import quote, quote_list
from hatmatrix.formula.design import Design, unwrap_factor
from hatmatrix.linear.factorization import NullSpace

_MAX_LISTED_DEPENDENCIES = 6


def compute_alias_priority(design: Design) -> np.ndarray:
    """Rank the design's columns. Of a dependent set, the last is aliased.

    The intercept is first, then factor terms by decreasing level count, then the other terms in
    formula order. So a term that a factor's dummies span is aliased wherever it is written.
    """
    order = np.arange(len(design.names))
    if not design.levels:
        return order
    # C(year) is a margin of g:C(year, ref = 2005), so a factor is identified by its argument.
    terms = [
        frozenset((unwrap_factor(v), len(design.levels.get(v.text, ()))) for v in term)
        for term in design.formula.terms
    ]
    level_counts = {term: count for term in terms if (count := math.prod(n for _, n in term))}
    keys = np.zeros(len(order))
    keys[: design.formula.intercept] = -np.inf
    for term, columns in zip(terms, design.term_columns.values(), strict=True):
        if term in level_counts:
            # An interaction follows its margins, so that an empty cell aliases the interaction.
            keys[columns] = -min(count for margin, count in level_counts.items() if margin <= term)
    indices = order.astype(float)
    for columns in design.term_columns.values():
        # A requested reference level is last in its term, so it is the one that is left out.
        indices[[k for k in design.reference_columns if k in columns]] = columns.stop - 0.5
    return np.lexsort((indices, keys)).argsort()


def describe_aliasing(design: Design, layout: Layout, null_space: NullSpace) -> list[str]:
    """Return one note for each group of aliased columns that depend on the same terms."""
    if not null_space.dependencies:
        return []
    term_of = dict(enumerate(design.names))
    term_of |= {k: term for term, columns in design.term_columns.items() for k in columns}
    groups: dict[tuple[str, ...], list[str]] = {}
    for column, others in sorted(null_space.dependencies, key=lambda item: layout.order[item[0]]):
        terms = tuple(dict.fromkeys(term_of[k] for k in np.sort(layout.order[others])))
        groups.setdefault(terms, []).append(design.names[layout.order[column]])
    notes = []
    if len(groups) > _MAX_LISTED_DEPENDENCIES:
        all_terms = tuple(dict.fromkeys(term for terms in groups for term in terms))
        groups = {all_terms: [name for names in groups.values() for name in names]}
    for terms, names in groups.items():
        cause = f"a linear combination of {', '.join(map(quote, terms))}" if terms else "zero"
        subject = "It" if len(names) == 1 else "Each"
        effect = ", whose coefficients include its effect" if terms else " in every row"
        notes.append(f"Aliased, so left out: {quote_list(names, 6)}. {subject} is {cause}{effect}.")
    return notes
