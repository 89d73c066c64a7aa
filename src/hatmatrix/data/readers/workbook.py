"""Read a sheet of an Excel or OpenDocument workbook, by the rules for delimited text."""

import csv
import io
import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from itertools import starmap
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, CellError, MergedCellsNotSupported

from hatmatrix.data.readers.byte_source import ByteSource, make_encrypted_error
from hatmatrix.data.readers.delimited import DelimitedReader
from hatmatrix.data.readers.dialect import MAX_HEADER_LINES, CsvDialect, detect_dialect
from hatmatrix.data.readers.options import File
from hatmatrix.errors import DataError, LimitError, quote, quote_list, suggest_name

MAX_CELLS = 50_000_000
# The stream name in an encrypted .xlsx file, or the FilePass record of an .xls file.
_ENCRYPTION_SIGNATURE = re.compile(
    re.escape("EncryptedPackage".encode("utf-16-le"))
    + rb"|\x09\x08\x10\x00\x00\x06\x05\x00.{12}(\x86\x00\x00\x00)?\x2f\x00",
    re.DOTALL,
)
_ODS_DURATION = re.compile(r"(-?)PT(\d+)H(\d+)M([\d.]+)S")


class SheetReader(DelimitedReader):
    def __init__(self, text: ByteSource, dialect: CsvDialect, file: File, sheet_name: str) -> None:
        self._sheet_name = sheet_name
        super().__init__(text, dialect, file)

    def _describe_line(self, line: int) -> str:
        """Convert `line` to a row number; they differ after a cell with a line break."""
        lines = self._text.get_buffer()[:].split(b"\n", line - 1)[:-1]
        row, in_quotes = 1, 0
        for text in lines:
            in_quotes ^= text.count(b'"') % 2
            row += not in_quotes
        return f"row {row} of sheet {quote(self._sheet_name)}"


def open_workbook(content: ByteSource, file: File, required: Sequence[str]) -> SheetReader:
    """Return a reader of `file.sheet`, or else of the sheet that has the `required` columns."""
    try:
        with content.open_stream() as stream:
            book = CalamineWorkbook.from_filelike(stream)
    except CalamineError:
        if _is_encrypted(content):
            raise make_encrypted_error(content.name) from None
        raise
    sheets, dialects = {}, {}
    for name in _list_sheets(book, file.sheet, content.name):
        sheet = _load_sheet(book, name, content.name)
        head = _write_csv(sheet, file, MAX_HEADER_LINES) if sheet.height else b""
        if head.strip(b',"\n '):
            sheets[name] = sheet
            dialects[name] = detect_dialect(
                ByteSource(content.name, head, True), None, required, ","
            )
    if not sheets:
        raise DataError(f"{content.name} is empty: the sheet has no header and no rows.")
    scores = {name: (dialect.score[0], bool(dialect.sample)) for name, dialect in dialects.items()}
    best, *ties = (name for name, score in scores.items() if score == max(scores.values()))
    if ties and scores[best][0] >= len(set(required)):
        raise DataError(
            f"the columns are in several sheets of {content.name}: {quote_list([best, *ties])}. "
            f"Choose one, as in sheet={quote(best)} (--sheet {quote(best)})."
        )
    text = ByteSource(content.name, _write_csv(sheets[best], file, None), is_decoded=True)
    return SheetReader(text, dialects[best], file, best)


def _is_encrypted(content: ByteSource) -> bool:
    with suppress(zipfile.BadZipFile, KeyError), content.open_stream() as stream:
        return b"encryption-data" in zipfile.ZipFile(stream).read("META-INF/manifest.xml")
    return _ENCRYPTION_SIGNATURE.search(content.get_buffer()) is not None


def _list_sheets(book: CalamineWorkbook, sheet: str | int | None, file_name: str) -> list[str]:
    names = book.sheet_names
    if sheet is None:
        sheets = [item for item in book.sheets_metadata if str(item.typ).endswith("WorkSheet")]
        visible = [item for item in sheets if str(item.visible).endswith(".Visible")]
        return [item.name for item in visible or sheets]
    by_name = [name for name in names if name.strip().casefold() == str(sheet).strip().casefold()]
    by_number = [name for number, name in enumerate(names, 1) if str(number) == str(sheet)]
    if matches := (by_number or by_name if isinstance(sheet, int) else by_name or by_number):
        return matches[:1]
    raise DataError(
        f"{file_name} has no sheet {quote(sheet)} (positions count from 1). "
        f"{suggest_name(sheet, names)}"
    )


def _load_sheet(book: CalamineWorkbook, name: str, file_name: str) -> Any:
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
    except Exception as error:
        if "limit exceeded" not in str(error):
            raise
        sheet = None
    if sheet is None or (sheet.end and (sheet.end[0] + 1) * (sheet.end[1] + 1) > MAX_CELLS):
        raise LimitError(
            f"sheet {quote(name)} of {file_name} spans more than the limit of {MAX_CELLS:,} "
            "cells. Delete any cells far from the table, or save it as CSV."
        )
    return sheet


def _write_csv(sheet: Any, file: File, max_rows: int | None) -> bytes:
    rows = sheet.to_python(skip_empty_area=False, nrows=max_rows, preserve_errors=True)
    # A vertically merged cell belongs to each of its rows.
    with suppress(MergedCellsNotSupported):
        for (top, left), (bottom, _) in sheet.merged_cell_ranges:
            for row in rows[top + 1 : bottom + 1] if left < len(rows[0]) else []:
                row[left] = rows[top][left]
    time_columns = {i for row in rows for i, cell in enumerate(row) if type(cell) is time}

    def format_cell(index: int, cell: object) -> object:
        if type(cell) is not float:
            cell = _convert_to_days(cell, index in time_columns)
        if isinstance(cell, float):
            digits = repr(cell).removesuffix(".0")
            # Written as 1.2340, a number cannot be read as thousands.
            digits += "0" * (digits[-4:-3] == "." and "e" not in digits)
            return digits.replace(".", file.decimal or ".")
        return cell.value if isinstance(cell, CellError) else cell

    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\r\n")
    writer.writerows(starmap(format_cell, enumerate(row)) for row in rows)
    return output.getvalue().replace("\r\n", "\n").encode()


def _convert_to_days(cell: object, is_time_column: bool) -> object:
    """Return a duration or a time of day as the stored number of days, and other cells as is."""
    if isinstance(cell, str):
        if not cell.endswith("S") or not (match := _ODS_DURATION.fullmatch(cell)):
            return cell
        hours, minutes, seconds = (float(match[1] + part) for part in match.groups()[1:])
        cell = timedelta(hours=hours, minutes=minutes, seconds=seconds)
    elif isinstance(cell, time):
        cell = datetime.combine(datetime.min, cell) - datetime.min
    elif is_time_column and isinstance(cell, date) and cell.year == 1900:
        # A time of 24 hours or more. Excel counts a nonexistent 29 February 1900.
        start = datetime(1899, 12, 31 if cell.month < 3 else 30)
        cell = datetime.fromisoformat(cell.isoformat()) - start
    return cell / timedelta(days=1) if isinstance(cell, timedelta) else cell
