"""Estimates equal averages of predictions, and their weights and variances follow by definition."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import hatmatrix as hm
from hatmatrix.prediction.effects.multiplicity import (
    compute_tukey_p_values,
    compute_tukey_quantiles,
)

FORMULA = "y ~ x * d + log(z) * g + I(x^2)"


def get_column(estimates, name="estimate"):
    return estimates.columns()[name]


def predict_rows(fit, data, **options):
    return np.asarray(fit.predict(data, **options)["prediction"], float)


def compute_slopes(fit, data, name, step=1e-6, **options):
    upper, lower = (data.assign(**{name: data[name] + shift}) for shift in (step, -step))
    return (predict_rows(fit, upper, **options) - predict_rows(fit, lower, **options)) / (2 * step)


@pytest.mark.parametrize(
    "terms",
    [
        "x * z * g + I(x^2):d",
        "poly(x, 3) * d + ns(z, 3) + bs(x, df = 4):z",
        "I(x / z) + I(z^x) + sqrt(z) + exp(-x) + scale(x):log1p(z)",
        "pmax(x, 0) + ifelse(d == 1, x^2, z) + abs(x - 1) + log(z, 2)",
        "x:C(g, Sum) + C(g, Sum) + z + offset(2 * log(z) + x)",
        "0 + g + i(t, x, ref = 0) + z",
    ],
)
def test_slopes_equal_differences_of_predictions(data, terms, engine):
    fit = hm.ols(f"y ~ {terms}", data)
    expected = [compute_slopes(fit, data, name).mean() for name in "xz"]
    assert_allclose(get_column(fit.estimate_effects(["x", "z"])), expected, rtol=1e-6)


@settings(max_examples=25)
@given(
    st.recursive(
        st.sampled_from(["x", "z", "2"]),
        lambda inner: (
            st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner)
            | st.builds("{}({})".format, st.sampled_from(["sin", "cos", "asinh"]), inner)
            | st.builds("({} / z)".format, inner)
        ),
        max_leaves=5,
    )
)
def test_any_expression_is_differentiated(expression):
    rng = np.random.default_rng(1)
    data = pd.DataFrame({name: rng.uniform(1, 2, 30) for name in "xyz"})
    fit = hm.ols(f"y ~ I(z^5 + x^5 * {expression})", data)
    expected = [compute_slopes(fit, data, name).mean() for name in "xz"]
    assert_allclose(get_column(fit.estimate_effects(["x", "z"])), expected, rtol=1e-5, atol=1e-8)


def test_groups_and_settings_equal_averages_of_predictions(data, engine):
    fit = hm.ols(FORMULA, data, weights="w")
    frame = fit.estimate_means("g", by="d", at={"z": [1, 2.5]}).to_frame()
    assert list(frame.columns[:4]) == ["term", "d", "z", "estimate"]
    assert len(frame) == 12
    for term, d, z, estimate in frame.iloc[:, :4].itertuples(index=False):
        rows = data[data.d == d].assign(g=term[2], z=z)
        assert estimate == pytest.approx(predict_rows(fit, rows).mean())


@pytest.mark.parametrize("cov", ["HC3", "classical", hm.Cluster("unit"), hm.HAC("unit")])
def test_effect_without_interaction_is_the_coefficient(data, cov):
    fit = hm.ols("y ~ x + g", data, cov=cov)
    expected = fit.to_frame().iloc[1:].reset_index(drop=True)
    pd.testing.assert_frame_equal(fit.estimate_effects().to_frame(), expected, rtol=1e-8)
    contrasts = hm.ols("y ~ x + g", data).inference(cov).estimate_contrast(list(expected.term))
    pd.testing.assert_frame_equal(contrasts.to_frame(), expected, rtol=1e-8)


def test_results_do_not_depend_on_the_reference_level(data):
    frames = [
        hm.ols(f"y ~ x * C(g, ref='{level}')", data).estimate_effects("x").to_frame()
        for level in "ac"
    ]
    pd.testing.assert_frame_equal(*frames, rtol=1e-9)


@pytest.mark.parametrize("clustered", [False, True])
def test_unconditional_variance_is_that_of_the_influence_function(data, clustered, engine):
    fit = hm.ols(FORMULA, data, cov=hm.Cluster("unit", kind="CR1") if clustered else "HC3")
    effect, rows, n = fit.estimate_effects("x"), fit.observations(), len(data)
    slopes = compute_slopes(fit, data, "x")
    scores, deviations = effect.get_weights()[0] * rows.residual, (slopes - slopes.mean()) / n
    if clustered:
        influence = scores * np.sqrt((n - 1) / (n - len(fit.coef))) + deviations
        expected = (np.bincount(data.unit, influence) ** 2).sum() * 30 / 29
    else:
        expected = ((scores / (1 - rows.leverage) + deviations * np.sqrt(n / (n - 1))) ** 2).sum()
    assert get_column(effect, "se")[0] ** 2 == pytest.approx(expected, rel=1e-6)


def test_large_data_get_the_variance_and_df_of_the_contrast():
    rng = np.random.default_rng(2)
    data = {name: rng.normal(size=6_000) for name in "xy"} | {"w": rng.uniform(1, 9, 6_000)}
    fit = hm.ols("y ~ x", data, weights="w")
    expected = fit.inference().columns()
    for name in ("se", "df"):
        assert get_column(fit.estimate_effects(), name)[0] == pytest.approx(expected[name][1])


@pytest.mark.parametrize("option", ["weights", "sampling_weights"])
def test_counts_equal_repeated_rows(data, option):
    repeated = data.loc[data.index.repeat(data.k)]
    frames = [
        hm.ols(FORMULA, rows, counts=counts, **{option: "w"}).estimate_effects(by="d").to_frame()
        for rows, counts in ((data, "k"), (repeated, None))
    ]
    pd.testing.assert_frame_equal(*frames, rtol=1e-8)


@pytest.mark.parametrize(
    "smoother",
    [
        *("linear", "constant", "ridge", "spline", "kernelridge"),
        *(hm.Kernel(bandwidth=1.0), hm.KNN(k=7), hm.Tree(), hm.Forest(trees=8, min_leaf=5)),
    ],
    ids=str,
)
def test_every_smoother_has_estimates_and_weights(data, smoother):
    fit = hm.smooth("y ~ x + g", data, smoother)
    means, effects = fit.estimate_means("g"), fit.estimate_effects(by="d")
    expected = [predict_rows(fit, data.assign(g=level)).mean() for level in "abc"]
    assert_allclose(get_column(means), expected)
    for estimates in (means, effects):
        assert_allclose(estimates.get_weights() @ data.y, get_column(estimates), atol=1e-7)
    has_interval = smoother in ("linear", "ridge", "spline")
    assert np.isfinite(get_column(effects, "lower")).all() == has_interval
    assert ("smoothing bias of this fit" in str(effects).replace("\n ", "")) != has_interval


def test_step_function_uses_a_stated_width(data):
    fit = hm.smooth("y ~ x + t", data, hm.Tree())
    effect = fit.estimate_effects("x", width=0.5)
    upper, lower = ((data.x + step).clip(data.x.min(), data.x.max()) for step in (0.25, -0.25))
    differences = predict_rows(fit, data.assign(x=upper)) - predict_rows(fit, data.assign(x=lower))
    assert get_column(effect)[0] == pytest.approx((differences / (upper - lower)).mean())
    assert "width of 0.5" in effect.notes[0]
    assert "width of 2" in fit.estimate_effects("t").notes[0]
    assert get_column(hm.ols("y ~ I(x > 0)", data).estimate_effects())[0] > 0.5


def test_original_units_equal_averages_of_predictions(data):
    fit = hm.ols("log(positive) ~ x * d + g", data)
    means = fit.estimate_means("d", original_units=True)
    expected = [predict_rows(fit, data.assign(d=d), original_units=True).mean() for d in (0, 1)]
    assert_allclose(get_column(means), expected)
    d, x = get_column(fit.estimate_effects(["d", "x"], original_units=True))
    assert d == pytest.approx(expected[1] - expected[0])
    assert x == pytest.approx(
        compute_slopes(fit, data, "x", 0.02, original_units=True).mean(), 1e-3
    )


def test_affine_response_is_inverted_exactly(data):
    actual = hm.ols("I(5 - y / 10) ~ x * g", data).estimate_effects(original_units=True)
    expected = hm.ols("y ~ x * g", data).estimate_effects()
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame(), rtol=1e-6)


def test_gls_weights_give_the_estimates(data):
    fit = hm.gls("y ~ x * d", data.assign(time=range(len(data))), hm.AR1("time", 0.5))
    for estimates in (fit.estimate_effects(), fit.estimate_contrast("x + x:d")):
        assert_allclose(estimates.get_weights() @ data.y, get_column(estimates))
    assert get_column(fit.estimate_contrast("x"), "se")[0] == pytest.approx(fit.se["x"])


def test_empty_cell_is_null_with_a_reason(data):
    fit = hm.ols("y ~ g * C(d)", data[(data.g != "c") | (data.d == 0)])
    means = fit.estimate_means("g")
    assert np.isnan(get_column(means)).tolist() == [False, False, True]
    assert "for 'g[c]': it is not estimable" in means.notes[0]
    assert np.isnan(means.get_weights()).all(axis=1).tolist() == [False, False, True]
    assert np.isfinite(get_column(fit.estimate_means("g", at={"d": 0}), "se")).all()


def test_contrast_of_aliased_coefficients_is_estimable_only_in_combination(data):
    fit = hm.ols("y ~ x + twice", data.assign(twice=2 * data.x))
    contrasts = fit.estimate_contrast(["x + 2 * twice", "x", "twice"])
    assert_allclose(get_column(contrasts), [hm.ols("y ~ x", data).coef["x"], np.nan, np.nan])


def test_undefined_derivative_does_not_affect_other_estimates(data):
    effects = hm.ols("y ~ x * d + sqrt(t)", data).estimate_effects(["x", "t"])
    assert np.isfinite(get_column(effects, "se")).tolist() == [True, False]
    assert "width=" in effects.notes[0]


def test_ill_conditioned_polynomial_keeps_its_digits(data):
    data = data.assign(year=2000 + data.t)
    raw, centred = (
        hm.ols(f"y ~ {name} + I({name}^2) + I({name}^3)", data).estimate_effects().to_frame()
        for name in ("year", "t")
    )
    assert_allclose(raw[["estimate", "se"]], centred[["estimate", "se"]], rtol=1e-6)


def test_explain_lists_the_largest_weights_and_sums_them_by_group(data, engine):
    effects = hm.ols(FORMULA, data).estimate_effects(["x", "d"])
    weights, rows = effects.get_weights(), effects.explain(top=3)
    assert list(rows.row) == list(np.argsort(-np.abs(weights))[:, :3].ravel())
    groups = effects.explain(by=["g", "d"]).query("term == 'd'")
    expected = data.assign(weight=weights[1], negative=weights[1].clip(max=0)).groupby(["g", "d"])
    assert_allclose(groups.weight, expected.weight.sum())
    assert_allclose(groups.negative_weight, expected.negative.sum())
    assert groups.contribution.sum() == pytest.approx(get_column(effects)[1])


def test_by_keeps_dates_declared_order_and_missing_values(data):
    size = pd.Categorical(np.where(data.d, "small", "large"), ["small", "large"])
    size[:5] = None
    day = pd.Timestamp("2020-01-01") + pd.to_timedelta(data.d, "D")
    fit = hm.ols("y ~ x * d", data.assign(size=size, day=day))
    assert fit.estimate_effects("x", by="size").columns()["size"] == ["small", "large", None]
    assert fit.estimate_effects("x", by="day").columns()["day"][1] == datetime.date(2020, 1, 2)


def test_matrix_and_boolean_inputs(data):
    columns = {"y": data.y, "X": data[["x", "z"]].to_numpy(), "d": (data.d == 1).to_numpy()}
    actual = hm.ols("y ~ X * d", columns).estimate_effects()
    assert actual.labels == ("X[0]", "X[1]", "d[True]")
    assert_allclose(
        get_column(actual), get_column(hm.ols("y ~ (x + z) * d", data).estimate_effects())
    )


def test_imputed_rows_get_the_slope_at_their_imputed_value(data):
    data.loc[::7, "x"] = np.nan
    fit = hm.ols("y ~ x + g", data, missing="impute")
    for options in ({}, {"width": 0.1}):
        assert get_column(fit.estimate_effects("x", **options))[0] == pytest.approx(fit.coef["x"])


def test_files_saved_models_and_pickles_give_the_same_estimates(data, tmp_path, engine):
    pl.from_pandas(data).write_parquet(tmp_path / "rows.parquet")
    fit = hm.ols(FORMULA, tmp_path / "rows.parquet")
    fit.save(tmp_path / "model.json", include_data=True)
    expected = hm.ols(FORMULA, data).estimate_effects(by="d")
    for actual in (
        fit.estimate_effects(by="d"),
        hm.load(tmp_path / "model.json").estimate_effects(by="d"),
        pickle.loads(pickle.dumps(expected)),
    ):
        assert_allclose(get_column(actual, "upper"), get_column(expected, "upper"))
        assert_allclose(actual.get_weights(), expected.get_weights(), atol=1e-12)


def test_contrast_needs_no_rows(data, tmp_path):
    fit = hm.ols(FORMULA, data)
    fit.save(tmp_path / "model.json")
    loaded = hm.load(tmp_path / "model.json")
    actual, expected = (each.estimate_contrast("x / x:d") for each in (loaded, fit))
    assert_allclose(get_column(actual, "upper"), get_column(expected, "upper"), rtol=1e-3)
    with pytest.raises(hm.NeedsRowsError):
        loaded.estimate_effects()


@pytest.mark.parametrize(("mean_count", "df"), [(3, 1.5), (5, 12.0), (40, 3_000.0)])
def test_tukey_distribution_equals_scipy(mean_count, df):
    t, df = np.array([0.5, 2.0, 4.0]), np.full(3, df)
    expected = stats.studentized_range.sf(t * np.sqrt(2), mean_count, df)
    assert_allclose(compute_tukey_p_values(t, df, mean_count), expected, rtol=1e-6)
    quantile = compute_tukey_quantiles(0.9, df, mean_count)[0] * np.sqrt(2)
    assert stats.studentized_range.cdf(quantile, mean_count, df[0]) == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("method", "argument", "options", "message"),
    [
        ("effects", "xx", {}, "Did you mean 'x'"),
        ("effects", "log(z)", {}, "Name a column"),
        ("effects", "x", {"at": {"g": "q"}}, "not a level"),
        ("effects", "x", {"at": {"z": "high"}}, "held numbers"),
        ("effects", "x", {"at": {"w": 1}}, "not a single input"),
        ("effects", "x", {"at": {"d": 1}, "by": "d"}, "both in by and in at"),
        ("effects", "x", {"by": "gg"}, "no column"),
        ("effects", "x", {"variance": "fixed"}, "conditional"),
        ("effects", "x", {"width": 0}, "positive number"),
        ("means", "x", {}, "Choose some"),
        ("means", "g", {"contrast": "all"}, "pairwise"),
        ("contrast", "x +", {}, "at its end"),
        ("contrast", "x, d", {}, "as a list"),
        ("contrast", "x" + "^2" * 99, {}, "limit"),
        ("contrast", [], {}, "Pass text"),
    ],
)
def test_invalid_arguments_are_named(data, method, argument, options, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        getattr(hm.ols(FORMULA, data), f"estimate_{method}")(argument, **options)


def test_plot_draws_each_interval(data):
    effects = hm.ols(FORMULA, data).estimate_effects(["x", "z"], by="g")
    axes = effects.plot().axes
    assert [each.get_title() for each in axes] == ["x", "z"]
    lower = [segment[0, 0] for each in axes for segment in each.collections[0].get_segments()]
    assert_allclose(lower, get_column(effects, "lower"))


def test_mean_interval_has_the_standard_error_of_the_mean(data):
    fit = hm.ols("y ~ x", data)
    expected = get_column(fit.estimate_contrast("Intercept + 2 * x"), "se")
    assert_allclose(fit.predict({"x": [2]}, interval="mean")["se"], expected)
    scaled = hm.ols("I(-y / 10) ~ x", data).predict(
        {"x": [2]}, interval="mean", original_units=True
    )
    assert_allclose(scaled["se"], expected)
