"""Test the mean: bin the regressors on a sample, sum the rows by bin, and test each alternative."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.diagnostics.check.alternatives import Alternative, select_alternatives
from hatmatrix.diagnostics.check.bin_sums import CheckAccumulator, CheckSums
from hatmatrix.diagnostics.check.binning import Binning
from hatmatrix.diagnostics.check.dependence import (
    Correlation,
    DependentVariance,
    estimate_correlations,
)
from hatmatrix.diagnostics.check.residuals import (
    FITTED_VALUE,
    ResidualBlock,
    compute_residual_block,
    sample_training_block,
)
from hatmatrix.diagnostics.check.score_test import compute_scores, orthonormalize, run_score_test
from hatmatrix.diagnostics.check.term_result import ALPHA, TermResult
from hatmatrix.diagnostics.regressors import list_regressors
from hatmatrix.display.formatting import format_percent
from hatmatrix.display.summary import truncate_middle
from hatmatrix.engine.accumulators import AccumulatorFactory, MappedAccumulator
from hatmatrix.engine.driver import accumulate_partition
from hatmatrix.prediction.coercion import get_input_roles
lazy from hatmatrix.inference.covariance.hac import HAC
lazy from hatmatrix.inference.covariance.scores import ScoreSumEstimator

type CheckedFit = Any
"""A `Fit`, which this layer cannot import. Only its public attributes and `refit` are used."""

_SAMPLE_ROWS, _DEPENDENT_SAMPLE_ROWS, _SAMPLE_CELLS = 20_000, 50_000, 4_000_000
_MIN_RESIDUAL_DF = _MIN_GROUPS = 10
_ROWS_PER_FUNCTION, _GROUPS_PER_FUNCTION = 10, 5
# Above these, a nonsignificant test on dependent rows is inconclusive.
_MAX_UNEXPLAINED_GAIN, _MAX_AUTOCORRELATION = 0.1, 0.3


class CheckStatistics(NamedTuple):
    """The results of the passes."""

    row_count: int  # of the test of the mean
    group_count: int  # the effective number of independent observations
    sample: ResidualBlock
    alternatives: list[Alternative]  # those of `sums`, including untestable ones
    sums: CheckSums
    full_sums: CheckSums  # for moments and influence, over as many rows as could be streamed
    terms: list[TermResult]  # worst first
    correlations: list[Correlation]
    inconclusive_reason: str | None


def is_least_squares(fit: CheckedFit) -> bool:
    return fit.spec.smoother is None


def get_dependence(fit: CheckedFit) -> ScoreSumEstimator | None:
    if fit.covariance_estimator is None:
        return fit.spec.time and HAC(fit.spec.time)
    return fit.covariance_estimator.dependence


def get_skip_reason(fit: CheckedFit) -> str | None:
    """Return why the residuals cannot be checked, if they cannot."""
    statistics, is_linear = fit.statistics, is_least_squares(fit)
    if is_linear and not fit.operator.solution.rank:
        return "the fit has no estimated regressor"
    if statistics.n - (statistics.effective_df if is_linear else 1) < _MIN_RESIDUAL_DF:
        return f"it needs {_MIN_RESIDUAL_DF} more rows than coefficients"
    if (is_linear and fit.operator.solution.is_exact_fit) or not statistics.cv_rmse:
        return "the fit is perfect"
    return None if np.isfinite(statistics.cv_rmse) else "the out-of-sample RMSE is not estimable"


def run_specification_test(
    fit: CheckedFit, dependence: ScoreSumEstimator | None, max_rows: int | None = None
) -> CheckStatistics:
    """Test every row where the test can be streamed, or else a sample of about `max_rows`."""
    operator, is_linear = fit.operator, is_least_squares(fit)
    n, scale = fit.statistics.n, fit.statistics.cv_rmse
    regressors = list_regressors(operator.design)
    if is_linear and len(regressors) > 1:
        regressors.append(FITTED_VALUE)
    capacity = max(_SAMPLE_CELLS // max(len(regressors), 1), 2_000)
    sample_size = max_rows or min(_DEPENDENT_SAMPLE_ROWS if dependence else _SAMPLE_ROWS, capacity)
    rate = min(sample_size / n, 1.0)
    roles = {
        **(dependence.required_columns if dependence else {}),
        **get_input_roles(operator.design),
    }
    residualize = partial(compute_residual_block, operator, is_linear, scale, regressors)
    block = sample_training_block(operator, rate, roles)
    sample = residualize(block)
    binnings = [*map(Binning.from_sample, regressors, sample.values, strict=True)]
    alternatives = select_alternatives(binnings, sample)

    accumulator = partial(CheckAccumulator, len(sample.matrix.dense), sample.matrix.sparse_width)
    # The residuals of other smoothers can cost far more than the sums.
    streams = rate < 1 and is_linear and not max_rows
    scan = partial(operator.scan_blocks, extras=roles) if streams else partial(_accumulate, block)
    if streams and not dependence:
        sums = scan(partial(MappedAccumulator, residualize, partial(accumulator, alternatives)))
        row_count, full_sums = n, sums
    else:
        # Scores by cluster or time would grow with the rows, so those tests use the sample.
        full_sums = sums = _accumulate(sample, partial(accumulator, alternatives))
        row_count = block.size
        if streams:
            full_sums = scan(partial(MappedAccumulator, residualize, partial(accumulator, [])))

    residual_df = int(row_count - fit.statistics.effective_df * is_linear)
    max_size = max(residual_df // _ROWS_PER_FUNCTION, 3)
    variance = DependentVariance(dependence, block, sample, rate < 1) if dependence else None
    group_count = variance.group_count if variance else row_count
    whitener, terms, unexplained = orthonormalize(sums.gram), [], []
    for alternative, bins in zip(alternatives, sums.bins, strict=True):
        scores = compute_scores(alternative, bins, sums, whitener, max_size)
        p, gain, size = run_score_test(scores, sums.rss)
        if variance:
            if p * alternative.bonferroni_factor < ALPHA and gain >= _MAX_UNEXPLAINED_GAIN:
                unexplained.append((gain, alternative.label))
            size = max(min(max_size, group_count // _GROUPS_PER_FUNCTION), 3)
            scores = compute_scores(alternative, bins, sums, whitener, size)
            scores = variance.add_variances(alternative, scores)
            p, gain, size = run_score_test(scores, sums.rss)
        if size:
            p = min(p * alternative.bonferroni_factor, 1.0)
            terms.append(TermResult(alternative, bins.weight, scores, p, gain, size, scale))
    terms.sort(key=TermResult.get_sort_key)
    correlations = estimate_correlations(dependence, scan, residualize) if dependence else []
    reason = _get_inconclusive_reason(group_count, unexplained, correlations)
    return CheckStatistics(
        row_count, group_count, sample, alternatives, sums, full_sums, terms, correlations, reason
    )


def _get_inconclusive_reason(
    group_count: int, unexplained: list[tuple[float, str]], correlations: Sequence[Correlation]
) -> str | None:
    """On dependent rows a pattern inflates its own variance, so even a large one can pass."""
    if unexplained:
        gain, label = max(unexplained)
        return (
            f"a pattern in {truncate_middle(label, 50)} accounts for {format_percent(gain)} of the "
            "squared error, and cannot be distinguished from correlated errors"
        )
    for column, is_serial, value, _, p in correlations:
        if is_serial and p < ALPHA and value >= _MAX_AUTOCORRELATION:
            return (
                f"residuals are autocorrelated along {truncate_middle(column, 50)}: an omitted "
                "season or trend cannot be distinguished from correlated errors"
            )
    if group_count < _MIN_GROUPS:
        return f"{group_count} independent groups are too few to tell if the fit misses anything"
    return None


def _accumulate(item: Any, factory: AccumulatorFactory) -> Any:
    return accumulate_partition([item].__iter__, factory).finish()
