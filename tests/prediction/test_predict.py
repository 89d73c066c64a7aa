"""`predict` returns one row for each input row, null and flagged if it cannot be predicted."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hatmatrix as hm
from hatmatrix.prediction.intervals import compute_t_quantiles


def predict_flags(fit, new, **options):
    predicted = fit.predict(new, **options)
    undetermined = predicted["flag"].is_in(["missing", "unseen level", "not estimable"])
    for name in predicted.columns[:-1]:
        assert predicted[name].is_null().to_list() == undetermined.fill_null(False).to_list()
    return predicted["flag"].to_list()


def simulate_rows(n, seed=0):
    rng = np.random.default_rng(seed)
    x, w = rng.uniform(0, 2, n), rng.uniform(0.2, 5, n)
    return {
        "x": x,
        "w": w,
        "g": rng.choice(list("abcdefghijkl"), n),
        "y": x + rng.normal(size=n) / w**0.5,
    }


def test_level_without_interval_warns(table_b):
    with pytest.warns(hm.HatmatrixWarning, match="level=0.9 has no effect"):
        hm.ols("y ~ x", table_b).predict(table_b, level=0.9)


def test_row_violating_alias_relation_is_not_estimable(table_b, engine):
    fit = hm.ols("y ~ x + z", {**table_b, "z": [2 * x for x in table_b["x"]]})
    assert predict_flags(fit, {"x": [1, 1, 1], "z": [10, 2, 2.001]}) == [
        "not estimable",
        None,
        "not estimable",
    ]


def test_empty_interaction_cell_is_not_estimable(table_b, engine):
    fit = hm.ols("y ~ g * k", {**table_b, "k": list("uvuvuvuu")})
    assert predict_flags(fit, {"g": ["d", "c"], "k": ["v", "v"]}) == ["not estimable", None]


def test_unseen_levels_give_nulls_and_one_warning(table_b, engine):
    with pytest.warns(hm.HatmatrixWarning, match=r"'q' of 'g' \(200 rows\)") as caught:
        actual = predict_flags(
            hm.ols("y ~ x + g", table_b), {"x": [1] * 400, "g": ["q", "a"] * 200}
        )
    assert actual == ["unseen level", None] * 200
    assert len(caught) == 1
    assert caught[0].filename == __file__


def test_missing_and_invalid_rows_keep_their_index(engine):
    fit = hm.ols("y ~ log(x) + g + offset(w)", simulate_rows(300))
    new = {"g": ["a", "a", None, "a", "a"], "x": [1, None, 1, -1, 1], "w": [1, 1, 1, 1, None]}
    expected = [None, "missing", "missing", "not estimable", "missing"]
    assert predict_flags(fit, new, interval="prediction", quantiles=[0.5]) == expected
    assert predict_flags(fit, {"g": None, "x": None, "w": 1}) == ["missing"]
    assert fit.predict(pl.DataFrame(new)[:0], interval="mean").shape == (0, 5)


@pytest.mark.parametrize("terms", ["I(x - mean(x))", "scale(x)", "poly(x, 2)", "ns(x, 3) + g"])
def test_single_row_matches_batch(terms, engine):
    fit, new = hm.ols(f"y ~ {terms}", simulate_rows(200)), pl.DataFrame(simulate_rows(5, 1))
    single_row = fit.predict({"g": new["g"][3], "x": new["x"][3]}, interval="prediction")
    assert_allclose(
        single_row.drop("flag"), fit.predict(new, interval="prediction")[3].drop("flag"), rtol=1e-10
    )


def test_spline_extrapolation_is_flagged(table_b):
    assert predict_flags(hm.ols("y ~ bs(x, df = 4)", table_b), {"x": [4, 8.01]}) == [
        None,
        "extrapolation",
    ]


def test_scalar_input_is_broadcast(table_b):
    fit = hm.ols("y ~ x + g", table_b)
    assert fit.predict({"g": "b", "x": [3, 4]}).equals(fit.predict(table_b)[2:4])


def test_joint_extrapolation_is_flagged_despite_rare_level(engine):
    a, error_term, y = np.random.default_rng(0).normal(size=(3, 200))
    fit = hm.ols(
        "y ~ a + b + g",
        {"a": a, "b": a + 0.1 * error_term, "g": ["rare"] + ["usual"] * 199, "y": y},
    )
    assert predict_flags(fit, {"a": [1, 1], "b": [1, -1], "g": ["usual"] * 2}) == [
        None,
        "extrapolation",
    ]


def test_false_extrapolation_rate_is_below_two_percent():
    rng, fractions = np.random.default_rng(0), []
    for _ in range(20):
        fit = hm.ols("y ~ X", {"X": rng.normal(size=(1000, 5)), "y": rng.normal(size=1000)})
        fractions.append(
            fit.predict({"X": rng.normal(size=(2000, 5))})["flag"].is_not_null().mean()
        )
    assert 0.005 < np.mean(fractions) < 0.02


def test_new_columns_are_coerced_to_training_types():
    days = [datetime.date(2020, 1, 1 + k) for k in range(12)]
    data = {"day": days, "g": ["1", "2"] * 6, "k": [4, 6, 8] * 4, "t": [True] * 5 + [False] * 7}
    fit = hm.ols("y ~ day + g + C(k) + t", {**data, "y": np.sin(np.arange(12))})
    actual = fit.predict({"day": "2020-01-02", "g": 2, "k": 6.0, "t": 1})
    assert actual["prediction"][0] == pytest.approx(fit.observations()["fitted"][1])
    with pytest.raises(hm.DataError, match="'day' held dates"):
        fit.predict({"day": 3, "g": 2, "k": 6, "t": 1})
    with pytest.raises(hm.DataError, match="Did you mean 'Day'"):
        fit.predict({"Day": days[0]})


def test_mean_interval_uses_fit_covariance(engine):
    data = simulate_rows(150)
    fit, x = hm.ols("y ~ x", data, weights="w", cov="HC1"), np.array([[1, 0.1], [1, 1.9]])
    actual = fit.predict({"x": x[:, 1]}, interval="mean", level=0.8)
    se = np.sqrt(np.einsum("ij,jk,ik->i", x, fit.inference().vcov, x))
    assert_allclose(actual["upper"] - actual["prediction"], stats.t.ppf(0.9, 148) * se)


def test_mean_interval_covers_under_heteroskedasticity():
    rng, new, covered = np.random.default_rng(0), np.array([0.3, 1.6, 5]), 0
    for _ in range(500):
        x = rng.lognormal(size=40)
        actual = hm.ols("y ~ x", {"x": x, "y": x + x * rng.normal(size=40)}).predict(
            {"x": new}, interval="mean"
        )
        covered += (actual["lower"].to_numpy() <= new) & (new <= actual["upper"].to_numpy())
    assert (covered / 500 > 0.92).all()


@pytest.mark.parametrize("probability", [1e-6, 0.025, 0.5, 0.6, 0.995])
def test_tabulated_t_quantiles_match_scipy(probability):
    df = np.r_[np.geomspace(1, 1e9, 1_000), np.nan]
    actual = compute_t_quantiles(np.where(np.isnan(df), np.nan, 2.0), df, [probability])[0]
    assert_allclose(actual, 2 * stats.t.ppf(probability, df), rtol=1e-6, atol=1e-12)


def test_singleton_level_has_no_mean_interval(table_b):
    fit = hm.ols("y ~ x + g", {**table_b, "g": list("aaaaaaab")})
    with pytest.warns(hm.HatmatrixWarning, match="leverage 1"):
        actual = fit.predict({"x": [4, 8], "g": ["a", "b"]}, interval="mean")
    assert actual["lower"].is_null().to_list() == [False, True]


@pytest.mark.parametrize("method", ["local", "bootstrap"])
def test_methods_agree_under_gaussian_errors(method, engine):
    fit, new = hm.ols("y ~ x + g", simulate_rows(2000), weights="w"), simulate_rows(50, 1)
    for interval in ("mean", "prediction"):
        actual, classical = (
            fit.predict(new, interval=interval, level=0.9, method=m) for m in (method, "classical")
        )
        ratio = (actual["upper"] - actual["lower"]) / (classical["upper"] - classical["lower"])
        assert ratio.mean() == pytest.approx(1, abs=0.08)


def test_only_prediction_interval_requires_weight_column():
    fit = hm.ols("y ~ x", simulate_rows(200), weights="w")
    assert fit.predict({"x": 1}, interval="mean")["lower"][0] < 1.2
    with pytest.raises(hm.DataError, match="weighted by 'w'"):
        fit.predict({"x": 1}, interval="prediction")


def test_quantiles_are_named_ordered_and_match_bounds():
    actual = hm.ols("y ~ x", simulate_rows(500)).predict(
        {"x": [0.5, 1.5]}, interval="prediction", level=0.8, quantiles=[0.1, 0.5, 0.9]
    )
    assert actual.columns == ["prediction", "lower", "upper", "q0.1", "q0.5", "q0.9", "flag"]
    assert_allclose(actual.select("lower", "upper"), actual.select("q0.1", "q0.9"))
    assert (np.diff(actual.select("q0.1", "q0.5", "q0.9")) > 0).all()


def test_level_beyond_sample_size_warns(table_b):
    with pytest.warns(hm.HatmatrixWarning, match="rows"):
        hm.ols("y ~ x", table_b).predict({"x": 4}, interval="prediction", level=0.99)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"interval": "predict"}, "'prediction'"),
        ({"intervall": "mean"}, "'interval'"),
        ({"interval": "mean", "level": 95}, "0.95"),
        ({"method": "classical"}, "requires interval"),
        ({"quantiles": [10, 90]}, "fractions"),
        ({"original_units": True}, "abs"),
    ],
)
def test_invalid_option_raises_option_error(options, pattern, table_b):
    with pytest.raises(hm.OptionError, match=pattern):
        hm.ols("abs(y) ~ x", table_b).predict(table_b, **options)


def test_intercept_only_fit_predicts_every_row(table_b):
    assert (
        hm.ols("y ~ 1", table_b).predict(pd.DataFrame({"any": list("abc")}))["prediction"].tolist()
        == [4.625] * 3
    )
