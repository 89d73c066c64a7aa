"""Products of a block with its indicator columns D, and sums by cluster.

Row i of D holds ``values[s, i]`` in column ``index[s, i]``; empty `values` stand for ones. A table
has a row for each column of D, and a width that is a multiple of 4.
"""

import numpy as np

from hatmatrix.engine.kernels.jit import helper, kernel
from hatmatrix.engine.kernels.simd import (
    add_product,
    add_scaled,
    load4,
    store,
    to_tuple,
    zeros4,
)

_TILE_ROWS = 128


@helper
def _transpose_into(columns: np.ndarray, start: int, size: int, tile: np.ndarray, at: int) -> None:
    """Copy rows of a column-major array into `tile`, from its column `at`."""
    count = len(columns)
    for j in range(0, count - 3, 4):
        for i in range(size):
            row = np.uint64(start + i)
            for k in range(4):
                tile[i, np.uint64(at + j + k)] = columns[np.uint64(j + k), row]
    for j in range(count - count % 4, count):
        column, target = columns[j, start : start + size], np.uint64(at + j)
        for i in range(size):
            tile[i, target] = column[i]


@helper
def _subtract_from_tile(
    tile: np.ndarray,
    start: int,
    size: int,
    index: np.ndarray,
    values: np.ndarray,
    table: np.ndarray,
) -> None:
    for slot in range(len(index)):
        levels = index[slot, start : start + size]
        if table.shape[1] == 4 and not len(values):
            for i in range(size):
                store(tile, i, 0, add_scaled(load4(tile, i, 0), -1.0, load4(table, levels[i], 0)))
            continue
        for i in range(size):
            value, level = -values[slot, start + i] if len(values) else -1.0, levels[i]
            for j in range(0, table.shape[1], 4):
                store(tile, i, j, add_scaled(load4(tile, i, j), value, load4(table, level, j)))


@kernel
def add_level_sums(
    responses: np.ndarray,
    dense: np.ndarray,
    weights: np.ndarray,
    index: np.ndarray,
    values: np.ndarray,
    table: np.ndarray,
) -> None:
    """Add D'W [responses, dense] to `table`."""
    tile = np.zeros((_TILE_ROWS, table.shape[1]))
    for start in range(0, index.shape[1], _TILE_ROWS):
        size = min(_TILE_ROWS, index.shape[1] - start)
        _transpose_into(responses, start, size, tile, 0)
        _transpose_into(dense, start, size, tile, len(responses))
        if table.shape[1] == 4 and not len(values):
            for i in range(size):
                row, weight = load4(tile, i, 0), weights[start + i] if len(weights) else 1.0
                for slot in range(len(index)):
                    level = index[slot, np.uint64(start + i)]
                    store(table, level, 0, add_scaled(load4(table, level, 0), weight, row))
            continue
        for slot in range(len(index)):
            levels = index[slot, start : start + size]
            for i in range(size):
                value, level = values[slot, start + i] if len(values) else 1.0, levels[i]
                value *= weights[start + i] if len(weights) else 1.0
                for j in range(0, table.shape[1], 4):
                    store(
                        table,
                        level,
                        j,
                        add_scaled(load4(table, level, j), value, load4(tile, i, j)),
                    )


@kernel
def subtract_effects(
    responses: np.ndarray,
    dense: np.ndarray,
    index: np.ndarray,
    values: np.ndarray,
    table: np.ndarray,
    out: np.ndarray,
) -> None:
    """Set `out`, shape (columns, rows), to [responses, dense] - D `table`."""
    tile = np.empty((_TILE_ROWS, table.shape[1]))
    for start in range(0, index.shape[1], _TILE_ROWS):
        size = min(_TILE_ROWS, index.shape[1] - start)
        tile[:] = 0.0
        _subtract_from_tile(tile, start, size, index, values, table)
        for j in range(len(out)):
            source = responses[j] if j < len(responses) else dense[j - len(responses)]
            column, target = source[start : start + size], out[j, start : start + size]
            for i in range(size):
                target[i] = column[i] + tile[i, j]


@kernel
def add_cluster_scores(
    responses: np.ndarray,
    dense: np.ndarray,
    weights: np.ndarray,
    index: np.ndarray,
    values: np.ndarray,
    table: np.ndarray,
    combination: np.ndarray,
    directions: np.ndarray,
    codes: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add Σ w e a for each cluster, where e and a are linear in z = [responses, dense] - D `table`.

    e is z times the one row of `combination`. If `directions` is empty, a is z. Otherwise a is z
    times it, and the second half of `out` gets Σ w a².
    """
    width, count = table.shape[1], directions.shape[1]
    tile, factors = np.zeros((_TILE_ROWS, width)), np.empty(_TILE_ROWS)
    projected = np.empty((_TILE_ROWS, count))
    for start in range(0, len(codes), _TILE_ROWS):
        size = min(_TILE_ROWS, len(codes) - start)
        _transpose_into(responses, start, size, tile, 0)
        _transpose_into(dense, start, size, tile, len(responses))
        _subtract_from_tile(tile, start, size, index, values, table)
        for i in range(size):
            total = zeros4()
            for j in range(0, width, 4):
                total = add_product(total, load4(tile, i, j), load4(combination, 0, j))
            lanes = to_tuple(total)
            factors[i] = (lanes[0] + lanes[1]) + (lanes[2] + lanes[3])
        clusters = codes[start : start + size]
        for i in range(0 if count else size):
            factor = factors[i] * (weights[start + i] if len(weights) else 1.0)
            for j in range(0, width, 4):
                total = add_scaled(load4(out, clusters[i], j), factor, load4(tile, i, j))
                store(out, clusters[i], j, total)
        for j in range(0, count, 4):
            # Four rows at a time keep four sums in flight.
            for i in range(0, size, 4):
                first = second = third = fourth = zeros4()
                for k in range(len(directions)):
                    direction = load4(directions, k, j)
                    first = add_scaled(first, tile[i, k], direction)
                    second = add_scaled(second, tile[i + 1, k], direction)
                    third = add_scaled(third, tile[i + 2, k], direction)
                    fourth = add_scaled(fourth, tile[i + 3, k], direction)
                store(projected, i, j, first)
                store(projected, i + 1, j, second)
                store(projected, i + 2, j, third)
                store(projected, i + 3, j, fourth)
        for i in range(size if count else 0):
            weight, cluster = weights[start + i] if len(weights) else 1.0, clusters[i]
            for j in range(0, count, 4):
                row = load4(projected, i, j)
                weighted = add_scaled(zeros4(), weight, row)
                store(out, cluster, j, add_scaled(load4(out, cluster, j), factors[i], weighted))
                total = add_product(load4(out, cluster, count + j), row, weighted)
                store(out, cluster, count + j, total)


@kernel
def reduce_cluster_grams(
    dense: np.ndarray,
    index: np.ndarray,
    values: np.ndarray,
    nested_values: np.ndarray,
    nested_codes: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    out: np.ndarray,
) -> None:
    """Set ``out[g]`` to a square root of the Gram matrix of rows ``starts[g]`` to ``stops[g]``.

    The rows are sorted by `nested_codes`, and the nested factor's terms are projected off the
    sparse columns, whose `index` is local to the cluster. The last column, ``dense[-1]``, is never
    a pivot. The other dense columns come first.
    """
    width, dense_count, term_count = out.shape[2], len(dense), len(nested_values)
    gram, norms = np.empty((width, width)), np.empty(width)
    cross, own = np.zeros((term_count, width)), np.zeros((term_count, term_count + 1))
    columns, entries = np.empty(dense_count + len(index), np.int64), np.empty(width + len(index))
    touched, is_touched = np.empty(width, np.int64), np.zeros(width, np.bool_)
    for j in range(dense_count):
        columns[j] = j if j < dense_count - 1 else width - 1
    for g in range(len(starts)):
        gram[:], norms[:], touched_count = 0.0, 0.0, 0
        for i in range(starts[g], stops[g]):
            for j in range(dense_count):
                entries[j] = dense[j, i]
            for slot in range(len(index)):
                column = columns[dense_count + slot] = index[slot, i]
                entries[dense_count + slot] = values[slot, i]
                for t in range(term_count):
                    cross[t, column] += nested_values[t, i] * values[slot, i]
                if not is_touched[column]:
                    is_touched[column], touched[touched_count] = True, column
                    touched_count += 1
            for a in range(len(columns)):
                norms[columns[a]] += entries[a] ** 2
                for b in range(len(columns)):
                    gram[columns[a], columns[b]] += entries[a] * entries[b]
            for t in range(term_count):
                own[t, term_count] += nested_values[t, i] ** 2
                for u in range(term_count):
                    own[t, u] += nested_values[t, i] * nested_values[u, i]
            if i + 1 < stops[g] and nested_codes[i + 1] == nested_codes[i]:
                continue
            for t in range(term_count):
                if own[t, t] <= 1e-11 * own[t, term_count]:
                    continue
                for a in touched[:touched_count]:
                    scale = cross[t, a] / own[t, t]
                    for b in touched[:touched_count]:
                        gram[a, b] -= scale * cross[t, b]
                    for u in range(t + 1, term_count):
                        cross[u, a] -= scale * own[t, u]
                for u in range(t + 1, term_count):
                    for v in range(t + 1, term_count):
                        own[u, v] -= own[t, u] * own[t, v] / own[t, t]
            for a in touched[:touched_count]:
                is_touched[a] = False
                for t in range(term_count):
                    cross[t, a] = 0.0
            own[:], touched_count = 0.0, 0
        # Cholesky with diagonal pivoting, which stops at the rank.
        for r in range(out.shape[1]):
            pivot, largest = -1, 1e-12
            for a in range(width - 1):
                if gram[a, a] > largest * norms[a]:
                    pivot, largest = a, gram[a, a] / norms[a]
            if pivot < 0:
                break
            row, scale = out[g, r], 1 / np.sqrt(gram[pivot, pivot])
            for b in range(width):
                row[b] = gram[pivot, b] * scale
            for a in range(width):
                target, scale = gram[a], row[a]
                for b in range(width):
                    target[b] -= scale * row[b]
