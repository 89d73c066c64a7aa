"""No command or writer destroys an input, truncates an output silently, or leaks a row or path."""

import io
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import hatmatrix as hm
from hatmatrix.cli import main

rng = np.random.default_rng(0)
DATA = pl.DataFrame(
    {
        "y": rng.normal(size=60),
        "x": rng.normal(size=60),
        "t": range(60),
        "is_ceo": [1] + [0] * 59,
        "g": ["a"] * 30 + ["b"] * 30,
        "h": ["u", "v"] * 15 + ["u"] * 29 + ["v"],
    }
)
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX links, signals or limits")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """`table` has no suffix, so only its identity can protect it."""
    monkeypatch.chdir(tmp_path)
    Path("parts/nested").mkdir(parents=True)
    for name in ("table", "d.csv", "parts/nested/a.csv"):
        DATA.write_csv(name)
    hm.ols("y ~ x", DATA).save("model", include_data=True)


def read_tree():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


COMMANDS = {
    "fit": lambda data, output: ["fit", data, "y ~ x", "--save", output],
    "report": lambda data, output: ["report", data, "y ~ x", "--output", output],
    "predict": lambda data, output: ["predict", "model", data, "--output", output],
    "explain": lambda data, output: ["explain", "model", data, "--output", output],
}
COLLISIONS = [
    ("table", "table/", "also an input"),
    ("table", "absent/../table", "also an input"),
    ("table", "symlink", "also an input"),
    ("symlink", "table", "also an input"),
    ("table", "hardlink", "also an input"),
    ("-", "table", "also an input"),
    ("linked", "parts/nested/a.csv", "also an input"),
    ("parts", "parts/p.csv", "inside an input directory"),
    ("parts/", "linked/nested/p.csv", "inside an input directory"),
    ("linked", "parts/nested/p.csv", "inside an input directory"),
]


@posix_only
@pytest.mark.parametrize(("data", "output", "message"), COLLISIONS)
def test_no_writer_alters_an_input(data, output, message, capsys, monkeypatch):
    Path("symlink").symlink_to("table")
    Path("hardlink").hardlink_to("table")
    Path("linked").mkdir()
    Path("linked/nested").symlink_to("../parts/nested")
    before = read_tree()
    with open("table") as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        for make_arguments in COMMANDS.values():
            assert main(make_arguments(data, output)) == 2
            assert message in capsys.readouterr().err
        fit = hm.ols("y ~ x", data)
        for write in (fit.save, lambda path: hm.report(fit, path)):
            with pytest.raises(hm.OptionError, match=message):
                write(output)
    assert read_tree() == before


def test_inputs_of_unknown_origin_are_protected(monkeypatch):
    before = read_tree()
    with pytest.raises(hm.OptionError, match="is a data file"):
        hm.ols("y ~ x", pl.scan_csv("d.csv")).save("d.csv")
    with pytest.raises(hm.OptionError, match="is a model file"):
        hm.report(hm.load("model"), "model")
    assert main(["predict", "model", "d.csv", "--output", "./model/"]) == 2
    assert read_tree() == before


def test_input_is_protected_after_chdir(monkeypatch):
    fit = hm.ols("y ~ x", "table")
    monkeypatch.chdir("parts")
    with pytest.raises(hm.OptionError, match="also an input"):
        fit.save("../table")


@pytest.mark.parametrize(("data", "output"), [("d.csv", "d.csv"), ("parts", "parts/p.csv")])
def test_stdout_redirected_to_an_input_is_refused(data, output, capsys, monkeypatch):
    with open(output, "a") as stdout:
        before = read_tree()
        monkeypatch.setattr("sys.stdout", stdout)
        assert main(["predict", "model", data]) == 2
    assert "standard output is redirected" in capsys.readouterr().err
    assert read_tree() == before


class LimitedFile(io.RawIOBase):
    """An unbuffered file that takes 7 bytes at a time, and fails at `capacity`."""

    def __init__(self, capacity):
        self.content, self.capacity = b"", capacity

    def writable(self):
        return True

    def write(self, data):
        if len(self.content) >= self.capacity:
            raise OSError(27, "File too large")
        self.content += bytes(data[:7])
        return len(data[:7])


@pytest.mark.parametrize(
    "arguments",
    [
        ["predict", "model", "d.csv"],
        ["predict", "model", "d.csv", "--json"],
        ["explain", "model", "d.csv"],
        ["fit", "d.csv", "y ~ x"],
        ["fit", "d.csv", "y ~ x", "--json"],
    ],
)
def test_short_writes_are_completed_and_failed_writes_reported(arguments, capsys, monkeypatch):
    main(arguments)
    expected = capsys.readouterr().out
    for capacity, status in [(np.inf, 0), (100, 2)]:
        file = LimitedFile(capacity)
        monkeypatch.setattr("sys.stdout", io.TextIOWrapper(file, "utf-8", write_through=True))
        assert main(arguments) == status
        assert (file.content.decode() == expected) == (status == 0)
    assert "cannot write to standard output: File too large" in capsys.readouterr().err
    monkeypatch.setattr("sys.stdout", None)
    assert main(arguments) == 2


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_device_gives_one_message():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "hatmatrix", "predict", "model", "d.csv"]
        process = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)
    assert "No space left" in process.stderr


@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_termination_signal_removes_the_temporary_file(name):
    before = read_tree()
    script = (
        f"import os, signal, hatmatrix as hm; signal.signal(signal.{name}, signal.SIG_DFL);"
        f"os.fsync = lambda _: signal.raise_signal(signal.{name}); hm.load('model').save('model')"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -getattr(signal, name)
    assert read_tree() == before


def test_save_restores_signal_handlers():
    before = signal.getsignal(signal.SIGTERM)
    hm.load("model").save("copy")
    assert signal.getsignal(signal.SIGTERM) == before


def test_predict_reports_rows_without_a_prediction(capsys):
    hm.ols("y ~ x + g", DATA).save("model")
    Path("new.csv").write_text("x,g\n0,a\n99,a\n,a\n,b\n0,q\n")
    assert main(["predict", "model", "new.csv", "--output", "out.csv"]) == 0
    assert "no prediction for 3 rows: 2 missing, 1 unseen level." in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--smoother", "--weights", "--cov", "--sheet", "--output"])
def test_repeated_option_is_an_error(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["report", "d.csv", "y ~ x", option, "a", f"{option}=b"])
    assert f"{option} is repeated" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make_fit", "terms"),
    [
        (lambda: hm.ols("y ~ x + is_ceo", DATA), "'is_ceo'"),
        (lambda: hm.ols("y ~ x + g * h", DATA, cov="classical"), "'g:h'"),
        (lambda: hm.ols("y ~ x + is_ceo", DATA, cov=hm.HAC("t")), "'is_ceo'"),
        (lambda: hm.gls("y ~ x + is_ceo", DATA, hm.AR1("t", 0.8)), "'is_ceo'"),
        (
            lambda: hm.gls(
                "y ~ x + is_ceo", DATA.with_columns(t=np.roll(range(60), 30)), hm.AR1("t", 0.8)
            ),
            "'is_ceo'",
        ),
        (lambda: hm.smooth("y ~ x + is_ceo", DATA, hm.Ridge(alpha=5)), "'is_ceo'"),
        (lambda: hm.smooth("y ~ x + t + I(t^2)", DATA[1:4], hm.Ridge(alpha=5)), "'x'"),
        (lambda: hm.smooth("y ~ x + is_ceo", DATA, hm.Spline()), "'is_ceo'"),
        (
            lambda: hm.smooth("I(y + 50 * is_ceo) ~ t", DATA, hm.Tree(leaves=2, min_leaf=1)),
            "'t'",
        ),
    ],
)
def test_save_refuses_unit_leverage_rows(make_fit, terms):
    fit = make_fit()
    with pytest.raises(hm.ModelFileError, match=f"leverage 1, through {terms}.*allow_identifying"):
        fit.save("fit.json")
    assert not Path("fit.json").exists()
    fit.save("fit.json", allow_identifying=True)
    assert str(hm.load("fit.json")) == str(pickle.loads(pickle.dumps(fit))) == str(fit)


def test_fit_command_saves_unit_leverage_rows_on_request():
    arguments = ["fit", "d.csv", "y ~ is_ceo", "--save", "fit.json"]
    options = ([], ["--allow-identifying"], ["--include-data"])
    assert [main([*arguments, *more]) for more in options] == [2, 0, 0]


@pytest.mark.parametrize("data", [["parts"], ["parts/nested/a.csv", "parts/private/a.csv"]])
def test_directory_names_stay_out_of_reports_and_model_files(data):
    Path("parts/private").mkdir()
    DATA[1:].write_csv("parts/private/a.csv")
    fit = hm.ols("y ~ x + is_ceo", data)
    assert "nested/a.csv" in " ".join(fit.notes)
    fit.save("fit.json", include_data=True)
    hm.report(fit, "page.html", smoothers=["linear"])
    for name in ("fit.json", "page.html"):
        text = Path(name).read_text("utf-8")
        assert "a.csv" in text
        assert not any(directory in text for directory in ("parts/", "nested", "private"))


@pytest.mark.parametrize("smoother", ["tree", "boosting"])
def test_saved_tree_model_holds_no_least_squares_coefficients(smoother, tmp_path):
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=200), "is_ceo": np.eye(200)[0], "salary": rng.normal(50, 5, 200)}
    data["salary"][0] = 987.0
    fit = hm.smooth("salary ~ x + is_ceo", data, smoother)
    fit.save(tmp_path / "model.json")
    loaded = hm.load(tmp_path / "model.json")
    leverage_model = loaded.predictor.extrapolation_detector.leverage_model
    assert not leverage_model.get_coefficients().any()
    assert not leverage_model.solution.working_coefficients.any()
    new = {"x": [0.0, 0.0, 9.0], "is_ceo": [0.0, 1.0, 0.0]}
    assert loaded.predict(new).equals(fit.predict(new))
