import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import hatmatrix as hm
from hatmatrix.inference.covariance import cluster_compression
from hatmatrix.inference.df import cluster as cluster_df
from hatmatrix.inference.df import hc

CROSSED = "y ~ x + z + C(year)"
GROUPED = [
    hm.Cluster("firm"),
    hm.Cluster("firm", kind="CR1"),
    hm.Cluster("firm", kind="CR3"),
    hm.Cluster("firm", "year"),
    hm.HAC("year"),
]


def get_se(fit_or_inference):
    return np.array(list(fit_or_inference.se.values()))


def build_design_matrix(data, *factors):
    dummies = [pd.get_dummies(data[name], drop_first=True) for name in factors]
    return np.column_stack([np.ones(len(data)), data["x"], data["z"], *dummies]).astype(float)


def compute_se_and_df_by_definition(x, y, cluster, power):
    """Return standard errors and Satterthwaite's df from n × n matrices."""
    influence = np.linalg.pinv(x)
    residualizer = np.eye(len(y)) - x @ influence
    member = cluster == np.unique(cluster)[:, None]
    values, vectors = np.linalg.eigh(residualizer * (cluster == cluster[:, None]))
    adjustment = vectors / np.where(values > 1e-9, values, np.inf) ** power @ vectors.T
    parts = (influence @ adjustment)[:, None] * member @ residualizer
    g = parts @ parts.mT
    with np.errstate(invalid="ignore"):
        df = np.trace(g, axis1=1, axis2=2) ** 2 / (g**2).sum(axis=(1, 2))
    return np.linalg.norm(parts @ np.asarray(y), axis=1), df


@pytest.mark.parametrize("factors", [(), ("year",), ("year", "firm")])
def test_weighted_cr2_and_cr3_match_definition(engine, panel, factors, monkeypatch):
    monkeypatch.setattr(cluster_compression, "_BATCH_CELLS", 200)
    formula = " + ".join(["y ~ x + z", *(f"C({name})" for name in factors)])
    fit = hm.ols(formula, panel, weights="w", cov=hm.Cluster("firm"))
    root = np.sqrt(panel["w"].to_numpy())
    scaled = (
        build_design_matrix(panel, *factors) * root[:, None],
        panel["y"] * root,
        panel["number"].to_numpy(),
    )
    is_estimable = ~fit.to_frame()["term"].str.match(
        "firm|Intercept" if "firm" in factors else "firm"
    )
    actual = fit.to_frame()[["se", "df"]].to_numpy()
    assert_allclose(
        actual[is_estimable],
        np.transpose(compute_se_and_df_by_definition(*scaled, 0.5))[is_estimable],
        rtol=1e-8,
    )
    assert np.isnan(actual[~is_estimable]).all()
    jackknife = get_se(fit.inference(hm.Cluster("number", kind="CR3")))
    assert_allclose(
        jackknife[is_estimable],
        compute_se_and_df_by_definition(*scaled, 1)[0][is_estimable],
        rtol=1e-8,
    )


@settings(max_examples=40)
@given(st.lists(st.integers(2, 30), min_size=4, max_size=9), st.floats(-6, 6), st.integers(0, 99))
def test_cr2_matches_definition_for_any_sizes_units_and_order(sizes, magnitude, seed):
    rng = np.random.default_rng(seed)
    g = rng.permutation(np.repeat(rng.normal(size=len(sizes)), sizes))
    x, y = rng.lognormal(size=(2, len(g)))
    unit = 10**magnitude
    fit = hm.ols("y ~ x", {"x": (x + 1e4) * unit, "y": y, "g": g}, cov=hm.Cluster("g"))
    expected, df = compute_se_and_df_by_definition(np.column_stack([np.ones(len(g)), x]), y, g, 0.5)
    assert fit.to_frame().row(1)[2:4] == pytest.approx((expected[1] / unit, df[1]), 1e-7)


def test_cluster_accepts_list_of_columns():
    assert hm.Cluster(["firm", "year"]) == hm.Cluster("firm", "year")


def test_cr2_with_singleton_clusters_equals_hc2(panel):
    fit = hm.ols("y ~ x + z", panel.assign(own=range(len(panel))), cov="HC2")
    by_cluster = fit.inference(hm.Cluster("own"))
    assert_allclose(by_cluster.to_frame()[["se", "df"]], fit.to_frame()[["se", "df"]], rtol=1e-9)
    assert by_cluster.test("x, z").df_denom == pytest.approx(fit.inference().test("x, z").df_denom)


@pytest.mark.parametrize("cov", [*GROUPED, "HC3"], ids=str)
def test_counts_are_repeated_rows(engine, panel, cov):
    counted = hm.ols(CROSSED, panel, weights="w", counts="copies", cov=cov)
    repeated = hm.ols(CROSSED, panel.loc[panel.index.repeat(panel["copies"])], weights="w", cov=cov)
    assert_allclose(counted.to_frame()[["se", "df"]], repeated.to_frame()[["se", "df"]], rtol=1e-8)
    assert counted.cv_rmse == pytest.approx(repeated.cv_rmse)
    tests = [fit.inference().test("x = 1, z = 0") for fit in (counted, repeated)]
    assert tests[0].p == pytest.approx(tests[1].p)


@pytest.mark.parametrize("cov", GROUPED, ids=str)
def test_aliased_column_does_not_change_standard_errors(engine, panel, cov):
    full_rank, aliased = (hm.ols(f, panel, cov=cov) for f in ("y ~ x + z", "y ~ x + I(2 * x) + z"))
    assert_allclose(get_se(aliased), np.insert(get_se(full_rank), 2, np.nan), rtol=1e-9)


@pytest.mark.parametrize(
    "cov",
    [*GROUPED[:4], hm.Bootstrap(cluster="firm"), hm.Bootstrap("wild", cluster="firm")],
    ids=str,
)
def test_se_is_nan_for_one_treated_cluster_and_finite_for_two(engine, panel, cov):
    data = panel.assign(one=panel["firm"] == "f10", two=panel["firm"].isin(["f08", "f09"]))
    fit = hm.ols("y ~ x + two + I(one * (year > 2005)) + one", data, cov=cov)
    assert list(np.isnan(get_se(fit))) == [False, False, False, True, True]
    assert any("only one value of 'firm'" in note for note in fit.notes)
    assert np.isnan(fit.inference().test(list(fit.coef)[-2:]).p)


def test_newey_west_se_is_nan_for_single_time_dummy(engine, panel):
    fit = hm.ols("y ~ x + I(year == 2003)", panel, cov=hm.HAC("year", 2))
    assert list(np.isnan(get_se(fit))) == [False, False, True]


def test_a_negative_two_way_variance_is_replaced():
    rng = np.random.default_rng(0)
    a, b = np.divmod(np.arange(36), 6)
    data = {"a": a, "b": b, "y": (-1.0) ** (a + b) + rng.normal(size=36) / 10}
    fit = hm.ols("y ~ 1", data, cov=hm.Cluster("a", "b"))
    larger = max(fit.inference(hm.Cluster(name, kind="CR1")).se["Intercept"] for name in "ab")
    assert fit.se["Intercept"] == pytest.approx(larger)
    assert "is negative" in " ".join(fit.notes)
    interval = fit.predict({"a": [1]}, interval="mean")
    assert interval["upper"][0] == pytest.approx(fit.to_frame()["upper"][0])


def test_cluster_holdout_matches_refits(engine, panel):
    fit = hm.ols(CROSSED, panel, weights="w", cov=hm.Cluster("firm", kind="CR1"))
    x, y, w = build_design_matrix(panel, "year"), panel["y"].to_numpy(), panel["w"].to_numpy()
    errors = np.empty((2, len(y)))
    for name in set(panel["firm"]):
        out, root = (panel["firm"] == name).to_numpy(), np.sqrt(w * (panel["firm"] != name).values)
        errors[0, out] = (y - x @ np.linalg.lstsq(x * root[:, None], y * root)[0])[out]
        errors[1, out] = y[out] - np.average(y, weights=root**2)
    assert_allclose([fit.cv_rmse, fit.constant_cv_rmse], np.sqrt(errors**2 @ w / w.sum()))
    assert "each 'firm' left out" in " ".join(str(fit).split())

    class ResidualCollector(list):
        def update(self, block):
            self.append(fit._covariance_estimate.cluster_holdout.compute_residuals(block)[0])

        merge, finish = list.extend, list.copy

    assert_allclose(
        np.concatenate(fit.operator.scan_blocks(ResidualCollector, {"firm": "label"})), errors[0]
    )


def test_clusters_with_their_own_dummies_are_not_held_out(panel):
    fit = hm.ols("y ~ x + firm", panel, cov=hm.Cluster("firm"))
    assert fit.cv_rmse == hm.ols("y ~ x + firm", panel).cv_rmse
    assert "known clusters" in " ".join(str(fit).split())


def test_cr2_with_dominant_cluster_matches_closed_form():
    rng = np.random.default_rng(0)
    g = rng.permutation(np.append(np.zeros(1_000_000, int), np.arange(1, 100_001).repeat(2)))
    y = rng.normal(size=len(g))
    fit = hm.ols("y ~ 1", {"y": y, "g": g}, cov=hm.Cluster("g"))
    # For a mean, the adjustment of a cluster's summed residuals is a single number.
    sums, fractions = np.bincount(g, y - y.mean()), np.bincount(g) / len(g)
    assert fit.se["Intercept"] == pytest.approx(
        np.sqrt(sums**2 @ (1 / (1 - fractions))) / len(g), 1e-8
    )
    inflated = fractions**2 / (1 - fractions)
    square = fractions @ fractions + inflated.sum() ** 2 - inflated @ inflated
    assert fit.to_frame()["df"][0] == pytest.approx(1 / square, 1e-7)


def test_df_lower_bound_is_close_to_exact_df(monkeypatch):
    rng = np.random.default_rng(0)
    data = {
        "X": rng.lognormal(size=(3000, 3)),
        "y": rng.normal(size=3000),
        "g": np.arange(3000) // 5,
    }

    def all_df():
        fit = hm.ols("y ~ X", data, cov=hm.Cluster("g"))
        joint = [fit.inference(cov).anova()["df_denom"][0] for cov in (None, "HC3")]
        return np.append(fit.to_frame()["df"], joint), fit.inference().description

    exact, _ = all_df()
    monkeypatch.setattr(cluster_df, "_MAX_WORK", 0)
    monkeypatch.setattr(hc, "MAX_EXACT_ROWS", 0)
    bounded, description = all_df()
    assert ((0.8 * exact < bounded) & (bounded < exact)).all()
    assert "lower bound" in description


def test_missing_cluster_is_dropped_by_fit_and_rejected_by_inference(table_b):
    without_third = {**table_b, "x": [1, 2, None, 4, 5, 6, 7, 8]}
    missing_cluster = {**table_b, "g": ["a", "a", None, "b", "c", "c", "d", "d"]}
    for data in (without_third, missing_cluster):
        fit = hm.ols("y ~ x", data, cov=hm.Cluster("g", kind="CR1"))
        assert (fit.dropped, round(fit.se["x"], 6)) == (1, 0.025484)
    with pytest.raises(hm.DataError, match=r"'g' is missing in row 2 .* ols\(\.\.\., cov="):
        hm.ols("y ~ x", missing_cluster).inference(hm.Cluster("g"))


def test_integer_cluster_keys_with_null_match_across_blocks(engine, panel):
    data = pl.from_pandas(panel).with_columns(pl.col("number").shift(1).alias("g"))
    actual, expected = (hm.ols("y ~ x", rows, cov=hm.Cluster("g")) for rows in (data, data[1:]))
    assert_allclose(get_se(actual), get_se(expected))


@pytest.mark.parametrize(
    "cov",
    [hm.Cluster("k"), hm.Cluster("firm", "k"), hm.HAC("k"), hm.Bootstrap(cluster="k")],
    ids=str,
)
def test_single_group_raises(panel, cov):
    with pytest.raises(hm.DataError, match="'k' has the same value in every row"):
        hm.ols("y ~ x", panel.assign(k=1), cov=cov)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hm.Cluster("frim"), "Did you mean 'firm'"),
        (lambda: hm.Cluster("firm", kind="CR4"), "no kind of cluster"),
        (lambda: hm.Cluster("firm", knid="CR1"), "Did you mean 'kind'"),
        (lambda: hm.Cluster("firm", "year", kind="CR2"), "one cluster column"),
        (lambda: hm.Cluster([1, 2]), "name of a column"),
        (lambda: hm.Cluster(), "one column or two"),
        (lambda: "cluster", r"hm\.Cluster\('firm'\)"),
        (lambda: hm.HAC("firm"), "no order in time"),
        (lambda: hm.HAC("year", 11), "only 11 distinct times"),
        (lambda: hm.HAC("year", -1), "whole number"),
        (lambda: hm.Bootstrap("residual", cluster="firm"), "break up the clusters"),
        (lambda: hm.Bootstrap(draws=10**9), "100,000"),
    ],
)
def test_invalid_settings_raise(panel, make, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.ols("y ~ x", panel, cov=make())


def test_newey_west_with_sparse_columns_matches_definition(engine, panel):
    data = panel.assign(t=panel.index // 2)
    x, y = build_design_matrix(data, "year"), data["y"].to_numpy()
    influence = np.linalg.pinv(x) * (y - x @ np.linalg.lstsq(x, y)[0])
    kernel = np.maximum(1 - np.abs(data["t"].to_numpy() - data["t"].to_numpy()[:, None]) / 13, 0)
    actual = hm.ols(CROSSED, data, cov=hm.HAC("t", 12)).inference().vcov
    assert_allclose(actual, influence @ kernel @ influence.T * 200 / 187)
