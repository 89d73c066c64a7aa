"""Public tables, against the values that tests/oracle/ols.R stored."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from public import table

import hatmatrix as hm

CASES = json.loads((Path(__file__).parents[1] / "oracle/ols.json").read_text())["fits"]


@pytest.fixture(params=CASES, ids=[case["name"] for case in CASES])
def fitted(request, engine):
    case = request.param
    if engine == "kernels" and case["n"] > 10_000:
        pytest.skip("large enough to take the kernels by itself")
    data = table(case["package"], case["name"])
    return hm.ols(case["formula"], data, weights=case["weights"]), case, data


def test_coefficients_se_and_statistics_match_r(fitted):
    fit, case, data = fitted
    expected = np.array(case["coef"], float)
    kept = ~np.isnan(expected)
    assert_allclose(list(fit.coef.values()), expected, rtol=1e-9)
    assert (fit.n, fit.dropped) == (case["n"], len(data) - case["n"])
    for cov, se in case["se"].items():
        actual = fit.inference(cov).to_frame()[kept]
        assert_allclose(actual["se"], se, rtol=1e-9, err_msg=cov)
        if cov in (case["df"] or ()):
            assert_allclose(actual["df"], case["df"][cov], rtol=1e-7, err_msg=cov)
    assert_allclose(fit.inference().vcov[kept][1, kept], case["vcov_hc3"], rtol=1e-6)
    assert_allclose([fit.sigma, fit.loglik], [case["sigma"], case["loglik"]], rtol=1e-10)
    if case["r2"] is not None:
        assert fit.r2 == pytest.approx(case["r2"], rel=1e-10)


def test_observations_and_classical_intervals_match_r(fitted):
    fit, case, data = fitted
    actual = fit.observations().loc[case["rows"]]
    for name, expected in case["observations"].items():
        assert_allclose(actual[name], expected, rtol=1e-7, err_msg=name)
    for interval in ("mean", "prediction"):
        actual = fit.predict(
            data.iloc[case["rows"]], interval=interval, level=0.9, method="classical"
        )
        assert_allclose(actual[["prediction", "lower", "upper"]].T, case[interval], rtol=1e-8)
        assert actual["flag"].isna().all()
