import datetime

import numpy as np
import polars as pl
import pytest
from many_fits.test_groups import assert_tables_equal, make_data

import hatmatrix as hm
from hatmatrix.results import collection_fitting

g, t = pl.col("g"), pl.col("t")


def make_series():
    return make_data(120).with_columns(g=t % 3, t=(t // 3).cast(pl.Float64))


def assert_only_first_group_fails(formula, data, message, **options):
    fits = hm.ols(formula, data, by="g", **options)
    assert (list(fits), list(fits.failures)) == ([1, 2], [0])
    assert message in fits.failures[0]
    return fits


@pytest.mark.parametrize(
    ("time", "message"),
    [(pl.when(t == 5).then(4).otherwise(t), "one row for each"), (t**1.37, "no regular frequency")],
)
@pytest.mark.parametrize("formula", ["y ~ lag(y, 1:2) + f", "diff(y) ~ lead(x, 1) + lag(f, 1)"])
def test_invalid_times_fail_only_their_group(formula, time, message):
    data = make_series().with_columns(t=pl.when(g == 0).then(time).otherwise(t)).sort("x")
    fits = assert_only_first_group_fails(formula, data, message, time="t")
    expected = hm.ols(formula, data.filter(g=2), time="t")
    assert_tables_equal(fits.to_frame().filter(g=2), expected.to_frame())


def test_invalid_times_in_every_group_raise():
    with pytest.raises(hm.DataError, match="one row for each period"):
        hm.ols("y ~ lag(y, 1)", make_series().with_columns(t=t // 2), by="g", time="t")


def test_each_group_has_its_own_frequency(tmp_path, monkeypatch):
    monkeypatch.setattr(collection_fitting, "MAX_BATCH_CELLS", 100)
    days = pl.duration(days=t.cast(pl.Int64) * pl.when(g == 0).then(1).otherwise(7))
    data = make_series().with_columns(
        t=datetime.date(2024, 1, 1) + days,
        f=pl.when(g == 2, f="c").then(pl.lit("d")).otherwise("f"),
    )
    data.write_csv(tmp_path / "data.csv")
    for source in (data, tmp_path / "data.csv"):
        fits = hm.ols("y ~ lag(y, 1) + f", source, by="g", time="t")
        assert "differs between groups" in repr(fits)
        for key in range(3):
            expected = hm.ols("y ~ lag(y, 1) + f", data.filter(g=key), time="t")
            assert_tables_equal(fits.to_frame().filter(g=key), expected.to_frame())
            assert [note for note in expected.notes if "One lag" in note] == [
                note for note in fits[key].notes if "ne lag" in note
            ]


def test_a_repeated_time_within_a_panel_fails_only_its_group():
    data = make_series().with_columns(unit=t % 2, t=t // 2)
    data = pl.concat([data, data[:1]])
    options = {"time": "t", "panel": "unit"}
    fits = assert_only_first_group_fails("y ~ lag(x, 1)", data, "'unit'", **options)
    expected = hm.ols("y ~ lag(x, 1)", data.filter(g=1), **options)
    assert_tables_equal(fits.to_frame().filter(g=1), expected.to_frame())


@pytest.mark.parametrize(
    ("formula", "value", "options"),
    [
        ("y ~ w", np.inf, {}),
        ("w ~ x + f", np.inf, {}),
        ("y ~ w", 1e200, {}),
        ("y ~ log(w) + f", 0.0, {}),
        ("y ~ scale(log(w))", 0.0, {}),
        ("y ~ ns(w, 3)", np.inf, {}),
        ("y ~ poly(w, 2)", -np.inf, {}),
        ("y ~ w | firm", np.inf, {}),
        ("y ~ lag(w, 1)", np.inf, {"time": "t"}),
        ("y ~ w + z", np.inf, {"missing": "impute"}),
        ("y ~ center(x) + f", -1.0, {"weights": "w"}),
        ("y ~ center(x) + f", -1.0, {"sampling_weights": "w"}),
        ("y ~ center(x) + f", np.inf, {"sampling_weights": "w"}),
        ("y ~ center(x) + C(m, min_count=5)", -1.0, {"counts": "w"}),
    ],
)
def test_an_invalid_value_fails_only_its_group(formula, value, options):
    w = pl.when(g == 0, t == 0).then(value).when(t != 9).then(pl.col("w").mul(3).round())
    data = make_series().with_columns(w=w)
    fits = assert_only_first_group_fails(formula, data, "w", **options)
    expected = hm.ols(formula, data.filter(g=1), **options)
    assert np.isfinite(fits.to_frame()["estimate"].to_numpy()).all()
    if "ns(" not in formula and "missing" not in options:  # These depend on the shared states.
        assert (fits[1].sigma, fits[1].cv_rmse) == pytest.approx((expected.sigma, expected.cv_rmse))


@pytest.mark.parametrize("cov", [hm.Cluster("firm"), hm.Bootstrap(cluster="firm", draws=49)])
def test_a_single_cluster_fails_only_its_group(cov):
    data = make_series().with_columns(firm=pl.col("firm") * g)
    fits = assert_only_first_group_fails("y ~ x", data, "cluster", cov=cov)
    expected = hm.ols("y ~ x", data.filter(g=1), cov=cov)
    assert_tables_equal(fits.to_frame().filter(g=1), expected.to_frame())


@pytest.mark.parametrize(("smoother", "value"), [("spline", np.inf), (hm.KNN(k=5), 0.0)])
def test_a_smoother_fails_only_in_its_group(smoother, value):
    data = make_series().filter((g > 0) | (t == 0))
    data = data.with_columns(x=pl.when(g == 0).then(value).otherwise("x"))
    fits = hm.smooth("y ~ x", data, smoother, by="g")
    assert (list(fits), list(fits.failures)) == ([1, 2], [0])
    expected = hm.smooth("y ~ x", data.filter(g=1), smoother)
    assert fits[1].cv_rmse == pytest.approx(expected.cv_rmse, rel=1e-8)
