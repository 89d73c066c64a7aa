"""The terms ``s(x)``, ``s(x, by=g)`` and ``te(a, b)``.

In the design each stands for the main effects of its variables. `Spline` adds the rest.
"""

from typing import NamedTuple

from hatmatrix.errors import FormulaError, quote
from hatmatrix.formula.arguments import bind_arguments
from hatmatrix.formula.syntax import Node

MAX_KNOTS = 50


class Smooth(NamedTuple):
    """`variables` holds x, x and `by`, or a and b. `knot_counts` holds the `k` of each, or None."""

    node: Node
    variables: tuple[Node, ...]
    knot_counts: tuple[int | None, ...]

    @property
    def is_tensor(self) -> bool:
        return self.node.name == "te"


def is_smooth(node: Node) -> bool:
    return node.is_call_to("s", "te")


def parse_smooth(node: Node) -> Smooth:
    is_tensor = node.name == "te"
    if node.keywords.count(None) > 1 + is_tensor:
        raise FormulaError(
            f"{quote(node.text)} has too many variables. Write s(x) for a curve, s(x, by=g) for a "
            "curve for each level, or te(a, b) for a surface."
        )
    parameters = ("a", "b", "k") if is_tensor else ("x", "by", "k")
    bound = bind_arguments(node, parameters, 1 + is_tensor)
    variables = tuple(bound[name] for name in parameters[:2] if name in bound)
    for variable in variables:
        kinds = {inner.kind for inner in variable.iter_nodes()}
        if "name" not in kinds or "dot" in kinds or variable.is_call_to("offset"):
            raise FormulaError(
                f"in {quote(node.text)}, {quote(variable.text)} must be a column or an expression "
                "of columns. Write the name without quotes."
            )
    if len(set(variables)) < len(variables):
        raise FormulaError(f"{quote(node.text)} has the same variable twice. Write s() of it.")
    if (k := bound.get("k")) is None:
        return Smooth(node, variables, (None,) * len(variables))
    counts = [item.value for item in (k.children if is_tensor and k.kind == "list" else (k, k))]
    valid = [count for count in counts if type(count) is int and 3 <= count <= MAX_KNOTS]
    if not len(valid) == len(counts) == 2:
        raise FormulaError(
            f"in {quote(node.text)}, k must be a number of knots from 3 to {MAX_KNOTS}"
            f"{', or two as in c(8, 12)' * is_tensor}, got {quote(k.text)}."
        )
    return Smooth(node, variables, tuple(valid[: len(variables)]))


def reject_smooths(smooths: tuple[Smooth, ...]) -> None:
    """Raise if there are any, on behalf of a method other than `Spline`."""
    if smooths:
        names = " + ".join(variable.text for variable in smooths[0].variables)
        raise FormulaError(
            f"{quote(smooths[0].node.text)} needs the Spline smoother: use hm.smooth() with "
            f"hm.Spline(), or --smoother spline. For another method write {quote(names)}, or "
            "ns(x, 4) for a curve in least squares."
        )
