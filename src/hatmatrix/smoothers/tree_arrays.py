"""Binary decision trees, stored as arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from hatmatrix.engine.primitives.trees import traverse_trees
from hatmatrix.records import Record


class TreeArrays(NamedTuple):
    """One tree for each of `roots`. A point goes right if its feature exceeds the threshold.

    `children` has shape (nodes, 2). They follow their parent, and a leaf is its own children.
    """

    features: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray
    roots: np.ndarray = np.zeros(1, np.intp)

    @classmethod
    def concatenate_trees(cls, trees: Sequence[Self]) -> Self:
        roots = np.cumsum([0, *(tree.size for tree in trees[:-1])])
        return cls(
            np.concatenate([tree.features for tree in trees]),
            np.concatenate([tree.thresholds for tree in trees]),
            np.concatenate([tree.children + k for tree, k in zip(trees, roots, strict=True)]),
            roots,
        )

    @property
    def size(self) -> int:
        return len(self.thresholds)

    @property
    def is_leaf(self) -> np.ndarray:
        return self.children[:, 0] == np.arange(self.size)

    def prune_to(self, node_count: int) -> Self:
        """Return a single tree's first `node_count` nodes."""
        features, thresholds, children = (field[:node_count] for field in self[:3])
        is_pruned = (children >= node_count).any(axis=1)
        children = np.where(is_pruned[:, None], np.arange(len(children))[:, None], children)
        return type(self)(features, np.where(is_pruned, 0.0, thresholds), children)

    def find_leaves(self, points: np.ndarray, tree_index: int = 0) -> np.ndarray:
        """Return the leaf of each point in one tree."""
        return traverse_trees(points, *self[:3], self.roots[tree_index : tree_index + 1])[0]

    def to_record(self) -> dict[str, Any]:
        return dict(zip(("coordinate", "threshold", "children", "roots"), self, strict=True))

    @classmethod
    def from_record(cls, record: Record, width: int, tree_count: int = 1) -> Self:
        thresholds = record.get_floats("threshold", (None,))
        size = len(thresholds)
        children, nodes = (
            record.get_integers("children", (size, 2), 0, size),
            np.arange(size)[:, None],
        )
        record.check(((children > nodes).all(1) | (children == nodes).all(1)).all(), "children")
        roots = record.get_integers("roots", (tree_count,), 0, size)
        record.check((np.diff(roots) > 0).all(), "roots")
        return cls(
            record.get_integers("coordinate", (size,), 0, width), thresholds, children, roots
        )
