"""The second pass of a fit: residuals, leverages, and the sums for HC covariances."""

from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
lazy from scipy.sparse import csr_array

from hatmatrix.engine.block import Block, concatenate_blocks
from hatmatrix.engine.primitives.residual_sums import ResidualSums
from hatmatrix.linear.solver import Solution

# With no more sparse columns than this, every row adds to every coefficient's sums.
MIN_SHORTCUT_COLUMNS = 24


class ResidualPassOptions:
    """The settings and precomputed arrays of a residual pass.

    Parameters
    ----------
    power : int or None
        Of 1 - h in the HC variance. None computes only residuals and leverages.
    leverage_threshold : float
        Rows of higher leverage are kept, and left out of the quartic sum.
    shortcut_leverage : float
        A row up to this leverage adds to the trace and the quartic sum of a factor's
        coefficients only for its levels, so that the factor costs like one column.
    """

    def __init__(
        self,
        solution: Solution,
        power: int | None = None,
        leverage_threshold: float = np.inf,
        shortcut_leverage: float = 0,
    ) -> None:
        self.solution, self.power, self.leverage_threshold = solution, power, leverage_threshold
        basis = solution.basis
        d = self.dense_width = len(basis.centre)
        # The shortcut needs each level's influence to be a row of the inverse Gram matrix.
        shortcut = (
            basis.width - d > MIN_SHORTCUT_COLUMNS
            and not basis.residualization_coefficients[:, basis.columns[d:]].any()
        )
        self.shortcut_leverage = shortcut_leverage if shortcut else -1.0
        self.scale = np.sqrt(np.abs(solution.gram_inverse.diagonal()[:d]))
        self.scale[self.scale == 0] = 1.0
        # Keeps the meat, which is quadratic in the weights, within the range of float64.
        self.meat_scale = solution.gram_inverse[-1, -1] if basis.width else 1.0
        # For most coefficients the influence is a row of the inverse, which leverage needs anyway.
        explicit = [] if power is None or d < 1 else [0]
        if explicit and len(basis.residualized_indices):
            is_combined = basis.residualization_coefficients[:, basis.columns[:d]].any(axis=0)
            explicit = np.union1d(explicit, np.flatnonzero(is_combined)).tolist()
        coefficients = solution.working_coefficients[None] * (not solution.is_exact_fit)
        self.directions = np.concatenate(
            [
                coefficients,
                solution.gram_inverse[:d] / self.scale[:, None],
                solution.influence[explicit],
            ]
        )
        self.direction_indices = np.arange(1, d + 1)
        self.direction_indices[explicit] = np.arange(d + 1, d + 1 + len(explicit))

    @cached_property
    def kernel_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The dense and sparse parts of the directions, and the sparse coefficients' influence."""
        d, directions = self.dense_width, self.directions
        dense = np.zeros((d, len(directions) + -len(directions) % 4))
        dense[:, : len(directions)] = directions[:, :d].T
        influence = self.solution.influence[d:] if self.power is not None else directions[:0]
        by_column = np.zeros((influence.shape[1], len(influence) + -len(influence) % 16))
        by_column[:, : len(influence)] = influence.T
        return dense, np.ascontiguousarray(directions[:, d:]), by_column


class ResidualStatistics(NamedTuple):
    """The sums of a residual pass. Arrays are by coefficient, relative to its unscaled SE.

    See `compute_hc_weights` for `variance`, `trace` and `quartic`. `skipped_fraction` is the
    part of a coefficient's squared influence that the shortcut omitted from its quartic sum.
    """

    rss: float
    press: float
    variance: np.ndarray
    trace: np.ndarray
    quartic: np.ndarray
    skipped_fraction: np.ndarray
    high_leverage_rows: Block | None
    max_leverage: float


class ResidualAccumulator(ResidualSums):
    """Accumulates a `ResidualStatistics` from blocks in the working basis."""

    def __init__(self, options: ResidualPassOptions) -> None:
        super().__init__(options)
        self._high_leverage_blocks: list[Block] = []
        self._max_leverage = 0.0

    def update(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Add a block, and return its residuals and leverages."""
        if block.weights is not None and not 1e-50 < (unit := block.weights.max()) < 1e50:
            # Squared weights would leave float64's range. This block has the same sums.
            scale = np.full(block.matrix.width, root := np.sqrt(unit))
            scaled = block.with_columns(
                block.matrix.map_entries(np.multiply, scale), block.responses * root
            )
            scaled.weights = block.weights / unit
            residual, leverage = ResidualAccumulator.update(self, scaled)
            return residual / root, leverage
        residual, leverage = self._add_block(block)
        if (max_leverage := leverage.max()) > self._options.leverage_threshold:
            self._high_leverage_blocks.append(
                block.take(np.flatnonzero(leverage > self._options.leverage_threshold))
            )
        self._max_leverage = max(self._max_leverage, max_leverage)
        return residual, leverage

    def merge(self, other: Self) -> None:
        self._sums_of_squares += other._sums_of_squares
        self._sums += other._sums
        self._sparse_sums += other._sparse_sums
        self._high_leverage_blocks += other._high_leverage_blocks
        self._max_leverage = max(self._max_leverage, other._max_leverage)
        if self._meat and other._meat:
            self._meat.merge(other._meat)

    def finish(self) -> ResidualStatistics:
        options = self._options
        variance, trace, quartic = self._sums[
            :, [] if options.power is None else options.direction_indices
        ]
        skipped = np.zeros(len(trace))
        if self._meat:
            covered, sparse_trace, sparse_quartic = self._sparse_sums
            influence = options.solution.influence[options.dense_width :]
            sparse_variance = (
                _compute_sandwich_diagonal(influence, self._meat.finish()) / options.meat_scale
            )
            omitted = np.maximum(1 - covered, 0) * (options.shortcut_leverage > 0)
            variance = np.append(variance, np.maximum(sparse_variance, 0))
            trace = np.append(trace, sparse_trace + omitted)
            quartic = np.append(quartic, sparse_quartic)
            skipped = np.append(skipped, omitted)
        high = (
            concatenate_blocks(self._high_leverage_blocks) if self._high_leverage_blocks else None
        )
        rss, press = self._sums_of_squares.tolist()
        return ResidualStatistics(
            rss, press, variance, trace, quartic, skipped, high, self._max_leverage
        )


def _compute_sandwich_diagonal(bread: np.ndarray, meat: np.ndarray) -> np.ndarray:
    if len(meat) > 500 and np.count_nonzero(meat) < meat.size / 50:
        # The levels of one factor never co-occur, so a wide factor makes the meat sparse.
        return np.vecdot(bread @ csr_array(meat), bread)
    return np.vecdot(bread @ meat, bread)


def compute_residuals_and_leverages(
    options: ResidualPassOptions, block: Block
) -> tuple[np.ndarray, np.ndarray]:
    """`block` is in the working basis. With counts, the leverage is that of one copy."""
    with np.errstate(all="ignore"):
        return ResidualAccumulator(options).update(block)
