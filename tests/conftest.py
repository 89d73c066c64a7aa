import os

import pytest
from hypothesis import HealthCheck, settings

from hatmatrix.engine import dispatch, layout

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ.setdefault("MPLBACKEND", "Agg")


@pytest.fixture(params=["numpy", "kernels"])
def engine(request, monkeypatch):
    """Run a test both as small data are run, and in many short blocks through the kernels."""
    if request.param == "kernels":
        monkeypatch.setattr(dispatch, "KERNEL_MIN_CELLS", 0)
        monkeypatch.setattr(layout, "MAX_CACHED_CELLS", 0)
        monkeypatch.setattr(layout.Layout, "block_rows", 56)
    return request.param


@pytest.fixture
def table_b():
    return {
        "x": [1, 2, 3, 4, 5, 6, 7, 8],
        "y": [1, 3, 2, 5, 4, 7, 6, 9],
        "g": list("aabbccdd"),
        "w": [1, 2, 3, 1, 2, 3, 1, 4],
    }
