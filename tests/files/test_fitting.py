"""A messy file fits as the clean table does, from Python and from the command line."""

import json
import subprocess
import sys

import numpy as np
import pytest

import hatmatrix as hm

Y = [1200.5, 3400.25, 2100.0, 5300.75, 4050.5, 7900.0, 6400.25, 9100.5]
X = [1, 2, 3, 4, 5, 6, 7, 8]
SOUTH = [0, 1, 0, 0, 1, 1, 0, 1]
EXPECTED = np.linalg.lstsq(np.column_stack([np.ones(8), X, SOUTH]), Y, rcond=None)[0]

MESSY = """Umsätze 2023;;;
;;;
Firma; Y ;x;region
A;1.200,50 €;1;Nord
B;3.400,25 €;2;Süd
C;2.100,00 €;3;nord

D;5.300,75 €;4;Nord
E;4.050,50 €;5;Süd
F;7.900,00 €;6; Süd
G;#N/A;9;Süd
H;6.400,25 €;7;Nord
I;9.100,50 €;8;Süd
Summe;39.452,75 €;45;
""".replace("\n", "\r\n").encode("cp1252")


def run_command(*arguments, stdin=b""):
    program = [sys.executable, "-c", "from hatmatrix.cli import main; raise SystemExit(main())"]
    return subprocess.run([*program, "fit", *map(str, arguments)], input=stdin, capture_output=True)


def test_messy_file_matches_clean_fit_with_notes(save):
    fit = hm.ols("y ~ x + region", save(MESSY))
    assert list(fit.coef) == ["Intercept", "x", "region[Süd]"]
    np.testing.assert_allclose(list(fit.coef.values()), EXPECTED, rtol=1e-10)
    assert (fit.n, fit.dropped) == (8, 1)
    summary = " ".join(str(fit).split())
    for note in ["line 14, which holds totals", "'#N/A' as missing", "'nord' as 'Nord'"]:
        assert note in summary


def test_command_reads_messy_file_from_stdin():
    output = json.loads(run_command("-", "y ~ x + region", "--json", stdin=MESSY).stdout)
    estimates = [row["estimate"] for row in output["coefficients"]]
    np.testing.assert_allclose(estimates, EXPECTED, rtol=1e-10)


def test_suggested_flags_resolve_ambiguities(save):
    rows = ["1,000;01/01/2023", "2,000;01/02/2023", "x;01/03/2023", "4,500;01/04/2023"]
    path = save("\n".join(["y;day", *rows]))
    result = run_command(path, "y ~ day")
    assert result.returncode == 2
    assert b"--missing x" in b" ".join(result.stderr.split())

    flags = ["--missing", "x", "--decimal", ",", "--date-format", "%m/%d/%Y", "--encoding", "utf-8"]
    output = json.loads(run_command(path, "y ~ day", "--json", *flags).stdout)
    slope = np.polyfit([1, 2, 4], [1, 2, 4.5], 1)[0]
    assert output["coefficients"][1]["estimate"] == pytest.approx(slope, rel=1e-10)


def test_fit_error_reports_file_line_number(save):
    with pytest.raises(hm.HatmatrixError, match="line 6"):
        hm.ols("y ~ log(x)", save("Title\ny,x\n1,1\n\n2,2\n3,0\n5,4\n"))
