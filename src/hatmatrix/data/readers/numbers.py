"""Parse formatted numbers: either decimal separator, digit groups, currencies and percentages."""

import re
from collections.abc import Iterable

import polars as pl

from hatmatrix.data.readers.reader import evaluate_on
from hatmatrix.data.readers.tokens import MINUS_SIGNS, SPACES, UNIT_PATTERN, make_number_pattern

NUMBER_WITH_UNIT = (
    rf"^[(+\{MINUS_SIGNS}]?({UNIT_PATTERN})[\s(\{MINUS_SIGNS}]*[.,]?[0-9]"
    rf"|[0-9)]\s*({UNIT_PATTERN})\)?$"
)


def find_unit(values: Iterable[str]) -> str:
    """Return the first currency or percent sign next to a number, or ''."""
    match = next(filter(None, map(re.compile(NUMBER_WITH_UNIT).search, values)), None)
    return (match[1] or match[2]) if match else ""


def parse_numbers(text: pl.Series, decimal: str, unit: str) -> pl.Series:
    """Return stripped `text` as floats, with null for each value that is not a number."""
    examples = "\n".join(text.head(200).drop_nulls().to_list()) + "\n"
    numbers = evaluate_on(text, _make_specialized_parser(examples, decimal, unit))
    if numbers.null_count() == text.null_count():
        return numbers
    rows = (numbers.is_null() & text.is_not_null()).arg_true()
    return numbers.scatter(
        rows, evaluate_on(text.gather(rows), _make_general_parser(decimal, unit))
    )


def _make_specialized_parser(examples: str, decimal: str, unit: str) -> pl.Expr:
    """Parse the numbers formatted like the lines of `examples`, with the fewest operations."""
    text, is_valid = pl.first(), pl.lit(True)
    if unit == "%":
        is_valid = text.str.ends_with("%")
    if unit == "%" or (unit and f"{unit}\n" in examples):
        text = text.str.strip_suffix(unit).str.strip_chars_end()
    elif unit:
        text = text.str.strip_prefix(unit)
    group = "," if decimal == "." else "."
    if group in examples:
        is_valid &= text.str.contains(f"^-?{make_number_pattern(decimal)}$")
        text = text.str.replace_all(group, "", literal=True)
    elif decimal == ",":
        is_valid &= ~text.str.contains(".", literal=True)
    if decimal == ",":
        text = text.str.replace(",", ".", literal=True)
    number = text.cast(pl.Float64, strict=False)
    return pl.when(is_valid & number.is_not_nan()).then(number)


def _make_general_parser(decimal: str, unit: str) -> pl.Expr:
    """Parse numbers with digit groups, `unit`, and any notation for a negative sign."""
    text = pl.first().str.replace_many(list("０１２３４５６７８９．，－"), list("0123456789.,-"))
    digits, space, minus = make_number_pattern(decimal), f"[{SPACES}]*", rf"[\{MINUS_SIGNS}]"
    affix = rf"(?:{space}{re.escape(unit)}{space})?" if unit else ""
    if unit == "%":  # Next to 15%, a bare 0.2 could mean 0.2% or 20%.
        affix, digits = "", rf"(?:{digits}{space}%|0)"
    signed = rf"(?:\+|{minus})?{affix}{digits}|{affix}{minus}{digits}"
    parenthesized = rf"\({affix}{digits}{affix}\)|{affix}\({digits}\)"
    is_valid = text.str.contains(
        rf"^(?:(?:{signed}|{parenthesized}|{affix}{digits}-){affix}|(?i)[-+]?inf(inity)?)$"
    )
    replacements = dict.fromkeys([*SPACES, *"'’).,", *([unit] if unit else [])], "")
    replacements |= dict.fromkeys("(−–", "-") | {decimal: "."}
    number = (
        text.str.replace_many(replacements).str.strip_suffix("-").cast(pl.Float64, strict=False)
    )
    return pl.when(is_valid).then(number * pl.when(text.str.ends_with("-")).then(-1).otherwise(1))
