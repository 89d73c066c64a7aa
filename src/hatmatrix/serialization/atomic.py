"""Write a file atomically, and never over an input."""

import os
import secrets
import shutil
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from hatmatrix.errors import DataError, OptionError, quote

type StrPath = str | os.PathLike[str]
type FileId = tuple[int, int]

_TERMINATION_SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP", "SIGQUIT")]


@contextmanager
def atomic_write(path: StrPath, inputs: Iterable[StrPath] = ()) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` if the block succeeds, and else is removed."""
    target = check_output_path(path, inputs)
    temporary = target.parent / f".hatmatrix-{secrets.token_hex(6)}"
    try:
        with _remove_on_exit(temporary):
            with temporary.open("xb") as stream:
                if target.exists():
                    shutil.copymode(target, temporary)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            os.replace(temporary, target)
    except OSError as error:
        raise DataError(
            f"cannot write {quote(path, 200)}: {error.strerror or error}. Check the directory's "
            "permissions and free space."
        ) from None


def check_output_path(path: StrPath, inputs: Iterable[StrPath] = ()) -> Path:
    """Return the file that a write to `path` would replace, unless that is unsafe or impossible.

    `inputs` are files, directories, or "-" for standard input. They are compared by inode, so
    no link or alternative spelling hides a match.
    """
    name = quote(path, 200)
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise OptionError(f"{name} is not a path. Pass the name of the file to write.")
    target = Path(os.path.realpath(os.path.expanduser(os.fsdecode(path))))
    input_ids = collect_file_ids(inputs)
    if get_file_id(target) in input_ids:
        raise OptionError(f"{name} is also an input, and would be lost. Choose another name.")
    if any(get_file_id(parent) in input_ids for parent in target.parents):
        raise OptionError(
            f"{name} is inside an input directory, so the next run would read it as data. Choose "
            "a path outside that directory."
        )
    exists = os.path.exists(target)
    if os.fsdecode(path).endswith(("/", os.sep)) or (exists and not target.is_file()):
        raise OptionError(f"{name} is not a regular file. Pass the name of the file to write.")
    if not os.path.isdir(target.parent):
        raise DataError(f"cannot write {name}: its directory does not exist. Create it first.")
    if exists and not os.access(target, os.W_OK):
        raise DataError(f"cannot write {name}: it is read-only. Choose another name.")
    return target


def get_file_id(file: StrPath | IO[Any]) -> FileId | None:
    """Return the device and inode of a path or an open stream, or None if it has none."""
    with suppress(OSError, ValueError, AttributeError):
        status = os.stat(file if isinstance(file, str | os.PathLike) else file.fileno())
        return status.st_dev, status.st_ino
    return None


def collect_file_ids(inputs: Iterable[StrPath]) -> set[FileId]:
    """Return the ids of `inputs` and of everything below them, following symbolic links."""
    ids, pending = set(), list(inputs)
    while pending:
        path = pending.pop()
        file_id = get_file_id(sys.stdin if path == "-" else path)
        if file_id is not None and file_id not in ids:
            ids.add(file_id)
            with suppress(OSError):
                pending += [] if path == "-" else Path(path).iterdir()
    return ids


@contextmanager
def _remove_on_exit(path: Path) -> Iterator[None]:
    """Remove `path` after the block, or when a signal is about to terminate the process."""

    def terminate(signal_number: int, _frame: object) -> None:
        path.unlink(missing_ok=True)
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)

    # Only the main thread can set handlers. The application's own, and nohup's SIG_IGN, stay.
    signals = _TERMINATION_SIGNALS if threading.current_thread() is threading.main_thread() else []
    signals = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in signals:
            signal.signal(number, terminate)
        yield
    finally:
        path.unlink(missing_ok=True)
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
