"""Study absorbed fits: the coverage of default intervals, and the error of the approximations.

Usage: python benchmarks/studies/fixed_effects.py {coverage,approximation} [REPLICATES]
"""

import sys
from unittest.mock import patch

import numpy as np

import hatmatrix as hm
from hatmatrix.inference.absorbed import exact_clusters, rows
from hatmatrix.linear.absorption import leverage


def draw_ar1(rng: np.random.Generator, units: int, periods: int, rho: float) -> np.ndarray:
    values = rng.normal(size=(units, periods))
    for t in range(1, periods):
        values[:, t] = rho * values[:, t - 1] + np.sqrt(1 - rho**2) * values[:, t]
    return values.ravel()


def measure_coverage(units: int, periods: int, regressor: str, replicates: int) -> float:
    """The errors are AR(1) with ρ = 0.8, and their scale differs between units."""
    rng, covered = np.random.default_rng([units, periods]), 0
    unit, period = np.divmod(np.arange(units * periods), periods)
    for _ in range(replicates):
        x = draw_ar1(rng, units, periods, 0.8)
        if regressor == "treatment":
            x = 1.0 * (unit < 0.3 * units) * (period >= periods // 2)
        y = draw_ar1(rng, units, periods, 0.8) * rng.lognormal(0, 0.3, units)[unit]
        data = {"y": y, "x": x, "unit": unit, "period": period}
        table = hm.ols("y ~ x | unit + period", data).inference().columns()
        covered += table["lower"][0] < 0 < table["upper"][0]
    return 100 * covered / replicates


def draw_market(seed: int, workers: int, years: int, firms: int, mobility: float) -> dict:
    rng, n = np.random.default_rng(seed), workers * years
    firm = rng.integers(firms, size=(workers, years))
    for year in range(1, years):
        stays = rng.random(workers) > mobility
        firm[stays, year] = firm[stays, year - 1]
    worker, year = np.divmod(np.arange(n), years)
    firm, x = firm.ravel(), draw_ar1(rng, workers, years, 0.5)
    shock = rng.normal(size=(firms, years))[firm, year]
    y = draw_ar1(rng, workers, years, 0.8) * (1 + 0.3 * np.abs(x))
    ids = {"worker": worker, "firm": firm, "year": year, "state": worker % 30}
    return {"y": y, "x": x, "shock": shock, **ids}


def measure_approximation(data: dict, cov: object) -> float:
    """Return the largest relative error in a standard error or an interval's width, in percent."""

    def measure_widths() -> np.ndarray:
        table = hm.ols("y ~ x + shock | worker + firm + year", data, cov=cov).inference().columns()
        return np.array([table["se"], table["upper"] - table["lower"]])

    with patch.object(exact_clusters, "_MAX_WORK", np.inf):
        exact = measure_widths()
    with (
        patch.object(exact_clusters, "MAX_CLUSTERS", 0),
        patch.object(rows, "MAX_EXACT_ROWS", 0),
        patch.object(leverage, "MAX_EXACT_EFFECTS", 0),
    ):
        return 100 * np.abs(measure_widths() / exact - 1).max()


def main(study: str, replicates: str = "1000") -> None:
    if study == "coverage":
        print("| Units | Periods | AR(1) regressor | Treatment of 30% |\n| --- | --- | --- | --- |")
        for units, periods in ((10, 2), (10, 10), (30, 2), (50, 10)):
            rates = (
                measure_coverage(units, periods, x, int(replicates)) for x in ("ar", "treatment")
            )
            print(f"| {units} | {periods} | {' | '.join(f'{r:.1f}' for r in rates)} |", flush=True)
        return
    estimators = {
        "CR2": hm.Cluster("worker"),
        "CR3": hm.Cluster("worker", kind="CR3"),
        "CR2, 30 states": hm.Cluster("state"),
        "HC2": "HC2",
        "HC3": "HC3",
    }
    print(f"| Workers, years, firms, mobility | {' | '.join(estimators)} |\n{'| --- ' * 6}|")
    for design in (
        (2_000, 5, 100, 0.1),
        (2_000, 2, 150, 0.3),
        (2_000, 2, 200, 1),
        (1_000, 4, 200, 0.2),
    ):
        errors = (
            max(
                measure_approximation(draw_market(seed, *design), cov)
                for seed in range(int(replicates))
            )
            for cov in estimators.values()
        )
        print(f"| {str(design)[1:-1]} | {' | '.join(f'{e:.2f}' for e in errors)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
