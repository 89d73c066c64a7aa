"""Look coefficients up by name, in R's, patsy's or our notation."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from hatmatrix.errors import HatmatrixError, UnknownNameError, quote, suggest_name
from hatmatrix.formula.design import unwrap_factor
from hatmatrix.formula.grammar import parse_formula
from hatmatrix.formula.shifts import resolve_expression

# A variable, with brackets up to three deep, and then perhaps its level.
_BRACKETS = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_PART = re.compile(rf"((?:`[^`]*`|{_BRACKETS}|[^:\[(`])+)(\[[^\]]*\])?")


def normalize_name(name: str, known: Collection[str] = ()) -> str:
    """Return the canonical name: ``C(g)[T.b]:np.log(x)`` is ``g[b]:log(x)``.

    If one of `known` is the same interaction in another order, return that.
    """

    def normalize_part(part: re.Match[str]) -> str:
        variable = part[1]
        level = re.sub(r"^\[S\." if "Sum" in variable else r"^\[T\.", "[", part[2] or "")
        with suppress(HatmatrixError, ValueError):
            (node,) = resolve_expression(parse_formula(variable)[0])
            variable = unwrap_factor(node).label
        return variable + level

    if (quoted := re.fullmatch("`([^`]*)`", name)) and quoted[1] not in known:
        name = inner if (inner := normalize_name(quoted[1], known)) in known else name
    name = "Intercept" if name == "(Intercept)" else _PART.sub(normalize_part, name[:1000])
    if ":" not in name or name in known:
        return name
    parts = sorted(_PART.findall(name))
    same_length = (other for other in known if len(other) == len(name))
    return next((other for other in same_length if sorted(_PART.findall(other)) == parts), name)


def split_name(name: str) -> list[tuple[str, str]]:
    """Return each variable of a coefficient's name with its bracketed level, which may be empty."""
    return _PART.findall(name[:1000])


class CoefficientMapping(Mapping[str, float]):
    """A read-only mapping from the names of coefficients to numbers, in column order."""

    def __init__(self, names: Sequence[str], values: np.ndarray) -> None:
        self._values: dict[str, float] = dict(zip(names, values.tolist(), strict=True))

    def __getitem__(self, name: str) -> float:
        key = (
            name
            if name in self._values or not isinstance(name, str)
            else normalize_name(name, self._values)
        )
        if key not in self._values:
            raise UnknownNameError(
                f"there is no coefficient {quote(name)}. {suggest_name(key, self._values)}"
            )
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)
