"""A well-conditioned basis for the column space of a design."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hatmatrix.engine import extended_precision
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.layout import Layout
from hatmatrix.engine.transform import BlockTransform

_NO_INDICES = np.empty(0, np.intp)


@dataclass(frozen=True, eq=False)
class Basis(BlockTransform):
    """The working columns of a fit: one for each raw column that is not aliased.

    Most are the raw column minus a centre. A nearly collinear column is replaced by its residual
    on earlier ones, computed in extended precision, so later passes are well conditioned.

    Attributes
    ----------
    columns : ndarray of shape (q,)
        The raw index of each working column. Any intercept is raw column 0.
    centre : ndarray of shape (d,)
        Subtracted from the d dense working columns. All zero without an intercept.
    derived : ndarray of shape (r,)
        The working indices of the residualized columns.
    recipes : ndarray of shape (r, raw_width)
        Each of those as a linear combination of raw columns.
    cuts : int
        The `precision_level` of those combinations, from 0 to 2.
    response_centre : ndarray of shape (k,)
    response_coefficients : ndarray of shape (k, raw_width) or None
        For a nearly exact fit, the working responses are y - X b for these b, and are not centred.
    """

    columns: np.ndarray
    centre: np.ndarray
    raw_width: int
    residualized_indices: np.ndarray
    residualization_coefficients: np.ndarray
    precision_level: int
    response_centre: np.ndarray
    response_coefficients: np.ndarray | None = None

    @classmethod
    def from_centres(cls, width: int, centre: np.ndarray, response_centre: np.ndarray) -> Self:
        no_coefficients = np.empty((0, width))
        return cls(
            np.arange(width), centre, width, _NO_INDICES, no_coefficients, 0, response_centre
        )

    @classmethod
    def from_sample(cls, layout: Layout, sample: Block | None) -> Self:
        """Return the raw columns, minus the means of `sample` if there is an intercept."""
        if not layout.intercept or sample is None:
            zeros = np.zeros(layout.dense_width), np.zeros(layout.response_count)
            return cls.from_centres(layout.width, *zeros)
        centre = sample.matrix.dense.sum(axis=1) / sample.size
        centre[0] = 0.0
        return cls.from_centres(layout.width, centre, sample.responses.sum(axis=1) / sample.size)

    @property
    def width(self) -> int:
        return len(self.columns)

    @property
    def shift(self) -> np.ndarray | None:
        if self._is_centring and self.response_coefficients is None:
            return np.concatenate([self.response_centre, self.centre])
        return None

    def transform_block(self, raw: Block) -> Block:
        if self.response_coefficients is None:
            responses = raw.responses - self.response_centre[:, None]
        else:
            high, low = extended_precision.multiply_block(raw.matrix, self.response_coefficients, 2)
            responses = (raw.responses - high) - low
        return raw.with_columns(self.apply(raw.matrix), responses)

    def apply(self, raw: DesignBlock) -> DesignBlock:
        """Return the working columns of raw rows."""
        if self._is_centring:
            return raw.with_dense(raw.dense - self.centre[:, None])
        d, raw_d = len(self.centre), len(raw.dense)
        dense = np.empty((d, raw.size))
        for out, column, centre in zip(dense, self.columns, self.centre, strict=False):
            if column < raw_d:
                np.subtract(raw.dense[column], centre, out=out)
        if self.precision_level and len(self.residualized_indices):
            dense[self.residualized_indices] = extended_precision.multiply_block(
                raw, self.residualization_coefficients, self.precision_level
            )[0]
        elif len(self.residualized_indices):
            dense[self.residualized_indices] = raw.multiply(self.residualization_coefficients)
        sparse_columns = self.columns[d:] - raw_d
        if len(sparse_columns) == raw.sparse_width:
            return raw.with_dense(dense)
        if not len(sparse_columns):
            return DesignBlock(dense)
        is_kept = np.zeros(raw.sparse_width)
        is_kept[sparse_columns] = 1.0
        new_index = np.maximum(np.cumsum(is_kept, dtype=np.int32) - 1, 0)
        values = raw.values * is_kept[raw.index]
        return DesignBlock(dense, new_index[raw.index], values, len(sparse_columns))

    def to_raw(self, working: np.ndarray) -> np.ndarray:
        """Convert coefficients of the working columns, shape (q, ...), to those of raw columns."""
        if self._is_centring:
            raw = working.copy()
        else:
            raw = np.zeros((self.raw_width, *working.shape[1:]))
            raw[self.columns] = working
            raw[self.columns[self.residualized_indices]] = 0.0
            raw += self.residualization_coefficients.T @ working[self.residualized_indices]
        if len(self.centre):
            raw[0] -= self.centre @ working[: len(self.centre)]
        return raw

    def to_working(self, raw: np.ndarray) -> np.ndarray:
        """Invert `to_raw` for one vector, by iterative refinement in extended precision."""
        matrix = DesignBlock(np.ascontiguousarray(self.to_raw(np.eye(self.width))[self.columns].T))
        working, remainder = np.zeros(self.width), raw[self.columns]
        for _ in range(3):
            # The matrix is unit triangular in some order, so this is back substitution.
            step = remainder.copy()
            for _ in range(len(self.residualized_indices) + 1):
                step += remainder - matrix.multiply(step)
            high, low = extended_precision.multiply_block(matrix, step, 2)
            working, remainder = working + step, (remainder - high) - low
        return working

    def convert_cross_products(self, raw: extended_precision.DoubleDouble) -> np.ndarray:
        """Convert X'v from raw to working columns, without cancellation."""
        high, low = raw
        centre = self._get_padded_centre()
        centring_term = extended_precision.multiply_exactly(-centre, high[0])
        selected = high[self.columns], low[self.columns] - centre * low[0]
        working = np.add(*extended_precision.add_exactly(selected, centring_term))
        if len(self.residualized_indices):
            combined = extended_precision.multiply_block(
                DesignBlock(high[:, None]), self.residualization_coefficients, 2
            )[0][:, 0]
            working[self.residualized_indices] = combined + self.residualization_coefficients @ low
        return working

    def drop_columns(self, dropped: np.ndarray) -> Self:
        """Remove the working columns in the mask `dropped`, also from the residualized ones."""
        kept = ~dropped
        coefficients = self.residualization_coefficients[kept[self.residualized_indices]]
        coefficients[:, self.columns[dropped]] = 0.0
        return replace(
            self,
            columns=self.columns[kept],
            centre=self.centre[kept[: len(self.centre)]],
            residualized_indices=(np.cumsum(kept) - 1)[
                self.residualized_indices[kept[self.residualized_indices]]
            ],
            residualization_coefficients=coefficients,
        )

    def residualize_columns(
        self, targets: np.ndarray, coefficients: np.ndarray, precision_level: int
    ) -> Self:
        """Replace the working columns `targets` by these combinations of raw columns."""
        unchanged = ~np.isin(self.residualized_indices, targets)
        indices = np.append(self.residualized_indices[unchanged], targets)
        is_dense = np.arange(self.width) < len(self.centre)
        is_dense[indices] = True
        centre = self._get_padded_centre()
        centre[indices] = 0.0
        order = np.argsort(~is_dense, kind="stable")
        return replace(
            self,
            columns=self.columns[order],
            centre=centre[is_dense],
            residualized_indices=np.argsort(order)[indices],
            residualization_coefficients=np.concatenate(
                [self.residualization_coefficients[unchanged], coefficients]
            ),
            precision_level=precision_level,
        )

    def select_response(self, index: int) -> Self:
        """Return the basis for blocks that hold only the response at `index`."""
        if len(self.response_centre) == 1:
            return self
        coefficients = self.response_coefficients
        return replace(
            self,
            response_centre=self.response_centre[[index]],
            response_coefficients=None if coefficients is None else coefficients[[index]],
        )

    @property
    def _is_centring(self) -> bool:
        return self.width == self.raw_width and not len(self.residualized_indices)

    def _get_padded_centre(self) -> np.ndarray:
        return np.concatenate([self.centre, np.zeros(self.width - len(self.centre))])
