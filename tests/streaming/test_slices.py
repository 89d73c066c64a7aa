"""Text that is read in partitions gives the same result as one partition."""

import re
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hatmatrix as hm
from hatmatrix.data.categorical import Categorical
from hatmatrix.data.opening import open_source
from hatmatrix.data.readers import byte_source, text_column, text_reader
from hatmatrix.data.source import ChunkingOptions
from hatmatrix.engine.accumulators import ListAccumulator


def read(path, roles, partition_bytes=None, use_cache=True):
    """Return the columns with their kinds and the notes, or else the message of the error."""

    def to_rows(chunk):
        values = (chunk.columns[name] for name in roles)
        arrays = (
            v.map_levels(v.levels, None, object) if isinstance(v, Categorical) else v
            for v in values
        )
        return [
            [None if cell != cell else cell for cell in row] for row in zip(*arrays, strict=True)
        ]

    with pytest.MonkeyPatch.context() as patch:
        if partition_bytes:
            patch.setattr(byte_source, "MAX_UNSPLIT_TEXT_BYTES", 0)
            patch.setattr(byte_source, "MAX_IN_MEMORY_BYTES", 0)
            patch.setattr(text_reader, "PARTITION_BYTES", partition_bytes)
        try:
            source = open_source(path, list(roles))
            source.require_columns(roles)
        except hm.HatmatrixError as error:
            return str(error)
        if partition_bytes:
            assert len(source.partitions) > 1
            if not use_cache:  # As on a cluster, where each pass parses again.
                source.partitions[0].cache.clear()
        rows = source.fold(list(roles), partial(ListAccumulator, to_rows), ChunkingOptions())
    kinds = [source.columns[name].kind for name in roles]
    return [row for chunk in rows for row in chunk], kinds, sorted(source.notes)


def write_table(tmp_path, cells):
    lines = [
        f'{k % 7 + 0.5},"{cell}"\n' if "," in cell else f"{k % 7 + 0.5},{cell}\n"
        for k, cell in enumerate(cells)
    ]
    (tmp_path / "d.csv").write_text("y,v\n" + "".join(lines))
    return tmp_path / "d.csv"


SEGMENTS = {
    "a late decimal comma": ["12", "1.234", "0,5"],
    "a late sign of thousands": ["1,234", "7", "1,234.5"],
    "nothing shows the mark": ["12", "1,234", "7"],
    "two marks": ["0.5", "0.25", "0,5"],
    "mostly commas": ["0,5", "0,5", "0,5", "0.2"],
    "a season and then a month": ["2010-11", "2011-12", "2011-01"],
    "a late currency": ["5", "6", "$7"],
    "two currencies": ["$5", "$6", "€7"],
    "a late percent": ["0.2", "0.3", "5%"],
    "a late order of dates": ["01/02/2023", "03/04/2023", "04/13/2023"],
    "no order of dates": ["01/01/2023", "03/04/2023", "2023-05-06"],
    "two orders of dates": ["13/02/2023", "14/02/2023", "02/13/2023"],
    "a late time of day": ["2023-01-01", "2023-01-02", "2023-01-02 12:00:00"],
    "a late word": ["1", "2", "3", "refused"],
    "an early number": ["1", "a", "b", "c"],
    "a late missing value": ["1", "2.5", "n/a"],
    "nothing at first": ["", "NA", "north", "south"],
    "NA among later codes": ["NA", "ZA", "BW"],
    "a commoner spelling later": ["male", "Male", "Male", "female"],
    "codes that numbers would merge": ["1", "2", "01"],
    "T and then F": ["T", "T", "F"],
    "nothing at all": ["", "NA", ""],
}


@pytest.mark.parametrize("role", ["any", "number", "label"])
@pytest.mark.parametrize("case", SEGMENTS)
def test_last_partition_affects_the_type_of_all(case, role, tmp_path):
    path = write_table(tmp_path, np.repeat(SEGMENTS[case], 110).tolist())
    roles = {"y": "number", "v": role}
    assert read(path, roles, 900, use_cache=role != "number") == read(path, roles)


CELLS = sorted({cell for cells in SEGMENTS.values() for cell in cells})


@settings(max_examples=25)
@given(
    segments=st.lists(
        st.tuples(st.sampled_from(CELLS), st.integers(1, 90)), min_size=2, max_size=4
    ),
    role=st.sampled_from(["any", "number", "label", "text"]),
    use_cache=st.booleans(),
)
def test_partitioned_read_gives_identical_values_notes_and_errors(
    segments, role, use_cache, tmp_path
):
    path = write_table(
        tmp_path, [cell for cell, count in segments for _ in range(count)] + [""] * 120
    )
    roles = {"y": "number", "v": role}
    assert read(path, roles, 280, use_cache) == read(path, roles)


@pytest.mark.parametrize("empty", ["", '""'])
def test_empty_cells_stay_missing_when_text_is_parsed_again(empty, tmp_path):
    path = write_table(tmp_path, ["$5"] * 70 + ["south"] * 83 + [empty] * 120)
    roles = {"y": "number", "v": "any"}
    assert read(path, roles, 280, use_cache=False) == read(path, roles)


ROWS = [f"r{k},{k % 13 + 1},{k % 5}\n" for k in range(600)]
SUMS = [sum(k % 13 + 1 for k in range(600)), 1200]
TEXTS = {
    "title, units, totals and a footnote": [
        "Survey\n\nid,y,x\n,(kg),(m)\n", *ROWS, "Total,{},{}\n\nSource: made up\n".format(*SUMS)
    ],
    "totals first": ["id,y,x\n", "Total,{},{}\n".format(*SUMS), *ROWS],
    "unlabelled totals": ["id,y,x\n", *ROWS, ",{},{}\n".format(*SUMS)],
    "a false total": ["id,y,x\n", *ROWS, "Total,5,3\n"],
    "an early subtotal": ["id,y,x\n", *ROWS[:3], "Subtotal,6,3\n", *ROWS, "Grand total,1,1\n"],
    "repeated subtotals": [
        "id,y,x\n", *ROWS, "Total,{},{}\n".format(*SUMS), *ROWS[:3], "Total,6,3\n"
    ],
    "a firm named Total": ["id,y,x\n", *["Total,1,2\n", "Shell,3,1\n"] * 300, "Total,1,2\n"],
    "blank lines and comments": ["id,y,x\n", *(row + "\n# a remark\n" for row in ROWS)],
    "line breaks in quotes": ["id,y,x\n", *['"a\nb,1,2\n""c""\nd,3,4\ne",5,6\n', *ROWS[:2]] * 200],
    "inch marks": ["id,y,x\n", *(row.replace(",", '",', 1) for row in ROWS)],
    "a late ragged row": ["id,y,x\n", *ROWS, "a,1\n", *ROWS],
    "a late open quote": ["id,y,x\n", *ROWS, '"a,1,2\n', *ROWS],
    "cut short": ["id,y,x\n", *ROWS, "a,1"],
    "aligned": ["id   y   x\n", *(row.replace(",", "    ") for row in ROWS)],
}  # fmt: skip


@pytest.mark.parametrize("case", TEXTS)
def test_non_data_rows_and_errors_have_file_line_numbers(case, tmp_path):
    (path := tmp_path / "d.csv").write_text("".join(TEXTS[case]))
    roles = {"y": "number", "x": "any"}
    assert read(path, roles, 1500) == read(path, roles)


def test_encoding_is_detected_in_a_later_partition(tmp_path):
    path = tmp_path / "d.csv"
    path.write_bytes("".join(["id,y,x\n", *ROWS, "Süd,1,1\n", *ROWS[:50]]).encode("cp1252"))
    assert ["Süd"] in read(path, {"id": "any"}, 1500)[0]


def test_high_cardinality_errors_name_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(text_column, "MAX_DISTINCT_VALUES", 50)
    numbers, words = [f"{k}.5" for k in range(400)], [f"id{k}" for k in range(400)]
    for cells, message in [
        ([*numbers, "refused", *numbers], "holds numbers, but line 402 has 'refused'"),
        (words, "more than 50 distinct values"),
        (numbers + words[:45] * 9, r"line \d+"),
    ]:
        assert re.search(message, read(write_table(tmp_path, cells), {"v": "any"}, 1000))
