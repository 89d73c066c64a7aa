"""A formula with its fitted levels and transform states, which encodes rows as design columns."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.data.categorical import Categorical, Level
from hatmatrix.data.columns import Kind, Values
from hatmatrix.data.times import format_timestamp
from hatmatrix.engine.layout import ColumnGroup, IndicatorColumns
from hatmatrix.errors import FormulaError, LimitError, quote
from hatmatrix.formula.constants import States
from hatmatrix.formula.expressions import Evaluator, get_arguments, iter_row_inputs
from hatmatrix.formula.recoding import OTHER_LEVEL
from hatmatrix.formula.syntax import Node
from hatmatrix.formula.terms import MAX_COLUMNS, Formula, Term, find_fully_coded_factors
lazy from hatmatrix.data.history import History
lazy from hatmatrix.formula.predictors import InputVariable, list_predictors


class _GroupEncoding(NamedTuple):
    """One array of a term: a product of numeric variables, in the column its factors select."""

    numbers: tuple[tuple[str, int | None], ...]  # each with its column or sum contrast, if any
    factors: tuple[tuple[str, int], ...]  # each with how many of its first levels it omits


class _Plan(NamedTuple):
    names: tuple[str, ...]
    term_columns: dict[str, range]
    groups: list[ColumnGroup]
    encodings: list[_GroupEncoding]  # one for each group
    variables: list[Node]
    reference_columns: list[int]
    omitted_counts: dict[Term, dict[Node, int]]


@dataclass(frozen=True, eq=False)
class Design:
    """A frozen encoding, which gives a row the same columns alone as in any batch.

    Attributes
    ----------
    kinds : mapping
        The logical type of each input column.
    states : mapping
        The fitted state of each transform, by its text.
    levels : mapping
        The levels of each variable that is a factor, reference first, by its text.
    widths : mapping
        The number of columns of each variable that has several, by its text.
    matrix_widths : mapping
        The number of columns of each input that is a 2-D array.
    history : History or None
        The training values in which new rows find their lags.
    """

    formula: Formula
    kinds: Mapping[str, Kind]
    states: States
    levels: Mapping[str, tuple[Level, ...]]
    widths: Mapping[str, int]
    matrix_widths: Mapping[str, int]
    history: History | None = None

    def __post_init__(self) -> None:
        self.states.kept_levels = {
            v.text: frozenset(self.levels[v.text])
            for v in (self.formula.variables if self.levels else ())
            if get_min_count(v) and OTHER_LEVEL in self.levels[v.text]
        }

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The columns that a new row needs."""
        needed = [*self.formula.variables, *self.formula.offsets, *self.formula.absorbed_nodes]
        return tuple({name: None for node in needed for name in iter_row_inputs(node)})

    @cached_property
    def predictors(self) -> tuple[InputVariable, ...]:
        """The input variables that the terms read, each once."""
        return list_predictors(self)

    @property
    def names(self) -> tuple[str, ...]:
        return self._plan.names

    @property
    def term_columns(self) -> dict[str, range]:
        """The columns of each term, by its name."""
        return self._plan.term_columns

    @property
    def groups(self) -> list[ColumnGroup]:
        return self._plan.groups

    @property
    def reference_columns(self) -> list[int]:
        """The reference levels' columns, in fully coded terms that name one with ``ref=``."""
        return self._plan.reference_columns

    def with_first_levels(self, indices: Mapping[str, int]) -> Design:
        """Return the design for rows that lack each factor's levels before `indices[its text]`.

        The first level that they have becomes the reference, as in a design learned from them.
        """
        cells = [
            f":{unwrap_factor(v).label}[{self.format_level(v, self.levels[v.text][index])}]:"
            for v in self._plan.variables
            if 0 < (index := indices.get(v.text, 0)) < len(self.levels[v.text])
        ]
        if not cells:
            return self
        columns = [k for k, name in enumerate(self.names) if any(c in f":{name}:" for c in cells)]
        design = copy(self)
        vars(design)["_plan"] = self._plan._replace(
            reference_columns=[*self.reference_columns, *columns]
        )
        return design

    def evaluate_variables(self, columns: Mapping[str, Values]) -> dict[str, Any]:
        """Return the value of each variable by its text: `Categorical`, or shape (m,) or (k, m)."""
        evaluator = Evaluator(columns, self.states)
        return {variable.text: evaluator.evaluate(variable) for variable in self._plan.variables}

    def evaluate(
        self, columns: Mapping[str, Values], values: Mapping[str, Any] | None = None
    ) -> tuple[list[Any], np.ndarray | None]:
        """Return the array of each group, and the offset. Unusable rows come out as NaN."""
        values = self.evaluate_variables(columns) if values is None else values
        arrays = [self.encode_group(encoding, values) for encoding in self._plan.encodings]
        offsets = [
            Evaluator(columns, self.states).evaluate_numeric(offset)
            for offset in self.formula.offsets
        ]
        return arrays, sum(offsets[1:], offsets[0]) if offsets else None

    @property
    def encodings(self) -> list[_GroupEncoding]:
        """The variables of each of `groups`."""
        return self._plan.encodings

    def encode_group(
        self, encoding: _GroupEncoding, values: Mapping[str, Any], product: Any = None
    ) -> Any:
        """Return the array of one group from the `values` of the variables, times any `product`."""
        numbers, factors = encoding
        for variable, column in numbers:
            x = values[variable]
            if column is not None:
                is_factor = variable in self.levels
                x = self._encode_contrast(variable, x, column) if is_factor else x[column]
            product = x if product is None else np.multiply(product, x, dtype=np.float64)
        return self._encode_factors(factors, values, product) if factors else product

    def get_coding(self, term: Term, factor: Node) -> np.ndarray:
        """Return the contrast matrix of `factor` in `term`: shape (levels, columns)."""
        identity = np.eye(len(self.levels[factor.text]))
        omitted_count = self._plan.omitted_counts[term][factor]
        if omitted_count and is_sum_coded(factor):
            return identity[:, :-1] - identity[:, -1:]
        return identity[:, omitted_count:]

    def format_level(self, variable: Node, level: Level) -> str:
        core = unwrap_factor(variable)
        if core.kind == "name" and self.kinds[core.name] == "date" and not isinstance(level, str):
            return format_timestamp(level, self.states.get_metadata(core).time_zone)
        return str(level)

    @cached_property
    def level_indices(self) -> dict[str, dict[Level, int]]:
        return {
            text: {level: k for k, level in enumerate(levels)}
            for text, levels in self.levels.items()
        }

    def _encode_contrast(self, variable: str, labels: Categorical, index: int) -> np.ndarray:
        """Return a column of sum coding: 1 at the level with this index, and -1 at the last."""
        known = self.level_indices[variable]
        indices = labels.get_level_indices(known)
        contrast = 1.0 * (indices == index) - (indices == len(known) - 1)
        return np.where(indices < 0, np.nan, contrast).take(labels.codes)

    def _encode_factors(
        self, factors: Sequence[tuple[str, int]], values: Mapping[str, Categorical], product: Any
    ) -> IndicatorColumns:
        index, stride = None, 1
        for variable, omitted_count in factors:
            labels, level_indices = values[variable], self.level_indices[variable]
            position = labels.get_level_indices(level_indices)
            codes = labels.codes.astype(np.intp, copy=False)
            step = (np.maximum(position - omitted_count, 0) * stride).astype(np.int32).take(codes)
            indicator = np.where(position < 0, np.nan, position >= omitted_count).take(codes)
            index = step if index is None else index + step
            product = indicator if product is None else indicator * product
            stride *= len(level_indices) - omitted_count
        assert index is not None
        return IndicatorColumns(index, product)

    @cached_property
    def _plan(self) -> _Plan:
        formula, variables = self.formula, self.formula.variables
        names = ["Intercept"] if formula.intercept else []
        term_columns: dict[str, range] = {}
        groups: list[ColumnGroup] = []
        encodings: list[_GroupEncoding] = []
        texts = {":".join(variable.text for variable in term) for term in formula.terms}
        reference_columns: list[int] = []
        omitted: dict[Term, dict[Node, int]] = {}
        factors = {variable for variable in variables if variable.text in self.levels}
        for term, fully_coded in zip(
            formula.terms, find_fully_coded_factors(formula, factors), strict=True
        ):
            omitted[term] = omitted_counts = {
                v: self._count_omitted_levels(v, term, v in fully_coded)
                for v in term
                if v in factors
            }
            name_lists = [self._get_column_names(v, term, omitted_counts.get(v)) for v in term]
            label = ":".join(unwrap_factor(variable).label for variable in term)
            text = ":".join(variable.text for variable in term)
            first, count = len(names), math.prod(len(part) for part in name_lists)
            if first + count > MAX_COLUMNS:
                raise LimitError(
                    f"{quote(label)} adds {count:,} columns, which takes the design past the limit "
                    f"of {MAX_COLUMNS:,}. Remove it, merge some of its levels, or absorb it as "
                    "fixed effects after '|', as in 'y ~ x | firm + state:year'."
                )
            # As in R, the first variable varies fastest.
            names += (":".join(reversed(cell)) for cell in itertools.product(*reversed(name_lists)))
            is_ambiguous = label in term_columns or (label in texts and label != text)
            term_columns[text if is_ambiguous else label] = range(first, len(names))
            sizes = [len(part) for part in name_lists]
            columns = np.arange(first, len(names)).reshape(sizes, order="F")
            # Sum contrasts have several nonzero entries in a row, so they are numeric columns.
            indicators = {v: k for v, k in omitted_counts.items() if not (k and is_sum_coded(v))}
            self._add_term_groups(term, indicators, columns, groups, encodings)
            for axis, variable in enumerate(term):
                if omitted_counts.get(variable) == 0 and any(map(_has_explicit_reference, term)):
                    reference_columns += columns.take([0], axis).ravel().tolist()
        if len(set(names)) < len(names):
            duplicate = Counter(names).most_common(1)[0][0]
            raise FormulaError(
                f"two coefficients would be named {quote(duplicate)}. Rename the column, or "
                "write the factor the same way in every term."
            )
        return _Plan(
            tuple(names), term_columns, groups, encodings, variables, reference_columns, omitted
        )

    def _count_omitted_levels(self, factor: Node, term: Term, is_fully_coded: bool) -> int:
        if factor.alias == "i":
            return int(self.states[factor.text]["reference_count"])
        # A factor with one level keeps its column, which is then named as aliased.
        has_reference = not is_fully_coded and len(self.levels[factor.text]) > 1
        return int(has_reference or self._is_dummy_multiplier(factor, term))

    def _is_dummy_multiplier(self, variable: Node, term: Term) -> bool:
        """Return whether it is a boolean x in ``i(f, x)``, which stands for 0 and 1."""
        levels = self.levels[variable.text]
        is_boolean = levels == (False, True) and isinstance(levels[0], bool)
        return is_boolean and term[0].alias == "i" != variable.alias

    def _get_column_names(self, variable: Node, term: Term, omitted_count: int | None) -> list[str]:
        label = unwrap_factor(variable).label
        if omitted_count is not None:
            if self._is_dummy_multiplier(variable, term):
                return [label]
            levels = self.levels[variable.text]
            levels = (
                levels[:-1] if omitted_count and is_sum_coded(variable) else levels[omitted_count:]
            )
            return [f"{label}[{self.format_level(variable, level)}]" for level in levels]
        if variable.text not in self.widths:
            return [label]
        first = 0 if variable.kind == "name" else 1
        return [f"{label}[{first + k}]" for k in range(self.widths[variable.text])]

    def _add_term_groups(
        self,
        term: Term,
        omitted_counts: Mapping[Node, int],
        columns: np.ndarray,
        groups: list[ColumnGroup],
        encodings: list[_GroupEncoding],
    ) -> None:
        """Add a group for each combination of numeric columns."""
        numeric = [k for k, variable in enumerate(term) if variable not in omitted_counts]
        for choice in itertools.product(*(range(columns.shape[k]) for k in numeric)):
            selected = dict(zip(numeric, choice, strict=True))
            cells = columns[tuple(selected.get(k, slice(None)) for k in range(len(term)))]
            groups.append(ColumnGroup(cells.ravel(order="F").tolist(), bool(omitted_counts)))
            numbers = tuple(
                (
                    term[k].text,
                    c if term[k].text in self.widths or term[k].text in self.levels else None,
                )
                for k, c in selected.items()
            )
            encodings.append(
                _GroupEncoding(numbers, tuple((v.text, d) for v, d in omitted_counts.items()))
            )


def _has_explicit_reference(variable: Node) -> bool:
    options = (_find_option(variable, name) for name in ("reference", "levels"))
    return variable.alias == "i" or (any(options) and not is_sum_coded(variable))


def _find_option(variable: Node, parameter: str) -> Node | None:
    """Return an argument of the outermost of any nested ``C()`` that has it."""
    if not variable.is_call_to("C"):
        return None
    bound = get_arguments(variable)
    return bound.get(parameter) or _find_option(bound["x"], parameter)


def get_min_count(variable: Node) -> Node | None:
    return _find_option(variable, "min_count")


def is_sum_contrast(option: Node) -> bool:
    return option.text.removesuffix("()") in ("Sum", "contr.sum")


def is_sum_coded(variable: Node) -> bool:
    option = _find_option(variable, "reference")
    return variable.alias != "i" and option is not None and is_sum_contrast(option)


def unwrap_factor(variable: Node) -> Node:
    """Return the innermost argument of ``C()``, which names the factor's coefficients."""
    while variable.is_call_to("C"):
        variable = get_arguments(variable)["x"]
    return variable
