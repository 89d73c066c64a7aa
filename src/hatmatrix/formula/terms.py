"""The algebra of formulas: from ``a*b - 1`` to an ordered list of terms, by R's rules."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from hatmatrix.errors import FormulaError, LimitError, quote
from hatmatrix.formula import syntax
from hatmatrix.formula.absorbed import AbsorbedFactor, split_absorbed
from hatmatrix.formula.arguments import bind_arguments
from hatmatrix.formula.grammar import parse_formula
from hatmatrix.formula.shifts import resolve_expression
from hatmatrix.formula.smooths import Smooth, is_smooth, parse_smooth
from hatmatrix.formula.syntax import Node
lazy from hatmatrix.data.history import Shift

MAX_COLUMNS = 8_000
"""The widest design. Its p × p matrices take 0.5 GB each."""

type Term = tuple[Node, ...]
_Terms = dict[frozenset[Node], None]  # an ordered set


@dataclass(frozen=True, eq=False)
class Formula:
    """A formula with its operators expanded into terms.

    Attributes
    ----------
    terms : tuple of terms
        Each is the variables that it multiplies. Main effects come first.
    dot : tuple of str
        The columns that ``.`` stands for.
    mentioned : tuple of str
        Every column that the text names, even one that it only removes or lags.
    has_constant_pi : bool
        Whether ``pi`` is the number, because the data have no such column.
    indicators : tuple of terms
        Those of `terms` that ``missing="impute"`` added.
    smooths : tuple of Smooth
        The ``s()`` and ``te()`` terms. `terms` holds the main effects of their variables instead.
    absorbed : tuple of AbsorbedFactor
        Those after ``|``. They span the intercept, so `intercept` is then False.
    """

    text: str
    response: Node
    intercept: bool
    terms: tuple[Term, ...]
    offsets: tuple[Node, ...]
    dot: tuple[str, ...]
    mentioned: tuple[str, ...]
    has_constant_pi: bool = False
    indicators: tuple[Term, ...] = ()
    absorbed: tuple[AbsorbedFactor, ...] = ()

    @property
    def absorbed_nodes(self) -> list[Node]:
        return [node for factor in self.absorbed for node in factor.keys + factor.slopes]

    @cached_property
    def input_nodes(self) -> dict[str, Node]:
        """The node of each column that an expression reads, lag columns included, by its name."""
        expressions = (self.response, *self.variables, *self.offsets, *self.absorbed_nodes)
        return {n.name: n for node in expressions for n in node.iter_nodes() if n.kind == "name"}

    @cached_property
    def shifts(self) -> dict[str, Shift]:
        """The lag and lead columns, by name."""
        nodes = self.input_nodes.items()
        return {name: Shift(n.unshifted.name, n.periods) for name, n in nodes if n.unshifted}

    def remove_indicators(self) -> Formula:
        terms = tuple(term for term in self.terms if term not in self.indicators)
        return replace(self, terms=terms, indicators=()) if self.indicators else self

    smooths: tuple[Smooth, ...] = ()

    @property
    def variables(self) -> list[Node]:
        return list(dict.fromkeys(variable for term in self.terms for variable in term))


def get_column_names(nodes: Iterable[Node]) -> tuple[str, ...]:
    """Return the columns that some expressions read, in order of appearance."""
    return tuple({n.name: None for node in nodes for n in node.iter_nodes() if n.kind == "name"})


@lru_cache(maxsize=256)
def inspect_formula(text: str) -> tuple[tuple[str, ...], bool]:
    """Return the columns that a formula names, and whether it has a ``.``."""
    sides = parse_formula(text)
    if len(sides) != 2:
        raise FormulaError(
            f"the formula {quote(text)} has no '~'. Write the response, '~' and then the terms, "
            "as in 'y ~ x + z'."
        )
    return get_column_names(sides), syntax.DOT in sides[1].iter_nodes()


@lru_cache(maxsize=256)
def expand_formula(
    text: str, available: tuple[str, ...] = (), has_constant_pi: bool = False
) -> Formula:
    """Expand a formula, with ``.`` for the `available` columns that are not in the response."""
    mentioned, _ = inspect_formula(text)
    response, right = parse_formula(text)
    in_response = get_column_names([response])
    if not in_response:
        raise FormulaError(f"the response {quote(response.text)} names no column.")
    response, *others = resolve_expression(typed := response, has_constant_pi)
    if others:
        raise FormulaError(f"the response {quote(typed.text)} has several lags. Give it one.")
    mentioned = tuple(name for name in mentioned if not (has_constant_pi and name == "pi"))
    right, absorbed = split_absorbed(text, right)
    absorbed = tuple(
        AbsorbedFactor(*(_resolve_all(nodes, has_constant_pi) for nodes in factor))
        for factor in absorbed
    )
    excluded = {*in_response, *(key.name for factor in absorbed for key in factor.keys)}
    dot = tuple(name for name in available if name not in excluded)
    if dot and any(
        n.is_call_to("lag", "lead", "diff") for side in (typed, right) for n in side.iter_nodes()
    ):
        # A subset of a fit's rows holds its lags as columns.
        dot = tuple(name for name in dot if not name.startswith(("lag(", "lead(")))
    algebra = _TermAlgebra([syntax.make_name(name) for name in dot], has_constant_pi)
    expanded, smooths = _extract_smooths(algebra.expand_terms(right))

    # The factor of i(f, x) is first in its term, so that the name is f[level]:x.
    rank = {v: (v.alias != "i", k) for k, v in enumerate(algebra.variables)}
    terms = sorted((tuple(sorted(term, key=rank.__getitem__)) for term in expanded), key=len)
    offsets = [term for term in terms if any(variable.is_call_to("offset") for variable in term)]
    if any(len(term) > 1 for term in offsets):
        raise FormulaError("offset() cannot be part of an interaction. Add it as its own term.")
    if (response,) in terms:
        raise FormulaError(f"the response {quote(response.label)} is also a term. Remove it there.")
    regressors = tuple(term for term in terms if term not in offsets)
    if not regressors and not algebra.intercept and not absorbed:
        raise FormulaError("the formula has nothing to estimate. Add a term, or write 'y ~ 1'.")
    added = tuple(term[0] for term in offsets)
    has_intercept = algebra.intercept and not absorbed
    formula = Formula(text, response, has_intercept, regressors, added, dot, mentioned)
    return replace(formula, smooths=smooths, has_constant_pi=has_constant_pi, absorbed=absorbed)


def _resolve_all(nodes: Iterable[Node], has_constant_pi: bool) -> tuple[Node, ...]:
    return tuple(each for node in nodes for each in resolve_expression(node, has_constant_pi))


def _extract_smooths(terms: _Terms) -> tuple[_Terms, tuple[Smooth, ...]]:
    """Replace each ``s()`` and ``te()`` by the main effects of its variables."""
    remaining: _Terms = {}
    smooths = []
    for term in terms:
        if (node := next(filter(is_smooth, term), None)) is None:
            remaining[term] = None
            continue
        if len(term) > 1:
            raise FormulaError(
                f"{quote(node.text)} cannot be part of an interaction. Write s(x, by=g) for a "
                "curve for each level, or te(a, b) for a surface."
            )
        smooths.append(parse_smooth(node))
        remaining |= {frozenset([variable]): None for variable in smooths[-1].variables}
    return remaining, tuple(smooths)


@lru_cache(maxsize=256)
def reject_ambiguous_expressions(formula: Formula) -> None:
    """Raise for expressions that other tools read differently. Saved models may still hold them."""
    response = formula.response
    if response.is_call_to("cbind"):
        raise FormulaError(
            f"{quote(response.text)} has several responses, which only ols(), gls() and smooth() "
            "fit together. Pass one at a time."
        )
    if response.kind == "chain" and "+" in response.operators:
        summands = [child.text for child in response.children if get_column_names([child])]
        if len(summands) > 1:
            raise FormulaError(
                f"the response {quote(response.text)} is ambiguous. Write I({response.text}) for "
                f"the sum, or cbind({', '.join(summands)}) for several responses."
            )
    for expression in (response, *formula.variables, *formula.offsets):
        for node in expression.iter_nodes():
            if node.is_call_to("as.numeric") and any(
                child.is_call_to("C") for child in node.children
            ):
                raise FormulaError(
                    f"{quote(node.text)} is ambiguous: R returns the index of each level, not its "
                    "value. Use the column without factor(), or compute the indices as a column."
                )


class _TermAlgebra:
    def __init__(self, dot: Sequence[Node], has_constant_pi: bool = False) -> None:
        self._dot = dot
        self._has_constant_pi = has_constant_pi
        self._removing = False
        self._work = 0
        self.intercept = True
        self.variables: dict[Node, None] = {}

    def expand_terms(self, node: Node) -> _Terms:
        if node.kind == "number" and node.value in (0, 1):
            self.intercept = (node.value == 1) != self._removing
            return {}
        if node.kind == "prefix" and node.value != "!":
            return self._add_terms({}, node.name, node.children[0])
        if node.kind == "chain" and node.operators[0] == "^":
            return self._expand_power(*node.children)
        if node.kind == "chain" and set(node.operators) <= {"+", "-", "*", "/", ":", "%in%"}:
            expanded = self.expand_terms(node.children[0])
            for operator, operand in zip(node.operators, node.children[1:], strict=True):
                expanded = (self._add_terms if operator in "+-" else self._combine_terms)(
                    expanded, operator, operand
                )
            return expanded
        if node.kind == "chain" and node.operators[0] == "|":
            raise FormulaError(
                "'|' has no meaning inside parentheses, and random effects are not supported. "
                "For fixed effects write 'y ~ x | firm'; for 'or', put it inside I()."
            )
        if node.is_call_to("i"):
            return self._expand_dummies(node)
        variables = (
            self._dot if node.kind == "dot" else resolve_expression(node, self._has_constant_pi)
        )
        if node.kind != "dot" and not get_column_names(variables):
            raise FormulaError(
                f"{quote(node.text)} is not a term, since it names no column. Put arithmetic "
                "inside I(), as in I(2 * x), and a column name with spaces in backticks."
            )
        return self._add_variables(variables)

    def _add_variables(self, variables: Sequence[Node]) -> _Terms:
        self.variables.update(dict.fromkeys(variables))
        for smooth in filter(is_smooth, variables):
            self.variables.update(dict.fromkeys(parse_smooth(smooth).variables))
        return self._collect_terms(frozenset([variable]) for variable in variables)

    def _expand_dummies(self, node: Node) -> _Terms:
        """Expand ``i(f, x, ref)`` to ``i(f, ref):x``. The factor is a ``C()`` with the alias i."""
        bound = bind_arguments(node, ("f", "x", "reference"))
        if "x" in bound and "reference" not in bound and not get_column_names([bound["x"]]):
            bound["reference"] = bound.pop("x")
        if not get_column_names([bound["f"]]):
            raise FormulaError(f"the first argument of {quote(node.text)} must name a column.")
        options = [("ref", bound["reference"])] if "reference" in bound else []
        calls = resolve_expression(
            syntax.make_call("i", [(None, bound["f"]), *options], "i"), self._has_constant_pi
        )
        terms = self._add_variables([replace(call, value="C") for call in calls])
        return self._combine_terms(terms, ":", bound["x"]) if "x" in bound else terms

    def _add_terms(self, left: _Terms, operator: str, operand: Node) -> _Terms:
        self._removing ^= operator == "-"
        right = self.expand_terms(operand)
        self._removing ^= operator == "-"
        if operator == "+":
            return self._collect_terms(right, left)
        for term in right:
            left.pop(term, None)
        return left

    def _combine_terms(self, left: _Terms, operator: str, operand: Node) -> _Terms:
        right = self.expand_terms(operand)
        if not left or not right:
            raise FormulaError(
                f"'{operator}' needs terms on both sides, near {quote(operand.text)}. Put "
                "arithmetic inside I(), as in I(1 / x)."
            )
        if operator == "/":
            outer = frozenset().union(*left)
            return self._collect_terms((outer | term for term in right), left)
        if operator == "%in%":
            outer = frozenset().union(*right)
            return self._collect_terms(term | outer for term in left)
        crossed = self._collect_terms(a | b for a in left for b in right)
        return (
            crossed
            if operator == ":"
            else self._collect_terms(crossed, self._collect_terms(right, left))
        )

    def _expand_power(self, base: Node, exponent: Node) -> _Terms:
        expanded = terms = self.expand_terms(base)
        if len(terms) <= 1:
            # R silently reads x^2 as x, which is never the intent.
            power = syntax.make_chain([base, exponent], ["^"]).text
            raise FormulaError(f"for a power of a column, write {quote(f'I({power})')}.")
        if not isinstance(exponent.value, int) or exponent.kind != "number" or exponent.value < 1:
            raise FormulaError(
                f"terms cannot be crossed {quote(exponent.text)} times. Use an integer, as in "
                "(a + b + c)^2, or put arithmetic inside I()."
            )
        for _ in range(min(exponent.value, len(terms)) - 1):
            expanded = self._collect_terms(a | b for a in terms for b in expanded)
        return expanded

    def _collect_terms(
        self, new_terms: Iterable[frozenset[Node]], into: _Terms | None = None
    ) -> _Terms:
        terms = {} if into is None else into
        for term in new_terms:
            terms[term] = None
            self._work += len(term)
            if len(terms) > MAX_COLUMNS or self._work > 200 * MAX_COLUMNS:
                raise LimitError(
                    f"the formula expands past the limit of {MAX_COLUMNS:,} terms. Cross fewer "
                    "variables, or only in pairs, as in (a + b + c)^2."
                )
        return terms


def find_fully_coded_factors(formula: Formula, factors: set[Node]) -> list[set[Node]]:
    """For each term, the factors that need a column for every level.

    A factor drops its reference level when an earlier term already holds the rest of its term.
    With no intercept, the first factor is fully coded.
    """
    coding: list[set[Node]] = []
    term_indices: dict[Node, set[int]] = {}
    for k, term in enumerate(formula.terms):
        fully_coded = set()
        for factor in factors.intersection(term):
            others = [term_indices.get(variable, set()) for variable in term if variable != factor]
            if others and not set.intersection(*others):
                fully_coded.add(factor)
        coding.append(fully_coded)
        for variable in term:
            term_indices.setdefault(variable, set()).add(k)
    if not formula.intercept and not formula.absorbed:
        for term, fully_coded in zip(formula.terms, coding, strict=True):
            first = next((v for v in term if v in factors and v.alias != "i"), None)
            if first is not None:
                fully_coded.add(first)
                break
    return coding
