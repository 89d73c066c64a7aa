"""`original_units` inverts the whole response expression, and its prediction is still a mean."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from public import table

import hatmatrix as hm

RESPONSES = {
    "log(100 - y)": lambda y: np.log(100 - y),
    "sqrt(100 - y)": lambda y: np.sqrt(100 - y),
    "log(I(y + 1))": lambda y: np.log(y + 1),
    "log(2 * y + 1)": lambda y: np.log(2 * y + 1),
    "log(y, base = 0.5)": lambda y: -np.log2(y),
    "log10(max(y) + 1 - y)": lambda y: np.log10(y.max() + 1 - y),
    "log1p(y / 10)": lambda y: np.log1p(y / 10),
    "log(log(y))": lambda y: np.log(np.log(y)),
    "log(y / (100 - y))": lambda y: np.log(y / (100 - y)),
    "I(1 / y)": lambda y: 1 / y,
    "I((y^-0.5 - 1) / -0.5)": lambda y: (y**-0.5 - 1) / -0.5,
    "I((-y)^3)": lambda y: -(y**3),
    "I(2^(y / 50))": lambda y: 2 ** (y / 50),
    "exp(-y / 50)": lambda y: np.exp(-y / 50),
    "asinh(y)": np.arcsinh,
    "scale(log(y))": lambda y: (np.log(y) - np.log(y).mean()) / np.log(y).std(ddof=1),
    "I(5 - y / 1000)": lambda y: 5 - y / 1000,
}
_rng = np.random.default_rng(0)
X = _rng.uniform(-2, 2, 400)
DATA = {"x": X, "y": 80 + X + _rng.normal(size=400), "w": np.ones(400)}
NEW = {"x": [-1.0, 0.0, 1.0]}


@pytest.mark.parametrize("response", RESPONSES)
def test_response_is_inverted(response, tmp_path):
    hm.ols(f"{response} ~ x", DATA).save(tmp_path / "fit.json")
    fit = hm.load(tmp_path / "fit.json")
    actual = fit.predict(NEW, interval="mean", quantiles=[0.1, 0.7], original_units=True)
    assert_allclose(actual["prediction"], [79, 80, 81], atol=0.25)
    assert actual["prediction"].is_between(actual["lower"], actual["upper"], closed="none").all()
    # The oracle inverts the transform by interpolation between the training responses.
    y = np.sort(DATA["y"])
    transformed = RESPONSES[response](y)
    order, is_increasing = transformed.argsort(), transformed[-1] > transformed[0]
    for probability in 0.1, 0.7:
        quantile = fit.predict(NEW, quantiles=probability if is_increasing else 1 - probability)
        expected = np.interp(quantile[:, 1], transformed[order], y[order])
        assert_allclose(actual[f"q{probability}"], expected, atol=1e-3)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from(["log({} + 2)", "sqrt({})", "(3 * {})", "(7 / {})", "({} / (50 + {}))"]),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from(["I({})", "I(-{})"]),
)
def test_composed_transforms_are_inverted(templates, outermost):
    response = "y"
    for template in (*templates, outermost):
        response = template.replace("{}", response)
    data = {"g": ["a", "b"] * 20, "y": np.tile([3.0, 40.0], 20) + 1e-4 * X[:40]}
    actual = hm.ols(f"{response} ~ g", data).predict({"g": ["a", "b"]}, original_units=True)
    assert_allclose(actual["prediction"], [3, 40], rtol=1e-3)


@pytest.mark.parametrize(
    "response",
    ["abs(y)", "I(y^2)", "log(y / w)", "log(floor(y))", "I(y > 80)", "I(y * y)", "I(y + log(y))"],
)
def test_response_without_inverse_is_refused(response):
    with pytest.raises(hm.OptionError, match="original_units=True"):
        hm.ols(f"{response} ~ x", DATA).predict(NEW, original_units=True)


@pytest.mark.parametrize(
    ("response", "invert", "sd"),
    [("log(v)", np.exp, 0.5), ("log10(v)", lambda y: 10**y, 0.2), ("sqrt(v)", np.square, 0.5)],
)
def test_prediction_is_local_mean(response, invert, sd):
    rng, new = np.random.default_rng(0), np.array([0.3, 1.7])
    x, z = rng.uniform(0, 2, 10_000), rng.normal(size=10_000)
    fit = hm.ols(f"{response} ~ x", {"x": x, "v": invert(5 + x + sd * x * z)})
    expected = [invert(5 + at + sd * at * z).mean() for at in new]
    assert_allclose(fit.predict({"x": new}, original_units=True)["prediction"], expected, rtol=0.06)


def test_mean_of_rare_level_uses_its_own_variance():
    rng = np.random.default_rng(0)
    g = (np.arange(200_000) < 300).astype(int)
    y = np.exp(np.where(g, 1.0, 0.2) * rng.normal(size=len(g)))
    actual = hm.ols("log(y) ~ C(g)", {"g": g, "y": y}).predict({"g": [0, 1]}, original_units=True)
    assert actual["prediction"][0] == pytest.approx(y[300:].mean(), rel=0.005)
    assert actual["prediction"][1] == pytest.approx(y[:300].mean(), rel=0.05)


@pytest.mark.parametrize(
    ("name", "response", "regressors"),
    [
        ("PSID1976", "hours", "education + experience + age + youngkids"),
        ("CreditCard", "expenditure", "age + income + reports + owner"),
        ("Affairs", "affairs", "age + yearsmarried + rating + religiousness"),
    ],
)
def test_mean_of_zero_inflated_response_is_calibrated(name, response, regressors, tmp_path):
    rows = pl.from_pandas(table("AER", name))
    fit = hm.ols(f"log1p({response}) ~ {regressors}", rows[::2])
    fit.save(tmp_path / "fit.json")
    actual = hm.load(tmp_path / "fit.json").predict(rows[1::2], original_units=True)["prediction"]
    assert_allclose(actual, fit.predict(rows[1::2], original_units=True)["prediction"])
    assert actual.min() >= 0
    assert actual.mean() == pytest.approx(rows[response].mean(), rel=0.15)


def test_mean_of_outlying_row_is_within_its_quantiles():
    diamonds = pl.from_pandas(table("ggplot2", "diamonds"))
    is_outlying = (pl.col("z") == 0) | (pl.col("y") > 11) | (pl.col("z") > 8)
    fit = hm.smooth(
        "log(price) ~ .", diamonds.filter(is_outlying | (pl.row_index() % 8 == 0)), "Spline"
    )
    actual = fit.predict(diamonds.filter(is_outlying), quantiles=[0.05, 0.95], original_units=True)
    assert actual["prediction"].is_between(actual["q0.05"], actual["q0.95"]).all()


@pytest.mark.parametrize("sd", [1.0, 1.5])
def test_mean_interval_allows_for_estimated_smearing_factor(sd):
    rng, inside = np.random.default_rng(0), []
    expected = pl.Series(np.exp(np.array(NEW["x"]) + sd**2 / 2))
    for _ in range(150):
        x, z = rng.normal(size=(2, 1_000))
        fit = hm.ols("log(y) ~ x", {"x": x, "y": np.exp(x + sd * z)})
        actual = fit.predict(NEW, interval="mean", original_units=True)
        inside.append(expected.is_between(actual["lower"], actual["upper"]).mean())
    assert 0.93 <= np.mean(inside) <= 0.985
