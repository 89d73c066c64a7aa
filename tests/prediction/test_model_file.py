"""A saved fit predicts identically, holds no rows by default, and is validated on loading."""

import contextlib
import hashlib
import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import hatmatrix as hm

FORMATS = Path(__file__).parent / "formats"
rng = np.random.default_rng(0)
DATA = pl.DataFrame(
    {
        "x": np.where(np.arange(400) == 7, np.nan, rng.uniform(1, 9, 400)),
        "year": rng.integers(1990, 2020, 400),
        "g": rng.choice(list("abcdefghijk"), 400),
        "t": rng.random(400) < 0.5,
        "w": rng.uniform(1, 2, 400),
        "unused": np.full(400, "a secret"),
        "y": rng.lognormal(size=400),
    }
)
FORMULA = "log(y) ~ ns(x, 3) + g + t + year + I(year^2) + I(2 * year) + poly(w, 2)"
NEW = DATA[:9].with_columns(pl.col("x") * 1.3)
PREDICT_OPTIONS = [
    {"interval": "prediction", "level": 0.87, "quantiles": [0.33]},
    {"interval": "mean", "original_units": True},
    {"interval": "prediction", "method": "classical"},
]


@pytest.mark.parametrize("include_data", [False, True])
def test_loaded_fit_matches_original(include_data, engine, tmp_path):
    fit = hm.ols(FORMULA, DATA, weights="w")
    fit.save(tmp_path / "fit.json", include_data=include_data)
    loaded = hm.load(tmp_path / "fit.json")
    assert str(loaded) == str(fit)
    assert loaded.to_frame().equals(fit.to_frame())
    assert (loaded.r2, loaded.loglik, loaded.aliased) == (fit.r2, fit.loglik, fit.aliased)
    assert_allclose(loaded.inference().vcov, fit.inference().vcov, rtol=1e-10)
    for options in PREDICT_OPTIONS:
        actual, expected = loaded.predict(NEW, **options), fit.predict(NEW, **options)
        # This design's exact df of a mean would disclose rows, so the file approximates them.
        rtol = 1e-2 if options["interval"] == "mean" and not include_data else 1e-12
        assert_allclose(actual["prediction"], expected["prediction"], rtol=1e-12)
        assert_allclose(actual.drop("flag"), expected.drop("flag"), rtol=rtol)
        assert actual["flag"].equals(expected["flag"])
    if include_data:
        assert loaded.explain(NEW).equals(fit.explain(NEW))
        assert_allclose(
            loaded.inference("HC1").to_frame()["se"], fit.inference("HC1").to_frame()["se"]
        )
    loaded.save(tmp_path / "again.json", include_data=include_data)
    assert str(hm.load(tmp_path / "again.json")) == str(fit)
    assert "a secret" not in (tmp_path / "fit.json").read_text()


def test_file_without_data_has_no_rows_and_raises_needs_rows(tmp_path):
    hm.ols("y ~ x + g", DATA).save(tmp_path / "fit.json")
    text, loaded = (tmp_path / "fit.json").read_text(), hm.load(tmp_path / "fit.json")
    assert not any(repr(value) in text for value in DATA["y"])
    assert sum(repr(value) in text for value in DATA["x"].drop_nans()) < 20
    for needs_rows in (
        loaded.observations,
        lambda: loaded.explain(NEW),
        lambda: loaded.prediction_weights(NEW),
        lambda: loaded.inference("HC0"),
        lambda: loaded.predict(NEW, interval="prediction", method="bootstrap"),
        lambda: loaded.save(tmp_path / "other.json", include_data=True),
    ):
        with pytest.raises(hm.NeedsRowsError, match="include_data=True"):
            needs_rows()


def test_saving_warns_of_levels_with_few_rows(table_b, tmp_path):
    with pytest.warns(hm.HatmatrixWarning, match=r"under 5 rows.*'g\[b\]'"):
        hm.ols("y ~ g", {**table_b, "g": list("aaaaaabb")}).save(tmp_path / "fit.json")


@pytest.mark.parametrize("rows", [1, 2, 8])
def test_degenerate_fits_save_too(rows, tmp_path):
    fit = hm.ols("y ~ X", {"X": np.arange(rows * 1.0)[:, None], "y": 2 * np.arange(rows)})
    fit.save(tmp_path / "fit.json", include_data=True)
    assert str(hm.load(tmp_path / "fit.json")) == str(fit)


def test_failed_save_keeps_existing_file(tmp_path, monkeypatch):
    path, data = tmp_path / "fit.json", tmp_path / "data.csv"
    path.write_text("precious")
    DATA.write_csv(data)
    fit = hm.ols("y ~ x", data)
    with pytest.raises(hm.OptionError, match="also an input"):
        fit.save(data)
    with pytest.raises(hm.DataError, match="cannot write"):
        fit.save(tmp_path / "absent" / "fit.json")

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(hm.DataError, match="No space"):
        fit.save(path)
    assert path.read_text() == "precious"
    assert sorted(tmp_path.iterdir()) == [data, path]


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "fit.json"
    hm.ols(FORMULA, DATA[:150], weights="w").save(path, include_data=True)
    return path


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: text.replace("0.1", "0.2", 1), "checksum"),
        (lambda text: text.replace('"version": 2', '"version": 99'), "Upgrade"),
        (lambda text: "[" * 100_000, "not a model file"),
        (lambda text: "x,y\n1,2\n", "not a model file"),
        (lambda text: "", "not a model file"),
    ],
)
def test_corrupt_file_raises_model_file_error(corrupt, message, model_path, tmp_path):
    (tmp_path / "corrupt.json").write_text(corrupt(model_path.read_text()))
    with pytest.raises(hm.ModelFileError, match=message):
        hm.load(tmp_path / "corrupt.json")


def test_a_reformatted_file_still_loads(model_path, tmp_path):
    (tmp_path / "pretty.json").write_text(json.dumps(json.loads(model_path.read_text()), indent=2))
    assert str(hm.load(tmp_path / "pretty.json")) == str(hm.load(model_path))


INVALID_VALUES = [
    None,
    -1,
    0,
    1,
    10**9,
    10**400,
    1e308,
    "nan",
    "y ~ __import__('os')",
    [],
    [[1]],
    {},
    True,
]


@settings(max_examples=250)
@given(st.randoms(use_true_random=False), st.sampled_from(INVALID_VALUES))
def test_forged_file_loads_or_raises_hatmatrix_error(model_path, random, value):
    content = json.loads(model_path.read_text())
    container, key = content, "model"
    while isinstance(container[key], dict | list) and container[key] and random.random() < 0.93:
        container = container[key]
        key = random.choice(
            list(container) if isinstance(container, dict) else range(len(container))
        )
    container[key] = value
    body = json.dumps(content["model"], separators=(",", ":"), sort_keys=True)
    forged = model_path.with_name("forged.json")
    forged.write_text(json.dumps({**content, "sha256": hashlib.sha256(body.encode()).hexdigest()}))
    with contextlib.suppress(hm.HatmatrixError), warnings.catch_warnings(action="ignore"):
        loaded = hm.load(forged)
        assert "rows" in str(loaded) or "row" in str(loaded)
        for options in PREDICT_OPTIONS:
            assert len(loaded.predict(NEW, **options)) == len(NEW)
        assert len(loaded.explain(NEW, top=1)) <= len(NEW)


@pytest.mark.parametrize("path", sorted(FORMATS.glob("*.model.json")), ids=lambda path: path.name)
def test_files_of_every_format_version_load_completely(path):
    """Each file stays as its version wrote it, beside what it then answered."""
    recorded = json.loads(path.with_name(path.name.replace("model", "answers")).read_text("utf-8"))
    loaded = hm.load(path)
    assert (loaded.n, loaded.cv_rmse) == (recorded["n"], recorded["cv_rmse"])
    smoother = path.name.removeprefix("1-").removesuffix(".model.json")
    for options, answer in recorded["answers"]:
        # Version 0.2.0 left the bias out of these intervals for the mean.
        if options["interval"] == "mean" and smoother in ("tree", "forest", "network"):
            with pytest.raises(hm.OptionError, match="interval='mean'"):
                loaded.predict(recorded["new"], **options)
            continue
        if options["interval"] == "mean" and smoother in ("knn", "kernel", "kernelridge"):
            actual, expected = loaded.predict(recorded["new"], **options), pl.DataFrame(answer)
            assert_allclose(actual["prediction"], expected["prediction"], rtol=1e-9)
            assert (actual["upper"] >= expected["upper"]).all()
            continue
        actual, expected = loaded.predict(recorded["new"], **options), pl.DataFrame(answer)
        if options["interval"] == "mean" and smoother == "least-squares":
            # Version 0.2.0 used the wrong df. This file has the rows, which give the right ones.
            refitted = loaded.refit().predict(recorded["new"], **options)
            expected = expected.with_columns(refitted["lower", "upper"])
        assert_allclose(actual[expected.columns].drop("flag"), expected.drop("flag"), rtol=1e-9)
        assert actual["flag"].to_list() == expected["flag"].to_list()


@pytest.mark.parametrize(
    "make_fit",
    [
        lambda data: hm.ols("y ~ x", data, cov=hm.Cluster("g")),
        lambda data: hm.smooth("y ~ x + g", data, hm.KNN()),
        lambda data: hm.gls("y ~ x", data.with_row_index("i"), hm.AR1("i")),
    ],
)
def test_a_fit_survives_pickling(make_fit):
    fit = make_fit(DATA)
    copy = pickle.loads(pickle.dumps(fit))
    assert str(copy) == str(fit)
    assert_allclose(*(f.predict(NEW, interval="prediction").drop("flag") for f in (copy, fit)))
