"""Write batches of rows as CSV (with spreadsheet formulas escaped), JSON or Parquet."""

import io
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import IO

import polars as pl
lazy import pyarrow.parquet as pq

from hatmatrix.data.readers.reader import clear_name
from hatmatrix.errors import DataError, OptionError, quote
from hatmatrix.serialization.atomic import atomic_write

_FORMULA_PREFIX_PATTERN = r"^(?:[\t\r]|[\s\x00-\x1f\u200b\ufeff]*[-+=@＝＋－＠])"
_SIGNED_NUMBER_PATTERN = (
    r"^ *[-+] ?\p{Sc}? ?(?:[.,]?[0-9][0-9.,'’\u00a0\u202f ]*(?:[eE][-+]?[0-9]+)?|(?i)inf)"
    r" ?[%\p{Sc}]? *$"
)


def write_csv(frames: Iterable[pl.DataFrame], stream: IO[bytes]) -> None:
    """Write CSV, with an apostrophe before text that a spreadsheet would evaluate."""
    is_terminal = stream.isatty()

    def serialize_batch(frame: pl.DataFrame) -> memoryview:
        # A cast identifies all-numeric columns much faster than the pattern match.
        strings = pl.selectors.string()
        is_numeric = frame.select(strings.cast(pl.Float64, strict=False).count() == strings.count())
        numeric_names = {cells.name for cells in is_numeric if cells.item() and not is_terminal}
        columns = {
            c.name: c if c.name in numeric_names else _escape_cells(c, is_terminal) for c in frame
        }
        # Buffered, because Polars would wrap the stream's exceptions, such as BrokenPipeError.
        buffer = io.BytesIO()
        pl.DataFrame(columns).write_csv(buffer, include_header=False)
        return buffer.getbuffer()

    # Serialize each batch while the next is computed.
    with ThreadPoolExecutor(1) as pool:
        pending = None
        for frame in frames:
            if pending is None:
                pending = pool.submit(serialize_batch, pl.DataFrame([frame.columns], orient="row"))
            text, pending = pending.result(), pool.submit(serialize_batch, frame)
            stream.write(text)
        stream.write(pending.result() if pending else b"")


def _escape_cells(cells: pl.Series, is_terminal: bool) -> pl.Series:
    if cells.dtype.is_nested() or cells.dtype == pl.Binary:
        raise DataError(
            f"column {quote(cells.name)} holds lists, records or bytes, which CSV cannot. "
            "Write Parquet, as in --output out.parquet."
        )
    cells = clear_name(cells)
    if cells.dtype == pl.Duration:
        cells = cells.dt.to_string()
    if cells.dtype.base_type() not in (pl.String, pl.Categorical, pl.Enum):
        return cells
    cells = cells.cast(pl.String)
    if is_terminal:
        cells = cells.str.replace_all(r"[\p{Cc}&&[^\n\t]]", "\ufffd")
    is_formula = cells.str.contains(_FORMULA_PREFIX_PATTERN)
    if not is_formula.any():
        return cells
    return ("'" + cells).zip_with(
        (is_formula & ~cells.str.contains(_SIGNED_NUMBER_PATTERN)).fill_null(False), cells
    )


def write_json(frames: Iterable[pl.DataFrame], stream: IO[bytes]) -> None:
    """Write one array, with a record on each line."""
    separator = b"\n"
    stream.write(b"[")
    for frame in frames:
        if frame.height:
            encoded = frame.with_columns(pl.selectors.binary().bin.encode("base64"))
            stream.write(separator + encoded.write_ndjson()[:-1].replace("\n", ",\n").encode())
            separator = b",\n"
    stream.write(b"\n]\n")


def write_parquet(frames: Iterable[pl.DataFrame], stream: IO[bytes]) -> None:
    tables = (frame.to_arrow() for frame in frames)
    first = next(tables)
    # Dictionary encoding of numbers is slow and seldom saves space.
    text = [field.name for field in first.schema if "string" in str(field.type)]
    with pq.ParquetWriter(stream, first.schema, use_dictionary=text) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def select_writer(options: Namespace) -> Callable[[Iterable[pl.DataFrame], IO[bytes]], None]:
    """Return the writer that --output and --json select."""
    if options.output is None:
        return write_json if options.json else write_csv
    if options.json:
        raise OptionError("--json prints the results, and --output saves them. Give just one.")
    writer = {".csv": write_csv, ".parquet": write_parquet}.get(
        PurePath(options.output).suffix.lower()
    )
    if writer is None:
        raise OptionError(f"--output {quote(options.output, 200)} must end in .csv or .parquet.")
    return writer


def write_output(options: Namespace, frames: Iterable[pl.DataFrame]) -> None:
    """Write `frames` atomically to --output, or else to standard output."""
    write = select_writer(options)
    if options.output is None:
        write(frames, sys.stdout.buffer)
        return
    with atomic_write(options.output) as stream:
        write(frames, stream)
