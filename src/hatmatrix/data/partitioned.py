"""Sources whose rows are never all in memory: each pass reads their partitions again."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NoReturn

from hatmatrix.data.columns import Column, to_column
from hatmatrix.data.source import Chunk, ChunkingOptions, Source, compute_chunk_bounds, split_range
from hatmatrix.engine import driver
from hatmatrix.engine.accumulators import AccumulatorFactory

type Partition = Callable[[], Iterable[Any]]
"""Yields frames of consecutive rows."""


class ThreadExecutor:
    """Runs tasks on threads in this process. `DaskExecutor` has the same interface."""

    is_distributed = False

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        return driver.iter_parallel(
            [partial(function, item) for item in items], "Reading the columns"
        )

    def fold(self, partitions: Sequence[driver.Partition], factory: AccumulatorFactory) -> Any:
        return driver.fold_partitions(partitions, factory)

    def get_task_count(self, max_partitions: int) -> int:
        return max_partitions


class PartitionedSource(Source):
    """A table in partitions. `columns` holds only the types; `fold` and `head` read the values."""

    def __init__(self, executor: ThreadExecutor) -> None:
        super().__init__()
        self.is_distributed = executor.is_distributed
        self._executor = executor
        self._starts = [0]

    @abstractmethod
    def _get_partitions(self, names: Sequence[str]) -> Sequence[Partition]: ...

    def _set_partition_sizes(self, sizes: Iterable[int]) -> None:
        self._starts = [0, *accumulate(sizes)]
        self.size = self._starts[-1]

    def _get_nonempty_partitions(self, names: Sequence[str]) -> list[tuple[int, Partition]]:
        """Return the index of the first row, and the partition, for each partition with rows."""
        # If `names` is empty, any column serves to count the rows.
        partitions = self._get_partitions(names or list(self.columns)[:1])
        ranges = zip(pairwise(self._starts), partitions, strict=True)
        return [(start, partition) for (start, stop), partition in ranges if start < stop]

    def _get_types(self, names: Sequence[str]) -> dict[str, Column]:
        return {name: without_values(self.columns[name]) for name in names}

    def head(self, names: Sequence[str], row_count: int) -> Chunk:
        (chunk,) = self._executor.map(
            partial(read_first_chunk, self._get_types(names), row_count),
            self._get_nonempty_partitions(names)[:1],
        )
        return chunk

    def fold(
        self, names: Sequence[str], factory: AccumulatorFactory, chunking: ChunkingOptions
    ) -> Any:
        partitions, types = self._get_nonempty_partitions(names), self._get_types(names)
        task_count = min(len(partitions), self._executor.get_task_count(chunking.max_partitions))
        tasks = [
            partial(iter_chunks, types, chunking.max_rows, partitions[start:stop])
            for start, stop in split_range(len(partitions), max(task_count, 1))
        ]
        return self._executor.fold(tasks, factory)


def iter_chunks(
    types: Mapping[str, Column], max_rows: int, partitions: Sequence[tuple[int, Partition]]
) -> Generator[Chunk]:
    """Yield the chunks of `partitions`, each of which comes with the index of its first row."""
    for start, partition in partitions:
        for frame in partition():
            columns = {n: to_column(frame[n], n).conform_to(types[n]) for n in types}
            for a, b in pairwise(compute_chunk_bounds(len(frame), max_rows) if len(frame) else ()):
                yield Chunk(start + a, b - a, {n: c.read(a, b) for n, c in columns.items()})
            start += len(frame)


def read_first_chunk(
    types: Mapping[str, Column], max_rows: int, partition: tuple[int, Partition]
) -> Chunk:
    with closing(iter_chunks(types, max_rows, [partition])) as chunks:
        start, size, columns = next(chunks)
    return Chunk(
        start, min(size, max_rows), {n: values[:max_rows] for n, values in columns.items()}
    )


def without_values(column: Column) -> Column:
    """Return the kind and metadata of `column`, with no reference to its values."""
    return column._replace(read=_raise_unreadable)


def _raise_unreadable(start: int, stop: int) -> NoReturn:
    raise NotImplementedError("the columns of a partitioned source are read by `fold` and `head`")
