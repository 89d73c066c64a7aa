"""Run passes on Dask. Workers read their own partitions, and only accumulators are transferred."""

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NoReturn
lazy from concurrent.futures import CancelledError

lazy import cloudpickle
lazy import dask
lazy from dask import delayed
lazy from distributed import KilledWorker
lazy from distributed.comm import CommClosedError

from hatmatrix.data.partitioned import ThreadExecutor, without_values
from hatmatrix.data.source import Source
from hatmatrix.engine import driver
from hatmatrix.engine.accumulators import AccumulatorFactory
from hatmatrix.engine.progress import REFRESH_SECONDS, Progress
from hatmatrix.engine.threads import limit_blas_threads
from hatmatrix.errors import DataError, escape_nonprintable

_CACHED_FUNCTION_TYPE = type(cache(int))
_FAN_IN = 8
_TASKS_PER_THREAD = 4
_MAX_ITEMS_PER_SUBMISSION = 512


class DaskExecutor(ThreadExecutor):
    """The workers of a client or, with none, Dask's default scheduler."""

    is_distributed = True

    def __init__(self, client: Any) -> None:
        self._client = client

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        for first in range(0, len(items), _MAX_ITEMS_PER_SUBMISSION):
            batch = items[first : first + _MAX_ITEMS_PER_SUBMISSION]
            yield from self._compute([_make_task(function, item) for item in batch])

    def fold(self, partitions: Sequence[Any], factory: AccumulatorFactory) -> Any:
        """Each partition is a `driver.Partition` or a delayed one. Lost tasks are rerun."""
        sources: dict[int, Source] = {}
        serialized_factory = delayed(_serialize(factory, sources))
        tasks = [
            _make_task(_accumulate_partition, partition, serialized_factory)
            for partition in partitions
        ]
        if not tasks:
            return factory().finish()
        while len(tasks) > 1:
            groups = [tasks[k : k + _FAN_IN] for k in range(0, len(tasks), _FAN_IN)]
            tasks = [delayed(_merge_accumulators)(*group) for group in groups]
        try:
            return _deserialize(self._compute(tasks)[0], sources).finish()
        except _SourceUnavailableError:
            # The pass starts a nested pass, which only the client process can run.
            return driver.fold_partitions(
                [partial(_fetch_chunks, self._client, partition) for partition in partitions],
                factory,
            )

    def get_task_count(self, max_partitions: int) -> int:
        with self._translate_errors():
            return _TASKS_PER_THREAD * max(sum(self._client.nthreads().values()), 2)

    def _compute(self, tasks: list[Any]) -> list[Any]:
        if self._client is None:
            return list(dask.compute(*tasks))

        with self._translate_errors(), Progress(len(tasks) if len(tasks) > 1 else None) as progress:
            futures = self._client.compute(tasks)
            try:
                for done_count, future in enumerate(futures):
                    while not future.done():
                        progress.show(done_count)
                        with suppress(TimeoutError):
                            future.exception(REFRESH_SECONDS)
                    if future.status == "error":
                        future.result()
                return list(self._client.gather(futures))
            finally:
                for future in futures:
                    future.release()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        if self._client.status != "running":
            raise DataError(
                "the rows are on a Dask cluster whose client has been closed. Keep it open while "
                "the fit is in use, or save the fit first and load that."
            )
        try:
            yield
        except (KilledWorker, CancelledError, CommClosedError) as error:
            reason = escape_nonprintable(str(error)[:300])
            raise DataError(
                f"the Dask cluster could not finish reading the rows: {reason} Check the workers' "
                "logs and memory, and fit again."
            ) from error


def _make_task(function: Callable[..., Any], item: Any, *arguments: Any) -> Any:
    """Bind a non-delayed `item` to `function`, so that Dask does not search it for tasks."""
    if dask.is_dask_collection(item):
        return dask.delayed(function)(item, *arguments)
    return dask.delayed(partial(function, item))(*arguments)


def _accumulate_partition(partition: driver.Partition, factory: bytes) -> bytes:
    with limit_blas_threads():
        return _serialize(driver.accumulate_partition(partition, _deserialize(factory)))


def _merge_accumulators(first: bytes, *others: bytes) -> bytes:
    total = _deserialize(first)
    for other in others:
        total.merge(_deserialize(other))
    return _serialize(total)


def _fetch_chunks(client: Any, partition: Any) -> Any:
    return (partition if not hasattr(partition, "dask") else partition.compute(scheduler=client))()


class _SourceUnavailableError(Exception):
    """A task on a worker tried to read a source other than its own partition."""


class _SourceProxy(Source):
    """Replaces a source on a worker: it has the column types, and none of the rows."""

    def __init__(self, source: Source) -> None:
        self.key, self.label, self.size = id(source), source.label, source.size
        self.columns = {name: without_values(column) for name, column in source.columns.items()}
        self.names, self.is_distributed = list(self.columns), source.is_distributed

    def _open_columns(self, roles: Any) -> NoReturn:
        raise _SourceUnavailableError

    def head(self, names: Any, row_count: int) -> NoReturn:
        raise _SourceUnavailableError

    def fold(self, names: Any, factory: AccumulatorFactory, chunking: Any) -> NoReturn:
        raise _SourceUnavailableError

    def describe_row_location(self, row: int) -> NoReturn:
        raise _SourceUnavailableError


def _serialize(value: Any, sources: dict[int, Source] | None = None) -> bytes:
    """Pickle `value` with a proxy for each source, and add the originals to `sources`."""

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, _CACHED_FUNCTION_TYPE) and "<" in getattr(
                item, "__qualname__", "<"
            ):
                return cache, (item.__wrapped__,)  # A local function has no importable name.
            return super().reducer_override(item)

        def persistent_id(self, item: Any) -> Any:
            if isinstance(item, _SourceProxy):
                return pickle.dumps(item)
            if not isinstance(item, Source) or sources is None:
                return None
            sources[id(item)] = item
            return pickle.dumps(_SourceProxy(item))

    stream = io.BytesIO()
    Pickler(stream).dump(value)
    return stream.getvalue()


def _deserialize(payload: bytes, sources: dict[int, Source] | None = None) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, proxy_bytes: Any) -> Source:
            proxy: _SourceProxy = pickle.loads(proxy_bytes)
            return proxy if sources is None else sources[proxy.key]

    return Unpickler(io.BytesIO(payload)).load()
