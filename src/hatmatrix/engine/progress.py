"""A progress bar that appears only on a terminal, and after a delay."""

import sys
import threading
import time
from typing import Any, Self

lazy from rich import console, progress

PROGRESS_DELAY_SECONDS = 2.0
REFRESH_SECONDS = 0.1


class Progress:
    """One pass of `total` steps, or of unknown length. Nested passes show no bar."""

    _terminal_lock = threading.Lock()

    def __init__(self, total: int | None, description: str = "Reading the rows") -> None:
        self._total, self._description = total, description
        self._start_time = time.monotonic()
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def show(self, done: int = 0) -> None:
        if (
            self._bar is None
            and time.monotonic() - self._start_time > PROGRESS_DELAY_SECONDS
            and self._acquire_terminal()
        ):
            self._bar = progress.Progress(
                *progress.Progress.get_default_columns(),
                console=console.Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task(self._description, total=self._total, completed=done)
            self._bar.start()
        if self._bar is not None:
            self._bar.update(self._task, completed=done)

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._terminal_lock.release()
            self._bar.stop()

    def _acquire_terminal(self) -> bool:
        on_terminal = getattr(sys.stderr, "isatty", bool)()
        return on_terminal and self._terminal_lock.acquire(blocking=False)
