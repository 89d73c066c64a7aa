"""Ridge regression: least squares with a penalty on the standardized slopes."""

import math
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg import lapack

from hatmatrix.display.summary import format_number
from hatmatrix.engine.accumulators import ListAccumulator, ReduceAccumulator
from hatmatrix.engine.block import Block, NormalEquationsAccumulator
from hatmatrix.engine.layout import Layout
from hatmatrix.engine.totals import Totals
from hatmatrix.formula.design import Design
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.linear.basis import Basis
from hatmatrix.model.smoother import Smoother
from hatmatrix.records import Record
from hatmatrix.smoothers.penalized.factors import (
    FactorCoding,
    list_factor_terms,
    to_log,
    validate_penalty,
)
from hatmatrix.smoothers.penalized.spectrum import Spectrum
from hatmatrix.smoothers.penalized.streaming import (
    StreamingOperator,
    check_overflow,
    make_centring,
    scan_with_totals,
)
from hatmatrix.smoothers.penalized.terms import PenalizedTerm, solve_terms

# A relative norm below this is rounding error in the cross-products.
_RANK_TOLERANCE = 1e-7
_EIGENVALUE_TOLERANCE = 1e-12
_MAX_DECADES = 5
# With this many rows per coefficient, GCV is close enough to the leave-one-out error.
_MIN_GCV_ROWS_PER_COEFFICIENT = 200


@dataclass(frozen=True)
class Ridge(Smoother):
    """Least squares plus `alpha` times the sum of the squared standardized slopes.

    The intercept is not penalized, and weights are scaled to a mean of 1.

    Parameters
    ----------
    alpha : float, optional
    factor_alpha : float, optional
        The penalty on the squared deviations of each factor's levels from their mean. By default
        it is `alpha` if that is passed. If neither is, both minimize the leave-one-out RMSE.
    """

    alpha: float | None = None
    factor_alpha: float | None = None
    streams = True

    def __post_init__(self) -> None:
        validate_penalty("alpha", self.alpha)
        validate_penalty("factor_alpha", self.factor_alpha)

    def fit(self, rows: ModelFrame) -> RidgeOperator:
        view = make_centring(rows)
        factor, totals = _factorize_gram(rows, view)
        if list_factor_terms(rows.design):
            return self._fit_with_factors(rows, view, factor, totals)
        spectrum = _compute_spectrum(factor, totals, rows.layout.intercept)
        alpha, tuning_df = self.alpha, 0.0
        if alpha is None:
            _, alpha, tuning_df = _select_alpha(rows, view, spectrum, totals)
        operator = RidgeOperator(rows.design, rows.layout, rows, view, spectrum.solve_ridge(alpha))
        operator.totals, operator.tuning_df = totals, tuning_df
        return operator.set_penalty(Ridge(float(alpha)), totals.n <= len(spectrum.scores))

    def _fit_with_factors(
        self, rows: ModelFrame, view: Basis, factor: np.ndarray, totals: Totals
    ) -> RidgeOperator:
        layout, names, gram = rows.layout, list_factor_terms(rows.design), factor @ factor.T
        coding, is_numeric = FactorCoding(rows.design, layout), np.ones(layout.width, bool)
        for term in names.values():
            is_numeric[coding.columns[term]] = False
        spectrum = _compute_spectrum(factor[np.append(True, is_numeric)], totals, layout.intercept)
        is_slope = spectrum.penalties > 0
        basis = np.zeros((layout.width, is_slope.sum()))
        basis[is_numeric] = spectrum.directions[:, is_slope]
        terms = [
            PenalizedTerm(basis, spectrum.penalties[None, is_slope]),
            *coding.make_terms(names.values(), gram[1:, 1:], totals),
        ]
        constant, alpha, tuning_df = coding.make_constant(), self.alpha, 0.0
        factor_alpha = alpha if self.factor_alpha is None else self.factor_alpha
        if factor_alpha is None:
            alpha, factor_alpha, tuning_df = _select_alphas(
                rows, view, gram, constant, terms, totals
            )
        logs = to_log(alpha), to_log(factor_alpha)
        terms = [term._replace(log_multiplier=logs[k > 0]) for k, term in enumerate(terms)]
        fit = solve_terms(gram, constant, terms, totals.n)
        operator = RidgeOperator(rows.design, layout, rows, view, fit.solution)
        operator.totals, operator.tuning_df = totals, tuning_df + fit.tuning_df
        alpha = np.nan_to_num(np.exp(fit.log_multipliers[0])) if alpha is None else alpha
        settings = Ridge(float(alpha), float(factor_alpha))
        return operator.set_penalty(settings, totals.n <= len(fit.solution.shrinkage))


class RidgeOperator(StreamingOperator):
    kind = "ridge"
    debiasing_steps = np.inf

    def set_penalty(self, settings: Any, is_saturated: bool) -> Self:
        values = {name: value for name, value in settings.as_dict().items() if value is not None}
        details = [f"{name} = {format_number(value, 3)}" for name, value in values.items()]
        self.settings, self.method = settings, f"Ridge regression ({', '.join(details)})"
        self.term_count = max(len(self.solution.shrinkage) - self.layout.intercept, 0)
        if is_saturated:
            self.mean_interval_refusal = (
                "the design has as many independent columns as rows, so the bias is not estimable"
            )
        return self

    def get_coefficients(self) -> np.ndarray:
        raw = self.view.to_raw(self.solution.coefficients)
        raw[:1] += self.response_centre
        return raw[np.argsort(self.layout.order)]

    def to_record(self) -> dict[str, Any]:
        is_saturated = self.mean_interval_refusal is not None
        return super().to_record() | self.settings.as_dict() | {"saturated": is_saturated}

    @classmethod
    def from_record(
        cls, record: Record, design: Design, layout: Layout, rows: ModelFrame | None
    ) -> Self:
        operator = cls.read_solution(record, design, layout, rows, layout.width)
        is_saturated = bool(record.get_optional("saturated", bool))
        settings = Ridge(record.get("alpha", float), record.get_optional("factor_alpha", float))
        return operator.set_penalty(settings, is_saturated)


def _factorize_gram(rows: ModelFrame, view: Basis) -> tuple[np.ndarray, Totals]:
    """Return F, with at most n columns, such that F F' is the Gram matrix of [y, X]."""
    if rows.inputs.source.size <= view.width + 1:
        blocks, totals = scan_with_totals(rows, view, partial(ListAccumulator, _weight_rows))
        factor = np.concatenate(blocks, axis=1)
        with np.errstate(over="ignore"):
            check_overflow(rows, np.vecdot(factor, factor))
        return factor, totals
    factory = partial(NormalEquationsAccumulator, view.width)
    (xx, yx, yy), totals = scan_with_totals(rows, view, factory)
    gram = np.block([[yy[None], yx], [yx.T, xx]])
    check_overflow(rows, gram.diagonal())
    norms = np.sqrt(gram.diagonal())
    scales = np.where(norms > 0, norms, 1.0)
    lower, order, rank, _ = lapack.dpstrf(gram / scales / scales[:, None], lower=1)
    return np.tril(lower)[np.argsort(order), :rank] * norms[:, None], totals


def _weight_rows(block: Block) -> np.ndarray:
    columns = np.vstack([block.responses, block.matrix.to_dense()])
    return columns * (1.0 if block.total_weights is None else np.sqrt(block.total_weights))


def _compute_spectrum(factor: np.ndarray, totals: Totals, has_intercept: bool) -> Spectrum:
    means = factor @ factor[1] / totals.total_weight if has_intercept else np.zeros(len(factor))
    centred = factor - np.outer(means, factor[1]) if has_intercept else factor
    y, x, norms = centred[0], centred[1:], np.linalg.norm(centred[1:], axis=1)
    varies = norms > _RANK_TOLERANCE * np.linalg.norm(factor[1:], axis=1)
    left, values, right = np.linalg.svd(x[varies] / norms[varies, None], full_matrices=False)
    rank = np.count_nonzero(values > _RANK_TOLERANCE * values.max(initial=0))
    directions = np.zeros((len(x), rank))
    directions[varies] = left[:, :rank] / values[:rank] / norms[varies, None]
    scores, penalties = right[:rank] @ y, 1 / (totals.n * values[:rank] ** 2)
    rss = float(np.sum((y - scores @ right[:rank]) ** 2))
    if has_intercept:
        directions, norm = np.pad(directions, ((0, 0), (1, 0))), math.sqrt(totals.total_weight)
        directions[0] = -means[1:] @ directions
        directions[0, 0] = 1 / norm
        scores, penalties = np.append(means[0] * norm, scores), np.append(0, penalties)
    return Spectrum(directions, scores, penalties, rss)


class _Selection(NamedTuple):
    loss: float
    alpha: float
    tuning_df: float


def _select_alphas(
    rows: ModelFrame,
    view: Basis,
    gram: np.ndarray,
    constant: np.ndarray,
    terms: list[PenalizedTerm],
    totals: Totals,
) -> tuple[float, float, float]:
    """Return the penalties of the first term and of the others, and the df spent on them.

    Their ratio moves from 1 by decades while that lowers the loss.
    """
    yy, yx, gram = gram[0, 0], gram[0, 1:], gram[1:, 1:]
    constant = constant[:, constant.any(axis=0)] / math.sqrt(totals.total_weight)
    basis = np.hstack([term.basis / np.sqrt(term.penalties) for term in terms])
    basis -= constant @ (constant.T @ gram @ basis)
    products, is_factor = (
        basis.T @ gram @ basis,
        np.arange(basis.shape[1]) >= terms[0].basis.shape[1],
    )

    @cache
    def select_at(decade: int) -> _Selection:
        scales = np.where(is_factor, 10 ** (-decade / 2), 1.0)
        values, axes = np.linalg.eigh(products * scales * scales[:, None])
        is_kept = values > _EIGENVALUE_TOLERANCE * values.max(initial=0)
        directions = np.hstack(
            [constant, basis * scales @ (axes[:, is_kept] / np.sqrt(values[is_kept]))]
        )
        scores, penalties = (
            yx @ directions,
            np.append(np.zeros(constant.shape[1]), 1 / values[is_kept]),
        )
        spectrum = Spectrum(directions, scores, penalties, max(yy - scores @ scores, 0.0))
        return _select_alpha(rows, view, spectrum, totals)

    decade, has_ratio = 0, bool(is_factor.any() and not is_factor.all())
    for step in (-1, 1) * has_ratio:
        while abs(decade) < _MAX_DECADES and select_at(decade + step).loss < select_at(
            decade
        ).loss * (1 - 0.2 / totals.n):
            decade += step
    _, alpha, tuning_df = select_at(decade)
    return alpha, alpha * 10.0**decade, tuning_df + bool(decade)


def _select_alpha(rows: ModelFrame, view: Basis, spectrum: Spectrum, totals: Totals) -> _Selection:
    """Search from full shrinkage to none, at eight values per decade."""
    if not len(penalties := spectrum.penalties[spectrum.penalties > 0]):
        return _Selection(np.inf, 0.0, 0.0)
    # With no residual degrees of freedom, tiny penalties all interpolate and only lose digits.
    decades = 2 if totals.n <= len(spectrum.scores) else 3 + math.log10(totals.n)
    low, high = -math.log10(penalties.max()) - decades, 4 - math.log10(penalties.min())
    alphas = np.logspace(high, low, int((high - low) * 8 + 0.37))
    if totals.n < _MIN_GCV_ROWS_PER_COEFFICIENT * len(spectrum.scores):
        compute_press = partial(_compute_press, spectrum, spectrum.compute_shrinkage(alphas))
        (losses,) = rows.scan_blocks(partial(ReduceAccumulator, compute_press), view)
    else:
        losses = spectrum.compute_gcv(alphas, totals.n)
    best = np.where(np.isnan(losses), np.inf, losses).argmin()
    tuning_df = spectrum.estimate_tuning_df(alphas[best]) if best else 0.0
    return _Selection(float(losses[best]), float(alphas[best]), tuning_df)


def _compute_press(spectrum: Spectrum, shrinkage: np.ndarray, block: Block) -> tuple[np.ndarray]:
    """Return the sum of squared leave-one-out residuals for each row of `shrinkage`."""
    total = np.zeros(len(shrinkage))
    for batch in block.iter_batches(2_000):
        components = batch.matrix.multiply(spectrum.directions.T)
        residuals = batch.responses[0] - (shrinkage * spectrum.scores) @ components
        leverages = shrinkage @ components**2 * (1.0 if batch.weights is None else batch.weights)
        squares = (residuals / (1 - leverages)) ** 2
        total += (
            squares.sum(axis=1) if batch.total_weights is None else squares @ batch.total_weights
        )
    return (total,)
