"""Workbooks, columnar files, JSON and the files of statistical packages."""

import sys
from datetime import date, datetime

import openpyxl
import pandas as pd
import polars as pl
import pyreadstat
import pytest
import xlwt
from opened import open_table, read_columns

from hatmatrix.errors import DataError, LimitError, OptionError

TABLE = {"y": [1.234, None, 1 / 3], "x": [1.0, -2.0, 3.0], "g": ["a", "b", "é"]}


def write_xls(path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("Data")
    for j, (name, values) in enumerate(TABLE.items()):
        for i, value in enumerate([name, *values]):
            sheet.write(i, j, value)
    book.save(path)


WRITERS = {
    "parquet": pl.DataFrame(TABLE).write_parquet,
    "pq": pd.DataFrame(TABLE, index=[5, 3, 9]).to_parquet,
    "arrow": pl.DataFrame(TABLE).write_ipc,
    "arrows": pl.DataFrame(TABLE).write_ipc_stream,
    "jsonl": pl.DataFrame(TABLE).write_ndjson,
    "json": pl.DataFrame(TABLE).write_json,
    "xlsx": pd.DataFrame(TABLE).to_excel,
    "ods": pd.DataFrame(TABLE).to_excel,
    "xls": write_xls,
    "dta": lambda path: pyreadstat.write_dta(pd.DataFrame(TABLE), path),
    "sav": lambda path: pyreadstat.write_sav(pd.DataFrame(TABLE), path),
    "zsav": lambda path: pyreadstat.write_sav(pd.DataFrame(TABLE), path, compress=True),
    "xpt": lambda path: pyreadstat.write_xport(pd.DataFrame(TABLE), path),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_gives_the_same_table(suffix, tmp_path, read):
    path = tmp_path / f"d[1].{suffix}"
    WRITERS[suffix](path)
    assert read(path, "y x g") == (TABLE, [])
    assert open_table(path, ["Y"]).names == ["Y", "x", "g"]


@pytest.mark.parametrize("suffix", WRITERS)
def test_truncated_file_is_refused(suffix, tmp_path, read):
    path = tmp_path / f"d.{suffix}"
    WRITERS[suffix](path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.raises(DataError, match=f"d.{suffix}"):
        read(path, "y x g")


def test_an_spss_portable_file_is_read_under_the_formulas_names(tmp_path, read):
    """The format has names in capitals, text in ASCII, and numbers in base 30."""
    table = TABLE | {"g": ["a", "b", "c"]}
    pyreadstat.write_por(pd.DataFrame(table), path := tmp_path / "d.por")
    assert read(path, "y x g") == (
        table | {"y": [pytest.approx(1.234), None, pytest.approx(1 / 3)]},
        [],
    )
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DataError, match=r"d\.por"):
        read(path, "y x g")


def test_a_file_that_is_only_named_as_a_sas_table_is_refused(save, read):
    with pytest.raises(DataError, match=r"d\.sas7bdat is damaged"):
        read(save(bytes(2000), "d.sas7bdat"), "y")


@pytest.fixture
def workbook(tmp_path):
    def workbook(merged=None, **sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        if merged:
            sheet.merge_cells(merged)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return workbook


def test_the_sheet_with_the_columns_is_found(workbook, read):
    path = workbook(
        Notes=[["About"], ["y"]], Empty=[], Data=[["Title"], [], [None, "y", "x"], [None, 1, 2]]
    )
    assert read(path, "y x")[0] == {"y": [1], "x": [2]}


def test_ambiguous_sheet_requires_sheet_option(workbook, read):
    path = workbook(First=[["y"], [1]], Second=[["y"], [2]])
    with pytest.raises(DataError, match=r"'First', 'Second'.*--sheet"):
        read(path, "y")
    for sheet in ["Second", "second", 2, "2"]:
        assert read(path, "y", sheet=sheet)[0] == {"y": [2]}
    with pytest.raises(DataError, match="Did you mean 'Second'"):
        read(path, "y", sheet="Secnd")
    with pytest.raises(OptionError, match="is for workbooks"):
        read("y\n1\n", "y", sheet="First")


@pytest.mark.parametrize("invalid", ["refused", "#DIV/0!"])
def test_invalid_cell_is_reported_by_sheet_row(invalid, workbook, read):
    path = workbook(Data=[[], ["y", "g"], [1, "two\nlines"], [2, "b"], [invalid, "c"], [3, "d"]])
    with pytest.raises(DataError, match=f"row 5 of sheet 'Data' has '{invalid}'"):
        read(path, "y")


def test_cells_keep_their_types(workbook, read):
    rows = [
        ["t", "ok", "y"],
        [date(2023, 1, 2), True, 1.234],
        [datetime(2023, 1, 2, 6), False, "2,5"],
    ]
    assert read(workbook(Data=rows), "t ok y", decimal=",")[0] == {
        "t": [datetime(2023, 1, 2), datetime(2023, 1, 2, 6)],
        "ok": [True, False],
        "y": [1.234, 2.5],
    }


def test_numeric_cell_is_not_parsed_as_thousands(workbook, read):
    with pytest.raises(DataError, match="--decimal"):
        read(workbook(Data=[["y"], [1.234], ["2,5"], ["3,5"]]), "y")


def test_a_merged_label_belongs_to_each_of_its_rows(workbook, read):
    path = workbook("A2:A3", Data=[["g", "y"], ["a", 1], [None, 2], ["b", 3]])
    assert read(path, "g y")[0]["g"] == ["a", "a", "b"]


def test_sheet_above_cell_limit_is_refused(tmp_path, read):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "y", 1
    book.save(tmp_path / "sparse.xlsx")
    with pytest.raises(LimitError, match="50,000,000 cells"):
        read(tmp_path / "sparse.xlsx", "y")


def test_text_in_parquet_follows_the_same_rules_but_digits_stay_text(tmp_path, read):
    path = tmp_path / "d.parquet"
    columns = {"zip": ["01", "02", "02"], "y": ["1.5", "2", "x"], "z": [1.0, float("nan"), 2.0]}
    pl.DataFrame(columns | {"nested": [[1], [2], [3]]}).write_parquet(path)
    assert read(path, "zip z")[0] == {"zip": ["01", "02", "02"], "z": [1, None, 2]}
    assert read(path, "zip:number")[0] == {"zip": [1, 2, 2]}
    with pytest.raises(DataError, match="row 3 has 'x'"):
        read(path, "y")
    with pytest.raises(DataError, match=r"unsupported type .*list"):
        read(path, "nested")


@pytest.mark.parametrize("extra", ["", ', "tags": [1, {"a": 2}]', ', "z": NaN'])
def test_json_types_and_keys_come_from_every_record(extra, read):
    lines = f'{{"y": 1, "ok": true{extra}}}\n' * 200 + '\n{"y": 2.7, "late": "a", "ok": 0}\n'
    columns, _ = read(lines, "y late ok")
    assert [values[-2:] for values in columns.values()] == [[1, 2.7], [None, "a"], [True, False]]
    with pytest.raises(DataError, match="line 203 has 'oops'"):
        read(lines + '{"y": "oops"}\n', "y")
    with pytest.raises(DataError, match=r"line 203 of data\.csv is not valid JSON"):
        read(lines + '{"y": 3', "y")


@pytest.mark.parametrize("opening", ["[", '{"a":'])
def test_deeply_nested_json_is_refused(opening, read):
    with pytest.raises(LimitError, match="nested too deeply"):
        read('{"y": ' + opening * 100_000, "y")


def test_labelled_values_are_levels_in_the_order_of_their_codes(tmp_path):
    path = tmp_path / "d.dta"
    frame = pd.DataFrame({"g": [2, 1, 2], "age": [30, 99, 41]})
    labels = {"g": {1: "low", 2: "high"}, "age": {99: "refused"}}
    pyreadstat.write_dta(frame, path, variable_value_labels=labels)
    table = open_table(path, ["g", "age"])
    columns = read_columns(table, {"g": "any", "age": "any"})
    assert list(zip(*columns.values(), strict=True)) == [
        ("high", 30),
        ("low", 99),
        ("high", 41),
    ]
    assert table.schemas["g"].dtype == pl.Enum(["low", "high"])
    assert "99 is 'refused'" in table.notes[0]
    assert read_columns(open_table(path, ["g"]), {"g": "number"})["g"] == [2, 1, 2]


def test_the_missing_extra_is_named(save, read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(DataError, match=r"hatmatrix\[stats-files\]"):
        read(save(b"<stata_dta>", "d.dta"), "y")
