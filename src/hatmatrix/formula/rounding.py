"""The rounding error of each design column, which sets the tolerance for aliasing."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from hatmatrix.data.source import Chunk, ChunkingOptions, Source
from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.formula.design import Design

_DOUBLE, _SINGLE = float(np.finfo(np.float64).eps), float(np.finfo(np.float32).eps)
_HEAD_ROWS = 200


def compute_rounding_errors(design: Design, source: Source) -> tuple[np.ndarray, np.ndarray]:
    """Return the epsilon of each regressor's storage type, and its actual relative rounding error.

    The response is last. Only a float32 column that is used as stored, alone or in interaction
    with factors, has the coarse epsilon: a function of it is computed in float64.
    """
    epsilon = np.full(len(design.names) + 1, _DOUBLE)
    names = [n for n in design.kinds if source.columns[n].metadata.float_type]
    if not names:
        return epsilon, epsilon
    rounding, is_exact = epsilon.copy(), _find_exact_columns(source, names)
    terms = [*design.formula.terms, (design.formula.response,)]
    for term, columns in zip(terms, [*design.term_columns.values(), [-1]], strict=True):
        numeric = [variable for variable in term if variable.text not in design.levels]
        if len(numeric) == 1 and numeric[0].kind == "name" and numeric[0].name in names:
            mask = is_exact[numeric[0].name]
            epsilon[columns] = _SINGLE
            # A matrix has a mask entry for each of its columns.
            is_double = mask if mask.size == len(columns) else mask.all()
            rounding[columns] = np.where(is_double, _DOUBLE, _SINGLE)
    return epsilon, rounding


def _find_exact_columns(source: Source, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Takes a pass over the columns whose first rows are exact."""
    masks = dict(zip(names, _test_exactness(names, source.head(names, _HEAD_ROWS)), strict=True))
    candidates = [name for name in names if masks[name].any()]
    if candidates and source.size > _HEAD_ROWS:
        factory = partial(ReduceAccumulator, partial(_test_exactness, candidates), np.logical_and)
        masks |= zip(candidates, source.fold(candidates, factory, ChunkingOptions()), strict=True)
    return masks


def _test_exactness(names: Sequence[str], chunk: Chunk) -> list[np.ndarray]:
    """A column is exact if all its values are multiples of 1/4 whose last mantissa bit is 0."""
    masks = []
    for name in names:
        values = np.asarray(chunk.columns[name], np.float32)
        is_rounded = (values.view(np.uint32) & 1).astype(bool) | (4 * values > np.floor(4 * values))
        masks.append(~(is_rounded & ~np.isnan(values)).any(axis=0))
    return masks
