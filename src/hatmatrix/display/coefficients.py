"""A table of coefficients that fits a screen, and the choice of the rows that it omits."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hatmatrix.display.formatting import format_list
from hatmatrix.display.summary import Table, format_level, format_number, format_probability
from hatmatrix.errors import format_count, validate_integer

_MAX_ROWS, _SCREEN_ROWS, _MAX_SINGLE_COLUMNS = 50, 20, 30
_MAX_NARROW_DUMMIES, _MAX_NARROW_TERM = 6, 24
_PREVIEW_ROWS, _MAX_OMISSION_LINES = 2, 3
_OF_INTEREST, _NARROW_DUMMIES, _WIDE_TERM, _WIDE_DUMMIES = range(4)


class TermSpan(NamedTuple):
    """The columns of a term.

    Attributes
    ----------
    is_dummies : bool
        Whether it is a factor, or a product of factors that have more than two levels.
    is_explicit : bool
        Whether it was written with ``i()``, which marks its dummies as being of interest.
    """

    name: str
    columns: range
    is_dummies: bool = False
    is_explicit: bool = False

    def get_priority(self) -> tuple[int, int]:
        """Return the rank and the width, by which terms are sorted to be shown."""
        width = len(self.columns)
        if self.is_dummies and width > 1:
            return _NARROW_DUMMIES if width <= _MAX_NARROW_DUMMIES else _WIDE_DUMMIES, width
        is_narrow = width <= (_MAX_ROWS if self.is_explicit else _MAX_NARROW_TERM)
        return _OF_INTEREST if is_narrow else _WIDE_TERM, width


def select_coefficient_rows(
    terms: Sequence[TermSpan], max_rows: int, max_rows_with_dummies: int | None = None
) -> list[int | str]:
    """Return at most `max_rows` column indices in order, with lines that count the omitted ones.

    Wide dummy terms are shown in full only up to a total of `max_rows_with_dummies`, and
    otherwise by their first rows. If it is None, they fill `max_rows`.
    """
    shown_counts: dict[str, int] = {}
    total = 0
    for term in sorted(terms, key=TermSpan.get_priority):
        rank, width = term.get_priority()
        limit = (max_rows_with_dummies or max_rows) if rank == _WIDE_DUMMIES else max_rows
        if total + width > limit and rank >= _WIDE_TERM and max_rows_with_dummies:
            width = _PREVIEW_ROWS
        shown_counts[term.name] = min(width, max_rows - total)
        total += shown_counts[term.name]

    omitted = {t.name: count for t in terms if (count := len(t.columns) - shown_counts[t.name])}
    has_line_per_term = len(omitted) <= _MAX_OMISSION_LINES
    rows: list[int | str] = []
    for name, columns, *_ in terms:
        rows += columns[: shown_counts[name]]
        if name in omitted and has_line_per_term:
            rows.append(f"... and {omitted[name]:,} more for {name}")
    if not has_line_per_term:
        total_text = format_count(sum(omitted.values()), "more coefficient")
        rows.append(f"... and {total_text}, for {format_list(list(omitted))}")
    return rows


def format_coefficient_table(
    columns: Mapping[str, Any], level: float, terms: Sequence[TermSpan], max_rows: int | None
) -> Table:
    """Lay out `max_rows` coefficients, or by default as many as fit a screen."""
    if max_rows is None:
        # A model with this many regressors is for prediction, unless i() marks a term.
        is_wide = sum(len(term.columns) == 1 for term in terms) > _MAX_SINGLE_COLUMNS
        is_short = is_wide and not any(term.is_explicit for term in terms)
        selected = select_coefficient_rows(
            terms, _SCREEN_ROWS if is_short else _MAX_ROWS, _SCREEN_ROWS
        )
    else:
        selected = select_coefficient_rows(terms, validate_integer("max_rows", max_rows, 1))
    rows = [["term", "estimate", "se", f"{format_level(level)} from", "to", "df", "p"]]
    for k in selected:
        if isinstance(k, str):
            rows.append([k])
            continue
        numbers = (format_number(columns[key][k]) for key in ("estimate", "se", "lower", "upper"))
        df, p = format_df(columns["df"][k]), format_probability(columns["p"][k])
        rows.append([columns["term"][k], *numbers, df, p])
    if any(len(row) == 1 for row in rows):
        rows.append([f"(summary(max_rows={len(columns['term'])}) or --max-rows shows all)"])
    return rows


def format_df(df: float) -> str:
    if math.isnan(df):
        return "-"
    return f"{df:.1f}".removesuffix(".0") if df < 99.95 else f"{df:.0f}"
