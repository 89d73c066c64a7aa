"""Parse delimited text with Polars: plain numbers as float64, and all else as strings.

Polars takes 0.6 times as long as PyArrow or DuckDB, which outweighs validating records separately.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import cached_property, partial
from itertools import pairwise
lazy from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl

from hatmatrix.data.readers import non_data_rows
from hatmatrix.data.readers.byte_source import ByteSource
from hatmatrix.data.readers.decoding import decode
from hatmatrix.data.readers.dialect import CsvDialect, has_text, iter_records
from hatmatrix.data.readers.non_data_rows import MAX_FOOTER_ROWS, Footer
from hatmatrix.data.readers.options import File, Role
from hatmatrix.data.readers.reader import Reader, collect_columns
from hatmatrix.data.readers.records import find_record_start, select_data_rows
from hatmatrix.data.readers.text_reader import TextReader
from hatmatrix.data.readers.tokens import (
    LONG_INTEGER,
    MISSING_VALUE_PATTERN,
    find_decimal_separators,
    is_missing_value,
)
from hatmatrix.data.readers.whitespace import collapse_whitespace
from hatmatrix.engine.primitives.field_count import is_verified_rectangular, will_load_numba
lazy from hatmatrix.data.readers.dates import parse_with_format

_PLAIN_NUMBER = re.compile(r" *[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)? *", re.ASCII)
_NUMBER_CHARACTERS = re.compile(r"[-+0-9.,eE ]*")
_MAX_COPIED_BYTES = 1 << 20


class DelimitedReader(TextReader):
    def __init__(self, text: ByteSource, dialect: CsvDialect, file: File) -> None:
        super().__init__(text, file)
        self._dialect, self.names = dialect, dialect.names
        self._start = self._data_start = text.find_line_offset(dialect.header_line_count)
        self.footer, skipped_rows = self._trim_footer()
        for line, description in sorted((dialect.subheaders | skipped_rows).items()):
            self.notes.append(f"Left out {self._describe_line(line)}, which holds {description}.")
        if len(dialect.sample) > 1:
            self.first_label = non_data_rows.find_summary_label(dialect.sample[0], dialect.sample)

    def split(self, max_rows: int) -> Sequence[Reader]:
        return self._split_bytes(None if self._dialect.is_aligned else self._dialect.delimiter)

    def read(self, roles: Mapping[int, Role]) -> Sequence[pl.Series]:
        text, line_count = self._load_range()
        offset = text.find_line_offset(line_count)
        data, shape = text.get_buffer(), (self._dialect.delimiter, len(self.names))
        parse: Callable[[], Sequence[pl.Series]]
        parse = partial(self._parse_rows, text, line_count, offset, roles)
        if will_load_numba(data):
            # One row of zeros resolves the parser's lazy imports, which would wait for Numba's.
            zeros = self._dialect.delimiter.join("0" * len(self.names))
            self._parse_rows(text.with_storage(f"\n{zeros}\n".encode()), 1, 1, roles)
            # Parse while Numba loads. The result is used only if the rows need no repair.
            with ThreadPoolExecutor(1) as pool:
                parse = pool.submit(copy_context().run, parse).result
                is_verified = is_verified_rectangular(data, offset, *shape)
        else:
            is_verified = is_verified_rectangular(data, offset, *shape)
        if not is_verified:
            rows, _ = select_data_rows(text, offset, self._dialect, self._stop == self._text.size)
            if rows is not None:
                return self._parse_rows(text.with_storage(rows[:]), 1, 1, roles)
        return parse()

    def _parse_rows(
        self, text: ByteSource, line_count: int, offset: int, roles: Mapping[int, Role]
    ) -> Sequence[pl.Series]:
        if offset == text.size:
            return [pl.Series(dtype=pl.String) for _ in roles]

        indices = list(roles)
        numeric, tokens = self._find_plain_columns(roles)
        self.missing_tokens = {}
        # NA is common enough to justify a second attempt when the sample has no missing token.
        is_padded = any(self._dialect.sample[-1][index].endswith(" ") for index in numeric)
        for token in (
            (tokens or ["", "NA"]) if numeric and len(tokens) < 2 and not is_padded else ()
        ):
            with suppress(pl.exceptions.PolarsError):
                return self._parse_columns(text, line_count, indices, numeric, token)
        columns = dict(
            zip(indices, self._parse_columns(text, line_count, indices, set(), ""), strict=True)
        )
        return list((columns | self._cast_numbers({k: columns[k] for k in numeric})).values())

    def estimate_row_count(self) -> float:
        sample = self._dialect.sample[:10]
        row_size = len(self.names) + sum(len("".join(row)) for row in sample) / max(len(sample), 1)
        return (self._stop - self._start) / row_size

    def describe_row_location(self, row: int) -> str:
        return self._describe_line(int(self._line_numbers[row]))

    @property
    def is_point_ambiguous(self) -> bool:
        return self._dialect.is_point_ambiguous

    def has_unquoted_na(self) -> bool:
        first_rows = self._text.read(self._data_start, self._data_start + 10_000)
        quotes_text = self._dialect.starts_with_quote and b'"' in first_rows
        return quotes_text and self._load_range()[0].get_buffer().find(b'"NA"') < 0

    def _describe_line(self, line: int) -> str:
        return f"line {line}"

    @cached_property
    def _line_numbers(self) -> np.ndarray:
        text, line_count = self._load_range()
        _, lines = select_data_rows(text, text.find_line_offset(line_count), self._dialect, False)
        return lines + (text.count_lines_before(0) + line_count + 1)

    def _load_range(self) -> tuple[ByteSource, int]:
        """Return decoded text that ends with the rows, and the count of lines before them."""
        is_whole = self._start == self._data_start and self._stop == self._text.size
        # Polars would take a text that starts with x^ for a zlib stream.
        if is_whole and self._stop > _MAX_COPIED_BYTES and self._text.read(0, 2) != b"x^":
            return self._normalize_text(self._text), self._dialect.header_line_count
        return self._normalize_text(self._text.slice(self._start - 1, self._stop)), 1

    def _normalize_text(self, text: ByteSource) -> ByteSource:
        text, dialect = decode(text, self._file.encoding), self._dialect
        return collapse_whitespace(text, dialect.delimiter) if dialect.is_aligned else text

    def _trim_footer(self) -> tuple[Footer, dict[int, str]]:
        """End the range before totals and footnotes. Return them also by their line numbers."""
        dialect, width, start = self._dialect, len(self.names), self._start
        if not dialect.sample:
            return Footer(), {}
        tail_size = 4096 + 2 * MAX_FOOTER_ROWS * (width + sum(map(len, dialect.sample[0])))
        if self._stop - tail_size > start:
            delimiter = None if dialect.is_aligned else dialect.delimiter
            start = find_record_start(self._text, self._stop - tail_size, delimiter)
        raw_tail = self._text.slice(start, self._stop)
        tail = self._normalize_text(raw_tail).get_buffer()[:].decode().rstrip("\r\n")
        last_line = tail.rpartition("\n")[2]
        last_row = next(iter_records(last_line, dialect.delimiter), ([], 0))[0]
        if last_line.count('"') % 2 == 0 and non_data_rows.is_data_row(last_row, width):
            return Footer(), {}

        records, lines = [([], 0), *iter_records(tail, dialect.delimiter)], tail.split("\n")
        rows, previous_stop = [], 0
        for (_, first), (row, stop) in pairwise(records):
            if stop - first > 1 and "".join(lines[first:stop]).count('"') % 2:
                break  # An unclosed quote, which `read` reports.
            if has_text(row) and not dialect.is_comment(lines[first], len(row)):
                rows.append((row, first, first > previous_stop))
                previous_stop = stop
        else:
            if records[-1][1] == len(lines):
                footer = non_data_rows.find_footer(rows[-MAX_FOOTER_ROWS:], dialect.sample, width)
                if not footer.rows:
                    return footer, {}
                self._stop = start + raw_tail.find_line_offset(min(footer.rows))
                first_line = raw_tail.count_lines_before(0) + 1
                return footer, {first_line + line: text for line, text in footer.rows.items()}
        return Footer(), {}

    @cached_property
    def _decimal(self) -> str:
        """The decimal separator of plain numbers."""
        if self._dialect.delimiter == ",":
            return "."
        return self._file.decimal or ("," if self._dialect.has_decimal_commas else ".")

    def _find_plain_columns(self, roles: Mapping[int, Role]) -> tuple[set[int], list[str]]:
        """Return the columns whose sample has only plain numbers, and its missing-value tokens."""
        file, columns = self._file, list(zip(*self._dialect.sample, strict=True))
        indices, all_tokens = set(), set()
        for index, role in roles.items() if columns else ():
            cells, tokens = columns[index], set()
            if role not in ("number", "any"):
                continue
            if not _NUMBER_CHARACTERS.fullmatch("".join(cells)) or "." in cells or ".." in cells:
                tokens = {cell for cell in cells if cell and not _PLAIN_NUMBER.fullmatch(cell)}
                cells = tuple(cell for cell in cells if cell not in tokens)
            example = max(cells, key=len, default="")
            if (
                all(is_missing_value(cell) or cell in file.missing_texts for cell in tokens)
                and _PLAIN_NUMBER.fullmatch(example)
                and not LONG_INTEGER.fullmatch(example)
                and self._is_decimal_certain(cells)
                and not (file.date_format and _matches_date_format(example, file.date_format))
            ):
                indices.add(index)
                all_tokens |= tokens
        return indices, list(all_tokens)

    def _is_decimal_certain(self, cells: Sequence[str]) -> bool:
        """Return whether type inference would also choose `_decimal` for these cells."""
        if ("," if self._decimal == "." else ".") in "".join(cells):
            return False
        if self._file.decimal or (self._decimal == "." and not self.is_point_ambiguous):
            return self._file.decimal in (None, self._decimal)
        if self._decimal == "," and "," not in "".join(cells):
            return True
        return any(find_decimal_separators([cell]) == {self._decimal} for cell in cells)

    def _parse_columns(
        self, text: ByteSource, line_count: int, indices: list[int], numeric: set[int], token: str
    ) -> list[pl.Series]:
        """Parse the `numeric` columns as floats, with `token` as null; raise if one is invalid."""
        has_commas = bool(numeric) and self._decimal == ","
        # With decimal_comma, Polars also accepts 1.234 as a decimal, so hide the points from it.
        if hides_points := has_commas and text.get_buffer().find(b".") >= 0:
            text = text.with_storage(text.get_buffer()[:].replace(b".", b"\x1f"))
        dtypes = (pl.Float64 if k in numeric else pl.String for k in range(len(self.names)))
        with text.open_stream() as stream:
            scan = pl.scan_csv(
                stream,
                has_header=False,
                skip_lines=line_count,
                separator=self._dialect.delimiter,
                schema={str(k): dtype for k, dtype in enumerate(dtypes)},
                decimal_comma=has_commas,
                null_values=dict.fromkeys(map(str, numeric), token) if token else None,
            )
            columns = collect_columns(scan, indices, len(self.names))
        for k, (index, cells) in enumerate(zip(indices, columns, strict=True)):
            if index in numeric:
                # The sum detects NaN faster than a search does.
                has_nan = math.isnan(cells.sum()) and cells.is_nan().any()
                self.missing_tokens[index] = {token * cells.has_nulls(), "NaN" * has_nan}
            elif hides_points:
                columns[k] = cells.str.replace_all("\x1f", ".", literal=True)
        return columns

    def _cast_numbers(self, columns: dict[int, pl.Series]) -> dict[int, pl.Series]:
        """Return as floats the `columns` that failed in parsing only by padding or a token."""
        text, result = pl.all().str.strip_chars(), {}
        if self._decimal == ",":
            text = text.str.replace(".", "x", literal=True).str.replace(",", ".", literal=True)
        query = pl.LazyFrame(list(columns.values())).select(text.cast(pl.Float64, strict=False))
        for (index, cells), numbers in zip(
            columns.items(), query.collect(engine="in-memory") if columns else (), strict=True
        ):
            if math.isnan(numbers.sum()) or numbers.null_count() > cells.null_count():
                numbers = numbers.fill_nan(None)
                tokens = cells.filter(numbers.is_null()).drop_nulls().str.strip_chars()
                is_listed = tokens.is_in(list(self._file.missing_texts))
                if not (is_listed | tokens.str.contains(MISSING_VALUE_PATTERN)).all():
                    continue
                self.missing_tokens[index] = set(tokens.unique())
            result[index] = numbers
        return result


def _matches_date_format(cell: str, date_format: str) -> bool:
    return bool(parse_with_format(pl.Series([cell.strip()]), date_format).count())
