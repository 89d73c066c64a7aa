"""Time the default coefficient table from a frame, against the fastest peer with HC3.

Usage: python benchmarks/ols.py [WORD ...] runs the cases whose names hold any of the words.
"""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import harness
import numpy as np
import pandas as pd
import polars as pl
import polars_ds
import statsmodels.formula.api as smf

import hatmatrix as hm

# Name, rows, numeric columns, and variant.
CASES = [
    ("1,000 × 5", 1_000, 5, ""),
    ("10,000,000 × 5", 10_000_000, 5, ""),
    ("1,000,000 × 20", 1_000_000, 20, ""),
    ("200,000 × 200", 200_000, 200, ""),
    ("1,000,000 × 10, factors of 50 and 200 levels (text)", 1_000_000, 10, "text"),
    ("1,000,000 × 10, factors of 50 and 200 levels (integers)", 1_000_000, 10, "codes"),
    ("100 × 5", 100, 5, ""),
    ("10,000 × 20", 10_000, 20, ""),
    ("1,000,000 × 20, 2% of rows missing", 1_000_000, 20, "missing"),
    ("1,000,000 × 20, weights", 1_000_000, 20, "weights"),
    ("1,000,000 × 20, nearly collinear", 1_000_000, 20, "collinear"),
]

POLARS_SCRIPT = """
import sys, polars as pl, polars_ds
frame = pl.read_csv(sys.argv[1])
names = frame.drop("y").columns
report = polars_ds.lin_reg_report(*names, target="y", add_bias=True, std_err="hc3")
print(frame.select(report.alias("r")).unnest("r")["hc3_se"].to_list())
"""
SCRIPT = """
import sys, json, pandas, statsmodels.formula.api as smf
fit = smf.ols(sys.argv[2], pandas.read_csv(sys.argv[1])).fit(cov_type="HC3")
print(json.dumps(list(fit.bse)))
"""


def make_columns(rows: int, width: int, variant: str) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    columns = {f"x{k}": rng.normal(size=rows) for k in range(width)}
    if variant == "collinear":
        columns |= {f"x{k}": columns["x0"] + 1e-3 * columns[f"x{k}"] for k in range(1, 5)}
    y = sum(columns.values()) + rng.normal(size=rows) * (1 + np.abs(columns["x0"]))
    if variant in ("text", "codes"):
        for name, levels in (("a", 50), ("b", 200)):
            codes = rng.integers(levels, size=rows)
            y += rng.normal(size=levels)[codes]
            names = np.array([f"{name}{k}" for k in range(levels)])
            columns[name] = names[codes] if variant == "text" else codes
    if variant == "missing":
        for name in ("x1", "x7"):
            columns[name][rng.random(rows) < 0.01] = np.nan
    if variant == "weights":
        columns["w"] = rng.uniform(0.5, 2, rows)
    return {**columns, "y": y}


def make_contenders(frame, names: list[str], variant: str):
    """Each returns the HC3 standard errors of the numeric columns."""
    numeric = "y ~ " + " + ".join(names)
    factors = variant in ("text", "codes")
    formula = numeric + " + C(a) + C(b)" * factors
    weights = {"weights": "w"} if variant == "weights" else {}
    width = len(names)

    def as_polars():
        return pl.from_pandas(frame) if isinstance(frame, pd.DataFrame) else frame

    def as_pandas():
        return frame if isinstance(frame, pd.DataFrame) else frame.to_pandas()

    def ours():
        return hm.ols(formula, frame, **weights).inference().to_frame()["se"].to_numpy()[1:][:width]

    def run_fereg():
        options = {"formula": numeric + " | a + b" * factors, "vcov": "HC3", **weights}
        return harness.run_older_peer("fereg", frame, slice(-width, None), **options)

    def run_pyfixest():
        return harness.run_older_peer(
            "pyfixest", frame, slice(1, None), formula=numeric, vcov="HC3"
        )

    def run_polars_ds():
        report = polars_ds.lin_reg_report(
            *names,
            target="y",
            add_bias=True,
            std_err="hc3",
            null_policy="skip" if variant else "raise",
        )
        return as_polars().select(report.alias("r")).unnest("r")["hc3_se"].to_numpy()[:width]

    def run_polars_reg():
        converting, table = harness.time_call(as_polars)
        options = {"formula": numeric, "vcov": "HC3", **weights}
        fitting, errors = harness.run_older_peer("polars-reg", table, slice(width), **options)
        return harness.Timed(converting + fitting, errors)

    def run_statsmodels():
        model = (
            smf.wls(numeric, as_pandas(), weights=frame["w"].to_numpy())
            if weights
            else smf.ols(numeric, as_pandas())
        )
        return model.fit(cov_type="HC3").bse.to_numpy()[1:]

    peers = {"fereg": run_fereg}
    # The others have no HC3 with absorbed factors, and take many seconds on dummies.
    if not factors:
        peers |= {"polars-reg": run_polars_reg, "statsmodels": run_statsmodels}
        if not weights:
            peers |= {"polars-ds": run_polars_ds, "pyfixest": run_pyfixest}
    return ours, peers


def benchmark_commands() -> None:
    with tempfile.TemporaryDirectory() as directory:
        path, formula = str(Path(directory, "data.csv")), "y ~ x0 + x1 + x2 + x3 + x4"
        pl.DataFrame(make_columns(1_000, 5, "")).write_csv(path)

        def run(*command: str) -> bytes:
            return subprocess.run(command, capture_output=True, check=True).stdout

        ours = (str(Path(sys.executable).with_name("hatmatrix")), "fit", path, formula)
        theirs = (sys.executable, "-c", SCRIPT, path, formula)
        errors = [row["se"] for row in json.loads(run(*ours, "--json"))["coefficients"]]
        np.testing.assert_allclose(errors, json.loads(run(*theirs)), rtol=1e-9)
        # What is timed is the default output, which also runs the check of the mean.
        polars_script = (sys.executable, "-c", POLARS_SCRIPT, path)
        np.testing.assert_allclose(errors[1:], json.loads(run(*polars_script))[:-1], rtol=1e-6)
        peers = {
            "pandas + statsmodels": lambda: run(*theirs),
            "Polars + polars-ds": lambda: run(*polars_script),
        }
        result = harness.compare_timings(lambda: run(*ours), peers, rtol=None, rounds=9)
        harness.print_comparison(["the command, 1,000 × 5, whole process", "CSV"], result)


def main(words: list[str]) -> None:
    warnings.simplefilter("ignore")
    harness.print_header(["Input", "From", "hatmatrix (ms)", "Fastest peer", "Peer (ms)", "Ratio"])
    for label, rows, width, variant in CASES:
        if words and not any(word in label for word in words):
            continue
        columns = make_columns(rows, width, variant)
        frames = {
            "pandas": pd.DataFrame(columns),
            "Polars": pl.DataFrame(columns, nan_to_null=True),
        }
        for kind, frame in frames.items():
            ours, peers = make_contenders(frame, list(columns)[:width], variant)
            harness.print_comparison([label, kind], harness.compare_timings(ours, peers, rtol=1e-4))
    if not words or "command" in words:
        benchmark_commands()


if __name__ == "__main__":
    main(sys.argv[1:])
