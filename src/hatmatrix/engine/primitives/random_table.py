"""Counter-based random draws from a table of 65,536 values."""

import numpy as np

from hatmatrix.engine.dispatch import should_use_kernel
from hatmatrix.engine.hashing import mix_bits
lazy from hatmatrix.engine.kernels.bootstrap_weights import draw_from_table

TABLE_SIZE = 1 << 16
_STRIDE = np.uint64(0x9E3779B97F4A7C15)


def draw_values(table: np.ndarray, seed: int, keys: np.ndarray, draws: range) -> np.ndarray:
    """Return shape (keys, draws). 64 bits serve 4 draws, so `draws` starts at a multiple of 4."""
    streams = mix_bits(keys.view(np.uint64) + mix_bits(np.array([seed], np.uint64) + _STRIDE))
    steps = np.arange(draws.start // 4 + 1, (draws.stop + 3) // 4 + 1, dtype=np.uint64) * _STRIDE
    if should_use_kernel():
        draw_from_table(table, streams, steps, values := np.empty((len(keys), len(draws))))
        return values
    indices = mix_bits(streams[:, None] + steps).view(np.uint16)
    return table.take(indices).astype(float, copy=False)[:, : len(draws)]
