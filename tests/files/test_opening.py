"""Paths, standard input, options and limits."""

import gzip
import io
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from opened import open_table, read_columns

from hatmatrix.data.readers import File, byte_source
from hatmatrix.errors import DataError, LimitError, OptionError


def test_a_path_is_literal(save, read):
    save("y\n1\n", "d1.csv")
    assert read(save("y\n2\n", "d[1].csv"), "y")[0] == {"y": [2]}


def test_invalid_path_is_refused(tmp_path):
    for path, message in [
        (tmp_path / "*.csv", "there is no file"),
        (tmp_path, "has no files"),
        ("file:///data.csv", "nothing is fetched"),
        ("a\0b", "there is no file"),
    ]:
        with pytest.raises(DataError, match=message):
            open_table(path, ["y"])


def test_standard_input_can_be_read_twice(monkeypatch):
    piped = io.TextIOWrapper(io.BytesIO(gzip.compress(b"y,g\n1,a\n2,b\n")))
    monkeypatch.setattr(sys, "stdin", piped)
    table = open_table("-", ["y"])
    assert read_columns(table, {"y": "number"})["y"] == [1, 2]
    assert read_columns(table, {"g": "label"})["g"] == ["a", "b"]


@pytest.mark.parametrize(
    "change", [lambda path: path.write_text("y,g\n10,z\n"), lambda path: path.unlink()]
)
def test_two_versions_of_a_file_are_never_mixed(change, save):
    path = save("y,g\n1,a\n")
    table = open_table(path, ["y"])
    read_columns(table, {"y": "number"})
    change(path)
    with pytest.raises(DataError, match="has changed or gone"):
        read_columns(table, {"g": "label"})


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "utf-9"},
        {"encoding": "zlib"},
        {"sheet": 1.5},
        {"decimal": "comma"},
        {"date_format": "DD/MM/YYYY"},
        {"missing": [None]},
    ],
)
def test_invalid_option_error_names_flag(options):
    with pytest.raises(OptionError, match="--" + next(iter(options)).replace("_", "-")):
        File("d.csv", **options)


def test_single_missing_token_is_not_iterated():
    assert File("d.csv", missing="refused").missing == ("refused",)


def test_decompression_limit_is_enforced(read, monkeypatch):
    monkeypatch.setattr(byte_source, "MIN_DECOMPRESSION_LIMIT", 1 << 20)
    with pytest.raises(LimitError, match="decompresses to more than"):
        read(gzip.compress(b"y\n" + b"1\n" * (1 << 20)), "y")


def test_small_csv_imports_only_its_parser(save):
    script = "import sys, hatmatrix as hm; print(hm.ols('y ~ g', sys.argv[1]), *sys.modules)"
    command = [sys.executable, "-c", script, save("y,g\n1,a\n2,b\nNA,a\n4,b\n7,a\n")]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "g[b]" in loaded
    assert {"numba", "pandas", "pyarrow", "python_calamine", "pyreadstat"}.isdisjoint(loaded)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere names must be Unicode")
def test_a_name_need_not_be_utf8(save):
    written = io.BytesIO()
    pl.DataFrame({"y": np.random.default_rng(0).normal(size=30_000)}).write_parquet(written)
    table = open_table(save(written.getvalue(), "caf\udce9.parquet"), ["y"])
    assert len(read_columns(table, {"y": "number"})["y"]) == 30_000
