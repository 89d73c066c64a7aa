"""Training data and base operators for the smoothers that hold all rows in memory."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
lazy from scipy.sparse import csr_array

from hatmatrix.engine.accumulators import ListAccumulator, ReduceAccumulator
from hatmatrix.engine.block import Block, concatenate_blocks
from hatmatrix.engine.design_block import DesignBlock, iter_batch_indices
from hatmatrix.engine.driver import parallel_map
from hatmatrix.engine.layout import Layout
from hatmatrix.engine.totals import Totals, compute_totals
from hatmatrix.errors import LimitError
from hatmatrix.formula.design import Design
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.model.operator import (
    RESPONSE_BATCH_ROWS,
    BlockFunction,
    Operator,
    RowDiagnostics,
    RowFunction,
)
from hatmatrix.records import Record
from hatmatrix.smoothers.feature_scaler import FeatureScaler, argsort_rows, select_evenly

MAX_CELLS = 100_000_000
MAX_RESPONSE_SUMS = 13_000
"""The most groups for which `fit_responses` holds a sum of every bootstrap response."""
_MIN_ROWS_PER_TASK = 2_000
_ADVICE = "Fit a sample of the rows, or use Spline or Ridge, which stream."
# A module-level lock, because operators are pickled to predict on Dask.
_diagnostics_lock = threading.RLock()


@dataclass(frozen=True, eq=False)
class TrainingArrays:
    """All n training rows in input order, each repeated by its count.

    Attributes
    ----------
    points : ndarray of shape (n, d)
        The regressors, as transformed by `scaler`.
    y, weights : ndarray of shape (n,)
        The response less `y_mean`; the weights divided by `weight_scale`, their mean.
    positions : ndarray of shape (n,)
        Each row's index in the input.
    """

    frame: ModelFrame
    scaler: FeatureScaler
    points: np.ndarray
    y: np.ndarray
    y_mean: float
    weights: np.ndarray
    weight_scale: float
    positions: np.ndarray
    totals: Totals

    @classmethod
    def read_frame(cls, frame: ModelFrame, name: str, scaler: FeatureScaler | None = None) -> Self:
        """Load the rows for the smoother called `name`. A new scaler is fitted unless passed."""
        if frame.inputs.source.is_distributed:
            raise LimitError(f"{name} needs all rows in memory, but data is distributed. {_ADVICE}")
        _check_size(name, frame.inputs.source.size, frame)
        if not (blocks := frame.scan_blocks(partial(ListAccumulator, lambda block: block))):
            raise frame.inputs.make_no_rows_error()
        block = concatenate_blocks(blocks)
        sums = Totals.from_sums(compute_totals(block))
        if block.counts is not None:
            _check_size(name, sums.n, frame)
            block = block.take(np.repeat(np.arange(block.size), block.counts.astype(np.intp)))
        matrix = block.matrix._replace(dense=block.matrix.to_dense(), sparse_width=0)
        scaler = scaler or FeatureScaler.from_matrix(frame.design, frame.layout, matrix)
        weights = np.ones(block.size) if block.weights is None else block.weights
        scale = float(weights.mean())
        weights = weights / scale
        mean = float(weights @ block.response) / block.size
        points, y = scaler.transform(matrix), block.response - mean
        return cls(frame, scaler, points, y, mean, weights, scale, block.row_indices, sums)

    @classmethod
    def from_record(cls, record: Record, frame: ModelFrame | None, name: str) -> Self:
        assert frame is not None
        scaler = FeatureScaler.from_record(record, frame.design, frame.layout)
        return cls.read_frame(frame, name, scaler)

    @property
    def n(self) -> int:
        return len(self.y)

    @cached_property
    def variance(self) -> float:
        return float(self.weights @ self.y**2) / self.n

    @cached_property
    def first_copies(self) -> np.ndarray:
        """The index of each row's first copy, which represents its input row."""
        return self.positions.searchsorted(self.positions)

    def find_rows(self, block: Block) -> np.ndarray:
        """Return the index of the first copy of each row of `block`."""
        is_identity = block.counts is None and self.positions[-1] == self.n - 1
        return block.row_indices if is_identity else self.positions.searchsorted(block.row_indices)

    def compute_group_means(
        self, groups: np.ndarray, rows: np.ndarray, group_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each group's mean response and total weight in `rows`; zero for an empty group."""
        weights = self.weights.take(rows)
        totals = np.bincount(groups, weights, group_count)
        sums = np.bincount(groups, weights * self.y.take(rows), group_count)
        return sums / np.where(totals > 0, totals, 1.0), totals

    def sample_rows(self, count: int) -> np.ndarray:
        """Return up to `count` row indices, in a way that is invariant to units and row order."""
        if count >= self.n:
            return np.arange(self.n)
        y = self.y / (np.sqrt(self.variance) or 1.0)
        order = argsort_rows(np.column_stack([self.points, y, self.weights]))
        return order[select_evenly(self.n, count)]


def _check_size(name: str, row_count: int, frame: ModelFrame) -> None:
    if row_count * (width := frame.layout.width + 1) > MAX_CELLS:
        raise LimitError(
            f"{name} needs all rows in memory, and {row_count:,} rows of {width:,} columns exceed "
            f"its limit of {MAX_CELLS:,} values. {_ADVICE}"
        )


class InMemoryOperator(Operator):
    """An operator that computes the diagnostics of all rows together, on first use."""

    mean_interval_refusal: str | None = (
        "its weights are learned from the response, so its bias and variance cannot be estimated"
    )
    _diagnostics: RowDiagnostics | None = None

    def __init__(
        self, design: Design, layout: Layout, frame: ModelFrame | None, scaler: FeatureScaler
    ) -> None:
        Operator.__init__(self, design, layout, frame)
        self.scaler = scaler
        if not design.formula.intercept:
            self.notes = ("This smoother always fits an intercept, though the formula has none.",)

    def attach_arrays(self, arrays: TrainingArrays) -> Self:
        self.arrays, self.totals = arrays, arrays.totals
        return self

    @cached_property
    def arrays(self) -> TrainingArrays:
        name = type(self.settings).__name__
        return TrainingArrays.read_frame(self.training.rows, name, self.scaler)

    @abstractmethod
    def compute_all_diagnostics(self) -> RowDiagnostics:
        """Return the diagnostics of every row of `arrays`."""

    def compute_row_diagnostics(self, block: Block) -> RowDiagnostics:
        with _diagnostics_lock:
            if self._diagnostics is None:
                diagnostics = self.compute_all_diagnostics()
                if block.counts is not None:
                    diagnostics = _average_copies(diagnostics, self.arrays.first_copies)
                self._diagnostics = diagnostics
        rows = self.arrays.find_rows(block)
        return RowDiagnostics(*(values.take(rows) for values in self._diagnostics))

    def make_sparse_weights(self, values: Any, groups: Any, rows: Any, group_count: int) -> Any:
        """Return a sparse array (group_count, n) with the values of copies summed in the first."""
        columns = self.arrays.first_copies[rows]
        return csr_array((values, (groups, columns)), (group_count, self.arrays.n))

    def multiply_responses(self, weights: Any, responses: BlockFunction) -> np.ndarray:
        """Return sparse `weights` times `responses`, evaluated only on rows of nonzero weight."""
        columns = weights.tocsc()

        def multiply_block(block: Block) -> tuple[np.ndarray]:
            rows = self.arrays.find_rows(block)
            used = np.flatnonzero(columns.indptr[rows + 1] > columns.indptr[rows])
            total = np.zeros((columns.shape[0], responses(block.take(np.arange(1))).shape[1]))
            for batch in iter_batch_indices(len(used), 1, RESPONSE_BATCH_ROWS):
                factor = columns[:, rows[used[batch]]].tocsr()
                nonzero = np.flatnonzero(np.diff(factor.indptr))
                total[nonzero] += factor[nonzero] @ responses(block.take(used[batch]))
            return (total,)

        return self.scan_blocks(partial(ReduceAccumulator, multiply_block))[0]


def _average_copies(diagnostics: RowDiagnostics, first_copies: np.ndarray) -> RowDiagnostics:
    """Copies can fall in different folds. Their signed RMS preserves the out-of-sample RMSE."""
    residual, leverage, held_out = diagnostics
    counts = np.bincount(first_copies).clip(1)
    leverage, mean, square = (
        np.bincount(first_copies, values) / counts for values in (leverage, held_out, held_out**2)
    )
    return RowDiagnostics(residual, leverage, np.copysign(np.sqrt(square), mean))


class SparseOperator(InMemoryOperator):
    """An operator whose weights factor through disjoint groups of rows: points, leaves or rows."""

    is_step_function = True

    @abstractmethod
    def compute_group_weights(self, new: DesignBlock) -> Any:
        """Return a sparse array of shape (new rows, groups)."""

    @property
    @abstractmethod
    def membership(self) -> Any:
        """A sparse array of shape (groups, n): the weight of each row within its group."""

    def make_weight_function(self, new: DesignBlock) -> BlockFunction:
        weights, arrays = (self.compute_group_weights(new) @ self.membership).tocsc(), self.arrays
        return lambda block: weights[:, arrays.find_rows(block)].toarray()

    def sum_rows(self, new: DesignBlock, coefficients: np.ndarray) -> np.ndarray:
        batches = iter_batch_indices(new.size, min(self.membership.shape[0], 10_000), 1 << 22)
        parts = (coefficients[:, k] @ self.compute_group_weights(new.take(k)) for k in batches)
        return np.asarray(sum(parts))

    def make_sum_weight_function(self, sums: np.ndarray) -> BlockFunction:
        weights, arrays = sums @ self.membership, self.arrays
        return lambda block: weights[:, arrays.find_rows(block)]

    def compute_unscaled_variance(self, new: DesignBlock) -> np.ndarray:
        variances = self._group_variances
        batches = iter_batch_indices(new.size, min(len(variances), 10_000), 1 << 22)
        weights = (self.compute_group_weights(new.take(rows)) for rows in batches)
        return concatenate_vectors(batch.power(2) @ variances for batch in weights)

    @cached_property
    def _group_variances(self) -> np.ndarray:
        arrays = self.arrays
        precisions = np.bincount(arrays.first_copies, arrays.weights)[arrays.first_copies]
        return self.membership.power(2) @ (1 / precisions) / arrays.weight_scale

    def fit_responses(self, responses: BlockFunction) -> RowFunction:
        if self.membership.shape[0] > MAX_RESPONSE_SUMS:
            return lambda new: self.multiply_responses(
                self.compute_group_weights(new) @ self.membership, responses
            )
        sums = self.multiply_responses(self.membership, responses)
        return lambda new: self.compute_group_weights(new) @ sums


def concatenate_vectors(vectors: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenate any number of vectors, including none."""
    return np.concatenate([np.empty(0), *vectors])


def map_tasks[T](function: Callable[[Any], T], items: Any, task_rows: float = np.inf) -> list[T]:
    """Map `function` over `items`, on threads if `task_rows` rows per item repay them."""
    if len(items := list(items)) > 1 and task_rows >= _MIN_ROWS_PER_TASK:
        return parallel_map(function, items)
    with np.errstate(all="ignore"):
        return list(map(function, items))


def select_simplest_minimum(scores: Any, variance: float) -> int:
    """Return the largest index whose score is within ``1e-11 * variance`` of the minimum.

    `scores` are ordered from the most to the least complex model. NaN is treated as infinity.
    """
    scores = np.nan_to_num(np.asarray(scores, float), nan=np.inf, posinf=np.inf)
    return int(np.flatnonzero(scores <= scores.min() + 1e-11 * variance)[-1])
