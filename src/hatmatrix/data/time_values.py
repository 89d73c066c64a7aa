"""Read a time column as numbers, also if it holds dates as text."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial

import numpy as np
lazy import polars as pl

from hatmatrix.data.categorical import Categorical, Level
from hatmatrix.data.columns import Column, Values, to_categorical, to_column
from hatmatrix.data.partitioned import without_values
from hatmatrix.data.source import Chunk, ChunkingOptions, Source
from hatmatrix.data.transformed import SourceTransform, TransformedSource
from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.errors import DataError, quote
lazy from hatmatrix.data.readers.dates import are_year_codes, parse_dates


def to_time_values(values: Values, name: str) -> np.ndarray:
    """Return one number for each row: the value itself, or for a date the days since 1970."""
    if isinstance(values, Categorical):
        if not has_text(values):
            return values.map_levels(values.levels, np.nan, np.float64)
        return _map_dates(values, parse_date_levels(tuple(values.get_observed_levels()), name)[0])
    if values.ndim > 1:
        raise DataError(f"the time column {quote(name)} must be one column, got {values.shape[1]}.")
    return values


def has_text(values: Values) -> bool:
    return isinstance(values, Categorical) and any(isinstance(k, str) for k in values.levels)


@lru_cache(maxsize=8)
def parse_date_levels(levels: tuple[Level, ...], name: str) -> tuple[dict[Level, float], Column]:
    """Return the days of each level and their type, if all can be read in exactly one way."""
    texts = [str(level).strip() for level in levels]
    orders = list(parse_dates(pl.Series(texts, dtype=pl.String), None, periods=True).values())
    complete = [dates for dates in orders if not dates.has_nulls()]
    if complete and all(map(complete[0].equals, complete)) and not are_year_codes(texts):
        column = to_column(complete[0], name)
        days = np.asarray(column.read(0, len(levels))).tolist()
        return dict(zip(levels, days, strict=True)), without_values(column)
    failures = min((dates.is_null() for dates in orders), key=pl.Series.sum).arg_true()
    problem = "is not an unambiguous date" if complete else "is not a date"
    raise DataError(
        f"{quote(name)} holds text that has no order in time: "
        f"{quote(texts[failures[0] if len(failures) else 0])} {problem}. Convert the column to "
        "numbers or dates."
    )


class ParsedDates(SourceTransform):
    """Replaces one text column by its dates."""

    def __init__(self, name: str, levels: Sequence[Level]) -> None:
        self._days, column = parse_date_levels(tuple(levels), name)
        self.columns, self.required = {name: column}, [name]

    def derive_columns(self, chunk: Chunk, names: Sequence[str]) -> Mapping[str, Values]:
        return {name: _map_dates(to_categorical(chunk.columns[name]), self._days) for name in names}


def parse_text_dates(source: Source, name: str) -> Source:
    """Return `source`, with its open column `name` as dates if it holds text."""
    if source.columns[name].kind != "category" or not source.size:
        return source
    factory = partial(ReduceAccumulator, partial(_collect_levels, name), set.union)
    (levels,) = source.fold([name], factory, ChunkingOptions())
    if not any(isinstance(level, str) for level in levels):
        return source
    return TransformedSource(source, ParsedDates(name, sorted(levels, key=str)))


def _collect_levels(name: str, chunk: Chunk) -> tuple[set[Level]]:
    return (set(to_categorical(chunk.columns[name]).get_observed_levels()),)


def _map_dates(labels: Categorical, days: Mapping[Level, float]) -> np.ndarray:
    return labels.map_levels([days.get(k, np.nan) for k in labels.levels], np.nan, np.float64)
