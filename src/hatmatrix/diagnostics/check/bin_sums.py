"""The check's pass over the rows: sums by bin, moments, and the most influential rows."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from hatmatrix.diagnostics.check.alternatives import Alternative, assign_alternative_bins
from hatmatrix.diagnostics.check.binning import BIN_COUNT
from hatmatrix.diagnostics.check.residuals import ResidualBlock
from hatmatrix.engine.block import GramAccumulator
from hatmatrix.engine.primitives.binning import add_by_bin

_SCALAR_COUNT = 5
_MAX_INFLUENTIAL_ROWS = 10


class BinSums(NamedTuple):
    """Sums over the rows of each bin, with w the weight and v = w² e² / (1 - h)."""

    row_count: np.ndarray
    weight: np.ndarray  # w
    score: np.ndarray  # w e
    variance: np.ndarray  # v
    squares: np.ndarray  # the squared standardized residual
    weighted_columns: np.ndarray  # w x, shape (bins, width)
    variance_columns: np.ndarray  # v x


class CheckSums(NamedTuple):
    """The result of the pass."""

    bins: list[BinSums]  # for each alternative
    gram: np.ndarray  # w x x'
    meat: np.ndarray  # v x x'
    design_score: np.ndarray  # w e x, which is zero unless the rows are a sample
    rss: float
    moments: np.ndarray  # powers 0 to 4 of the standardized residuals
    influential: np.ndarray  # row index, residual, leverage, unscaled Cook's distance; descending


class CheckAccumulator:
    """Accumulates `CheckSums` in O(alternatives × bins × columns) memory."""

    def __init__(self, dense_width: int, sparse_width: int, alternatives: Sequence[Alternative]):
        self._alternatives, width = alternatives, dense_width + sparse_width
        self._dense = np.zeros((len(alternatives), BIN_COUNT, _SCALAR_COUNT + 2 * dense_width))
        self._sparse = np.zeros((len(alternatives), 2, BIN_COUNT * sparse_width))
        self._grams = GramAccumulator(width), GramAccumulator(width)
        self._design_score, self._moments = np.zeros(width), np.zeros(6)
        self._influential = np.empty((0, 4))

    def update(self, rows: ResidualBlock) -> None:
        matrix, standardized = rows.matrix, rows.standardized
        weights, squares = rows.counts * rows.weights, standardized * standardized
        counts, scores = rows.counts * (rows.leverage < 1), weights * rows.residual
        factors, counted = np.array([weights, weights * squares]), counts * squares
        bins = assign_alternative_bins(self._alternatives, rows)
        if self._alternatives:
            scalars = np.array([counts, weights, scores, factors[1], counted])
            add_by_bin(scalars, matrix.dense, factors, bins, self._dense)
        for index, values in zip(matrix.index, matrix.values, strict=True):
            for table, row_bins in zip(self._sparse, bins, strict=True):
                keys = row_bins.astype(np.intp) * matrix.sparse_width + index
                table += [np.bincount(keys, factor * values, table.shape[1]) for factor in factors]
        for gram, factor in zip(self._grams, factors, strict=True):
            gram.add(matrix, factor)
        self._design_score += matrix.multiply_transposed(scores)
        self._moments[:3] += counts.sum(), counts @ standardized, counted.sum()
        self._moments[3:] += counted @ standardized, counted @ squares, scores @ rows.residual
        distances = squares * rows.leverage * rows.inflation
        count = min(_MAX_INFLUENTIAL_ROWS, len(distances))
        top = np.argpartition(-distances, count - 1)[:count]
        columns = rows.row_indices, rows.residual, rows.leverage, distances
        self._merge_influential(np.array([column[top] for column in columns]).T)

    def merge(self, other: Self) -> None:
        self._dense += other._dense
        self._sparse += other._sparse
        for gram, other_gram in zip(self._grams, other._grams, strict=True):
            gram.merge(other_gram)
        self._design_score += other._design_score
        self._moments += other._moments
        self._merge_influential(other._influential)

    def finish(self) -> CheckSums:
        bins = []
        for dense, sparse in zip(self._dense, self._sparse, strict=True):
            halves = zip(np.hsplit(dense[:, _SCALAR_COUNT:], 2), sparse, strict=True)
            columns = [np.hstack([d, s.reshape(BIN_COUNT, -1)]) for d, s in halves]
            bins.append(BinSums(*dense[:, :_SCALAR_COUNT].T, *columns))
        gram, meat = (accumulator.finish() for accumulator in self._grams)
        moments, rss = self._moments[:5], self._moments[5]
        return CheckSums(bins, gram, meat, self._design_score, rss, moments, self._influential)

    def _merge_influential(self, rows: np.ndarray) -> None:
        rows = np.concatenate([self._influential, rows])
        rows = rows[np.unique(rows[:, 0], return_index=True)[1]]
        self._influential = rows[np.argsort(-rows[:, 3], kind="stable")[:_MAX_INFLUENTIAL_ROWS]]
