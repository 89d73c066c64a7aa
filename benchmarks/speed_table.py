"""Store the rows of wide.py as CSV, and print the summary table of docs/speed-table.md."""

import csv
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import harness

_SUMMARY_JOBS = (
    "ols, 8 correlated columns",
    "ols, those with text factors and weights",
    "ols, log and poly",
    "ols, ill-conditioned",
    "gls, AR(1) noise",
    "CR1, a cluster to 10 rows",
    "CR3, up to 50 clusters",
    "Two-way clusters",
    "HAC, 12 lags",
    "Pairs bootstrap, 199 draws",
    "Wild cluster bootstrap, 199 draws",
    "anova",
    "influence",
    "Fit and check",
    "Fit, save and load",
    "predict, 8 columns",
    "predict, prediction intervals",
    "Fit and explain 20 rows",
    "Ridge",
    "Spline, five and a factor",
    "Kernel, one regressor",
    "Tree",
    "Forest",
    "Network",
    "compare",
)


def append_row(path: Path, cells: Sequence[str]) -> None:
    """Append Markdown cells to a CSV file, without emphasis or thousands separators."""
    with path.open("a", encoding="utf-8", newline="") as file:
        row = [re.sub(r"\*\*|(?<=\d),(?=\d)", "", cell) for cell in cells]
        csv.writer(file, lineterminator="\n").writerow(row)


def print_summary(path: Path) -> None:
    """Print one row for each of `_SUMMARY_JOBS`, which the file must hold at 1,000,000 rows."""
    with path.open(encoding="utf-8", newline="") as file:
        records = {(row["Job"], int(row["Rows"])): row for row in csv.DictReader(file)}
    header = ["Job", "100 rows", "10,000", "1,000,000", "CSV", "Command", "Our ms", "Fastest peer"]
    harness.print_row(header)
    harness.print_row(["---"] * len(header))
    for job in _SUMMARY_JOBS:
        largest = records[job, 1_000_000]
        ratios = [records.get((job, rows), {}).get("Polars") for rows in (100, 10_000, 1_000_000)]
        ratios += [largest["CSV"], largest["command"]]
        cells = [f"**{ratio}**" if ratio and float(ratio) < 1 else ratio or "" for ratio in ratios]
        harness.print_row([job, *cells, f"{float(largest['Our ms']):,g}", largest["Fastest peer"]])


if __name__ == "__main__":
    print_summary(Path(sys.argv[1]))
