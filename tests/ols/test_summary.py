"""What a fit shows people, in Python and on the command line."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hatmatrix as hm
from hatmatrix.cli import main

PENGUINS = str(Path(__file__).parents[2] / "examples/penguins.csv")
FORMULA = "body_mass_g ~ flipper_length_mm + species + sex"


def test_summary_reports_formula_counts_and_rmse():
    fit = hm.ols(FORMULA, PENGUINS)
    for words in (
        FORMULA,
        "333 rows used",
        "11 dropped",
        "sex 11",
        "HC3",
        f"{fit.cv_rmse:.1f}",
        "intercept-only",
    ):
        assert words in str(fit)


def test_wide_summary_is_truncated():
    rng = np.random.default_rng(0)
    data = {"X": rng.normal(size=(900, 60)), "g": np.arange(900) % 90, "y": rng.normal(size=900)}
    data |= {f"a rather long name for column {k}": rng.normal(size=900) for k in range(40)}
    lines = str(hm.ols("y ~ C(g) + . - g", data)).splitlines()
    assert len(lines) <= 32
    assert max(map(len, lines)) <= 100


def test_names_are_escaped_in_text_and_html(table_b):
    name = "<script>\x1b[2J"
    fit = hm.ols("y ~ .", {name: table_b["x"], "y": table_b["y"]})
    assert name in fit.coef
    assert "\x1b" not in str(fit)
    assert "<script>" not in fit._repr_html_()


def test_results_are_read_only(table_b):
    fit = hm.ols("y ~ x", table_b)
    with pytest.raises(TypeError):
        fit.coef["x"] = 0
    with pytest.raises(AttributeError):
        fit.n = 0


def test_misspelt_names_suggest_the_nearest(table_b):
    with pytest.raises(hm.OptionError, match="'weights'"):
        hm.ols("y ~ x", table_b, weight="w")
    with pytest.raises(hm.OptionError, match="'classical'"):
        hm.ols("y ~ x", table_b, cov="clasical")
    with pytest.raises(KeyError, match="'Intercept'"):
        hm.ols("y ~ x", table_b).coef["intercept"]


def test_json_contains_coefficient_table(capsys):
    assert main(["fit", PENGUINS, FORMULA, "--json", "--cov", "hc1", "--weights", "year"]) == 0
    printed, fit = (
        json.loads(capsys.readouterr().out),
        hm.ols(FORMULA, PENGUINS, cov="HC1", weights="year"),
    )
    assert printed["coefficients"] == fit.to_frame().to_dicts()
    assert (printed["n"], printed["dropped"], printed["cv_rmse"]) == (333, 11, fit.cv_rmse)


def test_json_writes_nan_as_null(capsys):
    main(["fit", PENGUINS, "body_mass_g ~ year + I(2 * year)", "--json"])
    assert json.loads(capsys.readouterr().out)["coefficients"][2]["estimate"] is None


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["fit", PENGUINS, "body_mass_g ~ specie"], "Did you mean 'species'"),
        (["fit", PENGUINS, "body_mass_g ~ (year"], "bracket"),
        (["fit", "absent.csv", "y ~ x"], "absent.csv"),
        (["fit", PENGUINS, FORMULA, "--wieghts", "year"], "'--weights'"),
        (["fit", PENGUINS, FORMULA, "--level", "95"], "0.95"),
        (["fit", PENGUINS, "body_mass_g", "~", "year"], "quotes"),
        (["fti"], "'fit'"),
    ],
)
def test_invalid_arguments_exit_with_status_2(arguments, words, capsys):
    with pytest.raises(SystemExit) as stopped:
        sys.exit(main(arguments))
    printed = capsys.readouterr()
    assert (stopped.value.code, printed.out) == (2, "")
    assert words in printed.err


def test_small_fit_imports_no_large_library():
    heavy = ["numba", "pandas", "matplotlib", "sklearn", "scipy.stats", "pyarrow", "dask"]
    program = (
        f"import sys; from hatmatrix.cli import main; main(['fit', {PENGUINS!r}, {FORMULA!r}]);"
        f"print([name for name in {heavy} if name in sys.modules])"
    )
    printed = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert printed.stdout.splitlines()[-1] == "[]"
