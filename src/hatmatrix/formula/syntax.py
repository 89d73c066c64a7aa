"""The syntax tree of a formula, and its canonical text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from hatmatrix.errors import LimitError

MAX_DEPTH = 60
SUBSCRIPT = "["
"""The function name of ``a[z]``, whose arguments are a and z."""
NAME_PATTERN = r"(?:[^\W\d]|\.(?!\d)|[^\x00-\x7f\s\w“”‘’−])(?:[\w.]|[^\x00-\x7f\s“”‘’−])*"

# Higher binds tighter, as in R.
_PRECEDENCE = {
    "|": 1, "&": 2, "==": 4, "!=": 4, "<": 4, "<=": 4, ">": 4, ">=": 4, "+": 5, "-": 5,
    "*": 6, "/": 6, "%in%": 7, "%%": 7, "%/%": 7, ":": 8, "^": 10,
}  # fmt: skip
_UNSPACED_OPERATORS = {"^", ":", "/", "%%", "%/%"}


@dataclass(frozen=True, eq=False)
class Node:
    """An expression. Two are the same variable when their `text` is the same.

    Attributes
    ----------
    kind : str
        "name", "number", "text", "boolean", "dot", "list", "call", "prefix" or "chain".
    value
        The name, the constant, the function or the prefix operator; for a chain, the operators
        between its children. Long sums are flat chains, so that they are not deep.
    keywords : tuple
        For a call, the name of each argument or None.
    alias : str
        For a call, the function's name as it was typed.
    unshifted, periods
        For the name of a lag column, the column that it lags and by how much. For a stateful
        transform inside ``lag()``, the transform of the unlagged columns, whose state it shares.
    arguments : dict
        The cache of `get_arguments`.
    """

    kind: str
    value: object
    text: str
    children: tuple[Node, ...] = ()
    keywords: tuple[str | None, ...] = ()
    depth: int = 0
    alias: str = ""
    unshifted: Node | None = None
    periods: int = 0
    arguments: dict[str, Node] = field(default_factory=dict, init=False, repr=False)

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.text == other.text

    @property
    def name(self) -> str:
        return str(self.value)

    @property
    def operators(self) -> tuple[str, ...]:
        assert isinstance(self.value, tuple)
        return self.value

    @property
    def label(self) -> str:
        """How it appears in the name of a coefficient."""
        return self.name if self.kind == "name" else self.text

    def is_call_to(self, *functions: str) -> bool:
        return self.kind == "call" and self.value in functions

    def iter_nodes(self) -> Iterator[Node]:
        """Yield the nodes of this subtree in post-order."""
        for child in self.children:
            yield from child.iter_nodes()
        yield self


def make_name(column: str) -> Node:
    is_identifier = re.fullmatch(NAME_PATTERN, column) and column not in RESERVED
    escaped = column.replace("\\", "\\\\").replace("`", "\\`")
    return Node("name", column, column if is_identifier else f"`{escaped}`")


def make_constant(value: float | str | bool) -> Node:
    if isinstance(value, bool):
        return Node("boolean", value, "TRUE" if value else "FALSE")
    if isinstance(value, str):
        escaped = value.replace("\\", "\\\\").replace('"', '\\"')
        return Node("text", value, f'"{escaped}"')
    return Node("number", value, repr(value).removesuffix(".0"))


def make_call(function: str, arguments: list[tuple[str | None, Node]], alias: str = "") -> Node:
    formatted = ", ".join(f"{key} = {node.text}" if key else node.text for key, node in arguments)
    children = tuple(node for _, node in arguments)
    kind = "list" if function == "c" else "call"
    keywords = tuple(key for key, _ in arguments)
    return Node(
        kind,
        function,
        f"{function}({formatted})",
        children,
        keywords,
        _compute_depth(children),
        alias,
    )


def make_subscript(operands: tuple[Node, ...]) -> Node:
    text = f"{operands[0].text}[{', '.join(node.text for node in operands[1:])}]"
    keywords = (None,) * len(operands)
    return Node("call", SUBSCRIPT, text, operands, keywords, _compute_depth(operands))


def make_prefix(operator: str, operand: Node) -> Node:
    precedence = 3 if operator == "!" else 9
    text = operator + _format_operand(operand, precedence)
    return Node("prefix", operator, text, (operand,), (), _compute_depth((operand,)))


def make_chain(operands: list[Node], operators: list[str]) -> Node:
    precedence = _PRECEDENCE[operators[0]]
    # Powers group to the right, comparisons not at all, and all else to the left.
    parts = [_format_operand(operands[0], precedence + (precedence in (4, 10)))]
    for operator, operand in zip(operators, operands[1:], strict=True):
        parts.append(operator if operator in _UNSPACED_OPERATORS else f" {operator} ")
        parts.append(_format_operand(operand, 9 if operator == "^" else precedence + 1))
    children = tuple(operands)
    return Node("chain", tuple(operators), "".join(parts), children, (), _compute_depth(children))


def replace_children(node: Node, children: Sequence[Node]) -> Node:
    """Return the same operation on other operands."""
    if node.kind == "prefix":
        return make_prefix(node.name, children[0])
    if node.kind == "chain":
        return make_chain(list(children), list(node.operators))
    return make_call(node.name, list(zip(node.keywords, children, strict=True)), node.alias)


DOT = Node("dot", ".", ".")
RESERVED = {
    ".": DOT,
    "TRUE": make_constant(True),
    "True": make_constant(True),
    "FALSE": make_constant(False),
    "False": make_constant(False),
}


def _format_operand(node: Node, min_precedence: int) -> str:
    """Return an operand's text, parenthesized if its precedence is below `min_precedence`."""
    if node.kind == "chain":
        precedence = _PRECEDENCE[node.operators[0]]
    else:
        precedence = (3 if node.value == "!" else 9) if node.kind == "prefix" else 11
    return node.text if precedence >= min_precedence else f"({node.text})"


def _compute_depth(children: tuple[Node, ...]) -> int:
    depth = 1 + max((child.depth for child in children), default=0)
    if depth > MAX_DEPTH:
        raise LimitError(
            f"the formula nests more than {MAX_DEPTH} deep. Compute the inner part as a column."
        )
    return depth
