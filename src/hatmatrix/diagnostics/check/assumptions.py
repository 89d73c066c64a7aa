"""The other classical assumptions. One fails only if a violation is significant and large."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hatmatrix.diagnostics.check.bin_sums import BinSums, CheckSums
from hatmatrix.diagnostics.check.binning import Binning
from hatmatrix.diagnostics.check.dependence import Correlation
from hatmatrix.diagnostics.check.score_test import orthonormalize
from hatmatrix.diagnostics.check.specification_test import CheckStatistics
from hatmatrix.display.formatting import (
    format_approximate,
    format_list,
    format_p_value,
    truncate_end,
)
from hatmatrix.engine.scipy_routines import special

_ALPHA = 0.01
_MAX_SD_RATIO, _MAX_VARIANCE_INFLATION = 1.25, 1.2
_MAX_SKEWNESS, _MAX_EXCESS_KURTOSIS, _MAX_COOKS_DISTANCE = 0.5, 1.0, 1.0


class Assumption(NamedTuple):
    """Whether it `holds`, or None if it was not checked, and the evidence."""

    holds: bool | None
    detail: str
    p: float = np.nan


def run_homoskedasticity_test(statistics: CheckStatistics) -> Assumption:
    """Run Koenker's test against each regressor."""
    count, _, squares, _, fourths = statistics.sums.moments
    mean = squares / count
    variance = max(fourths / count - mean**2, 1e-12 * mean**2)
    tests = [
        (*_run_koenker_test(alternative.binnings[0], bins, mean, variance), alternative.label)
        for alternative, bins in zip(statistics.alternatives, statistics.sums.bins, strict=True)
        if not alternative.is_pair
    ]
    if not tests:
        return Assumption(None, "the formula has no regressor")
    tests = [(min(p * len(tests), 1.0), ratio, label) for p, ratio, label in tests]
    if failures := [test for test in tests if test[0] < _ALPHA and test[1] >= _MAX_SD_RATIO]:
        p, ratio, label = max(failures, key=lambda test: test[1])
        size = format_approximate(ratio) if ratio < 100 else "over 100"
        detail = f"the residual SD changes {size}-fold with {truncate_end(label)}"
        return Assumption(False, detail, p)
    p = min(tests)[0]
    detail = "the residual SD changes little" if p < _ALPHA else "no strong sign of change"
    return Assumption(True, detail, p)


def _run_koenker_test(
    binning: Binning, bins: BinSums, mean: float, variance: float
) -> tuple[float, float]:
    """Return the p-value, and the largest ratio of residual SDs between quintiles or levels."""
    counts, squares = (values[: len(binning.sizes)] for values in (bins.row_count, bins.squares))
    if binning.is_factor:
        groups, basis = binning.groups, np.eye(binning.groups[-1] + 1)[binning.groups]
    else:
        groups, basis = (binning.ranks * 5).astype(int), binning.ranks[:, None] ** np.arange(3)
    basis = basis @ orthonormalize((basis.T * counts) @ basis)
    score, df = (squares - mean * counts) @ basis, np.count_nonzero(basis.any(axis=0)) - 1
    sizes = np.bincount(groups, counts)
    variances = np.bincount(groups, squares)[sizes >= 3] / sizes[sizes >= 3]
    if df < 1 or len(variances) < 2:
        return 1.0, 1.0
    ratio = np.sqrt(variances.max() / max(variances.min(), 1e-12 * mean))
    return float(special.chdtrc(df, score @ score / variance)), float(ratio)


def run_independence_test(correlations: Sequence[Correlation]) -> Assumption:
    if not correlations:
        return Assumption(None, "it needs a cluster or time column")
    untestable = [c.column for c in correlations if np.isnan(c.p)]
    failures = [
        c
        for c in correlations
        if c.p * len(correlations) < _ALPHA
        and not 1 / _MAX_VARIANCE_INFLATION < c.inflation < _MAX_VARIANCE_INFLATION
    ]
    if untestable and not failures:
        return Assumption(None, f"the fixed effects of {format_list(untestable)} conceal it")
    column, is_serial, value, _, p = min(failures or correlations, key=lambda c: c.p)
    name = truncate_end(column)
    scope = f"from one {name} to the next" if is_serial else f"within each {name}"
    detail = f"residuals correlate by {value:z.2f} {scope}"
    return Assumption(not failures, detail, float(min(p * len(correlations), 1.0)))


def run_normality_test(sums: CheckSums) -> Assumption:
    """Run D'Agostino and Pearson's test of skewness and kurtosis."""
    n, (m1, m2, m3, m4) = sums.moments[0], sums.moments[1:] / sums.moments[0]
    if (variance := m2 - m1**2) <= 1e-12 * m2:
        return Assumption(None, "the residuals are constant")
    skew = (m3 - 3 * m1 * m2 + 2 * m1**3) / variance**1.5
    kurtosis = (m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4) / variance**2
    statistic = _compute_skewness_z(skew, n) ** 2 + _compute_kurtosis_z(kurtosis, n) ** 2
    p, failures = float(special.chdtrc(2, statistic)), []
    if abs(skew) >= _MAX_SKEWNESS:
        failures.append(f"skewed to the {'right' if skew > 0 else 'left'}")
    if abs(kurtosis - 3) >= _MAX_EXCESS_KURTOSIS:
        failures.append(f"{'heavy' if kurtosis > 3 else 'short'} tails")
    detail = f"skewness {skew:z.1f}, excess kurtosis {kurtosis - 3:z.1f}"
    if p < _ALPHA and failures:
        return Assumption(False, f"{', '.join(failures)}: {detail}", p)
    return Assumption(True, detail, p)


def _compute_skewness_z(skew: float, n: float) -> float:
    # The excess kurtosis of the sample skewness, in a form without cancellation for large n.
    excess = 36 * (n - 7) * (n * n + 2 * n - 5) / ((n - 2) * (n + 5) * (n + 7) * (n + 9))
    w2_minus_1 = 2 * excess / (np.sqrt(4 + 2 * excess) + 2)
    standard = skew * np.sqrt((n + 1) * (n + 3) / (6 * (n - 2)))
    return np.arcsinh(standard * np.sqrt(w2_minus_1 / 2)) / np.sqrt(np.log1p(w2_minus_1) / 2)


def _compute_kurtosis_z(kurtosis: float, n: float) -> float:
    variance = 24 * n * (n - 2) * (n - 3) / ((n + 1) ** 2 * (n + 3) * (n + 5))
    standard = (kurtosis - 3 * (n - 1) / (n + 1)) / np.sqrt(variance)
    skew = 6 * (n * n - 5 * n + 2) / ((n + 7) * (n + 9))
    skew *= np.sqrt(6 * (n + 3) * (n + 5) / (n * (n - 2) * (n - 3)))
    df = 6 + 8 / skew * (2 / skew + np.sqrt(1 + 4 / skew**2))
    ratio = (1 - 2 / df) / max(1 + standard * np.sqrt(2 / (df - 4)), 1e-9)
    return (1 - 2 / (9 * df) - np.cbrt(ratio)) / np.sqrt(2 / (9 * df))


def assess_influence(rows: dict[str, np.ndarray]) -> Assumption:
    if not len(rows["row"]):
        return Assumption(None, "it is measured for least squares only")
    distance = format_approximate(rows["cooks_distance"][0])
    if rows["cooks_distance"][0] < _MAX_COOKS_DISTANCE:
        return Assumption(True, f"the largest Cook's distance is {distance}")
    return Assumption(False, f"row {rows['row'][0]} (from 0) has a Cook's distance of {distance}")


def format_assumption(assumption: Assumption) -> tuple[str, str]:
    """Return a short answer, and the evidence."""
    holds, detail, p = assumption
    answer = "not checked" if holds is None else "yes" if holds else "no"
    answer = "roughly" if holds and p < 0.05 else answer
    return answer, detail if np.isnan(p) else f"{detail} ({format_p_value(p)})"
