"""What a fit needs to forecast without its rows, to and from a record."""

from typing import Any

import numpy as np

from hatmatrix.data.columns import Column
from hatmatrix.data.partitioned import without_values
from hatmatrix.prediction.forecast.autoregression import ResidualState
from hatmatrix.prediction.forecast.calibration import MAX_HORIZON, Calibration
from hatmatrix.prediction.forecast.forecaster import Forecaster
from hatmatrix.prediction.forecast.recursion import Feedback
from hatmatrix.prediction.forecast.timeline import Timeline
from hatmatrix.records import Record
from hatmatrix.serialization import metadata_record
from hatmatrix.serialization.history_record import grid_from_record, grid_to_record

_CALIBRATION_KEYS = {False: "calibration", True: "level_calibration"}


def to_record(forecaster: Forecaster) -> dict[str, Any]:
    timeline, state = forecaster.timeline, forecaster.state
    time_type = timeline.types[timeline.time]
    record = {
        "is_date": time_type.kind == "date",
        "time_metadata": metadata_record.to_record(time_type.metadata._replace(value_labels={})),
        "grid": grid_to_record(timeline.grid),
        "stride": timeline.stride,
        "unit_levels": list(timeline.unit_levels),
        "last_periods": timeline.periods,
        "autoregression": state.coefficients[0],
        "recent_residuals": state.recent[0],
        "innovation_variance": state.variance[0],
        "within_variance": state.within_variance[0],
        "lag_slopes": np.array(forecaster.feedback[1:]),
        "mean_square": forecaster.mean_square,
        "is_cross_section": forecaster.is_cross_section,
    }
    for of_level in (False, True)[: 1 + (forecaster.recursion.level is not None)]:
        record[_CALIBRATION_KEYS[of_level]] = np.array(forecaster.calibrate(np.inf, of_level))
    return record


def restore(forecaster: Forecaster, record: Record) -> None:
    """Set everything that `forecaster` would estimate from the training rows."""
    levels, stride = record.get("unit_levels", list), record.get("stride", int)
    record.check(all(isinstance(level, str | int | float) for level in levels), "unit_levels")
    record.check(bool(levels) == (forecaster.panel is not None), "unit_levels")
    record.check(0 < stride < 2**53, "stride")
    unit_count, time = max(len(levels), 1), forecaster.time
    metadata = metadata_record.from_record(record.get_record("time_metadata"))
    kind: Any = "date" if record.get("is_date", bool) else "number"
    forecaster.timeline = Timeline(
        time,
        forecaster.panel,
        grid_from_record(record.get_record("grid")),
        {time: without_values(Column(kind, np.arange, metadata))},
        levels,
        np.arange(unit_count),
        record.get_floats("last_periods", (unit_count,)),
        {},
        stride,
    )
    coefficients = record.get_floats("autoregression", (None,))
    forecaster.state = ResidualState(
        coefficients[None],
        record.get_floats("recent_residuals", (len(coefficients), unit_count + 1))[None],
        record.get_floats("innovation_variance", (unit_count + 1,))[None],
        np.array([record.get("within_variance", float)]),
    )
    recursion = forecaster.recursion
    periods = np.array([*recursion.lags.values()] * recursion.can_iterate, np.intp)
    forecaster.feedback = Feedback(periods, *record.get_floats("lag_slopes", (2, len(periods))))
    forecaster.mean_square = record.get("mean_square", float)
    forecaster.is_cross_section = record.get("is_cross_section", bool)
    length = None
    for of_level in (False, True)[: 1 + (recursion.level is not None)]:
        table = record.get_floats(key := _CALIBRATION_KEYS[of_level], (2, length), finite=False)
        record.check((length := table.shape[1]) <= MAX_HORIZON and (table[0] > 0).all(), key)
        forecaster.calibrations[of_level] = Calibration(*table)
        forecaster.max_horizon = length
