"""Random forests: the mean of many trees, whose leaves average their rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, Self

import numpy as np
lazy from scipy.sparse import csr_array, eye_array

from hatmatrix.engine.design_block import DesignBlock, iter_batch_indices
from hatmatrix.engine.dispatch import declare_workload
from hatmatrix.engine.layout import Layout
from hatmatrix.engine.primitives.trees import traverse_trees
from hatmatrix.engine.sampling import hash_to_uniform
from hatmatrix.errors import LimitError, OptionError, quote
from hatmatrix.formula.design import Design
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.model.operator import RowDiagnostics
from hatmatrix.model.smoother import Smoother, is_number
from hatmatrix.records import Record
from hatmatrix.smoothers.in_memory import (
    SparseOperator,
    TrainingArrays,
    map_tasks,
    select_simplest_minimum,
)
from hatmatrix.smoothers.learned.quantization import sample_indices
from hatmatrix.smoothers.learned.tree_builder import TreeBuilder
from hatmatrix.smoothers.tree_arrays import TreeArrays

MAX_TREES = 5_000
MAX_BAGGED_ROWS = 100_000_000
_MAX_BAG_SIZE = 50_000
_TUNING_TREES, _MAX_TUNING_ROWS = 10, 100_000
_MIN_LEAF_CANDIDATES = (1, 2, 5, 12, 30, 80, 200, 500)


@dataclass(frozen=True)
class Forest(Smoother):
    """The mean of many trees, each fitted to a bootstrap sample of at most 50,000 rows.

    Parameters
    ----------
    trees : int
    min_leaf : int, optional
        The minimum number of rows in a leaf.
    features : float, optional
        The fraction of the regressors that each split may choose from. By default both are tuned
        on the out-of-bag RMSE of small forests.
    seed : int
    """

    complexity_rank = 2

    trees: int = 100
    min_leaf: int | None = None
    features: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        self._validate_integer("trees", 1, MAX_TREES)
        self._validate_integer("min_leaf", 1)
        self._validate_integer("seed", 0)
        if self.features is not None and not (is_number(self.features) and 0 < self.features <= 1):
            raise OptionError(
                f"features must be a fraction above 0 and at most 1, got {quote(self.features)}. "
                "Omit it to have it tuned."
            )

    def fit(self, rows: ModelFrame) -> ForestOperator:
        arrays = TrainingArrays.read_frame(rows, "Forest")
        bags = _draw_bags(arrays.n, self.seed, max(self.trees, _TUNING_TREES))
        builder = TreeBuilder(arrays)

        @cache
        def fit_tree(min_leaf: int, features: float, k: int) -> TreeArrays:
            return builder.fit_tree(bags[k], self.seed + k, min_leaf, max_features=features)

        def fit_ensemble(min_leaf: int, features: float, count: int = _TUNING_TREES) -> _Ensemble:
            trees = map_tasks(partial(fit_tree, min_leaf, features), range(count), arrays.n)
            return _Ensemble(arrays, TreeArrays.concatenate_trees(trees), bags[:count])

        score = cache(lambda *candidate: fit_ensemble(*candidate).estimate_oob_mse(self.trees))
        min_leaf, features = self._tune_settings(arrays, score)
        settings = replace(self, min_leaf=min_leaf, features=features)
        return ForestOperator(arrays, settings, fit_ensemble(min_leaf, features, self.trees))

    def _tune_settings(self, arrays: TrainingArrays, score: Callable) -> tuple[int, float]:
        """Select `features` at the usual `min_leaf`, then hill-climb on `min_leaf`."""

        def select_best(*candidates: tuple[int, float]) -> tuple[int, float]:
            scores = [score(*item) for item in candidates] if len(candidates) > 1 else [0.0]
            return candidates[select_simplest_minimum(scores, arrays.variance)]

        sizes = [self.min_leaf] if self.min_leaf else _MIN_LEAF_CANDIDATES
        fractions = [0.4, 1.0] if arrays.scaler.width > 1 else [1.0]
        fractions = [float(self.features)] if self.features else fractions
        index = min(2, len(sizes) - 1)
        _, features = select_best(*((sizes[index], fraction) for fraction in fractions))
        for step in (1, -1):
            while 0 <= index + step < len(sizes):
                current = sizes[index], features
                if select_best((sizes[index + step], features), current) == current:
                    break
                index += step
        return sizes[index], features


def _draw_bags(n: int, seed: int, tree_count: int) -> np.ndarray:
    """Return each tree's sorted rows. Model files store only `seed`, so these must never change."""
    if tree_count * (size := min(n, _MAX_BAG_SIZE)) > MAX_BAGGED_ROWS:
        raise LimitError(
            f"trees={tree_count:,} with {size:,} rows each exceeds the limit of "
            f"{MAX_BAGGED_ROWS:,} rows in total. Lower trees."
        )
    bags = np.empty((tree_count, size), np.intp)
    for k, bag in enumerate(bags):
        bag[:] = hash_to_uniform(np.arange(size), seed * MAX_TREES + k) * n
    bags.sort()
    return bags


class _Ensemble:
    """The trees, their bagged `rows` with the `leaves` of those, and each leaf's statistics."""

    def __init__(self, arrays: TrainingArrays, trees: TreeArrays, bags: np.ndarray) -> None:
        self._arrays, self.trees, self.rows, self.count = arrays, trees, bags.ravel(), len(bags)

        def find_bag_leaves(k: int) -> np.ndarray:
            return trees.find_leaves(arrays.points.take(bags[k], axis=0), k)

        with declare_workload(2 * bags.size):
            self.leaves = np.hstack(map_tasks(find_bag_leaves, range(len(bags)), arrays.n // 4))
        self.means, self.weights = arrays.compute_group_means(self.leaves, self.rows, trees.size)

    def sum_predictions(self, points: np.ndarray) -> np.ndarray:
        """Return the sums over the trees of each point's ŷ and ŷ²: shape (2, points)."""

        def sum_batch(rows: np.ndarray) -> np.ndarray:
            values = self.means.take(traverse_trees(points[rows], *self.trees))
            return np.array([values.sum(axis=0), np.einsum("ij,ij->j", values, values)])

        sums = np.empty((2, len(points)))
        with declare_workload(2 * len(self.rows)):
            # Points that are close in one tree take similar paths in all, which suits the cache.
            order = self.trees.find_leaves(points).argsort()
            batches = [
                order[batch] for batch in iter_batch_indices(len(points), self.count, 1 << 19)
            ]
            sums[:, order] = np.hstack([sums[:, :0], *map_tasks(sum_batch, batches)])
        return sums

    def sum_out_of_bag(self, selection: Any = slice(None)) -> tuple[np.ndarray, ...]:
        """Return the selected rows' fitted values, then their out-of-bag sums of 1, ŷ and ŷ²."""
        is_first = (np.diff(self.rows, prepend=-1) | np.diff(self.leaves, prepend=-1)) != 0
        rows, values = self.rows[is_first], self.means[self.leaves[is_first]]
        total, squares = self.sum_predictions(self._arrays.points[selection])
        bagged = [
            np.bincount(rows, v, self._arrays.n)[selection] for v in (None, values, values**2)
        ]
        return total / self.count, self.count - bagged[0], total - bagged[1], squares - bagged[2]

    def estimate_oob_mse(self, tree_count: int) -> float:
        """Extrapolate the out-of-bag mean squared error to a forest of `tree_count` trees."""
        arrays, rows = self._arrays, sample_indices(self._arrays.n, _MAX_TUNING_ROWS, 0)
        _, count, total, squares = self.sum_out_of_bag(rows)
        if not (usable := count > 1).any():
            return np.inf
        rows, count, mean = rows[usable], count[usable], total[usable] / count[usable]
        tree_variance = (squares[usable] - count * mean**2) / (count - 1)
        losses = (arrays.y[rows] - mean) ** 2 - tree_variance * (1 / count - 1 / tree_count)
        return float(np.average(losses, weights=arrays.weights[rows]))


class ForestOperator(SparseOperator):
    kind = "forest"
    cv_method = "out-of-bag RMSE"
    # Its leaves hold so few rows that their means would disclose the data.
    needs_rows = True

    def __init__(self, arrays: TrainingArrays, settings: Forest, ensemble: _Ensemble) -> None:
        super().__init__(arrays.frame.design, arrays.frame.layout, arrays.frame, arrays.scaler)
        self.attach_arrays(arrays)
        self.settings, self._ensemble = settings, ensemble
        self.method = f"Random forest (trees = {settings.trees:,}, min_leaf = {settings.min_leaf})"

    def predict(self, new: DesignBlock) -> np.ndarray:
        total, _ = self._ensemble.sum_predictions(self.scaler.transform(new))
        return self.arrays.y_mean + total / self._ensemble.count

    @cached_property
    def _leaf_weights(self) -> Any:
        ensemble = self._ensemble
        values = self.arrays.weights[ensemble.rows] / ensemble.weights[ensemble.leaves]
        shape = ensemble.leaves, ensemble.rows, ensemble.trees.size
        return self.make_sparse_weights(values / ensemble.count, *shape)

    @cached_property
    def membership(self) -> Any:
        # Leaves of different trees overlap, so each row is its own group.
        return eye_array(self.arrays.n, format="csr")

    def compute_group_weights(self, new: DesignBlock) -> Any:
        trees = self._ensemble.trees
        leaves = traverse_trees(self.scaler.transform(new), *trees).T.ravel()
        entries = np.ones(len(leaves)), leaves, np.arange(new.size + 1) * len(trees.roots)
        return csr_array(entries, (new.size, trees.size)) @ self._leaf_weights

    def compute_all_diagnostics(self) -> RowDiagnostics:
        arrays, ensemble = self.arrays, self._ensemble
        fitted, count, total, _ = ensemble.sum_out_of_bag()
        leverage = np.bincount(ensemble.rows, 1 / ensemble.weights[ensemble.leaves], arrays.n)
        held_out = arrays.y - total / np.where(count > 0, count, np.nan)
        return RowDiagnostics(
            arrays.y - fitted, leverage * arrays.weights / ensemble.count, held_out
        )

    def to_record(self) -> dict[str, Any]:
        trees = self._ensemble.trees.to_record()
        return self.scaler.to_record() | {"settings": self.settings.as_dict(), "splits": trees}

    @classmethod
    def from_record(
        cls, record: Record, design: Design, layout: Layout, rows: ModelFrame | None
    ) -> Self:
        arrays = TrainingArrays.from_record(record, rows, "Forest")
        settings = Forest(**record.get("settings", dict))
        trees = TreeArrays.from_record(
            record.get_record("splits"), arrays.scaler.width, settings.trees
        )
        ensemble = _Ensemble(arrays, trees, _draw_bags(arrays.n, settings.seed, settings.trees))
        record.check((ensemble.weights[trees.is_leaf] > 0).all(), "splits")
        return cls(arrays, settings, ensemble)
