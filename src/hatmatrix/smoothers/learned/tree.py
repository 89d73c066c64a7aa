"""One regression tree, whose leaves average their rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
lazy from scipy.sparse import csr_array

from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.layout import Layout
from hatmatrix.formula.design import Design
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.model.folds import Split, assign_random_folds, make_splits
from hatmatrix.model.operator import RowDiagnostics
from hatmatrix.model.smoother import Smoother
from hatmatrix.records import Record
from hatmatrix.smoothers.feature_scaler import FeatureScaler
from hatmatrix.smoothers.in_memory import (
    SparseOperator,
    TrainingArrays,
    map_tasks,
    select_simplest_minimum,
)
from hatmatrix.smoothers.learned.histogram_tree_builder import MAX_COLUMNS, HistogramTreeBuilder
from hatmatrix.smoothers.learned.tree_builder import TreeBuilder
from hatmatrix.smoothers.tree_arrays import TreeArrays

_FOLD_COUNT = 5
_MAX_TUNED_LEAVES = 4_096
_MIN_BINNED_ROWS = 200_000


@dataclass(frozen=True)
class Tree(Smoother):
    """One regression tree, grown best split first.

    Parameters
    ----------
    leaves : int, optional
        The maximum number of leaves. By default it is tuned by five-fold cross-validation.
    min_leaf : int
        The minimum number of rows in a leaf.
    seed : int
        Determines the folds, and breaks ties between splits.
    """

    complexity_rank = 1

    leaves: int | None = None
    min_leaf: int = 5
    seed: int = 0

    def __post_init__(self) -> None:
        self._validate_integer("leaves", 1)
        self._validate_integer("min_leaf", 1)
        self._validate_integer("seed", 0)

    def fit(self, rows: ModelFrame) -> TreeOperator:
        arrays = TrainingArrays.read_frame(rows, "Tree")
        n, leaf_count = arrays.n, self.leaves
        options: Any = {"max_leaf_nodes": max(min(leaf_count or _MAX_TUNED_LEAVES, n), 2)}
        is_binned = n >= _MIN_BINNED_ROWS and arrays.scaler.width <= MAX_COLUMNS
        builder = HistogramTreeBuilder(arrays) if is_binned else TreeBuilder(arrays)
        fit = partial(builder.fit_tree, seed=self.seed, min_leaf=self.min_leaf, **options)
        splits = make_splits(assign_random_folds(n, _FOLD_COUNT, self.seed))
        trees = map_tasks(fit, [np.arange(n), *(split.train for split in splits)], n)
        if leaf_count is None:
            counts = sorted({min(round(1.3**k), trees[0].size // 2 + 1) for k in range(33)})[::-1]
            folds = zip(trees[1:], splits, strict=True)
            scores = map_tasks(lambda fold: _score_pruned_trees(arrays, counts, *fold), folds, n)
            total = sum(scores, np.zeros(len(counts)))
            leaf_count = counts[select_simplest_minimum(total, arrays.variance)]
        trees = [tree.prune_to(2 * leaf_count - 1) for tree in trees]
        leaves = trees[0].find_leaves(arrays.points)
        means, weights = arrays.compute_group_means(leaves, np.arange(n), trees[0].size)
        operator = TreeOperator(rows.design, rows.layout, rows, arrays.scaler)
        statistics = np.array([means + arrays.y_mean, weights * arrays.weight_scale])
        operator.set_trees(replace(self, leaves=leaf_count), trees, statistics)
        return operator.attach_arrays(arrays)


def _score_pruned_trees(
    arrays: TrainingArrays, leaf_counts: Sequence[int], tree: TreeArrays, split: Split
) -> np.ndarray:
    """Return one fold's term of the mean squared error, less a constant, for each leaf count."""
    leaves, scores = tree.find_leaves(arrays.points), []
    (means, weights), (test_means, test_weights) = (
        arrays.compute_group_means(leaves[rows], rows, tree.size) for rows in split
    )
    for leaf_count in leaf_counts:
        # Find the leaf of the pruned tree above each node, by pointer jumping.
        ancestors = np.arange(tree.size)
        parents = np.flatnonzero((tree.children[:, 0] >= 2 * leaf_count - 1) & ~tree.is_leaf)
        ancestors[tree.children[parents]] = parents[:, None]
        while ((jumped := ancestors[ancestors]) != ancestors).any():
            ancestors = jumped
        totals = np.bincount(ancestors, weights).clip(1e-300)
        fitted = (np.bincount(ancestors, means * weights) / totals)[ancestors]
        scores.append(test_weights @ (fitted - test_means) ** 2)
    return np.array(scores) / arrays.n


class TreeOperator(SparseOperator):
    kind = "tree"
    cv_method = "five-fold RMSE, each fold growing its own tree"

    def set_trees(self, settings: Tree, trees: list[TreeArrays], statistics: np.ndarray) -> Self:
        """`trees` are its own, then the folds'. `statistics` are leaf means and total weights."""
        self.settings, (self._means, self._weights) = settings, statistics
        self._tree, *self._fold_trees = trees
        count = int(np.count_nonzero(self._weights))
        self.method = f"Regression tree ({count:,} {'leaf' if count == 1 else 'leaves'})"
        return self

    def _find_leaves(self, new: DesignBlock) -> np.ndarray:
        return self._tree.find_leaves(self.scaler.transform(new))

    def predict(self, new: DesignBlock) -> np.ndarray:
        return self._means[self._find_leaves(new)]

    def compute_unscaled_variance(self, new: DesignBlock) -> np.ndarray:
        return 1 / self._weights[self._find_leaves(new)]

    def compute_group_weights(self, new: DesignBlock) -> Any:
        leaves = self._find_leaves(new)
        values = self.arrays.weight_scale / self._weights[leaves]
        return csr_array((values, leaves, np.arange(new.size + 1)), (new.size, self._tree.size))

    @cached_property
    def membership(self) -> Any:
        leaves = self._tree.find_leaves(self.arrays.points)
        return self.make_sparse_weights(self.arrays.weights, leaves, ..., self._tree.size)

    def compute_all_diagnostics(self) -> RowDiagnostics:
        arrays, held_out = self.arrays, np.full(self.arrays.n, np.nan)
        splits = make_splits(assign_random_folds(arrays.n, _FOLD_COUNT, self.settings.seed))
        for tree, (train, test) in zip(self._fold_trees, splits, strict=False):
            leaves = tree.find_leaves(arrays.points)
            means, _ = arrays.compute_group_means(leaves[train], train, tree.size)
            held_out[test] = arrays.y[test] - means[leaves[test]]
        leaves = self._tree.find_leaves(arrays.points)
        leverage = arrays.weights * arrays.weight_scale / self._weights[leaves]
        return RowDiagnostics(arrays.y - (self._means - arrays.y_mean)[leaves], leverage, held_out)

    def to_record(self) -> dict[str, Any]:
        return self.scaler.to_record() | {
            "settings": self.settings.as_dict(),
            "trees": [tree.to_record() for tree in (self._tree, *self._fold_trees)],
            "leaves": np.array([self._means, self._weights]),
        }

    @classmethod
    def from_record(
        cls, record: Record, design: Design, layout: Layout, rows: ModelFrame | None
    ) -> Self:
        scaler, records = (
            FeatureScaler.from_record(record, design, layout),
            record.get_records("trees"),
        )
        record.check(0 < len(records) <= 1 + _FOLD_COUNT, "trees")
        trees = [TreeArrays.from_record(item, scaler.width) for item in records]
        statistics = record.get_floats("leaves", (2, trees[0].size))
        record.check((statistics[1, trees[0].is_leaf] > 0).all(), "leaves")
        settings = Tree(**record.get("settings", dict))
        return cls(design, layout, rows, scaler).set_trees(settings, trees, statistics)
