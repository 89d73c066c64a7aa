"""The rows on which models are compared: a sample of those that every formula can use."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from hatmatrix.data.in_memory import InMemorySource
from hatmatrix.data.source import ChunkingOptions
from hatmatrix.diagnostics.cross_validation import Fold, FoldPlan, sample_rows
from hatmatrix.engine.accumulators import ListAccumulator, ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.errors import DataError
from hatmatrix.formula.model_frame import ModelFrame


class SharedSample(NamedTuple):
    """The same sampled rows in each frame's own columns, repeated by their counts.

    Attributes
    ----------
    n, row_count : int
        The rows that every frame can use, with and without their counts.
    frame_sizes : list of int
        The `n` of each frame alone.
    """

    frames: Sequence[ModelFrame]
    samples: list[InMemorySource]
    n: int
    row_count: int
    frame_sizes: list[int]

    @classmethod
    def draw(cls, frames: Sequence[ModelFrame], max_size: int, seed: int) -> Self:
        totals, mask = [_count_rows(frame) for frame in frames], None
        n, row_count = totals[0]
        if len(frames) > 1:
            counts = np.minimum.reduce([_get_usable_counts(frame) for frame in frames])
            n, row_count, mask = int(counts.sum()), int(np.count_nonzero(counts)), counts > 0
            if not n:
                raise DataError(
                    "no row is complete for every formula, so they cannot be compared on the same "
                    "rows. Pass missing='impute' (--missing impute), or remove a formula."
                )
        rate = (1.2 * max_size + 100) / n
        samples = [sample_rows(frame, rate, expand_counts=True, mask=mask) for frame in frames]
        if (size := samples[0].size) > max_size:
            indices = np.sort(np.random.default_rng(seed).permutation(size)[:max_size])
            samples = [sample.take(indices) for sample in samples]
        return cls(frames, samples, n, row_count, [total for total, _ in totals])

    def make_folds(self, index: int, plan: FoldPlan) -> list[Fold]:
        frame, sample = self.frames[index], self.samples[index]
        sample_frame = ModelFrame(replace(frame.inputs, source=sample, counts=None), frame.design)
        return [Fold.from_split(sample_frame, sample, split) for split in plan.splits]


def _count_rows(frame: ModelFrame) -> tuple[int, int]:
    if not (totals := frame.scan_blocks(partial(ReduceAccumulator, _count_block_rows))):
        raise frame.inputs.make_no_rows_error()
    return int(totals[0]), int(totals[1])


def _count_block_rows(block: Block) -> tuple[float, int]:
    return block.size if block.counts is None else block.counts.sum(), block.size


def _get_usable_counts(frame: ModelFrame) -> np.ndarray:
    inputs = frame.inputs
    factory = partial(ListAccumulator, inputs.count_usable_rows)
    return np.concatenate(inputs.source.fold(inputs.names, factory, ChunkingOptions()))
