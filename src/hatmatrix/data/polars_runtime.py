"""Process-level concerns of Polars: its import time, and its threads after a fork."""

import importlib.util
import os
import sys
import threading
from contextlib import suppress
from functools import cache

lazy import numpy as np
lazy import polars as pl

from hatmatrix.errors import DataError

_IMPORT_PID = os.getpid()
_PROBE_TIMEOUT_SECONDS = 3
_PF_FORKNOEXEC = 0x40


def import_polars_lazily() -> None:
    """Import Polars in less than half the time, by deferring its submodules until their use.

    Likewise for two large NumPy packages that SciPy imports and nothing uses. This briefly changes
    the interpreter's import mode, so only the command may call it.
    """
    _ = np.ndarray  # NumPy itself is imported as usual.
    mode = sys.get_lazy_imports()
    sys.set_lazy_imports("all")
    try:
        _ = pl.Series, pl.DataFrame, pl.LazyFrame, pl.scan_csv, pl.col
    finally:
        sys.set_lazy_imports(mode)
    for name in {"numpy.f2py", "numpy.testing"} - sys.modules.keys():
        if (spec := importlib.util.find_spec(name)) and spec.loader:
            spec.loader = importlib.util.LazyLoader(spec.loader)
            sys.modules[name] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            setattr(np, name.partition(".")[2], module)


def check_polars_threads() -> None:
    """Raise if a fork has lost Polars' threads, where a query would wait for them forever."""
    if "polars" in sys.modules and not _can_run_query(os.getpid()):
        raise DataError(
            "Polars, which reads files and frames, cannot run in a process forked from one that "
            "had used it. Start workers with multiprocessing.get_context('spawn') or 'forkserver'."
        )


@cache
def _can_run_query(pid: int) -> bool:
    """Only a probe tells a parent that used Polars from one that merely imported it."""
    if pid == _IMPORT_PID and not _is_forked():
        return True
    probe = threading.Thread(target=lambda: pl.read_csv(b"a\n1\n").sort("a"), daemon=True)
    probe.start()
    probe.join(_PROBE_TIMEOUT_SECONDS)
    return not probe.is_alive()


def _is_forked() -> bool:
    """Ask Linux, since the fork may have preceded the import of this module."""
    with suppress(OSError), open("/proc/self/stat", "rb") as stream:
        return bool(int(stream.read().rpartition(b")")[2].split()[6]) & _PF_FORKNOEXEC)
    return False
