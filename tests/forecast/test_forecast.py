"""Forecasts against closed forms, and the same result through every interface."""

import datetime
import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import hatmatrix as hm
from hatmatrix.cli import main

BOUNDS = ["prediction", "lower", "upper"]


def make_data(period_count=120, unit_count=1, steps=6, seed=0):
    """Return the training rows and the next `steps` periods, with AR(1) errors."""
    rng, shape = np.random.default_rng(seed), (unit_count, period_count + steps)
    t, x = np.indices(shape)[1], rng.normal(size=shape)
    errors = lfilter([1], [1, -0.8], rng.normal(size=shape))
    y = 50 + 0.1 * t + x + errors + rng.normal(size=(unit_count, 1))
    data = pd.DataFrame({"t": t.ravel(), "x": x.ravel(), "y": y.ravel()})
    data["unit"] = np.repeat([f"u{k:02}" for k in range(unit_count)], shape[1])
    data["date"] = pd.date_range("2000-01-01", periods=shape[1], freq="MS")[data["t"]]
    data["w"] = rng.uniform(0.5, 2, len(data))
    return data[data["t"] < period_count].copy(), data[data["t"] >= period_count].copy()


def test_gls_forecast_adds_the_decayed_last_residual():
    train, future = make_data()
    fit = hm.gls("y ~ t + x", train, hm.AR1("t"))
    coefficients = np.array(list(fit.coef.values()))
    line, future_line = (d.assign(c=1)[["c", "t", "x"]] @ coefficients for d in (train, future))
    expected = future_line + fit.rho ** np.arange(1, 7) * (train["y"] - line).iloc[-1]
    assert_allclose(fit.forecast(future)["prediction"], expected, rtol=1e-10)


@pytest.mark.parametrize("gap", [0, 2])
def test_residual_forecast_uses_burg_coefficient(gap):
    train, future = make_data(300)
    train.loc[train.index[len(train) - gap :], "x"] = np.nan
    fit = hm.ols("y ~ t + x", train, time="t")
    e = fit.observations()["residual"].to_numpy()
    rho = 2 * e[1:] @ e[:-1] / (e[1:] @ e[1:] + e[:-1] @ e[:-1])
    line = fit.predict(future, interval="mean")["prediction"]
    expected = line + rho ** (gap + np.arange(1, 7)) * e[-1]
    assert_allclose(fit.forecast(future)["prediction"], expected, rtol=1e-10)


def test_lags_of_the_response_are_iterated_and_given_values_ignored():
    train, future = make_data()
    fit = hm.ols("log(y) ~ t + lag(log(y), 1:2) + lag(x, 1) + x", train, time="t")
    assert not fit.predictor.forecaster.state.coefficients.size
    y, x = list(np.log(train["y"])), [*train["x"], *future["x"]]
    for t in future["t"]:
        y.append(np.dot(list(fit.coef.values()), [1, t, y[-1], y[-2], x[t - 1], x[t]]))
    for new in (future, future.drop(columns="y"), future.assign(y=1.0)):
        assert_allclose(fit.forecast(new)["prediction"], y[-6:], rtol=1e-10)


def test_omitted_periods_are_iterated_if_the_formula_allows():
    train, future = make_data()
    fit = hm.ols("y ~ date + lag(y, 1)", train, time="date")
    assert_allclose(fit.forecast(future[-1:])[BOUNDS], fit.forecast(steps=6)[BOUNDS][-1:])
    needs_x = hm.ols("y ~ x + lag(y, 1)", train, time="date").forecast(future[-1:])
    assert needs_x["flag"].tolist() == ["missing"]


def test_differenced_response_is_summed_in_original_units():
    rng = np.random.default_rng(1)
    data = {"t": np.arange(2000), "y": np.cumsum(0.5 + rng.normal(size=2000))}
    fit = hm.ols("diff(y) ~ 1", data, time="t")
    forecast = fit.forecast(steps=9, original_units=True)
    horizons = np.arange(1, 10)
    assert_allclose(forecast["prediction"], data["y"][-1] + fit.coef["Intercept"] * horizons)
    assert_allclose(forecast["upper"] - forecast["prediction"], 1.96 * horizons**0.5, rtol=0.35)
    assert_allclose(fit.forecast(steps=9)["prediction"], fit.coef["Intercept"])


def test_original_units_invert_the_bounds_and_give_a_mean():
    train, future = make_data()
    fit = hm.ols("log(y) ~ t + x", train, time="t")
    logged = fit.forecast(future, quantiles=[0.5])
    original = fit.forecast(future, quantiles=[0.5], original_units=True)
    for name in ("lower", "upper", "q0.5"):
        assert_allclose(original[name], np.exp(logged[name]))
    assert (original["prediction"] > original["q0.5"]).all()


FITS = {
    "time": lambda d: hm.ols("y ~ t + x", d, time="t"),
    "HAC": lambda d: hm.ols("y ~ x", d, cov=hm.HAC("t")),
    "date": lambda d: hm.ols("log(y) ~ date + month(date) + x", d),
    "AR1": lambda d: hm.gls("y ~ t + x", d, hm.AR1("date")),
    "matrix": lambda d: hm.gls("y ~ t + x", d, 9 * np.eye(len(d)), time="t"),
    "weights": lambda d: hm.ols("y ~ t + offset(x)", d, time="t", weights="w"),
    "sampling": lambda d: hm.ols("y ~ t + x", d, time="t", sampling_weights="w"),
    "knots": lambda d: hm.ols("y ~ ns(t, 3) + x", d, time="t"),
    "lags": lambda d: hm.ols("y ~ t + x + lag(y, 1) + lag(x, 2)", d, time="t"),
    "ratio": lambda d: hm.ols("log(y / w) ~ lag(log(y), 1)", d, time="t"),
    "ridge": lambda d: hm.smooth("y ~ t + x", d, "ridge", time="t"),
    "knn": lambda d: hm.smooth("y ~ x + lag(y, 1)", d, "knn", time="t"),
}


@pytest.mark.parametrize("name", FITS)
def test_predict_saved_and_pickled_fits_give_the_forecast(name, tmp_path):
    train, future = make_data()
    fit = FITS[name](train)
    expected = fit.forecast(future, level=0.9)[BOUNDS].to_numpy()
    assert (np.diff(expected[:, [1, 0, 2]]) > 0).all()
    mixed = fit.predict(pd.concat([train[-3:], future]), interval="prediction", level=0.9)
    assert_allclose(mixed[BOUNDS][3:], expected, rtol=1e-10)
    assert_allclose(
        mixed[BOUNDS][:3], fit.predict(train[-3:], interval="prediction", level=0.9)[BOUNDS]
    )
    assert_allclose(fit.predict(future)["prediction"], expected[:, 0], rtol=1e-10)
    fit.save(tmp_path / "model.json", include_data=fit.operator.needs_rows)
    for copy in (hm.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fit))):
        assert_allclose(copy.forecast(future, level=0.9)[BOUNDS], expected, rtol=1e-8)
        assert copy.cv_rmse == pytest.approx(fit.cv_rmse)


@pytest.mark.parametrize("name", ["time", "AR1", "weights", "lags", "ridge"])
def test_prediction_weights_reproduce_the_forecast(name):
    train, future = make_data()
    fit = FITS[name](train.drop(index=118) if name == "time" else train)
    rows = fit.observations().index
    offsets = (train["x"][rows], future["x"]) if name == "weights" else (0, 0)
    actual = fit.prediction_weights(future) @ (train["y"][rows] - offsets[0]) + offsets[1]
    assert_allclose(actual, fit.forecast(future)["prediction"], rtol=1e-9)


@pytest.mark.parametrize(
    ("frequency", "zone"),
    [("ME", None), ("QS", None), ("B", None), ("W", None), ("h", "America/New_York"), ("D", "CET")],
)
def test_steps_continue_the_calendar(frequency, zone):
    start = "2024-03-07 12:00" if frequency == "h" else "2024-01-26"
    dates = pd.date_range(start, periods=70, freq=frequency, tz=zone)
    data = pd.DataFrame({"date": dates[:60], "y": np.random.default_rng(0).normal(size=60)})
    forecast = hm.ols("y ~ date", data).forecast(steps=10)
    assert list(forecast) == ["date", "horizon", *BOUNDS, "flag"]
    assert forecast["date"].tolist() == dates[60:].tolist()
    assert forecast["horizon"].tolist() == list(range(1, 11))
    assert forecast["flag"].isna().all()


def test_polars_dates_stay_dates():
    train, _ = make_data()
    data = pl.from_pandas(train).with_columns(pl.col("date").cast(pl.Date))
    assert hm.ols("y ~ date", data).forecast(steps=1)["date"][0] == datetime.date(2010, 1, 1)


@pytest.mark.parametrize(
    "formula", ["y ~ t + unit", "y ~ t + lag(y, 1) + unit", "y ~ t | unit", "y ~ lag(y, 1) | unit"]
)
def test_each_unit_is_forecast_from_its_own_end(formula, tmp_path):
    train, _ = make_data(30, 12)
    train.loc[(train["unit"] == "u01") & (train["t"] >= 28), "y"] = np.nan
    fit = hm.ols(formula, train, time="t", panel="unit")
    forecast = fit.forecast(steps=3)
    assert forecast["t"].tolist() == [30, 31, 32, 28, 29, 30] + [30, 31, 32] * 10
    assert forecast[BOUNDS].notna().all(axis=None)
    shuffled = forecast.sample(frac=1, random_state=0)
    assert_allclose(fit.forecast(shuffled[["t", "unit"]])[BOUNDS], shuffled[BOUNDS])
    fit.save(tmp_path / "model.json")
    assert_allclose(hm.load(tmp_path / "model.json").forecast(steps=3)[BOUNDS], forecast[BOUNDS])


@pytest.mark.parametrize("first_id", [np.int64(13), np.int64(2**62), np.uint64(2**63)])
def test_integer_units_keep_their_values(first_id):
    train, _ = make_data(20, 3)
    ids = first_id + np.arange(3, dtype=first_id.dtype)
    fit = hm.ols("y ~ lag(y, 1)", train.assign(unit=ids.repeat(20)), time="t", panel="unit")
    forecast = fit.forecast(steps=1)
    for frame in (forecast, fit.forecast(forecast[["t", "unit"]])):
        assert frame["unit"].dtype == ids.dtype
        assert frame["unit"].tolist() == ids.tolist()
        assert_allclose(frame["prediction"], forecast["prediction"], equal_nan=False)


def test_unknown_unit_gets_the_regression_and_a_wider_interval():
    train, future = make_data(30, 12)
    fit = hm.ols("y ~ t + x", train, time="t", panel="unit")
    known, unknown = fit.forecast(future[:1]), fit.forecast(new := future[:1].assign(unit="other"))
    assert_allclose(unknown["prediction"], fit.predict(new, interval="mean")["prediction"])
    assert (unknown["upper"] - unknown["lower"] > known["upper"] - known["lower"]).all()


def test_groups_are_forecast_by_their_own_fits():
    train, _ = make_data(40, 3)
    forecast = hm.ols("y ~ t + lag(y, 1)", train, time="t", by="unit").forecast(steps=4)
    alone = hm.ols("y ~ t + lag(y, 1)", train[train["unit"] == "u02"], time="t").forecast(steps=4)
    assert_allclose(forecast[BOUNDS][-4:], alone[BOUNDS])


def test_long_horizon_is_flagged_and_keeps_widening():
    train, _ = make_data(60)
    fit = hm.ols("y ~ t", train, time="t")
    short, long = fit.forecast(steps=3), fit.forecast(steps=200)
    assert_allclose(long[BOUNDS][:3], short[BOUNDS], rtol=1e-12)
    assert long["flag"][:12].isna().all()
    assert (long["flag"][24:] == "uncalibrated").all()
    assert (np.diff(long["upper"] - long["lower"])[24:] > 0).all()


@settings(max_examples=25)
@given(st.integers(4, 40), st.integers(1, 6), st.floats(0.6, 1), st.integers(0, 99))
def test_row_order_changes_nothing_even_with_gaps(period_count, unit_count, fraction, seed):
    train, future = make_data(period_count, unit_count, seed=seed)
    shuffled = train.sample(max(int(fraction * len(train)), 4), random_state=seed)
    first, second = (
        hm.ols("y ~ x", data, time="t", panel="unit", cov="classical").forecast(future)
        for data in (shuffled, shuffled.sort_index())
    )
    assert np.isfinite(first[BOUNDS]).all(axis=None)
    assert_allclose(first[BOUNDS], second[BOUNDS], rtol=1e-6)


def test_exact_fit_has_no_width():
    forecast = hm.ols("y ~ t", {"t": range(30), "y": range(0, 60, 2)}, time="t").forecast(steps=2)
    assert_allclose(forecast[BOUNDS], [[60] * 3, [62] * 3], atol=1e-6)


@pytest.mark.parametrize(
    ("formula", "options", "arguments", "message"),
    [
        ("y ~ t", {}, {"steps": 1}, "needs a time column"),
        ("y ~ t", {"time": "t"}, {}, "either the future rows, or steps"),
        ("y ~ t", {"time": "t"}, {"steps": 0}, "steps"),
        ("y ~ x + w + t", {"time": "t"}, {"steps": 2}, "future values of 'x', 'w'"),
        ("y ~ lag(x, 2)", {"time": "t"}, {"steps": 3}, "future values of 'x'"),
        ("y ~ x", {"time": "t"}, {"new": {"x": [1]}}, "indexed by 't'"),
        ("y ~ t", {"time": "t"}, {"new": {"t": [200, 5]}}, "row 1 .* not later"),
        ("y ~ C(t)", {"time": "t"}, {"steps": 1}, "has fixed effects"),
        ("y ~ t", {"time": "w"}, {"new": {"t": [1], "w": [0.7]}}, "not later"),
        ("y ~ w", {"time": "w"}, {"steps": 1}, "no regular frequency"),
    ],
)
def test_invalid_request_names_its_cause(formula, options, arguments, message):
    train, _ = make_data(20, 1 if "lag" in formula else 3)
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.ols(formula, train, **options).forecast(**arguments)


def test_repeated_time_is_an_error_only_if_a_lag_needs_it():
    fit = hm.ols("y ~ x + lag(y, 1)", make_data()[0], time="t")
    scenarios = fit.forecast({"t": [120, 121, 121], "x": [0, 0, 1]})["prediction"]
    assert scenarios[2] - scenarios[1] == pytest.approx(fit.coef["x"])
    with pytest.raises(hm.DataError, match=r"row 0 .* row 1"):
        fit.forecast({"t": [120, 120, 121], "x": [0, 1, 1]})


def test_edited_training_data_are_refused():
    data = {"t": np.arange(50.0), "y": np.random.default_rng(0).normal(size=50)}
    fit = hm.ols("y ~ t", data, time="t")
    data["y"][-1] = 99
    with pytest.raises(hm.HatmatrixError, match=r"changed|edited"):
        fit.forecast(steps=1)
    with pytest.warns(hm.HatmatrixWarning, match="not the forward RMSE"):
        assert "leave-one-out" in str(fit)


def test_dask_frame_gives_the_forecast():
    dask_frame = pytest.importorskip("dask.dataframe")
    train, future = make_data(30, 3)
    first, second = (
        hm.ols("y ~ x + lag(y, 1)", rows, time="t", panel="unit").forecast(new)
        for rows, new in [(train, future), [dask_frame.from_pandas(d, 3) for d in (train, future)]]
    )
    assert_allclose(second[BOUNDS], first[BOUNDS], rtol=1e-8)


def test_commands_give_the_forecast(tmp_path, capsys):
    train, future = make_data(40, 3)
    files = {name: str(tmp_path / name) for name in ("train.csv", "future.csv", "model.json")}
    train.to_csv(files["train.csv"], index=False)
    future.to_csv(files["future.csv"], index=False)
    formula, model = "y ~ date + lag(y, 1)", files["model.json"]
    main(["fit", files["train.csv"], formula, "--time", "date", "--panel", "unit", "--save", model])
    expected = hm.ols(formula, train, time="date", panel="unit").forecast(future)
    for arguments in (
        ["forecast", model, "--steps", "6"],
        ["forecast", model, files["future.csv"]],
        ["predict", model, files["future.csv"], "--interval", "prediction"],
    ):
        capsys.readouterr()
        main([*arguments, "--json"])
        actual = pd.DataFrame(json.loads(capsys.readouterr().out))
        assert_allclose(actual[BOUNDS], expected[BOUNDS], rtol=1e-8)
        assert actual["date"][0] == "2003-05-01"


def test_plot_starts_with_the_history_and_the_forecast():
    train, future = make_data()
    fit = hm.ols("y ~ date + x", train)
    history, forecast = fit.plot(new=future).axes[0].lines[:2]
    assert_allclose(history.get_ydata(), train["y"])
    assert_allclose(forecast.get_ydata(), fit.forecast(future)["prediction"])
    assert len(fit.plot().axes) == 3
