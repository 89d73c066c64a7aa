"""Standard output and standard error: checked writes, JSON and messages."""

import datetime
import io
import json
import math
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from typing import IO, Any

from hatmatrix.errors import DataError


class _CheckedWriter(io.BufferedIOBase):
    """Writes every byte or raises. With PYTHONUNBUFFERED, `sys.stdout` ignores short writes."""

    def __init__(self, stream: IO[bytes] | None) -> None:
        self._stream = stream

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def write(self, data: Any) -> int:
        if self._stream is None:
            raise DataError("cannot write to standard output: it is closed.")
        remaining = memoryview(data)
        try:
            while remaining:
                remaining = remaining[self._stream.write(remaining) :]
            self._stream.flush()
        except OSError as error:
            # Discard what is still buffered, or Python reports the failure again at exit.
            with suppress(OSError), open(os.devnull, "wb") as null:
                os.dup2(null.fileno(), self._stream.fileno())
            if isinstance(error, BrokenPipeError):
                raise
            raise DataError(
                f"cannot write to standard output: {error.strerror or error}. The output is "
                "incomplete. Free some space, or write it elsewhere."
            ) from None
        return len(data)


@contextmanager
def check_stdout_writes() -> Iterator[None]:
    """Turn a short or failed write to `sys.stdout` inside the block into a `DataError`."""
    stdout: Any = sys.stdout
    if stdout is None or hasattr(stdout, "buffer"):
        if stdout is not None:
            stdout.flush()
        writer: Any = _CheckedWriter(stdout and stdout.buffer)
        # A character that the encoding lacks must not cost the user the result.
        encoding = stdout and stdout.encoding
        stdout = io.TextIOWrapper(writer, encoding, "backslashreplace", write_through=True)
    with redirect_stdout(stdout):
        yield


def print_message(severity: str, message: object) -> None:
    # With standard error closed, print() would fall back to standard output.
    if sys.stderr is not None:
        with suppress(OSError):
            print(f"hatmatrix: {severity}: {message}", file=sys.stderr)


def print_json(results: Any) -> None:
    print(json.dumps(_to_json_value(results), indent=2, allow_nan=False, default=str))


def _to_json_value(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, datetime.date):
        return value.isoformat()
    return None if isinstance(value, float) and not math.isfinite(value) else value
