"""A Gaussian prior on the coefficients, as pseudo-observations."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np

from hatmatrix.engine.block import GramAccumulator
from hatmatrix.errors import (
    OptionError,
    UnknownNameError,
    format_count,
    quote,
    suggest_name,
    validate_keywords,
)
from hatmatrix.formula.design import Design
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.formula.names import normalize_name
from hatmatrix.linear.solver import MAGNITUDE_LIMITS
from hatmatrix.smoothers.penalized import streaming
from hatmatrix.smoothers.penalized.ridge import Ridge
from hatmatrix.theory.validation import (
    as_covariance_matrix,
    as_float_array,
    as_positive_array,
    check_elements,
    get_labels,
)
from hatmatrix.theory.whitening import SequentialResiduals


@dataclass(frozen=True, eq=False)
class Prior:
    """A Gaussian prior on the coefficients. Give at most one of `sd`, `cov` and `precision`.

    `mean`, `sd` and `precision` take one number for all the slopes (for the intercept, if there are
    none), a mapping by coefficient or term, or a list with a value for each coefficient. Whatever
    has no `sd` or `precision` has a flat prior.

    Attributes
    ----------
    sd, cov
        In the units of the coefficients, for the error SD `sigma`, which they require.
    precision
        Relative to the error precision: a penalty on the squared distance from `mean`. It may be a
        matrix, and singular.
    sigma : float, optional
        The standard deviation of the errors. By default p(σ) ∝ 1 / σ.
    sigma_df : float, optional
        The prior degrees of freedom of `sigma`. By default `sigma` is known exactly.
    """

    mean: Any = 0.0
    sd: Any = None
    _: KW_ONLY
    cov: Any = None
    precision: Any = None
    sigma: float | None = None
    sigma_df: float | None = None

    def __post_init__(self) -> None:
        options = [name for name in ("sd", "cov", "precision") if getattr(self, name) is not None]
        if len(options) > 1:
            raise OptionError(f"the prior has both {options[0]} and {options[1]}. Give only one.")
        for name in ("sigma", "sigma_df"):
            if getattr(self, name) is not None:
                as_positive_array(getattr(self, name), name, 0)
        for name in ("sd", "cov", "sigma_df"):
            if self.sigma is None and getattr(self, name) is not None:
                raise OptionError(
                    f"a prior with {name} also needs sigma, the error SD (with sigma_df if it is "
                    "uncertain). Or give precision, which is relative to the error precision."
                )

    @property
    def noise_df(self) -> float:
        return 0.0 if self.sigma is None else float(self.sigma_df or math.inf)

    def make_pseudo_observations(self, design: Design) -> np.ndarray:
        """Return rows [R, R mean] of shape (k, p + 1), where R'R is the relative precision."""
        mean, root = (
            expand_to_coefficients(self.mean, "mean", design, 0.0),
            self._compute_precision_factor(design),
        )
        root = root[root.any(axis=1)]
        ignored = (mean != 0) & ~root.any(axis=0)
        if ignored.any() and (not len(root) or get_labels(self.mean)):
            raise OptionError(
                f"a flat prior has no mean. Give {quote(design.names[ignored.argmax()])} an sd, "
                "cov or precision too."
            )
        rows = np.column_stack([root, root @ mean])
        if not np.abs(rows).max(initial=0) < MAGNITUDE_LIMITS[1]:
            raise OptionError("the prior is too tight to compute with. Widen it, or use offset().")
        return rows

    def _compute_precision_factor(self, design: Design) -> np.ndarray:
        sigma = float(self.sigma or 1.0)
        if self.sd is not None:
            sd = expand_to_coefficients(self.sd, "sd", design, math.inf, finite=False)
            check_elements(
                sd > 0, sd, "sd", "It must be above zero. To fix a coefficient, use offset()."
            )
            return np.diag(sigma / sd)
        if self.cov is not None:
            factorization = SequentialResiduals.from_covariance(
                _validate_matrix(self.cov, "cov", design)
            )
            if not factorization.is_independent.all():
                raise OptionError("the prior's cov is singular. Pass a positive definite matrix.")
            return sigma * factorization.whitener
        if self.precision is None:
            return np.empty((0, len(design.names)))
        if np.array(self.precision, object).ndim == 2:
            return SequentialResiduals.from_covariance(
                _validate_matrix(self.precision, "precision", design)
            ).root.T
        precision = expand_to_coefficients(self.precision, "precision", design, 0.0)
        check_elements(precision >= 0, precision, "precision", "It must be zero or more.")
        return np.diag(np.sqrt(precision))


Prior.__init__ = validate_keywords(Prior.__init__)  # type: ignore[method-assign]


def to_prior(value: Any, rows: ModelFrame) -> Prior:
    if isinstance(value, Prior):
        return value
    if isinstance(value, Ridge) and rows.design.levels:
        return Prior(precision=_compute_penalty_matrix(value, rows))
    if isinstance(value, Ridge):
        alpha = value.fit(rows).settings.alpha if value.alpha is None else value.alpha
        return Prior(precision=alpha * _compute_variances(rows))
    if value is None or (isinstance(value, str) and value == "flat"):
        return Prior()
    raise OptionError(
        f"prior is {quote(value)}. Pass one such as Prior(mean=0, sd=1, sigma=2), hm.Ridge(alpha) "
        "or 'flat'."
    )


def expand_to_coefficients(
    value: Any, option: str, design: Design, default: float, finite: bool = True
) -> np.ndarray:
    """Return a value for each coefficient, from a mapping, a list, or one for all the slopes."""
    names = design.names
    values = np.full(len(names), default)
    if isinstance(value, Mapping) or get_labels(value):
        indices: dict[str, Any] = {**design.term_columns, **{n: [k] for k, n in enumerate(names)}}
        # A coefficient's value overrides its term's.
        for key, entry in sorted(value.items(), key=lambda item: item[0] in names):
            name = key if key in indices else normalize_name(str(key))
            if name not in indices:
                raise UnknownNameError(
                    f"{option} has no coefficient {quote(key)}. {suggest_name(name, indices)}"
                )
            values[indices[name]] = as_float_array(
                entry, f"{option} of {quote(key)}", 0, finite=finite
            )
        return values
    array = as_float_array(value, option, 0, 1, finite=finite)
    if array.ndim:
        _check_count(len(array), option, design)
        return array.copy()
    values[int(design.formula.intercept and len(names) > 1) :] = array
    return values


def _validate_matrix(value: Any, option: str, design: Design) -> np.ndarray:
    matrix = as_covariance_matrix(value, option)
    _check_count(len(matrix), option, design)
    if (labels := get_labels(value)) and tuple(labels) != design.names:
        raise OptionError(f"{option} is labelled, but not as the coefficients are. Reorder it.")
    return matrix


def _check_count(count: int, option: str, design: Design) -> None:
    if count != len(design.names):
        raise OptionError(
            f"{option} is for {format_count(count, 'coefficient')}, and the model has "
            f"{len(design.names)}: {quote(', '.join(design.names))}. Give one for each, in order."
        )


def _compute_penalty_matrix(ridge: Ridge, rows: ModelFrame) -> np.ndarray:
    """Return the fit's penalty, which couples the levels of a factor, as a precision matrix."""
    operator = ridge.fit(rows)
    _, root, shrinkage = operator.solution.diagonalize()
    gram = operator.scan_blocks(partial(GramAccumulator, len(root)))
    # root' gram root is diag(shrinkage), so these columns are dual to those of the root.
    is_penalized = (shrinkage > 0) & (shrinkage < 1 - 1e-13)
    shrinkage = shrinkage[is_penalized]
    factor = gram @ root[:, is_penalized] * np.sqrt(1 - shrinkage) / shrinkage
    factor[: rows.layout.intercept] = 0.0
    factor = factor[rows.layout.order.argsort()]
    return factor @ factor.T


def _compute_variances(rows: ModelFrame) -> np.ndarray:
    """Return the variances by which `Ridge` standardizes, centred only if there is an intercept."""
    view = streaming.make_centring(rows)
    products, totals = streaming.scan_with_totals(rows, view, partial(GramAccumulator, view.width))
    squares = products.diagonal()
    if rows.layout.intercept:
        centred = squares - products[0] ** 2 / totals.total_weight
        squares = np.where(centred > 1e-14 * squares, centred, 0.0)
    return squares[rows.layout.order.argsort()] / totals.n
