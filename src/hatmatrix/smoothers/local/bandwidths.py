"""Validation, formatting and selection of one bandwidth for each regressor.

Internally each is an inverse bandwidth in the scaler's coordinates, so that infinity is zero.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hatmatrix.display.summary import format_number, truncate_middle
from hatmatrix.errors import OptionError, format_count, quote, quote_list, suggest_name
from hatmatrix.model.smoother import is_number
from hatmatrix.records import Record
from hatmatrix.smoothers.feature_scaler import FeatureScaler
from hatmatrix.smoothers.in_memory import TrainingArrays

type Bandwidth = float | Sequence[float] | Mapping[str, float] | None
_MAX_INVERSE = 1e12
# Rows of another level then have a kernel weight below 1e-15.
_MAX_FACTOR_INVERSE = 6.0
_MAX_COORDINATE_STEPS = 24
_NARROW_INVERSE, _MODERATE_INVERSE = 5.0, 1.5
# In error variances. The best of several unrelated candidates often gains less by chance.
_MIN_JUMP_DEVIANCE = 10.0


def validate_bandwidth(bandwidth: Any) -> Bandwidth:
    """Return the setting as None, a float, a tuple or a dictionary."""

    def validate_value(value: Any) -> float:
        if not (is_number(value) and value > 0) and not (np.isscalar(value) and value == math.inf):
            raise OptionError(
                f"bandwidth must be a positive number in the regressor's units, or a list or "
                f"dictionary of them, got {quote(value)}. Omit it to have it tuned."
            )
        return float(value)

    if isinstance(bandwidth, np.ndarray):
        bandwidth = bandwidth.tolist()
    if isinstance(bandwidth, Mapping):
        return {name: validate_value(value) for name, value in bandwidth.items()}
    if isinstance(bandwidth, list | tuple):
        return tuple(map(validate_value, bandwidth))
    return None if bandwidth is None else validate_value(bandwidth)


def invert_bandwidth(bandwidth: Bandwidth, scaler: FeatureScaler) -> np.ndarray:
    """Return each regressor's inverse bandwidth: NaN where it is to be tuned."""
    names, numeric = [r.name for r in scaler.regressors], [r.name for r in scaler.numeric]
    if isinstance(bandwidth, Sequence):
        if len(bandwidth) != len(numeric):
            raise OptionError(
                f"bandwidth has {format_count(len(bandwidth), 'value')} for "
                f"{format_count(len(numeric), 'numeric regressor')} ({quote_list(numeric)}). "
                "Pass one for each, or a dictionary by name."
            )
        bandwidth = dict(zip(numeric, bandwidth, strict=True))
    elif not isinstance(bandwidth, Mapping):
        bandwidth = {} if bandwidth is None else dict.fromkeys(numeric or names, bandwidth)
    for name in bandwidth:
        if name not in names:
            raise OptionError(
                f"bandwidth key {quote(name)} is no regressor. {suggest_name(name, names)}"
            )
    widths = np.array([bandwidth.get(name, np.nan) for name in names])
    return scaler.scales / np.maximum(widths, scaler.scales / _MAX_INVERSE)


def to_bandwidth(inverses: np.ndarray, scaler: FeatureScaler) -> Bandwidth:
    with np.errstate(divide="ignore"):
        widths = (scaler.scales / inverses).tolist()
    if len(scaler.regressors) == len(scaler.numeric) == 1:
        return widths[0]
    return {regressor.name: h for regressor, h in zip(scaler.regressors, widths, strict=True)}


def format_bandwidth(bandwidth: Any) -> str:
    if not isinstance(bandwidth, Mapping):
        return f"bandwidth {format_number(bandwidth, 3)}"
    items = [
        f"{truncate_middle(name, 20)} {format_number(h, 3)}"
        for name, h in list(bandwidth.items())[:4]
    ]
    return "bandwidths " + (", ".join(items + ["..."] * (len(bandwidth) > 4)) or "none")


def expand_to_coordinates(inverses: np.ndarray, scaler: FeatureScaler) -> np.ndarray:
    return inverses[scaler.regressor_indices] if len(inverses) else np.zeros(1)


def read_inverses(record: Record, scaler: FeatureScaler) -> np.ndarray:
    inverses = record.get_floats("sharpness", (len(scaler.regressors),))
    record.check(((inverses >= 0) & (inverses <= 2 * _MAX_INVERSE)).all(), "sharpness")
    return inverses


def count_searched_bandwidths(fixed: np.ndarray) -> int:
    """Return how many separate values `select_bandwidths` chooses."""
    count = int(np.isnan(fixed).sum())
    return count if count <= _MAX_COORDINATE_STEPS // 2 else 1


def select_bandwidths(
    fixed: np.ndarray,
    arrays: TrainingArrays,
    compute_losses: Callable[[np.ndarray], np.ndarray],
    grid: np.ndarray,
) -> np.ndarray:
    """Replace each NaN in `fixed` by the inverse bandwidth that minimizes the summed losses.

    All first move together over `grid`, a decreasing geometric series of bandwidths. Then each
    moves separately while that gains a standard error: smaller gains are mostly chance.
    """
    if not (is_free := np.isnan(fixed)).any():
        return fixed
    is_numeric = np.arange(len(fixed)) < len(arrays.scaler.numeric)
    maximum = np.where(is_numeric, _MAX_INVERSE, _MAX_FACTOR_INVERSE)
    ratio, tolerance = grid[0] / grid[1], 1e-11 * arrays.variance
    best = np.where(is_free, np.minimum(1 / grid[0], maximum), fixed)
    best_losses = compute_losses(best)

    def try_candidate(
        candidate: np.ndarray, min_z: float = 0, min_fraction: float = 0
    ) -> tuple[bool, float]:
        nonlocal best, best_losses
        candidate = np.where(is_free, np.minimum(candidate, maximum), fixed)
        if (candidate == best).all():
            return False, best_losses.sum()
        losses = compute_losses(candidate)
        gain = best_losses - losses
        # Tiny gains would drift along a plateau, where later steps see no gradient.
        min_gain = tolerance + max(min(0.2 / arrays.n, 1e-3), min_fraction) * losses.sum()
        if is_better := bool(gain.sum() > min_gain + min_z * gain.std() * math.sqrt(len(gain))):
            best, best_losses = candidate, losses
        return is_better, losses.sum()

    for width in grid[1:]:
        # The loss may be flat at first, but it does not recover from a rise of 30%.
        if try_candidate(np.full(len(fixed), 1 / width))[1] > 1.3 * best_losses.sum() + tolerance:
            break
    steps = _MAX_COORDINATE_STEPS if count_searched_bandwidths(fixed) > 1 else 0
    # Irrelevant regressors hide a narrow feature from the common bandwidth, so each is tried alone.
    start, masks = best, np.eye(len(fixed), dtype=bool)[is_free & is_numeric][:steps]
    for mask in masks:
        try_candidate(
            np.where(mask, _NARROW_INVERSE, 1 / grid[0]), 1, _MIN_JUMP_DEVIANCE / arrays.n
        )
    # The others are then on a plateau, which doubling would not leave.
    for mask in masks if best is not start else ():
        try_candidate(np.maximum(best, mask * _MODERATE_INVERSE), min_z=1)
    while steps > 0:
        start = best
        for direction in np.eye(len(fixed))[is_free]:
            steps -= 2
            if not try_candidate(best * 2.0**direction, min_z=1)[0]:
                try_candidate(best / 4.0**direction, min_z=1)
        if best is start:
            break
        try_candidate(best * 1.5, min_z=1)
    for factor in (ratio**0.5, ratio**0.25):
        if not try_candidate(best / factor)[0]:
            try_candidate(best * factor)
    return best
