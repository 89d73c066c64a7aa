"""Sources over the caller's data: pandas, Polars and Arrow frames, and mappings of arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hatmatrix.data.arrow_types import get_pandas_columns
from hatmatrix.data.columns import Column, convert_arrow, make_type_error, to_column
from hatmatrix.data.readers import Role
from hatmatrix.data.source import Source
from hatmatrix.errors import DataError, format_count, quote


class _FrameSource(Source):
    # Even Polars and Arrow frames may share their memory with a NumPy array.
    is_mutable = True


class PandasSource(_FrameSource):
    def __init__(self, frame: Any) -> None:
        super().__init__()
        # Under copy-on-write, a shallow copy is a snapshot.
        self._frame = frame.copy(deep=False)
        self.names = [str(key) for key in frame.columns.tolist()]
        self.size = len(frame)

    def require_columns(self, roles: Mapping[str, Role]) -> None:
        """An index level can be named as a column, although ``.`` skips it."""
        for name in roles:
            if name not in self.names and name in self._frame.index.names:
                level = self._frame.index.get_level_values(name).array
                self._frame.insert(len(self.names), name, level)
                self.names = [*self.names, name]
        super().require_columns(roles)

    def _open_columns(self, roles: Mapping[str, Role]) -> Mapping[str, Column]:
        return {name: self._convert_column(self._get_column_index(name), name) for name in roles}

    def _convert_column(self, index: int, name: str) -> Column:
        # Every public accessor builds a Series per column, which adds a fifth to a small fit.
        array = getattr(self._frame, "_get_column_array", lambda _: None)(index)
        if type(array) is np.ndarray and array.dtype.kind in "fiub":
            return to_column(array, name)
        return to_column(self._frame.iloc[:, index], name)

    @property
    def pandas_index(self) -> Any:
        return self._frame.index


class PolarsSource(_FrameSource):
    def __init__(self, frame: Any) -> None:
        super().__init__()
        self._frame = frame.clone()
        self.names = frame.columns
        self.size = frame.height

    def _open_columns(self, roles: Mapping[str, Role]) -> Mapping[str, Column]:
        return {name: to_column(self._frame.get_column(name), name) for name in roles}


class ArrowSource(_FrameSource):
    def __init__(self, table: Any) -> None:
        super().__init__()
        self._table = table
        self.names = table.schema.names
        self.size = table.num_rows
        self.index_names = get_pandas_columns(table.schema)[0]

    def _open_columns(self, roles: Mapping[str, Role]) -> Mapping[str, Column]:
        table, indices = self._table, {name: self._get_column_index(name) for name in roles}
        return {n: convert_arrow(table.column(k), n, table.field(k)) for n, k in indices.items()}


class MappingSource(_FrameSource):
    """Arrays, lists or series by name. A scalar is broadcast to every row."""

    def __init__(self, mapping: Mapping[Any, Any]) -> None:
        super().__init__()
        self._values = {str(key): values for key, values in mapping.items()}
        self.names = list(self._values)
        self._indexes: dict[str, Any] = {}
        self.size = 1

    def _open_columns(self, roles: Mapping[str, Role]) -> Mapping[str, Column]:
        for name in roles:
            if type(values := self._values[name]) is not float and not _is_scalar(values):
                self._check_alignment(name, values)
        columns = {}
        for name in roles:
            values = self._values[name]
            if type(values) in (float, int):
                columns[name] = to_column(np.array([values] * self.size), name)
                continue
            if _is_scalar(values):
                values = [values[()] if isinstance(values, np.ndarray) else values] * self.size
            columns[name] = to_column(list(values) if isinstance(values, list) else values, name)
        return columns

    def _check_alignment(self, name: str, values: Any) -> None:
        index = _get_pandas_index(values)
        if type(values).__module__.startswith("scipy.sparse"):
            raise make_type_error(name, f"scipy.sparse.{type(values).__name__}", "Pass .toarray().")
        if (self._indexes or self.columns) and len(values) != self.size:
            other = next(iter(self._indexes or self.columns))
            raise DataError(
                f"column {quote(name)} has {format_count(len(values), 'value')} but "
                f"{quote(other)} has {self.size:,}. Pass columns of equal length."
            )
        for other, other_index in self._indexes.items() if index is not None else ():
            if other_index is not None and not other_index.equals(index):
                raise DataError(
                    f"the series {quote(name)} and {quote(other)} have different indexes, so their "
                    "rows may not match. Combine them in one frame, or pass their .to_numpy()."
                )
        self._indexes[name], self.size = index, len(values)


def _is_scalar(values: Any) -> bool:
    return (
        isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0
    )


def _get_pandas_index(values: Any) -> Any:
    return values.index if hasattr(values, "iloc") else None
