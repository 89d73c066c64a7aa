import numpy as np
import polars as pl
import pytest


@pytest.fixture(scope="session")
def panel():
    """40 units over 12 years. Half are treated from 2006, and the effect grows by 1 a year."""
    rng = np.random.default_rng(0)
    unit, year = np.divmod(np.arange(480), 12)
    x, event = rng.normal(size=480), np.where(unit % 2, year - 6, -1000)
    y = x + unit % 7 + np.maximum(event + 1, 0) + rng.normal(size=480)
    columns = {"unit": unit, "year": year + 2000, "x": x, "event": event, "y": y}
    return pl.DataFrame(columns | {"treated": 1.0 * (event >= 0), "w": rng.uniform(1, 2, 480)})


@pytest.fixture(scope="session")
def wages():
    rng = np.random.default_rng(0)
    g, k, x = rng.choice(["a", "b", "c"], 300), rng.integers(0, 3, 300), rng.uniform(size=300)
    wage = np.exp(3 + x * (1 + (g == "b")) + 0.1 * k + 0.2 * rng.normal(size=300))
    return pl.DataFrame({"wage": wage, "x": x, "k": k, "g": g})
