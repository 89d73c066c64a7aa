"""Streamed data give the answers of the same rows in memory, or an error that names the file."""

import errno
import gc
import gzip
import io
import os
import pickle
import sys
import tempfile

import cloudpickle
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import hatmatrix as hm
from hatmatrix.data.opening import open_source
from hatmatrix.data.readers import delimited
from hatmatrix.data.source import ChunkingOptions
from hatmatrix.engine import layout
from hatmatrix.engine.accumulators import ListAccumulator

FORMULA = "y ~ poly(x, 2) + bs(z, df = 4) + g + scale(day)"


def write_bytes(path, data):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def write_parquet(frame, directory):
    frame.write_parquet(directory / "d.parquet", row_group_size=350)
    return directory / "d.parquet"


def write_arrow(frame, directory):
    frame.write_ipc(directory / "d.arrow")
    return directory / "d.arrow"


def write_parts(frame, directory):
    for k, part in enumerate([*frame.iter_slices(280), frame.clear()]):
        part.write_parquet(directory / f"part.{k}.parquet")
    (directory / "_SUCCESS").touch()
    return directory


def write_mixed(frame, directory):
    european = frame[1000:2000].select(frame.columns[::-1])
    text = european.write_csv(
        separator=";", decimal_comma=True, date_format="%d/%m/%Y", null_value="gone"
    )
    return [
        write_parquet(frame[:1000], directory),
        hm.File(write_bytes(directory / "b.csv", text), missing="gone"),
        str(write_bytes(directory / "c.jsonl", frame[2000:].write_ndjson())),
    ]


WRITERS = {
    "csv": lambda frame, directory: write_bytes(
        directory / "d.csv", frame.write_csv(null_value="NA")
    ),
    "gzip": lambda frame, directory: write_bytes(
        directory / "d.gz", gzip.compress(frame.write_csv().encode())
    ),
    "utf-16": lambda frame, directory: write_bytes(
        directory / "d.csv", frame.write_csv().encode("utf-16")
    ),
    "cr": lambda frame, directory: write_bytes(
        directory / "d.csv", frame.write_csv(line_terminator="\r")
    ),
    "json": lambda frame, directory: write_bytes(directory / "d.jsonl", frame.write_ndjson()),
    "lazy": lambda frame, directory: pl.scan_parquet(
        write_parts(frame, directory) / "*.parquet"
    ).sort("day"),
    **{
        write.__name__.removeprefix("write_"): write
        for write in (write_parquet, write_arrow, write_parts, write_mixed)
    },
}


@pytest.mark.parametrize("format_name", WRITERS)
def test_every_format_matches_the_in_memory_fit(
    format_name, frame, tmp_path, streamed, assert_same_fit
):
    actual = hm.ols(FORMULA, WRITERS[format_name](frame, tmp_path), weights="w")
    assert_same_fit(actual, hm.ols(FORMULA, frame, weights="w"))
    assert "g[north]" in actual.coef


@pytest.mark.parametrize("format_name", ["parts", "mixed", "lazy"])
def test_small_files_are_cached_in_memory(format_name, frame, tmp_path, assert_same_fit):
    actual = hm.ols(FORMULA, WRITERS[format_name](frame, tmp_path))
    assert_same_fit(actual, hm.ols(FORMULA, frame))
    for path in tmp_path.iterdir():
        path.unlink()
    assert actual.observations().height == actual.n


@pytest.mark.parametrize("format_name", ["csv", "parts", "lazy"])
def test_results_by_row_match_the_in_memory_fit(format_name, frame, tmp_path, streamed):
    data = WRITERS[format_name](frame, tmp_path)
    actual, expected = hm.ols("y ~ x + z + g", data), hm.ols("y ~ x + z + g", frame)
    for compute_result in (
        lambda fit, new: fit.predict(new, interval="prediction"),
        lambda fit, _: fit.explain(frame[:3]),
        lambda fit, _: fit.observations(),
    ):
        assert_frame_equal(
            compute_result(actual, data), compute_result(expected, frame), rel_tol=1e-8
        )


def test_large_standard_input_is_streamed(frame, streamed, monkeypatch, assert_same_fit):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(frame.write_csv().encode())))
    assert_same_fit(hm.ols(FORMULA, "-"), hm.ols(FORMULA, frame))


def test_hive_directories_become_columns(frame, tmp_path, streamed, assert_same_fit):
    frame = frame.with_columns(year=pl.col("day").dt.year() // 3, g=pl.col("g") + " / 1")
    frame = frame.with_columns(pl.when(pl.col("x") > -1).then("g"))
    for (year, g), part in frame.partition_by("year", "g", as_dict=True).items():
        name = "__HIVE_DEFAULT_PARTITION__" if g is None else g.replace("/", "%2F")
        (directory := tmp_path / f"year={year}" / f"g={name}").mkdir(parents=True)
        part.drop("year", "g").write_parquet(directory / "0.parquet")
    write_bytes(tmp_path / "README.md", "About these data")
    actual = hm.ols("y ~ x + year + g", tmp_path)
    assert_same_fit(actual, hm.ols("y ~ x + year + g", frame))
    assert any("README.md" in note for note in actual.notes)


def test_declared_levels_keep_their_order(frame, tmp_path, streamed):
    ordered = frame.cast({"g": pl.Enum(["west", "south", "north", "Alpha"])})
    fit = hm.ols("y ~ g", write_parts(ordered, tmp_path))
    assert list(fit.coef)[1:] == ["g[south]", "g[north]", "g[Alpha]"]


def test_all_missing_column_takes_the_type_of_other_files(tmp_path, streamed):
    paths = [
        write_bytes(tmp_path / "a.csv", "y,g\n1,\n2,\n"),
        write_bytes(tmp_path / "b.csv", "y,g\n1,a\n2,a\n4,b\n7,b\n"),
    ]
    fit = hm.ols("y ~ g", paths)
    assert (fit.n, fit.dropped, fit.coef["g[b]"]) == (4, 2, pytest.approx(4))


def test_files_may_differ_in_time_zone_and_integer_width(frame, tmp_path, assert_same_fit):
    timed = frame.select("y", n=pl.int_range(pl.len()) % 9, day=pl.col("day").cast(pl.Datetime))
    zoned = timed[900:].with_columns(pl.col("day").dt.replace_time_zone("UTC"))
    timed[:900].write_parquet(tmp_path / "a.parquet")
    zoned.cast({"n": pl.UInt8}).write_parquet(tmp_path / "b.parquet")
    assert_same_fit(hm.ols("y ~ day + C(n)", tmp_path), hm.ols("y ~ day + C(n)", timed))


def test_text_is_parsed_once(frame, tmp_path, streamed, monkeypatch):
    fit = hm.ols(FORMULA, WRITERS["csv"](frame, tmp_path))
    monkeypatch.delattr(delimited.DelimitedReader, "read")
    assert fit.observations().height == fit.n


def test_source_supports_nested_passes_and_pickling(frame, tmp_path, streamed):
    source = open_source(WRITERS["csv"](frame, tmp_path), ["y"])
    source.require_columns({"y": "number", "g": "any", "day": "any"})

    def count_rows(source):
        return sum(
            source.fold(
                ["y", "g", "day"], lambda: ListAccumulator(lambda c: c.size), ChunkingOptions()
            )
        )

    assert set(
        source.fold(["y"], lambda: ListAccumulator(lambda _: count_rows(source)), ChunkingOptions())
    ) == {len(frame)}
    assert count_rows(pickle.loads(cloudpickle.dumps(source))) == len(frame)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda part: part.drop("x"), r"part\.3\.parquet has no column 'x'"),
        (lambda part: part.with_columns(x=pl.lit("a")), r"but text in .*part\.3\.parquet"),
        (lambda part: part.with_columns(x="day"), r"but dates in .*part\.3\.parquet"),
        (lambda part: part.with_columns(x=np.inf), r"row 1 of .*part\.3\.parquet"),
    ],
)
def test_schema_mismatch_names_the_file(corrupt, message, frame, tmp_path, streamed):
    path = write_parts(frame, tmp_path) / "part.3.parquet"
    corrupt(pl.read_parquet(path.read_bytes())).write_parquet(path)
    with pytest.raises(hm.DataError, match=message):
        hm.ols("y ~ x", tmp_path)


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[:-100], lambda data: data[:4] + bytes(300) + data[304:], lambda data: b""],
)
def test_corrupt_file_is_named(corrupt, frame, tmp_path, streamed):
    path = write_parts(frame, tmp_path) / "part.3.parquet"
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(hm.DataError, match=r"part\.3\.parquet"):
        hm.ols("y ~ x", tmp_path)


@pytest.mark.parametrize("format_name", ["csv", "parquet"])
def test_file_modified_between_passes_is_named(format_name, frame, tmp_path, streamed, monkeypatch):
    monkeypatch.setattr(layout, "MAX_CACHED_CELLS", 0)
    path = WRITERS[format_name](frame, tmp_path)
    fit = hm.ols("y ~ x", path)
    WRITERS[format_name](frame[1:], tmp_path)
    with pytest.raises(hm.DataError, match=f"{path.name} has changed"):
        fit.observations()


def test_query_with_changed_input_is_refused(frame, tmp_path, streamed):
    frame.write_csv(tmp_path / "d.csv")
    source = open_source(pl.scan_csv(tmp_path / "d.csv"), [])
    source.require_columns({"y": "number"})
    frame.reverse().write_csv(tmp_path / "d.csv")
    with pytest.raises(hm.DataError, match="other values of 'y'"):
        source.require_columns({"x": "number"})


def test_failing_query_is_reported(frame):
    with pytest.raises(hm.DataError, match="query failed"):
        hm.ols("y ~ g", frame.lazy().cast({"g": pl.Int64}))


def test_full_disk_is_reported(frame, tmp_path, streamed, monkeypatch):
    class FullFile(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: FullFile())
    with pytest.raises(hm.DataError, match=r"copy of d\.csv .*No space left.*TMPDIR"):
        hm.ols("y ~ x", WRITERS["csv"](frame, tmp_path))


@pytest.mark.skipif(os.name != "posix", reason="elsewhere the file has a name until it is closed")
def test_temporary_file_is_unlinked_and_closed_with_the_fit(frame, tmp_path, streamed, monkeypatch):
    (temporary_directory := tmp_path / "scratch").mkdir()
    temporary_files, make_file = [], tempfile.TemporaryFile
    monkeypatch.setattr(
        tempfile,
        "TemporaryFile",
        lambda **_: (
            temporary_files.append(make_file(dir=temporary_directory)) or temporary_files[-1]
        ),
    )
    fit = hm.ols("y ~ x", WRITERS["gzip"](frame, tmp_path))
    assert temporary_files
    assert not list(temporary_directory.iterdir())
    del fit
    gc.collect()
    assert all(file.closed for file in temporary_files)


def test_predict_accepts_a_pandas_row_and_records(frame):
    fit, rows = hm.ols("y ~ x + z + g + day", frame), frame[3:6]
    expected = fit.predict(rows)
    records = [{k: v for k, v in row.items() if v is not None} for row in rows.to_dicts()]
    assert_frame_equal(fit.predict(records), expected)
    actual = fit.predict(rows.to_pandas().iloc[1])
    assert actual["prediction"].to_dict() == {1: pytest.approx(expected["prediction"][1])}


def test_empty_input_is_an_error(frame, tmp_path):
    with pytest.raises(hm.DataError, match="list of files or records is empty"):
        hm.ols("y ~ x", [])
    with pytest.raises(hm.DataError, match="has no files"):
        hm.ols("y ~ x", tmp_path)
    for data in ([write_parquet(frame.clear(), tmp_path)] * 2, frame.clear().lazy()):
        with pytest.raises(hm.DataError, match="no rows"):
            hm.ols("y ~ x", data)
