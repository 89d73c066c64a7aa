"""Each column gets the one type that fits every value."""

from datetime import UTC, date, datetime

import pytest

from hatmatrix.errors import DataError, OptionError


@pytest.mark.parametrize(
    "cells",
    [
        ["1234.5", "-20", "0.25"],
        [" 1234.5 ", "−20", "+.25"],
        ["1.2345E3", "-2e1", "25e-2"],
        ["1,234.5", "-20", "0.25"],
        ["1234,5", "-20", "0,25"],
        ["1.234,5", "-20", "0,25"],
        ["1\u00a0234,5", "-20", "0,25"],
        ["1'234.5", "20-", "0.25"],
        ["$1,234.50", "-$20", "$0.25"],
        ["$ 1,234.50", "($20.00)", "0.25"],
        ["1.234,50 €", "-20,00 €", "0,25 €"],
        ["R$ 1.234,5", "R$ -20", "R$ 0,25"],
        ["1234.5 USD", "(20) USD", "0.25 USD"],
        ["１２３４．５", "-20", "0.25"],
    ],
)
@pytest.mark.parametrize("repeats", [1, 500])
def test_formatted_numbers_are_parsed(cells, repeats, column):
    assert column(cells * repeats) == ([1234.5, -20, 0.25] * repeats, [])


def test_percentages_are_unscaled_with_note(column):
    assert column(["12.5%", "0", "-3 %"]) == (
        [12.5, 0, -3],
        ["'v' is in percent: 5% is read as 5."],
    )


@pytest.mark.parametrize(
    ("cells", "separator", "values"),
    [
        (["1,234", "1,234,567"], ",", [1234, 1234567]),
        (["1,234", "0,567"], ",", [1.234, 0.567]),
        (["1.234", "12,5"], ";", [1234, 12.5]),
        (["1.234", "5.678"], ",", [1.234, 5.678]),
        (["1.234", "1.234.567"], ",", [1234, 1234567]),
        (["12,34,567", "1,000"], ",", [1234567, 1000]),
    ],
)
def test_one_value_determines_decimal_separator(cells, separator, values, column):
    assert column(cells[:1] * 300 + cells, separator=separator)[0][-2:] == values


@pytest.mark.parametrize(
    ("cell", "separator", "by_point", "by_comma"),
    [("1,234", ",", 1234, 1.234), ("1,234", ";", 1234, 1.234), ("1.234", ";", 1.234, 1234)],
)
def test_ambiguous_decimal_separator_raises(cell, separator, by_point, by_comma, column):
    cells = ["7"] * 200 + [cell]
    with pytest.raises(DataError, match=f"'v' .* line 202 has '{cell}'.*--decimal"):
        column(cells, separator=separator)
    assert column(cells, separator=separator, decimal=".")[0][-1] == by_point
    assert column(cells, separator=separator, decimal=",")[0][-1] == by_comma


def test_points_are_ambiguous_in_file_with_decimal_commas(read):
    with pytest.raises(DataError, match=r"line 2 has '1\.234'"):
        read("y\tx\n1,5\t1.234\n2,5\t950\n", "y x")
    assert read("y;x\n1.5;1.234\n2.5;950\n", "x")[0] == {"x": [1.234, 950]}


@pytest.mark.parametrize("word", ["NA", "N/A", "NaN", "nan", "null", ".", "?", "#N/A"])
@pytest.mark.parametrize("before", [1, 300])
def test_default_tokens_are_missing_among_numbers(word, before, read):
    columns, notes = read("y,x\n" + "1.5,1\n" * before + f"{word},2\n,3\n2.5,4\n", "y x")
    assert columns["y"] == [1.5] * before + [None, None, 2.5]
    assert [note.lower() for note in notes] == [f"read '{word.lower()}' as missing in 'y'."]


@pytest.mark.parametrize(
    ("cells", "invalid"),
    [
        (["1", "2", "refused"], "refused"),
        (["1", "2", "-"], "-"),
        (["1", "2", "None"], "None"),
        (["1", "2", "#DIV/0!"], "#DIV/0!"),
        (["1.5", "2.5", "3,5"], "3,5"),
        (["$1", "$2", "€3"], "€3"),
        (["1%", "2%", "0.03"], "0.03"),
        (["1.5", "2.5", "<1", "<1", "<1"], "<1"),
        (["2023-01-05", "2023-01-06", "2023-02-30"], "2023-02-30"),
        (["13/01/2023", "14/01/2023", "01/15/2023"], "01/15/2023"),
    ],
)
@pytest.mark.parametrize("role", ["any", "number"])
def test_invalid_value_does_not_make_a_factor(cells, invalid, role, column):
    with pytest.raises(DataError) as error:
        column(cells, role)
    assert "column 'v' in data.csv" in str(error.value)
    assert f"line 4 has '{invalid}'" in str(error.value)
    assert column(cells, role, missing=[invalid])[0][2] is None
    assert column(cells, "label")[0] == cells


def test_invalid_values_and_fractions_are_found_beyond_the_sample(read):
    rows = "y,x\n" + "".join(f"{i},{i % 7}\n" for i in range(100_000))
    assert read(rows + "2.7,1\n", "y x")[0]["y"][-1] == 2.7
    with pytest.raises(DataError, match=r"line 100002 has 'oops'.*--missing oops"):
        read(rows + "oops,1\n5,1\n", "y x")


def test_measures_with_a_unit_are_not_a_factor_but_doses_are(column):
    for cells in [["70.5 kg", "81 kg"], ["5k", "1.2M"], ["Rs 1.5", "Rs 20"], ["'5", "'6"]]:
        with pytest.raises(DataError, match="numbers with a unit or other text: line 2"):
            column(cells)
    assert column(["S01", "S02"])[0] == ["S01", "S02"]
    assert column(["E11.9", "I10"])[0] == ["E11.9", "I10"]
    assert column(["5 mg", "10 mg"] * 3)[0] == ["5 mg", "10 mg"] * 3
    assert column(["4", "f", "r", "f"])[0] == ["4", "f", "r", "f"]


def test_text_is_refused_where_a_number_is_needed(column):
    with pytest.raises(DataError, match="must hold numbers, but line 3 has 'a'"):
        column(["", "a", "b"], "number")


def test_a_missing_code_matches_however_the_number_is_written(column):
    assert column(["1", "-999", "-999.0"], missing=-999)[0] == [1, None, None]


@pytest.mark.parametrize(
    "cells", [["TRUE", "false"], ["T", "F"], ["True", "0"], ["WAHR", "FALSCH"]]
)
def test_boolean_tokens_are_parsed(cells, column):
    values = column([*cells, "NA"])[0]
    assert values[0] is True
    assert values[1:] == [False, None]


def test_yes_and_no_are_levels_until_a_number_is_needed(column):
    assert column(["yes", "no"])[0] == ["yes", "no"]
    assert column(["Yes", "no"], "number")[0] == [True, False]
    assert column(["F", "F"])[0] == ["F", "F"]


@pytest.mark.parametrize(
    "cells",
    [
        ["2023-01-31", "2023-02-01"],
        ["2023/1/31", "2023/2/1"],
        ["31/01/2023", "01/02/2023"],
        ["1/31/2023", "2/1/2023"],
        ["31.01.2023", "1.2.2023"],
        ["31 Jan 2023", "1st February 2023"],
        ["January 31, 2023", "Wed, Feb 1, 2023"],
        ["31JAN2023", "01FEB2023"],
        ["2023-01-31 00:00:00", "2023-02-01"],
    ],
)
def test_dates_are_read_when_only_one_order_fits(cells, column):
    assert column([*cells, ""]) == ([date(2023, 1, 31), date(2023, 2, 1), None], [])


@pytest.mark.parametrize(
    "cell",
    [
        "2023-01-31T14:30:00",
        "2023-01-31 14:30",
        "2023-01-31T14:30:00.000Z",
        "2023-01-31T09:00:00-05:30",
        "1/31/2023 2:30 PM",
    ],
)
def test_timestamp_with_offset_is_utc_instant(cell, column):
    zone = UTC if cell.endswith(("Z", "-05:30")) else None
    assert column([cell])[0] == [datetime(2023, 1, 31, 14, 30, tzinfo=zone)]


@pytest.mark.parametrize(
    ("cell", "pattern", "expected"),
    [
        ("01/02/2023", "%d/%m/%Y", date(2023, 2, 1)),
        ("01/02/2023", "%m/%d/%Y", date(2023, 1, 2)),
        ("23-01-15", "%y-%m-%d", date(2023, 1, 15)),
        ("1/2/2023 9:30", "%m/%d/%Y %H:%M", datetime(2023, 1, 2, 9, 30)),
    ],
)
def test_ambiguous_date_error_suggests_valid_format(cell, pattern, expected, column):
    with pytest.raises(DataError, match=f"line 2 has '{cell}'.*--date-format.*") as error:
        column([cell])
    assert f"'{pattern}'" in str(error.value)
    assert column([cell], date_format=pattern)[0] == [expected]


def test_date_format_does_not_affect_other_columns(read):
    columns, _ = read("y,t,u\n7,20230131,2023-02-01\n", "y t u", date_format="%Y%m%d")
    assert columns == {"y": [7], "t": [date(2023, 1, 31)], "u": [date(2023, 2, 1)]}


def test_invalid_date_format_raises_option_error(column):
    with pytest.raises(OptionError, match="--date-format"):
        column(["01/02/2023"], date_format="%H")


def test_na_is_missing_in_text_except_among_codes(column, read):
    assert column(["red", "NA", "None", "?"]) == (
        ["red", None, "None", None],
        ["Read '?', 'NA' as missing in 'v'."],
    )
    values, notes = column(["ZA", "NA", "BW"])
    assert values == ["ZA", "NA", "BW"]
    assert "--missing NA" in notes[0]
    assert column(["ZA", "NA", "BW"], missing=["NA"])[0] == ["ZA", None, "BW"]
    assert read('"y","g"\n1,"NY"\n2,NA\n3,"TX"\n', "g")[0] == {"g": ["NY", None, "TX"]}


def test_words_that_differ_in_case_or_spacing_are_merged_and_noted(column):
    values, notes = column(["new york", "New York", "New  York", " New York", "Rome"])
    assert values == ["New York"] * 4 + ["Rome"]
    assert notes == ["In 'v', read 'new york' as 'New York', 'New  York' as 'New York'."]


def test_codes_that_differ_in_case_stay_distinct_with_note(column):
    values, notes = column(["AA", "Aa", "aa"])
    assert values == ["AA", "Aa", "aa"]
    assert "kept apart" in notes[0]


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["10", "2", "NA"], [10, 2, None]),
        (["1", "1.0", "2.5"], [1, 1, 2.5]),
        (["01", "1"], ["01", "1"]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["1,234", "7"], ["1,234", "7"]),
        (["90071992547409921", "90071992547409922"], [90071992547409921, 90071992547409922]),
    ],
)
def test_distinct_labels_stay_distinct(cells, labels, column):
    assert column(cells, "label")[0] == labels


def test_text_role_preserves_values(column):
    assert column(["01", "1.50", "NA", "true", ""], "text")[0] == ["01", "1.50", "NA", "true", None]


def test_a_year_and_month_is_a_date_but_a_season_or_a_code_is_not(column):
    assert column(["1969-01", "NA", "1969-12"])[0] == [date(1969, 1, 1), None, date(1969, 12, 1)]
    for levels in (["2010-11", "2011-12"], ["2011-12", "2012-13"], ["1001-01", "1001-02"]):
        assert column(levels)[0] == levels
