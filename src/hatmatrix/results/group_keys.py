"""The keys of groups: as users write them, as columns of a table, and in new rows."""

import datetime
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
lazy import pandas as pd
lazy import polars as pl

from hatmatrix.data.categorical import MISSING, UNSEEN, Categorical
from hatmatrix.data.columns import Kind, to_column
from hatmatrix.data.groups import GroupIndex, factorize_rows
from hatmatrix.data.in_memory import gather_columns
from hatmatrix.data.metadata import ColumnMetadata
from hatmatrix.data.source import Source
from hatmatrix.data.times import MICROSECONDS_PER_DAY, load_zone, localize_days
from hatmatrix.formula.constants import States
from hatmatrix.formula.design import Design
from hatmatrix.formula.syntax import make_name
from hatmatrix.formula.terms import expand_formula
from hatmatrix.prediction.coercion import coerce_column, get_input_roles
from hatmatrix.records import Record
from hatmatrix.serialization import metadata_record


@dataclass(frozen=True, eq=False)
class GroupKeys:
    """The value of each `by` column in each group. Dates are days. With no column, one group."""

    levels: Mapping[str, Sequence[Any]]
    kinds: Mapping[str, Kind]
    metadata: Mapping[str, ColumnMetadata]

    @classmethod
    def from_index(cls, source: Source, index: GroupIndex | None) -> Self:
        if index is None:
            return cls({}, {}, {})
        columns = [index.keys] if len(index.names) == 1 else zip(*index.keys, strict=True)
        return cls(
            dict(zip(index.names, columns, strict=True)),
            {name: source.columns[name].kind for name in index.names},
            {name: source.columns[name].metadata for name in index.names},
        )

    def __len__(self) -> int:
        return len(next(iter(self.levels.values()), [None]))

    @cached_property
    def tuples(self) -> list[tuple[Any, ...]]:
        """The keys for users, with `datetime` objects for dates."""
        columns = map(self._list_values, self.levels)
        return list(zip(*columns, strict=True)) if self.levels else [()]

    def find_group(self, key: Sequence[Any]) -> int | None:
        """Return the index of the group with these values. A date may be of any date type."""
        values = []
        for name, value in zip(self.levels, key, strict=True):
            if self.kinds[name] == "date":
                if not isinstance(value, datetime.date | np.datetime64):
                    return None
                column = to_column([value], name)
                zone = None if column.metadata.time_zone else self.metadata[name].time_zone
                value = localize_days(np.asarray(column.read(0, 1)), zone).item()
            values.append(value)
        return self._indices.get(tuple(values))

    def make_columns(self, groups: np.ndarray, pandas: bool) -> dict[str, Any]:
        """Return the `by` columns of a table whose rows are in `groups`."""
        columns = {}
        for name, levels in self.levels.items():
            if self.kinds[name] == "date":
                days = np.append(levels, np.nan)[groups]
                columns[name] = make_date_column(days, self.metadata[name].time_zone, pandas)
            else:
                columns[name] = Categorical(groups, levels)
        return columns

    def read_keys(self, source: Source) -> tuple[GroupKeys, np.ndarray]:
        """Return the distinct keys of new rows, in these types, and each row's index or -1."""
        if not self.levels or not source.size:
            return self, np.zeros(source.size, np.intp)
        columns = gather_columns(source, list(self.levels)).items()
        labels = factorize_rows([coerce_column(self.design, source, *item) for item in columns])
        keys: Any = labels.levels if len(columns) > 1 else [(level,) for level in labels.levels]
        levels = {name: [key[k] for key in keys] for k, name in enumerate(self.levels)}
        return replace(self, levels=levels), labels.codes.astype(np.intp)

    def find_groups(self, other: GroupKeys) -> np.ndarray:
        """Return the index or `UNSEEN` of each key of `other`, followed by `MISSING`."""
        keys = other._iter_raw_keys()
        return np.array([*(self._indices.get(key, UNSEEN) for key in keys), MISSING])

    def _iter_raw_keys(self) -> Iterable[tuple[Any, ...]]:
        return zip(*self.levels.values(), strict=True) if self.levels else [()]

    @cached_property
    def design(self) -> Design:
        """The `by` columns as factors, so that new values are coerced as a factor's are."""
        texts = {name: f"C({make_name(name).text})" for name in self.levels}
        formula = expand_formula(f"`(by)` ~ 1 + {' + '.join(texts.values()) or 1}")
        levels = {texts[n]: tuple(dict.fromkeys(values)) for n, values in self.levels.items()}
        return Design(formula, self.kinds, States(self.kinds, self.metadata), levels, {}, {})

    @property
    def roles(self) -> Mapping[str, Any]:
        return get_input_roles(self.design)

    def to_record(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "kind": self.kinds[name],
                "metadata": metadata_record.to_record(self.metadata[name]),
                "levels": [{"number": k} if k in (np.inf, -np.inf) else k for k in levels],
            }
            for name, levels in self.levels.items()
        ]

    @classmethod
    def from_records(cls, records: Sequence[Record]) -> Self:
        levels: dict[str, list[Any]] = {}
        kinds: dict[str, Any] = {}
        metadata = {}
        for record in records:
            name = record.get("name", str)
            kinds[name] = record.get("kind", str)
            record.check(kinds[name] in ("number", "date", "boolean", "category"), "kind")
            metadata[name] = metadata_record.from_record(record.get_record("metadata"))
            levels[name] = [
                Record(k).get("number", float) if isinstance(k, dict) else k
                for k in record.get("levels", list)
            ]
            record.check(all(isinstance(k, str | int | float) for k in levels[name]), "levels")
        keys = cls(levels, kinds, metadata)
        if not len(keys) == len(set(keys.tuples)) > 0:
            raise ValueError("the keys of its groups are missing or repeated")
        return keys

    @cached_property
    def _indices(self) -> dict[Any, int]:
        return {key: index for index, key in enumerate(self._iter_raw_keys())}

    def _list_values(self, name: str) -> Sequence[Any]:
        if self.kinds[name] != "date":
            return self.levels[name]
        zone = self.metadata[name].time_zone
        times = _to_datetime64(np.array(self.levels[name], float), zone is None).tolist()
        if zone is None:
            return times
        return [time.replace(tzinfo=datetime.UTC).astimezone(load_zone(zone)) for time in times]


def join_columns(
    keys: Mapping[str, Any], results: Mapping[str, Any], suffix: str = "_value"
) -> Any:
    """Return the keys and then the results, with `suffix` on a result named like a key."""
    columns = dict(keys)
    for name, values in results.items():
        while name in columns:
            name += suffix
        columns[name] = values
    return columns


def make_date_column(days: np.ndarray, time_zone: str | None, pandas: bool) -> Any:
    """Return days since 1970 as a column for `make_table`."""
    times = _to_datetime64(days, time_zone is None and not pandas)
    if time_zone is None:
        return times
    if pandas:
        return pd.DatetimeIndex(times, tz="UTC").tz_convert(load_zone(time_zone)).array
    instants = pl.Series(times).dt.replace_time_zone("UTC")
    return instants if time_zone[0] in "+-" else instants.dt.convert_time_zone(time_zone)


def _to_datetime64(days: np.ndarray, allows_dates: bool) -> np.ndarray:
    if allows_dates and not (np.floor(days) < days).any():
        return days.astype("datetime64[D]")
    return np.round(days * MICROSECONDS_PER_DAY).astype("datetime64[us]")
