"""P-values adjusted for multiple tests, as by R's ``p.adjust``."""

import numpy as np

ADJUSTMENTS = ("holm", "fdr")


def adjust_p_values(p_values: np.ndarray, families: np.ndarray, method: str) -> np.ndarray:
    """Adjust among the p-values that have the same code in `families`. NaN counts as no test."""
    adjusted = np.full(len(p_values), np.nan)
    tested = np.flatnonzero(~np.isnan(p_values))
    order = tested[np.lexsort((p_values[tested], families[tested]))]
    for rows in np.split(order, np.flatnonzero(np.diff(families[order])) + 1):
        ascending, ranks = p_values[rows], np.arange(1, len(rows) + 1)
        if method == "holm":
            adjusted[rows] = np.maximum.accumulate(ascending * ranks[::-1])
        else:
            adjusted[rows] = np.minimum.accumulate((ascending * len(rows) / ranks)[::-1])[::-1]
    return np.minimum(adjusted, 1.0)
