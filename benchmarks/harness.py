"""Timing for all benchmarks: contenders take turns in one run, warm, on checked answers."""

import os
import pickle
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_SLOW_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")
_last_sent = None


class Timed(NamedTuple):
    """An answer and its time. A peer in another process returns one, to leave out the handover."""

    seconds: float
    answer: Any


def time_call(call: Callable[[], Any]) -> Timed:
    start_time = time.perf_counter()
    answer = call()
    return answer if isinstance(answer, Timed) else Timed(time.perf_counter() - start_time, answer)


def run_older_peer(job: str, table: Any = None, keep: slice | None = None, **options: Any) -> Timed:
    """Run a job of older_peers.py, and `keep` part of the answer. A table is sent only once."""
    global _last_sent
    worker = _start_worker()
    try:
        pickle.dump((job, None if table is _last_sent else table, options), worker.stdin)
        worker.stdin.flush()
        _last_sent = table
        seconds, answer = pickle.load(worker.stdout)
    except BrokenPipeError, EOFError:
        raise ImportError("uv could not start Python 3.13 or 3.14") from None
    if isinstance(answer, ImportError):
        raise answer
    return Timed(seconds, answer if keep is None else answer[keep])


@cache
def _start_worker() -> subprocess.Popen:
    script = Path(__file__).with_name("older_peers.py")
    command = [sys.executable, "-m", "uv", "run", "--quiet", "--script", script]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def print_header(header: Sequence[str]) -> None:
    """Refuse to run with settings that slow one side, then print the head of a Markdown table."""
    if variables := [name for name in _SLOW_VARIABLES if name in os.environ]:
        raise SystemExit(f"Unset {', '.join(variables)} first.")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n")
    print_row(header)
    print_row(["---"] * len(header))


def print_row(cells: Sequence[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def compare_timings(
    run_hatmatrix: Callable[[], object],
    peers: Mapping[str, Callable[[], object]],
    rtol: float | None = 1e-6,
    rounds: int = 5,
) -> tuple[float, str, float]:
    """Return our median time in seconds, and the name and median time of the fastest peer.

    Each contender returns numbers, which must agree with ours to `rtol` (None: not comparable).
    """
    expected = run_hatmatrix()
    peers = dict(peers)
    for name, peer in list(peers.items()):
        try:
            values = time_call(peer).answer
        except ImportError as error:
            report_absent_peer(name, str(error))
            del peers[name]
            continue
        if rtol is not None:
            np.testing.assert_allclose(values, expected, rtol=rtol, err_msg=name)
    contenders = {"": run_hatmatrix, **peers}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for round_index in range(rounds):
        for name, contender in contenders.items():
            # A peer that is far behind after one warm round will not be the fastest.
            is_slow = round_index and name and times[name][0] > 2 * min(times[n][0] for n in peers)
            if not is_slow:
                times[name].append(_measure_median(contender))
    medians = {name: statistics.median(values) for name, values in times.items()}
    fastest = min(peers, key=medians.__getitem__, default="none")
    return medians[""], fastest, medians.get(fastest, np.nan)


@cache
def report_absent_peer(name: str, reason: str) -> None:
    print(f"Skipped {name}: {reason}.", file=sys.stderr)


def print_comparison(label: Sequence[str], result: tuple[float, str, float]) -> None:
    """Print a row: the label, our time, the fastest peer, its time, and the ratio."""
    seconds, peer, peer_seconds = result
    print_row(
        [
            *label,
            format_milliseconds(seconds),
            peer,
            format_milliseconds(peer_seconds),
            f"{peer_seconds / seconds:.1f}×",
        ]
    )


def _measure_median(job: Callable[[], object]) -> float:
    """Return the median of as many calls as fit in a fifth of a second."""
    # Let the last contender's BLAS threads stop spinning, so that they are not billed to this one.
    time.sleep(0.2)
    values: list[float] = []
    deadline = time.perf_counter() + 0.2
    while time.perf_counter() < deadline:
        values.append(time_call(job).seconds)
    return statistics.median(values)
