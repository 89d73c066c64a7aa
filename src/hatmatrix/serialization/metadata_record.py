"""A column's metadata, to and from a record."""

from typing import Any

from hatmatrix.data.metadata import ColumnMetadata
from hatmatrix.records import Record


def to_record(metadata: ColumnMetadata) -> dict[str, Any]:
    """Declared levels are omitted: the design stores the levels that were used."""
    return {
        "float_type": metadata.float_type,
        "time_zone": metadata.time_zone,
        "codes": list(metadata.value_labels),
        "labels": list(metadata.value_labels.values()),
        "format_1": metadata.is_format_1,
    }


def from_record(record: Record) -> ColumnMetadata:
    float_type, codes = record.get_optional("float_type", str), record.get("codes", list)
    record.check(float_type in (None, "float16", "float32"), "float_type")
    record.check(all(isinstance(code, str | int | float) for code in codes), "codes")
    return ColumnMetadata(
        float_type=float_type,
        time_zone=record.get_optional("time_zone", str),
        value_labels=dict(zip(codes, record.get_tuple("labels", str), strict=True)),
        is_format_1=record.get("format_1", bool),
    )
