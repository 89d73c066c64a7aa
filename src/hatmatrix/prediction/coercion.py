"""Coerce each column of new rows to the type that it had in the fit."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any
lazy from decimal import Decimal

import numpy as np

from hatmatrix.data.categorical import Categorical, Level, to_level
from hatmatrix.data.columns import Values, find_missing, to_categorical
from hatmatrix.data.integers import convert_python_numbers
from hatmatrix.data.metadata import NO_METADATA, ColumnMetadata
from hatmatrix.data.readers import Role
from hatmatrix.data.source import Source
from hatmatrix.data.times import localize_days, parse_timestamp, to_wall_clock
from hatmatrix.errors import DataError, quote
from hatmatrix.formula.constants import round_to_type
from hatmatrix.formula.design import Design, unwrap_factor
from hatmatrix.formula.design_builder import get_column_roles
lazy from hatmatrix.data.time_values import parse_date_levels, to_time_values

_BOOLEANS: dict[Any, bool] = {"True": True, "TRUE": True, "true": True}
_BOOLEANS |= {"False": False, "FALSE": False, "false": False}
_KIND_DESCRIPTIONS = {
    "number": "numbers",
    "date": "dates",
    "boolean": "booleans",
    "category": "text",
    "matrix": "a 2-D array",
}


def coerce_column(design: Design, source: Source, name: str, values: Values) -> Values:
    """Return `values`, from column `name` of `source`, in the column's training type."""
    expected, (actual, _, metadata) = design.kinds.get(name, "number"), source.columns[name]
    if expected == actual == "number":
        return _match_float_levels(values, design, name) if metadata.float_type else values
    if expected == "matrix":
        width = design.matrix_widths[name]
        if isinstance(values, np.ndarray) and values.shape[1:] == (width,):
            return values
        raise DataError(f"{quote(name)} must be a 2-D array with {width} columns, as in the fit.")
    training = design.states.metadata.get(name, NO_METADATA)
    if actual != "matrix" and (missing := find_missing(values)) is not None and missing.all():
        missing_values = np.full(len(values), np.nan)
        return (
            to_categorical(missing_values)
            if expected in ("category", "boolean")
            else missing_values
        )
    if expected == actual == "date":
        days = np.asarray(values)
        if training.is_format_1:
            return to_wall_clock(days, metadata.time_zone)
        return days if metadata.time_zone else localize_days(days, training.time_zone)
    if actual not in ("matrix", "date"):
        if expected == "category":
            labels = _apply_value_labels(to_categorical(values), metadata, training)
            return match_levels(labels, _get_levels(design, name))
        if expected == "boolean":
            labels = to_categorical(values)
            return Categorical(labels.codes, tuple(_BOOLEANS.get(k, k) for k in labels.levels))
    if isinstance(values, Categorical):
        with suppress(ValueError, DataError):
            return _convert_levels(values, design, name, metadata)
    raise DataError(
        f"column {quote(name)} held {_KIND_DESCRIPTIONS[expected]} in the fit, but holds "
        f"{_KIND_DESCRIPTIONS[actual]} in {source.label}. Convert it."
    )


@lru_cache(maxsize=16)
def get_input_roles(design: Design) -> Mapping[str, Role]:
    """Return the role under which a file's column gets the type that it had in the fit."""
    used = get_column_roles(design.formula)
    roles: dict[str, Role] = {}
    for name in design.inputs:
        if design.kinds[name] != "category":
            roles[name] = "label" if used[name] == "label" else "number"
        else:
            roles[name] = "text" if isinstance(_get_levels(design, name)[0], str) else "label"
    return roles


@lru_cache(maxsize=16)
def get_input_levels(design: Design) -> Mapping[str, tuple[Any, ...]]:
    """Return the levels of the text inputs, to which a file's values are matched."""
    roles = get_input_roles(design)
    levels = {name: _get_levels(design, name) for name in roles if roles[name] == "text"}
    return {s.column: levels[n] for n, s in design.formula.shifts.items() if n in levels} | levels


def list_required_columns(design: Design) -> list[str]:
    """Return the columns that new rows must have. Lags are looked up by time and panel."""
    keys = design.history.key_columns if design.history else ()
    return [*(name for name in design.inputs if name not in design.formula.shifts), *keys]


def _get_levels(design: Design, name: str) -> tuple[Any, ...]:
    """Return the levels of column `name`, or (None,) if it is not itself a factor."""
    for variable in design.formula.variables:
        if unwrap_factor(variable).value == name and variable.text in design.levels:
            return design.levels[variable.text]
    return (None,)


def _parse_number(level: Level) -> Level:
    """Return the number that `level` spells, or else `level`."""
    if isinstance(level, str):
        with suppress(ArithmeticError, ValueError):
            if (number := Decimal(level)).is_finite() and number.adjusted() < 40:
                return int(number) if number == number.to_integral_value() else float(number)
    return level


def _convert_levels(
    labels: Categorical, design: Design, name: str, metadata: ColumnMetadata
) -> Values:
    """Return a factor as dates or numbers. Raises ValueError if a level is neither."""
    training = design.states.metadata.get(name, NO_METADATA)
    numbers: dict[Level, Any]
    if design.kinds.get(name) == "date":
        levels = tuple(labels.get_observed_levels())
        try:
            numbers = {level: parse_timestamp(str(level), training) for level in levels}
        except ValueError:
            column = parse_date_levels(levels, name)[1]
            zone = None if column.metadata.time_zone else training.time_zone
            return localize_days(to_time_values(labels, name), zone)
    else:
        pairs = [*training.value_labels.items(), *metadata.value_labels.items()]
        codes: dict[Level, Level] = {label: code for code, label in pairs}
        numbers = {level: codes.get(level, level) for level in labels.get_observed_levels()}
        if get_column_roles(design.formula).get(name) == "label":
            numbers = {level: _parse_number(number) for level, number in numbers.items()}
        if any(isinstance(number, str) for number in numbers.values()):
            raise ValueError("text where numbers are required")
    return convert_python_numbers([*map(numbers.get, labels.levels), None]).take(labels.codes)


def _match_float_levels(values: Any, design: Design, name: str) -> Values:
    """Replace each float32 value by the float64 level that rounds to it, if there is one."""
    levels = _get_levels(design, name)
    if values.dtype.kind != "f" or not any(isinstance(level, float) for level in levels):
        return np.asanyarray(values)
    known = dict(zip(map(to_level, round_to_type(levels, values.dtype)), levels, strict=True))
    labels = to_categorical(values)
    if all(known.get(level, level) == level for level in labels.levels):
        return np.asarray(values)
    return labels.map_levels([known.get(level, level) for level in labels.levels], np.nan, float)


def _apply_value_labels(
    labels: Categorical, new: ColumnMetadata, training: ColumnMetadata
) -> Categorical:
    """Replace codes by their value labels, preferring those of the new rows' own file."""
    if not training.value_labels:
        return labels
    by_code = {**training.value_labels, **new.value_labels}
    texts = set(by_code.values())
    levels = [k if k in texts else by_code.get(_parse_number(k), k) for k in labels.levels]
    return Categorical(labels.codes, levels)


def match_levels(labels: Categorical, known: tuple[Any, ...]) -> Categorical:
    """Match the number 4 with the level '4' or '004', and such text with the level 4."""
    if known[0] is None or all(
        isinstance(k, str) == isinstance(known[0], str) for k in labels.levels
    ):
        return labels
    by_value: dict[Level, list[Level]] = {}
    for level in known:
        by_value.setdefault(_parse_number(level), []).append(level)
    by_text = {str(level): level for level in known}

    def match_level(level: Level) -> Level:
        candidates = by_value.get(_parse_number(level), ())
        return by_text.get(str(level), candidates[0] if len(candidates) == 1 else level)

    return Categorical(labels.codes, list(map(match_level, labels.levels)))
