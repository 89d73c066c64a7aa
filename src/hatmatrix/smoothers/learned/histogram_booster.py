"""scikit-learn's histogram booster, adapted to binned inputs and worker threads.

Every use of its private interface is in this file.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.ensemble import HistGradientBoostingRegressor
from threadpoolctl import ThreadpoolController

_openmp = ThreadpoolController().select(user_api="openmp")
_warning_filters_lock = threading.Lock()


class HistogramBooster(HistGradientBoostingRegressor):
    """It takes bin indices. `bin_counts` is 0 for a numeric feature, and factors come first."""

    bin_counts: np.ndarray

    def _preprocess_X(self, X: np.ndarray, *, reset: bool) -> Any:
        # The inherited encoder is slow, and imports pandas while other threads look for it.
        if not reset:
            return X.astype(float)
        self.n_features_in_, is_factor = X.shape[1], self.bin_counts > 0
        self.is_categorical_ = self._is_categorical_remapped = is_factor
        return X.astype(float), [np.arange(float(k)) if k else None for k in self.bin_counts]

    def _bin_data(self, *arguments: Any, **keywords: Any) -> Any:
        # It clears and restores the process's warning filters.
        with _warning_filters_lock:
            return super()._bin_data(*arguments, **keywords)

    def get_trees(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each tree's nodes, and the bitsets of the bins that factor splits send left."""
        return [(tree.nodes, tree.raw_left_cat_bitsets) for (tree,) in self._predictors]


@contextmanager
def configure_thread() -> Iterator[None]:
    """Skip validation and OpenMP, whose threads would compete with the workers and hang a fork."""
    with (
        _openmp.limit(limits=1),
        config_context(skip_parameter_validation=True, assume_finite=True),
    ):
        yield
