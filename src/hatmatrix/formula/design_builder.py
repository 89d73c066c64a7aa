"""Build a `Design` from a formula and data: fit the transform states and find the levels."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.data.categorical import Categorical
from hatmatrix.data.opening import open_source
from hatmatrix.data.readers import Role
from hatmatrix.data.source import Chunk, ChunkingOptions, Source
from hatmatrix.engine.accumulators import MappedAccumulator
from hatmatrix.errors import DataError, FormulaError, OptionError, quote, suggest_name
from hatmatrix.formula.arguments import InvalidArgumentError
from hatmatrix.formula.constants import States
from hatmatrix.formula.design import Design
from hatmatrix.formula.expressions import CALENDAR_FIELDS, Evaluator, get_arguments, iter_row_inputs
from hatmatrix.formula.factors import (
    make_level_notes,
)
from hatmatrix.formula.inputs import Inputs, list_imputed_columns
from hatmatrix.formula.level_builder import build_levels
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.formula.smooths import reject_smooths
from hatmatrix.formula.splines import State
from hatmatrix.formula.statistics import ColumnStatistics, CountedValues
from hatmatrix.formula.syntax import Node
from hatmatrix.formula.terms import (
    Formula,
    expand_formula,
    inspect_formula,
    reject_ambiguous_expressions,
)
from hatmatrix.formula.transforms import TRANSFORMS
lazy from hatmatrix.data.time_values import parse_text_dates
lazy from hatmatrix.formula.imputation import (
    add_missing_indicators,
    describe_imputation,
    fit_imputation,
)
lazy from hatmatrix.formula.lagged_source import (
    attach_shifts,
    describe_lag_period,
    get_source_roles,
)

# Sampling weights apply to these. Knots and quantiles follow the sample, where the information is.
_MOMENT_TRANSFORMS = ("mean", "center", "scale", "standardize", "sd", "var")


def build_model_frame(
    text: str,
    data: Any,
    weights: str | None = None,
    counts: str | None = None,
    auxiliary_columns: Mapping[str, Role] = {},
    *,
    allows_smooths: bool = False,
    allows_absorbed: bool = False,
    time: str | None = None,
    panel: str | None = None,
    missing: str = "drop",
    has_sampling_weights: bool = False,
    make_frame: Callable[..., ModelFrame] = ModelFrame,
    attach_lags: Callable[..., Any] | None = None,
) -> ModelFrame:
    """Return the model frame. A row is also dropped if it lacks one of `auxiliary_columns`.

    Lags follow `time` within `panel`, which are auxiliary columns too. `attach_lags` replaces
    `attach_shifts`.
    """
    if not isinstance(text, str):
        raise FormulaError(
            f"the formula is of type {type(text).__name__}. Pass text such as 'y ~ x' first, and "
            "then the data."
        )
    for option, name in (("weights", weights), ("counts", counts)):
        if name is not None and not isinstance(name, str):
            raise OptionError(
                f"{option} must be the name of a column, so that they stay aligned with the rows. "
                "Add them to the data and pass that name."
            )
    weight_columns = [name for name in (weights, counts) if name is not None]
    if panel is not None:
        auxiliary_columns = {panel: "label", **auxiliary_columns}
    if time is not None:
        auxiliary_columns = {**auxiliary_columns, time: "any"}
    mentioned, has_dot = inspect_formula(text)
    source = open_source(data, [*mentioned, *weight_columns, *auxiliary_columns])
    formula = expand_formula(
        text,
        tuple(n for n in source.get_variable_names() if n not in weight_columns) if has_dot else (),
        "pi" in mentioned and "pi" not in source.names,
    )
    reject_ambiguous_expressions(formula)
    if not allows_smooths:
        reject_smooths(formula.smooths)
    if formula.absorbed and not allows_absorbed:
        raise FormulaError(
            f"the formula absorbs {quote(formula.absorbed[0].label)} after '|', which only ols() "
            "supports. Use ols(), or write it as a factor, as in 'y ~ x + C(firm)'."
        )
    requirements = _get_requirements(formula)
    absorbed_columns = (name for node in formula.absorbed_nodes for name in iter_row_inputs(node))
    auxiliary_columns = {**dict.fromkeys(absorbed_columns, "any"), **auxiliary_columns}
    roles: dict[str, Role] = {
        **auxiliary_columns,
        **requirements.roles,
        **dict.fromkeys(weight_columns, "number"),
    }
    source.require_columns(
        get_source_roles(source, formula.shifts, roles) if formula.shifts else roles
    )
    for name in [*requirements.dates, *([] if time is None else [time])]:
        if name in source.columns and requirements.roles.get(name) != "label":
            source = parse_text_dates(source, name)
    history = None
    if formula.shifts:
        source, history = (attach_lags or attach_shifts)(source, formula.shifts, time, panel)
    for name in requirements.removed:
        if name not in source.names:
            raise DataError(
                f"there is no column {quote(name)} to remove. {suggest_name(name, source.names)}"
            )
    names = tuple(dict.fromkeys([*requirements.row_inputs, *weight_columns, *auxiliary_columns]))
    kinds = {name: source.columns[name].kind for name in requirements.row_inputs}
    imputed = []
    if missing == "impute":
        imputed = list_imputed_columns(formula, kinds, [*weight_columns, *auxiliary_columns])
    is_plain = requirements.only_names and all(kind == "number" for kind in kinds.values())
    is_plain &= not (imputed or formula.shifts)
    states = States(kinds, {} if is_plain else {n: source.columns[n].metadata for n in kinds})
    inputs = Inputs(source, names, weights, counts, tuple(auxiliary_columns), formula, states)
    for name in weight_columns:
        if source.columns[name].kind not in ("number", "boolean"):
            raise DataError(f"weights and counts must be numbers, and {quote(name)} is not.")
    if not source.size:
        raise inputs.make_no_rows_error()
    if has_sampling_weights:
        inputs = inputs.with_sampling_weights()

    if is_plain:
        return make_frame(inputs, _build_numeric_design(formula))
    with np.errstate(all="ignore"):
        if imputed:
            states.imputation = fit_imputation(inputs, imputed)
        design = _build_design(formula, requirements, inputs, kinds, states)
    notes = [
        note
        for variable in formula.variables
        if variable.kind == "name" and variable.text in design.levels
        for note in make_level_notes(variable.name, design.levels[variable.text])
    ]
    notes += describe_imputation(states.imputation) if imputed else []
    notes += describe_lag_period(history) if history else []
    return make_frame(inputs, replace(design, history=history) if history else design, notes)


def relearn_design(rows: ModelFrame, source: Source) -> ModelFrame:
    """Return the model on `source`, a subset of its rows, with states and levels learned there.

    The response keeps its states, so that residuals keep their units. So does a transform that
    the subset cannot support, such as ``scale(x)`` where x is constant.
    """
    design = rows.design
    states = States(design.kinds, design.states.metadata)
    states |= {
        (text := (node.unshifted or node).text): design.states[text]
        for node in design.formula.response.iter_nodes()
        if node.is_call_to(*TRANSFORMS)
    }
    inputs = replace(rows.inputs, source=source, states=states)
    imputed = list(design.states.imputation.values)
    if design.states or design.levels or imputed:
        formula = design.formula.remove_indicators()
        with np.errstate(all="ignore"):
            if imputed:
                states.imputation = fit_imputation(inputs, imputed)
            relearned = _build_design(
                formula, _get_requirements(formula), inputs, design.kinds, states, design
            )
        design = replace(relearned, history=design.history)
    return ModelFrame(inputs, design)


class _Requirements(NamedTuple):
    roles: Mapping[str, Role]
    row_inputs: tuple[str, ...]
    removed: tuple[str, ...]
    transforms: tuple[Node, ...]  # inner ones first
    only_names: bool
    dates: tuple[str, ...]  # the columns of calendar terms


@lru_cache(maxsize=256)
def _get_requirements(formula: Formula) -> _Requirements:
    used = [formula.response, *formula.variables, *formula.offsets, *formula.absorbed_nodes]
    keys = [key for factor in formula.absorbed for key in factor.keys]
    roles: dict[str, Role] = {}
    for k, node in enumerate(used):
        for name, role in _iter_roles(node, "any" if k else "number"):
            if roles.get(name) in (None, "any") or role == "number":
                roles[name] = role
    roles |= {key.name: "label" for key in keys if key.kind == "name" and roles[key.name] == "any"}
    inner = [inner for node in used for inner in node.iter_nodes()]
    calendar_arguments = [
        get_arguments(n)["x"] for n in inner if n.is_call_to("fourier", *CALENDAR_FIELDS)
    ]
    return _Requirements(
        roles,
        tuple({name: None for node in used for name in iter_row_inputs(node)}),
        tuple(
            n
            for n in formula.mentioned
            if n not in {(node.unshifted or node).value for node in inner if node.kind == "name"}
        ),
        tuple({node.unshifted or node: None for node in inner if node.is_call_to(*TRANSFORMS)}),
        all(node.kind == "name" for node in used),
        tuple({(x.unshifted or x).name: None for x in calendar_arguments if x.kind == "name"}),
    )


def get_column_roles(formula: Formula) -> Mapping[str, Role]:
    """Return the role of each column in `formula`."""
    return _get_requirements(formula).roles


def _iter_roles(node: Node, role: Role) -> Iterator[tuple[str, Role]]:
    """Yield each column in an expression with its role."""
    if node.kind == "name":
        yield node.name, role
    elif node.unshifted:
        yield from _iter_roles(node.unshifted, role)
        yield from _iter_roles(get_arguments(node)["x"], "number")
    elif node.is_call_to("is.na"):
        yield from _iter_roles(get_arguments(node)["x"], "any")
    elif node.is_call_to("C", "I"):
        yield from _iter_roles(get_arguments(node)["x"], "label" if node.name == "C" else role)
        # A reference level may be a statistic, as in C(year, ref = max(year)).
        for option in (value for key, value in get_arguments(node).items() if key != "x"):
            for inner in option.iter_nodes():
                yield from _iter_roles(inner, "number") if inner.is_call_to(*TRANSFORMS) else ()
    elif node.kind == "chain" and node.operators[0] in ("==", "!=", "%in%"):
        textual = any(inner.kind == "text" for inner in node.iter_nodes())
        for child in node.children:
            yield from _iter_roles(child, "label" if textual else "any")
    else:
        children = get_arguments(node).items() if node.kind == "call" else enumerate(node.children)
        for parameter, child in children:
            if not (parameter in ("raw", "intercept", "center", "scale") and child.kind == "name"):
                yield from _iter_roles(child, "number")


@lru_cache(maxsize=256)
def _build_numeric_design(formula: Formula) -> Design:
    """A design of untransformed numeric columns has no state, so repeated fits share it."""
    return Design(
        formula,
        dict.fromkeys(_get_requirements(formula).row_inputs, "number"),
        States(),
        {},
        {},
        {},
    )


def _build_design(
    formula: Formula,
    requirements: _Requirements,
    inputs: Inputs,
    kinds: Mapping[str, Any],
    states: States,
    fallback: Design | None = None,
) -> Design:
    source = inputs.source
    head: Mapping[str, Any] = source.head(list(requirements.roles), 1).columns
    first_row = Evaluator(head, states)
    for node in requirements.transforms:
        try:
            if node.text not in states:
                states[node.text] = _fit_transform_state(node, inputs, states, first_row)
        except DataError, FormulaError:
            if fallback is None:
                raise
            states[node.text] = fallback.states[node.text]

    for node in (formula.response, *formula.offsets):
        if np.ndim(first_row.evaluate_numeric(node)) != 1:
            raise FormulaError(f"{quote(node.text)} must be one column, with a value for each row.")
    factors, widths = [], {}
    for variable in formula.variables:
        value = first_row.evaluate(variable)
        if isinstance(value, Categorical):
            factors.append(variable)
        elif not isinstance(value, np.ndarray) or not value.ndim:
            raise FormulaError(f"{quote(variable.text)} is the same in every row. Remove it.")
        elif value.ndim == 2:
            widths[variable.text] = len(value)

    levels = build_levels(factors, inputs, first_row, fallback) if factors else {}
    if states.imputation.incomplete:
        formula = add_missing_indicators(formula, states.imputation.incomplete, levels)
    matrix_widths = {name: head[name].shape[1] for name, kind in kinds.items() if kind == "matrix"}
    return Design(formula, kinds, states, levels, widths, matrix_widths)


def _fit_transform_state(node: Node, inputs: Inputs, states: States, first_row: Evaluator) -> State:
    bound = dict(get_arguments(node))
    argument = bound.pop("x")
    if np.ndim(first_row.evaluate_numeric(argument)) != 1:
        raise FormulaError(f"in {quote(node.text)}, the first argument must be one column.")
    is_weighted = inputs.has_sampling_weights and node.name in _MOMENT_TRANSFORMS
    weights = inputs.weights if is_weighted else None
    names = [*iter_row_inputs(argument), *filter(None, (inputs.counts, weights))]
    select_values = partial(_select_finite_values, argument, inputs, states, weights)
    sample = ColumnStatistics(
        lambda factory: inputs.source.fold(
            names, partial(MappedAccumulator, select_values, factory), ChunkingOptions()
        )
    )
    if not sample.moments.size:
        raise DataError(f"{quote(argument.label)} has no value that {quote(node.text)} could use.")
    options = {name: first_row.evaluate_constant(option) for name, option in bound.items()}
    try:
        return TRANSFORMS[node.name].fit(sample, **options)
    except InvalidArgumentError as error:
        raise FormulaError(f"in {quote(node.text)}, {error}.") from None


def _select_finite_values(
    argument: Node, inputs: Inputs, states: States, weight_column: str | None, chunk: Chunk
) -> CountedValues | None:
    numbers = Evaluator(chunk.columns, states).evaluate_numeric(argument)
    values = CountedValues(numbers, inputs.get_weight_column(chunk, inputs.counts))
    is_finite = np.isfinite(numbers)
    if values.counts is not None:
        is_finite &= (values.counts >= 1) & (values.counts < np.inf)
    if (weights := inputs.get_weight_column(chunk, weight_column)) is not None:
        is_finite &= (weights > 0) & (weights < np.inf)
        values = CountedValues(
            numbers, weights if values.counts is None else weights * values.counts
        )
    return values if is_finite.all() else values.select_rows(is_finite) if is_finite.any() else None
