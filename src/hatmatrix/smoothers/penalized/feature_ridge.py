"""Ridge regression on nonlinear features of in-memory rows, with an unpenalized intercept."""

from typing import Any, NamedTuple, Self

import numpy as np

from hatmatrix.engine.design_block import DesignBlock, iter_batch_indices
from hatmatrix.engine.primitives.bspline import SquaredNorm
from hatmatrix.errors import OptionError, quote
from hatmatrix.model.operator import RowDiagnostics
from hatmatrix.model.smoother import is_number
from hatmatrix.records import Record
from hatmatrix.smoothers.in_memory import (
    InMemoryOperator,
    TrainingArrays,
    map_tasks,
    select_simplest_minimum,
)
from hatmatrix.smoothers.penalized.operator import PenalizedOperator, PenalizedSolution
from hatmatrix.smoothers.penalized.spectrum import Spectrum

_BATCH_ROWS = 2_048
_MAX_TASKS = 8


class FeatureModel(NamedTuple):
    """A solution, in the user's units, for the columns ``[1, feature_map(points) - mean]``."""

    feature_map: Any
    mean: np.ndarray
    solution: PenalizedSolution

    @classmethod
    def fit_reml(
        cls, feature_map: Any, arrays: TrainingArrays, rows: np.ndarray, alpha: float | None
    ) -> tuple[Self, float, float]:
        """Fit `rows`. Also return the penalty, tuned if None, and its score on the MSE scale."""
        weight = float(arrays.weights[rows].sum())
        y_mean = float(arrays.weights[rows] @ arrays.y[rows]) / weight
        # Subtracting a subsample's mean avoids cancellation in the cross-products.
        centre = feature_map(arrays.points[rows[:: len(rows) // 64 + 1]]).mean(axis=0)
        shift = np.append(centre, [y_mean, 0])

        def sum_products(task_rows: np.ndarray) -> np.ndarray:
            products = np.zeros((len(shift),) * 2)
            for batch in (task_rows[k] for k in iter_batch_indices(len(task_rows), 1, _BATCH_ROWS)):
                columns = np.ones((len(batch), len(shift)))
                columns[:, :-2], columns[:, -2] = feature_map(arrays.points[batch]), arrays.y[batch]
                columns -= shift
                columns *= np.sqrt(arrays.weights[batch])[:, None]
                products += columns.T @ columns
            return products

        tasks = np.array_split(rows, min(len(rows) // _BATCH_ROWS + 1, _MAX_TASKS))
        products = np.sum(map_tasks(sum_products, tasks, len(rows) - _BATCH_ROWS), axis=0)
        mean, squares = products[-1, :-2] / weight, products[-2, -2]
        variances, axes = np.linalg.eigh(products[:-2, :-2] - weight * np.outer(mean, mean))
        # A constant feature has a variance of zero, which rounding can make negative.
        variances = variances.clip(1e-18 * (weight + variances[-1]))
        directions = axes / np.sqrt(variances)
        scores = products[-2, :-2] @ directions
        spectrum = Spectrum(directions, scores, 1 / variances, squares - scores @ scores)
        alphas = np.logspace(-6, 5, 45) if alpha is None else np.array([float(alpha)])
        criteria = spectrum.compute_reml_criterion(alphas, max(len(rows) - 1, 1)) / weight
        best = select_simplest_minimum(criteria, squares / weight)
        slopes = spectrum.solve_ridge(alphas[best])
        slopes = slopes._replace(root=slopes.root / np.sqrt(arrays.weight_scale))
        solution = _add_intercept(slopes, y_mean + arrays.y_mean, weight * arrays.weight_scale)
        return cls(feature_map, centre + mean, solution), float(alphas[best]), float(criteria[best])

    def compute_forms(self, points: np.ndarray, norm: SquaredNorm | None = None) -> np.ndarray:
        """Return the predictions and the values of `norm`: shape (2, points)."""
        coefficients, forms = self.solution.coefficients, np.empty((2, len(points)))

        def fill_batch(rows: np.ndarray) -> None:
            centred = self.feature_map(points[rows]) - self.mean
            forms[0, rows] = coefficients[0] + centred @ coefficients[1:]
            if norm is not None:
                scores = centred @ norm.root[1:] + norm.root[0]
                forms[1, rows] = np.vecdot(scores, scores)

        map_tasks(fill_batch, iter_batch_indices(len(points), 1, _BATCH_ROWS))
        return forms

    def to_record(self) -> dict[str, Any]:
        return {"mean": self.mean, **self.solution.to_record()}

    @classmethod
    def from_record(cls, record: Record, feature_map: Any, width: int) -> Self:
        mean = record.get_floats("mean", (width,))
        if record.version > 1:
            return cls(feature_map, mean, PenalizedSolution.from_record(record, width + 1))
        weight, intercept = record.get("mass", float), record.get("level", float)
        record.check(0 < weight < np.inf and np.isfinite(intercept), "mass")
        scores, shrinkage = (record.get_floats(key, (width,)) for key in ("along", "shares"))
        root = record.get_floats("root", (width, width))
        slopes = PenalizedSolution(root @ scores, root, shrinkage)
        return cls(feature_map, mean, _add_intercept(slopes, intercept, weight))


def _add_intercept(slopes: PenalizedSolution, intercept: float, weight: float) -> PenalizedSolution:
    root = np.pad(slopes.root, (1, 0))
    root[0, 0] = weight**-0.5
    coefficients, shrinkage = np.append(intercept, slopes.coefficients), slopes.shrinkage
    return PenalizedSolution(coefficients, root, np.append(1.0, shrinkage))


def validate_alpha(alpha: float | None) -> None:
    if alpha is not None and not (is_number(alpha) and alpha > 0):
        raise OptionError(f"alpha must be positive, got {quote(alpha)}. Omit it to have it tuned.")


class FeatureRidgeOperator(InMemoryOperator, PenalizedOperator):
    batch_rows = _BATCH_ROWS

    def set_model(self, model: FeatureModel) -> None:
        self.model, self.solution = model, model.solution
        self.term_count = len(self.scaler.regressors)

    def expand_columns(self, matrix: DesignBlock) -> DesignBlock:
        centred = self.model.feature_map(self.scaler.transform(matrix)) - self.model.mean
        return DesignBlock(np.vstack([np.ones(matrix.size), centred.T]))

    def compute_forms(self, matrix: DesignBlock, norm: SquaredNorm | None) -> Any:
        return self.model.compute_forms(self.scaler.transform(matrix), norm)

    def compute_all_diagnostics(self) -> RowDiagnostics:
        arrays = self.arrays
        fitted, squares = self.model.compute_forms(arrays.points, self.leverage_norm)
        leverage = arrays.weights * arrays.weight_scale * squares
        return RowDiagnostics.from_loo_formula(arrays.y - (fitted - arrays.y_mean), leverage)
