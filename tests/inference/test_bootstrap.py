import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hatmatrix as hm
from hatmatrix.engine import layout
from hatmatrix.inference.resampling import estimate as bootstrap_estimate
from hatmatrix.inference.resampling import multipliers, replicates

KINDS = [("pairs", None), ("wild", None), ("residual", None), ("pairs", "firm"), ("wild", "firm")]


def fit_with_sandwich(x, y, weights, unit):
    """Return weighted least squares, and its plain sandwich with each unit repeated by weight."""
    influence = np.linalg.inv(x.T * weights @ x) @ x.T
    coefficients = influence @ (weights * y)
    parts = (
        influence * (y - x @ coefficients) * np.sqrt(weights) @ (unit[:, None] == np.unique(unit))
    )
    return coefficients, parts @ parts.T


def get_arrays(panel):
    return np.column_stack([np.ones(len(panel)), panel["x"], panel["z"]]), panel["y"].to_numpy()


@pytest.mark.parametrize("cluster", [None, "number"])
@pytest.mark.parametrize("kind", ["pairs", "wild"])
def test_draws_and_studentized_intervals_match_refits(engine, panel, kind, cluster):
    cov = hm.Bootstrap(kind, cluster=cluster, draws=39, seed=5, intervals="studentized")
    actual = hm.ols("y ~ x + z", panel, cov=cov).inference()
    (x, y), n = get_arrays(panel), len(panel)
    unit = np.arange(n) if cluster is None else panel[cluster].to_numpy()
    estimate, variance = fit_with_sandwich(x, y, np.ones(n), unit)
    if kind == "pairs":
        counts = multipliers.make_multinomial_multipliers(np.unique(unit), 39, 5)(unit, range(39))
        refits = [fit_with_sandwich(x, y, each, unit) for each in counts.T]
    else:
        leverage = np.diag(x @ np.linalg.pinv(x))
        factor = 12 / 11 * (n - 1) / (n - 3) if cluster else 1 / (1 - leverage)
        errors = (y - x @ estimate) * np.sqrt(factor)
        signs = multipliers.make_sign_multipliers(len(set(unit)), 5)(unit, range(39))
        refits = [
            fit_with_sandwich(x, x @ estimate + errors * s, np.ones(n), unit) for s in signs.T
        ]
    draws = np.array([refit[0] for refit in refits])
    assert_allclose(actual.draws, draws, rtol=1e-7)
    assert_allclose(actual.vcov, np.cov(draws.T), rtol=1e-7)
    t = (draws - estimate) / np.sqrt([refit[1].diagonal() for refit in refits])
    expected = estimate - np.sqrt(variance.diagonal()) * [t.max(axis=0), t.min(axis=0)]
    assert_allclose(actual.to_frame()[["lower", "upper"]].T, expected, rtol=1e-7)


def test_percentile_intervals_are_order_statistics(panel):
    actual = hm.ols("y ~ x", panel, cov=hm.Bootstrap(intervals="percentile")).inference()
    assert_allclose(actual.to_frame()[["lower", "upper"]].T, np.sort(actual.draws, 0)[[24, 974]])
    assert np.isinf(actual.to_frame(0.9999)["upper"]).all()


@pytest.mark.parametrize(("text", "values"), [("x = 0.8", [0.8]), ("x = 0.8, z = 0.1", [0.8, 0.1])])
def test_restricted_p_values_match_refits(engine, panel, text, values):
    cov = hm.Bootstrap("wild", cluster="number", draws=199)
    (x, y), unit, tested = get_arrays(panel), panel["number"].to_numpy(), slice(1, 1 + len(values))
    free, imposed = np.delete(x, tested, 1), x[:, tested] @ values
    fitted = imposed + free @ np.linalg.lstsq(free, y - imposed)[0]

    def wald(response):
        estimate, variance = fit_with_sandwich(x, response, np.ones(len(y)), unit)
        distance = estimate[tested] - values
        return distance @ np.linalg.solve(variance[tested, tested], distance)

    signs = multipliers.make_sign_multipliers(12, 0)(unit, range(199))
    extreme = sum(wald(fitted + (y - fitted) * s) >= wald(y) * (1 - 1e-9) for s in signs.T)
    assert hm.ols("y ~ x + z", panel, cov=cov).inference().test(text).p == (1 + extreme) / 200


def test_restricted_interval_inverts_test(panel):
    actual = hm.ols("y ~ x + z", panel, cov=hm.Bootstrap("wild", cluster="firm")).inference()
    row = actual.to_frame().iloc[1]
    for end, offset in ((row["lower"], -1e-6), (row["upper"], 1e-6)):
        assert actual.test(f"x = {end + offset}").p <= 0.05 < actual.test(f"x = {end - offset}").p


@pytest.mark.parametrize("max_multinomial_units", [0, 2000])
@pytest.mark.parametrize(("kind", "cluster"), KINDS)
def test_draws_are_independent_of_blocks_and_threads(
    panel, monkeypatch, kind, cluster, max_multinomial_units
):
    monkeypatch.setattr(bootstrap_estimate, "_MAX_MULTINOMIAL_UNITS", max_multinomial_units)

    def draws(seed=3):
        cov = hm.Bootstrap(kind, cluster=cluster, draws=21, seed=seed)
        fit = hm.ols("y ~ x + C(year)", panel, weights="w", counts="copies", cov=cov)
        return fit.inference().draws

    unpartitioned = draws()
    assert not np.allclose(unpartitioned, draws(4), equal_nan=True)
    monkeypatch.setattr(layout, "MAX_CACHED_CELLS", 0)
    monkeypatch.setattr(layout.Layout, "block_rows", 24)
    monkeypatch.setattr(replicates, "_MAX_CELLS", 2_000)
    monkeypatch.setattr(replicates, "_ROWS_PER_PARTITION", 30)
    monkeypatch.setenv("HATMATRIX_THREADS", "1")
    single_threaded = draws()
    monkeypatch.setenv("HATMATRIX_THREADS", "3")
    assert_array_equal(draws(), single_threaded)
    assert_allclose(single_threaded, unpartitioned, atol=1e-8)


@pytest.mark.parametrize(
    ("kind", "cluster", "limit"),
    [
        ("pairs", None, "HC0"),
        ("wild", None, "HC2"),
        ("residual", None, "classical"),
        ("pairs", "g", hm.Cluster("g")),
        ("wild", "g", hm.Cluster("g", kind="CR1")),
    ],
)
def test_bootstrap_se_converges_to_analytic_se(kind, cluster, limit):
    rng = np.random.default_rng(0)
    g = rng.integers(300, size=2500)
    x = rng.normal(size=300)[g] + rng.normal(size=2500)
    data = {"x": x, "y": rng.normal(size=300)[g] + x * rng.normal(size=2500), "g": g}
    data |= {"w": rng.uniform(1, 9, 2500), "k": rng.integers(1, 4, 2500)}
    fit = hm.ols("y ~ x", data, weights="w", counts="k", cov=limit)
    actual = fit.inference(hm.Bootstrap(kind, cluster=cluster, draws=4000))
    # An SD from 4,000 draws is itself uncertain by 1.1%.
    assert_allclose(list(actual.se.values()), list(fit.se.values()), rtol=0.04)


def test_degenerate_resamples_affect_only_undetermined_coefficient(engine, panel):
    data = panel.assign(rare=pd.Series(panel.index < 2))
    actual = hm.ols("y ~ x + rare", data, cov=hm.Bootstrap()).inference()
    counts = multipliers.make_multinomial_multipliers(np.arange(len(data)), 999, 0)(
        np.arange(2), range(999)
    )
    is_degenerate = counts.sum(axis=0) == 0
    assert_array_equal(np.isnan(actual.draws), np.outer(is_degenerate, [False, False, True]))
    assert actual.degenerate == is_degenerate.sum() > 100
    assert f"{is_degenerate.sum()} of 999 resamples were degenerate" in actual.notes[0]
    assert_allclose(list(actual.se.values()), np.nanstd(actual.draws, axis=0, ddof=1))


def test_only_a_bootstrap_has_draws(panel):
    with pytest.raises(hm.OptionError, match="only a bootstrap"):
        hm.ols("y ~ x", panel).inference().draws  # noqa: B018


def test_counts_past_resampling_limit_raise(panel):
    with pytest.raises(hm.LimitError, match="fewer draws"):
        hm.ols("y ~ x", panel.assign(k=10**9), counts="k", cov=hm.Bootstrap())
