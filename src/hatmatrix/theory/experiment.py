"""A fixed-design simulation: regressors, a known mean, and random responses."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.data.in_memory import InMemorySource
from hatmatrix.data.opening import open_source
from hatmatrix.engine.block import Block, concatenate_blocks
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.errors import DataError, FormulaError, LimitError, OptionError, format_count, quote
from hatmatrix.formula.design_builder import build_model_frame, get_column_roles
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.formula.terms import expand_formula, inspect_formula
from hatmatrix.linear.least_squares import fit_least_squares
from hatmatrix.model.operator import Operator
from hatmatrix.prediction.new_rows import NewRows
from hatmatrix.smoothers.constant import Constant
from hatmatrix.theory.columns import ColumnArrays
from hatmatrix.theory.prior import expand_to_coefficients
from hatmatrix.theory.validation import as_float_array, check_elements, get_labels

MAX_CELLS = 100_000_000


class Points(NamedTuple):
    """The usable rows of a table: their positions, design matrix, offset and true mean."""

    source: InMemorySource
    rows: np.ndarray
    design: np.ndarray
    offset: np.ndarray
    mean: np.ndarray  # minus the offset


class Experiment:
    """Fit on `training`, whose error standard deviations are `sd`, and evaluate on `new`.

    Attributes
    ----------
    coefficients : ndarray or None
        The true ones: as stated, or else those of the best linear fit to the truth, if unique.
    """

    def __init__(self, formula: str, data: Any, truth: Any, sigma: Any, new: Any) -> None:
        if not isinstance(formula, str):
            raise FormulaError("pass a formula such as 'y ~ x' first, and then the data.")
        mentioned, has_dot = inspect_formula(formula)
        opened = open_source(data, list(mentioned)[1:])
        self.pandas = opened.pandas_index is not None
        source = InMemorySource.from_source(opened)
        parsed = expand_formula(formula, tuple(source.names) if has_dot else ())
        if parsed.response.kind != "name":
            raise FormulaError(
                f"the response is simulated, so write a plain name in place of "
                f"{quote(parsed.response.text)}, and state the truth on that scale."
            )
        self._formula, self._response = formula, parsed.response.name
        roles = {k: role for k, role in get_column_roles(parsed).items() if k != self._response}
        source.require_columns(roles or dict.fromkeys(source.names[:1], "any"))
        rows = build_model_frame(formula, source.with_column(self._response, np.zeros(source.size)))
        self.names, self._constant_operator = rows.design.names, Constant().fit(rows)

        has_coefficients = isinstance(truth, Mapping) or bool(get_labels(truth))
        self.coefficients = (
            expand_to_coefficients(truth, "truth", rows.design, 0.0) if has_coefficients else None
        )
        self.training = self.new = self._evaluate_truth(source, truth)
        if new is not None:
            if not (has_coefficients or callable(truth) or isinstance(truth, str)):
                raise OptionError("with new rows, give truth as a function, coefficients or name.")
            self.new = self._evaluate_truth(
                InMemorySource.from_source(open_source(new, list(roles))), truth
            )
        self.sd = _evaluate_by_row(sigma, "sigma", source, self.training.rows)
        check_elements(self.sd >= 0, self.sd, "sigma", "A standard deviation is zero or more.")
        if not has_coefficients and self.names:
            projection = fit_least_squares(self.make_model_frame(self.training.mean))
            if projection.solution.rank == len(self.names):
                self.coefficients = projection.to_design_order(projection.solution.coefficients)

    def draw_response(self, generator: np.random.Generator) -> np.ndarray:
        """Return a response for each training row, minus any offset."""
        return self.training.mean + self.sd * generator.standard_normal(len(self.sd))

    def make_model_frame(self, response: np.ndarray) -> ModelFrame:
        """Return the training rows with this response."""
        source = self.training.source
        column = np.full(source.size, np.nan)
        column[self.training.rows] = response + self.training.offset
        return build_model_frame(self._formula, source.with_column(self._response, column))

    def encode_new_rows(self, operator: Operator) -> DesignBlock:
        """Return the new rows in the operator's working basis."""
        blocks = _collect_blocks(NewRows(operator, self.new.source))
        if (nonestimable_count := len(self.new.rows) - sum(block.size for block in blocks)) > 0:
            raise DataError(
                f"no estimable prediction for {format_count(nonestimable_count, 'new row')}. "
                "Remove the aliased terms, or those rows."
            )
        return concatenate_blocks(blocks).matrix

    def _evaluate_truth(self, source: InMemorySource, truth: Any) -> Points:
        new = NewRows(self._constant_operator, source)
        if new.source.size * len(self.names) > MAX_CELLS:
            raise LimitError(
                f"{source.size:,} rows of {len(self.names):,} columns pass the limit of "
                f"{MAX_CELLS:,} values held in memory. Pass a sample of the rows."
            )
        blocks = _collect_blocks(new)
        if not any(block.size for block in blocks):
            raise DataError("no row of new can be predicted. Pass some with every regressor.")
        block = concatenate_blocks(blocks)
        design = block.matrix.to_dense()[self._constant_operator.layout.order.argsort()].T
        offset = np.zeros(block.size) if block.offset is None else block.offset
        if self.coefficients is not None:
            return Points(source, block.row_indices, design, offset, design @ self.coefficients)
        mean = _evaluate_by_row(truth, "truth", source, block.row_indices) - offset
        return Points(source, block.row_indices, design, offset, mean)


def _collect_blocks(rows: NewRows) -> list[Block]:
    def to_block(new: Any) -> Block:
        responses = np.empty((0, new.matrix.size))
        return Block(new.matrix, responses, responses, new.rows, new.offset)

    return rows.map_blocks(to_block)


def _evaluate_by_row(
    value: Any, option: str, source: InMemorySource, used: np.ndarray
) -> np.ndarray:
    """Return a value for each row used, from a function, a column's name, an array or a number."""
    if isinstance(value, str):
        value = ColumnArrays(source)[value]
    values = as_float_array(
        value(ColumnArrays(source)) if callable(value) else value, option, 0, 1, finite=False
    )
    if values.ndim and len(values) != source.size:
        hint = " Coefficients go by name, as in {'x': 2}." if option == "truth" else ""
        raise OptionError(
            f"{option} has {format_count(len(values), 'value')}, and there are "
            f"{format_count(source.size, 'row')}. Give one for each row.{hint}"
        )
    values = np.broadcast_to(values, source.size)
    is_valid = np.ones(source.size, bool)
    is_valid[used] = np.isfinite(values[used])
    check_elements(is_valid, values, option, "Give a finite number for every row.")
    return values[used]
