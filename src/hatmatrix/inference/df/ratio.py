"""An approximation of Satterthwaite's df in O(rank²) memory, for wide or large designs.

1 / √df is taken as the mean of a value for each row, weighted by the row's squared influence. The
values reproduce the exact df of the fitted values of some probe rows, so the result is exact for
the level means of a one-way layout. Each high-leverage row is a probe and has its own value; the
other rows share one value and one probe in each bin of leverage.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock, iter_batch_indices
from hatmatrix.engine.hc_weights import UNIT_LEVERAGE_THRESHOLD, compute_leverage_inflation
from hatmatrix.engine.quadratic_form import make_quadratic_form
from hatmatrix.inference.df.satterthwaite import Satterthwaite, sum_outer_products
from hatmatrix.linear.residual_pass import ResidualPassOptions, compute_residuals_and_leverages

_BIN_COUNT = 128
_MIN_INDIVIDUAL_LEVERAGE = 0.02 + 1e-9
_PROBE_BUDGET = 2e9
# Leverages within this ratio are tied, so that rounding does not choose between them.
_TIE_RATIO = 1 + 1e-7

type DfFunction = Callable[[DesignBlock], Any]


class RatioDf(NamedTuple):
    """df = (c'A c / c'B c)², with `matrices` holding A and B."""

    matrices: np.ndarray
    identifies_rows: bool = False

    def make_function(self, whitener: np.ndarray) -> DfFunction:
        numerator, denominator = (
            make_quadratic_form(whitener @ matrix @ whitener.T) for matrix in self.matrices
        )
        return partial(_evaluate_ratio, numerator, denominator)

    def to_record(self) -> dict[str, Any]:
        return {"ratio": self.matrices}


def _evaluate_ratio(
    numerator: DfFunction, denominator: DfFunction, rows: DesignBlock
) -> np.ndarray:
    divisor = denominator(rows)
    return np.maximum(numerator(rows) / np.where(divisor > 0, divisor, np.inf), 1.0) ** 2


class Probes(NamedTuple):
    """Whitened unit contrasts, their df, and the positions of the rows with their own values."""

    contrasts: np.ndarray
    df: np.ndarray
    individual_rows: np.ndarray


def select_probes(satterthwaite: Satterthwaite) -> Probes:
    model = satterthwaite.model
    cost = model.totals.row_count * max(satterthwaite.unit_count, model.solution.rank, 200)
    limit = int(np.clip(_PROBE_BUDGET / cost, 32, 1_000))
    measure = partial(_select_block_candidates, ResidualPassOptions(model.solution), limit)
    (candidates,) = model.scan_blocks(
        partial(ReduceAccumulator, measure, partial(_merge_candidates, limit))
    )
    leverage, rows, contrasts = candidates
    is_individual = leverage > _find_threshold(leverage, limit)
    is_probe = is_individual | _is_bin_maximum(leverage * ~is_individual)
    contrasts = contrasts[is_probe] / np.linalg.norm(contrasts[is_probe], axis=1, keepdims=True)
    df = satterthwaite.compute_df([contrasts[:, None]])[0] if len(contrasts) else np.empty(0)
    return Probes(contrasts[np.isfinite(df)], df[np.isfinite(df)], rows[is_individual])


def calibrate_ratio(satterthwaite: Satterthwaite, probes: Probes) -> RatioDf:
    model, targets = satterthwaite.model, probes.df**-0.5
    classify = partial(
        _classify_rows,
        ResidualPassOptions(model.solution),
        satterthwaite.power,
        probes.individual_rows,
    )
    directions = probes.contrasts @ model.solution.whitener.T
    class_count = _BIN_COUNT + len(probes.individual_rows)
    measure = partial(_sum_influence_by_class, classify, class_count, directions)
    (fractions,) = model.scan_blocks(partial(ReduceAccumulator, measure))
    fractions /= fractions.sum(axis=1, keepdims=True)
    # Multiplicative updates keep the values positive. Each follows the probes that it influences.
    affinity = fractions**4 + 1e-300
    affinity /= affinity.sum(axis=0)
    values = targets @ affinity
    for _ in range(10):
        values = np.minimum(values * ((targets / (fractions @ values)) @ affinity), 1.0)
    weights = [partial(_compute_weights, classify, each) for each in (values**0, values)]
    return RatioDf(np.array([sum_outer_products(model, each) for each in weights]))


def _assign_bins(leverage: np.ndarray) -> np.ndarray:
    """Use four bins to an octave of h / (1 - h), offset so that no simple fraction is an edge."""
    leverage = np.clip(leverage, 1e-12, UNIT_LEVERAGE_THRESHOLD)
    bins = 4 * np.log2(leverage / (1 - leverage)) + _BIN_COUNT - 16.37
    return np.clip(bins, 0, _BIN_COUNT - 1).astype(np.intp)


def _is_bin_maximum(leverage: np.ndarray) -> np.ndarray:
    bins, maxima, mask = _assign_bins(leverage), np.zeros(_BIN_COUNT), np.zeros(len(leverage), bool)
    np.maximum.at(maxima, bins, leverage)
    indices = np.flatnonzero(leverage * _TIE_RATIO > maxima[bins])
    mask[indices[np.unique(bins[indices], return_index=True)[1]]] = True
    return mask


def _find_threshold(leverage: np.ndarray, limit: int) -> float:
    """Return a leverage that at most `limit` rows exceed."""
    top = np.partition(leverage, -limit - 1)[-limit - 1] if len(leverage) > limit else 0.0
    return max(top * _TIE_RATIO, _MIN_INDIVIDUAL_LEVERAGE)


def _find_candidates(leverage: np.ndarray, limit: int) -> np.ndarray:
    """Return the rows that may be probes or set the threshold once other blocks are merged."""
    top = np.argsort(-np.round(leverage, 9), kind="stable")[: limit + 1]
    mask = _is_bin_maximum(leverage)
    mask[top] = leverage[top] > 0
    return np.flatnonzero(mask)


def _select_block_candidates(options: ResidualPassOptions, limit: int, block: Block) -> tuple[Any]:
    leverage = compute_residuals_and_leverages(options, block)[1]
    indices = _find_candidates(leverage * (leverage < UNIT_LEVERAGE_THRESHOLD), limit)
    contrasts = block.matrix.take(indices).multiply(options.solution.whitener.T).T
    return ((leverage[indices], block.row_indices[indices], contrasts),)


def _merge_candidates(limit: int, first: Any, second: Any) -> Any:
    arrays = [np.concatenate(pair) for pair in zip(first, second, strict=True)]
    indices = _find_candidates(arrays[0], limit)
    return [array[indices] for array in arrays]


def _classify_rows(
    options: ResidualPassOptions, power: int, individual_rows: np.ndarray, block: Block
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each row's value, and the row's weight in tr K."""
    leverage = compute_residuals_and_leverages(options, block)[1]
    classes, is_individual = _assign_bins(leverage), np.isin(block.row_indices, individual_rows)
    classes[is_individual] = _BIN_COUNT + individual_rows.searchsorted(
        block.row_indices[is_individual]
    )
    weights = compute_leverage_inflation(leverage, power - 1)
    return classes, weights if block.total_weights is None else weights * block.total_weights


def _compute_weights(classify: Callable[..., Any], values: np.ndarray, block: Block) -> np.ndarray:
    classes, weights = classify(block)
    return values[classes] * weights


def _sum_influence_by_class(
    classify: Callable[..., Any], class_count: int, directions: np.ndarray, block: Block
) -> tuple[np.ndarray]:
    (classes, weights), totals = classify(block), np.zeros((len(directions), class_count))
    order = np.argsort(classes.astype(np.uint16), kind="stable")
    for batch in map(order.take, iter_batch_indices(block.size, len(directions), 1 << 17)):
        squares = (block.matrix.take(batch).multiply(directions) * np.sqrt(weights[batch])) ** 2
        present, starts = np.unique(classes[batch], return_index=True)
        totals[:, present] += np.add.reduceat(squares, starts, axis=1)
    return (totals,)
