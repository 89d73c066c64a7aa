"""The choice between a primitive's NumPy implementation and its compiled kernel.

Importing Numba takes about 0.4 s, which a small job never recovers. The choice depends on sizes
alone, never on what is already imported, so a repeated call gives the same bits.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

KERNEL_MIN_CELLS = 1 << 17
_SINGLE_JOB_FACTOR = 16

_workload_cells = ContextVar("workload_cells", default=0)
_is_single_job = ContextVar("is_single_job", default=False)


def should_use_kernel(cell_count: int = 0) -> bool:
    """Return whether `cell_count` input values, or the enclosing workload, justify a kernel."""
    threshold = KERNEL_MIN_CELLS * (_SINGLE_JOB_FACTOR if _is_single_job.get() else 1)
    return max(cell_count, _workload_cells.get()) >= threshold


def declare_workload(cell_count: int) -> AbstractContextManager[object]:
    """Declare that the enclosed calls are batches of a job with `cell_count` values in total."""
    return _workload_cells.set(cell_count)


@contextmanager
def declare_single_job(is_single_job: bool = True) -> Iterator[None]:
    """Declare that the process exits after the enclosed job, so no later job amortizes Numba."""
    with _is_single_job.set(is_single_job):
        yield
