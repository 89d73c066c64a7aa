"""The weights of estimates on the training rows: in full, the largest, or summed by group."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from hatmatrix.engine.accumulators import ListAccumulator, ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import iter_batch_indices
from hatmatrix.errors import LimitError
from hatmatrix.model.operator import BlockFunction
from hatmatrix.prediction.effects.functionals import Functionals
from hatmatrix.prediction.effects.grouping import Grouping
from hatmatrix.prediction.effects.scenarios import RowWeights
from hatmatrix.prediction.explanation import MAX_OUTPUT_ROWS, MAX_WEIGHTS, find_top_weights

_MAX_GROUPS = 2_000_000


def _iter_queries(functionals: Functionals) -> Iterator[tuple[np.ndarray, BlockFunction]]:
    """Yield batches of the estimates that are not null, each with its weight function."""
    operator, valid = functionals.context.operator, np.flatnonzero(~np.isnan(functionals.values))
    block_rows = min(operator.layout.block_rows, operator.training.source.size)
    for batch in iter_batch_indices(len(valid), block_rows, 1 << 21):
        yield valid[batch], functionals.make_weight_function(valid[batch])


def compute_weights(functionals: Functionals) -> np.ndarray:
    context, count = functionals.context, len(functionals.values)
    if count * context.row_count > MAX_WEIGHTS:
        raise LimitError(
            f"the weights of {count:,} estimates on {context.row_count:,} rows exceed the limit of "
            f"{MAX_WEIGHTS:,} values. Use explain(), which streams, or request fewer estimates."
        )
    weights = np.full((count, context.row_count), np.nan)
    for indices, function in _iter_queries(functionals):
        weights[indices] = np.hstack(
            context.operator.scan_blocks(partial(ListAccumulator, function))
        )
    return weights


def explain_rows(functionals: Functionals, top: int) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the estimate of each line, and the other columns."""
    context, count = functionals.context, len(functionals.values)
    if count * (top := min(top, context.row_count)) > MAX_OUTPUT_ROWS:
        raise LimitError(
            f"explaining {count:,} estimates with top={top:,} exceeds the limit of "
            f"{MAX_OUTPUT_ROWS:,} output rows. Lower top, or sum the weights with by=."
        )
    columns = find_top_weights(context.operator, _iter_queries(functionals), top)
    return columns.pop("query"), columns


def explain_groups(
    functionals: Functionals, by: Any, top: int | None
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the estimate of each line, and the other columns."""
    operator, count = functionals.context.operator, len(functionals.values)
    grouping = Grouping.from_columns(operator, by, min(_MAX_GROUPS, MAX_OUTPUT_ROWS // count))
    sums = np.full((5, count, grouping.size), np.nan)
    for indices, function in _iter_queries(functionals):
        accumulator = partial(ReduceAccumulator, partial(_sum_weights, grouping, function))
        (sums[:, indices],) = operator.scan_blocks(accumulator, grouping.roles)
    row_count, positive, negative, negative_count, contribution = sums
    groups = np.broadcast_to(np.arange(grouping.size), positive.shape)
    if top is not None:
        groups = np.argsort(-np.abs(positive + negative), axis=1, kind="stable")[:, :top]
    valid = np.flatnonzero(~np.isnan(functionals.values))
    cells = np.repeat(valid, groups.shape[1]), groups[valid].ravel()
    totals = {
        "row_count": row_count[cells].astype(np.int64),
        "weight": (positive + negative)[cells],
        "negative_row_count": negative_count[cells].astype(np.int64),
        "negative_weight": negative[cells],
        "contribution": contribution[cells],
    }
    values = grouping.list_values(operator.training.source.columns)
    return cells[0], {
        f"{name} (value)" if name in totals else name: [levels[k] for k in cells[1].tolist()]
        for name, levels in values.items()
    } | totals


def _sum_weights(grouping: Grouping, function: BlockFunction, block: Block) -> tuple[np.ndarray]:
    sum_by_group = RowWeights(grouping.find_groups(block.extras), grouping.size, None).sum_by_group
    ones, sums = np.ones(block.size), []
    for weights in function(block):
        # A weight that is zero up to rounding does not count as negative.
        is_negative = weights < -1e-12 * np.abs(weights).max()
        parts = ones, weights * ~is_negative, weights * is_negative, 1.0 * is_negative
        sums.append([sum_by_group(values) for values in (*parts, weights * block.response)])
    return (np.array(sums).swapaxes(0, 1),)
