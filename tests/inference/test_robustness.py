"""Extreme units, too few clusters, and designs in which an estimator is unreliable."""

import re
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hatmatrix as hm
from hatmatrix.engine.transform import BlockTransform
from hatmatrix.inference.covariance.registry import resolve_estimator
from hatmatrix.linear.least_squares import fit_least_squares

CLUSTERED = [
    *(hm.Cluster("firm", kind=kind) for kind in ("CR1", "CR2", "CR3")),
    hm.Cluster("firm", "year"),
    hm.Bootstrap(cluster="firm", draws=99, intervals="studentized"),
    hm.Bootstrap("wild", cluster="firm", draws=99),
]
OTHERS = [
    *["classical", "HC1", "HC2", "HC3", hm.HAC("year"), hm.HAC("year", 2)],
    *(hm.Bootstrap(kind, draws=99) for kind in ("pairs", "wild", "residual")),
]


@pytest.mark.parametrize("cov", CLUSTERED + OTHERS, ids=str)
def test_results_scale_with_units(panel, cov):
    def compute_results(y=1.0, x=1.0, w=1.0):
        data = panel.assign(y=panel["y"] * y, x=panel["x"] * x, w=panel["w"] * w)
        fit = hm.ols("y ~ x + z", data, weights="w", cov=cov)
        table, mean = fit.to_frame(), fit.predict(data[:2], interval="mean")
        scaled = [*table["se"] * [1, x, 1], *mean["upper"], fit.cv_rmse]
        return [*np.divide(scaled, y), *table["df"], *table["p"], fit.inference().test("x, z").p]

    expected = compute_results()
    assert np.isfinite(expected).all()
    for scales in (
        {"y": 1e80},
        {"y": 1e-120},
        {"y": 1e120, "x": 1e100},
        {"y": 1e-100, "x": 1e-100},
        {"w": 1e-80},
        {"w": 1e120},
    ):
        assert_allclose(compute_results(**scales), expected, rtol=1e-7, err_msg=str(scales))


@pytest.mark.parametrize("cov", [*CLUSTERED, hm.HAC("firm"), hm.HAC("firm", 0)], ids=str)
@pytest.mark.parametrize(("cluster_count", "hypothesis"), [(2, "x, z"), (3, "Intercept, x, z")])
def test_as_many_restrictions_as_clusters_give_nan(panel, cov, cluster_count, hypothesis):
    data = panel.assign(firm=np.arange(len(panel)) % cluster_count)
    inference = hm.ols("y ~ x + z", data, cov=cov).inference()
    test = inference.test(hypothesis)
    assert np.isnan([test.p, test.statistic]).all()
    assert "too few" in test.notes[0]
    assert np.isfinite(inference.test("x").p)


def make_series(rng):
    walk, other_walk = rng.normal(size=(2, 200)).cumsum(axis=1)
    x, noise = rng.normal(size=(2, 200))
    t = np.arange(200)
    groups = {"few": t % 3, "many": t % 50, "treated": t % 50 < 3, "rare": t < 4}
    return {"t": t, "walk": walk, "other_walk": other_walk, "x": x, "noise": noise, **groups}


@pytest.mark.parametrize(
    ("formula", "cov", "reason"),
    [
        ("walk ~ t", hm.HAC("t"), "unit root"),
        ("walk ~ t + x + C(few)", hm.HAC("t"), "unit root"),
        ("walk ~ t + I(t^2)", hm.HAC("t", 3), "unit root|omit lags"),
        ("walk ~ 1", hm.HAC("t"), "unit root"),
        ("walk ~ other_walk", hm.HAC("t", 4), "omit lags"),
        ("walk ~ other_walk", hm.HAC("t", 100), "omit lags"),
        ("noise ~ x", hm.Cluster("few", kind="CR1"), "3 clusters"),
        ("noise ~ x", hm.Cluster("many", "few"), "3 clusters"),
        ("noise ~ x", hm.Bootstrap(cluster="few"), "3 clusters"),
        ("noise ~ treated", hm.Cluster("many", kind="CR1"), "few clusters determine"),
        ("noise ~ rare", "HC1", "few rows determine"),
        ("noise ~ rare", hm.Bootstrap(), "few rows determine"),
        ("walk ~ x", hm.HAC("t"), None),
        ("noise ~ t", hm.HAC("t"), None),
        ("noise ~ walk", hm.HAC("t", 4), None),
        ("noise ~ x", hm.Cluster("few"), None),
        ("noise ~ x", hm.Cluster("many", kind="CR1"), None),
        ("noise ~ x", "HC1", None),
        ("noise ~ rare", "HC3", None),
    ],
    ids=str,
)
def test_unreliability_reason(formula, cov, reason):
    for seed in range(4):
        fit = hm.ols(formula, make_series(np.random.default_rng(seed)), cov=cov)
        actual = fit.covariance_estimator.find_unreliability_reason(fit.operator)
        assert actual is None if reason is None else re.search(reason, actual)


class DemeanTransform(BlockTransform):
    """Absorbs a factor, for data that form a single block."""

    allows_centring = False

    def __init__(self, codes):
        dummies = codes[:, None] == np.unique(codes)
        self.added_df, self._hat = dummies.shape[1], dummies / dummies.sum(axis=0) @ dummies.T

    def transform_block(self, block):
        matrix = block.matrix.with_dense(block.matrix.dense - block.matrix.dense @ self._hat)
        responses = block.responses - block.responses @ self._hat
        return replace(
            block, matrix=matrix, responses=responses, added_leverage=self._hat.diagonal()
        )


@pytest.mark.parametrize(
    "cov", ["classical", "HC1", "HC2", "HC3", hm.Cluster("firm", kind="CR1")], ids=str
)
def test_estimator_counts_df_and_leverage_of_transform(panel, cov):
    frame = hm.ols("y ~ 0 + x + z", panel).operator.training.rows
    model = fit_least_squares(frame, DemeanTransform(panel["year"].to_numpy()))
    estimate = resolve_estimator(cov).estimate(model)
    expected = hm.ols("y ~ x + z + C(year)", panel, cov=cov).to_frame()[1:3]
    assert_allclose(estimate.se, expected["se"], rtol=1e-9)
    # Satterthwaite's df omit the transform's hat matrix between different rows.
    assert_allclose(estimate.df, expected["df"], rtol=0.03)
