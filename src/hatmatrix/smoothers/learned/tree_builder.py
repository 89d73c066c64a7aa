"""Regression trees from scikit-learn, fitted to ranks: unit-free, and exact in its float32."""

from functools import partial
from typing import Any

import numpy as np
lazy from sklearn import config_context
lazy from sklearn.tree import DecisionTreeRegressor

from hatmatrix.engine.primitives.trees import MAX_DEPTH
from hatmatrix.smoothers.in_memory import TrainingArrays, map_tasks
from hatmatrix.smoothers.learned.quantization import (
    quantize_response,
    quantize_weights,
    rank_values,
)
from hatmatrix.smoothers.tree_arrays import TreeArrays

# float32 holds integers of 24 bits, and the midpoints between them.
_MAX_RANKS = 2**23


class TreeBuilder:
    def __init__(self, arrays: TrainingArrays) -> None:
        # Resolve the lazy import here, before the worker threads need it.
        self._estimator_class = DecisionTreeRegressor
        rank = partial(rank_values, max_count=_MAX_RANKS)
        ranks, thresholds = zip(*map_tasks(rank, arrays.points.T, arrays.n), strict=True)
        self._ranks, self._thresholds = np.column_stack(ranks), np.concatenate(thresholds)
        self._offsets = np.cumsum([0, *map(len, thresholds)])
        self._y, _ = quantize_response(arrays.y)
        self._weights = quantize_weights(arrays.weights)

    def fit_tree(self, rows: np.ndarray, seed: int, min_leaf: int, **options: Any) -> TreeArrays:
        """Fit sorted `rows`, which may repeat. `options` go to `DecisionTreeRegressor`."""
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        rows, counts = rows[starts], np.diff(starts, append=len(rows))
        estimator = self._estimator_class(
            min_samples_leaf=min_leaf, max_depth=MAX_DEPTH, random_state=seed, **options
        )
        x, weights = self._ranks.take(rows, axis=0), self._weights[rows] * counts
        with config_context(skip_parameter_validation=True, assume_finite=True):
            tree = estimator.fit(x, self._y[rows], weights, check_input=False).tree_
        is_leaf, nodes = tree.children_left < 0, np.arange(tree.node_count)
        features, ranks = np.where(is_leaf, 0, tree.feature), tree.threshold.clip(0).astype(np.intp)
        thresholds = np.where(is_leaf, 0.0, self._thresholds[self._offsets[features] + ranks])
        children = np.where(is_leaf, nodes, [tree.children_left, tree.children_right])
        return TreeArrays(features, thresholds, children.T.copy())
