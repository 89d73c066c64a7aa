"""Parsed columns, kept for later passes."""

import io
import threading
from collections.abc import Hashable
from typing import Any

import numpy as np
import polars as pl

from hatmatrix.data.readers.temporary_file import TemporaryBuffer


class ColumnCache:
    """Series by key: in memory up to `free_bytes`, and then in a temporary file."""

    def __init__(self, name: str, free_bytes: float) -> None:
        self._name, self.free_bytes, self._lock = name, free_bytes, threading.Lock()
        self._items: dict[Hashable, pl.Series | tuple[str | None, int, int]] = {}
        self._overflow: TemporaryBuffer | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._items

    def store(self, key: Hashable, values: pl.Series) -> None:
        with self._lock:
            self.free_bytes -= values.estimated_size()
            if self.free_bytes >= 0:
                self._items[key] = values
                return
            overflow = self._overflow = self._overflow or TemporaryBuffer(self._name)
        if values.dtype == pl.Float64 and not values.has_nulls():  # Half the copies of IPC.
            self._items[key] = values.name, *overflow.append(values.to_numpy().data.cast("B"))
            return
        stream = io.BytesIO()
        values.to_frame().write_ipc_stream(stream)
        self._items[key] = None, *overflow.append(stream.getbuffer())

    def fetch(self, key: Hashable) -> pl.Series:
        if isinstance(item := self._items[key], pl.Series):
            return item
        assert self._overflow
        name, data = item[0], self._overflow.read(*item[1:])
        if name is None:
            return pl.read_ipc_stream(data).to_series()
        return pl.Series(name, np.frombuffer(data))

    def clear(self) -> None:
        self._items, self._overflow = {}, None

    def __reduce__(self) -> Any:
        """A copy in another process starts empty, and its owner parses the text again."""
        return ColumnCache, (self._name, 0)
