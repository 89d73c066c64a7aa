"""The factorization of a design, from cross-products, to the accuracy of the data.

A Gram matrix squares the condition number, so it is trusted only in a well-conditioned basis.
Centring usually gives one in a single pass. Otherwise each ill-conditioned column is replaced by
its residual on the earlier ones and the pass is repeated. This is block Gram-Schmidt with
reorthogonalization: as accurate as QR, and factors stay sparse.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from hatmatrix.engine import extended_precision
from hatmatrix.engine.block import BlockSource, NormalEquations, NormalEquationsAccumulator
from hatmatrix.engine.design_block import DesignBlock, iter_batch_indices
from hatmatrix.linear.basis import Basis
from hatmatrix.linear.cholesky import MIN_RELIABLE_PIVOT, compute_residual_directions

EPSILON = float(np.finfo(float).eps)
MAX_PASSES = 50


class Tolerances(NamedTuple):
    """The loss of accuracy above which the solver makes another pass."""

    amplification: float  # of rounding errors in the Gram matrix
    cancellation: float  # in a residualized column
    relative: float  # rounding in a coefficient, relative to its value
    relative_to_se: float  # the same, relative to its standard error


STRICT_TOLERANCES = Tolerances(1e3, 1.0, 3e-14, 3e-14)
RELAXED_TOLERANCES = Tolerances(1e5, 1e4, 1e-12, 1e-10)


class NullSpace(NamedTuple):
    """For each of a aliased columns, the combination of raw columns that is zero in every row.

    Attributes
    ----------
    directions : ndarray of shape (a, raw width)
    slack : ndarray of shape (a, 2)
        The absolute tolerance of each, and that relative to the magnitudes of its terms.
    erased : ndarray
        The aliased raw columns whose variation is very small relative to their magnitude.
    dependencies : tuple
        Each aliased raw column, with the raw columns of which it is a linear combination.
    """

    directions: np.ndarray
    tolerance: np.ndarray
    near_constant_columns: np.ndarray = np.empty(0, np.intp)
    dependencies: tuple[tuple[int, np.ndarray], ...] = ()

    def is_estimable(self, raw: DesignBlock) -> np.ndarray:
        """Return the mask of rows that are orthogonal to the null space."""
        estimable = np.ones(raw.size, bool)
        for rows in iter_batch_indices(raw.size, len(self.tolerance)):
            batch = raw.take(rows)
            absolute = batch._replace(dense=np.abs(batch.dense), values=np.abs(batch.values))
            bound = self.tolerance[:, :1] + self.tolerance[:, 1:] * absolute.multiply(
                np.abs(self.directions)
            )
            estimable[rows] = (np.abs(batch.multiply(self.directions)) <= bound).all(axis=0)
        return estimable


class Factorization:
    """What least squares needs of a design of rank q, for any response.

    Attributes
    ----------
    whitener : ndarray of shape (q, q)
        Its columns are orthonormal combinations of the working columns.
    inverse : ndarray of shape (q, q)
        The inverse Gram matrix of the working columns.
    unit_errors : ndarray of shape (q,)
        The classical standard errors of the raw coefficients, for an error variance of 1.
    root : ndarray of shape (q, q)
        Each raw coefficient as a combination of the orthonormal ones, with rows of norm 1.
    influence : ndarray of shape (q, q)
        Times a working row: the derivative of each raw coefficient with respect to that row's
        response, divided by the coefficient's unscaled standard error.
    """

    def __init__(self, basis: Basis, whitener: np.ndarray, null_space: NullSpace) -> None:
        self.whitener, self.null_space = whitener, null_space
        self.gram_inverse = whitener @ whitener.T
        self.correlation_factor = basis.to_raw(whitener).take(basis.columns, 0)
        self.unscaled_se = np.sqrt(np.vecdot(self.correlation_factor, self.correlation_factor))
        self.correlation_factor /= self.unscaled_se[:, None]
        self.influence = basis.to_raw(self.gram_inverse).take(basis.columns, 0)
        self.influence /= self.unscaled_se[:, None]


class _Residualization(NamedTuple):
    """Each working column regressed on those before it. The first axis has length q."""

    norms: np.ndarray  # of the columns
    directions: np.ndarray  # column j is the combination that is the residual of column j
    raw_directions: np.ndarray  # the same, in raw columns
    pivots: np.ndarray  # 1 - R²
    growth: np.ndarray  # the squared norm of the combination, for columns of norm 1
    residual_bound: np.ndarray  # an upper bound on the norm of the residual
    term_norms: np.ndarray  # the summed norms of the raw terms that cancel in the residual
    raw_norms: np.ndarray  # of all raw columns


def factorize_design(
    rows: BlockSource,
    basis: Basis,
    equations: NormalEquations,
    raw_norms: np.ndarray,
    total_weight: float,
    priority: np.ndarray,
    tolerances: Tolerances,
) -> tuple[Factorization, Basis, NormalEquations, float]:
    """Continue from a first pass in the centred `basis`, aliasing what rounding explains.

    Of linearly dependent raw columns, that with the largest `priority` is aliased. Also return
    the final basis, its normal equations, and their amplification of rounding errors.
    """
    layout = rows.layout
    centred_norms = np.sqrt(equations.xx.diagonal())
    # At full rank any order will do, and the formula's keeps factors out of residualized columns.
    order = layout.order
    state = _residualize(order, basis, equations.xx, raw_norms)
    aliased = _find_aliased(rows, order, basis, state)
    if aliased is not None or np.count_nonzero(state.pivots < MIN_RELIABLE_PIVOT):
        order = priority
        state = _residualize(order, basis, equations.xx, raw_norms)
        aliased = _find_aliased(rows, order, basis, state)

    aliased_columns: list[int] = []
    directions, tolerance = np.empty((0, layout.width)), np.empty((0, 2))
    for pass_count in range(1, MAX_PASSES + 1):
        is_stale = False
        while aliased is not None:
            columns, kept = basis.columns[aliased], ~aliased
            remaining = basis.residualization_coefficients[kept[basis.residualized_indices]]
            is_stale |= remaining[:, columns].any()
            relative = 100 * layout.epsilon[columns]
            absolute = 1e-8 * centred_norms[columns] + relative * state.term_norms[aliased]
            tolerance = np.append(tolerance, np.column_stack([absolute, relative]), axis=0)
            directions = np.append(directions, state.raw_directions[:, aliased].T, axis=0)
            aliased_columns += columns.tolist()
            basis, (xx, yx, yy) = basis.drop_columns(aliased), equations
            equations = NormalEquations(xx[np.ix_(kept, kept)], yx[:, kept], yy)
            state = _residualize(order, basis, equations.xx, raw_norms)
            aliased = _find_aliased(rows, order, basis, state)
        improved = basis if is_stale else _improve_basis(basis, state, tolerances)
        if improved is None or pass_count == MAX_PASSES:
            break
        basis = improved
        equations = compute_normal_equations(rows, basis)
        state = _residualize(order, basis, equations.xx, raw_norms)
        aliased = _find_aliased(rows, order, basis, state)

    null_space = NullSpace(directions, tolerance)
    if aliased_columns:
        is_involved = np.abs(directions) * centred_norms > tolerance[:, :1]
        is_involved[:, aliased_columns] = False
        dependencies = tuple(zip(aliased_columns, map(np.flatnonzero, is_involved), strict=True))
        tolerance[:, 0] /= math.sqrt(total_weight)
        is_flat = (centred_norms > 100 * EPSILON * raw_norms) & (centred_norms < 1e-4 * raw_norms)
        erased = np.intersect1d(np.flatnonzero(is_flat), aliased_columns)
        null_space = NullSpace(directions, tolerance, erased, dependencies)
    whitener = state.directions / (state.norms * np.sqrt(state.pivots))
    amplification = float((state.growth / state.pivots).max(initial=1.0))
    return Factorization(basis, whitener, null_space), basis, equations, amplification


def compute_normal_equations(rows: BlockSource, basis: Basis) -> NormalEquations:
    factory = partial(NormalEquationsAccumulator, basis.width, rows.layout.response_count)
    return rows.scan_blocks(factory, basis)


def _residualize(
    priority: np.ndarray, basis: Basis, gram: np.ndarray, raw_norms: np.ndarray
) -> _Residualization:
    order = priority[basis.columns].argsort()
    inverse_order = order.argsort()
    norms = np.sqrt(gram.diagonal())
    scale = np.where(norms, norms, 1.0)
    correlations = (gram / scale / scale[:, None]).take(order, 0).take(order, 1)
    directions, pivots = compute_residual_directions(correlations)
    directions = directions.take(inverse_order, 0).take(inverse_order, 1)
    pivots = pivots[inverse_order]
    growth = np.vecdot(directions.T, directions.T)
    directions *= scale
    directions /= scale[:, None]
    raw = basis.to_raw(directions)
    bound = norms * np.sqrt(pivots + 50 * EPSILON * growth)
    term_norms = raw_norms @ np.abs(raw)
    return _Residualization(norms, directions, raw, pivots, growth, bound, term_norms, raw_norms)


def _find_aliased(
    rows: BlockSource, priority: np.ndarray, basis: Basis, state: _Residualization
) -> np.ndarray | None:
    """Return the mask of columns whose residual is within rounding error, if there are any."""
    layout = rows.layout
    aliased = state.residual_bound <= 10 * layout.epsilon[basis.columns] * state.term_norms
    if not np.count_nonzero(aliased):
        return None
    by_value = (layout.rounding * state.raw_norms) @ np.abs(state.raw_directions)
    aliased &= state.residual_bound <= 10 * by_value
    # Later columns were regressed on any column with a reliable pivot: retest them without it.
    ranks, is_reliable = priority[basis.columns], state.pivots >= MIN_RELIABLE_PIVOT
    aliased &= ranks <= ranks[aliased & is_reliable].min(initial=len(priority))
    return aliased if aliased.any() else None


def _improve_basis(basis: Basis, state: _Residualization, tolerances: Tolerances) -> Basis | None:
    """Return a better-conditioned basis, or None if this one is within `tolerances`."""
    (targets,) = (state.growth > tolerances.amplification * state.pivots).nonzero()
    if not len(targets) and not len(basis.residualized_indices):
        return None
    level = 2
    if tolerances is not STRICT_TOLERANCES:
        # A column with an unreliable pivot is usually exactly collinear, which float64 can show.
        columns = np.union1d(basis.residualized_indices, targets)
        columns = columns[state.pivots[columns] >= MIN_RELIABLE_PIVOT]
        cancellation = (state.term_norms[columns] / state.residual_bound[columns]).max(initial=1.0)
        lost_bits = math.log2(max(cancellation / tolerances.cancellation, 1.0))
        level = max(
            min(math.ceil(lost_bits / extended_precision.SLICE_BITS), 2), basis.precision_level
        )
    if not len(targets) and level == basis.precision_level:
        return None
    return basis.residualize_columns(targets, state.raw_directions[:, targets].T, level)
