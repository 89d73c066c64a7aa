"""Least squares with a quadratic penalty, as in `Ridge`, `Spline`, `KernelRidge` and `Network`.

With G the weighted cross-products of the columns z and P the penalty, everything follows from
A = (G + P)⁻¹. At a fixed penalty, e / (1 - h) is exactly the leave-one-out residual.
"""

from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.engine.block import Block, GramAccumulator
from hatmatrix.engine.design_block import DesignBlock, iter_batch_indices
from hatmatrix.engine.primitives.bspline import SquaredNorm
from hatmatrix.linear.projection import Projection
from hatmatrix.model.operator import BlockFunction, Operator, RowDiagnostics, RowFunction
from hatmatrix.records import Record
from hatmatrix.smoothers.penalized.additivity import InteractionProbe

UNDETECTED_DF = 3.0
"""Tuning often removes a signal whose mean square is below this many times σ² / n."""


class PenalizedSolution(NamedTuple):
    """A solved problem in q columns.

    `root`, of shape (q, r), times its transpose is A. Its columns are orthogonal on the training
    rows, and their squared norms there are `shrinkage`, the eigenvalues of the hat matrix. Until
    `diagonalize` is called, which a fit without intervals never needs, they may be oblique: then
    `shrinkage` is the matrix of their inner products.
    """

    coefficients: np.ndarray
    root: np.ndarray
    shrinkage: np.ndarray

    def diagonalize(self) -> Self:
        if self.shrinkage.ndim == 1:
            return self
        values, axes = np.linalg.eigh(self.shrinkage)
        return self._replace(root=self.root @ axes, shrinkage=values.clip(0, 1))

    def to_record(self) -> dict[str, Any]:
        coefficients, root, shrinkage = self.diagonalize()
        return {"coefficients": coefficients, "root": root, "shares": shrinkage}

    @classmethod
    def from_record(cls, record: Record, width: int) -> Self:
        skip = int(record.version == 1)  # Format 1 has a row of zeros for the response.
        root = record.get_floats("root", (skip + width, None))[skip:]
        shrinkage = record.get_floats("shares", root.shape[1:])
        record.check(len(shrinkage) <= width and (shrinkage >= 0).all(), "shares")
        return cls(record.get_floats("coefficients", (skip + width,))[skip:], root, shrinkage)


class PenalizedOperator(Operator):
    solution: PenalizedSolution
    term_count: int
    response_centre = 0.0
    interaction_probe: InteractionProbe | None = None
    debiasing_steps = 4.0
    batch_rows = 1 << 62
    """The most rows whose expanded columns are held at once."""

    def expand_columns(self, matrix: DesignBlock) -> DesignBlock:
        """Return the columns z of some rows."""
        return matrix

    def compute_forms(
        self, matrix: DesignBlock, norm: SquaredNorm | None
    ) -> tuple[np.ndarray, Any]:
        """Return the predictions less `response_centre`, and `norm` of z if one is passed."""
        columns = self.expand_columns(matrix)
        return columns.multiply(self.solution.coefficients), norm and norm(columns)

    def compute_cross_products(self, matrix: DesignBlock, weights: np.ndarray) -> np.ndarray:
        products = GramAccumulator(len(self.solution.root))
        products.add(self.expand_columns(matrix), weights)
        return products.finish()

    def predict(self, new: DesignBlock) -> np.ndarray:
        return self.compute_forms(new, None)[0] + self.response_centre

    def compute_unscaled_variance(self, new: DesignBlock) -> np.ndarray:
        return self.compute_forms(new, self._variance_norm)[1]

    def make_weight_function(self, new: DesignBlock) -> BlockFunction:
        weights = Projection(self.solution.root, self.expand_columns).make_weight_function(new)
        return lambda block: (
            weights(block)
            if block.size <= self.batch_rows
            else np.hstack([weights(batch) for batch in block.iter_batches(self.batch_rows)])
        )

    def sum_rows(self, new: DesignBlock, coefficients: np.ndarray) -> np.ndarray:
        batches = iter_batch_indices(new.size, 1, min(self.batch_rows, new.size))
        sums = (
            self.expand_columns(new.take(rows)).multiply_transposed(coefficients.T[rows]).T
            for rows in batches
        )
        return np.asarray(sum(sums))

    def make_sum_weight_function(self, sums: np.ndarray) -> BlockFunction:
        return partial(self._compute_weights, sums @ self.solution.root @ self.solution.root.T)

    def make_debiased_weight_function(self, sums: np.ndarray) -> BlockFunction:
        # Each refit to the residuals multiplies a direction's bias by 1 - shrinkage.
        _, root, shrinkage = self.solution.diagonalize()
        shrinkage = shrinkage.clip(1e-12, 1)
        factors = (1 - (1 - shrinkage) ** self.debiasing_steps) / shrinkage
        return partial(self._compute_weights, sums @ root * factors @ root.T)

    def _compute_weights(self, directions: np.ndarray, block: Block) -> np.ndarray:
        projection = Projection(self.solution.root, self.expand_columns)
        batches = block.iter_batches(self.batch_rows)
        return np.hstack([projection.compute_weights(directions, batch) for batch in batches])

    def fit_responses(self, responses: BlockFunction) -> RowFunction:
        return Projection(self.solution.root, self.expand_columns).fit_responses(self, responses)

    def compute_row_diagnostics(self, block: Block) -> RowDiagnostics:
        fitted, leverage = self.compute_forms(block.matrix, self.leverage_norm)
        if block.weights is not None:
            leverage *= block.weights
        return RowDiagnostics.from_loo_formula(
            block.response - self.response_centre - fitted, leverage
        )

    def estimate_mean_squared_error(self, new: DesignBlock, error_variance: Any) -> np.ndarray:
        # The sandwich is noisy where few rows have weight, so the model-based variance is a floor.
        variance = self.compute_unscaled_variance(new) * error_variance
        if (terms := self.mse_terms) is None:
            return variance
        return np.maximum(self.compute_forms(new, terms[0])[1] + terms[1], variance)

    @cached_property
    def leverage_norm(self) -> SquaredNorm:
        return SquaredNorm(self.solution.root)

    @cached_property
    def _variance_norm(self) -> SquaredNorm:
        _, root, shrinkage = self.solution.diagonalize()
        return SquaredNorm(root * np.sqrt(shrinkage))

    @cached_property
    def mse_terms(self) -> tuple[SquaredNorm, float] | None:
        """A norm and a constant whose sum estimates the squared error of the mean at z.

        The norm adds the HC3 sandwich, the prior expectation of the squared bias (Nychka, 1988)
        and the squared plug-in bias. The constant allows for signal that tuning has removed, and
        for the interactions that an additive fit omits.
        """
        if not self.has_rows or self.mean_interval_refusal:
            return None
        meat, score, products, press, total_weight, n = self.scan_blocks(
            partial(ReduceAccumulator, self._sum_scores)
        )
        _, root, shrinkage = self.solution.diagonalize()
        bias, variance = score @ root, press / n
        inner = root.T @ meat @ root + np.diag(variance * (1 - shrinkage)) + np.outer(bias, bias)
        values, vectors = np.linalg.eigh(inner)
        df = UNDETECTED_DF * self.term_count**0.5 * (1 - shrinkage.min(initial=1))
        squares, probe = df * variance, self.interaction_probe
        squares += min(probe.estimate_sum_of_squares(products), press) if probe else 0.0
        return SquaredNorm(root @ vectors * np.sqrt(values.clip(0))), squares / total_weight

    def _sum_scores(self, block: Block) -> tuple[Any, ...]:
        meat = score = products = press = total_weight = 0.0
        for batch in block.iter_batches(self.batch_rows):
            residual, _, held_out = self.compute_row_diagnostics(batch)
            mass = np.ones(batch.size) if batch.total_weights is None else batch.total_weights
            squares = mass * np.nan_to_num(held_out) ** 2
            weights = squares if batch.weights is None else squares * batch.weights
            meat = meat + self.compute_cross_products(batch.matrix, weights)
            columns = self.expand_columns(batch.matrix)
            score = score + columns.multiply_transposed(mass * residual)
            if probe := self.interaction_probe:
                variances = mass * residual * np.nan_to_num(held_out)
                variances *= 1.0 if batch.weights is None else batch.weights
                products = products + probe.sum_products(columns, residual, mass, variances)
            press, total_weight = press + squares.sum(), total_weight + mass.sum()
        n = block.size if block.counts is None else block.counts.sum()
        return meat, score, products, press, total_weight, n
