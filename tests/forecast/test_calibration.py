"""Rolling origins against refits, coverage by simulation, and the forward RMSE."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import hatmatrix as hm
from hatmatrix.prediction.forecast import calibration, series
from hatmatrix.prediction.forecast.calibration import RollingOrigins


def simulate_panel(period_count, unit_count=1, rho=0.7, seed=0):
    rng, shape = np.random.default_rng(seed), (unit_count, period_count)
    unit, t = np.indices(shape)
    x = rng.normal(size=shape)
    y = 0.02 * t + x + lfilter([1], [1, -rho], rng.normal(size=shape))
    return {"unit": unit.ravel(), "t": t.ravel(), "x": x.ravel(), "y": y.ravel()}


def split_rows(data, origin):
    is_past = data["t"] <= origin
    return ({k: v[rows] for k, v in data.items()} for rows in (is_past, ~is_past))


def compute_scores(fit, steps):
    forecaster = fit.predictor.forecaster
    rolling = RollingOrigins(fit.operator, forecaster.estimator, forecaster.series, 13)
    return rolling.origins, rolling.compute_scores(steps, forecaster.feedback, False)


@pytest.mark.parametrize("formula", ["y ~ poly(t, 2) + center(x)", "y ~ x + lag(y, 1) + I(t > 70)"])
def test_cumulative_sums_equal_refits(formula, monkeypatch):
    monkeypatch.setattr(calibration, "_CUMULATIVE_ORIGINS", 12)
    fit = hm.ols(formula, simulate_panel(100, 2), time="t", panel="unit")
    actual = compute_scores(fit, 5)[1]
    monkeypatch.setattr(calibration, "has_fixed_column_space", lambda _: False)
    assert_allclose(actual, compute_scores(fit, 5)[1], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("formula", "smoother"),
    [
        ("y ~ t + x", "linear"),
        ("y ~ ns(t, 3) + I(scale(x)^2)", "linear"),
        ("y ~ t + z", "linear"),
        ("y ~ t + x", "spline"),
        ("y ~ t + x", "knn"),
    ],
)
def test_later_rows_do_not_change_an_origin(formula, smoother):
    data = simulate_panel(90)
    data["z"] = np.where(data["t"] % 7, data["x"], np.nan)
    is_late = data["t"] > 70
    edited = data | {name: np.where(is_late, 9 * data[name] + 40, data[name]) for name in "xyz"}
    (origins, before), (_, after) = (
        compute_scores(hm.smooth(formula, rows, smoother, time="t", missing="impute"), 3)
        for rows in (data, edited)
    )
    is_early = origins + 3 <= 70
    assert np.isfinite(before[..., is_early]).all()
    assert_allclose(after[..., is_early], before[..., is_early], rtol=1e-6, atol=1e-7)
    assert not np.allclose(after, before, equal_nan=True)


def compute_coverage(forecast, observed):
    return np.mean(
        (forecast["lower"].to_numpy() <= observed) & (observed <= forecast["upper"].to_numpy())
    )


@pytest.mark.parametrize(
    ("formula", "rho"), [("y ~ t + x", 0), ("y ~ t + x", 1), ("y ~ t + x + lag(y, 1)", 0.8)]
)
def test_coverage_of_one_series(formula, rho):
    coverages = []
    for seed in range(50):
        train, test = split_rows(simulate_panel(132, rho=rho, seed=seed), 119)
        fit = hm.ols(formula, train, time="t", cov="classical")
        coverages.append(compute_coverage(fit.forecast(test, level=0.9), test["y"]))
    assert 0.85 < np.mean(coverages) < 0.97


@pytest.mark.parametrize(
    "smoother",
    [
        *("constant", "ridge", "spline", "knn", "kernel"),
        *(hm.KernelRidge(), hm.Tree(), hm.Forest(trees=20), hm.Boosting(trees=30), hm.Network()),
    ],
    ids=str,
)
def test_coverage_of_each_smoother(smoother):
    data = simulate_panel(20, 30)
    train, test = split_rows(data, 15)
    fit = hm.smooth("y ~ x", train, smoother, time="t", panel="unit")
    assert 0.82 < compute_coverage(fit.forecast(test, level=0.9), test["y"]) < 0.98


def test_units_of_different_scale_are_each_covered():
    data = simulate_panel(44, 150)
    data["y"] = (data["y"] - data["x"] - 0.02 * data["t"]) * np.where(data["unit"] % 2, 100, 1)
    train, test = split_rows(data, 39)
    forecast = hm.ols("y ~ 1 | unit", train, time="t", panel="unit").forecast(test, level=0.9)
    for rows in (test["unit"] % 2 == 0, test["unit"] % 2 == 1):
        assert 0.86 < compute_coverage(forecast.filter(rows), test["y"][rows]) < 0.95


@pytest.mark.parametrize("is_regular", [True, False])
def test_repeated_times_keep_intervals_that_follow_the_regressors(is_regular, monkeypatch):
    monkeypatch.setattr(series, "_MAX_ROWS", 10_000)
    rng, size = np.random.default_rng(0), 30_000
    days, x = rng.uniform(0, 100, size), rng.uniform(0.2, 2, size)
    date = pd.Timestamp("2020") + pd.to_timedelta(days // 1 if is_regular else days, "D")
    data = pd.DataFrame({"date": date, "x": x, "y": 0.01 * days + x * rng.normal(size=size)})
    test = data[days >= 85]
    forecast = hm.ols("y ~ date + x", data[days < 85]).predict(
        test, interval="prediction", level=0.9
    )
    for rows in (test["x"] < 0.6, test["x"] > 1.6):
        assert 0.86 < compute_coverage(forecast[rows], test["y"][rows]) < 0.95


def test_cv_rmse_is_the_forward_error_of_refits():
    data = simulate_panel(90)
    fit = hm.ols("y ~ ns(t, 3) + x", data, time="t")
    errors = []
    for origin in range(29, 89, 12):
        train, test = split_rows(data, origin)
        errors += [
            *(test["y"] - hm.ols(fit.formula, train).predict(test)["prediction"].to_numpy())[:12]
        ]
    assert fit.cv_rmse == pytest.approx(np.sqrt(np.mean(np.square(errors))))
    assert "forward RMSE" in " ".join(str(fit).split())
    assert "forward RMSE" in " ".join(str(hm.smooth("y ~ x", data, "ridge", time="t")).split())


def test_check_and_report_use_forward_error(tmp_path):
    data = simulate_panel(30, 12)
    data["y"] += data["x"] ** 2
    fit = hm.ols("y ~ x + lag(y, 1)", data, time="t", panel="unit")
    check = fit.check()
    assert check.suggestion.before == pytest.approx(fit.cv_rmse)
    assert "forward" in str(check)
    hm.report(fit, tmp_path / "report.html", smoothers=["linear", "ridge"])
    assert "tested forward" in (tmp_path / "report.html").read_text()
