"""Seeded simulations. benchmarks/studies/effect_coverage.py has more cases and samples."""

import numpy as np
import pytest

import hatmatrix as hm


def is_covered(estimates, truth):
    columns = estimates.columns()
    return columns["lower"][0] <= truth <= columns["upper"][0]


@pytest.mark.parametrize("n", [100, 6_000])
def test_default_interval_covers_the_population_effect(n):
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        d, z = rng.integers(2, size=n), rng.normal(size=n)
        data = {"d": d, "z": z, "y": z + d * (1 + 3 * z) + rng.normal(size=n)}
        covered.append(is_covered(hm.ols("y ~ d * z", data).estimate_effects("d"), 1))
    assert 0.93 <= np.mean(covered) <= 0.975


@pytest.mark.parametrize(("smoother", "power"), [("ridge", 1), ("spline", 3)])
def test_smoother_interval_covers_the_average_slope(smoother, power):
    rng, covered = np.random.default_rng(0), []
    for _ in range(60):
        x = rng.random(300)
        fit = hm.smooth("y ~ x", {"x": x, "y": x**power + rng.normal(size=300) / 2}, smoother)
        covered.append(is_covered(fit.estimate_effects(), 1))
    assert np.mean(covered) >= 0.9
