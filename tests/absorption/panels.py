"""Simulated panels, and the fit with dummies that is the oracle of an absorbed fit."""

import numpy as np
import polars as pl


def make_panel(seed=0, workers=40, years=6, firms=7, mobility=0.3, keep=0.85):
    """Return an unbalanced worker-firm panel with no singletons in its small factors."""
    rng = np.random.default_rng(seed)
    firm = np.empty((workers, years), int)
    firm[:, 0] = np.arange(workers) % firms
    for year in range(1, years):
        moves = rng.random(workers) < mobility
        firm[:, year] = np.where(moves, rng.integers(firms, size=workers), firm[:, year - 1])
    worker, year = np.divmod(np.arange(workers * years), years)
    n, firm = len(worker), firm.ravel()
    x = rng.normal(size=n) + rng.normal(size=workers)[worker]
    z = rng.lognormal(size=n) + 0.1 * firm
    noise = rng.normal(size=n) * (0.5 + np.abs(x))
    frame = pl.DataFrame(
        {
            "y": x - 0.5 * z + rng.normal(size=workers)[worker] + 0.3 * firm + 0.1 * year + noise,
            "x": x,
            "z": z,
            "v": rng.normal(size=n),
            "worker": worker,
            "firm": firm,
            "year": 2000 + year,
            "state": worker % 8,
            "group": rng.integers(12, size=n),
            "w": rng.uniform(0.2, 3, n),
            "count": rng.integers(1, 4, n),
        }
    )
    return frame.filter((rng.random(n) < keep) | (year < 3))


DUMMIES = {
    "worker": "C(worker)",
    "worker + year": "C(worker) + C(year)",
    "worker + firm + year": "C(worker) + C(firm) + C(year)",
    "year + worker + state:year": "C(worker) + C(state) * C(year)",
    "worker[year] + year": "C(worker) + C(worker):I(year - 2002) + C(year)",
    "worker + firm[v]": "C(worker) + C(firm) + C(firm):v",
    "firm[v, year] + state": "C(firm) + C(firm):v + C(firm):I(year - 2002) + C(state)",
}


def get_slope_table(inference, terms=("x", "z")):
    """Return the estimate, the standard error and the df of each of `terms`."""
    table = inference.to_frame()
    rows = [list(table["term"]).index(term) for term in terms]
    return np.array([table[name].to_numpy()[rows] for name in ("estimate", "se", "df")])
