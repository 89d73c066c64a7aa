"""Run a bootstrap, and derive standard errors, intervals and p-values from its draws."""

import math
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from hatmatrix.engine.accumulators import ListAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.hc_weights import UNIT_LEVERAGE_THRESHOLD
from hatmatrix.engine.sampling import sample_row_indices
from hatmatrix.errors import LimitError, quote
from hatmatrix.inference.covariance import cluster_leverage, unit_leverage
from hatmatrix.inference.covariance.cluster import MIN_CLUSTERS
from hatmatrix.inference.covariance.cluster_compression import ClusterRows
from hatmatrix.inference.covariance.estimate import (
    CovarianceEstimate,
    WhitenedCovariance,
    format_coefficient_names,
    is_nonestimable,
)
from hatmatrix.inference.covariance.scores import make_single_group_notes
from hatmatrix.inference.resampling import multipliers, replicates
from hatmatrix.inference.resampling.multipliers import Multipliers
from hatmatrix.inference.resampling.pivots import BootstrapDeviations, RestrictedWildStatistics
from hatmatrix.inference.resampling.replicates import Draws, UnitReducer
from hatmatrix.inference.resampling.restricted import (
    MAX_RESTRICTED_CLUSTERS,
    RestrictedWildBootstrap,
)
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.linear.residual_pass import (
    ResidualPassOptions,
    ResidualStatistics,
    compute_residuals_and_leverages,
)
from hatmatrix.records import Record
lazy from hatmatrix.inference.covariance.bootstrap import Bootstrap

_MAX_MULTINOMIAL_UNITS = 2_000
_MAX_MULTIPLIERS = 1e12
_MAX_REFIT_WORK = 1e14


class BootstrapEstimate(CovarianceEstimate):
    """`pivot` gives the intervals and p-values, unless the t distribution does."""

    estimator: Bootstrap
    pivot: BootstrapDeviations | RestrictedWildStatistics | None = None

    @cached_property
    def draws(self) -> np.ndarray:
        return self.estimator.estimate(self.model).draws

    def compute_p_values(self, distances: np.ndarray) -> np.ndarray:
        if self.pivot is None:
            return super().compute_p_values(distances)
        return np.where(self.se > 0, self.pivot.compute_p_values(distances), np.nan)

    def compute_interval_offsets(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        if self.pivot is None:
            return super().compute_interval_offsets(level)
        lower, upper = np.where(self.se > 0, self.pivot.compute_interval_offsets(level), self.se)
        return lower, upper

    def compute_joint_p_value(self, contrasts: np.ndarray, distance: np.ndarray) -> float | None:
        if self.pivot is None or self.estimator.intervals is not None:
            return None
        clusters = cluster_leverage.read_clusters(
            self.model, self.estimator.cluster_columns[0], True
        )
        return RestrictedWildBootstrap(self.model, clusters.rows, self.estimator).compute_p_value(
            contrasts, distance
        )

    def to_record(self) -> dict[str, Any]:
        return {**super().to_record(), "pivot": self.pivot and self.pivot.to_record()}

    @classmethod
    def from_record(cls, record: Record, model: LeastSquaresOperator, *arguments: Any) -> Self:
        estimate = super().from_record(record, model, *arguments)
        if record.has("pivot"):
            record, shape = record.get_record("pivot"), (estimate.estimator.draws, len(estimate.se))
            if record.has("scale"):
                scale = record.get_floats("scale", shape[1:], finite=False)
                estimate.pivot = RestrictedWildStatistics(
                    record.get_floats("values", (5, *shape), False), scale
                )
            else:
                estimate.pivot = BootstrapDeviations(
                    record.get_floats("values", shape, finite=False)
                )
        return estimate


class _Population(NamedTuple):
    """The sampling units: rows, or the clusters that `cluster_rows` stand for."""

    units: UnitReducer
    size: int
    df: float
    nonestimable_directions: np.ndarray
    notes: list[str]
    cluster_rows: ClusterRows | None = None
    holdout: cluster_leverage.ClusterHoldout | None = None


def run_bootstrap(
    model: LeastSquaresOperator, cov: Bootstrap, statistics: ResidualStatistics
) -> BootstrapEstimate:
    solution = model.solution
    if cov.kind == "pairs" and cov.draws * solution.rank**3 > _MAX_REFIT_WORK:
        raise LimitError(
            f"draws={cov.draws:,} with {solution.rank:,} coefficients is past the limit of "
            f"{_MAX_REFIT_WORK:.0e} for draws × coefficients³. Pass fewer draws, or kind='wild', "
            "which needs no refit."
        )
    if cov.cluster is None:
        population = _make_row_population(model, cov, statistics)
    else:
        population = _make_cluster_population(model, cov.cluster)
    draws = _generate_draws(model, cov, statistics, population)
    deviations = np.where(
        draws.undetermined, np.nan, draws.deviations @ solution.correlation_factor.T
    )
    directions = population.nonestimable_directions
    estimable = ~is_nonestimable(solution.correlation_factor, directions) & (model.residual_df > 0)
    notes = [*population.notes, *_make_degeneracy_notes(model, draws.undetermined & estimable)]
    estimable &= (~draws.undetermined).sum(axis=0) > max(cov.draws // 2, 1)
    se = np.full(solution.rank, np.nan)
    se[estimable] = np.nanstd(deviations[:, estimable], axis=0, ddof=1)

    def to_design_order(values: np.ndarray) -> np.ndarray:
        result = np.full((cov.draws, len(model.design.names)), np.nan)
        result[:, model.design_indices] = values * solution.unscaled_se
        return result

    pivot: BootstrapDeviations | RestrictedWildStatistics | None = None
    intervals, rows = f"{cov.intervals or 't'} intervals", population.cluster_rows
    can_restrict = (
        cov.kind == "wild" and cov.intervals is None and population.size <= MAX_RESTRICTED_CLUSTERS
    )
    if draws.variances is not None:
        observed = replicates.compute_observed_variances(solution, population.units)
        ratios = observed / np.where(draws.variances > 0, draws.variances, np.nan)
        pivot = BootstrapDeviations(to_design_order(-deviations * np.sqrt(ratios)))
    elif cov.intervals == "percentile":
        pivot = BootstrapDeviations(to_design_order(deviations))
    elif rows is not None and can_restrict:
        pivot = RestrictedWildBootstrap(model, rows, cov).compute_statistics(estimable)
        intervals = "intervals and p-values with each hypothesis imposed"
    elif rows is not None and population.size < MIN_CLUSTERS:
        notes.append(
            f"With {population.size} clusters, these intervals undercover. Prefer CR2, or the "
            "wild bootstrap with its default intervals."
        )
    units = "" if rows is None else f" of {population.size:,} clusters by {quote(cov.cluster)}"
    estimate = BootstrapEstimate(
        model,
        cov,
        model.to_design_order(se * solution.unscaled_se),
        model.to_design_order(np.where(estimable, population.df, np.nan)),
        f"{cov.kind} bootstrap{units} ({cov.draws:,} draws, seed {cov.seed}; {intervals})",
        notes,
    )
    estimate.covariance = WhitenedCovariance(_compute_covariance(draws), directions)
    estimate.cluster_holdout, estimate.pivot = population.holdout, pivot
    estimate.draws = to_design_order(deviations) + model.to_design_order(solution.coefficients)
    return estimate


def _make_row_population(
    model: LeastSquaresOperator, cov: Bootstrap, statistics: ResidualStatistics
) -> _Population:
    n = model.totals.n
    if n * cov.draws > _MAX_MULTIPLIERS:
        raise LimitError(
            f"draws={cov.draws:,} with {n:,} rows is past the limit of {_MAX_MULTIPLIERS:.0e} for "
            "draws × rows. Pass fewer draws, or cov='HC3', which is equivalent at this size."
        )
    rows = None
    if cov.kind != "residual":
        rows = unit_leverage.find_unit_leverage_rows(model, statistics)
    directions = unit_leverage.compute_row_directions(model, rows)
    notes = unit_leverage.make_notes(
        model, rows, unit_leverage.find_affected_coefficients(model, rows)
    )
    return _Population(replicates.make_row_reducer(model), n, model.residual_df, directions, notes)


def _make_cluster_population(model: LeastSquaresOperator, name: str) -> _Population:
    clusters = cluster_leverage.read_clusters(model, name, stable=True)
    systems = cluster_leverage.compute_eigensystems(
        model.solution, clusters.rows, diagonalize=False
    )
    directions = cluster_leverage.find_single_cluster_directions(model.solution, systems)
    units, count = replicates.make_cluster_reducer(clusters.rows), len(clusters.response_sums.keys)
    notes = make_single_group_notes(model, directions, [name])
    holdout = cluster_leverage.summarize_holdout(model, clusters, systems)
    return _Population(units, count, count - 1, directions, notes, clusters.rows, holdout)


def _generate_draws(
    model: LeastSquaresOperator,
    cov: Bootstrap,
    statistics: ResidualStatistics,
    population: _Population,
) -> Draws:
    solution, units, count = model.solution, population.units, population.size
    request = cov.draws, cov.intervals == "studentized"
    if cov.kind == "pairs":
        counts = _make_count_multipliers(cov, population)
        return replicates.run_pairs_bootstrap(solution, units, counts, *request)
    df, options = max(model.residual_df, 1), ResidualPassOptions(solution)
    if cov.kind == "residual":
        sample = partial(_sample_residuals, options, multipliers.TABLE_SIZE / count)
        pool = np.concatenate(model.scan_blocks(partial(ListAccumulator, sample)))
        sigma = math.sqrt(statistics.rss / df)
        values = multipliers.make_empirical_multipliers(
            pool if len(pool) else np.zeros(1), sigma, cov.seed
        )
        units = replicates.make_row_reducer(model, _make_ones)
        return replicates.run_multiplier_bootstrap(solution, units, values, *request)
    signs = multipliers.make_sign_multipliers(count, cov.seed)
    if cov.cluster is None:
        units = replicates.make_row_reducer(model, partial(_standardize_residuals, options))
        return replicates.run_multiplier_bootstrap(solution, units, signs, *request)
    # CR1's correction for residuals being smaller than the errors.
    factor = count / (count - 1) * (model.totals.n - 1) / df
    draws = replicates.run_multiplier_bootstrap(solution, units, signs, *request)
    variances = None if draws.variances is None else draws.variances * factor
    return Draws(
        draws.deviations * math.sqrt(factor),
        draws.undetermined,
        draws.null_projection_sum,
        variances,
    )


def _make_count_multipliers(cov: Bootstrap, population: _Population) -> Multipliers:
    if population.size > _MAX_MULTINOMIAL_UNITS:
        return multipliers.make_poisson_multipliers(cov.seed)
    keys = np.array(population.units(_list_keys), np.int64)
    return multipliers.make_multinomial_multipliers(keys, cov.draws, cov.seed)


def _list_keys(rows: ClusterRows) -> list[int]:
    return np.unique(rows.keys).tolist()


def _make_ones(block: Block) -> np.ndarray:
    return np.ones(block.size)


def _standardize_residuals(
    options: ResidualPassOptions, block: Block, fill: float = 0.0
) -> np.ndarray:
    """Return e √(w / (1 - h)), and `fill` for a unit-leverage row."""
    residuals, leverages = compute_residuals_and_leverages(options, block)
    weights = 1.0 if block.weights is None else block.weights
    standardized = residuals * np.sqrt(weights / np.abs(1 - leverages))
    return np.where(leverages < UNIT_LEVERAGE_THRESHOLD, standardized, fill)


def _sample_residuals(options: ResidualPassOptions, rate: float, block: Block) -> np.ndarray:
    residuals = _standardize_residuals(options, block, np.nan)[
        sample_row_indices(block, min(rate, 1.0))
    ]
    return residuals[np.isfinite(residuals)]


def _compute_covariance(draws: Draws) -> np.ndarray:
    """Average each direction over the draws that determine it."""
    centred = draws.deviations - draws.deviations.mean(axis=0)
    missing_counts, vectors = np.linalg.eigh(draws.null_projection_sum)
    divisors = np.sqrt(np.maximum(len(centred) - 1 - missing_counts, 1))
    scaled = centred @ (vectors / divisors) @ vectors.T
    return scaled.T @ scaled


def _make_degeneracy_notes(model: LeastSquaresOperator, undetermined: np.ndarray) -> list[str]:
    if not undetermined.any():
        return []
    return [
        f"{undetermined.any(axis=1).sum():,} of {len(undetermined):,} resamples were degenerate: "
        f"they do not determine {format_coefficient_names(model, undetermined.any(axis=0))}. Each "
        "standard error uses the draws that determine its coefficient, and requires over half. "
        "The wild bootstrap has no degenerate draws."
    ]
