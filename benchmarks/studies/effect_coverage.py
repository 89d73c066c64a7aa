"""Coverage of the population effect by 95% intervals from `estimate_effects`.

Run ``python benchmarks/studies/effect_coverage.py [SAMPLES] [least-squares | SMOOTHER...]``.
Smoothers
that give no interval are made to, with the formula of the others, to show why they do not.
"""

import sys

import numpy as np

import hatmatrix as hm
from hatmatrix.model.operator import Operator


def draw_interaction(rng, n, draw_moderator=lambda rng, n: rng.normal(size=n)):
    """The effect of d is 1 + 3 z, for a z of mean zero."""
    d, z = rng.integers(2, size=n), draw_moderator(rng, n)
    return {"d": d, "z": z, "y": z + d * (1 + 3 * z) + rng.normal(size=n)}


def draw_square(rng, n):
    x = rng.normal(size=n)
    return {"x": x, "y": x + 2 * x**2 + rng.normal(size=n) * (0.5 + np.abs(x))}


def draw_cubic(rng, n):
    """A quadratic is misspecified, but its average slope is the true one for normal x."""
    x = rng.normal(size=n)
    return {"x": x, "y": x**2 + x**3 / 3 + rng.normal(size=n)}


def draw_clusters(rng, cluster_count):
    unit = np.arange(cluster_count).repeat(rng.integers(5, 30, cluster_count))
    z, shock, slope = rng.normal(size=(3, cluster_count))[:, unit]
    data = draw_interaction(rng, len(unit), lambda rng, n: z)
    return data | {"unit": unit, "y": data["y"] + shock + slope * data["d"]}


def draw_survey(rng, n):
    """Rows with a positive z are sampled at a fifth of the rate of the others."""
    data = draw_interaction(
        rng, n, lambda rng, n: abs(rng.normal(size=n)) * np.where(rng.random(n) < 1 / 6, 1, -1)
    )
    return data | {"w": np.where(data["z"] > 0, 5.0, 1.0)}


def draw_lognormal(rng, n):
    """The treatment raises the error SD from 0.5 to 0.8."""
    d, z = rng.integers(2, size=n), rng.normal(size=n)
    return {"d": d, "z": z, "y": np.exp(0.3 * d + 0.5 * z + rng.normal(size=n) * (0.5 + 0.3 * d))}


def draw_skewed(rng, n):
    return draw_interaction(rng, n, lambda rng, n: rng.exponential(size=n) - 1)


LOG_EFFECT = np.exp(0.125) * (np.exp(0.3 + 0.32) - np.exp(0.125))
# The label, generator, sizes, formula, variable, true effect and options of the fit.
LINEAR_CASES = [
    ("effect 1 + 3z, normal z", draw_interaction, (30, 100, 6_000), "y ~ d * z", "d", 1, {}),
    ("the same, exponential z", draw_skewed, (100, 1_000), "y ~ d * z", "d", 1, {}),
    ("slope 1 + 4x, heteroskedastic", draw_square, (50, 1_000), "y ~ x + I(x^2)", "x", 1, {}),
    ("cubic, fitted by a quadratic", draw_cubic, (200, 1_000), "y ~ x + I(x^2)", "x", 1, {}),
    ("z by cluster", draw_clusters, (12, 50), "y ~ d * z", "d", 1, {"cov": hm.Cluster("unit")}),
    ("the same, absorbed", draw_clusters, (12, 50), "y ~ d + d:z | unit", "d", 1, {}),
    ("sampling weights", draw_survey, (200,), "y ~ d * z", "d", 1, {"sampling_weights": "w"}),
    ("log response, original units", draw_lognormal, (300,), "log(y) ~ d + z", "d", LOG_EFFECT, {}),
]  # fmt: skip
# The mean as a function of x and z, which are uniform on (0, 1), and its average slope in x.
SURFACES = {
    "sine": (lambda x, z: np.sin(5 * x) + z, np.sin(5)),
    "convex": (lambda x, z: 3 * x**3 + z, 3.0),
    "weak": (lambda x, z: 0.25 * x + 2 * z, 0.25),
    "linear": (lambda x, z: 2 * x - z, 2.0),
}


def is_covered(estimates, truth):
    columns = estimates.columns()
    return columns["lower"][0] <= truth <= columns["upper"][0]


def study_least_squares(sample_count):
    print("| Data | Size | Unconditional | Conditional |\n| --- | --- | --- | --- |")
    for label, draw, sizes, formula, variable, truth, options in LINEAR_CASES:
        for size in sizes:
            rng, covered = np.random.default_rng(0), np.zeros(2)
            is_logged = formula.startswith("log")
            count = sample_count // (5 if is_logged else 1)
            for _ in range(count):
                fit = hm.ols(formula, draw(rng, size), **options)
                for k, variance in enumerate(["unconditional", "conditional"]):
                    effect = fit.estimate_effects(
                        variable, variance=variance, original_units=is_logged
                    )
                    covered[k] += is_covered(effect, truth)
            print(
                f"| {label} | {size:,} | {' | '.join(f'{100 * k / count:.1f}' for k in covered)} |",
                flush=True,
            )


def study_smoothers(sample_count, names):
    Operator.effect_interval_refusal = None
    print(f"| Smoother | Rows | {' | '.join(SURFACES)} |\n{'| --- ' * (2 + len(SURFACES))}|")
    for name in names:
        for n in (300, 3_000) if name in ("ridge", "spline") else (300,):
            cells = []
            for surface, (compute_mean, truth) in SURFACES.items():
                if name == "ridge" and surface in ("sine", "convex"):
                    cells.append("-")
                    continue
                rng, covered = np.random.default_rng(0), 0
                for _ in range(sample_count):
                    x, z = rng.random((2, n))
                    data = {"x": x, "z": z, "y": compute_mean(x, z) + rng.normal(size=n)}
                    covered += is_covered(
                        hm.smooth("y ~ x + z", data, name).estimate_effects("x"), truth
                    )
                cells.append(f"{100 * covered / sample_count:.0f}")
            print(f"| {name} | {n:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    count, *parts = sys.argv[1:] or ["1000"]
    if not parts or parts == ["least-squares"]:
        study_least_squares(int(count))
    if parts != ["least-squares"]:
        study_smoothers(
            int(count), parts or ["ridge", "spline", "kernel", "kernelridge", "knn", "tree"]
        )
