"""How often each kind of 95% interval contains the true slope, as the tables of docs/coverage.md.

Usage: python benchmarks/studies/inference_coverage.py [samples, default 1000]
"""

import sys
from functools import partial

import numpy as np
from scipy.signal import lfilter

import hatmatrix as hm

DRAWS = 399
UNEQUAL = [2, 3, 4, 5, 6, 8, 12, 20, 40, 100]


# In every scenario the slope of the best linear predictor is zero.
def simulate_ideal(n, rng):
    return {"x": rng.normal(size=n), "y": rng.normal(size=n)}


def simulate_heteroskedastic(n, rng):
    x = rng.lognormal(size=n)
    return {"x": x, "y": x * rng.normal(size=n)}


def simulate_skewed(n, rng):
    x = rng.lognormal(size=n)
    return {"x": x, "y": x * (rng.lognormal(size=n) - np.exp(0.5))}


def simulate_curved(n, rng):
    x = rng.normal(size=n)
    return {"x": x, "y": x**2 + rng.normal(size=n)}


def simulate_clusters(sizes, rng, treated=None, heteroskedasticity=0.0):
    g = np.repeat(np.arange(len(sizes)), sizes)
    x, y = rng.normal(size=(2, len(sizes)))[:, g] + rng.normal(size=(2, len(g)))
    if treated:
        x = np.isin(g, rng.choice(len(sizes), treated, replace=False)) * 1.0
    return {"x": x, "y": y * (1 + heteroskedasticity * np.abs(x)), "g": g}


def simulate_two_way(side, rng):
    g, h = np.divmod(np.arange(side * side), side)
    by_g, by_h = rng.normal(size=(2, 2, side))
    x, y = by_g[:, g] + by_h[:, h] + rng.normal(size=(2, len(g)))
    return {"x": x, "y": y, "g": g, "h": h}


def simulate_series(n, rho, rng, heteroskedastic=False):
    x, y = lfilter([1], [1, -rho], rng.normal(size=(2, n + 200)))[:, 200:]
    return {"x": x, "y": y * np.abs(x) ** heteroskedastic, "t": np.arange(n)}


def make_bootstrap_factory(kind, **settings):
    return lambda seed: hm.Bootstrap(kind, draws=DRAWS, seed=seed, **settings)


STUDIES = {
    "Independent rows": (
        {
            "ideal, n = 30": partial(simulate_ideal, 30),
            "heteroskedastic, n = 30": partial(simulate_heteroskedastic, 30),
            "heteroskedastic, n = 300": partial(simulate_heteroskedastic, 300),
            "skewed, n = 30": partial(simulate_skewed, 30),
            "curved, n = 30": partial(simulate_curved, 30),
        },
        {
            **{name: name for name in ("classical", "HC1", "HC2")},
            "**HC3**": "HC3",
            "pairs, t": make_bootstrap_factory("pairs"),
            "pairs, percentile": make_bootstrap_factory("pairs", intervals="percentile"),
            "pairs, studentized": make_bootstrap_factory("pairs", intervals="studentized"),
            "wild, t": make_bootstrap_factory("wild"),
            "residual, t": make_bootstrap_factory("residual"),
        },
    ),
    "Clusters": (
        {
            "50 equal": partial(simulate_clusters, [10] * 50),
            "10 equal": partial(simulate_clusters, [20] * 10),
            "10 unequal": partial(simulate_clusters, UNEQUAL),
            "10 unequal, heteroskedastic": partial(
                simulate_clusters, UNEQUAL, heteroskedasticity=1
            ),
            "10 unequal, 3 treated": partial(simulate_clusters, UNEQUAL, treated=3),
        },
        {
            "HC3": "HC3",
            "CR1": hm.Cluster("g", kind="CR1"),
            "**CR2**": hm.Cluster("g"),
            "CR3": hm.Cluster("g", kind="CR3"),
            "pairs by cluster, t": make_bootstrap_factory("pairs", cluster="g"),
            "wild by cluster, restricted": make_bootstrap_factory("wild", cluster="g"),
        },
    ),
    "Two-way clusters": (
        {"10 × 10": partial(simulate_two_way, 10), "40 × 40": partial(simulate_two_way, 40)},
        {"CR2, one way": hm.Cluster("g"), "**CR1, two ways**": hm.Cluster("g", "h")},
    ),
    "Time series": (
        {
            "ρ = 0, n = 100": partial(simulate_series, 100, 0.0),
            "ρ = 0.5, n = 100": partial(simulate_series, 100, 0.5),
            "ρ = 0.8, n = 500": partial(simulate_series, 500, 0.8),
            "ρ = 0.95, n = 100": partial(simulate_series, 100, 0.95),
            "ρ = 0.5, n = 500, heteroskedastic": partial(
                simulate_series, 500, 0.5, heteroskedastic=True
            ),
        },
        {
            "HC3": "HC3",
            "HAC, 4 lags": hm.HAC("t", 4),
            "gls, AR1": hm.AR1("t"),
        },
    ),
}


def contains_true_slope(estimator, data, seed: int) -> bool:
    """An interval that could not be computed counts as a miss."""
    if isinstance(estimator, hm.AR1):
        inference = hm.gls("y ~ x", data, estimator).inference()
    else:
        inference = hm.ols("y ~ x", data).inference(
            estimator(seed) if callable(estimator) else estimator
        )
    table = inference.columns()
    return table["lower"][1] <= 0 <= table["upper"][1]


def print_row(cells) -> None:
    print("|", " | ".join(cells), "|")


def main(samples: int) -> None:
    for title, (scenarios, estimators) in STUDIES.items():
        print(f"\n## {title}\n")
        print_row(["Estimator", *scenarios])
        print_row(["---"] * (len(scenarios) + 1))
        for label, estimator in estimators.items():
            coverages = [
                np.mean(
                    [
                        contains_true_slope(estimator, draw(np.random.default_rng(k)), k)
                        for k in range(samples)
                    ]
                )
                for draw in scenarios.values()
            ]
            print_row([label, *(f"{100 * coverage:.1f}" for coverage in coverages)])


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
