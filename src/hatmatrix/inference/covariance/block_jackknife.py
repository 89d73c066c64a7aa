"""A jackknife that deletes one of G contiguous blocks of times: CR3 on the blocks × (G - 1) / G.

Each contrast has its own G, with G - 1 df: a block must span several correlation times of the
contrast's scores. Deleting a block says little about a direction that it alone determines, such as
a late step or a holiday dummy, so the variance of such a direction is pooled over all times.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from hatmatrix.engine.accumulators import MappedAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.quadratic_form import make_quadratic_form
from hatmatrix.inference.covariance import cluster_leverage
from hatmatrix.inference.covariance.cluster_compression import (
    ClusterRows,
    CompressionAccumulator,
    make_cluster_rows,
)
from hatmatrix.inference.covariance.estimate import (
    CovarianceEstimate,
    MeanFunction,
    WhitenedCovariance,
    is_nonestimable,
    to_hotelling,
)
from hatmatrix.inference.covariance.groups import group_by_time
from hatmatrix.inference.covariance.persistence import PeriodSums, Persistence
from hatmatrix.inference.covariance.scores import make_single_group_notes
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.linear.solver import Solution
from hatmatrix.records import Record
lazy from hatmatrix.inference.absorbed.large_clusters import adjust_time_blocks
lazy from hatmatrix.inference.covariance.hac import HAC

_MIN_BLOCKS = 3
_CORRELATION_TIMES_PER_BLOCK = 3


def list_block_counts(time_count: int, max_count: float = 0) -> np.ndarray:
    """Return the candidate values of G, ascending, up to 1.5 √T or else `max_count`.

    A geometric grid limits the number of covariance matrices to compute and to save.
    """
    counts = [max(int(1.5 * math.sqrt(time_count)), _MIN_BLOCKS)]
    while counts[0] > _MIN_BLOCKS:
        counts.insert(0, counts[0] * 3 // 4)
    while counts[-1] < max_count:
        counts.append(counts[-1] * 4 // 3)
    return np.unique(np.minimum(counts, time_count))


def select_block_counts(
    counts: np.ndarray, time_count: int, rho: Any, preferred_count: int = 0
) -> np.ndarray:
    """Return the largest of `counts` that suits each score autocorrelation, or the smallest."""
    rho = np.maximum(rho, 0)
    effective_size = time_count * (1 - rho) / (1 + rho)
    # Blocks lengthen with the series, so that the bias vanishes even if scores are not AR(1).
    limits = np.maximum(1.7 * np.sqrt(effective_size), preferred_count)
    limits = np.minimum(limits, effective_size / _CORRELATION_TIMES_PER_BLOCK)
    return counts[np.maximum(counts.searchsorted(limits, "right") - 1, 0)]


class BlockJackknifeEstimate(CovarianceEstimate):
    """Holds a matrix for each block count. `covariance` has the largest count in the table."""

    estimator: HAC
    persistence: Persistence
    matrices: dict[int, np.ndarray]

    @classmethod
    def from_periods(cls, estimator: HAC, periods: PeriodSums) -> Self:
        model, solution = periods.model, periods.model.solution
        persistence, directions = periods.measure_persistence(), periods.find_absorbed_directions()
        time_count = persistence.time_count
        rho = persistence.compute_autocorrelation(solution.correlation_factor)
        counts = select_block_counts(list_block_counts(time_count), time_count, rho)
        estimable = ~is_nonestimable(solution.correlation_factor, directions)
        used = sorted(set(counts[estimable].tolist())) or [min(_MIN_BLOCKS, time_count)]
        blocks = f"{used[0]:,} to " * (len(used) > 1) + f"{used[-1]:,} blocks"
        description = estimator.format_description(f"block jackknife, {blocks}", time_count)
        notes = make_single_group_notes(model, directions, [estimator.time])
        estimate = cls(model, estimator, np.empty(0), np.empty(0), description, notes)
        estimate.persistence = persistence
        estimate.matrices = _compute_matrices(periods, persistence, used)
        estimate.covariance = WhitenedCovariance(estimate.matrices[used[-1]], directions)
        variances, df = estimate.compute_contrast_statistics(solution.correlation_factor)
        estimate.se = model.to_design_order(np.sqrt(variances) * solution.unscaled_se)
        estimate.df = model.to_design_order(df)
        return estimate

    def compute_contrast_statistics(self, contrasts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lengths = np.linalg.norm(contrasts, axis=1, keepdims=True)
        units = contrasts / np.where(lengths > 0, lengths, 1.0)
        counts = self._select_counts(self.persistence.compute_autocorrelation(units)) * 1.0
        counts[is_nonestimable(units, self.covariance.nonestimable_directions)] = np.nan
        variances = np.full(len(contrasts), np.nan)
        for count, matrix in self._get_matrices(counts[np.isfinite(counts)]).items():
            selected = contrasts[counts == count]
            variances[counts == count] = np.maximum(np.vecdot(selected @ matrix, selected), 0)
        return variances, counts - 1

    def _make_mean_function(self) -> MeanFunction:
        whitener, matrices = self.model.solution.whitener, self._get_reachable_matrices()
        moments = self.persistence.moments if len(matrices) > 1 else ()
        moment_forms, variance_forms = (
            [make_quadratic_form(whitener @ matrix @ whitener.T) for matrix in each]
            for each in (moments, matrices.values())
        )
        forms = dict(zip(matrices, variance_forms, strict=True))
        compute = partial(_compute_mean_statistics, self.persistence, moment_forms, forms)
        return self._mask_nonestimable(compute)

    def compute_joint_covariance(self, contrasts: np.ndarray) -> np.ndarray:
        count = self._select_joint_count(contrasts)
        return contrasts @ self._get_matrices([count])[count] @ contrasts.T

    def compute_joint_df(self, hypotheses: Sequence[np.ndarray]) -> list[tuple[float, float]]:
        return [to_hotelling(self._select_joint_count(each) - 1, len(each)) for each in hypotheses]

    def _select_joint_count(self, contrasts: np.ndarray) -> int:
        """Suit the most persistent contrast in the span, but keep 2 denominator df or more."""
        q, persistence = len(contrasts), self.persistence
        if q == 1:
            return int(self._select_counts(persistence.compute_autocorrelation(contrasts))[0])
        axes = np.linalg.eigh(contrasts @ persistence.moments[1] @ contrasts.T).eigenvectors.T
        rho = persistence.compute_autocorrelation(axes @ contrasts).max()
        counts = list_block_counts(persistence.time_count, 3 * q)
        counts = counts[counts >= min(q + 2, counts[-1])]
        return int(select_block_counts(counts, persistence.time_count, rho, 3 * q))

    def _select_counts(self, rho: Any) -> np.ndarray:
        time_count = self.persistence.time_count
        return select_block_counts(list_block_counts(time_count), time_count, rho)

    def _get_matrices(self, counts: Iterable[Any]) -> dict[int, np.ndarray]:
        required = sorted(set(map(int, counts)))
        if missing := [count for count in required if count not in self.matrices]:
            with self.model.layout.configure_execution():
                periods = PeriodSums(self.model, self.estimator.time)
                self.matrices |= _compute_matrices(periods, self.persistence, missing)
        return {count: self.matrices[count] for count in required}

    def _get_reachable_matrices(self) -> dict[int, np.ndarray]:
        """Return the matrix of every block count that a single contrast can select."""
        persistence = self.persistence
        is_panel = len(persistence.moments) > 2
        rho = (
            1.0 if is_panel else abs(persistence.correct_bias(persistence.residual_autocorrelation))
        )
        counts = list_block_counts(persistence.time_count)
        return self._get_matrices(counts[counts >= self._select_counts(rho)])

    def to_record(self) -> dict[str, Any]:
        matrices = self._get_reachable_matrices()
        jackknife = {
            "time_count": self.persistence.time_count,
            "residual_autocorrelation": self.persistence.residual_autocorrelation,
            "moments": self.persistence.moments,
            "block_counts": list(matrices),
            "matrices": np.array(list(matrices.values())),
        }
        return {**super().to_record(), "jackknife": jackknife}

    @classmethod
    def from_record(cls, record: Record, model: LeastSquaresOperator, *arguments: Any) -> Self:
        estimate = super().from_record(record, model, *arguments)
        record, rank = record.get_record("jackknife"), model.solution.rank
        counts = record.get_tuple("block_counts", int)
        estimate.persistence = time_count, rho, moments = Persistence(
            record.get("time_count", int),
            record.get("residual_autocorrelation", float),
            record.get_floats("moments", (None, rank, rank)),
        )
        record.check(2 <= time_count <= model.totals.row_count, "time_count")
        record.check(abs(rho) <= 1 and len(moments) in (2, 4), "moments")
        matrices = record.get_floats("matrices", (len(counts), rank, rank), finite=False)
        estimate.matrices = dict(zip(counts, matrices, strict=True))
        return estimate


def _compute_mean_statistics(
    persistence: Persistence,
    moment_forms: Sequence[Callable[[DesignBlock], np.ndarray]],
    variance_forms: dict[int, Callable[[DesignBlock], np.ndarray]],
    rows: DesignBlock,
) -> tuple[np.ndarray, np.ndarray | float]:
    if not moment_forms:
        ((count, form),) = variance_forms.items()
        return form(rows), count - 1.0
    rho = persistence.combine_forms([form(rows) for form in moment_forms])
    counts = select_block_counts(np.array(list(variance_forms)), persistence.time_count, rho)
    variances = np.empty(rows.size)
    for count, form in variance_forms.items():
        if len(indices := np.flatnonzero(counts == count)):
            variances[indices] = form(rows.take(indices))
    return variances, counts - 1.0


def _compute_matrices(
    periods: PeriodSums, persistence: Persistence, counts: Sequence[int]
) -> dict[int, np.ndarray]:
    """Return the whitened covariance for each block count, from one pass over the rows."""
    model, times = periods.model, periods.times
    solution, matrices = model.solution, {}
    starts = [np.arange(count) * len(times) // count for count in counts]
    boundaries = np.unique(np.concatenate(starts))
    measure = partial(_make_segment_rows, solution, periods.time, times[boundaries])
    segments = model.scan_blocks(
        partial(MappedAccumulator, measure, CompressionAccumulator), {periods.time: "any"}
    )
    for count, block_starts in zip(counts, starts, strict=True):
        keys = block_starts.searchsorted(boundaries, "right")[segments.keys]
        # A trend gives an end block a leverage of about 4 / G, which the jackknife handles well.
        max_leverage = min(max(4.5 / count, 0.3), 0.99)
        systems = cluster_leverage.compute_eigensystems(
            solution, segments._replace(keys=keys), True, max_leverage
        )
        matrix = cluster_leverage.compute_adjusted_meat(solution, systems, 1) * (count - 1) / count
        if model.design.formula.absorbed:
            matrix = adjust_time_blocks(model, periods.time, times[block_starts], matrix)
        if len(directions := cluster_leverage.find_single_cluster_directions(solution, systems)):
            projection = directions.T @ directions
            rho = min(max(persistence.compute_mean_autocorrelation(), 0), 0.999)
            factor = min((1 + rho) / (1 - rho), len(times) / count)
            matrix += projection @ periods.estimate_pooled_covariance(factor) @ projection
        matrices[count] = matrix
    return matrices


def _make_segment_rows(
    solution: Solution, time: str, start_times: np.ndarray, block: Block
) -> ClusterRows:
    times, codes = group_by_time(block, time)
    keys = (start_times.searchsorted(times, "right") - 1).take(codes)
    return make_cluster_rows(solution, keys, block, block.total_weights)
