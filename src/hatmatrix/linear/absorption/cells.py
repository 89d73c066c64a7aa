"""The first pass: the distinct combinations of levels, which are called cells."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, reduce
from typing import Any, NamedTuple, Self, cast

import numpy as np

from hatmatrix.engine import driver
from hatmatrix.engine.block import Block
from hatmatrix.engine.factorize import factorize_keys
from hatmatrix.engine.kernels import level_codes
from hatmatrix.engine.threads import get_thread_count
from hatmatrix.errors import DataError, quote
from hatmatrix.linear.absorption.levels import KeyReader, LevelIndex, combine_keys, index_levels

_MIN_MERGED_ROWS = 1 << 20
MIN_PARALLEL_CELLS = 200_000
_pool: ContextVar[ThreadPoolExecutor | None] = ContextVar("pool", default=None)


class _Part(NamedTuple):
    first_row: int | None  # None once equal cells are merged
    keys: list[np.ndarray]
    counts: np.ndarray | None
    moments: np.ndarray | None


class Cells(NamedTuple):
    """Combinations of levels. One may repeat, since merging is skipped where it saves little.

    Attributes
    ----------
    codes : ndarray of shape (factors, cells)
    counts : ndarray of shape (cells,) or None
        The number of rows. None stands for ones, as it does for `moments`.
    moments : ndarray of shape (v, v, cells) or None
        The weighted cross-products of 1 and the v - 1 slope variables.
    sizes, cell_counts : list of ndarray
        The rows and the cells in each level of each factor.
    spans : dict or None
        If each cell is one row: the range of cells of each block, by the index of its first row.
    """

    indexes: list[LevelIndex]
    codes: np.ndarray
    counts: np.ndarray | None
    moments: np.ndarray | None
    sizes: list[np.ndarray]
    cell_counts: list[np.ndarray]
    spans: dict[int, slice] | None

    def count_components(self, first: int, second: int) -> int:
        sizes = len(self.indexes[first]), len(self.indexes[second])
        return level_codes.count_components(
            self.codes[first], sizes[0], self.codes[second], sizes[1]
        )

    def is_nested(self, inner: int, outer: int) -> bool:
        """Return whether each level of factor `inner` lies within one level of `outer`."""
        count = len(self.indexes[inner])
        return inner == outer or (
            count >= len(self.indexes[outer])
            and level_codes.is_function_of(self.codes[inner], count, self.codes[outer])
        )


@contextmanager
def reuse_thread_pool() -> Iterator[None]:
    """Let `map_tasks` reuse its threads, since starting them takes as long as an iteration."""
    thread_count = get_thread_count() - 1
    with ThreadPoolExecutor(thread_count or 1) as pool, _pool.set(pool if thread_count else None):
        yield


def map_tasks[T](function: Callable[[Any], T], items: Iterable[Any], size: int) -> list[T]:
    """Map on threads if `size` cells repay them."""
    if size < MIN_PARALLEL_CELLS:
        return list(map(function, items))
    if (pool := _pool.get()) is None:
        return driver.parallel_map(function, items, "Absorbing the fixed effects")
    tasks = [partial(function, item) for item in items]
    futures = [pool.submit(task) for task in tasks[1:]]
    first = tasks[0]()
    # This thread takes over the tasks that have not started, from the last.
    pairs = zip(tasks[:0:-1], futures[::-1], strict=True)
    taken = [task() if future.cancel() else None for task, future in pairs]
    results = zip(futures, taken[::-1], strict=True)
    return [
        first,
        *(cast(T, own) if future.cancelled() else future.result() for future, own in results),
    ]


class CellAccumulator:
    """Accumulates the keys of the rows, and merges equal ones whenever that halves the memory."""

    def __init__(self, reader: KeyReader) -> None:
        self._reader = reader
        self._parts: list[_Part] = []
        self._size, self._limit = 0, _MIN_MERGED_ROWS

    def update(self, block: Block) -> None:
        reader, weights = self._reader, block.total_weights
        if not reader.is_plain:
            for node, mask in reader.find_undefined(block.extras).items():
                raise DataError(
                    f"{quote(node.label)} is undefined or infinite in row "
                    f"{block.row_indices[mask.argmax()]} (counting from 0). Correct or remove it."
                )
        moments = None if weights is None else weights[None, None]
        if reader.slopes:
            terms = reader.read_variables(block.extras)
            moments = terms[:, None] * (terms if weights is None else terms * weights)
        keys = [reader.read_keys(factor, block.extras) for factor in reader.factors]
        self._add_parts([_Part(int(block.positions[0]), keys, block.counts, moments)])

    def merge(self, other: Self) -> None:
        self._limit = max(self._limit, other._limit)
        self._add_parts(other._parts)

    def finish(self) -> Cells | None:
        if not (parts := self._parts):
            return None
        codes = np.empty((len(parts[0].keys), self._size), np.int32)
        indexed = map_tasks(
            lambda k: index_levels([part.keys[k] for part in parts], codes[k]),
            range(len(codes)),
            self._size,
        )
        indexes, cell_counts = map(list, zip(*indexed, strict=True))
        counts, moments = _concatenate_sums(parts)
        sizes = cell_counts
        if counts is not None:
            sizes = [np.bincount(row, counts).astype(np.int64) for row in codes]
        spans, stop = {}, 0
        for part in parts:
            spans[part.first_row] = slice(stop, stop := stop + len(part.keys[0]))
        by_row: Any = None if None in spans else spans
        return Cells(indexes, codes, counts, moments, sizes, cell_counts, by_row)

    def _add_parts(self, parts: Sequence[_Part]) -> None:
        self._parts += parts
        self._size += sum(len(part.keys[0]) for part in parts)
        if self._size > self._limit:
            if _estimate_distinct_fraction(self._parts) < 0.5:
                self._parts = [_merge_parts(self._parts)]
                self._size = len(self._parts[0].keys[0])
            self._limit = max(4 * self._size, _MIN_MERGED_ROWS)


def _estimate_distinct_fraction(parts: Sequence[_Part]) -> float:
    """Sample cells by a hash, so that the sample holds every copy of each."""
    sample = np.concatenate([level_codes.sample_cells(tuple(part.keys)) for part in parts])
    return len(np.unique(sample)) / len(sample) if len(sample) else 0.0


def _concatenate_sums(parts: Sequence[_Part]) -> list[np.ndarray | None]:
    def concatenate(field: str, shape: tuple[int, ...]) -> np.ndarray | None:
        arrays = [getattr(part, field) for part in parts]
        if all(array is None for array in arrays):
            return None
        filled = (
            np.ones((*shape, len(part.keys[0]))) if array is None else array
            for part, array in zip(parts, arrays, strict=True)
        )
        return np.concatenate(list(filled), axis=-1)

    return [concatenate("counts", ()), concatenate("moments", (1, 1))]


def _merge_parts(parts: Sequence[_Part]) -> _Part:
    keys = [np.concatenate(each) for each in zip(*(part.keys for part in parts), strict=True)]
    rows, cells = factorize_keys(reduce(combine_keys, keys))
    counts, moments = _concatenate_sums(parts)
    counts, keys = np.bincount(cells, counts).astype(float), [each[rows] for each in keys]
    for each in keys:
        each.flags.writeable = False
    if moments is None:
        return _Part(None, keys, counts, counts[None, None])
    return _Part(None, keys, counts, np.apply_along_axis(partial(np.bincount, cells), 2, moments))


def remove_singletons(cells: Cells) -> tuple[Cells, np.ndarray]:
    """Return the cells that remain, and the codes of all cells, with -1 for a removed level."""
    if all(sizes.min() > 1 for sizes in cells.sizes):
        return cells, cells.codes
    offsets, sizes = np.cumsum([0, *map(len, cells.sizes)]), np.concatenate(cells.sizes)
    level_codes.peel_singletons(cells.codes, offsets, sizes)
    remaining, codes, indexes = np.split(sizes, offsets[1:-1]), np.empty_like(cells.codes), []
    for k, each in enumerate(remaining):
        renumbered = np.where(each, np.cumsum(each > 0) - 1, -1).astype(np.int32)
        renumbered.take(cells.codes[k], out=codes[k], mode="clip")
        indexes.append(LevelIndex(cells.indexes[k].keys[each > 0]))
    is_kept = codes.min(axis=0) >= 0
    counts, moments = (
        v if v is None else v.compress(is_kept, -1) for v in (cells.counts, cells.moments)
    )
    cell_counts = [
        (cell_count - size + kept_size)[kept_size > 0]
        for cell_count, size, kept_size in zip(
            cells.cell_counts, cells.sizes, remaining, strict=True
        )
    ]
    kept_sizes = [each[each > 0] for each in remaining]
    kept_codes = codes.compress(is_kept, 1)
    return Cells(indexes, kept_codes, counts, moments, kept_sizes, cell_counts, cells.spans), codes
