"""A Cholesky factorization of the Schur complement within its envelope.

Conjugate gradients are slow where the graph is long and thin, which is where the envelope is
narrow. Its cost is known before it starts, and it finds the rank of a singular matrix.
"""

from typing import Self

import numpy as np
lazy from scipy.sparse.csgraph import reverse_cuthill_mckee

from hatmatrix.engine.kernels import schur
from hatmatrix.linear.absorption.encoding import NO_VALUES
from hatmatrix.linear.absorption.system import EffectSystem, SparseRows


class Envelope:
    """Column j is at index ``rank[j]``, and row a is stored from its column ``first[a]``."""

    def __init__(self, system: EffectSystem, rank: np.ndarray, first: np.ndarray) -> None:
        self._system, self._rank, self._first = system, rank, first
        self._order, widths = np.argsort(rank), np.arange(1, len(rank) + 1) - first
        self._bases, self.size = np.cumsum(widths) - widths - first, int(widths.sum())
        # A long row meets each earlier one only within that row's own envelope.
        reached = np.concatenate([[0], np.cumsum(widths)])
        products = np.minimum(widths**2 / 2, reached[1:] - reached[first]).sum()
        self.cost = estimate_assembly_cost(system) + 0.15 * products + 4 * self.size
        """In units of one entry of C in one iteration."""

    @classmethod
    def make_dense(cls, system: EffectSystem) -> Self:
        return cls(system, np.arange(system.size), np.zeros(system.size, np.int64))

    @classmethod
    def make_narrow(cls, system: EffectSystem, sparse_count: int) -> Self:
        """Reorder the first `sparse_count` columns. The others are dense, and stay last."""
        starts, ends, indices, _ = system.cross
        edges = np.empty((2, system.entry_count + 1), np.int32)
        count = schur.list_path_edges(starts, ends, indices, sparse_count, edges)
        pairs = np.array(system.off_diagonal[:2])
        edges = np.hstack([edges[:, :count], pairs[:, pairs.max(axis=0) < sparse_count]])
        edges = np.ascontiguousarray(edges)
        sizes = np.bincount(edges[0], minlength=sparse_count)
        graph = SparseRows.from_cells(edges[0], sizes, edges[1:], [0], NO_VALUES, sparse_count)
        rank, first = np.arange(system.size), np.arange(system.size)
        rank[reverse_cuthill_mckee(graph.to_scipy(sparse_count))] = np.arange(sparse_count)
        schur.extend_envelope(starts, ends, indices, rank, first)
        np.minimum.at(first, rank[pairs].max(axis=0), rank[pairs].min(axis=0))
        return cls(system, rank, first)

    def assemble(self) -> np.ndarray:
        """Return the stored entries of the lower triangle, row by row."""
        system, rank, bases = self._system, self._rank, self._bases
        if self.size < system.entry_count:
            lower = system.sum_shards(schur.fill_envelope, rank, bases, shape=self.size)
        else:
            lower = np.zeros(self.size)
            schur.fill_envelope(*system.get_shard(slice(None)), rank, bases, lower)
        lower[bases[rank] + rank] += system.diagonal
        rows, columns = rank[system.off_diagonal[0]], rank[system.off_diagonal[1]]
        lower[bases[np.maximum(rows, columns)] + np.minimum(rows, columns)] += system.off_diagonal[
            2
        ]
        return lower

    def factorize(self) -> int:
        """Prepare `solve`, and return the rank."""
        self._lower, diagonal = self.assemble(), self._system.diagonal[self._order]
        # The last pivot of a component holds the rounding errors of all its columns.
        min_pivots = 1e-15 * np.cumsum(diagonal).clip(max=1e6 * diagonal)
        min_pivots += self._system.min_pivot_fractions[self._order] * diagonal
        schur.factorize_envelope(self._lower, self._bases, self._first, min_pivots)
        return int(np.count_nonzero(self._lower[self._bases + np.arange(len(diagonal))]))

    def solve(self, right: np.ndarray) -> np.ndarray:
        vectors = right.take(self._order, 0)
        schur.solve_envelope(self._lower, self._bases, self._first, vectors)
        return vectors.take(self._rank, 0)


def estimate_assembly_cost(system: EffectSystem) -> float:
    return 0.5 * float(system.row_lengths @ system.row_lengths)
