"""Products of a block with a few vectors in twice the precision (Ogita, Rump and Oishi, 2005)."""

from typing import Any

import numpy as np
from numba import types

from hatmatrix.engine.kernels.jit import exact_kernel, intrinsic

_TILE = 512


@intrinsic
def _fused_multiply_add(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return ``a * b + c`` with one rounding."""
    return types.float64(a, b, c), lambda context, builder, _, arguments: builder.fma(*arguments)


@exact_kernel
def multiply_compensated(
    dense: np.ndarray, directions: np.ndarray, high: np.ndarray, low: np.ndarray
) -> None:
    """Set `high` to ``directions @ dense``, and `low` to its rounding error."""
    for start in range(0, dense.shape[1], _TILE):
        for j in range(len(directions)):
            sums, remainders = high[j, start : start + _TILE], low[j, start : start + _TILE]
            for i in range(len(sums)):
                sums[i] = remainders[i] = 0.0
            for k in range(len(dense)):
                factor, x = directions[j, k], dense[k, start:]
                for i in range(len(sums) if factor else 0):
                    product = factor * x[i]
                    total = sums[i] + product
                    rounded = total - sums[i]
                    remainder = (sums[i] - (total - rounded)) + (product - rounded)
                    remainders[i] += remainder + _fused_multiply_add(factor, x[i], -product)
                    sums[i] = total
            for i in range(len(sums)):
                total = sums[i] + remainders[i]
                remainders[i] -= total - sums[i]
                sums[i] = total
