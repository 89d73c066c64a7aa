"""What every fitted smoother is: a rule that predicts by weighting the observed responses.

Intervals, flags, explanations and saving are written once, against this class.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np

from hatmatrix.data.readers import Role
from hatmatrix.engine.accumulators import AccumulatorFactory, ListAccumulator, ReduceAccumulator
from hatmatrix.engine.block import Block, ColumnTransform
from hatmatrix.engine.design_block import DesignBlock, iter_batch_indices
from hatmatrix.engine.hc_weights import UNIT_LEVERAGE_THRESHOLD
from hatmatrix.engine.layout import Layout
from hatmatrix.errors import NeedsRowsError
from hatmatrix.formula.design import Design
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.model.training import TrainingData
from hatmatrix.records import Record

type BlockFunction = Callable[[Block], np.ndarray]
RESPONSE_BATCH_ROWS = 1_000
"""How many training rows to take at once when each has thousands of responses."""
type RowFunction = Callable[[DesignBlock], np.ndarray]


class RowDiagnostics(NamedTuple):
    """For each training row of a block, in the units of the response. With counts, of one copy."""

    residual: np.ndarray
    leverage: np.ndarray
    held_out_residual: np.ndarray  # NaN if the row cannot be predicted without itself

    @classmethod
    def from_loo_formula(cls, residual: np.ndarray, leverage: np.ndarray) -> Self:
        """For a fit whose leave-one-out residual is e / (1 - h)."""
        one_minus_leverage = 1 - leverage
        if (is_unit_leverage := leverage >= UNIT_LEVERAGE_THRESHOLD).any():
            one_minus_leverage[is_unit_leverage], leverage = (
                np.nan,
                np.where(is_unit_leverage, 1.0, leverage),
            )
        return cls(residual, leverage, residual / one_minus_leverage)


class Operator(ABC):
    """A fitted smoother.

    New rows come from `encode_rows` and training rows from `scan_blocks`. Both are transformed
    by `view`, with columns in the order of `layout`. Any offset is subtracted from responses.
    """

    kind: ClassVar[str]
    """Its name in a model file."""
    needs_rows: ClassVar[bool] = False
    """Whether it cannot predict without its training rows."""

    classes_by_kind: ClassVar[dict[str, type[Operator]]] = {}

    method = "Least squares"
    """The smoother and its settings, as the first words of the summary."""
    cv_method = "leave-one-out RMSE"
    """How the out-of-sample RMSE is estimated, for the summary."""
    notes: tuple[str, ...] = ()
    accepts_unseen = False
    """Whether an unseen absorbed level is predicted by the average effect, and not masked."""
    tuning_df = 0.0
    """The degrees of freedom that tuning has spent, which the held-out residuals do not show."""
    settings: Any = None
    """The `Smoother` with whatever was tuned filled in. None for plain least squares."""
    mean_interval_refusal: str | None = None
    """Why ``interval="mean"`` would not reach its nominal coverage, if it would not."""

    is_step_function = False
    """Whether predictions are piecewise constant, so that a slope must be a finite difference."""
    effect_interval_refusal: str | None = (
        "the smoothing bias of this fit cannot be estimated well enough for a 95% interval to "
        "cover 90% of the time. Least squares, Ridge and Spline give intervals"
    )
    """Why an average of predictions gets no interval, unless the fit has a covariance estimator."""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            Operator.classes_by_kind[cls.kind] = cls

    def __init__(
        self,
        design: Design,
        layout: Layout,
        rows: ModelFrame | None,
        view: ColumnTransform | None = None,
    ) -> None:
        self.design = design
        self.layout = layout
        self.view = view
        self._training = None if rows is None else TrainingData(rows, view)

    @property
    def has_rows(self) -> bool:
        return self._training is not None

    @property
    def training(self) -> TrainingData:
        if self._training is None:
            raise NeedsRowsError(
                "this needs the training rows, and the model file does not hold them. Fit again, "
                "and save with include_data=True (--include-data)."
            )
        return self._training

    def scan_blocks(self, factory: AccumulatorFactory, extras: Mapping[str, Role] = {}) -> Any:
        """Run an accumulator over the training blocks."""
        return self.training.scan_blocks(factory, extras)

    def encode_rows(
        self, layout: Layout, arrays: Sequence[Any], size: int, columns: Mapping[str, Any] = {}
    ) -> tuple[DesignBlock, np.ndarray | None]:
        """Return new rows from a design's arrays, and from `columns` for any absorbed factors.

        Also return a mask of the rows that can be predicted, or None if all can.
        """
        shift = None if self.view is None else self.view.shift
        matrix, _, finite = layout.assemble_block(size, arrays, shift)
        usable = None if finite else matrix.find_finite_rows()
        if self.view is None or shift is not None:
            return matrix, usable
        if usable is not None:
            # One infinite entry would spoil the scales that a view finds for a whole column.
            matrix.dense[:, ~usable] = 0.0
            matrix.values[~np.isfinite(matrix.values)] = 0.0
        if (is_estimable := self.is_estimable(matrix)) is not None:
            usable = is_estimable if usable is None else usable & is_estimable
        return self.view.apply(matrix), usable

    def iter_unseen_levels(
        self, columns: Mapping[str, Any], size: int
    ) -> Iterator[tuple[str, list[str], np.ndarray]]:
        """Yield an absorbed factor's label, with the levels and indices of rows that it lacks."""
        return iter(())

    def compute_level_variance(self, new: DesignBlock) -> np.ndarray:
        """Return the variance between the absorbed effects whose average each row takes."""
        return np.zeros(new.size)

    def make_added_variance(self) -> RowFunction | None:
        """Return the part of a prediction's variance that `compute_unscaled_variance` omits."""
        return None

    def get_coefficients(self) -> np.ndarray | None:
        """Return one for each column of the design, if the prediction is linear in those."""
        return None

    def list_terms(self) -> list[str]:
        """Return "Intercept" and the terms that the prediction sums, or [] if it is no such sum."""
        return [] if self.get_coefficients() is None else ["Intercept", *self.design.term_columns]

    def compute_term_values(self, raw: DesignBlock) -> np.ndarray:
        """Return each of `list_terms`, shape (terms, m), for rows that `view` has not changed."""
        coefficients = np.nan_to_num(cast(np.ndarray, self.get_coefficients()))[self.layout.order]
        term_count = 1 + len(self.design.term_columns)
        return raw.multiply_by_group(coefficients, self._list_column_terms(), term_count)

    def _list_column_terms(self) -> np.ndarray:
        """Return the index in `list_terms` of each column of a raw block."""
        widths = [int(self.layout.intercept), *map(len, self.design.term_columns.values())]
        return np.repeat(np.arange(len(widths)), widths)[self.layout.order]

    def is_estimable(self, raw: DesignBlock) -> np.ndarray | None:
        """Return a mask of the rows whose prediction is estimable, or None if all are."""
        return None

    @abstractmethod
    def predict(self, new: DesignBlock) -> np.ndarray:
        """Return the predictions."""

    @abstractmethod
    def make_weight_function(self, new: DesignBlock) -> BlockFunction:
        """Return the function from a training block to its weights: shape (new rows, its rows).

        With counts, a row's weight is that of all its copies.
        """

    @abstractmethod
    def compute_row_diagnostics(self, block: Block) -> RowDiagnostics:
        """Return the residuals, leverages and held-out residuals of a training block."""

    @abstractmethod
    def to_record(self) -> dict[str, Any]:
        """Return the arrays and JSON values from which `from_record` rebuilds it."""

    @classmethod
    @abstractmethod
    def from_record(
        cls, record: Record, design: Design, layout: Layout, rows: ModelFrame | None
    ) -> Self:
        """Rebuild it from an untrusted record, with the training rows if they were saved."""

    def compute_leverages(self, block: Block) -> np.ndarray:
        """Return the leverages. Override it where they cost less than the full diagnostics."""
        return self.compute_row_diagnostics(block).leverage

    def make_exact_diagnostics_function(self) -> Callable[[Block], RowDiagnostics]:
        """Return `compute_row_diagnostics`. Override it if that approximates costly leverages."""
        return self.compute_row_diagnostics

    @property
    def leverage_model(self) -> Operator | None:
        """This operator, if its unscaled variance is a least-squares leverage."""
        return None

    def compute_calibration_data(self, block: Block, n: int) -> tuple[Any, ...]:
        """Return fitted values and residuals like a new row's, and any leverage that scaled them.

        An in-sample fit reveals the row's error in proportion to its leverage. So does a
        leave-one-out fit among tied rows, so low-leverage rows of a linear smoother use the former.
        """
        residual, leverage, held_out = self.compute_row_diagnostics(block)
        is_linear = np.abs(held_out * (1 - leverage) - residual) <= 1e-6 * np.abs(residual)
        is_in_sample = is_linear & (leverage < max(20 / n, 0.01))
        return block.response - np.where(is_in_sample, residual, held_out), held_out, None

    def compute_unscaled_variance(self, new: DesignBlock) -> np.ndarray:
        """Return the variance of each prediction when a row of weight 1 has error variance 1."""
        total = np.empty(new.size)
        for rows in iter_batch_indices(new.size, self.layout.block_rows, 1 << 22):
            squares = partial(_sum_squared_weights, self.make_weight_function(new.take(rows)))
            (total[rows],) = self.scan_blocks(partial(ReduceAccumulator, squares))
        return total

    def estimate_mean_squared_error(self, new: DesignBlock, error_variance: Any) -> np.ndarray:
        """Return the variance plus the squared bias of each prediction as an estimate of the mean.

        `error_variance` is that of a row of weight 1 at each new row.
        """
        return self.compute_unscaled_variance(new) * error_variance

    def sum_rows(self, new: DesignBlock, coefficients: np.ndarray) -> np.ndarray:
        """Summarize k linear combinations of predictions, with `coefficients` of shape (k, m).

        The result has shape (k, q), and adds over blocks. This default holds the weights in full.
        """
        sums = np.zeros((len(coefficients), self.training.source.size))
        for rows in iter_batch_indices(
            new.size, min(self.layout.block_rows, sums.shape[1]), 1 << 22
        ):
            function = self.make_weight_function(new.take(rows))
            product = partial(_combine_weights, function, coefficients[:, rows])
            for indices, weights in self.scan_blocks(partial(ListAccumulator, product)):
                sums[:, indices] += weights
        return sums

    def to_row_sums(self, gradients: np.ndarray) -> np.ndarray:
        """Return `sum_rows` for combinations of the coefficients, in the order of `layout`."""
        view: Any = self.view
        return np.array([view.convert_cross_products((raw, 0 * raw)) for raw in gradients])

    def make_sum_weight_function(self, sums: np.ndarray) -> BlockFunction:
        """As `make_weight_function`, for the combinations that `sum_rows` has summarized."""
        return partial(_select_weights, sums)

    def make_debiased_weight_function(self, sums: np.ndarray) -> BlockFunction:
        """The same with less smoothing bias: applied to the residuals, they estimate that bias."""
        return self.make_sum_weight_function(sums)

    def fit_responses(self, responses: BlockFunction) -> RowFunction:
        """Fit other responses, shape (block rows, B), and return what predicts them: (m, B)."""

        def predict(new: DesignBlock) -> np.ndarray:
            batches = []
            for rows in iter_batch_indices(new.size, RESPONSE_BATCH_ROWS, 1 << 22):
                product = partial(
                    _sum_weighted_responses, self.make_weight_function(new.take(rows)), responses
                )
                batches += self.scan_blocks(partial(ReduceAccumulator, product))
            return np.concatenate(batches)

        return predict


def _combine_weights(function: BlockFunction, coefficients: np.ndarray, block: Block) -> Any:
    return block.row_indices, coefficients @ function(block)


def _select_weights(sums: np.ndarray, block: Block) -> np.ndarray:
    return sums[:, block.row_indices]


def _sum_squared_weights(weight_function: BlockFunction, block: Block) -> tuple[np.ndarray]:
    squares, weights = weight_function(block) ** 2, block.total_weights
    return (squares.sum(axis=1) if weights is None else squares @ (1 / weights),)


def _sum_weighted_responses(
    weight_function: BlockFunction, responses: BlockFunction, block: Block
) -> tuple[Any]:
    return (
        sum(
            weight_function(batch) @ responses(batch)
            for batch in block.iter_batches(RESPONSE_BATCH_ROWS)
        ),
    )
