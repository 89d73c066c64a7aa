"""A bad formula gets a message, and never runs as code."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hatmatrix as hm
from hatmatrix.formula.grammar import parse_formula

DATA = {
    "y": np.sin(np.arange(12.0)),
    "x": np.arange(12.0) - 2,
    "g": list("abc") * 4,
    "X": np.cos(np.arange(24.0)).reshape(12, 2),
}


@pytest.mark.parametrize(
    ("formula", "pattern"),
    [
        ("y x", "backticks"),
        ("y + x", "has no '~'"),
        ("y = x", "Write '~'"),
        ("~ x", "one response"),
        ("y ~ x +", "ends where"),
        ("y ~ x^2", r"I\(x\^2\)"),
        ("y ~ 2 * x", "inside I"),
        ("y ~ x + (1 | g)", "fixed effects"),
        ("y ~ lgo(x)", "Did you mean 'log'"),
        ("y ~ bs(x, dff = 4)", "Did you mean 'df'"),
        ("y ~ bs(x, df = 2)", "from 3 to"),
        ("y ~ poly(x, 12)", "distinct values"),
        ("y ~ C(g, ref = 'q')", "reference level 'q'"),
        ("y ~ C(g, levels = c('a', 'b'))", "does not list 'c'"),
        ("y ~ log(g)", "holds text"),
        ("g ~ x", "holds text"),
        ("X ~ x", "one column"),
        ("y ~ y + x", "also a term"),
        ("y ~ mean(x)", "same in every row"),
        ("y ~ x - z", "no column 'z'"),
        ("y ~ 0", "nothing to estimate"),
        ("y ~ log(x)", r"'log\(x\)' is undefined or infinite in 3 rows, first at row 0"),
        ("y ~ scale(sqrt(x))", "2 rows"),
        ("y ~ I(log(x) > 0)", "2 rows"),
        ("y ~ __import__('os').system('x')", "unexpected"),
        ("y ~ eval('1', x)", "no function 'eval'"),
        ("y ~ x.__class__", "no column"),
    ],
)
def test_invalid_formula_error_names_cause(formula, pattern, engine):
    with pytest.raises(hm.HatmatrixError, match=pattern):
        hm.ols(formula, DATA)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ " + "log(" * 500 + "x" + ")" * 500,
        "y ~ " + "-" * 5000 + "x",
        "y ~ " + "x + " * 60_000 + "x",
        "y ~ " + " * ".join(f"I(x + {k})" for k in range(40)),
        "y ~ (" + " + ".join(f"I(x + {k})" for k in range(200)) + ")^99",
        "y ~ bs(x, 200):bs(y, 200)",
    ],
    ids=range(6),
)
def test_formula_over_limit_raises(formula):
    with pytest.raises(hm.LimitError):
        hm.ols(formula, DATA)


@pytest.mark.parametrize("rows", [500, 100_000])
def test_identifier_as_factor_raises(rows):
    data = {"y": np.arange(rows) % 7, "customer": np.arange(rows).astype(str)}
    with pytest.raises(hm.LimitError, match="'customer'"):
        hm.ols("y ~ .", data)


def test_a_thousand_terms_parse():
    assert len(parse_formula("y ~ " + " + ".join(f"x{k}" for k in range(1000)))[1].children) == 1000


FUNCTIONS = [
    "I",
    "C",
    "log",
    "sqrt",
    "exp",
    "scale",
    "center",
    "poly",
    "bs",
    "ns",
    "mean",
    "quantile",
    "offset",
    "pmax",
    "c",
    "Treatment",
]
OPERATORS = ["+", "-", "*", "/", ":", "^", "**", "%in%", "%%", "==", "<", "&", "|"]
EXPRESSIONS = st.recursive(
    st.sampled_from(["x", "x", "g", "X", "y", ".", "0", "1", "3", "0.5", "1e300", "'a'", "TRUE"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from(OPERATORS), inner),
        st.builds("({}{})".format, st.sampled_from("-!"), inner),
        st.builds(
            "{}({})".format, st.sampled_from(FUNCTIONS), st.lists(inner, max_size=3).map(",".join)
        ),
    ),
    max_leaves=6,
)


@settings(max_examples=300)
@given(EXPRESSIONS)
def test_canonical_text_round_trips(text):
    def to_tree(node):
        parts = [to_tree(child) for child in node.children]
        if node.kind != "chain":
            return node.kind, node.value, parts
        tree = parts[0]
        for operator, part in zip(node.operators, parts[1:], strict=True):
            tree = operator, tree, part
        return tree

    (node,) = parse_formula(text)
    assert to_tree(parse_formula(node.text)[0]) == to_tree(node)


@settings(max_examples=700)
@given(st.one_of(EXPRESSIONS, EXPRESSIONS.map("I({})".format), st.text(max_size=12)))
def test_any_formula_fits_consistently_or_raises_hatmatrix_error(terms):
    with contextlib.suppress(hm.HatmatrixError):
        fit = hm.ols(f"y ~ {terms}", DATA)
        fitted = fit.observations()["fitted"].to_numpy()
        np.testing.assert_allclose(fit.predict(DATA)["prediction"], fitted, rtol=1e-5, atol=1e-5)
