"""Random samples of rows that do not depend on block boundaries."""

import numpy as np

from hatmatrix.engine.block import Block
from hatmatrix.engine.hashing import mix_bits


def hash_to_uniform(rows: np.ndarray, seed: int = 0) -> np.ndarray:
    """Return a number in [0, 1) determined by each row index."""
    bits = rows.astype(np.uint64) + np.uint64((seed * 0xD1342543DE82EF95 + 1) % 2**64)
    return (mix_bits(bits * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(11)) * 2.0**-53


def sample_row_indices(block: Block, rate: float, seed: int = 0) -> np.ndarray:
    """Return the indices within `block` of the sampled rows, repeated for each sampled copy."""
    if block.counts is None:
        indices = np.arange(block.size)
        return (
            indices
            if rate >= 1
            else np.flatnonzero(hash_to_uniform(block.row_indices, seed) < rate)
        )
    copies = np.ceil(block.counts * rate - hash_to_uniform(block.row_indices, seed))
    return np.repeat(np.arange(block.size), copies.astype(np.intp))
