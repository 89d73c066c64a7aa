import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import hatmatrix as hm
from hatmatrix.inference.hypothesis.parser import parse_restrictions

NAMES = ("Intercept", "a", "ab", "I(a^2)", "g[x, y=1]", "g[-1]:a", "my name", "log(a + 1)")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a", [({"a": 1}, 0)]),
        ("a == ab; ab = 1e-3", [({"a": 1, "ab": -1}, 0), ({"ab": 1}, 0.001)]),
        ("2 * (a - 1) / 4 = -ab * 3", [({"a": 0.5, "ab": 3}, 0.5)]),
        ("2 a + 3ab = 1", [({"a": 2, "ab": 3}, 1)]),
        ("g[x, y=1] = g[-1]:a", [({"g[x, y=1]": 1, "g[-1]:a": -1}, 0)]),
        ("(Intercept) + `my name` = 2", [({"Intercept": 1, "my name": 1}, 2)]),
        ("np.log(a+1) = I(a ** 2)", [({"log(a + 1)": 1, "I(a^2)": -1}, 0)]),
        ("a = 0.1, 3 * a = 0.3", [({"a": 1}, 0.1)]),
        ("a = ab = 1, a = 1", [({"a": 1, "ab": -1}, 0), ({"ab": 1}, 1)]),
    ],
)
def test_parser_returns_expected_restrictions(text, expected):
    matrix, values = parse_restrictions(text, NAMES)
    assert_allclose(matrix, [[row.get(name, 0) for name in NAMES] for row, _ in expected])
    assert_allclose(values, [value for _, value in expected])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Intercpt = 0", "no coefficient 'Intercpt'. Did you mean 'Intercept'"),
        ("a = 1, a = 2", "contradicts itself"),
        ("a = ab, ab = 1, a = 1.000001", "contradicts itself"),
        ("1 = 0", "contradicts itself"),
        ("a = a", "holds whatever"),
        ("a * ab = 0", "not linear"),
        ("1 / a = 2", "not linear"),
        ("a / 0 = 1", "divides by zero"),
        ("a > 0", "before '> 0'"),
        ("a =", "at its end"),
        ("", "at its end"),
        ("(" * 999 + "a", "past the limit"),
        ("__import__('os') = 0", "no coefficient"),
    ],
)
def test_invalid_hypothesis_raises(text, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        parse_restrictions(text, NAMES)


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*NAMES, *"+-*/=,()[]` 012.e"]), max_size=9).map("".join))
def test_any_text_gives_full_rank_restrictions_or_hatmatrix_error(text):
    try:
        matrix, _ = parse_restrictions(text, NAMES)
    except hm.HatmatrixError:
        return
    assert np.linalg.matrix_rank(matrix / np.abs(matrix).max(axis=1)[:, None]) == len(matrix)


@pytest.mark.parametrize("cov", ["classical", "HC3", hm.Cluster("firm"), hm.HAC("year")], ids=str)
def test_contrast_matches_reparameterized_coefficient(panel, cov):
    test = hm.ols("y ~ x + z", panel, cov=cov).inference().test("x + z = 0")
    row = hm.ols("y ~ I(x - z) + z", panel, cov=cov).to_frame().iloc[2]
    assert_allclose([test.statistic, test.df_denom, test.p], [row.t**2, row.df, row.p], rtol=1e-8)


def test_factor_name_in_hypothesis_suggests_anova(table_b):
    with pytest.raises(hm.UnknownNameError, match=r"'g\[b\]'.*anova"):
        hm.ols("y ~ g", table_b).inference().test("g = 0")


def test_ill_conditioned_design_matches_orthogonal_polynomials(panel):
    raw = hm.ols("y ~ year + I(year^2) + I(year^3)", panel).inference()
    test = raw.test("I(year^2) = I(year^3) = 0")
    orthogonal = hm.ols("y ~ poly(year, 3)", panel)
    assert test.p == pytest.approx(orthogonal.inference().test(list(orthogonal.coef)[2:]).p, 1e-7)


@pytest.mark.parametrize("cov", [hm.Cluster("half"), hm.Cluster("half", kind="CR1")], ids=str)
def test_too_few_clusters_give_nan_and_a_note(panel, cov):
    actual = hm.ols("y ~ x + C(year)", panel.assign(half=panel.index % 3), cov=cov).inference()
    assert list(np.isnan(actual.anova()["p"])) == [False, True]
    assert "No test of 'year'" in str(actual.anova())
    with pytest.raises(hm.DataError, match="no region"):
        actual.region(list(actual.se)[:4]).contains([0, 0, 0, 0])


def test_an_aliased_coefficient_cannot_be_tested(panel):
    fit = hm.ols("y ~ x + I(2 * x)", panel)
    with pytest.raises(hm.OptionError, match="is aliased"):
        fit.inference().test("I(2 * x) = 0")
    assert list(fit.inference().anova()["df_num"]) == [1, 0]
    assert list(fit.vif()["vif"]) == pytest.approx([1, np.inf])


@pytest.mark.parametrize("cov", ["classical", "HC3", hm.Cluster("firm")], ids=str)
def test_region_inverts_joint_test(panel, cov):
    actual = hm.ols("y ~ x + z", panel, cov=cov).inference()
    region = actual.region(["z", "x"], level=0.9)
    centre, boundary = np.array(list(region.center.values())), region.boundary().to_numpy()
    for z, x in boundary[::40]:
        assert actual.test(f"z = {z}, x = {x}").p == pytest.approx(0.1)
        assert region.contains(centre + 0.999 * ([z, x] - centre))
        assert {"x": x + (x - centre[1]) / 999, "z": z + (z - centre[0]) / 999} not in region
    assert_allclose(region.to_frame()["upper"], boundary.max(axis=0), rtol=1e-3)
    assert region.plot().axes[0].get_xlabel() == "z"
    with pytest.raises(hm.OptionError, match="one number for each"):
        region.contains({"x": 1})
