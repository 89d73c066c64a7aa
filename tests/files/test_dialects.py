"""Each way of laying out one table gives that table, or an error that gives the location."""

import bz2
import gzip
import io
import lzma
import zipfile

import pytest
from opened import open_table

from hatmatrix.errors import DataError

CLEAN = "y,x,g\n1.5,1,a\n3.25,-2,b\n2.5,3,é\n5,4,a\n"
TABLE = {"y": [1.5, 3.25, 2.5, 5], "x": [1, -2, 3, 4], "g": ["a", "b", "é", "a"]}
HEADER, ROWS = CLEAN.split("\n", 1)


def make_zip(text):
    compressed = io.BytesIO()
    with zipfile.ZipFile(compressed, "w") as archive:
        archive.writestr("inner.csv", text)
    return compressed.getvalue()


def format_lines(template, text=CLEAN):
    return "".join(template.format(*line.split(",")) + "\n" for line in text.splitlines())


SAME = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " "),
    "aligned right": format_lines("{:>8}{:>5}{:>4}"),
    "aligned left": format_lines("{:<8}{:<5}{:<4}"),
    "aligned with tabs": format_lines("{}\t\t{} \t{}"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "cr crlf": CLEAN.replace("\n", "\r\r\n"),
    "no last line break": CLEAN.rstrip(),
    "all quoted": format_lines('"{}","{}","{}"'),
    "padded": format_lines(" {} , {} , {} "),
    "padded quotes": format_lines('{}, {}, "{}" '),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "write.csv": '"","y","x","g"\n"1",1.5,1,"a"\n"2",3.25,-2,"b"\n"3",2.5,3,"é"\n"4",5,4,"a"\n',
    "write.table": '"y" "x" "g"\n"1" 1.5 1 "a"\n"2" 3.25 -2 "b"\n"3" 2.5 3 "é"\n"4" 5 4 "a"\n',
    "printed frame": "     y  x g\n1 1.50  1 a\n2 3.25 -2 b\n3 2.50  3 é\n4 5.00  4 a\n",
    "savetxt": "# " + CLEAN.replace(",", " "),
    "savetxt commas": "# " + CLEAN,
    "title": 'Survey of y, x and "g\n\n' + CLEAN,
    "padded title": "Survey,,\n,,\n" + CLEAN,
    "comments": "# model: y ~ x + g\n# y,x,g\n" + CLEAN.replace("\n2.5", '\n# 5" later\n2.5'),
    "group names": "Outcome,Inputs,\n" + CLEAN,
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n") + ",,\n  \n",
    "leading columns": format_lines(",,{},{},{}"),
    "trailing separators": format_lines("{},{},{},"),
    "trailing on rows": HEADER + "\n" + format_lines("{},{},{},", ROWS),
    "trailing on header": HEADER + ",\n" + ROWS,
    "header case": " Y ,X,G\n" + ROWS,
    "markdown": "```\n| y | x | g |\n|---|---|---|\n"
    + format_lines("| {} | {} | {} |", ROWS)
    + "```",
    "nfd": CLEAN.replace("é", "e\u0301"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "cp1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode(), 1),
    "xz": lzma.compress(CLEAN.encode()),
    "zip": make_zip(CLEAN),
}


@pytest.mark.parametrize("form", SAME)
def test_all_dialects_give_identical_columns(form, save, read):
    assert read(SAME[form], "y x g") == (TABLE, [])
    assert read(SAME[form], "x") == ({"x": TABLE["x"]}, [])
    assert open_table(save(SAME[form]), ["y", "x", "g"]).names == ["y", "x", "g"]


@pytest.mark.parametrize("form", ["clean", "semicolons", "title", "write.csv", "aligned right"])
def test_a_misspelt_name_still_finds_the_header(form, save):
    assert open_table(save(SAME[form]), ["yy", "a"]).names == ["y", "x", "g"]


def test_cells_keep_their_separators_line_breaks_and_quotes(read):
    text = 'y,g\n1,"a,b"\n2,"c\nd"\n3,"e ""f"""\n4,5" pipe\n5,"g \\"h\\" i"\n6,7" pipe\n'
    levels = ["a,b", "c\nd", 'e "f"', '5" pipe', 'g "h" i', '7" pipe']
    assert read(text, "y g")[0] == {"y": [1, 2, 3, 4, 5, 6], "g": levels}
    assert read(text, "y")[0] == {"y": [1, 2, 3, 4, 5, 6]}


def test_aligned_values_may_hold_single_spaces(read):
    text = "y    city       x\n1    New York   3\n2    Rome       4\n"
    assert read(text, "city x")[0] == {"city": ["New York", "Rome"], "x": [3, 4]}


def test_one_column_of_decimal_commas_is_not_two_columns(read):
    assert read("y\n1,5\n2,25\n3,5\n", "y")[0] == {"y": [1.5, 2.25, 3.5]}


def test_names_are_never_patterns(read):
    assert read("x^2,*,^a.*$\n1,2,3\n", "x^2 * ^a.*$")[0] == {"x^2": [1], "*": [2], "^a.*$": [3]}


def test_a_name_in_another_case_must_match_one_column_only(save):
    path = save("Age,AGE,Wage\n1,2,3\n")
    assert open_table(path, ["age", "wage"]).names == ["Age", "AGE", "wage"]


def test_a_row_is_not_blank_while_an_unused_column_is_filled(read):
    assert read("id,y\n1,2\n2,\n,\n3,4\n", "y")[0] == {"y": [2, None, 4]}


def test_a_hash_starts_a_comment_only_where_it_cannot_be_a_value(read):
    text = "id,y\n1,2\n#2,9\n# one, two\n#N/A,5\n3,4\n4,6\n5,7\n"
    assert read(text, "y")[0] == {"y": [2, 5, 4, 6, 7]}
    assert read("id,y\n1,2\n#2,9\n3,4\n", "id:label y")[0] == {"id": [1, 3], "y": [2, 4]}
    assert read("id,y\n#1,2\n#2,9\n", "y")[0] == {"y": [2, 9]}


def test_row_location_counts_titles_blank_lines_and_line_breaks(save):
    table = open_table(save('Title\n\ny,g\n1,"a\nb"\n\n2,c\n'), ["y", "g"])
    table.require_columns({"y": "any"})
    assert [table.describe_row_location(0), table.describe_row_location(1)] == ["line 4", "line 7"]


@pytest.mark.parametrize("roles", ["y", "y x z"])
@pytest.mark.parametrize(("line", "fields"), [("1,2", 2), ("1,234,5,6", 4), ("1,2,3,", 4)])
@pytest.mark.parametrize("before", [1, 5000])
def test_a_ragged_row_is_refused_whichever_columns_are_read(before, line, fields, roles, read):
    text = "y,x,z\n" + "1,2,3\n" * before + line + "\n4,5,6\n" * 3
    with pytest.raises(DataError, match=f"line {before + 2} of data.csv has {fields} fields"):
        read(text, roles)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (" \n\n", "is empty"),
        ("y,x,z\n1,2,3\n4,5", "line 3 .* truncated"),
        ('y,g\n1,"a\n2,b\n', "line 2 .* quote that is not closed"),
        ("y,x,y\n1,2,3\n", "columns 1 and 3 are both named 'y'"),
        ("y,x\n1,2,5\n2,3,5\n3,4,5\n", "line 2 .* 3 fields where the table has 2"),
        (bytes(range(256)) * 4, "is binary"),
        ("y,x\n1,2\n".encode("utf-16-le"), "--encoding utf-16-le"),
        ("<!DOCTYPE html><p>Sign in", "a web page"),
        (gzip.compress(CLEAN.encode())[:-12], "damaged or truncated"),
    ],
)
def test_malformed_file_error_names_cause(content, message, read):
    with pytest.raises(DataError, match=message):
        read(content, "y")


def test_other_encodings_can_be_named(read):
    assert read("y,g\n1,Łódź\n".encode("cp1250"), "g", encoding="cp1250")[0] == {"g": ["Łódź"]}
    with pytest.raises(DataError, match=r"line 2 of data\.csv is not 'utf-8' text"):
        read("y,g\n1,Łódź\n".encode("cp1250"), "g", encoding="utf-8")
