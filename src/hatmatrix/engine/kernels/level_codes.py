"""Codes for the levels of wide factors, and the graph that pairs of factors form."""

import numpy as np

from hatmatrix.engine.hashing import mix_bits
from hatmatrix.engine.kernels.jit import helper, kernel

_mix_bits = helper(mix_bits)


@kernel
def hash_texts(data: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Hash consecutive byte strings by FNV-1a. Model files store the results."""
    keys, start = np.empty(len(lengths), np.uint64), 0
    for k in range(len(lengths)):
        state = np.uint64(0xCBF29CE484222325)
        for i in range(start, start + lengths[k]):
            state = (state ^ np.uint64(data[i])) * np.uint64(0x100000001B3)
        keys[k] = _mix_bits(state)
        start += lengths[k]
    return keys


@kernel
def count_keys(keys: np.ndarray, low: int, counts: np.ndarray) -> None:
    for i in range(len(keys)):
        counts[np.uint64(keys[i] - low)] += 1


@kernel
def find_in_range(keys: np.ndarray, low: int, table: np.ndarray, out: np.ndarray) -> None:
    """Set `out` to ``table[keys - low]``, or to -1 outside the table."""
    for i in range(len(keys)):
        index = np.uint64(keys[i] - low)
        out[i] = table[index] if index < np.uint64(len(table)) else -1


@helper
def _probe_slot(key: int, known: np.ndarray, table: np.ndarray) -> np.uint64:
    mask = np.uint64(len(table) - 1)
    slot = _mix_bits(np.uint64(key)) & mask
    while table[slot] >= 0 and known[table[slot]] != key:
        slot = (slot + np.uint64(1)) & mask
    return slot


@kernel
def fill_hash_table(known: np.ndarray, table: np.ndarray) -> None:
    """`table` holds -1, and its length is a power of 2 above that of `known`."""
    for code in range(len(known)):
        table[_probe_slot(known[code], known, table)] = code


@kernel
def find_by_hash(keys: np.ndarray, known: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(keys)):
        out[i] = table[_probe_slot(keys[i], known, table)]


@kernel
def peel_singletons(codes: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> None:
    """Remove rows that are alone in a level until none is, and update the levels' `sizes`.

    Each level holds the XOR of the indices of its cells, which is the index of its last one.
    """
    members = np.zeros(len(sizes), np.int64)
    for factor in range(len(codes)):
        for cell in range(codes.shape[1]):
            members[offsets[factor] + codes[factor, cell]] ^= cell
    stack, top = np.empty(len(sizes), np.int64), 0
    for level in range(len(sizes)):
        if sizes[level] == 1:
            stack[top] = level
            top += 1
    while top:
        top -= 1
        if sizes[stack[top]] != 1:
            continue
        cell = members[stack[top]]
        for factor in range(len(codes)):
            level = offsets[factor] + codes[factor, cell]
            members[level] ^= cell
            sizes[level] -= 1
            if sizes[level] == 1:
                stack[top] = level
                top += 1


@helper
def _find_root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel
def count_components(
    first: np.ndarray, first_count: int, second: np.ndarray, second_count: int
) -> int:
    """Count the connected components of the bipartite graph with these edges, by union-find."""
    parents, count = np.arange(second_count), second_count
    neighbors = np.full(first_count, -1, np.int32)
    for i in range(len(first)):
        previous = neighbors[np.uint64(first[i])]
        neighbors[np.uint64(first[i])] = second[i]
        if previous >= 0 and previous != second[i]:
            left, right = _find_root(parents, previous), _find_root(parents, second[i])
            if left != right:
                parents[max(left, right)] = min(left, right)
                count -= 1
                if count == 1:
                    break
    return count


@kernel
def is_function_of(codes: np.ndarray, level_count: int, values: np.ndarray) -> bool:
    """Return whether the nonnegative `values` are constant within each level."""
    seen = np.full(level_count, -1, np.int32)
    for i in range(len(codes)):
        if seen[codes[i]] >= 0 and seen[codes[i]] != values[i]:
            return False
        seen[codes[i]] = values[i]
    return True


@kernel
def sample_cells(keys: tuple[np.ndarray, ...]) -> np.ndarray:
    """Return a hash of each row's keys, for the 1 in 256 combinations that the hash selects."""
    hashes, count = np.zeros(len(keys[0]), np.uint64), 0
    for column in keys:
        for i in range(len(column)):
            state = (hashes[i] + np.uint64(column[i])) * np.uint64(0x9E3779B97F4A7C15)
            hashes[i] = state ^ (state >> np.uint64(29))
    for i in range(len(hashes)):
        if hashes[i] >> np.uint64(56) == 0:
            hashes[count] = hashes[i]
            count += 1
    return hashes[:count].copy()
