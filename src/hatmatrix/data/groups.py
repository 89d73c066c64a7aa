"""Split a source into the groups of some key columns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import compress
from operator import add
from typing import Any

import numpy as np

from hatmatrix.data.categorical import MISSING, Categorical, get_sort_key
from hatmatrix.data.columns import Values, to_categorical
from hatmatrix.data.in_memory import gather_columns
from hatmatrix.data.readers import Role
from hatmatrix.data.source import Chunk, ChunkingOptions, Source
from hatmatrix.data.subset import RowSelection, StreamedSubset, SubsetSource
from hatmatrix.data.transformed import TransformedSource
from hatmatrix.engine.accumulators import ListAccumulator, ReduceAccumulator
from hatmatrix.engine.primitives.group_sort import sort_by_code
from hatmatrix.errors import DataError, quote

# The values of a streamed source that are held in memory at a time.
MAX_BATCH_CELLS = 1 << 24


def read_columns(source: Source, names: Sequence[str]) -> dict[str, Values]:
    """Return full columns for immediate use: a frame's numbers may be its own memory."""
    is_frame = source.is_mutable and not isinstance(source, TransformedSource)
    views = [name for name in names if is_frame and source.columns[name].kind == "number"]
    copied = [name for name in names if name not in views]
    columns = gather_columns(source, copied) if copied else {}
    return {n: source.columns[n].read(0, source.size) if n in views else columns[n] for n in names}


def factorize_rows(columns: Sequence[Values]) -> Categorical:
    """Return each row's combination of values: a tuple, or the value itself for one column."""
    factors = [to_categorical(column) for column in columns]
    if len(factors) == 1:
        return factors[0]
    combined = np.zeros(len(factors[0]))
    for factor in factors:
        pairs = np.where(factor.codes < 0, np.nan, combined * len(factor.levels) + factor.codes)
        codes = to_categorical(pairs).codes
        combined = np.where(codes < 0, np.nan, codes)
    distinct, rows, codes = np.unique(combined, return_index=True, return_inverse=True)
    rows = rows[~np.isnan(distinct)]
    levels: Any = [[f.levels[code] for code in f.codes[rows].tolist()] for f in factors]
    levels = list(zip(*levels, strict=True))
    return Categorical(np.where(codes < len(rows), codes, MISSING), levels)


class GroupIndex:
    """The sorted keys of the groups, and their row counts. Rows with a missing key are in none.

    Attributes
    ----------
    codes : ndarray of shape (rows,) or None
        The group of each row, or -1. None if the source is streamed.
    """

    def __init__(self, source: Source, names: Sequence[str], is_streamed: bool = False) -> None:
        self.names, self.codes = list(names), None
        source.require_columns(dict.fromkeys(names, "label"))
        for name in names:
            if source.columns[name].kind == "matrix":
                raise DataError(f"by={quote(name)} is a 2-D array. Pass one name for each column.")
        if is_streamed:
            factory = partial(ReduceAccumulator, partial(_count_chunk_keys, self.names), add)
            (counts,) = source.fold(self.names, factory, ChunkingOptions())
        else:
            labels = factorize_rows(list(read_columns(source, self.names).values()))
            counts = _count_keys(labels)
        self.keys = _sort_keys(list(counts), [source.columns[n].metadata.levels for n in names])
        self.sizes = np.fromiter(map(counts.get, self.keys), np.intp)
        self.key_indices = {key: index for index, key in enumerate(self.keys)}
        if not is_streamed:
            is_ordered = list(labels.levels) == self.keys
            codes = labels.codes if is_ordered else labels.get_indices(self.key_indices)
            self.codes = codes.astype(np.intp, copy=False)

    @cached_property
    def bounds(self) -> np.ndarray:
        """The first index of each group in rows that are sorted by group, and then their count."""
        return np.append(0, self.sizes.cumsum())

    def encode_chunk(self, chunk: Chunk) -> np.ndarray:
        if self.codes is not None:
            return self.codes[chunk.start : chunk.start + chunk.size]
        return factorize_rows([chunk.columns[n] for n in self.names]).get_indices(self.key_indices)


def _count_chunk_keys(names: Sequence[str], chunk: Chunk) -> tuple[Counter]:
    return (_count_keys(factorize_rows([chunk.columns[name] for name in names])),)


def _count_keys(labels: Categorical) -> Counter:
    codes = labels.codes if labels.codes.min(initial=0) >= 0 else labels.codes[labels.codes >= 0]
    counts = np.bincount(codes, minlength=len(labels.levels)).tolist()
    totals = Counter(dict(compress(zip(labels.levels, counts, strict=True), counts)))
    if len(totals) < np.count_nonzero(counts):  # Two codes have the same level.
        totals = Counter(labels.levels[code] for code in codes.tolist())
    return totals


def _sort_keys(keys: list[Any], declared_levels: Sequence[Sequence[Any]]) -> list[Any]:
    """Sort as the levels of a factor are: in any declared order, and otherwise by value."""
    ranks = [{level: k for k, level in enumerate(levels)} for levels in declared_levels]

    def get_rank(column_ranks: Mapping[Any, int], level: Any) -> Any:
        return column_ranks.get(level, len(column_ranks)), get_sort_key(level)

    if len(ranks) > 1:
        return sorted(keys, key=lambda key: tuple(map(get_rank, ranks, key, strict=True)))
    if not ranks[0] and str not in set(map(type, keys)):
        return sorted(keys)
    return sorted(keys, key=partial(get_rank, ranks[0]))


class GroupSources:
    """A source for each group. Of a streamed source, one batch of groups is held at a time."""

    def __init__(self, source: Source, index: GroupIndex, roles: Mapping[str, Role]) -> None:
        self._source, self._index, self._roles = source, index, roles
        self._max_rows = max(MAX_BATCH_CELLS // len(roles), 1)
        self.is_streamed = index.codes is None
        self._batch: tuple[range, RowSelection] | None = None

    def get_source(self, group: int) -> Source:
        index, batch = self._index, self._batch
        if index.codes is None and index.sizes[group] > self._max_rows:
            return StreamedSubset(self._source, self._find_rows(range(group, group + 1)))
        if batch is None or group not in batch[0]:
            groups = range(len(index.keys))
            if index.codes is None:
                limit = index.bounds[group] + self._max_rows
                groups = range(group, int(index.bounds.searchsorted(limit, "right")) - 1)
            batch = self._batch = groups, RowSelection(self._source, self._find_rows(groups))
        start, stop = index.bounds[group : group + 2] - index.bounds[batch[0].start]
        subset = SubsetSource(batch[1], int(start), int(stop))
        subset.require_columns(self._roles)
        return subset

    def _find_rows(self, groups: range) -> np.ndarray:
        """Return the row indices of `groups`, sorted by group and then by row."""
        index = self._index
        if index.codes is not None:
            return sort_by_code(index.codes, len(index.keys))[0]
        factory = partial(ListAccumulator, partial(_select_group_rows, index, groups))
        rows, codes = np.hstack(self._source.fold(index.names, factory, ChunkingOptions()))
        return rows[sort_by_code(codes - groups.start, len(groups))[0]]


def _select_group_rows(index: GroupIndex, groups: range, chunk: Chunk) -> np.ndarray:
    codes = index.encode_chunk(chunk)
    rows = np.flatnonzero((codes >= groups.start) & (codes < groups.stop))
    return np.array([rows + chunk.start, codes[rows]])
