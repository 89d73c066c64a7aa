"""Which of several linearly dependent terms is aliased, and what the note says."""

from itertools import permutations

import numpy as np
import pytest

import hatmatrix as hm


@pytest.fixture(scope="module")
def panel():
    rng = np.random.default_rng(0)
    unit, year = np.repeat(np.arange(30), 5), np.tile(np.arange(5), 30)
    x = rng.normal(size=150)
    return {
        "unit": unit,
        "year": year,
        "x": x,
        "z": rng.normal(size=150),
        "black": (unit % 3 == 0) * 1.0,
        "region": np.array(list("abcd"))[unit % 4],
        "age": year + rng.integers(20, 40, 30)[unit],
        "y": x + rng.normal(size=30)[unit] + rng.normal(size=150),
    }


@pytest.mark.parametrize(
    ("term", "factors", "aliased", "dependency"),
    [
        ("black", ["C(unit)"], ("black",), "'Intercept', 'unit', whose"),
        ("region", ["C(unit)"], ("region[b]", "region[c]", "region[d]"), "of 'unit', whose"),
        ("age", ["C(unit)", "C(year)"], ("age",), "'year'"),
    ],
)
def test_term_spanned_by_dummies_is_aliased_in_any_order(
    engine, panel, term, factors, aliased, dependency
):
    expected = hm.ols("y ~ x + " + " + ".join(factors), panel)
    for terms in permutations([term, *factors]):
        fit = hm.ols("y ~ x + " + " + ".join(terms), panel)
        assert fit.aliased == aliased
        assert {k: fit.coef[k] for k in expected.coef} == pytest.approx(dict(expected.coef))
        assert {k: fit.se[k] for k in expected.se} == pytest.approx(dict(expected.se), rel=0.01)
        assert dependency in fit.notes[0]
        assert "'x'" not in fit.notes[0]


def test_empty_cell_aliases_the_interaction_and_not_its_margins():
    data = {"g": list("aaaabbbbbb"), "h": list("uuvvuuvvww"), "y": np.arange(10.0) ** 2}
    assert hm.ols("y ~ g * h", data).aliased == ("g[b]:h[w]",)


def test_notes_name_every_term_of_each_dependency(panel):
    fit = hm.ols("y ~ x + z + age + I(x - 2 * z) + I(0 * age)", panel)
    assert "'I(x - 2 * z)'. It is a linear combination of 'x', 'z', whose" in fit.notes[0]
    assert "'I(0 * age)'. It is zero in every row." in fit.notes[1]
