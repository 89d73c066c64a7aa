"""Forward stagewise fitting of leaf means: boosting with its trees held fixed."""

import numpy as np

from hatmatrix.engine.dispatch import should_use_kernel
lazy from hatmatrix.engine.kernels import stagewise


def fit_stages(
    residuals: np.ndarray,
    weights: np.ndarray,
    leaves: np.ndarray,
    scales: np.ndarray,
    steps: np.ndarray,
    order: np.ndarray,
) -> None:
    """Run the stages in `order`, updating `residuals` and `steps` in place.

    Stage t adds each leaf's weighted sum of residuals to ``steps[t]``, multiplies that by
    ``scales[t]``, and subtracts it from the residuals of the leaf's rows.

    Parameters
    ----------
    residuals : ndarray of shape (n, k)
    weights : ndarray of shape (n,)
    leaves : uint8 ndarray of shape (stages, n)
    scales : ndarray of shape (stages, leaves)
    steps : ndarray of shape (stages, leaves, k)
    """
    if should_use_kernel(residuals.size * len(order) // 64):
        stagewise.fit_stages(residuals, weights, leaves, scales, steps, order)
        return
    indices = np.arange(scales.shape[1])[:, None]
    for stage in order:
        step = steps[stage]
        step += ((leaves[stage] == indices) * weights) @ residuals
        step *= scales[stage, :, None]
        residuals -= step.take(leaves[stage], axis=0)
