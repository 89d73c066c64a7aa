"""The interface of a covariance estimator."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any, Self

from hatmatrix.data.readers import Role
from hatmatrix.engine.accumulators import AccumulatorFactory, CompositeAccumulator
from hatmatrix.errors import OptionError
from hatmatrix.inference.covariance.estimate import CovarianceEstimate
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.linear.residual_pass import (
    ResidualAccumulator,
    ResidualPassOptions,
    ResidualStatistics,
)
from hatmatrix.records import Record
lazy from hatmatrix.inference.absorbed import estimate as absorbed
lazy from hatmatrix.inference.covariance.scores import ScoreSumEstimator

type PassResult = tuple[CovarianceEstimate, ResidualStatistics, Any]
"""An estimate, the statistics of its residual pass, and the result of the extra accumulator."""


class CovarianceEstimator(ABC):
    """Immutable settings that estimate the covariance of a fit's coefficients."""

    @property
    def assumes_homoskedasticity(self) -> bool:
        return False

    @property
    def leverage_power(self) -> int:
        return 0

    @property
    @abstractmethod
    def label(self) -> str:
        """A short name, for tables."""

    @property
    def option(self) -> Any:
        """The value of `cov` that selects it: its name if it has no settings."""
        return self.label if self.to_record()["settings"] is None else self

    @property
    def cluster_columns(self) -> tuple[str, ...]:
        """Cross-validation holds out whole clusters of the first."""
        return ()

    @property
    def time_column(self) -> str | None:
        """Cross-validation holds out later values of it."""
        return None

    @property
    def required_columns(self) -> dict[str, Role]:
        """The columns that it reads. The fit drops a row in which one is missing."""
        if self.time_column is not None:
            return {self.time_column: "any"}
        return dict.fromkeys(self.cluster_columns, "label")

    @property
    def dependence(self) -> ScoreSumEstimator | None:
        """An estimator for any scores under the same dependence; None for independent rows."""
        return None

    @abstractmethod
    def estimate_in_pass(
        self, model: LeastSquaresOperator, extra: AccumulatorFactory
    ) -> PassResult:
        """Estimate the covariance, sharing the residual pass with the accumulator `extra`."""

    def estimate(self, model: LeastSquaresOperator) -> CovarianceEstimate:
        with model.layout.configure_execution():
            if model.design.formula.absorbed:
                return absorbed.estimate_covariance(self, model)
            return self.estimate_in_pass(model, CompositeAccumulator)[0]

    def reject_sampling_weights(self, model: LeastSquaresOperator) -> None:
        if self.assumes_homoskedasticity and model.has_sampling_weights:
            raise OptionError(
                f"{self.label} standard errors take weights as precisions, so they are wrong for "
                "sampling_weights. Use 'HC3', 'HC2' or hm.Cluster(...)."
            )

    def find_unreliability_reason(self, model: LeastSquaresOperator) -> str | None:
        """Return why its intervals undercover in this design, with a remedy. Reads the rows."""
        return None

    def to_record(self) -> dict[str, Any]:
        return {"covariance": self.label, "settings": None}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls()

    def load_estimate(self, record: Record, model: LeastSquaresOperator) -> CovarianceEstimate:
        return CovarianceEstimate.from_record(record, model, self)


def run_residual_pass(
    model: LeastSquaresOperator, options: ResidualPassOptions, extra: AccumulatorFactory
) -> tuple[ResidualStatistics, Any]:
    statistics, extra_result = model.scan_blocks(
        partial(CompositeAccumulator, partial(ResidualAccumulator, options), extra)
    )
    return statistics, extra_result
