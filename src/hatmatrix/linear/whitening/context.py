"""The rows outside a block that its whitening depends on."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hatmatrix.engine.accumulators import ListAccumulator
from hatmatrix.engine.block import Block, ColumnTransform, concatenate_blocks
from hatmatrix.errors import LimitError
from hatmatrix.formula.model_frame import ModelFrame

MAX_IN_MEMORY_CELLS = 250_000_000

type TimeGetter = Callable[[Block], np.ndarray]


class Window(NamedTuple):
    """m rows as [y, X] times the square root of their weights, shape (1 + q, m)."""

    columns: np.ndarray
    times: np.ndarray
    row_indices: np.ndarray

    @classmethod
    def from_block(cls, block: Block, times: np.ndarray) -> Window:
        columns = np.vstack([block.responses, block.matrix.dense])
        if block.weights is not None:
            columns *= np.sqrt(block.weights)
        return cls(columns, times, block.row_indices)

    def extend_block(self, get_times: TimeGetter, block: Block) -> tuple[Window, slice]:
        """Return `block` between its neighbours in this time-sorted window, and its slice."""
        inner = Window.from_block(block, get_times(block))
        start = int(self.times.searchsorted(inner.times.min()))
        stop = int(self.times.searchsorted(inner.times.max(), "right"))
        before, after = slice(max(start - 1, 0), start), slice(stop, stop + 1)
        arrays = (
            np.concatenate([outer[..., before], middle, outer[..., after]], axis=-1)
            for outer, middle in zip(self, inner, strict=True)
        )
        return Window(*arrays), slice(min(start, 1), min(start, 1) + block.size)


class RowContext:
    """Holds each block's first and last row if blocks do not overlap in time, else all rows.

    Attributes
    ----------
    gaps, gap_counts : ndarray
        Differences between consecutive times, not necessarily distinct, and their frequencies.
    """

    def __init__(
        self, frame: ModelFrame, time: str | None = None, get_times: TimeGetter | None = None
    ) -> None:
        self.frame = frame
        self.columns: tuple[str, ...] = () if time is None else (time,)
        self.get_times: TimeGetter = get_times or _get_row_indices
        self.is_complete = time is None or frame.layout.is_small
        self._rows: dict[frozenset[str], tuple[Block, np.ndarray]] = {}
        self._load_rows(self.columns)

    def get_window(self, view: ColumnTransform | None, extras: Sequence[str]) -> Window:
        """Return the held rows for a pass. Block boundaries may depend on its `extras`."""
        if not self.is_complete and frozenset(extras) not in self._rows:
            self._load_rows(extras)
        block, times = self._rows[frozenset(() if self.is_complete else extras)]
        return Window.from_block(block if view is None else view.transform_block(block), times)

    def _load_rows(self, extras: Sequence[str]) -> None:
        if not self.is_complete:
            blocks, edges, gaps, counts = self._collect_rows(_summarize_block, extras)
            order = np.argsort([times[0] for times in edges])
            times = np.concatenate([edges[index] for index in order])
            if (np.diff(times) >= 0).all():
                block = concatenate_blocks([blocks[index] for index in order])
                self._rows[frozenset(extras)] = block, times
                self.gaps = np.concatenate([*gaps, np.diff(times)[1::2]])
                self.gap_counts = np.concatenate([*counts, np.ones(len(edges) - 1)])
                return
        size, width = self.frame.inputs.source.size, self.frame.layout.width + 1
        if size * width > MAX_IN_MEMORY_CELLS:
            raise LimitError(
                f"gls holds rows in memory unless they are in time order, and {size:,} rows of "
                f"{width:,} columns exceed its limit of {MAX_IN_MEMORY_CELLS:,} values. Sort the "
                "data by time and use hm.AR1, or use ols() with hm.HAC or hm.Cluster."
            )
        blocks, all_times = self._collect_rows(_attach_times, self.columns)
        times, self.is_complete = np.concatenate(all_times), True
        self._rows = {frozenset(): (concatenate_blocks(blocks), times)}
        self.gaps, self.gap_counts = np.unique(np.diff(np.sort(times)), return_counts=True)

    def _collect_rows(self, function: Callable[..., tuple], extras: Sequence[str]) -> list[tuple]:
        factory = partial(ListAccumulator, partial(function, self.get_times))
        if not (results := self.frame.scan_blocks(factory, None, extras)):
            raise self.frame.inputs.make_no_rows_error()
        return list(zip(*results, strict=True))


def _get_row_indices(block: Block) -> np.ndarray:
    return block.row_indices


def _attach_times(get_times: TimeGetter, block: Block) -> tuple[Block, np.ndarray]:
    return block, get_times(block)


def _summarize_block(get_times: TimeGetter, block: Block) -> tuple:
    """Return the earliest and latest rows, their times, and the distinct gaps with counts."""
    times = get_times(block)
    edges = np.array([times.argmin(), times.argmax()])
    gaps = np.diff(np.sort(times))
    return block.take(edges), times[edges], *np.unique(gaps, return_counts=True)
