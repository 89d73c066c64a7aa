"""One regression tree from binned coordinates, for data too large to sort at every node."""

import heapq

import numpy as np

from hatmatrix.engine.primitives.trees import MAX_DEPTH
from hatmatrix.smoothers.in_memory import TrainingArrays, map_tasks
from hatmatrix.smoothers.learned.quantization import (
    quantize_response,
    quantize_weights,
    rank_values,
)
from hatmatrix.smoothers.tree_arrays import TreeArrays
lazy from hatmatrix.smoothers.learned.histogram_booster import HistogramBooster, configure_thread

MAX_COLUMNS = 24
"""Each open leaf holds a histogram of every column."""
_BIN_COUNT = 254


class HistogramTreeBuilder:
    """A narrow table's coordinates are binned several times on interleaved grids, for precision."""

    def __init__(self, arrays: TrainingArrays) -> None:
        # Resolve the lazy import here, before the worker threads need it.
        self._estimator_class = HistogramBooster
        grid_count = max(MAX_COLUMNS // 2 // arrays.scaler.width, 1)
        ranked = map_tasks(lambda x: rank_values(x, _BIN_COUNT * grid_count), arrays.points.T)
        columns, self._features, self._thresholds = [], [], []
        for feature, (ranks, thresholds) in enumerate(ranked):
            step = -(-len(thresholds) // _BIN_COUNT)
            for shift in range(step):
                columns.append(((ranks.astype(np.int32) + shift) // step).astype(np.uint8))
                self._features.append(feature)
                self._thresholds.append(thresholds[step - 1 - shift :: step])
        self._bins, (self._y, _) = np.column_stack(columns), quantize_response(arrays.y)
        self._weights = quantize_weights(arrays.weights) if np.ptp(arrays.weights) else None

    def fit_tree(
        self, rows: np.ndarray, seed: int, min_leaf: int, max_leaf_nodes: int
    ) -> TreeArrays:
        """Return a tree whose nodes are in the order of best-first growth, as pruning needs."""
        estimator = self._estimator_class(
            max_iter=1,
            max_leaf_nodes=max_leaf_nodes,
            max_depth=MAX_DEPTH,
            min_samples_leaf=min_leaf,
            early_stopping=False,
            random_state=seed,
        )
        estimator.bin_counts = np.zeros(self._bins.shape[1], int)
        weights = None if self._weights is None else self._weights[rows]
        with configure_thread():
            ((nodes, _),) = estimator.fit(self._bins[rows], self._y[rows], weights).get_trees()
        features, thresholds = np.zeros(len(nodes), np.intp), np.zeros(len(nodes))
        children = np.arange(len(nodes)).repeat(2).reshape(-1, 2)
        heap, size = [(0.0, 0, 0)], 1
        while heap:
            _, index, source = heapq.heappop(heap)
            if not (node := nodes[source])["is_leaf"]:
                features[index] = self._features[column := node["feature_idx"]]
                thresholds[index] = self._thresholds[column][int(node["num_threshold"])]
                for side, child in enumerate((node["left"], node["right"])):
                    children[index, side], size = size, size + 1
                    heapq.heappush(heap, (-nodes["gain"][child], size - 1, child))
        return TreeArrays(features, thresholds, children)
