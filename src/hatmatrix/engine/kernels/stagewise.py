"""Forward stagewise fitting of leaf means, for many responses at once."""

import numpy as np

from hatmatrix.engine.kernels.jit import kernel


@kernel
def fit_stages(
    residuals: np.ndarray,
    weights: np.ndarray,
    leaves: np.ndarray,
    scales: np.ndarray,
    steps: np.ndarray,
    order: np.ndarray,
) -> None:
    """See `primitives.stagewise.fit_stages`. One pass ends a stage and sums for the next."""
    row_count, width = residuals.shape
    previous, previous_leaves = np.zeros_like(steps[0]), leaves[order[0]]
    for stage in order:
        current, current_leaves = steps[stage], leaves[stage]
        if width == 1:
            # Entering the vectorized loop below costs more than one column's arithmetic.
            for i in range(row_count):
                residuals[i, 0] -= previous[previous_leaves[i], 0]
                current[current_leaves[i], 0] += weights[i] * residuals[i, 0]
        else:
            for i in range(row_count):
                source, target, weight = previous_leaves[i], current_leaves[i], weights[i]
                for k in range(width):
                    residual = residuals[i, k] - previous[source, k]
                    residuals[i, k] = residual
                    current[target, k] += weight * residual
        for leaf in range(len(current)):
            for k in range(width):
                current[leaf, k] *= scales[stage, leaf]
                previous[leaf, k] = current[leaf, k]
        previous_leaves = current_leaves
    for i in range(row_count):
        for k in range(width):
            residuals[i, k] -= previous[previous_leaves[i], k]
