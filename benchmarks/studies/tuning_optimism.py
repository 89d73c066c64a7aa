"""How far a tuned smoother's `cv_rmse` is from its RMSE on new rows, with and without correction.

Prints the ratio of their root mean squares over the replicates. Pass names to select smoothers.
"""

import sys

import numpy as np

import hatmatrix as hm

# For each design: rows, regressors, and the mean function. The error SD is 1.
DESIGNS = {
    "noise, 60 × 6": (60, 6, lambda x: 0 * x[:, 0]),
    "linear, 60 × 6": (60, 6, lambda x: x.sum(axis=1)),
    "curved, 60 × 6": (60, 6, lambda x: 1.5 * np.sin(6 * x[:, 0]) + 2 * x[:, 1]),
    "curved, 60 × 1": (60, 1, lambda x: np.sin(6 * x[:, 0])),
}
REPLICATES = 100


def compute_ratios(name, row_count, width, compute_mean):
    rng, totals = np.random.default_rng(0), np.zeros(3)
    for _ in range(REPLICATES):
        x, new = np.split(rng.uniform(size=(row_count + 300, width)), [row_count])
        errors = rng.normal(size=row_count)
        fit = hm.smooth("y ~ X", {"X": x, "y": compute_mean(x) + errors}, name)
        bias = fit.predict({"X": new})["prediction"].to_numpy() - compute_mean(new)
        uncorrected = np.mean(fit.observations()["loo_residual"].to_numpy() ** 2)
        # The sample's own error variance is a control variate: it has the same expectation.
        totals += uncorrected, fit.cv_rmse**2, np.mean(errors**2) + np.mean(bias**2)
    return np.sqrt(totals[:2] / totals[2])


if __name__ == "__main__":
    print("| Smoother |", " | ".join(DESIGNS), "|")
    for name in sys.argv[1:] or ["Ridge", "Spline", "KNN", "Kernel", "KernelRidge"]:
        ratios = (compute_ratios(name, *design) for design in DESIGNS.values())
        print(f"| {name} |", " | ".join(f"{a:.3f} → {b:.3f}" for a, b in ratios), "|", flush=True)
