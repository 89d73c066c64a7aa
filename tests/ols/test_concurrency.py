"""Fits may be made from several threads at once, and in other processes."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import hatmatrix as hm
from hatmatrix.engine import threads

rng = np.random.default_rng(0)
DATA = {"x": rng.normal(size=300_000), "g": rng.integers(20, size=300_000)}
DATA["y"] = DATA["x"] + rng.normal(size=300_000)
FORMULA = "y ~ x + C(g)"


def test_concurrent_fits_agree_and_restore_blas_threads():
    expected = dict(hm.ols(FORMULA, DATA).se)
    before = [library["num_threads"] for library in threadpool_info()]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda _: dict(hm.ols(FORMULA, DATA).se), range(8)))
    assert actual == [expected] * 8
    assert [library["num_threads"] for library in threadpool_info()] == before


HALF_IMPORTED = """
import sys, types, hatmatrix as hm
sys.modules |= {name: types.ModuleType(name) for name in ("pandas", "polars", "pyarrow")}
print(hm.ols("y ~ x", {"x": [1.0, 2.0, 4.0], "y": [2.0, 4.0, 8.0]}).coef["x"])
"""


def test_partially_imported_library_is_ignored():
    slope = subprocess.check_output([sys.executable, "-c", HALF_IMPORTED])
    assert float(slope) == pytest.approx(2)


def test_fit_is_returned_from_subprocess():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        actual = pool.submit(hm.ols, FORMULA, DATA).result()
    assert str(actual) == str(hm.ols(FORMULA, DATA))


FORKING = """
import multiprocessing, sys, numpy, hatmatrix as hm
arrays = {"x": numpy.arange(1e5), "y": numpy.arange(1e5) % 7}
hm.ols("y ~ x", arrays), hm.ols("y ~ x", sys.argv[1])
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply(hm.ols, ("y ~ x", arrays)).n)
    pool.apply(hm.ols, ("y ~ x", sys.argv[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_forked_process_fits_arrays_and_refuses_files_where_it_would_hang(tmp_path):
    (tmp_path / "data.csv").write_text("x,y\n1,2\n2,1\n3,5\n")
    command = [sys.executable, "-c", FORKING, str(tmp_path / "data.csv")]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ran.stdout == "100000\n"
    assert "get_context('spawn')" in ran.stderr


OVERLAPPING_LIMITS = """
from concurrent.futures import ThreadPoolExecutor
import scipy.linalg
from threadpoolctl import threadpool_info
from hatmatrix.engine.threads import limit_blas_threads

def print_thread_counts():
    print({library["num_threads"] for library in threadpool_info()})

first, second = limit_blas_threads(), limit_blas_threads()
with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b:
    print_thread_counts()
    a.submit(first.__enter__).result(), b.submit(second.__enter__).result()
    a.submit(first.__exit__, None, None, None).result()
    print_thread_counts()
    b.submit(second.__exit__, None, None, None).result()
    print_thread_counts()
"""


def test_blas_limit_is_restored_by_a_thread_that_did_not_set_it():
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    output = subprocess.check_output([sys.executable, "-c", OVERLAPPING_LIMITS], env=environment)
    before, during, after = output.split()
    assert (during, after) == (b"{1}", before)


def test_python_cpu_count_sets_the_thread_count():
    code = "from hatmatrix.engine.threads import *; print(get_thread_count())"
    environment = os.environ | {"PYTHON_CPU_COUNT": "1", "HATMATRIX_THREADS": ""}
    assert int(subprocess.check_output([sys.executable, "-c", code], env=environment)) == 1


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        (
            "3:cpu,cpuacct:/docker/1f",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cgroup_quota_caps_the_thread_count(tmp_path, monkeypatch, membership, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": f"4:memory:/\n{membership}", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.delenv("HATMATRIX_THREADS", raising=False)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(threads, "read_cpu_quota", partial(threads.read_cpu_quota, str(tmp_path)))
    assert threads.get_thread_count() == expected
