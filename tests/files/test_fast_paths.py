"""Each fast path gives the result of the general rule that it replaces."""

import re
from unittest import mock

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hatmatrix as hm
from hatmatrix.data.readers import byte_source, partitions, records, scanning, whitespace
from hatmatrix.data.readers.byte_source import ByteSource
from hatmatrix.data.readers.decoding import decode
from hatmatrix.data.readers.delimited import DelimitedReader
from hatmatrix.engine import dispatch
from hatmatrix.engine.primitives.field_count import is_verified_rectangular
from hatmatrix.errors import DataError


@pytest.fixture
def route():
    return "whole"


def get_outcome(column, *arguments):
    try:
        return column(*arguments)
    except DataError as error:
        return str(error)


TEXTS = [
    "a", "b", "A", "t", "f", "yes", "true", "inf", "NA", "nan", "", "ZA", "New York", "NewYork",
    "S01", "USD 5", "Jan2020", "5 mg", " a", "é", "e\u0301", "0", "1", "01", "-7", "1.0", "1,234",
    "2020-01-31", "2020-02-30", "2020-01", "1/2/2020", "2000Q1",
]  # fmt: skip


@settings(max_examples=80)
@given(
    cells=st.lists(st.sampled_from(TEXTS), min_size=1, max_size=4),
    role=st.sampled_from(["any", "label", "number", "text"]),
)
def test_dictionary_encoding_and_sampling_do_not_change_inference(cells, role, column):
    expected = get_outcome(column, cells * 2, role)
    with (
        mock.patch.object(partitions, "_MIN_ENCODED_ROWS", len(cells) + 1),
        mock.patch.object(scanning, "_MAX_COMPLETE_SAMPLE", 0),
    ):
        assert get_outcome(column, cells * 2, role) == expected


@pytest.mark.parametrize("row_count", [30, 3_000])
def test_digits_stored_as_text_are_levels_at_any_length(row_count, tmp_path):
    frame = pl.DataFrame({"y": range(row_count), "g": ["2", "10", "1"] * (row_count // 3)})
    frame.write_parquet(tmp_path / "d.parquet")
    fit = hm.ols("y ~ C(g)", tmp_path / "d.parquet")
    assert list(fit.coef) == ["Intercept", "g[10]", "g[2]"]
    assert "stored as text" in fit.notes[0]


FIELDS = ["1", "", " ", "#", "word" * 9, '"a,\n""b"', '""', '"c"', 'd"', '"e', '"f"g', "h\r"]


@settings(max_examples=300)
@given(
    rows=st.lists(
        st.lists(st.sampled_from(FIELDS[:1] * 9 + FIELDS), min_size=2, max_size=3), min_size=1
    ),
    ending=st.sampled_from(["", "\n", "\n\n"]),
    use_kernel=st.booleans(),
)
def test_rectangular_check_agrees_with_record_scan(rows, ending, use_kernel):
    data = ("y\n" + "\n".join(map(",".join, rows)) + ending).encode()
    try:
        starts, stops, field_counts, _ = records.find_records(data, 2, ",")
        lines = [data[start:stop] for start, stop in zip(starts, stops, strict=True)]
        expected = (field_counts == 2).all() and b"".join(lines) == data[2:]
        expected &= all(line.strip(b' ,"\r\n') and line[:1] != b"#" for line in lines)
    except records.IrregularQuoteError:
        expected = False
    with mock.patch.object(dispatch, "KERNEL_MIN_CELLS", 0 if use_kernel else 9999):
        actual = is_verified_rectangular(data, 2, ",", 2)
    assert actual == expected if use_kernel else actual <= expected


@given(
    text=st.text(" \t\nab", max_size=40), size=st.integers(1, 50), delimiter=st.sampled_from(" \t")
)
def test_collapse_whitespace_matches_regex(text, size, delimiter):
    pattern = r"[ \t]+" if delimiter == " " else r"[ \t]{2,}"
    expected = "\n".join(re.sub(pattern, delimiter, line.strip()) for line in text.split("\n"))
    with mock.patch.object(whitespace, "BLOCK_BYTES", size):
        actual = whitespace.collapse_whitespace(ByteSource("", text.encode()), delimiter)
    assert actual.get_buffer() == expected.encode()


EDGE_CASES = [
    "", "NA", "NaN", "nan", "nan(1)", "-nan", "inf", "0x10", "1_0", "1e", "+5", "1.", ".5", ".",
    " 7", "7 ", "1e400", "1d2", "٣", "1,5", "1.234", "-", "1e-320", "9007199254740993", ": c",
]  # fmt: skip


@pytest.mark.parametrize(("delimiter", "number"), [(",", "2.5"), (";", "2,5")])
def test_native_number_parsing_matches_type_inference(delimiter, number, column):
    def read_all():
        outcomes = {
            cell: get_outcome(column, [number] * 101 + [cell, number], "number", delimiter)
            for cell in EDGE_CASES
        }
        return {k: v if isinstance(v, str) else v[0] for k, v in outcomes.items()}

    actual = read_all()
    with mock.patch.object(DelimitedReader, "_find_plain_columns", return_value=(set(), [])):
        assert actual == read_all()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("row_count", [9, 9_999])
def test_characters_may_straddle_blocks_and_the_encoding_sample(encoding, row_count, monkeypatch):
    monkeypatch.setattr(byte_source, "BLOCK_BYTES", 7)
    text = "y,g\n" + "1,a\n" * 9 + "2,é €\n" * row_count
    assert decode(ByteSource("d", text.encode(encoding)), None).get_buffer() == text.encode()


@given(text=st.text('1,\n" aé€Ã©±°\u00a0−漢', min_size=1))
def test_utf8_is_never_decoded_as_cp1252(text):
    assert decode(ByteSource("d", text.encode()), None).get_buffer() == text.encode()


def test_undecodable_byte_is_reported_with_its_line(monkeypatch):
    monkeypatch.setattr(byte_source, "BLOCK_BYTES", 7)
    with pytest.raises(DataError, match="line 11 of d is not 'utf-8'"):
        decode(ByteSource("d", "é\n".encode() * 10 + b"\xe9\n"), "utf-8")
