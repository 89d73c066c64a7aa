"""Time absorbed fixed effects with CR1 errors against fereg, pyfixest and fixest.

Usage: python benchmarks/fixed_effects.py [--rows N ...] [--designs NAME ...] [--peers NAME ...]

fixest runs in the R that the environment variable RSCRIPT names, by default Rscript.
"""

import argparse
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import (
    Timed,
    compare_timings,
    format_milliseconds,
    print_header,
    print_row,
    run_older_peer,
    time_call,
)
lazy import pyfixest

import hatmatrix as hm

RSCRIPT = os.environ.get("RSCRIPT", "Rscript")
DESIGNS = ("random", "cyclic", "nearby", "one-1", "one-20")
FIXEST_SCRIPT = """
a <- commandArgs(TRUE); columns <- strsplit(a[2], ",")[[1]]
d <- as.data.frame(matrix(readBin(a[1], "double", file.size(a[1]) / 8), ncol = length(columns)))
names(d) <- columns
for (k in intersect(columns, c("worker", "firm", "year"))) d[[k]] <- as.integer(d[[k]])
fit <- function(d) fixest::feols(as.formula(a[3]), d, ~worker, nthreads = 0, notes = FALSE)
invisible(fit(d[d$worker < 1000, ]))
repeats <- if (nrow(d) <= 10000) 20 else 1
seconds <- system.time(for (k in seq_len(repeats)) se <- fixest::se(fit(d)))[["elapsed"]]
cat(sprintf("%.17g", c(seconds / repeats, se)))
"""


def make_panel(design: str, row_count: int, is_shuffled: bool) -> tuple[pd.DataFrame, str]:
    """Return workers observed for 10 years, with one firm for every 23, and the formula.

    Firms are assigned at random in every row, cyclically by row, or with 10% of the workers
    moving each year to one of the 20 nearest. "one-k" has one factor and k regressors.
    """
    rng, rows = np.random.default_rng(0), np.arange(row_count)
    worker_count, firm_count = row_count // 10, row_count // 230
    ids = {"worker": rows // 10, "firm": rows % firm_count, "year": rows % 10}
    if design == "random":
        ids["firm"] = rng.integers(firm_count, size=row_count)
    elif design == "nearby":
        steps = rng.integers(1, 11, (worker_count, 10)) * rng.choice([-1, 1], (worker_count, 10))
        steps *= rng.random(steps.shape) < 0.1
        steps[:, 0] = rng.integers(firm_count, size=worker_count)
        ids["firm"] = steps.cumsum(axis=1).ravel() % firm_count
    elif design != "cyclic":
        ids = {"worker": rows * min(worker_count, 100_000) // row_count}
    effects = sum(rng.normal(size=codes.max() + 1)[codes] for codes in ids.values())
    count = int(design.partition("-")[2] or 3)
    columns = {f"x{k}": rng.normal(size=row_count) + effects / 4 for k in range(count)}
    formula = f"y ~ {' + '.join(columns)} | {' + '.join(ids)}"
    columns |= {"y": sum(columns.values()) + effects + rng.normal(size=row_count), **ids}
    order = rng.permutation(row_count) if is_shuffled else slice(None)
    return pd.DataFrame({name: values[order] for name, values in columns.items()}), formula


def run_hatmatrix(table: pd.DataFrame, formula: str, cov: object) -> list[float]:
    return list(hm.ols(formula, table, cov=cov).se.values())


def run_fixest(table: pd.DataFrame, formula: str) -> Timed:
    with tempfile.TemporaryDirectory() as directory:
        table.to_numpy(float).T.tofile(path := Path(directory, "columns"))
        command = [RSCRIPT, "-e", FIXEST_SCRIPT, path, ",".join(table), formula]
        seconds, *se = map(float, subprocess.check_output(command).split())
    return Timed(seconds, se)


def run_pyfixest(table: pd.DataFrame, formula: str) -> np.ndarray:
    return pyfixest.feols(formula, table, {"CRV1": "worker"}).se().to_numpy()


def run_fereg(table: pd.DataFrame, formula: str) -> Timed:
    return run_older_peer("fereg", table, formula=formula, vcov={"CRV1": "worker"})


def has_fixest() -> bool:
    try:
        return not subprocess.run(
            [RSCRIPT, "-e", "library(fixest)"], capture_output=True
        ).returncode
    except FileNotFoundError:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 1_000_000, 10_000_000])
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=DESIGNS)
    parser.add_argument("--peers", nargs="+", default=["fereg", "pyfixest", "fixest"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if "fixest" in options.peers and not has_fixest():
        print(f"Skipping fixest, which {RSCRIPT} cannot load.")
        options.peers.remove("fixest")
    runners = {"fereg": run_fereg, "pyfixest": run_pyfixest, "fixest": run_fixest}
    print_header(
        ["Rows", "Design", "Order", "CR1, ms", "Fastest peer", "ms", "Ratio", "Default, ms"]
    )
    for row_count in options.rows:
        for design in options.designs:
            for order in ("sorted", "shuffled"):
                table, formula = make_panel(design, row_count, order == "shuffled")
                peers = {name: partial(runners[name], table, formula) for name in options.peers}
                cr1 = partial(run_hatmatrix, table, formula, hm.Cluster("worker", kind="CR1"))
                # The peers stop iterating early on the weakly connected designs.
                seconds, peer, peer_seconds = compare_timings(cr1, peers, 1e-4, options.rounds)
                run_default = partial(run_hatmatrix, table, formula, None)
                default = np.median([time_call(run_default).seconds for _ in range(options.rounds)])
                ours, theirs, by_default = map(
                    format_milliseconds, (seconds, peer_seconds, default)
                )
                ratio = f"{peer_seconds / seconds:.1f}×"
                print_row([f"{row_count:,}", design, order, ours, peer, theirs, ratio, by_default])


if __name__ == "__main__":
    main()
