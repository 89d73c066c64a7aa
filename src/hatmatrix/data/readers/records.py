"""Validate the records of delimited text before they are parsed.

Polars pads short rows, and misses long rows and misplaced quotes in columns that it skips.
"""

import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.data.readers.byte_source import Buffer, ByteSource
from hatmatrix.data.readers.dialect import CsvDialect
from hatmatrix.errors import DataError, format_count, quote

BLOCK_BYTES = 1 << 20
_QUOTE, _LF, _CR = b'"\n\r'


class IrregularQuoteError(Exception):
    """A quote is never closed, or is in the middle of a field."""


class Records(NamedTuple):
    """For each record: its byte range, its field count, and the count of lines before it."""

    starts: np.ndarray
    stops: np.ndarray
    field_counts: np.ndarray
    line_indices: np.ndarray


def select_data_rows(
    text: ByteSource, offset: int, dialect: CsvDialect, is_end_of_file: bool
) -> tuple[Buffer | None, np.ndarray]:
    """Drop blank lines and comments after `offset`, repair quotes, and refuse ragged rows.

    Returns the rows after a line feed (None if nothing changed), and the lines before each row,
    counted from `offset`.
    """
    data = original = text.get_buffer()
    try:
        records = find_records(data, offset, dialect.delimiter)
    except IrregularQuoteError:
        data = _repair_quotes(text, offset, dialect.delimiter)
        records = find_records(data, offset, dialect.delimiter)
    starts, stops, field_counts, line_indices = records
    keep, width = ~_find_blank_records(data, records, dialect.delimiter), len(dialect.names)
    suspects = field_counts != width
    has_hash = np.frombuffer(data, np.uint8)[starts] == ord("#")
    if has_hash.any() and dialect.starts_with_numbers:
        suspects |= has_hash
    for index in np.flatnonzero(suspects & keep):
        line = data[starts[index] : stops[index]].decode().rstrip("\r\n")
        keep[index] = not dialect.is_comment(line, count := int(field_counts[index]))
        if keep[index] and count != width:
            if count > width:
                advice = "Quote values that contain the delimiter, or remove the extra field."
            elif is_end_of_file and not keep[index + 1 :].any():
                advice = "The file may be truncated: copy it again, or complete or delete the line."
            else:
                advice = "Give it a field for each column, with NA for a missing value."
            raise DataError(
                f"line {text.count_lines_before(offset) + line_indices[index] + 1} of {text.name} "
                f"has {format_count(count, 'field')} where the table has {width}: "
                f"{quote(line)}. {advice}"
            )
    starts, stops = starts[keep], stops[keep]
    if data is original and (stops - starts).sum() == len(data) - offset:
        return None, line_indices
    gaps = np.flatnonzero(starts[1:] != stops[:-1])
    starts, stops = np.r_[starts[:1], starts[gaps + 1]], np.r_[stops[gaps], stops[-1:]]
    rows, view = io.BytesIO(), memoryview(data)
    rows.write(b"\n")
    rows.writelines(view[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True))
    return rows.getvalue(), line_indices[keep]


def find_records(data: Buffer, offset: int, delimiter: str) -> Records:
    """Return the records after `offset`, except for empty lines."""
    array = np.frombuffer(data, np.uint8)
    blocks = [(np.array([offset]), np.zeros(1, int), np.zeros(1, int))]
    blocks += _iter_record_ends(data, offset, ord(delimiter))
    bounds, delimiter_counts, line_counts = map(np.concatenate, zip(*blocks, strict=True))
    starts, stops = bounds[:-1], bounds[1:]
    keep = (array[starts] != _LF) & ((array[starts] != _CR) | (stops - starts > 2))
    field_counts = np.diff(delimiter_counts) + 1
    return Records(starts[keep], stops[keep], field_counts[keep], line_counts[:-1][keep])


def find_record_start(text: ByteSource, offset: int, delimiter: str | None) -> int:
    """Return the start of a record soon after `offset`, inferred from the quotes that follow.

    A wrong result is detected later: the preceding partition would end inside a quoted field.
    """
    size = 1 << 16
    while b"\n" not in (window := text.read(offset, offset + size)) and window:
        offset += size
    if delimiter and b'"' in window:
        escaped, quoted = re.escape(delimiter.encode()), rb'"(?:[^"]++|"")*+'
        fields = rb'(?:(?: *%s" *|[^"%s\n]*+)(?:%s|\r?\n))*+' % (quoted, escaped, escaped)
        open_field = b"" if len(window) < size else b"| *" + quoted
        pattern = re.compile(fields + rb'(?: *%s" *\r?|[^"]*%s)' % (quoted, open_field))
        for line_end in list(re.finditer(b"\n", window[: size // 2]))[:200]:
            if pattern.fullmatch(window, line_end.end()):
                return offset + line_end.end()
    return offset + window.index(b"\n") + 1 if window else text.size


def _iter_record_ends(data: Buffer, offset: int, delimiter: int) -> Iterator[Any]:
    """Yield, for each block, the counts of bytes, delimiters and lines before each record's end."""
    delimiter_count = line_count = in_quotes = 0
    while offset < len(data):
        stop = data.find(b"\n", offset + BLOCK_BYTES) + 1 or len(data)
        block = np.frombuffer(data, np.uint8, stop - offset, offset)
        if block[-1] != _LF:
            block = np.append(block, np.uint8(_LF))
        delimiters, ends = _pack_bits(block == delimiter), np.flatnonzero(block == _LF)
        lines = line_count + np.arange(1, len(ends) + 1)
        line_count += len(ends)
        if in_quotes or data.find(b'"', offset, stop) >= 0:
            quoted = _find_quoted_bits(block, delimiters, in_quotes)
            delimiters &= ~quoted
            is_outside = (quoted[ends >> 6] >> (ends & 63).astype(np.uint64)) & 1 == 0
            ends, lines, in_quotes = ends[is_outside], lines[is_outside], int(not is_outside[-1])
        totals = delimiter_count + np.bitwise_count(delimiters).cumsum(dtype=np.int64)
        after_end = np.bitwise_count(delimiters[ends >> 6] >> (ends & 63).astype(np.uint64))
        yield np.minimum(offset + ends + 1, len(data)), totals[ends >> 6] - after_end, lines
        offset, delimiter_count = stop, totals[-1]
    if in_quotes:
        raise IrregularQuoteError


def _find_quoted_bits(block: np.ndarray, delimiters: np.ndarray, in_quotes: int) -> np.ndarray:
    """Return a bit for each byte: the parity of the quotes so far, by a prefix XOR."""
    quotes = _pack_bits(block == _QUOTE)
    quoted = quotes.copy()
    for shift in (1, 2, 4, 8, 16, 32):
        quoted ^= quoted << shift
    parity = quoted >> 63
    quoted ^= -((parity.cumsum() - parity + in_quotes) & 1)

    edges = delimiters | quotes | _pack_bits(block == _LF)
    after_edge = edges << 1 | np.append(np.uint64(1), edges[:-1] >> 63)
    edges |= _pack_bits(block == _CR)
    before_edge = edges >> 1 | np.append(edges[1:] << 63, np.uint64(0))
    if (quotes & (quoted & ~after_edge | ~quoted & ~before_edge)).any():
        raise IrregularQuoteError
    return quoted


def _pack_bits(mask: np.ndarray) -> np.ndarray:
    packed = np.packbits(mask, bitorder="little")
    return np.concatenate([packed, np.zeros(-len(packed) % 8, np.uint8)]).view("<u8")


def _find_blank_records(data: Buffer, records: Records, delimiter: str) -> np.ndarray:
    """Return a mask of the records that contain only delimiters, padding and empty quotes."""
    filler = b' \t\r\n"' + delimiter.encode()
    array, is_filler = np.frombuffer(data, np.uint8), np.zeros(256, bool)
    is_filler[list(filler)], indices = True, np.arange(len(records.starts))
    for step in range(8):
        offsets = np.minimum(records.starts[indices] + step, records.stops[indices] - 1)
        if not len(indices := indices[is_filler[array[offsets]]]):
            break
    pattern = re.compile(b"[%s]*" % re.escape(filler))
    spans = zip(records.starts[indices].tolist(), records.stops[indices].tolist(), strict=True)
    is_blank = np.zeros(len(records.starts), bool)
    is_blank[indices] = [pattern.fullmatch(data, *span) is not None for span in spans]
    return is_blank


def _repair_quotes(text: ByteSource, offset: int, delimiter: str) -> bytes:
    """Rewrite padded quotes, backslash escapes and inch marks as RFC 4180, keeping the lines."""
    data, separator = text.get_buffer(), delimiter.encode()
    padding = b"[%s]*+" % b" \t".replace(separator, b"")
    field = re.compile(
        rb'%s(?:"(?P<doubled>(?:[^"]++|"")*+)"|"(?P<escaped>(?:[^"\\]++|\\.)*+)")%s(?=[%s\r\n]|\Z)'
        rb"|(?P<bare>[^%s\r\n]*)" % (padding, padding, separator, separator)
    )
    comment_pattern, parts = re.compile(rb"#[^\n]*"), [data[:offset]]
    while (index := data.find(b'"', offset)) >= 0:
        line_start = data.rfind(b"\n", offset - 1, index) + 1
        comment = comment_pattern.match(data, line_start) if line_start else None
        if comment and data[index - 1] not in separator:
            parts.append(data[offset : comment.end()].replace(b'"', b"'"))
            offset = comment.end()
            continue
        start = max(offset, line_start, data.rfind(separator, offset, index) + 1)
        match = field.match(data, start)
        assert match  # The last alternative matches anything.
        if match["doubled"] is not None:
            value = match["doubled"]
        elif match["escaped"] is not None:
            value = match["escaped"].replace(b'\\"', b'""')
        elif match[0].lstrip().startswith(b'"') and match[0].count(b'"') % 2:
            raise DataError(
                f"line {text.count_lines_before(index) + 1} of {text.name} has a quote that is not "
                f"closed, in {quote(match[0].decode())}. Close or remove it; the file may be "
                "truncated."
            )
        else:
            value = match["bare"].replace(b'"', b'""')
        parts.append(b'%s"%s"' % (data[offset:start], value))
        offset = match.end()
    return b"".join([*parts, data[offset:]])
