"""Every kind of frame gives the same fit, and no fit mixes two versions of its data."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import hatmatrix as hm

i = np.arange(120)
LISTS = {
    "y": np.sin(i).tolist(),
    "k": [None if k % 17 == 0 else k % 11 for k in range(120)],
    "g": [None if k == 5 else "abc"[k % 3] for k in range(120)],
    "t": [None if k == 7 else k % 4 == 0 for k in range(120)],
    "day": [None if k == 9 else datetime.date(2020, 1, 1 + k % 28) for k in range(120)],
}
POLARS = pl.DataFrame(LISTS)
FRAMES = {
    "lists": LISTS,
    "polars": POLARS,
    "chunks": pl.concat([POLARS[:50], POLARS[50:]], rechunk=False),
    "other types": POLARS.cast(
        {"k": pl.Decimal(9, 2), "g": pl.Categorical, "day": pl.Datetime("ns")}
    ),
    "own categories": POLARS.cast({"g": pl.Categorical(pl.Categories("letters"))}),
    "enum": POLARS.cast({"k": pl.UInt8, "g": pl.Enum(list("abcd"))}),
    "lazy": POLARS.lazy(),
    "arrow": pa.table(LISTS),
    "dictionary": pa.table({**LISTS, "g": pa.array(LISTS["g"]).dictionary_encode()}),
    "pandas": POLARS.to_pandas(),
    "objects": pd.DataFrame(LISTS, dtype=object),
    "nullable": pd.DataFrame(LISTS).convert_dtypes(),
    "arrow-backed": POLARS.to_pandas(use_pyarrow_extension_array=True),
    "zoned": POLARS.to_pandas().assign(
        day=lambda d: d["day"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    ),
    "series": {name: POLARS[name] for name in LISTS},
    "extension arrays": {**LISTS, "g": pd.Categorical(LISTS["g"]), "t": pd.array(LISTS["t"])},
    "decimals": {**LISTS, "k": [k if k is None else Decimal(k) for k in LISTS["k"]]},
    "masked": {**LISTS, "k": np.ma.array(i % 11, mask=i % 17 == 0)},
}


@pytest.mark.parametrize("kind", FRAMES)
def test_every_frame_type_gives_the_same_fit(kind, engine):
    used = (i % 17 > 0) & ~np.isin(i, [5, 7, 9])
    x = np.column_stack([i**0, i % 11, i % 3 == 1, i % 3 == 2, i % 4 == 0, 18262 + i % 28])[used]
    fit = hm.ols("y ~ k + g + t + day", FRAMES[kind])
    assert list(fit.coef) == ["Intercept", "k", "g[b]", "g[c]", "t[True]", "day"]
    assert_allclose(list(fit.coef.values()), np.linalg.lstsq(x, np.sin(i)[used])[0], rtol=1e-7)
    assert fit.dropped == 11
    assert list(fit.observations()["row"]) == i[used].tolist()
    predicted = fit.predict(FRAMES[kind])["prediction"].to_numpy()
    assert_allclose(predicted[used], fit.observations()["fitted"], atol=1e-12)
    assert np.isnan(predicted[~used]).all()


def test_result_frames_match_the_input_type_and_index():
    data = POLARS.to_pandas().set_index(i * 10)
    fit = hm.ols("y ~ k", data)
    assert list(fit.observations().index[:2]) == [10, 20]
    assert list(fit.to_frame()) == ["term", "estimate", "se", "df", "t", "p", "lower", "upper"]
    assert fit.to_frame()["term"].tolist() == ["Intercept", "k"]
    assert fit.predict(data).index.equals(data.index)
    assert isinstance(fit.predict(LISTS), pl.DataFrame)


@pytest.mark.parametrize(
    "convert_layout",
    [
        np.ascontiguousarray,
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(">f8"),
        lambda x: x.astype(np.int16),
        lambda x: x.astype(np.float32),
    ],
)
def test_matrix_is_one_term_in_any_memory_layout(convert_layout, engine):
    x = np.random.default_rng(0).integers(50, size=(700, 3)) * 1.0
    y = np.sin(np.arange(700))
    fit = hm.ols("y ~ 0 + X", {"X": convert_layout(x), "y": y})
    assert list(fit.coef) == ["X[0]", "X[1]", "X[2]"]
    assert_allclose(list(fit.coef.values()), np.linalg.lstsq(x, y)[0], rtol=1e-10)


def test_text_encoding_is_consistent_across_pages():
    n = 140_000
    g = np.where(np.arange(n) < 100_000, np.array(["m", "z"])[np.arange(n) % 2], "a")
    for data in (pl.DataFrame({"g": g, "y": g == "z"}), pd.DataFrame({"g": g, "y": g == "z"})):
        assert dict(hm.ols("y ~ g", data).coef) == {
            "Intercept": 0,
            "g[m]": 0,
            "g[z]": pytest.approx(1),
        }


@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x.sort(),
        lambda x: np.negative(x, out=x),
        lambda x: x.fill(np.inf),
        lambda x: x.fill(np.nan),
    ],
)
def test_in_place_edit_after_the_fit_is_detected(edit, engine):
    data = {"x": np.cos(i * 1.0), "y": np.sin(i * i)}
    fit = hm.ols("y ~ x", data)
    summary = str(fit)
    edit(data["y"])
    assert str(fit) == summary
    with pytest.raises(hm.DataError, match="edited in place"):
        fit.explain({"x": 0})


def test_pandas_frame_is_a_snapshot(engine):
    data = POLARS.to_pandas()
    fit, expected = hm.ols("y ~ k", data), hm.ols("y ~ k", data).observations()
    data.loc[:, "y"] = 0.0
    assert fit.observations().equals(expected)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"x": [1, 2]}, {}, "'x' has 2 values"),
        ({"x": [1, 2, "n/a", 4, 5, 6, 7, 8]}, {}, "row 2 has 'n/a'"),
        ({"x": [1, 2, np.inf, 4, 5, 6, 7, 8]}, {}, "'x' is infinite in 1 row, first at row 2"),
        ({"x": [None] * 8}, {}, "'x' is missing in 8 rows"),
        ({"x": pd.Series(range(8))[::-1], "y": pd.Series(range(8))}, {}, "different indexes"),
        ({"x": [1j] * 8}, {}, "complex"),
        ({"x": [{}] * 8}, {}, "Convert it"),
        ({"x": [], "y": []}, {}, "no rows"),
        ({"w": [1, -1] * 4}, {"weights": "w"}, "negative or infinite in 4 rows"),
        ({"w": [1.5] * 8}, {"counts": "w"}, "non-negative integers"),
        ({"w": [0] * 8}, {"weights": "w"}, "weight or count of zero"),
        ({}, {"weights": "g"}, "must be numbers"),
        ({}, {"weights": [1] * 8}, "name of a column"),
    ],
)
def test_invalid_data_error_names_the_cause(change, options, message, table_b, engine):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.ols("y ~ x", table_b | change, **options)


def test_near_duplicate_levels_are_noted(table_b):
    fit = hm.ols("y ~ g", {**table_b, "g": ["North", "north ", "South", "South"] * 2})
    assert "differ only in case or spacing" in fit.notes[0]


def test_pandas_index_level_can_be_named_but_dot_skips_it():
    data = POLARS.select("y", "k", "day").to_pandas()
    indexed = data.set_index("day")
    assert hm.ols("y ~ . + day", indexed).coef == hm.ols("y ~ .", data).coef
    assert list(hm.ols("y ~ .", indexed).coef) == ["Intercept", "k"]


def test_edited_cluster_column_is_detected(engine):
    data = {"x": np.cos(i), "y": np.sin(i * i), "g": i % 10}
    fit = hm.ols("y ~ x", data, cov=hm.Cluster("g"))
    before = hm.ols("y ~ x", data, cov=hm.Cluster("g", kind="CR1"))
    expected = before.se, hm.ols("y ~ x", data, cov=hm.Cluster("g")).cv_rmse
    data["g"].sort()
    if engine == "numpy":
        # Small data keep their own copy.
        assert fit.inference(hm.Cluster("g", kind="CR1")).se == expected[0]
        assert before.cv_rmse == pytest.approx(expected[1], rel=1e-12)
        return
    with pytest.raises(hm.DataError, match="edited in place"):
        fit.inference(hm.Cluster("g", kind="CR1"))
