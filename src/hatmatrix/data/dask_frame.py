"""A Dask frame as a source. Each pass computes its partitions, on the workers."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from dask import delayed
from dask.utils import key_split
lazy from distributed import default_client

from hatmatrix.data.change_detection import ChangeDetector, make_recomputation_error
from hatmatrix.data.columns import Column, to_column
from hatmatrix.data.dask_executor import DaskExecutor
from hatmatrix.data.partitioned import (
    PartitionedSource,
    iter_chunks,
    read_first_chunk,
    without_values,
)
from hatmatrix.data.readers import Role
from hatmatrix.data.source import Chunk, ChunkingOptions
from hatmatrix.engine.accumulators import AccumulatorFactory, CompositeAccumulator
from hatmatrix.errors import DataError, quote


class DaskSource(PartitionedSource):
    def __init__(self, frame: Any, client: Any) -> None:
        if client is None and "distributed" in sys.modules:
            with suppress(ValueError):
                client = default_client()
        super().__init__(DaskExecutor(client))
        if _has_shuffle(frame):
            # A shuffle gives another row order each time, so all passes share one evaluation.
            frame = frame.persist() if client is None else client.persist(frame)
        self._frame, self._change_detector = frame, ChangeDetector(make_recomputation_error)
        self.names = [str(key) for key in frame.columns]

    def _open_columns(self, roles: Mapping[str, Role]) -> Mapping[str, Column]:
        # Dask regroups partitions for the selected columns, so all passes must share one selection.
        keys = [self._frame.columns[self._get_column_index(n)] for n in (*self.columns, *roles)]
        frames = self._frame[keys].to_delayed()
        sizes, types = zip(*self._executor.map(_describe_partition, frames), strict=True)
        if self.columns and sum(sizes) != self.size:
            raise make_recomputation_error("another number of rows")
        if self.columns and list(sizes) != np.diff(self._starts).tolist():
            # Checksums depend on the partitioning, so this is the last chance to compare them.
            self.fold(list(self.columns), CompositeAccumulator, ChunkingOptions())
        columns = {name: self._merge_column_types(name, types) for name in roles}
        self._frames = frames
        self._set_partition_sizes(sizes)
        return columns

    def _merge_column_types(self, name: str, types: Sequence[Mapping[str, Column]]) -> Column:
        nonempty = [(k, columns[name]) for k, columns in enumerate(types) if name in columns]
        if not nonempty:
            return without_values(
                to_column(
                    pd.Series(dtype=self._frame.dtypes.iloc[self._get_column_index(name)]), name
                )
            )
        (first, column), *others = nonempty
        for k, other in others:
            if other.kind != column.kind:
                raise DataError(
                    f"column {quote(name)} is a {column.kind} in partition {first} of the frame, "
                    f"but a {other.kind} in partition {k}. Give it one type, with astype()."
                )
        # Categories that were inferred per partition declare no order.
        has_common_levels = all(
            other.metadata.levels == column.metadata.levels for _, other in others
        )
        return column if has_common_levels else column.with_metadata(levels=())

    def _get_partitions(self, names: Sequence[str]) -> Sequence[Any]:
        kinds = {name: self.columns[name].kind for name in names}
        sizes = np.diff(self._starts).tolist()
        return [
            delayed(_prepare_partition)(frame, size, kinds)
            for frame, size in zip(self._frames, sizes, strict=True)
        ]

    def head(self, names: Sequence[str], row_count: int) -> Chunk:
        partition = self._get_nonempty_partitions(names)[0][1]
        (chunk,) = self._executor.map(
            partial(_read_head, self._get_types(names), row_count), [partition]
        )
        return chunk

    def fold(
        self, names: Sequence[str], factory: AccumulatorFactory, chunking: ChunkingOptions
    ) -> Any:
        make_reader = delayed(
            partial(_make_chunk_reader, self._get_types(names), chunking.max_rows)
        )
        readers = [make_reader(*partition) for partition in self._get_nonempty_partitions(names)]
        fold = partial(self._executor.fold, readers)
        return self._change_detector.run_pass(fold, factory, names, tuple(self._starts))


def _has_shuffle(frame: Any) -> bool:
    task_names = set(map(key_split, frame.optimize(fuse=False).dask))
    return any(
        word in name for name in task_names for word in ("shuffle", "p2p", "hashjoin", "hash-join")
    )


def _describe_partition(frame: Any) -> tuple[int, dict[str, Column]]:
    """Return the row count, and the type of each column that is not entirely missing."""
    nonempty = {str(key): values for key, values in frame.items() if values.notna().any()}
    return len(frame), {name: without_values(to_column(v, name)) for name, v in nonempty.items()}


_EMPTY_COLUMN_DTYPES = {"category": "string", "boolean": "boolean", "date": "datetime64[s]"}


def _prepare_partition(frame: Any, size: int, kinds: Mapping[str, str]) -> Any:
    if len(frame) != size:
        raise make_recomputation_error("another number of rows")
    frame = frame.rename(columns=str)
    for name, kind in kinds.items():
        if frame[name].iloc[:1].isna().all() and frame[name].isna().all():
            frame[name] = np.nan
            frame[name] = frame[name].astype(_EMPTY_COLUMN_DTYPES.get(kind, float))
    return partial(iter, [frame])


def _read_head(types: Mapping[str, Column], max_rows: int, partition: Any) -> Chunk:
    return read_first_chunk(types, max_rows, (0, partition))


def _make_chunk_reader(
    types: Mapping[str, Column], max_rows: int, start: int, partition: Any
) -> Any:
    return partial(iter_chunks, types, max_rows, [(start, partition)])
