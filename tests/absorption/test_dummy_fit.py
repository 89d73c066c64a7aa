"""An absorbed fit equals the fit with a dummy for every level."""

import numpy as np
import polars as pl
import pytest
from absorption.panels import DUMMIES, get_slope_table, make_panel
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import hatmatrix as hm

DATA = make_panel()
COVARIANCES = [
    "classical",
    *(f"HC{k}" for k in range(4)),
    *(hm.Cluster(c, kind=k) for c in ("worker", "state", "group") for k in ("CR2", "CR3")),
    hm.HAC("year", lags=2),
]
WEIGHTINGS = [{}, {"weights": "w", "counts": "count"}]


def fit_both(absorbed, data=DATA, **options):
    return (
        hm.ols(f"y ~ x + z | {absorbed}", data, **options),
        hm.ols(f"y ~ x + z + {DUMMIES[absorbed]}", data, **options),
    )


@pytest.mark.parametrize("weighting", WEIGHTINGS, ids=["plain", "weighted"])
@pytest.mark.parametrize("absorbed", DUMMIES)
def test_coefficients_errors_and_df_equal_the_dummy_fit(absorbed, weighting):
    fit, oracle = fit_both(absorbed, cov="classical", **weighting)
    for cov in COVARIANCES:
        expected = get_slope_table(oracle.inference(cov))
        assert_allclose(get_slope_table(fit.inference(cov)), expected, 1e-8, err_msg=str(cov))
    for name in ("n", "sigma", "r2", "loglik", "effective_df", "cv_rmse", "constant_cv_rmse"):
        assert getattr(fit, name) == pytest.approx(getattr(oracle, name), 1e-9), name


@pytest.mark.parametrize("cov", ["HC2", "HC3", hm.Cluster("worker"), hm.Cluster("group")], ids=str)
def test_joint_tests_equal_the_dummy_fit(cov):
    fits = fit_both("worker + firm + year", cov=cov, weights="w")
    actual, expected = (fit.inference().test("x = 1, z = -0.5") for fit in fits)
    assert (actual.statistic, actual.df_denom) == pytest.approx(
        (expected.statistic, expected.df_denom)
    )


@pytest.mark.parametrize("weighting", WEIGHTINGS, ids=["plain", "weighted"])
@pytest.mark.parametrize("absorbed", ["worker", "worker + firm + year", "firm[v, year] + state"])
def test_rows_and_predictions_equal_the_dummy_fit(absorbed, weighting):
    fit, oracle = fit_both(absorbed, cov="classical", **weighting)
    new = DATA[::29].with_columns(pl.col("x") + 1, pl.col("firm").reverse())
    assert_allclose(fit.observations().to_numpy(), oracle.observations().to_numpy(), 1e-7, 1e-10)
    assert_allclose(fit.prediction_weights(new), oracle.prediction_weights(new), atol=1e-10)
    assert_allclose(fit.influence()["dfbetas[x]"], oracle.influence()["dfbetas[x]"], atol=1e-10)
    for interval in ("mean", "prediction"):
        actual, expected = (
            each.predict(new, interval=interval, method="classical").drop("flag").to_numpy()
            for each in (fit, oracle)
        )
        assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize(
    "cov",
    ["classical", "HC1", "HC3", hm.Cluster("group"), hm.Cluster("group", kind="CR1")],
    ids=str,
)
def test_robust_mean_intervals_equal_the_dummy_fit(cov):
    fit, oracle = fit_both("worker + year", cov=cov, weights="w")
    actual = fit.predict({"x": [1], "z": [2], "worker": [3], "year": [2002]}, interval="mean")
    mean = oracle.estimate_contrast("Intercept + x + 2 * z + `worker[3]` + `year[2002]`")
    assert_allclose(actual["upper"], mean.to_frame()["upper"], atol=1e-7)


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.lists(st.integers(1, 25), min_size=1, max_size=4))
def test_any_factors_give_the_projection_of_numpy(seed, level_counts):
    """Sparse random designs have singletons, components and redundancies of every kind."""
    rng, n = np.random.default_rng(seed), 130
    codes = {f"f{k}": rng.integers(count, size=n) * 10**k for k, count in enumerate(level_counts)}
    x, y = rng.normal(size=(2, n))
    dummies = [(each[:, None] == np.unique(each)) * 1.0 for each in codes.values()]
    design = np.column_stack([x, *dummies])
    coefficients, _, rank, _ = np.linalg.lstsq(design, y, rcond=1e-10)

    fit = hm.ols(f"y ~ x | {' + '.join(codes)}", {"x": x, "y": y, **codes}, cov="classical")

    assert fit.coef["x"] == pytest.approx(coefficients[0], abs=1e-9)
    assert fit.n + fit.singletons == n
    assert fit.n - fit.effective_df == n - rank
    rows = fit.observations()
    assert_allclose(rows["fitted"], (design @ coefficients)[rows["row"].to_numpy()], atol=1e-8)
