"""Fits with lags or imputation, beside preparing the columns by hand for a peer."""

import harness
import numpy as np
import polars as pl
import statsmodels.api as sm
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

import hatmatrix as hm


def make_data(row_count):
    rng, index = np.random.default_rng(0), np.arange(row_count)
    columns = {name: rng.normal(size=row_count) for name in "yxz"}
    frame = pl.DataFrame({"id": index // 20, "t": index % 20, **columns})
    return frame.sample(fraction=0.95, shuffle=True, seed=0)


def time_lags(frame):
    def fit_joined():
        joined = frame
        for k in (1, 2):
            shifted = frame.select("id", pl.col("t") + k, pl.col("y").alias(f"y{k}"))
            joined = joined.join(shifted, on=["id", "t"])
        design = sm.add_constant(joined["y1", "y2", "x"].to_numpy())
        return sm.OLS(joined["y"].to_numpy(), design).fit(cov_type="HC1").bse

    return harness.compare_timings(
        lambda: [
            *hm.ols("y ~ lag(y, 1:2) + x", frame, time="t", panel="id", cov="HC1").se.values()
        ],
        {"Polars join + statsmodels": fit_joined},
        rounds=3,
    )


def time_imputation(frame):
    frame = frame.with_columns(pl.when(pl.col("t") % 7 != k).then(n) for k, n in enumerate("xz"))

    def fit_pipeline():
        pipeline = make_pipeline(SimpleImputer(add_indicator=True), LinearRegression())
        return pipeline.fit(frame["x", "z"].to_numpy(), frame["y"].to_numpy())[-1].coef_

    return harness.compare_timings(
        lambda: [*hm.ols("y ~ x + z", frame, missing="impute").coef.values()][1:],
        {"scikit-learn pipeline": fit_pipeline},
        rounds=3,
    )


if __name__ == "__main__":
    harness.print_header(["Task", "Rows", "hatmatrix, ms", "Peer", "Peer, ms", "Ratio"])
    for row_count in (10_000, 1_000_000):
        data = make_data(row_count)
        harness.print_comparison(["Two lags", f"{len(data):,}"], time_lags(data))
        harness.print_comparison(["Imputation", f"{len(data):,}"], time_imputation(data))
