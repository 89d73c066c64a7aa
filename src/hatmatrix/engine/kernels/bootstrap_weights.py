"""Random draws from a table of 65,536 numbers."""

import numpy as np

from hatmatrix.engine import hashing
from hatmatrix.engine.kernels.jit import helper, kernel

_mix_bits = helper(hashing.mix_bits)


@kernel
def draw_from_table(
    table: np.ndarray, streams: np.ndarray, steps: np.ndarray, out: np.ndarray
) -> None:
    """Fill a row of `out` for each stream, with four draws for each step."""
    bits = np.empty(len(steps), np.uint64)
    quarters = bits.view(np.uint16)
    for i in range(len(streams)):
        stream, row = streams[i], out[i]
        for k in range(len(steps)):
            bits[k] = _mix_bits(stream + steps[k])
        for k in range(len(row)):
            row[k] = table[quarters[k]]
