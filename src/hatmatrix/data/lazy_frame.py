"""A Polars LazyFrame as a source. The result of its query is held in memory or spilled to disk."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import polars as pl

from hatmatrix.data.change_detection import ChangeDetector, make_recomputation_error
from hatmatrix.data.columns import Column, to_column
from hatmatrix.data.partitioned import Partition, PartitionedSource, ThreadExecutor, without_values
from hatmatrix.data.readers import Role, byte_source
from hatmatrix.data.readers.column_cache import ColumnCache
from hatmatrix.data.source import ChunkingOptions
from hatmatrix.data.text import PAGE_ROWS
from hatmatrix.engine.accumulators import CompositeAccumulator
from hatmatrix.engine.progress import Progress
from hatmatrix.errors import DataError, escape_nonprintable

# Nodes and functions in a query plan whose row order or rounding may vary between evaluations.
_NONDETERMINISTIC = re.compile(
    r"\b(AGGREGATE|UNIQUE|JOIN|SORT|PYTHON|OPAQUE_PYTHON|UNPIVOT|PIVOT)\b|maintain_order: false"
    r"|\.(unique|shuffle|sample|sort_by|top_k|mode|value_counts|over|sum|mean|std|var|python_udf)\w*\("
)


class LazySource(PartitionedSource):
    """A deterministic query runs once for each set of columns; any other once, for all columns."""

    def __init__(self, frame: pl.LazyFrame) -> None:
        super().__init__(ThreadExecutor())
        self._frame, self._change_detector = frame, ChangeDetector(make_recomputation_error)
        self._spill, self._evaluated_names = ColumnCache("", 0), set[str]()
        with _translate_errors():
            self._schema = frame.collect_schema()
        self.names = self._schema.names()

    def _open_columns(self, roles: Mapping[str, Role]) -> Mapping[str, Column]:
        columns = {name: self._describe_column(name) for name in roles}
        if not self.columns:
            # An unused column may fail to evaluate, and must not fail the fit.
            with suppress(DataError), _translate_errors():
                if _NONDETERMINISTIC.search(self._frame.explain(optimized=False)):
                    self._evaluate(list(filter(self._is_supported, self.names)))
        if not roles.keys() <= self._evaluated_names:
            self._evaluate([*self.columns, *roles])
        return columns

    def _describe_column(self, name: str) -> Column:
        return without_values(to_column(pl.Series(dtype=self._schema[name]), name))

    def _is_supported(self, name: str) -> bool:
        with suppress(DataError):
            return self._schema[name] != pl.Object and bool(self._describe_column(name))
        return False

    def _evaluate(self, names: Sequence[str]) -> None:
        """Run the query. The columns that are already open must keep their values."""
        spill, sizes = ColumnCache("the LazyFrame", byte_source.MAX_IN_MEMORY_BYTES), list[int]()
        query = self._frame.select(pl.selectors.by_name(*names))
        with _translate_errors(), Progress(None, "Running the query") as progress:
            for batch in query.collect_batches(chunk_size=PAGE_ROWS):
                for column in batch:
                    spill.store((len(sizes), column.name), column)
                sizes.append(batch.height)
                progress.show()
        if self.columns and sum(sizes) != self.size:
            raise make_recomputation_error("another number of rows")
        self._verify_columns()
        previous = self._spill, self._starts
        self._spill = spill
        self._set_partition_sizes(sizes)
        try:
            self._verify_columns()
        except DataError:
            self._spill, self._starts = previous
            raise
        self._evaluated_names = set(names)

    def _verify_columns(self) -> None:
        if names := list(self.columns):
            # With one partition, the checksums do not depend on the sizes of the batches.
            self.fold_verified(
                names, CompositeAccumulator, ChunkingOptions(max_partitions=1), names
            )

    def _get_partitions(self, names: Sequence[str]) -> Sequence[Partition]:
        return [partial(_fetch_batch, self._spill, k, names) for k in range(len(self._starts) - 1)]


def _fetch_batch(spill: ColumnCache, index: int, names: Sequence[str]) -> Iterator[Any]:
    yield pl.DataFrame([spill.fetch((index, name)) for name in names])


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        reason = escape_nonprintable(str(error).strip().partition("\n")[0][:300])
        raise DataError(f"the LazyFrame's query failed: {reason}. Correct it.") from error
