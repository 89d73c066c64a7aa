"""The frame of `Fit.forecast`, and the future rows that ``steps=`` stands for."""

from typing import Any

import numpy as np
lazy import pandas as pd
lazy import polars as pl

from hatmatrix.data.categorical import Categorical
from hatmatrix.data.columns import Column, Values
from hatmatrix.data.history import to_time_values
from hatmatrix.data.in_memory import InMemorySource
from hatmatrix.data.output_frames import make_table
from hatmatrix.data.times import MICROSECONDS_PER_DAY
from hatmatrix.data.transformed import TransformedSource
from hatmatrix.errors import DataError, LimitError, OptionError, quote, quote_list, validate_integer
from hatmatrix.formula.expressions import iter_row_inputs
from hatmatrix.prediction.forecast.forecaster import Forecaster
from hatmatrix.prediction.forecast.later_rows import MAX_PATH_CELLS, MAX_STEPS, LaterRows
from hatmatrix.prediction.new_rows import open_new_source
from hatmatrix.prediction.predict import PredictionOptions, compute_predictions
from hatmatrix.prediction.predictor import Predictor


def make_forecast_table(
    predictor: Predictor, new: Any, steps: Any, options: PredictionOptions, uses_pandas: bool
) -> Any:
    """`uses_pandas` selects the kind of frame if there is no `new`."""
    forecaster = predictor.forecaster
    assert forecaster is not None
    if (new is None) == (steps is None):
        raise OptionError(
            "forecast takes either the future rows, or steps= (--steps) to build them. Pass one."
        )
    if new is None:
        steps = validate_integer("steps", steps, 1, MAX_STEPS)
        if unknown := list_unknown_inputs(forecaster, steps):
            raise DataError(
                f"steps={steps} cannot supply the future values of {quote_list(unknown)}. Pass the "
                "future rows instead, with those columns and the time."
            )
    rows = make_future_rows(forecaster, steps, forecaster.timeline.units) if new is None else new
    later, results = compute_forecasts(predictor, rows, options)
    index = later.source.pandas_index
    uses_pandas = uses_pandas if new is None else index is not None
    time_type = forecaster.timeline.types[forecaster.time]
    times = to_time_values(later.keys[forecaster.time], forecaster.time)
    columns = {**later.keys, forecaster.time: _convert_times(times, time_type, uses_pandas)}
    if (panel := forecaster.panel) is not None:
        columns[panel] = _convert_units(columns[panel])
    results = {"horizon": later.horizons.astype(np.int64), **results}
    columns = {name + " (input)" * (name in results): values for name, values in columns.items()}
    return make_table(columns | results, uses_pandas, index, nulls=True)


def compute_forecasts(
    predictor: Predictor, new: Any, options: PredictionOptions
) -> tuple[LaterRows, dict[str, Any]]:
    """Return the keys of `new`, all of whose rows must be later, and the columns of `predict`."""
    forecaster = predictor.forecaster
    assert forecaster is not None
    keys = forecaster.timeline.key_columns
    source = open_new_source(predictor.operator.design, new, keys)
    if absent := [name for name in keys if name not in source.names]:
        raise DataError(
            f"a forecast is indexed by {quote(absent[0])}. Add that column to {source.label}."
        )
    later = LaterRows(forecaster, source)
    for row in np.flatnonzero(~(later.horizons > 0))[:1]:
        raise DataError(
            f"time={quote(forecaster.time)} at {source.describe_row_location(int(row))} is missing "
            "or not later than the training data. Remove such rows, or use predict()."
        )
    source = TransformedSource(source, later.compute_columns(True, options.original_units))
    return later, compute_predictions(predictor, source, options._replace(is_forecast=True))[0]


def list_unknown_inputs(forecaster: Forecaster, steps: int) -> list[str]:
    """Return the columns, apart from the time and the panel, that `steps` periods would need."""
    design, recursion = forecaster.operator.design, forecaster.recursion
    names = [*design.inputs, *filter(None, [forecaster.weights])]
    if recursion.feeds_back and recursion.can_iterate:
        names += iter_row_inputs(design.formula.response)
    unknown: dict[str, None] = {}
    for name in names:
        column, periods = design.formula.shifts.get(name, (name, 0))
        if periods < steps and not (column == recursion.target and recursion.can_iterate):
            unknown[column] = None
    return [name for name in unknown if name not in forecaster.timeline.key_columns]


def make_future_rows(forecaster: Forecaster, steps: int, units: np.ndarray) -> InMemorySource:
    """Return the time and panel of the next `steps` periods of each of `units`."""
    timeline = forecaster.timeline
    if not timeline.is_regular:
        raise DataError(
            f"time={quote(timeline.time)} has no regular frequency, so steps={steps} has no "
            "meaning. Pass the future rows instead."
        )
    if steps * len(units) > MAX_PATH_CELLS:
        raise LimitError(
            f"steps={steps:,} for {len(units):,} units exceeds the limit of "
            f"{MAX_PATH_CELLS:,} forecasts. Pass fewer steps."
        )
    periods = timeline.periods[units, None] + timeline.stride * np.arange(1, steps + 1)
    time_type = timeline.types[timeline.time]
    values: dict[str, Values] = {timeline.time: timeline.grid.to_times(periods.ravel())}
    types = {
        timeline.time: time_type._replace(kind="date" if time_type.kind == "date" else "number")
    }
    if timeline.panel is not None:
        values[timeline.panel] = Categorical(units.repeat(steps), timeline.unit_levels)
        types[timeline.panel] = Column("category", time_type.read)
    return InMemorySource.from_values(values, types)


def _convert_units(units: Categorical) -> Any:
    """Return integer levels as an array, since pandas would hold them as floats beside a null."""
    if not (all(type(level) is int for level in units.levels) and (units.codes >= 0).all()):
        return units
    is_unsigned = any(int(level) >= 2**63 for level in units.levels)
    return np.array(units.levels, np.uint64 if is_unsigned else np.int64).take(units.codes)


def _convert_times(times: np.ndarray, time_type: Column, uses_pandas: bool) -> Any:
    """Return integers, floats, dates, or timestamps in the zone of the training column."""
    is_integral = bool(np.all((times % 1 == 0) & (np.abs(times) < 2**53)))
    if time_type.kind != "date":
        return times.astype(np.int64) if is_integral else times
    zone = time_type.metadata.time_zone
    if is_integral and zone is None and not uses_pandas:
        return pl.Series(times.astype(np.int32)).cast(pl.Date)
    stamps = np.round(times * MICROSECONDS_PER_DAY).astype(np.int64).view("datetime64[us]")
    if zone is None:
        return stamps
    if uses_pandas:
        return pd.DatetimeIndex(stamps, tz="UTC").tz_convert(zone).array
    utc = pl.Series(stamps).dt.replace_time_zone("UTC")
    return utc if zone.startswith(("+", "-")) else utc.dt.convert_time_zone(zone)
