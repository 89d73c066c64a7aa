"""One block's residuals, leverages and HC sums, in NumPy or in a kernel."""

from typing import Any

import numpy as np

from hatmatrix.engine.block import Block, GramAccumulator
from hatmatrix.engine.design_block import EMPTY, MAX_KERNEL_WIDTH
from hatmatrix.engine.dispatch import should_use_kernel
from hatmatrix.engine.hc_weights import compute_hc_weights
lazy from hatmatrix.engine.kernels.residual_pass import accumulate_residuals, accumulate_sparse_sums


class ResidualSums:
    """The running sums of a residual pass. `options` is its `ResidualPassOptions`."""

    def __init__(self, options: Any) -> None:
        self._options = options
        is_robust = options.power is not None
        sparse = options.solution.basis.width - options.dense_width if is_robust else 0
        self._sums_of_squares = np.zeros(2)
        self._sums = np.zeros((3, len(options.directions) if is_robust else 1))
        self._sparse_sums = np.zeros((3, sparse))
        self._meat = GramAccumulator(options.solution.basis.width) if sparse else None

    def _add_block(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        matrix = block.matrix
        use_kernel = matrix.sparse_width or (
            len(matrix.dense) < MAX_KERNEL_WIDTH and should_use_kernel(matrix.dense.size)
        )
        return self._update_with_kernels(block) if use_kernel else self._update_with_numpy(block)

    def _get_response(self, block: Block) -> np.ndarray:
        return np.zeros(block.size) if self._options.solution.is_exact_fit else block.responses[0]

    def _update_with_numpy(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        options, dense = self._options, block.matrix.dense
        projections = options.directions @ dense
        residual = self._get_response(block) - projections[0]
        leverage = options.scale @ (projections[1 : len(dense) + 1] * dense)
        weights = 1.0 if block.weights is None else block.weights
        counts = 1.0 if block.counts is None else block.counts
        leverage *= weights
        if block.added_leverage is not None:
            leverage += block.added_leverage
        variance, trace, quartic, press = compute_hc_weights(
            residual, leverage, weights, counts, options.power or 0, options.leverage_threshold
        )
        self._sums_of_squares += (weights * counts * residual) @ residual, press.sum()
        if options.power is not None:
            projections *= projections
            self._sums[0] += projections @ variance
            self._sums[1] += projections @ trace
            projections *= projections
            self._sums[2] += projections @ quartic
        return residual, leverage

    def _update_with_kernels(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        options, columns = self._options, block.matrix[:3]
        dense_directions, sparse_directions, influence = options.kernel_arrays
        sparse_terms = np.empty(block.matrix.values.shape)
        per_row = np.empty((5 if self._meat else 2, block.size))
        self._sums_of_squares += accumulate_residuals(
            *columns,
            self._get_response(block),
            EMPTY if block.weights is None else block.weights,
            EMPTY if block.counts is None else block.counts,
            EMPTY if block.added_leverage is None else block.added_leverage,
            dense_directions,
            sparse_directions,
            options.scale,
            options.solution.gram_inverse,
            options.power or 0,
            float(options.leverage_threshold),
            per_row,
            sparse_terms,
            self._sums,
        )
        if self._meat:
            self._meat.add(block.matrix, per_row[2] * options.meat_scale)
            per_row[2] = 1.0 if block.total_weights is None else block.total_weights
            is_exact = per_row[1] > options.shortcut_leverage
            unscaled_se = options.solution.unscaled_se[options.dense_width :]
            accumulate_sparse_sums(
                *columns,
                sparse_terms,
                unscaled_se,
                influence,
                per_row[2:],
                is_exact,
                self._sparse_sums,
            )
        return per_row[0], per_row[1]
