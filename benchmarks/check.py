"""What the check costs beside the fit that it checks. The target is at most 20 times."""

import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import harness
import numpy as np
import polars as pl

import hatmatrix as hm


def make_data(rows, columns, curve):
    rng = np.random.default_rng(0)
    x = {f"x{k}": rng.normal(size=rows) for k in range(columns)}
    y = sum(x.values()) + curve * x["x0"] ** 2 + rng.normal(size=rows)
    return f"y ~ {' + '.join(x)}", pl.DataFrame({**x, "y": y})


def time_check(rows, columns, curve):
    formula, frame = make_data(rows, columns, curve)
    fit = hm.ols(formula, frame)
    assert fit.check().faults[:1] == (("x0",) if curve else ())
    jobs = {
        "check()": fit.check,
        "print(check()), with any formula": lambda: repr(fit.check()),
        "one-line verdict": fit.summarize_check,
    }
    for name, job in jobs.items():
        job_seconds, _, fit_seconds = harness.compare_timings(
            job, {"fit": lambda: hm.ols(formula, frame)}, None, 3
        )
        tracemalloc.start()
        job()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        times = [harness.format_milliseconds(seconds) for seconds in (job_seconds, fit_seconds)]
        shape = f"{rows:,} × {columns}, {'curved' if curve else 'straight'}"
        harness.print_row(
            [shape, name, *times, f"{job_seconds / fit_seconds:.1f}×", f"{peak / 1e6:.0f}"]
        )


def time_command():
    """With --json the command leaves the verdict out."""
    formula, frame = make_data(1_000, 5, 0.3)
    with tempfile.TemporaryDirectory() as directory:
        frame.write_csv(path := Path(directory) / "data.csv")
        arguments = [sys.executable, "-m", "hatmatrix", "fit", path, formula]

        def run_command(*options):
            return subprocess.run([*arguments, *options], check=True, capture_output=True)

        job_seconds, _, fit_seconds = harness.compare_timings(
            run_command, {"fit": lambda: run_command("--json")}, None, 9
        )
    times = [harness.format_milliseconds(seconds) for seconds in (job_seconds, fit_seconds)]
    harness.print_row(
        [
            "1,000 × 5",
            "hatmatrix fit, whole process",
            *times,
            f"{job_seconds / fit_seconds:.2f}×",
            "",
        ]
    )


if __name__ == "__main__":
    harness.print_header(["Data", "Job", "ms", "The fit alone, ms", "Ratio", "Peak MB"])
    time_check(1_000_000, 20, 0)
    time_check(1_000_000, 20, 0.3)
    time_check(4_000_000, 5, 0)
    time_command()
