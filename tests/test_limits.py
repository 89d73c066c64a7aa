"""Input far past each stated limit is refused, in a process that could not hold the job."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")

SCRIPT = """
import json, resource, sys

resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))

import numpy as np, scipy.sparse
import hatmatrix as hm
from hatmatrix import theory

def rows(n, levels=2):
    x, y = np.random.default_rng(0).normal(size=(2, n))
    return {"x": x, "y": y, "t": np.arange(n), "g": np.arange(n) % levels}

def wide(n, p):
    return {"X": np.random.default_rng(0).normal(size=(n, p)), "y": np.arange(n)}

def file(name, start, size=None):
    with open(name, "w") as opened:
        opened.write(start)
        opened.truncate(size)
    return name

few, many = rows(50), rows(1_000_000, 600)
for job in json.load(sys.stdin):
    try:
        eval(job)
        print("no error", flush=True)
    except Exception as error:
        print(f"{type(error).__name__}: {error}".replace("\\n", " "), flush=True)
"""

# Each job, its error, and the limit or cause that the message must name.
REFUSALS = [
    ('hm.ols("y ~ C(t)", many)', "LimitError", "8,000 levels"),
    ('hm.ols("y ~ C(g):C(t %% 599)", many)', "LimitError", "8,000"),
    ('hm.ols("y ~ X", wide(3, 100_000))', "LimitError", "8,000"),
    ('hm.ols("y ~ .^50", {f"x{k}": [1] for k in range(99)} | {"y": [1]})', "LimitError", "8,000"),
    ('hm.ols("y ~ " + "x + " * 10**6 + "x", few)', "LimitError", "200,000"),
    ('hm.ols("y ~ I(" + "-" * 5_000 + "x)", few)', "LimitError", "60 deep"),
    ('hm.ols("y ~ poly(x, 1000000000)", few)', "FormulaError", "30"),
    ('hm.ols("y ~ bs(x, df = 1000000000)", few)', "FormulaError", "200"),
    ('hm.ols("y ~ x", file("a.csv", "x," * 500_000 + "y\\n" + "1," * 500_000 + "1\\n"))',
     "LimitError", "100,000 columns"),
    ('hm.ols("y ~ x", few).inference().test("x = 0," * 10**6)', "LimitError", "100,000"),
    ("hm.Bootstrap(draws=10**9)", "OptionError", "100,000"),
    ('hm.ols("y ~ x", {**few, "c": [10**9] * 50}, counts="c", cov=hm.Bootstrap())',
     "LimitError", "1e+12"),
    ('hm.ols("y ~ C(g)", many).influence()', "LimitError", "500,000,000"),
    ('hm.ols("y ~ x", many).prediction_weights(many)', "LimitError", "2 GB"),
    ('hm.ols("y ~ x", few).explain(many, top=50)', "LimitError", "20,000,000"),
    ('hm.ols("y ~ x", many).explain(many)', "LimitError", "5e+11"),
    ('hm.ols("y ~ x", few).predict(many, quantiles=np.arange(1, 999) / 999)',
     "LimitError", "500,000,000"),
    ('hm.ols("y ~ C(g)", rows(9_000, 1_500), cov=hm.Bootstrap(draws=10**5))',
     "LimitError", "1e+14"),
    ('hm.gls("y ~ C(g)", many | {"t": many["x"]}, hm.AR1("t"))', "LimitError", "250,000,000"),
    ('hm.gls("y ~ x", many, scipy.sparse.eye(1_000_000))', "LimitError", "30,000"),
    ('hm.smooth("y ~ x + C(g)", many, hm.KNN())', "LimitError", "100,000,000"),
    ('hm.smooth("y ~ X", wide(600, 500), hm.Kernel(degree=2))', "LimitError", "70"),
    ('hm.smooth("y ~ X", wide(50, 2_000), hm.Spline())', "LimitError", "300"),
    ('hm.smooth("y ~ x", rows(100_000), hm.Forest(trees=5_000))', "LimitError", "100,000,000"),
    ('hm.load(file("huge.json", "{", 10**10))', "LimitError", "2 GB"),
    ('hm.load(file("data.csv", "x,y", 19 * 10**8))', "ModelFileError", "not a model file"),
    ("theory.Moments.of(wide(3, 100_000))", "LimitError", "8,000"),
    ("theory.wiener(np.eye(1, 10**6)[0])", "LimitError", "5,000"),
    ('theory.beta_bernoulli(many["g"][:, None], many["g"])', "LimitError", "10,000,000"),
    ('theory.bias_variance("y ~ x", many, hm.Linear(), 0)', "LimitError", "10,000,000,000"),
    ('theory.bias_variance("y ~ C(g)", many, hm.Linear(), 0)', "LimitError", "100,000,000"),
    ('theory.bias_variance("y ~ x", few, hm.Linear(), 0, draws=10**9)', "LimitError", "50,000,000"),
]  # fmt: skip


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    # Each thread reserves memory, so the cap would otherwise depend on the number of cores.
    threads = dict.fromkeys(
        ["OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS", "HATMATRIX_THREADS"], "2"
    )
    ran = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        input=json.dumps([job for job, _, _ in REFUSALS]),
        cwd=tmp_path_factory.mktemp("limits"),
        env=os.environ | threads,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.splitlines()


def test_each_refusal_names_its_limit_within_two_gigabytes(outcomes):
    mismatches = [
        (job, outcome)
        for (job, error, pattern), outcome in zip(REFUSALS, outcomes, strict=True)
        if not (outcome.startswith(f"{error}: ") and pattern in outcome)
    ]
    assert not mismatches
