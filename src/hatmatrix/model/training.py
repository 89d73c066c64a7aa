"""The rows that a fit was made from, to be read again."""

from collections.abc import Mapping
from typing import Any

from hatmatrix.data.readers import Role
from hatmatrix.data.source import Source
from hatmatrix.engine.accumulators import AccumulatorFactory
from hatmatrix.engine.block import ColumnTransform
from hatmatrix.formula.model_frame import ModelFrame


class TrainingData:
    """The blocks of one operator. Every pass must read the same values as the first."""

    def __init__(self, rows: ModelFrame, view: ColumnTransform | None = None) -> None:
        self.rows = rows
        self._view = view
        rows.detects_edits = True

    @property
    def source(self) -> Source:
        return self.rows.inputs.source

    def scan_blocks(self, factory: AccumulatorFactory, extras: Mapping[str, Role] = {}) -> Any:
        """Run an accumulator over the blocks, which also carry these columns of the source."""
        if extras:
            self.source.require_columns(extras)
        return self.rows.scan_blocks(factory, self._view, list(extras))
