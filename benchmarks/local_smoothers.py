"""KNN and Kernel, from a frame to a tuned fit with its out-of-sample RMSE.

Each side chooses its own settings, so answers are checked in two ways: they agree when given the
same settings, and our tuned curve is about as near the true mean as the peer's.

Usage: python benchmarks/local_smoothers.py [WORD ...] runs the cases whose names hold any word.
"""

import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import harness
import numpy as np
import polars as pl
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from statsmodels.nonparametric.kernel_regression import KernelReg

import hatmatrix as hm

KERNSMOOTH = """
library(KernSmooth)
directory <- commandArgs(TRUE)[1]
values <- matrix(readBin(file.path(directory, "xy"), "double", 2e6), ncol = 2)
x <- values[, 1]; y <- values[, 2]
job <- function() locpoly(x, y, degree = 1, bandwidth = dpill(x, y))
curve <- job()
seconds <- median(replicate(3, system.time(job())[["elapsed"]]))
writeBin(c(seconds, dpill(x, y), curve$x, curve$y), file.path(directory, "out"))
"""


def compute_true_mean(x: np.ndarray) -> np.ndarray:
    return np.sin(2 * np.pi * x[:, 0]) + (x[:, 1:] ** 2).sum(axis=1)


def simulate_data(rows: int, width: int) -> tuple[np.ndarray, np.ndarray, pl.DataFrame]:
    rng = np.random.default_rng(0)
    x = rng.random((rows, width))
    y = compute_true_mean(x) + 0.3 * rng.normal(size=rows)
    return x, y, as_frame(x).with_columns(y=y)


def as_frame(x: np.ndarray) -> pl.DataFrame:
    return pl.DataFrame({f"x{k}": column for k, column in enumerate(x.T)})


def fit_and_predict(frame: pl.DataFrame, smoother: object, new: np.ndarray) -> np.ndarray:
    return hm.smooth("y ~ .", frame, smoother).predict(as_frame(new))["prediction"].to_numpy()


def report_result(name: str, result: tuple, new: np.ndarray, *curves: np.ndarray) -> None:
    our_rmse, peer_rmse = (
        np.sqrt(np.mean((output - compute_true_mean(new)) ** 2)) for output in curves
    )
    assert our_rmse < 1.25 * peer_rmse, (our_rmse, peer_rmse)
    harness.print_comparison([name, f"{our_rmse:.4f}", f"{peer_rmse:.4f}"], result)


def run_knn(name: str) -> None:
    x, y, frame = simulate_data(50_000, 3)
    new = np.random.default_rng(1).random((2_000, 3))
    centre, scale = x.mean(axis=0), x.std(axis=0)
    scaled, scaled_new = (x - centre) / scale, (new - centre) / scale
    same = KNeighborsRegressor(20).fit(scaled, y).predict(scaled_new)
    np.testing.assert_allclose(fit_and_predict(frame, hm.KNN(20), new), same, atol=1e-10)
    search = GridSearchCV(
        KNeighborsRegressor(),
        {"n_neighbors": [1, 2, 3, 5, 8, 13, 21, 34, 55, 89]},
        scoring="neg_mean_squared_error",
    )
    peers = {"GridSearchCV, 10 values of k": lambda: search.fit(scaled, y)}
    result = harness.compare_timings(
        lambda: hm.smooth("y ~ .", frame, hm.KNN()), peers, None, rounds=3
    )
    report_result(
        name, result, new, fit_and_predict(frame, hm.KNN(), new), search.predict(scaled_new)
    )


def run_small_kernel(name: str) -> None:
    x, y, frame = simulate_data(1_000, 1)
    new = np.linspace(0.01, 0.99, 200)[:, None]
    warnings.simplefilter("ignore", FutureWarning)
    peers = {"statsmodels KernelReg": lambda: KernelReg(y, x, "c")}
    result = harness.compare_timings(
        lambda: hm.smooth("y ~ .", frame, hm.Kernel()), peers, None, rounds=3
    )
    peer = KernelReg(y, x, "c")
    peer_values = peer.fit(new)[0]
    np.testing.assert_allclose(
        fit_and_predict(frame, hm.Kernel(1, abs(peer.bw)), new), peer_values, atol=1e-8
    )
    report_result(name, result, new, fit_and_predict(frame, hm.Kernel(), new), peer_values)


def run_large_kernel(name: str) -> None:
    x, y, frame = simulate_data(1_000_000, 1)
    with tempfile.TemporaryDirectory() as directory:
        np.append(x, y).tofile(Path(directory, "xy"))
        Path(directory, "job.R").write_text(KERNSMOOTH)
        subprocess.run(["Rscript", Path(directory, "job.R"), directory], check=True)
        output = np.fromfile(Path(directory, "out"))
    (seconds, bandwidth), (grid, peer_values) = output[:2], output[2:].reshape(2, -1)
    new = grid[:, None]
    # Both are binned, each in its own way.
    np.testing.assert_allclose(
        fit_and_predict(frame, hm.Kernel(1, bandwidth), new), peer_values, atol=5e-3
    )
    times = []
    for _ in range(5):
        start_time = time.perf_counter()
        hm.smooth("y ~ .", frame, hm.Kernel())
        times.append(time.perf_counter() - start_time)
    result = statistics.median(times), "KernSmooth dpill + locpoly", seconds
    report_result(name, result, new, fit_and_predict(frame, hm.Kernel(), new), peer_values)


CASES = {
    "KNN, 50,000 × 3": run_knn,
    "Kernel, 1,000,000 × 1": run_large_kernel,
    "Kernel, 1,000 × 1": run_small_kernel,
}

if __name__ == "__main__":
    rmse_headers = ["Our RMSE from the true mean", "Peer's"]
    harness.print_header(["Job", *rmse_headers, "hatmatrix (ms)", "Peer", "Peer (ms)", "Ratio"])
    for name, case in CASES.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            case(name)
