"""Reconcile the partitions of a column to one type, and read partitions with those types."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import polars as pl

from hatmatrix.data.readers.options import Role
from hatmatrix.data.readers.partitions import FilePartition
from hatmatrix.data.readers.type_inference import Converter
from hatmatrix.errors import DataError, quote


class ColumnSchema(NamedTuple):
    """How to read a column.

    Attributes
    ----------
    converters : mapping
        By index, for each partition in which the column is text.
    null_partitions : set
        The indices of partitions in which all its values are missing.
    """

    role: Role
    dtype: pl.DataType
    converters: Mapping[int, Converter]
    null_partitions: frozenset[int]

    def restrict_to(self, index: int) -> ColumnSchema:
        """Return the part that one partition needs, which is cheaper to send to a worker."""
        converters = {index: self.converters[index]} if index in self.converters else {}
        return ColumnSchema(self.role, self.dtype, converters, self.null_partitions & {index})


def find_common_dtype(name: str, dtypes: Mapping[pl.DataType, str]) -> pl.DataType:
    """Return the type that represents all `dtypes`, each mapped to the name of a file with it."""
    kinds: dict[str, str] = {}
    for dtype, file_name in dtypes.items():
        kinds.setdefault(_describe_dtype(dtype), file_name)
    if len(kinds) > 1:
        first, second, *_ = (f"{kind} in {file_name}" for kind, file_name in kinds.items())
        raise DataError(
            f"column {quote(name)} holds {first}, but {second}. Give it one type in every file."
        )
    if len(dtypes) < 2:
        return next(iter(dtypes), pl.Float64())
    if enums := [dtype for dtype in dtypes if isinstance(dtype, pl.Enum)]:
        return pl.Enum({level: None for dtype in enums for level in dtype.categories}.keys())
    if pl.Float32 in dtypes:  # The coarsest precision decides which columns are collinear.
        return pl.Float32()
    return concatenate([pl.Series(dtype=dtype) for dtype in dtypes]).dtype


def concatenate(parts: Sequence[pl.Series]) -> pl.Series:
    """Join partitions whose widths, dictionaries or time zones may differ."""
    if len({part.dtype for part in parts}) == 1:
        return pl.concat(parts) if len(parts) > 1 else parts[0]
    zone = next(filter(None, (getattr(part.dtype, "time_zone", None) for part in parts)), None)

    def unify_dtype(part: pl.Series) -> pl.Series:
        if zone and getattr(part.dtype, "time_zone", None):
            return part.dt.convert_time_zone(zone)
        if zone:  # Naive times are local to the zone of the others.
            naive = part.cast(pl.Datetime) if part.dtype == pl.Date else part
            return naive.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
        return part.cast(pl.String) if isinstance(part.dtype, pl.Categorical | pl.Enum) else part

    frames = [unify_dtype(part).to_frame("values") for part in parts]
    return pl.concat(frames, how="vertical_relaxed").to_series()


def iter_typed_batches(
    schemas: Mapping[str, ColumnSchema], partition: FilePartition
) -> Iterator[dict[str, pl.Series]]:
    """Yield the data rows of `partition`, with the types of the whole columns."""
    index, roles = partition.index, {name: schema.role for name, schema in schemas.items()}
    as_text = [name for name, schema in schemas.items() if index in schema.converters]
    nulls = [name for name, schema in schemas.items() if index in schema.null_partitions]
    stored = {
        n: r for n, r in roles.items() if partition.is_batched and n not in (*as_text, *nulls)
    }
    columns = {}
    loaded = partition.load_columns({n: r for n, r in roles.items() if n not in stored}, as_text)
    for name, raw in loaded.items():
        converter = schemas[name].converters.get(index)
        values = converter(raw, partition) if converter else raw.expand(raw.values)
        if values.null_count() == len(values):
            values = pl.repeat(None, len(values), dtype=schemas[name].dtype, eager=True)
        columns[name] = values if partition.rows == slice(None) else values[partition.rows]
    if not stored:
        yield columns
    start = 0
    batches: Iterable[dict[str, pl.Series]] = partition.iter_batches(stored) if stored else ()
    for batch in batches:
        size = len(next(iter(batch.values())))
        yield batch | {name: values.slice(start, size) for name, values in columns.items()}
        start += size


def _describe_dtype(dtype: pl.DataType) -> str:
    if dtype.is_numeric():
        return "numbers"
    if dtype in (pl.Date, pl.Datetime):
        return "dates"
    names = {pl.Boolean: "booleans", pl.Duration: "durations", pl.Time: "times of day"}
    return names.get(dtype.base_type(), "arrays" if dtype.is_nested() else "text")
