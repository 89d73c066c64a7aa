"""The driver: run an accumulator over partitions on threads, and merge in order."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from contextvars import copy_context
from functools import partial
from itertools import islice
from typing import Any
lazy from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from hatmatrix.engine.accumulators import Accumulator, AccumulatorFactory
from hatmatrix.engine.progress import REFRESH_SECONDS, Progress
from hatmatrix.engine.threads import get_thread_count, limit_blas_threads

type Partition = Callable[[], Iterable[Any]]


def fold_partitions(partitions: Sequence[Partition], factory: AccumulatorFactory) -> Any:
    """Feed every block of every partition to an accumulator, and return its result.

    Each partition has its own accumulator and they merge in order, so the result is bitwise
    independent of the thread count.
    """
    if len(partitions) == 1:
        return accumulate_partition(partitions[0], factory).finish()

    stop, total = threading.Event(), None
    tasks = [partial(accumulate_partition, partition, factory, stop) for partition in partitions]
    with limit_blas_threads(), closing(iter_parallel(tasks, stop=stop)) as finished:
        for accumulator in finished:
            if total is None:
                total = accumulator
            else:
                total.merge(accumulator)
    return (total or factory()).finish()


def iter_parallel[T](
    tasks: Sequence[Callable[[], T]],
    description: str = "Reading the rows",
    stop: threading.Event | None = None,
) -> Generator[T]:
    """Run tasks on threads, and yield their results in order. `stop` is set on exit."""
    if len(tasks) == 1:
        yield tasks[0]()
        return

    threads = get_thread_count()
    # A pool per call leaves no thread that could break a later fork.
    pool = ThreadPoolExecutor(threads)
    submitted = (pool.submit(copy_context().run, _run_task, task) for task in tasks)
    try:
        with Progress(len(tasks), description) as progress:
            # A bounded queue limits the results in memory.
            pending = deque(islice(submitted, 2 * threads))
            for done in range(len(tasks)):
                progress.show(done)
                while not wait([pending[0]], REFRESH_SECONDS).done:
                    progress.show(done)
                pending.extend(islice(submitted, 1))
                yield pending.popleft().result()
    finally:
        if stop is not None:
            stop.set()
        pool.shutdown(cancel_futures=True)


def parallel_map[T](
    function: Callable[[Any], T], items: Iterable[Any], description: str = "Reading the rows"
) -> list[T]:
    """Return ``[function(item) for item in items]``, computed on the worker threads."""
    with limit_blas_threads():
        return list(
            iter_parallel(
                [partial(_call_without_warnings, function, item) for item in items], description
            )
        )


def _call_without_warnings[T](function: Callable[[Any], T], item: Any) -> T:
    with np.errstate(all="ignore"):
        return function(item)


def accumulate_partition(
    partition: Partition, factory: AccumulatorFactory, stop: threading.Event | None = None
) -> Accumulator:
    """Return a new accumulator updated with the blocks of `partition`."""
    accumulator = factory()
    # Missing and invalid values propagate as NaN and infinity, and are checked explicitly.
    with np.errstate(all="ignore"):
        for block in partition():
            if stop is not None and stop.is_set():
                break
            accumulator.update(block)
    return accumulator


def _run_task[T](task: Callable[[], T]) -> T:
    # Some BLAS libraries keep a separate thread count for each calling thread.
    with limit_blas_threads():
        return task()
