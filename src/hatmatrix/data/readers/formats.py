"""Select the reader for a file, by its magic bytes wherever it has them."""

import re
from collections.abc import Sequence

from hatmatrix.data.readers.byte_source import ByteSource
from hatmatrix.data.readers.decoding import prepare_text
from hatmatrix.data.readers.delimited import DelimitedReader
from hatmatrix.data.readers.dialect import detect_dialect
from hatmatrix.data.readers.options import File
from hatmatrix.data.readers.reader import Reader
from hatmatrix.errors import DataError, OptionError
lazy from hatmatrix.data.readers.columnar import Columnar
lazy from hatmatrix.data.readers.json_lines import JsonReader
lazy from hatmatrix.data.readers.statistical import Statistical
lazy from hatmatrix.data.readers.workbook import open_workbook

_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# A text may begin with a column named PAR1 or ARROW1, but has no control byte after it.
_COLUMNAR_MAGIC = re.compile(
    rb"(?P<parquet>PAR1(?![\t\r\n -\xff]))|(?P<file>ARROW1\x00)|(?P<stream>\xff{4})"
)
_STATISTICAL_MAGIC = {
    b"<stata_dta>": "dta",
    b"$FL2": "sav",
    b"$FL3": "sav",
    b"HEADER RECORD*": "xpt",
}
_STATISTICAL_SUFFIXES = {"dta", "sav", "zsav", "por", "sas7bdat", "xpt"}
_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_UNSUPPORTED_MAGIC = {
    b"%pdf-": "a PDF document",
    b"sqlite format": "a database",
    b"<!doctype html": "a web page",
    b"<html": "a web page",
    b"<?xml": "an XML document",
    b"version https://git-lfs": "a Git LFS pointer to the data",
}


def open_reader(content: ByteSource, file: File, required: Sequence[str]) -> Reader:
    """Return the reader for `content`. The `required` column names locate the header."""
    head = content.read(0, 1000)
    if head.startswith(_WORKBOOK_MAGIC):
        return open_workbook(content, file, required)
    if file.sheet is not None:
        raise OptionError(f"sheet (--sheet) is for workbooks, and {content.name} is not one.")
    if match := _COLUMNAR_MAGIC.match(head):
        return Columnar(content, str(match.lastgroup))
    suffixes = content.name.lower().rpartition("/")[2].split(".")[1:][-2:]
    formats = [suffix for magic, suffix in _STATISTICAL_MAGIC.items() if head.startswith(magic)]
    if head and (formats := [s for s in formats + suffixes if s in _STATISTICAL_SUFFIXES]):
        return Statistical(content, formats[0], file)
    for magic, description in _UNSUPPORTED_MAGIC.items():
        if head.lstrip()[:50].lower().startswith(magic):
            raise DataError(f"{content.name} is {description}, not a table. Save the table as CSV.")

    text = prepare_text(content, file.encoding)
    head = text.read(0, 1000).removeprefix(b"\xef\xbb\xbf")
    if _JSON_START.match(head) or (head.strip() and {"json", "jsonl", "ndjson"} & {*suffixes}):
        return JsonReader(text, file)
    return DelimitedReader(text, detect_dialect(text, file.encoding, required), file)
