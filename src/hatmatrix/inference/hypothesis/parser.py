"""Parse linear hypotheses such as ``a = b, 2 * c + d = 1``. The text is never run as code."""

import re
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from hatmatrix.errors import (
    LimitError,
    OptionError,
    UnknownNameError,
    quote,
    quote_list,
    suggest_name,
)
from hatmatrix.formula.names import normalize_name

MAX_LENGTH = 100_000
_MAX_EQUATIONS = 2_000
_MAX_DEPTH = 50
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_SYMBOL = re.compile(r"==?|\*\*|[-+*/^(),;]")
_NAME_TERMINATOR = re.compile(r"\s*($|[-+*/^),;=<>!])")


def find_coefficient_index(name: object, names: Sequence[str]) -> int:
    """Return the index of a coefficient, normalizing its name if necessary."""
    result = name if name in names else normalize_name(str(name), names)
    if result not in names:
        level_names = [other for other in names if other.startswith(f"{result}[")]
        suggestion = (
            f"That term has {quote_list(level_names, 3)}. Name one, or test them all with anova()."
            if len(level_names) > 1
            else suggest_name(result, names)
        )
        raise UnknownNameError(f"there is no coefficient {quote(name)}. {suggestion}")
    return names.index(str(result))


def parse_restrictions(text: str, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return R, of full row rank, and r such that the hypothesis says R β = r."""
    if len(text) > MAX_LENGTH or max(map(text.count, ",;=")) > 2 * _MAX_EQUATIONS:
        raise LimitError(
            f"the hypothesis is past the limit of {MAX_LENGTH:,} characters or about "
            f"{_MAX_EQUATIONS:,} equations. To test all of a term's coefficients, use anova()."
        )
    with np.errstate(all="ignore"):
        equations = Parser(text, names).parse_equations()
    if not np.isfinite(equations).all():
        raise OptionError(f"the hypothesis {quote(text)} divides by zero or overflows. Correct it.")
    independent, reduced = [], equations.copy()
    magnitudes = np.abs(equations)
    for k, row in enumerate(reduced):
        # Elimination, in which an entry is zero if it is tiny relative to the terms that sum to it.
        row[np.abs(row) <= 1e-12 * magnitudes[k]] = 0.0
        if row[:-1].any():
            independent.append(k)
            pivot = np.abs(row[:-1]).argmax()
            later_rows = k + 1 + np.flatnonzero(reduced[k + 1 :, pivot])
            update = np.outer(reduced[later_rows, pivot] / row[pivot], row)
            reduced[later_rows] -= update
            magnitudes[later_rows] += np.abs(update)
        elif row[-1]:
            raise OptionError(
                f"the hypothesis {quote(text)} contradicts itself: no coefficients could satisfy "
                f"restriction {k + 1}{' as well as those before it' * bool(k)}. Correct it."
            )
    if not independent:
        raise OptionError(
            f"the hypothesis {quote(text)} holds whatever the coefficients are. Write one such as "
            f"{quote(names[-1] + ' = 0')}."
        )
    return equations[independent, :-1], -equations[independent, -1]


class Parser:
    """Recursive descent. An expression is its multiple of each coefficient, and then a constant."""

    subject, example = "hypothesis", "equations such as 'a = b, c = 0'"

    def __init__(self, text: str, names: Sequence[str]) -> None:
        self._text, self._names = text, names
        self._longest_first = sorted(names, key=len, reverse=True)
        self._position = self._depth = 0

    def parse_equations(self) -> np.ndarray:
        result: list[np.ndarray] = []
        while True:
            sides = [self._parse_sum()]
            while self._accept("=", "=="):
                sides.append(self._parse_sum())
            result += [sides[k] - sides[k + 1] for k in range(len(sides) - 1)] or sides
            if not self._accept(",", ";"):
                break
        if self._position < len(self._text):
            self._raise_syntax_error("an operator, '=' or ','")
        return np.array(result)

    def _parse_sum(self) -> np.ndarray:
        total = self._parse_product()
        while sign := self._accept("+", "-"):
            total = total + self._parse_product() * (1 if sign == "+" else -1)
        return total

    def _parse_product(self) -> np.ndarray:
        left = self._parse_signed()
        while operator := self._accept("*", "/"):
            right = self._parse_signed()
            if operator == "*" and right[:-1].any():
                left, right = right, left
            if right[:-1].any():
                raise OptionError(
                    f"the hypothesis {quote(self._text)} is not linear. Multiply or divide "
                    "coefficients only by numbers: write a = 2 * b for a / b = 2, and a:b for the "
                    "coefficient of an interaction."
                )
            left = left * right[-1] if operator == "*" else left / right[-1]
        return left

    def _parse_signed(self) -> np.ndarray:
        sign = 1
        while symbol := self._accept("+", "-"):
            sign *= 1 if symbol == "+" else -1
        return sign * self._parse_atom()

    def _parse_atom(self) -> np.ndarray:
        text, value = self._text, np.zeros(len(self._names) + 1)
        if number := _NUMBER.match(text, self._position):
            name = self._match_known_name()
            if name is None or len(name) <= len(number[0]):
                self._position, value[-1] = number.end(), float(number[0])
                precedes_name = self._position < len(text) and not _NAME_TERMINATOR.match(
                    text, self._position
                )
                return self._parse_coefficient(value[-1]) if precedes_name else value
        is_name = text.startswith("(Intercept)", self._position) or self._match_known_name()
        if not is_name and self._accept("("):
            return self._parse_parenthesized()
        return self._parse_coefficient(1.0)

    def _parse_parenthesized(self) -> np.ndarray:
        self._depth += 1
        self._check_depth()
        inner = self._parse_sum()
        if not self._accept(")"):
            self._raise_syntax_error("')'")
        self._depth -= 1
        return inner

    def _check_depth(self) -> None:
        if self._depth > _MAX_DEPTH:
            raise LimitError(f"the {self.subject} nests past the limit of {_MAX_DEPTH} deep.")

    def _parse_coefficient(self, factor: float) -> np.ndarray:
        self._accept()
        name = self._match_known_name() or self._scan_name()
        if not name:
            self._raise_syntax_error("a coefficient or a number")
        self._position += len(name)
        value = np.zeros(len(self._names) + 1)
        value[find_coefficient_index(name.strip(), self._names)] = factor
        return value

    def _match_known_name(self) -> str | None:
        """Names may contain any character, so match them literally before tokenizing."""
        text, at = self._text, self._position
        candidates = (name for name in self._longest_first if text.startswith(name, at))
        return next(
            (name for name in candidates if _NAME_TERMINATOR.match(text, at + len(name))), None
        )

    def _scan_name(self) -> str:
        """Return the text up to the first operator outside brackets and backticks."""
        depth, quoted, rest = 0, False, self._text[self._position :]
        for k, character in enumerate(rest):
            quoted ^= character == "`"
            if not quoted and not depth and character in "+-*/^),;=<>!":
                return rest[:k]
            depth += 0 if quoted else (character in "([") - (character in ")]")
        return rest

    def _accept(self, *symbols: str) -> str | None:
        """Skip spaces, and then one of these symbols if it is next."""
        while self._text[self._position : self._position + 1].isspace():
            self._position += 1
        result = _SYMBOL.match(self._text, self._position)
        if result is None or result[0] not in symbols:
            return None
        self._position = result.end()
        return result[0]

    def _raise_syntax_error(self, expected: str) -> NoReturn:
        rest = self._text[self._position :]
        raise OptionError(
            f"the {self.subject} {quote(self._text)} needs {expected} "
            f"{'before ' + quote(rest, 20) if rest else 'at its end'}. Write {self.example}."
        )
