"""Find the lags of new rows among those rows, and then in the training history."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from hatmatrix.data.categorical import Categorical
from hatmatrix.data.columns import Values, find_missing, to_categorical
from hatmatrix.data.history import History, RowIndex, Shift, take_or_missing
from hatmatrix.data.in_memory import InMemorySource, concatenate_values, gather_columns
from hatmatrix.data.readers import Role
from hatmatrix.data.source import Source
from hatmatrix.data.transformed import AppendedColumns
from hatmatrix.errors import DataError, quote
from hatmatrix.formula.constants import States
from hatmatrix.formula.design import Design
from hatmatrix.prediction.coercion import coerce_column, get_input_roles, match_levels


def compute_new_shifts(
    design: Design, source: Source, names: Collection[str] | None = None
) -> AppendedColumns:
    """Return the lags and leads that `source` lacks, among `names` or else the design's inputs."""
    shifts = {
        name: shift
        for name, shift in design.formula.shifts.items()
        if name in (names or design.inputs) and name not in source.names
    }
    if (history := design.history) is None or not shifts:
        return AppendedColumns({}, {})
    for name in history.key_columns:
        if name not in source.names:
            raise DataError(
                f"{quote(next(iter(shifts)))} is looked up by {quote(name)}. Add that column to "
                f"{source.label}."
            )
    input_roles = get_input_roles(design)
    roles: dict[str, Role] = {
        shift.column: input_roles.get(shift.column, input_roles.get(name, "number"))
        for name, shift in shifts.items()
        if shift.column in source.names
    }
    source.require_columns(get_key_roles(history) | roles)
    types = {name: history.types[shift.column] for name, shift in shifts.items()}
    if not source.size:
        return AppendedColumns(types, {})
    columns = gather_columns(source, list(get_key_roles(history) | roles))
    keys = coerce_keys(design, history, source, columns)
    units, periods = history.locate_rows(keys)
    # A unit that training lacked still has lags among its new rows.
    labels = Categorical(units, ()) if history.panel is None else keys[history.panel]
    assert isinstance(labels, Categorical)
    own = replace(history, unit_levels=labels.levels, units=labels.codes, periods=periods)
    values: dict[str, Values] = {}
    indices: dict[str, RowIndex] = {}
    for name, shift in shifts.items():
        values[name] = history.look_up_values(shift, units, periods)
        if shift.column in roles:
            # It is coerced as the lag column, whose training type the design knows.
            template = InMemorySource({name: source.columns[shift.column]}, source.size, source)
            column = coerce_column(design, template, name, columns[shift.column])
            if shift.column not in indices:
                is_missing = find_missing(column)
                codes = own.units if is_missing is None else np.where(is_missing, -1, own.units)
                indices[shift.column] = RowIndex(codes, periods)
            rows = _find_own_rows(own, indices[shift.column], shift, column, source)
            both = concatenate_values([take_or_missing(column, rows), values[name]])
            values[name] = both.take(np.arange(len(rows)) + len(rows) * (rows < 0), 0)
    return AppendedColumns(types, values)


def get_key_roles(history: History) -> dict[str, Role]:
    """Return the roles under which a file's time and panel columns get their training types."""
    roles: dict[str, Role] = {history.time: "number"}
    if history.panel is not None:
        is_text = any(isinstance(level, str) for level in history.unit_levels[:1])
        roles[history.panel] = "text" if is_text else "label"
    return roles


def coerce_keys(
    design: Design, history: History, source: Source, columns: Mapping[str, Values]
) -> dict[str, Values]:
    """Return the time and panel columns of new rows in their training types."""
    time, (kind, _, metadata) = history.time, history.types[history.time]
    kinds = {time: kind if kind == "date" else "number"}
    typed = replace(design, kinds=kinds, states=States(kinds, {time: metadata}))
    keys = {time: coerce_column(typed, source, time, columns[time])}
    if (panel := history.panel) is not None:
        keys[panel] = match_levels(to_categorical(columns[panel]), tuple(history.unit_levels))
    return keys


def _find_own_rows(
    own: History, index: RowIndex, shift: Shift, column: Values, source: Source
) -> np.ndarray:
    """Rows may repeat a time, as scenarios do, unless a lag then has two different values."""
    rows = index.find_rows(own.units, own.periods - shift.periods * own.stride)
    repeated = index.repeated_rows
    others = index.find_rows(own.units[repeated], own.periods[repeated])
    raw = column.codes if isinstance(column, Categorical) else np.asarray(column)
    differs = np.any(raw[repeated] != raw[others], axis=tuple(range(1, raw.ndim)))
    for k in np.flatnonzero(differs & np.isin(others, rows))[:1]:
        raise own.make_repeat_error([repeated[k], others[k]], source.describe_row_location)
    return rows
