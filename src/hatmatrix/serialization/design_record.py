"""A frozen design and its layout, to and from a record."""

from typing import Any, get_args

import numpy as np

from hatmatrix.data.categorical import MISSING, Categorical
from hatmatrix.data.columns import Kind, Values
from hatmatrix.data.metadata import NO_METADATA, ColumnMetadata
from hatmatrix.engine.layout import Layout
from hatmatrix.formula.constants import States
from hatmatrix.formula.design import Design
from hatmatrix.formula.expressions import iter_row_inputs
from hatmatrix.formula.recoding import Imputation
from hatmatrix.formula.terms import MAX_COLUMNS, expand_formula
from hatmatrix.records import Record
from hatmatrix.serialization import metadata_record
lazy from hatmatrix.formula.imputation import add_missing_indicators
lazy from hatmatrix.serialization import history_record

_MAX_DEGREE = 30
_MAX_STATE_LENGTH = 250


def to_record(design: Design, layout: Layout) -> dict[str, Any]:
    return {
        "formula": design.formula.text,
        "dot": design.formula.dot,
        "kinds": design.kinds,
        "matrix_widths": design.matrix_widths,
        "metadata": _get_metadata_records(design),
        "states": design.states,
        "levels": {
            text: [_encode_level(k) for k in levels] for text, levels in design.levels.items()
        },
        "widths": design.widths,
        "sparse": layout.sparse,
        "constant_pi": design.formula.has_constant_pi,
        "imputation": _imputation_to_record(design.states.imputation),
        "history": design.history and history_record.to_record(design.history, design.formula),
    }


def _imputation_to_record(imputation: Imputation) -> dict[str, Any] | None:
    values, levels, incomplete = imputation
    return {"values": values, "levels": levels, "incomplete": incomplete} if values else None


def _imputation_from_record(record: Record, kinds: dict[str, Kind], factors: Any) -> Imputation:
    values, levels = record.get("values", dict), record.get("levels", dict)
    record.check(values.keys() <= kinds.keys() and levels.keys() <= factors, "imputation")
    record.check(all(isinstance(k, str | int | float) for k in levels.values()), "levels")
    for name, value in values.items():
        is_level = kinds[name] == "category" and isinstance(value, str)
        record.check(is_level or isinstance(value, int | float), "values")
    return Imputation(values, levels, record.get_tuple("incomplete", str))


def _get_metadata_records(design: Design) -> dict[str, Any]:
    """Value labels may name individuals, so only those that the model refers to are stored."""
    formula, records = design.formula, {}
    nodes = (
        n
        for node in (formula.response, *formula.variables, *formula.offsets)
        for n in node.iter_nodes()
    )
    used = {node.value for node in nodes if node.kind in ("number", "text")}
    used |= {-value for value in used if isinstance(value, int | float)}
    for name, metadata in design.states.metadata.items():
        levels = (
            design.levels.get(v.text, ()) for v in formula.variables if name in iter_row_inputs(v)
        )
        known = used.union(*levels)
        labels = {k: label for k, label in metadata.value_labels.items() if {k, label} & known}
        if (metadata := metadata._replace(levels=(), value_labels=labels)) != NO_METADATA:
            records[name] = metadata_record.to_record(metadata)
    return records


def _encode_level(level: Any) -> Any:
    """Wrap an infinite level, to distinguish it from the string "inf"."""
    return {"number": level} if level in (np.inf, -np.inf) else level


def from_record(record: Record, rows: int) -> tuple[Design, Layout]:
    formula = expand_formula(
        record.get("formula", str),
        record.get_tuple("dot", str),
        bool(record.get_optional("constant_pi", bool)),
    )
    kinds: dict[str, Any] = record.get_mapping("kinds", str)
    used = (formula.response, *formula.variables, *formula.offsets, *formula.absorbed_nodes)
    record.check(set(kinds) == {name for node in used for name in iter_row_inputs(node)}, "kinds")
    record.check(set(kinds.values()) <= set(get_args(Kind)), "kinds")
    if record.version == 1:
        metadata = dict.fromkeys(kinds, ColumnMetadata(is_format_1=True))
    else:
        records = record.get_record("metadata")
        metadata = {
            name: metadata_record.from_record(records.get_record(name)) for name in records.fields
        }
    states = States(kinds, metadata)
    states |= record.get_mapping("states", dict)
    record.check(
        all(
            _is_valid_transform_state(*item) for state in states.values() for item in state.items()
        ),
        "states",
    )
    stored = record.get_mapping("levels", list)
    levels = {
        text: tuple(
            Record(k).get("number", float) if isinstance(k, dict) else k for k in stored[text]
        )
        for text in (variable.text for variable in formula.variables)
        if text in stored
    }
    for factor_levels in levels.values():
        record.check(all(isinstance(level, str | int | float) for level in factor_levels), "levels")
        record.check(0 < len(set(factor_levels)) == len(factor_levels), "levels")
    widths, matrix_widths = (
        record.get_mapping("widths", int),
        record.get_mapping("matrix_widths", int),
    )
    record.check(
        all(0 < k <= MAX_COLUMNS for k in (*widths.values(), *matrix_widths.values())), "widths"
    )
    record.check(
        set(matrix_widths) == {n for n, kind in kinds.items() if kind == "matrix"}, "widths"
    )
    if record.has("imputation"):
        imputation = _imputation_from_record(record.get_record("imputation"), kinds, levels.keys())
        formula = add_missing_indicators(formula, imputation.incomplete, levels)
        states.imputation = imputation
    for variable in (v for v in formula.variables if v.alias == "i"):
        reference_count = states.get(variable.text, {}).get("reference_count")
        record.check(reference_count in range(len(levels.get(variable.text, ()))), "states")
    history = None
    if record.has("history") and formula.shifts:
        history = history_record.from_record(record.get_record("history"), formula, matrix_widths)
    design = Design(formula, kinds, states, levels, widths, matrix_widths, history)
    with np.errstate(all="ignore"):
        record.check(_has_consistent_shapes(design), "the design")
    epsilon = np.zeros(len(design.names) + 1)
    return design, Layout(
        design.groups, formula.intercept, epsilon, rows, set(record.get_tuple("sparse", int))
    )


def _is_valid_transform_state(key: str, value: Any, depth: int = 0) -> bool:
    """Return whether `value` is numeric, with bounded length, depth and degree."""
    if isinstance(value, list):
        is_bounded = depth < 2 and len(value) <= _MAX_STATE_LENGTH
        return is_bounded and all(_is_valid_transform_state(key, item, depth + 1) for item in value)
    if key in ("degree", "powers"):
        return type(value) is int and 0 < value <= _MAX_DEGREE
    return isinstance(value, int | float)


def _has_consistent_shapes(design: Design) -> bool:
    """Evaluate two placeholder rows, and compare each variable's shape with the record."""

    def make_placeholder(name: str) -> Values:
        if design.kinds[name] in ("category", "boolean"):
            return Categorical(
                np.full(2, MISSING), (False, True) if design.kinds[name] == "boolean" else ()
            )
        return np.zeros((2, design.matrix_widths[name]) if name in design.matrix_widths else 2)

    columns = {name: make_placeholder(name) for name in design.inputs}
    variables = design.evaluate_variables(columns)
    for text, value in variables.items():
        if isinstance(value, Categorical) != (text in design.levels):
            return False
        shape = (design.widths[text], 2) if text in design.widths else (2,)
        if not isinstance(value, Categorical) and np.shape(value) != shape:
            return False
    offset = design.evaluate(columns, variables)[1]
    return offset is None or offset.shape == (2,)
