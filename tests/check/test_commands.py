import html
import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import hatmatrix as hm
from hatmatrix.cli import main
from hatmatrix.report import context

PENGUINS = str(Path(__file__).parents[2] / "examples" / "penguins.csv")
FORMULA = "body_mass_g ~ flipper_length_mm + sex"


def test_medium_fit_skips_kernels_and_gives_equal_standard_errors(tmp_path):
    path, rng = tmp_path / "data.csv", np.random.default_rng(0)
    x, y = rng.normal(size=(2, 20_000))
    pl.DataFrame({"x": x, "y": y, "g": rng.integers(30, size=len(x))}).write_csv(path)
    script = "import sys; from hatmatrix.cli import main; main(); sys.exit('numba' in sys.modules)"
    arguments = ["fit", path, "y ~ x + C(g)", "--json"]
    printed = json.loads(subprocess.check_output([sys.executable, "-c", script, *arguments]))
    expected_se = list(hm.ols("y ~ x + C(g)", path).se.values())
    np.testing.assert_allclose(
        [row["se"] for row in printed["coefficients"]], expected_se, rtol=1e-10
    )


def test_fit_ends_with_the_verdict_and_loads_nothing_heavy():
    heavy = {"numba", "matplotlib", "scipy.stats", "scipy.interpolate", "jinja2"}
    script = (
        f"import sys; from hatmatrix.cli import main; main(['fit', {PENGUINS!r}, {FORMULA!r}]); "
        f"sys.exit(sorted({heavy!r} & set(sys.modules)) or 0)"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "\nCheck: the linear model misses a curve in flipper" in process.stdout
    assert max(map(len, process.stdout.splitlines())) <= 88


@pytest.mark.parametrize(
    ("rows", "formula", "message"),
    [
        (5, "y ~ x", "not run, because it needs"),
        (50, "I(2 * x) ~ x", "not run, because the fit is perfect"),
        (1_000, "y ~ C(g)", "not run on so many"),
        (20_000, "y ~ x", "random rows: no sign"),
    ],
)
def test_check_summary_gives_the_skip_reason(rows, formula, message, tmp_path, capsys):
    x, y = np.random.default_rng(0).normal(size=(2, rows))
    pl.DataFrame({"x": x, "y": y, "g": np.arange(rows) // 3}).write_csv(tmp_path / "data.csv")
    assert main(["fit", str(tmp_path / "data.csv"), formula]) == 0
    assert message in " ".join(capsys.readouterr().out.partition("\nCheck")[2].split())


def test_check_command_matches_python(capsys):
    check = hm.ols(FORMULA, PENGUINS).check()
    assert main(["check", PENGUINS, FORMULA]) == 0
    assert capsys.readouterr().out == f"{check}\n"
    assert main(["check", PENGUINS, FORMULA, "--json"]) == 0
    actual = json.loads(capsys.readouterr().out)
    assert (actual["p"], actual["suggestion"]["formula"]) == (check.p, check.formula)
    assert actual["terms"] == check.to_frame().to_dicts()


def test_report_contains_the_command_that_reproduces_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(context, "_compare_smoothers", lambda *_: "left out of this test")
    monkeypatch.chdir(tmp_path)
    (data := tmp_path / "my data.csv").write_bytes(Path(PENGUINS).read_bytes())
    arguments = ["report", str(data), FORMULA, "--cov", "HC1", "--missing=-99", "--output"]
    assert main([*arguments, str(data)]) == 2
    assert "also an input" in capsys.readouterr().err
    assert data.read_bytes() == Path(PENGUINS).read_bytes()

    page = tmp_path / "page.html"
    assert main([*arguments, str(page)]) == 0
    first = page.read_text("utf-8")
    assert str(tmp_path) not in first
    page.unlink()
    command = html.unescape(first.rpartition("<pre>")[2].partition("</pre>")[0])
    assert main(shlex.split(command)[1:]) == 0
    assert page.read_text("utf-8") == first


@pytest.fixture
def series(tmp_path, monkeypatch):
    """Writes series.csv and noise.npy, and returns the covariance matrix."""
    monkeypatch.chdir(tmp_path)
    rng, t = np.random.default_rng(0), np.arange(120)
    covariance = 0.6 ** abs(t - t[:, None])
    x, errors = rng.normal(size=120), rng.multivariate_normal(0 * t, covariance)
    pl.DataFrame({"t": t, "x": x, "y": x + errors, "c": t % 3 + 1}).write_csv("series.csv")
    np.save("noise.npy", covariance)
    return covariance


@pytest.mark.parametrize("options", [["--ar1", "t", "--rho", "0.6"], ["--noise", "noise.npy"]])
def test_gls_command_solves_the_normal_equations(options, series, capsys):
    assert main(["fit", "series.csv", "y ~ x", "--json", *options]) == 0
    actual = [row["estimate"] for row in json.loads(capsys.readouterr().out)["coefficients"]]
    data = pl.read_csv("series.csv")
    design = np.column_stack([np.ones(120), data["x"]])
    weighted = np.linalg.solve(series, design).T
    np.testing.assert_allclose(actual, np.linalg.solve(weighted @ design, weighted @ data["y"]))
    assert main(["fit", "series.csv", "y ~ x", *options]) == 0
    assert capsys.readouterr().out.startswith("Generalized least squares")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--rho", "0.5"], "Add --ar1"),
        (["--noise", "series.csv"], "not a numeric .npy file"),
        (["--noise", "noise.npy", "--save", "noise.npy"], "also an input"),
        (["--smoother", "ridge", "--cov", "HC1"], "least squares"),
    ],
)
def test_invalid_model_options_give_status_2(options, message, series, capsys):
    assert main(["fit", "series.csv", "y ~ x", *options]) == 2
    assert message in capsys.readouterr().err


def test_compare_command_takes_counts(series, capsys):
    options = ["--smoother", "linear", "--counts", "c", "--json"]
    assert main(["compare", "series.csv", "y ~ x", *options]) == 0
    assert json.loads(capsys.readouterr().out)["n"] == 240


def test_smoother_counts_equal_repeated_rows(series, capsys):
    options = ["--smoother", "ridge(alpha=3)", "--counts", "c", "--save", "model.json"]
    assert main(["fit", "series.csv", "y ~ x", *options]) == 0
    data = pl.read_csv("series.csv")
    repeated = data[np.repeat(np.arange(120), data["c"])]
    expected = hm.smooth("y ~ x", repeated, hm.Ridge(alpha=3))
    assert dict(hm.load("model.json").coef) == pytest.approx(dict(expected.coef))


@pytest.mark.parametrize(
    ("make_fit", "expected"),
    [
        (lambda _: hm.gls("y ~ x", "series.csv", hm.AR1("t")), "the later two thirds of t"),
        (lambda noise: hm.gls("y ~ x", "series.csv", noise), "given covariance matrix"),
        (lambda _: hm.smooth("y ~ x", "series.csv", "ridge", counts="c"), "a fifth of the rows"),
    ],
)
def test_report_python_call_reproduces_the_page(make_fit, expected, series):
    hm.report(make_fit(series), page := Path("page.html"), smoothers=["linear"])
    text = page.read_text("utf-8")
    assert expected in text
    page.unlink()
    exec(html.unescape(text.rpartition("<pre>")[2].partition("</pre>")[0]), {"noise": series})
    assert page.read_text("utf-8") == text
