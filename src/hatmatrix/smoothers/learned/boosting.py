"""Gradient-boosted trees. With the trees held fixed, the prediction is linear in the response."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import call
from typing import Any, Self

import numpy as np

from hatmatrix.engine.accumulators import ListAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock, iter_batch_indices
from hatmatrix.engine.layout import Layout
from hatmatrix.errors import LimitError, OptionError, quote
from hatmatrix.formula.design import Design
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.model.folds import assign_random_folds, make_splits
from hatmatrix.model.operator import (
    RESPONSE_BATCH_ROWS,
    BlockFunction,
    RowDiagnostics,
    RowFunction,
)
from hatmatrix.model.smoother import Smoother, is_number
from hatmatrix.records import Record
from hatmatrix.smoothers.feature_scaler import FeatureScaler
from hatmatrix.smoothers.in_memory import InMemoryOperator, TrainingArrays, map_tasks
from hatmatrix.smoothers.learned.boosting_builder import (
    LARGE_ROW_COUNT,
    MAX_LEAVES,
    BoostedTrees,
    BoosterBuilder,
    FoldBooster,
    get_level_counts,
    to_features,
)
from hatmatrix.smoothers.learned.boosting_weights import (
    StagewiseSmoother,
    make_leaf_indicators,
    sum_steps,
)

MAX_TREES = 5_000
MAX_LEAF_INDICES = 2_000_000_000
MAX_RESPONSE_VALUES = 250_000_000
# The tuned number of trees is at most this divided by the learning rate, or 100 if that is more.
_MAX_TOTAL_RATE = 13
_MAX_DOUBLED_RATE = 0.15
_LOSS_TOLERANCE = 0.005
_MAX_NARROW_FEATURES = 25
# Smaller fits mostly hold the GIL, and threads slow them down.
_LARGE_CELL_COUNT = 100_000


@dataclass(frozen=True)
class Boosting(Smoother):
    """Gradient-boosted regression trees, grown by scikit-learn's histogram booster.

    Parameters
    ----------
    trees : int, optional
        By default, the number at which the cross-validated RMSE stops falling, up to
        13 / `learning_rate` or 100, whichever is greater.
    learning_rate : float
        The fraction of each leaf's mean residual that its tree adds.
    leaves : int, optional
        The maximum number of leaves in a tree. By default 16, or 31 from 3,000 rows.
    min_leaf : int, optional
        The minimum number of rows in a leaf. By default 5 to 20, rising with the number of rows.
    seed : int
        Determines the folds.
    """

    complexity_rank = 2

    trees: int | None = None
    learning_rate: float = 0.13
    leaves: int | None = None
    min_leaf: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        self._validate_integer("trees", 0, MAX_TREES)
        self._validate_integer("leaves", 2, MAX_LEAVES)
        self._validate_integer("min_leaf", 1)
        self._validate_integer("seed", 0)
        if not (is_number(rate := self.learning_rate) and 0 < rate <= 1):
            raise OptionError(
                f"learning_rate must be above 0 and at most 1, got {quote(rate)}. Omit it for the "
                "default."
            )

    def fit(self, rows: ModelFrame) -> BoostingOperator:
        arrays = TrainingArrays.read_frame(rows, "Boosting")
        trainer = _Trainer(self, arrays)
        settings, trees = trainer.fit_trees()
        operator = BoostingOperator(rows.design, rows.layout, rows, arrays.scaler)
        operator.set_trees(self, settings, trees).attach_arrays(arrays)
        return operator.fit_leaf_values(trainer)


class _Trainer:
    """Fits the trees, and the folds' boosters that give the tree count and held-out residuals.

    There are four folds, in which one tree stands for two at a low learning rate. With many
    features that shortcut overfits and widens the intervals, so three folds then use the same rate.
    """

    def __init__(self, requested: Boosting, arrays: TrainingArrays) -> None:
        n, self._is_tuned = arrays.n, requested.trees is None
        rate = float(requested.learning_rate)
        max_trees = round(min(max(_MAX_TOTAL_RATE / rate, 100), MAX_TREES))
        self._max_trees = max_trees if requested.trees is None else requested.trees
        if n * self._max_trees > MAX_LEAF_INDICES:
            raise LimitError(
                f"{self._max_trees:,} trees on {n:,} rows exceed Boosting's limit of "
                f"{MAX_LEAF_INDICES:,} for trees × rows. Lower trees, or fit a sample of the rows."
            )
        min_leaf = requested.min_leaf or int(np.clip(n // 15, 5, 20))
        leaves = requested.leaves or (16 if n < LARGE_ROW_COUNT else 31)
        self._settings = replace(requested, learning_rate=rate, leaves=leaves, min_leaf=min_leaf)
        self._row_count, self._builder = n, BoosterBuilder(arrays)
        self._is_large = self._builder.features.size >= _LARGE_CELL_COUNT
        is_wide = self._builder.features.shape[1] > _MAX_NARROW_FEATURES
        self._rate, self._fold_count = rate, 3 if is_wide else 4
        self._stride = 1 if is_wide or rate > _MAX_DOUBLED_RATE else 2
        self._options: dict[str, Any] = {
            "max_leaf_nodes": leaves,
            "min_samples_leaf": min_leaf,
            "random_state": requested.seed,
        }

    def fit_trees(self) -> tuple[Boosting, BoostedTrees]:
        fit = partial(self._builder.fit_trees, learning_rate=self._rate, **self._options)
        if self._is_large:
            # Surplus trees cost less than waiting for the folds to choose their number.
            tasks = [partial(fit, max_iter=self._max_trees), *self._list_fold_tasks()]
            fitted, *self._folds = map_tasks(call, tasks)
            fitted = fitted[: self._select_tree_count()]
        else:
            fitted = fit(max_iter=self._select_tree_count())
        return replace(self._settings, trees=len(fitted)), self._builder.convert_trees(fitted)

    def _list_fold_tasks(self) -> list[Any]:
        fit = partial(
            self._builder.fit_fold,
            stops_early=self._is_tuned,
            learning_rate=1 - (1 - self._rate) ** self._stride,
            max_iter=max(-(-self._max_trees // self._stride), 1),
            **self._options,
        )
        folds = assign_random_folds(self._row_count, self._fold_count, self._settings.seed)
        return [partial(fit, split) for split in make_splits(folds)]

    @cached_property
    def _folds(self) -> list[FoldBooster]:
        return map_tasks(call, self._list_fold_tasks(), np.inf if self._is_large else 0)

    def _select_tree_count(self) -> int:
        if not self._is_tuned:
            return self._max_trees
        if not self._folds:
            return 0
        stages = np.arange(max(len(fold.losses) for fold in self._folds))
        losses = np.sum([fold.losses.take(stages, mode="clip") for fold in self._folds], axis=0)
        # All rows support more trees than a fold's do, so a near tie goes to the larger count.
        best = np.flatnonzero(losses <= losses.min() * (1 + _LOSS_TOLERANCE))[-1]
        return min(int(best) * self._stride, self._max_trees)

    def compute_held_out_residuals(self, tree_count: int) -> np.ndarray:
        residuals = np.full(self._row_count, np.nan)
        compute = partial(
            self._builder.compute_residuals, tree_count=-(-tree_count // self._stride)
        )
        results = map_tasks(compute, self._folds, self._row_count // 4)
        for fold, values in zip(self._folds, results, strict=True):
            residuals[fold.test] = values
        return residuals


class BoostingOperator(InMemoryOperator):
    kind = "boosting"
    cv_method = "cross-validated RMSE, each fold growing its own trees"
    is_step_function = True
    _trainer: _Trainer | None = None

    def set_trees(self, requested: Boosting, settings: Boosting, trees: BoostedTrees) -> Self:
        self._requested, self.settings, self._trees = requested, settings, trees
        self.method = (
            f"Gradient boosting (trees = {settings.trees:,}, "
            f"learning_rate = {settings.learning_rate:g})"
        )
        return self

    def fit_leaf_values(self, trainer: _Trainer) -> Self:
        """scikit-learn's own values are in float32, and of the quantized response."""
        self._trainer = trainer
        self._values = self._smoother.fit_steps(self.arrays.y[:, None].copy())
        self._values[0] += self.arrays.y_mean
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trainer": None}

    @cached_property
    def _smoother(self) -> StagewiseSmoother:
        arrays, trees = self.arrays, self._trees
        leaves = trees.find_leaves(to_features(self.scaler, arrays.points))
        rate = self.settings.learning_rate
        return StagewiseSmoother(leaves, trees.leaf_count, arrays.weights, rate)

    def _find_leaves(self, new: DesignBlock) -> np.ndarray:
        return self._trees.find_leaves(to_features(self.scaler, self.scaler.transform(new)))

    def predict(self, new: DesignBlock) -> np.ndarray:
        return self._sum_values(self._find_leaves(new))

    def _sum_values(self, leaves: np.ndarray) -> np.ndarray:
        total = np.zeros(leaves.shape[1])
        for values, stage in zip(self._values[:, :, 0], leaves, strict=True):
            total += values.take(stage)
        return total

    def _make_indicators(self, new: DesignBlock) -> Any:
        return make_leaf_indicators(self._find_leaves(new), self._trees.leaf_count)

    def sum_rows(self, new: DesignBlock, coefficients: np.ndarray) -> np.ndarray:
        return coefficients @ self._make_indicators(new)

    def make_weight_function(self, new: DesignBlock) -> BlockFunction:
        return self.make_sum_weight_function(self._make_indicators(new).toarray())

    def make_sum_weight_function(self, sums: np.ndarray) -> BlockFunction:
        arrays, smoother = self.arrays, self._smoother
        steps = smoother.fit_transposed_steps(sums.T.reshape(*self._values.shape[:2], len(sums)))

        def compute_weights(block: Block) -> np.ndarray:
            rows = arrays.find_rows(block)
            weights = arrays.weights[rows] * (1 if block.counts is None else block.counts)
            return sum_steps(steps, smoother.leaves[:, rows]).T * weights

        return compute_weights

    def fit_responses(self, responses: BlockFunction) -> RowFunction:
        arrays = self.arrays

        def evaluate_block(block: Block) -> list[np.ndarray]:
            if arrays.n * (width := responses(block.take(np.arange(1))).shape[1]) > (
                MAX_RESPONSE_VALUES
            ):
                raise LimitError(
                    f"method='bootstrap' with Boosting holds {width:,} responses for each of "
                    f"{arrays.n:,} rows, above the limit of {MAX_RESPONSE_VALUES:,} values. Use "
                    "the default method='local'."
                )
            return [responses(batch) for batch in block.iter_batches(RESPONSE_BATCH_ROWS)]

        blocks = self.scan_blocks(partial(ListAccumulator, evaluate_block))
        batches = [batch for block in blocks for batch in block]
        copies = np.unique(arrays.first_copies, return_inverse=True)[1]

        def fit_columns(columns: Any) -> np.ndarray:
            values = np.concatenate([batch[:, columns] for batch in batches])
            return self._smoother.fit_steps(values.take(copies, axis=0))

        columns = iter_batch_indices(batches[0].shape[1], 1, max((1 << 16) // arrays.n, 32))
        steps = np.concatenate(map_tasks(fit_columns, columns), axis=2)
        return lambda new: sum_steps(steps, self._find_leaves(new))

    @cached_property
    def _exact_leverages(self) -> np.ndarray:
        return self._smoother.compute_leverages()

    def compute_all_diagnostics(self) -> RowDiagnostics:
        # A model file omits the folds' boosters, since the same seed grows them again.
        trainer, self._trainer = self._trainer or _Trainer(self._requested, self.arrays), None
        residuals = self.arrays.y + self.arrays.y_mean - self._sum_values(self._smoother.leaves)
        held_out = trainer.compute_held_out_residuals(self.settings.trees)
        return RowDiagnostics(residuals, self._default_leverages, held_out)

    @cached_property
    def _default_leverages(self) -> np.ndarray:
        smoother = self._smoother
        is_exact = smoother.has_cheap_leverages
        return self._exact_leverages if is_exact else smoother.estimate_leverages()

    def compute_leverages(self, block: Block) -> np.ndarray:
        return self._default_leverages.take(self.arrays.find_rows(block))

    def make_exact_diagnostics_function(self) -> Callable[[Block], RowDiagnostics]:
        leverages = self._exact_leverages
        return lambda block: self.compute_row_diagnostics(block)._replace(
            leverage=leverages.take(self.arrays.find_rows(block))
        )

    def to_record(self) -> dict[str, Any]:
        return self.scaler.to_record() | {
            "requested": self._requested.as_dict(),
            "settings": self.settings.as_dict(),
            "splits": self._trees.to_record(),
            "leaves": self._values[:, :, 0],
        }

    @classmethod
    def from_record(
        cls, record: Record, design: Design, layout: Layout, rows: ModelFrame | None
    ) -> Self:
        operator = cls(design, layout, rows, FeatureScaler.from_record(record, design, layout))
        requested, settings = (Boosting(**record.get(k, dict)) for k in ("requested", "settings"))
        record.check(None not in settings.as_dict().values(), "settings")
        stage_count, level_counts = (settings.trees or 0) + 1, get_level_counts(operator.scaler)
        trees = BoostedTrees.from_record(record.get_record("splits"), level_counts, stage_count)
        operator._values = record.get_floats("leaves", (stage_count, trees.leaf_count))[:, :, None]
        return operator.set_trees(requested, settings, trees)
