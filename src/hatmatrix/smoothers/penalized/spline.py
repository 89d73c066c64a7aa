"""Penalized cubic splines: one curve, or a sum of curves with a penalty for each."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, starmap
from typing import Any, Self

import numpy as np

from hatmatrix.display.summary import truncate_middle
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import DesignBlock, symmetrize_lower
from hatmatrix.engine.layout import Layout
from hatmatrix.engine.primitives.bspline import BSplineBasis, BSplineColumns, SquaredNorm
from hatmatrix.errors import LimitError, OptionError, quote, quote_list, suggest_name
from hatmatrix.formula.design import Design
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.formula.terms import Term
from hatmatrix.linear.basis import Basis
from hatmatrix.model.smoother import Smoother, is_number
from hatmatrix.records import Record
from hatmatrix.smoothers.penalized.additivity import MAX_TERM_FUNCTIONS, InteractionProbe
from hatmatrix.smoothers.penalized.factors import (
    FactorCoding,
    list_factor_terms,
    to_log,
    validate_penalty,
)
from hatmatrix.smoothers.penalized.interactions import (
    Interaction,
    get_numeric_columns,
    list_interactions,
)
from hatmatrix.smoothers.penalized.knots import distribute_knots, summarize_columns
from hatmatrix.smoothers.penalized.natural_spline import NaturalSpline
from hatmatrix.smoothers.penalized.reml import compute_df, find_log_penalty
from hatmatrix.smoothers.penalized.streaming import (
    StreamingOperator,
    check_overflow,
    make_centring,
    read_view,
    scan_with_totals,
)
from hatmatrix.smoothers.penalized.terms import PenalizedTerm, solve_terms

MAX_CURVES = 300
MAX_DF = 500
MAX_INTERACTION_COLUMNS = 3_000
# Factors with fewer levels share a penalty. One outlier in a rare level would decide their own.
_MIN_SEPARATE_LEVELS = 12


@dataclass(frozen=True)
class Spline(Smoother):
    """A sum of penalized cubic splines, one for each numeric regressor.

    Each curve is linear beyond its data. ``te(a, b)`` adds a surface, and ``s(x, by=g)`` a curve
    for each level. A factor's levels are shrunk toward their mean.

    Parameters
    ----------
    df : float or mapping, optional
        The effective degrees of freedom that each curve would have by itself: 2 is a straight
        line. A mapping gives them by regressor. Any that is omitted is tuned by REML.
    factor_alpha : float or mapping, optional
        The penalty on a factor's levels, as for `Ridge`. With 0 they are not shrunk.
    """

    df: float | Mapping[str, float] | None = field(default=None, hash=False)
    factor_alpha: float | Mapping[str, float] | None = field(default=None, hash=False)
    streams = fits_smooths = True

    def __post_init__(self) -> None:
        for value in _list_values(self.factor_alpha):
            validate_penalty("factor_alpha", value)
        for df in _list_values(self.df):
            if df is not None and not (is_number(df) and 2 <= df <= MAX_DF):
                raise OptionError(
                    f"df must be from 2 (a straight line) to {MAX_DF}, got {quote(df)}. Omit it "
                    "to have it tuned."
                )

    def fit(self, rows: ModelFrame) -> SplineOperator:
        design, layout, smooths = rows.design, rows.layout, list_interactions(rows.design)
        coding, view = FactorCoding(design, layout), make_centring(rows)
        requested = self._get_df_by_column(rows)
        max_df = max([0, *filter(None, requested.values())])
        histograms, count = summarize_columns(rows, list(requested), max_df, bool(smooths))
        knot_counts = dict.fromkeys(requested, count) | {
            get_numeric_columns(smooth, design, coding)[0]: smooth.knot_counts[0]
            for smooth in design.formula.smooths
            if not smooth.is_tensor and smooth.knot_counts[0]
        }
        knots = {k: distribute_knots(h, knot_counts[k]) for k, h in histograms.items()}
        knots = {column: values for column, values in knots.items() if len(values) > 2}
        interactions: list[Interaction] = []
        for smooth in smooths:
            margins = {k: histograms[k] for k in get_numeric_columns(smooth, design, coding)}
            interactions += filter(None, [Interaction.from_histograms(smooth, design, margins)])
        # B-splines need no centre, and one that an outlier has shifted would lose digits.
        view = replace(view, centre=view.centre.copy())
        view.centre[list(knots)] = 0.0
        splines, columns = _make_columns(design, layout, view, knots, interactions)
        gram, totals = scan_with_totals(rows, view, partial(_GramAccumulator, columns))
        check_overflow(rows, gram.diagonal())

        fixed_df = [requested[column] for column in knots]
        linear, curves = _make_curves(gram[1:, 1:], splines, columns, fixed_df, coding)
        factor_names = _list_penalized_factors(design)
        raw = slice(1, 1 + layout.width)
        factors = coding.make_terms(factor_names.values(), gram[raw, raw], totals)
        factors = self._set_factor_penalties(
            dict(zip(factor_names, factors, strict=True)), columns.width
        )
        for term in factor_names.values():
            linear[:, 1 + coding.columns[term]] = 0.0
        spans = starmap(slice, pairwise(columns.starts[len(knots) :]))
        products = [i.make_term(gram[1:, 1:], s) for i, s in zip(interactions, spans, strict=True)]
        unpenalized = np.hstack([linear, *(product[0] for product in products)])
        terms = [*curves, *factors, *(product[1] for product in products)]
        fit = solve_terms(gram, unpenalized, terms, totals.n)

        operator = SplineOperator(design, layout, rows, view, fit.solution)
        operator.totals, operator.tuning_df = totals, fit.tuning_df
        operator.interaction_probe = _make_probe(gram, linear, curves, factors, columns)
        is_aliased = (fit.is_aliased[: linear.shape[1]] & linear.any(axis=0))[1:]
        operator.notes = _make_notes(rows, columns, fixed_df, np.flatnonzero(is_aliased))
        operator.notes += _make_smooth_notes(design, interactions, self.df)
        logs = iter(fit.log_multipliers)
        df = np.array([compute_df(curve.penalties[0], next(logs)) for curve in curves])
        # A factor with one level has no penalty to tune.
        factor_alpha = {name: float(np.nan_to_num(np.exp(next(logs)))) for name in factor_names}
        product_df = fit.df[len(curves) + len(factors) :] + [p[0].shape[1] for p in products]
        df = np.append(df.round(9).clip(2, MAX_DF), product_df)
        return operator.set_terms(columns, interactions, df, factor_alpha)

    def _set_factor_penalties(
        self, terms: dict[str, PenalizedTerm], width: int
    ) -> list[PenalizedTerm]:
        """Apply `factor_alpha`, and extend each basis with zeros to `width` rows."""
        alphas: Any = self.factor_alpha
        alphas = alphas if isinstance(alphas, Mapping) else dict.fromkeys(terms, alphas)
        for name in alphas.keys() - terms.keys():
            raise OptionError(
                f"factor_alpha key {quote(name)} is no penalized factor. "
                + suggest_name(name, terms)
            )
        return [
            PenalizedTerm(
                np.pad(basis, ((0, width - len(basis)), (0, 0))),
                penalties,
                to_log(alphas.get(name)),
                is_pooled=alphas.get(name) is None and basis.shape[1] + 1 < _MIN_SEPARATE_LEVELS,
            )
            for name, (basis, penalties, *_) in terms.items()
        ]

    def _get_df_by_column(self, rows: ModelFrame) -> dict[int, float | None]:
        """Return the requested df of each dense column that may get a curve."""
        design, indices = rows.design, np.argsort(rows.layout.order)
        columns = {
            design.names[k]: int(indices[k])
            for variable, *others in design.formula.terms
            if not (
                others or variable.text in design.levels or variable.is_call_to("bs", "ns", "poly")
            )
            for k in design.term_columns.get(variable.label, ())
        }
        if len(columns) > MAX_CURVES:
            raise LimitError(
                f"the formula has {len(columns):,} numeric regressors, and Spline takes at most "
                f"{MAX_CURVES}. Use Ridge, or fewer regressors."
            )
        if not isinstance(self.df, Mapping):
            return dict.fromkeys(columns.values(), self.df)
        for name in self.df:
            if name not in columns:
                raise OptionError(
                    f"df key {quote(name)} is no numeric regressor. {suggest_name(name, columns)}"
                )
        return {column: self.df.get(name) for name, column in columns.items()}


class SplineOperator(StreamingOperator):
    kind = "spline"
    method = "Penalized spline"

    def set_terms(
        self,
        columns: BSplineColumns,
        interactions: list[Interaction],
        df: np.ndarray,
        factor_alpha: dict[str, float],
    ) -> Self:
        """`df` holds that of each curve, and then of each interaction."""
        self._columns, self._interactions, self._df = columns, interactions, df
        self.term_count = len(df) + sum(map(bool, factor_alpha.values()))
        names = _get_names(self.design, self.layout, columns.columns)
        by_name = dict(zip(names, df.tolist(), strict=False))
        curve_df = by_name if len(df) > 1 else next(iter(by_name.values()), None)
        self.settings = Spline(curve_df, factor_alpha or None)
        if len(df) > 1:
            names += [interaction.smooth.node.text for interaction in interactions]
            ranked = sorted(zip(names, df, strict=True), key=lambda item: -item[1])
            items = [f"{truncate_middle(name, 30)} {value:.1f}" for name, value in ranked[:4]]
            details = ", ".join(items + ["..."] * (len(df) > 4))
            self.method = f"{'Penalized' if interactions else 'Additive'} splines (df: {details})"
        return self

    def expand_columns(self, matrix: DesignBlock) -> DesignBlock:
        return self._columns.expand_columns(matrix)

    def compute_forms(
        self, matrix: DesignBlock, norm: SquaredNorm | None
    ) -> tuple[np.ndarray, Any]:
        return self._columns.compute_forms(matrix, self.solution.coefficients, norm)

    def list_terms(self) -> list[str]:
        interactions = (interaction.smooth.node.text for interaction in self._interactions)
        return ["Intercept", *self.design.term_columns, *interactions]

    def compute_term_values(self, raw: DesignBlock) -> np.ndarray:
        columns, owners = self._columns, self._list_column_terms()
        term_count = len(self.list_terms())
        products = range(term_count - len(self._interactions), term_count)
        spline_owners = np.repeat([*owners[columns.columns], *products], np.diff(columns.starts))
        owners = np.append(owners, spline_owners).astype(np.intp)
        expanded = columns.expand_columns(self.view.apply(raw))
        values = expanded.multiply_by_group(self.solution.coefficients, owners, term_count)
        values[0] += self.response_centre
        return values

    def compute_cross_products(self, matrix: DesignBlock, weights: np.ndarray) -> np.ndarray:
        upper = np.zeros((self._columns.width,) * 2)
        self._columns.add_cross_products(upper, matrix, weights, np.empty((0, matrix.size)))
        return symmetrize_lower(upper.T)

    def to_record(self) -> dict[str, Any]:
        return super().to_record() | {
            "columns": self._columns.columns,
            "knots": {str(k): curve.knots for k, curve in enumerate(self._columns.curves)},
            "interactions": {i.smooth.node.text: i.to_record() for i in self._interactions},
            "df": self._df,
            "factor_alpha": self.settings.factor_alpha,
        }

    @classmethod
    def from_record(
        cls, record: Record, design: Design, layout: Layout, rows: ModelFrame | None
    ) -> Self:
        skip = int(record.version == 1)  # Format 1 counts the response as column 0.
        indices = record.get_integers("columns", (None,), skip, skip + layout.dense_width) - skip
        knots = {
            j: record.get_record("knots").get_floats(str(k), (None,)) for k, j in enumerate(indices)
        }
        valid = all(3 <= len(x) <= 2 * MAX_DF and (np.diff(x) > 0).all() for x in knots.values())
        record.check(valid and len(knots) <= MAX_CURVES, "knots")
        interactions, coding = [], FactorCoding(design, layout)
        for smooth in list_interactions(design):
            if (stored := record.get_record("interactions")).has(text := smooth.node.text):
                margins = get_numeric_columns(smooth, design, coding)
                interactions += [Interaction.from_record(stored.get_record(text), smooth, margins)]
        _, columns = _make_columns(design, layout, read_view(record, layout), knots, interactions)
        operator = cls.read_solution(record, design, layout, rows, columns.width)
        df = record.get_floats("df", (len(knots) + len(interactions),))
        factor_alpha = dict.fromkeys(_list_penalized_factors(design), 0.0)  # As in format 1.
        if record.has("factor_alpha"):
            factor_alpha = record.get_mapping("factor_alpha", float)
        record.check(all(0 <= value < np.inf for value in factor_alpha.values()), "factor_alpha")
        return operator.set_terms(columns, interactions, df, factor_alpha)


def _list_values(setting: Any) -> list[Any]:
    return list(setting.values()) if isinstance(setting, Mapping) else [setting]


def _make_columns(
    design: Design, layout: Layout, view: Basis, knots: dict, interactions: list[Interaction]
) -> tuple[list[NaturalSpline], BSplineColumns]:
    # Several curves could fit a few outlying rows by large swings that cancel only at those rows.
    splines = [NaturalSpline.from_knots(values, len(knots) > 1) for values in knots.values()]
    curves = [BSplineBasis(*item, s.table) for item, s in zip(knots.items(), splines, strict=True)]
    products = [interaction.make_product(design, layout, view) for interaction in interactions]
    if (count := sum(a.width * b.width for a, b in products)) > MAX_INTERACTION_COLUMNS:
        raise LimitError(
            f"the s(by=) and te() terms need {count:,} columns, and the limit is "
            f"{MAX_INTERACTION_COLUMNS:,}. Lower their k, or merge some levels."
        )
    return splines, BSplineColumns(layout, curves, products)


def _list_penalized_factors(design: Design) -> dict[str, Term]:
    """Beside a slope for each level, a penalty on the levels would depend on the origin of x."""
    terms = design.formula.terms
    slopes = [set(term) for term in terms if any(v.text not in design.levels for v in term)]
    return {
        name: term
        for name, term in list_factor_terms(design).items()
        if not any(slope.issuperset(term) for slope in slopes)
    }


class _GramAccumulator:
    """Accumulates the Gram matrix of [y, X, B-splines]."""

    def __init__(self, columns: BSplineColumns) -> None:
        self._columns, self._upper = columns, np.zeros((1 + columns.width,) * 2)

    def update(self, block: Block) -> None:
        self._columns.add_cross_products(
            self._upper, block.matrix, block.total_weights, block.responses
        )

    def merge(self, other: Self) -> None:
        self._upper += other._upper

    def finish(self) -> np.ndarray:
        return symmetrize_lower(self._upper.T)


def _make_curves(
    gram: np.ndarray,
    splines: list[NaturalSpline],
    columns: BSplineColumns,
    fixed_df: list[float | None],
    coding: FactorCoding,
) -> tuple[np.ndarray, list[PenalizedTerm]]:
    """Return the constant followed by the raw columns, and the nonlinear part of each curve."""
    linear, curves = np.eye(columns.width, 1 + columns.starts[0], 1), []
    linear[: columns.starts[0], :1] = constant = coding.make_constant()
    for k, (spline, df) in enumerate(zip(splines, fixed_df, strict=True)):
        span = slice(*columns.starts[k : k + 2])
        basis = np.zeros((columns.width, spline.basis.shape[1]))
        basis[span], penalty = spline.diagonalize_penalty(gram[span, span])
        # A spline's linear function replaces its raw column.
        linear[:, 1 + columns.columns[k]] = basis[:, 1]
        if not constant.any():
            linear[:, 0] = basis[:, 0]
        curves.append(PenalizedTerm(basis[:, 2:], penalty[None], find_log_penalty(penalty, df)))
    return linear, curves


def _make_probe(
    gram: np.ndarray,
    linear: np.ndarray,
    curves: list[PenalizedTerm],
    factors: list[PenalizedTerm],
    columns: BSplineColumns,
) -> InteractionProbe | None:
    slopes = 1 + columns.columns
    bases = [np.hstack([t.basis, linear[:, [k]]]) for t, k in zip(curves, slopes, strict=True)]
    # A factor with many levels is represented by its own effect.
    bases += [
        basis if basis.shape[1] < MAX_TERM_FUNCTIONS else basis @ (basis.T @ gram[1:, :1])
        for basis, *_ in factors
    ]
    others = np.delete(linear, [0, *slopes], axis=1).T
    bases += [column[:, None] for column in others if column.any() and any(column != linear[:, 0])]
    return InteractionProbe.from_bases(bases, gram[1:, 1:], linear[:, 0])


def _get_names(design: Design, layout: Layout, columns: np.ndarray) -> list[str]:
    return [design.names[index] for index in layout.order[columns]]


def _make_notes(
    rows: ModelFrame, columns: BSplineColumns, fixed_df: list[float | None], aliased: np.ndarray
) -> tuple[str, ...]:
    design, layout, notes = rows.design, rows.layout, []
    if not (names := _get_names(design, layout, columns.columns)):
        notes.append("The fit is linear: no term is a numeric regressor with three or more values.")
    elif not layout.intercept:
        notes.append("A spline includes a constant, so the fit has an intercept.")
    if names and any(len(term) > 1 for term in design.formula.terms):
        notes.append("Interactions enter linearly. For smooth ones write te(a, b) or s(x, by=g).")
    curves = zip(names, fixed_df, columns.curves, strict=True)
    if limited := [name for name, df, curve in curves if (df or 0) > len(curve.knots)]:
        notes.append(
            f"Too few distinct values or knots for the requested df: {quote_list(limited)}."
        )
    # Column 0 is the intercept, which repeats the constant.
    if layout.intercept and len(aliased := aliased[aliased > 0]):
        notes.append(
            f"Aliased: {quote_list(_get_names(design, layout, aliased))} (zero, or a combination "
            "of other columns). New rows that break this relation are extrapolations."
        )
    return tuple(notes)


def _make_smooth_notes(design: Design, interactions: list[Interaction], df: Any) -> tuple[str, ...]:
    notes, fitted = [], [interaction.smooth for interaction in interactions]
    for smooth in list_interactions(design):
        text, by = quote(smooth.node.text), smooth.variables[1].text
        if smooth not in fitted:
            notes.append(f"{text} has no interaction, because one of its variables is constant.")
        elif not smooth.is_tensor and by not in design.levels:
            notes.append(
                f"In {text}, by is numeric, so it multiplies the curve. For a curve for each "
                f"value, write by={quote(f'C({by})')}."
            )
    if fitted and is_number(df):
        notes.append("df sets the main effects. The rest of te() and s(by=) is tuned by REML.")
    return tuple(notes)
