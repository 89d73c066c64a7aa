"""Each covariance estimator, applied to a fit with absorbed effects."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from hatmatrix.engine.accumulators import (
    AccumulatorFactory,
    CompositeAccumulator,
    MappedAccumulator,
)
from hatmatrix.engine.block import Block
from hatmatrix.inference.absorbed.clustering import Clustering
from hatmatrix.inference.absorbed.exact_clusters import ExactClusters, can_be_exact
from hatmatrix.inference.absorbed.large_clusters import LargeClusters
from hatmatrix.inference.covariance.classical import DESCRIPTION, Classical
from hatmatrix.inference.covariance.cluster import Cluster
from hatmatrix.inference.covariance.estimate import (
    CovarianceEstimate,
    WhitenedCovariance,
    format_coefficient_names,
    is_nonestimable,
)
from hatmatrix.inference.covariance.estimator import CovarianceEstimator
from hatmatrix.inference.covariance.groups import GroupSums
from hatmatrix.inference.covariance.hc import HC, LEVERAGE_POWERS
from hatmatrix.inference.covariance.scores import ScoreCovariance
from hatmatrix.inference.df.satterthwaite import Satterthwaite
from hatmatrix.linear.absorption.operator import AbsorbedOperator
from hatmatrix.linear.solver import Solution
from hatmatrix.records import Record
lazy from hatmatrix.inference.absorbed.rows import RowSandwich
lazy from hatmatrix.inference.covariance.bootstrap import Bootstrap

# One cluster that alone determines a direction has at least this leverage in the regressors.
_SUSPECT_LEVERAGE = 0.3
_SAMPLING_NOTE = (
    "With absorbed effects, the small-sample correction takes the sampling weights as precisions "
    "in its working model, so it differs slightly from that of a fit with dummies."
)


def estimate_covariance(estimator: CovarianceEstimator, model: Any) -> CovarianceEstimate:
    estimator.reject_sampling_weights(model)
    if isinstance(estimator, Classical) or not model.solution.rank:
        variance, rank = (
            model.sums_of_squares[2] / (model.residual_df or np.nan),
            model.solution.rank,
        )
        covariance = WhitenedCovariance(np.diag(np.full(rank, variance)), np.empty((0, rank)))
        description = DESCRIPTION if isinstance(estimator, Classical) else estimator.label
        estimate = CovarianceEstimate.from_covariance(
            model, estimator, covariance, model.residual_df, description
        )
    elif isinstance(estimator, HC):
        estimate = _estimate_by_row(estimator, model)
    elif isinstance(estimator, Cluster):
        estimate = (_estimate_cr1 if estimator.kind == "CR1" else _estimate_bias_reduced)(
            estimator, model
        )
    elif isinstance(estimator, Bootstrap):
        estimate = _run_bootstrap(estimator, model)
    else:
        estimate = estimator.estimate_in_pass(model, CompositeAccumulator)[0]
    if model.has_sampling_weights and estimate.satterthwaite:
        estimate.notes = [*estimate.notes, _SAMPLING_NOTE]
    # A held-out cluster would take its own effects with it.
    estimate.cluster_holdout = None
    return estimate


class AbsorbedSatterthwaite(Satterthwaite):
    """Without the rows, a contrast gets the smallest df of a coefficient."""

    def __init__(self, model: Any, estimator: Any, min_df: float) -> None:
        super().__init__(model)
        self._model, self._estimator, self._min_df = model, estimator, min_df

    @cached_property
    def units(self) -> Any:
        return make_units(self._estimator, self._model)

    def compute_df(self, contrast_sets: Sequence[np.ndarray]) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            return [self.units.compute_df(contrasts) for contrasts in contrast_sets]

    def read_units(self) -> Callable[..., Sequence[Any]]:
        raise TypeError("the df of an absorbed fit have no summary")

    def make_df_function(self, whitener: np.ndarray) -> Callable[[Any], float]:
        return lambda _: self._min_df

    def to_record(self) -> None:
        return None


def make_units(estimator: Any, model: AbsorbedOperator) -> Any:
    """Return the rows or the clusters over which `estimator` sums, adjusted for leverage."""
    if isinstance(estimator, HC):
        return RowSandwich(model, LEVERAGE_POWERS[estimator.kind])
    return _adjust_clusters(Clustering.from_column(model, estimator.columns[0]))


def _adjust_clusters(clustering: Clustering) -> ExactClusters | LargeClusters:
    return (ExactClusters if can_be_exact(clustering) else LargeClusters)(clustering)


def _attach_satterthwaite(estimate: CovarianceEstimate, units: Any = None) -> CovarianceEstimate:
    min_df = float(np.fmin.reduce(estimate.df, initial=np.inf))
    estimate.satterthwaite = AbsorbedSatterthwaite(estimate.model, estimate.estimator, min_df)
    if units is not None:
        estimate.satterthwaite.units = units
    return estimate


def load_estimate(estimator: Any, record: Record, model: Any) -> CovarianceEstimate:
    if not isinstance(estimator, HC | Cluster) and model.solution.rank:
        return estimator.load_estimate(record, model)
    estimate = CovarianceEstimate.from_record(record, model, estimator)
    has_own_df = getattr(estimator, "kind", None) in ("HC2", "HC3", "CR2")
    return _attach_satterthwaite(estimate) if has_own_df else estimate


def _estimate_by_row(estimator: HC, model: AbsorbedOperator) -> CovarianceEstimate:
    units, contrasts = make_units(estimator, model), model.solution.correlation_factor
    matrix, _, unit_part = units.sum_products(units.make_influence(np.eye(model.solution.rank)))
    values, vectors = np.linalg.eigh(unit_part)
    is_real = values > max(1e-12, 1e-14 * values.max())
    directions = (vectors[:, is_real] * np.sqrt(values[is_real])).T
    df: Any = model.residual_df or np.nan
    matrix = matrix * (model.totals.n / df if estimator.kind == "HC1" else 1.0)
    method, notes, is_adjusted = "", [], LEVERAGE_POWERS[estimator.kind] > 0
    if is_adjusted:
        with np.errstate(all="ignore"):
            df = np.minimum(units.compute_df(contrasts[:, None]), df)
        method += f", {'approximate ' * (not units.has_exact_df)}Satterthwaite df"
        if not model.leverage.is_exact:
            method += f", leverage from {model.leverage.projection_count} random projections"
    if (mask := is_nonestimable(contrasts, directions)).any():
        notes.append(
            f"The robust standard error of {format_coefficient_names(model, mask)} is NaN: the "
            "estimate depends on rows of leverage 1, whose error variance is not estimable. Merge "
            "rare levels, or pass cov='classical'."
        )
    covariance, description = (
        WhitenedCovariance(matrix, directions),
        estimator.format_description(method),
    )
    estimate = CovarianceEstimate.from_covariance(
        model, estimator, covariance, df, description, notes
    )
    return _attach_satterthwaite(estimate, units) if is_adjusted else estimate


def _estimate_bias_reduced(estimator: Cluster, model: AbsorbedOperator) -> CovarianceEstimate:
    clustering, is_cr2 = (
        Clustering.from_column(model, estimator.columns[0]),
        estimator.kind == "CR2",
    )
    units = _adjust_clusters(clustering)
    df: np.ndarray | float = clustering.count - 1.0
    covariance = WhitenedCovariance(
        units.compute_covariance(0.5 if is_cr2 else 1), units.nonestimable_directions
    )
    if is_cr2:
        with np.errstate(all="ignore"):
            df = units.compute_df(model.solution.correlation_factor[:, None])
    method = "Satterthwaite df" if is_cr2 else "G - 1 df"
    if isinstance(units, LargeClusters):
        method += "; approximate, from the residualized design"
    estimate = estimator.make_estimate(model, covariance, df, [clustering.count], method, [])
    return _attach_satterthwaite(estimate, units) if is_cr2 else estimate


def count_cr1_parameters(model: AbsorbedOperator, is_nested: np.ndarray) -> int:
    """Count as fixest does: one reference level for each factor, and no nested intercepts."""
    encoder = model.encoder
    sizes = np.array([len(index) for index in encoder.indexes])
    return (
        model.solution.rank + 1 + int((sizes - 1)[~is_nested].sum() + encoder.width - sizes.sum())
    )


class _TwoWayCluster(Cluster):
    """As in fixest, every term takes the smaller G, and negative eigenvalues become zero."""

    def make_cr1_estimate(
        self, model: Any, covariance: WhitenedCovariance, df: float, counts: Sequence[int]
    ) -> CovarianceEstimate:
        to_raw = model.solution.correlation_factor * model.solution.unscaled_se[:, None]
        # A negative variance is replaced by a one-way variance, which errs on the safe side.
        raw = to_raw @ covariance.matrix @ to_raw.T
        if np.isfinite(raw).all() and raw.diagonal().min() > 0:
            values, vectors = np.linalg.eigh(raw)
            if np.linalg.eigvalsh(covariance.matrix)[0] < 0 and values[0] < 0:
                negative = np.linalg.solve(to_raw, vectors * np.sqrt(-values.clip(max=0)))
                covariance = covariance._replace(matrix=covariance.matrix + negative @ negative.T)
        return super().make_cr1_estimate(model, covariance, df, counts)

    def compute_score_covariance(self, sums: Sequence[GroupSums]) -> ScoreCovariance:
        count = min(len(each.keys) for each in sums)
        first, second, both = (each.compute_cross_products() * count / (count - 1) for each in sums)
        return ScoreCovariance(first + second - both, count - 1, [first, second])


def _estimate_cr1(estimator: Cluster, model: AbsorbedOperator) -> CovarianceEstimate:
    clusterings = [Clustering.from_column(model, name) for name in estimator.columns]
    is_nested = np.logical_or.reduce([each.is_nested for each in clusterings])
    solution, n, clustering = model.solution, model.totals.n, clusterings[0]
    df = max(n - count_cr1_parameters(model, is_nested), 0)
    if len(clusterings) == 2:
        two_way = _TwoWayCluster(*estimator.columns)
        estimate = two_way.estimate_in_pass(model.with_residual_df(df), CompositeAccumulator)[0]
        estimate.estimator, estimate.model = estimator, model
        return estimate
    count, is_small = clustering.count, can_be_exact(clustering)
    scores, squares = clustering.sum_scores(solution.whitener.T if is_small else None)
    matrix = scores.T @ scores * (count / (count - 1) * (n - 1) / (df or np.nan))
    directions = np.empty((0, solution.rank))
    if not is_small:
        matrix = solution.whitener.T @ matrix @ solution.whitener
    elif squares.sum(axis=1).max() > _SUSPECT_LEVERAGE:
        directions = ExactClusters(clustering).nonestimable_directions
    return estimator.make_cr1_estimate(
        model, WhitenedCovariance(matrix, directions), count - 1, [count]
    )


class _InflatedOperator(AbsorbedOperator):
    """Its residuals are scaled by `factor`, for the df of the effects that a refit would take."""

    factor: float

    def scan_blocks(self, factory: AccumulatorFactory, extras: Mapping[str, Any] = {}) -> Any:
        inflate = partial(_inflate_residuals, self.solution, self.factor)
        return super().scan_blocks(partial(MappedAccumulator, inflate, factory), extras)


def _inflate_residuals(solution: Solution, factor: float, block: Block) -> Block:
    return replace(
        block, responses=block.responses + (factor - 1) * solution.compute_residuals(block)
    )


def _run_bootstrap(estimator: Bootstrap, model: AbsorbedOperator) -> CovarianceEstimate:
    """Resample the residualized rows, which is exact if every effect is nested in the clusters."""
    leverage, df = model.transform.added_df / model.totals.n, model.totals.n - model.solution.rank
    if estimator.cluster is not None:
        leverage = Clustering.from_column(model, estimator.cluster).mean_leverage
    inflated = _InflatedOperator.__new__(_InflatedOperator)
    vars(inflated).update(vars(model), factor=1 / math.sqrt(max(1 - leverage, 1e-6)), stored_df=df)
    estimate = estimator.estimate_in_pass(inflated, CompositeAccumulator)[0]
    estimate.model = model
    estimate.df = np.minimum(estimate.df, model.residual_df)
    if leverage:
        estimate.description += (
            f" of the residualized rows, with residuals times {inflated.factor:.3g}"
        )
    return estimate
