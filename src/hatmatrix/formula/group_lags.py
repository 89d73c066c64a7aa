"""Lag columns for groups that each have their own time frequency."""

from collections.abc import Mapping, Sequence

import numpy as np

from hatmatrix.data.groups import GroupIndex, GroupSources
from hatmatrix.data.history import History, Shift, read_history, take_or_missing
from hatmatrix.data.in_memory import gather_columns
from hatmatrix.data.partitioned import without_values
from hatmatrix.data.readers import Role
from hatmatrix.data.source import Source
from hatmatrix.data.transformed import AppendedColumns, TransformedSource
from hatmatrix.engine.primitives.group_sort import sort_by_code
from hatmatrix.errors import DataError
from hatmatrix.formula.lagged_source import attach_shifts, describe_lag_period


class GroupLags:
    """Computes each group's lags as its single fit would, to learn the shared levels and states.

    Attributes
    ----------
    period_notes : set of tuple of str
        The distinct results of `describe_lag_period` among the groups.
    """

    def __init__(self, by: Sequence[str]) -> None:
        self._by = by
        self.period_notes: set[tuple[str, ...]] = set()

    def attach_shifts(
        self, source: Source, shifts: Mapping[str, Shift], time: str | None, panel: str | None
    ) -> tuple[Source, History | None]:
        """Return `source` with the columns in `shifts`, and the first valid group's history.

        The lags of a group with repeated or irregular times are missing. Its own fit reports why.
        """
        index = GroupIndex(source, self._by)
        if time is None or not index.keys or all(name in source.names for name in shifts):
            return attach_shifts(source, shifts, time, panel)
        roles: dict[str, Role] = {time: "any"} if panel is None else {time: "any", panel: "label"}
        sources = GroupSources(source, index, roles)
        order = sort_by_code(index.codes, len(index.keys))[0]  # type: ignore[arg-type]
        shifted_rows = {shift.periods: np.full(source.size, -1) for shift in shifts.values()}
        first_history, first_error = None, None
        for group in range(len(index.keys)):
            try:
                history = read_history(sources.get_source(group), time, panel, [])
            except DataError as error:
                first_error = first_error or error
                continue
            first_history = first_history or history
            self.period_notes.add(tuple(describe_lag_period(history)))
            rows = order[index.bounds[group] : index.bounds[group + 1]]
            for periods, shifted in shifted_rows.items():
                targets = history.periods - periods * history.stride
                row_indices = history.index.find_rows(history.units, targets)
                shifted[rows] = np.where(row_indices < 0, -1, rows[row_indices])
        if first_history is None:
            raise first_error or AssertionError
        columns = gather_columns(source, list({shift.column: None for shift in shifts.values()}))
        lags = AppendedColumns(
            {name: without_values(source.columns[s.column]) for name, s in shifts.items()},
            {
                name: take_or_missing(columns[shift.column], shifted_rows[shift.periods])
                for name, shift in shifts.items()
            },
        )
        return TransformedSource(source, lags), first_history
