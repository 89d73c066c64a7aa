"""Boosting as a linear operator on the response, with its trees held fixed.

With P[t] the projection on the leaf means of stage t, the residuals are
(I - rate P[T]) ... (I - rate P[1]) (I - P[0]) y, where stage 0 is the intercept. Running the
stages in reverse applies the transpose, which gives prediction weights (AXIL, arXiv:2301.01864).
"""

import numpy as np
lazy from scipy.sparse import csr_array

from hatmatrix.engine.design_block import iter_batch_indices
from hatmatrix.engine.dispatch import declare_workload
from hatmatrix.engine.primitives.stagewise import fit_stages
from hatmatrix.engine.sampling import hash_to_uniform
from hatmatrix.smoothers.in_memory import map_tasks

_CACHED_CELLS = 1 << 15
_MAX_EXACT_LEVERAGE_COST = 2e8
_MIN_PROBES, _MAX_PROBES = 4, 64


def make_leaf_indicators(leaves: np.ndarray, leaf_count: int) -> csr_array:
    """Return a 0/1 array (rows, stages * leaf_count) from `leaves` of shape (stages, rows)."""
    stage_count, row_count = leaves.shape
    columns = (leaves.T + np.arange(stage_count) * leaf_count).ravel()
    entries = np.ones(len(columns)), columns, np.arange(row_count + 1) * stage_count
    return csr_array(entries, (row_count, stage_count * leaf_count))


def sum_steps(steps: np.ndarray, leaves: np.ndarray) -> np.ndarray:
    """Sum `steps` (stages, leaves, k) over the leaves of each row, giving shape (rows, k)."""
    stage_count, leaf_count, width = steps.shape
    flat, sums = steps.reshape(stage_count * leaf_count, width), np.empty((leaves.shape[1], width))
    for rows in iter_batch_indices(len(sums), stage_count):
        sums[rows] = make_leaf_indicators(leaves[:, rows], leaf_count) @ flat
    return sums


class StagewiseSmoother:
    """`leaves`, of shape (stages, n), holds each training row's leaf index within each stage."""

    def __init__(
        self, leaves: np.ndarray, leaf_count: int, weights: np.ndarray, learning_rate: float
    ) -> None:
        self.leaves, self._weights, self._order = leaves, weights, np.arange(len(leaves))
        totals = np.array([np.bincount(stage, weights, leaf_count) for stage in leaves])
        self._scales = learning_rate / np.where(totals > 0, totals, np.inf)
        self._scales[0] /= learning_rate

    def fit_steps(self, responses: np.ndarray) -> np.ndarray:
        """Return leaf values (stages, leaves, k). `responses` (n, k) become the residuals."""
        steps = np.zeros((*self._scales.shape, responses.shape[1]))
        fit_stages(responses, self._weights, self.leaves, self._scales, steps, self._order)
        return steps

    def fit_transposed_steps(self, leaf_sums: np.ndarray) -> np.ndarray:
        """Transpose k combinations of leaf values, `leaf_sums` of shape (stages, leaves, k).

        A training row's prediction weight is its own weight times `sum_steps` of the result.
        """
        steps, row_count = np.empty(leaf_sums.shape), len(self._weights)
        order, width = self._order[::-1].copy(), max(_CACHED_CELLS // row_count, 16)

        def fit_batch(start: int) -> None:
            batch = np.array(leaf_sums[:, :, start : start + width], float, order="C")
            residuals = np.zeros((row_count, batch.shape[2]))
            fit_stages(residuals, self._weights, self.leaves, self._scales, batch, order)
            steps[:, :, start : start + width] = batch

        with declare_workload(self.leaves.size * steps.shape[2] // 64):
            map_tasks(fit_batch, range(0, steps.shape[2], width), row_count)
        return steps

    @property
    def _leverage_cost(self) -> int:
        return self.leaves.size * self._scales.size // 2

    @property
    def has_cheap_leverages(self) -> bool:
        return self._leverage_cost <= _MAX_EXACT_LEVERAGE_COST

    def compute_leverages(self) -> np.ndarray:
        """Return the diagonal of the hat matrix, in O(n * leaves * stages²) time.

        The hat matrix is the sum over t of (the stages after t) applied to rate P[t], so each
        leaf's indicator is passed through the later stages and read at its own rows.
        """
        (stage_count, leaf_count), rows = self._scales.shape, np.arange(len(self._weights))
        batch_size = max(_CACHED_CELLS // (len(rows) * leaf_count), 1)

        def sum_stages(starts: np.ndarray) -> np.ndarray:
            total = np.zeros(len(rows))
            for start in starts:
                leaves, scales = self.leaves[start:], self._scales[start:]
                count = min(batch_size, len(leaves))
                # A multiple of the SIMD width is faster than a loop with a remainder.
                width = -(-count * leaf_count // 16) * 16
                steps, residuals = np.zeros((*scales.shape, width)), np.zeros((len(rows), width))
                np.fill_diagonal(steps.reshape(-1, width)[: count * leaf_count], 1.0)
                order = self._order[: len(leaves)]
                fit_stages(residuals, self._weights, leaves, scales, steps, order)
                columns = leaves[:count] + leaf_count * np.arange(count)[:, None]
                total -= residuals[rows, columns].sum(axis=0)
            return total

        starts = np.arange(0, stage_count, batch_size)
        with declare_workload(self._leverage_cost // 256):
            tasks = [starts[k::4] for k in range(4)]
            return self._weights * sum(map_tasks(sum_stages, tasks, self._leverage_cost / 20_000))

    def estimate_leverages(self) -> np.ndarray:
        """Return approximate leverages, whose sum is Hutchinson's estimate of the trace."""
        row_count = len(self._weights)
        width = int(np.clip(2 ** round(np.log2(4e5 / row_count)), _MIN_PROBES, _MAX_PROBES))
        uniform = hash_to_uniform(np.arange(row_count * width)).reshape(row_count, width)
        signs, roots = np.where(uniform < 0.5, -1.0, 1.0), np.sqrt(self._weights)[:, None]
        self.fit_steps(residuals := signs / roots)
        trace = row_count - np.vdot(signs * roots, residuals) / width
        # The first-order leverages: the sum of a row's weights in its own leaves.
        shape = self._weights * sum_steps(self._scales[:, :, None], self.leaves)[:, 0]
        return np.minimum(shape * (trace / shape.sum()), 0.99)
