"""The paths of large fits, forced on panels that are small enough to solve exactly."""

import numpy as np
import pytest
from absorption.panels import get_slope_table, make_panel
from numpy.testing import assert_allclose

import hatmatrix as hm
from hatmatrix.inference.absorbed import exact_clusters, rows
from hatmatrix.linear.absorption import cells, leverage, solver, system
from hatmatrix.linear.absorption.envelope import Envelope

FORMULA = "y ~ x + z | worker + firm + year"


@pytest.mark.parametrize("is_chain", [False, True], ids=["iterative", "factorized"])
def test_large_solvers_equal_the_dense_factorization(is_chain, monkeypatch):
    data = make_panel(workers=2_000, firms=400, keep=1)
    if is_chain:
        data = data.with_columns(firm=(data["worker"] // 5 + (data["year"] > 2002)))
    expected = hm.ols(FORMULA, data, weights="w", cov="classical")
    monkeypatch.setattr(solver, "MAX_EXACT_RANK_EFFECTS", 0)
    monkeypatch.setattr(solver, "_SMALL_SYSTEM_ENTRIES", 0)
    if not is_chain:
        monkeypatch.setattr(solver.EffectSolver, "_try_factorization", lambda *_: False)
    for module in (cells, system):
        monkeypatch.setattr(module, "MIN_PARALLEL_CELLS", 0)
    fit = expected.refit()
    assert (fit.operator.transform.solver.rank is not None) == is_chain
    assert_allclose(get_slope_table(fit), get_slope_table(expected), 1e-9)
    assert_allclose(*(f.predict(data[::97])["prediction"] for f in (fit, expected)), atol=1e-6)


@pytest.mark.parametrize(
    "cov", [None, hm.Cluster("worker", kind="CR3"), hm.Cluster("state"), "HC2", "HC3"], ids=str
)
def test_approximations_are_named_and_within_two_percent(cov, monkeypatch):
    data = make_panel(workers=1_000, years=4, firms=80)
    exact = hm.ols(FORMULA, data, cov=cov, weights="w").inference()
    monkeypatch.setattr(exact_clusters, "MAX_CLUSTERS", 0)
    monkeypatch.setattr(rows, "MAX_EXACT_ROWS", 0)
    monkeypatch.setattr(leverage, "MAX_EXACT_EFFECTS", 0)
    approximate = hm.ols(FORMULA, data, cov=cov, weights="w").inference()
    assert "approximate" in approximate.description
    assert "approximate" not in exact.description
    assert_allclose(*(get_slope_table(each)[1] for each in (approximate, exact)), 0.02)
    assert_allclose(*(each.test("x, z").df_denom for each in (approximate, exact)), 0.15)


@pytest.mark.parametrize("periods", [2, 8])
def test_default_intervals_cover_with_ten_units_and_random_walk_errors(periods):
    rng, (unit, period) = (
        np.random.default_rng(periods),
        np.divmod(np.arange(10 * periods), periods),
    )
    covered = 0
    for _ in range(300):
        x, y = rng.normal(size=(2, 10, periods)).cumsum(axis=2).reshape(2, -1)
        fit = hm.ols("y ~ x | unit + period", {"y": y, "x": x, "unit": unit, "period": period})
        covered += fit.inference().columns()["p"][0] > 0.05
    # 95% less 2.4 standard errors of this simulation.
    assert covered / 300 > 0.92


def test_rank_is_exact_after_rounding_in_a_million_levels():
    """Summing 0.1 for every worker leaves the redundant year a pivot of 3e-11."""
    count, years = 1_000_000, 10
    starts = np.arange(count) * years
    columns = np.tile(np.arange(years, dtype=np.int32), count)
    cross = system.SparseRows(starts, starts + years, columns, np.ones(count * years))
    no_pairs = [np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0)]
    balanced = system.EffectSystem(
        np.ones((1, 1, count)), np.full(count, 0.1), cross, np.full(years, 1.0 * count), no_pairs
    )
    assert Envelope.make_dense(balanced).factorize() == years - 1
