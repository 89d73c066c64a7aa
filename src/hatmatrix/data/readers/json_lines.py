"""Read JSON Lines, or a JSON array of records."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

import polars as pl

from hatmatrix.data.readers.byte_source import ByteSource
from hatmatrix.data.readers.decoding import decode
from hatmatrix.data.readers.options import Role
from hatmatrix.data.readers.reader import Reader
from hatmatrix.data.readers.text_reader import TextReader
from hatmatrix.engine import driver
from hatmatrix.errors import DataError, LimitError, quote


class JsonReader(TextReader):
    @cached_property
    def names(self) -> Sequence[str]:  # type: ignore[override]
        records = self._iter_records(self._load_range()) if not self._flat_schema else ()
        return list(self._flat_schema or {key: None for record in records for key in record})

    def split(self, max_rows: int) -> Sequence[Reader]:
        partitions = [self] if self._is_array else self._split_bytes(None)
        keys = driver.parallel_map(lambda part: part.names, partitions, "Finding the columns")
        all_names = list({name: None for names in keys for name in names})
        for partition in partitions:
            partition.names = all_names
        return partitions

    def read(self, roles: Mapping[int, Role]) -> list[pl.Series]:
        text, named = self._load_range(), {self.names[i]: role for i, role in roles.items()}
        if self._flat_schema:
            schema = {name: self._flat_schema.get(name, pl.String) for name in named}
            # This fails where Polars has inferred numbers from a mix of numbers and booleans.
            with suppress(pl.exceptions.PolarsError), text.open_stream() as stream:
                return pl.scan_ndjson(stream, schema=schema).collect().get_columns()
        records = self._iter_records(text)
        rows = [[self._get_cell(record, *item) for item in named.items()] for record in records]
        columns = zip(*rows, strict=True) if rows else [()] * len(named)
        return [pl.Series(cells, dtype=pl.String) for cells in columns]

    def describe_row_location(self, row: int) -> str:
        if self._is_array:
            return f"record {row + 1}"
        text = self._load_range()
        return f"line {text.count_lines_before(0) + next(islice(_iter_lines(text), row, None))[0]}"

    @cached_property
    def _is_array(self) -> bool:
        return self._text.read(0, 1000).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")

    def _load_range(self) -> ByteSource:
        is_whole = self._stop - self._start == self._text.size
        text = self._text if is_whole else self._text.slice(self._start, self._stop)
        return decode(text, self._file.encoding)

    @cached_property
    def _flat_schema(self) -> pl.Schema | None:
        """The schema of all records, if Polars can read them; it is much faster than `json`."""
        text = self._load_range()
        # Polars recurses without a limit, so it must not see nested values.
        is_flat = pl.col("line").str.contains(r"^\s*(\{[^{]*\}\s*)?$").all()
        with (
            suppress(pl.exceptions.PolarsError),
            text.open_stream() as lines,
            text.open_stream() as stream,
        ):
            if (
                text.get_buffer().find(b"[") < 0
                and pl.scan_lines(lines).select(is_flat).collect().item()
            ):
                return pl.scan_ndjson(stream, infer_schema_length=None).collect_schema()
        return None

    def _iter_records(self, text: ByteSource) -> Iterator[dict[str, Any]]:
        def describe_line(line: int) -> str:
            return f"line {text.count_lines_before(0) + line} of {text.name}"

        for line, document in [(1, text.get_buffer()[:])] if self._is_array else _iter_lines(text):
            try:
                parsed = json.loads(document)
            except json.JSONDecodeError as error:
                context = quote(error.doc[max(0, error.pos - 20) :].strip(), 40)
                raise DataError(
                    f"{describe_line(error.lineno if self._is_array else line)} is not valid JSON "
                    f"({error.msg}, at {context}). Each line must hold one complete record; "
                    "correct it, or copy the file again if it is truncated."
                ) from None
            except RecursionError:
                raise LimitError(f"{describe_line(line)} is nested too deeply.") from None
            for record in parsed if self._is_array else [parsed]:
                if not isinstance(record, dict):
                    raise DataError(
                        f"{describe_line(line)} has {quote(record)} where a record such as "
                        '{"x": 1} is expected. Correct or delete it.'
                    )
                yield record

    def _get_cell(self, record: dict[str, Any], name: str, role: Role) -> str | None:
        value = record.get(name)
        if isinstance(value, list | dict) and role != "text":
            raise DataError(
                f"column {quote(name)} in {self._text.name} holds lists or records, such as "
                f"{quote(value)}. Only scalar values can be used."
            )
        return value if value is None or isinstance(value, str) else json.dumps(value)


def _iter_lines(text: ByteSource) -> Iterator[tuple[int, bytes]]:
    with text.open_stream() as stream:
        yield from ((number, line) for number, line in enumerate(stream, 1) if line.strip())
