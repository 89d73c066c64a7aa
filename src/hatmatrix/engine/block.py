"""The block of usable rows that accumulators receive, and its Gram matrix."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from hatmatrix.engine.accumulators import AccumulatorFactory
from hatmatrix.engine.design_block import DesignBlock, symmetrize_lower
from hatmatrix.engine.layout import Layout


@dataclass(slots=True)
class Block:
    """m rows of a regression with k responses, with no missing value.

    Attributes
    ----------
    matrix : Matrix
        The regressors, after the pass's transforms.
    responses : ndarray of shape (k, m)
        The responses, after the same transforms.
    raw_responses : ndarray of shape (k, m)
        The responses minus any offset, in their own units.
    positions : range or ndarray
        The rows' indices in the input.
    offset, weights, counts : ndarray of shape (m,) or None
    extras : mapping
        The auxiliary columns that the pass requested, by name.
    distributed : bool
        Whether other blocks of the pass may be on other machines, with other library versions.
    added_leverage : ndarray of shape (m,) or None
        The leverage of parameters that a `BlockTransform` has projected out.
    """

    matrix: DesignBlock
    responses: np.ndarray
    raw_responses: np.ndarray
    positions: range | np.ndarray
    offset: np.ndarray | None = None
    weights: np.ndarray | None = None
    counts: np.ndarray | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)
    distributed: bool = False
    added_leverage: np.ndarray | None = None

    @property
    def size(self) -> int:
        return len(self.positions)

    @property
    def response(self) -> np.ndarray:
        """The raw response of a model that has only one."""
        return self.raw_responses[0]

    @property
    def row_indices(self) -> np.ndarray:
        indices = self.positions
        return np.arange(indices.start, indices.stop) if isinstance(indices, range) else indices

    @property
    def total_weights(self) -> np.ndarray | None:
        """Each row's weight times its count, or None if the block has neither."""
        if self.weights is None or self.counts is None:
            return self.counts if self.weights is None else self.weights
        return self.weights * self.counts

    def with_columns(self, matrix: DesignBlock, responses: np.ndarray) -> Block:
        per_row = self.raw_responses, self.positions, self.offset, self.weights, self.counts
        return Block(
            matrix, responses, *per_row, self.extras, self.distributed, self.added_leverage
        )

    def find_finite_rows(self) -> np.ndarray:
        return self.matrix.find_finite_rows() & np.isfinite(self.responses).all(axis=0)

    def iter_batches(self, batch_size: int) -> Iterator[Block]:
        """Yield consecutive batches of at most `rows` rows."""
        for start in range(0, self.size, batch_size):
            stop = min(start + batch_size, self.size)
            yield self if batch_size >= self.size else self.take(np.arange(start, stop))

    def take(self, rows: np.ndarray) -> Block:
        """Return the rows at these indices within the block."""
        responses, raw_responses = self.responses.take(rows, 1), self.raw_responses.take(rows, 1)
        offset, weights, counts, leverage = (
            None if values is None else values[rows]
            for values in (self.offset, self.weights, self.counts, self.added_leverage)
        )
        extras = {name: column.take(rows, 0) for name, column in self.extras.items()}
        columns = self.matrix.take(rows), responses, raw_responses
        return Block(
            *columns,
            self.row_indices[rows],
            offset,
            weights,
            counts,
            extras,
            self.distributed,
            leverage,
        )


def concatenate_blocks(blocks: Sequence[Block]) -> Block:
    """Return one block with the rows of all `blocks`, without their `extras`."""

    def concatenate(get_array: Callable[[Block], Any]) -> Any:
        arrays = [get_array(block) for block in blocks]
        return None if arrays[0] is None else np.concatenate(arrays, axis=-1)

    matrix = blocks[0].matrix._replace(
        dense=concatenate(lambda block: block.matrix.dense),
        index=concatenate(lambda block: block.matrix.index),
        values=concatenate(lambda block: block.matrix.values),
    )
    return Block(
        matrix,
        concatenate(lambda block: block.responses),
        concatenate(lambda block: block.raw_responses),
        concatenate(lambda block: block.row_indices),
        concatenate(lambda block: block.offset),
        concatenate(lambda block: block.weights),
        concatenate(lambda block: block.counts),
        added_leverage=concatenate(lambda block: block.added_leverage),
    )


class ColumnTransform(Protocol):
    """A linear transform of a block's columns, applied to each row independently."""

    @property
    def shift(self) -> np.ndarray | None:
        """For a pure centring, the centres of the responses and then of the dense columns."""

    def apply(self, raw: DesignBlock) -> DesignBlock:
        """Return the transformed regressors."""

    def transform_block(self, raw: Block) -> Block:
        """Return the block with its regressors and responses transformed."""


class BlockSource(Protocol):
    """The rows of a regression, which can be read any number of times."""

    @property
    def layout(self) -> Layout: ...

    def read_head(self) -> Block | None:
        """Return some of the first rows, untransformed."""

    def scan_blocks(
        self,
        factory: AccumulatorFactory,
        view: ColumnTransform | None = None,
        extras: Sequence[str] = (),
    ) -> Any:
        """Run an accumulator over all blocks, and return its result."""


class GramAccumulator:
    """Accumulates X'WX."""

    def __init__(self, width: int) -> None:
        self._lower = np.zeros((width, width))

    def update(self, block: Block) -> None:
        self.add(block.matrix, block.total_weights)

    def add(self, matrix: DesignBlock, weights: np.ndarray | None) -> None:
        matrix.add_cross_products(self._lower, weights)

    def merge(self, other: Self) -> None:
        self._lower += other._lower

    def finish(self) -> np.ndarray:
        return symmetrize_lower(self._lower)


class NormalEquations(NamedTuple):
    """The weighted cross-products of q regressors and k responses."""

    xx: np.ndarray  # (q, q)
    yx: np.ndarray  # (k, q)
    yy: np.ndarray  # (k,): the sums of squares


class NormalEquationsAccumulator:
    def __init__(self, width: int, response_count: int = 1) -> None:
        self._response_count = response_count
        self._lower = np.zeros((response_count + width,) * 2)

    def update(self, block: Block) -> None:
        block.matrix.add_cross_products(self._lower, block.total_weights, block.responses)

    def merge(self, other: Self) -> None:
        self._lower += other._lower

    def finish(self) -> NormalEquations:
        k, lower = self._response_count, self._lower
        yx, yy = lower[k:, :k].T.copy(), lower.diagonal()[:k].copy()
        return NormalEquations(symmetrize_lower(lower[k:, k:]), yx, yy)
