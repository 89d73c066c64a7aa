"""The one table from source types (NumPy, pandas, Polars, Arrow, Python) to logical types."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any, Literal, NamedTuple
lazy import datetime
lazy from decimal import Decimal
lazy from uuid import UUID

import numpy as np
lazy import pandas as pd
lazy import polars as pl
lazy import pyarrow as pa

from hatmatrix.data import text
from hatmatrix.data.arrow_types import get_declared_levels, get_type_name, to_polars_series
from hatmatrix.data.categorical import (
    MISSING,
    Categorical,
    Level,
    encode_booleans,
    encode_numbers,
    to_level,
)
from hatmatrix.data.integers import (
    convert_python_numbers,
    exceeds_float_precision,
    preserve_integers,
)
from hatmatrix.data.metadata import NO_METADATA, ColumnMetadata
from hatmatrix.data.polars_runtime import check_polars_threads
from hatmatrix.data.times import get_zone_name, localize_days, to_days
from hatmatrix.errors import DataError, HatmatrixError, escape_nonprintable, quote

Kind = Literal["number", "date", "boolean", "category", "matrix"]
type Values = np.ndarray | Categorical

# Above this row count, the faster conversion repays the import of Polars or PyArrow.
_LONG_COLUMN_ROWS = 250_000
_FLOAT_METADATA = {2: ColumnMetadata(float_type="float16"), 4: ColumnMetadata(float_type="float32")}


class Column(NamedTuple):
    """A column of a logical type, read in slices with no full copy.

    `read(start, stop)` returns a `Categorical` for a category or a boolean, and otherwise an array
    with NaN for missing values. Dates are days since 1970, and durations are days.
    """

    kind: Kind
    read: Callable[[int, int], Values]
    metadata: ColumnMetadata = NO_METADATA

    def with_metadata(self, **changes: Any) -> Column:
        return self._replace(metadata=self.metadata._replace(**changes))

    def to_category(self, levels: Sequence[Level] = ()) -> Column:
        """Return the column as a factor, with `levels` after those already declared."""
        metadata = self.metadata._replace(
            levels=list(dict.fromkeys([*self.metadata.levels, *levels]))
        )
        read = self.read if self.kind == "category" else partial(_read_categorical, self.read)
        return Column("category", read, metadata)

    def conform_to(self, expected: Column) -> Column:
        """Return one partition's column in the type of the full column."""
        column = self
        if expected.kind == "category" != self.kind:
            column = self.to_category()
        elif self.kind == "date" and not self.metadata.time_zone:
            zone, read = expected.metadata.time_zone, self.read
            column = self._replace(read=lambda a, b: localize_days(np.asarray(read(a, b)), zone))
        return column._replace(metadata=expected.metadata)


def _read_categorical(read: Callable[[int, int], Values], start: int, stop: int) -> Categorical:
    return to_categorical(read(start, stop))


def to_categorical(values: Values) -> Categorical:
    return values if isinstance(values, Categorical) else encode_numbers(values)


def find_missing(values: Values) -> np.ndarray | None:
    """Return a mask of the rows with a missing value, or None if there are none."""
    if isinstance(values, Categorical):
        return values.codes < 0 if values.codes.min(initial=0) < 0 else None
    if values.dtype.kind != "f" or not np.isnan(values.min(initial=0)):
        return None
    missing = np.isnan(values)
    return missing if missing.ndim == 1 else np.asarray(missing.any(axis=1))


def to_column(values: Any, name: str) -> Column:
    """Convert a series, an array or a list, or raise a `DataError` that names its type."""
    if type(values) is np.ndarray and values.dtype.kind in "fiu" and values.ndim == 1:
        return _convert_numbers(values, name)
    if isinstance(values, Categorical):
        return Column("category", lambda start, stop: values[start:stop])
    with refuse_on_error(name, values):
        values, key = _get_source_type(values, name)
        if key not in _CONVERTERS:
            raise make_type_error(name, _describe_type(values))
        return _CONVERTERS[key](values, name)


@contextmanager
def refuse_on_error(name: str, values: Any) -> Iterator[None]:
    """Replace a library's exception, or a Rust panic, by an error that names the column's type."""
    try:
        yield
    except HatmatrixError, MemoryError:
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise make_type_error(name, _describe_type(values)) from error


def make_type_error(
    name: str, type_name: str, advice: str = "Convert it to numbers, text, booleans or dates."
) -> DataError:
    type_name = escape_nonprintable(type_name[:200])
    return DataError(f"column {quote(name)} has the unsupported type {type_name}. {advice}")


def _describe_type(values: Any) -> str:
    library = type(values).__module__.partition(".")[0]
    if library == "pyarrow" and hasattr(values, "type"):
        return str(values.type)
    if library in ("numpy", "pandas", "polars") and hasattr(values, "dtype"):
        return f"{values.dtype}" + (f" with shape {values.shape}" if len(values.shape) != 1 else "")
    return type(values).__name__


def _get_source_type(values: Any, name: str) -> tuple[Any, str]:
    """Return `values` in the container that its converter takes, and its key in `_CONVERTERS`."""
    library = type(values).__module__.partition(".")[0]
    if library == "polars" and type(values).__name__ == "Series":
        if not ((dtype := values.dtype).is_numeric() or dtype == pl.String):
            check_polars_threads()  # Converting other types may run a query.
        return values, f"polars.{type(dtype).__name__}"
    if library == "pyarrow" and hasattr(values, "type"):
        return values, "arrow"
    if library == "pandas" and getattr(values, "ndim", 0) == 1:
        series = values if isinstance(values, pd.Series) else pd.Series(values, copy=False)
        if not isinstance(series.dtype, np.dtype) or series.dtype.kind == "O":
            key = f"pandas.{type(series.dtype).__name__}"
            return series, key if key in _CONVERTERS else "pandas.ObjectDType"
        values = series.values
    if isinstance(values, np.ma.MaskedArray):
        return values, "numpy.masked"
    is_list = isinstance(values, list | tuple)
    # NumPy would convert the numbers and NaN in a list with text to text.
    if is_list and any(isinstance(value, str) for value in values):
        return values, "numpy.O"
    try:
        array = np.asarray(values)
    except ValueError:
        raise DataError(f"the rows of column {quote(name)} differ in length.") from None
    if array.ndim == 2 and array.dtype.kind in "fiub" and array.shape[1]:
        return array, "numpy.f"
    if is_list and array.dtype == float and array.ndim == 1 and exceeds_float_precision(array):
        return values, "numpy.O"
    if array.ndim != 1:
        raise TypeError("not a vector or a numeric matrix")
    return array, f"numpy.{array.dtype.kind}"


# NumPy and Python objects


def _convert_numbers(array: np.ndarray, name: str) -> Column:
    is_float = array.dtype.kind == "f"
    metadata = _FLOAT_METADATA.get(array.itemsize, NO_METADATA) if is_float else NO_METADATA
    if array.itemsize > 8:
        array = array.astype(np.float64)
    return Column("number" if array.ndim == 1 else "matrix", lambda a, b: array[a:b], metadata)


def _convert_booleans(array: np.ndarray, name: str) -> Column:
    return Column("boolean", lambda start, stop: encode_booleans(array[start:stop]))


def _convert_times(array: np.ndarray, name: str) -> Column:
    return Column("date" if array.dtype.kind == "M" else "number", lambda a, b: to_days(array[a:b]))


def _convert_strings(strings: Any, name: str) -> Column:
    return _make_text_column(lambda start, stop: text.encode_objects(strings[start:stop]))


def _convert_bytes(array: np.ndarray, name: str) -> Column:
    decode = partial(np.strings.decode, encoding="utf-8", errors="backslashreplace")
    return _make_text_column(lambda start, stop: text.encode_objects(decode(array[start:stop])))


def _convert_masked(array: Any, name: str) -> Column:
    kind = array.dtype.kind
    if kind in "mM":
        return to_column(array.filled(array.dtype.type("NaT", "s")), name)
    if kind not in "fiu" and array.ndim == 1:
        return to_column(array.tolist(), name)
    floats = (array if kind == "f" else array.astype(np.float64, casting="safe")).filled(np.nan)
    if kind != "f" and array.ndim == 1:
        return _convert_numbers(preserve_integers(floats, lambda: array.filled(0)), name)
    return to_column(floats, name)


def _convert_objects(objects: Any, name: str) -> Column:
    if len(objects) > _LONG_COLUMN_ROWS and any(isinstance(value, str) for value in objects[:100]):
        return _make_text_column(partial(_encode_long_text, objects, name))
    if len(objects) and set(map(type, objects)) - {type(None)} in ({str}, {np.str_}):
        return _convert_strings(objects, name)
    return _convert_scalars(objects, name)


def _encode_long_text(objects: Any, name: str, start: int, stop: int) -> Categorical:
    """Arrow validates and copies strings several times faster than a dict can encode them."""
    try:
        page = pa.array(objects[start:stop], pa.large_string(), from_pandas=True)
    except UnicodeError:
        return text.encode_objects(objects[start:stop])
    except pa.ArrowException:
        return to_categorical(_convert_scalars(objects, name).read(start, stop))
    return text.encode_series(pl.from_arrow(page), len(objects))


def _convert_scalars(objects: Any, name: str) -> Column:
    """Convert Python objects, which must all be of one family of types."""
    na = getattr(sys.modules.get("pandas"), "NA", None)
    families: dict[type, str] = {}
    first_rows: dict[str, int] = {}
    scalars = []
    for row, value in enumerate(objects):
        family = families.get(type(value)) or families.setdefault(type(value), _get_family(value))
        if value is None or value is na or value is np.ma.masked or _is_nan(value, family):
            value = None
        else:
            first_rows.setdefault("zoned" if getattr(value, "tzinfo", None) else family, row)
        scalars.append(value)
    if len(first_rows) > 1 and first_rows.keys() != {"number", "boolean"}:
        (family, row), (other, other_row), *_ = first_rows.items()
        raise DataError(
            f"column {quote(name)} mixes {family} and {other} values: row {row} has "
            f"{quote(scalars[row])} and row {other_row} has {quote(scalars[other_row])}. Convert "
            "them to one type, with None for missing values."
        )
    family = next(iter(first_rows)) if len(first_rows) == 1 else "number"
    if family not in _SCALAR_CONVERTERS:
        raise make_type_error(name, family)
    return _SCALAR_CONVERTERS[family](scalars, name)


def _get_family(value: Any) -> str:
    families: dict[str, Any] = {
        "text": str,
        "boolean": bool | np.bool_,
        "duration": datetime.timedelta | np.timedelta64,
        "number": Real | Decimal,
        "date": (datetime.date, np.datetime64, getattr(sys.modules.get("pandas"), "Period", ())),
        "time": datetime.time,
        "UUID": UUID,
    }
    matches = (family for family, types in families.items() if isinstance(value, types))
    return next(matches, type(value).__name__)


def _is_nan(value: Any, family: str) -> bool:
    if isinstance(value, Decimal):
        return value.is_nan()
    return family in ("number", "date", "duration") and bool(value != value)


def _convert_number_objects(numbers: list[Any], name: str) -> Column:
    types = set(map(type, numbers)) - {type(None)}
    if types in ({np.float32}, {np.float16}):
        return _convert_numbers(np.array(numbers, types.pop()), name)
    return _convert_numbers(convert_python_numbers(numbers), name)


def _convert_boolean_objects(booleans: list[Any], name: str) -> Column:
    codes = np.array([MISSING if value is None else value for value in booleans], np.int8)
    return Column("boolean", lambda start, stop: Categorical(codes[start:stop], (False, True)))


def _convert_date_objects(dates: list[Any], name: str) -> Column:
    starts = [getattr(date, "start_time", date) for date in dates]  # A pandas Period has one.
    return _convert_times(np.array(starts, "datetime64[us]"), name)


def _convert_zoned_objects(timestamps: list[Any], name: str) -> Column:
    zones = {repr(value.tzinfo): value.tzinfo for value in timestamps if value is not None}
    names = set(map(get_zone_name, zones.values()))
    in_utc = [value and value.astimezone(datetime.UTC).replace(tzinfo=None) for value in timestamps]
    column = _convert_date_objects(in_utc, name)
    return column.with_metadata(time_zone=names.pop() if len(names) == 1 else "UTC")


def _convert_time_objects(times: list[Any], name: str) -> Column:
    epoch = datetime.date(1970, 1, 1)
    timestamps = [time and datetime.datetime.combine(epoch, time) for time in times]
    return _convert_date_objects(timestamps, name)._replace(kind="number")


def _make_text_column(encode: text.Encoder) -> Column:
    return Column("category", text.cache_pages(encode))


# pandas


def _convert_pandas_categories(series: Any, name: str) -> Column:
    categories, codes = series.dtype.categories, series.array.codes
    is_float = categories.dtype.kind == "f"
    levels = list(map(to_level, categories.to_numpy() if is_float else categories))

    def read(start: int, stop: int) -> Categorical:
        if len(levels) <= 1000:
            return Categorical(codes[start:stop], levels)
        # Looking up every declared level would cost more than the rows do.
        used = encode_numbers(np.where(codes[start:stop] < 0, np.nan, codes[start:stop]))
        return Categorical(used.codes, [levels[int(code)] for code in used.levels])

    return Column("category", read, ColumnMetadata(levels))


def _convert_pandas_numbers(series: Any, name: str) -> Column:
    array, dtype = series.array, series.dtype.numpy_dtype

    def read(start: int, stop: int) -> np.ndarray:
        part = array[start:stop]
        if dtype.kind == "f":
            return np.asarray(part.to_numpy(dtype, na_value=np.nan))
        if not part.isna().any():
            return np.asarray(part.to_numpy(dtype))
        floats = part.to_numpy(np.float64, na_value=np.nan)
        return preserve_integers(floats, lambda: part.to_numpy(dtype, na_value=0))

    return _convert_numbers(np.empty(0, dtype), name)._replace(read=read)


def _convert_pandas_booleans(series: Any, name: str) -> Column:
    array = series.array
    return Column(
        "boolean",
        lambda a, b: encode_booleans(array[a:b].to_numpy(bool, na_value=False), array[a:b].isna()),
    )


def _convert_pandas_zoned(series: Any, name: str) -> Column:
    column = to_column(series.dt.tz_convert(None), name)
    return column.with_metadata(time_zone=get_zone_name(series.dtype.tz))


def _convert_pandas_text(series: Any, name: str) -> Column:
    array = series.array
    if len(array) > _LONG_COLUMN_ROWS and getattr(series.dtype, "storage", "") == "pyarrow":
        return convert_arrow(pa.array(array), name)

    def encode(start: int, stop: int) -> Categorical:
        codes, levels = pd.factorize(array[start:stop])
        return Categorical(codes, levels.tolist())

    return _make_text_column(encode)


def _convert_pandas_objects(series: Any, name: str) -> Column:
    if pd.api.types.infer_dtype(series) == "string":
        return _convert_pandas_text(series, name)
    return _convert_objects(series.tolist(), name)


# Arrow and Polars


def convert_arrow(array: Any, name: str, field: Any = None) -> Column:
    """Convert an Arrow array or chunked array. `field` supplies its field metadata."""
    chunks, type_name = getattr(array, "chunks", [array]), get_type_name(array.type)
    if len(chunks) == 1 and not array.null_count and pa.types.is_floating(array.type):
        return _convert_numbers(chunks[0].to_numpy(), name)
    field = pa.field(name, array.type) if field is None else field
    if type_name in ("string", "large_string"):
        # Polars has another memory layout for text, so converting all rows would copy them.
        return _make_text_column(
            lambda a, b: text.encode_series(pl.from_arrow(array[a:b]), len(array))
        )
    with refuse_on_error(name, array):
        column = to_column(to_polars_series(array, field), name)
        if type_name == "dictionary":
            return column.to_category(get_declared_levels(field, (c.dictionary for c in chunks)))
    return column.with_metadata(time_zone=array.type.tz) if type_name == "timestamp" else column


def _slice_series(series: Any, convert: Callable[[Any], Any]) -> Callable[[int, int], Any]:
    return lambda start, stop: convert(series.slice(start, stop - start))


def _convert_polars_numbers(series: Any, name: str) -> Column:
    if series.n_chunks() == 1 and not series.has_nulls():
        return _convert_numbers(series.to_numpy(), name)
    is_long, is_float = len(series) > _LONG_COLUMN_ROWS, series.dtype.is_float()

    def convert(part: Any) -> np.ndarray:
        if not part.has_nulls():
            return np.asarray(part.to_numpy())
        # Arrow replaces null by NaN in a third of the time that Polars takes.
        floats = part.to_arrow().to_numpy(zero_copy_only=False) if is_long else part.to_numpy()
        if is_float:
            return np.asarray(floats)
        floats = floats.astype(np.float64, copy=False)
        return preserve_integers(floats, lambda: part.fill_null(0).to_numpy())

    column = _convert_numbers(series.clear().to_numpy(), name)
    return column._replace(read=_slice_series(series, convert))


def _convert_polars_wide_numbers(series: Any, name: str) -> Column:
    """Convert a type that has no NumPy equivalent: Decimal, 128-bit integers or Null."""

    def convert(part: Any) -> np.ndarray:
        floats = np.asarray(part.cast(pl.Float64).to_numpy())
        return convert_python_numbers(part.to_list()) if exceeds_float_precision(floats) else floats

    return Column("number", _slice_series(series, convert))


def _convert_polars_booleans(series: Any, name: str) -> Column:
    read = _slice_series(series, lambda part: part.cast(pl.Int8).fill_null(MISSING).to_numpy())
    return Column("boolean", lambda start, stop: Categorical(read(start, stop), (False, True)))


def _convert_polars_times(series: Any, name: str) -> Column:
    if series.dtype == pl.Time:
        series = series.to_physical().cast(pl.Duration("ns"))
    return Column(
        "number" if series.dtype == pl.Duration else "date",
        _slice_series(series, lambda part: to_days(part.to_numpy())),
        ColumnMetadata(time_zone=getattr(series.dtype, "time_zone", None)),
    )


def _convert_polars_text(series: Any, name: str) -> Column:
    column = _make_text_column(
        _slice_series(series, lambda part: text.encode_series(part, len(series)))
    )
    if isinstance(series.dtype, pl.Enum):
        return column.with_metadata(levels=series.dtype.categories.to_list())
    return column


def _convert_polars_matrix(series: Any, name: str) -> Column:
    dtype = series.dtype
    if (
        len(dtype.shape) != 1
        or not dtype.size
        or not (dtype.inner.is_numeric() or dtype.inner == pl.Boolean)
    ):
        raise TypeError("not a numeric matrix")
    inner = dtype.inner if dtype.inner.is_float() else pl.Float64
    read = _slice_series(series, lambda part: part.cast(pl.Array(inner, dtype.size)).to_numpy())
    return Column("matrix", read, to_column(pl.Series(dtype=inner), name).metadata)


def unwrap_extension(series: Any, name: str) -> Any:
    """Return a Polars series of an Arrow extension type as one of a built-in type."""
    extension, storage = series.dtype.ext_name(), series.ext.storage()
    if extension == "pandas.period":
        frequency = json.loads(series.dtype.ext_metadata())["freq"]
        ordinals = storage.fill_null(np.iinfo(np.int64).min).to_numpy()
        starts = pd.PeriodIndex.from_ordinals(ordinals, freq=frequency).to_timestamp()
        return pl.Series(starts.to_numpy("datetime64[us]"))
    if extension == "arrow.bool8":
        return storage != 0
    if extension in ("arrow.json", "arrow.fixed_shape_tensor"):
        return storage
    raise make_type_error(name, f"extension<{extension}>")


def _add_prefix(library: str, converters: dict[str, Any]) -> dict[str, Any]:
    return {f"{library}.{key}": f for keys, f in converters.items() for key in keys.split()}


# A source type that is absent here is refused by name. docs/types.md lists the same table.
_CONVERTERS: dict[str, Callable[[Any, str], Column]] = {
    "arrow": convert_arrow,
    **_add_prefix("numpy", {
        "f i u": _convert_numbers,
        "b": _convert_booleans,
        "M m": _convert_times,
        "U": _convert_strings,
        "S": _convert_bytes,
        "O T": _convert_objects,
        "masked": _convert_masked,
    }),
    **_add_prefix("pandas", {
        "Int8Dtype Int16Dtype Int32Dtype Int64Dtype": _convert_pandas_numbers,
        "UInt8Dtype UInt16Dtype UInt32Dtype UInt64Dtype": _convert_pandas_numbers,
        "Float32Dtype Float64Dtype": _convert_pandas_numbers,
        "BooleanDtype": _convert_pandas_booleans,
        "StringDtype": _convert_pandas_text,
        "CategoricalDtype": _convert_pandas_categories,
        "DatetimeTZDtype": _convert_pandas_zoned,
        "PeriodDtype": lambda series, name: to_column(series.dt.to_timestamp(), name),
        "SparseDtype": lambda series, name: to_column(series.sparse.to_dense(), name),
        "ArrowDtype": lambda series, name: convert_arrow(pa.array(series.array), name),
        "ObjectDType": _convert_pandas_objects,
    }),
    **_add_prefix("polars", {
        "Int8 Int16 Int32 Int64 UInt8 UInt16 UInt32 UInt64": _convert_polars_numbers,
        "Float16 Float32 Float64": _convert_polars_numbers,
        "Int128 UInt128 Decimal Null": _convert_polars_wide_numbers,
        "Boolean": _convert_polars_booleans,
        "Date Datetime Duration Time": _convert_polars_times,
        "String Categorical Enum": _convert_polars_text,
        "Array": _convert_polars_matrix,
        "Extension": lambda series, name: to_column(unwrap_extension(series, name), name),
    }),
}  # fmt: skip
_SCALAR_CONVERTERS: dict[str, Callable[[list[Any], str], Column]] = {
    "text": _convert_strings,
    "UUID": lambda ids, name: _convert_strings([id_ and str(id_) for id_ in ids], name),
    "number": _convert_number_objects,
    "boolean": _convert_boolean_objects,
    "date": _convert_date_objects,
    "zoned": _convert_zoned_objects,
    "time": _convert_time_objects,
    "duration": lambda values, name: _convert_times(np.array(values, "timedelta64[us]"), name),
    "ndarray": lambda rows, name: to_column(np.stack(rows), name),
}
