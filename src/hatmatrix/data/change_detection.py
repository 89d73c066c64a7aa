"""Detect that a source gives other values than it did in an earlier pass."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self, cast

import numpy as np
import xxhash

from hatmatrix.data.categorical import Categorical
from hatmatrix.engine.accumulators import AccumulatorFactory, CompositeAccumulator
from hatmatrix.errors import DataError, quote
lazy from hatmatrix.engine.kernels.checksum import run_with_checksums


class ChangeDetector:
    """Compares the checksum of each column with the first one that it saw.

    A checksum depends on the row order and on the partitions of a pass, but not on the chunks.
    `use_kernel` selects another hash function, so it is fixed for the detector's lifetime.
    """

    def __init__(self, make_error: Callable[[str], DataError], use_kernel: bool = False) -> None:
        self._make_error, self._use_kernel = make_error, use_kernel
        self._checksums: dict[tuple[str, Hashable], int] = {}

    def run_pass(
        self,
        fold: Callable[[AccumulatorFactory], Any],
        factory: AccumulatorFactory,
        names: Collection[str],
        partitioning: Hashable = None,
    ) -> Any:
        """Return ``fold(factory)``, or raise if one of the columns `names` has changed."""
        make_checksums = partial(_Checksums, names, self._use_kernel)
        try:
            result, checksums = fold(partial(_VerifiedAccumulator, factory, make_checksums))
        except Exception:
            # If changed values caused the exception, the change is the error to report.
            checksums = {}
            if any((name, partitioning) in self._checksums for name in names):
                with suppress(Exception):
                    checksums = fold(make_checksums)
            self._compare(checksums, partitioning)
            raise
        self._compare(checksums, partitioning)
        return result

    def _compare(self, checksums: dict[str, int], partitioning: Hashable) -> None:
        for name, checksum in checksums.items():
            if self._checksums.setdefault((name, partitioning), checksum) != checksum:
                raise self._make_error(f"other values of {quote(name)}") from None


def make_edit_error(difference: str) -> DataError:
    return DataError(
        f"the data have been edited in place since the fit, and now have {difference}. Fit again, "
        "or pass a copy of the data to the fit."
    )


def make_recomputation_error(difference: str) -> DataError:
    return DataError(
        f"the frame gave {difference} when it was computed again: its files have changed, or it "
        "draws random values. Persist it or write it to Parquet, and fit again."
    )


class _VerifiedAccumulator(CompositeAccumulator):
    """An accumulator and a `_Checksums`, which may share one read of each column."""

    def update(self, chunk: Any) -> None:
        accumulator, checksums = self._members
        cast(_Checksums, checksums).update(chunk, partial(accumulator.update, chunk))


class _Checksums:
    """Hashes each column over a partition's chunks, and combines partitions by XOR."""

    def __init__(self, names: Collection[str], use_kernel: bool) -> None:
        self._use_kernel = use_kernel
        self._kernel_sums = dict.fromkeys(names, 0)
        self._totals = dict.fromkeys(names, 0)
        self._hashers: dict[str, Any] = {}
        self._level_hashes: dict[str, tuple[Sequence[Any], np.ndarray]] = {}

    def update(self, chunk: Any, consume_chunk: Callable[[], object] = lambda: None) -> None:
        if not self._hashers:
            self._hashers = {name: xxhash.xxh3_64(seed=chunk.start) for name in self._totals}
        vectors = {}
        for name, hasher in self._hashers.items():
            values = chunk.columns[name]
            if isinstance(values, Categorical):
                hasher.update(self._hash_levels(name, values.levels).take(values.codes))
            elif values.ndim == 2 and values.strides[0] < values.strides[1]:
                for column in values.T:
                    hasher.update(np.ascontiguousarray(column))
            elif self._use_kernel and values.ndim == 1:
                vectors[name] = np.ascontiguousarray(values, float)
            else:
                # Integers arrive as floats in the chunks that have a missing value.
                hasher.update(
                    np.ascontiguousarray(values, None if values.dtype.kind == "f" else float)
                )
        if not vectors:
            consume_chunk()
            return
        checksums = run_with_checksums(consume_chunk, list(vectors.values()), chunk.start)
        for name, checksum in zip(vectors, checksums, strict=True):
            self._kernel_sums[name] += checksum

    def merge(self, other: Self) -> None:
        for name, checksum in other.finish().items():
            self._totals[name] ^= checksum

    def finish(self) -> dict[str, int]:
        for name, hasher in self._hashers.items():
            self._totals[name] ^= hasher.intdigest() ^ self._kernel_sums[name] % 2**64
            self._kernel_sums[name] = 0
        self._hashers, self._level_hashes = {}, {}
        return self._totals

    def __getstate__(self) -> dict[str, Any]:
        self.finish()  # A hasher cannot be pickled.
        return vars(self)

    def _hash_levels(self, name: str, levels: Sequence[Any]) -> np.ndarray:
        if name not in self._level_hashes or self._level_hashes[name][0] is not levels:
            hashes = [xxhash.xxh3_64_intdigest(repr(level).encode()) for level in levels]
            self._level_hashes[name] = levels, np.array([*hashes, 0], np.uint64)
        return self._level_hashes[name][1]
