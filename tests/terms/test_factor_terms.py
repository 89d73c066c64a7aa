"""i(), sum coding, merged levels and is.na(), against designs that are built by hand."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hatmatrix as hm
from hatmatrix.formula.terms import expand_formula

RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "y": RNG.normal(size=200),
        "x": RNG.normal(size=200),
        "e": RNG.choice([-10, -2, -1, 0, 2, 10], 200),
        "g": RNG.choice(list("abc"), 200),
        "b": RNG.random(200) < 0.5,
        "t": np.arange(200),
        "date": pd.date_range("2020", periods=200),
    }
)


def assert_columns(fit, columns):
    expected = np.linalg.lstsq(np.column_stack([*columns.values()]).astype(float), DATA.y)[0]
    assert list(fit.coef) == list(columns)
    np.testing.assert_allclose([*fit.coef.values()], expected)
    predictions = pickle.loads(pickle.dumps(fit)).predict(fit_data := DATA.astype({"e": float}))
    np.testing.assert_allclose(predictions.prediction, fit.predict(fit_data).prediction)


@pytest.mark.parametrize("dtype", [int, str])
def test_dummies_omit_the_references_and_are_in_numeric_order(engine, dtype):
    d = DATA.astype({"e": dtype})
    dummies = {f"e[{k}]": DATA.e == k for k in (-2, 0, 2, 10)}
    assert_columns(hm.ols("y ~ 0 + i(e, ref = c(-1, -10))", d), dummies)
    for x in "xb":
        slopes = {f"e[{k}]:{x}": (DATA.e == k) * DATA[x] for k in (-10, -2, 0, 2, 10)}
        assert_columns(hm.ols(f"y ~ i(e, {x}, ref = -1)", d), {"Intercept": np.ones(200), **slopes})
    assert list(hm.ols("y ~ x + i(e, x, ref = -1)", d).coef)[1:3] == ["x", "e[-10]:x"]


def test_dummies_without_a_reference_alias_the_first_level():
    fit = hm.ols("y ~ i(g)", DATA)
    assert fit.aliased == ("g[a]",)
    assert fit.coef["g[c]"] == pytest.approx(hm.ols("y ~ g", DATA).coef["g[c]"])


def test_a_column_may_be_both_a_factor_and_a_number():
    fit = hm.ols("y ~ i(e, ref = c(-1, -2)) + e", DATA)
    assert list(fit.vif().term) == ["i(e, ref = c(-1, -2))", "e"]
    assert fit.loglik == pytest.approx(hm.ols("y ~ C(e)", DATA).loglik)


def test_sum_coding_has_minus_one_at_the_last_level(engine):
    contrasts = {f"g[{k}]": 1.0 * (DATA.g == k) - (DATA.g == "c") for k in "ab"}
    slopes = {f"{name}:x": values * DATA.x for name, values in contrasts.items()}
    fit = hm.ols("y ~ C(g, Sum) * x", DATA)
    assert_columns(fit, {"Intercept": np.ones(200), **contrasts, "x": DATA.x, **slopes})
    assert fit.coef["C(g, Sum)[S.a]"] == fit.coef["g[a]"]
    assert len(hm.ols("y ~ 0 + C(g, contr.sum)", DATA).coef) == 3
    with pytest.warns(hm.HatmatrixWarning):
        assert fit.predict({"g": ["z"], "x": [0.0]})["flag"][0] == "unseen level"


def test_rare_and_unseen_levels_are_merged(tmp_path):
    d = DATA.assign(h=[*"ppqqqr", *DATA.g[6:]], n=np.where(DATA.t == 2, 2, 1))
    fit = hm.ols("y ~ C(h, min_count = 4)", d)
    columns = {f"h[{k}]": d.h == k for k in "bc"} | {"h[(other)]": DATA.t < 6}
    assert list(fit.coef)[1:] == list(columns)
    fit.save(tmp_path / "model.json")
    predictions = hm.load(tmp_path / "model.json").predict({"h": ["p", "new"]})["prediction"]
    np.testing.assert_allclose(predictions, d.y[:6].mean())
    assert "h[q]" in hm.ols("y ~ C(h, min_count = 4)", d, counts="n").coef


def test_is_na_keeps_the_rows_that_it_marks():
    d = DATA.assign(x=DATA.x.mask(DATA.t % 7 == 0), g=DATA.g.mask(DATA.t % 5 == 0))
    fit = hm.ols("y ~ is.na(x) + ifelse(is.na(x), 0, x) + is.na(g)", d)
    columns = [np.ones(200), d.x.isna(), d.x.fillna(0), d.g.isna()]
    expected = np.linalg.lstsq(np.column_stack(columns), d.y)[0]
    np.testing.assert_allclose([*fit.coef.values()], expected)
    np.testing.assert_allclose(fit.predict(d).prediction, np.column_stack(columns) @ expected)


def test_an_interaction_is_found_in_any_order():
    fit = hm.ols("y ~ g * x * log(t + 1)", DATA)
    assert fit.coef["x:g[b]"] == fit.coef["g[b]:x"]
    assert fit.se["np.log(t+1):C(g)[T.c]:x"] == fit.se["g[c]:x:log(t + 1)"]
    assert fit.inference().test("x:g[b] = 0").p == fit.inference().test("g[b]:x = 0").p


@pytest.mark.parametrize(
    ("formula", "pattern"),
    [
        ("y ~ i(e, ref = 5)", "reference level .?5"),
        ("y ~ i(b, ref = c(TRUE, FALSE))", "omits every level"),
        ("y ~ log(i(e))", "is a term"),
        ("y ~ C(g, min_count = 0.5)", "min_count must be an integer"),
        ("y ~ fourier(t, -1, 2)", "period must be a positive number"),
        ("y ~ fourier(t, 12, 0)", "order must be an integer"),
    ],
)
def test_invalid_terms_are_explained(formula, pattern):
    with pytest.raises(hm.FormulaError, match=pattern):
        hm.ols(formula, DATA)


ATOMS = st.sampled_from(
    ["x", "e", "g", "b", "date", "pi", "1", "-1", "1:2", "c(0, 2)", "'a'", "Sum", ".", "ref = 0",
     "min_count = 3"]
)  # fmt: skip
FUNCTIONS = st.sampled_from(
    ["lag", "lead", "diff", "i", "C", "is.na", "month", "year", "fourier", "scale", "abs", "I"]
)
CALLS = st.recursive(
    ATOMS,
    lambda inner: st.builds(
        lambda name, arguments: f"{name}({', '.join(arguments)})",
        FUNCTIONS,
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=3,
)


@settings(max_examples=400)
@given(CALLS, st.sampled_from(["", " + x", ":g", " * b"]), st.sampled_from(["drop", "impute"]))
def test_any_term_fits_and_round_trips_or_is_refused(term, rest, missing):
    d = DATA[:60].assign(x=DATA.x.mask(DATA.t % 9 == 0), g=DATA.g.mask(DATA.t % 11 == 0))
    try:
        fit = hm.ols(f"y ~ {term}{rest}", d, time="t", cov="HC1", missing=missing)
    except hm.HatmatrixError:
        return
    formula = fit.operator.design.formula
    texts = [":".join(variable.text for variable in term) for term in formula.terms]
    reparsed = expand_formula(f"y ~ 1 + {' + '.join(texts) or 1}", (), True)
    assert [*map(set, reparsed.terms)] == [*map(set, formula.terms)]
    observations = fit.observations()
    actual = fit.predict(d, unseen="average").prediction[observations.row]
    np.testing.assert_allclose(actual, observations.fitted, atol=1e-6)
