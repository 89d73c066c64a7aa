import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def oracle():
    return json.loads((Path(__file__).parents[1] / "oracle" / "inference.json").read_text())


@pytest.fixture
def panel():
    """Twelve shuffled firms of 1 to 60 rows, with a crossed factor wide enough to be sparse."""
    rng = np.random.default_rng(1)
    firm = rng.permutation(np.repeat(np.arange(12), [1, 2, 3, 5, 8, 9, 12, 15, 20, 25, 40, 60]))
    n = len(firm)
    x, z = rng.normal(size=12)[firm] + rng.normal(size=n), rng.lognormal(size=n)
    return pd.DataFrame(
        {
            "y": x + rng.normal(size=12)[firm] + rng.normal(size=n) * (1 + z / 2),
            "x": x,
            "z": z,
            "firm": [f"f{k:02}" for k in firm],
            "number": firm * 1000,
            "year": rng.integers(2000, 2011, n),
            "w": rng.uniform(0.2, 3, n),
            "copies": rng.integers(1, 4, n),
        }
    )
