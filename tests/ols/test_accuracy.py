"""Digits, against NIST's certified values and exact arithmetic."""

import json
import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import hatmatrix as hm

NIST = Path(__file__).parents[3] / "shared/nist"
SETS = ["norris", "pontius", "noint1", "noint2", "filip", "longley"]
SETS += [f"wampler{k}" for k in range(1, 6)]


def count_correct_digits(actual, expected):
    errors = [
        abs(Fraction(a) - Fraction(b)) / (abs(Fraction(b)) or 1)
        for a, b in zip(actual, expected, strict=True)
    ]
    return -math.log10(max(*errors, 1e-17))


def solve_exactly(columns, y):
    """Gauss-Jordan on the normal equations, in rational numbers."""
    x = [[Fraction(float(v)) for v in column] for column in [*columns, y]]
    rows = [[sum(a * b for a, b in zip(u, v, strict=True)) for v in x] for u in x[:-1]]
    for k, pivot in enumerate(rows):
        pivot[:] = [value / pivot[k] for value in pivot]
        for row in rows:
            if row is not pivot:
                row[:] = [a - row[k] * b for a, b in zip(row, pivot, strict=True)]
    return [row[-1] for row in rows]


@pytest.mark.skipif(not NIST.exists(), reason="NIST's data are not beside the project")
@pytest.mark.parametrize("name", SETS)
class TestNist:
    def test_reaches_certified_digits(self, name):
        certified = json.loads((NIST / "certified.json").read_text())[name]
        fit = hm.ols(certified["formula"], NIST / f"{name}.csv")
        assert count_correct_digits(fit.coef.values(), certified["coef"]) >= (
            7 if name == "filip" else 13
        )
        se = fit.inference("classical").se.values()
        assert count_correct_digits(se, certified["se"]) >= (7 if name == "filip" else 12)
        assert count_correct_digits([fit.sigma, fit.r2], [certified["sigma"], certified["r2"]]) >= 7

    def test_replicated_rows_keep_certified_digits(self, name):
        certified = json.loads((NIST / "certified.json").read_text())[name]
        rows = pl.read_csv(NIST / f"{name}.csv", infer_schema_length=None)
        fit = hm.ols(certified["formula"], pl.concat([rows] * (100_000 // len(rows))))
        assert count_correct_digits(fit.coef.values(), certified["coef"]) >= (
            7 if name == "filip" else 11
        )


def test_cubic_in_years_matches_an_exact_solve(engine):
    year = np.arange(1990, 2021)
    y = np.sin(year) + 0.01 * (year - 2000) ** 2
    fit = hm.ols("y ~ year + I(year^2) + I(year^3)", {"year": year, "y": y})
    assert (
        count_correct_digits(fit.coef.values(), solve_exactly([year**k for k in range(4)], y)) >= 12
    )


@pytest.mark.parametrize("unit", [1e-130, 1e-7, 1.0, 1e7, 1e130])
def test_results_are_scale_invariant(unit, engine):
    i = np.arange(200)
    a, b = 1e7 * np.sin(i), np.cos(3 * i)
    assert hm.ols("y ~ a + b", {"a": a * unit, "b": b, "y": 1e-7 * a + 5 * b}).coef[
        "b"
    ] == pytest.approx(5, rel=1e-13)
    y = 1e-7 * a + 5 * b + np.sin(i * i)
    plain = hm.ols("y ~ a * b", {"a": a, "b": b, "y": y}).to_frame()
    scaled = hm.ols("y ~ a * b", {"a": a * unit, "b": b, "y": y / unit}).to_frame()
    assert np.isfinite(hm.ols("y ~ a", {"a": a * unit, "y": y * unit}).inference().vcov[1, 1])
    assert_allclose(scaled.select("t", "df"), plain.select("t", "df"), rtol=1e-10)


@pytest.mark.parametrize("unit", [1e-170, 1e170])
def test_values_whose_squares_leave_float64_are_refused(unit, table_b):
    with pytest.raises(hm.DataError, match=r"'x'.*Change their units"):
        hm.ols("y ~ x", {**table_b, "x": np.array(table_b["x"]) * unit})


def test_timestamps_give_the_exact_slope(engine):
    seconds = np.arange(60)
    fit = hm.ols("y ~ t", {"t": 1_700_000_000 + seconds, "y": 2 * seconds})
    assert dict(fit.coef) == {"Intercept": -3.4e9, "t": 2.0}


def test_large_integers_do_not_overflow(engine):
    x, z = 4_000_000_000 + 10**7 * np.arange(20), 4_000_000_000 - 10**7 * np.arange(20) ** 2
    y = np.cos(np.arange(20))
    fit = hm.ols("y ~ I(x^2) + x:z", {"x": x, "z": z, "y": y})
    assert (
        count_correct_digits(
            fit.coef.values(), solve_exactly([np.ones(20), x * 1.0 * x, x * 1.0 * z], y)
        )
        >= 11
    )


def test_later_collinear_column_is_aliased(table_b, engine):
    fit = hm.ols("y ~ x + z", {**table_b, "z": [2 * x for x in table_b["x"]]})
    assert fit.aliased == ("z",)
    assert fit.coef["x"] == pytest.approx(85 / 84)
    assert math.isnan(fit.coef["z"])
    assert math.isnan(fit.se["z"])
    assert "Aliased, so left out: 'z'" in str(fit)


@pytest.mark.parametrize(
    ("offset", "kind"), [(0, float), (1e9, float), (1e13, float), (100, np.float32)]
)
def test_combination_exact_up_to_rounding_is_aliased(offset, kind, engine):
    rng = np.random.default_rng(0)
    a, b, c, y = (rng.normal(size=(4, 300)) + offset).astype(kind)
    data = {"a": a, "b": b, "z": kind(0.1) * a + kind(0.3) * b, "c": c, "y": y}
    fit = hm.ols("y ~ a + b + z + c", data)
    assert fit.aliased == ("z",)
    assert fit.coef["c"] == pytest.approx(hm.ols("y ~ a + b + c", data).coef["c"], rel=1e-9)
    assert fit.predict(data)["prediction"].null_count() == 0


@pytest.mark.parametrize(("seconds", "aliased"), [(3600, ()), (60, ("I(t^2)",))])
def test_squared_timestamp_is_aliased_only_within_rounding(seconds, aliased, engine):
    t = 1.7e9 + np.arange(seconds)
    fit = hm.ols("y ~ t + I(t^2)", {"t": t, "y": np.sin(t)})
    assert fit.aliased == aliased
    assert ("center()" in str(fit)) == bool(aliased)


def test_exact_fit_has_no_p_values(engine):
    x, z = np.random.default_rng(0).normal(size=(2, 100))
    fit = hm.ols("y ~ x + z", {"x": x, "z": z, "y": 0.1 + 0.7 * x})
    assert "perfect" in str(fit)
    assert fit.coef["z"] == 0
    assert fit.to_frame()["p"].is_nan().all()


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(0, 9), st.integers(0, 8), st.booleans())
def test_ill_conditioned_designs_match_an_exact_solve(seed, closeness, offset, intercept):
    rng = np.random.default_rng(seed)
    x = (
        rng.normal(size=25)
        + rng.normal(size=(4, 25)) * 10.0 ** -min(closeness, 11 - offset)
        + 10.0**offset
    )
    y = rng.normal(size=4) @ x + rng.normal(size=25)
    fit = hm.ols(f"y ~ {int(intercept)} + X", {"X": x.T, "y": y})
    assert (
        count_correct_digits(
            fit.coef.values(), solve_exactly([np.ones(25)] * intercept + list(x), y)
        )
        >= 11
    )
