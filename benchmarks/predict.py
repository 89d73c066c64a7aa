"""Time predictions with intervals against statsmodels and MAPIE."""

from functools import partial

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from harness import compare_timings, print_comparison, print_header
from mapie.regression import CrossConformalRegressor
from sklearn.linear_model import LinearRegression

import hatmatrix as hm


def simulate_table(n, k, seed):
    """Return a frame and its formula. The errors are heteroskedastic, as local intervals expect."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, k))
    frame = pd.DataFrame(x, columns=[f"x{j}" for j in range(k)])
    formula = "y ~ " + " + ".join(frame.columns)
    noise = np.exp(0.4 * x[:, 0] - 0.2 * x[:, 1]) * rng.normal(size=n)
    return frame.assign(y=x.sum(axis=1) + noise), formula


def build_design(frame):
    return sm.add_constant(frame.drop(columns="y").to_numpy())


def time_large_prediction():
    (train, formula), (new, _) = simulate_table(100_000, 20, 0), simulate_table(1_000_000, 20, 1)
    fit = hm.ols(formula, train)
    by_formula = smf.ols(formula, train).fit()
    by_matrix, matrix = sm.OLS(train["y"].to_numpy(), build_design(train)).fit(), build_design(new)
    peers = {
        "statsmodels, same frame": lambda: by_formula.get_prediction(new).conf_int(obs=True),
        "statsmodels, design matrix ready made": lambda: by_matrix.get_prediction(matrix).conf_int(
            obs=True
        ),
    }

    def run_hatmatrix(method):
        return fit.predict(new, interval="prediction", method=method)[["lower", "upper"]]

    # Local bounds differ from the classical by design, so only the latter are compared.
    for method, rtol in ("local", None), ("classical", 1e-6):
        for name, peer in peers.items():
            result = compare_timings(partial(run_hatmatrix, method), {name: peer}, rtol, rounds=3)
            print_comparison([f"Predict 1,000,000 × 20, {method} intervals and flags"], result)


def time_fit_and_intervals():
    (train, formula), (new, _) = simulate_table(20_000, 10, 0), simulate_table(2_000, 10, 1)
    x, y, new_x = build_design(train)[:, 1:], train["y"].to_numpy(), build_design(new)[:, 1:]

    def check_coverage(prediction, lower, upper):
        assert 0.87 < np.mean((lower <= new["y"].values) & (new["y"].values <= upper)) < 0.93
        return prediction

    def run_hatmatrix():
        result = hm.ols(formula, train).predict(new, interval="prediction", level=0.9)
        return check_coverage(
            *(result[name].to_numpy() for name in ("prediction", "lower", "upper"))
        )

    def run_peer():
        peer = CrossConformalRegressor(LinearRegression(), confidence_level=0.9, method="plus")
        prediction, bounds = peer.fit_conformalize(x, y).predict_interval(new_x)
        return check_coverage(prediction, bounds[:, 0, 0], bounds[:, 1, 0])

    # MAPIE predicts with the mean of its folds' fits, which is not quite the fit to all rows.
    np.testing.assert_allclose(run_hatmatrix(), run_peer(), atol=1e-3)
    result = compare_timings(run_hatmatrix, {"MAPIE CV+": run_peer}, None, rounds=3)
    print_comparison(["Fit 20,000 × 10, then intervals for 2,000 rows"], result)


def time_single_row():
    train, formula = simulate_table(20_000, 10, 0)
    fit, peer = hm.ols(formula, train), smf.ols(formula, train).fit()
    new = train.drop(columns="y").iloc[0].to_dict()
    frame = pd.DataFrame([new])
    peers = {
        "statsmodels, mapping": lambda: peer.predict(new),
        "statsmodels, frame": lambda: peer.predict(frame),
    }
    print_comparison(
        ["One row from a mapping"], compare_timings(lambda: fit.predict(new)["prediction"], peers)
    )
    result = compare_timings(lambda: fit.predict(new, interval="prediction")["prediction"], peers)
    print_comparison(["The same, with an interval (the peer gives none)"], result)


if __name__ == "__main__":
    print_header(["Task", "hatmatrix, ms", "Peer", "Peer, ms", "Ratio"])
    time_large_prediction()
    time_fit_and_intervals()
    time_single_row()
