"""Boosted trees from scikit-learn's histogram booster, fitted to unit-free bin indices."""

from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np

from hatmatrix.engine.design_block import iter_batch_indices
from hatmatrix.engine.dispatch import declare_workload
from hatmatrix.engine.primitives.trees import traverse_trees
from hatmatrix.model.folds import Split
from hatmatrix.records import Record
from hatmatrix.smoothers.feature_scaler import FeatureScaler
from hatmatrix.smoothers.in_memory import TrainingArrays, map_tasks
from hatmatrix.smoothers.learned.quantization import (
    quantize_response,
    quantize_weights,
    rank_values,
)
from hatmatrix.smoothers.tree_arrays import TreeArrays
lazy from hatmatrix.smoothers.learned.histogram_booster import HistogramBooster, configure_thread

MAX_LEAVES = 200
LARGE_ROW_COUNT = 3_000
_MIN_BINS, _MAX_BINS = 64, 255
_ROWS_PER_BIN = 30
_EARLY_STOPPING_ROUNDS = 10
_INTERCEPT = TreeArrays(np.zeros(1, np.intp), np.zeros(1), np.zeros((1, 2), np.intp))


def get_level_counts(scaler: FeatureScaler) -> np.ndarray:
    """Return each feature's level count, or 0 if it is split at a threshold."""
    widths = [regressor.width for regressor in scaler.regressors] or [1]
    return np.array([width * (width > 1) for width in widths])


def to_features(scaler: FeatureScaler, points: np.ndarray) -> np.ndarray:
    """Replace the indicators of each factor with more than two levels by its level index."""
    counts = get_level_counts(scaler)
    if not counts.any():
        return points
    starts = np.cumsum([0, *counts.clip(1)[:-1]])
    features = points.take(starts, axis=1)
    for j in np.flatnonzero(counts):
        features[:, j] = points[:, starts[j] : starts[j] + counts[j]].argmax(axis=1)
    return features


class BoostedTrees:
    """A one-leaf tree for the intercept, then the boosted trees.

    `level_masks` concatenates, for each split on a factor, whether each level goes right.
    """

    def __init__(self, trees: TreeArrays, level_masks: np.ndarray, level_counts: Any) -> None:
        self._trees, self._level_masks, is_leaf = trees, level_masks, trees.is_leaf
        sizes = np.where(is_leaf, 0, level_counts[trees.features])
        self.mask_size = int(sizes.sum())
        self._mask_offsets = np.where(sizes > 0, sizes.cumsum() - sizes, -1)
        earlier_leaves, node_counts = (
            is_leaf.cumsum() - is_leaf,
            np.diff([*trees.roots, trees.size]),
        )
        indices = earlier_leaves - np.repeat(earlier_leaves[trees.roots], node_counts)
        self.stage_count, self.leaf_count = len(trees.roots), int(indices.max()) + 1
        self._leaf_indices = indices.astype(np.uint8)

    def find_leaves(self, features: np.ndarray) -> np.ndarray:
        """Return each row's leaf index within each tree: uint8 of shape (stages, rows)."""
        leaves = np.empty((self.stage_count, len(features)), np.uint8)
        masks = (self._mask_offsets, self._level_masks) if self.mask_size else ()

        def traverse_batch(rows: Any) -> None:
            nodes = traverse_trees(features[rows], *self._trees, *masks)
            leaves[:, rows] = self._leaf_indices.take(nodes)

        with declare_workload(leaves.size // 2):
            map_tasks(traverse_batch, iter_batch_indices(len(features), len(leaves), 1 << 18))
        return leaves

    def to_record(self) -> dict[str, Any]:
        return self._trees.to_record() | {"level_masks": np.packbits(self._level_masks).astype(int)}

    @classmethod
    def from_record(cls, record: Record, level_counts: np.ndarray, stage_count: int) -> Self:
        trees = TreeArrays.from_record(record, len(level_counts), stage_count)
        record.check(trees.roots[0] == 0, "roots")
        owners = trees.roots.searchsorted(np.arange(trees.size), "right")
        record.check((owners[trees.children] == owners[:, None]).all(), "children")
        packed = record.get_integers("level_masks", (None,), 0, 256).astype(np.uint8)
        result = cls(trees, np.unpackbits(packed).view(bool), level_counts)
        record.check(result.mask_size <= 8 * len(packed), "level_masks")
        record.check(result.leaf_count <= MAX_LEAVES, "children")
        return result


class FoldBooster(NamedTuple):
    """A fitted estimator, its test rows, and their loss after 0, 1, ... trees if it stops early."""

    estimator: Any
    test: np.ndarray
    losses: np.ndarray


class BoosterBuilder:
    def __init__(self, arrays: TrainingArrays) -> None:
        # Resolve the lazy import here, before the worker threads need it.
        self._estimator_class = HistogramBooster
        self._level_counts = counts = get_level_counts(arrays.scaler)
        self.features = to_features(arrays.scaler, arrays.points)
        # scikit-learn expects the factors first.
        self._order = np.argsort(counts == 0, kind="stable")

        # On small data the time goes to scanning bins, not rows.
        is_small = arrays.n < LARGE_ROW_COUNT
        bin_count = max(arrays.n // _ROWS_PER_BIN, _MIN_BINS) if is_small else _MAX_BINS

        def bin_feature(j: int) -> tuple[np.ndarray, np.ndarray]:
            x = self.features[:, j]
            return _bin_levels(x, counts[j]) if counts[j] else rank_values(x, bin_count)

        bins, self._tables = zip(*map_tasks(bin_feature, self._order, arrays.n // 8), strict=True)
        self._bins = np.column_stack(bins).astype(np.uint8)
        self._max_bins = int(np.clip(max(map(len, self._tables)), 2, _MAX_BINS))
        self._y, self._y_scale = quantize_response(arrays.y)
        self._weights = quantize_weights(arrays.weights) if np.ptp(arrays.weights) else None

    def fit_trees(self, **options: Any) -> list[Any]:
        """Fit all rows, and return the trees for `convert_trees`."""
        if not options["max_iter"]:
            return []
        return self._fit_estimator(slice(None), None, options).get_trees()

    def fit_fold(self, split: Split, stops_early: bool, **options: Any) -> FoldBooster:
        estimator = self._fit_estimator(split.train, split.test if stops_early else None, options)
        return FoldBooster(estimator, split.test, -estimator.validation_score_)

    def compute_residuals(self, fold: FoldBooster, tree_count: int) -> np.ndarray:
        """Return the test rows' residuals after at most `tree_count` trees."""
        y, estimator = self._y[fold.test], fold.estimator
        if not tree_count:
            weights = np.ones(len(self._y)) if self._weights is None else self._weights.copy()
            weights[fold.test] = 0
            return (y - np.average(self._y, weights=weights)) * self._y_scale
        with configure_thread():
            stages = estimator.staged_predict(self._bins[fold.test])
            prediction = next(islice(stages, min(tree_count, estimator.n_iter_) - 1, None))
        return (y - prediction) * self._y_scale

    def _fit_estimator(self, rows: Any, validation_rows: Any, options: dict[str, Any]) -> Any:
        def select(rows: Any) -> tuple[Any, ...]:
            weights = None if self._weights is None else self._weights[rows]
            return self._bins[rows], self._y[rows], weights

        validation = {}
        if validation_rows is not None:
            keywords = "X_val", "y_val", "sample_weight_val"
            validation = dict(zip(keywords, select(validation_rows), strict=True))
        estimator = self._estimator_class(
            early_stopping=bool(validation),
            n_iter_no_change=_EARLY_STOPPING_ROUNDS,
            tol=0.0,
            max_bins=self._max_bins,
            **options,
        )
        estimator.bin_counts = self._level_counts[self._order].clip(max=_MAX_BINS)
        with configure_thread():
            return estimator.fit(*select(rows), **validation)

    def convert_trees(self, fitted: list[Any]) -> BoostedTrees:
        """Express the splits of `fitted` in feature values and levels, instead of bin indices."""
        offsets = np.cumsum([0, *map(len, self._tables)])
        edges, trees, masks = np.concatenate(self._tables), [_INTERCEPT], [np.empty(0, bool)]
        for nodes, left_bitsets in fitted:
            is_leaf, columns = nodes["is_leaf"] > 0, nodes["feature_idx"]
            is_factor = (nodes["is_categorical"] > 0) & ~is_leaf
            bins = np.where(is_leaf | is_factor, 0, nodes["num_threshold"]).astype(np.intp)
            thresholds = np.where(is_leaf | is_factor, 0.0, edges[offsets[columns] + bins])
            children = np.where(is_leaf, np.arange(len(nodes)), [nodes["left"], nodes["right"]])
            trees.append(TreeArrays(self._order[columns], thresholds, children.T.copy()))
            is_right = np.unpackbits(left_bitsets.view(np.uint8), 1, bitorder="little") == 0
            pairs = zip(nodes["bitset_idx"][is_factor], columns[is_factor], strict=True)
            masks += [is_right[index, self._tables[column]] for index, column in pairs]
        joined = TreeArrays.concatenate_trees(trees)
        return BoostedTrees(joined, np.concatenate(masks), self._level_counts)


def _bin_levels(x: np.ndarray, level_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's bin and each level's. The rarest of too many levels share the last."""
    codes = x.astype(np.intp)
    by_frequency = np.argsort(-np.bincount(codes, minlength=level_count), kind="stable")
    bins = np.minimum(by_frequency.argsort(), _MAX_BINS - 1)
    return bins[codes], bins
