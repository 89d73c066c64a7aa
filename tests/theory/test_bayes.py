"""Conjugate posteriors, against the textbook formulas and draws from the prior."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hatmatrix as hm
from hatmatrix.theory import Prior, bayes, beta_bernoulli


def make_sample(n=150, levels=3):
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, n))
    g = np.arange(n) % levels
    y = 1 + 2 * x - z + g / 2 + rng.normal(size=n)
    return pd.DataFrame({"x": x, "z": 30 * z, "g": g, "w": rng.uniform(1, 5, n), "y": y})


def to_array(mapping):
    return np.array(list(mapping.values()))


@pytest.mark.parametrize("sigma_df", [None, 4])
def test_posterior_matches_closed_form(sigma_df, engine):
    data = make_sample()
    X, y, w = np.column_stack([np.ones(150), data.x, data.z]), data.y.values, data.w.values
    mean, cov = np.array([3, 0, 0.1]), np.array([[1, 0.1, 0], [0.1, 0.04, 0], [0, 0, 0.01]])
    posterior = bayes(
        "y ~ x + z", data, Prior(mean, cov=cov, sigma=2, sigma_df=sigma_df), weights="w"
    )

    # The joint Gaussian of coefficients and responses, in units of the noise: no normal equations.
    marginal = X @ cov @ X.T / 4 + np.diag(1 / w)
    gain = np.linalg.solve(marginal, X @ cov / 4).T
    centre, spread = mean + gain @ (y - X @ mean), cov / 4 - gain @ X @ cov / 4
    surprise = (y - X @ mean) @ np.linalg.solve(marginal, y - X @ mean)
    law = stats.norm() if sigma_df is None else stats.t(154)
    variance = 4 if sigma_df is None else (4 * 4 + surprise) / 154

    assert_allclose(to_array(posterior.map), centre, rtol=1e-9)
    assert_allclose(posterior.cov, variance * spread * law.var(), rtol=1e-8)
    frame = posterior.to_frame(0.9)
    assert_allclose(frame.sd**2, posterior.cov.diagonal())
    assert_allclose(frame.upper, centre + law.ppf(0.95) * np.sqrt(variance * spread.diagonal()))
    for interval, own in (("mean", 0), ("prediction", 1 / w[:4])):
        scale = np.sqrt(variance * (own + np.diag(X[:4] @ spread @ X[:4].T)))
        lower = posterior.predict(data[:4], interval=interval).lower
        assert_allclose(lower, X[:4] @ centre + law.ppf(0.025) * scale)


def test_flat_prior_is_least_squares_with_classical_intervals():
    data, formula = make_sample(), "y ~ bs(x, df = 4) + scale(z) + C(g) + I(2 * z)"
    data.loc[7, "x"] = np.nan
    posterior, fit = bayes(formula, data, "flat"), hm.ols(formula, data, cov="classical")
    assert (posterior.n, posterior.dropped, posterior.sigma) == (149, 1, pytest.approx(fit.sigma))
    assert_allclose(posterior.to_frame().lower, fit.to_frame().lower)
    expected = fit.predict(data[5:9], interval="prediction", method="classical")
    pd.testing.assert_frame_equal(posterior.predict(data[5:9], interval="prediction"), expected)
    assert "neither the data nor the prior determine 'I(2 * z)'" in repr(posterior)


@pytest.mark.parametrize("formula", ["y ~ poly(x, 2) + z + C(g)", "y ~ 0 + x + z"])
@pytest.mark.parametrize(("alpha", "weights"), [(30, None), (None, None), (5, "w")])
def test_mode_under_a_ridge_prior_is_ridge(formula, alpha, weights, engine):
    data = make_sample(levels=12)
    posterior = bayes(formula, data, hm.Ridge(alpha), weights=weights)
    ridge = hm.smooth(formula, data, hm.Ridge(alpha), weights=weights)
    assert_allclose(posterior.predict(data[:5]).prediction, ridge.predict(data).prediction[:5])


def test_prior_determines_more_coefficients_than_rows():
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(5, 12)), rng.normal(size=5)
    posterior = bayes("y ~ 0 + X", {"X": X, "y": y}, Prior(precision=2))
    expected = X.T @ np.linalg.solve(X @ X.T + 2 * np.eye(5), y)
    assert_allclose(to_array(posterior.map), expected)
    assert posterior.df == 5
    assert posterior.predict({"X": np.ones((1, 12))})["prediction"][0] == pytest.approx(
        expected.sum()
    )


def test_regressor_offset_preserves_accuracy(engine):
    x, y = np.arange(200.0), np.random.default_rng(2).normal(size=200)
    posterior = bayes("y ~ x", {"x": 1.7e9 + x, "y": y}, Prior(precision=1e5))
    x -= x.mean()
    assert posterior.map["x"] == pytest.approx(x @ y / (x @ x + 1e5), rel=1e-11)


def test_prior_parameterizations_agree():
    same = [
        Prior(1, 0.5, sigma=2),
        Prior({"x": 1, "g": 1}, {"g[2]": 0.5, "g": 9, "x": 0.5, "g[1]": 0.5}, sigma=2),
        Prior([7, 1, 1, 1], [np.inf, 0.5, 0.5, 0.5], sigma=2),
        Prior(1, precision=16, sigma=2),
        Prior(1, precision=np.diag([0, 16, 16, 16]), sigma=2),
    ]
    first, *others = (bayes("y ~ x + C(g)", make_sample(), prior).to_frame() for prior in same)
    for other in others:
        pd.testing.assert_frame_equal(first, other)


def test_intercept_prior_equals_one_observation():
    posterior = bayes("y ~ 1", {"y": [1, 2, 3]}, Prior(6, 1, sigma=1))
    assert (posterior.map["Intercept"], posterior.cov[0, 0]) == pytest.approx((3, 1 / 4))


def test_intervals_cover_parameters_drawn_from_prior():
    rng, x, hits = np.random.default_rng(3), np.array([0, 1, 2, 3, 1.5]), []
    for _ in range(600):
        sigma = 2 * np.sqrt(3 / rng.chisquare(3))
        beta = rng.normal(1, 0.5 * sigma / 2, 2)
        y = beta[0] + beta[1] * x + rng.normal(0, sigma, 5)
        prior = Prior([1, 1], [0.5, 0.5], sigma=2, sigma_df=3)
        posterior = bayes("y ~ x", {"x": x[:4], "y": y[:4]}, prior)
        *_, lower, upper = posterior.to_frame(0.8).row(1)
        _, low, high, _ = posterior.predict({"x": 1.5}, interval="prediction", level=0.8).row(0)
        hits.append([lower < beta[1] < upper, low < y[4] < high])
    assert_allclose(np.mean(hits, axis=0), 0.8, atol=3 * np.sqrt(0.16 / 600))


def test_beta_posterior_has_the_closed_forms():
    posterior = beta_bernoulli(7, 10, 2, 2)
    assert (posterior.map, posterior.mean) == pytest.approx((8 / 12, 9 / 14))
    assert isinstance(posterior.map, float)
    assert posterior.interval(0.9) == pytest.approx(stats.beta(9, 5).interval(0.9))
    assert beta_bernoulli(0, 9).interval() == pytest.approx((1 - 0.975**0.1, 1 - 0.025**0.1))


def test_beta_boundary_modes_by_group():
    posterior = beta_bernoulli(
        [0, 4, 0, 0, 0], [4, 4, 0, 0, 0], [0.5, 0.5, 0.5, 1, 1], [0.5] * 4 + [1]
    )
    assert_allclose(posterior.map, [0, 1, np.nan, 1, np.nan])
    frame = beta_bernoulli(pd.Series({"a": 1, "b": 3}), 4).to_frame()
    assert (list(frame.group), list(frame["map"])) == (["a", "b"], [0.25, 0.75])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Prior(sd=1), "also needs sigma"),
        (lambda: Prior(sd=1, precision=1, sigma=1), "only one"),
        (lambda: Prior(precison=1), "Did you mean 'precision'"),
        (
            lambda: bayes("y ~ x + z", make_sample(), Prior({"x": 1}, precision={"z": 1})),
            "Give 'x'",
        ),
        (lambda: Prior(sigma=-1), "above zero"),
        (lambda: bayes("y ~ x", make_sample(), 3), "Pass one such as"),
        (lambda: bayes("y ~ x", make_sample(), Prior(mean=1)), "flat prior has no mean"),
        (lambda: bayes("y ~ x", make_sample(), Prior(precision={"xx": 1})), "Did you mean 'x'"),
        (lambda: bayes("y ~ x", make_sample(), Prior(precision=[1, 2, 3])), "model has 2"),
        (lambda: bayes("y ~ x", make_sample(), Prior(precision=-1)), "zero or more"),
        (lambda: bayes("y ~ x", make_sample(), Prior(sd=0, sigma=1)), "above zero"),
        (lambda: bayes("y ~ x", make_sample(), Prior(cov=np.ones((2, 2)), sigma=1)), "singular"),
        (lambda: bayes("y ~ x", make_sample(2)), "error variance is not estimable"),
        (lambda: bayes("y ~ x", {"x": [1], "y": [np.nan]}, Prior(precision=1)), "none of the"),
        (lambda: beta_bernoulli([1, 5], 4), r"successes\[1\] is 5"),
        (lambda: beta_bernoulli(0.5, 4), "count"),
        (lambda: beta_bernoulli(1, 4, a=0), "above zero"),
        (lambda: beta_bernoulli([1, 2], [3, 4, 5]), "shapes"),
        (lambda: beta_bernoulli(pd.Series([1, 2]), pd.Series([3, 4], [1, 0])), "same order"),
        (lambda: beta_bernoulli(1, 4).interval(95), "level"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        call()


@pytest.mark.parametrize("tied", [False, True])
def test_sparse_factor_posterior_matches_closed_form(engine, tied):
    rng = np.random.default_rng(5)
    g, h, x, y = rng.integers(12, size=400), rng.integers(10, size=400), *rng.normal(size=(2, 400))
    design = np.column_stack([np.ones(400), np.eye(12)[g, 1:], x, np.eye(10)[h, 1:]])
    precision, mean = np.diag(rng.uniform(1, 9, 22)) + 2.0 * tied, rng.normal(size=22)
    prior = Prior(mean, precision=precision, sigma=1)
    posterior = bayes("y ~ C(g) + x + C(h)", {"g": g, "h": h, "x": x, "y": y}, prior)
    cov = np.linalg.inv(design.T @ design + precision)
    assert_allclose(list(posterior.map.values()), cov @ (design.T @ y + precision @ mean))
    assert_allclose(posterior.cov, cov, atol=1e-14)


def test_file_notes_are_not_duplicated(tmp_path):
    (path := tmp_path / "t.csv").write_text("A title\n\nx,y\n1,2\n2,1\n3,5\n4,4\nTotal,12\n")
    notes = hm.ols("y ~ x", path).notes
    assert notes
    assert tuple(bayes("y ~ x", path, Prior(precision=1)).summary().notes) == notes


def test_range_error_names_column_or_prior():
    with pytest.raises(hm.DataError, match="values of 'x'"):
        bayes("y ~ x", {"x": [1e200, 2e200, 5e200], "y": [1, 2, 4]}, Prior(precision=1))
    with pytest.raises(hm.OptionError, match="prior is too tight"):
        bayes("y ~ x", {"x": [1, 2, 5], "y": [1, 2, 4]}, Prior(sd=1e-200, sigma=1))
