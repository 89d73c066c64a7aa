import io

import numpy as np
import pytest
from matplotlib.collections import PathCollection, QuadMesh
from matplotlib.figure import Figure

import hatmatrix as hm


def test_an_effect_is_the_prediction_with_the_others_at_typical_values(curved):
    fit = hm.ols("y ~ x + I(x^2) + z + g", curved)
    figure = fit.plot()
    assert isinstance(figure, Figure)
    assert len(figure.axes) == 3
    (axes,) = (axes for axes in figure.axes if axes.get_xlabel() == "x")
    x, curve = axes.lines[0].get_data()
    levels, sizes = np.unique(curved["g"], return_counts=True)
    others = {"z": np.sort(curved["z"])[199], "g": levels[sizes.argmax()]}
    new = {"x": x, **{name: np.full(len(x), value) for name, value in others.items()}}
    np.testing.assert_allclose(curve, fit.predict(new)["prediction"])


def test_the_smoothed_residuals_follow_the_missed_curve(curved):
    axes = hm.ols("y ~ x + z", curved).check().plot().axes[0]
    x, smooth = axes.lines[-1].get_data()
    assert axes.get_xlabel() == "x"
    assert np.abs(smooth - 2 * (x**2 - 1 / 3)).mean() < 0.15


@pytest.mark.parametrize("smoother", [hm.Linear(), hm.KNN(k=7)])
def test_the_weights_drawn_are_the_prediction_weights(curved, smoother):
    fit, new = hm.smooth("y ~ x + g", curved, smoother), {"x": [0.3], "g": ["b"]}
    points = fit.plot_weights(new).axes[0].collections[0].get_offsets()
    np.testing.assert_allclose(points.T, [curved["x"], fit.prediction_weights(new)[0]])
    with pytest.raises(hm.OptionError, match="Pass one"):
        fit.plot_weights(curved)
    with pytest.raises(hm.DataError, match="missing"):
        fit.plot_weights({"x": [np.nan], "g": ["b"]})


def test_many_rows_are_drawn_as_a_density():
    x, y = np.random.default_rng(0).normal(size=(2, 30_000))
    fit = hm.ols("y ~ x", {"x": x, "y": y})
    for figure in (fit.plot(), fit.check().plot()):
        kinds = {type(collection) for collection in figure.axes[0].collections}
        assert QuadMesh in kinds
        assert PathCollection not in kinds


def test_names_are_not_read_as_mathematics(curved):
    name, levels = r"$\nosuch{$", np.char.add(curved["g"], "$^^$")
    data = {
        name: curved["x"],
        "g": levels,
        "y": curved["y"] + 3 * curved["x"] * (curved["g"] == "a"),
    }
    fit = hm.ols(r"y ~ `$\\nosuch{$` + g", data)
    for figure in (fit.plot(), fit.check().plot()):
        figure.savefig(io.BytesIO(), format="png")
        assert name in [axes.get_xlabel() for axes in figure.axes]
