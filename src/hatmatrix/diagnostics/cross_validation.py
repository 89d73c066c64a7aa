"""Held-out residuals of a model that is fitted again in each fold, and their paired comparison."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
lazy from scipy.special import stdtrit

from hatmatrix.data.categorical import Categorical
from hatmatrix.data.columns import Values
from hatmatrix.data.in_memory import InMemorySource, gather_columns
from hatmatrix.data.integers import get_exact_values
from hatmatrix.data.source import Chunk
from hatmatrix.data.time_values import to_time_values
from hatmatrix.engine.sampling import hash_to_uniform
from hatmatrix.errors import DataError, format_count, quote
from hatmatrix.formula.design import Design
from hatmatrix.formula.design_builder import relearn_design
from hatmatrix.formula.expressions import Evaluator, iter_row_inputs
from hatmatrix.formula.inputs import Inputs, take_rows
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.model import folds
from hatmatrix.model.operator import Operator

_MIN_ROWS, _MIN_GROUPS = 4, 3
# Residuals are serially correlated, so standard errors treat this many time blocks as clusters.
_TIME_BLOCKS = 15
_SUBSTITUTE_LEVELS = 12


def sample_rows(
    frame: ModelFrame,
    rate: float,
    extra_names: Sequence[str] = (),
    *,
    expand_counts: bool = False,
    mask: np.ndarray | None = None,
) -> InMemorySource:
    """Return a random fraction `rate` of the usable rows, optionally with one row for each copy.

    `mask` restricts the rows of the source.
    """
    inputs, source = frame.inputs, frame.inputs.source
    mentioned = (name for name in frame.design.formula.mentioned if name in source.columns)
    names = list(dict.fromkeys([*inputs.names, *mentioned, *extra_names]))
    select = partial(_sample_chunk, inputs, min(rate, 1.0), expand_counts, mask)
    return InMemorySource.from_values(gather_columns(source, names, select), source.columns)


def _sample_chunk(
    inputs: Inputs, rate: float, expand: bool, mask: np.ndarray | None, chunk: Chunk
) -> Mapping[str, Values]:
    uniform = hash_to_uniform(np.arange(chunk.start, chunk.start + chunk.size))
    counts = inputs.get_weight_column(chunk, inputs.counts if expand else None)
    if counts is None:
        indices = np.flatnonzero(uniform < rate)
    else:
        copies = np.ceil(rate * np.nan_to_num(counts) - uniform).astype(np.intp)
        indices = np.repeat(np.arange(chunk.size), copies)
    if mask is not None:
        indices = indices[mask[chunk.start + indices]]
    chunk = Chunk(0, len(indices), take_rows(chunk.columns, indices))
    return take_rows(chunk.columns, np.flatnonzero(inputs.find_usable_rows(chunk)))


def is_factor(design: Design, name: str | None) -> bool:
    """Return whether the column `name` has fixed effects, so that a new value is unpredictable."""
    return any(variable.levels and variable.label == name for variable in design.predictors)


class FoldPlan(NamedTuple):
    """Splits, and a group code for each row. Rows of one group are not independent."""

    splits: list[folds.Split]
    groups: np.ndarray
    description: str

    @property
    def test_rows(self) -> np.ndarray:
        return np.concatenate([split.test for split in self.splits])


def plan_folds(
    sample: InMemorySource, cluster: str | None, time: str | None, seed: int = 0
) -> FoldPlan:
    """Hold out clusters, or the later two thirds of the times, or else rows at random."""
    # With many rows, training on two thirds is nearly as accurate as on four fifths, and faster.
    fold_count = 5 if sample.size <= 1_500 else 3
    if time is not None:
        ranks = _rank_values(sample.values[time], "time", time)
        first_rank = -(-(int(ranks.max()) + 1) // 3)
        assigned = folds.assign_time_folds(ranks, fold_count, first_rank)
        splits = folds.make_splits(assigned, forward=True)
        description = (
            f"later rows predicted from earlier ones, by {quote(time)}, in {len(splits)} steps; "
            f"the first {format_count(len(splits[0].train), 'row')} are only fitted"
        )
        blocks = folds.assign_time_folds(ranks, _TIME_BLOCKS, first_rank)
        return FoldPlan(splits, blocks, description)
    if cluster is not None:
        groups = _rank_values(sample.values[cluster], "cluster", cluster)
        unit = f"{groups.max() + 1:,} clusters of {quote(cluster)}"
    elif sample.size >= _MIN_ROWS:
        groups, unit = np.arange(sample.size), "rows"
    else:
        raise DataError(
            f"cross-validation needs at least {_MIN_ROWS} usable rows, got {sample.size}."
        )
    splits = folds.make_splits(folds.assign_cluster_folds(groups, fold_count, seed))
    return FoldPlan(splits, groups, f"{unit} held out at random, in {len(splits)} folds")


def _rank_values(values: Values, parameter: str, name: str) -> np.ndarray:
    argument = f"{parameter}={quote(name)}"
    if isinstance(values, Categorical):
        values = to_time_values(values, name) if parameter == "time" else values.codes
    values = get_exact_values(values)
    if values.ndim > 1:
        raise DataError(f"{argument} must be one column, got {values.shape[1]}.")
    distinct, ranks = np.unique(values, return_inverse=True)
    if len(distinct) < _MIN_GROUPS:
        raise DataError(
            f"{argument} has {format_count(len(distinct), 'distinct value')} in the rows used, and "
            f"cross-validation needs at least {_MIN_GROUPS}. Choose another column."
        )
    return ranks


class Fold(NamedTuple):
    """Training rows with a design learned from them alone, and the test rows.

    `queries` holds one or more copies of each test row, and `query_rows` the row of each copy.
    """

    training: ModelFrame
    queries: Mapping[str, Values]
    query_rows: np.ndarray
    response: np.ndarray

    @classmethod
    def from_split(cls, frame: ModelFrame, sample: InMemorySource, split: folds.Split) -> Self:
        training = relearn_design(frame, sample.take(split.train))
        design = training.design
        test = Evaluator(take_rows(sample.values, split.test), design.states)
        queries, query_rows = _substitute_unseen_levels(design, sample, split)
        return cls(training, queries, query_rows, test.evaluate_numeric(design.formula.response))

    def compute_residuals(self, operator: Operator) -> np.ndarray:
        rows = self.query_rows
        predictions = predict_unchecked(operator, self.queries, len(rows))
        return self.response - np.bincount(rows, predictions) / np.bincount(rows)


def predict_unchecked(operator: Operator, columns: Mapping[str, Values], size: int) -> np.ndarray:
    """Predict complete rows without flags. Aliased coefficients count as zero."""
    arrays, offset = operator.design.evaluate(columns)
    matrix, _ = operator.encode_rows(operator.layout.with_row_count(size), arrays, size, columns)
    return operator.predict(matrix) + (0.0 if offset is None else offset)


def _substitute_unseen_levels(
    design: Design, sample: InMemorySource, split: folds.Split
) -> tuple[dict[str, Values], np.ndarray]:
    """Copy each test row that has an unseen level, giving the copies evenly spaced training levels.

    Their mean prediction treats the level as an average one, for every smoother alike.
    """
    train, test = split
    variables = design.evaluate_variables(sample.values)
    factors = [variable for variable in design.formula.variables if variable.text in design.levels]
    codes = [variables[f.text].get_indices(design.level_indices[f.text]) for f in factors]
    has_unseen = np.any([np.zeros(len(test), bool), *(code[test] < 0 for code in codes)], axis=0)
    copies = np.where(has_unseen, _SUBSTITUTE_LEVELS, 1)
    rows = np.repeat(np.arange(len(test)), copies)
    quantiles = (np.arange(len(rows)) - (copies.cumsum() - copies)[rows] + 0.5) / _SUBSTITUTE_LEVELS
    indices = dict.fromkeys(sample.values, test[rows])
    for factor, code in zip(factors, codes, strict=True):
        donors = train[np.argsort(code[train], kind="stable")][(quantiles * len(train)).astype(int)]
        for name in iter_row_inputs(factor):
            indices[name] = np.where(code[test][rows] < 0, donors, indices[name])
    return {name: sample.values[name].take(index, 0) for name, index in indices.items()}, rows


class PairedScores[Key: Hashable]:
    """The weighted squared residuals of several models on the same rows, summed by group."""

    def __init__(self, weights: np.ndarray, groups: np.ndarray, tolerance: float = 0.0) -> None:
        self._groups = np.unique(groups, return_inverse=True)[1]
        self._weights = weights / weights.sum()
        self._group_weights = np.bincount(self._groups, self._weights)
        self.group_count = len(self._group_weights)
        self._squares: dict[Key, np.ndarray] = {}
        # A smaller RMSE, or difference between two, is rounding error.
        self.tolerance = tolerance
        self.rmse: dict[Key, float] = {}

    def add_model(self, key: Key, residuals: np.ndarray) -> None:
        self._squares[key] = np.bincount(self._groups, self._weights * residuals**2)
        self.rmse[key] = math.sqrt(self._squares[key].sum())

    def compute_se(self, first: Key, second: Key, *, log: bool = False) -> float:
        """Return the delta-method standard error of the difference in RMSE, or in log RMSE."""
        a, b = (self._squares[k] / (2 * self.rmse[k] ** (1 + log) or 1.0) for k in (first, second))
        deviations = a - b - self._group_weights * (a - b).sum()
        return math.sqrt(deviations @ deviations * len(a) / (len(a) - 1))

    def is_better(self, first: Key, second: Key, min_fraction: float, confidence: float) -> bool:
        """Test one-sidedly that `first` has the lower RMSE, by more than `min_fraction` of it."""
        lower, higher = self.rmse[first], self.rmse[second]
        if not higher - lower > max(min_fraction * higher, self.tolerance):
            return False
        # On the linear scale, a few extreme residuals would inflate the SE as much as the RMSE.
        log_ratio = math.log(higher / max(lower, 1e-9 * higher))
        critical_value = stdtrit(self.group_count - 1, confidence)
        return bool(log_ratio > critical_value * self.compute_se(first, second, log=True))
