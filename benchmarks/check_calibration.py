"""How often the check and RESET reject, at 5%, a correct and a misspecified linear model.

Usage: python benchmarks/check_calibration.py [samples for each row, 1000 by default]
"""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
from harness import print_row
from scipy import special
from scipy.signal import lfilter

import hatmatrix as hm

REGRESSORS: dict[str, Callable] = {
    "uniform": lambda rng, shape: rng.uniform(-1, 1, shape),
    "lognormal": lambda rng, shape: rng.lognormal(size=shape),
    "Poisson": lambda rng, shape: rng.poisson(1.5, shape).astype(float),
}
ERRORS: dict[str, Callable] = {
    "Gaussian": lambda rng, x: rng.normal(size=len(x)),
    "heteroskedastic": lambda rng, x: rng.normal(size=len(x)) * compute_sd(x),
    "lognormal": lambda rng, x: rng.lognormal(size=len(x)) - np.exp(0.5),
    "heteroskedastic, skewed": lambda rng, x: (rng.exponential(size=len(x)) - 1) * compute_sd(x),
}
SERIAL_DESIGNS = [
    (100, 0.5, False),
    (500, 0.8, False),
    (2000, 0.9, False),
    (200, 1, False),
    (120, 0.95, True),
    (120, 1, True),
]
DEPARTURES: dict[str, Callable] = {
    "quadratic": lambda x, z: x**2,
    "three-cycle sine": lambda x, z: np.sin(3 * np.pi * x),
    "narrow bump (SD 0.05, at 0.3)": lambda x, z: np.exp(-0.5 * ((x - 0.3) / 0.05) ** 2),
    "narrower bump (SD 0.035)": lambda x, z: np.exp(-(((x - 0.3) / 0.05) ** 2)),
    "pure interaction": lambda x, z: x * z,
}


def compute_sd(x):
    return x if x.min() > 0 else 0.2 + np.abs(x)


def run_reset_test(x, y):
    """Ramsey's F test of the square and cube of the fitted value, as in statsmodels."""
    design = np.column_stack([np.ones(len(y)), *x])
    fitted = design @ np.linalg.lstsq(design, y)[0]
    standard = (fitted - fitted.mean()) / fitted.std()
    curve = np.column_stack([design, standard**2, standard**3])
    restricted, full = ((y - m @ np.linalg.lstsq(m, y)[0]) for m in (design, curve))
    df = len(y) - curve.shape[1]
    return special.fdtrc(2, df, (restricted @ restricted - full @ full) / 2 / (full @ full / df))


def run_tests(x, y, cov="HC3", **extra_columns):
    names = {f"x{k}": column for k, column in enumerate(x)}
    fit = hm.ols(f"y ~ {' + '.join(names)}", {**names, "y": y, **extra_columns}, cov=cov)
    return fit.check().p, run_reset_test(x, y)


def simulate_independent(n, p, regressors, errors, rng):
    x = REGRESSORS[regressors](rng, (p, n))
    x = x[:, np.argsort(x[0])]
    return run_tests(x, x.sum(axis=0) + ERRORS[errors](rng, x[0]))


def simulate_clustered(n, p, clusters, unequal, rng):
    sizes = rng.lognormal(size=clusters) if unequal else np.ones(clusters)
    g = rng.choice(clusters, n, p=sizes / sizes.sum())
    x = rng.normal(size=(p, clusters))[:, g] + 0.3 * rng.normal(size=(p, n))
    errors = rng.normal(size=clusters)[g] + rng.normal(size=n)
    return run_tests(x, x.sum(axis=0) + errors, hm.Cluster("g", kind="CR1"), g=g)


def simulate_serial(n, rho, is_trend, rng):
    x, errors = lfilter([1], [1, -rho], rng.normal(size=(2, n + 100)))[:, 100:]
    x = np.arange(n) / n if is_trend else x
    return run_tests(x[None], x + errors, hm.HAC("t"), t=np.arange(n))


def simulate_departure(name, rng):
    x, z = rng.uniform(-1, 1, (2, 300))
    shape = DEPARTURES[name](x, z)
    used = np.array([x, z] if name == "pure interaction" else [x])
    return run_tests(used, used.sum(axis=0) + 0.3 * shape / shape.std() + rng.normal(size=300))


def format_rejection_rates(simulate, samples, seed):
    rng = np.random.default_rng(seed)
    rejected = np.mean([np.less(simulate(rng), 0.05) for _ in range(samples)], axis=0)
    return [f"{100 * rate:.1f}" for rate in rejected]


def print_header(cells):
    print()
    print_row(cells)
    print_row(["---"] * len(cells))


def main(samples):
    print(f"Percent of {samples:,} samples rejected at 5%.")
    print_header(["Departure of SD 0.3, n = 300", "Check", "RESET"])
    for name in DEPARTURES:
        print_row([name, *format_rejection_rates(partial(simulate_departure, name), samples, 0)])

    shapes = [(50, 1), (50, 10), (300, 1), (300, 3), (1000, 10), (5000, 1)]
    print_header(["Correct model: x; errors (check / RESET)", *(f"{n:,} × {p}" for n, p in shapes)])
    cases = [("uniform", errors) for errors in ERRORS] + [("lognormal", "heteroskedastic")]
    cases += [("lognormal", "heteroskedastic, skewed"), ("Poisson", "heteroskedastic, skewed")]
    for seed, case in enumerate(cases):
        cells = (
            format_rejection_rates(partial(simulate_independent, *shape, *case), samples, seed)
            for shape in shapes
        )
        print_row(["; ".join(case), *map(" / ".join, cells)])

    print_header(["Correct model, dependent rows", "Check", "RESET"])
    for n, p, g, unequal in [(50, 1, 10, 0), (300, 1, 30, 0), (1000, 3, 50, 1), (2000, 1, 200, 1)]:
        label = f"{n:,} × {p}, {g} {'unequal' if unequal else 'equal'} clusters"
        print_row(
            [
                label,
                *format_rejection_rates(partial(simulate_clustered, n, p, g, unequal), samples, 0),
            ]
        )
    for n, rho, is_trend in SERIAL_DESIGNS:
        label = f"{n:,} × 1, {'trend, ' * is_trend}autocorrelation {rho}, HAC"
        simulate = partial(simulate_serial, n, rho, is_trend)
        print_row([label, *format_rejection_rates(simulate, samples, 0)])


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
