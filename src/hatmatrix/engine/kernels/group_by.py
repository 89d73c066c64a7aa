"""Hash factorization of keys, and sums by group."""

import numpy as np

from hatmatrix.engine.kernels.jit import helper, kernel

_BATCH = 64


@helper
def _hash_to_slot(key: np.uint64, bits: int) -> np.uint64:
    """Fibonacci hashing, which keeps evenly spaced keys apart."""
    return (key ^ (key >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits)


@kernel
def factorize_by_hash(keys: np.ndarray, rows: np.ndarray, codes: np.ndarray) -> int:
    """Fill `rows` and `codes` as `factorize_keys` documents, and return the distinct count."""
    distinct = np.empty(len(keys) + 1, np.uint64)
    distinct[0] = 0
    count, start, bits = 0, 0, 13
    while start < len(keys):
        # A table that fits in cache is tried first, and is rebuilt when it is a third full.
        table, last = np.zeros(1 << bits, np.uint32), np.uint64((1 << bits) - 1)
        for code in range(1, count + 1):
            at = _hash_to_slot(distinct[code], bits)
            while table[at]:
                at = (at + np.uint64(1)) & last
            table[at] = code
        while start < len(keys) and 3 * count < len(table):
            batch, batch_codes = keys[start : start + _BATCH], codes[start:]
            # With no branch among these loads, their cache misses overlap.
            for i in range(len(batch)):
                first = table[_hash_to_slot(batch[i], bits)]
                batch_codes[i] = np.intp(first) * (distinct[first] == batch[i]) - 1
            for i in range(len(batch)):
                if batch_codes[i] < 0:
                    at = _hash_to_slot(batch[i], bits)
                    while table[at] and distinct[table[at]] != batch[i]:
                        at = (at + np.uint64(1)) & last
                    if not table[at]:
                        rows[count] = start + i
                        count += 1
                        table[at], distinct[count] = count, batch[i]
                    batch_codes[i] = np.intp(table[at]) - 1
            start += len(batch)
        # Size for the remaining keys at the observed rate of new ones.
        bits = max(bits + 1, min(bits + 6, int(np.log2(3.0 * count * len(keys) / start)) + 1))
    return count


@kernel
def add_by_group(dense: np.ndarray, factor: np.ndarray, codes: np.ndarray, out: np.ndarray) -> None:
    """Add ``factor[i] * dense[:, i]`` to ``out[codes[i]]``."""
    width, size = dense.shape
    # Eight columns at a time are as many streams as the processor will prefetch.
    for first in range(0, width - 7, 8):
        for i in range(size):
            group, scale = np.uint64(codes[i]), factor[i]
            for k in range(8):
                column = np.uint64(first + k)
                out[group, column] += scale * dense[column, i]
    rest = width % 8
    for i in range(size if rest else 0):
        group, scale = np.uint64(codes[i]), factor[i]
        for k in range(width - rest, width):
            out[group, np.uint64(k)] += scale * dense[np.uint64(k), i]
