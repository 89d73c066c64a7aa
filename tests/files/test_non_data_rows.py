"""Unit, total and footnote rows are skipped with a note; data rows never are."""

import pytest
from opened import open_table, read_columns

from hatmatrix.errors import DataError

HEADER = "firm,y,x\n"
ROWS = "A,1.5,1\nB,3,2\nC,2.5,4\nD,5,3\nE,4,7\n"
TABLE = {"y": [1.5, 3, 2.5, 5, 4], "x": [1, 2, 4, 3, 7]}


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (ROWS + "Total,16,17\n", "line 7, which holds totals"),
        (ROWS + "Grand total:,16,\n", "line 7, which holds totals"),
        (ROWS + "Average,3.2,3.4\n", "line 7, which holds totals"),
        (ROWS + ",Total,17\n", "line 7, which holds totals"),
        (ROWS + ",16,17\n", "line 7, which holds totals"),
        (ROWS + "Yhteensä,16,17\n", "line 7, which holds totals"),
        (ROWS + "\nTotal,99,99\n", "line 8, which holds totals"),
        ("Total,16,17\n" + ROWS, "line 2, which holds totals"),
        (",kg,cm\n" + ROWS, "line 2, which holds units"),
        (",(kg),\n" + ROWS, "line 2, which holds units"),
        (ROWS + "Source: a survey, 2020\n", "line 7, which holds a footnote"),
        (ROWS + ",,\nFigures are provisional,,\n", "line 8, which holds a footnote"),
    ],
)
def test_non_data_row_is_skipped_with_note(text, note, read):
    assert read(HEADER + text, "y x") == (TABLE, [f"Left out {note}."])
    assert read(HEADER + text, "y x firm")[0] == TABLE | {"firm": list("ABCDE")}


def test_totals_of_a_table_of_numbers_are_found_by_their_sums(read):
    text = "y,x\n1.5,1\n3,2\n2.5,4\n5,3\n4,7\n16,17\n"
    assert read(text, "y x") == (TABLE, ["Left out line 7, which holds totals."])


def test_several_summary_rows_are_left_out(read):
    assert read(HEADER + ROWS + "Total,16,17\nMean,3.2,3.4\nMax,5,7\n", "y x")[0] == TABLE


def test_later_columns_have_the_same_rows_and_locations(save):
    table = open_table(save(HEADER + "Total,16,17\n" + ROWS), ["y", "x"])
    read_columns(table, {"y": "number", "x": "any"})
    assert read_columns(table, {"firm": "label"})["firm"] == list("ABCDE")
    assert table.describe_row_location(0) == "line 3"


@pytest.mark.parametrize(
    "text",
    [
        "A,1,2\nTotal,7,9\nB,3,5\nC,4,1\n",
        "Total,1,2\nA,7,9\nB,3,5\nTotal,4,1\n",
        "Ann,1,2\nBob,7,9\nMax,3,5\nMin,9,1\n",
        "A,1,2\nB,2,4\nC,3,6\nD,6,12\n",
        "A,1,2\nB,2,4\nC,3,6\nD,,\n",
        "A,NA,NA\nB,2,4\nC,3,6\nD,1,1\n",
    ],
)
def test_observations_that_resemble_summary_rows_are_kept(text, read):
    firms = [line.split(",")[0] for line in text.splitlines()]
    assert read(HEADER + text, "firm y x")[0]["firm"] == firms


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ROWS + "Total,7,9\n", "line 7 .* labelled 'Total' but does not sum up"),
        ("A,1,2\nB,2,3\nSubtotal,3,5\nC,4,4\n\nTotal,7,9\n", "subtotals .* line 4"),
        ("A,1,2\nB,2,3\nA Total,3,5\nC,4,4\nC Total,4,4\nGrand Total,7,9\n", "subtotals .* line 4"),
        ("A,1,2\nB,2,3\nSubtotal,3,5\nC,4,4\nD,1,1\nSubtotal,5,5\n", "subtotals .* line 4"),
        ("Z,refused,1\n" + ROWS, "line 2 has 'refused'"),
        (ROWS + "F", "line 7 .* truncated"),
    ],
)
def test_ambiguous_summary_row_raises(text, message, read):
    with pytest.raises(DataError, match=message):
        read(HEADER + text, "y x")
