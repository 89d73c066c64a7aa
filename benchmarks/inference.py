"""Time cluster, HAC and bootstrap standard errors, with the fit itself, against the fastest peers.

The CR2 row needs R with estimatr, and is omitted without them.
"""

import shutil
import subprocess
import tempfile
import timeit
from functools import partial
from pathlib import Path

import harness
import numpy as np
import polars as pl
import statsmodels.api as sm

import hatmatrix as hm

ESTIMATR = """
data <- read.csv(commandArgs(TRUE)[1])
run <- function() estimatr::lm_robust(as.formula(commandArgs(TRUE)[2]), data, clusters = g)
fit <- run()
cat(sprintf("%.17g", c(median(replicate(3, system.time(run())[3])), fit$std.error, fit$df)))
"""


def make_panel(rows: int, width: int, clusters: int) -> tuple[pl.DataFrame, str]:
    rng = np.random.default_rng(0)
    g = rng.integers(clusters, size=rows)
    columns = {f"x{k}": rng.normal(size=rows) + rng.normal(size=clusters)[g] for k in range(width)}
    y = sum(columns.values()) + rng.normal(size=clusters)[g] + rng.normal(size=rows)
    others = {"y": y, "g": g, "h": rng.integers(50, size=rows), "t": np.arange(rows)}
    return pl.DataFrame(columns | others), "y ~ " + " + ".join(columns)


def compute_se(formula: str, frame: pl.DataFrame, cov) -> np.ndarray:
    return hm.ols(formula, frame, cov=cov).to_frame()["se"].to_numpy()


def get_arrays(frame: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    return sm.add_constant(frame.select("^x.*$").to_numpy(order="c")), frame["y"].to_numpy()


def benchmark_cr1() -> None:
    frame, formula = make_panel(1_000_000, 20, 1_000)

    peers = {
        name: partial(harness.run_older_peer, name, frame, formula=formula, vcov={"CRV1": "g"})
        for name in ("fereg", "pyfixest")
    }
    result = harness.compare_timings(
        lambda: compute_se(formula, frame, hm.Cluster("g", kind="CR1")), peers
    )
    harness.print_comparison(["CR1", "1,000,000 × 20, 1,000 clusters"], result)


def benchmark_cr2() -> None:
    frame, formula = make_panel(100_000, 10, 500)
    if not shutil.which("Rscript"):
        return
    with tempfile.TemporaryDirectory() as directory:
        frame.write_csv(path := Path(directory, "panel.csv"))
        Path(directory, "time.R").write_text(ESTIMATR)
        process = subprocess.run(
            ["Rscript", "time.R", path, formula], cwd=directory, capture_output=True
        )
    if process.returncode:
        return
    seconds, *peer_values = map(float, process.stdout.split())

    def run_hatmatrix():
        return (
            hm.ols(formula, frame, cov=hm.Cluster("g")).to_frame()["se", "df"].to_numpy().T.ravel()
        )

    # R times itself, so that neither starting it nor reading the file is counted.
    np.testing.assert_allclose(run_hatmatrix(), peer_values, rtol=1e-7)
    hatmatrix_seconds = float(np.median(timeit.repeat(run_hatmatrix, number=1, repeat=9)))
    harness.print_comparison(
        ["CR2 with df", "100,000 × 10, 500 clusters"], (hatmatrix_seconds, "estimatr", seconds)
    )


def benchmark_hac() -> None:
    frame, formula = make_panel(1_000_000, 10, 1_000)
    x, y = get_arrays(frame)
    settings = {"maxlags": 20, "use_correction": True}
    peers = {"statsmodels": lambda: sm.OLS(y, x).fit(cov_type="HAC", cov_kwds=settings).bse}
    result = harness.compare_timings(
        lambda: compute_se(formula, frame, hm.HAC("t", 20)), peers, rounds=3
    )
    harness.print_comparison(["HAC, 20 lags", "1,000,000 × 10"], result)


def benchmark_pairs() -> None:
    frame, formula = make_panel(100_000, 10, 500)
    x, y = get_arrays(frame)

    def run_numpy_loop():
        rng, draws = np.random.default_rng(0), []
        for _ in range(999):
            weighted = x.T * np.bincount(rng.integers(len(y), size=len(y)), minlength=len(y))
            draws.append(np.linalg.solve(weighted @ x, weighted @ y))
        return np.std(draws, axis=0, ddof=1)

    # The two sides draw different resamples, whose standard errors differ by about 3%.
    peers = {"NumPy loop": run_numpy_loop}
    result = harness.compare_timings(
        lambda: compute_se(formula, frame, hm.Bootstrap()), peers, rtol=0.12, rounds=2
    )
    harness.print_comparison(["999 pairs draws", "100,000 × 10"], result)


if __name__ == "__main__":
    harness.print_header(["Errors", "Data", "hatmatrix, ms", "Fastest peer", "Peer, ms", "Ratio"])
    for case in (benchmark_cr1, benchmark_cr2, benchmark_hac, benchmark_pairs):
        case()
