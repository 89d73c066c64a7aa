import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def data():
    rng, n = np.random.default_rng(0), 240
    x, z = rng.normal(size=n), rng.lognormal(size=n)
    g, d = rng.choice(list("abc"), n), rng.integers(2, size=n)
    y = 3 + x * (1 + d) + np.log(z) + (g == "b") * x + rng.normal(size=n) * (1 + d) / 2
    columns = {"y": y, "x": x, "z": z, "g": g, "d": d, "unit": np.arange(n) // 8}
    columns |= {"t": np.arange(n) % 8, "w": rng.uniform(0.3, 4, n), "k": rng.integers(1, 4, n)}
    return pd.DataFrame(columns).assign(positive=np.exp(y / 4))
