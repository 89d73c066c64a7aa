"""Parse the text of a formula. One grammar of expressions serves inside and outside calls."""

import math
import re
from functools import cache, lru_cache
from typing import Any

from lark import Lark, Token, Transformer
from lark.exceptions import UnexpectedInput, UnexpectedToken

from hatmatrix.errors import FormulaError, LimitError, escape_nonprintable, quote
from hatmatrix.formula import syntax
from hatmatrix.formula.absorbed import INSTRUMENTS_MESSAGE
from hatmatrix.formula.syntax import Node

MAX_CHARACTERS = 200_000

_GRAMMAR = rf"""
start: either (TILDE either)?
?either: both (OR both)* -> chain
?both: negation (AND negation)* -> chain
?negation: NOT negation -> prefix | comparison
?comparison: sum (COMPARE sum)? -> chain
?sum: product (SIGN product)* -> chain
?product: special (TIMES special)* -> chain
?special: crossing (SPECIAL crossing)* -> chain
?crossing: signed (COLON signed)* -> chain
?signed: SIGN signed -> prefix | power
?power: indexed (POWER signed)? -> chain
?indexed: atom | atom "[" either ("," either)* "]" -> subscript
?atom: NUMBER -> number | TEXT -> text | NAME -> name | QUOTED -> quoted
    | "(" either ")" | NAME "(" _arguments? ")" -> call | "[" _arguments? "]" -> listed
_arguments: argument ("," argument)*
argument: (NAME "=")? either

TILDE: "~"
OR: /\|\|?/
AND: /&&?/
NOT: "!"
COMPARE.2: /[=!<>]=|[<>]/
SIGN: /[-+−]/
POWER.2: /\^|\*\*/
SPECIAL.2: /%in%|%\/%|%%|%|\/\//
TIMES: /[*\/]/
COLON: ":"
NUMBER.2: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?L?/
TEXT: /"(\\.|[^"\\])*"|'(\\.|[^'\\])*'|“[^”]*”|‘[^’]*’/s
QUOTED: /`(\\.|[^`\\])*`/s
NAME: /{syntax.NAME_PATTERN}/
%ignore /\s+/
"""

_OPERATORS = {"**": "^", "||": "|", "&&": "&", "%": "%%", "//": "%/%", "−": "-"}
_FUNCTIONS = {
    "factor": "C", "as.factor": "C", "relevel": "C", "absolute": "abs",
    "ln": "log", "minimum": "pmin", "maximum": "pmax", "ceil": "ceiling", "where": "ifelse",
}  # fmt: skip


class _TreeBuilder(Transformer):
    def start(self, parts: list[Any]) -> tuple[Node, ...]:
        return tuple(parts[::2])

    def chain(self, parts: list[Any]) -> Node:
        if len(parts) == 1:
            return parts[0]
        return syntax.make_chain(parts[::2], [_OPERATORS.get(o, str(o)) for o in parts[1::2]])

    def prefix(self, parts: list[Any]) -> Node:
        return syntax.make_prefix(_OPERATORS.get(parts[0], str(parts[0])), parts[1])

    def number(self, parts: list[Token]) -> Node:
        digits = parts[0].removesuffix("L")
        if not math.isfinite(float(digits)):
            raise FormulaError(f"the number {quote(digits)} in the formula is too large.")
        return syntax.make_constant(
            int(digits) if re.fullmatch(r"\d{1,30}", digits) else float(digits)
        )

    def text(self, parts: list[Token]) -> Node:
        return syntax.make_constant(_strip_quotes(parts[0]))

    def name(self, parts: list[Token]) -> Node:
        return syntax.RESERVED.get(parts[0]) or syntax.make_name(str(parts[0]))

    def quoted(self, parts: list[Token]) -> Node:
        return syntax.make_name(_strip_quotes(parts[0]))

    def argument(self, parts: list[Any]) -> tuple[str | None, Node]:
        return (str(parts[0]) if len(parts) == 2 else None), parts[-1]

    def subscript(self, operands: list[Node]) -> Node:
        return syntax.make_subscript(tuple(operands))

    def listed(self, arguments: list[Any]) -> Node:
        return syntax.make_call("c", arguments)

    def call(self, parts: list[Any]) -> Node:
        function, arguments = re.sub(r"^(np|numpy|math)\.", "", parts[0]), parts[1:]
        if function == "Q" and len(arguments) == 1 and arguments[0][1].kind == "text":
            return syntax.make_name(arguments[0][1].name)
        column, _, method = function.rpartition(".")
        if column and not arguments and method in ("mean", "median", "min", "max", "std"):
            # pandas' x.mean(), which statsmodels users type.
            return syntax.make_call(method.replace("std", "sd"), [(None, syntax.make_name(column))])
        return syntax.make_call(_FUNCTIONS.get(function, function), arguments, function)


def _strip_quotes(token: str) -> str:
    return re.sub(r"\\([\\`'\"])", r"\1", token[1:-1])


@cache
def _get_parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", lexer="basic", transformer=_TreeBuilder())


@lru_cache(maxsize=256)
def parse_formula(text: str) -> tuple[Node, ...]:
    """Return the expression in a text, or the two that a ``~`` separates."""
    if len(text) > MAX_CHARACTERS:
        raise LimitError(
            f"the formula has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. "
            "Use '.' for all columns, or pass a 2-D array as one term."
        )
    try:
        return _get_parser().parse(text)  # type: ignore[return-value]
    except UnexpectedInput as error:
        raise FormulaError(_format_syntax_error(text, error)) from None


def _format_syntax_error(text: str, error: UnexpectedInput) -> str:
    ended = isinstance(error, UnexpectedToken) and error.token.type == "$END"
    position = len(text.rstrip()) if ended else error.pos_in_stream or 0
    token = str(error.token) if isinstance(error, UnexpectedToken) else text[position]
    if ended:
        unclosed = text.count("(") > text.count(")")
        problem = "a bracket is not closed" if unclosed else "it ends where a term should follow"
    elif token == "~" and re.search(r"~.*[|(\[]", text[:position], re.DOTALL):
        problem = INSTRUMENTS_MESSAGE
    elif token == "~":
        problem = "it needs one response, one '~' and then the terms, as in 'y ~ x'"
    elif token in "`'\"":
        problem = f"this {token} is not closed"
    elif token == "=":
        problem = "'=' is unexpected. Write '~' after the response, and '==' to compare"
    else:
        problem = (
            f"{quote(token)} is unexpected. Join terms with '+', and put a column name that has "
            "spaces or symbols in backticks, as in `unit price`"
        )
    first = max(position - 50, 0)
    before, after = (
        escape_nonprintable(re.sub(r"\s", " ", s))
        for s in (text[first:position], text[position : position + 25])
    )
    return f"cannot read the formula: {problem}.\n  {before}{after}\n  {' ' * len(before)}^"
