"""An install in which nothing can be cached still works."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import hatmatrix

SCRIPT = """
import numpy as np, hatmatrix as hm

x, noise = np.random.default_rng(0).normal(size=(2, 50_000))
fit = hm.ols("y ~ x", {"x": x, "y": 2 * x + noise})
fit.plot().savefig("plot.png")
hm.report(fit, "report.html", smoothers=["linear"])
print(hm.__file__, round(fit.coef["x"], 1), sep="\\n")
"""


def test_large_fits_plots_and_reports_need_no_writable_package_or_home(tmp_path):
    package = tmp_path / "site" / "hatmatrix"
    shutil.copytree(
        Path(hatmatrix.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    # Permissions would not stop root, but a file in place of a directory stops everyone.
    for module in package.rglob("__init__.py"):
        module.with_name("__pycache__").touch()
    (home := tmp_path / "home").touch()
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA_", "XDG_", "MPLCON"))}
    ran = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=tmp_path,
        env=kept | {"HOME": str(home), "PYTHONPATH": str(package.parent)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert ran.stdout.splitlines() == [str(package / "__init__.py"), "2.0"], ran.stderr
    assert ran.stderr.count("until NUMBA_CACHE_DIR names a writable directory") == 1
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "</html>" in (tmp_path / "report.html").read_text("utf-8")
