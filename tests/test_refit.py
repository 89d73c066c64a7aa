"""`Fit.refit` repeats the recorded call."""

import pickle

import numpy as np
import pytest

import hatmatrix as hm


def make_data(seed):
    rng = np.random.default_rng(seed)
    x, row_count = rng.normal(size=120), 120
    return {
        "y": np.sin(2 * x) + rng.normal(size=row_count) * 0.2 * (1 + 4 * seed),
        "x": x,
        "t": np.arange(row_count),
        "g": np.arange(row_count) % 12,
        "w": rng.integers(1, 4, row_count),
    }


CALLS = {
    "ols": lambda data: hm.ols("y ~ ns(x, 3)", data, weights="w"),
    "counts": lambda data: hm.ols("y ~ x", data, counts="w", cov="classical"),
    "cluster": lambda data: hm.ols("y ~ x", data, cov=hm.Cluster("g")),
    "tuned": lambda data: hm.smooth("y ~ x", data, "knn", weights="w"),
    "fixed": lambda data: hm.smooth("y ~ x", data, hm.Spline(df={"x": 3})),
    "gls": lambda data: hm.gls("y ~ x", data, hm.AR1("t")),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("is_pickled", [False, True])
def test_refit_equals_direct_call(call, is_pickled):
    fit = call(make_data(0))
    if is_pickled:
        fit = pickle.loads(pickle.dumps(fit))
    assert str(fit.refit(make_data(1))) == str(call(make_data(1)))


def test_refit_applies_changes_to_training_data():
    data = make_data(0)
    fit = hm.ols("y ~ x", data, weights="w")
    expected = hm.smooth("y ~ x + t", data, "ridge", weights="w")
    assert str(fit.refit(formula="y ~ x + t", smoother="ridge")) == str(expected)
    assert fit.spec.formula == "y ~ x"


def test_refit_rejects_unknown_and_inapplicable_options():
    fit = hm.ols("y ~ x", make_data(0), cov="HC1")
    with pytest.raises(hm.OptionError, match="Did you mean 'weights'"):
        fit.refit(weight="w")
    with pytest.raises(hm.OptionError, match="cov=None"):
        fit.refit(smoother="spline")
