import datetime
import json
import pickle

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hatmatrix as hm
from hatmatrix.cli import main
from hatmatrix.engine import dispatch
from hatmatrix.inference import batched
from hatmatrix.results import rolling_fitting

t = pl.col("t")


def make_data(row_count=60, seed=0):
    rng = np.random.default_rng(seed)
    x, z, noise = rng.normal(size=(3, row_count))
    columns = {"x": x, "z": z, "y": 1 + x - z + noise, "w": rng.uniform(0.5, 2, row_count)}
    return pl.DataFrame({"t": np.arange(row_count), **columns})


@pytest.fixture(params=["general", "kernels"])
def solver(request, monkeypatch):
    if request.param == "kernels":
        monkeypatch.setattr(batched, "CELLS_PER_FIT", dispatch.KERNEL_MIN_CELLS)
        monkeypatch.setattr(rolling_fitting, "_MIN_TASK_WINDOWS", 25)


def assert_equals_single_fits(formula, data, window, cov="HC3", by=None, min_rows=None, **options):
    fit = hm.fit_rolling(
        formula, data, window=window, time="t", by=by, min_rows=min_rows, cov=cov, **options
    )
    table, coefficients = fit.to_frame(), fit.get_coefficients()
    predictions = fit.get_predictions()["prediction"]
    assert coefficients.height == data.n_unique(["t", *fit.by])
    for row in coefficients.iter_rows(named=True):
        in_group = pl.col(by) == row[by] if by else t == t
        times = sorted(set(data.filter(in_group)["t"]))
        count = times.index(row["t"]) + 1
        rows = data.filter(in_group, t.is_in(times[:count][-(window or count) :]))
        actual = table.filter(in_group, t=row["t"])
        is_full = min_rows or count >= (window or 0)
        if not is_full or rows.drop_nulls().height < (min_rows or len(fit.terms) + 1):
            assert actual.is_empty()
            assert all(row[term] is None for term in fit.terms)
            continue
        single = hm.ols(formula, rows, cov=cov, **options)
        expected = single.to_frame()
        estimates = np.array([row[term] for term in fit.terms], float)
        np.testing.assert_allclose(estimates, expected["estimate"], rtol=1e-8)
        for name in ("estimate", "se", "df", "upper"):
            np.testing.assert_allclose(actual[name], expected[name], rtol=1e-8, err_msg=name)
        if count < len(times):
            is_next = data.select(in_group & (t == times[count])).to_series()
            expected = single.refit(cov=None).predict(data.filter(is_next))["prediction"]
            np.testing.assert_allclose(predictions.filter(is_next), expected, rtol=1e-8)


@pytest.mark.parametrize("window", [12, None])
@pytest.mark.parametrize(("formula", "cov"), [("y ~ x + z", "HC3"), ("y ~ 0 + x", "classical")])
def test_windows_equal_single_fits(solver, window, formula, cov):
    assert_equals_single_fits(formula, make_data(40), window, cov, weights="w")


@pytest.mark.parametrize("cov", [hm.HAC("t", lags=2), hm.Bootstrap(draws=49)])
def test_other_covariances_equal_single_fits(cov):
    assert_equals_single_fits("y ~ x", make_data(24), 20, cov)


def test_outliers_offsets_and_collinearity_equal_single_fits(solver):
    data = make_data(100).with_columns(
        x=pl.when(t == 20).then(1e12).otherwise(pl.col("x") + 1e9),
        y=pl.when(t == 5).then(1e12).when(t != 40).then("y"),
        z=pl.when(t.is_between(45, 60))
        .then(0.0)
        .when(t > 80)
        .then(pl.col("x") + 1e9)
        .otherwise("z"),
    )
    assert_equals_single_fits("y ~ x + z", data, 12, "classical")


def test_an_outlier_in_both_a_regressor_and_the_response_keeps_the_other_digits(solver):
    data = make_data(30).with_columns(
        pl.when(t == 11).then(1e12).otherwise(n).alias(n) for n in "xy"
    )
    fit = hm.fit_rolling("y ~ x + z", data, window=12, time="t").get_coefficients()
    for stop in range(12, 31):
        expected = hm.ols("y ~ x + z", data[stop - 12 : stop]).coef.values()
        np.testing.assert_allclose(fit.row(stop - 1)[1:], list(expected), rtol=1e-8)


def test_pickle_round_trip():
    data = make_data().with_columns(g=pl.format("s{}", t % 2), t=t // 2)
    fit = hm.fit_rolling("y ~ lag(x, 1) + I(z > 0)", data, window=20, time="t", by="g")
    assert pickle.loads(pickle.dumps(fit)).to_frame().equals(fit.to_frame())


@settings(max_examples=15)
@given(st.integers(0, 1000), st.none() | st.integers(2, 9), st.none() | st.integers(3, 5))
@pytest.mark.filterwarnings("ignore:no window is fitted")
def test_shuffled_groups_with_ties_and_gaps_equal_single_fits(seed, window, min_rows):
    rng = np.random.default_rng(seed)
    data = make_data(40, seed).with_columns(
        t=rng.integers(12, size=40),
        g=rng.choice(["a", "b"], 40),
        y=pl.when(pl.col("z") < 1).then("y"),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batched, "CELLS_PER_FIT", dispatch.KERNEL_MIN_CELLS)
        assert_equals_single_fits("y ~ x", data, window, by="g", min_rows=min_rows)


@pytest.mark.parametrize("zone", [None, "America/New_York"])
@pytest.mark.parametrize("window", ["10d", "1mo", "2w", "120h"])
def test_duration_windows_equal_those_of_polars(zone, window):
    hours = np.sort(np.random.default_rng(0).choice(600, 300, replace=False)) * 6
    start = pl.lit(datetime.datetime(2024, 1, 1)).dt.replace_time_zone(zone)
    data = make_data(300).with_columns(t=start + pl.duration(hours=pl.Series(hours)))
    actual = hm.fit_rolling("y ~ 1", data, window=window, time="t", min_rows=1).get_coefficients()
    assert actual["t"].equals(data["t"])
    expected = data.select(pl.col("y").rolling_mean_by("t", window))["y"]
    np.testing.assert_allclose(actual["Intercept"], expected, rtol=1e-9)


def test_an_invalid_value_fails_only_its_windows(solver):
    data = make_data().with_columns(w=pl.when(t == 20).then(0.0).otherwise("w"))
    fit = hm.fit_rolling("y ~ log(w)", data, window=10, time="t")
    assert list(fit.failures) == list(range(20, 30))
    assert "row 20 " in fit.failures[25]
    assert fit.get_coefficients()["log(w)"].null_count() == 9 + 10
    assert "10 windows failed" in repr(fit)


def test_lags_run_within_groups():
    data = make_data().with_columns(g=t % 2, t=t // 2)
    lagged = data.with_columns(previous=pl.col("y").shift().over("g"))
    actual, expected = (
        hm.fit_rolling(formula, frame, window=10, time="t", by="g").to_frame()["se"]
        for formula, frame in [("y ~ lag(y, 1)", data), ("y ~ previous", lagged)]
    )
    np.testing.assert_allclose(actual, expected)


def test_plot_has_a_band_for_each_coefficient():
    fit = hm.fit_rolling("y ~ x", make_data().to_pandas(), window=20, time="t")
    panels = fit.plot().axes
    assert [axes.get_ylabel() for axes in panels] == ["Intercept", "x"]
    np.testing.assert_allclose(panels[1].lines[0].get_ydata(), fit.get_coefficients()["x"][19:])


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"window": 0}, "positive number of periods"),
        ("y ~ x", {"window": "90d"}, "does not hold dates"),
        ("y ~ x", {"window": 9, "min_rows": 0}, "min_rows"),
        ("cbind(y, z) ~ x", {"window": 9}, "one response"),
        ("y ~ x | t", {"window": 9}, "factor"),
    ],
)
def test_invalid_calls_name_the_cause(formula, options, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.fit_rolling(formula, make_data(), time="t", **options)


def test_commands_equal_the_library(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data = make_data().with_columns(g=pl.format("s{}", t % 2))
    data.write_csv("d.csv")

    def run_command(*arguments):
        assert main(arguments) == 0
        return capsys.readouterr().out

    rolling = "rolling", "d.csv", "y ~ x", "--time", "t", "--window", "10", "--by", "g"
    fit = hm.fit_rolling("y ~ x", data, window=10, time="t", by="g", cov="HC1")
    for options, expected in [
        ([], fit.get_coefficients()),
        (["--cov", "HC1"], fit.to_frame()),
        (["--predictions"], fit.get_predictions()),
    ]:
        assert pl.read_csv(run_command(*rolling, *options).encode()).equals(expected)

    fits, command = hm.ols("cbind(y, z) ~ x", data, by="g"), ("fit", "d.csv", "cbind(y, z) ~ x")
    options = "--by", "g", "--save", "m.json", "--adjust", "fdr", "--output", "t.csv"
    summary = run_command(*command, *options)
    assert "4 fits" in summary
    assert summary.endswith("The whole table was written to the --output file.\n")
    assert pl.read_csv("t.csv").equals(fits.to_frame(adjust="fdr"))
    assert len(json.loads(run_command(*command, "--json"))["coefficients"]) == 4
    predicted = pl.read_csv(run_command("predict", "m.json", "d.csv").encode())
    assert predicted["t"].equals(fits.predict(data)["row"])
    np.testing.assert_allclose(predicted["prediction"], fits.predict(data)["prediction"])
    assert main(["explain", "m.json", "d.csv"]) == main(["check", *command[1:]]) == 2


def test_sampling_weights_equal_single_fits(solver):
    assert_equals_single_fits("y ~ x", make_data(25), 12, sampling_weights="w")
