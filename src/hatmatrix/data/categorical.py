"""The values of a factor: integer codes into a list of levels."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hatmatrix.data.integers import get_exact_values

type Level = str | int | float | bool

MISSING = -1
UNSEEN = -2
_MAX_LOOKUP_TABLE_SIZE = 1 << 18


@dataclass(frozen=True, slots=True)
class Categorical:
    """Row i has the level ``levels[codes[i]]``, or none if its code is `MISSING`."""

    codes: np.ndarray
    levels: Sequence[Level]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> Categorical:
        return Categorical(self.codes[rows], self.levels)

    def take(self, rows: np.ndarray, axis: int = 0) -> Categorical:
        return Categorical(self.codes.take(rows, axis), self.levels)

    def map_levels(
        self, level_values: Sequence[object], missing: object, dtype: type
    ) -> np.ndarray:
        """Return each row's entry of `level_values`, or `missing`."""
        return np.array([*level_values, missing], dtype).take(self.codes)

    def get_level_indices(self, known: Mapping[Level, int]) -> np.ndarray:
        """Return each level's index in `known` or `UNSEEN`, followed by `MISSING` for code -1."""
        return np.array([*map(known.get, self.levels, itertools.repeat(UNSEEN)), MISSING])

    def get_indices(self, known: Mapping[Level, int]) -> np.ndarray:
        """Return each row's level index in `known`, `MISSING` or `UNSEEN`."""
        return self.get_level_indices(known).take(self.codes)

    def get_observed_levels(self) -> list[Level]:
        """Return the levels that occur in at least one row."""
        is_observed = np.zeros(len(self.levels) + 1, bool)
        is_observed[self.codes.astype(np.intp, copy=False)] = True
        return list(itertools.compress(self.levels, is_observed.tolist()))


def encode_booleans(booleans: np.ndarray, missing: np.ndarray | None = None) -> Categorical:
    """Return booleans as a factor."""
    codes = booleans.astype(np.int8)
    return Categorical(
        codes if missing is None else np.where(missing, MISSING, codes), (False, True)
    )


def encode_numbers(numbers: np.ndarray) -> Categorical:
    """Return numbers as a factor. Integral values become `int` levels, so that 4.0 is named 4."""
    if numbers.dtype.kind == "f":
        missing = np.isnan(numbers)
        if missing.any():
            codes = np.full(len(numbers), MISSING)
            observed = encode_numbers(numbers[~missing])
            codes[~missing] = observed.codes
            return Categorical(codes, observed.levels)
        numbers = get_exact_values(numbers)
    if numbers.dtype.kind == "f":
        integers = np.clip(numbers, -(2.0**62), 2.0**62, dtype=np.float64).astype(np.int64)
        numbers = integers if (integers == numbers).all() else numbers
    if numbers.dtype.kind in "iub" and len(numbers):
        low, high = int(numbers.min()), int(numbers.max())
        if high - low < _MAX_LOOKUP_TABLE_SIZE and high < 2**63:
            # A lookup table is many times faster than a sort.
            offsets = numbers.astype(np.int64, copy=False) - low
            if high - low < min(len(numbers) // 16, 1000):
                return Categorical(offsets, range(low, high + 1))
            is_observed = np.zeros(high - low + 1, bool)
            is_observed[offsets] = True
            codes = (np.cumsum(is_observed, dtype=np.int32) - 1).take(offsets)
            return Categorical(codes, (np.flatnonzero(is_observed) + low).tolist())
    levels, codes = np.unique(numbers, return_inverse=True)
    return Categorical(codes, [to_level(level) for level in levels])


def to_level(value: object) -> Level:
    """Return `value` as a str, int, float or bool."""
    if isinstance(value, np.float32 | np.float16):
        # The shortest decimal that rounds to it, so that a float32 0.1 is the level 0.1.
        value = float(value if value.is_integer() else str(value))
    elif isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, str | int | float) else str(value)


def get_sort_key(level: Level) -> tuple[bool, object, object]:
    """Numbers in numeric order; text in case-insensitive order, lower case first as in R."""
    if isinstance(level, str):
        return True, level.casefold(), level.swapcase()
    return False, level, 0


def concatenate_categoricals(parts: Sequence[Categorical]) -> Categorical:
    """Concatenate `parts`, keeping only the observed levels."""
    levels = list(dict.fromkeys(level for part in parts for level in part.get_observed_levels()))
    known = {level: k for k, level in enumerate(levels)}
    return Categorical(np.concatenate([part.get_indices(known) for part in parts]), levels)
