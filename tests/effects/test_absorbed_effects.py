"""With absorbed effects, estimates equal those of the fit with dummies."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hatmatrix as hm


@pytest.mark.parametrize("cov", ["HC3", "HC1", "classical"])
@pytest.mark.parametrize("variance", ["conditional", "unconditional"])
def test_estimates_equal_those_with_dummies(data, cov, variance):
    data = data.drop(index=[3, 20, 21])
    absorbed = hm.ols("y ~ x * g + log(z) | unit + t", data, weights="w", cov=cov)
    dummies = absorbed.refit(formula="y ~ x * g + log(z) + C(unit) + C(t)")
    for estimate in (
        lambda fit: fit.estimate_effects(["x", "g", "z"], by="d", variance=variance),
        lambda fit: fit.estimate_means("g", by="d", variance=variance),
        lambda fit: fit.estimate_contrast("x / log(z)"),
    ):
        actual, expected = estimate(absorbed), estimate(dummies)
        columns = ["estimate", "se"]
        assert_allclose(actual.to_frame()[columns], expected.to_frame()[columns], rtol=1e-6)
        assert_allclose(actual.get_weights(), expected.get_weights(), atol=1e-8)


def test_varying_slopes_enter_the_effect(data):
    absorbed = hm.ols("y ~ x + x:z | g[z]", data).estimate_effects().to_frame()
    dummies = hm.ols("y ~ x + x:z + g * z", data).estimate_effects(["x", "z"]).to_frame()
    assert_allclose(absorbed[["estimate", "se"]], dummies[["estimate", "se"]], rtol=1e-6)


def test_clustered_mean_includes_the_variation_of_the_effects(data):
    data = data.assign(y=data.y + np.random.default_rng(0).normal(size=30).repeat(8) * 20)
    fit = hm.ols("y ~ x + g | unit", data)
    expected = data.groupby("unit").y.mean().sem()
    assert_allclose(fit.estimate_means("g").to_frame().se, expected, rtol=0.02)
    conditional = fit.estimate_means("g", variance="conditional")
    assert conditional.to_frame().se.isna().all()
    assert "absorbed effects" in conditional.notes[0]
    with pytest.raises(hm.OptionError, match="is absorbed"):
        fit.estimate_means("unit")


def test_original_units_equal_averages_of_predictions(data):
    fit = hm.ols("log(positive) ~ x + d | unit", data)
    means = [fit.predict(data.assign(d=d), original_units=True).prediction.mean() for d in (0, 1)]
    effect = fit.estimate_effects("d", original_units=True).to_frame()
    assert effect.estimate[0] == pytest.approx(means[1] - means[0])
    assert effect.se[0] > 0


def test_early_adopters_get_negative_weight_in_late_periods():
    panel = pd.DataFrame({"unit": np.arange(20).repeat(10), "year": np.tile(np.arange(10), 20)})
    panel["treated"] = 1 * (panel.year >= np.where(panel.unit < 10, 2, 7))
    panel["y"] = np.random.default_rng(0).normal(size=200)
    contrast = hm.ols("y ~ treated | unit + year", panel).estimate_contrast("treated")
    by_status = contrast.explain(by="treated")
    assert_allclose(by_status.weight, [-1, 1])
    assert by_status.negative_row_count[1] == 30
    cells = contrast.explain(by=["treated", "unit", "year"]).query("treated == 1 and weight < 0")
    assert (set(cells.unit), set(cells.year)) == (set(range(10)), {7, 8, 9})
