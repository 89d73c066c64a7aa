import numpy as np
import pytest


@pytest.fixture
def curved():
    """Quadratic in x, linear in z, and columns for weights, counts and clusters."""
    rng = np.random.default_rng(0)
    x, z = rng.uniform(-1, 1, (2, 400))
    return {
        "x": x,
        "z": z,
        "g": rng.choice(list("abc"), 400),
        "y": x + 2 * x**2 + z + rng.normal(size=400),
        "w": rng.uniform(0.5, 2, 400),
        "c": rng.integers(1, 4, 400),
        "firm": rng.integers(0, 60, 400),
    }
