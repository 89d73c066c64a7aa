"""The last values that a model's lags need, and their time grid, to and from a record."""

import re
from typing import Any, get_args

import numpy as np

from hatmatrix.data.columns import Column, Kind
from hatmatrix.data.history import History
from hatmatrix.data.partitioned import without_values
from hatmatrix.data.time_grid import TimeGrid, Unit
from hatmatrix.formula.terms import Formula
from hatmatrix.records import Record
from hatmatrix.serialization import metadata_record
from hatmatrix.serialization.rows_record import decode_column, encode_column


def grid_to_record(grid: TimeGrid) -> dict[str, Any]:
    return {
        "unit": grid.unit,
        "origin": float(grid.origin),
        "step": grid.step,
        "tolerance": grid.tolerance,
        "time_zone": grid.time_zone,
        "weekmask": grid.weekmask,
        "day": grid.day,
        "time_of_day": grid.time_of_day,
    }


def grid_from_record(record: Record) -> TimeGrid:
    unit: Any = record.get("unit", str)
    grid = TimeGrid(
        unit,
        record.get("origin", float),
        record.get("step", float),
        record.get("tolerance", float),
        record.get_optional("time_zone", str),
        record.get("weekmask", str),
        record.get("day", int),
        record.get("time_of_day", float),
    )
    record.check(unit in get_args(Unit), "unit")
    record.check(np.isfinite(grid.origin) and 0 < grid.step < np.inf, "step")
    record.check(re.fullmatch("[01]{7}", grid.weekmask) and "1" in grid.weekmask, "weekmask")
    record.check(1 <= grid.day <= 31 and 0 <= grid.time_of_day < 1, "day")
    return grid


def to_record(history: History, formula: Formula) -> dict[str, Any]:
    lag_counts: dict[str, int] = {}
    for column, periods in formula.shifts.values():
        lag_counts[column] = max(periods, lag_counts.get(column, 0))
    history = history.keep_latest(lag_counts)
    time = history.types[history.time]
    return {
        "time": history.time,
        "time_kind": time.kind,
        "time_metadata": metadata_record.to_record(time.metadata._replace(value_labels={})),
        "panel": history.panel,
        "grid": grid_to_record(history.grid),
        "stride": history.stride,
        "unit_levels": list(history.unit_levels),
        "units": history.units,
        "periods": history.periods,
        "columns": {n: encode_column(history.types[n], v) for n, v in history.values.items()},
    }


def from_record(record: Record, formula: Formula, widths: dict[str, int]) -> History:
    """`widths` holds the number of columns of each lag column that is a 2-D array."""
    levels, periods = record.get("unit_levels", list), record.get_floats("periods", (None,))
    record.check(all(isinstance(level, str | int | float) for level in levels), "unit_levels")
    time, stride, size = record.get("time", str), record.get("stride", int), len(periods)
    kind: Any = record.get("time_kind", str)
    record.check(kind in get_args(Kind), "time_kind")
    record.check(0 < stride < 2**53 and size and (periods % 1 == 0).all(), "periods")
    stored = record.get_record("columns")
    types = {
        column: decode_column(stored.get_record(column), size, widths.get(name))
        for name, (column, _) in formula.shifts.items()
    }
    values = {name: column.read(0, size) for name, column in types.items()}
    metadata = metadata_record.from_record(record.get_record("time_metadata"))
    types.setdefault(time, Column(kind, next(iter(types.values())).read, metadata))
    return History(
        time,
        record.get_optional("panel", str),
        grid_from_record(record.get_record("grid")),
        {name: without_values(column) for name, column in types.items()},
        levels,
        record.get_integers("units", (size,), 0, max(len(levels), 1)),
        periods,
        values,
        stride,
    )
