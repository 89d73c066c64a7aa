"""The stage between the design and the accumulators."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.engine.accumulators import AccumulatorFactory, MappedAccumulator
from hatmatrix.engine.block import Block, BlockSource, ColumnTransform
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.layout import Layout


class BlockTransform:
    """A linear map of the regressors and responses alike. This base class is the identity.

    A transform that estimates parameters of its own, such as group means, reports them in
    `added_df`, `Block.added_leverage` and `compute_prediction_weights`.
    """

    added_df = 0
    required_columns: tuple[str, ...] = ()
    allows_centring = True

    def transform_block(self, block: Block, /) -> Block:
        return block

    def wrap_accumulator(
        self, factory: AccumulatorFactory, view: ColumnTransform | None, extras: Sequence[str]
    ) -> AccumulatorFactory:
        """Return `factory` behind this transform, for a pass with `view` and `extras`."""
        return partial(MappedAccumulator, self.transform_block, factory)

    def compute_prediction_weights(
        self, new: DesignBlock, directions: np.ndarray, block: Block
    ) -> np.ndarray:
        """Return shape (new rows, block rows). `directions` is `new` times the inverse Gram."""
        weights = block.matrix.multiply(directions)
        return weights if block.total_weights is None else weights * block.total_weights

    def compute_leave_one_out(
        self, block: Block, coefficients: np.ndarray, gram_inverse: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return leverages, and what leaving each row out adds to its residual.

        None means that the transformed rows' own leverages and e / (1 - h) apply.
        """
        return None


IDENTITY = BlockTransform()


class TransformedSource(NamedTuple):
    """The blocks of `source` after `transform`, which follows a pass's column transform."""

    source: BlockSource
    transform: BlockTransform

    @property
    def layout(self) -> Layout:
        return self.source.layout

    def read_head(self) -> Block | None:
        return self.source.read_head() if self.transform.allows_centring else None

    def scan_blocks(
        self,
        factory: AccumulatorFactory,
        view: ColumnTransform | None = None,
        extras: Sequence[str] = (),
    ) -> Any:
        extras = list(dict.fromkeys([*extras, *self.transform.required_columns]))
        wrapped = self.transform.wrap_accumulator(factory, view, extras)
        return self.source.scan_blocks(wrapped, view, extras)
