"""Find the levels of a design's factors in one pass over the usable rows."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from hatmatrix.data.categorical import get_sort_key
from hatmatrix.data.source import Chunk, ChunkingOptions
from hatmatrix.engine.accumulators import MappedAccumulator
from hatmatrix.formula.design import Design, get_min_count, unwrap_factor
from hatmatrix.formula.expressions import Evaluator, iter_row_inputs
from hatmatrix.formula.factors import (
    LevelAccumulator,
    count_levels,
    find_mode,
    find_reference_levels,
    merge_rare_levels,
    order_levels,
)
from hatmatrix.formula.inputs import Inputs
from hatmatrix.formula.recoding import MISSING_LEVEL
from hatmatrix.formula.syntax import Node

_FIRST_ROWS = 4_000


def build_levels(
    factors: Sequence[Node], inputs: Inputs, first_row: Evaluator, fallback: Design | None
) -> dict[str, tuple[Any, ...]]:
    """Return the levels of each factor, and add its fill level and references to the states."""
    source, states = inputs.source, inputs.states
    needs_counts = states.imputation.values or any(map(get_min_count, factors))
    summarize = partial(
        _count_usable_levels if needs_counts else _list_usable_levels, factors, inputs
    )
    # A subset may well have one row for each level.
    accumulator = partial(LevelAccumulator, factors, bool(inputs.counts or fallback))
    factory = partial(MappedAccumulator, summarize, accumulator)
    levels, fill_levels = {}, {}
    for factor, counts in source.fold(inputs.names, factory, ChunkingOptions()).items():
        missing_count = counts.pop(None, 0)
        if not states.imputation.values.keys().isdisjoint(iter_row_inputs(factor)):
            fill_levels[factor.text] = MISSING_LEVEL if missing_count else find_mode(counts)
            counts.update({MISSING_LEVEL: missing_count} if missing_count else {})
        if not counts:
            raise inputs.make_no_rows_error()
        seen = merge_rare_levels(factor, counts, first_row)
        if fallback is None:
            core = unwrap_factor(factor)
            declared = source.columns[core.name].metadata.levels if core.kind == "name" else ()
            levels[factor.text] = order_levels(factor, seen, declared, first_row)
        else:
            # The subset may lack the reference level, so the full order is not derived again.
            known = [level for level in fallback.levels[factor.text] if level in seen]
            levels[factor.text] = (*known, *sorted(seen - {*known}, key=get_sort_key))
        if factor.alias == "i":
            all_levels = (fallback.levels if fallback else levels)[factor.text]
            count = len(seen.intersection(find_reference_levels(factor, all_levels, first_row)))
            states[factor.text] = {"reference_count": min(count, len(seen) - 1)}
    states.imputation = states.imputation._replace(levels=fill_levels)
    return levels


def _count_usable_levels(
    factors: Sequence[Node], inputs: Inputs, chunk: Chunk
) -> tuple[dict[Node, Counter], int]:
    evaluator = Evaluator(chunk.columns, inputs.states, is_raw=True)
    counts = inputs.count_usable_rows(chunk)
    levels = {factor: count_levels(evaluator.evaluate(factor), counts) for factor in factors}
    return levels, int(np.count_nonzero(counts))


def _list_usable_levels(
    factors: Sequence[Node], inputs: Inputs, chunk: Chunk
) -> tuple[dict[Node, dict[Any, int]], int]:
    """Give each level the count 1, which is faster than counting."""
    evaluator = Evaluator(chunk.columns, inputs.states)
    values = {factor: evaluator.evaluate(factor) for factor in factors}
    # If the first rows have every level, the remaining rows need no test for missing values.
    for size in (_FIRST_ROWS, chunk.size) if chunk.size > 2 * _FIRST_ROWS else (chunk.size,):
        first = {name: column[:size] for name, column in chunk.columns.items()}
        usable = inputs.find_usable_rows(Chunk(chunk.start, size, first))
        subset = {factor: labels[:size] for factor, labels in values.items()}
        if not usable.all():
            subset = {
                factor: labels.take(np.flatnonzero(usable)) for factor, labels in subset.items()
            }
        levels = {factor: labels.get_observed_levels() for factor, labels in subset.items()}
        if size < chunk.size and all(levels[f] == values[f].get_observed_levels() for f in factors):
            break
    row_count = int(np.count_nonzero(usable)) + chunk.size - size
    return {factor: dict.fromkeys(levels[factor], 1) for factor in factors}, row_count
