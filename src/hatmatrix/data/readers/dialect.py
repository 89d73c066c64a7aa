"""Detect the delimiter and the header of delimited text from its first lines."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise

from hatmatrix.data.readers.byte_source import ByteSource
from hatmatrix.data.readers.decoding import decode
from hatmatrix.data.readers.header import Row, find_header
from hatmatrix.data.readers.non_data_rows import describe_subheaders, find_numeric_columns
from hatmatrix.data.readers.tokens import find_decimal_separators, is_number_like
from hatmatrix.data.readers.whitespace import collapse_whitespace
from hatmatrix.errors import DataError, LimitError

MAX_HEADER_LINES = 1000
MAX_COLUMNS = 100_000
_SAMPLE_ROWS = 100
_DIALECTS = [(",", False), (";", False), ("\t", False), ("|", False), (" ", True), ("\t", True)]
_DELIMITER_LINE = re.compile(rb'"?sep=([,;|\t :~])"?[,;]*\r?\n', re.IGNORECASE)
_COMMENT = re.compile(r"\s*(#|```|[-=+|: \t]*(---|===)[-=+|: \t]*$|\x1a$)")
_RULE = re.compile(r"[ :]*([-=+]{3,}+[ :]*+)++")  # Below the header, as in Markdown.
_SPREADSHEET_ERROR = re.compile("#[A-Z#]{2}|#N/A")


@dataclass
class CsvDialect:
    """How to split a text into cells, and where its data start."""

    delimiter: str
    is_aligned: bool  # Whether `collapse_whitespace` applies first.
    names: Row  # One for each field of a data row; blank where the header has none.
    header_line_count: int  # Lines before the data.
    sample: list[Row]  # The first rows that have the right number of fields.
    score: tuple[int, float, bool]  # Required names found; fraction of such rows; several columns.
    starts_with_quote: bool
    subheaders: dict[int, str] = field(default_factory=dict)  # From line number to description.

    @cached_property
    def has_decimal_commas(self) -> bool:
        cells = chain(*self.sample) if "," in "".join(chain(*self.sample)) else ()
        return "," in find_decimal_separators({cell for cell in cells if "," in cell})

    @cached_property
    def is_point_ambiguous(self) -> bool:
        """Whether the point in 1.234 might be a thousands separator."""
        has_semicolons = self.delimiter == ";" and len(self.names) > 1
        return self.has_decimal_commas or (
            has_semicolons and not find_decimal_separators(chain(*self.sample))
        )

    @cached_property
    def starts_with_numbers(self) -> bool:
        return 0 in find_numeric_columns([row[:1] for row in self.sample])

    def is_comment(self, line: str, field_count: int) -> bool:
        """Return whether `line` is a comment, a horizontal rule or a code fence."""
        if field_count != len(self.names):
            return _COMMENT.match(line[:500]) is not None
        # With a field for each column it could be data, unless the first column is numeric.
        return line[:1] == "#" and self.starts_with_numbers and not _SPREADSHEET_ERROR.match(line)


def detect_dialect(
    text: ByteSource, encoding: str | None, required: Sequence[str], delimiter: str | None = None
) -> CsvDialect:
    """Return the dialect that finds the most `required` names, and then the fewest ragged rows."""
    best_score = (len(set(required)), 1, True)
    head = _read_head(text, encoding, _SAMPLE_ROWS + 1).decode()
    first_delimiter = delimiter or max(",;\t|", key=head.partition("\n")[0].__contains__)
    best = _try_dialect(head, first_delimiter, False, required)
    if not (best and required and best.score == best_score and best.header_line_count == 1):
        best = None
        for dialect in _iter_dialects(_read_head(text, encoding), required, delimiter):
            best = dialect if best is None or dialect.score > best.score else best
            if best.score == best_score:
                break
    if best is None:
        raise DataError(f"{text.name} is empty: it has no header and no rows.")
    if len(best.names) > MAX_COLUMNS:
        raise LimitError(f"{text.name} has more than the limit of {MAX_COLUMNS:,} columns.")
    return best


def iter_records(text: str, delimiter: str) -> Iterator[tuple[Row, int]]:
    """Yield the cells of each record of a short sample, with the number of its last line."""
    escape = "\\" if "\\" in text and re.search(r'\\"\w', text) else None  # From R's write.table.
    lines = io.StringIO(text.replace("\r", ""))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, escapechar=escape)
    with suppress(csv.Error):  # A very long field ends the sample.
        for row in reader:
            yield row, reader.line_num


def has_text(row: Row) -> bool:
    return any(map(str.strip, row))


def _read_head(text: ByteSource, encoding: str | None, max_lines: int = MAX_HEADER_LINES) -> bytes:
    """Return complete lines: at most `max_lines` and 128 kB, or else 20 long ones."""
    head = text.read(0, 1 << 17)
    if len(lines := head.split(b"\n", max_lines)) <= 20 and len(head) < text.size:
        head, max_lines = text.read(0, 1 << 22), 20
        lines = head.split(b"\n", max_lines)
    if len(lines) > 1 and (len(lines) > max_lines or len(head) < text.size):
        head = head[: len(head) - len(lines[-1])]
    head = decode(text.with_storage(head), encoding).get_buffer()[:]
    return head if head.isascii() else head.decode(errors="ignore").encode()


def _iter_dialects(
    head: bytes, required: Sequence[str], delimiter: str | None
) -> Iterator[CsvDialect]:
    if declared := _DELIMITER_LINE.match(head):
        delimiter, head = delimiter or declared[1].decode(), b"\n" + head[declared.end() :]
    for candidate, is_aligned in [(delimiter, False)] if delimiter else _DIALECTS:
        text = (
            collapse_whitespace(ByteSource("", head), candidate).get_buffer()[:]
            if is_aligned
            else head
        )
        if dialect := _try_dialect(text.decode(), candidate, is_aligned, required):
            yield dialect


def _try_dialect(
    text: str, delimiter: str, is_aligned: bool, required: Sequence[str]
) -> CsvDialect | None:
    records = list(iter_records(text, delimiter))
    header = find_header([row for row, _ in records], required)
    if header is None:
        return None
    names, line_count = header.cells, records[header.row_index][1]
    records = [r for r in records[header.row_index + 1 :][: 2 * _SAMPLE_ROWS] if has_text(r[0])]
    records = [r for r in records if len(r[0]) == len(names) or not _COMMENT.match(r[0][0][:500])]
    rows = [row for row, _ in records[:_SAMPLE_ROWS]]
    width = Counter(map(len, rows)).most_common(1)[0][0] if rows else len(names)
    sample = [row for row in rows if len(row) == width]

    # After "# " come the names, as from numpy.savetxt. Elsewhere "#" may itself name a column.
    if header.is_commented and names[0] == "#" and (is_aligned or width == len(names) - 1):
        names = names[1:]
    elif width != len(names) and not has_text(
        [*names[width:], *chain(*(row[len(names) :] for row in sample))]
    ):
        names = (names + [""] * width)[:width]  # Trailing delimiters, on the header or the rows.
    elif width == len(names) + 1 and not header.is_commented:
        first_lines = text.split("\n", line_count + 1)[line_count - 1 : line_count + 1]
        if _has_row_names(sample, delimiter, all(line[:1] == '"' for line in first_lines)):
            names = ["", *names]
    sample = [row for row in rows if len(row) == len(names)]
    valid_fraction = len(sample) / len(rows) if rows else 1
    # An absent delimiter gives one column, which is plausible only if it has a required name.
    valid_fraction *= len(names) > 1 or header.match_count > 0
    score = (header.match_count, valid_fraction, len(names) > 1)
    dialect = CsvDialect(delimiter, is_aligned, names, line_count, sample, score, text[:1] == '"')

    if sample and sample[0] is rows[0] and _RULE.fullmatch(" ".join(sample[0])):
        dialect.header_line_count = records.pop(0)[1]
        del sample[0]
    for description, (row, last_line) in zip(describe_subheaders(sample), records, strict=False):
        if row is not sample[0]:
            break
        if not dialect.is_comment(delimiter.join(row), len(row)):
            dialect.subheaders[last_line - "".join(row).count("\n")] = description
        dialect.header_line_count = last_line
        del sample[0]
    return dialect


def _has_row_names(sample: list[Row], delimiter: str, is_quoted: bool) -> bool:
    """Return whether the extra first field of each row is a row name, as from R's write.table."""
    names = [row[0] for row in sample]
    if len(set(names)) < len(names) or not (is_quoted or delimiter in " \t"):
        return False
    if is_quoted or not any(map(is_number_like, names)):
        return True
    return all(map(str.isdecimal, names)) and all(int(a) < int(b) for a, b in pairwise(names))
