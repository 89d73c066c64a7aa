"""A column keeps its precision, time zone and declared levels, in every container."""

import json
import pickle
import runpy
from decimal import Decimal
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import hatmatrix as hm
from hatmatrix.data.times import localize_days, to_days, to_wall_clock
from hatmatrix.sklearn import Regressor

INDEX = np.arange(240)
NOISE = np.sin(INDEX**2)
FORMATS = Path(__file__).parent / "formats"


def predict(fit, new):
    return fit.predict(new)["prediction"].to_numpy()


def reload(fit, directory, **options):
    fit.save(directory / "model.json", **options)
    return hm.load(directory / "model.json")


def write(frame, path):
    writer = {".csv": "to_csv", ".parquet": "to_parquet", ".feather": "to_feather"}[path.suffix]
    getattr(frame, writer)(path)
    return path


# 64-bit identifiers

ID_CONTAINERS = {
    "list": lambda ids: ids,
    "nan": lambda ids: [np.nan if k is None else k for k in ids],
    "decimal": lambda ids: [k and Decimal(k) for k in ids],
    "masked": lambda ids: np.ma.array([k or 0 for k in ids], mask=[k is None for k in ids]),
    "pandas": lambda ids: pd.array(ids, "Int64"),
    "polars": pl.Series,
    "int128": lambda ids: pl.Series(ids, dtype=pl.Int128),
    "arrow": pa.array,
    "decimal256": lambda ids: pa.array([k and Decimal(k) for k in ids], pa.decimal256(50)),
}


def make_panel(first_id, convert=list):
    ids = [None if row == 7 else first_id + row % 60 for row in range(240)]
    return {"id": convert(ids), "x": np.cos(INDEX), "y": np.sin(INDEX % 60) + NOISE}


@pytest.mark.parametrize(
    ("container", "first_id"),
    [*((key, 10**17) for key in ID_CONTAINERS), ("polars", -(2**63)), ("list", 2**64 - 30)],
)
def test_large_identifiers_stay_distinct(container, first_id, engine, tmp_path):
    data, expected = make_panel(first_id, ID_CONTAINERS[container]), make_panel(1)
    clustered = hm.ols("y ~ x", data, cov=hm.Cluster("id"))
    assert clustered.se == pytest.approx(dict(hm.ols("y ~ x", expected, cov=hm.Cluster("id")).se))
    loaded = reload(clustered, tmp_path, include_data=True)
    assert loaded.refit().se == pytest.approx(dict(clustered.se))
    for template in ("C(id, ref = {})", "I(id == {})", "I(id > {})", "I(id %in% c({}))"):
        fit = hm.ols(f"y ~ {template.format(first_id + 2)}", data)
        assert_allclose(
            predict(fit, data), predict(hm.ols(f"y ~ {template.format(3)}", expected), expected)
        )


def test_large_identifier_predicts_equally_alone_and_beside_a_null():
    data = pl.DataFrame(make_panel(10**17))
    fit = hm.ols("y ~ C(id)", data)
    assert f"id[{10**17 + 1}]" in fit.coef
    for new in (data[1], {"id": [str(10**17 + 1)]}):
        assert_allclose(predict(fit, new), predict(fit, data)[1], rtol=1e-13)


def test_large_identifiers_survive_check_and_explain():
    data = pl.DataFrame(make_panel(10**17))
    fit = hm.ols("y ~ x + C(id)", data)
    assert fit.check().p == pytest.approx(hm.ols("y ~ x + C(id)", make_panel(1)).check().p)
    assert fit.explain(data[1], top=1)["id"].to_list() == [10**17 + 1]


# float32

DOSE = np.array([0.1, 0.2, 0.3])[INDEX % 3]


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float32[pyarrow]", "float16"])
@pytest.mark.parametrize(
    "term",
    ["I(dose > 0.2)", "I(0.1 == dose)", "I(abs(dose) <= 0.3 & -dose < -0.1)",
     "I(dose %in% c(0.1, 0.3))", "C(dose, ref = 0.2)"],
)  # fmt: skip
def test_constants_compare_at_the_column_precision(dtype, term, tmp_path):
    double = pd.DataFrame({"dose": np.where(INDEX == 5, np.nan, DOSE), "y": 10 * DOSE + NOISE})
    single = double.astype({"dose": dtype})
    expected, fit = hm.ols(f"y ~ {term}", double), reload(hm.ols(f"y ~ {term}", single), tmp_path)
    assert fit.coef == pytest.approx(dict(expected.coef))
    for model, new in [(fit, double), (fit, single.astype(float)), (expected, single)]:
        assert_allclose(predict(model, new), predict(expected, double))


def test_float32_value_matches_the_float64_level_that_rounds_to_it():
    fit = hm.ols("y ~ C(dose)", {"dose": DOSE / 3, "y": NOISE})
    assert_allclose(predict(fit, {"dose": np.float32(DOSE / 3)}), predict(fit, {"dose": DOSE / 3}))


@pytest.mark.parametrize("term", ["a + b + total", "g:a + g:b + g:total"])
@pytest.mark.parametrize("is_total_exact", [False, True])
def test_float32_sum_is_aliased(term, is_total_exact, engine):
    a, b = 50 + 9 * np.cos(INDEX), 30 + np.sin(3 * INDEX)
    total = np.round(a + b) if is_total_exact else a + b
    data = {"a": np.float32(a), "b": np.float32(total - a), "total": np.float32(total)}
    fit = hm.ols(f"y ~ {term}", {**data, "g": INDEX % 2 == 0, "y": NOISE})
    assert {name.rpartition(":")[2] for name in fit.aliased} == {"total"}


def test_float32_sum_is_aliased_by_the_regressor_class():
    a, b = np.float32(50 + 9 * np.cos(INDEX)), np.float32(30 + np.sin(3 * INDEX))
    model = Regressor().fit(np.column_stack([a, b, a + b]), NOISE)
    assert list(model.fit_.aliased) == ["X[2]"]


@pytest.mark.parametrize("formula", ["y ~ x + year + square", "y ~ X"])
def test_exact_float32_square_is_kept(formula, engine):
    year = 2015 + INDEX % 9
    columns = {"x": np.cos(INDEX), "year": year, "square": year**2}
    columns["X"] = np.column_stack(list(columns.values()))
    columns["y"] = (year - 2019) ** 2 + NOISE
    single = {name: np.float32(values) for name, values in columns.items()}
    fit = hm.ols(formula, single)
    expected = hm.ols(formula, {name: np.float64(values) for name, values in single.items()})
    assert not fit.aliased
    assert fit.coef == pytest.approx(dict(expected.coef), rel=1e-8)


# Time zones


@pytest.fixture
def zoned():
    """Hourly rows that span the end of daylight saving time."""
    times = pd.date_range("2023-11-01", periods=240, freq="h", tz="America/New_York")
    return pd.DataFrame({"t": times, "x": np.cos(INDEX), "y": INDEX + NOISE})


def test_zoned_timestamp_is_an_instant_in_every_representation(zoned, tmp_path):
    fit = hm.ols('y ~ t + I(t >= "2023-11-06")', zoned)
    after = zoned["t"] >= "2023-11-06"
    design = np.column_stack([INDEX**0, INDEX, after])
    expected = design @ np.linalg.lstsq(design, zoned["y"])[0]
    offset = zoned.assign(t=zoned["t"].dt.tz_convert("+05:30"))
    for model in (fit, reload(fit, tmp_path), pickle.loads(pickle.dumps(fit))):
        for new in [
            zoned,
            offset,
            pa.table(offset),
            pl.from_pandas(zoned),
            zoned.astype({"t": str}),
            zoned.astype({"t": object}),
            write(zoned, tmp_path / "a.csv"),
            write(offset, tmp_path / "a.parquet"),
        ]:
            assert_allclose(predict(model, new), expected, atol=1e-7)


def test_naive_timestamp_is_in_the_zone_of_the_fit(zoned, tmp_path):
    fit = reload(hm.ols("y ~ t", zoned), tmp_path)
    naive = zoned.assign(t=zoned["t"].dt.tz_localize(None)).drop_duplicates("t")
    for new in (naive, naive.astype({"t": str}), write(naive, tmp_path / "a.csv")):
        assert_allclose(predict(fit, new), predict(fit, zoned)[naive.index])


def test_explain_shows_wall_clock_times(zoned):
    rows = hm.ols("y ~ t", zoned).explain(zoned[:1], top=1)
    assert rows["t"].tolist() == [pd.Timestamp("2023-11-01")]


def test_repeated_hour_is_two_times(zoned):
    indexed = zoned.assign(t=INDEX)
    hac = [hm.ols("y ~ x", data, cov=hm.HAC("t", lags=3)).se for data in (zoned, indexed)]
    assert hac[0] == pytest.approx(dict(hac[1]))
    ar1 = [hm.gls("y ~ x", data, hm.AR1("t")).coef for data in (zoned, indexed)]
    assert ar1[0] == pytest.approx(dict(ar1[1]))
    repeated = pd.concat([zoned[96:99]] * 2)
    assert list(hm.ols('y ~ C(t, ref = "2023-11-05")', repeated).coef)[1:] == [
        "t[2023-11-05T01:00:00]",
        "t[2023-11-05T01:00:00-05:00]",
    ]


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Australia/Lord_Howe", "-03:30"])
def test_zone_conversion_matches_pandas(zone):
    instants = pd.date_range("2021-01-01", "2022-01-01", freq="1700s", tz="UTC")
    wall_clock = instants.tz_convert(zone).tz_localize(None)
    days, wall_days = to_days(instants.tz_localize(None).to_numpy()), to_days(wall_clock.to_numpy())
    np.testing.assert_array_equal(to_wall_clock(days, zone), wall_days)
    is_unambiguous = wall_clock.tz_localize(zone, ambiguous="NaT").notna()
    np.testing.assert_array_equal(
        localize_days(wall_days, zone)[is_unambiguous], days[is_unambiguous]
    )


def test_format_1_model_keeps_its_answers(tmp_path):
    inputs = runpy.run_path(FORMATS / "write_format_1.py")["make_inputs"]()
    expected = json.loads((FORMATS / "1-zoned.answers.json").read_text())
    fit = hm.load(FORMATS / "1-zoned.model.json")
    for model in (fit, reload(fit, tmp_path, include_data=True), fit.refit()):
        assert list(model.coef) == expected["terms"]
        for key, new in inputs.items():
            assert_allclose(predict(model, new), expected[key], atol=1e-6)


def test_date_text_is_compared_only_with_dates(zoned):
    with pytest.raises(hm.FormulaError, match="'x', which holds no dates"):
        hm.ols('y ~ I(x > "2023-11-06")', zoned)
    fit = hm.ols('y ~ 0 + I(t %in% c("2023-11-01", "2023-11-01T05:00Z"))', zoned)
    assert list(fit.coef.values())[1] == pytest.approx(zoned["y"][:2].mean())


# Levels and index columns


@pytest.mark.parametrize("suffix", [".parquet", ".feather"])
@pytest.mark.parametrize(
    "levels",
    [["low", "unused", "mid", "high"], [4, 5, 6, 10],
     [0.5, 1.0, 1.5, 2.0], pd.date_range("2020", periods=4)],
    ids=["text", "integer", "float", "date"],
)  # fmt: skip
def test_categories_survive_a_file(levels, suffix, tmp_path):
    codes = np.where(INDEX < 5, -1, np.array([3, 0, 2])[INDEX % 3])
    frame = pd.DataFrame({"g": pd.Categorical.from_codes(codes, levels, ordered=True), "y": NOISE})
    expected, path = hm.ols("y ~ g", frame), write(frame, tmp_path / f"a{suffix}")
    fit = hm.ols("y ~ g", path)
    assert list(fit.coef.items()) == list(expected.coef.items())
    assert_allclose(predict(expected, path), predict(fit, frame))


def test_dot_skips_pandas_index_columns(tmp_path):
    frame = pd.DataFrame({"x": np.cos(INDEX), "y": NOISE}, index=INDEX**2)
    named = frame.rename_axis("time")
    dd.from_pandas(frame, npartitions=2).to_parquet(tmp_path / "parts")
    path = write(named, tmp_path / "a.parquet")
    for data in (tmp_path / "parts", path, pa.table(frame), pa.table(named)):
        assert list(hm.ols("y ~ .", data).coef) == ["Intercept", "x"]
    assert hm.ols("y ~ . + time", path).coef == hm.ols("y ~ . + time", named).coef


def test_codes_match_by_value_in_new_rows(tmp_path):
    codes = pd.DataFrame({"unit": [f"00{k % 3}" for k in INDEX], "y": NOISE})
    for data in (codes, write(codes, tmp_path / "a.csv")):
        fit = hm.ols("y ~ C(unit)", data)
        for new in (codes, {"unit": INDEX % 3}):
            assert_allclose(predict(fit, new), codes.groupby("unit")["y"].transform("mean"))
