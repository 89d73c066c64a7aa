"""Resolve ``lag``, ``lead``, ``diff`` and ``pi`` in an expression.

A shift is pushed down to the columns: ``lag(log(x), 1)`` is the logarithm of a derived column
named "lag(x, 1)", which the source supplies. So a row is encoded from its own values alone, and a
subset of the rows keeps the lags that it had in the full data.
"""

import itertools
import math
from dataclasses import replace

from hatmatrix.errors import FormulaError, LimitError, quote
from hatmatrix.formula import syntax
from hatmatrix.formula.arguments import bind_arguments
from hatmatrix.formula.expressions import get_arguments, iter_row_inputs
from hatmatrix.formula.syntax import Node
from hatmatrix.formula.transforms import TRANSFORMS

_MAX_PERIODS = 1_000_000
_MAX_NODES = _MAX_VARIANTS = 2_000
_PARAMETERS = {"lag": ("x", "k"), "lead": ("x", "k"), "diff": ("x", "k", "differences")}
_PI = Node("number", math.pi, "pi")


def resolve_expression(node: Node, has_constant_pi: bool = False) -> list[Node]:
    """Return the variables that `node` stands for: one, or one for each lag in ``lag(x, 1:4)``."""
    if not node.children:
        return [_PI if has_constant_pi and node.kind == "name" and node.value == "pi" else node]
    if node.is_call_to(*_PARAMETERS):
        return _resolve_call(node, has_constant_pi)
    choices = [resolve_expression(child, has_constant_pi) for child in node.children]
    if all(len(c) == 1 and c[0] is child for c, child in zip(choices, node.children, strict=True)):
        return [node]
    if sum(len(variants) > 1 for variants in choices) > 1:
        raise FormulaError(f"{quote(node.text)} has two ranges of lags. Write it with at most one.")
    return [syntax.replace_children(node, children) for children in itertools.product(*choices)]


def _resolve_call(node: Node, has_constant_pi: bool) -> list[Node]:
    # dplyr calls the distance n, and R's diff() calls it lag.
    keywords = tuple("k" if key in ("n", "lag", "periods") else key for key in node.keywords)
    bound = bind_arguments(replace(node, keywords=keywords), _PARAMETERS[node.name])
    distances = _parse_integers(bound["k"], node) if "k" in bound else [1]
    operands = resolve_expression(bound["x"], has_constant_pi)
    if syntax.DOT in bound["x"].iter_nodes() or not any(iter_row_inputs(operands[0])):
        raise FormulaError(f"the first argument of {quote(node.text)} must name a column.")
    if len(operands) * len(distances) > _MAX_VARIANTS:
        raise LimitError(f"{quote(node.text)} has more than {_MAX_VARIANTS:,} lags. Use fewer.")
    pairs = list(itertools.product(operands, distances))
    if node.name != "diff":
        return [_make_lag(x, k if node.name == "lag" else -k) for x, k in pairs]
    orders = _parse_integers(bound["differences"], node) if "differences" in bound else [1]
    if len(orders) > 1 or min(*orders, *distances) < 1:
        raise FormulaError(f"in {quote(node.text)}, k and differences must be 1 or more.")
    for _ in range(orders[0]):
        pairs = [(_make_difference(x, k), k) for x, k in pairs]
    return [x for x, _ in pairs]


def _parse_integers(node: Node, call: Node) -> list[int]:
    """Read an integer, a range such as 1:4, or a list of those."""
    if node.kind == "number" and isinstance(node.value, int | float):
        if node.value % 1 == 0 and node.value <= _MAX_PERIODS:
            return [int(node.value)]
    elif node.kind == "prefix" and node.value == "-":
        return [-k for k in _parse_integers(node.children[0], call)]
    elif node.kind == "list" and node.children:
        items = itertools.chain.from_iterable(_parse_integers(c, call) for c in node.children)
        return list(itertools.islice(items, _MAX_VARIANTS + 1))
    elif node.kind == "chain" and node.operators == (":",):
        ends = sorted(k for child in node.children for k in _parse_integers(child, call))
        return list(range(ends[0], ends[-1] + 1)[: _MAX_VARIANTS + 1])
    raise FormulaError(
        f"in {quote(call.text)}, {quote(node.text)} must be an integer up to {_MAX_PERIODS:,}, a "
        "range such as 1:4, or a list such as c(1, 12)."
    )


def _make_lag(node: Node, periods: int) -> Node:
    shifted = _shift_columns(node, periods) if periods else node
    if shifted.kind == "name" or (shifted.kind == "call" and not periods):
        return shifted
    if shifted.kind != "call":
        shifted = syntax.make_call("I", [(None, shifted)])
    return replace(shifted, text=_format_lag(node, periods)) if periods else shifted


def _make_difference(node: Node, periods: int) -> Node:
    if sum(1 for _ in node.iter_nodes()) > _MAX_NODES:
        raise LimitError("diff() is nested too deeply. Compute the inner part as a column.")
    difference = syntax.make_chain([node, _shift_columns(node, periods)], ["-"])
    text = f"diff({node.text})" if periods == 1 else f"diff({node.text}, {periods})"
    return replace(syntax.make_call("I", [(None, difference)]), text=text)


def _shift_columns(node: Node, periods: int) -> Node:
    base = node.unshifted or node
    if node.kind == "name":
        text = _format_lag(base, total := node.periods + periods)
        return Node("name", text, text, unshifted=base, periods=total) if total else base
    if not any(iter_row_inputs(node)):
        return node
    # The other arguments of these are options, which may be names such as T or Sum.
    only = get_arguments(node)["x"] if node.is_call_to("C", *TRANSFORMS) else None
    children = [
        _shift_columns(child, periods) if only is None or child is only else child
        for child in node.children
    ]
    shifted = syntax.replace_children(node, children)
    return replace(shifted, unshifted=base) if node.is_call_to(*TRANSFORMS) else shifted


def _format_lag(node: Node, periods: int) -> str:
    return f"{'lag' if periods > 0 else 'lead'}({node.text}, {abs(periods)})"
