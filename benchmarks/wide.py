"""Time every feature through every interface at three sizes, beside the fastest peer.

A peer's time is that of getting the table into its input format, plus that of its job. For
the command it also has that of starting Python and importing it. Each cell is the peer's time
over ours. "C" and "F" are mappings of arrays in those memory orders.
"""

import argparse
import ctypes
import importlib
import multiprocessing
import os
import pkgutil
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cases
import harness
import numpy as np
import speed_table
from cases.case import FILES, INTERFACES, Case, Job, Peer
from cases.tables import convert_for_peer, to_interface
from harness import Timed, time_call

_ROUNDS = 3
# A job that takes this many seconds varies little, and is timed once.
_SINGLE_RUN_SECONDS = 1.0


def list_cases(words: Sequence[str]) -> list[Case]:
    """Return the cases whose name or module holds any of the words; all, if there are none."""
    values = []
    for module in pkgutil.iter_modules(cases.__path__):
        for case in getattr(importlib.import_module(f"cases.{module.name}"), "CASES", ()):
            if not words or any(word in f"{module.name} {case.name}" for word in words):
                values.append(case)
    return values


def measure_memory(call: Callable[[], Any]) -> tuple[Timed, float]:
    """Return the call's result, and the megabytes by which it raised resident memory (on Linux)."""

    def read_peak_memory() -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3

    if sys.platform != "linux":
        return time_call(call), np.nan
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = read_peak_memory()
    return time_call(call), read_peak_memory() - before


def run_command(*words: str) -> None:
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def measure_medians(
    calls: dict[Any, Callable[[], Any]], known: dict[Any, float]
) -> dict[Any, float]:
    """Time the calls in turns, but for those whose time is `known`."""
    times = defaultdict(list)
    for _ in range(_ROUNDS):
        for key, call in calls.items():
            if key in known or (times[key] and times[key][0] > _SINGLE_RUN_SECONDS):
                continue
            values = [time_call(call).seconds]
            while sum(values) < 0.03 and len(values) < 100:
                values.append(time_call(call).seconds)
            times[key].append(statistics.median(values))
            if isinstance(key, Peer):
                # Let its BLAS threads stop spinning, so that they are not billed to the next.
                time.sleep(0.15)
    return {key: statistics.median(values) for key, values in times.items()} | known


def assert_close(name: str, values: Any, expected: Any, rtol: float) -> None:
    floor = rtol * 1e-3 * np.nanmax(np.abs(expected))
    np.testing.assert_allclose(values, expected, rtol=rtol, atol=floor, err_msg=name)


def measure_job(job: Job, interfaces: Sequence[str], directory: Path) -> tuple[dict, dict, dict]:
    """Return our seconds, the fastest peer's name and seconds, and our megabytes, by interface."""
    inputs = {name: to_interface(job.table, name, directory) for name in interfaces}
    calls, known, memory = {}, {}, {}
    expected = job.run_hatmatrix(job.table)
    for name, data in inputs.items():
        if name == "command":
            words = [word.format(data=data, directory=directory) for word in job.command]
            calls[name] = partial(
                run_command, str(Path(sys.executable).with_name("hatmatrix")), *words
            )
            continue
        calls[name] = partial(job.run_hatmatrix, data)
        first, memory[name] = measure_memory(calls[name])
        assert_close(name, first.answer, expected, job.rtol)
        if first.seconds > 3 * _SINGLE_RUN_SECONDS:
            known[name] = first.seconds
    for peer in job.peers:
        calls[peer] = partial(peer.run, to_interface(job.table, peer.input_format, directory))
        seconds, answer = time_call(calls[peer])
        (job.validate or partial(assert_close, peer.name, rtol=job.rtol))(answer, expected)
        # A slow peer is warm from the smaller sizes, and one in R has timed itself.
        if peer.times_itself or (seconds > 3 * _SINGLE_RUN_SECONDS and len(job.table) > 100):
            known[peer] = seconds
        for name, data in inputs.items():
            calls[name, peer.input_format] = partial(
                convert_for_peer, data, peer.input_format, job.used_columns
            )
        if "command" in inputs:
            script = f"import {peer.imports or 'sys'}, polars"
            calls[peer.imports,] = partial(run_command, peer.python, "-c", script)
    timings = measure_medians(calls, known)

    def sum_peer_time(peer: Peer, name: str) -> float:
        return (
            timings[peer]
            + timings[name, peer.input_format]
            + (name == "command" and timings[peer.imports,])
        )

    peer_seconds = {
        name: min((sum_peer_time(peer, name), peer.name) for peer in job.peers)
        for name in (inputs if job.peers else ())
    }
    return {name: timings[name] for name in inputs}, peer_seconds, memory


def measure_growth(case: Case, directory: Path) -> str:
    """Return what ten times the most rows cost, from a Polars frame and from Parquet."""
    seconds = []
    for rows in (max(case.sizes), 10 * max(case.sizes)):
        job = case.make(rows)
        inputs = {name: to_interface(job.table, name, directory) for name in ("Polars", "Parquet")}
        seconds.append(
            measure_medians({name: partial(job.run_hatmatrix, inputs[name]) for name in inputs}, {})
        )
    return ", ".join(f"{seconds[1][name] / seconds[0][name]:.0f}" for name in inputs)


def format_ratio(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}" if value >= 1 else f"**{value:.2f}**"


def run_case(name: str, arguments: argparse.Namespace, csv_path: Path) -> None:
    warnings.simplefilter("ignore")
    case = next(case for case in list_cases(arguments.words) if case.name == name)
    for rows in case.sizes:
        if arguments.rows and rows not in arguments.rows:
            continue
        job = case.make(rows)
        interfaces = [
            n for n in arguments.through if n in case.interfaces and (n != "command" or job.command)
        ]
        if not interfaces:
            return
        with tempfile.TemporaryDirectory() as directory:
            our_seconds, peer_seconds, memory = measure_job(job, interfaces, Path(directory))
            grows = case.streams and rows == max(case.sizes) and not arguments.rows
            tenfold = measure_growth(case, Path(directory)) if grows else ""
        cells = dict.fromkeys(INTERFACES, "")
        for interface, seconds in our_seconds.items():
            cells[interface] = f"{harness.format_milliseconds(seconds)} ms"
            if peer_seconds:
                both = f" ({cells[interface]})" * arguments.times
                cells[interface] = format_ratio(peer_seconds[interface][0] / seconds) + both
        shown = "Polars" if "Polars" in our_seconds else interfaces[0]
        peaks = [
            [mb for n, mb in memory.items() if (n in FILES) == files] for files in (False, True)
        ]
        row = [
            name,
            f"{rows:,}",
            harness.format_milliseconds(our_seconds[shown]),
            peer_seconds[shown][1] if peer_seconds else "none",
            *cells.values(),
            ", ".join(f"{max(values):,.0f}" for values in peaks if values),
            tenfold,
        ]
        harness.print_row(row)
        speed_table.append_row(csv_path, row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only cases whose name or module holds one")
    parser.add_argument("--rows", nargs="+", type=int, help="only these sizes")
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--times", action="store_true", help="show our time in every cell")
    parser.add_argument("--output", type=Path, help="also write the table to this CSV file")
    arguments = parser.parse_args()
    header = ["Job", "Rows", "Our ms", "Fastest peer", *INTERFACES, "MB", "10× rows"]
    harness.print_header(header)
    # A process for each case, so that none inherits another's memory or threads.
    context, failed = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(
        [f"cases.{m.name}" for m in pkgutil.iter_modules(cases.__path__)]
    )
    os.environ["PYTHONPATH"] = os.pathsep.join([sys.path[0], os.environ.get("PYTHONPATH", "")])
    # Beside the output, so that the final rename is atomic.
    parent = arguments.output.parent if arguments.output else None
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        csv_path = Path(directory, "table.csv")
        speed_table.append_row(csv_path, header)
        for case in list_cases(arguments.words):
            process = context.Process(target=run_case, args=(case.name, arguments, csv_path))
            process.start()
            process.join()
            failed += [case.name] * bool(process.exitcode)
        if failed:
            raise SystemExit(f"Failed: {'; '.join(failed)}")
        if arguments.output:
            csv_path.replace(arguments.output)


if __name__ == "__main__":
    main()
