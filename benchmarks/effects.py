"""Time the average effects of all 10 inputs against marginaleffects, and against our own fit.

Run ``python benchmarks/effects.py [ROWS [--no-peer]]``. The peer is timed once, since it is slow.
"""

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import harness
import numpy as np
import polars as pl

import hatmatrix as hm

NAMES = [f"x{k}" for k in range(10)]
FORMULAS = {
    "x0 × the other nine": f"y ~ x0 * ({' + '.join(NAMES[1:])})",
    "five pairs": "y ~ " + " + ".join(f"x{k} * x{k + 1}" for k in range(0, 10, 2)),
    "all pairs": f"y ~ ({' + '.join(NAMES)})^2",
}


def make_data(row_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10, row_count))
    y = x.sum(axis=0) + x[0] * x[1] + rng.normal(size=row_count)
    return pl.DataFrame({"y": y, **dict(zip(NAMES, x, strict=True))})


def time_peer(formula, data, expected):
    """Time `avg_slopes` on a fit that has its covariance already."""
    script = Path(__file__).with_name("effects_peer.py")
    with tempfile.TemporaryDirectory() as directory:
        data.write_parquet(path := Path(directory, "rows.parquet"))
        command = [sys.executable, "-m", "uv", "run", "--quiet", "--script", script, formula, path]
        seconds, estimates, se = json.loads(subprocess.check_output(command))
    np.testing.assert_allclose(estimates, expected["estimate"], rtol=1e-6)
    np.testing.assert_allclose(se, expected["se"], rtol=1e-2)
    return seconds


def main():
    data = make_data(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
    has_peer = bool(find_spec("uv")) and "--no-peer" not in sys.argv
    if not has_peer:
        print("marginaleffects is skipped.")
    harness.print_header(
        ["Interactions", "Fit, ms", "Effects, ms", "Effects / fit", "Peer, s", "Speedup"]
    )
    for index, (label, formula) in enumerate(FORMULAS.items()):
        fit = hm.ols(formula, data)
        seconds, _, fit_seconds = harness.compare_timings(
            lambda fit=fit: fit.estimate_effects().to_frame(),
            {"fit": lambda formula=formula: hm.ols(formula, data).to_frame()},
            rtol=None,
            rounds=3,
        )
        cells = [
            label,
            *(f"{1e3 * s:.0f}" for s in (fit_seconds, seconds)),
            f"{seconds / fit_seconds:.1f}",
        ]
        if has_peer and not index:
            expected = fit.estimate_effects(variance="conditional").to_frame()
            peer_seconds = time_peer(formula, data, expected)
            cells += [f"{peer_seconds:.1f}", f"{peer_seconds / seconds:,.0f}×"]
        harness.print_row(cells)


if __name__ == "__main__":
    main()
