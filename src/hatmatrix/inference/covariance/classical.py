"""The classical covariance, σ̂² (X'WX)⁻¹."""

from dataclasses import dataclass

import numpy as np

from hatmatrix.engine.accumulators import AccumulatorFactory
from hatmatrix.engine.hc_weights import UNIT_LEVERAGE_THRESHOLD
from hatmatrix.inference.covariance.estimate import CovarianceEstimate, WhitenedCovariance
from hatmatrix.inference.covariance.estimator import (
    CovarianceEstimator,
    PassResult,
    run_residual_pass,
)
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.linear.residual_pass import ResidualPassOptions

DESCRIPTION = "classical, which assume a correct model and homoskedastic errors"


@dataclass(frozen=True)
class Classical(CovarianceEstimator):
    @property
    def assumes_homoskedasticity(self) -> bool:
        return True

    @property
    def label(self) -> str:
        return "classical"

    def estimate_in_pass(
        self, model: LeastSquaresOperator, extra: AccumulatorFactory
    ) -> PassResult:
        self.reject_sampling_weights(model)
        solution, df = model.solution, model.residual_df or np.nan
        statistics, extra_result = run_residual_pass(model, make_basic_options(model), extra)
        variance, rank = statistics.rss / df, solution.rank
        se = model.to_design_order(np.sqrt(variance) * solution.unscaled_se)
        estimate = CovarianceEstimate(model, self, se, model.to_design_order(df), DESCRIPTION, ())
        matrix = np.diag(np.full(rank, variance))
        estimate.covariance = WhitenedCovariance(matrix, np.empty((0, rank)))
        return estimate, statistics, extra_result


def make_basic_options(
    model: LeastSquaresOperator, power: int | None = None
) -> ResidualPassOptions:
    """Return options for a residual pass that computes no df and keeps unit-leverage rows."""
    return ResidualPassOptions(model.solution, power, UNIT_LEVERAGE_THRESHOLD, np.inf)
