"""The expressions that residuals and prediction weights are examined against."""

from collections import Counter

from hatmatrix.formula.design import Design
from hatmatrix.formula.expressions import get_arguments, iter_row_inputs
from hatmatrix.formula.predictors import InputVariable, describe_expression

_MONOTONE_FUNCTIONS = ("log", "log2", "log10", "log1p", "sqrt", "asinh", "scale", "center")


def list_regressors(design: Design) -> list[InputVariable]:
    """Return the predictors, except that ``a / b`` or a sole ``log(x)`` replaces its inputs."""
    nodes = [
        get_arguments(v)["x"] if v.is_call_to("bs", "ns", "poly") else v
        for v in design.formula.variables
    ]
    inputs = {node: frozenset(iter_row_inputs(node)) for node in nodes}
    use_counts = Counter(names for node, names in inputs.items() if node.text not in design.levels)
    regressors: list[InputVariable] = []
    for node, names in inputs.items():
        name, *other_names = names
        is_kept = (
            other_names
            or node.text in design.levels
            or design.kinds[name] in ("category", "boolean")
            or (use_counts[names] == 1 and node.is_call_to(*_MONOTONE_FUNCTIONS))
        )
        regressors += describe_expression(
            design, node if is_kept else design.formula.input_nodes[name]
        )
    return list(dict.fromkeys(regressors))
