"""Ridge and Spline beside their peers, tuning included. Needs R with mgcv.

Each side tunes in its own way, so the answers must agree to 2% of the error SD, and the table gives
the RMSE of each from the true mean. `python benchmarks/smoothers.py ridge` runs one job.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
from sklearn.linear_model import RidgeCV

import hatmatrix as hm

CHECKED_ROWS = 5_000
# R times itself, so that neither its start nor reading the data counts against it.
R_SCRIPT = """
suppressMessages(library(mgcv))
d <- as.data.frame(matrix(readBin("data", "double", {size}), ncol = {columns}, byrow = TRUE))
names(d) <- c(paste0("x", seq_len(ncol(d) - 1)), "y")
job <- function(d) {job}
invisible(job(d[1:20000, ]))
seconds <- system.time(fit <- job(d))[["elapsed"]]
new <- d[1:{checked}, ]
writeBin(c(seconds, as.numeric({predict})), "out")
"""


def report_result(label, result, fit, data, mean, peer_values):
    our_values = fit.predict({name: values[:CHECKED_ROWS] for name, values in data.items()})[
        "prediction"
    ]
    rmse = [
        np.sqrt(np.mean((np.asarray(p) - mean[:CHECKED_ROWS]) ** 2))
        for p in (our_values, peer_values)
    ]
    assert np.sqrt(np.mean((our_values.to_numpy() - peer_values) ** 2)) < 0.02
    seconds, peer, peer_seconds = result
    times = harness.format_milliseconds(seconds), peer, harness.format_milliseconds(peer_seconds)
    ratio = f"{peer_seconds / seconds:.1f}×"
    harness.print_row([label, *times, ratio, f"{rmse[0]:.4f}, {rmse[1]:.4f}"])


def run_ridge():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200_000, 50))
    mean = x @ rng.normal(0, 0.01, 50)
    data = {"X": x, "y": mean + rng.normal(size=len(x))}
    peer = RidgeCV(np.logspace(-3, 6, 50))
    result = harness.compare_timings(
        lambda: hm.smooth("y ~ X", data, hm.Ridge()),
        {"RidgeCV, 50 penalties": lambda: peer.fit(x, data["y"])},
        rtol=None,
        rounds=3,
    )
    fit = hm.smooth("y ~ X", data, hm.Ridge())
    report_result("Ridge, 200,000 × 50", result, fit, data, mean, peer.predict(x[:CHECKED_ROWS]))


def run_spline(width, peer, job, predict):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(width, 1_000_000))
    mean = sum(np.sin((6 + k) * column) for k, column in enumerate(x))
    data = {f"x{k + 1}": column for k, column in enumerate(x)}
    data["y"] = mean + rng.normal(size=len(mean))
    with tempfile.TemporaryDirectory() as directory:
        table = np.column_stack(list(data.values()))
        table.tofile(Path(directory, "data"))
        sizes = {"size": table.size, "columns": width + 1, "checked": CHECKED_ROWS}
        Path(directory, "job.R").write_text(R_SCRIPT.format(job=job, predict=predict, **sizes))
        subprocess.run(["Rscript", "job.R"], cwd=directory, check=True)
        output = np.fromfile(Path(directory, "out"))
    times = []
    for _ in range(6):
        start_time = time.perf_counter()
        fit = hm.smooth("y ~ .", data, hm.Spline())
        times.append(time.perf_counter() - start_time)
    result = statistics.median(times[1:]), peer, output[0]
    report_result(f"Spline, 1,000,000 × {width}", result, fit, data, mean, output[1:])


JOBS = {
    "ridge": run_ridge,
    "spline": lambda: run_spline(
        1, "R smooth.spline", "smooth.spline(d$x1, d$y)", "predict(fit, new$x1)$y"
    ),
    "additive": lambda: run_spline(
        5,
        "mgcv bam(discrete = TRUE)",
        "bam(y ~ s(x1) + s(x2) + s(x3) + s(x4) + s(x5), data = d, discrete = TRUE)",
        "predict(fit, new)",
    ),
}

if __name__ == "__main__":
    harness.print_header(
        ["Job", "hatmatrix, ms", "Peer", "Peer, ms", "Ratio", "RMSE: ours, peer's"]
    )
    for name in sys.argv[1:] or JOBS:
        JOBS[name]()
