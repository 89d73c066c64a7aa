"""Each assumption fails when it is broken, and the conclusions follow."""

import numpy as np
import pytest
from scipy import signal, stats

import hatmatrix as hm


def fit_with_errors(errors, n=600, seed=0, **options):
    rng = np.random.default_rng(seed)
    x, t = rng.uniform(1, 5, n), np.arange(n)
    columns = {"x": x, "t": t, "firm": t // 10, "w": x**-2.0, "y": x + errors(rng, x)}
    order = rng.permutation(n)
    return hm.ols("y ~ x", {name: values[order] for name, values in columns.items()}, **options)


def draw_normal(rng, x):
    return rng.normal(size=len(x))


def get_failed(check):
    return [name for name, result in check.assumptions.items() if result.holds is False]


def get_trusted(check):
    return [name for name, result in check.trust.items() if result.trusted]


def test_iid_normal_errors_rarely_fail_an_assumption():
    options = [{"time": "t"}, {"cluster": "firm"}] * 50
    checks = [
        fit_with_errors(draw_normal, 100, seed).check(**option)
        for seed, option in enumerate(options)
    ]
    assert sum(bool(set(get_failed(check)) - {"mean"}) for check in checks) <= 7
    assert fit_with_errors(draw_normal).check().assumptions["independence"].holds is None
    assert len(get_trusted(fit_with_errors(draw_normal).check())) == 3


def test_heteroskedasticity_invalidates_classical_se_unless_weighted():
    def errors(rng, x):
        return x * draw_normal(rng, x)

    check = fit_with_errors(errors).check()
    assert "even spread" in get_failed(check)
    assert get_trusted(check) == ["predictions", "robust errors"]
    assert get_failed(fit_with_errors(errors, weights="w").check()) == []


@pytest.mark.parametrize(
    ("errors", "option", "cov", "correlation"),
    [
        (
            lambda r, x: r.normal(size=60).repeat(10) + draw_normal(r, x),
            "cluster",
            hm.Cluster("firm"),
            0.5,
        ),
        (lambda r, x: signal.lfilter([1], [1, -0.6], draw_normal(r, x)), "time", hm.HAC("t"), 0.6),
    ],
)
def test_dependent_rows_need_a_matching_covariance(errors, option, cov, correlation):
    check = fit_with_errors(errors).check(**{option: "t" if option == "time" else "firm"})
    assert get_failed(check) == ["independence"]
    assert check._statistics.correlations[0].value == pytest.approx(correlation, abs=0.1)
    # Autocorrelation could also be an omitted season, so predictions are not trusted.
    expected = [] if option == "time" else ["predictions"]
    assert get_trusted(check) == expected
    assert get_trusted(fit_with_errors(errors, cov=cov).check()) == [*expected, "robust errors"]
    other = fit_with_errors(errors, cov=hm.Cluster("x")).check(cluster="firm")
    assert not other.trust["robust errors"].trusted


@pytest.mark.parametrize("n", [25, 600])
def test_normality_p_value_matches_scipy(n):
    fit = fit_with_errors(lambda rng, x: rng.exponential(size=len(x)), n)
    rows = fit.observations()
    standardized = (rows["residual"] / (1 - rows["leverage"]).sqrt()).to_numpy()
    tails = fit.check().assumptions["Gaussian tails"]
    assert tails.p == pytest.approx(stats.normaltest(standardized).pvalue, rel=1e-6)
    assert tails.holds == (tails.p >= 0.01)


def test_influential_row_is_reported_by_input_index(engine):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 200))
    x[3], x[150], y[150] = np.nan, 30, 30
    fit = hm.ols("y ~ x", {"x": x, "y": y})
    check = fit.check()
    assert "row 150 " in check.assumptions["no dominant row"].detail
    assert get_trusted(check) == []
    expected = fit.observations().sort("cooks_distance", descending=True).head(10)
    for name, values in check.influential_rows.items():
        np.testing.assert_allclose(values, expected[name])


@pytest.mark.parametrize("weights", [None, "w"])
def test_cluster_fixed_effects_make_independence_untestable(curved, weights):
    fit = hm.ols("z ~ x + C(firm)", curved, weights=weights)
    check = fit.check(cluster="firm")
    assert check.assumptions["independence"].holds is None
    assert get_trusted(check) == ["predictions"]
    fit = hm.ols("z ~ x + C(firm)", curved, weights=weights, cov=hm.Cluster("firm"))
    assert get_trusted(fit.check()) == ["predictions", "robust errors"]


@pytest.mark.parametrize("shape", [lambda t: 10 * (t > 95), lambda t: 5 * np.sin(t * np.pi / 6)])
def test_time_pattern_confounded_with_autocorrelation_is_inconclusive(shape):
    t, errors = np.arange(192.0), np.random.default_rng(0).normal(size=192)
    check = hm.ols("y ~ t", {"t": t, "y": shape(t) + errors}, cov=hm.HAC("t")).check()
    assert "cannot be distinguished from correlated errors" in check.verdict
    assert "predictions" not in get_trusted(check)
    white_noise = hm.ols("y ~ t", {"t": t, "y": errors}, cov=hm.HAC("t")).check()
    assert "predictions" in get_trusted(white_noise)


@pytest.mark.parametrize(
    ("formula", "cov", "expected"),
    [
        ("y ~ x", hm.Cluster("third", kind="CR1"), False),
        ("y ~ x", hm.Cluster("firm", kind="CR1"), True),
        ("walk ~ other_walk", hm.HAC("t", lags=2), False),
        ("walk ~ other_walk", hm.HAC("t"), True),
        ("walk ~ t", hm.HAC("t"), False),
        ("y ~ x", hm.HAC("t", lags=4), True),
    ],
)
def test_robust_se_is_trusted_only_if_the_estimator_is_reliable(formula, cov, expected):
    t, (x, y, *steps) = np.arange(300), np.random.default_rng(0).normal(size=(4, 300))
    walk, other_walk = np.cumsum(steps, axis=1)
    data = {"t": t, "x": x, "y": y, "third": t // 100, "firm": t // 5}
    fit = hm.ols(formula, {**data, "walk": walk, "other_walk": other_walk}, cov=cov)
    assert fit.check().trust["robust errors"].trusted is expected
