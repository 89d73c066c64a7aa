import datetime

import numpy as np
import polars as pl
import pytest

from hatmatrix.data.readers import byte_source, partitions, text_reader

ROW_COUNT = 3_000


@pytest.fixture
def streamed(monkeypatch):
    """Split every file into many partitions, and cache none of them in memory."""
    monkeypatch.setattr(byte_source, "MAX_UNSPLIT_TEXT_BYTES", 0)
    monkeypatch.setattr(byte_source, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(text_reader, "PARTITION_BYTES", 50_000)
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 700)


@pytest.fixture(scope="session")
def frame():
    """Rows whose first part is unlike the rest: x drifts, and the level 'Alpha' comes last."""
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=ROW_COUNT) + np.linspace(0, 5, ROW_COUNT), rng.lognormal(size=ROW_COUNT)
    g = rng.choice(["north", "south", "west"], ROW_COUNT)
    g[-40:] = "Alpha"
    days = [datetime.date(2015, 1, 1) + datetime.timedelta(k) for k in range(ROW_COUNT)]
    y = 1 + x + np.sin(z) + (g == "west") + rng.normal(size=ROW_COUNT) * (1 + x**2) ** 0.3
    firm = [f"F{k}" for k in rng.integers(60, size=ROW_COUNT)]
    columns = {"y": y, "x": x, "z": z, "g": g, "day": days, "firm": firm}
    columns["w"] = rng.uniform(0.5, 2, ROW_COUNT)
    is_missing = pl.int_range(pl.len()) % 97 == 5
    return pl.DataFrame(columns).with_columns(pl.when(~is_missing).then("z"))


@pytest.fixture
def assert_same_fit():
    def compare_fits(actual, expected):
        assert (actual.n, actual.dropped) == (expected.n, expected.dropped)
        assert list(actual.coef) == list(expected.coef)
        for attribute in ("coef", "se"):
            values = [list(getattr(fit, attribute).values()) for fit in (actual, expected)]
            np.testing.assert_allclose(*values, rtol=1e-10)
        assert actual.cv_rmse == pytest.approx(expected.cv_rmse, rel=1e-10)

    return compare_fits


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    """Two worker processes on loopback."""
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            worker_dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path_factory.mktemp("workers"),
        ) as workers,
        Client(workers, set_as_default=False) as client,
    ):
        yield client
