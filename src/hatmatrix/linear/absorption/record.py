"""The absorbed effects of an operator, to and from a record."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hatmatrix.formula.design import Design
from hatmatrix.linear.absorption.encoding import EffectEncoder
from hatmatrix.linear.absorption.labels import LevelLabels
from hatmatrix.linear.absorption.levels import KeyReader, LevelIndex
from hatmatrix.linear.absorption.system import EffectSystem
from hatmatrix.linear.absorption.transform import Absorption, pad_width
from hatmatrix.linear.basis import Basis
from hatmatrix.records import Record
lazy from hatmatrix.linear.absorption.operator import AbsorbedOperator


def to_record(model: AbsorbedOperator) -> dict[str, Any]:
    encoder, absorption = model.encoder, model.transform
    levels = zip(encoder.indexes, encoder.sizes, model.level_labels, strict=True)
    return {
        "factors": [
            {"keys": index.keys, "row_counts": sizes, "order": labels.codes, "levels": labels.names}
            for index, sizes, labels in levels
        ],
        "is_text": encoder.reader.is_text,
        "slope_scaling": encoder.reader.slope_scaling,
        "singleton_count": encoder.singleton_count,
        "centre": model.centring.shift,
        "effects": absorption.table[: encoder.width, : 1 + model.layout.width],
        "rank": absorption.added_df,
        "nesting": absorption.nesting.astype(int),
        "sums_of_squares": np.array(model.sums_of_squares),
        "system": absorption.system.to_record(),
        "projections": None if model.leverage.is_exact else model.leverage.root,
    }


def from_record[T: AbsorbedOperator](record: Record, design: Design, build: Callable[..., T]) -> T:
    """`build` makes the operator from its absorption, centring and sums of squares."""
    reader, width = KeyReader(design, design.formula.absorbed), len(design.names)
    reader.is_text = record.get_mapping("is_text", bool)
    reader.slope_scaling = record.get_floats("slope_scaling", reader.slope_scaling.shape)
    stored, indexes, sizes, labels = record.get_records("factors"), [], [], []
    record.check(0 < len(stored) == len(reader.factors), "factors")
    for factor in stored:
        count = len(names := factor.get_tuple("levels", str))
        indexes.append(LevelIndex(factor.get_integers("keys", (count,), -(2**63), 2**63)))
        sizes.append(factor.get_integers("row_counts", (count,), 1, 2**63))
        labels.append(LevelLabels(factor.get_integers("order", (count,), 0, count), list(names)))
        factor.check(0 < count == len(np.unique(indexes[-1].keys)), "keys")
    encoder = EffectEncoder(reader, indexes, sizes, record.get("singleton_count", int))
    table = np.zeros((encoder.width + len(encoder.slots), pad_width(1 + width)))
    table[: encoder.width, : 1 + width] = record.get_floats("effects", (encoder.width, 1 + width))
    system = EffectSystem.from_record(record.get_record("system"), encoder)
    nesting = record.get_integers("nesting", (len(stored),) * 2, 0, 2) > 0
    centre = record.get_floats("centre", (1 + width,))
    model = build(
        Absorption(encoder, system, table, record.get("rank", int), nesting),
        Basis.from_centres(width, centre[1:], centre[:1]),
        record.get_floats("sums_of_squares", (3,)).tolist(),
    )
    record.check(model.layout.dense_width == width and not model.layout.intercept, "effects")
    model.level_labels = labels
    if not model.leverage.is_exact:
        model.leverage.root = record.get_floats("projections", (system.size, None))
    return model
