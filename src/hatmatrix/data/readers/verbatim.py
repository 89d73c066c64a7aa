"""Every column of a file as it is written, for commands that copy their input to the output."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import polars as pl

from hatmatrix.data.readers.partitions import FilePartition
from hatmatrix.data.readers.reader import clear_name
from hatmatrix.data.readers.schema import ColumnSchema, iter_typed_batches

_LOSSLESS_CANDIDATES = (pl.Int64, pl.Float64, pl.Boolean)


def deduplicate_names(header: Sequence[str]) -> list[str]:
    """Number the repeats of a name, since a frame's column names must be unique."""
    names: dict[str, None] = {}
    for name in header:
        numbered = (f"{name} ({k})".lstrip() for k in range(2, len(header) + 2))
        used = (*names, *header) if name in names else ()
        names[next(n for n in numbered if n not in used) if used else name] = None
    return list(names)


def list_verbatim_names(partitions: Sequence[FilePartition]) -> list[str]:
    files = {partition.file_index: partition.file for partition in partitions}
    return list({name: None for file in files.values() for name in deduplicate_names(file.header)})


def iter_batch_pairs(
    schemas: Mapping[str, ColumnSchema], partition: FilePartition
) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """Yield each batch twice: all columns as written, and those in `schemas` typed."""
    typed_batches, typed = iter_typed_batches(schemas, partition), pl.DataFrame()
    for verbatim, _ in _iter_verbatim_batches(partition):
        while verbatim.height:
            while not typed.height:
                typed = pl.DataFrame(next(typed_batches))
            size = min(verbatim.height, typed.height)
            yield verbatim[:size], typed[:size]
            verbatim, typed = verbatim[size:], typed[size:]


def infer_lossless_schema(
    partitions: Sequence[FilePartition], parsed_names: Collection[str]
) -> pl.Schema:
    """Return the stored types, and for text the first type that reproduces every cell.

    The caller already has floats for `parsed_names`, so those are tried only as integers.
    """
    candidates: dict[str, Sequence[type[pl.DataType]]] = {}
    dtypes: dict[str, set[pl.DataType]] = {name: set() for name in list_verbatim_names(partitions)}
    finished_file = None
    for partition in partitions:
        if partition.file_index == finished_file:
            continue
        for frame, untyped in _iter_verbatim_batches(partition):
            for name in untyped:
                cells = clear_name(frame.get_column(name)).drop_nulls()
                remaining = candidates.get(
                    name, _LOSSLESS_CANDIDATES[: 1 if name in parsed_names else None]
                )
                candidates[name] = [dtype for dtype in remaining if _is_lossless(cells, dtype)]
            for name in frame.columns[: frame.width - len(untyped)]:
                dtypes[name].add(frame.schema[name])
            if partition.is_batched:
                break
            if len(untyped) == frame.width and not any(candidates[name] for name in untyped):
                finished_file = partition.file_index
    for name, remaining in candidates.items():
        dtypes[name].add(next(iter(remaining), pl.String)())
    return pl.Schema({name: _find_supertype(group - {pl.Null()}) for name, group in dtypes.items()})


def cast_cells(cells: pl.Series, dtype: pl.DataType | type[pl.DataType]) -> pl.Series:
    """Cast `cells` to a type from `infer_lossless_schema`."""
    cells = clear_name(cells)
    if cells.dtype == pl.String and dtype == pl.Boolean:
        return cells == "true"
    return cells.cast(dtype, strict=False)


def _iter_verbatim_batches(partition: FilePartition) -> Iterator[tuple[pl.DataFrame, list[str]]]:
    """Yield the data rows, with the names of the columns that have no stored type."""
    file = partition.file
    names = deduplicate_names(file.header)
    with file.guard_read():
        reader = partition.open_reader()
        typed_count = file.width if reader.has_stored_types else 0
        for batch in reader.iter_verbatim_batches(file.width):
            columns = [*batch[:typed_count], *(c.cast(pl.String) for c in batch[typed_count:])]
            columns += [
                partition.repeat_hive_value(k, len(batch[0])) for k in range(file.width, len(names))
            ]
            yield (
                pl.DataFrame(dict(zip(names, columns, strict=True)))[partition.rows],
                names[typed_count:],
            )


def _find_supertype(dtypes: set[pl.DataType]) -> pl.DataType:
    if len(dtypes) > 1 and not all(dtype.is_numeric() for dtype in dtypes):
        return pl.String()
    frames = [pl.DataFrame(schema={"": dtype}) for dtype in dtypes or [pl.Null()]]
    return pl.concat(frames, how="vertical_relaxed").dtypes[0]


def _is_lossless(cells: pl.Series, dtype: type[pl.DataType]) -> bool:
    for sample in (cells.head(100), cells):
        round_trip = cast_cells(sample, dtype).cast(pl.String)
        is_equal = round_trip.eq_missing(sample)
        if not is_equal.all():
            is_equal |= round_trip.eq_missing(sample + ".0")
        if not is_equal.all() or (
            dtype == pl.Float64 and round_trip.is_in(["NaN", "inf", "-inf"]).any()
        ):
            return False
    return True
