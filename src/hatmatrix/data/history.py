"""Columns indexed by panel unit and period, in which lags and leads are looked up."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hatmatrix.data.categorical import MISSING, Categorical, Level
from hatmatrix.data.columns import Column, Values, find_missing, to_categorical
from hatmatrix.data.in_memory import gather_columns
from hatmatrix.data.integers import get_exact_values, preserve_integers
from hatmatrix.data.partitioned import PartitionedSource, without_values
from hatmatrix.data.source import Chunk, Source
from hatmatrix.data.time_grid import TimeGrid, infer_time_grid
from hatmatrix.data.time_values import has_text, to_time_values
from hatmatrix.data.times import format_timestamp
from hatmatrix.data.transformed import SourceTransform, TransformedSource
from hatmatrix.errors import DataError, LimitError, quote

# Up to this many table entries for each row, direct addressing replaces binary search.
_MAX_TABLE_RATIO = 8
_MAX_CACHED_VALUES = 1 << 24


class Shift(NamedTuple):
    """The value of `column`, `periods` earlier. A lead has negative `periods`."""

    column: str
    periods: int


class RowIndex:
    """Finds the row with a given unit code and period. Rows that lack either are left out."""

    def __init__(self, units: np.ndarray, periods: np.ndarray) -> None:
        rows = np.flatnonzero((units >= 0) & ~np.isnan(periods))
        if len(rows) < len(units):
            units, periods = units[rows], periods[rows]
        self._first = periods.min() if len(rows) else 0.0
        self._span = int(periods.max() - self._first) + 1 if len(rows) else 0
        self._unit_count = int(units.max(initial=0)) + 1
        if (key_count := self._span * self._unit_count) >= 2**53:
            raise LimitError(
                f"the time index spans {self._span:,} periods, which is too many to look up lags. "
                "Round the times to the frequency of the series."
            )
        keys = self._compute_keys(units, periods)
        self._keys: np.ndarray | None = None
        if key_count <= _MAX_TABLE_RATIO * len(rows) + 1_000:
            self._rows = np.full(key_count + 1, -1)
            self._rows[keys] = rows
        else:
            order = keys.argsort()
            self._keys, self._rows = np.append(keys[order], 2**62), np.append(rows[order], -1)
        self.repeated_rows = rows[self._look_up_keys(keys) != rows]
        """The rows for whose unit and period `find_rows` returns another row."""

    def find_rows(self, units: np.ndarray, periods: np.ndarray) -> np.ndarray:
        """Return row indices, with -1 where there is no such row."""
        return self._look_up_keys(self._compute_keys(units, periods))

    def _compute_keys(self, units: np.ndarray, periods: np.ndarray) -> np.ndarray:
        offsets = periods - self._first
        is_valid = (offsets >= 0) & (offsets < self._span)
        is_valid = is_valid & (units >= 0) & (units < self._unit_count)
        return np.where(is_valid, units * float(self._span) + offsets, -1).astype(np.int64)

    def _look_up_keys(self, keys: np.ndarray) -> np.ndarray:
        if self._keys is None:
            return self._rows.take(keys)
        indices = self._keys.searchsorted(keys)
        return np.where(self._keys.take(indices) == keys, self._rows.take(indices), -1)


@dataclass(frozen=True, eq=False)
class History:
    """The values of some columns by unit and period, in the row order of their source.

    Attributes
    ----------
    types : mapping
        The kind and metadata of `time`, `panel` and each column in `values`.
    unit_levels : sequence
        The level of `panel` for each unit code. Without a panel, every code is 0.
    units, periods : ndarray of shape (rows,)
        Codes, -1 if missing; and period numbers on `grid`, NaN if missing.
    stride : int
        The periods of `grid` in one lag. It exceeds 1 if the units are observed out of phase,
        as annual reports with different fiscal years are.
    """

    time: str
    panel: str | None
    grid: TimeGrid
    types: Mapping[str, Column]
    unit_levels: Sequence[Level]
    units: np.ndarray
    periods: np.ndarray
    values: Mapping[str, Values]
    stride: int = 1

    @property
    def key_columns(self) -> list[str]:
        return [self.time] if self.panel is None else [self.time, self.panel]

    @cached_property
    def index(self) -> RowIndex:
        return RowIndex(self.units, self.periods)

    @cached_property
    def unit_codes(self) -> dict[Level, int]:
        return {level: code for code, level in enumerate(self.unit_levels)}

    @cached_property
    def last_periods(self) -> np.ndarray:
        """The latest period of each unit, or -inf."""
        return self._find_last_periods(None)

    def _find_last_periods(self, is_missing: np.ndarray | None) -> np.ndarray:
        # The last entry takes the rows that have no unit.
        last = np.full(max(len(self.unit_levels), 1) + 1, -np.inf)
        units = self.units if is_missing is None else np.where(is_missing, -1, self.units)
        np.fmax.at(last, units, self.periods)
        return last[:-1]

    def locate_rows(self, columns: Mapping[str, Values]) -> tuple[np.ndarray, np.ndarray]:
        """Return the unit code (negative if unknown) and the period of rows of the same types."""
        periods = self.grid.to_periods(to_time_values(columns[self.time], self.time))
        if self.panel is None:
            return np.zeros(len(periods), np.intp), periods
        return to_categorical(columns[self.panel]).get_indices(self.unit_codes), periods

    def look_up_values(self, shift: Shift, units: np.ndarray, periods: np.ndarray) -> Values:
        rows = self.index.find_rows(units, periods - shift.periods * self.stride)
        return take_or_missing(self.values[shift.column], rows)

    def keep_latest(self, lag_counts: Mapping[str, int]) -> History:
        """Return the last `lag_counts[name]` periods of each column in each unit.

        A unit may end in rows with missing values, so each column's last value is also an end.
        """
        ages = np.full(len(self.units), np.inf)
        for is_missing in (None, *map(find_missing, self.values.values())):
            distances = self._find_last_periods(is_missing).take(self.units) - self.periods
            ages = np.minimum(ages, np.where(distances >= 0, distances / self.stride, np.inf))
        rows = np.flatnonzero((ages < max([1, *lag_counts.values()])) & (self.units >= 0))
        values = {
            name: take_or_missing(column, np.where(ages[rows] < lag_counts.get(name, 0), rows, -1))
            for name, column in self.values.items()
        }
        return replace(self, units=self.units[rows], periods=self.periods[rows], values=values)

    def make_repeat_error(self, rows: Sequence[int], locate: Callable[[int], str]) -> DataError:
        """Return the error for two `rows` of the same unit and period."""
        first, second = sorted(map(int, rows))
        time = self.grid.to_times(self.periods[[first]])[0]
        subject = f"time={quote(self.time)} is {_format_time(time, self.types[self.time])}"
        advice = "Remove or aggregate one, or pass panel= (--panel) if they are of different units"
        if self.panel is not None:
            subject += f" for {quote(self.panel)} = {quote(self.unit_levels[self.units[first]])}"
            advice = "Remove or aggregate one"
        return DataError(
            f"lags need one row for each period, but {subject} at both {locate(first)} and "
            f"{locate(second)}. {advice}."
        )


class ShiftedColumns(SourceTransform):
    """The lags and leads of the source that `history` was read from, by column name."""

    def __init__(self, history: History, shifts: Mapping[str, Shift], source: Source) -> None:
        self.history, self._shifts = history, shifts
        self.columns = {name: history.types[shift.column] for name, shift in shifts.items()}
        # A query may return its rows in another order on each pass.
        self.required = history.key_columns if _is_partitioned(source) else ()
        self._cached: Mapping[str, Values] | None = None
        if not self.required and source.size * len(shifts) <= _MAX_CACHED_VALUES:
            self._cached = self.derive_columns(Chunk(0, source.size, {}), list(shifts))

    def derive_columns(self, chunk: Chunk, names: Sequence[str]) -> Mapping[str, Values]:
        history, rows = self.history, slice(chunk.start, chunk.start + chunk.size)
        if self._cached is not None:
            return {name: self._cached[name][rows] for name in names}
        keys = (
            history.locate_rows(chunk.columns)
            if self.required
            else (history.units[rows], history.periods[rows])
        )
        return {name: history.look_up_values(self._shifts[name], *keys) for name in names}


def _is_partitioned(source: Source) -> bool:
    if isinstance(source, TransformedSource):
        return _is_partitioned(source.parent)
    return isinstance(source, PartitionedSource)


def read_history(source: Source, time: str, panel: str | None, names: Sequence[str]) -> History:
    """Read the keys and the columns `names`, which `source` has opened, into memory.

    Raises a `DataError` if the times are irregular, or if one is repeated within a unit.
    """
    names = list(dict.fromkeys(names))
    required = list(dict.fromkeys([time, *([] if panel is None else [panel]), *names]))
    columns = gather_columns(source, required)
    types = {name: without_values(source.columns[name]) for name in required}
    times = np.asarray(to_time_values(columns[time], time), np.float64)
    if has_text(columns[time]) and time not in names:
        types[time] = types[time]._replace(kind="date")
    distinct = np.unique(times)
    distinct = distinct[np.isfinite(distinct)]
    is_date = types[time].kind == "date" or has_text(columns[time])
    grid = infer_time_grid(distinct, is_date, types[time].metadata.time_zone)
    if grid is None:
        closest = (_format_time(t, types[time]) for t in distinct[np.diff(distinct).argmin() :][:2])
        raise DataError(
            f"time={quote(time)} has no regular frequency: its closest values are "
            f"{' and '.join(closest)}, but few others are that interval apart. Round the times, or "
            "pass a column that numbers the periods."
        )
    unit_levels: Sequence[Level] = ()
    units = np.zeros(len(times), np.intp)
    if panel is not None:
        labels = to_categorical(columns[panel])
        unit_levels = list(dict.fromkeys(labels.get_observed_levels()))
        units = labels.get_indices({level: code for code, level in enumerate(unit_levels)})
    values = {name: columns[name] for name in names}
    history = History(time, panel, grid, types, unit_levels, units, grid.to_periods(times), values)
    if len(repeated := history.index.repeated_rows[:1]):
        (other,) = history.index.find_rows(units[repeated], history.periods[repeated])
        raise history.make_repeat_error([repeated[0], other], source.describe_row_location)
    if panel is None or history.index.find_rows(units, history.periods - 1).max() >= 0:
        return history
    ages = history.last_periods.take(units) - history.periods
    return replace(
        history, stride=int(np.gcd.reduce(ages[(ages > 0) & (units >= 0)].astype(int))) or 1
    )


def take_or_missing(values: Values, rows: np.ndarray) -> Values:
    """Return the values in `rows`, and a missing value where the row is -1."""
    is_absent = rows < 0
    if isinstance(values, Categorical):
        return Categorical(np.where(is_absent, MISSING, values.codes.take(rows)), values.levels)
    floats = np.asarray(values).take(rows, 0)
    floats = floats if floats.dtype.kind == "f" else floats.astype(np.float64)
    floats[is_absent] = np.nan
    exact = get_exact_values(values)
    return floats if exact.dtype.kind == "f" else preserve_integers(floats, lambda: exact[rows])


def _format_time(time: float, column: Column) -> str:
    is_date = column.kind == "date"
    return format_timestamp(time, column.metadata.time_zone) if is_date else f"{time:.15g}"
