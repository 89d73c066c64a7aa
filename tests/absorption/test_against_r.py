"""Public panels, against the values of fixest and clubSandwich in tests/oracle/absorption.json."""

import json
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from public import table

import hatmatrix as hm

# The table, the terms, the absorbed factors, the same as dummies, and the cluster columns.
CASES = {
    "Grunfeld": ("plm", "inv ~ value + capital", "firm + year", "factor(firm) + factor(year)",
                 [["firm"], ["year"], ["firm", "year"]]),
    # Weighted, with a component for each of 9 regions.
    "Produc": ("plm", "log(gsp) ~ log(pcap) + log(pc) + unemp", "state + region:year",
               "factor(state) + interaction(region, year)", [["state"], ["region"]]),
    # Unbalanced, with a component for each of 9 sectors, and singletons.
    "EmplUK": ("plm", "log(emp) ~ log(wage) + log(capital)", "firm + sector:year",
               "factor(firm) + interaction(sector, year)", [["firm"], ["year"]]),
    "Fatalities": ("AER", "log(fatal) ~ beertax + unemp", "state[year] + year",
                   "factor(state) * I(year - 1985) + factor(year)", [["state"], ["year"]]),
    # Unbalanced, with 17 singletons.
    "Hedonic": ("plm", "mv ~ crim + nox + rm", "townid", "factor(townid)", [["townid"], ["rad"]]),
    "Guns": ("AER", "log(violent) ~ prisoners + density", "state + year",
             "factor(state) + factor(year)", [["state"], ["state", "year"]]),
    "Males": ("plm", "wage ~ I(exper^2)", "nr + year + industry", None, [["nr"], ["industry"]]),
    # 73,421 ratings of 1,128 lecturers by 2,972 students.
    "InstEval": ("lme4", "y ~ service + lectage", "s + d", None, [["s"], ["dept"], ["s", "d"]]),
}  # fmt: skip


def load_panel(name):
    data = table(CASES[name][0], name)
    return data.assign(weight=data["emp"] if name == "Produc" else 1.0)


def fit_case(name):
    _, terms, absorbed, _, _ = CASES[name]
    weights = "weight" if name == "Produc" else None
    return hm.ols(f"{terms} | {absorbed}", load_panel(name), weights=weights, cov="classical")


def load_expected(package, name):
    path = Path(__file__).parents[1] / "oracle" / "absorption.json"
    return json.loads(path.read_text())[package][name]


@pytest.mark.parametrize("name", CASES)
def test_coefficients_and_cr1_equal_fixest(name):
    fit, expected = fit_case(name), load_expected("fixest", name)
    assert_allclose(list(fit.coef.values()), expected["coef"], 1e-8)
    assert (fit.n, fit.within_r2) == pytest.approx((expected["n"], expected["within_r2"]), 1e-7)
    for columns, se in expected["CR1"].items():
        actual = fit.inference(hm.Cluster(*columns.split(), kind="CR1")).se
        assert_allclose(list(actual.values()), se, 1e-7, err_msg=columns)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[3]])
def test_cr2_and_its_df_equal_club_sandwich(name):
    fit, expected = fit_case(name), load_expected("clubSandwich", name)
    actual = fit.inference(hm.Cluster(CASES[name][4][0][0])).to_frame()
    assert_allclose(actual["se"], expected["se"], 1e-7)
    assert_allclose(actual["df"], expected["df"], 1e-7)
    assert_allclose(list(fit.se.values()), expected["classical"], 1e-7)


if __name__ == "__main__":
    directory, fields = Path(sys.argv[1]), ("terms", "absorbed", "dummies", "clusters")
    cases = {name: dict(zip(fields, case[1:], strict=True)) for name, case in CASES.items()}
    (directory / "cases.json").write_text(json.dumps(cases))
    for case_name in CASES:
        load_panel(case_name).to_csv(directory / f"{case_name}.csv", index=False)
