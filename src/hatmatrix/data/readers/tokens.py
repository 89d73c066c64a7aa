"""Tokens and patterns for numbers and missing values. Each pattern suits both re and Polars."""

import re
from collections.abc import Iterable

PADDING = " \t\r\n\x00\u00a0\u2009\u200b\u202f\u3000\ufeff"
MINUS_SIGNS = "-−–"
SPACES = " \u00a0\u202f\u2009"
_CURRENCY_SIGNS = "$€£¥₹₩₽₺₪₫₱฿¢"
UNIT_PATTERN = rf"[A-Z]{{0,2}}[{_CURRENCY_SIGNS}]|%|USD|EUR|GBP|CHF|JPY|CAD|AUD|kr\.?|zł|Kč"
_NUMBER_LIKE = re.compile(
    rf"[\s(+\{MINUS_SIGNS}{_CURRENCY_SIGNS}]*[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?"
    rf"[\s)%{_CURRENCY_SIGNS}-]*"
)
LONG_INTEGER = re.compile(r"\s*-?[0-9]{16,}\s*")
"""An integer that float64 may not represent exactly."""

MISSING_TEXT = frozenset(
    ["", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "null", "NULL", ".", "?", "\\N"]
)
# Among numbers, dates and booleans. Eurostat writes a colon, optionally with a status flag.
MISSING_VALUE_PATTERN = (
    r"(?i)^(?:|#?n/a|<na>|nat?|n\.a\.|[-+]?nan|null|#null!|#nv|\.\.?|\?|\\n|: ?@?[a-z]{0,3})$"
)
_MISSING_VALUE = re.compile(MISSING_VALUE_PATTERN)


def is_missing_value(cell: str) -> bool:
    """Return whether `cell` is missing in a column of numbers, dates or booleans."""
    return _MISSING_VALUE.match(cell.strip()) is not None


def is_number_like(cell: str) -> bool:
    """Return whether `cell` resembles a number, which tells data rows from header rows."""
    return len(cell) < 60 and _NUMBER_LIKE.fullmatch(cell) is not None


def make_number_pattern(decimal: str) -> str:
    """Return the pattern of an unsigned number with the separator `decimal`."""
    point, group = (r"\.", ",") if decimal == "." else (",", r"\.")
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{group}'’{SPACES}][0-9]{{3}})+"
    lakhs = r"|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" if decimal == "." else ""
    return rf"(?:(?:[0-9]+|{grouped}{lakhs})(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][-+−]?[0-9]+)?"


_NUMBER_PATTERNS = {decimal: re.compile(make_number_pattern(decimal)) for decimal in ".,"}


def find_decimal_separators(cells: Iterable[str]) -> set[str]:
    """Return each decimal separator that is the only valid one for some cell."""
    separators: set[str] = set()
    for cell in cells:
        if not (digits := cell.strip(f"()+%{MINUS_SIGNS}{SPACES}{_CURRENCY_SIGNS}")).isdecimal():
            valid = [key for key, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(digits)]
            separators.update(valid if len(valid) == 1 else ())
    return separators
