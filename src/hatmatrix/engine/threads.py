"""The worker thread count, and the limit on BLAS's own threads."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

lazy import threadpoolctl

from hatmatrix.errors import OptionError, quote


def get_thread_count() -> int:
    """Return HATMATRIX_THREADS if set, else the process's CPU count, capped by any CPU quota."""
    setting = os.environ.get("HATMATRIX_THREADS")
    if not setting:
        return math.ceil(min(os.process_cpu_count() or 1, read_cpu_quota()))
    if not setting.isdecimal() or int(setting) < 1:
        raise OptionError(f"HATMATRIX_THREADS must be an integer >= 1, got {quote(setting)}.")
    return int(setting)


@cache
def read_cpu_quota(root: str = "/") -> float:
    """Return the smallest quota, in CPUs, of the process's cgroup (v1 or v2) and its ancestors."""
    quota, memberships = math.inf, []
    with suppress(OSError):
        memberships = Path(root, "proc/self/cgroup").read_text("latin-1").splitlines()
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        cgroup = PurePosixPath(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            directory = Path(root, "sys/fs/cgroup", controllers, ancestor)
            # With no quota the file is absent, or holds "max" or -1.
            with suppress(OSError, ValueError):
                text = " ".join((directory / name).read_text("ascii") for name in names)
                runtime, period = map(int, text.split())
                quota = min(quota, runtime / period) if runtime > 0 else quota
    return quota


class _ProcessLimits:
    """The active limits on BLAS libraries whose thread count is process-wide."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.limits: list[int] = []
        self.original: dict[str, tuple[Any, int]] = {}

    def apply(self) -> None:
        for library, thread_count in self.original.values():
            library.set_num_threads(min([thread_count, *self.limits]))
        if not self.limits:
            self.original.clear()
        # threadpoolctl ignores other threads' calls until the thread that set a limit releases it.
        threadpoolctl.OpenBLASController.clear_controlling_thread()


_process_limits = _ProcessLimits()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process_limits.__init__)  # type: ignore[misc]


@contextmanager
def limit_blas_threads(limit: int = 1) -> Iterator[None]:
    """Cap BLAS's threads, which spin after each call on cores that the workers need.

    Calls may nest, and overlap across threads: the last to exit restores the original counts.
    """
    state, thread_local = _process_limits, []
    libraries = threadpoolctl.get_cached_controller().select(user_api="blas").lib_controllers
    with state.lock:
        for library in libraries:
            if library.internal_api == "mkl" or vars(library).get("threading_layer") == "openmp":
                thread_local.append((library, library.num_threads))
                library.set_num_threads(min(limit, library.num_threads))
            else:
                state.original.setdefault(library.filepath, (library, library.num_threads))
        limits = state.limits
        limits.append(limit)
        state.apply()
    try:
        yield
    finally:
        for library, thread_count in thread_local:
            library.set_num_threads(thread_count)
        with state.lock:
            limits.remove(limit)
            state.apply()
