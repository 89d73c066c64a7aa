"""``te(a, b)`` and ``s(x, by=g)``, against mgcv and known means."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from public import table

import hatmatrix as hm

MGCV = json.loads((Path(__file__).parents[1] / "oracle" / "interactions.json").read_text())
FORMULA = "y ~ te(a, b) + s(x, by = g)"


def simulate_rows(n, seed=0, sd=0.3):
    rng = np.random.default_rng(seed)
    (a, b, x), g = rng.uniform(size=(3, n)), rng.choice(list("uvw"), n)
    mean = np.sin(5 * a) * np.cos(4 * b) + np.select([g == "u", g == "v"], [np.sin(9 * x), x], 1)
    columns = {"a": a, "b": b, "x": x, "g": g, "w": rng.uniform(1, 3, n), "mean": mean}
    return pd.DataFrame(columns | {"y": mean + sd * rng.normal(size=n)})


def predict_values(fit, new):
    return fit.predict(new)["prediction"].to_numpy()


TRAIN, NEW = simulate_rows(300), simulate_rows(200, 1)


@pytest.mark.parametrize("case", MGCV, ids=lambda case: case["name"])
def test_held_out_rmse_is_within_three_percent_of_mgcv(case):
    data = table(case["package"], case["name"])[case["columns"]].dropna()
    y = data[case["columns"][0]].to_numpy()
    y, residuals = np.log(y) if case["formula"].startswith("log(") else y, []
    for step in case["steps"]:
        fold = np.arange(len(data)) * step % 10007 % 5
        for k in range(5):
            fit = hm.smooth(case["formula"], data[fold != k], hm.Spline())
            residuals.extend(y[fold == k] - predict_values(fit, data[fold == k]))
    best = min(case["rmse"], case["rmse_k10"] or np.inf)
    assert np.sqrt(np.mean(np.square(residuals))) < 1.03 * best


def test_weights_leverages_and_predictions_agree(engine):
    fit = hm.smooth(FORMULA, TRAIN, "spline", weights="w")
    hat, rows = fit.prediction_weights(TRAIN), fit.observations()
    np.testing.assert_allclose(hat.sum(axis=1), 1)
    np.testing.assert_allclose(rows["leverage"], hat.diagonal(), atol=1e-9)
    np.testing.assert_allclose(rows["fitted"], hat @ TRAIN.y, atol=1e-8)
    np.testing.assert_allclose(fit.prediction_weights(NEW) @ TRAIN.y, predict_values(fit, NEW))
    assert np.std(predict_values(fit, NEW) - NEW["mean"]) < 0.15


@pytest.mark.parametrize("engine", ["kernels"], indirect=True)
@pytest.mark.parametrize("terms", ["te(a, b) + s(x, by = g)", "s(x, by = C(k)) + s(a, by = b)"])
def test_streamed_file_equals_frame(terms, engine, monkeypatch, tmp_path):
    data = TRAIN.assign(k=np.arange(300) % 14)
    data.to_parquet(tmp_path / "rows.parquet", row_group_size=70)
    streamed = hm.smooth(f"y ~ {terms}", tmp_path / "rows.parquet", "spline")
    actual = streamed.predict(data, interval="mean")["upper"].to_numpy(), streamed.cv_rmse
    monkeypatch.undo()
    fit = hm.smooth(f"y ~ {terms}", data, "spline")
    np.testing.assert_allclose(actual[0], fit.predict(data, interval="mean")["upper"], atol=1e-5)
    assert actual[1] == pytest.approx(fit.cv_rmse, 1e-5)


def test_fit_is_invariant_to_units_order_and_reference():
    def change_units(data):
        return data.assign(a=data.a * 1e6 + 3e7, b=data.b * 1e-5, x=data.x + 2000, y=data.y * 1e3)

    expected = predict_values(hm.smooth(FORMULA, TRAIN, "spline"), NEW)
    formula = "y ~ s(x, by = C(g, ref = 'w')) + te(b, a)"
    fit = hm.smooth(formula, change_units(TRAIN[::-1]), "spline")
    np.testing.assert_allclose(predict_values(fit, change_units(NEW)) / 1e3, expected, atol=1e-5)


def test_counts_equal_repeated_rows():
    data = TRAIN.assign(count=np.arange(300) % 3)
    actual = hm.smooth(FORMULA, data, "spline", counts="count")
    expected = hm.smooth(FORMULA, data.loc[data.index.repeat(data["count"])], "spline")
    np.testing.assert_allclose(
        predict_values(actual, NEW), predict_values(expected, NEW), atol=1e-6
    )


def test_saved_and_pickled_fits_give_equal_intervals(tmp_path):
    fit = hm.smooth(FORMULA, TRAIN, "spline")
    fit.save(tmp_path / "model.json")
    for copy in (hm.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fit))):
        assert (repr(copy), copy.smoother) == (repr(fit), fit.smoother)
        for interval in ("mean", "prediction"):
            actual, expected = (model.predict(NEW, interval=interval) for model in (copy, fit))
            np.testing.assert_allclose(actual["upper"], expected["upper"], atol=1e-9)


def test_mean_interval_covers_true_mean():
    covered = []
    for seed in range(5):
        fit = hm.smooth(FORMULA, simulate_rows(500, seed + 2), "spline")
        bounds = fit.predict(NEW, interval="mean")
        covered.append((bounds["lower"] < NEW["mean"]) & (NEW["mean"] < bounds["upper"]))
    assert np.mean(covered) > 0.9


def test_plain_s_is_the_default_curve_and_k_limits_it():
    plain, explicit, limited = (
        hm.smooth(f"y ~ {term}", TRAIN, "spline") for term in ("x", "s(x)", "s(x, k = 3)")
    )
    np.testing.assert_array_equal(predict_values(plain, NEW), predict_values(explicit, NEW))
    assert limited.effective_df <= 3 < plain.effective_df


def test_numeric_by_multiplies_the_curve():
    data = TRAIN.assign(y=TRAIN.b * np.sin(6 * TRAIN.a) + 0.1 * (TRAIN.y - TRAIN["mean"]))
    fit = hm.smooth("y ~ s(a, by = b)", data, "spline")
    assert np.std(predict_values(fit, NEW) - NEW.b * np.sin(6 * NEW.a)) < 0.015
    assert any("by is numeric" in note for note in fit.notes)


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(1, 60), st.sampled_from([0, 1, 8]), st.floats(0, 3))
def test_bilinear_functions_are_reproduced_for_any_design(seed, n, digits, skew):
    rng = np.random.default_rng(seed)
    a, b = (rng.lognormal(0, skew, (2, n)) * rng.uniform(size=(2, 1))).round(digits)
    data = {"a": a, "b": b, "g": np.arange(n) ** 2 % 7 < 2, "y": rng.normal(size=n)}
    hat = hm.smooth("y ~ te(a, b) + s(a, by = g)", data, "spline").prediction_weights(data)
    a, b = a / (a.max() + 1), b / (b.max() + 1)
    functions = np.column_stack([np.ones(n), a, b, a * b])
    np.testing.assert_allclose(hat @ functions, functions, atol=1e-5)
    assert np.abs(np.linalg.eigvalsh(hat) - 0.5).max() < 0.5 + 1e-5


def test_compare_gives_other_smoothers_plain_terms():
    result = hm.compare(FORMULA, TRAIN, ["Linear", "Spline"])
    assert result.recommended == "Spline"
    assert any("Only Spline" in note for note in result.notes)


@pytest.mark.parametrize("name", ["Linear", "Ridge", "KNN", "Forest"])
def test_other_smoothers_reject_smooth_terms(name):
    with pytest.raises(hm.FormulaError, match=r"'te\(a, b\)' needs the Spline smoother"):
        hm.smooth(FORMULA, TRAIN, name)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("s(a, b)", "too many variables"),
        ("te(a, b, x)", "too many variables"),
        ("te(a)", "too few arguments"),
        ("te(a, a)", "same variable twice"),
        ("te(a, g)", "'g' must be one numeric column, and it is a factor"),
        ("s(poly(a, 2))", "has several"),
        ("s(a, by = 'g')", "without quotes"),
        ("s(a, bs = 'cr')", "no argument 'bs'"),
        ("te(a, b, k = c(4, 4, 4))", "k must be a number of knots"),
        ("s(a, k = 2)", "from 3 to 50"),
        ("s(a):g", "cannot be part of an interaction"),
        ("log(s(a))", "a term of its own"),
        ("te(a, b, k = 50) + te(a, x, k = 50)", "limit is 3,000"),
    ],
)
def test_invalid_smooth_terms_are_rejected(terms, message):
    with pytest.raises((hm.FormulaError, hm.LimitError), match=message):
        hm.smooth(f"y ~ {terms}", TRAIN, "spline")
