"""Render the cells of a table as Markdown, LaTeX or HTML, with users' text escaped."""

import html
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

lazy from tabulate import LATEX_ESCAPE_RULES, tabulate

from hatmatrix.display.summary import format_html_table
from hatmatrix.errors import escape_nonprintable

# An underscore inside a word is plain text, as are brackets that cannot start a link.
_MARKDOWN_METACHARACTERS = re.compile(r"[\\`*<>|&~$^@]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[{]")


class Cell(NamedTuple):
    text: str
    stars: int = 0


class TableContent(NamedTuple):
    """`rows` start with the headings. The statistics follow the first `body_row_count`."""

    rows: Sequence[Sequence[Cell]]
    body_row_count: int
    star_thresholds: Sequence[float]

    def format_cells(self, escape: Callable[[str], str], star_format: str) -> list[list[str]]:
        return [
            [
                escape(escape_nonprintable(text)) + star_format.format("*" * stars) * (stars > 0)
                for text, stars in row
            ]
            for row in self.rows
        ]

    def format_legend(self, entry_format: str) -> str:
        entries = enumerate(self.star_thresholds, 1)
        return ", ".join(entry_format.format("*" * count, p) for count, p in entries)


def render_markdown(content: TableContent) -> str:
    cells = content.format_cells(lambda text: _MARKDOWN_METACHARACTERS.sub(r"\\\g<0>", text), "{}")
    legend = content.format_legend("{} p < {:g}")
    return _align_cells(cells, "pipe") + f"\n\nSignificance: {legend}" * bool(legend)


def render_latex(content: TableContent) -> str:
    rules = str.maketrans({**LATEX_ESCAPE_RULES, "²": "$^2$"})
    cells = content.format_cells(lambda text: text.translate(rules), r"\rlap{{$^{{{}}}$}}")
    # After the end of a row, LaTeX would read a bracket or a star as an argument.
    begin, _, head, _, *body, _, end = re.sub(
        r"(?m)^ (?=[\[*])", " {}", _align_cells(cells, "latex_raw")
    ).split("\n")
    body.insert(content.body_row_count - 1, r"\midrule")
    lines = [begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
    if legend := content.format_legend("$^{{{}}}p<{:g}$"):
        lines.append(rf"\multicolumn{{{len(cells[0])}}}{{l}}{{\footnotesize {legend}}} \\")
    return "\n".join([*lines, end])


def render_html(content: TableContent) -> str:
    # The stars take no width, so that the digits stay aligned.
    stars = '<sup style="display:inline-block;width:0;line-height:0">{}</sup>'
    cells = content.format_cells(html.escape, stars)
    ruled_rows = (0, content.body_row_count - 1, len(cells) - 1)
    legend = content.format_legend("{} p &lt; {:g}")
    return format_html_table(cells + [[legend]] * bool(legend), ruled_rows)


def _align_cells(cells: Sequence[Sequence[str]], style: str) -> str:
    alignments = ["left", *["right"] * (len(cells[0]) - 1)]
    return tabulate(cells[1:], cells[0], style, disable_numparse=True, colalign=alignments)


RENDERERS = {"markdown": render_markdown, "latex": render_latex, "html": render_html}
