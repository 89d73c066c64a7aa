"""The standard error of a fitted mean, which includes its estimated effects."""

from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from hatmatrix.engine.accumulators import MappedAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock, iter_batch_indices
from hatmatrix.errors import LimitError
from hatmatrix.inference.absorbed.clustering import Clustering
from hatmatrix.inference.absorbed.estimate import count_cr1_parameters
from hatmatrix.inference.absorbed.exact_clusters import ExactClusters, can_be_exact
from hatmatrix.inference.absorbed.rows import RowSandwich
from hatmatrix.inference.covariance.estimate import CovarianceEstimate
from hatmatrix.inference.covariance.hc import LEVERAGE_POWERS
from hatmatrix.inference.covariance.scores import ScoreAccumulator
from hatmatrix.linear.absorption.operator import AbsorbedOperator
from hatmatrix.linear.solver import Solution
from hatmatrix.model.operator import BlockFunction

_MAX_WEIGHTS = 5e9


class MeanErrors:
    """A robust variance is a sum over the prediction's weights, so each batch takes a pass."""

    def __init__(self, estimate: CovarianceEstimate) -> None:
        self._estimate, self._model = estimate, cast(AbsorbedOperator, estimate.model)
        self._dependence = estimate.estimator.dependence
        self._kind = getattr(estimate.estimator, "kind", "")

    def __call__(self, rows: DesignBlock) -> tuple[np.ndarray, np.ndarray | float]:
        model = self._model
        df: Any
        if not rows.sparse_width:
            variances, df = self._estimate.compute_contrast_statistics(
                rows.dense.T @ model.solution.whitener
            )
            return np.sqrt(variances), df
        if self._estimate.estimator.assumes_homoskedasticity:
            variances = model.compute_unscaled_variance(rows) + model.make_added_variance()(rows)
            df = model.residual_df or np.nan
            return np.sqrt(variances * model.sums_of_squares[2] / df), df
        if self._has_nested_effects():
            return np.full(rows.size, np.nan), np.nan
        if rows.size * model.totals.row_count > _MAX_WEIGHTS:
            raise LimitError(
                f"robust intervals for {rows.size:,} means sum {model.totals.row_count:,} weights "
                f"each, above the limit of {_MAX_WEIGHTS:.0e} in total. Pass fewer new rows, or "
                "method='classical'."
            )
        compute = self._compute_by_group if self._dependence else self._compute_by_row
        width = min(model.layout.block_rows, model.totals.row_count)
        parts = [
            compute(rows.take(batch)) for batch in iter_batch_indices(rows.size, width, 1 << 21)
        ]
        variances, df = map(np.concatenate, zip(*parts, strict=True))
        return np.sqrt(variances), df

    def _has_nested_effects(self) -> bool:
        """The residuals of a group that has its own effect do not measure that effect's error."""
        names = self._dependence.required_columns if self._dependence else ()
        if any(factor.label in names for factor in self._model.encoder.factors):
            return True
        return any(each.is_nested.any() for each in self._clusterings)

    @cached_property
    def _clusterings(self) -> list[Clustering]:
        columns = self._dependence.required_columns if self._dependence else {}
        return [Clustering.from_column(self._model, *column) for column in columns.items()]

    @cached_property
    def _exact_clusters(self) -> ExactClusters | None:
        is_exact = self._kind in ("CR2", "CR3") and can_be_exact(self._clusterings[0])
        return ExactClusters(self._clusterings[0]) if is_exact else None

    @cached_property
    def _rows(self) -> RowSandwich:
        return RowSandwich(self._model, LEVERAGE_POWERS.get(self._kind, 2))

    def _compute_by_row(self, rows: DesignBlock) -> tuple[np.ndarray, np.ndarray]:
        model, influence = self._model, partial(_unweight, self._model.make_weight_function(rows))
        variances, traces, unit_parts = self._rows.sum_products(influence, is_diagonal=True)
        df = np.full(rows.size, float(model.residual_df or np.nan))
        if self._kind == "HC1":
            variances = variances * model.totals.n / df
        elif self._kind != "HC0":
            df = np.clip(traces**2 / self._rows.sum_pair_terms(influence, influence), 1, df)
        return np.where(unit_parts > 1e-12 * traces, np.nan, variances), df

    def _compute_by_group(self, rows: DesignBlock) -> tuple[np.ndarray, np.ndarray]:
        model, dependence = self._model, self._dependence
        assert dependence is not None
        if (exact := self._exact_clusters) and (rows.index < model.encoder.width).all():
            whitened = rows._replace(dense=model.solution.whitener.T @ rows.dense)
            variances, df = exact.compute_mean_statistics(
                whitened, 0.5 if self._kind == "CR2" else 1
            )
            return variances, df if self._kind == "CR2" else 0 * df + self._clusterings[0].count - 1
        measure = partial(_make_scores, model.solution, model.make_weight_function(rows))
        accumulator = partial(MappedAccumulator, measure, partial(ScoreAccumulator, dependence))
        meat = dependence.compute_score_covariance(
            model.scan_blocks(accumulator, dependence.required_columns)
        )
        n, variances = model.totals.n, meat.matrix.diagonal()
        if meat.one_way:
            variances = np.where(variances < 0, np.maximum(*meat.one_way).diagonal(), variances)
        factor = n / (model.residual_df or np.nan)
        if dependence.cluster_columns:
            factor = (n - 1) / (n - count_cr1_parameters(model, self._clusterings[0].is_nested))
        return variances * factor, np.full(rows.size, meat.df)


def _unweight(compute_weights: BlockFunction, block: Block) -> np.ndarray:
    weights = compute_weights(block)
    return weights if block.total_weights is None else weights / block.total_weights


def _make_scores(
    solution: Solution, compute_weights: BlockFunction, block: Block
) -> tuple[Any, ...]:
    return (
        block,
        DesignBlock(compute_weights(block)),
        solution.compute_residuals(block),
        np.zeros(block.size),
    )
