"""Build result frames: pandas if the input was a pandas frame, and otherwise Polars."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
lazy import pandas as pd
lazy import polars as pl
lazy from pandas.api.internals import create_dataframe_from_blocks

from hatmatrix.data.categorical import Categorical


def make_table(
    columns: Mapping[str, Any], pandas: bool, index: Any = None, nulls: bool = False
) -> Any:
    """Return a frame of lists, arrays and categoricals, uncopied. With `nulls`, NaN is null."""
    if pandas:
        arrays = {name: _to_pandas(values) for name, values in columns.items()}
        return pd.DataFrame(arrays, index=index, copy=False)
    return pl.DataFrame([_to_polars(name, values, nulls) for name, values in columns.items()])


def _to_pandas(values: Any) -> Any:
    if not isinstance(values, Categorical):
        return values
    return pd.Series([*values.levels, None]).array.take(values.codes, allow_fill=True)


def _to_polars(name: str, values: Any, nan_to_null: bool) -> Any:
    if not isinstance(values, Categorical):
        return pl.Series(name, values, nan_to_null=nan_to_null)
    levels = [*values.levels, None]
    dtype = pl.String if all(isinstance(level, str) for level in values.levels) else None
    if dtype and len(values) < 2_000:
        return pl.Series(name, [levels[code] for code in values.codes.tolist()], dtype)
    lookup = pl.Series(name, levels, dtype, strict=False)
    # For a long, mostly null column, scattering the values is faster than a full gather.
    if len(values) > 100_000 + 10 * len(rows := np.flatnonzero(values.codes >= 0)):
        return lookup.clear(len(values)).scatter(rows, lookup.gather(values.codes[rows]))
    return lookup[values.codes]


def make_term_table(columns: Mapping[str, Any], pandas: bool) -> Any:
    """A faster `make_table` for one column of names followed by columns of floats.

    Building a pandas frame column by column takes as long as fitting a thousand rows.
    """
    if not pandas:
        return make_table(columns, pandas)
    names, *numbers = columns.values()
    terms, headers = _make_pandas_labels(tuple(names), tuple(columns))
    blocks = [(terms.copy(), np.arange(1)), (np.array(numbers), np.arange(1, len(columns)))]
    return create_dataframe_from_blocks(blocks, pd.RangeIndex(len(names)), headers.view())


@lru_cache(maxsize=16)
def _make_pandas_labels(names: tuple[str, ...], headers: tuple[str, ...]) -> tuple[Any, Any]:
    return pd.array(names, dtype=pd.StringDtype(na_value=np.nan)), pd.Index(headers)
