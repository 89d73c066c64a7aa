"""Matrix products in extended precision, at the speed of BLAS.

Each factor is split into slices of 19 bits on a common grid. A product of two slices then has 38
bits, and up to 2^15 of them add up with no rounding at all, in any order. Only the remainder
is rounded, so each precision level gains 19 bits (Ozaki, Ogita, Oishi and Rump, 2012).
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from hatmatrix.engine.design_block import DesignBlock, iter_batch_indices
from hatmatrix.engine.dispatch import should_use_kernel
lazy from hatmatrix.engine.kernels import compensated

SLICE_BITS = 19
_MAX_EXACT_TERMS = 1 << (53 - 2 * SLICE_BITS)

# For up to this many vectors, slicing the matrix costs more than BLAS saves.
_MAX_KERNEL_VECTORS = 12
ZERO: Any = 0.0

type DoubleDouble = tuple[np.ndarray, np.ndarray]
"""A value as its nearest float64 and the remainder."""


def add_exactly(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    """Add two pairs, keeping the rounding error (Knuth's two-sum)."""
    total = a[0] + b[0]
    from_b = total - a[0]
    return total, (a[0] - (total - from_b)) + (b[0] - from_b) + (a[1] + b[1])


def normalize_pair(pair: DoubleDouble) -> DoubleDouble:
    """Return the same sum with the smallest possible remainder."""
    return add_exactly((pair[0], ZERO), (pair[1], ZERO))


def multiply_exactly(a: np.ndarray, b: np.ndarray) -> DoubleDouble:
    """Multiply entry by entry, keeping the rounding error (Dekker's product)."""
    a_high, b_high = ((wide := v * (2.0**27 + 1)) - (wide - v) for v in (a, b))
    a_low, b_low = a - a_high, b - b_high
    product = a * b
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def multiply_block(
    matrix: DesignBlock, directions: np.ndarray, precision_level: int
) -> DoubleDouble:
    """Return ``matrix.multiply(directions)`` with 19 more bits for each precision level."""
    if (
        should_use_kernel(matrix.dense.size)
        and not matrix.sparse_width
        and 0 < directions.size <= _MAX_KERNEL_VECTORS * matrix.width
    ):
        vectors = np.ascontiguousarray(directions).reshape(-1, matrix.width)
        high, low = pair = np.empty((2, len(vectors), matrix.size))
        compensated.multiply_compensated(matrix.dense, vectors, *pair)
        return (high, low) if directions.ndim == 2 else (high[0], low[0])
    scale = _round_up_to_power_of_two(matrix.compute_max_abs())
    vector_scale = _round_up_to_power_of_two(
        np.abs(directions * scale).max(-1, keepdims=True, initial=0)
    )
    return _multiply_slices(
        DesignBlock.multiply, matrix, scale, directions, vector_scale / scale, precision_level
    )


def multiply_block_transposed(
    matrix: DesignBlock, vector: DoubleDouble, precision_level: int
) -> DoubleDouble:
    """Return ``matrix.multiply_transposed(vector)`` with 19 more bits for each precision level."""
    high, low = vector
    total = (np.zeros(matrix.width), matrix.multiply_transposed(low))
    for rows in iter_batch_indices(matrix.size, 1, _MAX_EXACT_TERMS):
        batch = matrix if len(rows) == matrix.size else matrix.take(rows)
        scale = _round_up_to_power_of_two(batch.compute_max_abs())
        vector_scale = _round_up_to_power_of_two(np.abs(high[rows]).max())
        total = add_exactly(
            total,
            _multiply_slices(
                DesignBlock.multiply_transposed,
                batch,
                scale,
                high[rows],
                vector_scale,
                precision_level,
            ),
        )
    return total


def _multiply_slices(
    product: Callable[[DesignBlock, np.ndarray], np.ndarray],
    matrix: DesignBlock,
    scale: np.ndarray,
    other: np.ndarray,
    other_scale: np.ndarray,
    precision_level: int,
) -> DoubleDouble:
    slices, tails = [], [other]
    for level in range(precision_level):
        slices.append(_round_to_slice(tails[-1], other_scale / 2.0 ** (SLICE_BITS * level)))
        tails.append(tails[-1] - slices[-1])

    exact, rounded = [], []
    for level in range(precision_level):
        head = matrix.map_entries(_round_to_slice, scale / 2.0 ** (SLICE_BITS * level))
        matrix = DesignBlock(
            matrix.dense - head.dense, head.index, matrix.values - head.values, *head[3:]
        )
        exact += [product(head, other_slice) for other_slice in slices[: precision_level - level]]
        rounded.append(product(head, tails[precision_level - level]))
    total: Any = (sum(rounded, product(matrix, other)), 0.0)
    for term in reversed(exact):
        total = add_exactly(total, (term, ZERO))
    return normalize_pair(total)


def _round_to_slice(values: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Round to a multiple of ``scale / 2^19``, by adding a number whose last bit is that."""
    anchor = scale * (1.5 * 2.0 ** (52 - SLICE_BITS))
    rounded = values + anchor
    rounded -= anchor
    return rounded


def _round_up_to_power_of_two(values: np.ndarray) -> np.ndarray:
    # A column of zeros must not count as large when the grid is chosen.
    return np.ldexp(1.0, np.frexp(np.maximum(values, 1e-150))[1])
