"""Satterthwaite's df as an exact function of the contrast, for designs with few columns.

In coordinates z where tr K = |z|², tr K² is a quartic polynomial in z. Let D_g and N_g sum u u'
over the whitened rows u of unit g, times (1 - h)^(1 - power) and (1 - h)^(-power / 2). Then for a
contrast c, tr K² = Σ_g (c'D_g c)² + Σ_{g≠h} (N_g c · N_h c)².
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.engine.design_block import DesignBlock, iter_batch_indices
from hatmatrix.engine.primitives.quartic import evaluate_quartic
from hatmatrix.linear.least_squares import LeastSquaresOperator

# Removing a unit's pair with itself by subtraction would lose digits below this 1 - h.
_MIN_COMPLEMENT = 0.01
_MIN_ROWS_TO_AGGREGATE = 5


class UnitBatch(NamedTuple):
    """b units, each as r whitened rows that diagonalize its block of the hat matrix.

    Attributes
    ----------
    rows : ndarray of shape (b, r, rank)
    complement : ndarray of shape (b, r)
        1 - h, or infinity for h = 1.
    copies, row_counts : ndarray of shape (b,)
        How often the unit is repeated, and how many rows of data it stands for in all.
    """

    rows: np.ndarray
    complement: np.ndarray
    copies: np.ndarray
    row_counts: np.ndarray


class PolynomialDf(NamedTuple):
    """df = |z|⁴ / polynomial(z), with z = transform @ contrast.

    Attributes
    ----------
    coefficients : ndarray
        Of the monomials z_i z_j z_k z_l with i ≤ j ≤ k ≤ l, sorted by (j, i, k, l).
    identifies_rows : bool
        Whether rows could be solved for from the coefficients, which must then not be saved.
    """

    transform: np.ndarray
    coefficients: np.ndarray
    identifies_rows: bool = False

    def make_function(self, whitener: np.ndarray) -> Callable[[DesignBlock], np.ndarray]:
        return partial(_evaluate_df, self.transform @ whitener.T, self.coefficients)

    def to_record(self) -> dict[str, Any]:
        return {"transform": self.transform, "polynomial": self.coefficients}


def _evaluate_df(transform: np.ndarray, coefficients: np.ndarray, rows: DesignBlock) -> np.ndarray:
    points = rows.multiply(transform)
    norms = np.sqrt(np.einsum("ij,ij->j", points, points))
    points /= np.where(norms > 0, norms, 1.0)
    return 1 / np.clip(evaluate_quartic(coefficients, points), 1e-15, 1.0)


def build_polynomial(
    model: LeastSquaresOperator, power: int, sum_over_units: Callable[..., Sequence[Any]]
) -> PolynomialDf:
    """Costs O(units × rank⁴)."""
    rank = model.solution.rank
    expectation, gram = sum_over_units(partial(_sum_moments, power))
    values, vectors = np.linalg.eigh(expectation)
    # Directions that no residual sees have no df. Any positive value serves for them.
    scales = np.sqrt(np.where(values > 1e-9, values, 1.0))
    feature_inverse = np.linalg.pinv(gram, 1e-11, hermitian=True)
    measure = partial(_sum_quartic_terms, power, vectors / scales, feature_inverse)
    own, pairs, isolated, identified = sum_over_units(measure)
    # Entry (a, s, b, t) of `pairs` is Σ_g N_g[a, s] N_g[b, t], with z on the indices s and t.
    isolated = np.array(isolated, float).reshape(-1, rank, rank)
    flat = isolated.reshape(len(isolated), rank * rank)
    left, right = (
        each.reshape((rank,) * 4).swapaxes(1, 2).reshape(rank * rank, -1)
        for each in (pairs, pairs + 2 * flat.T @ flat)
    )
    tensor = own + left.T @ right
    for index, matrix in enumerate(isolated):
        forms = (matrix.T @ isolated[:index]).reshape(index, rank * rank)
        tensor += 2 * forms.T @ forms
    first, second, *rest = np.sort(np.indices((rank,) * 4, np.int8).reshape(4, -1), axis=0)
    monomials = np.ravel_multi_index((second, first, *rest), (rank,) * 4)
    coefficients = np.bincount(monomials, tensor.ravel())[np.bincount(monomials) > 0]
    return PolynomialDf((vectors * scales).T, coefficients, bool(identified))


def _sum_outer(batch: UnitBatch, exponent: float) -> np.ndarray:
    """Return Σ u u' (1 - h)^exponent for each unit, without its rows of leverage 1."""
    is_finite = np.isfinite(batch.complement)
    weights = np.where(is_finite, batch.complement, 1.0) ** exponent * is_finite
    scaled = (batch.rows * weights[..., None]).mT
    return scaled * batch.rows if batch.rows.shape[1] == 1 else scaled @ batch.rows


def _iter_batches(batch: UnitBatch) -> Iterator[UnitBatch]:
    for indices in iter_batch_indices(len(batch.rows), batch.rows.shape[2] ** 2, 1 << 18):
        yield UnitBatch(*(each[indices] for each in batch))


def _compute_features(batch: UnitBatch) -> np.ndarray:
    """Return each unit's cross-products as a vector of unit length."""
    features = _sum_outer(batch, 0)[:, *np.triu_indices(batch.rows.shape[2])]
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-300)


def _sum_moments(power: int, units: UnitBatch) -> tuple[Any, Any]:
    expectation = gram = 0.0
    for batch in _iter_batches(units):
        expectation += np.tensordot(batch.copies, _sum_outer(batch, 1 - power), 1)
        features = _compute_features(batch) * np.sqrt(batch.copies)[:, None]
        gram += features.T @ features
    return expectation, gram


def _sum_quartic_terms(
    power: int, basis: np.ndarray, feature_inverse: np.ndarray, units: UnitBatch
) -> tuple[Any, Any, list[np.ndarray], int]:
    """Return the own terms, the pair moments, the N_g kept apart, and a count of identified units.

    A unit is identified if its cross-products have leverage 1 among those of all units: a quadratic
    form then isolates it from the fourth moments.
    """
    own = pairs = 0.0
    isolated, identified = [], 0
    for batch in _iter_batches(units):
        scale, features = np.sqrt(batch.copies)[:, None], _compute_features(batch)
        is_identified = np.vecdot(features @ feature_inverse, features) > 1 - 1e-6
        identified += int((is_identified & (batch.row_counts < _MIN_ROWS_TO_AGGREGATE)).sum())
        adjusted = _sum_outer(batch, -power / 2) @ basis
        is_isolated = batch.complement.min(axis=1) < _MIN_COMPLEMENT
        isolated += list(adjusted[is_isolated])
        adjusted[is_isolated] = 0.0
        diagonal, self_pairs, flat = (
            each.reshape(len(scale), -1) * scale
            for each in (
                basis.T @ _sum_outer(batch, 1 - power) @ basis,
                adjusted.mT @ adjusted,
                adjusted,
            )
        )
        own += diagonal.T @ diagonal - self_pairs.T @ self_pairs
        pairs += flat.T @ flat
    return own, pairs, isolated, identified
