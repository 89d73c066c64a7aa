"""A summary as text or HTML: header lines, a table, footer lines and notes, all escaped."""

import html
import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

lazy from rich.cells import cell_len

from hatmatrix.errors import escape_nonprintable

LINE_WIDTH = 88
_MIN_NAME_WIDTH, _MAX_NAME_LENGTH = 34, 200
# Inline, because a notebook viewer or an exported page may have no stylesheet for tables.
_TABLE_STYLE = "border-collapse:collapse;font-variant-numeric:tabular-nums"
_CELL_STYLE, _RULE_STYLE = "padding:.15em .6em", "1px solid #999"

type Table = Sequence[Sequence[str]]
"""Rows of cells under a header. The first column is names; a row of one cell spans the table."""


class Summary(NamedTuple):
    header: Sequence[str]
    table: Table
    footer: Sequence[str]
    notes: Sequence[str] = ()

    def text(self) -> str:
        below = [*self.footer, *(f"Note: {note}" for note in self.notes)]
        parts = (wrap_lines(self.header), _align_table(self.table), wrap_lines(below))
        return "\n\n".join(part for part in parts if part)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return self.html()

    def html(self) -> str:
        def format_paragraph(lines: Sequence[str]) -> str:
            return f"<p>{'<br>'.join(_escape_html(line) for line in lines)}</p>" if lines else ""

        table = format_html_table([[*map(_escape_html, row)] for row in self.table])
        below = format_paragraph([*self.footer, *(f"Note: {note}" for note in self.notes)])
        # These classes keep notebooks from typesetting a name with dollar signs as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{format_paragraph(self.header)}'
            f"{table}{below}</div>"
        )


def format_html_table(table: Table, ruled_rows: Sequence[int] = (0,)) -> str:
    """Lay out cells that are escaped already, with a line below each of `ruled_rows`."""
    lines = []
    for k, row in enumerate(table):
        tag, span = "td" if k else "th", len(table[0]) - len(row) + 1
        style = _CELL_STYLE + f";border-bottom:{_RULE_STYLE}" * (k in ruled_rows)
        attributes = [f'colspan="{span}" ' * (span > 1) + f'style="{style};text-align:left"']
        attributes += [f'style="{style};text-align:right"'] * (len(row) - 1)
        cells = (f"<{tag} {a}>{cell}</{tag}>" for a, cell in zip(attributes, row, strict=True))
        lines.append(f"<tr>{''.join(cells)}</tr>\n")
    return f'<table style="{_TABLE_STYLE}">\n{"".join(lines)}</table>' if lines else ""


def format_number(value: float, digits: int = 4) -> str:
    """Format `value` to `digits` significant digits; NaN is a dash."""
    if math.isnan(value):
        return "-"
    if value == 0:
        return "0"
    if 10 ** (digits - 1) - 0.5 <= abs(value) < 1e7:
        return f"{value:.0f}"
    return f"{value:#.{digits}g}" if 1e-4 <= abs(value) < 1e7 else f"{value:.{digits - 2}e}"


def format_probability(p: float) -> str:
    return "-" if math.isnan(p) else "<0.001" if p < 0.001 else f"{p:.3f}"


def format_level(fraction: float) -> str:
    return f"{100 * fraction:.10g}%"


def truncate_middle(text: str, max_length: int) -> str:
    """Elide the middle of a long name, since names tend to differ at their ends."""
    tail = (max_length - 3) // 2
    return text if len(text) <= max_length else f"{text[: max_length - 3 - tail]}...{text[-tail:]}"


def _escape_html(text: str) -> str:
    return html.escape(escape_nonprintable(text))


def wrap_lines(lines: Sequence[str]) -> str:
    return "\n".join(
        textwrap.fill(
            escape_nonprintable(line), LINE_WIDTH, subsequent_indent="  ", break_on_hyphens=False
        )
        for line in lines
    )


def _align_table(table: Table) -> str:
    """A name that would push the numbers past `LINE_WIDTH` gets a line of its own."""
    if not (rows := [[escape_nonprintable(cell) for cell in row] for row in table]):
        return ""
    names, *columns = zip(*(row for row in rows if len(row) == len(rows[0])), strict=True)
    widths = [max(map(measure_width, column)) for column in columns]
    max_width = max(LINE_WIDTH - sum(widths) - 2 * len(widths), _MIN_NAME_WIDTH)
    name_width = max((w for w in map(measure_width, names) if w <= max_width), default=0)
    lines = []
    for name, *cells in rows:
        if measure_width(name) > (name_width if cells else LINE_WIDTH):
            lines.append(wrap_lines([truncate_middle(name, _MAX_NAME_LENGTH)]))
            name = ""
        numbers = [cell.rjust(width) for cell, width in zip(cells, widths, strict=False)]
        lines += ["  ".join([name + " " * (name_width - measure_width(name)), *numbers]).rstrip()]
    return "\n".join(filter(None, lines))


def measure_width(text: str) -> int:
    """Return the width on a terminal, where some characters take two cells and some none."""
    if text.isascii():
        return len(text)
    return cell_len(text)
