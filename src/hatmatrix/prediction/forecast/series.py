"""The training rows that forecasts are estimated from, in memory and indexed by time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from hatmatrix.data.columns import Column, Values, find_missing
from hatmatrix.data.history import RowIndex
from hatmatrix.data.in_memory import InMemorySource, concatenate_values, gather_columns
from hatmatrix.data.partitioned import without_values
from hatmatrix.data.source import Chunk, ChunkingOptions
from hatmatrix.engine.accumulators import ListAccumulator
from hatmatrix.engine.sampling import hash_to_uniform
from hatmatrix.formula.expressions import Evaluator, iter_row_inputs
from hatmatrix.formula.inputs import Inputs, take_rows
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.prediction.forecast.timeline import Timeline

_MAX_ROWS = 200_000
_MIN_PERIODS = 1_000
_MIN_PANEL_PERIODS, _MIN_UNITS = 72, 20
_ROW_INDEX, _ROW_INDEX_TYPE = "\0row", Column("number", np.arange)


@dataclass(frozen=True, eq=False)
class Series:
    """Usable rows, sorted by unit and period. A cell is the rows of one unit and period.

    `periods` count steps, so that consecutive cells of a unit differ by 1.
    """

    source: InMemorySource
    units: np.ndarray
    periods: np.ndarray
    response: np.ndarray
    weights: np.ndarray
    counts: np.ndarray

    @property
    def source_rows(self) -> np.ndarray:
        """The index of each row in the training data."""
        return np.asarray(self.source.values[_ROW_INDEX])

    @cached_property
    def cell_starts(self) -> np.ndarray:
        is_start = np.ones(len(self.units), bool)
        is_start[1:] = (self.units[1:] != self.units[:-1]) | (self.periods[1:] != self.periods[:-1])
        return np.flatnonzero(is_start)

    @cached_property
    def cell_index(self) -> RowIndex:
        return RowIndex(self.units[self.cell_starts], self.periods[self.cell_starts])

    @cached_property
    def cell_sizes(self) -> np.ndarray:
        return np.diff(self.cell_starts, append=len(self.units))

    @cached_property
    def distinct_periods(self) -> np.ndarray:
        return np.unique(self.periods)

    def take(self, rows: np.ndarray) -> Series:
        arrays = (self.periods, self.response, self.weights, self.counts)
        units = np.unique(self.units[rows], return_inverse=True)[1]
        return Series(self.source.take(rows), units, *(array[rows] for array in arrays))

    def subsample(self, max_rows: int) -> Series:
        """Return about `max_rows` rows: fewer units, then smaller cells, then recent periods."""
        if (rate := max_rows / len(self.units)) >= 1:
            return self
        unit_count = int(self.units[-1]) + 1
        kept_count = max(int(rate * unit_count), _MIN_UNITS)
        ranks = hash_to_uniform(np.arange(unit_count)).argsort().argsort()
        rows = np.flatnonzero(ranks[self.units] < kept_count)
        cell_rate = max(max_rows / max(len(rows), 1), 5 / self.cell_sizes.mean())
        rows = rows[hash_to_uniform(rows) < cell_rate]
        if len(rows) > 1.5 * max_rows:
            rows = rows[self.periods[rows] >= np.sort(self.periods[rows])[-max_rows]]
        return self.take(rows) if len(rows) else self


def read_timeline(frame: ModelFrame, time: str, panel: str | None) -> Timeline:
    time_type = without_values(frame.inputs.source.columns[time])
    keys = _read_observed_keys(frame, [time] if panel is None else [time, panel])
    return Timeline.from_keys(keys, time, panel, time_type, frame.design.history)


def _read_observed_keys(frame: ModelFrame, keys: list[str]) -> Mapping[str, Values]:
    """Return the columns `keys` of the rows that have a response, even if they lack a regressor."""
    names = list(dict.fromkeys([*keys, *iter_row_inputs(frame.design.formula.response)]))
    return gather_columns(frame.inputs.source, names, partial(_select_complete_rows, names))


def read_series(frame: ModelFrame, timeline: Timeline) -> Series:
    """Read the rows of `frame`. Of large data, only recent periods and a sample of large cells."""
    inputs, source, design = frame.inputs, frame.inputs.source, frame.design
    max_age, rate = np.inf, 1.0
    if source.size > _MAX_ROWS:
        keys = _read_observed_keys(frame, timeline.key_columns)
        max_age, rate = _plan_sample(timeline, *timeline.locate_rows(keys))
    select = partial(_select_usable_rows, inputs, timeline, max_age, rate)
    parts = source.fold(inputs.names, partial(ListAccumulator, select), ChunkingOptions())
    usable = {name: concatenate_values([part[name] for part in parts]) for name in parts[0]}
    units, periods = timeline.locate_rows(usable)
    order = np.lexsort((periods, units))
    columns = take_rows(usable, order)
    sample = InMemorySource.from_values(columns, {**source.columns, _ROW_INDEX: _ROW_INDEX_TYPE})
    response = Evaluator(columns, design.states).evaluate_numeric(design.formula.response)
    weights, counts = (
        np.ones(len(order)) if name is None else sample.get_numbers(name)
        for name in (None if inputs.has_sampling_weights else inputs.weights, inputs.counts)
    )
    steps = periods[order] // timeline.stride
    return Series(sample, units[order], steps, response, weights, counts)


def _plan_sample(timeline: Timeline, units: np.ndarray, periods: np.ndarray) -> tuple[float, float]:
    """Return the maximum age of a row in periods, and the fraction of those rows to read."""
    ages = timeline.get_last_periods(units) - periods
    min_age = timeline.stride * (_MIN_PERIODS if timeline.panel is None else _MIN_PANEL_PERIODS)
    max_age = max(np.quantile(ages, min(_MAX_ROWS / len(ages), 1)), min_age)
    is_recent = ages <= max_age
    cell_count = len(timeline.periods) * (ages[is_recent].max() / timeline.stride + 1)
    return max_age, max(_MAX_ROWS, 20 * cell_count) / np.count_nonzero(is_recent)


def _select_complete_rows(names: Sequence[str], chunk: Chunk) -> Mapping[str, Values]:
    masks = [mask for name in names if (mask := find_missing(chunk.columns[name])) is not None]
    if not masks:
        return chunk.columns
    return take_rows(chunk.columns, np.flatnonzero(~np.logical_or.reduce(masks)))


def _select_usable_rows(
    inputs: Inputs, timeline: Timeline, max_age: float, rate: float, chunk: Chunk
) -> Mapping[str, Values]:
    is_selected = inputs.find_usable_rows(chunk)
    indices = np.arange(chunk.start, chunk.start + chunk.size)
    if max_age < np.inf or timeline.time in inputs.states.imputation.values:
        units, periods = timeline.locate_rows(chunk.columns)
        is_selected &= timeline.get_last_periods(units) - periods <= max_age
        is_selected &= hash_to_uniform(indices) < rate
    return take_rows({**chunk.columns, _ROW_INDEX: indices}, np.flatnonzero(is_selected))
