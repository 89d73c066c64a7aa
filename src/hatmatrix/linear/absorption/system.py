"""The normal equations D'WD of the effects, with the largest factor eliminated exactly.

With C the cross-products of that factor's orthogonalized terms and the other columns, and A the
Gram matrix of those, what remains is the Schur complement A - C' diag(scales) C. For two factors
it is the Laplacian of the graph in which units that move connect the levels of the second.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import combinations, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
lazy from scipy import sparse

from hatmatrix.engine.design_block import EMPTY
from hatmatrix.engine.kernels import schur
from hatmatrix.linear.absorption.cells import MIN_PARALLEL_CELLS, Cells, map_tasks
from hatmatrix.linear.absorption.encoding import NO_VALUES, EffectEncoder, Slot, make_aligned
from hatmatrix.records import Record

MIN_PIVOT = 1e-11
"""The smallest fraction of a column's sum of squares that rounding cannot explain."""


class SparseRows(NamedTuple):
    """Row r has the entries ``starts[r]:ends[r]``. Gaps let threads build rows in place."""

    starts: np.ndarray
    ends: np.ndarray
    indices: np.ndarray
    data: np.ndarray

    @classmethod
    def from_cells(
        cls,
        rows: np.ndarray,
        row_sizes: np.ndarray,
        columns: np.ndarray,
        offsets: Sequence[int],
        weights: np.ndarray,
        width: int,
    ) -> Self:
        """Sum ``weights[s, i]`` at ``(rows[i], offsets[s] + columns[s, i])``."""
        bounds = np.concatenate([[0], np.cumsum(row_sizes) * len(columns)])
        starts, ends = bounds[:-1].copy(), bounds[:-1].copy()
        indices, data = np.empty(bounds[-1], np.int32), np.empty(bounds[-1])

        def build_shard(shard: slice) -> None:
            schur.scatter_by_row(
                rows, columns, weights, ends, indices, data, shard.start, shard.stop
            )
            merged = starts[shard], ends[shard], indices, data
            schur.merge_duplicates(*merged, len(weights) > 0, np.array(offsets), width)

        map_tasks(build_shard, split_rows(bounds[1:], 2), len(rows))
        return cls(starts, ends, indices, data)

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        bounds = matrix.indptr.astype(np.int64)
        return cls(bounds[:-1], bounds[1:], matrix.indices.astype(np.int32), matrix.data)

    def to_coordinates(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        lengths = self.ends - self.starts
        rows = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        entries = np.arange(len(rows)) + (self.ends - np.cumsum(lengths))[rows]
        return rows, self.indices[entries], self.data[entries]

    def to_scipy(self, width: int) -> Any:
        rows, columns, data = self.to_coordinates()
        return sparse.csr_array((data, (rows, columns)), (len(self.starts), width))


def split_rows(ends: np.ndarray, count: int) -> list[slice]:
    """Return up to `count` ranges of rows with similar entry counts. `ends` is cumulative."""
    if ends[-1] < MIN_PARALLEL_CELLS:
        return [slice(0, len(ends))]
    cuts = sorted(
        {0, *ends.searchsorted(ends[-1] * np.arange(1, count) / count).tolist(), len(ends)}
    )
    return [slice(*pair) for pair in pairwise(cuts)]


class EffectSystem:
    """The reduced system, of `size` columns, after `eliminated_count` are eliminated.

    Attributes
    ----------
    orthogonalizer : ndarray of shape (t, t, levels)
        Unit lower triangular. It makes the t terms of the largest factor orthogonal in each level.
    scales : ndarray of shape (t * levels,)
        The reciprocal squared norms of those, or 0 for one that is redundant.
    cross : SparseRows
        C.
    diagonal, off_diagonal
        A, with each off-diagonal pair once, as rows, columns and values.
    """

    def __init__(
        self,
        orthogonalizer: np.ndarray,
        scales: np.ndarray,
        cross: SparseRows,
        diagonal: np.ndarray,
        off_diagonal: Sequence[np.ndarray],
    ) -> None:
        self.orthogonalizer, self.scales, self.cross = orthogonalizer, scales, cross
        self.diagonal, self.off_diagonal = diagonal, off_diagonal
        self.eliminated_count, self.size = len(scales), len(diagonal)
        self.row_lengths = cross.ends - cross.starts
        self.entry_count, ends = int(self.row_lengths.sum()), np.cumsum(self.row_lengths + 2)
        self._work = int(ends[-1])
        # The shards do not depend on the thread count, so neither do the sums.
        self.shards = split_rows(ends, min(max(self.entry_count // 4_000_000, 1), 4) * 2)

    @classmethod
    def from_cells(cls, cells: Cells, encoder: EffectEncoder) -> Self:
        largest = encoder.get_slots(encoder.order[0])
        start = sum(slot.size for slot in largest)
        others = [
            slot._replace(offset=slot.offset - start) for slot in encoder.slots[len(largest) :]
        ]
        gram = np.array([[_sum_by_level(cells, a, b) for b in largest] for a in largest])
        orthogonalizer, scales = _orthogonalize_terms(gram)
        width = encoder.width - start
        if not others:
            no_entries = np.zeros(start, np.int64)
            cross = SparseRows(no_entries, no_entries, np.empty(0, np.int32), EMPTY)
        elif len(largest) == 1:
            cross = _sum_cross_products(cells, largest[0], others, width)
        else:
            raw = [_sum_cross_products(cells, a, others, width).to_scipy(width) for a in largest]
            combined = [
                sum(
                    sparse.diags_array(factors) @ rows
                    for factors, rows in zip(row, raw, strict=True)
                )
                for row in orthogonalizer
            ]
            cross = SparseRows.from_scipy(sparse.vstack(combined, "csr"))
        diagonal = np.concatenate([EMPTY, *(_sum_by_level(cells, a, a) for a in others)])
        pairs = [_list_pair_sums(cells, a, b) for a, b in combinations(others, 2)]
        off_diagonal = [
            np.concatenate([np.empty(0, dtype), *(pair[k] for pair in pairs)], dtype=dtype)
            for k, dtype in enumerate((np.int32, np.int32, np.float64))
        ]
        return cls(orthogonalizer, scales.ravel(), cross, diagonal, off_diagonal)

    def get_shard(self, rows: slice) -> tuple[np.ndarray, ...]:
        """Return the arguments that the kernels take for these rows of C."""
        starts, ends, indices, data = self.cross
        return starts[rows], ends[rows], self.scales[rows], indices, data

    def sum_shards(self, add_shard: Callable[..., None], *arguments: Any, shape: Any) -> np.ndarray:
        """Return the sum of what a kernel adds to its last argument for each shard."""

        def run_shard(rows: slice) -> np.ndarray:
            add_shard(*self.get_shard(rows), *arguments, out := make_aligned(shape))
            return out

        total, *others = map_tasks(run_shard, self.shards, self._work)
        for other in others:
            total += other
        return total

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        product = self.sum_shards(schur.subtract_eliminated, vectors, shape=vectors.shape)
        product += self.diagonal[:, None] * vectors
        schur.add_symmetric_product(*self.off_diagonal, vectors, product)
        return product

    @cached_property
    def inverse_diagonal(self) -> np.ndarray:
        """Of the Schur complement: 0 for a column that the eliminated factor spans."""
        diagonal = self.diagonal + self.sum_shards(schur.subtract_diagonal, shape=self.size)
        return 1 / np.where(diagonal > self.min_pivot_fractions * self.diagonal, diagonal, np.inf)

    @cached_property
    def min_pivot_fractions(self) -> np.ndarray:
        """`MIN_PIVOT`, plus the rounding error of summing each column's entries one by one."""
        return MIN_PIVOT + 1e-15 * self.entry_count * self.diagonal / (self.diagonal.sum() or 1.0)

    def orthogonalize(self, table: np.ndarray, is_transposed: bool = False) -> None:
        """Apply `orthogonalizer` in place to the rows of the eliminated columns."""
        if len(self.orthogonalizer) > 1:
            terms = table[: self.eliminated_count].reshape(
                *self.orthogonalizer.shape[1:], table.shape[1]
            )
            subscripts = "utl,ulk->tlk" if is_transposed else "tul,ulk->tlk"
            terms[:] = np.einsum(subscripts, self.orthogonalizer, terms)

    def reduce_sums(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Given D'WZ, return the reduced right side and the cross-products fitted so far."""
        self.orthogonalize(table)

        def reduce_shard(rows: slice) -> tuple[np.ndarray, np.ndarray]:
            right = make_aligned((self.size, table.shape[1]))
            schur.reduce_right_side(*self.get_shard(rows), table[rows], right)
            explained, step = np.zeros((table.shape[1],) * 2), max((1 << 15) // table.shape[1], 256)
            for start in range(rows.start, rows.stop, step):
                batch = slice(start, min(start + step, rows.stop))
                explained += table[batch].T @ (table[batch] * self.scales[batch, None])
            return right, explained

        right, explained = zip(*map_tasks(reduce_shard, self.shards, self._work), strict=True)
        return sum(right, table[self.eliminated_count :]), np.sum(explained, axis=0)

    def back_substitute(self, table: np.ndarray, solution: np.ndarray) -> np.ndarray:
        """Overwrite the `table` that `reduce_sums` took with all effects, and return it."""
        table[self.eliminated_count :] = solution
        map_tasks(
            lambda rows: schur.back_substitute(*self.get_shard(rows), solution, table[rows]),
            self.shards,
            self._work,
        )
        self.orthogonalize(table, is_transposed=True)
        return table

    def to_record(self) -> dict[str, Any]:
        keys = ("rows", "columns", "values")
        return {
            "orthogonalizer": self.orthogonalizer,
            "scales": self.scales,
            "diagonal": self.diagonal,
            "cross": dict(zip(keys, self.cross.to_coordinates(), strict=True)),
            "off_diagonal": dict(zip(keys, self.off_diagonal, strict=True)),
        }

    @classmethod
    def from_record(cls, record: Record, encoder: EffectEncoder) -> Self:
        slots = encoder.get_slots(encoder.order[0])
        count = len(slots) * slots[0].size
        size = encoder.width - count

        def read_coordinates(key: str, row_count: int) -> list[np.ndarray]:
            stored = record.get_record(key)
            values = stored.get_floats("values", (None,))
            rows = stored.get_integers("rows", values.shape, 0, row_count).astype(np.int32)
            return [
                rows,
                stored.get_integers("columns", values.shape, 0, size).astype(np.int32),
                values,
            ]

        rows, columns, values = read_coordinates("cross", count)
        return cls(
            record.get_floats("orthogonalizer", (len(slots), len(slots), slots[0].size)),
            record.get_floats("scales", (count,)),
            SparseRows.from_scipy(sparse.csr_array((values, (rows, columns)), (count, size))),
            record.get_floats("diagonal", (size,)),
            read_coordinates("off_diagonal", size),
        )


def _sum_by_level(cells: Cells, first: Slot, second: Slot) -> np.ndarray:
    """Return the cross-products of two terms of one factor."""
    if cells.moments is None:
        return cells.sizes[first.factor].astype(float)
    return np.bincount(cells.codes[first.factor], cells.moments[first.variable, second.variable])


def _orthogonalize_terms(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return L⁻¹ and the reciprocal pivots of the LDL' factorization of each level's matrix."""
    inverse = np.repeat(np.eye(len(gram))[:, :, None], gram.shape[2], axis=2)
    min_pivots, scales = MIN_PIVOT * gram.diagonal().T, np.empty(gram.shape[1:])
    for t in range(len(gram)):
        scales[t] = 1 / np.where(gram[t, t] > min_pivots[t], gram[t, t], np.inf)
        factors = gram[t + 1 :, t, None] * scales[t]
        inverse[t + 1 :] -= factors * inverse[t]
        gram[t + 1 :] -= factors * gram[t]
    return inverse, scales


def _sum_cross_products(cells: Cells, slot: Slot, others: Sequence[Slot], width: int) -> SparseRows:
    factors, weights = [other.factor for other in others], NO_VALUES
    is_run = factors == list(range(factors[0], factors[-1] + 1))
    columns = cells.codes[slice(factors[0], factors[-1] + 1) if is_run else factors]
    if cells.moments is not None:
        weights = cells.moments[slot.variable].take([other.variable for other in others], 0)
    rows = cells.codes[slot.factor], cells.cell_counts[slot.factor]
    return SparseRows.from_cells(*rows, columns, [other.offset for other in others], weights, width)


def _list_pair_sums(cells: Cells, first: Slot, second: Slot) -> tuple[np.ndarray, ...]:
    """Return the nonzero cross-products of the columns of two slots, in coordinate form."""
    if first.factor == second.factor:
        rows = columns = np.arange(first.size)
        values = _sum_by_level(cells, first, second)
    elif first.size * second.size <= cells.codes.shape[1]:
        grid = np.zeros((first.size, second.size))
        weights = EMPTY if cells.moments is None else cells.moments[first.variable, second.variable]
        schur.add_to_grid(cells.codes[first.factor], cells.codes[second.factor], weights, grid)
        rows, columns = grid.nonzero()
        values = grid[rows, columns]
    else:
        sums = _sum_cross_products(cells, first, [second._replace(offset=0)], second.size)
        rows, columns, values = sums.to_coordinates()
    return rows + first.offset, columns + second.offset, values
