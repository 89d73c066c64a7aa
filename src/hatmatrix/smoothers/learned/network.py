"""A neural network that predicts by a ridge regression on its last hidden layer."""

import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
lazy from scipy.spatial.distance import cdist
lazy from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.neural_network import MLPRegressor

from hatmatrix.engine.block import Block
from hatmatrix.engine.layout import Layout
from hatmatrix.engine.threads import limit_blas_threads
from hatmatrix.errors import OptionError, quote
from hatmatrix.formula.design import Design
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.model.folds import Split, assign_random_folds, make_splits
from hatmatrix.model.operator import RowDiagnostics
from hatmatrix.model.smoother import Smoother
from hatmatrix.records import Record
from hatmatrix.smoothers.feature_scaler import FeatureScaler
from hatmatrix.smoothers.in_memory import TrainingArrays, map_tasks
from hatmatrix.smoothers.learned.quantization import (
    quantize_values,
    quantize_weights,
    sample_indices,
)
from hatmatrix.smoothers.penalized.feature_ridge import (
    FeatureModel,
    FeatureRidgeOperator,
    validate_alpha,
)
from hatmatrix.smoothers.penalized.operator import PenalizedOperator

MAX_LAYERS, MAX_UNITS = 8, 1_024
_FOLD_COUNT = 4
_MAX_TRAINING_ROWS = 20_000
_WEIGHT_DECAY = 3.0
_warning_filters_lock = threading.Lock()


@dataclass(frozen=True)
class Network(Smoother):
    """A network of tanh units. scikit-learn trains it, on at most 20,000 random rows.

    Parameters
    ----------
    hidden : int or sequence of int
        The number of units in each hidden layer.
    alpha : float, optional
        The penalty of the ridge regression on the last hidden layer, which uses all the rows. By
        default it is tuned by REML.
    iterations : int
        The maximum number of L-BFGS iterations.
    seed : int
    """

    complexity_rank = 3

    hidden: int | Sequence[int] = (32,)
    alpha: float | None = None
    iterations: int = 100
    seed: int = 0

    def __post_init__(self) -> None:
        sizes: Any = self.hidden if isinstance(self.hidden, list | tuple) else [self.hidden]
        valid = (
            isinstance(k, Integral) and k is not True and 0 < int(k) <= MAX_UNITS for k in sizes
        )
        if not (0 < len(sizes) <= MAX_LAYERS and all(valid)):
            raise OptionError(
                f"hidden must list up to {MAX_LAYERS} layers of 1 to {MAX_UNITS:,} units, such as "
                f"(32, 16), got {quote(self.hidden)}."
            )
        object.__setattr__(self, "hidden", tuple(map(int, sizes)))
        validate_alpha(self.alpha)
        self._validate_integer("iterations", 1, 100_000)
        self._validate_integer("seed", 0)

    def fit(self, rows: ModelFrame) -> NetworkOperator:
        arrays = TrainingArrays.read_frame(rows, "Network")
        (layers,) = _train_networks(self, arrays, [np.arange(arrays.n)])
        model, alpha, _ = FeatureModel.fit_reml(layers, arrays, np.arange(arrays.n), self.alpha)
        operator = NetworkOperator(rows.design, rows.layout, rows, arrays.scaler)
        return operator.set_network(self, model, alpha).attach_arrays(arrays)


class _Layers(NamedTuple):
    """The hidden layers. Each is a matrix of weights, with the biases as its last row."""

    matrices: list[np.ndarray]

    def __call__(self, points: np.ndarray) -> np.ndarray:
        for matrix in self.matrices:
            points = np.tanh(points @ matrix[:-1] + matrix[-1])
        return points


def _train_networks(settings: Network, arrays: TrainingArrays, samples: list) -> list[_Layers]:
    with _warning_filters_lock, limit_blas_threads(), warnings.catch_warnings():
        # Stopping at `iterations` is intended, and the out-of-sample RMSE measures the result.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return map_tasks(partial(_train_network, settings, arrays), samples, arrays.n)


def _train_network(settings: Network, arrays: TrainingArrays, rows: np.ndarray) -> _Layers:
    rows = rows[sample_indices(len(rows), _MAX_TRAINING_ROWS, settings.seed + 1)]
    x, weights = quantize_values(arrays.points[rows], 10), quantize_weights(arrays.weights[rows])
    y = quantize_values(arrays.y[rows] / (np.sqrt(arrays.variance) or 1.0), 10)
    # Weight decay is a prior on the weights, so it is proportional to the error variance.
    estimator = MLPRegressor(
        hidden_layer_sizes=settings.hidden,
        activation="tanh",
        solver="lbfgs",
        alpha=_WEIGHT_DECAY * _estimate_error_variance(x, y, weights) * weights.mean(),
        max_iter=settings.iterations,
        tol=1e-6,
        random_state=settings.seed,
    ).fit(x, y, sample_weight=weights)
    pairs = zip(estimator.coefs_[:-1], estimator.intercepts_[:-1], strict=True)
    return _Layers([np.vstack(pair) for pair in pairs])


def _estimate_error_variance(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    """Return half the mean squared difference between nearest neighbours, for a standardized y."""
    rows = np.arange(0, len(y), len(y) // 500 + 1)
    distances = cdist(x[rows], x, "sqeuclidean")
    distances[np.arange(len(rows)), rows] = np.inf
    squares = (y[rows] - y[distances.argmin(axis=1)]) ** 2
    return float(np.clip(np.average(squares, weights=weights[rows]) / 2, 1e-4, 1.0))


class NetworkOperator(FeatureRidgeOperator):
    kind = "network"
    cv_method = "four-fold RMSE, each fold training its own network"

    def set_network(self, requested: Network, model: FeatureModel, alpha: float) -> Self:
        self.set_model(model)
        self._requested, self.settings = requested, replace(requested, alpha=alpha)
        self.method = f"Neural network ({' + '.join(map(str, self.settings.hidden))} hidden units)"
        return self

    def _make_splits(self) -> list[Split]:
        return make_splits(assign_random_folds(self.arrays.n, _FOLD_COUNT, self.settings.seed))

    @cached_property
    def _fold_layers(self) -> list[_Layers]:
        """The folds' networks. A model file holds them, since retraining is not reproducible."""
        return _train_networks(self._requested, self.arrays, [s.train for s in self._make_splits()])

    def compute_leverages(self, block: Block) -> np.ndarray:
        return PenalizedOperator.compute_row_diagnostics(self, block).leverage

    def compute_all_diagnostics(self) -> RowDiagnostics:
        arrays, held_out = self.arrays, np.full(self.arrays.n, np.nan)
        for layers, (train, test) in zip(self._fold_layers, self._make_splits(), strict=False):
            model, _, _ = FeatureModel.fit_reml(layers, arrays, train, self._requested.alpha)
            predictions, _ = model.compute_forms(arrays.points[test])
            held_out[test] = arrays.y[test] - (predictions - arrays.y_mean)
        return RowDiagnostics(*super().compute_all_diagnostics()[:2], held_out)

    def to_record(self) -> dict[str, Any]:
        return self.scaler.to_record() | {
            "settings": self._requested.as_dict(),
            "alpha": self.settings.alpha,
            "networks": [
                {f"layer {k}": matrix for k, matrix in enumerate(layers.matrices)}
                for layers in (self.model.feature_map, *self._fold_layers)
            ],
            "readout": self.model.to_record(),
        }

    @classmethod
    def from_record(
        cls, record: Record, design: Design, layout: Layout, rows: ModelFrame | None
    ) -> Self:
        operator = cls(design, layout, rows, FeatureScaler.from_record(record, design, layout))
        settings: Any = Network(**record.get("settings", dict))
        sizes, records = [operator.scaler.width, *settings.hidden], record.get_records("networks")
        record.check(0 < len(records) <= 1 + _FOLD_COUNT, "networks")
        shapes = [(inputs + 1, units) for inputs, units in pairwise(sizes)]
        layers, *operator._fold_layers = (
            _Layers([item.get_floats(f"layer {k}", shape) for k, shape in enumerate(shapes)])
            for item in records
        )
        model = FeatureModel.from_record(record.get_record("readout"), layers, sizes[-1])
        return operator.set_network(settings, model, record.get("alpha", float))
