"""The part of the model record that every fit has."""

import os
import re
from collections.abc import Mapping
from typing import Any

from hatmatrix.data.provenance import Provenance
from hatmatrix.diagnostics.fit_statistics import FitStatistics
from hatmatrix.engine.accumulators import CompositeAccumulator
from hatmatrix.errors import NeedsRowsError, OptionError, quote
from hatmatrix.model.operator import Operator
from hatmatrix.prediction.coercion import get_input_roles
from hatmatrix.prediction.predictor import Predictor
from hatmatrix.records import Record
from hatmatrix.serialization import design_record, disclosure, model_file, rows_record
from hatmatrix.serialization.atomic import check_output_path
from hatmatrix.smoothers.registry import get_operator_class
lazy from hatmatrix.linear.absorption.operator import AbsorbedOperator

_DATA_SUFFIX = re.compile(
    r"\.(csv|tsv|parquet|parq|pq|feather|arrow|ipc|jsonl|ndjson|xls[xmb]?|ods|dta|z?sav|sas7bdat|xpt)"
    r"(\.\w+)?$",
    re.IGNORECASE,
)


def save(
    path: str | os.PathLike[str],
    predictor: Predictor,
    statistics: FitStatistics,
    extra_records: Mapping[str, Any],
    include_data: bool,
    allow_identifying: bool,
) -> None:
    operator = predictor.operator
    provenance = operator.training.source.provenance if operator.has_rows else Provenance()
    validate_save_options(path, provenance, include_data, allow_identifying)
    record = to_checked_record(
        predictor, statistics, extra_records, include_data, allow_identifying
    )
    model_file.write(path, strip_directories(record, provenance))


def validate_save_options(
    path: str | os.PathLike[str],
    provenance: Provenance,
    include_data: bool,
    allow_identifying: bool,
) -> None:
    target = check_output_path(path, provenance.paths)
    # A frame or a pipe does not say which file it was read from.
    is_data = _DATA_SUFFIX.search(target.name) and target.exists() and target.suffix != ".json"
    if is_data and not model_file.is_model_file(target):
        raise OptionError(
            f"{quote(path, 200)} is a data file, and would be lost. Choose another name, such as "
            "model.json."
        )
    for name, value in {
        "include_data": include_data,
        "allow_identifying": allow_identifying,
    }.items():
        if not isinstance(value, bool):
            raise OptionError(f"{name} is {quote(value)}. Pass True or False.")


def to_checked_record(
    predictor: Predictor,
    statistics: FitStatistics,
    extra_records: Mapping[str, Any],
    include_data: bool,
    allow_identifying: bool,
) -> dict[str, Any]:
    """Return `to_record`, after the checks of what it discloses."""
    operator = predictor.operator
    record = to_record(predictor, statistics, extra_records, include_data)
    if operator.has_rows and not (include_data or allow_identifying):
        disclosure.check_not_identifying(operator)
    disclosure.warn_of_rare_levels(predictor)
    return record


def strip_directories(record: Any, provenance: Provenance, key: str = "") -> Any:
    """Return `record` with base names in place of paths in its notes, at any depth."""
    if isinstance(record, Mapping):
        return {name: strip_directories(item, provenance, name) for name, item in record.items()}
    if key in ("responses", "members") and isinstance(record, list):
        return [strip_directories(item, provenance) for item in record]
    if key == "notes" and isinstance(record, list | tuple):
        return [provenance.strip_directories(n) if isinstance(n, str) else n for n in record]
    return record


def to_record(
    predictor: Predictor,
    statistics: FitStatistics,
    extra_records: Mapping[str, Any],
    include_data: bool,
) -> dict[str, Any]:
    operator = predictor.operator
    if operator.needs_rows and not include_data:
        raise NeedsRowsError(
            f"{statistics.method} predicts from the training rows, so its model file must hold "
            "them. If that is acceptable, save with include_data=True (--include-data)."
        )
    data = None
    if include_data:
        # An empty pass, which raises if the data changed since the fit.
        operator.scan_blocks(CompositeAccumulator, get_input_roles(operator.design))
        data = rows_record.to_record(operator.training.rows)
    return {
        "smoother": operator.kind,
        "design": design_record.to_record(operator.design, operator.layout),
        "operator": operator.to_record(),
        "overview": statistics.to_record(),
        "prediction": predictor.to_record(),
        "data": data,
        **extra_records,
    }


def restore(record: Record) -> tuple[Operator, FitStatistics]:
    statistics = FitStatistics.from_record(record.get_record("overview"))
    record.check(0 < statistics.rows <= statistics.n, "overview")
    design, layout = design_record.from_record(record.get_record("design"), statistics.rows)
    operator_class, rows = get_operator_class(record.get("smoother", str)), None
    if design.formula.absorbed:
        operator_class = AbsorbedOperator
    if record.has("data") or operator_class.needs_rows:
        weight_columns = statistics.weights, statistics.counts, statistics.has_sampling_weights
        rows = rows_record.from_record(record.get_record("data"), design, layout, *weight_columns)
        design, layout = rows.design, rows.layout
    return operator_class.from_record(
        record.get_record("operator"), design, layout, rows
    ), statistics
