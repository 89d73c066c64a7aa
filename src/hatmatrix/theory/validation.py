"""Validate scalar, vector and covariance matrix arguments."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy.linalg import lapack

from hatmatrix.errors import OptionError, format_count, quote

_SHAPES = ("a scalar", "a vector", "a matrix")


def as_float_array(value: Any, name: str, *dimensions: int, finite: bool = True) -> np.ndarray:
    """Return `value` as floats, possibly a view. Its ndim must be in `dimensions`, if given."""
    expected = " or ".join(_SHAPES[k] for k in dimensions) or "numbers"
    try:
        array = np.asarray(value)
        if value is None or array.dtype.kind not in "biufO":
            raise TypeError
        array = array.astype(float, copy=False)
    except TypeError, ValueError, OverflowError:
        raise OptionError(f"{name} is {quote(value)}. Give {expected}.") from None
    if isinstance(value, np.ma.MaskedArray):
        array = np.where(value.mask, np.nan, array)
    if not array.size or (dimensions and array.ndim not in dimensions):
        raise OptionError(f"{name} has shape {array.shape}. Give {expected}.")
    if finite:
        check_elements(np.isfinite(array), array, name, "Give finite numbers, with none missing.")
    return array


def check_elements(condition: Any, values: np.ndarray, name: str, advice: str) -> None:
    """Raise an error that names the first element of `values` for which the mask is false."""
    if not np.asarray(condition).all():
        position = np.unravel_index(np.argmin(condition), np.shape(condition))
        index = f"[{', '.join(map(str, position))}]" if position else ""
        raise OptionError(f"{name}{index} is {values[position]:g}. {advice}")


def as_positive_array(value: Any, name: str, *dimensions: int) -> np.ndarray:
    array = as_float_array(value, name, *dimensions)
    check_elements(array > 0, array, name, "It must be above zero.")
    return array


def as_covariance_matrix(value: Any, name: str) -> np.ndarray:
    """Return a symmetric matrix that is positive semidefinite up to rounding.

    The tests use the correlation matrix, so they do not depend on the variables' units.
    """
    matrix = as_float_array(value, name, 2)
    if len(matrix) != matrix.shape[1]:
        raise OptionError(f"{name} has shape {matrix.shape}. A covariance matrix is square.")
    is_float32 = np.asarray(value).dtype == np.float32
    tolerance = len(matrix) * (1e-6 if is_float32 else 1e-10)
    off_diagonal = ~np.eye(len(matrix), dtype=bool)
    check_elements(off_diagonal | (matrix >= 0), matrix, name, "A variance cannot be negative.")
    sd = np.sqrt(matrix.diagonal())
    bound = np.outer(sd, sd)
    is_symmetric = np.abs(matrix - matrix.T) <= tolerance * bound
    check_elements(is_symmetric, matrix, name, "A covariance matrix must be symmetric.")
    advice = "No covariance exceeds the product of the two standard deviations."
    check_elements(np.abs(matrix) <= (1 + tolerance) * bound, matrix, name, advice)
    matrix = matrix / 2 + matrix.T / 2
    correlations = matrix / np.where(bound > 0, bound, 1.0)
    if minor_order := lapack.dpotrf(correlations + tolerance * np.eye(len(matrix)))[1]:
        raise OptionError(
            f"{name} is not a covariance matrix: the block of its first {minor_order} variables is "
            "not positive semidefinite. Rounded entries, or pairwise deletion of missing values, "
            "can cause this."
        )
    return matrix


def get_labels(value: Any) -> list[str] | None:
    """Return the labels of a frame, series or mapping if all are strings, else None."""
    labels = value.keys() if hasattr(value, "keys") else getattr(value, "columns", [None])
    return list(labels) if all(isinstance(label, str) for label in labels) else None


def align_moments(mean: Any, cov: Any, names: Any) -> tuple[np.ndarray, np.ndarray, tuple]:
    """Return the means, covariance matrix and names (possibly empty), in one order."""
    mean_labels, cov_labels = get_labels(mean), get_labels(cov)
    means = as_float_array(
        list(mean.values()) if isinstance(mean, dict) else mean, "mean", 1
    ).copy()
    matrix = as_covariance_matrix(cov, "cov")
    if len(means) != len(matrix):
        raise OptionError(
            f"mean has {format_count(len(means), 'value')}, and cov has shape {matrix.shape}. "
            "Give both for the same variables."
        )
    if names is not None:
        names = [*map(str, names)] if isinstance(names, Iterable) else []
        if not len(names) == len(set(names)) == len(means):
            raise OptionError(f"names must be {len(means)} different names, one for each mean.")
    if mean_labels and cov_labels and mean_labels != cov_labels:
        raise OptionError("mean and cov are labelled differently. Put both in the same order.")
    if names and (labels := mean_labels or cov_labels) and set(labels) == set(names):
        order = [labels.index(name) for name in names]
        means, matrix = means[order], matrix[np.ix_(order, order)]
    return means, matrix, tuple(names or mean_labels or cov_labels or ())
