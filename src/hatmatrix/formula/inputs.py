"""The columns that a model reads, and which of their rows can be used."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.data.categorical import Categorical
from hatmatrix.data.columns import Kind, Values, find_missing
from hatmatrix.data.source import Chunk, ChunkingOptions, Source
from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.errors import DataError, format_count, quote
from hatmatrix.formula.constants import States
from hatmatrix.formula.expressions import Evaluator, iter_conditional_inputs, iter_row_inputs
from hatmatrix.formula.syntax import Node
from hatmatrix.formula.terms import Formula


class DroppedRowCounts(NamedTuple):
    """Rows dropped for missing values, in total and by column, and rows of zero weight."""

    missing: int = 0
    by_column: Mapping[str, int] = {}
    zero_weight: int = 0

    def add_counts(self, other: DroppedRowCounts) -> DroppedRowCounts:
        if not other.missing + other.zero_weight:
            return self
        by_column = dict((Counter(self.by_column) + Counter(other.by_column)).most_common())
        return DroppedRowCounts(
            self.missing + other.missing, by_column, self.zero_weight + other.zero_weight
        )


@dataclass(frozen=True)
class Inputs:
    """A source, and the columns in which a missing value drops the row.

    Attributes
    ----------
    names : tuple of str
        All of them, including the weights, counts and auxiliary columns.
    auxiliary_columns : tuple of str
        Required columns outside the design, such as clusters.
    sampling_scale : float or None
        If `weights` are sampling weights, their mean, by which they are divided.
    formula, states
        They decide whether a row needs a conditional input, such as a branch of ``ifelse``.
    """

    source: Source
    names: tuple[str, ...]
    weights: str | None = None
    counts: str | None = None
    auxiliary_columns: tuple[str, ...] = ()
    formula: Formula | None = None
    states: States = field(default_factory=States)
    sampling_scale: float | None = None

    @property
    def has_sampling_weights(self) -> bool:
        return self.sampling_scale is not None

    def get_weight_column(self, chunk: Chunk, name: str | None) -> np.ndarray | None:
        """Return the weights or the counts."""
        if name is None:
            return None
        values = chunk.columns[name]
        if isinstance(values, Categorical):
            return values.map_levels(values.levels, np.nan, np.float64)
        values = np.require(values, np.float64, ["C", "W"])
        return (
            values / self.sampling_scale if self.sampling_scale and name == self.weights else values
        )

    def with_sampling_weights(self) -> Inputs:
        """Return these inputs with `weights` as sampling weights, whose scale must not matter."""
        names = [name for name in (self.weights, self.counts) if name is not None]
        accumulator = partial(ReduceAccumulator, self._sum_weights)
        total, count = self.source.fold(names, accumulator, ChunkingOptions())
        return replace(self, sampling_scale=float(total / count) if count else 1.0)

    def _sum_weights(self, chunk: Chunk) -> tuple[float, float]:
        weights: Any = self.get_weight_column(chunk, self.weights)
        counts = self.get_weight_column(chunk, self.counts)
        counts = np.ones(chunk.size) if counts is None else counts
        is_valid = (weights > 0) & (counts > 0) & np.isfinite(weights * counts)
        return weights[is_valid] @ counts[is_valid], counts[is_valid].sum()

    def find_missing_rows(self, columns: Mapping[str, Values]) -> np.ndarray | None:
        """Return a mask of the rows that lack a required value, or None."""
        masks = self._find_missing_by_column(columns)
        return np.logical_or.reduce([*masks.values()]) if masks else None

    def _find_missing_by_column(self, columns: Mapping[str, Values]) -> dict[str, np.ndarray]:
        required = (name for name in self.names if name not in self.states.imputation.values)
        masks = {n: mask for n in required if (mask := find_missing(columns[n])) is not None}
        conditional = find_conditional_inputs(self.formula) if masks and self.formula else {}
        for name in masks.keys() & conditional.keys() - {
            self.weights,
            self.counts,
            *self.auxiliary_columns,
        }:
            evaluator = Evaluator(columns, self.states)
            with np.errstate(all="ignore"):
                values = [evaluator.evaluate(node) for node in conditional[name]]
            undefined = [v.codes < 0 if isinstance(v, Categorical) else np.isnan(v) for v in values]
            masks[name] = masks[name] & np.vstack(undefined).any(axis=0)
        return {name: mask for name, mask in masks.items() if mask.any()} if conditional else masks

    def find_usable_rows(self, chunk: Chunk) -> np.ndarray:
        """Return a mask of the complete rows with nonzero weight."""
        missing = self.find_missing_rows(chunk.columns)
        usable = np.ones(chunk.size, bool) if missing is None else ~missing
        for name in (self.weights, self.counts):
            if name is not None:
                usable &= self.get_weight_column(chunk, name) != 0
        return usable

    def count_usable_rows(self, chunk: Chunk) -> np.ndarray:
        """Return how many usable rows each row stands for."""
        counts = self.get_weight_column(chunk, self.counts)
        return np.where(self.find_usable_rows(chunk), 1.0 if counts is None else counts, 0.0)

    def find_invalid_weights(self, name: str, values: np.ndarray) -> np.ndarray:
        """Return a mask of negative or infinite weights, and of fractional counts."""
        is_invalid = (values < 0) | (values == np.inf)
        return is_invalid | (np.floor(values) < values) if name == self.counts else is_invalid

    def count_dropped_rows(self, chunk: Chunk) -> DroppedRowCounts:
        masks = self._find_missing_by_column(chunk.columns)
        missing = int(np.count_nonzero(np.logical_or.reduce([*masks.values()]))) if masks else 0
        by_column = {name: int(np.count_nonzero(mask)) for name, mask in masks.items()}
        if self.weights is None and self.counts is None:
            return DroppedRowCounts(missing, by_column)
        return DroppedRowCounts(
            missing, by_column, int(np.count_nonzero(~self.find_usable_rows(chunk))) - missing
        )

    def make_no_rows_error(self) -> DataError:
        """Return the error for data in which no row can be used."""
        if not self.source.size:
            return DataError(f"there are no rows in {self.source.label}. Pass data that have some.")
        factory = partial(
            ReduceAccumulator,
            lambda chunk: (self.count_dropped_rows(chunk),),
            DroppedRowCounts.add_counts,
        )
        (dropped,) = self.source.fold(self.names, factory, ChunkingOptions())
        advice = self.format_missing_advice(dropped) or "Fill in or remove those columns."
        reasons = [
            f"{quote(n)} is missing in {format_count(k, 'row')}"
            for n, k in Counter(dropped.by_column).most_common()
        ]
        if dropped.zero_weight:
            reasons.insert(
                0, f"{format_count(dropped.zero_weight, 'row')} with a weight or count of zero"
            )
        return DataError(
            f"none of the {format_count(self.source.size, 'row')} can be used: "
            f"{'; '.join(reasons[:4])}{' and so on' * (len(reasons) > 4)}. {advice}"
        )

    def format_missing_advice(self, dropped: DroppedRowCounts) -> str | None:
        """Return what would keep the rows that the worst column drops, if a setting would."""
        formula = self.formula
        if formula is None or not dropped.by_column:
            return None
        worst = max(dropped.by_column, key=dropped.by_column.__getitem__)
        if worst in formula.shifts:
            return (
                "A lag is missing where its unit has no row, or no value, in that period. Check "
                "time= and panel=, or use fewer lags."
            )
        excluded = (self.weights, self.counts, *self.auxiliary_columns)
        if worst not in list_imputed_columns(formula, self.states.kinds, excluded):
            return None
        return (
            "Pass missing='impute' (--missing impute) to keep those rows, or remove those columns."
        )

    def make_dropped_rows_notes(self, dropped: DroppedRowCounts) -> list[str]:
        """Return a note if most of the rows were dropped."""
        if 2 * dropped.missing <= self.source.size:
            return []
        if (advice := self.format_missing_advice(dropped)) is None:
            return []
        ranked = Counter(dropped.by_column).most_common(5)
        listed = ", ".join(f"{quote(name)} ({count:,})" for name, count in ranked)
        return [
            f"{dropped.missing:,} of the {self.source.size:,} rows were dropped for missing values "
            f"in {listed}{' and others' * (len(dropped.by_column) > 5)}. {advice}"
        ]


def list_imputed_columns(
    formula: Formula, kinds: Mapping[str, Kind], excluded: Collection[str | None]
) -> list[str]:
    """Return the inputs of the terms, except those of the response, its lags and the offsets."""
    required = {*excluded, *(name for node in formula.offsets for name in iter_row_inputs(node))}
    in_response = set(iter_row_inputs(formula.response))
    required |= in_response | {
        n for n, shift in formula.shifts.items() if shift.column in in_response
    }
    names = {name: None for node in formula.variables for name in iter_row_inputs(node)}
    return [name for name in names if name not in required and kinds.get(name) != "matrix"]


@lru_cache(maxsize=256)
def find_conditional_inputs(formula: Formula) -> dict[str, list[Node]]:
    """Return the columns that only some rows need, each with the expressions that read it."""
    readers: dict[str, list[Node]] = {}
    required = set()
    for node in (formula.response, *formula.variables, *formula.offsets):
        for name, conditional in iter_conditional_inputs(node):
            readers.setdefault(name, []).append(node)
            if not conditional:
                required.add(name)
    return {name: nodes for name, nodes in readers.items() if name not in required}


def take_rows(columns: Mapping[str, Values], rows: np.ndarray) -> dict[str, Values]:
    return {name: values.take(rows, 0) for name, values in columns.items()}
