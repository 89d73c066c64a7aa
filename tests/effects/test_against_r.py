"""Estimates equal those that tests/oracle/effects.R and marginaleffects.R store."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from public import table

import hatmatrix as hm

ORACLE = {}
for name in ("effects.json", "marginaleffects.json"):
    ORACLE |= json.loads((Path(__file__).parents[1] / "oracle" / name).read_text())


@pytest.fixture(scope="module")
def wages():
    formula = "log(wages) ~ sex * (age + I(age^2)) + language * ns(education, 3)"
    return hm.ols(formula, table("carData", "SLID").dropna())


@pytest.fixture(scope="module")
def salaries():
    data = table("carData", "Salaries")
    years = data["yrs.since.phd"]
    return data.assign(w=1 + years % 7, unit=years // 4, treated=(data.discipline == "B") * 1.0)


def assert_columns_match(frame, expected, names=("estimate", "se")):
    for name in names:
        assert_allclose(frame[name], expected[name], rtol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("key", "variable", "options"),
    [
        ("age", "age", {}),
        ("age_by_sex", "age", {"by": "sex"}),
        ("education", "education", {}),
        ("language", "language", {}),
        ("sex_at_ages", "sex", {"at": {"age": [25, 50]}}),
    ],
)
def test_effects_equal_marginaleffects(wages, key, variable, options):
    estimates = wages.estimate_effects(variable, variance="conditional", **options)
    assert_columns_match(estimates.to_frame(), ORACLE[key])


def test_means_equal_marginaleffects(salaries):
    fit = hm.ols("salary ~ rank * discipline + sex * yrs.service", salaries)
    at = {"rank": ["AsstProf", "AssocProf", "Prof"]}
    means = fit.estimate_means("rank", at=at, variance="conditional")
    assert_columns_match(means.to_frame(), ORACLE["rank"])


def test_means_and_tukey_contrasts_equal_emmeans(salaries):
    fit = hm.ols("salary ~ rank * discipline + yrs.service", salaries, cov="classical")
    options = {"at": {"rank": ["AsstProf", "AssocProf", "Prof"]}, "variance": "conditional"}
    means = fit.estimate_means("rank", **options).to_frame()
    assert_allclose(means[["estimate", "se", "df"]].T, [*ORACLE["emmeans"].values()], rtol=1e-9)
    pairs = fit.estimate_means("rank", contrast="pairwise", **options).to_frame()
    *expected, p = ORACLE["pairs"].values()
    assert_allclose(pairs[["estimate", "se", "lower", "upper"]].T, expected, rtol=1e-6)
    # R's ptukey has an absolute error of about 1e-8.
    assert_allclose(pairs["p"], p, rtol=1e-6, atol=1e-8)


def test_nonlinear_contrasts_equal_delta_method():
    fit = hm.ols("prestige ~ education + income + I(income^2)", table("carData", "Prestige"))
    expressions = [
        "-income / (2 * I(income^2))",
        "exp(education / 10) - 1",
        "sqrt(education) * log(income) + education^2",
    ]
    frame = fit.estimate_contrast(expressions).to_frame()
    assert_allclose(frame[["estimate", "se"]], ORACLE["delta"], rtol=1e-8)


@pytest.mark.parametrize(
    ("key", "cov", "names"),
    [
        ("lin_hc2", "HC2", ["estimate", "se"]),
        ("lin_cr2", hm.Cluster("unit"), ["estimate", "se", "df"]),
    ],
)
def test_adjusted_experiment_equals_lm_lin(salaries, key, cov, names):
    covariates = "(center(yrs.service) + center(yrs.since.phd))"
    fit = hm.ols(f"salary ~ treated * {covariates}", salaries, sampling_weights="w", cov=cov)
    assert_columns_match(fit.to_frame(), ORACLE[key], names)
    uncentred = fit.refit(formula="salary ~ treated * (yrs.service + yrs.since.phd)")
    effect = uncentred.estimate_effects("treated", variance="conditional").to_frame()
    assert_columns_match(effect, {name: ORACLE[key][name][1] for name in names}, names)


@pytest.mark.parametrize(
    ("key", "cov"), [("sampling_cr2", hm.Cluster("unit")), ("sampling_hc3", "HC3")]
)
def test_sampling_weights_equal_the_default_of_clubsandwich(salaries, key, cov):
    formula = "salary ~ C(rank, ref='AsstProf') + yrs.service"
    fit = hm.ols(formula, salaries, sampling_weights="w", cov=cov)
    assert_columns_match(fit.to_frame(), ORACLE[key], ["se", "df"])
    test = fit.inference().test("rank[AssocProf], rank[Prof]")
    assert_allclose(np.array([test.statistic, test.df_denom]), ORACLE[key]["joint"], rtol=1e-6)
