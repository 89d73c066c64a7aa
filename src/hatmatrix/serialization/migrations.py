"""Upgrade the model record of an earlier format version to the current one."""

from collections.abc import Callable
from typing import Any

from hatmatrix.formula.inputs import find_conditional_inputs
from hatmatrix.formula.terms import expand_formula
from hatmatrix.records import FORMAT_VERSION, Record


def _require_conditional_inputs(model: Record) -> None:
    """Format 1 dropped every row with a missing input, even in a branch that was not taken."""
    if model.has("data"):
        design, data = model.get_record("design"), model.get_record("data")
        formula = expand_formula(design.get("formula", str), design.get_tuple("dot", str))
        required = (*data.get_tuple("companions", str), *find_conditional_inputs(formula))
        data.fields["companions"] = list(dict.fromkeys(required))


# For each version, the steps that edit a model of that version in place to give the next. Fields
# that cannot be derived here are left to `from_record`, which can test `record.version`.
MIGRATIONS: dict[int, list[Callable[[Record], None]]] = {1: [_require_conditional_inputs]}


def migrate_model(fields: Any, version: int) -> Record:
    """Return the model in the current format. Its `version` stays the one it was written in."""
    record = Record(fields, "model", version)
    for source_version in range(version, FORMAT_VERSION):
        for migrate in MIGRATIONS[source_version]:
            migrate(record)
    return record
