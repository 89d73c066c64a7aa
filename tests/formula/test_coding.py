"""How formulas order, code and name their columns."""

import datetime
import json
from pathlib import Path

import formulaic
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import hatmatrix as hm
from hatmatrix.formula import statistics

CODINGS = json.loads((Path(__file__).parents[1] / "oracle/ols.json").read_text())["codings"]
i = np.arange(1, 49)
TOY = pd.DataFrame(
    {
        "y": np.sin(i) + i / 10,
        "x": np.cos(2 * i),
        "z": i % 7 + i / 48,
        "a": np.array(list("pqr"))[i % 3],
        "b": np.array(list("uv"))[i // 3 % 2],
        "c": np.array(list("kl"))[i // 6 % 2],
        "t": i % 5 > 1,
    }
)


def fit_coefficients(formula, data=TOY):
    return list(hm.ols(formula, data).coef.values())


@pytest.mark.parametrize("terms", CODINGS)
def test_columns_are_those_of_r(terms, engine):
    assert_allclose(fit_coefficients(f"y ~ {terms}"), np.array(CODINGS[terms], float), rtol=1e-9)


@pytest.mark.parametrize(
    ("python", "r"),
    [
        ("np.log(z) + I(x**2)", "log(z) + I(x^2)"),
        ("C(a, Treatment(reference='r'))", "relevel(factor(a), ref = 'r')"),
        ("C(a, Treatment('r'))", 'C(a, ref = "r")'),
        ("C(a, levels=['q', 'r', 'p'])", "factor(a, c('q', 'r', 'p'))"),
        ("(x + z + b)**2", "(x + z + b)^2"),
        ("Q('x') + np.power(z, 2)", "`x` + I(z * z)"),
        ("center(x) + I(z - z.mean())", "I(x - mean(x, na.rm = TRUE)) + scale(z, scale = F)"),
        ("standardize(z)", "I(scale(z) * sqrt(48 / 47))"),
        ("C(a, Treatment) + np.where(x > 0, np.sqrt(x), 0)", "a + sqrt(pmax(x, 0))"),
        ("poly(x, degree=2, raw=True)", "poly(x, 2, raw = T)"),
    ],
)
def test_statsmodels_syntax_is_equivalent(python, r):
    assert_allclose(fit_coefficients(f"y ~ {python}"), fit_coefficients(f"y ~ {r}"), rtol=1e-12)


def test_coefficient_lookup_accepts_typed_name():
    data = TOY.rename(columns={"z": "größe.cm", "b": "unit price"})
    fit = hm.ols("y ~ np.log(größe.cm) + I(x**2) + C(a, ref='q'):x + x + `unit price` + t", data)
    assert list(fit.coef) == [
        *("Intercept", "log(größe.cm)", "I(x^2)", "x", "unit price[v]", "t[True]"),
        *("a[p]:x", "a[r]:x"),
    ]
    assert fit.coef["np.log(größe.cm)"] == fit.coef["log(größe.cm)"]
    assert fit.se["C(a)[T.p]:x"] == fit.se["a[p]:x"]


@pytest.mark.parametrize(
    ("levels", "named"),
    [
        (["b", "C", "a"], ["b", "C"]),
        ([10, 9, 2.5], ["9", "10"]),
        (pd.Categorical(["b", "C", "a"], ["unused", "C", "b", "a"], ordered=True), ["b", "a"]),
        ([2**60 + 1, 2**60, 2**60 + 2], [str(2**60 + 1), str(2**60 + 2)]),
        ([datetime.date(2020, 1, day) for day in (3, 1, 2)], ["2020-01-02", "2020-01-03"]),
    ],
)
def test_the_reference_is_the_first_declared_or_sorted_level(levels, named):
    data = pd.DataFrame({"g": pd.Series(levels).take([0, 1, 2] * 16).array, "y": TOY["y"]})
    assert list(hm.ols("y ~ C(g)", data).coef)[1:] == [f"g[{level}]" for level in named]


def test_level_of_dropped_rows_is_excluded(engine):
    data = TOY.assign(x=TOY["x"].where(TOY["a"] != "p"))
    assert list(hm.ols("y ~ x + a", data).coef) == ["Intercept", "x", "a[r]"]


def test_transforms_learn_from_every_row_where_their_column_is_present(engine):
    data = TOY.assign(y=TOY["y"].where(i > 10), x=TOY["x"].where(i < 45))
    by_hand = data.assign(x=(data["x"] - data["x"].mean()) / data["x"].std())
    assert_allclose(fit_coefficients("y ~ scale(x)", data), fit_coefficients("y ~ x", by_hand))


def test_dot_excludes_response_and_weights():
    fit = hm.ols("log(y + 2) ~ . - a - b - c", TOY, weights="z")
    assert list(fit.coef) == ["Intercept", "x", "t[True]"]


def test_dates_count_in_days_and_compare_with_text():
    data = TOY.assign(day=pd.Timestamp("1970-01-01") + pd.to_timedelta(i * 12, "h"), k=i / 2)
    assert_allclose(
        fit_coefficients("y ~ day + I(day >= '1970-01-11')", data),
        fit_coefficients("y ~ k + I(k >= 10)", data),
    )


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("decimals", [0, 12])
def test_streaming_quantiles_are_exact(decimals, counted, monkeypatch):
    monkeypatch.setattr(statistics, "_MAX_SORTED_VALUES", 50)
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(1, 3, 70_000).round(decimals), "c": rng.integers(3, size=70_000)}
    fit = hm.ols("I(x - quantile(x, 0.123)) ~ x", data, counts="c" if counted else None)
    expected = np.quantile(np.repeat(data["x"], data["c"] if counted else 1), 0.123)
    assert -fit.coef["Intercept"] == pytest.approx(expected, rel=1e-11)


TERMS = st.recursive(
    st.sampled_from("xzabc"),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("+*:"), inner),
    max_leaves=5,
)


@settings(max_examples=60)
@given(TERMS, st.sampled_from(["", " - 1"]))
def test_interactions_match_formulaic(terms, ending):
    fit = hm.ols(f"y ~ {terms}{ending}", TOY)
    theirs = np.asarray(formulaic.model_matrix(terms + ending, TOY), float)
    if np.linalg.matrix_rank(theirs) == fit.effective_df:
        assert_allclose(
            fit.observations()["fitted"], theirs @ np.linalg.lstsq(theirs, TOY["y"])[0], atol=1e-8
        )
    else:
        # R's rule, which we follow, trusts any earlier term that holds a margin's variables.
        assert np.linalg.matrix_rank(theirs) > fit.effective_df
