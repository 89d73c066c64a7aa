"""The cluster-robust estimators CR1, CR2 and CR3."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hatmatrix.engine.accumulators import AccumulatorFactory
from hatmatrix.engine.block import Block
from hatmatrix.errors import (
    OptionError,
    quote,
    require_column_name,
    validate_choice,
    validate_keywords,
)
from hatmatrix.inference.covariance import groups
from hatmatrix.inference.covariance.classical import make_basic_options
from hatmatrix.inference.covariance.estimate import (
    CovarianceEstimate,
    WhitenedCovariance,
    format_coefficient_names,
    is_nonestimable,
)
from hatmatrix.inference.covariance.estimator import (
    PassResult,
    run_residual_pass,
)
from hatmatrix.inference.covariance.groups import Groups, GroupSums
from hatmatrix.inference.covariance.scores import (
    ScoreCovariance,
    ScoreSumEstimator,
    make_single_group_notes,
)
from hatmatrix.inference.df.satterthwaite import Satterthwaite, find_low_df_reason
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.records import Record
lazy from hatmatrix.inference.covariance import cluster_leverage
lazy from hatmatrix.inference.df.cluster import (
    ClusterSatterthwaite,
    compute_cluster_df,
    get_max_leverage,
    is_exact,
)
lazy from hatmatrix.inference.df.sampling import SamplingClusterSatterthwaite

# With fewer clusters, estimators without a leverage correction undercover.
MIN_CLUSTERS = 30


@dataclass(frozen=True, init=False)
class Cluster(ScoreSumEstimator):
    """Standard errors that allow for any correlation among rows with the same value of a column.

    Parameters
    ----------
    *columns : str
        One column, or two for rows that are correlated if they share either.
    kind : {"CR2", "CR1", "CR3"}, optional
        CR2, the default for one column, keeps its coverage with few or unequal clusters. CR1 is
        the conventional formula and the only one for two columns. CR3 is the jackknife.
    """

    columns: tuple[str, ...]
    kind: str

    @validate_keywords
    def __init__(self, *columns: str, kind: str | None = None) -> None:
        if len(columns) == 1 and isinstance(columns[0], list | tuple) and len(columns[0]) <= 2:
            columns = tuple(columns[0])
        names = tuple(dict.fromkeys(require_column_name("a cluster", name) for name in columns))
        if len(names) not in (1, 2):
            raise OptionError(
                f"Cluster takes one column or two, got {len(names)}. Use Cluster('firm') or "
                "Cluster('firm', 'year')."
            )
        default = "CR2" if len(names) == 1 else "CR1"
        kind = (
            default
            if kind is None
            else validate_choice("kind of cluster", kind, ["CR2", "CR1", "CR3"])
        )
        if len(names) == 2 and kind != "CR1":
            raise OptionError(f"kind='{kind}' takes one cluster column, got 2. Use kind='CR1'.")
        vars(self).update(columns=names, kind=kind)

    def __repr__(self) -> str:
        return f"Cluster({', '.join(map(repr, self.columns))}, kind={self.kind!r})"

    @property
    def label(self) -> str:
        return f"{self.kind} by {' and '.join(self.columns)}"

    @property
    def cluster_columns(self) -> tuple[str, ...]:
        return self.columns

    def group_rows(self, block: Block) -> list[Groups]:
        groupings = [groups.group_by_cluster(block, name) for name in self.columns]
        if len(groupings) == 2:
            pairs = groups.combine_keys(groupings[0].row_keys, groupings[1].row_keys)
            groupings.append(groups.group_keys(pairs))
        return groupings

    def compute_score_covariance(self, sums: Sequence[GroupSums]) -> ScoreCovariance:
        counts = [len(each.keys) for each in sums]
        for name, count in zip(self.columns, counts, strict=False):
            groups.require_multiple_groups(name, count)
        terms = [
            each.compute_cross_products() * g / (g - 1)
            for each, g in zip(sums, counts, strict=True)
        ]
        if len(terms) == 1:
            return ScoreCovariance(terms[0], counts[0] - 1)
        return ScoreCovariance(terms[0] + terms[1] - terms[2], min(counts) - 1, terms[:2])

    def estimate_in_pass(
        self, model: LeastSquaresOperator, extra: AccumulatorFactory
    ) -> PassResult:
        if self.kind != "CR1":
            statistics, extra_result = run_residual_pass(model, make_basic_options(model), extra)
            return self._estimate_bias_reduced(model), statistics, extra_result
        covariance, df, counts, statistics, extra_result = self._estimate_from_scores(
            model, extra, model.totals.n - 1
        )
        return self.make_cr1_estimate(model, covariance, df, counts), statistics, extra_result

    def make_cr1_estimate(
        self,
        model: LeastSquaresOperator,
        covariance: WhitenedCovariance,
        df: float,
        counts: Sequence[int],
    ) -> CovarianceEstimate:
        notes, contrasts = [], model.solution.correlation_factor
        if min(counts) < MIN_CLUSTERS:
            suggestion = "Prefer CR2" if len(counts) == 1 else "Compare with CR2 by each column"
            notes.append(
                f"With {min(counts)} clusters, CR1 standard errors are biased down. {suggestion}."
            )
        if covariance.one_way:
            negative = np.vecdot(contrasts @ covariance.matrix, contrasts) < 0
            negative &= ~is_nonestimable(contrasts, covariance.nonestimable_directions)
            if negative.any():
                notes.append(
                    f"The two-way variance of {format_coefficient_names(model, negative)} is "
                    "negative, and is replaced by the larger one-way variance."
                )
        return self.make_estimate(model, covariance, df, counts, "G - 1 df", notes)

    def _estimate_bias_reduced(self, model: LeastSquaresOperator) -> CovarianceEstimate:
        solution, is_cr2 = model.solution, self.kind == "CR2"
        clusters = cluster_leverage.read_clusters(model, self.columns[0])
        count = len(clusters.response_sums.keys)
        systems = cluster_leverage.compute_eigensystems(solution, clusters.rows, is_cr2)
        directions = cluster_leverage.find_single_cluster_directions(solution, systems)
        df, df_name = np.full(solution.rank, count - 1.0), "G - 1 df"
        estimable = ~is_nonestimable(solution.correlation_factor, directions)
        satterthwaite: Any = self._make_satterthwaite(model)
        if is_cr2 and model.has_sampling_weights:
            matrix, df_name = satterthwaite.compute_meat(), "Satterthwaite df"
            df[estimable] = satterthwaite.compute_contrast_df(
                solution.correlation_factor[estimable]
            )
        else:
            matrix = cluster_leverage.compute_adjusted_meat(solution, systems, 0.5 if is_cr2 else 1)
        if is_cr2 and not model.has_sampling_weights:
            df[estimable] = compute_cluster_df(
                solution, systems, solution.correlation_factor[estimable, None]
            )
            exact = is_exact(int(estimable.sum()), 1, solution.rank, count)
            df_name = "Satterthwaite df" if exact else "a lower bound on Satterthwaite's df"
        covariance = WhitenedCovariance(matrix, directions)
        estimate = self.make_estimate(model, covariance, df, [count], df_name, [])
        estimate.cluster_holdout = cluster_leverage.summarize_holdout(model, clusters, systems)
        estimate.satterthwaite = self._make_satterthwaite(model)
        if estimate.satterthwaite:
            estimate.satterthwaite.max_leverage = get_max_leverage(systems)
        return estimate

    def make_estimate(
        self,
        model: LeastSquaresOperator,
        covariance: WhitenedCovariance,
        df: np.ndarray | float,
        counts: Sequence[int],
        df_name: str,
        notes: list[str],
    ) -> CovarianceEstimate:
        description = (
            f"clustered by {' and '.join(map(quote, self.columns))} "
            f"({' and '.join(f'{count:,}' for count in counts)} clusters; {self.kind}, {df_name}), "
            "which allow for any correlation within a cluster"
        )
        notes += make_single_group_notes(model, covariance.nonestimable_directions, self.columns)
        return CovarianceEstimate.from_covariance(model, self, covariance, df, description, notes)

    def _make_satterthwaite(self, model: LeastSquaresOperator) -> Satterthwaite | None:
        if self.kind != "CR2":
            return None
        kind = SamplingClusterSatterthwaite if model.has_sampling_weights else ClusterSatterthwaite
        return kind(model, self.columns[0])

    def find_unreliability_reason(self, model: LeastSquaresOperator) -> str | None:
        if self.kind == "CR2":
            return None
        suggestion = "kind='CR2'" + " by each column" * (len(self.columns) > 1)
        if self.kind == "CR3":
            cr2 = Cluster(self.columns[0]).estimate(model)
            return find_low_df_reason(cr2, "CR3", "clusters", suggestion, 2.0)
        return find_few_clusters_reason(model, self.columns, "CR1", suggestion)

    def to_record(self) -> dict[str, Any]:
        return {"covariance": "Cluster", "settings": {"columns": self.columns, "kind": self.kind}}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        settings = record.get_record("settings")
        return cls(*settings.get_tuple("columns", str), kind=settings.get("kind", str))

    def load_estimate(self, record: Record, model: LeastSquaresOperator) -> CovarianceEstimate:
        return CovarianceEstimate.from_record(record, model, self, self._make_satterthwaite(model))


def find_few_clusters_reason(
    model: LeastSquaresOperator, columns: Sequence[str], method: str, suggestion: str
) -> str | None:
    """Judge a method that has no leverage correction by the count and balance of the clusters."""
    for name in columns:
        if (count := groups.count_clusters(model, name)) < MIN_CLUSTERS:
            return f"{method} undercovers with {count} clusters of {quote(name)}; use {suggestion}"
        if reason := find_low_df_reason(
            Cluster(name).estimate(model), method, "clusters", suggestion
        ):
            return reason
    return None
