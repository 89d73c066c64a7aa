"""The pairs, wild and residual bootstraps."""

from dataclasses import dataclass
from typing import Any, Self

from hatmatrix.engine.accumulators import AccumulatorFactory
from hatmatrix.errors import (
    OptionError,
    require_column_name,
    validate_choice,
    validate_integer,
    validate_keywords,
)
from hatmatrix.inference.covariance.classical import make_basic_options
from hatmatrix.inference.covariance.cluster import Cluster, find_few_clusters_reason
from hatmatrix.inference.covariance.estimate import CovarianceEstimate
from hatmatrix.inference.covariance.estimator import (
    CovarianceEstimator,
    PassResult,
    run_residual_pass,
)
from hatmatrix.inference.covariance.hc import HC
from hatmatrix.inference.df.satterthwaite import find_low_df_reason
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.records import Record
lazy from hatmatrix.inference.resampling.estimate import BootstrapEstimate, run_bootstrap

MAX_DRAWS = 100_000


@dataclass(frozen=True, init=False)
class Bootstrap(CovarianceEstimator):
    """Standard errors from refitting to resampled data.

    Parameters
    ----------
    kind : {"pairs", "wild", "residual"}
        Resample rows, flip the signs of residuals, or resample residuals.
    cluster : str, optional
        A column whose groups of rows are resampled or flipped together.
    intervals : {"t", "percentile", "studentized"}, optional
        How the table's intervals and p-values are computed. The default is t intervals from the
        draws' standard deviation, except that the wild bootstrap of up to 200 clusters imposes
        each null hypothesis on its draws, which keeps its size with few clusters.
    """

    kind: str
    cluster: str | None
    draws: int
    seed: int
    intervals: str | None

    @validate_keywords
    def __init__(
        self,
        kind: str = "pairs",
        *,
        cluster: str | None = None,
        draws: int = 999,
        seed: int = 0,
        intervals: str | None = None,
    ) -> None:
        kind = validate_choice("kind of bootstrap", kind, ["pairs", "wild", "residual"])
        if cluster is not None and kind == "residual":
            raise OptionError(
                "kind='residual' cannot take a cluster: moving residuals between rows would break "
                "up the clusters. Use kind='wild' or kind='pairs'."
            )
        if intervals is not None:
            intervals = validate_choice(
                "kind of interval", intervals, ["t", "percentile", "studentized"]
            )
        vars(self).update(
            kind=kind,
            cluster=None if cluster is None else require_column_name("cluster", cluster),
            draws=validate_integer("draws", draws, 2, MAX_DRAWS),
            seed=validate_integer("seed", seed, 0, 2**64 - 1),
            intervals=intervals,
        )

    @property
    def label(self) -> str:
        return f"{self.kind} bootstrap" + (f" by {self.cluster}" if self.cluster else "")

    @property
    def assumes_homoskedasticity(self) -> bool:
        return self.kind == "residual"

    @property
    def cluster_columns(self) -> tuple[str, ...]:
        return () if self.cluster is None else (self.cluster,)

    @property
    def dependence(self) -> Cluster | None:
        return None if self.cluster is None else Cluster(self.cluster)

    def estimate_in_pass(
        self, model: LeastSquaresOperator, extra: AccumulatorFactory
    ) -> PassResult:
        self.reject_sampling_weights(model)
        statistics, extra_result = run_residual_pass(model, make_basic_options(model), extra)
        return run_bootstrap(model, self, statistics), statistics, extra_result

    def find_unreliability_reason(self, model: LeastSquaresOperator) -> str | None:
        method = f"the {self.kind} bootstrap"
        if self.kind == "residual":
            return None
        if self.cluster is None:
            return find_low_df_reason(HC("HC2").estimate(model), method, "rows", "cov='HC3'")
        if self.kind == "wild" and self.intervals is None:
            cr2 = Cluster(self.cluster).estimate(model)
            return find_low_df_reason(cr2, method, "clusters", "CR2", 2.0)
        return find_few_clusters_reason(model, [self.cluster], method, "CR2")

    def to_record(self) -> dict[str, Any]:
        settings = {
            "kind": self.kind,
            "cluster": self.cluster,
            "draws": self.draws,
            "seed": self.seed,
            "intervals": self.intervals,
        }
        return {"covariance": "Bootstrap", "settings": settings}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        settings = record.get_record("settings")
        return cls(
            settings.get("kind", str),
            cluster=settings.get_optional("cluster", str),
            draws=settings.get("draws", int),
            seed=settings.get("seed", int),
            intervals=settings.get_optional("intervals", str),
        )

    def load_estimate(self, record: Record, model: LeastSquaresOperator) -> CovarianceEstimate:
        return BootstrapEstimate.from_record(record, model, self)
