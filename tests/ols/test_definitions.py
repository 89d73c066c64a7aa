"""Errors, degrees of freedom and weights, against their definitions on dense matrices."""

import math

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import hatmatrix as hm
from hatmatrix.inference.df import hc


def make_dummies(codes):
    return (codes[:, None] == np.unique(codes)[1:]).astype(float)


def compute_dense_hc3(x, y):
    """Return HC3 standard errors and Satterthwaite's df, from the full hat matrix."""
    influence = np.linalg.pinv(x)
    rest = np.eye(len(y)) - x @ influence
    a = influence / rest.diagonal()
    df = (a**2 @ rest.diagonal()) ** 2 / np.einsum("ji,ji->j", a**2 @ rest**2, a**2)
    return np.sqrt(a**2 @ (rest @ y) ** 2), df


def assert_slightly_conservative(df, exact):
    assert (df.to_numpy() <= exact * (1 + 1e-4)).all()
    assert (df.to_numpy() >= exact * 0.95).all()


def make_factor_data(n, correlated):
    rng = np.random.default_rng(1)
    g, k = rng.integers(30, size=n), np.minimum(rng.geometric(0.2, size=n), 12)
    g = np.where(rng.random(n) < 0.8 * correlated, 2 * k, g)
    x = rng.lognormal(size=n) + correlated * g
    return {"x": x, "g": g, "k": k, "w": rng.uniform(0.2, 3, n), "y": x * rng.normal(size=n) + g}


@pytest.mark.parametrize("n", [250, 1200])
@pytest.mark.parametrize("weighted", [False, True])
def test_small_data_get_exact_degrees_of_freedom(n, weighted, engine):
    data = make_factor_data(n, 0)
    root = np.sqrt(data["w"]) if weighted else np.ones(n)
    x = np.column_stack([np.ones(n), data["x"], make_dummies(data["g"])]) * root[:, None]
    actual = hm.ols("y ~ x + C(g)", data, weights="w" if weighted else None).to_frame()
    assert_allclose(
        actual.select("se", "df").to_numpy().T, compute_dense_hc3(x, data["y"] * root), rtol=1e-9
    )


@pytest.mark.parametrize("correlated", [0, 1])
def test_large_data_get_exact_se_and_close_df(correlated, engine):
    data = make_factor_data(3500, correlated)
    data["x"][:3] = [300, -200, 150]
    x = np.column_stack(
        [np.ones(3500), data["x"], make_dummies(data["g"]), make_dummies(data["k"])]
    )
    x = np.column_stack([x, make_dummies(data["k"]) * data["x"][:, None]])
    actual = hm.ols("y ~ x + C(g) + C(k) + x:C(k)", data).to_frame()
    se, df = compute_dense_hc3(x, data["y"])
    assert_allclose(actual["se"], se, rtol=1e-8)
    assert_slightly_conservative(actual["df"], df)


@pytest.mark.parametrize("correlated", [0, 1])
def test_sparse_shortcut_changes_df_by_under_one_percent(correlated, monkeypatch):
    data = make_factor_data(60_000, correlated)
    quick = hm.ols("y ~ x + C(g) + C(k)", data).to_frame()
    monkeypatch.setattr("hatmatrix.linear.residual_pass.MIN_SHORTCUT_COLUMNS", 10**6)
    full = hm.ols("y ~ x + C(g) + C(k)", data).to_frame()
    assert_allclose(quick["se"], full["se"], rtol=1e-12)
    assert_allclose(1 / quick["df"], 1 / full["df"], rtol=0.01, atol=1e-5)


def test_high_leverage_rows_over_budget_give_close_df(monkeypatch, engine):
    monkeypatch.setattr(hc, "_EXACT_BUDGET", 0)
    monkeypatch.setattr(hc, "_PASS_BUDGET", 0)
    g, (x, y) = np.arange(300) % 60, np.random.default_rng(0).normal(size=(2, 300))
    actual = hm.ols("y ~ x + C(g)", {"x": x, "g": g, "y": y}).to_frame()
    assert_slightly_conservative(
        actual["df"][2:], compute_dense_hc3(np.column_stack([x**0, x, make_dummies(g)]), y)[1][2:]
    )


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("cov", ["classical", "HC1", "HC2", "HC3"])
@pytest.mark.parametrize("n", [12, 400])
def test_counts_equal_repeated_rows(n, cov, weights, engine):
    data = pl.DataFrame(make_factor_data(n, 0)).with_columns(
        c=np.arange(n) % 4, g=pl.col("g") % (n // 20 + 2)
    )
    repeated = data[np.repeat(np.arange(n), data["c"])]
    formula = "y ~ scale(x) + C(g) + poly(w, 2) + I(x > median(x))"
    one, other = (
        hm.ols(formula, data, counts="c", weights=weights, cov=cov),
        hm.ols(formula, repeated, weights=weights, cov=cov),
    )
    assert_allclose(one.to_frame().drop("term"), other.to_frame().drop("term"), rtol=1e-7)
    for figure in ("n", "sigma", "loglik", "r2", "cv_rmse", "constant_cv_rmse"):
        assert getattr(one, figure) == pytest.approx(getattr(other, figure), rel=1e-9)
    assert one.observations()["row"].to_list() == np.flatnonzero(data["c"]).tolist()


def test_cv_rmse_equals_leave_one_out_refits(table_b, engine):
    x, y, w = (np.array(table_b[name], float) for name in "xyw")

    def compute_loo_residuals(degree):
        fits = (
            np.polyfit(np.delete(x, i), np.delete(y, i), degree, w=np.delete(w, i) ** 0.5)
            for i in range(8)
        )
        return np.array([y[i] - np.polyval(fit, x[i]) for i, fit in enumerate(fits)])

    fit = hm.ols("y ~ x", table_b, weights="w")
    assert_allclose(fit.observations()["loo_residual"], compute_loo_residuals(1))
    assert fit.cv_rmse == pytest.approx(np.average(compute_loo_residuals(1) ** 2, weights=w) ** 0.5)
    assert fit.constant_cv_rmse == pytest.approx(
        np.average(compute_loo_residuals(0) ** 2, weights=w) ** 0.5
    )
    assert_allclose(fit.observations()["leverage"].to_numpy()[[0, -1]], [0.2366, 0.6353], atol=5e-5)


def test_zero_weight_rows_are_dropped(table_b, engine):
    fit = hm.ols("y ~ x", {**table_b, "w": [1] * 5 + [0] * 3}, weights="w", cov="classical")
    assert (fit.n, round(fit.se["x"], 4)) == (5, 0.3464)
    assert "3 left out" in str(fit)
    assert list(hm.ols("y ~ g", {**table_b, "w": [0, 0] + [1] * 6}, weights="w").coef) == [
        "Intercept",
        "g[c]",
        "g[d]",
    ]


@pytest.mark.parametrize("cov", ["HC0", "HC3"])
def test_singleton_level_has_nan_robust_se(cov, table_b, engine):
    fit = hm.ols(
        "y ~ x + g", {**table_b, "y": [*table_b["y"][:7], 20], "g": list("aaaaaaab")}, cov=cov
    )
    assert math.isnan(fit.se["g[b]"])
    assert "leverage 1" in fit.notes[0]
    assert cov == "HC0" or round(fit.se["x"], 5) == 0.21747
    assert fit.observations()["loo_residual"].is_nan().to_list() == [False] * 7 + [True]
    assert fit.cv_rmse == pytest.approx(hm.ols("y ~ x", pl.DataFrame(table_b)[:7]).cv_rmse)


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_saturated_fit_has_coefficients_and_nan_se(rows, engine):
    data = pl.DataFrame({"x": [1.0, 2, 4], "z": [3.0, 1, 2], "y": [1.0, 5, 2]})[:rows]
    fit = hm.ols("y ~ x + z", data)
    assert fit.effective_df == rows
    assert_allclose(fit.observations()["fitted"], data["y"])
    assert all(map(math.isnan, [*fit.se.values(), fit.sigma, fit.cv_rmse]))
    assert "as many coefficients as rows" in str(fit)


def test_zero_column_is_aliased(engine):
    fit = hm.ols("y ~ 0 + x", {"x": [0, 0, 0], "y": [1, 2, 2]})
    assert (fit.aliased, fit.sigma) == (("x",), pytest.approx(3**0.5))


def test_nested_factors_and_slopes_on_years_match_a_dense_solve(engine):
    rng = np.random.default_rng(0)
    county, year = rng.integers(40, size=900), rng.integers(2000, 2004, size=900)
    data = {"county": county, "state": county // 4, "year": year, "y": rng.normal(size=900)}
    fit = hm.ols("y ~ C(state) * year + C(county)", data)
    x = np.column_stack(
        [
            year**0,
            make_dummies(county),
            make_dummies(county // 4) * (year[:, None] - 2002),
            year - 2002,
        ]
    )
    assert len(fit.aliased) == 9
    assert_allclose(fit.observations()["fitted"], x @ np.linalg.lstsq(x, data["y"])[0], atol=1e-10)
    assert_allclose(
        fit.to_frame()["se"][-9:], compute_dense_hc3(x, data["y"])[0][-10:-1], rtol=1e-8
    )
    assert fit.predict({"county": [0, 0], "state": [0, 1], "year": [2001] * 2})[
        "flag"
    ].to_list() == [None, "not estimable"]


def test_default_intervals_cover_under_heteroskedasticity():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1500):
        x = rng.lognormal(size=30)
        table = hm.ols("y ~ x", {"x": x, "y": x + x * rng.normal(size=30)}).inference().columns()
        covered += table["lower"][1] <= 1 <= table["upper"][1]
    assert 0.93 <= covered / 1500 <= 0.975


def test_results_are_bitwise_independent_of_thread_count(monkeypatch):
    data, tables = make_factor_data(300_000, 0), []
    for threads in "13":
        monkeypatch.setenv("HATMATRIX_THREADS", threads)
        tables.append(hm.ols("y ~ x + C(g)", data).to_frame())
    assert tables[0].equals(tables[1])
