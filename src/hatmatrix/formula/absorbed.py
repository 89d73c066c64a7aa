"""The part of a formula after ``|``: the factors whose fixed effects are absorbed."""

import re
from typing import NamedTuple

from hatmatrix.errors import FormulaError, quote
from hatmatrix.formula.syntax import SUBSCRIPT, Node

INSTRUMENTS_MESSAGE = (
    "instrumental variables are not supported. A formula has one '~' and at most one '|', which "
    "is followed by fixed effects, as in 'y ~ x | firm + year'"
)
_QUOTED_TEXT = re.compile(r"`[^`]*`|\"[^\"]*\"|'[^']*'")


class AbsorbedFactor(NamedTuple):
    """An effect, and a slope on each of `slopes`, for each combination of the values of `keys`."""

    keys: tuple[Node, ...]
    slopes: tuple[Node, ...] = ()

    @property
    def label(self) -> str:
        return ":".join(key.label for key in self.keys)

    @property
    def term_labels(self) -> list[str]:
        return [self.label, *(f"{self.label}[{slope.label}]" for slope in self.slopes)]

    @property
    def text(self) -> str:
        slopes = ", ".join(slope.text for slope in self.slopes)
        return ":".join(key.text for key in self.keys) + f"[{slopes}]" * bool(slopes)


def split_absorbed(text: str, right: Node) -> tuple[Node, tuple[AbsorbedFactor, ...]]:
    """Return the terms of the right side of the formula `text`, and its absorbed factors."""
    factors: dict[frozenset[Node], AbsorbedFactor] = {}
    if right.kind == "chain" and right.operators[0] == "|" and _has_outer_bar(text):
        if len(right.children) > 2:
            raise FormulaError(f"the formula has more than one '|', and {INSTRUMENTS_MESSAGE}.")
        right, absorbed = right.children
        for keys, slopes in map(_parse_factor, _split_chain(absorbed, {"+"})):
            earlier = factors.get(frozenset(keys), AbsorbedFactor(keys))
            merged = tuple(dict.fromkeys(earlier.slopes + slopes))
            factors[frozenset(keys)] = earlier._replace(slopes=merged)
    roots = (right, *(node for factor in factors.values() for node in factor.keys + factor.slopes))
    for node in (inner for root in roots for inner in root.iter_nodes()):
        if node.is_call_to(SUBSCRIPT):
            raise FormulaError(
                f"{quote(node.text)} is not a term. Varying slopes follow '|', as in "
                "'y ~ x | firm[year]'; a column name with brackets needs backticks."
            )
    return right, tuple(factors.values())


def _has_outer_bar(text: str) -> bool:
    """The tree has no parentheses, and ``(x | g)`` is the syntax of random effects."""
    depth = 0
    for symbol in re.findall(r"[()|]", _QUOTED_TEXT.sub("", text)):
        if symbol == "|" and not depth:
            return True
        depth += (symbol == "(") - (symbol == ")")
    return False


def _split_chain(node: Node, operators: set[str]) -> list[Node]:
    if node.kind != "chain" or not set(node.operators) <= operators:
        return [node]
    return [part for child in node.children for part in _split_chain(child, operators)]


def _parse_factor(node: Node) -> AbsorbedFactor:
    # fixest writes a combination as a^b.
    keys, slopes = _split_chain(node, {":", "^"}), []
    if keys[-1].is_call_to(SUBSCRIPT):
        keys[-1], *slopes = keys[-1].children
    keys = [k.children[0] if k.is_call_to("C") and len(k.children) == 1 else k for k in keys]
    if any(key.is_call_to("C") and "min_count" in key.keywords for key in keys):
        raise FormulaError(
            f"{quote(node.text)} cannot be absorbed with min_count. Write it before '|' as a term."
        )
    if any(part.kind not in ("name", "call") for part in (*keys, *slopes)):
        raise FormulaError(
            f"{quote(node.text)} cannot be absorbed. After '|', join with '+' a column (firm), a "
            "combination (state:year), or a factor with slopes (firm[year])."
        )
    return AbsorbedFactor(tuple(dict.fromkeys(keys)), tuple(slopes))
