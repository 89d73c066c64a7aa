"""Ridge and Spline against their definitions, scikit-learn, SciPy and mgcv."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from public import table
from scipy.interpolate import make_smoothing_spline
from scipy.optimize import brentq

import hatmatrix as hm

MGCV = json.loads((Path(__file__).parents[1] / "oracle" / "smoothers.json").read_text())


def predict_values(fit, new):
    return fit.predict(new)["prediction"].to_numpy()


def simulate_linear_data(n, p, seed=0):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(n, p)) + rng.normal(size=(n, 1))) * rng.lognormal(0, 3, p)
    y = (x / x.std(axis=0)) @ rng.normal(0, p**-0.5, p) + rng.normal(size=n)
    return {"X": x + 5 * x.std(axis=0), "y": y, "w": rng.uniform(1, 9, n)}


def compute_ridge_loo_residuals(data, alpha):
    """Leave-one-out errors by the definition, with the scales of all the rows."""
    x, y, w = data["X"], data["y"], data["w"] / data["w"].mean()
    x = x - np.average(x, 0, w)
    z = np.column_stack([np.ones(len(y)), x / np.average(x**2, 0, w) ** 0.5])
    penalty, errors = alpha * np.diag(np.arange(z.shape[1]) > 0), []
    for i in range(len(y)):
        others = w * (np.arange(len(y)) != i)
        slopes = np.linalg.solve((z.T * others) @ z + penalty, (z.T * others) @ y)
        errors.append(y[i] - z[i] @ slopes)
    return np.array(errors)


@pytest.mark.parametrize(("n", "p"), [(120, 4), (20, 70), (21, 20)])
def test_ridge_matches_sklearn_on_standardized_columns(n, p, engine):
    from sklearn.linear_model import Ridge
    from sklearn.preprocessing import StandardScaler

    data, new = simulate_linear_data(n, p), simulate_linear_data(n, p)["X"][:9] * 1.1
    w = data["w"] / data["w"].mean()
    scaler = StandardScaler().fit(data["X"], sample_weight=w)
    peer = Ridge(3.0).fit(scaler.transform(data["X"]), data["y"], w)
    fit = hm.smooth("y ~ X", data, hm.Ridge(3), weights="w")
    np.testing.assert_allclose(predict_values(fit, {"X": new}), peer.predict(scaler.transform(new)))
    np.testing.assert_allclose(
        fit.observations()["loo_residual"], compute_ridge_loo_residuals(data, 3), 1e-7
    )


@pytest.mark.parametrize(("n", "p"), [(60, 20), (25, 60), (700, 2)])
def test_tuned_ridge_minimizes_loo_rmse(n, p):
    data = simulate_linear_data(n, p)
    errors = [
        hm.smooth("y ~ X", data, hm.Ridge(alpha), weights="w").cv_rmse
        for alpha in np.logspace(-2, 5, 30)
    ]
    tuned = hm.smooth("y ~ X", data, hm.Ridge(), weights="w").smoother
    assert hm.smooth("y ~ X", data, tuned, weights="w").cv_rmse < 1.001 * min(errors)


@pytest.mark.parametrize("formula", ["y ~ x + g", "y ~ 0 + x", "y ~ x + I(2 * x)"])
def test_ridge_without_a_penalty_is_least_squares(formula, table_b):
    fit, line = hm.smooth(formula, table_b, hm.Ridge(0)), hm.ols(formula, table_b)
    np.testing.assert_allclose(predict_values(fit, table_b), predict_values(line, table_b))
    assert (fit.cv_rmse, fit.effective_df) == pytest.approx((line.cv_rmse, line.effective_df))


def test_spline_matches_scipy_smoothing_spline_and_loo_refits(engine):
    rng = np.random.default_rng(0)
    x, w = np.arange(30.0), rng.uniform(1, 3, 30)
    y = np.sin(x / 3) + 0.3 * rng.normal(size=30)
    fit = hm.smooth("y ~ x", {"x": x, "y": y, "w": w}, hm.Spline(df=6.5), weights="w")

    def compute_trace(lam):
        return sum(make_smoothing_spline(x, e, w, lam)(x) @ e for e in np.eye(30))

    lam = brentq(lambda lam: compute_trace(lam) - 6.5, 1, 1e4)
    peer = make_smoothing_spline(x, y, w, lam)

    assert fit.effective_df == pytest.approx(6.5)
    new = np.linspace(-20, 50, 99)
    edge = new.clip(x[0], x[-1])
    np.testing.assert_allclose(
        predict_values(fit, {"x": new}), peer(edge) + (new - edge) * peer(edge, 1)
    )
    refits = [
        make_smoothing_spline(*(np.delete(v, i) for v in (x, y, w)), lam)(x[i])
        for i in range(1, 29)
    ]
    np.testing.assert_allclose(fit.observations()["loo_residual"][1:29], y[1:29] - refits, 1e-6)


@pytest.mark.parametrize("case", MGCV, ids=lambda case: case["name"])
def test_spline_predicts_within_two_percent_of_mgcv(case):
    data = table(case["package"], case["name"])[case["columns"]].dropna()
    response = case["formula"].partition(" ~")[0]
    y = data[case["columns"][0]].to_numpy()
    y = np.log(y) if response.startswith("log(") else y
    errors = []
    for step in case["steps"]:
        fold = np.arange(len(data)) * step % 10007 % 5
        for k in range(5):
            fit = hm.smooth(case["formula"], data[fold != k], hm.Spline())
            errors.extend(y[fold == k] - predict_values(fit, data[fold == k]))
    assert np.sqrt(np.mean(np.square(errors))) < 1.02 * min(case["gcv"], case["reml"])


def test_each_curve_gets_its_own_penalty():
    rng = np.random.default_rng(0)
    a, b, c = rng.uniform(size=(3, 3_000))
    mean = np.sin(35 * a) + 3 * (b - 0.5) ** 2 + c
    data = {"a": a, "b": b, "c": c, "y": mean + 0.5 * rng.normal(size=3_000)}
    fit = hm.smooth("y ~ a + b + c", data, hm.Spline())
    df = fit.smoother.df
    assert df["c"] < df["b"] < 10 < 25 < df["a"]
    assert np.std(predict_values(fit, data) - mean) < 0.07
    held = hm.smooth("y ~ a + b + c", data, hm.Spline(df={"b": 2})).smoother.df
    assert (held["b"], held["a"] > 25) == (pytest.approx(2), True)


def test_two_df_equals_ols_and_factors_enter_linearly(engine):
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=400), rng.integers(0, 12, 400)
    data = {"x": x, "g": g, "y": x**2 + np.sin(g) + rng.normal(size=400)}
    fit, line = hm.smooth("y ~ x * C(g)", data, hm.Spline(2)), hm.ols("y ~ x * C(g)", data)
    np.testing.assert_allclose(predict_values(fit, data), predict_values(line, data), atol=1e-8)
    assert fit.cv_rmse == pytest.approx(line.cv_rmse)
    curved = hm.smooth("y ~ x + C(g)", data, hm.Spline(factor_alpha=0))
    hat = curved.prediction_weights(data)
    np.testing.assert_allclose(curved.observations()["leverage"], hat.diagonal(), atol=1e-10)
    np.testing.assert_allclose(hat @ (g == 3), g == 3, atol=1e-9)


@pytest.mark.parametrize("outlier", [1e3, 1e6, 1e9])
def test_outlier_does_not_cause_oversmoothing(outlier):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 500)
    data = {"x": np.append(outlier, x), "y": np.append(0, np.sin(x) + 0.2 * rng.normal(size=500))}
    assert np.std(predict_values(hm.smooth("y ~ x", data, "spline"), {"x": x}) - np.sin(x)) < 0.06


def test_noiseless_data_is_interpolated():
    x = np.arange(30.0)
    line = hm.smooth("y ~ x", {"x": x, "y": 0.3 * x + 1}, hm.Spline())
    wave = hm.smooth("y ~ x", {"x": x, "y": np.sin(x / 2)}, hm.Spline())
    assert line.effective_df == pytest.approx(2, abs=1e-3)
    np.testing.assert_allclose(
        predict_values(wave, {"x": x[3:-3] + 0.5}), np.sin(x[3:-3] / 2 + 0.25), atol=2e-3
    )


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(3, 80), st.sampled_from([0, 1, 8]), st.floats(0, 3))
def test_spline_reproduces_linear_functions_for_any_design(seed, n, digits, skew):
    rng = np.random.default_rng(seed)
    x, z = (rng.lognormal(0, skew, (2, n)) + rng.normal(size=(2, n))).round(digits)
    data = {"x": x, "z": z, "y": np.sin(x) + rng.normal(size=n)}
    hat = hm.smooth("y ~ x + z", data, hm.Spline()).prediction_weights(data)
    lines = np.column_stack([np.ones(n), x / (np.ptp(x) + 1), z / (np.ptp(z) + 1)])
    np.testing.assert_allclose(hat @ lines, lines, atol=1e-6)
    assert np.abs(np.linalg.eigvalsh(hat) - 0.5).max() < 0.5 + 1e-6


@pytest.mark.parametrize("name", ["Ridge", "Spline"])
def test_memory_does_not_grow_with_the_rows(name, monkeypatch):
    monkeypatch.setenv("HATMATRIX_THREADS", "1")
    x, y = np.random.default_rng(0).normal(size=(2, 1_500_000))
    hm.smooth("y ~ x", {"x": x[:99_000], "y": y[:99_000]}, name)
    tracemalloc.start()
    hm.smooth("y ~ x", {"x": x, "y": y}, name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 1.5


@pytest.mark.parametrize(
    ("smoother", "message"),
    [
        (lambda: hm.Ridge(-1), "zero or more"),
        (lambda: hm.Ridge(np.nan), "zero or more"),
        (lambda: hm.Spline(1), "from 2"),
        (lambda: hm.Spline({"xx": 4}), "Did you mean 'x'"),
        (lambda: "splin", "Did you mean 'Spline'"),
        (lambda: None, "such as hm.Spline"),
    ],
)
def test_invalid_settings_are_rejected(smoother, message, table_b):
    with pytest.raises(hm.OptionError, match=message):
        hm.smooth("y ~ x", table_b, smoother())


@pytest.mark.parametrize("name", ["Ridge", "Spline"])
@pytest.mark.parametrize("unit", [1e200, 1e-200])
def test_values_whose_squares_overflow_are_rejected(name, unit, table_b):
    with pytest.raises(hm.DataError, match=r"'x'.* Change their units"):
        hm.smooth("y ~ x", {**table_b, "x": np.array(table_b["x"]) * unit}, name)


@pytest.mark.parametrize("row_count", [12, 40, 600])
@pytest.mark.parametrize("name", ["Constant", "Ridge", "Spline", "Tree", "Network"])
def test_model_file_lists_only_extremes_of_data(name, row_count, tmp_path):
    x, y = np.random.default_rng(0).lognormal(size=(2, row_count))
    hm.smooth("y ~ x", {"x": x, "y": y}, name).save(tmp_path / "fit.json")
    stored = []
    json.loads((tmp_path / "fit.json").read_text(), parse_float=lambda s: stored.append(float(s)))
    interior = np.append(np.sort(x)[1:-1], np.sort(y)[1:-1])
    assert not np.isin(interior.round(10), np.round(stored, 10)).any()


@pytest.mark.parametrize("intercept", [0, 1])
def test_ridge_coefficients_reproduce_predictions(intercept, engine):
    rng = np.random.default_rng(0)
    g, x = np.arange(300) % 12, rng.normal(50, 9, 300)
    data = {"g": g, "x": x, "y": x + g + rng.normal(size=300)}
    fit = hm.smooth(f"y ~ {intercept} + C(g) + x", data, hm.Ridge(30))
    by_level = np.array([fit.coef.get(f"g[{level}]", 0) for level in g])
    expected = fit.coef.get("Intercept", 0) + by_level + fit.coef["x"] * x
    np.testing.assert_allclose(fit.predict(data)["prediction"], expected)
