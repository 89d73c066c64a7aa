"""The base class of this package's results: one table, printed or returned as a frame."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from hatmatrix.data.output_frames import make_table
from hatmatrix.display.summary import Summary, format_number, truncate_middle

type Columns = Mapping[str, Any]
_MAX_ROWS = 20


class Result(ABC):
    _pandas: bool = False

    @abstractmethod
    def _get_columns(self) -> Columns:
        """Return the table."""

    @abstractmethod
    def summary(self) -> Summary:
        """Return what `print` shows."""

    def to_frame(self) -> Any:
        """Return the table that `print` shows, with all rows."""
        return self._make_frame(self._get_columns())

    def _make_frame(self, columns: Columns) -> Any:
        # A frame may keep its arrays, and editing it must not edit the result.
        return make_table({name: values.copy() for name, values in columns.items()}, self._pandas)

    def __repr__(self) -> str:
        return self.summary().text()

    def _repr_html_(self) -> str:
        return self.summary().html()


def format_table(columns: Columns) -> list[list[str]]:
    """Format the first rows of a table for a `Summary`."""
    head = [values[:_MAX_ROWS] for values in columns.values()]
    rows = [
        [
            format_number(cell) if isinstance(cell, float) else truncate_middle(str(cell), 40)
            for cell in row
        ]
        for row in zip(*head, strict=True)
    ]
    if (omitted_count := len(next(iter(columns.values()))) - _MAX_ROWS) > 0:
        rows.append([f"... and {omitted_count:,} more in to_frame()"])
    return [list(columns), *rows]
