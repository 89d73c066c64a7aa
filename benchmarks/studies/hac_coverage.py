"""Coverage and width of 95% HAC intervals, and the size of joint tests, for docs/coverage.md.

Usage: python benchmarks/studies/hac_coverage.py [samples, default 1000] [part of a design's name]
"""

import math
import sys
from functools import partial

import numpy as np
from scipy.signal import lfilter

import hatmatrix as hm


def simulate_ar1(rng, rho, *shape):
    """Start from the stationary distribution, or from zero for a random walk."""
    innovations = rng.normal(size=shape)
    innovations[..., 0] /= math.sqrt(1 - rho**2) if rho < 1 else 1
    return lfilter([1], [1, -rho], innovations)


def make_series(regressor, rho, length, rng):
    """`regressor` is an autocorrelation, or a function of the time. The true slope is zero."""
    t = np.arange(length)
    x = regressor(t) * 1.0 if callable(regressor) else simulate_ar1(rng, regressor, length)
    return "y ~ x", {"x": x, "y": simulate_ar1(rng, rho, length), "t": t}


def make_heteroskedastic_series(rng):
    formula, data = make_series(0.5, 0.5, 500, rng)
    return formula, data | {"y": data["y"] * np.abs(data["x"])}


def make_panel(controls, length, start, rho, rng):
    unit, t = np.divmod(np.arange(50 * length), length)
    x, y = (unit < 25) & (t >= start), simulate_ar1(rng, rho, 50, length).ravel()
    return "y ~ x" + controls, {"x": x * 1.0, "y": y, "t": t, "unit": unit}


def make_joint(count, rho, length, rng):
    *columns, y = simulate_ar1(rng, rho, count + 1, length)
    return "y ~ x", {"x": np.transpose(columns), "y": y, "t": np.arange(length)}


def make_seasonal(rho, rng):
    t = np.arange(120)
    return "y ~ C(x) + t", {"x": t % 12, "y": simulate_ar1(rng, rho, 120), "t": t}


TWO_WAY = " + C(unit) + C(t)"
SLOPE_DESIGNS = {
    "independent; 0; 30": partial(make_series, 0, 0, 30),
    "independent; 0; 100": partial(make_series, 0, 0, 100),
    "independent; 0; 1,000": partial(make_series, 0, 0, 1000),
    "independent; 0.9; 100": partial(make_series, 0, 0.9, 100),
    "AR; 0.5; 100": partial(make_series, 0.5, 0.5, 100),
    "AR; 0.5, heteroskedastic; 500": make_heteroskedastic_series,
    "AR; 0.8; 100": partial(make_series, 0.8, 0.8, 100),
    "AR; 0.95; 100": partial(make_series, 0.95, 0.95, 100),
    "AR; 0.95; 2,000": partial(make_series, 0.95, 0.95, 2000),
    "random walk; random walk; 200": partial(make_series, 1, 1, 200),
    "trend; 0; 120": partial(make_series, np.asarray, 0, 120),
    "trend; 0.8; 120": partial(make_series, np.asarray, 0.8, 120),
    "trend; 0.95; 120": partial(make_series, np.asarray, 0.95, 120),
    "trend; random walk; 120": partial(make_series, np.asarray, 1, 120),
    "step in the last 6; 0; 120": partial(make_series, lambda t: t >= 114, 0, 120),
    "step in the last 6; 0.8; 120": partial(make_series, lambda t: t >= 114, 0.8, 120),
    "step in the last 20; 0; 120": partial(make_series, lambda t: t >= 100, 0, 120),
    "step in the last 20; 0.8; 120": partial(make_series, lambda t: t >= 100, 0.8, 120),
    "dummy for one time; 0.5; 120": partial(make_series, lambda t: t == 70, 0.5, 120),
    "step in half of 50 units; random walks; 11": partial(make_panel, TWO_WAY, 11, 5, 1),
    "the same with unit effects only": partial(make_panel, " + C(unit)", 11, 5, 1),
    "the same with group and period dummies": partial(
        make_panel, " + I(unit < 25) + I(t >= 5)", 11, 5, 1
    ),
    "the same with no fixed effects": partial(make_panel, "", 11, 5, 1),
    "step in the last 2 times of half the units; random walks; 11": partial(
        make_panel, TWO_WAY, 11, 9, 1
    ),
    "step in half of 50 units; random walks; 40": partial(make_panel, TWO_WAY, 40, 20, 1),
}
JOINT_DESIGNS = {
    "4 independent; 0; 100": partial(make_joint, 4, 0, 100),
    "4 AR; 0.8; 200": partial(make_joint, 4, 0.8, 200),
    "2 random walks; random walk; 200": partial(make_joint, 2, 1, 200),
    "4 random walks; random walk; 200": partial(make_joint, 4, 1, 200),
    "11 month dummies; 0; 120": partial(make_seasonal, 0),
    "11 month dummies; 0.8; 120": partial(make_seasonal, 0.8),
}


def simulate_inferences(design, sample_count):
    """Yield each sample's inference by Newey-West with ⌈1.3 √T⌉ - 1 lags, and by default."""
    for seed in range(sample_count):
        formula, data = design(np.random.default_rng(seed))
        fit = hm.ols(formula, data, cov=hm.HAC("t"))
        lags = math.ceil(1.3 * math.sqrt(data["t"].max() + 1) - 1e-9) - 1
        yield fit.inference(hm.HAC("t", lags)), fit.inference()


def get_slope_interval(inference):
    table = inference.columns()
    return table["lower"][1], table["upper"][1]


def main(sample_count=1000, pattern=""):
    print("| Regressor; error autocorrelation; T | Newey-West | Default | Ratio of mean widths |")
    for name, design in SLOPE_DESIGNS.items():
        if pattern in name:
            pairs = simulate_inferences(design, int(sample_count))
            lower, upper = np.array([list(map(get_slope_interval, pair)) for pair in pairs]).T
            coverage, width = 100 * (lower * upper <= 0).mean(axis=1), (upper - lower).mean(axis=1)
            print(f"| {name} | {coverage[0]:.1f} | {coverage[1]:.1f} | {width[1] / width[0]:.2f} |")
    print("| Regressors; error autocorrelation; T | Newey-West | Default |")
    for name, design in JOINT_DESIGNS.items():
        if pattern in name:
            pairs = simulate_inferences(design, int(sample_count))
            p_values = np.array([[each.anova()["p"][0] for each in pair] for pair in pairs])
            sizes = 100 * (p_values < 0.05).mean(axis=0)
            print(f"| {name} | {sizes[0]:.1f} | {sizes[1]:.1f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
