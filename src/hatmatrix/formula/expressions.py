"""Evaluate formula expressions on a chunk of rows.

A value is a `Categorical`, an array of shape (m,) or (k, m), or a constant: a number, boolean,
string or list. Arithmetic is in float64. As in R, a missing operand gives a missing result unless
the result does not depend on it.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from hatmatrix.data.categorical import MISSING, Categorical, encode_booleans
from hatmatrix.data.columns import Values, find_missing, to_categorical
from hatmatrix.data.integers import MAX_EXACT_INTEGER, get_exact_values
from hatmatrix.data.times import to_wall_clock
from hatmatrix.errors import FormulaError, quote, suggest_name
from hatmatrix.formula.arguments import InvalidArgumentError, bind_arguments
from hatmatrix.formula.constants import States, round_to_type
from hatmatrix.formula.recoding import fill_missing, merge_levels
from hatmatrix.formula.syntax import Node
from hatmatrix.formula.transforms import TRANSFORMS
lazy from hatmatrix.formula.calendar import evaluate_fourier_basis, extract_calendar_field


def _compute_power(base: Any, exponent: Any) -> Any:
    if np.ndim(exponent) == 0 and exponent in (3, 4) and np.size(base) > 2_000:
        # Many times faster than pow, for one more rounding.
        return base * base * (base if exponent == 3 else base * base)
    # NaN ** 0 and 1 ** NaN are both 1, which would hide a missing value.
    safe = np.ndim(exponent) == 0 and exponent != 0
    return base**exponent if safe else base**exponent + 0 * base + 0 * exponent


_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "^": _compute_power,
    "%%": np.mod, "%/%": np.floor_divide,
}  # fmt: skip
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le,
    ">": operator.gt, ">=": operator.ge, "&": np.logical_and, "|": np.logical_or,
}  # fmt: skip
_UNARY_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "log1p": np.log1p, "log2": np.log2, "log10": np.log10, "exp": np.exp, "expm1": np.expm1,
    "sqrt": np.sqrt, "abs": np.abs, "sin": np.sin, "cos": np.cos, "tan": np.tan, "sign": np.sign,
    "asinh": np.arcsinh, "arcsinh": np.arcsinh, "floor": np.floor, "ceiling": np.ceil,
    "square": np.square, "offset": np.positive, "as.numeric": np.positive,
}  # fmt: skip
# Parameter names, required parameter count, implementation.
_NUMERIC_FUNCTIONS: dict[str, tuple[tuple[str, ...], int, Callable[..., Any]]] = {
    **{name: (("x",), 1, function) for name, function in _UNARY_FUNCTIONS.items()},
    "log": (("x", "base"), 1, lambda x, *base: np.log(x) / np.log(*base) if base else np.log(x)),
    "power": (("x", "exponent"), 2, _compute_power),
    "ifelse": (("test", "yes", "no"), 3, lambda test, yes, no: np.where(test, yes, no) + 0 * test),
    "pmin": (("x", "y"), 2, np.minimum),
    "pmax": (("x", "y"), 2, np.maximum),
}
# A file reads these words as booleans, and a formula may still compare with the word.
_BOOLEAN_TOKENS = {"T": True, "TRUE": True, "F": False, "FALSE": False}
_FUNCTION_HINTS = {
    **dict.fromkeys(["s", "te"], "It is a term of its own, and cannot be inside an expression."),
    **dict.fromkeys(["cr", "ti", "t2"], "Use ns(x, 4), or s(x) and te(a, b) with hm.Spline()."),
    **dict.fromkeys(["shift", "l", "L"], "Use lag(x, 1) or lead(x, 1), with time= (--time)."),
    "i": "i() is a term, so it cannot be inside another function. Use C() there.",
}
CALENDAR_FIELDS = ("year", "quarter", "month", "weekday", "hour")
# Parameter names, required parameter count.
_SIGNATURES: dict[str, tuple[tuple[str, ...], int]] = {
    **dict.fromkeys(["I", "is.na", *CALENDAR_FIELDS], (("x",), 1)),
    "C": (("x", "reference", "levels", "min_count"), 1),
    "fourier": (("x", "period", "order"), 2),
}
_FUNCTIONS = [*_SIGNATURES, "factor", "lag", "lead", "diff", *_NUMERIC_FUNCTIONS, *TRANSFORMS]


def get_arguments(node: Node) -> dict[str, Node]:
    """Return the arguments of a call by parameter."""
    if not node.arguments:
        node.arguments.update(_bind_call(node))
    return node.arguments


def _bind_call(node: Node) -> dict[str, Node]:
    if node.name in _NUMERIC_FUNCTIONS:
        return bind_arguments(node, *_NUMERIC_FUNCTIONS[node.name][:2])
    if node.name in TRANSFORMS:
        return bind_arguments(node, TRANSFORMS[node.name].parameters)
    if node.name in _SIGNATURES:
        return bind_arguments(node, *_SIGNATURES[node.name])
    hint = f"{suggest_name(node.name, _FUNCTIONS)} For any other, compute a column first."
    raise FormulaError(
        f"formulas have no function {quote(node.name)}. {_FUNCTION_HINTS.get(node.name, hint)}"
    )


def iter_row_inputs(node: Node) -> Iterator[str]:
    """Yield the columns that a row's value depends on, which leaves out those of ``mean(z)``."""
    if node.kind == "name":
        yield node.name
    elif node.kind == "call" and (node.name == "C" or node.name in TRANSFORMS):
        if node.name == "C" or TRANSFORMS[node.name].apply:
            yield from iter_row_inputs(get_arguments(node)["x"])
    else:
        for child in node.children:
            yield from iter_row_inputs(child)


def iter_conditional_inputs(node: Node, conditional: bool = False) -> Iterator[tuple[str, bool]]:
    """Yield each row input, and whether `node` can have a value where that input is missing."""
    if node.kind == "name":
        yield node.name, conditional
    elif node.is_call_to("ifelse"):
        for parameter, child in get_arguments(node).items():
            yield from iter_conditional_inputs(child, conditional or parameter != "test")
    else:
        conditional |= node.is_call_to("is.na")
        conditional |= _should_skip_missing(node) or (
            node.kind == "chain" and node.operators[0] in "&|"
        )
        inputs = set(iter_row_inputs(node))
        for child in node.children:
            yield from (
                pair for pair in iter_conditional_inputs(child, conditional) if pair[0] in inputs
            )


def _should_skip_missing(node: Node) -> bool:
    return node.is_call_to("pmin", "pmax") and "na.rm" in node.keywords


class Evaluator:
    """Evaluates expressions on `columns`, with the fitted transform `states`.

    If `is_raw`, it neither imputes missing values nor merges rare levels.
    """

    def __init__(self, columns: Mapping[str, Values], states: States, is_raw: bool = False) -> None:
        self._columns = columns
        self._states = states
        self._is_raw = is_raw

    def evaluate(self, node: Node) -> Any:
        """Return the value of a variable as the design encodes it."""
        if self._is_raw:
            return self._evaluate_node(node)
        if (fill := self._states.imputation.levels.get(node.text)) is None:
            value = self._evaluate_node(node)
        else:
            value = fill_missing(self._evaluate_raw(node), fill)
        kept = self._states.kept_levels.get(node.text)
        return value if kept is None else merge_levels(value, kept)

    def _evaluate_raw(self, node: Node) -> Any:
        return Evaluator(self._columns, self._states, is_raw=True).evaluate(node)

    def _evaluate_node(self, node: Node) -> Any:
        if node.kind == "name":
            column = self._columns[node.name]
            if not self._is_raw and node.name in self._states.imputation.values:
                column = fill_missing(column, self._states.imputation.values[node.name])
            return column if isinstance(column, Categorical) or column.ndim == 1 else column.T
        if node.kind in ("number", "text", "boolean"):
            return node.value
        try:
            return self._evaluate_compound(node)
        except InvalidArgumentError as error:
            raise FormulaError(f"in {quote(node.text)}, {error}.") from None

    def evaluate_numeric(self, node: Node) -> Any:
        """Return the value in float64, with booleans as 0 and 1."""
        return self._to_numbers(self._evaluate_node(node), node)

    def resolve_levels(self, node: Node, constant: Any) -> list[Any]:
        """Return the levels of `node` that `constant` stands for."""
        try:
            return self._states.resolve_levels(node, constant, self._columns)
        except InvalidArgumentError as error:
            raise FormulaError(f"in {quote(node.text)}, {error}.") from None

    def _to_numbers(self, value: Any, node: Node) -> Any:
        if isinstance(value, Categorical) and (
            labels := self._states.get_metadata(node).value_labels
        ):
            codes: dict[Any, Any] = {label: code for code, label in labels.items()}
            value = Categorical(value.codes, [codes.get(level, level) for level in value.levels])
        return _as_numbers(value, node)

    def _to_factor(self, value: Any, node: Node) -> Categorical:
        if isinstance(value, Categorical):
            return value
        float_type = self._states.get_float_type(node, self._columns)
        return to_categorical(
            round_to_type(_require_vector(value), float_type)
            if float_type
            else _require_vector(value)
        )

    def _evaluate_compound(self, node: Node) -> Any:
        if node.kind == "dot":
            raise InvalidArgumentError(
                "'.' stands for terms, so it cannot be used in a calculation"
            )
        if node.kind == "list":
            return [self.evaluate_constant(child) for child in node.children]
        if node.kind == "prefix":
            if node.value == "-" and _is_large_integer(node.children[0].value):
                return -self._evaluate_node(node.children[0])
            x = self.evaluate_numeric(node.children[0])
            return (
                _apply_comparison("==", x, 0.0)
                if node.value == "!"
                else -x
                if node.value == "-"
                else x
            )
        if node.kind == "chain":
            return self._evaluate_chain(node)
        bound = get_arguments(node)
        if node.name == "I":
            return self._evaluate_node(bound["x"])
        if node.name == "C":
            return self._to_factor(self._evaluate_node(bound["x"]), bound["x"])
        if node.name == "is.na":
            return _flag_missing(self._evaluate_raw(bound["x"]))
        if node.name == "fourier" or node.name in CALENDAR_FIELDS:
            return self._evaluate_calendar_call(node)
        if node.name in TRANSFORMS:
            apply, state = TRANSFORMS[node.name].apply, self._states[(node.unshifted or node).text]
            return apply(self.evaluate_numeric(bound["x"]), state) if apply else state["value"]
        parameters, _, function = _NUMERIC_FUNCTIONS[node.name]
        if _should_skip_missing(node):
            function = np.fmin if node.name == "pmin" else np.fmax
        return _apply_elementwise(
            function, *(self.evaluate_numeric(bound[p]) for p in parameters if p in bound)
        )

    def _evaluate_calendar_call(self, node: Node) -> Any:
        options = dict(get_arguments(node))
        argument = options.pop("x")
        # A column that only a statistic reads has no recorded kind.
        names = list(iter_row_inputs(argument))
        dates = [name for name in names if self._states.kinds.get(name, "date") == "date"]
        if node.name != "fourier" and not dates:
            raise InvalidArgumentError(
                f"{quote(argument.label)} holds no dates. Convert it to dates, or if it is already "
                f"the {node.name}, write {argument.text} or C({argument.text})"
            )
        times = _require_vector(self.evaluate_numeric(argument))
        if dates and (metadata := self._states.metadata.get(dates[0])):
            times = to_wall_clock(times, metadata.time_zone)
        if node.name != "fourier":
            return extract_calendar_field(node.name, times)
        constants = {name: self.evaluate_constant(option) for name, option in options.items()}
        return evaluate_fourier_basis(times, **constants)

    def evaluate_constant(self, node: Node) -> Any:
        """Return the value of an expression that must be the same for all rows."""
        if node.kind == "name" and node.name in ("T", "F"):
            return node.name == "T"
        if any(True for _ in iter_row_inputs(node)):
            raise FormulaError(
                f"{quote(node.text)} must be a constant, not a column. Write the value itself, "
                "with text in quotes."
            )
        value = self._evaluate_node(node)
        return value.item() if isinstance(value, np.generic) else value

    def _evaluate_chain(self, node: Node) -> Any:
        first, symbol = node.children[0], node.operators[0]
        if symbol == ":":
            raise InvalidArgumentError("':' joins terms. To multiply inside a function, write '*'")
        if symbol in _COMPARISONS and symbol not in "&|":
            return self._evaluate_comparison(symbol, *node.children)
        if "%in%" in node.operators:
            return self._evaluate_membership(node)
        total = self.evaluate_numeric(first)
        for symbol, operand in zip(node.operators, node.children[1:], strict=True):
            if symbol in _COMPARISONS:
                total = _apply_comparison(
                    symbol, _as_numbers(total, node), self.evaluate_numeric(operand)
                )
            else:
                total = _apply_elementwise(
                    _ARITHMETIC[symbol], total, self.evaluate_numeric(operand)
                )
        return total

    def _evaluate_comparison(self, symbol: str, *sides: Node) -> Any:
        left, right = values = [self._evaluate_node(side) for side in sides]
        if symbol in ("==", "!="):
            if (
                isinstance(left, Categorical)
                and isinstance(right, Categorical)
                and _has_levels(left, right)
            ):
                rank = {level: k for k, level in enumerate({*left.levels, *right.levels})}
                codes = [np.where(s.codes < 0, np.nan, s.get_indices(rank)) for s in values]
                return _apply_comparison(symbol, *codes)
            for side, value, other in zip(sides, values, values[::-1], strict=True):
                is_labelled = (
                    isinstance(other, str)
                    and other in self._states.get_metadata(side).value_labels.values()
                )
                if _is_scalar(other) and (is_labelled or _has_levels(value, other)):
                    members = self.resolve_levels(side, other)
                    return _match_levels(self._to_factor(value, side), members, symbol == "==")
        numbers = [
            self._states.parse_date(other, value)
            if isinstance(value, str)
            else self._to_numbers(value, side)
            for value, side, other in zip(values, sides, sides[::-1], strict=True)
        ]
        for side, other in zip(sides, values[::-1], strict=True):
            if _is_scalar(other) and (dtype := self._states.get_float_type(side, self._columns)):
                return _apply_comparison(
                    symbol, *(round_to_type(number, dtype) for number in numbers)
                )
        result = _apply_comparison(symbol, *numbers)
        if isinstance(result, Categorical) and all(map(_holds_integers, values)):
            exact = [value if _is_scalar(value) else get_exact_values(value) for value in values]
            return encode_booleans(_COMPARISONS[symbol](*exact), result.codes < 0)
        return result

    def _evaluate_membership(self, node: Node) -> Categorical:
        if len(node.children) != 2:
            raise InvalidArgumentError("%in% needs one column and one list. Add brackets")
        column, constant = node.children[0], self.evaluate_constant(node.children[1])
        constants = constant if isinstance(constant, list) else [constant]
        members = [level for member in constants for level in self.resolve_levels(column, member)]
        return _match_levels(self._to_factor(self._evaluate_node(column), column), members, True)


def _flag_missing(value: Any) -> np.ndarray:
    """Return numbers, not booleans, so that new rows cannot bring an unseen level."""
    if not isinstance(value, Categorical):
        value = value.T if np.ndim(value) == 2 else _require_vector(value)
    mask = find_missing(value)
    return np.zeros(len(value)) if mask is None else mask.astype(np.float64)


def _has_levels(value: Any, other: Any) -> bool:
    """Return whether to compare by level. Booleans compare as numbers, except with text."""
    if isinstance(other, Categorical) and other.levels != (False, True):
        return True
    return isinstance(value, Categorical) and (
        value.levels != (False, True) or isinstance(other, str)
    )


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float | np.generic)


def _is_large_integer(value: Any) -> bool:
    return isinstance(value, int) and abs(value) >= MAX_EXACT_INTEGER


def _holds_integers(value: Any) -> bool:
    """Return whether float64 could round `value`, as it does 64-bit identifiers."""
    if isinstance(value, np.ndarray):
        return get_exact_values(value).dtype.kind in "iuO"
    return _is_large_integer(value)


def _require_vector(value: Any) -> np.ndarray:
    if not isinstance(value, np.ndarray) or value.ndim != 1:
        raise InvalidArgumentError("the argument must be a single column")
    return value


def _match_levels(factor: Categorical, members: list[Any], expected: bool) -> Categorical:
    # A number matches the text level with the same digits, and the reverse.
    names = {str(member) for member in members}
    members = [
        *members,
        *(
            _BOOLEAN_TOKENS[name.upper()]
            for name in names
            if name.upper() in _BOOLEAN_TOKENS and factor.levels == (False, True)
        ),
    ]
    matches = [(level in members or str(level) in names) == expected for level in factor.levels]
    return Categorical(factor.map_levels(matches, MISSING, np.int8), (False, True))


def _apply_comparison(symbol: str, left: Any, right: Any) -> Any:
    result = _apply_elementwise(_COMPARISONS[symbol], left, right)
    if np.ndim(result) == 0:
        return bool(result)
    missing = np.isnan(left) | np.isnan(right)
    if symbol == "&":
        missing &= (left != 0) & (right != 0)
    elif symbol == "|":
        missing &= ~((np.abs(left) > 0) | (np.abs(right) > 0))
    return encode_booleans(_require_vector(result), missing)


def _apply_elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    if len({len(x) for x in operands if np.ndim(x) == 2} - {1}) > 1:
        raise InvalidArgumentError("the two sides have different numbers of columns")
    return function(*operands)


def _as_numbers(value: Any, node: Node) -> Any:
    if isinstance(value, np.ndarray):
        return np.asarray(value, np.float64)
    if isinstance(value, Categorical):
        if any(isinstance(level, str) for level in value.levels):
            raise FormulaError(
                f"{quote(node.label)} holds text, such as {quote(value.levels[0])}, where numbers "
                f"are needed. Convert it to numbers, or compare it with a level using '=='."
            )
        return value.map_levels(value.levels, np.nan, np.float64)
    if isinstance(value, str | list):
        raise FormulaError(
            f"{quote(node.text)} must be a number, not text or a list. A column name goes in "
            "backticks, not in quotes."
        )
    return np.float64(value)
