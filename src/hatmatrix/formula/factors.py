"""Find the levels of factors, and put them in order."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np

from hatmatrix.data.categorical import Categorical, Level, get_sort_key, to_level
from hatmatrix.errors import DataError, FormulaError, LimitError, quote, quote_list, suggest_name
from hatmatrix.formula.arguments import InvalidArgumentError, bind_arguments, require_integer
from hatmatrix.formula.design import get_min_count, is_sum_contrast, unwrap_factor
from hatmatrix.formula.expressions import Evaluator, get_arguments
from hatmatrix.formula.recoding import MISSING_LEVEL, OTHER_LEVEL
from hatmatrix.formula.syntax import Node
from hatmatrix.formula.terms import MAX_COLUMNS

_MIN_IDENTIFIER_ROWS = 30
_MAX_LEVELS_BEFORE_MERGING = 10_000_000


class LevelAccumulator:
    """Adds the level counts and row counts of chunks, and stops when there are too many levels."""

    def __init__(self, factors: Sequence[Node], counted: bool) -> None:
        self._counted = counted
        self._seen: dict[Node, Counter] = {factor: Counter() for factor in factors}
        self._rows = 0

    def update(self, summary: tuple[Mapping[Node, Mapping[Any, float]], int]) -> None:
        for factor, counts in summary[0].items():
            self._seen[factor].update(counts)
            limit = _MAX_LEVELS_BEFORE_MERGING if get_min_count(factor) else MAX_COLUMNS
            if len(self._seen[factor]) > limit:
                reason = f"more than {limit:,} levels, which is the limit"
                raise _make_identifier_error(factor, reason, can_absorb=True)
        self._rows += summary[1]

    def merge(self, other: Self) -> None:
        self.update((other._seen, other._rows))

    def finish(self) -> dict[Node, Counter]:
        for factor, levels in self._seen.items():
            if not self._counted and len(levels) == self._rows >= _MIN_IDENTIFIER_ROWS:
                raise _make_identifier_error(factor, "a different value in every row")
        return self._seen


def count_levels(labels: Categorical, counts: np.ndarray) -> Counter:
    """Sum `counts` by level, with the key None for the missing rows."""
    totals = np.bincount(labels.codes.astype(np.intp) + 1, counts)
    result: Any = Counter()
    for code in np.flatnonzero(totals).tolist():
        result[labels.levels[code - 1] if code else None] += float(totals[code])
    return result


def find_mode(counts: Mapping[Any, float]) -> Level:
    """Return the most frequent level. Of several, return the first in sorted order."""
    levels = sorted((level for level in counts if level is not None), key=get_sort_key)
    return max(levels, key=counts.__getitem__, default=MISSING_LEVEL)


def merge_rare_levels(factor: Node, counts: Counter, evaluator: Evaluator) -> set[Level]:
    """Return the levels that remain under any ``min_count``."""
    if (option := get_min_count(factor)) is None:
        return set(counts)
    try:
        min_count = require_integer(evaluator.evaluate_constant(option), "min_count", 1, 2**53)
    except InvalidArgumentError as error:
        raise FormulaError(f"in {quote(factor.text)}, {error}.") from None
    return {level if count >= min_count else OTHER_LEVEL for level, count in counts.items()}


def _make_identifier_error(factor: Node, reason: str, can_absorb: bool = False) -> LimitError:
    core = unwrap_factor(factor)
    return LimitError(
        f"{quote(core.label)} is used as a factor and has {reason}. "
        + f"To absorb it as fixed effects, write 'y ~ x | {core.text}'. " * can_absorb
        + "If it is an identifier, leave "
        f"it out (after '.', with '- {core.text}'); if it holds numbers or dates, convert it."
    )


def order_levels(
    factor: Node, seen: set[Level], declared: Sequence[Level], evaluator: Evaluator
) -> tuple[Level, ...]:
    """Put the levels in the declared order or else sort them, then follow any ``C()``."""
    if not factor.is_call_to("C"):
        first = [level for level in declared if level in seen]
        ordered = (*first, *sorted(seen.difference(first), key=get_sort_key))
        return tuple(sorted(ordered, key=(MISSING_LEVEL, OTHER_LEVEL).__contains__))
    bound = get_arguments(factor)
    levels = order_levels(bound["x"], seen, declared, evaluator)
    reference = bound.get("reference")
    if factor.alias == "i":
        references = find_reference_levels(factor, levels, evaluator)
        return (*references, *(k for k in _sort_numerically(levels) if k not in references))
    listed = bound.get("levels")
    if reference is not None and reference.kind == "list" and listed is None:
        reference, listed = None, reference  # R's factor(x, levels)
    if listed is not None:
        requested = evaluator.evaluate_constant(listed)
        matched = [
            _find_level(evaluator.resolve_levels(bound["x"], value), levels)
            for value in (requested if isinstance(requested, list) else [requested])
        ]
        matched += [level for level in levels if level in (MISSING_LEVEL, OTHER_LEVEL)]
        if unlisted := [level for level in levels if level not in matched]:
            raise DataError(
                f"{quote(factor.text)} does not list {quote_list(unlisted)}. List every level, or "
                "remove those rows."
            )
        levels = tuple(level for level in dict.fromkeys(matched) if level is not None)
    if reference is not None and reference.kind == "name" and reference.name == "Treatment":
        return levels
    if reference is not None and is_sum_contrast(reference):
        return levels
    if reference is not None and reference.is_call_to("Treatment"):
        reference = bind_arguments(reference, ("reference",), 0).get("reference")
    if reference is None:
        return levels
    value = evaluator.evaluate_constant(reference)
    reference_level = _find_level(evaluator.resolve_levels(bound["x"], value), levels)
    if (
        factor.alias == "relevel"
        and type(value) in (int, float)
        and value in range(1, len(levels) + 1)
    ):
        # R's relevel() takes a number as an index from 1.
        indexed = levels[int(value) - 1]
        if reference_level is not None and reference_level != indexed:
            raise FormulaError(
                f"relevel({unwrap_factor(factor).text}, ref = {value}) is ambiguous: "
                f"R takes the level at index {value}, which is {indexed}, but {value} is also a "
                f'level. Write ref = "{indexed}" or ref = "{reference_level}".'
            )
        reference_level = indexed
    if reference_level is None:
        raise _make_reference_error(factor, value, levels)
    return (reference_level, *(level for level in levels if level != reference_level))


def find_reference_levels(
    factor: Node, levels: Sequence[Level], evaluator: Evaluator
) -> list[Level]:
    """Return the levels that ``i(f, ref =)`` omits."""
    bound = get_arguments(factor)
    constant = evaluator.evaluate_constant(bound["reference"]) if "reference" in bound else []
    references = []
    for value in constant if isinstance(constant, list) else [constant]:
        if (level := _find_level(evaluator.resolve_levels(bound["x"], value), levels)) is None:
            raise _make_reference_error(factor, value, levels)
        references.append(level)
    if set(references) == set(levels):
        raise FormulaError(f"{quote(factor.text)} omits every level. Remove the term.")
    return list(dict.fromkeys(references))


def _make_reference_error(factor: Node, value: Any, levels: Sequence[Level]) -> FormulaError:
    return FormulaError(
        f"no row used has the reference level {quote(value)} of {quote(factor.text)}. "
        + suggest_name(value, map(str, levels))
    )


def _sort_numerically(levels: Sequence[Level]) -> Sequence[Level]:
    """Sort levels that all are or spell numbers, as event times do. Leave others in order."""
    with suppress(ValueError):
        return sorted(levels, key=lambda k: math.inf if k == MISSING_LEVEL else float(k))
    return levels


def _find_level(candidates: Sequence[Any], levels: Sequence[Level]) -> Level | None:
    """Return the level that a user wrote, with or without quotes."""
    exact = (level for level in levels if level in candidates)
    texts = {str(to_level(value)) for value in candidates}
    similar = (level for level in levels if str(level) in texts)
    return next(exact, next(similar, None))


def make_level_notes(name: str, levels: Sequence[Level]) -> list[str]:
    """Return notes on levels that suggest a data entry error."""
    texts = [level for level in levels if isinstance(level, str)]
    variants = defaultdict(list)
    for text in texts:
        variants["".join(text.split()).casefold()].append(text)
    notes = []
    if similar := [text for same in variants.values() if len(same) > 1 for text in same]:
        notes.append(
            f"{quote(name)} has levels that differ only in case or spacing, and they are kept "
            f"apart: {quote_list(similar, 6)}."
        )
    numeric = sum(text.strip().lstrip("-").replace(".", "", 1).isdecimal() for text in texts)
    if numeric > max(len(texts) / 2, 9):
        notes.append(
            f"{quote(name)} is text, so it is a factor, though its levels look like numbers."
        )
    return notes
