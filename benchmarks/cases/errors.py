"""Other covariance estimators, tests and measures of influence."""

import numpy as np
import polars as pl
import statsmodels.api as sm
import statsmodels.formula.api as smf

import hatmatrix as hm
from cases.case import Case, Job, Peer, make_r_peer
from cases.fitting import make_fit_job
from cases.peers import STATSMODELS, make_fereg_peer, make_older_peer, make_polars_reg_peer
from cases.tables import build_formula, extract_columns, make_correlated_table, make_survey_table

FORMULA = "y ~ x0 + x1 + x2 + x3 + x4 + x5"


def make_panel(rows: int, clusters: int, *keys: str) -> pl.DataFrame:
    """Return rows in no order, with a firm, a day, and a time of their own."""
    rng = np.random.default_rng(rows)
    firm = rng.integers(clusters, size=rows)
    result = {
        "firm": 1000 + 7 * firm,
        "name": pl.Series([f"firm {k}" for k in range(clusters)]).gather(firm),
        "day": rng.integers(min(rows // 5, 250), size=rows),
        "time": np.arange(rows),
    }
    shocks = pl.col("y") + rng.normal(size=clusters)[firm]
    return make_correlated_table(rows, 6).with_columns(shocks, **{key: result[key] for key in keys})


def make_cr1_job(rows: int, key: str = "firm") -> Job:
    peers = [make_fereg_peer(FORMULA, {"CRV1": key}), make_polars_reg_peer(FORMULA, cluster=key)]
    flags = ("--cluster", key, "--cov", "CR1")
    table = make_panel(rows, rows // 10, key)
    return make_fit_job(table, FORMULA, peers, *flags, cov=hm.Cluster(key, kind="CR1"))


def make_cr2_job(rows: int) -> Job:
    peer = make_r_peer(
        "estimatr", "estimatr", f"lm_robust({FORMULA}, data, clusters = firm)$std.error[2:3]"
    )
    table = make_panel(rows, rows // 10, "firm")
    # With 100,000 clusters it runs out of memory, and no other tool gives CR2.
    peers = [peer] * (rows < 1_000_000)
    return make_fit_job(table, FORMULA, peers, "--cluster", "firm", cov=hm.Cluster("firm"))


def make_cr3_job(rows: int) -> Job:
    peer = make_fereg_peer(FORMULA, {"CRV3": "firm"}, ssc={"k_adj": False, "G_adj": False})
    table, flags = (
        make_panel(rows, min(rows // 5, 50), "firm"),
        ("--cluster", "firm", "--cov", "CR3"),
    )
    return make_fit_job(table, FORMULA, [peer], *flags, cov=hm.Cluster("firm", kind="CR3"))


def make_two_way_job(rows: int) -> Job:
    peers = [
        make_fereg_peer(FORMULA, {"CRV1": "firm+day"}, ssc={"G_df": "conventional"}),
        make_polars_reg_peer(FORMULA, cluster=["firm", "day"]),
    ]
    table = make_panel(rows, min(rows // 5, 5000), "firm", "day")
    flags = ("--cluster", "firm", "--cluster", "day")
    # The tools scale the three parts by slightly different factors.
    return make_fit_job(table, FORMULA, peers, *flags, rtol=0.05, cov=hm.Cluster("firm", "day"))


def make_hac_job(rows: int) -> Job:
    def run_on_arrays(data):
        fit = sm.OLS(data["y"], sm.add_constant(data.matrix))
        return fit.fit(cov_type="HAC", cov_kwds={"maxlags": 12, "use_correction": True}).bse[1:3]

    peers = [
        make_fereg_peer(FORMULA, "NW", vcov_kwargs={"time_id": "time", "lag": 12}),
        make_polars_reg_peer(FORMULA, "NW", time="time", bandwidth=12),
        Peer("statsmodels", run_on_arrays, "arrays", "statsmodels.api"),
    ]
    flags = ("--time", "time", "--lags", "12")
    return make_fit_job(make_panel(rows, 1, "time"), FORMULA, peers, *flags, cov=hm.HAC("time", 12))


def make_pairs_job(rows: int) -> Job:
    peer = make_polars_reg_peer(FORMULA, "bootstrap", n_boot=199, seed=0)
    flags = ("--bootstrap", "pairs", "--draws", "199")
    # The two sides draw different resamples.
    return make_fit_job(
        make_panel(rows, 1), FORMULA, [peer], *flags, rtol=0.25, cov=hm.Bootstrap(draws=199)
    )


def make_wild_job(rows: int) -> Job:
    peer = make_polars_reg_peer(FORMULA, "wildboot", cluster="firm", n_boot=199, seed=0)
    cov = hm.Bootstrap("wild", cluster="firm", draws=199, intervals="t")
    flags = ("--bootstrap", "wild", "--cluster", "firm", "--draws", "199", "--intervals", "t")
    return make_fit_job(
        make_panel(rows, min(rows // 4, 400), "firm"), FORMULA, [peer], *flags, rtol=0.25, cov=cov
    )


def make_joint_test_job(rows: int) -> Job:
    def run_hatmatrix(data):
        return [hm.ols(FORMULA, data, cov="HC1").inference().test("x0 = 0, x1 = x2").statistic]

    restrictions = np.array([[0, 1.0, 0, 0, 0, 0, 0], [0, 0, 1, -1, 0, 0, 0]])
    peer = make_older_peer("fereg", "joint_test", formula=FORMULA, restrictions=restrictions)
    return Job(make_panel(rows, 1), run_hatmatrix, [peer])


def make_anova_job(rows: int) -> Job:
    table, formula = (
        make_survey_table(rows).select("x0", "x1", "age", "region", "y"),
        "y ~ region + x0 + x1 + age",
    )

    def run_hatmatrix(data):
        result = hm.ols(formula, data).inference().anova()
        return extract_columns(
            result.to_frame() if hasattr(result, "to_frame") else result, "statistic"
        )[1:]

    def run_peer(frame):
        return sm.stats.anova_lm(smf.ols(formula, frame).fit(), typ=2, robust="hc3")[
            "F"
        ].to_numpy()[1:4]

    return Job(table, run_hatmatrix, [Peer("statsmodels", run_peer, "pandas", STATSMODELS)])


def make_influence_job(rows: int) -> Job:
    def run_hatmatrix(data):
        return hm.ols(FORMULA, data).influence()["dfbetas[x0]"].to_numpy()[:50]

    each = "fit <- lm({}, data); i <- lm.influence(fit); rstudent(fit, i); cooks.distance(fit, i)"
    peer = make_r_peer("R lm", "stats", each.format(FORMULA) + "; dfbetas(fit, i)[1:50, 2]")
    return Job(make_panel(rows, 1), run_hatmatrix, [peer])


def make_vif_job(rows: int) -> Job:
    table = make_correlated_table(rows, 6)
    formula = build_formula(table)
    peers = [make_r_peer("R car", "car", f"vif(lm({formula}, data))")]
    return Job(table, lambda data: extract_columns(hm.ols(formula, data).vif(), "vif"), peers)


CASES = [
    Case("CR1, a cluster to 10 rows", make_cr1_job, streams=True),
    Case("CR1, those named in text", lambda rows: make_cr1_job(rows, "name")),
    Case("CR2, a cluster to 10 rows", make_cr2_job, streams=True),
    Case("CR3, up to 50 clusters", make_cr3_job),
    Case("Two-way clusters", make_two_way_job),
    Case("HAC, 12 lags", make_hac_job, streams=True),
    Case("Pairs bootstrap, 199 draws", make_pairs_job, streams=True),
    Case("Wild cluster bootstrap, 199 draws", make_wild_job),
    Case("A joint test", make_joint_test_job),
    Case("anova", make_anova_job),
    Case("influence", make_influence_job),
    Case("vif", make_vif_job),
]
