"""Progress and interruption of a pass."""

import io
import signal
import sys
import threading
from functools import partial

import pytest

from hatmatrix.engine import driver, progress
from hatmatrix.engine.accumulators import ListAccumulator


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "delay", "shown"),
    [(Terminal, -1, True), (Terminal, 1e9, False), (io.StringIO, -1, False)],
)
def test_progress_bar_needs_terminal_and_delay(stream, delay, shown, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "PROGRESS_DELAY_SECONDS", delay)
    parts = [partial(range, k, k + 2) for k in (0, 2, 4)]
    assert driver.fold_partitions(parts, partial(ListAccumulator, int)) == list(range(6))
    assert ("Reading the rows" in sys.stderr.getvalue()) == shown


def test_sigint_stops_infinite_pass(request):
    # A shell's background job starts with interrupts ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))
    threads = threading.active_count()

    def iter_forever(interrupts):
        if interrupts:
            signal.raise_signal(signal.SIGINT)
        while True:
            yield None

    with pytest.raises(KeyboardInterrupt):
        driver.fold_partitions(
            [partial(iter_forever, k == 0) for k in range(9)],
            partial(ListAccumulator, lambda _: None),
        )
    assert threading.active_count() <= threads + 1
