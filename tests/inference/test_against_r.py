import numpy as np
import pytest
from numpy.testing import assert_allclose
from public import table
from scipy import stats

import hatmatrix as hm

PRODUC = "log(gsp) ~ log(pcap) + log(pc) + log(emp) + unemp"
WITHIN = PRODUC + " + state + C(year)"
TWO = "log(pcap) = log(pc), unemp = -0.01"
PRESTIGE = "prestige ~ education + log(income) + type"


def get_test_statistics(test):
    return [test.statistic, test.df_num, test.df_denom, test.p]


@pytest.mark.parametrize(
    ("case", "name", "formula", "cluster", "weights"),
    [
        ("produc_by_region", "Produc", PRODUC, "region", None),
        ("produc_by_state", "Produc", PRODUC, "state", None),
        ("produc_weighted", "Produc", PRODUC, "region", "emp"),
        ("produc_within", "Produc", WITHIN, "state", None),
        ("grunfeld", "Grunfeld", "inv ~ value + capital", "firm", None),
    ],
)
def test_cluster_standard_errors_match_r(oracle, engine, case, name, formula, cluster, weights):
    data = table("plm", name)
    fit = hm.ols(formula, data, weights=weights, cov=hm.Cluster(cluster))
    rows = slice(1, 5) if formula == WITHIN else slice(None)
    for column, expected in oracle[case]["CR2"].items():
        assert_allclose(fit.to_frame()[column][rows], expected, rtol=1e-7)
    for kind in ("CR1", "CR3"):
        actual = fit.inference(hm.Cluster(cluster, kind=kind)).to_frame()[rows]
        df = data[cluster].nunique() - 1
        assert_allclose(actual["se"], oracle[case][kind], rtol=1e-7)
        assert (actual["df"] == df).all()
        assert_allclose(actual["p"], 2 * stats.t.sf(abs(actual["t"]), df), rtol=1e-7)


def test_two_way_covariance_matches_r(oracle):
    fit = hm.ols("y ~ x", table("sandwich", "PetersenCL"), cov=hm.Cluster("firm", "year"))
    assert_allclose(fit.inference().vcov, oracle["two_way"], rtol=1e-7)
    assert list(fit.to_frame()["df"]) == [9, 9]


def test_newey_west_matches_r_for_shuffled_rows(oracle, engine):
    fit = hm.ols("value ~ time", table("datasets", "Nile").sample(frac=1, random_state=0))
    for lags, expected in zip([0, 4, 12], oracle["newey_west"], strict=True):
        assert_allclose(fit.inference(hm.HAC("time", lags)).vcov, expected, rtol=1e-7)
    assert_allclose(fit.inference(hm.HAC("time", 12)).to_frame()["df"], 1.5 * 100 / 13)


def test_driscoll_kraay(oracle, engine):
    fit = hm.ols(PRODUC, table("plm", "Produc"), cov=hm.HAC("year", 3))
    assert_allclose(list(fit.se.values()), oracle["driscoll_kraay"], rtol=1e-7)
    assert "Driscoll-Kraay" in fit.inference().description


def test_joint_tests_with_clusters(oracle, engine):
    data, expected = table("plm", "Produc"), oracle["joint"]
    fit = hm.ols(PRODUC, data, cov=hm.Cluster("region"))
    assert_allclose(get_test_statistics(fit.inference().test(TWO)), expected["CR2"], rtol=1e-7)
    slopes = fit.inference(hm.Cluster("state")).test(list(fit.coef)[1:])
    assert_allclose(get_test_statistics(slopes), expected["CR2_by_state"], rtol=1e-7)
    within = hm.ols(WITHIN, data, cov=hm.Cluster("state")).inference().test(list(fit.coef)[1:4])
    assert_allclose(get_test_statistics(within), expected["CR2_within"], rtol=1e-7)
    for name, cov, df in [
        ("CR1", hm.Cluster("region", kind="CR1"), 8),
        ("classical",) * 2 + (811,),
    ]:
        reference = [expected[name], 2, df, stats.f.sf(expected[name], 2, df)]
        assert_allclose(get_test_statistics(fit.inference(cov).test(TWO)), reference, rtol=1e-7)


def test_joint_tests_with_independent_rows(oracle, engine):
    data = table("carData", "Prestige")
    fit = hm.ols(PRESTIGE + " + women", data)
    for name in ("HC2", "HC3"):
        actual = fit.inference(name).test("type[prof] = type[wc] = women = 0")
        assert_allclose(get_test_statistics(actual), oracle["joint"][name], rtol=1e-7)
    by_term = hm.ols(PRESTIGE, data, weights="census").inference().anova().to_frame()
    assert_allclose(by_term.iloc[2, 1:].astype(float), oracle["joint"]["HC3_weighted"], rtol=1e-7)


def test_type_two_anova(oracle, engine):
    formula = "prestige ~ education * type + log(income)"
    actual = hm.ols(formula, table("carData", "Prestige"), cov="classical").inference().anova()
    assert list(actual["term"]) == oracle["anova"]["term"]
    assert_allclose(actual["statistic"], oracle["anova"]["F"], rtol=1e-9)
    assert_allclose(actual["p"], oracle["anova"]["p"], rtol=1e-7)


def test_weighted_influence_matches_r(oracle, engine):
    fit, expected = (
        hm.ols(PRESTIGE, table("carData", "Prestige"), weights="census"),
        oracle["influence"],
    )
    actual = fit.influence()[:12]
    for column in ("studentized", "cooks_distance"):
        assert_allclose(actual[column], expected[column], rtol=1e-9)
    assert_allclose(
        actual[[f"dfbetas[{name}]" for name in fit.coef]], expected["dfbetas"], rtol=1e-8
    )
    assert_allclose(fit.vif()[["vif", "df", "se_factor"]], expected["vif"], rtol=1e-9)


@pytest.mark.parametrize("case", ["ar1", "ar1_with_gaps"])
def test_ar1_gls_matches_r(oracle, engine, case):
    data, expected = table("datasets", "Nile").sample(frac=1, random_state=0), oracle[case]
    data = data if case == "ar1" else data[data["time"] % 7 != 0]
    # R's optimizer stops sooner than its arithmetic does.
    assert hm.gls("value ~ time", data, hm.AR1("time")).rho == pytest.approx(expected["rho"], 1e-5)
    fit = hm.gls("value ~ time", data, hm.AR1("time", expected["rho"]))
    for name in ("coef", "se"):
        assert_allclose(list(getattr(fit, name).values()), expected[name], rtol=1e-9)
    assert_allclose([fit.sigma, fit.loglik], [expected["sigma"], expected["loglik"]], rtol=1e-9)
    assert np.isfinite(fit.cv_rmse)
