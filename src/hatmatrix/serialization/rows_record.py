"""The columns that a fit read, to and from a record."""

import re
from dataclasses import replace
from typing import Any, get_args
lazy from decimal import Decimal

import numpy as np

from hatmatrix.data.categorical import MISSING, Categorical
from hatmatrix.data.columns import Column, Kind, Values
from hatmatrix.data.in_memory import InMemorySource, gather_columns
from hatmatrix.data.integers import convert_python_numbers, get_exact_values
from hatmatrix.data.metadata import ColumnMetadata
from hatmatrix.engine.layout import Layout
from hatmatrix.errors import LimitError
from hatmatrix.formula.design import Design
from hatmatrix.formula.inputs import Inputs
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.records import Record
from hatmatrix.serialization import metadata_record
from hatmatrix.serialization.model_file import MAX_FILE_BYTES
lazy from hatmatrix.data.history import read_history

_NUMBER = r"-?(inf|[\d]{1,310}(\.\d+)?(e[-+]\d\d\d?)?)"


def to_record(rows: ModelFrame) -> dict[str, Any]:
    """Return the columns that the model uses, and no others."""
    inputs, source, widths = rows.inputs, rows.inputs.source, rows.design.matrix_widths.values()
    if source.size * (len(inputs.names) + sum(k - 1 for k in widths)) * 11 > MAX_FILE_BYTES:
        raise LimitError(
            f"the {source.size:,} rows would pass the limit of {MAX_FILE_BYTES / 1e9:g} GB for "
            "a model file. Save without the data."
        )
    lagged = rows.design.history.values if rows.design.history else ()
    names = dict.fromkeys([*inputs.names, *(name for name in lagged if name in source.columns)])
    columns = {
        name: encode_column(source.columns[name], values)
        for name, values in gather_columns(source, list(names)).items()
    }
    return {"size": source.size, "columns": columns, "companions": inputs.auxiliary_columns}


def encode_column(column: Column, values: Values) -> dict[str, Any]:
    metadata = metadata_record.to_record(column.metadata)
    return {"kind": column.kind, "metadata": metadata, **_encode_values(values)}


def _encode_values(values: Values) -> dict[str, Any]:
    if isinstance(values, Categorical):
        return {"codes": values.codes, "levels": values.levels}
    if values.dtype.kind in "iu" and values.max() < 2**63:
        return {"integers": values.astype(np.int64, copy=False)}
    if (exact := get_exact_values(values)).dtype.kind != "f":
        pairs = zip(exact.tolist(), np.isnan(values), strict=True)
        return {"large_integers": [None if is_missing else str(k) for k, is_missing in pairs]}
    return {"numbers": values.astype(float, copy=False)}


def from_record(
    record: Record,
    design: Design,
    layout: Layout,
    weights: str | None,
    counts: str | None,
    has_sampling_weights: bool = False,
) -> ModelFrame:
    size, stored = record.get("size", int), record.get_record("columns")
    shifts, widths = design.formula.shifts, dict(design.matrix_widths)
    widths |= {shift.column: widths[name] for name, shift in shifts.items() if name in widths}
    source = InMemorySource(
        {
            name: decode_column(stored.get_record(name), size, widths.get(name))
            for name in stored.fields
        },
        size,
    )
    source.label = "the data in the model file"
    auxiliary_columns = record.get_tuple("companions", str)
    weight_columns = [name for name in (weights, counts) if name is not None]
    required = {*design.kinds, *weight_columns, *auxiliary_columns}
    lagged = {shift.column for shift in shifts.values()}
    record.check(size > 0 and required <= set(source.names) <= required | lagged, "columns")
    if (history := design.history) is not None and {*lagged, *history.key_columns} <= {
        *source.names
    }:
        # The design's own record holds only the last values.
        design = replace(
            design, history=read_history(source, history.time, history.panel, [*history.values])
        )
    record.check(all(source.columns[n].kind == kind for n, kind in design.kinds.items()), "columns")
    names = tuple(name for name in source.names if name in required)
    inputs = Inputs(
        source, names, weights, counts, auxiliary_columns, design.formula, design.states
    )
    inputs = inputs.with_sampling_weights() if has_sampling_weights else inputs
    return ModelFrame(inputs, design, sparse=layout.sparse)


def decode_column(record: Record, size: int, width: int | None) -> Column:
    kind: Any = record.get("kind", str)
    record.check(kind in get_args(Kind) and (kind == "matrix") == (width is not None), "kind")
    shape = (size,) if width is None else (size, width)
    metadata = ColumnMetadata(is_format_1=True)
    if record.version > 1:
        metadata = metadata_record.from_record(record.get_record("metadata"))
    values: Values
    if kind in ("category", "boolean"):
        levels = record.get("levels", list)
        record.check(all(isinstance(level, str | int | float) for level in levels), "levels")
        values = Categorical(record.get_integers("codes", shape, MISSING, len(levels)), levels)
        if kind == "boolean":
            values = Categorical(
                values.map_levels(levels, MISSING, np.int8).clip(MISSING, 1), (False, True)
            )
    elif record.has("integers"):
        values = record.get_integers("integers", shape, -(2**63), 2**63)
    elif record.has("large_integers"):
        texts = record.get("large_integers", list)
        is_valid = all(text is None or re.fullmatch(_NUMBER, str(text)) for text in texts)
        record.check(is_valid and (len(texts),) == shape, "large_integers")
        values = convert_python_numbers([text and Decimal(text) for text in texts])
    else:
        values = record.get_floats("numbers", shape, finite=False)
        values = values.astype(metadata.float_type or float, copy=False)
    return Column(kind, lambda start, stop: values[start:stop], metadata)
