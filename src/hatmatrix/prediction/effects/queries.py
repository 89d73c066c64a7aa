"""Translate the arguments of `estimate_effects` and `estimate_means` into scenarios."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.data.categorical import Categorical, encode_booleans, to_level
from hatmatrix.data.columns import Values, find_missing, to_categorical
from hatmatrix.data.in_memory import gather_columns
from hatmatrix.data.integers import convert_python_numbers
from hatmatrix.data.opening import open_source
from hatmatrix.display.summary import format_number
from hatmatrix.engine.accumulators import ListAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.errors import (
    LimitError,
    OptionError,
    UnknownNameError,
    quote,
    suggest_name,
    validate_choice,
)
from hatmatrix.formula.derivatives import has_input, is_piecewise_constant
from hatmatrix.formula.design import Design
from hatmatrix.formula.expressions import Evaluator, iter_row_inputs
from hatmatrix.formula.names import normalize_name
from hatmatrix.formula.predictors import InputVariable, describe_expression
from hatmatrix.formula.terms import get_column_names
from hatmatrix.model.operator import Operator
from hatmatrix.model.smoother import is_number
from hatmatrix.prediction.coercion import coerce_column, get_input_roles
from hatmatrix.prediction.effects.grouping import Grouping, format_value, to_python_values
from hatmatrix.prediction.effects.scenarios import ColumnSummary, Scenario, Slope

MAX_ESTIMATES = 5_000
_MAX_NUMERIC_LEVELS = 20


class Query(NamedTuple):
    """Estimate k is the average of scenario ``minuends[k]`` less that of ``subtrahends[k]``.

    Attributes
    ----------
    subtrahends : ndarray
        -1 where nothing is subtracted.
    settings : dict
        For each column in `at`, its value in each estimate.
    is_linear : bool
        Whether the estimates are linear in the coefficients of the design's columns alone.
    mean_count : int
        The number of means that are compared pairwise, or 0.
    """

    title: str
    scenarios: list[Scenario]
    terms: list[str]
    minuends: np.ndarray
    subtrahends: np.ndarray
    settings: dict[str, list[Any]]
    notes: list[str]
    is_linear: bool
    mean_count: int = 0

    def subtract_scenarios(self, values: np.ndarray) -> np.ndarray:
        """Map an array with a first axis of scenarios to one of estimates."""
        if len(indices := np.flatnonzero(self.subtrahends >= 0)) == 0:
            return values
        combined = values[self.minuends]
        combined[indices] -= values[self.subtrahends[indices]]
        return combined


class QueryBuilder:
    """`is_linear` says that the outcome is linear in the design's columns."""

    def __init__(self, operator: Operator, at: Any, is_linear: bool) -> None:
        self._operator, self._design, self._is_linear = operator, operator.design, is_linear
        if not isinstance(at := {} if at is None else at, Mapping):
            raise OptionError(f"at is {quote(at)}. Pass a mapping, such as {{'age': [30, 50]}}.")
        self._at = {name: self._parse_setting(name, values) for name, values in at.items()}
        self._scenarios: list[Scenario] = []
        self._rows: list[tuple[str, int, int, tuple[int, ...]]] = []
        self._notes: list[str] = []
        absorbed = self._design.formula.absorbed
        self._absorbed_keys = get_column_names(key for factor in absorbed for key in factor.keys)
        self._absorbed_slopes = [slope for factor in absorbed for slope in factor.slopes]

    def build_effects(self, names: Any, width: Any) -> Query:
        if width is not None and not (is_number(width) and width > 0):
            raise OptionError(f"width is {quote(width)}. Pass a positive number, or omit it.")
        if names is None:
            variables = [
                v for v in self._variables if _get_column_name(v) not in self._absorbed_keys
            ]
        else:
            names = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
            variables = list(dict.fromkeys(v for name in names for v in self._find_variables(name)))
        if not variables:
            raise OptionError("there is no variable to estimate an effect of. Use estimate_means.")
        self._numeric = [variable for variable in variables if not self._is_factor(variable)]
        self._is_linear &= not any(map(self._has_absorbed_slope, variables))
        for variable in variables:
            if not self._is_factor(variable):
                self._add_slope(variable, width)
            elif _get_column_name(variable) in self._at:
                if names is not None:
                    raise OptionError(
                        f"the factor {quote(variable.label)} is both in variables and in at. To "
                        "compare chosen levels, use estimate_means with at and contrast."
                    )
            else:
                self._add_levels(variable, *self._list_levels(variable), "effect")
        return self._build_query("Average effects")

    def build_means(self, name: Any, contrast: Any) -> Query:
        if contrast is not None:
            contrast = validate_choice("contrast", contrast, ["pairwise", "reference"])
        variable, *others = self._find_variables(name)
        if others or variable.column is not None:
            raise OptionError(f"variable={quote(name)} is from a 2-D array, which has no levels.")
        # Absorbed effects cancel from a difference, but not from a level.
        if self._absorbed_keys and (contrast is None or self._has_absorbed_slope(variable)):
            self._is_linear = False
        if (column := _get_column_name(variable)) in self._at:
            labels, values = self._at.pop(column)
            labels = list(map(format_value, labels))
        else:
            labels, values = self._list_levels(variable)
        if contrast and len(labels) < 2:
            raise OptionError(f"contrast={contrast!r} needs two or more values of {quote(name)}.")
        self._add_levels(variable, labels, values, contrast)
        query = self._build_query("Differences of adjusted means" if contrast else "Adjusted means")
        return query._replace(mean_count=len(labels) * (contrast == "pairwise"))

    def _find_variables(self, name: Any) -> list[InputVariable]:
        design = self._design
        if not isinstance(name, str):
            raise OptionError(f"a variable must be the name of a column, got {quote(name)}.")
        if name in self._absorbed_keys:
            raise OptionError(
                f"{quote(name)} is absorbed, so its levels have no standard errors. Move it before "
                "'|', or use get_fixed_effects(). To group an effect by it, pass by=."
            )
        for label in (name, normalize_name(name)):
            if matches := [v for v in self._variables if label in (v.label, _get_column_name(v))]:
                return matches
        if any(has_input(offset, name) for offset in design.formula.offsets):
            return describe_expression(design, design.formula.input_nodes[name])
        raise UnknownNameError(
            f"the formula has no input variable {quote(name)}. Name a column, not a term. "
            f"{suggest_name(name, [variable.label for variable in design.predictors])}"
        )

    @cached_property
    def _variables(self) -> list[InputVariable]:
        design = self._design
        names = {*get_column_names(self._absorbed_slopes)} - {
            *map(_get_column_name, design.predictors)
        }
        nodes = (design.formula.input_nodes[name] for name in sorted(names))
        return [
            *design.predictors,
            *(v for node in nodes for v in describe_expression(design, node)),
        ]

    def _has_absorbed_slope(self, variable: InputVariable) -> bool:
        return any(has_input(node, _get_column_name(variable)) for node in self._absorbed_slopes)

    def _is_factor(self, variable: InputVariable) -> bool:
        kind = self._design.kinds[_get_column_name(variable)]
        return bool(variable.levels) or kind in ("category", "boolean")

    def _parse_setting(self, name: Any, values: Any) -> tuple[list[Any], Values]:
        """Return the values of one entry of `at`: for the table, and as a column."""
        design = self._design
        if name not in design.inputs or design.kinds[name] == "matrix":
            raise UnknownNameError(
                f"at has the key {quote(name)}, which is not a single input column of the formula. "
                f"{suggest_name(name, design.inputs)}"
            )
        values = [values] if isinstance(values, str) or not isinstance(values, Iterable) else values
        if not (values := list(itertools.islice(values, MAX_ESTIMATES + 1))):
            raise OptionError(f"at[{name!r}] is empty. Pass one or more values.")
        source = open_source({name: values}, [name])
        source.label = "at"
        source.require_columns({name: get_input_roles(design)[name]})
        column = coerce_column(design, source, name, gather_columns(source, [name])[name])
        if find_missing(column) is not None:
            raise OptionError(f"at[{name!r}] has a missing value. Remove it.")
        for variable in design.predictors:
            if variable.levels and variable.node and _get_column_name(variable) == name:
                factor = Evaluator({name: column}, design.states).evaluate(variable.node)
                if (
                    is_unseen := factor.get_indices(design.level_indices[variable.node.text]) < 0
                ).any():
                    value = values[is_unseen.argmax()]
                    raise OptionError(
                        f"at[{name!r}] has {quote(value)}, which is not a level in the fit. "
                        f"{suggest_name(value, variable.levels)}"
                    )
        factor = to_categorical(column)
        levels = [to_level(factor.levels[code]) for code in factor.codes]
        return to_python_values(levels, self._operator.training.source.columns[name]), column

    def _list_levels(self, variable: InputVariable) -> tuple[list[str], Values]:
        """Return the labels of the variable's levels, and a column with a row for each."""
        design, name = self._design, _get_column_name(variable)
        if not variable.levels or variable.node is None:
            limit = MAX_ESTIMATES if self._is_factor(variable) else _MAX_NUMERIC_LEVELS
            try:
                grouping = Grouping.from_columns(self._operator, name, limit)
            except LimitError:
                raise OptionError(
                    f"{quote(name)} has more than {limit:,} values. Choose some, as in "
                    f"at={{{name!r}: [1, 2]}}."
                ) from None
            levels = [level for level in grouping.levels[name] if level is not None]
            labels = to_python_values(levels, self._operator.training.source.columns[name])
            return list(map(format_value, labels)), _make_column(design, name, levels)
        levels = list(design.levels[variable.node.text])
        if design.kinds[name] != "category" and any(isinstance(level, str) for level in levels):
            # The level of merged or missing values stands for any value that is not a level.
            observed = Grouping.from_columns(self._operator, name, 10**6).levels[name]
            others = [value for value in observed if value not in levels]
            levels = [others.pop(0) if isinstance(k, str) and others else k for k in levels]
        return list(variable.levels), _make_column(design, name, levels)

    def _add_levels(
        self, variable: InputVariable, labels: Sequence[str], values: Values, contrast: str | None
    ) -> None:
        name, count = _get_column_name(variable), len(labels)
        _check_count(count * (count - 1) // 2 if contrast == "pairwise" else count)
        terms = [f"{variable.label}[{label}]" for label in labels]
        pairs: Iterable[tuple[int, int]] = ((0, k) for k in range(1, count))
        if contrast != "effect" and contrast != "reference":
            pairs = (
                itertools.combinations(range(count), 2)
                if contrast
                else zip([-1] * count, range(count), strict=True)
            )
        rows = [
            (terms[k] if j < 0 or contrast == "effect" else f"{terms[k]} - {terms[j]}", k, j)
            for j, k in pairs
        ]
        levels = [{name: values.take(np.array([k]), 0)} for k in range(count)]
        self._add_scenarios([Scenario(level, name if contrast else None) for level in levels], rows)
        if contrast == "effect" and count > 1:
            self._notes.append(
                f"Levels of {quote(variable.label)} are compared with {quote(labels[0])}."
            )

    def _add_slope(self, variable: InputVariable, width: float | None) -> None:
        name, formula = _get_column_name(variable), self._design.formula
        nodes = [node for node in (*formula.variables, *formula.offsets) if has_input(node, name)]
        slope = Slope(name, variable.column)
        if width is not None or not self._is_linear or any(n.kind != "name" for n in nodes):
            slope = slope._replace(summary=(summary := self._summaries[variable]))
            is_step = self._operator.is_step_function or any(
                node.text in self._design.levels or is_piecewise_constant(node, name)
                for node in nodes
            )
            if width is None and summary.is_binary:
                slope = slope._replace(width=2.0)
                self._notes.append(
                    f"{quote(variable.label)} is 0 or 1: its effect is that of 1 against 0."
                )
            elif width is not None or is_step:
                slope = slope._replace(
                    width=width or max(summary.sd / 2, 2 * summary.spacing) or 1.0
                )
                self._notes.append(
                    f"The slope of {quote(variable.label)} is a difference over a width of "
                    f"{format_number(slope.width)}{' days' * variable.is_date}, centred on each "
                    "row and cut at the range of the data."
                )
        self._add_scenarios([Scenario({}, name, slope)], [(variable.label, 0, -1)])

    @cached_property
    def _summaries(self) -> dict[InputVariable, ColumnSummary]:
        summarize = partial(_summarize_columns, self._design, self._numeric)
        parts = self._operator.scan_blocks(
            partial(ListAccumulator, summarize), get_input_roles(self._design)
        )
        merged = map(ColumnSummary.from_parts, zip(*parts, strict=True))
        return dict(zip(self._numeric, merged, strict=True))

    def _add_scenarios(self, scenarios: list[Scenario], rows: list[tuple[str, int, int]]) -> None:
        """Repeat `scenarios`, and the estimates that index them, for each combination in `at`."""
        counts = [len(labels) for labels, _ in self._at.values()]
        _check_count(len(self._rows) + math.prod(counts) * len(rows))
        for cell in itertools.product(*map(range, counts)):
            settings = {
                name: values.take(np.array([k]), 0)
                for k, (name, (_, values)) in zip(cell, self._at.items(), strict=True)
            }
            first = len(self._scenarios)
            self._scenarios += [s._replace(settings=settings | dict(s.settings)) for s in scenarios]
            self._rows += [
                (term, first + k, first + j if j >= 0 else -1, cell) for term, k, j in rows
            ]

    def _build_query(self, title: str) -> Query:
        if not self._rows:
            raise OptionError("no variable has two levels to compare. Name another, or omit at.")
        terms, minuends, subtrahends, cells = zip(*self._rows, strict=True)
        settings = {
            name: [labels[cell[k]] for cell in cells]
            for k, (name, (labels, _)) in enumerate(self._at.items())
        }
        indices = np.array(minuends), np.array(subtrahends)
        return Query(
            title, self._scenarios, list(terms), *indices, settings, self._notes, self._is_linear
        )


def _check_count(count: int) -> None:
    if count > MAX_ESTIMATES:
        raise LimitError(
            f"{count:,} estimates exceed the limit of {MAX_ESTIMATES:,}. Name fewer variables, or "
            "fewer values in at."
        )


def _get_column_name(variable: InputVariable) -> str:
    assert variable.node is not None
    return next(iter(iter_row_inputs(variable.node)))


def _make_column(design: Design, name: str, levels: Sequence[Any]) -> Values:
    if design.kinds[name] == "category":
        return Categorical(np.arange(len(levels)), levels)
    if design.kinds[name] == "boolean":
        is_missing = np.array([level is None for level in levels])
        return encode_booleans(np.array([bool(level) for level in levels]), is_missing)
    return convert_python_numbers(list(levels))


def _summarize_columns(
    design: Design, variables: Sequence[InputVariable], block: Block
) -> list[ColumnSummary]:
    slopes = (Slope(_get_column_name(variable), variable.column) for variable in variables)
    values = (slope.get_values(design, block.extras) for slope in slopes)
    return [ColumnSummary.from_values(x, block.counts) for x in values]
