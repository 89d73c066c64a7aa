"""Recognize header, unit, total and footnote rows by their text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from hatmatrix.data.readers.header import Row, count_nonblank
from hatmatrix.data.readers.tokens import is_missing_value, is_number_like

MAX_FOOTER_ROWS = 30
SUBTOTAL_PATTERN = r"(?i)^\s*(sub-? ?totals?\b.*|(.+ )?total|zwischensumme)\s*$"
_SUMS = (
    r"(grand |sub-? ?)?totals?( général| general)?|totale|totaal|totalt|sum|summe|summa|suma|somme"
    r"|gesamt(summe|ergebnis)?|insgesamt|razem|итого|всего|合计|总计|合計|합계"
)
_MEANS = "mean|average|avg|mittelwert|moyenne|median"
# These compile on first use, through the cache of the re module: most files need only the third.
_SUM_LABEL = rf"(?i)\W*({_SUMS})\W*( \(.*\))?"
_EXPLICIT_LABEL = rf"(?i)\W*({_SUMS}|{_MEANS})\W*( \(.*\))?"
# This one also matches names: Max, All Saints, Total Energies.
_POSSIBLE_LABEL = rf"(?i)\W*({_SUMS}|{_MEANS}|all|overall|min|max|sd|std|count)(\W*| .*)|.+ total"
_FOOTNOTE = (
    r"(?i)\s*((sources?|notes?|quelle|fuente|generated|exported|copyright|end of)\b"
    r"|[*†©]|\(\d+ rows?)"
)


@dataclass(frozen=True)
class SummaryLabel:
    """A cell such as 'Total' that may identify its row as a summary of the others."""

    column_index: int
    text: str
    is_repeated: bool  # In other rows, as a factor level would be.

    @property
    def is_sum(self) -> bool:
        return re.fullmatch(_SUM_LABEL, self.text) is not None

    @property
    def is_explicit(self) -> bool:
        """Whether it is a word for a sum or a mean, and nothing else."""
        return re.fullmatch(_EXPLICIT_LABEL, self.text) is not None and not self.is_repeated


@dataclass
class Footer:
    """The non-data rows after a table."""

    rows: dict[int, str] = field(default_factory=dict)  # From first line to description.
    totals_label: SummaryLabel | None = None  # Of one of `rows`.
    last_label: SummaryLabel | None = None  # Of the last other row, which its values must decide.


def find_numeric_columns(rows: Sequence[Row]) -> set[int]:
    """Return the indices of columns in which most nonblank cells are numbers or dates."""
    columns = ([cell for cell in cells if cell.strip()] for cells in zip(*rows, strict=True))
    return {i for i, cells in enumerate(columns) if 2 * sum(map(_is_value, cells)) > len(cells)}


def _is_value(cell: str) -> bool:
    return is_number_like(cell) or cell[:4].replace("/", "").replace(".", "").isdecimal()


def describe_subheaders(rows: Sequence[Row]) -> list[str]:
    """Return a description of each leading row of `rows` that continues the header."""
    for index, row in enumerate(rows[:3]):
        if all(cell.startswith('{"ImportId"') for cell in row if cell.strip()):  # From Qualtrics.
            return ["column descriptions"] * (index + 1)
    count = 0
    while count < 2 and len(rows) > count + 1 and _is_unit_row(rows[count], rows[count + 1 : 30]):
        count += 1
    return ["units"] if count == 1 else ["column descriptions"] * count


def _is_unit_row(row: Row, following: Sequence[Row]) -> bool:
    if any(map(_is_value, row)):
        return False
    if any(cell.strip() and cell == other[i] for other in following for i, cell in enumerate(row)):
        return False
    words = [
        row[i].strip() for i in find_numeric_columns(following) if not is_missing_value(row[i])
    ]
    # A single word could be an invalid value in a data row, which must raise an error.
    return len(words) > 1 or any(re.fullmatch(r"[(\[].*[)\]]", word) for word in words)


def find_summary_label(row: Row, other_rows: Sequence[Row]) -> SummaryLabel | None:
    for index, cell in enumerate(row):
        text = cell.strip()
        if len(cell) < 80 and text.strip("-+.,0123456789") and re.fullmatch(_POSSIBLE_LABEL, text):
            is_repeated = any(other[index] == cell and other != row for other in other_rows)
            return SummaryLabel(index, text, is_repeated)
    return None


def is_data_row(row: Row, width: int) -> bool:
    """Return whether `row` is certainly not a comment, a footnote or a labelled summary."""
    has_values = len(row) == width and any(map(_is_value, row))
    return has_values and row[0][:1] != "#" and not find_summary_label(row, [])


def find_footer(tail: Sequence[tuple[Row, int, bool]], sample: Sequence[Row], width: int) -> Footer:
    """Find totals and footnotes in `tail`: (cells, first line, follows a blank line) per row."""
    footer, numeric = Footer(), find_numeric_columns(sample[:MAX_FOOTER_ROWS])
    complete_rows = [*sample, *(row for row, _, _ in tail if len(row) == width)]
    tail = tail[:0:-1]  # At least one row remains.
    labels = [find_summary_label(r, complete_rows) if len(r) == width else None for r, _, _ in tail]
    trailing = list(takewhile(bool, labels))
    is_stacked = len(trailing) > 1 and any(label and label.is_explicit for label in trailing)
    is_double_spaced = 2 * sum(follows_blank for _, _, follows_blank in tail) >= len(tail)
    for (row, line, follows_blank), label in zip(tail, labels, strict=True):
        is_detached = follows_blank and not is_double_spaced
        if label and (
            (is_stacked and not label.is_repeated)
            or (is_detached and label.is_explicit)
            or _is_certain_summary(row, label, numeric)
        ):
            footer.totals_label, footer.rows[line] = label, "totals"
        elif width > 1 and _is_footnote(row, numeric, is_detached, len(row) != width):
            footer.rows[line] = "a footnote"
        else:
            footer.last_label = label
            break
    return footer


def _is_certain_summary(row: Row, label: SummaryLabel, numeric: set[int]) -> bool:
    """Return whether `row` cannot be an observation, such as one of a firm named Total."""
    if label.column_index in numeric:
        return label.is_sum or not count_nonblank(row[: label.column_index])
    return label.is_sum and (count_nonblank(row) == 1 or label.text.lower().startswith("grand"))


def _is_footnote(row: Row, numeric: set[int], is_detached: bool, is_ragged: bool) -> bool:
    index, text = next((i, cell) for i, cell in enumerate(row) if cell.strip())
    if _is_value(text):
        return False
    has_keyword, is_sentence = re.match(_FOOTNOTE, text) is not None, " " in text.strip()
    if count_nonblank(row) == 1:
        is_prose = is_sentence and (is_detached or index in numeric)
        return has_keyword or (is_detached and is_ragged) or is_prose
    is_textual = is_ragged or not any(map(_is_value, row))
    is_prose = is_detached and is_ragged and is_sentence
    return is_textual and ((has_keyword and ":" in text) or is_prose)
