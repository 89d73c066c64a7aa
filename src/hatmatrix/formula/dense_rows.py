"""Encode rows as plain columns, for the kernels that fit many small regressions."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.data.source import Chunk, ChunkingOptions
from hatmatrix.engine.accumulators import AccumulatorFactory
from hatmatrix.engine.design_block import EMPTY
from hatmatrix.engine.primitives.group_sort import scatter_columns
from hatmatrix.formula.design import Design
from hatmatrix.formula.expressions import Evaluator
from hatmatrix.formula.inputs import Inputs


class DenseRows(NamedTuple):
    """m usable rows. An invalid value is not finite, and so rejects any fit that includes it.

    Attributes
    ----------
    values : ndarray of shape (p - intercept + k, m)
        The regressors in design order, without the intercept; then the responses less any offset.
    weights, counts : ndarray of shape (m,), or empty
    """

    values: np.ndarray
    weights: np.ndarray
    counts: np.ndarray


class DenseEncoder:
    """Encodes the regressors of `designs[0]` and the response of each. Passes also read `keys`."""

    def __init__(
        self, inputs: Sequence[Inputs], designs: Sequence[Design], keys: Sequence[str] = ()
    ) -> None:
        self.inputs, self.design, self.designs = inputs[0], designs[0], designs
        self.names = list(dict.fromkeys([*(n for each in inputs for n in each.names), *keys]))
        self.width, self.response_count = len(self.design.names), len(designs)
        self.cell_count = self.inputs.source.size * (self.width + self.response_count)
        self.intercept = bool(self.design.formula.intercept)

    def evaluate_columns(self, chunk: Chunk) -> tuple[list[Any], np.ndarray | None]:
        """Return the rows of `DenseRows.values`, then any weights and counts; and the offset."""
        design, inputs = self.design, self.inputs
        arrays, offset = design.evaluate(chunk.columns)
        columns: list[Any] = [None] * self.width
        for group, array in zip(design.groups, arrays, strict=True):
            for level, column in enumerate(group.columns):
                columns[column] = (array[0] == level) * array[1] if group.is_indicator else array
        for each in self.designs:
            response = Evaluator(chunk.columns, each.states).evaluate_numeric(each.formula.response)
            columns.append(response if offset is None else response - offset)
        for name in filter(None, (inputs.weights, inputs.counts)):
            weights: Any = inputs.get_weight_column(chunk, name)
            columns.append(np.where(inputs.find_invalid_weights(name, weights), np.nan, weights))
        return columns[self.intercept :], offset

    def arrange_rows(self, columns: list[Any], ranks: np.ndarray | None) -> tuple[DenseRows, bool]:
        """Copy the result of `evaluate_columns`, with row i at index `ranks[i]`.

        Also return whether the values show that every row has its inputs and a positive weight.
        """
        values, is_finite = scatter_columns(columns, ranks)
        count = self.width - self.intercept + self.response_count
        weights = EMPTY if self.inputs.weights is None else values[count]
        counts = EMPTY if self.inputs.counts is None else values[-1]
        return DenseRows(values[:count], weights, counts), is_finite and bool(values[count:].all())

    def find_usable_rows(self, chunk: Chunk) -> np.ndarray | None:
        """Return the mask of usable rows, or None if all are."""
        usable = self.inputs.find_usable_rows(chunk)
        return None if usable.all() else usable

    def scan_chunks(self, factory: AccumulatorFactory, is_verified: bool = False) -> Any:
        """Run an accumulator over chunks. Verified passes raise if the data differ among them."""
        source = self.inputs.source
        # Each partition has sums for every group, and only a file needs many to hide its reads.
        max_rows = max(600_000 // (self.width + self.response_count), 4_000)
        chunking = ChunkingOptions(max_rows, 4 if source.is_mutable else 8)
        fold = partial(source.fold, self.names, factory, chunking)
        if not (is_verified and source.is_mutable):
            return fold()
        used = {self.inputs.weights, self.inputs.counts}.union(*(d.kinds for d in self.designs))
        numeric = [n for n in self.names if n in used and source.columns[n].kind != "category"]
        return source.fold_verified(self.names, factory, chunking, numeric)
