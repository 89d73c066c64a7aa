"""Locate non-finite term values and invalid weights, for error messages."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from hatmatrix.data.categorical import Categorical
from hatmatrix.data.source import Chunk, ChunkingOptions
from hatmatrix.engine.accumulators import ListAccumulator
from hatmatrix.errors import DataError, format_count, quote
from hatmatrix.formula.design import Design
from hatmatrix.formula.expressions import Evaluator, iter_row_inputs
from hatmatrix.formula.inputs import Inputs
from hatmatrix.formula.syntax import Node


class InvalidRowsError(Exception):
    """A chunk has invalid values. The caller of the pass raises `make_invalid_rows_error`."""


class _Rule(NamedTuple):
    subject: str
    problem: str
    advice: str
    columns: tuple[str, ...]


def make_invalid_rows_error(inputs: Inputs, design: Design, chunking: ChunkingOptions) -> DataError:
    """Return an error that names the first invalid term, the row count and the first row."""
    source = inputs.source
    batches = source.fold(
        inputs.names, partial(ListAccumulator, partial(_find_violations, inputs, design)), chunking
    )
    violations = [violation for in_chunk in batches for violation in in_chunk]
    if not violations:
        return DataError(
            "a product or difference of columns is too large to compute with, or the data "
            "changed while they were being read. Rescale the columns, and fit again."
        )
    rule, _, row, example = violations[0]
    count = sum(rows for other, rows, _, _ in violations if other.subject == rule.subject)
    return DataError(
        f"{quote(rule.subject)} is {rule.problem} in {format_count(count, 'row')}, first at "
        f"{source.describe_row_location(row)}{example}. {rule.advice}"
    )


def _find_violations(
    inputs: Inputs, design: Design, chunk: Chunk
) -> list[tuple[_Rule, int, int, str]]:
    """Return each violated rule, its row count, its first row and that row's values."""
    violations = []
    for rule, is_invalid in _iter_checks(inputs, design, chunk):
        if is_invalid.any():
            first = int(is_invalid.argmax())
            shown = [
                f"{quote(name)} is {values[first]:g}"
                for name in dict.fromkeys(rule.columns)
                if isinstance(values := chunk.columns[name], np.ndarray) and values.ndim == 1
            ]
            example = f", where {' and '.join(shown[:3])}" if shown else ""
            violations.append((rule, int(is_invalid.sum()), chunk.start + first, example))
    return violations


def _iter_checks(
    inputs: Inputs, design: Design, chunk: Chunk
) -> Iterator[tuple[_Rule, np.ndarray]]:
    for name, problem, advice in (
        (inputs.weights, "negative or infinite", "Weights must be zero or more."),
        (
            inputs.counts,
            "not a count",
            "Counts must be non-negative integers; for relative precisions use weights "
            "(--weights).",
        ),
    ):
        weights = inputs.get_weight_column(chunk, name)
        if name is not None and weights is not None:
            yield _Rule(name, problem, advice, (name,)), inputs.find_invalid_weights(name, weights)
    formula = design.formula
    evaluator, usable = Evaluator(chunk.columns, design.states), inputs.find_usable_rows(chunk)
    for node in (formula.response, *formula.variables, *formula.offsets):
        value = evaluator.evaluate(node)
        is_valid = value.codes >= 0 if isinstance(value, Categorical) else np.isfinite(value)
        problem = "infinite" if node.kind == "name" else "undefined or infinite"
        rule = _Rule(node.label, problem, _get_advice(node), tuple(iter_row_inputs(node)))
        yield rule, usable & ~np.atleast_2d(is_valid).all(axis=0)


def _get_advice(node: Node) -> str:
    if any(inner.is_call_to("log", "log2", "log10") for inner in node.iter_nodes()):
        return "A logarithm needs values above zero: remove those rows, or use log1p() or sqrt()."
    return "Correct or remove those rows, or mark the values as missing."
