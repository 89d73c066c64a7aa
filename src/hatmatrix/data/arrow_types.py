"""Arrow arrays as Polars series, and the metadata that this conversion loses."""

import json
from collections.abc import Iterable
from typing import Any

lazy import polars as pl
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from hatmatrix.data.categorical import Level, to_level

# Types that Polars imports without loss, by `get_type_name`.
_NATIVE_TYPES = {
    "null", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "halffloat", "float", "double", "decimal128", "date32", "date64", "time32", "time64",
    "duration", "string", "large_string", "string_view",
}  # fmt: skip
_TEXT_TYPES = {"string", "large_string", "string_view"}
_EXTENSION_NAME = b"ARROW:extension:name"


def get_type_name(arrow_type: Any) -> str:
    """Return the name of an Arrow type without its parameters."""
    name = str(arrow_type)
    for bracket in "[(<":
        name = name.partition(bracket)[0]
    return name


def is_native_field(field: Any) -> bool:
    """Return whether Polars' file readers give the same values as `to_polars_series`."""
    return _is_native_type(field.type) and _EXTENSION_NAME not in (field.metadata or {})


def _is_native_type(arrow_type: Any) -> bool:
    name = get_type_name(arrow_type)
    if name == "timestamp":
        return arrow_type.tz in (None, "UTC")
    if name == "dictionary":
        return get_type_name(arrow_type.value_type) in _TEXT_TYPES
    if name == "decimal128":
        return bool(0 <= arrow_type.scale <= arrow_type.precision)
    return name in _NATIVE_TYPES


def to_polars_series(array: Any, field: Any) -> pl.Series:
    """Convert an array or chunked array. Raises TypeError for a type with no logical type."""
    arrow_type, name = array.type, get_type_name(array.type)
    if getattr(arrow_type, "extension_name", None) == "arrow.uuid":
        digits = pl.Series(pl.from_arrow(array.cast(pa.binary(16)))).bin.encode("hex")
        return digits.str.replace("(.{8})(.{4})(.{4})(.{4})", "$1-$2-$3-$4-").cast(pl.Categorical)
    if name == "extension" or (_EXTENSION_NAME in (field.metadata or {})):
        return pl.DataFrame(pa.table([array], schema=pa.schema([field]))).to_series()
    if _is_native_type(arrow_type):
        return pl.Series(pl.from_arrow(array, rechunk=False))
    if name == "timestamp":
        # Polars rejects offsets such as +05:30. The cast leaves the instants unchanged.
        array = array.cast(pa.timestamp(arrow_type.unit, "UTC"))
    elif name.startswith("decimal"):
        is_integer = arrow_type.scale == 0
        array = array.cast(pa.decimal128(38)) if is_integer else array.cast("str").cast("float64")
    elif name == "run_end_encoded":
        array = pc.run_end_decode(array)
    elif name == "dictionary":
        chunks = getattr(array, "chunks", [array])
        array = pa.chunked_array(
            [chunk.dictionary_decode() for chunk in chunks], arrow_type.value_type
        )
        if not _is_numeric(arrow_type.value_type):
            return format_categories(array)
    elif name == "fixed_size_list" and _is_numeric(arrow_type.value_type):
        return pl.Series(pl.from_arrow(array, rechunk=False))
    else:
        raise TypeError(f"Arrow type {arrow_type} has no logical type")
    return to_polars_series(array, pa.field("", array.type))


def _is_numeric(arrow_type: Any) -> bool:
    types = pa.types
    return bool(
        types.is_integer(arrow_type)
        or types.is_floating(arrow_type)
        or types.is_boolean(arrow_type)
    )


def format_categories(array: Any) -> pl.Series:
    """Return categories that are neither text nor numbers as text, as pandas prints them."""
    if get_type_name(array.type) not in _NATIVE_TYPES | {"timestamp"}:
        raise TypeError(f"Arrow type {array.type} cannot hold categories")
    texts = [None if value is None else str(value) for value in array.to_pylist()]
    return pl.Series(texts, dtype=pl.Categorical)


def copy_unsupported(array: Any) -> pl.Series:
    """Return an array that has no logical type as it is, or as text if Polars lacks its type."""
    if isinstance(array, pl.Series):
        return array.ext.storage()
    if _is_importable(array.type):
        return pl.Series(pl.from_arrow(array))
    return pl.Series([v if v is None else str(v) for v in array.to_pylist()], dtype=pl.String)


def _is_importable(arrow_type: Any) -> bool:
    name = get_type_name(arrow_type)
    if name in ("list", "large_list", "fixed_size_list", "struct", "map"):
        return all(_is_importable(arrow_type.field(k).type) for k in range(arrow_type.num_fields))
    return "binary" in name or _is_native_type(arrow_type)


def get_declared_levels(field: Any, dictionaries: Iterable[Any]) -> list[Level]:
    """Return the levels of a dictionary column, in order."""
    tags = field.metadata or {}
    if any(tag.startswith(b"_PL_CATEGORICAL") for tag in tags):
        return []  # Polars lists these levels by first appearance, which declares no order.
    if any(tag.startswith(b"_PL_ENUM") for tag in tags):
        dtype: Any = pl.Schema(pa.schema([field]))[field.name]
        if isinstance(dtype, pl.Enum):
            return list(dtype.categories.to_list())
    levels: dict[Level, None] = {}
    for dictionary in dictionaries:
        values = dictionary.drop_null()
        is_float = pa.types.is_floating(values.type)
        levels |= dict.fromkeys(
            map(to_level, values.to_numpy() if is_float else values.to_pylist())
        )
    return list(levels)


def get_pandas_columns(schema: Any) -> tuple[list[str], list[str]]:
    """Return the names of the index columns and the categorical columns that pandas recorded."""
    try:
        record = json.loads(schema.metadata[b"pandas"])
        return (
            [name for name in record["index_columns"] if isinstance(name, str)],
            [c["field_name"] for c in record["columns"] if c["pandas_type"] == "categorical"],
        )
    except AttributeError, KeyError, TypeError, ValueError:
        return [], []
