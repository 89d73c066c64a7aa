"""hatmatrix predict"""

import csv
import io
import json

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import hatmatrix as hm
from hatmatrix.cli import main


@pytest.fixture(scope="module")
def model(frame, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.json"
    hm.ols("y ~ x + g", frame, weights="w").save(path)
    return path


@pytest.fixture
def predict(capsys, model, tmp_path):
    """Run the command on a path or a text. Return its status, its output and its messages."""

    def predict(new, *options, model=model):
        if isinstance(new, str):
            (tmp_path / "new.csv").write_text(new, encoding="utf-8")
            new = tmp_path / "new.csv"
        return main(["predict", *map(str, (model, new, *options))]), *capsys.readouterr()

    return predict


def parse_csv(text):
    return list(csv.reader(io.StringIO(text, newline="")))


@pytest.mark.parametrize("after", ["csv", "parquet"])
@pytest.mark.parametrize("before", ["csv", "parquet"])
def test_batches_match_fit_predict(before, after, predict, model, frame, tmp_path, streamed):
    new, out = tmp_path / f"new.{before}", tmp_path / f"out.{after}"
    frame = frame.drop("day")
    frame.write_csv(new) if before == "csv" else frame.write_parquet(new, row_group_size=400)
    options = ["--interval", "prediction", "--level", "0.8", "--quantiles", "0.1,0.5"]
    assert predict(new, "--output", out, *options) == (0, "", "")
    actual = hm.load(model).predict(frame, interval="prediction", level=0.8, quantiles=[0.1, 0.5])
    written = (
        pl.read_parquet(out) if after == "parquet" else pl.read_csv(out, infer_schema_length=None)
    )
    assert_frame_equal(written, frame.hstack(actual), rel_tol=1e-12)


def test_input_columns_are_copied_verbatim(predict, tmp_path):
    text = (
        ",zip,x,g,when,when,prediction\n"
        '1,007,1.50,NORTH,01/02/2023,NA,"1,234"\n'
        "2,010,NA,west ,,x,\n"
    )
    _, stdout, stderr = predict(text)
    header, *rows = parse_csv(stdout)
    assert header == [
        "",
        "zip",
        "x",
        "g",
        "when",
        "when (2)",
        "prediction (input)",
        "prediction",
        "flag",
    ]
    assert [row[:7] for row in rows] == parse_csv(text)[1:]
    assert [row[8] for row in rows] == ["", "missing"]
    assert "'prediction (input)'" in stderr

    predict(text, "--output", tmp_path / "out.parquet")
    output = pl.read_parquet(tmp_path / "out.parquet")
    assert output.row(0)[:7] == (1, "007", 1.5, "NORTH", "01/02/2023", "NA", "1,234")


def test_the_last_row_can_decide_the_type_of_a_column(predict, tmp_path, streamed):
    text = "x,g,code,count\n" + "1,north,7,7\n" * 20_000 + "1.5,north,07,7\n"
    predict(text, "--output", tmp_path / "out.parquet")
    assert pl.read_parquet(tmp_path / "out.parquet").row(-1)[:4] == (1.5, "north", "07", 7)


def test_spreadsheet_formulas_are_escaped(predict):
    formulas = ["=1+1", "+A1", "-A1", "-1+1", "@SUM(A1)", "\t=1", " =1", "＝1"]
    safe = ["-5", "-1.5e-3", "+7", "-1.234,5", "-5%", "a=b"]
    text = "x,g,=cmd\n" + "".join(f'-1,north,"{cell}"\n' for cell in formulas + safe)
    header, *rows = parse_csv(predict(text)[1])
    assert header[2] == "'=cmd"
    assert [row[2] for row in rows] == [f"'{cell}" for cell in formulas] + safe
    assert {row[0] for row in rows} == {"-1"}


def test_unseen_levels_get_one_warning(predict, frame, streamed):
    new = frame.with_columns(pl.col("g").replace("west", "mars"))
    status, stdout, stderr = predict(new.write_csv())
    count = (new["g"] == "mars").sum()
    assert (status, stdout.count("unseen level"), stderr.count("warning")) == (0, count, 1)
    assert f"'mars' of 'g' ({count:,} rows)" in stderr


def test_options_may_come_before_the_file(model, tmp_path, capsys):
    (new := tmp_path / "new.csv").write_text("x,g,w\n1,north,1\n")
    assert main(["predict", str(model), "--quantiles", "0.1,0.9", str(new)]) == 0
    assert "q0.1,q0.9" in capsys.readouterr().out


def test_json_lists_the_rows(predict):
    actual = json.loads(predict("id,x,g\n007,1,north\n8,,west\n", "--json")[1])
    assert [(row["id"], row["x"], row["flag"]) for row in actual] == [
        ("007", 1, None),
        ("8", None, "missing"),
    ]


def test_names_are_never_patterns(predict):
    text = "*,^a.*$,x,g\n=1,b,1,north\n"
    assert parse_csv(predict(text)[1])[1][:2] == ["'=1", "b"]
    (row,) = json.loads(predict(text, "--json")[1])
    assert (row["*"], row["^a.*$"]) == ("=1", "b")


def test_no_rows_give_a_header(predict, tmp_path):
    assert predict("x,g\n")[:2] == (0, "x,g,prediction,flag\n")
    assert json.loads(predict("x,g\n", "--json")[1]) == []
    predict("x,g\n", "--output", tmp_path / "out.parquet")
    assert pl.read_parquet(tmp_path / "out.parquet").shape == (0, 4)


def test_several_files_are_matched_by_name(predict, tmp_path):
    (other := tmp_path / "other.csv").write_text("g,note,x\nwest,hello,2\n")
    rows = parse_csv(predict("x,g\n1,north\n", other)[1])
    assert [row[:3] for row in rows] == [
        ["x", "g", "note"],
        ["1", "north", ""],
        ["2", "west", "hello"],
    ]


def test_inputs_are_never_overwritten(predict, model, tmp_path):
    (directory := tmp_path / "parts").mkdir()
    (part := directory / "a.csv").write_text("x,g\n1,north\n")
    (link := tmp_path / "link.csv").symlink_to(part)
    before = model.read_bytes()
    for new, out in [(part, part), (part, link), (directory, part), (part, model)]:
        status, _, stderr = predict(new, "--output", out)
        assert (status, "also an input" in stderr) == (2, True)
    assert (part.read_text(), model.read_bytes()) == ("x,g\n1,north\n", before)


def test_late_error_keeps_existing_output(predict, frame, tmp_path, streamed):
    (out := tmp_path / "out.csv").write_text("old")
    text = frame.select("x", "g", "w").write_csv() + "1,north,-1\n"
    status, _, stderr = predict(text, "--output", out, "--interval", "prediction")
    assert (status, out.read_text()) == (2, "old")
    assert "line 3002" in stderr
    assert {path.name for path in tmp_path.iterdir()} == {"new.csv", "out.csv"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--output", "out.xlsx"], "must end in .csv or .parquet"),
        (["--output", "out.csv", "--json"], "just one"),
        (["--quantiles", "half"], "fractions"),
        (["--interval", "predicton"], "Did you mean 'prediction'"),
        (["--interval", "prediction"], "weighted by 'w'"),
    ],
)
def test_invalid_options_give_status_2(options, message, predict):
    status, stdout, stderr = predict("x,g\n1,north\n", *options)
    assert (status, stdout) == (2, "")
    assert message in stderr


@pytest.mark.parametrize(
    "levels",
    [
        ["male", "Male", " MALE", "female", "NA", "Male", "n/a"],
        ["ZA", "NA", "BW", ""],
        ["Aa", "AA", "aa", "New  York", "New York", "New York"],
    ],
)
def test_the_training_file_predicts_as_it_was_fitted(levels, predict, tmp_path):
    rows = [f"{k % 11 + k / 9},{level}\n" for k, level in enumerate(levels * 5)]
    (path := tmp_path / "train.csv").write_text("y,g\n" + "".join(rows))
    fit = hm.ols("y ~ g", path)
    fit.save(tmp_path / "m.json")
    stdout = pl.read_csv(predict(path, model=tmp_path / "m.json")[1].encode())
    used = fit.observations()
    for actual in (fit.predict(path), stdout):
        np.testing.assert_allclose(actual["prediction"].gather(used["row"]), used["fitted"])
        assert (actual["flag"] == "missing").sum() == fit.dropped
