"""A query whose row order varies between evaluations is ordinary input."""

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest

import hatmatrix as hm
from hatmatrix.engine import layout

POLARS_QUERIES = {
    "unique": lambda query: query.unique(),
    "group_by": lambda query: query.group_by("firm", "g").agg(pl.mean("x", "y")),
    "join": lambda query: query.join(query.select("day", size="w"), on="day"),
    "shuffle": lambda query: query.sort(pl.col("x").shuffle()),
}
DASK_QUERIES = {
    "drop_duplicates": lambda frame: frame.drop_duplicates(),
    "groupby": lambda frame: (
        frame.groupby(["firm", "g"])[["x", "y"]].mean(split_out=3).reset_index()
    ),
    "merge": lambda frame: frame.merge(frame[["day"]], on="day"),
    "shuffle": lambda frame: frame.shuffle("firm"),
}


def check_fit(query, evaluated, assert_same_fit, **options):
    fit, expected = hm.ols("y ~ x + g", query, **options), hm.ols("y ~ x + g", evaluated)
    assert_same_fit(fit, expected)
    observations = [np.asarray(fit.observations()["residual"]) for _ in range(2)]
    clustered = hm.Cluster("firm")
    assert fit.inference(clustered).se == pytest.approx(dict(expected.inference(clustered).se))
    np.testing.assert_array_equal(*observations)
    np.testing.assert_array_equal(fit.observations()["residual"], observations[0])


@pytest.fixture(autouse=True)
def _disable_block_cache(monkeypatch):
    monkeypatch.setattr(layout, "MAX_CACHED_CELLS", 0)


@pytest.mark.parametrize("name", POLARS_QUERIES)
def test_lazy_frame(name, frame, streamed, assert_same_fit):
    query = POLARS_QUERIES[name](frame.lazy())
    check_fit(query, query.collect(), assert_same_fit)


@pytest.mark.parametrize("name", DASK_QUERIES)
def test_dask_frame(name, frame, assert_same_fit):
    query = DASK_QUERIES[name](dd.from_pandas(frame.to_pandas(), npartitions=4))
    check_fit(query, query.compute(), assert_same_fit)


def test_dask_frame_on_a_cluster(frame, assert_same_fit, client):
    query = DASK_QUERIES["merge"](dd.from_pandas(frame.to_pandas(), npartitions=4))
    check_fit(query, query.compute(), assert_same_fit, client=client)


def test_unused_column_that_fails_to_evaluate_is_ignored(frame, assert_same_fit):
    query = frame.lazy().unique().with_columns(invalid=pl.col("g").cast(pl.Int64))
    assert_same_fit(hm.ols("y ~ x", query), hm.ols("y ~ x", frame))
