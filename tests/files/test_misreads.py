"""Files that are easy to misread give the right values, or an error that names the cause."""

import io
import json
import subprocess
import sys
import zipfile
from compression import zstd
from datetime import UTC, date, datetime, time, timedelta

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
import xlwt
from odf.opendocument import OpenDocumentSpreadsheet
from odf.table import Table, TableCell, TableRow

import hatmatrix as hm
from hatmatrix.errors import DataError


@pytest.mark.parametrize("role", ["any", "label"])
@pytest.mark.parametrize("base", [10**17, -(10**17), 2**64 - 9])
@pytest.mark.parametrize("token", ["", "NA"])
def test_long_integers_with_a_missing_value_are_exact(role, base, token, column):
    assert column([base + 1, token, base + 2], role)[0] == [base + 1, None, base + 2]


def test_timestamps_with_offsets_are_instants_through_a_repeated_hour(column):
    times = pd.date_range("2023-11-05", periods=5, freq="h", tz="America/New_York")
    start = datetime(2023, 11, 5, 4, tzinfo=UTC)
    assert column(list(map(str, times)))[0] == [start + timedelta(hours=k) for k in range(5)]


@pytest.mark.parametrize("header", ["# x y", "#x y", "#  x   y", "# x\ty"])
@pytest.mark.parametrize("delimiter", [" ", "\t"])
def test_commented_header_does_not_name_an_extra_field(header, delimiter, read):
    rows = "".join(f"{x} {2 * x} 0.{x}\n" for x in range(1, 9)).replace(" ", delimiter)
    with pytest.raises(DataError, match=r"line 2 .* fields? where the table has 2"):
        read(f"{header}\n{rows}", "x y")


def test_hash_names_a_column_of_delimited_text(read):
    assert read("#,x,y\n1,2,4\n2,3,6\n", "x y")[0] == {"x": [2, 3], "y": [4, 6]}


@pytest.mark.parametrize(
    ("marker", "name"),
    [
        ("_delta_log/00000000000000000000.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v2.metadata.json", "Iceberg"),
    ],
)
@pytest.mark.parametrize("path", [".", "table", "table/data", "table/data/year=2020"])
def test_table_format_directory_is_refused(marker, name, path, tmp_path):
    for file in (tmp_path / "table" / marker, tmp_path / "table/data/year=2020/0.parquet"):
        file.parent.mkdir(parents=True)
        pl.DataFrame({"y": [1, 2, 4], "x": [1, 2, 3]}).write_parquet(file)
    with pytest.raises(DataError, match=f"{name} .*pass the frame"):
        hm.ols("y ~ x", tmp_path / path)


def test_excel_durations_and_times_are_days(tmp_path, read):
    book = openpyxl.Workbook()
    for row in [["d", "t"], [timedelta(hours=36), time(6)], [timedelta(hours=-3), 1.5]]:
        book.active.append(row)
    book.active["B3"].number_format = "h:mm"
    book.save(path := tmp_path / "d.xlsx")
    assert read(path, "d t")[0] == {"d": [1.5, -0.125], "t": [0.25, 1.5]}


def test_opendocument_durations_are_days(tmp_path, read):
    book, table = OpenDocumentSpreadsheet(), Table(name="Data")
    durations = [TableCell(valuetype="time", timevalue=f"PT{h}H00M00S") for h in ("36", "06")]
    for cell in [TableCell(valuetype="string", stringvalue="d"), *durations]:
        table.addElement(row := TableRow())
        row.addElement(cell)
    book.spreadsheet.addElement(table)
    book.save(path := tmp_path / "d.ods")
    assert read(path, "d")[0] == {"d": [1.5, 0.25]}


def test_zero_padded_codes_match_new_rows_as_text_or_numbers(save):
    fit = hm.ols("y ~ C(unit)", save("y,unit\n1,001\n3,001\n5,002\n7,002\n"))
    for new in ({"unit": ["001", "002"]}, {"unit": [1, 2]}, save("unit\n001\n002\n", "new.csv")):
        np.testing.assert_allclose(fit.predict(new)["prediction"], [2, 6])


@pytest.mark.parametrize(
    "cell",
    [
        "2015-Q3", "2015Q3", "2015q3", "2015 Q3", "Q3 2015", "2015M07", "2015m7", "2015-M07",
        "Jul 2015", "July 2015", "Jul-2015", "2015 Jul", "07/2015", "2015H2", "2015-S2",
    ],
)  # fmt: skip
def test_period_is_its_first_day_except_as_a_label(cell, column):
    assert column([cell, "NA"])[0] == [date(2015, 7, 1), None]
    assert column([cell], "label")[0] == [cell]


def test_iso_week_is_its_monday(column):
    assert column(["2015-W01", "2015W05"])[0] == [date(2014, 12, 29), date(2015, 1, 26)]


def test_quarters_order_a_hac_estimate(save):
    y, x = np.random.default_rng(0).normal(size=(2, 40)).cumsum(1)
    frame = pl.DataFrame({"y": y, "x": x, "t": range(40)})
    quarters = frame.with_columns(
        t=pl.format("{}-Q{}", pl.col("t") // 4 + 2000, pl.col("t") % 4 + 1)
    )
    actual = hm.ols("y ~ x", save(quarters.reverse().write_csv()), cov=hm.HAC("t", lags=3))
    expected = hm.ols("y ~ x", frame, cov=hm.HAC("t", lags=3))
    assert actual.se["x"] == pytest.approx(expected.se["x"])


IMPORT_IDS = ",".join(f'"{{""ImportId"":""QID{k}"",""zone"":""UTC""}}"' for k in range(3))


@pytest.mark.parametrize(
    "subheaders",
    [
        f'"How old, in\nyears?",2020 income,Colour?\n{IMPORT_IDS}\n',
        "Age of respondent,Annual income,Favourite colour\nyears,EUR,\n",
    ],
)
def test_rows_that_continue_the_header_are_not_data(subheaders, read):
    text = f"Q1,Q2,Q3\n{subheaders}30,1.5,red\n41,2.5,blue\n25,3,red\n"
    columns, notes = read(text, "Q1 Q2")
    assert columns == {"Q1": [30, 41, 25], "Q2": [1.5, 2.5, 3]}
    assert len(notes) == 2
    assert read(text, "Q3")[0] == {"Q3": ["red", "blue", "red"]}


def test_eurostat_colon_is_missing(read):
    text = "geo\ty \nAT\t78115 \nBE\t: \nBG\t: c\nCY\t12.5 \n"
    assert read(text, "y")[0] == {"y": [78115, None, None, 12.5]}


@pytest.mark.parametrize("cells", [["1", "2", "78115 b"], ["78115 b", "7.5 b", "9 e"]])
def test_eurostat_flag_is_named_without_advice_to_discard_the_value(cells, column):
    with pytest.raises(DataError, match="suffix 'b' is a status flag") as error:
        column(cells)
    assert "missing" not in str(error.value)


def make_encrypted_workbooks():
    """Return files with the markers of encryption in an .xlsx, an .xls and an .ods file."""
    book, xls, ods = xlwt.Workbook(), io.BytesIO(), io.BytesIO()
    book.add_sheet("Data").write(0, 0, "y")
    book.save(xls)
    with zipfile.ZipFile(ods, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("content.xml", bytes(range(256)))
        archive.writestr("META-INF/manifest.xml", "<manifest:encryption-data/>")
    name = "EncryptedPackage".encode("utf-16-le")
    file_pass = xls.getvalue().replace(b"\xe1\x00\x02\x00\xb0\x04", b"\x2f\x00\x02\x00\x01\x00")
    return [b"\xd0\xcf\x11\xe0".ljust(1152, b"\0") + name, file_pass, ods.getvalue()]


def test_encrypted_workbook_is_reported(read):
    for data in make_encrypted_workbooks():
        with pytest.raises(DataError, match="is encrypted"):
            read(data, "y")


def test_zstandard_is_decompressed(read):
    assert read(zstd.compress(b"y\n1\n") + zstd.compress(b"2\n"), "y")[0] == {"y": [1, 2]}


FORK_SCRIPT = """
import json, multiprocessing, sys
import polars as pl
frame = pl.DataFrame({"y": [1.0, 2, 4, 7] * 1000, "b": [True, False, None, False] * 1000})
if sys.argv[2] == "used":
    pl.read_csv(sys.argv[1]).sort("y")

def count_rows(data):
    import hatmatrix as hm
    try:
        return hm.ols("y ~ b", data).predict(data).height
    except hm.DataError as error:
        return "forked" if "get_context('spawn')" in str(error) else str(error)

def run():
    return [count_rows(data) for data in (frame, sys.argv[1])]

with multiprocessing.get_context("fork").Pool(1) as pool:
    print(json.dumps(pool.apply(run)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
@pytest.mark.parametrize(
    ("parent", "expected"), [("used", ["forked"] * 2), ("imported", [4000, 4])]
)
def test_forked_child_gets_a_result_or_an_error(parent, expected, save):
    path = save("y,b\n1,true\n2,false\n4,true\n7,false\n")
    command = [sys.executable, "-c", FORK_SCRIPT, path, parent]
    assert json.loads(subprocess.check_output(command, timeout=120)) == expected
