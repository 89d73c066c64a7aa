"""The input variables of a design: `x` once, however many terms are computed from it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hatmatrix.data.categorical import Categorical
from hatmatrix.data.columns import Values
from hatmatrix.data.times import to_wall_clock
from hatmatrix.formula.design import Design, unwrap_factor
from hatmatrix.formula.expressions import Evaluator, iter_row_inputs
from hatmatrix.formula.syntax import Node


class InputVariable(NamedTuple):
    """One number or level for each row: the value of `node`, or one `column` of its 2-D value."""

    label: str
    node: Node | None = None
    column: int | None = None
    levels: tuple[str, ...] = ()
    is_date: bool = False


def list_predictors(design: Design) -> tuple[InputVariable, ...]:
    """Return the data columns that the terms read. Those of offsets alone are excluded."""
    variables = design.formula.variables
    factors = {unwrap_factor(v).label: v for v in variables if v.text in design.levels}
    names = dict.fromkeys(name for variable in variables for name in iter_row_inputs(variable))
    nodes = (factors.get(name) or design.formula.input_nodes[name] for name in names)
    return tuple(variable for node in nodes for variable in describe_expression(design, node))


def describe_expression(design: Design, node: Node) -> list[InputVariable]:
    """Return the variable for an expression, or one for each column if it reads a 2-D array."""
    if node.text in design.levels:
        levels = tuple(design.format_level(node, level) for level in design.levels[node.text])
        return [InputVariable(unwrap_factor(node).label, node, levels=levels)]
    if width := max(design.matrix_widths.get(name, 0) for name in iter_row_inputs(node)):
        return [InputVariable(f"{node.label}[{k}]", node, k) for k in range(width)]
    is_date = node.kind == "name" and design.kinds[node.name] == "date"
    return [InputVariable(node.label, node, is_date=is_date)]


def evaluate_inputs(
    design: Design, variables: Sequence[InputVariable], columns: Mapping[str, Values]
) -> list[np.ndarray]:
    """Return each variable's numbers, level indices, or dates as wall-clock days."""
    evaluator = Evaluator(columns, design.states)
    values: dict[Node | None, np.ndarray] = {}
    for node, is_date in {variable.node: variable.is_date for variable in variables}.items():
        assert node is not None
        if node.text in design.levels:
            values[node] = evaluator.evaluate(node).get_indices(design.level_indices[node.text])
        else:
            values[node] = evaluator.evaluate_numeric(node)
        if is_date and (metadata := design.states.metadata.get(node.name)):
            values[node] = to_wall_clock(values[node], metadata.time_zone)
    return [values[v.node] if v.column is None else values[v.node][v.column] for v in variables]


def evaluate_predictors(
    design: Design, columns: Mapping[str, Values]
) -> dict[InputVariable, np.ndarray]:
    """Evaluate `design.predictors`. A categorical that is not a factor takes the data's levels."""
    categoricals = {
        variable: values
        for variable in design.predictors
        if not variable.levels and isinstance(values := columns.get(variable.label), Categorical)
    }
    others = [variable for variable in design.predictors if variable not in categoricals]
    return dict(zip(others, evaluate_inputs(design, others, columns), strict=True)) | {
        variable._replace(levels=tuple(map(str, values.levels))): values.codes
        for variable, values in categoricals.items()
    }
