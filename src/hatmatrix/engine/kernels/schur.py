"""The Schur complement A - C' diag(scales) C of a sparse system, with C in CSR form."""

import numpy as np

from hatmatrix.engine.kernels.jit import kernel
from hatmatrix.engine.kernels.simd import add_scaled, load4, prefetch, store, zeros4

_ONE = np.uint64(1)
_RECENT_EDGES, _BATCH = 32, 256


@kernel
def scatter_by_row(
    rows: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    ends: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    first_row: int,
    last_row: int,
) -> None:
    """Counting-sort cells by row. `ends` holds each row's start, and is advanced to its end."""
    selected, targets = np.empty(_BATCH + 1, np.uint64), np.empty(_BATCH, np.uint64)
    lines = indices.reshape(1, -1)
    for start in range(0, len(rows), _BATCH):
        # With no branch and no dependent load within each loop, the cache misses overlap.
        count = np.uint64(0)
        for i in range(np.uint64(start), np.uint64(min(start + _BATCH, len(rows)))):
            selected[count] = i
            count += np.uint64((first_row <= rows[i]) & (rows[i] < last_row))
        for k in range(count):
            row = np.uint64(rows[selected[k]])
            targets[k] = ends[row]
            ends[row] += len(columns)
            prefetch(lines, 0, targets[k])
        for k in range(count):
            i, at = selected[k], targets[k]
            for slot in range(len(columns)):
                indices[at + np.uint64(slot)] = columns[slot, i]
            if len(weights):
                for slot in range(len(columns)):
                    data[at + np.uint64(slot)] = weights[slot, i]


@kernel
def merge_duplicates(
    starts: np.ndarray,
    ends: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    is_weighted: bool,
    offsets: np.ndarray,
    width: int,
) -> None:
    """Sum repeated columns in place, moving rows towards the first. Slot s adds ``offsets[s]``."""
    latest, at = np.full(width, -1, np.int64), starts[0]
    for row in range(len(starts)):
        first, slot = at, 0
        for k in range(np.uint64(starts[row]), np.uint64(ends[row])):
            column = np.uint64(indices[k] + offsets[np.uint64(slot)])
            value = data[k] if is_weighted else 1.0
            slot = slot + 1 if slot + 1 < len(offsets) else 0
            if latest[column] >= first:
                data[np.uint64(latest[column])] += value
            else:
                latest[column], indices[np.uint64(at)], data[np.uint64(at)] = at, column, value
                at += 1
        starts[row], ends[row] = first, at


@kernel
def add_to_grid(
    rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(rows)):
        out[np.uint64(rows[i]), np.uint64(columns[i])] += weights[i] if len(weights) else 1.0


@kernel
def reduce_right_side(
    starts: np.ndarray,
    ends: np.ndarray,
    scales: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add -C' diag(scales) `sums` to `out`."""
    for row in range(len(starts)):
        for j in range(0, out.shape[1], 4):
            mean = add_scaled(zeros4(), -scales[row], load4(sums, row, j))
            for k in range(np.uint64(starts[row]), np.uint64(ends[row])):
                store(out, indices[k], j, add_scaled(load4(out, indices[k], j), data[k], mean))


@kernel
def back_substitute(
    starts: np.ndarray,
    ends: np.ndarray,
    scales: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    solution: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Replace `sums` by diag(scales) (`sums` - C `solution`)."""
    for row in range(len(starts)):
        for j in range(0, sums.shape[1], 4):
            total = load4(sums, row, j)
            for k in range(np.uint64(starts[row]), np.uint64(ends[row])):
                total = add_scaled(total, -data[k], load4(solution, indices[k], j))
            store(sums, row, j, add_scaled(zeros4(), scales[row], total))


@kernel
def subtract_eliminated(
    starts: np.ndarray,
    ends: np.ndarray,
    scales: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    vectors: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add -C' diag(scales) C `vectors` to `out`."""
    for row in range(len(starts)):
        start, end = np.uint64(starts[row]), np.uint64(ends[row])
        for j in range(0, out.shape[1], 4):
            total = zeros4()
            for k in range(start, end):
                total = add_scaled(total, data[k], load4(vectors, indices[k], j))
            total = add_scaled(zeros4(), -scales[row], total)
            for k in range(start, end):
                store(out, indices[k], j, add_scaled(load4(out, indices[k], j), data[k], total))


@kernel
def subtract_diagonal(
    starts: np.ndarray,
    ends: np.ndarray,
    scales: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(len(starts)):
        scale = scales[row]
        for k in range(np.uint64(starts[row]), np.uint64(ends[row])):
            out[np.uint64(indices[k])] -= scale * data[k] ** 2


@kernel
def add_symmetric_product(
    rows: np.ndarray, columns: np.ndarray, data: np.ndarray, vectors: np.ndarray, out: np.ndarray
) -> None:
    """Add (B + B') `vectors` to `out`, for B in coordinate form."""
    for k in range(len(data)):
        for j in range(0, out.shape[1], 4):
            a, b = rows[k], columns[k]
            store(out, a, j, add_scaled(load4(out, a, j), data[k], load4(vectors, b, j)))
            store(out, b, j, add_scaled(load4(out, b, j), data[k], load4(vectors, a, j)))


@kernel
def list_path_edges(
    starts: np.ndarray, ends: np.ndarray, indices: np.ndarray, limit: int, out: np.ndarray
) -> int:
    """Fill `out`, shape (2, edges), with a path through each row's columns below `limit`.

    Most repeated edges are left out.
    """
    count, recent = 0, np.full(limit * _RECENT_EDGES, -1, np.int32)
    for row in range(len(starts)):
        previous = -1
        for k in range(np.uint64(starts[row]), np.uint64(ends[row])):
            if indices[k] < limit:
                slot = np.uint64(indices[k] * _RECENT_EDGES + (previous & (_RECENT_EDGES - 1)))
                if previous >= 0 and recent[slot] != previous:
                    recent[slot], out[0, count], out[1, count] = previous, previous, indices[k]
                    count += 1
                previous = indices[k]
    return count


@kernel
def extend_envelope(
    starts: np.ndarray, ends: np.ndarray, indices: np.ndarray, rank: np.ndarray, first: np.ndarray
) -> None:
    """Lower `first` to the first nonzero column of each row of C'C, permuted by `rank`."""
    for row in range(len(starts)):
        lowest = len(rank)
        for k in range(np.uint64(starts[row]), np.uint64(ends[row])):
            lowest = min(lowest, rank[np.uint64(indices[k])])
        for k in range(np.uint64(starts[row]), np.uint64(ends[row])):
            at = np.uint64(rank[np.uint64(indices[k])])
            first[at] = min(first[at], lowest)


@kernel
def fill_envelope(
    starts: np.ndarray,
    ends: np.ndarray,
    scales: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    rank: np.ndarray,
    bases: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add -C' diag(scales) C to a lower triangle whose entry (a, b) is ``out[bases[a] + b]``."""
    ranks, entries = np.empty(len(rank), np.uint64), np.empty(len(rank))
    for row in range(len(starts)):
        count = np.uint64(0)
        for k in range(np.uint64(starts[row]), np.uint64(ends[row])):
            at, new = count, np.uint64(rank[np.uint64(indices[k])])
            while at and ranks[at - _ONE] > new:
                ranks[at], entries[at] = ranks[at - _ONE], entries[at - _ONE]
                at -= _ONE
            ranks[at], entries[at] = new, data[k]
            count += _ONE
        for a in range(count):
            base, scale = np.uint64(bases[ranks[a]]), scales[row] * entries[a]
            for b in range(a + _ONE):
                out[base + ranks[b]] -= scale * entries[b]


@kernel
def factorize_envelope(
    lower: np.ndarray, bases: np.ndarray, first: np.ndarray, min_pivots: np.ndarray
) -> None:
    """Cholesky in place. The diagonal gets its reciprocals, or 0 for a dependent column."""
    for a in range(len(first)):
        for b in range(first[a], a + 1):
            start, total = max(first[a], first[b]), lower[bases[a] + b]
            left, right = lower[bases[a] + start : bases[a] + b], lower[bases[b] + start :]
            for k in range(len(left)):
                total -= left[k] * right[k]
            if b < a:
                lower[bases[a] + b] = total * lower[bases[b] + b]
            else:
                lower[bases[a] + a] = 1 / np.sqrt(total) if total > min_pivots[a] else 0.0


@kernel
def solve_envelope(
    lower: np.ndarray, bases: np.ndarray, first: np.ndarray, vectors: np.ndarray
) -> None:
    for j in range(0, vectors.shape[1], 4):
        for a in range(len(first)):
            total = load4(vectors, a, j)
            for b in range(first[a], a):
                total = add_scaled(total, -lower[np.uint64(bases[a] + b)], load4(vectors, b, j))
            store(vectors, a, j, add_scaled(zeros4(), lower[bases[a] + a], total))
        for a in range(len(first) - 1, -1, -1):
            total = add_scaled(zeros4(), lower[bases[a] + a], load4(vectors, a, j))
            store(vectors, a, j, total)
            for b in range(first[a], a):
                entry = -lower[np.uint64(bases[a] + b)]
                store(vectors, b, j, add_scaled(load4(vectors, b, j), entry, total))


@kernel
def compute_level_forms(
    starts: np.ndarray,
    ends: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    inverse: np.ndarray,
    out: np.ndarray,
) -> None:
    """Set ``out[t, u, level]`` to c' `inverse` d, for the rows c and d of terms t and u."""
    level_count = out.shape[2]
    for left in range(len(starts)):
        for u in range(len(out)):
            right, total = u * level_count + left % level_count, 0.0
            for a in range(starts[left], ends[left]):
                for b in range(starts[right], ends[right]):
                    total += data[a] * data[b] * inverse[indices[a], indices[b]]
            out[left // level_count, u, left % level_count] = total


@kernel
def compute_cross_forms(
    starts: np.ndarray,
    ends: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    inverse: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
) -> np.ndarray:
    """Return the entries ``(C inverse)[rows, columns]``."""
    out = np.zeros(len(rows))
    for i in range(len(rows)):
        for k in range(starts[rows[i]], ends[rows[i]]):
            out[i] += data[k] * inverse[columns[i], indices[k]]
    return out
