"""The kernel cache is keyed on the content of everything that is compiled in."""

import os
import subprocess
import sys

KERNEL_MODULE = """
from example.constants import OFFSET
from example.helpers import scale
from hatmatrix.engine.kernels.jit import kernel

@kernel
def evaluate(x):
    return scale(x) + OFFSET
"""
HELPER_MODULE = """
from hatmatrix.engine.kernels.jit import helper

@helper
def scale(x):
    return {} * x
"""


def test_kernel_is_recompiled_only_when_a_helper_or_constant_changes(tmp_path):
    package = tmp_path / "example"
    package.mkdir()

    def run_kernel(factor, offset, mtime):
        helpers, constants = HELPER_MODULE.format(factor), f"OFFSET = {offset}"
        sources = {
            "__init__": "",
            "main": KERNEL_MODULE,
            "helpers": helpers,
            "constants": constants,
        }
        for name, source in sources.items():
            (package / f"{name}.py").write_text(source)
            os.utime(package / f"{name}.py", (mtime, mtime))
        code = "from example.main import evaluate as f; print(f(10), len(f.stats.cache_hits))"
        output = subprocess.check_output([sys.executable, "-B", "-c", code], cwd=tmp_path)
        return tuple(map(int, output.split()))

    assert run_kernel(2, 1, mtime=1e9) == (21, 0)
    assert run_kernel(3, 1, mtime=1e9) == (31, 0)
    assert run_kernel(3, 2, mtime=1e9) == (32, 0)
    assert run_kernel(3, 2, mtime=2e9) == (32, 1)
