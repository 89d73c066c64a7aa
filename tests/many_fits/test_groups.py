import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hatmatrix as hm
from hatmatrix.data import groups
from hatmatrix.engine import dispatch
from hatmatrix.inference import batched
from hatmatrix.results import collection_fitting
from hatmatrix.results.shared_model import SharedModel

NUMBERS = ["estimate", "se", "df", "t", "p", "lower", "upper"]


def make_data(row_count=360, group_count=6, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, row_count))
    g = rng.integers(group_count, size=row_count)
    return pl.DataFrame(
        {
            "g": g,
            "x": x,
            "z": z,
            "y": g * x - z + rng.normal(size=row_count) * (1 + abs(x)),
            "v": x + rng.normal(size=row_count),
            "f": rng.choice(list("abc"), row_count),
            "w": rng.uniform(0.5, 2, row_count),
            "m": rng.integers(0, 4, row_count),
            "firm": rng.integers(12, size=row_count),
            "t": np.arange(row_count),
        }
    )


def assert_tables_equal(actual, expected):
    """Terms that the single fit lacks are those of absent levels, and must be aliased."""
    is_known = actual["term"].is_in(expected["term"].to_list())
    assert actual.filter(~is_known)["estimate"].is_nan().all()
    actual = actual.filter(is_known)
    assert actual["term"].to_list() == expected["term"].to_list()
    for name in ("estimate", "se", "df", "lower", "upper"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-8, err_msg=name)
    np.testing.assert_allclose(actual["p"], expected["p"], rtol=1e-6)


def assert_equals_single_fits(formula, data, **options):
    fits = hm.ols(formula, data, by="g", **options)
    table = fits.to_frame()
    assert list(fits) == sorted(set(data["g"]))
    for key, fit in fits.items():
        expected = hm.ols(formula, data.filter(g=key), **options).to_frame()
        assert_tables_equal(table.filter(g=key), expected)
        assert_tables_equal(fit.to_frame(), expected)


@pytest.fixture(params=["general", "by chunk", "sorted"])
def solver(request, monkeypatch):
    if request.param != "general":
        monkeypatch.setattr(batched, "CELLS_PER_FIT", dispatch.KERNEL_MIN_CELLS)
    if request.param == "sorted":
        monkeypatch.setattr(batched, "_MAX_UNSORTED_GROUPS", 0)
    return request.param


@pytest.fixture
def general_fits(monkeypatch):
    """The sources that the general solver was given."""
    sources, fit_subset = [], SharedModel.fit_subset
    monkeypatch.setattr(
        SharedModel, "fit_subset", lambda self, s, f: sources.append(s) or fit_subset(self, s, f)
    )
    return sources


@pytest.mark.parametrize("cov", [None, "HC2", "HC1", "HC0", "classical"])
@pytest.mark.parametrize("options", [{}, {"weights": "w", "counts": "m"}])
def test_members_equal_single_fits(solver, cov, options):
    assert_equals_single_fits("y ~ x + z + f", make_data(150, 3), cov=cov, **options)


@pytest.mark.parametrize("cov", [hm.Cluster("firm"), hm.HAC("t"), hm.Bootstrap(draws=99)])
def test_other_covariances_equal_single_fits(cov):
    assert_equals_single_fits("y ~ x", make_data(150, 2), cov=cov)


@pytest.mark.parametrize("formula", ["y ~ 0 + x + z", "y ~ 1", "y ~ x * f + offset(z)"])
def test_formula_kinds_equal_single_fits(solver, formula):
    assert_equals_single_fits(formula, make_data(200, 2))


def test_hard_groups_equal_single_fits(solver):
    g, x, z, y, t = map(pl.col, "gxzyt")
    data = make_data(500, 9).with_columns(
        x=pl.when(g == 0).then(x + 1e9).when(g == 7, t % 40 == 0).then(1e12).otherwise(x),
        z=pl.when(g == 1).then(2 * x).when(g == 2).then(3.3).when(t == 7).then(None).otherwise(z),
        y=pl.when(g == 3).then(1 + 2 * x).when(g == 0).then(y + 1e9).otherwise(y),
        f=pl.when(g == 4, f="a").then(pl.lit("b")).when(g == 5, f="b").then(None).otherwise("f"),
    )
    assert_equals_single_fits("y ~ x + z + f", data)


def test_groups_past_the_exact_df_limit_equal_single_fits(general_fits):
    data = make_data(140_000, 3).with_columns(pl.col("x") + 1e9)
    hm.ols("y ~ x + z", data, by="g", weights="w")
    assert not general_fits
    assert_equals_single_fits("y ~ x + z", data, weights="w")


@settings(max_examples=25)
@given(st.integers(0, 1000), st.integers(3, 40), st.sampled_from([0, 1e4, 1e9]))
def test_small_groups_equal_single_fits(seed, row_count, offset):
    data = make_data(row_count, 3, seed).with_columns(pl.col("z") + offset)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batched, "CELLS_PER_FIT", dispatch.KERNEL_MIN_CELLS)
        assert_equals_single_fits("y ~ x + z", data)


def test_members_are_built_on_request(general_fits):
    fits = hm.ols("y ~ x", make_data(45_000, 1_500), by="g")
    assert fits.to_frame().height == 3_000
    assert len(repr(fits).splitlines()) < 24
    assert not general_fits
    assert fits[5] is fits[5]
    assert len(general_fits) == 1
    assert_tables_equal(fits.to_frame().filter(g=5), fits[5].to_frame())


def test_failed_groups_are_listed_and_leave_the_others_intact(solver):
    g, t = pl.col("g"), pl.col("t")
    clean = make_data()
    row = clean.filter(g=2)["t"][3]
    data = clean.with_columns(
        y=pl.when(g != 1).then("y"),
        w=pl.when(t == row).then(-1.0).otherwise("w"),
        g=pl.when(g != 5).then(g),
    )
    fits = hm.ols("y ~ log(w)", data, by="g")
    assert list(fits) == [0, 3, 4]
    assert 1 not in fits
    assert "'y' is missing" in fits.failures[1]
    assert f"row {row} " in fits.failures[2]
    assert "missing by value" in repr(fits)
    assert_tables_equal(
        fits.to_frame().filter(g=3), hm.ols("y ~ log(w)", clean.filter(g=3)).to_frame()
    )
    with pytest.raises(KeyError, match="could not be fitted"):
        fits[1]


def test_transform_states_are_shared():
    data = make_data()
    fits = hm.ols("y ~ center(x)", data, by="g")
    centred = data.with_columns(pl.col("x") - pl.col("x").mean()).filter(g=1)
    assert fits[1].coef["Intercept"] == pytest.approx(hm.ols("y ~ x", centred).coef["Intercept"])


def test_predictions_are_routed_and_flagged():
    data = make_data().with_columns(y=pl.when(pl.col("g") != 4).then("y")).to_pandas()
    fits = hm.ols("y ~ x", data, by="g")
    new = pd.DataFrame({"g": [2, 9, 0, None, 4, 2], "x": 0.5}, index=list("uvwxyz"))
    with pytest.warns(hm.HatmatrixWarning, match="1 row in groups"):
        actual = fits.predict(new, interval="mean")
    assert list(actual.index) == list(new.index)
    expected_flags = ["", "unseen group", "", "missing", "failed group", ""]
    assert actual["flag"].fillna("").tolist() == expected_flags
    expected = hm.ols("y ~ x", data[data.g == 0]).predict({"x": 0.5}, interval="mean")
    np.testing.assert_allclose(actual.loc["w"].iloc[:3].astype(float), expected.row(0)[:3])
    with pytest.warns(hm.HatmatrixWarning):
        assert fits.predict({"g": 9, "x": 0.0}).row(0) == (None, "unseen group")
    assert fits.predict(new[:0]).shape == (0, 2)


def test_keys_of_several_columns_and_dates(tmp_path):
    day = datetime.date(2024, 1, 1)
    data = make_data().with_columns(day=day + pl.duration(days=pl.col("g") % 2))
    fits = hm.ols("y ~ x", data, by=["day", "f"])
    assert next(iter(fits)) == (day, "a")
    assert fits[pd.Timestamp(day), "b"].n == data.filter(day=day, f="b").height
    assert fits.to_frame().columns == ["day", "f", "term", *NUMBERS]
    assert fits.to_frame()["day"].dtype == pl.Date
    data.write_csv(tmp_path / "new.csv")
    assert fits.predict(tmp_path / "new.csv").equals(fits.predict(data))


@pytest.mark.parametrize(
    ("formula", "smoother", "options"),
    [
        ("cbind(y, v) ~ x + f", "linear", {"cov": hm.Bootstrap(draws=49)}),
        ("y ~ x", "spline", {}),
        ("y ~ x", hm.KNN(k=5), {}),
    ],
)
def test_model_file_and_pickle_round_trip(tmp_path, formula, smoother, options):
    data = make_data(200, 3).with_columns(x=pl.when(pl.col("g") != 1).then("x"))
    fits = hm.smooth(formula, data, smoother, by="g", **options)
    fits.save(tmp_path / "m.json", include_data=isinstance(smoother, hm.KNN))
    for loaded in (hm.load(tmp_path / "m.json"), pickle.loads(pickle.dumps(fits))):
        assert loaded.failures == fits.failures != {}
        assert loaded.to_frame().equals(fits.to_frame())
        np.testing.assert_allclose(
            loaded.predict(data, interval="prediction")["upper"],
            fits.predict(data, interval="prediction")["upper"],
        )
        assert list(loaded.refit(data)) == list(fits)


def test_smoother_members_equal_single_fits():
    data = make_data(200, 2)
    table = hm.smooth("y ~ x", data, "spline", by="g").to_frame()
    expected = hm.smooth("y ~ x", data.filter(g=1), "spline")
    assert table["cv_rmse"][1] == pytest.approx(expected.cv_rmse, rel=1e-8)


def test_save_refuses_a_member_that_reproduces_its_rows(tmp_path):
    data = make_data().with_columns(g=pl.when(pl.col("t") < 2).then(99).otherwise("g"))
    with pytest.raises(hm.ModelFileError, match=r"member '99'.*leverage 1"):
        hm.ols("y ~ x", data, by="g").save(tmp_path / "m.json")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("by", ["g", ["g", "h"]])
def test_lags_run_within_groups(by):
    data = make_data(120).with_columns(g=pl.col("t") % 3, h=1, t=pl.col("t") // 3)
    fits = hm.ols("y ~ lag(y, 1) + x", data, by=by, time="t")
    expected = hm.ols("y ~ lag(y, 1) + x", data.filter(g=2), time="t")
    assert_tables_equal(fits.to_frame().filter(g=2), expected.to_frame())
    new = data.filter(t=39).with_columns(t=40)
    assert fits.predict(new)["prediction"][2] == pytest.approx(expected.predict(new[2])[0, 0])


def test_forecasts_are_routed_also_from_a_model_file(tmp_path):
    data = make_data(180).with_columns(g=pl.col("t") % 3, t=pl.col("t") // 3)
    fits = hm.ols("y ~ lag(y, 1)", data, by="g", time="t")
    fits.save(tmp_path / "m.json")
    expected = hm.ols("y ~ lag(y, 1)", data.filter(g=1), time="t").forecast(steps=2)
    for model in (fits, hm.load(tmp_path / "m.json")):
        actual = model.forecast(steps=2).filter(g=1)
        np.testing.assert_allclose(actual["upper"], expected["upper"], rtol=1e-8)
        with pytest.warns(hm.HatmatrixWarning):
            actual = model.forecast({"g": [7, 1], "t": 60})
        assert actual.select("g", "flag").row(0) == (7, "unseen group")
        assert actual["upper"][1] == pytest.approx(expected["upper"][0])


def test_sampling_weights_equal_single_fits(solver):
    assert_equals_single_fits("y ~ x", make_data(100, 2), sampling_weights="w")


def test_responses_with_absorbed_effects_equal_single_fits():
    data = make_data(group_count=2).with_columns(v=pl.when(pl.col("z") < 1).then("v"))
    table = hm.ols("cbind(y, v) ~ x + z | firm", data, by="g").to_frame()
    for response in "yv":
        expected = hm.ols(f"{response} ~ x + z | firm", data.filter(g=1)).to_frame()
        assert_tables_equal(table.filter(g=1, response=response), expected)


@pytest.mark.parametrize("cov", [None, hm.Cluster("firm")])
@pytest.mark.parametrize("max_cells", [100, 700])
def test_streamed_files_equal_the_frame(tmp_path, monkeypatch, cov, max_cells):
    data = make_data().with_columns(g=pl.format("store {}", "g")).sort("x")
    expected = hm.ols("y ~ x + f", data, by="g", cov=cov).to_frame()
    for index, part in enumerate(data.iter_slices(70)):
        part.write_parquet(tmp_path / f"{index}.parquet")
    for module in (groups, collection_fitting):
        monkeypatch.setattr(module, "MAX_BATCH_CELLS", max_cells)
    monkeypatch.setattr(batched, "CELLS_PER_FIT", dispatch.KERNEL_MIN_CELLS)
    monkeypatch.setattr(batched, "_split_fits", lambda *_: [range(4), range(4, 6)])
    fits = hm.ols("y ~ x + f", tmp_path, by="g", cov=cov)
    assert_tables_equal(fits.to_frame(), expected)
    assert_tables_equal(fits["store 3"].to_frame(), expected.filter(g="store 3"))


def test_dask_equals_the_frame(solver):
    dd, distributed = pytest.importorskip("dask.dataframe"), pytest.importorskip("distributed")
    data = make_data(200, 3)
    expected = hm.ols("cbind(y, v) ~ x", data, by="g").to_frame()
    settings = {"protocol": "inproc://", "processes": False, "dashboard_address": None}
    with distributed.Client(n_workers=1, **settings) as client:
        frame = dd.from_pandas(data.to_pandas(), npartitions=3)
        fits = hm.ols("cbind(y, v) ~ x", frame, by="g", client=client)
        assert_tables_equal(fits.to_frame(), expected)
        assert_tables_equal(fits[1, "v"].to_frame(), expected.filter(g=1, response="v"))


def test_an_edit_before_a_member_is_built_is_reported():
    data = {
        name: column.to_numpy().copy()
        for name, column in make_data(45_000, 1_500).to_dict().items()
    }
    fits = hm.ols("y ~ x", data, by="g")
    data["x"][0] += 1
    with pytest.raises(hm.DataError, match="edited in place"):
        fits[0]


def test_each_response_equals_its_own_fit(solver):
    data = make_data().with_columns(u=pl.when(pl.col("f") != "a").then("w"), s=pl.col("v") ** 2)
    fits = hm.ols("cbind(y, log(u), total = v + 1, s) ~ x + f", data)
    formulas = {"y": "y", "log(u)": "log(u)", "total": "v + 1", "s": "s"}
    assert list(fits) == list(formulas)
    for key, response in formulas.items():
        expected = hm.ols(f"{response} ~ x + f", data)
        assert_tables_equal(fits.to_frame().filter(response=key), expected.to_frame())
        assert (fits[key].n, fits[key].dropped) == (expected.n, expected.dropped)
    assert fits.predict(data.filter(f="b")[:2])["response"].to_list() == [*formulas] * 2


def test_a_response_with_no_rows_is_a_failure():
    data = make_data().with_columns(u=pl.lit(None, pl.Float64))
    for terms in ("x", "f"):
        fits = hm.ols(f"cbind(u, y) ~ {terms}", data)
        assert (list(fits), list(fits.failures)) == (["y"], ["u"])
        assert set(fits.to_frame()["response"]) == {"y"}


def test_dot_skips_the_responses_and_the_groups():
    fits = hm.ols("cbind(y, v) ~ .", make_data().select("g", "x", "y", "v"), by="g")
    assert list(fits[0, "v"].coef) == list(fits[0, "v"].refit().coef) == ["Intercept", "x"]


def test_adjusted_p_values_follow_their_definitions():
    fits = hm.ols("cbind(y, v) ~ z", make_data(), by="g")
    holm, fdr = (fits.to_frame(adjust=name).filter(term="z") for name in ("holm", "fdr"))
    p = holm["p"].to_list()
    expected_holm = [min(1, max(q * sum(r >= q for r in p) for q in p if q <= v)) for v in p]
    expected_fdr = [min(q * len(p) / sum(r <= q for r in p) for q in p if q >= v) for v in p]
    np.testing.assert_allclose(holm["p_adjusted"], expected_holm)
    np.testing.assert_allclose(fdr["p_adjusted"], expected_fdr)


@pytest.mark.parametrize(
    ("formula", "by", "message"),
    [
        ("y ~ x", "frim", "Did you mean 'firm'"),
        ("y ~ x", [], "empty list"),
        ("y ~ x", ["g", "g"], "twice"),
        ("y ~ x", np.arange(3), "name of a column"),
        ("cbind(y, y) ~ x", None, "repeated"),
        ("cbind(y, vv) ~ x", None, "no column 'vv'"),
        ("y ~ log(x)", "g", "log"),
    ],
)
def test_invalid_calls_name_the_cause(formula, by, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.ols(formula, make_data(), by=by)
