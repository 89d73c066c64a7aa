"""Offsets from a prediction to its quantiles, with shape (probabilities, rows)."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import scipy

from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock, iter_batch_indices
from hatmatrix.engine.sampling import hash_to_uniform
from hatmatrix.model.operator import Operator

_REPLICATES = 2_000
_TABLE_SIZE = 4_096


def compute_t_quantiles(
    scale: np.ndarray, df: np.ndarray | float, probabilities: Sequence[float]
) -> np.ndarray:
    """Return the quantiles of `scale` times Student's t."""
    if np.size(df) <= 256:
        return scipy.special.stdtrit(df, np.array(probabilities)[:, None]) * scale
    # The quantile function is slow, and its logarithm is nearly linear in 1 / df.
    position = _TABLE_SIZE / np.maximum(df, 1)
    index = np.minimum(np.nan_to_num(position).astype(np.intp), _TABLE_SIZE - 1)
    quantiles = np.zeros((len(probabilities), len(index)))
    for row, p in zip(quantiles, probabilities, strict=True):
        if p != 0.5:
            values, slopes = (column.take(index) for column in _tabulate_log_t_quantile(p))
            row[:] = np.sign(p - 0.5) * np.exp(values + (position - index) * slopes)
    return quantiles * scale


def rescale_se(se: np.ndarray, offsets: np.ndarray, bounds: Any) -> np.ndarray:
    """Stretch `se` by the factor that took an interval from these `offsets` to these `bounds`."""
    return np.where(se == 0, 0.0, se * np.abs((bounds[1] - bounds[0]) / (offsets[1] - offsets[0])))


@lru_cache(maxsize=8)
def _tabulate_log_t_quantile(probability: float) -> tuple[np.ndarray, np.ndarray]:
    df = 1 / np.linspace(1e-12, 1, _TABLE_SIZE + 1)
    values = np.log(np.abs(scipy.special.stdtrit(df, probability)))
    return values, np.diff(values)


class ResidualBootstrap:
    """Refits to resampled `residuals`, which are scaled to a row of weight 1."""

    def __init__(self, operator: Operator, residuals: np.ndarray) -> None:
        pool = residuals - residuals.mean()
        self._predict_replicates = operator.fit_responses(partial(_draw_residuals, pool))
        # Evenly spaced quantiles represent the pool with less variance than random draws.
        grid = (np.arange(_REPLICATES) + 0.5) / _REPLICATES
        self._new_errors = np.quantile(pool, grid, method="weibull")

    def compute_offsets(
        self, new: DesignBlock, scale: np.ndarray | float, probabilities: Sequence[float]
    ) -> np.ndarray:
        """`scale` is 1 / sqrt(weight) for a new observation, and 0 for the mean."""
        offsets, scale = np.empty((len(probabilities), new.size)), np.broadcast_to(scale, new.size)
        for rows in iter_batch_indices(new.size, _REPLICATES):
            errors = scale[rows, None] * self._new_errors - self._predict_replicates(new.take(rows))
            offsets[:, rows] = np.quantile(errors, probabilities, axis=1)
        return offsets


def _draw_residuals(pool: np.ndarray, block: Block) -> np.ndarray:
    # Draws depend only on the row index, so they do not depend on the block boundaries.
    uniform = hash_to_uniform(block.row_indices[:, None] * _REPLICATES + np.arange(_REPLICATES))
    draws = pool.take((uniform * len(pool)).astype(np.intp))
    return draws if block.total_weights is None else draws / np.sqrt(block.total_weights)[:, None]
