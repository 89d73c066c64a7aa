"""Frequencies, calendar terms and the default covariance. pandas is the oracle for dates."""

import json

import numpy as np
import pandas as pd
import pytest

import hatmatrix as hm
from hatmatrix.cli import main
from hatmatrix.data.time_grid import infer_time_grid

FREQUENCIES = [
    "YS", "YE", "2YS", "QS", "QE", "BQE", "MS", "ME", "BMS", "BME", "2MS", "4W", "W", "D", "3D",
    "30D", "B", "h", "6h", "15min", "s", "10ms",
]  # fmt: skip


def to_days(dates):
    return np.asarray((dates - pd.Timestamp(0, tz=dates.tz)) / pd.Timedelta(days=1))


def make_series(times):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {"t": times, "x": rng.normal(size=len(times)), "y": rng.normal(size=len(times))}
    )


@pytest.mark.parametrize("zone", [None, "America/New_York"])
@pytest.mark.parametrize("frequency", FREQUENCIES)
def test_the_grid_numbers_periods_and_steps_forward(frequency, zone):
    days = to_days(pd.date_range("2021-03-13", periods=80, freq=frequency, tz=zone))
    observed = np.setdiff1d(np.arange(60), [3, 17, 18, 41])
    grid = infer_time_grid(days[observed], True, zone)
    np.testing.assert_array_equal(grid.to_periods(days), np.arange(80))
    np.testing.assert_allclose(grid.to_times(np.arange(80)), days, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    "times",
    [
        np.arange(40) * 5 + 1900,
        np.round(1949 + np.arange(40) / 12, 2),
        np.arange(40) * 0.1,
        np.arange(40) * 10**9 + 1_700_000_000 * 10**9,
        pd.date_range("2021-11-06 12:00", periods=40, freq="h", tz="America/New_York"),
        pd.date_range("2021-03-01", periods=40, freq="D", tz="UTC").tz_convert("Europe/Berlin"),
        pd.date_range("2021-03-25", periods=40, freq="6h").tz_localize("Europe/Berlin"),
        pd.date_range("2021-01-01", periods=40, freq="MS") + pd.Timedelta(days=14),
        pd.bdate_range("2021-01-01", periods=40, freq="C", weekmask="Sun Mon Tue Wed Thu"),
        pd.date_range("2021", periods=40, freq="min")
        + pd.to_timedelta(np.arange(40) ** 2 % 7, "s"),
        pd.period_range("2001Q1", periods=40, freq="Q"),
        pd.period_range("2001Q1", periods=40, freq="Q").astype(str),
        pd.date_range("2015", periods=40, freq="MS").strftime("%b %Y"),
        pd.date_range("2015", periods=40, freq="D").strftime("%d/%m/%Y"),
        pd.date_range("2015", periods=40, freq="B").strftime("%Y-%m-%d"),
    ],
)
def test_lags_follow_every_kind_of_time(times):
    d = make_series(times).assign(k=np.arange(40)).drop([5, 22]).sample(frac=1, random_state=0)
    actual, expected = (hm.ols("y ~ lag(x)", d, time=time) for time in "tk")
    assert actual.n == expected.n == 35
    assert actual.se["lag(x)"] == pytest.approx(expected.se["lag(x)"])
    np.testing.assert_allclose(actual.predict(d).prediction, expected.predict(d).prediction)


def test_irregular_times_are_an_error_only_with_lags():
    d = make_series(pd.Timestamp(0) + pd.to_timedelta(np.arange(30.0) ** 1.7 * 977, "ms"))
    assert hm.ols("y ~ x", d, time="t").n == 30
    with pytest.raises(hm.DataError, match="no regular frequency"):
        hm.ols("y ~ lag(x)", d, time="t")


def test_text_times_are_ordered_as_dates_everywhere():
    dates = pd.date_range("2015", periods=60, freq="MS")
    d = make_series(dates.strftime("%b %Y")).assign(date=dates)

    def compute_results(time):
        fit = hm.ols("y ~ x", d)
        return [
            fit.inference(hm.HAC(time)).se["x"],
            hm.gls("y ~ x", d, hm.AR1(time)).rho,
            fit.check(time=time).p,
            hm.compare("y ~ x", d, ["linear"], time=time).to_frame().rmse[0],
            *hm.ols(f"y ~ {time} + month({time})", d, time=time).predict(d[:3]).prediction,
        ]

    assert compute_results("t") == pytest.approx(compute_results("date"))
    ambiguous = make_series([f"{k:02}/01/2020" for k in range(1, 13)])
    with pytest.raises(hm.DataError, match="not an unambiguous date"):
        hm.ols("y ~ x", ambiguous, time="t")


@pytest.mark.parametrize("zone", [None, "Australia/Sydney"])
def test_calendar_terms_follow_the_wall_clock(zone, tmp_path):
    d = make_series(pd.date_range("1968-06-01", periods=900, freq="29h", tz=zone))
    fit = hm.ols("y ~ year(t) + month(t) + weekday(t) + hour(t) + quarter(t):x", d)
    parts = d.t.dt
    days = to_days(pd.DatetimeIndex(parts.tz_localize(None)))
    d = d.assign(
        a=parts.year, m=parts.month, w=parts.day_of_week + 1, h=parts.hour, q=parts.quarter
    )
    expected = hm.ols("y ~ a + C(m) + C(w) + C(h) + C(q):x", d)
    np.testing.assert_allclose([*fit.coef.values()], [*expected.coef.values()])
    assert fit.coef["weekday(t)[7]"] == pytest.approx(expected.coef["w[7]"])

    fit = hm.ols("y ~ fourier(t, 365.25, 2)", d)
    terms = [f"{f}(2 * pi * {k} * days / 365.25)" for k in (1, 2) for f in ("sin", "cos")]
    expected = hm.ols(f"y ~ {' + '.join(terms)}", d.assign(days=days))
    np.testing.assert_allclose([*fit.coef.values()], [*expected.coef.values()])
    for original, new in ((fit, d), (expected, d.assign(days=days, pi=0.0))):
        original.save(tmp_path / "model.json")
        loaded = hm.load(tmp_path / "model.json")
        np.testing.assert_allclose(loaded.predict(new).prediction, fit.predict(d).prediction)


def test_a_full_fourier_basis_spans_the_seasonal_dummies():
    d = make_series(np.arange(60) + 24_000)
    fit = hm.ols("y ~ fourier(t, 12, 6)", d)
    assert fit.aliased == ("fourier(t, 12, 6)[11]",)
    assert fit.loglik == pytest.approx(hm.ols("y ~ C(t %% 12)", d).loglik)
    with pytest.raises(hm.FormulaError, match="holds no dates"):
        hm.ols("y ~ month(t)", d)


def test_a_column_named_pi_takes_precedence():
    d = make_series(np.arange(20))
    constant = hm.ols("y ~ I(pi * x)", d)
    column = hm.ols("y ~ I(pi * x)", d.assign(pi=2.0))
    assert column.coef["I(pi * x)"] * 2 == pytest.approx(constant.coef["I(pi * x)"] * np.pi)


@pytest.mark.parametrize(
    ("unit_count", "keys", "expected"),
    [
        (10, {"panel": "id", "time": "t"}, hm.Cluster("id")),
        (10, {"panel": "id"}, hm.Cluster("id")),
        (9, {"panel": "id", "time": "t"}, hm.HAC("t")),
        (9, {"panel": "id"}, "HC3"),
        (10, {"time": "t"}, hm.HAC("t")),
        (10, {"panel": "id", "time": "t", "cov": "HC3"}, "HC3"),
    ],
)
def test_the_default_covariance_follows_panel_and_time(
    unit_count, keys, expected, tmp_path, capsys
):
    d = make_series(np.tile(np.arange(20), 11)).assign(id=np.arange(220) // 20)
    d.loc[d.id >= unit_count, "y"] = np.nan
    fit, explicit = hm.ols("y ~ x", d, **keys), hm.ols("y ~ x", d, cov=expected)
    assert fit.se == explicit.se
    assert fit.inference().description == explicit.inference().description
    assert ("'id' has 9 levels" in " ".join(fit.notes)) == (unit_count == 9)

    d.to_csv(path := tmp_path / "data.csv", index=False)
    flags = [f"--{name}={value}" for name, value in keys.items()]
    assert main(["fit", str(path), "y ~ x", *flags, "--json", f"--save={tmp_path}/m.json"]) == 0
    assert json.loads(capsys.readouterr().out)["coefficients"][1]["se"] == pytest.approx(
        fit.se["x"]
    )
    loaded = hm.load(tmp_path / "m.json")
    assert vars(loaded.spec) == vars(fit.spec)
    assert loaded.refit(d).se == pytest.approx(dict(fit.se))
