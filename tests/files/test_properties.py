"""Round trips through other writers, and bytes that no writer made."""

import csv
import io
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hatmatrix.data.readers import records
from hatmatrix.errors import HatmatrixError


@pytest.fixture
def route():
    """Large files have properties of their own, in tests/streaming."""
    return "whole"


quick_settings = settings(
    max_examples=120,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
special_text = st.text(' ,;|\t\n"#é€q', max_size=6)
floats = st.floats(allow_nan=False, allow_infinity=False)


def write_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@quick_settings
@given(
    rows=st.lists(
        st.tuples(floats, special_text.map("a{}z".format), st.integers(-99, 99)), min_size=1
    ),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    ending=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from(["", "A title\n\n", "# y, g\n"]),
)
def test_csv_module_output_round_trips(rows, separator, quoting, ending, encoding, title, read):
    dialect = {"delimiter": separator, "quoting": quoting, "lineterminator": ending}
    text = title + write_csv([("y", "g", "x"), *rows], **dialect)
    columns, _ = read(text.encode(encoding), "y g:text x", decimal=".")
    assert list(zip(*columns.values(), strict=True)) == rows


@quick_settings
@given(
    cents=st.lists(st.integers(-(10**12), 10**12), min_size=1),
    marks=st.sampled_from([",.", ".,", " ,", "'.", "\u202f,"]),
    form=st.sampled_from(["{}", "${}", "{} €", " {} ", "{}%", "CHF {}"]),
    minus=st.sampled_from("-−"),
)
def test_formatted_amounts_round_trip(cents, marks, form, minus, column):
    local = str.maketrans(",.-", marks + minus)
    cells = [form.format(f"{amount / 100:,.2f}".translate(local)) for amount in cents]
    assert column(cells)[0] == [amount / 100 for amount in cents]


@quick_settings
@given(
    days=st.lists(st.dates().filter(lambda day: day.year >= 1000), min_size=1),
    pattern=st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%b %d, %Y"]),
)
def test_dates_round_trip_or_raise_if_ambiguous(days, pattern, column):
    cells = [day.strftime(pattern) for day in days]
    is_ambiguous = all(day.day <= 12 for day in days) and any(day.day != day.month for day in days)
    if "/" in pattern and is_ambiguous:
        with pytest.raises(HatmatrixError, match="--date-format"):
            column(cells)
    else:
        assert column(cells)[0] == days


@quick_settings
@given(rows=st.lists(st.lists(special_text, min_size=2, max_size=30)), block=st.integers(1, 200))
def test_records_agree_with_the_csv_module_at_any_block_size(rows, block):
    lines = [write_csv([row], lineterminator="\n") for row in rows]
    data = "".join(lines).encode()
    with mock.patch.object(records, "BLOCK_BYTES", block):
        actual = records.find_records(data, 0, ",")
    assert actual.field_counts.tolist() == [len(row) for row in rows]
    assert [data[a:b].decode() for a, b in zip(actual.starts, actual.stops, strict=True)] == lines
    assert actual.line_indices.tolist() == [
        "".join(lines[:i]).count("\n") for i in range(len(rows))
    ]


TOKENS = [*',,,;\t| \n\n\n\r"\\#.-%$(){}[]:\0é', "1", "2.5", "y", "x", "NA", "Total", "1/2/2023"]


@settings(quick_settings, max_examples=400)
@given(
    start=st.sampled_from([b" ", b"y,x\n", b"y x\n1 2\n", b"y;x\n1;2\n", b'{"y":1,"x":2}\n']),
    rest=st.binary(max_size=40)
    | st.lists(st.sampled_from(TOKENS), max_size=30).map(lambda parts: "".join(parts).encode()),
    roles=st.sampled_from(["y", "y:number x", "y:label x:text"]),
)
def test_arbitrary_bytes_give_columns_or_a_specific_error(start, rest, roles, read):
    try:
        outcome = list(read(start + rest, roles)[0])
    except HatmatrixError as error:
        # An error with a cause is a library's, caught by the last resort.
        outcome = error.__cause__ or (str(error).isprintable() and "data.csv" in str(error))
    assert outcome in (True, [word[0] for word in roles.split()])
