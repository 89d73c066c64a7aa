"""The estimator that ``cov=None`` selects."""

from functools import partial
from typing import Any

import numpy as np

from hatmatrix.data.columns import to_categorical
from hatmatrix.data.source import Chunk, ChunkingOptions
from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.errors import format_count, quote
from hatmatrix.formula.inputs import Inputs
lazy from hatmatrix.inference.covariance.cluster import Cluster
lazy from hatmatrix.inference.covariance.hac import HAC

MIN_CLUSTERS = 10
_HEAD_ROWS = 5_000


def select_default_covariance(
    inputs: Inputs, unit: str | None, time: str | None, unit_count: int | None = None
) -> tuple[Any, tuple[str, ...]]:
    """Return the value of `cov`, and a note if there are too few units to cluster by."""
    cov = "HC3" if time is None else HAC(time)
    if unit is None:
        return cov, ()
    if (unit_count := unit_count or _count_units(inputs, unit)) >= MIN_CLUSTERS:
        return Cluster(unit), ()
    note = (
        f"The standard errors are {'HC3' if time is None else 'HAC'}, not clustered: {quote(unit)} "
        f"has {format_count(unit_count, 'level')}, and the default needs {MIN_CLUSTERS} to cluster."
    )
    return cov, (note,)


def _count_units(inputs: Inputs, unit: str) -> int:
    """Count the levels of `unit` in the usable rows, stopping at about `MIN_CLUSTERS`."""
    source, list_units = inputs.source, partial(_list_units, inputs, unit)
    (units,) = list_units(source.head(inputs.names, _HEAD_ROWS))
    if len(units) < MIN_CLUSTERS:
        factory = partial(ReduceAccumulator, list_units, set.union)
        (units,) = source.fold(inputs.names, factory, ChunkingOptions())
    return len(units)


def _list_units(inputs: Inputs, unit: str, chunk: Chunk) -> tuple[set[Any]]:
    values = chunk.columns[unit].take(np.flatnonzero(inputs.find_usable_rows(chunk)), 0)
    return (set(to_categorical(values).get_observed_levels()[:MIN_CLUSTERS]),)
