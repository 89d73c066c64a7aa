"""Two worker processes on loopback give the answers of the same rows in memory."""

import json
import os
import pickle
from functools import partial
from types import SimpleNamespace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from polars.testing import assert_frame_equal

import hatmatrix as hm
from hatmatrix.cli import main, options
from hatmatrix.data import dask_executor
from hatmatrix.data.opening import attach_client, open_source
from hatmatrix.data.source import ChunkingOptions
from hatmatrix.engine.accumulators import CompositeAccumulator, ListAccumulator
from hatmatrix.formula.model_frame import ModelFrame

FORMULA = "y ~ poly(x, 2) + bs(z, df = 4) + g + scale(day)"


@pytest.fixture(scope="module")
def directory(frame, tmp_path_factory):
    directory = tmp_path_factory.mktemp("parts")
    for k, part in enumerate(frame.iter_slices(300)):
        part.write_parquet(directory / f"part.{k}.parquet")
    return directory


@pytest.fixture
def dask_frame(frame):
    return dd.from_pandas(frame.to_pandas(), npartitions=5)


def test_files_and_frames_match_the_in_memory_fit(
    client, frame, directory, dask_frame, assert_same_fit
):
    expected = hm.ols(FORMULA, frame, weights="w")
    for data in (directory, dask_frame):
        assert_same_fit(hm.ols(FORMULA, data, weights="w", client=client), expected)


def test_workers_parse_european_csv(client, frame, tmp_path, assert_same_fit):
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for path, part in zip(paths, frame.iter_slices(2_000), strict=True):
        part.write_csv(path, separator=";", decimal_comma=True, date_format="%d/%m/%Y")
    assert_same_fit(
        hm.ols("y ~ x + g + day", paths, client=client), hm.ols("y ~ x + g + day", frame)
    )


def test_predict_and_explain_match_the_in_memory_fit(client, frame, directory):
    actual, expected = hm.ols("y ~ x + g", directory, client=client), hm.ols("y ~ x + g", frame)
    for compute_result in (
        lambda fit, new: fit.predict(new, interval="prediction"),
        lambda fit, _: fit.explain(frame[:3]),
    ):
        actual_frame = compute_result(actual, attach_client(directory, client))
        assert_frame_equal(actual_frame, compute_result(expected, frame), rel_tol=1e-8)


def test_cluster_keys_do_not_depend_on_the_polars_hash(
    client, frame, directory, monkeypatch, assert_same_fit
):
    def patch_level_hash():
        from hatmatrix.data import text

        text.original_hash = original_hash = text.hash_levels
        text.hash_levels = lambda levels: original_hash(levels) + np.uint64(os.getpid())

    def restore_level_hash():
        from hatmatrix.data import text

        text.hash_levels = vars(text).pop("original_hash")

    monkeypatch.setattr("hatmatrix.engine.layout.MAX_CACHED_CELLS", 0)
    cov = hm.Cluster("firm", kind="CR1")
    client.run(patch_level_hash)
    try:
        actual = hm.ols("y ~ x + z", directory, cov=cov, client=client)
        assert_same_fit(actual, hm.ols("y ~ x + z", frame, cov=cov))
    finally:
        client.run(restore_level_hash)


def test_dask_frame_runs_without_a_client(frame, dask_frame, assert_same_fit):
    # Some partitions are then empty, and one has no value of g.
    with_missing = dask_frame.assign(g=dask_frame.g.where(dask_frame.day > "2018-06-01"))
    filtered = with_missing[with_missing.day > "2017-01-01"]
    assert_same_fit(hm.ols("y ~ x + g", filtered), hm.ols("y ~ x + g", filtered.compute()))


def test_rewritten_file_is_detected_when_dask_regroups_partitions(frame, tmp_path, monkeypatch):
    def write_partitions(rows):
        for index, partition in enumerate(rows.drop("day").iter_slices(250)):
            partition.write_parquet(tmp_path / f"part.{index}.parquet")

    monkeypatch.setattr("hatmatrix.engine.layout.MAX_CACHED_CELLS", 0)
    write_partitions(frame)
    fits = [hm.ols("y ~ x", dd.read_parquet(tmp_path)) for _ in range(2)]
    expected = hm.ols("y ~ x", frame, cov=hm.Cluster("firm"))
    assert fits[0].inference(hm.Cluster("firm")).se == pytest.approx(dict(expected.se))
    write_partitions(frame.reverse())
    with pytest.raises(hm.DataError, match="other values"):
        fits[1].inference(hm.Cluster("firm"))


def test_nondeterministic_frame_is_refused(dask_frame):
    def randomize_column(part):
        return part.assign(x=np.random.default_rng().normal(size=len(part)))

    with pytest.raises(hm.DataError, match="other values of 'x'"):
        hm.ols("y ~ x + g", dask_frame.map_partitions(randomize_column))


def test_type_mismatch_names_the_partition():
    partitions = [pd.DataFrame({"y": [1.0, 2], "x": x}) for x in ([1, 2], [True, False])]
    data = dd.from_map(lambda k: partitions[k], [0, 1], meta=partitions[0], enforce_metadata=False)
    with pytest.raises(hm.DataError, match="boolean in partition 1"):
        hm.ols("y ~ x", data)


def test_rows_stay_on_the_workers(client, directory, frame):
    source = open_source(attach_client(directory, client), [])
    source.require_columns({"y": "number"})
    process_ids = source.fold(
        ["y"], partial(ListAccumulator, lambda _: os.getpid()), ChunkingOptions()
    )
    assert source.is_distributed
    assert os.getpid() not in process_ids

    in_memory = open_source(frame, [])
    in_memory.require_columns({"y": "number"})
    assert (
        len(dask_executor._serialize([source, in_memory], {}))
        < 1_000
        < len(pickle.dumps(frame["y"]))
    )


def test_nested_pass_runs_on_the_client(client, directory):
    source = open_source(attach_client(sorted(directory.iterdir())[:2], client), [])
    source.require_columns({"y": "number"})
    sizes = partial(ListAccumulator, lambda chunk: chunk.size)
    nested = partial(ListAccumulator, lambda _: sum(source.fold(["y"], sizes, ChunkingOptions())))
    assert source.fold(["y"], nested, ChunkingOptions()) == [600, 600]


def test_worker_errors_keep_their_type_and_message(client, directory, frame, tmp_path):
    with pytest.raises(hm.DataError, match=r"'log\(x\)' is undefined .* row \d+ of .*part\.0"):
        hm.ols("y ~ log(x)", directory, client=client)
    with pytest.raises(hm.DataError, match="there is no file"):
        hm.ols("y ~ x", tmp_path / "absent.csv", client=client)
    with pytest.raises(hm.OptionError, match="Omit it for in-memory data"):
        hm.ols("y ~ x", frame, client=client)
    with pytest.raises(hm.OptionError, match=r"distributed\.Client"):
        hm.ols("y ~ x", directory, client="cluster")


def test_closed_client_is_reported(client, directory, monkeypatch):
    monkeypatch.setattr("hatmatrix.engine.layout.MAX_CACHED_CELLS", 0)
    with Client(client.scheduler.address, set_as_default=False) as temporary_client:
        fit = hm.ols("y ~ x", directory, client=temporary_client)
    assert "Intercept" in str(fit)
    with pytest.raises(hm.DataError, match="has been closed"):
        fit.observations()


def test_fit_command_accepts_a_scheduler(client, frame, directory, capsys, monkeypatch):
    address, at_exit = client.scheduler.address, []
    monkeypatch.setattr(options, "atexit", SimpleNamespace(register=at_exit.append))
    assert main(["fit", str(directory), "y ~ x + g", "--json", "--scheduler", address]) == 0
    at_exit[0]()
    standard_errors = [row["se"] for row in json.loads(capsys.readouterr().out)["coefficients"]]
    np.testing.assert_allclose(
        standard_errors, list(hm.ols("y ~ x + g", frame).se.values()), rtol=1e-10
    )


def test_fit_survives_a_worker_crash(
    client, frame, directory, tmp_path, monkeypatch, assert_same_fit
):
    expected, marker_path = hm.ols("y ~ x + g", frame), tmp_path / "died"

    def crash_once(block):
        if block.positions[0] > 1_500 and not marker_path.exists():
            marker_path.touch()
            os._exit(1)

    def scan_blocks(rows, factory, *arguments, scan_blocks=ModelFrame.scan_blocks):
        return scan_blocks(
            rows,
            partial(CompositeAccumulator, factory, partial(ListAccumulator, crash_once)),
            *arguments,
        )[0]

    monkeypatch.setattr(ModelFrame, "scan_blocks", scan_blocks)
    monkeypatch.setattr("hatmatrix.engine.layout.MAX_CACHED_CELLS", 0)
    assert_same_fit(hm.ols("y ~ x + g", directory, client=client), expected)
    assert marker_path.exists()
