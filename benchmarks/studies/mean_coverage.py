"""Coverage of ``interval="mean"`` at 95%, averaged over x, where the bias is hard to detect."""

import sys

import numpy as np

import hatmatrix as hm


def compute_additive(x):
    return np.sin(6 * x[0]) + 4 * (x[1] - 0.5) ** 2


# For each smoother and design: regressors, the mean function, and the row counts.
STUDIES = {
    "Spline": {
        "additive": (3, compute_additive, (200, 2_000, 20_000)),
        "plus a × b": (3, lambda x: compute_additive(x) + x[0] * x[1], (200, 2_000, 20_000)),
        "product": (2, lambda x: np.sin(6 * x[0]) * np.cos(3 * x[1]), (200, 2_000, 20_000)),
        "a × b × c": (3, lambda x: 2 * x[0] * x[1] * x[2], (200, 2_000, 20_000)),
        "bump": (2, lambda x: np.exp(-20 * ((x - 0.4) ** 2).sum(axis=0)), (200, 2_000, 20_000)),
    },
    "Kernel": {
        "sin(12 a), 3 irrelevant": (4, lambda x: np.sin(12 * x[0]), (200,)),
        "sin(20 a), 3 irrelevant": (4, lambda x: np.sin(20 * x[0]), (200,)),
    },
}
ERROR_SD = 0.3


def compute_coverage(name, width, compute_mean, row_count):
    """Return the coverage, and the mean half-width over the RMSE of the estimate."""
    rng, errors, half_widths = np.random.default_rng(0), [], []
    for _ in range(20 if row_count < 10_000 else 5):
        x, new = np.split(rng.uniform(size=(row_count + 300, width)), [row_count])
        y = compute_mean(x.T) + ERROR_SD * rng.normal(size=row_count)
        table = hm.smooth("y ~ X", {"X": x, "y": y}, name).predict({"X": new}, interval="mean")
        errors.append(table["prediction"].to_numpy() - compute_mean(new.T))
        half_widths.append((table["upper"] - table["prediction"]).to_numpy())
    rmse = np.sqrt(np.mean(np.square(errors)))
    return np.mean(np.abs(errors) < half_widths), np.mean(half_widths) / rmse, rmse


if __name__ == "__main__":
    for name in sys.argv[1:] or STUDIES:
        for design, (width, compute_mean, row_counts) in STUDIES[name].items():
            results = {n: compute_coverage(name, width, compute_mean, n) for n in row_counts}
            cells = [
                f"n = {n:,}: {c:.0%} (width {w:.1f}, RMSE {r:.3f})"
                for n, (c, w, r) in results.items()
            ]
            print(f"{name}, {design}:", "; ".join(cells), flush=True)
