"""Size and power of `check().p`. benchmarks/check_calibration.py has the full study."""

import numpy as np
import pytest
from scipy import signal, stats

import hatmatrix as hm


def count_rejections(simulate, sample_count):
    rng = np.random.default_rng(0)
    return sum(simulate(rng).check().p < 0.05 for _ in range(sample_count))


def fit_heteroskedastic(rng):
    x = rng.lognormal(size=300)
    return hm.ols("y ~ x", {"x": x, "y": x + x * rng.normal(size=300)})


def fit_skewed_heteroskedastic(rng):
    x, z = rng.uniform(-1, 1, 50), rng.poisson(1.5, 50)
    errors = (0.2 + np.abs(x)) * (rng.exponential(size=50) - 1)
    return hm.ols("y ~ x + z", {"x": x, "z": z, "y": x + z + errors})


def fit_clustered(rng):
    g = np.arange(300) // 10
    x, errors = rng.normal(size=(2, 30))[:, g] + 0.5 * rng.normal(size=(2, 300))
    return hm.ols("y ~ x", {"x": x, "y": x + errors, "g": g}, cov=hm.Cluster("g", kind="CR1"))


def fit_persistent_trend(rng):
    t, errors = np.arange(120), signal.lfilter([1], [1, -0.95], rng.normal(size=220))[100:]
    return hm.ols("y ~ t", {"t": t, "y": errors}, cov=hm.HAC("t"))


def fit_random_walks(rng):
    x, y = rng.normal(size=(2, 200)).cumsum(axis=1)
    return hm.ols("y ~ x", {"t": np.arange(200), "x": x, "y": y}, cov=hm.HAC("t", lags=2))


@pytest.mark.parametrize(
    "simulate",
    [
        fit_persistent_trend,
        fit_random_walks,
        fit_heteroskedastic,
        fit_skewed_heteroskedastic,
        fit_clustered,
    ],
)
def test_size_is_at_most_7_percent(simulate):
    assert count_rejections(simulate, 300) <= 0.07 * 300


@pytest.mark.parametrize(
    ("shape", "formula", "power"),
    [
        (lambda x, z: x**2, "y ~ x", 0.95),
        (lambda x, z: np.sin(3 * np.pi * x), "y ~ x", 0.85),
        (lambda x, z: np.exp(-0.5 * ((x - 0.3) / 0.05) ** 2), "y ~ x", 0.5),
        (lambda x, z: x * z, "y ~ x + z", 0.8),
    ],
    ids=["quadratic", "sine", "bump", "interaction"],
)
def test_power_against_a_departure_of_a_third_of_the_error_sd(shape, formula, power):
    def simulate(rng):
        x, z = rng.uniform(-1, 1, (2, 300))
        y = x + 0.3 * shape(x, z) / shape(x, z).std() + rng.normal(size=300)
        return hm.ols(formula, {"x": x, "z": z, "y": y})

    assert count_rejections(simulate, 100) >= power * 100


def test_simultaneous_band_covers_zero_under_the_null():
    rng = np.random.default_rng(1)
    bands = (fit_heteroskedastic(rng).check()._terms[0].band for _ in range(150))
    misses = sum((np.abs(smooth) > half_width).any() for smooth, half_width in bands)
    assert stats.binomtest(int(misses), 150, 0.05, "greater").pvalue > 0.05
