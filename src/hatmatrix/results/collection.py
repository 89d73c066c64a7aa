"""The result of ``by=`` and of ``cbind()``: many fits behind one mapping."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hatmatrix.data.categorical import Categorical
from hatmatrix.data.output_frames import make_table
from hatmatrix.data.provenance import Provenance
from hatmatrix.data.source import Source
from hatmatrix.display.summary import Summary
from hatmatrix.errors import (
    NeedsRowsError,
    OptionError,
    UnknownNameError,
    quote,
    suggest_name,
    validate_choice,
    validate_keywords,
    validate_level,
)
from hatmatrix.inference.multiplicity import ADJUSTMENTS, adjust_p_values
from hatmatrix.model.spec import ModelSpec
from hatmatrix.results.fit import Fit
from hatmatrix.results.fit_batch import FitBatch
from hatmatrix.results.fitting import refit_model
from hatmatrix.results.group_keys import GroupKeys, join_columns
from hatmatrix.results.linear import LinearFit
lazy from hatmatrix.results import collection_record, routing
lazy from hatmatrix.results.collection_summary import summarize_collection


class FitCollection(Mapping[Any, Fit]):
    """A fit for each group and response. Print it for a summary.

    A key is the value of `by`, or the response. If there are several of these, it is their tuple,
    with the response last. A member is built when it is first requested.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self,
        spec: ModelSpec,
        groups: GroupKeys,
        batches: Mapping[str | None, FitBatch],
        notes: Sequence[str],
        source: Source | None = None,
    ) -> None:
        self.spec, self.formula, self.notes = spec, spec.formula, tuple(notes)
        self.by = tuple(groups.levels)
        """The names of the columns that define the groups."""
        self.responses = tuple(response for response in batches if response is not None)
        """The responses in ``cbind()``; empty without it."""
        self._groups, self._batches, self._source = groups, batches, source
        self._uses_pandas = source is not None and source.pandas_index is not None
        self._provenance = Provenance() if source is None else source.provenance

    @cached_property
    def failures(self) -> dict[Any, str]:
        """The reason for each key that could not be fitted. These are not among the members."""
        return {
            self._make_key(group, response): reason
            for response, batch in self._batches.items()
            for group, reason in batch.failures.items()
        }

    @property
    def n(self) -> int:
        """The number of rows used, summed over the members."""
        return int(sum(batch.sizes.sum() for batch in self._batches.values()))

    def __len__(self) -> int:
        return sum(len(batch.sizes) - len(batch.failures) for batch in self._batches.values())

    def __iter__(self) -> Iterator[Any]:
        return (self._make_key(group, response) for group, response in self._iter_members())

    def __contains__(self, key: object) -> bool:
        location = self._locate_key(key)
        return location is not None and location[0] not in location[1].failures

    def __getitem__(self, key: Any) -> Fit:
        if (location := self._locate_key(key)) is None:
            suggestion = suggest_name(key, map(str, self))
            if str(key) in map(str, self):
                suggestion = f"The keys have another type, as in {next(iter(self))!r:.80}."
            raise UnknownNameError(f"there is no fit with the key {quote(key)}. {suggestion}")
        group, batch = location
        if group in batch.failures:
            raise UnknownNameError(f"{quote(key)} could not be fitted: {batch.failures[group]}")
        return batch.build_fit(group)

    @validate_keywords
    def to_frame(self, level: float = 0.95, *, adjust: str | None = None) -> Any:
        """Return the members' tables as one, after the `by` columns and any `response`.

        Parameters
        ----------
        level : float
            Of the intervals.
        adjust : {"holm", "fdr"}, optional
            Add `p_adjusted`: each term's p-values, adjusted across all members by Holm's method
            or by Benjamini and Hochberg's.
        """
        validate_level(level)
        parts, term_codes = [], dict[str, int]()
        for response, batch in enumerate(self._batches.values()):
            if len(groups := np.flatnonzero(batch.sizes)):
                codes = [term_codes.setdefault(term, len(term_codes)) for term in batch.terms]
                keys = np.repeat(groups, len(codes)), np.tile(codes, len(groups))
                columns = batch.compute_columns(groups, level)
                parts.append([*keys, np.full(len(keys[0]), response), *columns.values()])
        arrays = parts[0]
        if len(parts) > 1:
            arrays = [np.concatenate(column) for column in zip(*parts, strict=True)]
            order = arrays[0].argsort(kind="stable")
            arrays = [column[order] for column in arrays]
        groups, terms, responses, *numbers = arrays
        table: dict[str, Any] = {"response": Categorical(responses, self.responses)}
        table = table if self.responses else {}
        table["term" if "p" in columns else "method"] = Categorical(terms, list(term_codes))
        table |= zip(columns, numbers, strict=True)
        if adjust is not None:
            method = validate_choice("adjust", adjust, ADJUSTMENTS)
            if "p" not in table:
                raise OptionError("adjust applies to p-values, which only least squares has.")
            table["p_adjusted"] = adjust_p_values(table["p"], terms, method)
        key_columns = self._groups.make_columns(groups, self._uses_pandas)
        return make_table(join_columns(key_columns, table), self._uses_pandas)

    def predict(self, new: Any, **options: Any) -> Any:
        """Predict each row of `new` by the fit of its group. The options are `Fit.predict`'s.

        A row without a fit is null, and is flagged "unseen group", "failed group" or "missing".
        With several responses, each row of `new` gives consecutive rows, one for each, and the
        columns `row` and `response` identify them.
        """
        return routing.route_rows(self, "predict", new, options)

    def forecast(self, new: Any = None, **options: Any) -> Any:
        """Forecast by each member, as `Fit.forecast` does. Rows of `new` go to their group."""
        if new is None:
            return routing.stack_forecasts(self, options)
        return routing.route_rows(self, "forecast", new, options)

    def refit(self, data: Any = None, *, client: Any = None, **changes: Any) -> Any:
        """Repeat the call, as `Fit.refit` does. ``by=None`` pools the groups."""
        if data is None and self._source is None:
            raise NeedsRowsError("a loaded collection does not hold its source. Pass the data.")
        return refit_model(self.spec, self._source if data is None else data, client, changes)

    @validate_keywords
    def save(
        self,
        path: str | os.PathLike[str],
        *,
        include_data: bool = False,
        allow_identifying: bool = False,
    ) -> None:
        """Write every member to one model file, which `load` reads. See `Fit.save`."""
        collection_record.save(self, path, include_data, allow_identifying)

    def summary(self) -> Summary:
        """Return what `print` shows: the distribution of the members' results."""
        return summarize_collection(self)

    def __repr__(self) -> str:
        return self.summary().text()

    def _repr_html_(self) -> str:
        return self.summary().html()

    def __reduce__(self) -> Any:
        return collection_record.reduce_collection(self)

    def __deepcopy__(self, memo: Any) -> FitCollection:
        return self

    def __getattr__(self, name: str) -> Any:
        hint = " Each member has it, as in fits[key]; see also to_frame()."
        is_member_attribute = hasattr(LinearFit, name) and not name.startswith("_")
        raise AttributeError(
            f"a FitCollection has no attribute {name!r}.{hint * is_member_attribute}"
        )

    def _iter_members(self) -> Iterator[tuple[int, str | None]]:
        for group in range(len(self._groups)):
            for response, batch in self._batches.items():
                if group not in batch.failures:
                    yield group, response

    def _make_key(self, group: int, response: str | None) -> Any:
        values = self._groups.tuples[group] + (() if response is None else (response,))
        return values[0] if len(values) == 1 else values

    def _locate_key(self, key: Any) -> tuple[int, FitBatch] | None:
        values, count = key if isinstance(key, tuple) else (key,), len(self.by)
        if len(values) != count + bool(self.responses):
            return None
        group = self._groups.find_group(values[:count])
        batch = self._batches.get(values[-1] if self.responses else None)
        return None if group is None or batch is None else (group, batch)
