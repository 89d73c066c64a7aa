"""The names of the absorbed levels, read on first use, and the table of their effects."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
lazy from scipy.sparse import coo_array, csgraph

from hatmatrix.data.categorical import Categorical, get_sort_key
from hatmatrix.data.columns import Values, to_categorical
from hatmatrix.engine.block import Block
from hatmatrix.formula.absorbed import AbsorbedFactor
from hatmatrix.formula.inputs import take_rows
from hatmatrix.linear.absorption.encoding import EffectEncoder
from hatmatrix.linear.absorption.levels import KeyReader
from hatmatrix.linear.absorption.transform import CODES, Absorption
lazy from hatmatrix.linear.absorption.operator import AbsorbedOperator


class LevelLabels(NamedTuple):
    """The codes of a factor's levels in sorted order, and their names."""

    codes: np.ndarray
    names: list[str]


def _list_levels(
    reader: KeyReader, factor: AbsorbedFactor, columns: Mapping[str, Values]
) -> list[Any]:
    """Return a tuple for each row, with its value of each key."""
    keys = (to_categorical(reader.evaluate(key, columns)) for key in factor.keys)
    return list(zip(*(k.map_levels(k.levels, None, object).tolist() for k in keys), strict=True))


def _format_levels(reader: KeyReader, factor: AbsorbedFactor, levels: list[Any]) -> list[str]:
    formats = [
        partial(reader.design.format_level, key)
        if reader.design.kinds.get(key.name) == "date"
        else str
        for key in factor.keys
    ]
    texts = (
        map(format_, each) for format_, each in zip(formats, zip(*levels, strict=True), strict=True)
    )
    return list(map(":".join, zip(*texts, strict=True)))


def describe_rows(
    reader: KeyReader, factor: AbsorbedFactor, columns: Mapping[str, Values], rows: np.ndarray
) -> list[str]:
    """Return the level of each of `rows` that has one."""
    levels = [k for k in _list_levels(reader, factor, take_rows(columns, rows)) if None not in k]
    return _format_levels(reader, factor, levels) if levels else []


class _LevelAccumulator:
    def __init__(self, encoder: EffectEncoder) -> None:
        self._encoder = encoder
        self._levels = [np.empty(len(index), object) for index in encoder.indexes]
        self._is_seen = [np.zeros(len(index), bool) for index in encoder.indexes]

    def update(self, block: Block) -> None:
        encoder = self._encoder
        columns = {name: block.extras[name] for name in encoder.column_names}
        for k, codes in enumerate(block.extras[CODES].T):
            rows = np.flatnonzero(~self._is_seen[k][codes])
            new, first = np.unique(codes[rows], return_index=True)
            if len(new):
                levels = _list_levels(
                    encoder.reader, encoder.factors[k], take_rows(columns, rows[first])
                )
                self._levels[k][new], self._is_seen[k][new] = np.fromiter(levels, object), True

    def merge(self, other: Self) -> None:
        for k, is_seen in enumerate(other._is_seen):
            self._levels[k][is_seen], self._is_seen[k][is_seen] = other._levels[k][is_seen], True

    def finish(self) -> list[np.ndarray]:
        return self._levels


def read_labels(model: AbsorbedOperator) -> list[LevelLabels]:
    encoder, results = model.encoder, []
    for factor, levels in zip(
        encoder.factors, model.scan_blocks(partial(_LevelAccumulator, encoder)), strict=True
    ):
        keys = levels.tolist()
        if any(encoder.reader.is_text.get(key.text) for key in factor.keys):
            keys = [tuple(map(get_sort_key, level)) for level in keys]
        codes = np.array(sorted(range(len(keys)), key=keys.__getitem__))
        results.append(
            LevelLabels(codes, _format_levels(encoder.reader, factor, levels[codes].tolist()))
        )
    return results


def list_rare_levels(model: Any, min_rows: int) -> list[str]:
    """Name the absorbed levels that have fewer than `min_rows` rows."""
    levels = zip(model.encoder.factors, model.encoder.sizes, model.level_labels, strict=True)
    return [
        f"{factor.label}[{labels.names[k]}]"
        for factor, sizes, labels in levels
        for k in np.flatnonzero(sizes[labels.codes] < min_rows)
    ]


def tabulate_effects(model: AbsorbedOperator) -> dict[str, Any]:
    """Return the columns of `get_fixed_effects`."""
    encoder, labels, width = model.encoder, model.level_labels, model.layout.width
    slopes = np.nan_to_num(model.get_coefficients())[model.layout.order]
    effects = model.transform.table[:, : 1 + width] @ np.append(1.0, -slopes)
    constants = [encoder.get_slots(k)[0].columns for k in range(len(labels))]
    effects[constants[0]] += model.centring.response_centre[0] - model.centring.centre @ slopes
    for slot in encoder.slots:
        if slot.variable:
            centre, scale = encoder.reader.slope_scaling[:, slot.variable - 1]
            effects[slot.columns] /= scale
            effects[constants[slot.factor]] -= centre * effects[slot.columns]
    components = _find_components(model.transform, labels)
    first, *second = sorted(encoder.order[:2])
    for k in range(len(labels)):
        if k in second:
            numbers = components[k][labels[k].codes]
            shifts = effects[constants[k]][
                labels[k].codes[np.unique(numbers, return_index=True)[1]]
            ]
            effects[constants[k]] -= shifts[components[k]]
            effects[constants[first]] += shifts[components[first]]
        elif k != first:
            shift = effects[constants[k]][labels[k].codes[0]]
            effects[constants[k]] -= shift
            effects[constants[first]] += shift
    slots = [slot for k in range(len(labels)) for slot in encoder.get_slots(k)]
    terms = [label for factor in encoder.factors for label in factor.term_labels]
    orders = [(slot, labels[slot.factor].codes) for slot in slots]
    return {
        "factor": Categorical(np.repeat(np.arange(len(slots)), [s.size for s in slots]), terms),
        "level": [name for slot in slots for name in labels[slot.factor].names],
        "estimate": np.concatenate([effects[slot.columns][codes] for slot, codes in orders]),
        "row_count": np.concatenate([encoder.sizes[slot.factor][codes] for slot, codes in orders]),
        "component": np.concatenate([components[slot.factor][codes] for slot, codes in orders]),
    }


def _find_components(absorption: Absorption, labels: list[LevelLabels]) -> list[np.ndarray]:
    """Number the connected components of the two largest factors by decreasing row count.

    A level of another factor gets the component of its rows, or -1 if they lie in several.
    """
    encoder, system = absorption.encoder, absorption.system
    largest, *others = (encoder.get_slots(k)[0] for k in encoder.order)
    if not others:
        return [np.zeros(largest.size, np.int64)]
    rows, columns, _ = system.cross.to_coordinates()
    columns = columns + system.eliminated_count
    edges = {
        slot.factor: (rows[mask], columns[mask] - slot.offset)
        for slot in others
        for mask in [
            (rows < largest.size) & (columns >= slot.offset) & (columns < slot.columns.stop)
        ]
    }
    left, right = edges[others[0].factor]
    size = largest.size + others[0].size
    graph = coo_array((np.ones(len(left), bool), (left, right + largest.size)), (size, size))
    numbers = csgraph.connected_components(graph, directed=False)[1][: largest.size]
    # Ties go by the first level in sorted order, so the row order does not matter.
    first_levels = np.unique(numbers[labels[largest.factor].codes], return_index=True)[1]
    order = np.lexsort((first_levels, -np.bincount(numbers, encoder.sizes[largest.factor])))
    components = {largest.factor: np.argsort(order)[numbers]}
    for slot in others:
        left, right = edges[slot.factor]
        neighbors, own = components[largest.factor][left], np.empty(slot.size, np.int64)
        own[right] = neighbors
        own[right[own[right] != neighbors]] = -1
        components[slot.factor] = own
    return [components[k] for k in range(len(labels))]
