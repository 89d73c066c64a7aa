"""The penalty on a factor's levels, against one-hot ridge regression."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from public import table

import hatmatrix as hm


def simulate_levels(n=120, seed=0):
    rng = np.random.default_rng(seed)
    g, h = rng.choice(5, n, p=[0.04, 0.16, 0.2, 0.3, 0.3]), rng.integers(3, size=n)
    x, w = rng.normal(5, 2, n), rng.uniform(1, 4, n)
    y = np.sin(x) + 0.5 * g + (g == h) + 0.2 * x * (h == 1) + rng.normal(size=n)
    return pd.DataFrame({"g": g, "h": h, "x": x, "w": w, "y": y})


def predict_values(fit, new):
    return fit.predict(new)["prediction"].to_numpy()


def fit_one_hot_ridge(data, numeric_penalty, factor_penalty):
    w = (data.w / data.w.mean()).to_numpy()
    x = data.x - np.average(data.x, weights=w)
    dummies = [pd.get_dummies(data[name]) for name in "gh"]
    z = np.column_stack([w**0, x / np.average(x**2, weights=w) ** 0.5, *dummies]).astype(float)
    penalty = np.diag([0, numeric_penalty, *[factor_penalty] * (z.shape[1] - 2)])
    return z @ np.linalg.solve(z.T * w @ z + penalty, z.T * w)


@pytest.mark.parametrize(
    ("smoother", "penalties"),
    [(hm.Ridge(7), (7, 7)), (hm.Ridge(2, 30), (2, 30)), (hm.Spline(2, 30), (0, 30))],
)
def test_fixed_penalties_equal_one_hot_ridge(smoother, penalties, engine):
    data = simulate_levels()
    fit = hm.smooth("y ~ x + C(g) + C(h)", data, smoother, weights="w")
    expected = fit_one_hot_ridge(data, *penalties)
    np.testing.assert_allclose(fit.prediction_weights(data), expected, atol=1e-8)


@pytest.mark.parametrize("smoother", [hm.Ridge(0), hm.Spline(2, factor_alpha=0)])
@pytest.mark.parametrize("terms", ["x + C(g) * C(h)", "0 + C(g) + x:C(h)"])
def test_zero_penalty_is_least_squares(smoother, terms):
    data = simulate_levels()
    actual, expected = hm.smooth(f"y ~ {terms}", data, smoother), hm.ols(f"y ~ {terms}", data)
    np.testing.assert_allclose(predict_values(actual, data), predict_values(expected, data))


@settings(max_examples=30)
@given(
    st.sampled_from(["x + G + H", "x + G * H", "x * G + H", "G / H", "G:H", "0 + G + H", "x:G"]),
    st.sampled_from(["Ridge", "Spline"]),
    st.sampled_from(["ref = 1", "ref = 2", "Sum"]),
    st.integers(0, 5),
)
def test_fit_is_invariant_to_coding(terms, name, option, seed):
    data = simulate_levels(seed=seed)
    first, second = (
        hm.smooth("y ~ " + terms.replace("G", f"C(g{o})").replace("H", f"C(h{o})"), data, name)
        for o in ("", f", {option}")
    )
    np.testing.assert_allclose(predict_values(first, data), predict_values(second, data), atol=1e-6)


@pytest.mark.parametrize("name", ["Ridge", "Spline"])
def test_rare_levels_borrow_strength(name):
    rng = np.random.default_rng(0)
    effects, g = rng.normal(100, 0.5, 150), np.repeat(np.arange(150), [1, 2, 9] * 50)
    data = {"g": g, "x": rng.normal(size=600), "y": effects[g] + rng.normal(size=600)}
    new = {"g": np.arange(150), "x": np.zeros(150)}
    shrunk, unshrunk = (
        np.std(predict_values(hm.smooth("y ~ x + C(g)", data, method), new) - effects)
        for method in (name, "Linear")
    )
    assert shrunk < 0.6 * unshrunk


def test_spline_gives_each_large_factor_its_own_penalty():
    rng = np.random.default_rng(0)
    g, h = rng.integers(40, size=(2, 800))
    data = {"g": g, "h": h, "y": rng.normal(size=40)[g] + rng.normal(size=800)}
    penalties = hm.smooth("y ~ C(g) + C(h)", data, "spline").smoother.factor_alpha
    # The true ratios of error variance to level variance are 1 and infinity.
    assert 0.5 < penalties["g"] < 2 < 20 < penalties["h"]


def test_tuned_ridge_is_near_best_pair_of_penalties():
    data = simulate_levels()

    def compute_loo_rmse(hat):
        return (
            np.average(((data.y - hat @ data.y) / (1 - hat.diagonal())) ** 2, weights=data.w) ** 0.5
        )

    grid = itertools.product(np.logspace(-1, 4, 16), repeat=2)
    best = min(compute_loo_rmse(fit_one_hot_ridge(data, *pair)) for pair in grid)
    fit = hm.smooth("y ~ x + C(g) + C(h)", data, "ridge", weights="w")
    assert compute_loo_rmse(fit.prediction_weights(data)) < 1.005 * best


@pytest.mark.filterwarnings("ignore::hatmatrix.HatmatrixWarning")
def test_ames_rmse_is_within_two_percent_of_one_hot_ridge_cv():
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import RidgeCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    data = table("openintro", "ames").drop(columns=["Order", "PID"])
    y, is_test = np.log(data.price), np.arange(len(data)) % 3 == 0
    numeric = data.select_dtypes("number").columns.drop("price")
    encoder = make_column_transformer(
        (make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()), numeric),
        (
            OneHotEncoder(handle_unknown="ignore", sparse_output=False),
            data.columns.drop([*numeric, "price"]),
        ),
    )
    peer = make_pipeline(encoder, RidgeCV(np.logspace(-2, 4, 25))).fit(data[~is_test], y[~is_test])
    limit = 1.02 * np.sqrt(np.mean((y[is_test] - peer.predict(data[is_test])) ** 2))
    for name in ("Ridge", "Spline"):
        fit = hm.smooth("log(price) ~ .", data[~is_test], name, missing="impute")
        actual = fit.predict(data[is_test], unseen="average")["prediction"].to_numpy()
        assert np.sqrt(np.mean((y[is_test].to_numpy() - actual) ** 2)) < limit


@pytest.mark.parametrize(
    ("make_smoother", "message"),
    [
        (lambda: hm.Ridge(factor_alpha=-1), "factor_alpha must be zero or more"),
        (lambda: hm.Spline(factor_alpha={"g": "high"}), "factor_alpha must be zero or more"),
        (lambda: hm.Spline(factor_alpha={"x": 1}), "'x' is no penalized factor"),
    ],
)
def test_invalid_factor_alpha_is_rejected(make_smoother, message, table_b):
    with pytest.raises(hm.OptionError, match=message):
        hm.smooth("y ~ x + g", table_b, make_smoother())
