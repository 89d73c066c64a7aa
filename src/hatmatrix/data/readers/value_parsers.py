"""The candidate types of a text column. A parser may have variants, such as the order of dates."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import polars as pl

from hatmatrix.data.readers import dates
from hatmatrix.data.readers.numbers import parse_numbers

_TRUE = ["true", "wahr", "vrai", "verdadero", "t", "yes", "y", "1"]
_FALSE = ["false", "falsch", "faux", "falso", "f", "no", "n", "0"]
BOOLEAN_TOKENS = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False)


class ValueParser(ABC):
    kind: ClassVar[str]

    @abstractmethod
    def parse(self, text: pl.Series) -> dict[str, pl.Series]:
        """Return the values under each variant, best first, with null where `text` is invalid."""

    def parse_variant(self, text: pl.Series, variant: str) -> pl.Series:
        return self.parse(text)[variant]

    def find_conflicts(self, text: pl.Series, first: pl.Series, second: pl.Series) -> pl.Series:
        """Return a mask of the values that two variants make ambiguous."""
        return first != second

    def describe_conflict(self, text: str, values: dict[str, Any]) -> tuple[str, str]:
        """Return what the two variants in `values` leave open, and how to choose between them."""
        raise NotImplementedError


@dataclass(frozen=True)
class IntegerParser(ValueParser):
    """Integers in canonical form, which keep every digit."""

    kind = "numbers"

    def parse(self, text: pl.Series) -> dict[str, pl.Series]:
        for dtype in (pl.Int64, pl.Int128):
            values = text.cast(dtype, strict=False)
            if values.count() == text.count() or not text.str.contains("^-?[0-9]{19}").any():
                break
        invalid = (values.cast(pl.String) != text).arg_true()
        return {"": values.scatter(invalid, None) if len(invalid) else values}


@dataclass(frozen=True)
class NumberParser(ValueParser):
    decimals: str
    unit: str
    is_point_ambiguous: bool
    kind = "numbers"

    def parse(self, text: pl.Series) -> dict[str, pl.Series]:
        return {decimal: self.parse_variant(text, decimal) for decimal in self.decimals}

    def parse_variant(self, text: pl.Series, variant: str) -> pl.Series:
        return parse_numbers(text, variant, self.unit)

    def find_conflicts(self, text: pl.Series, first: pl.Series, second: pl.Series) -> pl.Series:
        return (first != second) & (text.str.contains(",", literal=True) | self.is_point_ambiguous)

    def describe_conflict(self, text: str, values: dict[str, Any]) -> tuple[str, str]:
        return "decimal separator", (
            f"{values['.']:.15g} or {values[',']:.15g}. Pass decimal='.' (--decimal .) for the "
            "first, or decimal=',' (--decimal ,) for the second."
        )


@dataclass(frozen=True)
class BooleanParser(ValueParser):
    kind = "booleans"

    def parse(self, text: pl.Series) -> dict[str, pl.Series]:
        tokens = text.str.to_lowercase()
        return {"": tokens.replace_strict(BOOLEAN_TOKENS, default=None, return_dtype=pl.Boolean)}


@dataclass(frozen=True)
class DateParser(ValueParser):
    date_format: str | None
    accepts_periods: bool
    kind = "dates"

    def parse(self, text: pl.Series) -> dict[str, pl.Series]:
        return dates.parse_dates(text, self.date_format, self.accepts_periods)

    def describe_conflict(self, text: str, values: dict[str, Any]) -> tuple[str, str]:
        first, second = (dates.suggest_date_format(text, order) for order in values)
        return "date order", (
            f"{' or '.join(str(value)[:10] for value in values.values())}. Pass "
            f"date_format='{first}' (--date-format '{first}') for the first, "
            f"or '{second}' for the second."
        )


def has_boolean_tokens(values: Collection[str], is_number_required: bool) -> bool:
    """Return whether `values` indicate booleans. F alone may mean female."""
    tokens = set(map(str.lower, values))
    if is_number_required:
        return any(token in tokens for token in BOOLEAN_TOKENS.keys() - {"0", "1", "f"})
    return any(token in tokens for token in _TRUE[:4] + _FALSE[:4]) or {"t", "f"} <= tokens
