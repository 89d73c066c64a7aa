"""What a design does to values before it encodes them: fill the missing, and merge rare levels."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.data.categorical import Categorical, Level
from hatmatrix.data.columns import Values, find_missing

MISSING_LEVEL, OTHER_LEVEL = "(missing)", "(other)"


class Imputation(NamedTuple):
    """What ``missing="impute"`` learned.

    Attributes
    ----------
    values : mapping
        For each imputed column, its mean or its most frequent level.
    levels : mapping
        For each factor by its text, the level of a row where it is missing: `MISSING_LEVEL` if
        training had such a row, and otherwise the most frequent.
    incomplete : tuple of str
        The columns that had a missing value in training.
    """

    values: Mapping[str, Any] = {}
    levels: Mapping[str, Level] = {}
    incomplete: tuple[str, ...] = ()

    def find_unexpected_rows(self, columns: Mapping[str, Values]) -> np.ndarray | None:
        """Return a mask of the rows that lack a value in a column that was complete in training."""
        names = (name for name in self.values if name not in self.incomplete)
        masks = [mask for name in names if (mask := find_missing(columns[name])) is not None]
        return np.logical_or.reduce(masks) if masks else None


def fill_missing(values: Values, fill: Any) -> Values:
    if (is_missing := find_missing(values)) is None:
        return values
    if not isinstance(values, Categorical):
        return np.where(is_missing, np.float64(fill), np.asarray(values))
    levels = values.levels if fill in values.levels else (*values.levels, fill)
    return Categorical(np.where(is_missing, np.intp(levels.index(fill)), values.codes), levels)


def merge_levels(labels: Categorical, kept: Collection[Level]) -> Categorical:
    """Rename every level that is not in `kept`, so that the result may repeat a level."""
    return Categorical(labels.codes, [k if k in kept else OTHER_LEVEL for k in labels.levels])
