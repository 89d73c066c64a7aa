"""Cross-validation folds. An `assign_*` function returns the fold index of each row."""

from typing import NamedTuple

import numpy as np

from hatmatrix.engine.sampling import hash_to_uniform


class Split(NamedTuple):
    """The training and test row indices of one fold."""

    train: np.ndarray
    test: np.ndarray


def assign_folds_in_order(order: np.ndarray, fold_count: int) -> np.ndarray:
    """Assign folds round-robin along the permutation `order`, which stratifies by its sort key."""
    folds = np.empty(len(order), np.intp)
    folds[order] = np.arange(len(order)) % fold_count
    return folds


def assign_random_folds(row_count: int, fold_count: int, seed: int) -> np.ndarray:
    """Assign rows at random. Model files store only `seed`, so the result must never change."""
    return assign_folds_in_order(hash_to_uniform(np.arange(row_count), seed).argsort(), fold_count)


def assign_cluster_folds(codes: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Assign entire clusters, largest first to balance the folds, and equal sizes at random."""
    sizes = np.bincount(codes)
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    order = shuffled[np.argsort(-sizes[shuffled], kind="stable")]
    return assign_folds_in_order(order, fold_count)[codes]


def assign_time_folds(ranks: np.ndarray, fold_count: int, first_rank: int = 0) -> np.ndarray:
    """Assign contiguous blocks of dense time `ranks`. Ranks below `first_rank` get fold -1."""
    time_count = int(ranks.max()) + 1 - first_rank
    return np.maximum((ranks - first_rank) * min(fold_count, time_count) // time_count, -1)


def make_splits(folds: np.ndarray, *, forward: bool = False) -> list[Split]:
    """Test each fold against all others, or with `forward` against the earlier ones.

    A fold with no training row is omitted.
    """
    splits = (
        Split(np.flatnonzero(folds < k if forward else folds != k), np.flatnonzero(folds == k))
        for k in range(folds.max() + 1)
    )
    return [split for split in splits if len(split.train)]
