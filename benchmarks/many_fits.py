"""Grouped, rolling and multiple-response fits on 1,000,000 rows, beside their peers.

`python benchmarks/many_fits.py groups` runs one job: groups, rolling, responses or scaling.
"""

import sys
from functools import partial
from importlib import import_module

import harness
import numpy as np
import polars as pl

import hatmatrix as hm

ROWS, WINDOW = 1_000_000, 250
NAMES = [f"x{k}" for k in range(5)]
FORMULA = f"y ~ {' + '.join(NAMES)}"


def import_peer(name):
    try:
        return import_module(name)
    except ImportError:
        print(f"Skipped {name}, which is not installed.", file=sys.stderr)
        return None


def make_data(row_count=ROWS, group_count=1):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5, row_count))
    columns = {"y": x.sum(axis=0) + rng.normal(size=row_count), "day": np.arange(row_count)}
    columns["g"] = rng.integers(group_count, size=row_count)
    return pl.DataFrame(columns | dict(zip(NAMES, x, strict=True)))


def fit_groups(data, cov=None):
    return hm.ols(FORMULA, data, by="g", cov=cov).to_frame()


def fit_windows(data, window=WINDOW):
    return hm.fit_rolling(FORMULA, data, window=window, time="day").get_coefficients()


def time_frames(label, run, data, peers):
    for library, frame in (("Polars", data), ("pandas", data.to_pandas())):
        result = harness.compare_timings(partial(run, frame), peers, None, rounds=3)
        harness.print_comparison([label, library], result)


def time_groups():
    if (pds := import_peer("polars_ds")) is None:
        return
    report = pds.lin_reg_report(*NAMES, target="y", add_bias=True).alias("report")
    for count in (10_000, 100):
        data = make_data(group_count=count)
        run_peer = partial(data.group_by("g").agg, report)
        expected = run_peer().sort("g").explode("report").unnest("report")
        actual = fit_groups(data, "classical")
        for ours, theirs in (("estimate", "beta"), ("se", "std_err")):
            # polars-ds puts the intercept last.
            values = np.roll(expected[theirs].to_numpy().reshape(count, -1), 1, axis=1)
            np.testing.assert_allclose(actual[ours], values.ravel(), atol=1e-9)
        time_frames(f"{count:,} groups", fit_groups, data, {"polars-ds": run_peer})


def time_rolling():
    data, peers = make_data(), {}
    if pds := import_peer("polars_ds"):
        fit = pds.rolling_lin_reg(*NAMES, target="y", window_size=WINDOW, add_bias=True)
        peers["polars-ds"] = partial(data.select, fit.struct.field("coeffs")), 0
    if pls := import_peer("polars_ols"):
        options = {"add_intercept": True, "mode": "coefficients"}
        settings = pls.RollingKwargs(window_size=WINDOW)
        fit = pls.compute_rolling_least_squares("y", *NAMES, rolling_kwargs=settings, **options)
        peers["polars-ols"] = partial(data.select, fit), 0
    if online := import_peer("polars_online"):
        options = {"ridge": 0.0, "half_life": np.inf, "solve_every": 0, "coef_every": 0}
        spec = online.spec.ewridge(
            "fit", targets=["y"], features=NAMES, window_size=WINDOW, **options
        )

        def run_online():
            fitted = online.ModelBank([spec]).fit_predict(data)
            return fitted.select(pl.col("fit").struct.field("coef"))

        peers["polars-online"] = run_online, 1
    expected = fit_windows(data).select(NAMES).row(-1)
    for name, (run_peer, first_slope) in peers.items():
        try:
            seconds, answer = harness.time_call(run_peer)
        except pl.exceptions.PolarsError as error:
            print(f"Skipped {name}, which fails: {str(error)[:200]}", file=sys.stderr)
            continue
        last = answer[-1, 0]
        values = list(last.values() if isinstance(last, dict) else last)
        np.testing.assert_allclose(values[first_slope:][:5], expected, rtol=1e-6)
        seconds = min(seconds, harness.time_call(run_peer).seconds)
        timed_peer = partial(harness.Timed, seconds, None)
        time_frames(f"Rolling, window {WINDOW}", fit_windows, data, {name: timed_peer})


def time_responses():
    rng = np.random.default_rng(0)
    regressors, responses = ([f"{letter}{k}" for k in range(20)] for letter in "xy")
    data = pl.DataFrame({name: rng.normal(size=ROWS) for name in regressors + responses})
    terms = " + ".join(regressors)

    def fit_together(frame):
        return hm.ols(f"cbind({', '.join(responses)}) ~ {terms}", frame).to_frame()

    def fit_in_loop():
        return pl.concat(hm.ols(f"{name} ~ {terms}", data).to_frame() for name in responses)

    np.testing.assert_allclose(fit_together(data)["se"], fit_in_loop()["se"], rtol=1e-8)
    time_frames("20 responses, 20 regressors", fit_together, data, {"our loop": fit_in_loop})


def time_scaling():
    def print_time(label, run, *arguments):
        seconds = min(harness.time_call(partial(run, *arguments)).seconds for _ in range(5))
        harness.print_row([label, "Polars", harness.format_milliseconds(seconds), "", "", ""])

    for row_count in (ROWS // 4, ROWS, 4 * ROWS):
        data = make_data(row_count, row_count // 100)
        print_time(f"{row_count:,} rows in groups of 100", fit_groups, data)
        for window in (25, 250, 25_000, None) if row_count == ROWS else (250,):
            print_time(f"{row_count:,} rows, window {window}", fit_windows, data, window)


if __name__ == "__main__":
    harness.print_header(["Job", "Frame", "hatmatrix (ms)", "Peer", "Peer (ms)", "Ratio"])
    for job in sys.argv[1:] or ["groups", "rolling", "responses", "scaling"]:
        globals()[f"time_{job}"]()
