"""Gauss-Markov, and bias and variance: closed forms, and exact results against simulation."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import toeplitz

import hatmatrix as hm
from hatmatrix.theory import bias_variance, gauss_markov
from hatmatrix.theory.risk_result import MseDecomposition

x = np.linspace(0, 1, 25)
X = np.column_stack([np.ones(25), x])
FIGURES = ["squared_bias", "variance", "mse"]


def compute_true_mean(d):
    return np.sin(5 * d["x"])


def test_endpoint_slope_is_unbiased_and_inefficient():
    actual = gauss_markov(
        [[1, 0], [1, 1], [1, 2], [1, 3]], [[1, 0, 0, 0], [-1 / 3, 0, 0, 1 / 3]], 9
    )
    assert actual.unbiased is True
    assert_allclose(actual.covariance, [[9, -3], [-3, 2]])
    assert_allclose(actual.excess, [[2.7, -0.3], [-0.3, 0.2]])
    assert "Unbiased" in repr(actual)


@given(st.integers(0, 10**6), st.sampled_from(["equal", "uneven", "correlated"]))
def test_no_unbiased_estimator_beats_generalized_least_squares(seed, kind):
    rng = np.random.default_rng(seed)
    design, instruments, uneven = *rng.normal(size=(2, 9, 3)), rng.uniform(1, 5, 9)
    correlated = toeplitz(0.6 ** np.arange(9))
    noise, cov = {
        "equal": (None, np.eye(9)),
        "uneven": (uneven, np.diag(uneven)),
        "correlated": (correlated, correlated),
    }[kind]
    C = np.linalg.solve(instruments.T @ design, instruments.T)
    actual = gauss_markov(design, C, noise)
    best = np.linalg.inv(design.T @ np.linalg.solve(cov, design))
    assert actual.unbiased
    assert_allclose(actual.excess, C @ cov @ C.T - best, rtol=1e-7, atol=1e-10)
    assert np.linalg.eigvalsh(actual.excess)[0] > -1e-9


def test_shrinking_is_biased_and_has_less_variance():
    actual = gauss_markov([1, 1, 1, 1], [0.2] * 4)
    assert not actual.unbiased
    assert_allclose([actual.bias, actual.excess], [[[-0.2]], [[0.16 - 0.25]]])


def test_ill_conditioned_least_squares_has_no_excess_variance():
    years = np.vander(np.arange(1990.0, 2021), 3)
    actual = gauss_markov(years, np.linalg.pinv(years, 1e-20))
    assert actual.unbiased
    assert (actual.excess.diagonal() < 1e-12 * actual.covariance.diagonal()).all()


def test_ridge_has_the_closed_form(engine):
    wide = np.linspace(5, 6, 130)
    actual = bias_variance("y ~ x", {"x": wide}, [hm.Linear(), hm.Ridge(65)], {"x": 3}, 2)
    kept, spread = np.array([1, 130 / 195]), 130 * wide.var()
    slope, intercept = (actual.coefficients()[k::2] for k in (1, 0))
    assert_allclose(slope["bias"], 3 * (kept - 1), atol=1e-12)
    assert_allclose(slope["variance"], 4 * kept**2 / spread)
    assert_allclose(intercept["bias"], -5.5 * slope["bias"], atol=1e-11)
    assert_allclose(intercept["variance"], 4 / 130 + 5.5**2 * slope["variance"])
    assert_allclose(actual.variance, 4 * (1 + kept**2) / 130)
    assert_allclose(actual.squared_bias, 9 * (kept - 1) ** 2 * wide.var(), atol=1e-20)


def test_neighbours_have_the_closed_form():
    actual = bias_variance("y ~ x", {"x": range(9)}, hm.KNN(3), lambda d: d.x**2, 3, new={"x": [4]})
    assert (actual.squared_bias, actual.variance) == pytest.approx((4 / 9, 3))


def test_omitted_regressor_biases_predictions_and_missing_rows_are_dropped():
    data = pd.DataFrame({"x": [0, 0, np.nan, 1, 1], "g": list("ababa")})
    actual = bias_variance("y ~ x", data, "linear", lambda d: d["x"] + 2 * (d["g"] == "b"))
    assert actual.predictions()[["row", "bias"]].round(12).values.tolist() == [
        [0, 1], [1, -1], [3, -1], [4, 1]
    ]  # fmt: skip
    assert_allclose(actual.coefficients().truth, [1, 1])


def test_factors_offsets_and_files(tmp_path):
    data = pd.DataFrame({"g": list("aabbb"), "o": [1.0, 2, 3, 4, 9], "mu": [1.0, 2, 5, 6, 11]})
    data.to_csv(tmp_path / "design.csv", index=False)
    actual = bias_variance("y ~ g + offset(o)", tmp_path / "design.csv", hm.Linear(), "mu")
    assert (actual.squared_bias, actual.variance) == pytest.approx((0, 2 / 5))
    assert_allclose(actual.coefficients()["truth"], [0, 2], atol=1e-14)
    assert_allclose(actual.predictions()["truth"], data.mu)


@pytest.mark.parametrize(
    "smoother",
    [
        hm.Constant(),
        hm.Linear(),
        hm.Ridge(8),
        hm.KNN(4),
        hm.Spline(df=4),
        hm.Kernel(bandwidth=0.15),
        hm.KernelRidge(alpha=0.1, bandwidth=0.3),
    ],
)
def test_exact_results_match_simulation(smoother):
    setting = ("y ~ x", {"x": x}, smoother, compute_true_mean, lambda d: 0.2 + d["x"])
    new = {"x": [0.1, 0.55, 1.0]}
    exact, drawn = bias_variance(*setting, new=new), bias_variance(*setting, new=new, draws=300)
    assert (exact.to_frame()["draws"][0], drawn.to_frame()["draws"][0]) == (0, 300)
    for table in ("to_frame", "predictions"):
        ours, theirs = getattr(exact, table)(), getattr(drawn, table)()
        for name in FIGURES:
            # A squared bias near zero has a skewed estimate, of about this size.
            allowed = 4 * theirs[f"{name}_se"] + ours["variance"] / 300
            assert ((ours[name] - theirs[name]).abs() < allowed).all()


def test_tuned_smoothers_are_simulated(monkeypatch):
    monkeypatch.setattr("hatmatrix.theory.risk.DEFAULT_DRAWS", 5)
    data = {"x": x, "z": np.cos(40 * x)}
    smoothers = [hm.Ridge(), hm.Tree(leaves=2), hm.Spline(df={"z": 3}), hm.Spline(df=3)]
    actual = bias_variance("y ~ x + z", data, smoothers, compute_true_mean, 0.1)
    assert actual.to_frame()["draws"].to_list() == [5, 5, 5, 0]


def test_functions_and_smoothers_share_random_samples():
    estimators = {
        "ours": hm.Linear(),
        "coefficients": lambda X, y: np.linalg.lstsq(X, y)[0],
        "predictor": lambda X, y: lambda new: new @ np.linalg.lstsq(X, y)[0],
    }
    actual = bias_variance("y ~ x", {"x": x}, estimators, compute_true_mean, draws=20)
    assert_allclose(actual.mse, actual.mse[0])
    assert_allclose(actual.coefficients()["mse"][:2], actual.coefficients()["mse"][2:])


def test_monte_carlo_errors_are_the_jackknife():
    errors = np.random.default_rng(0).lognormal(size=(12, 3))
    left_out = [np.delete(errors, k, 0) for k in range(12)]
    figures = np.array(
        [
            [e.mean(0) ** 2 - e.var(0, ddof=1) / 11, e.var(0, ddof=1), (e**2).mean(0)]
            for e in left_out
        ]
    )
    actual = MseDecomposition.from_draws(errors)
    assert_allclose(actual.elementwise[3:], figures.std(axis=0) * 11**0.5)
    assert_allclose(actual.average[3:], figures.mean(axis=2).std(axis=0) * 11**0.5)


def test_the_plot_follows_the_tuning_parameter():
    actual = bias_variance("y ~ x", {"x": x}, [hm.Ridge(a) for a in (100, 0, 1)], compute_true_mean)
    (axes,) = actual.plot().axes
    assert axes.get_xlabel() == "alpha"
    assert_allclose(
        axes.lines[2].get_xydata().astype(float).T, [[0, 1, 100], actual.mse[[1, 2, 0]]]
    )
    named = bias_variance(
        "y ~ x", {"x": x}, {r"$\oops$": "linear", "b": "constant"}, compute_true_mean
    )
    named.plot("x").savefig(io.BytesIO())


def run_study(smoother="linear", truth=compute_true_mean, formula="y ~ x", **options):
    return bias_variance(formula, {"x": x}, smoother, truth, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gauss_markov(X, X), r"must have shape \(2, 25\)"),
        (lambda: gauss_markov(X[:, [1, 1]], X.T), r"determine 'X\[1\]'"),
        (lambda: gauss_markov(X, X.T, [1, 2]), "25 rows"),
        (lambda: gauss_markov(X, X.T, -1), "above zero"),
        (lambda: gauss_markov(X, X.T, np.ones((25, 25))), "singular"),
        (lambda: run_study(formula="log(y) ~ x"), "plain name"),
        (lambda: run_study(truth=[1, 2]), "Coefficients go by name"),
        (lambda: run_study(truth={"xx": 1}), "Did you mean 'x'"),
        (lambda: run_study(truth=x, new={"x": [1]}), "as a function"),
        (lambda: run_study(truth=lambda d: d["z"]), "no column 'z'"),
        (lambda: run_study(truth=np.where(x > 0, x, np.nan)), r"truth\[0\] is nan"),
        (lambda: run_study(sigma=-1), "zero or more"),
        (lambda: run_study(draws=1), "3 or more"),
        (lambda: run_study(draws=10**9), "Lower draws"),
        (lambda: run_study(draw=10), "Did you mean 'draws'"),
        (lambda: run_study([]), "empty"),
        (lambda: run_study(new={"x": []}), "no row of new"),
        (lambda: run_study(lambda X, y: [1, 2, 3]), "must give 2"),
        (lambda: run_study("constant").coefficients(), "no coefficients"),
    ],
)
def test_invalid_input_raises_specific_error(call, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        call()
