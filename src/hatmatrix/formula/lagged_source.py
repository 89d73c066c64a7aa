"""Give a source the lag and lead columns that a formula reads."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from hatmatrix.data.history import History, Shift, ShiftedColumns, read_history
from hatmatrix.data.readers import Role
from hatmatrix.data.source import Source
from hatmatrix.data.transformed import TransformedSource
from hatmatrix.errors import DataError, FormulaError, quote


def get_source_roles(
    source: Source, shifts: Mapping[str, Shift], roles: Mapping[str, Role]
) -> dict[str, Role]:
    """Return `roles`, with the columns that `shifts` read in place of those still to be derived."""
    result = {n: role for n, role in roles.items() if n not in shifts or n in source.names}
    for name, (column, _) in shifts.items():
        is_needed = column in source.names or name not in source.names
        if is_needed and (result.get(column, "any") == "any" or roles[name] == "number"):
            result[column] = roles[name]
    return result


def attach_shifts(
    source: Source, shifts: Mapping[str, Shift], time: str | None, panel: str | None
) -> tuple[Source, History | None]:
    """Return a source with the columns in `shifts`, and the history in which new rows find theirs.

    A source that has the columns already keeps them. It is a subset of the rows of a fit, and
    lags computed within a subset would be wrong.
    """
    is_complete = all(name in source.names for name in shifts)
    if isinstance(source, TransformedSource) and isinstance(source.transform, ShiftedColumns):
        history = source.transform.history
        if is_complete and (time is None or (time, panel) == (history.time, history.panel)):
            return source, history
        source, is_complete = source.parent, False
    columns = [shift.column for shift in shifts.values()]
    if is_complete:
        with suppress(DataError):
            if time is not None and source.columns.keys() >= set(columns):
                return source, read_history(source, time, panel, columns)
        return source, None
    if time is None:
        raise FormulaError(
            f"{quote(next(iter(shifts)))} needs a time index. Pass time= (--time), and panel= "
            "(--panel) if the data hold several series."
        )
    if not source.size:
        raise DataError(f"there are no rows in {source.label}. Pass data that have some.")
    history = read_history(source, time, panel, columns)
    absent = {name: shift for name, shift in shifts.items() if name not in source.names}
    return TransformedSource(source, ShiftedColumns(history, absent, source)), history


def describe_lag_period(history: History) -> list[str]:
    """Return a note on the inferred frequency, unless it is the step 1 of a numeric time."""
    grid = replace(history.grid, step=history.grid.step * history.stride)
    if grid.unit == "number" and grid.step == 1:
        return []
    within = "" if history.panel is None else f" within {quote(history.panel)}"
    return [f"One lag is {grid.describe_step()} of {quote(history.time)}{within}."]
