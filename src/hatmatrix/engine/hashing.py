"""An integer hash that runs on arrays and inside kernels."""

from typing import Any

import numpy as np


def mix_bits(counter: Any) -> Any:
    """Return the SplitMix64 finalizer of unsigned 64-bit integers."""
    bits = counter ^ (counter >> np.uint64(30))
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits
