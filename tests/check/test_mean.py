"""The test of the mean: its statistic, its faults and its suggested formula."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from public import table
from scipy import stats

import hatmatrix as hm
from hatmatrix.diagnostics.check import specification_test


def get_term_table(check):
    return {term: (p, gain) for term, p, gain in zip(*check.columns().values(), strict=True)}


def assert_checks_equal(first, second):
    first, second = get_term_table(first), get_term_table(second)
    assert first.keys() == second.keys()
    for term, values in first.items():
        np.testing.assert_allclose(second[term], values, rtol=1e-6, atol=1e-12, err_msg=term)


@pytest.mark.parametrize("clustered", [False, True])
def test_three_valued_regressor_matches_the_score_test_of_its_square(clustered, engine):
    rng = np.random.default_rng(1)
    x, w, firm = rng.integers(0, 3, 200) * 1.0, rng.uniform(0.5, 2, 200), np.arange(200) // 4
    noise = rng.normal(size=200) * (1 + 2 * (x == 1)) + 2 * rng.normal(size=50)[firm]
    x[:100] = x[:100:4].repeat(4)
    y = x + 0.7 * x**2 + noise
    cov = hm.Cluster("firm") if clustered else "HC3"
    check = hm.ols("y ~ x", {"x": x, "y": y, "w": w, "firm": firm}, weights="w", cov=cov).check()

    root = np.sqrt(w)
    design = np.column_stack([root, root * x])
    annihilator = np.eye(200) - design @ np.linalg.pinv(design)
    z, e = annihilator @ (root * x**2), annihilator @ (root * y)
    squares = e**2 / annihilator.diagonal()
    ranks = (stats.rankdata(x) - 0.5) / 200
    kernel = np.exp(-0.5 * ((ranks[:, None] - ranks) / 0.12) ** 2) * w
    variances = [
        z @ z * squares.mean(),
        z**2 @ squares,
        z**2 @ (kernel @ squares / kernel.sum(axis=1)),
    ]
    if clustered:
        variances.append((np.bincount(firm, z * e) ** 2).sum() * 50 / 49)
    assert check.p == pytest.approx(stats.chi2.sf((z @ e) ** 2 / max(variances), 1), rel=1e-8)


def test_curve_is_a_fault_and_gets_a_better_formula(curved):
    fit = hm.ols("y ~ x + z + g", curved)
    check = fit.check()
    assert isinstance(check, hm.Check)
    assert check.p < 1e-6
    assert check.to_frame().columns == ["term", "p", "gain"]
    assert check.faults[0] == check.to_frame()["term"][0] == "x"
    assert "z" not in check.faults
    assert check.formula == "y ~ x + z + g + I(x^2)"
    better = hm.ols(check.formula, curved)
    assert check.suggestion.cv_rmse == pytest.approx(better.cv_rmse)
    gain = 1 - (better.cv_rmse / fit.cv_rmse) ** 2
    assert get_term_table(check)["x"][1] == pytest.approx(gain, abs=0.015)
    assert repr(check).endswith(check.formula)
    assert not better.check().faults
    assert better.check().formula is None


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ 0 + x + z", {}),
        ("y ~ x + offset(z)", {"weights": "w"}),
        ("y ~ x * g + z", {"counts": "c"}),
        ("y ~ . - w - c - firm", {"cov": hm.Cluster("firm")}),
        ("y ~ I(x^3) + scale(z)", {}),
        ("y ~ X", {}),
    ],
)
def test_suggested_cv_rmse_matches_a_refit(curved, formula, options):
    if "X" in formula:
        curved["X"] = np.column_stack([curved["z"], curved["x"]])
    fit = hm.ols(formula, curved, **options)
    formula, reported, before = fit.check().suggestion
    assert hm.ols(formula, curved, **options).cv_rmse == pytest.approx(reported)
    assert reported < 0.95 * before == 0.95 * fit.cv_rmse


def test_numeric_and_factor_interactions_are_detected(curved):
    noise = np.random.default_rng(2).normal(size=400)
    x, z, g = curved["x"], curved["z"], curved["g"]
    for term, shape in {"x:z": 2 * x * z, "z:g": 2 * z * (g == "b")}.items():
        check = hm.ols("y ~ x + z + g", {**curved, "y": shape + noise}).check()
        assert check.faults[0] == term
        assert check.formula == f"y ~ x + z + g + {term}"


def test_local_departure_is_located():
    rng = np.random.default_rng(3)
    x = rng.uniform(0, 100, 3000)
    y = x + 2 * np.exp(-0.5 * ((x - 70) / 3) ** 2) + rng.normal(size=3000)
    words = hm.ols("y ~ x", {"x": x, "y": y}).check().worst_fault.describe_location().split()
    assert words[:2] == ["too", "low"]
    assert 60 < float(words[-3]) < 70 < float(words[-1]) < 80


def test_wages_curve_in_experience():
    wages = table("AER", "CPS1988")
    check = hm.ols("log(wage) ~ education + experience + region", wages).check()
    assert isinstance(check.to_frame(), pd.DataFrame)
    assert check.faults[0] == "experience"
    assert hm.ols(check.formula, wages).cv_rmse < 0.93 * check.suggestion.before


def test_a_slight_departure_in_many_rows_is_negligible_and_memory_is_bounded():
    peaks = []
    for n in (300_000, 300_000, 1_500_000):
        rng = np.random.default_rng(4)
        x, z = rng.uniform(-1, 1, (2, n))
        fit = hm.ols("y ~ x + z", {"x": x, "z": z, "y": x + 0.1 * x**2 + rng.normal(size=n)})
        tracemalloc.start()
        check = fit.check()
        peaks.append(tracemalloc.get_traced_memory()[1] / hm.engine.threads.get_thread_count())
        tracemalloc.stop()
    assert check.p < 1e-20
    assert "negligible" in check.verdict
    assert (check.faults, check.formula, check.notes) == ((), None, ())
    assert get_term_table(check)["x"][1] == pytest.approx(0.01 * 4 / 45, rel=0.2)
    assert peaks[2] < max(1.5 * peaks[1], 20e6)


def test_streamed_sums_match_in_memory_sums(curved, engine, monkeypatch):
    # With few values, a sample places the same cells as all the rows do.
    data = {"x": (curved["x"] * 1.4).round(), "firm": curved["firm"] % 20, "y": curved["y"]}
    fit = hm.ols("y ~ x + C(firm)", {**data, "w": curved["w"], "c": curved["c"]}, weights="w")
    expected_sums = fit.check()._statistics.sums
    monkeypatch.setattr(specification_test, "_SAMPLE_ROWS", 200)
    streamed = fit.check()._statistics.sums
    for actual, expected in zip(
        [*streamed.bins[0], *streamed[1:]],
        [*expected_sums.bins[0], *expected_sums[1:]],
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_short_blocks_and_sparse_factors_change_nothing(curved, monkeypatch):
    formula = "y ~ x + z + C(firm %% 12)"
    expected = hm.ols(formula, curved, weights="w").check()
    monkeypatch.setattr(hm.engine.layout, "MAX_CACHED_CELLS", 0)
    monkeypatch.setattr(hm.engine.layout.Layout, "block_rows", 56)
    assert_checks_equal(expected, hm.ols(formula, curved, weights="w").check())


def test_counts_are_repeated_rows(curved):
    repeated = {name: column.repeat(curved["c"]) for name, column in curved.items()}
    formula = "y ~ x + z + g"
    assert_checks_equal(
        hm.ols(formula, repeated).check(), hm.ols(formula, curved, counts="c").check()
    )


@settings(max_examples=15)
@given(
    st.integers(0, 10**6), st.integers(20, 300), st.sampled_from([1e-30, 1.0, 1e30]), st.booleans()
)
def test_neither_the_order_of_rows_nor_units_matter(seed, n, unit, clustered):
    rng = np.random.default_rng(seed)
    columns = {"x": rng.lognormal(size=n), "z": rng.poisson(2, n), "g": rng.choice(list("ab"), n)}
    frame = pl.DataFrame({**columns, "y": rng.exponential(size=n), "firm": np.arange(n) // 2})
    other = frame[rng.permutation(n)].with_columns(pl.col("y") * unit, pl.col("x") / 7 + 100)
    cov = hm.Cluster("firm") if clustered else "HC3"
    first, second = (hm.ols("y ~ x + z + g", data, cov=cov).check() for data in (frame, other))
    assert 0 <= first.p <= 1
    assert second.p == pytest.approx(first.p, rel=1e-5)


def test_other_smoothers_are_checked_on_held_out_residuals(curved):
    ridge, spline = (hm.smooth("y ~ x + z", curved, s).check() for s in (hm.Ridge(), hm.Spline()))
    assert (ridge.faults[0], spline.faults) == ("x", ())
    assert "approximate" in spline.notes[-1]
    assert list(spline.trust) == ["predictions"]
    assert hm.smooth("y ~ x", curved, hm.Ridge()).smoother.alpha >= 0
    assert hm.ols("y ~ x", curved).smoother == hm.Linear()


def test_skipped_and_inconclusive_checks_give_a_reason(table_b, curved):
    skipped = hm.ols("y ~ x", table_b).check()
    assert np.isnan(skipped.p)
    assert "10 more rows" in repr(skipped)
    assert len(skipped.to_frame()) == 0
    assert "perfect" in hm.ols("I(2 * x) ~ x", curved).check().verdict
    assert hm.ols("y ~ g", curved).check().p == 1
    inconclusive = hm.ols("z ~ x", curved, cov=hm.Cluster("g")).check()
    assert "too few to tell" in inconclusive.verdict
    assert not inconclusive.trust["predictions"].trusted


def test_invalid_arguments_raise(curved, tmp_path):
    fit = hm.ols("y ~ x", curved)
    with pytest.raises(hm.DataError, match="Did you mean 'firm'"):
        fit.check(cluster="frim")
    with pytest.raises(hm.OptionError, match="not both"):
        fit.check(cluster="firm", time="z")
    fit.save(tmp_path / "model.json")
    with pytest.raises(hm.NeedsRowsError):
        hm.load(tmp_path / "model.json").check()
    fit.save(tmp_path / "model.json", include_data=True)
    assert_checks_equal(fit.check(), hm.load(tmp_path / "model.json").check())
    curved["x"][0] += 1
    with pytest.raises(hm.DataError, match="edited in place"):
        fit.check()
