"""Learn the fill values of ``missing="impute"``, and add the missingness indicators."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hatmatrix.data.categorical import Categorical
from hatmatrix.data.source import Chunk, ChunkingOptions
from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.errors import quote_list
from hatmatrix.formula import syntax
from hatmatrix.formula.expressions import iter_row_inputs
from hatmatrix.formula.factors import count_levels, find_mode
from hatmatrix.formula.inputs import Inputs
from hatmatrix.formula.recoding import MISSING_LEVEL, Imputation
from hatmatrix.formula.terms import Formula


def fit_imputation(inputs: Inputs, names: Sequence[str]) -> Imputation:
    """Return each column's mean or mode over the usable rows, in one pass."""
    inputs.states.imputation = Imputation(dict.fromkeys(names, np.nan))
    factory = partial(ReduceAccumulator, partial(_summarize_chunk, inputs, names), _merge_summaries)
    values: dict[str, Any] = {}
    summaries = inputs.source.fold(inputs.names, factory, ChunkingOptions())
    for name, summary in zip(names, summaries, strict=True):
        if inputs.states.kinds[name] == "boolean":
            values[name] = summary[True] > summary[False]
        elif inputs.states.kinds[name] == "category":
            values[name] = find_mode(summary)
        else:
            values[name] = summary["sum"] / summary["count"] if summary["count"] else 0.0
    incomplete = (name for name, summary in zip(names, summaries, strict=True) if summary[None])
    return Imputation(values, {}, tuple(incomplete))


def _summarize_chunk(inputs: Inputs, names: Sequence[str], chunk: Chunk) -> list[Counter]:
    """The key None counts the missing values."""
    counts = inputs.count_usable_rows(chunk)
    summaries: list[Counter] = []
    for name in names:
        values = chunk.columns[name]
        if isinstance(values, Categorical):
            summaries.append(count_levels(values, counts))
            continue
        is_finite = np.isfinite(values)
        total = float(counts @ np.where(is_finite, np.asarray(values, np.float64), 0.0))
        sums = {"sum": total, "count": float(counts @ is_finite), None: counts @ np.isnan(values)}
        summaries.append(Counter(sums))
    return summaries


def _merge_summaries(first: Counter, second: Counter) -> Counter:
    first.update(second)
    return first


def add_missing_indicators(
    formula: Formula, incomplete: Collection[str], factors: Collection[str]
) -> Formula:
    """Add ``is.na(x)`` for each `incomplete` column that a variable outside `factors` reads."""
    numeric = (variable for variable in formula.variables if variable.text not in factors)
    names = {name: None for node in numeric for name in iter_row_inputs(node) if name in incomplete}
    candidates = (syntax.make_call("is.na", [(None, formula.input_nodes[n])]) for n in names)
    added = tuple((node,) for node in candidates if (node,) not in formula.terms)
    terms = tuple(sorted((*formula.terms, *added), key=len))
    return replace(formula, terms=terms, indicators=added) if added else formula


def describe_imputation(imputation: Imputation) -> list[str]:
    if not imputation.incomplete:
        return []
    return [
        f"Missing values were imputed in {quote_list(imputation.incomplete, 6)}: a number by its "
        f"mean, with an is.na() indicator, and a factor by the level {MISSING_LEVEL}."
    ]
