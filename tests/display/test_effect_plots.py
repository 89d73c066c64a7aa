import io
import warnings

import numpy as np
import polars as pl
import pytest

import hatmatrix as hm
from hatmatrix.diagnostics.effect_plots import make_effect_panels
from hatmatrix.display.labels import wrap_label


def test_curves_by_level_equal_predictions_in_original_units(wages):
    fit = hm.ols("log(wage) ~ x * g", wages)
    (panel,), _ = make_effect_panels(fit, 9, "x", "g", original_units=True, level=0.8)
    assert [series.label for series in panel.series] == ["a", "b", "c"]
    for level, x, estimate, _ in panel.series:
        new = {"x": x, "g": [level] * len(x)}
        expected = fit.predict(new, interval="mean", level=0.8, original_units=True)
        np.testing.assert_allclose(estimate, expected["prediction", "lower", "upper"].to_numpy().T)
    with pytest.raises(hm.OptionError, match="Did you mean 'x'"):
        fit.plot("xx")


def test_omitted_levels_are_counted_and_the_largest_are_kept():
    g = np.repeat(np.arange(30), 40 - np.arange(30))
    y = 9.0 * (g == 29) - 9.0 * (g == 28) + np.random.default_rng(0).normal(size=len(g))
    (panel,), _ = make_effect_panels(hm.ols("y ~ C(g)", {"g": g, "y": y}), 9)
    assert {"0", "1", "28", "29"} <= set(panel.levels)
    assert panel.note.startswith("12 of 30 levels")
    assert (panel.estimate.lower < panel.estimate.upper).all()


@pytest.mark.parametrize("formula", ["y ~ x | unit", "y ~ x + C(unit)"])
def test_band_under_fixed_effects_is_that_of_the_slope(panel, formula):
    fit = hm.ols(formula, panel, cov=hm.Cluster("unit"))
    (curve,), _ = make_effect_panels(fit, 9, "x")
    slope = fit.to_frame().filter(term="x")
    distance = np.abs(curve.grid - np.sort(panel["x"])[239])
    expected = distance * (slope["upper"][0] - slope["lower"][0])
    np.testing.assert_allclose(curve.estimate.upper - curve.estimate.lower, expected, atol=1e-9)


def test_collinear_inputs_are_named_and_the_others_drawn(wages):
    data = wages.with_columns(total=pl.col("x") + pl.col("k"))
    (panel,), note = make_effect_panels(hm.ols("wage ~ x + k + total + g", data), 9)
    assert np.isfinite(panel.estimate).all()
    assert note.endswith("x, k and total.")


def test_tensor_product_is_a_surface_and_by_smooth_has_a_curve_for_each_level(wages):
    data = wages.with_columns(z=np.random.default_rng(1).uniform(size=300))
    fit = hm.smooth("wage ~ te(x, z)", data, hm.Spline())
    (surface,), _ = make_effect_panels(fit, 9)
    x, z = (grid.ravel() for grid in np.meshgrid(*surface.grids, indexing="ij"))
    expected, actual = fit.predict({"x": x, "z": z})["prediction"], surface.values.ravel()
    assert np.isfinite(actual).mean() > 0.9
    np.testing.assert_allclose(actual, np.where(np.isnan(actual), np.nan, expected))
    legend = hm.smooth("wage ~ s(x, by=g)", data, hm.Spline()).plot("x").axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["a", "b", "c"]


def test_ticks_are_integers_and_labels_have_glyphs_and_are_complete(wages):
    long_name = "a rather long level name that needs several lines"
    data = wages.with_columns(pl.col("g").replace({"a": "東京", "b": "Москва", "c": long_name}))
    figure = hm.ols("wage ~ k + g", data).plot(["k", "g"])
    with warnings.catch_warnings(action="error"):  # Matplotlib warns of a missing glyph.
        figure.savefig(io.BytesIO(), format="png")
    assert not (figure.axes[0].get_xticks() % 1).any()
    names = [label.get_text().replace("\n", " ") for label in figure.axes[1].get_yticklabels()]
    assert names[:2] == [long_name, "Москва"]
    assert wrap_label("total_basement_area", 15) == "total_basement_\narea"
