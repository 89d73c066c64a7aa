"""Solve for the effects of many columns together, by preconditioned conjugate gradients."""

import numpy as np

from hatmatrix.errors import DataError
from hatmatrix.linear.absorption.encoding import EffectEncoder, make_aligned
from hatmatrix.linear.absorption.envelope import Envelope, estimate_assembly_cost
from hatmatrix.linear.absorption.system import EffectSystem

MAX_ITERATIONS = 10_000
MAX_EXACT_RANK_EFFECTS = 1_000
TOLERANCE = 1e-8
"""Of the error in a residualized column, relative to its norm."""
_STRICT_TOLERANCE = 1e-11
# Relative to a column's norm before absorption, which rounding limits.
_ABSOLUTE_TOLERANCE = 1e-12
_MAX_ENVELOPE_SIZE = 50_000_000
_MAX_DENSE_FACTOR_LEVELS = 300
_SMALL_SYSTEM_ENTRIES = 100_000


class EffectSolver:
    """The preconditioner is the diagonal, until a factorization is the cheaper way to finish.

    `rank` is that of the Schur complement, once it has been factorized.
    """

    def __init__(self, system: EffectSystem, encoder: EffectEncoder) -> None:
        self.system, self.rank = system, None if system.size else 0
        widths = [encoder.widths[k] for k in encoder.order[1:]]
        self._sparse_count = sum(
            widths[:1] + [w for w in widths[1:] if w > _MAX_DENSE_FACTOR_LEVELS]
        )
        self._envelope: Envelope | None = None
        self._factor: Envelope | None = None
        self._is_small = system.entry_count < _SMALL_SYSTEM_ENTRIES
        # Connected components give the rank of two factors without slopes, but not of more.
        needs_rank = len(encoder.slots) > 2 and system.size <= MAX_EXACT_RANK_EFFECTS
        if system.size and (needs_rank or (self._is_small and system.size <= 200)):
            self._factorize(Envelope.make_dense(system))

    def solve(self, table: np.ndarray, squares: np.ndarray) -> np.ndarray:
        """Overwrite `table`, which holds D'WZ, with the effects. `squares` is diag Z'WZ.

        Return the cross-products of the fitted columns.
        """
        system = self.system
        right, explained = system.reduce_sums(table)
        solution, residual = make_aligned(right.shape), right.copy()
        if system.size:
            floor = _ABSOLUTE_TOLERANCE**2 * squares
            with np.errstate(all="ignore"):
                self._run_conjugate_gradients(
                    solution, residual, squares - explained.diagonal(), floor
                )
        system.back_substitute(table, solution)
        # With the residual term, the error is of second order in that of the solution.
        return explained + right.T @ solution + solution.T @ residual

    @property
    def tolerance(self) -> float:
        return (_STRICT_TOLERANCE if self._is_small else TOLERANCE) * (self.system.size > 0)

    def find_null_vectors(self) -> np.ndarray:
        """Return 4 random v with D v = 0. A row d is estimable if it is orthogonal to them."""
        system, random = self.system, np.random.default_rng(0)
        vectors = random.standard_normal((system.size, 4))
        if system.size:
            fitted, floor = np.zeros(vectors.shape), 1e-22 * system.diagonal @ vectors**2
            with np.errstate(all="ignore"):
                self._run_conjugate_gradients(fitted, system.multiply(vectors), np.zeros(4), floor)
            vectors -= fitted
        shape = system.eliminated_count + system.size, 4
        redundant, rows = np.zeros(shape), np.flatnonzero(system.scales == 0)
        redundant[rows] = random.standard_normal((len(rows), 4))
        system.orthogonalize(redundant, is_transposed=True)
        return system.back_substitute(np.zeros(shape), vectors) + redundant

    def _run_conjugate_gradients(
        self, solution: np.ndarray, residual: np.ndarray, remaining: np.ndarray, floor: np.ndarray
    ) -> None:
        """`remaining` is the sum of squares of each column that `solution` leaves."""
        system, direction, previous = self.system, make_aligned(solution.shape), np.inf
        is_active, distances = np.ones(len(floor), bool), []
        for iteration in range(MAX_ITERATIONS):
            step = self._precondition(residual)
            norms = np.einsum("ij,ij->j", residual, step)
            # The error exceeds the residual by the root of the condition number, as the count does.
            tolerance = self.tolerance / max(iteration / 5, 1)
            excess = norms / np.maximum(tolerance**2 * remaining, floor)
            is_active &= excess > 1
            if not is_active.any():
                # A factorization that took a small pivot for zero would hide that row's residual.
                hidden = self._factor and system.inverse_diagonal @ residual**2
                if hidden is None or (hidden <= 1e9 * floor).all():
                    return
                break
            distances.append(np.log(excess[is_active].max()))
            if self._factor is None and self._try_factorization(distances, len(floor)):
                direction[:] = 0.0
                continue
            direction *= np.where(is_active, norms / previous, 0.0)
            direction += step
            product, previous = system.multiply(direction), norms
            curvature = np.einsum("ij,ij->j", direction, product)
            if not (curvature[is_active] > 0).all():
                break
            length = np.where(is_active, norms / curvature, 0.0)
            solution += length * direction
            residual -= length * product
            remaining = remaining - length * norms
        raise DataError(
            f"the fixed effects did not converge in {iteration + 1:,} iterations, so there is no "
            "result. The levels are very weakly connected, or the weights or slope variables span "
            "too many orders of magnitude. Absorb fewer factors, or rescale those columns."
        )

    def _precondition(self, residual: np.ndarray) -> np.ndarray:
        if self._factor is None:
            return residual * self.system.inverse_diagonal[:, None]
        return self._factor.solve(residual)

    def _try_factorization(self, distances: list[float], width: int) -> bool:
        """Factorize if that costs less than the iterations that remain, or than those so far."""
        if len(distances) < 3:
            return False
        system, rate = self.system, max(distances[-2] - distances[-1], 0.1)
        count = max(distances[-1] / rate, len(distances))
        budget = count * (system.entry_count * width / 4 + 10 * system.size * width + 30_000)
        if self._envelope is None:
            if budget < 15 * system.entry_count + estimate_assembly_cost(system):
                return False
            self._envelope = Envelope.make_narrow(system, self._sparse_count)
        envelope = self._envelope
        if envelope.cost > budget or envelope.size > max(
            _MAX_ENVELOPE_SIZE, 4 * system.entry_count
        ):
            return False
        self._factorize(envelope)
        return True

    def _factorize(self, envelope: Envelope) -> None:
        self.rank = envelope.factorize()
        self._factor = envelope
