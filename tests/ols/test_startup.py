"""The command imports only what a small fit needs, and SciPy stays usable afterwards."""

import subprocess
import sys

import pytest

import hatmatrix as hm

SCRIPT = """
import sys
from hatmatrix.cli import program

assert program() == 0
unused = {"scipy.linalg", "scipy.special", "numba", "hatmatrix.prediction.predictor"}
assert not unused & sys.modules.keys(), unused & sys.modules.keys()

import numpy as np
import scipy.linalg
import scipy.special
from hatmatrix.engine.scipy_routines import lapack, special

assert special.stdtr is scipy.special.stdtr and lapack.dpotrf is scipy.linalg.lapack.dpotrf
np.testing.assert_allclose(scipy.linalg.solve([[2.0]], [1.0]), [0.5])
"""


def test_small_fit_does_not_import_scipy_packages(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("x,y\n" + "".join(f"{k},{k * k % 17}\n" for k in range(200)))
    command = [sys.executable, "-c", SCRIPT, "fit", str(path), "y ~ x"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "200 rows used" in result.stdout


@pytest.mark.parametrize("line", ["5,7", "", "# note", "5", '5,"7'])
def test_parsing_while_numba_loads_gives_the_same_outcome(line, tmp_path, monkeypatch):
    path, rows = tmp_path / "rows.csv", [f"{k},{k * k % 17}" for k in range(500)]
    path.write_text("\n".join(["x,y", *rows[:300], line, "3,NA", *rows[300:], ""]))

    def describe_outcome():
        try:
            return str(hm.ols("y ~ x", path))
        except hm.DataError as error:
            return str(error)

    expected = describe_outcome()
    monkeypatch.setattr("hatmatrix.data.readers.delimited.will_load_numba", lambda _: True)
    assert describe_outcome() == expected
