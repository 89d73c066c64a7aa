"""Encode text as integer codes, one page of rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
lazy import polars as pl

from hatmatrix.data.categorical import MISSING, Categorical
from hatmatrix.engine.dispatch import declare_workload
from hatmatrix.engine.factorize import factorize_keys

PAGE_ROWS = 65_000
"""A chunk of rows must lie within one page."""
_MAX_CACHED_BYTES = 12_000_000
# Up to this many values, Python's own strings cost less than a call into Polars.
_MAX_PYTHON_VALUES = 1_000

type Encoder = Callable[[int, int], Categorical]


class LazyLevels(Sequence[str]):
    """Levels that stay in a Polars series until they are accessed as Python strings."""

    def __init__(self, series: Any) -> None:
        self.series = series

    def __len__(self) -> int:
        return len(self.series)

    def __getitem__(self, index: Any) -> Any:
        return self._python_strings[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._python_strings)

    @cached_property
    def _python_strings(self) -> list[str]:
        return list(self.series.to_list())


def encode_objects(texts: Any) -> Categorical:
    """Encode a list or array of strings. Any other element is missing."""
    objects = texts.tolist() if isinstance(texts, np.ndarray) else texts
    codes = dict.fromkeys(objects, MISSING)
    levels = [text for text in codes if isinstance(text, str)]
    codes.update(zip(levels, range(len(levels)), strict=True))
    return Categorical(
        np.fromiter(map(codes.__getitem__, objects), np.int32), list(map(str, levels))
    )


def encode_series(part: Any, total_rows: int) -> Categorical:
    """Encode a slice of a Polars text or categorical series of length `total_rows`."""
    if len(part) <= _MAX_PYTHON_VALUES:
        return encode_objects(part.to_list())
    # Among a page's values, 64-bit hashes collide less than once in 10^9 pages.
    keys = part.hash() if part.dtype == pl.String else part.to_physical()
    keys = keys.to_numpy().astype(np.uint64 if part.dtype == pl.String else float, copy=False)
    # A fit has at least two columns, so with this many rows it loads the kernels anyway.
    with declare_workload(2 * total_rows):
        representative_rows, codes = factorize_keys(keys.view(np.int64))
    levels = part.gather(representative_rows)
    if levels.has_nulls():
        is_null = levels.is_null().to_numpy()
        codes = np.where(is_null, MISSING, np.cumsum(~is_null) - 1).take(codes)
        levels = levels.drop_nulls()
    if len(levels) <= _MAX_PYTHON_VALUES:
        return Categorical(codes, levels.to_list())
    return Categorical(codes, LazyLevels(levels.cast(pl.String)))


def hash_levels(levels: Sequence[Any]) -> np.ndarray:
    """Return a 64-bit hash of each level. Hashes may differ between versions of Polars."""
    if isinstance(levels, LazyLevels):
        series = levels.series
    else:
        series = pl.Series(
            [str(level).encode(errors="backslashreplace").decode() for level in levels]
        )
    return np.asarray(series.hash().to_numpy())


def cache_pages(encode: Encoder) -> Encoder:
    """Cache encoded pages up to `_MAX_CACHED_BYTES`, since hashing dominates a pass."""
    pages: dict[int, Categorical] = {}

    def read(start: int, stop: int) -> Categorical:
        page, offset = divmod(start, PAGE_ROWS)
        if page not in pages:
            if page * (_estimate_bytes(pages[0]) if 0 in pages else PAGE_ROWS) > _MAX_CACHED_BYTES:
                return encode(start, stop)
            encoded = encode(start - offset, start - offset + PAGE_ROWS)
            code_dtype = np.min_scalar_type(-len(encoded.levels) - 1)
            pages[page] = Categorical(encoded.codes.astype(code_dtype), encoded.levels)
        return pages[page][offset : offset + stop - start]

    return read


def _estimate_bytes(page: Categorical) -> int:
    bytes_per_level = 16 if isinstance(page.levels, LazyLevels) else 70
    return page.codes.nbytes + bytes_per_level * len(page.levels)
