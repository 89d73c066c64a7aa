"""A design on a source: the blocks that the engine works on."""

from collections.abc import Callable, Collection, Sequence
from copy import copy
from functools import partial
from typing import Any, Self

import numpy as np

from hatmatrix.data.categorical import Categorical
from hatmatrix.data.columns import find_missing
from hatmatrix.data.source import Chunk, ChunkingOptions
from hatmatrix.engine import driver
from hatmatrix.engine.accumulators import AccumulatorFactory, ListAccumulator
from hatmatrix.engine.block import Block, ColumnTransform
from hatmatrix.engine.dispatch import declare_workload
from hatmatrix.engine.layout import Layout
from hatmatrix.errors import DataError, quote
from hatmatrix.formula.design import Design
from hatmatrix.formula.expressions import Evaluator
from hatmatrix.formula.inputs import DroppedRowCounts, Inputs, take_rows
from hatmatrix.formula.rounding import compute_rounding_errors
from hatmatrix.formula.validation import InvalidRowsError, make_invalid_rows_error

_HEAD_ROWS = 2_000
_NO_DROPPED_ROWS = DroppedRowCounts()


class _EncodingAccumulator:
    """Turns chunks into blocks for another accumulator, and counts the dropped rows."""

    def __init__(
        self,
        encode: Callable[[Chunk], tuple[Block | None, DroppedRowCounts]],
        factory: AccumulatorFactory,
        cells: int,
    ) -> None:
        self._cell_count = cells
        self._encode = encode
        self._inner = factory()
        self._dropped_rows = _NO_DROPPED_ROWS

    def update(self, chunk: Chunk) -> None:
        with declare_workload(self._cell_count):
            block, dropped = self._encode(chunk)
            self._dropped_rows = self._dropped_rows.add_counts(dropped)
            if block is not None:
                self._inner.update(block)

    def merge(self, other: Self) -> None:
        self._inner.merge(other._inner)
        self._dropped_rows = self._dropped_rows.add_counts(other._dropped_rows)

    def finish(self) -> tuple[Any, DroppedRowCounts]:
        return self._inner.finish(), self._dropped_rows


class ModelFrame:
    """The usable rows of a source, encoded by a design. Missing rows leave all columns together.

    Small data are encoded once and kept. Large data are encoded again on each pass.
    """

    def __init__(
        self,
        inputs: Inputs,
        design: Design,
        notes: Sequence[str] = (),
        sparse: Collection[int] | None = None,
    ) -> None:
        self.inputs = inputs
        self.design = design
        self.notes = [*inputs.source.notes, *notes]
        epsilon, rounding = compute_rounding_errors(design, inputs.source)
        self.layout = Layout(
            design.groups,
            design.formula.intercept,
            epsilon,
            inputs.source.size,
            () if design.formula.absorbed else sparse,  # Absorption makes every column dense.
            rounding,
        )
        # Each part has its own p × p sums, so a wide design gets few parts.
        self._chunking = ChunkingOptions(
            self.layout.block_rows, min(max(4_000_000 // (self.layout.width + 1) ** 2, 2), 32)
        )
        self.dropped_rows = _NO_DROPPED_ROWS
        # The solver's passes over large data skip the checksums; `TrainingData` turns them on.
        self.detects_edits = self.layout.is_small
        self._cached_blocks = None
        if self.layout.is_small:
            self._cached_blocks = self._scan_source(
                partial(ListAccumulator, _detach_block), None, inputs.auxiliary_columns
            )
        self._viewed: tuple[ColumnTransform | None, list[Block]] = (None, self._cached_blocks or [])

    def limit_partitions(self, count: int) -> None:
        """Use at most `count` accumulators in each pass, because each is large."""
        count = min(count, self._chunking.max_partitions)
        self._chunking = self._chunking._replace(max_partitions=count)

    def scan_columns(self, names: Sequence[str], factory: AccumulatorFactory) -> Any:
        """Run an accumulator over raw chunks, which have the same bounds as the blocks."""
        return self.inputs.source.fold(names, factory, self._chunking)

    def read_head(self) -> Block | None:
        if self._cached_blocks is not None:
            return self._cached_blocks[0] if self._cached_blocks else None
        chunk = self.inputs.source.head(self.inputs.names, min(_HEAD_ROWS, self._chunking.max_rows))
        try:
            with np.errstate(all="ignore"):
                return self._encode_chunk(None, (), chunk)[0]
        except InvalidRowsError:
            raise make_invalid_rows_error(self.inputs, self.design, self._chunking) from None

    def is_cached(self, extras: Collection[str]) -> bool:
        """Return whether a pass with these extra columns can use the cached blocks."""
        return self._cached_blocks is not None and all(
            name in self.inputs.auxiliary_columns for name in extras
        )

    def scan_blocks(
        self,
        factory: AccumulatorFactory,
        view: ColumnTransform | None = None,
        extras: Sequence[str] = (),
    ) -> Any:
        """Run an accumulator over the blocks, which also carry the `extras` columns as they are."""
        if self._cached_blocks is None or not self.is_cached(extras):
            return self._scan_source(factory, view, extras)
        last_view, blocks = self._viewed
        if view is None:
            blocks = self._cached_blocks
        elif view is not last_view:
            blocks = [view.transform_block(block) for block in self._cached_blocks]
            self._viewed = view, blocks
        return driver.fold_partitions([blocks.__iter__], factory)

    def make_range_error(self, column_index: int) -> DataError:
        """Return the error for a column whose squares float64 cannot hold. The response is last."""
        name = (*self.design.names, self.design.formula.response.label)[column_index]
        return DataError(
            f"the values of {quote(name)}, times any weights, are too large or too small to square "
            "(beyond about 1e±140). Change their units."
        )

    def _scan_source(
        self, factory: AccumulatorFactory, view: ColumnTransform | None, extras: Sequence[str]
    ) -> Any:
        blocks = partial(
            _EncodingAccumulator,
            partial(self._encode_chunk, view, extras),
            factory,
            self.layout.cell_count,
        )
        names = list(dict.fromkeys([*self.inputs.names, *extras]))
        source = self.inputs.source
        try:
            if self.detects_edits and source.is_mutable:
                # Text is encoded once and cached, and hashing a level for each cluster is slow.
                absorbed = [node.value for node in self.design.formula.absorbed_nodes]
                verified = [
                    n
                    for n in names
                    if (n in self.design.kinds and n not in absorbed)
                    or source.columns[n].kind != "category"
                ]
                result, self.dropped_rows = source.fold_verified(
                    names, blocks, self._chunking, verified
                )
            else:
                result, self.dropped_rows = source.fold(names, blocks, self._chunking)
            return result
        except InvalidRowsError:
            raise make_invalid_rows_error(self.inputs, self.design, self._chunking) from None

    def _encode_chunk(
        self, view: ColumnTransform | None, extras: Sequence[str], chunk: Chunk
    ) -> tuple[Block | None, DroppedRowCounts]:
        inputs = self.inputs
        arrays, offset = self.design.evaluate(chunk.columns)
        response = Evaluator(chunk.columns, self.design.states).evaluate_numeric(
            self.design.formula.response
        )
        if offset is not None:
            response = response - offset
        shift = None if view is None else view.shift
        matrix, responses, finite = self.layout.assemble_block(
            chunk.size, arrays, shift, [response]
        )
        weights = inputs.get_weight_column(chunk, inputs.weights)
        counts = inputs.get_weight_column(chunk, inputs.counts)
        positions = range(chunk.start, chunk.start + chunk.size)
        block = Block(matrix, responses, response[None], positions, offset, weights, counts)
        block.distributed = inputs.source.is_distributed
        if extras:
            block.extras = {name: chunk.columns[name] for name in extras}

        is_valid = None if finite else block.find_finite_rows()
        for auxiliary in inputs.auxiliary_columns:
            if (missing := find_missing(chunk.columns[auxiliary])) is not None:
                is_valid = ~missing if is_valid is None else is_valid & ~missing
        for name, column_values in ((inputs.weights, weights), (inputs.counts, counts)):
            if name is None or column_values is None:
                continue
            if inputs.find_invalid_weights(name, column_values).any():
                raise InvalidRowsError
            if not column_values.min() > 0:
                is_valid = column_values > 0 if is_valid is None else is_valid & (column_values > 0)
        dropped = _NO_DROPPED_ROWS
        if is_valid is not None:
            dropped_indices = np.flatnonzero(~is_valid)
            dropped_columns = take_rows(chunk.columns, dropped_indices)
            dropped = inputs.count_dropped_rows(Chunk(0, len(dropped_indices), dropped_columns))
            if dropped.missing + dropped.zero_weight < len(dropped_indices):
                raise InvalidRowsError
            if len(dropped_indices) == chunk.size:
                return None, dropped
            block = block.take(np.flatnonzero(is_valid))
        if view is not None and shift is None:
            block = view.transform_block(block)
        return block, dropped


def _detach_block(block: Block) -> Block:
    """A cached block must not share memory with the user's arrays."""
    block.raw_responses, block.offset = block.raw_responses.copy(), copy(block.offset)
    block.weights, block.counts = copy(block.weights), copy(block.counts)
    block.extras = {
        name: Categorical(v.codes.copy(), v.levels) if isinstance(v, Categorical) else v.copy()
        for name, v in block.extras.items()
    }
    return block
