"""Encode new rows with the design of a fit, and flag those that cannot be predicted."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.data.categorical import UNSEEN
from hatmatrix.data.columns import Values, find_missing
from hatmatrix.data.opening import open_source
from hatmatrix.data.source import Chunk, ChunkingOptions, Source
from hatmatrix.engine.accumulators import ListAccumulator
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.dispatch import declare_workload
from hatmatrix.errors import DataError, format_count, quote, warn
from hatmatrix.formula.design import Design, unwrap_factor
from hatmatrix.formula.inputs import find_conditional_inputs, take_rows
from hatmatrix.model.operator import Operator
from hatmatrix.prediction.coercion import (
    coerce_column,
    get_input_levels,
    get_input_roles,
    list_required_columns,
)
lazy from hatmatrix.data.transformed import TransformedSource
lazy from hatmatrix.prediction.lagged_rows import compute_new_shifts
lazy from hatmatrix.prediction.missing_patterns import infer_aliased_indicators

FLAGS = ("extrapolation", "missing", "unseen level", "not estimable", "imputed", "uncalibrated")
NO_FLAG = -1
EXTRAPOLATION, MISSING_INPUT, UNSEEN_LEVEL, NOT_ESTIMABLE, IMPUTED, UNCALIBRATED = range(6)
FORECAST_COLUMNS = ("\0horizon", "\0correction", "\0scale", "\0df", "\0is_uncalibrated")
"""What a source with rows later than the training data is given. No user's column is so named."""
_unseen: ContextVar[Counter | None] = ContextVar("unseen", default=None)


class NewBlock(NamedTuple):
    """A block of new rows. `flags` has an index into `FLAGS`, or `NO_FLAG`, for every row.

    `usable` selects the rows that can be predicted, and the later fields hold only those, except
    for `all_columns`.
    """

    start: int
    flags: np.ndarray
    usable: slice | np.ndarray
    columns: Mapping[str, Values]
    variables: Mapping[str, Any]
    matrix: DesignBlock
    offset: np.ndarray | None
    weights: np.ndarray | None
    all_columns: Mapping[str, Values] = {}

    @property
    def rows(self) -> np.ndarray:
        return np.arange(self.start, self.start + len(self.flags))[self.usable]


def open_new_source(design: Design, new: Any, extra_names: Sequence[str] = ()) -> Source:
    required = [*list_required_columns(design), *extra_names]
    return open_source(new, required, get_input_levels(design))


class NewRows:
    """The rows to predict. Columns are matched by name; `weights` names one more to read."""

    warns_of_unseen_levels = True

    def __init__(self, operator: Operator, new: Any, weights: str | None = None) -> None:
        self._operator, self._weights = operator, weights
        design = operator.design
        roles = get_input_roles(design)
        self.source = open_new_source(design, new, [weights] if weights else [])
        if design.history and (shifts := compute_new_shifts(design, self.source)).columns:
            self.source = TransformedSource(self.source, shifts)
        if weights is not None:
            if weights not in self.source.names:
                raise DataError(
                    f"the fit is weighted by {quote(weights)}, so a new row's error variance "
                    f"depends on its weight. Add that column to {self.source.label}."
                )
            roles = {**roles, weights: "number"}
        self.source.require_columns(roles)
        self._names = [*roles, *(name for name in FORECAST_COLUMNS if name in self.source.columns)]
        self.layout = operator.layout.with_row_count(self.source.size)

    def accept_unseen_effects(self) -> NewRows:
        """Return an encoder that gives an unseen absorbed level the average effect."""
        rows = copy(self)
        rows._operator = copy(self._operator)
        rows._operator.accepts_unseen = True
        return rows

    def map_blocks[T](self, function: Callable[[NewBlock], T]) -> list[T]:
        """Apply a function to every block, on threads, and warn once about all unseen levels."""
        if not self.source.size:
            return []
        factory = partial(ListAccumulator, partial(self._process_chunk, function))
        with declare_workload(self.layout.cell_count):
            results = self.source.fold(
                self._names, factory, ChunkingOptions(self.layout.block_rows)
            )
        if self.warns_of_unseen_levels and any(unseen for _, unseen in results):
            with collect_unseen_levels() as all_unseen:
                for _, unseen in results:
                    all_unseen.update(unseen)
        return [result for result, _ in results]

    def _process_chunk[T](
        self, function: Callable[[NewBlock], T], chunk: Chunk
    ) -> tuple[T, Counter]:
        design = self._operator.design
        columns = {
            name: coerce_column(design, self.source, name, values)
            for name, values in chunk.columns.items()
        }
        variables = design.evaluate_variables(columns)
        block, unseen = self.encode_block(chunk.start, chunk.size, columns, variables)
        return function(block), unseen

    def encode_block(
        self, start: int, size: int, columns: Mapping[str, Values], variables: Mapping[str, Any]
    ) -> tuple[NewBlock, Counter]:
        """Return the block of coerced `columns`, and the row count of each unseen level."""
        design, all_columns = self._operator.design, columns
        arrays, offset = design.evaluate(columns, variables)
        matrix, is_valid = self._operator.encode_rows(self.layout, arrays, size, columns)
        flags = np.full(size, NO_FLAG, np.int8)
        if design.formula.indicators and is_valid is not None and not is_valid.all():
            flags[~is_valid] = IMPUTED
            inferred = infer_aliased_indicators(
                self._operator, self.layout, arrays, variables, is_valid
            )
            arrays = design.evaluate(columns, variables := {**variables, **inferred})[0]
            matrix, is_valid = self._operator.encode_rows(self.layout, arrays, size, columns)
        weights = None if self._weights is None else self._read_weights(columns, start)
        for extra in (offset, weights):
            if extra is not None and not (is_finite := np.isfinite(extra)).all():
                is_valid = is_finite if is_valid is None else is_valid & is_finite

        unseen: Counter = Counter()
        usable: slice | np.ndarray = slice(None)
        if is_valid is not None and not is_valid.all():
            usable, unusable = np.flatnonzero(is_valid), np.flatnonzero(~is_valid)
            flags[unusable], unseen = _classify_unusable_rows(
                self._operator, take_rows(columns, unusable), len(unusable)
            )
            columns, matrix = take_rows(columns, usable), matrix.take(usable)
            variables = {text: value.take(usable, -1) for text, value in variables.items()}
            offset, weights = (None if v is None else v[usable] for v in (offset, weights))
        fields = (columns, variables, matrix, offset, weights, all_columns)
        return NewBlock(start, flags, usable, *fields), unseen

    def _read_weights(self, columns: Mapping[str, Any], start: int) -> np.ndarray:
        weights = columns[self._weights or ""].astype(np.float64)
        if (is_invalid := (weights < 0) | (weights == np.inf)).any():
            location = self.source.describe_row_location(start + int(is_invalid.argmax()))
            raise DataError(
                f"the weight {quote(self._weights)} is negative or infinite at {location}. Weights "
                "must be zero or more."
            )
        return weights


def _classify_unusable_rows(
    operator: Operator, columns: Mapping[str, Values], size: int
) -> tuple[np.ndarray, Counter]:
    flags = np.full(size, NOT_ESTIMABLE, np.int8)
    unseen: Counter = Counter()
    for label, levels, rows in operator.iter_unseen_levels(columns, size):
        flags[rows] = UNSEEN_LEVEL
        unseen.update({(label, level): n for level, n in Counter(levels).most_common(100)})
    design = operator.design
    variables = design.evaluate_variables(columns)
    for variable in design.formula.variables:
        if variable.text in design.levels:
            factor = variables[variable.text]
            is_unseen = factor.get_indices(design.level_indices[variable.text]) == UNSEEN
            flags[is_unseen] = UNSEEN_LEVEL
            codes, counts = np.unique(factor.codes[is_unseen], return_counts=True)
            for code, count in zip(codes[:100], counts.tolist(), strict=False):
                level = design.format_level(variable, factor.levels[code])
                unseen[unwrap_factor(variable).label, level] += count
    optional = find_conditional_inputs(design.formula)
    is_undefined = flags != UNSEEN_LEVEL
    for name, values in columns.items():
        if (
            name not in design.states.imputation.values
            and (missing := find_missing(values)) is not None
        ):
            missing = missing & is_undefined if name in optional else missing
            flags[missing] = MISSING_INPUT
    return flags, unseen


@contextmanager
def collect_unseen_levels() -> Iterator[Counter]:
    """Collect the unseen levels of all enclosed predictions, and warn once on exit."""
    if (outer := _unseen.get()) is not None:
        yield outer
        return
    unseen: Counter = Counter()
    token = _unseen.set(unseen)
    try:
        yield unseen
    finally:
        _unseen.reset(token)
    if unseen:
        _warn_unseen_levels(unseen)


def _warn_unseen_levels(unseen: Counter) -> None:
    descriptions = [
        f"{quote(level)} of {quote(factor)} ({format_count(count, 'row')})"
        for (factor, level), count in unseen.most_common(5)
    ]
    suffix = " and others" if len(unseen) > 5 else ""
    warn(
        f"no prediction for levels that the fit never saw: {', '.join(descriptions)}{suffix}. "
        "predict(unseen='average') (--unseen average) averages over the known levels."
    )
