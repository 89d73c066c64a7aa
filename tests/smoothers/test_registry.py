"""Smoothers are found by name and imported on first use."""

import json
import subprocess
import sys

import pytest

import hatmatrix as hm
from hatmatrix.serialization import model_file


@pytest.mark.parametrize("name", ["kernel ridge", "Kernel-Ridge", "kernel_ridge", "KERNELRIDGE"])
def test_name_ignores_case_and_separators(name, table_b):
    assert type(hm.smooth("y ~ x", table_b, name).smoother) is hm.KernelRidge


def test_resolving_one_smoother_imports_no_other():
    code = f"""
import sys, hatmatrix as hm
hm.smooth("y ~ x", dict(x=[1, 2], y=[1, 2]), "knn")
print([name in sys.modules for name in {[c.__module__ for c in (hm.KNN, hm.Spline, hm.Tree)]}])
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.strip() == "[True, False, False]"


@pytest.mark.parametrize("kind", ["this", "..this", "hatmatrix.cli"])
def test_model_file_cannot_name_a_module(kind, table_b, tmp_path):
    path = tmp_path / "fit.json"
    hm.smooth("y ~ x", table_b, "constant").save(path)
    model_file.write(path, {**json.loads(path.read_text())["model"], "smoother": kind})
    with pytest.raises(hm.ModelFileError, match="smoother is unknown"):
        hm.load(path)
    assert "this" not in sys.modules
