"""Format numbers and lists for use in sentences."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hatmatrix.display.summary import format_number, format_probability

_MAX_LABEL_LENGTH = 120


def truncate_end(text: str, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Bound the length of a name in a sentence or a plot, where shorter ones are wrapped."""
    return text if len(text) <= max_length else f"{text[: max_length - 3].rstrip()}..."


def to_row_dicts(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def format_approximate(value: float) -> str:
    """Format a number to two significant digits."""
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.0f}" if 10 <= abs(rounded) < 1e9 else format_number(rounded, 2)


def format_percent(fraction: float) -> str:
    """Format a percentage that is never rounded to 0% or 100%."""
    if not 0.001 <= fraction <= 0.99:
        return ">99%" if fraction > 0.5 else "<0.1%"
    return f"{fraction:.0%}" if fraction >= 0.0995 else f"{fraction:.1%}"


def format_p_value(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {format_probability(p)}"


def format_list(names: Sequence[str], max_count: int = 3) -> str:
    """Format 'a, b and c', or 'a, b and 4 more'."""
    items = [truncate_end(name) for name in names]
    if len(items) > max_count:
        items[max_count - 1 :] = [f"{len(items) - max_count + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def format_value(value: float, digits: int, is_date: bool) -> str:
    """Format a value of a regressor. A date is given as days since 1970."""
    if is_date:
        return str(
            np.datetime64(round(value * 86_400), "s").astype("M8[D]" if digits < 5 else "M8[s]")
        )
    return f"{value:.0f}" if value % 1 == 0 and abs(value) < 1e12 else format_number(value, digits)


def format_range(low: float, high: float, is_date: bool) -> str:
    """Format 'low to high' with enough digits to distinguish the bounds."""
    for digits in (3, 5, 8, 12):
        if (
            low < high
            and (bounds := [format_value(v, digits, is_date) for v in (low, high)])[0] != bounds[1]
        ):
            return " to ".join(bounds)
    return format_value(low, 4, is_date)
