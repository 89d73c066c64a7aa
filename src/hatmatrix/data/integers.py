"""Integers that float64 would round, in columns that also need NaN for missing values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xxhash

MAX_EXACT_INTEGER = 2**53


class LargeIntegers(np.ndarray):
    """A float64 vector, NaN where missing, that also holds its unrounded values.

    Arithmetic sees the floats. Levels, group keys and comparisons use `get_exact_values`.
    Indexing, `take`, `copy`, `np.concatenate` and pickling preserve `integers`.
    """

    integers: np.ndarray | None = None

    def __getitem__(self, index: Any) -> Any:
        floats = np.asarray(self)[index]
        if self.integers is None or np.ndim(floats) != 1:
            return floats
        return _attach_integers(floats, self.integers[index])

    def take(self, indices: Any, axis: Any = None, *_: Any, **__: Any) -> Any:
        return self[np.asarray(indices, np.intp)]

    def copy(self, order: Any = "C") -> Any:
        return self[np.arange(len(self))]

    def __reduce__(self) -> Any:
        return _attach_integers, (np.asarray(self), self.integers)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__reduce__()

    def __array_wrap__(self, array: Any, context: Any = None, scalar: bool = False) -> Any:
        return array[()] if scalar else np.asarray(array)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.concatenate and len(args) == 1 and not kwargs:
            return concatenate_numbers(args[0])
        return super().__array_function__(function, types, args, kwargs)


def _attach_integers(floats: np.ndarray, integers: np.ndarray | None) -> LargeIntegers:
    result = floats.view(LargeIntegers)
    result.integers = integers
    return result


def concatenate_numbers(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate arrays, some of which may be floats only because they have missing values."""
    result = np.concatenate([np.asarray(part) for part in parts])
    exact = [get_exact_values(part) for part in parts]
    if result.dtype.kind != "f" or all(part.dtype.kind == "f" for part in exact):
        return result
    return preserve_integers(result, lambda: np.concatenate(exact, dtype=object))


def exceeds_float_precision(floats: np.ndarray) -> bool:
    """Return whether any value is too large for float64 to hold every integer near it."""
    return bool(np.fmax.reduce(np.abs(floats), axis=None, initial=0) >= MAX_EXACT_INTEGER)


def preserve_integers(floats: np.ndarray, read_integers: Callable[[], Any]) -> np.ndarray:
    """Return `floats`, as `LargeIntegers` if conversion may have rounded them."""
    if floats.ndim != 1 or not exceeds_float_precision(floats):
        return floats
    return _attach_integers(floats, read_integers())


def convert_python_numbers(numbers: Sequence[Any]) -> np.ndarray:
    """Convert int, float, Decimal or Fraction objects, with None for missing values."""

    def read_integers() -> np.ndarray:
        exact = [0 if n is None else int(n) if abs(n) < np.inf and n == int(n) else float(n)
                 for n in numbers]  # fmt: skip
        fits_int64 = all(type(n) is int and abs(n) < 2**63 for n in exact)
        return np.array(exact, np.int64 if fits_int64 else object)

    return preserve_integers(np.array(numbers, np.float64), read_integers)


def get_exact_values(values: np.ndarray) -> np.ndarray:
    """Return the unrounded values. Entries at missing rows are arbitrary."""
    integers = getattr(values, "integers", None)
    return np.asarray(values) if integers is None else integers


def compute_group_keys(values: np.ndarray) -> np.ndarray:
    """Return an int64 key for each number. Equal numbers get equal keys in any dtype."""
    exact = get_exact_values(values)
    if exact.dtype.kind in "iub":
        return exact.astype(np.int64, copy=False)
    if exact.dtype.kind == "O":
        return np.fromiter(map(_compute_key, exact), np.uint64, len(exact)).view(np.int64)
    floats = exact.astype(np.float64, copy=False)
    truncated = np.clip(floats, -(2.0**62), 2.0**62).astype(np.int64)
    return np.where(truncated == floats, truncated, floats.view(np.int64))


def _compute_key(number: float) -> int:
    if number % 1 != 0:
        return int(np.float64(number).view(np.uint64))
    if -(2**63) <= number < 2**64:
        return int(number) % 2**64
    return xxhash.xxh3_64_intdigest(str(int(number)).encode())
