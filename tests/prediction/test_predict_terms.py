"""`predict_terms` against its definition, and against `predict`."""

import numpy as np
import pandas as pd
import pytest

import hatmatrix as hm


def simulate_rows(n, seed=0):
    rng = np.random.default_rng(seed)
    x, z, g = rng.uniform(0, 6, n), rng.normal(size=n), rng.choice(list("abcdefghijkl"), n)
    y = 2 * np.sin(x) + z + (g < "e") + 0.3 * rng.normal(size=n)
    return pd.DataFrame({"x": x, "z": z, "g": g, "w": rng.uniform(1, 3, n), "y": y})


TRAIN, NEW = simulate_rows(300), simulate_rows(20, 1)


def test_linear_terms_are_coefficients_times_centred_columns(engine):
    fit = hm.ols("y ~ x + g + x:z", TRAIN, weights="w")

    def compute_terms(rows):
        levels = [fit.coef.get(f"g[{level}]", 0.0) for level in rows.g]
        return np.array([fit.coef["x"] * rows.x, levels, fit.coef["x:z"] * rows.x * rows.z]).T

    actual = fit.predict_terms(NEW)
    assert list(actual) == ["baseline", "x", "g", "x:z"]
    expected = compute_terms(NEW) - np.average(compute_terms(TRAIN), 0, TRAIN.w)
    np.testing.assert_allclose(actual.iloc[:, 1:], expected, atol=1e-10)
    np.testing.assert_allclose(actual.baseline, np.average(TRAIN.y, weights=TRAIN.w))


@pytest.mark.parametrize(
    ("formula", "smoother"),
    [
        ("y ~ ns(x, 4) + g + offset(z)", "linear"),
        ("y ~ 0 + x + z + I(2 * z)", "linear"),
        ("y ~ 1", "linear"),
        ("y ~ x + z + g", "ridge"),
        ("y ~ x + z + g", "spline"),
        ("y ~ te(x, z) + g", "spline"),
    ],
)
def test_terms_sum_to_prediction_and_survive_saving(formula, smoother, engine, tmp_path):
    fit = hm.smooth(formula, TRAIN, smoother)
    terms = fit.predict_terms(NEW)
    np.testing.assert_allclose(terms.sum(axis=1), fit.predict(NEW).prediction, atol=1e-9)
    centred = fit.predict_terms(TRAIN).drop(columns=["baseline", "offset(z)"], errors="ignore")
    np.testing.assert_allclose(centred.mean(), 0, atol=1e-9)
    fit.save(tmp_path / "model.json")
    pd.testing.assert_frame_equal(hm.load(tmp_path / "model.json").predict_terms(NEW), terms)


def test_spline_terms_recover_each_curve():
    terms = hm.smooth("y ~ x + z + g", TRAIN, "spline").predict_terms(TRAIN)
    for name, curve in {"x": 2 * np.sin(TRAIN.x), "z": TRAIN.z, "g": 1.0 * (TRAIN.g < "e")}.items():
        assert np.std(terms[name] - curve) < 0.08


def test_row_without_prediction_is_null():
    new = {"x": [1.0, None, 2.0], "g": ["a", "a", "q"]}
    with pytest.warns(hm.HatmatrixWarning, match="never saw"):
        terms = hm.ols("y ~ x + g", TRAIN).predict_terms(new)
    assert terms.null_count().row(0) == (2, 2, 2)


def test_non_additive_fit_raises():
    with pytest.raises(hm.OptionError, match="For KNN, use explain"):
        hm.smooth("y ~ x", TRAIN, "knn").predict_terms(NEW)
