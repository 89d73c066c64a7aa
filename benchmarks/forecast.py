"""A fit and a calibrated 24-step forecast, against statsmodels' SARIMAX; then how time scales.

Usage: python benchmarks/forecast.py
"""

import warnings
from functools import partial
from importlib.util import find_spec

import numpy as np
import pandas as pd
from harness import (
    compare_timings,
    format_milliseconds,
    print_comparison,
    print_header,
    print_row,
    time_call,
)
from scipy.signal import lfilter

import hatmatrix as hm

STEPS = 24
# Our formula, the same regressors for SARIMAX, and the AR coefficients of the errors.
CASES = [
    ("y ~ t + x", "t + x", [0.7]),
    ("y ~ t + x + C(month)", "t + x + C(month)", [0.7]),
    ("y ~ t + x + C(month)", "t + x + C(month)", [0.5, 0.3]),
    ("y ~ t + x + C(month) + lag(y, 1:2)", "t + x + C(month)", [0.5, 0.3]),
]


def make_data(period_count, coefficients, unit_count=1):
    rng = np.random.default_rng(0)
    t = np.tile(np.arange(period_count + STEPS), unit_count)
    x, shocks = rng.normal(size=(2, unit_count, period_count + STEPS))
    errors = lfilter([1], [1, *-np.array(coefficients)], shocks).ravel()
    y = 0.01 * t + x.ravel() + np.sin(t * np.pi / 6) + errors
    unit = np.arange(unit_count).repeat(period_count + STEPS)
    data = pd.DataFrame({"t": t, "month": t % 12, "x": x.ravel(), "y": y, "unit": unit})
    return data[t < period_count], data[t >= period_count]


def run_hatmatrix(formula, train, future, **options):
    return hm.ols(formula, train, time="t", **options).forecast(future)["prediction"].to_numpy()


def run_sarimax(response, past, future, order):
    from statsmodels.tsa.statespace.sarimax import SARIMAX

    result = SARIMAX(response, past, order=(order, 0, 0)).fit(disp=False)
    forecast = result.get_forecast(STEPS, exog=future)
    forecast.conf_int()
    return forecast.predicted_mean


def compare_with_sarimax():
    from patsy import dmatrix

    print_header(["500 rows", "AR order", "hatmatrix, ms", "Peer", "Peer, ms", "Ratio"])
    for formula, terms, coefficients in CASES:
        train, future = make_data(500, coefficients)
        matrices = (np.asarray(dmatrix(terms, data)) for data in (train, future))
        ours = partial(run_hatmatrix, formula, train, future)
        peer = partial(run_sarimax, train["y"].to_numpy(), *matrices, len(coefficients))
        # The estimators differ, so the forecasts agree only to a fraction of the error's SD.
        assert np.sqrt(np.mean((ours() - peer()) ** 2)) < 0.5
        print_comparison(
            [f"`{formula}`", len(coefficients)],
            compare_timings(ours, {"SARIMAX": peer}, None, rounds=2),
        )


def measure_scaling():
    print()
    print_header(["Periods", "Units", "hatmatrix, ms"])
    sizes = [(5_000, 1), (50_000, 1), (500_000, 1), (50, 100), (50, 1_000), (50, 10_000)]
    for period_count, unit_count in sizes:
        data = make_data(period_count, [0.7], unit_count)
        job = partial(run_hatmatrix, "y ~ t + x", *data, panel="unit" if unit_count > 1 else None)
        seconds = min(time_call(job).seconds for _ in range(3))
        print_row([f"{period_count:,}", f"{unit_count:,}", format_milliseconds(seconds)])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if find_spec("statsmodels"):
        compare_with_sarimax()
    else:
        print("statsmodels is not installed, so the comparison is skipped.")
    measure_scaling()
