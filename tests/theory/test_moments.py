"""Streamed and pooled moments, against NumPy and exact arithmetic."""

import json
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import hatmatrix as hm
from hatmatrix.theory import Moments


def table(n=300):
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(size=(3, n))
    y = a - 2 * b + noise
    a[3::7], y[5::11] = np.nan, np.nan
    return pd.DataFrame({"a": a, "b": b, "y": y})


def compute_exact_covariance(columns):
    centred = [[Fraction(v) - sum(map(Fraction, c)) / len(c) for v in c] for c in columns]
    return (np.array(centred) @ np.array(centred).T / (len(columns[0]) - 1)).astype(float)


@pytest.mark.parametrize(
    "kind", ["pandas", "polars", "lazy", "arrow", "lists", "dask", "csv", "parquet"]
)
def test_incomplete_rows_are_dropped_listwise_for_every_source(kind, engine, tmp_path):
    frame = table()
    polars = pl.from_pandas(frame)
    polars.write_csv(tmp_path / "t.csv")
    polars.write_parquet(tmp_path / "t.parquet")
    kinds = {"pandas": frame, "polars": polars, "lazy": polars.lazy(), "arrow": polars.to_arrow()}
    kinds["lists"] = polars.to_dict(as_series=False)
    if kind == "dask":
        kinds[kind] = pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=3)
    actual = Moments.of(kinds.get(kind, tmp_path / f"t.{kind}"), ["y", "b", "a"])
    complete = frame.dropna()[["y", "b", "a"]]
    assert (actual.n, actual.dropped) == (len(complete), len(frame) - len(complete))
    assert_allclose(actual.mean, complete.mean(), rtol=1e-12)
    assert_allclose(actual.cov, complete.cov(), rtol=1e-12)


def test_matrix_boolean_and_integer_columns_are_numeric(engine):
    rng = np.random.default_rng(1)
    data = {"X": rng.normal(size=(90, 2)), "t": rng.random(90) < 0.3, "k": np.arange(90) << 33}
    actual = Moments.of(data)
    assert actual.names == ("X[0]", "X[1]", "t", "k")
    assert_allclose(actual.cov, np.cov(np.column_stack([*data.values()]).T), rtol=1e-12)
    assert_allclose(
        actual.best_linear_predictor().predict(data),
        hm.ols("k ~ X + t", data).predict(data)["prediction"],
    )


@given(st.lists(st.integers(0, 30), max_size=4), st.sampled_from([0, 1e9, 1e14]))
def test_any_split_pools_to_the_exact_moments_through_json(cuts, offset):
    columns = offset + np.random.default_rng(2).normal(size=(2, 30))
    sites = [
        Moments.of({"x": columns[0, a:b], "y": columns[1, a:b]}, ["x", "y"][:: (-1) ** k])
        for k, (a, b) in enumerate(pairwise([0, *sorted(cuts), 30]))
    ]
    pooled = sum(Moments.from_dict(json.loads(json.dumps(site.to_dict()))) for site in sites)
    assert pooled.n == 30
    assert_allclose(pooled.cov, compute_exact_covariance(columns), atol=1e-14)
    assert_allclose(pooled.mean, [float(sum(map(Fraction, c)) / 30) for c in columns], rtol=1e-14)


@pytest.mark.parametrize("start", [np.nan, 0.0])
def test_missing_or_outlying_first_rows_lose_no_precision(start):
    x = 1e12 + np.random.default_rng(3).normal(size=40_000)
    x[:100] = start
    actual = Moments.of({"x": x, "constant": np.full(len(x), 0.1)})
    assert actual.cov[0, 0] == pytest.approx(np.nanvar(x - 1e12, ddof=1), rel=1e-13)
    assert_array_equal(actual.cov[1], 0)


def test_pooled_sites_give_least_squares_on_all_rows():
    frame = table()
    first = frame[:100].dropna()
    published = Moments.from_summary(len(first), first.mean(), first.cov())
    best = (published + Moments.of(frame[100:])).best_linear_predictor("b")
    fit = hm.ols("b ~ a + y", frame)
    assert_allclose([best.intercept, *best.slopes], list(fit.coef.values()), rtol=1e-11)
    assert best.error_variance == pytest.approx(fit.sigma**2 * (fit.n - 3) / (fit.n - 1))


def test_names_are_printed_as_text():
    actual = Moments.of({"<b>\x1b": [1, 2, 6]})
    assert "\x1b" not in repr(actual)
    assert "<b>" not in actual._repr_html_()
    assert actual.to_frame().row(0)[1:] == (3, 7**0.5)


XY = {"x": [1, 2, 4], "y": [1, 0, 2]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Moments.of({"wage": [1, 2]}, ["wages"]), "Did you mean 'wage'"),
        (lambda: Moments.of({"g": ["a", "b"]}), "categories"),
        (lambda: Moments.of({"x": [1, 2], "z": [1, np.inf]}), "'z' has values that are infinite"),
        (lambda: Moments.of({"x": [1e200, -1e200]}), "too large"),
        (lambda: Moments.of(XY, ["x", "x"]), "each once"),
        (lambda: Moments.of({"x": [1, np.nan]}).cov, "2 complete rows"),
        (lambda: Moments.of(XY) + Moments.of(XY, "x"), "only one side has 'y'"),
        (lambda: Moments.of(XY).best_linear_predictor("z"), "no column 'z'"),
        (lambda: Moments.from_summary(10, [0], [[1]]), "Pass names"),
        (lambda: Moments.from_dict({"n": 3}), "to_dict"),
        (lambda: Moments.from_dict(Moments.of(XY).to_dict() | {"n": -3}), "whole number"),
        (lambda: Moments.from_dict(Moments.of(XY).to_dict() | {"n": 1}), "must be 0 when n < 2"),
    ],
)
def test_invalid_input_raises_specific_error(call, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        call()
