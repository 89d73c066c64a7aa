"""Subgroups of scored rows, and a test of their intervals' coverage."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from hatmatrix.display.formatting import format_range
from hatmatrix.formula.predictors import InputVariable

_MIN_SUBGROUP_ROWS, _MAX_LEVELS = 20, 8
_MIN_SHORTFALL = 0.03


def iter_subgroups(
    variable: InputVariable, values: np.ndarray, scored: np.ndarray, *, keeps_all: bool = False
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and row indices of each level or quartile bin of the `scored` rows.

    Unless `keeps_all`, only the most frequent are kept, and only if two have enough rows. A row
    with a negative level index or a NaN is in no subgroup.
    """
    rows = np.flatnonzero(scored & (values >= 0 if variable.levels else ~np.isnan(values)))
    if not len(rows):
        return
    groups = values = values[rows]
    if not variable.levels:
        bin_count = min(max(len(rows) // (2 * _MIN_SUBGROUP_ROWS), 2), 4)
        edges = np.quantile(values, np.arange(1, bin_count) / bin_count, method="lower")
        groups = edges.searchsorted(values)
    sizes = np.bincount(groups)
    selected = np.flatnonzero(sizes >= (1 if keeps_all else _MIN_SUBGROUP_ROWS))
    if not keeps_all:
        largest = selected[np.argsort(-sizes[selected], kind="stable")[:_MAX_LEVELS]]
        selected = np.sort(largest if len(selected) > 1 else largest[:0])
    members = np.split(np.argsort(groups, kind="stable"), sizes.cumsum())
    for k in selected:
        low, high = values[members[k]].min(), values[members[k]].max()
        name = variable.levels[k] if variable.levels else format_range(low, high, variable.is_date)
        yield name, rows[members[k]]


def is_undercovered(coverage: float, level: float, trial_count: float, test_count: int) -> bool:
    """Return whether `coverage` is materially below `level`, and significantly so by Bonferroni."""
    failures = trial_count * (1 - coverage)
    p_value = special.betainc(failures, trial_count - failures + 1, 1 - level)
    return bool(coverage < level - _MIN_SHORTFALL and p_value * test_count < 0.05)
