"""A design that is learned once from all rows, and then fitted to subsets of them."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from hatmatrix.data.categorical import Categorical
from hatmatrix.data.columns import Column, Values
from hatmatrix.data.groups import factorize_rows
from hatmatrix.data.opening import open_source
from hatmatrix.data.readers import Role
from hatmatrix.data.source import Chunk, ChunkingOptions, Source
from hatmatrix.data.transformed import SourceTransform, TransformedSource
from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.errors import OptionError, quote, require_column_name
from hatmatrix.formula.design import Design
from hatmatrix.formula.design_builder import get_column_roles
from hatmatrix.formula.grammar import parse_formula
from hatmatrix.formula.inputs import Inputs
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.formula.terms import get_column_names, inspect_formula
from hatmatrix.inference.covariance.registry import NAMED_ESTIMATORS
from hatmatrix.model.spec import ModelSpec
from hatmatrix.results.fit import Fit
from hatmatrix.results.fitting import build_frame, fit_frame
lazy from hatmatrix.formula.group_lags import GroupLags
lazy from hatmatrix.formula.lagged_source import attach_shifts, describe_lag_period

_UNIT_COLUMN = "by and panel"
_MIXED_PERIODS_NOTE = "The period of one lag differs between groups. See each member's notes."
_BATCHED_OPTIONS = {"formula", "weights", "counts", "cov", "missing", "time", "panel"}


def parse_by(by: Any) -> tuple[str, ...]:
    """Return the column names in the argument `by`."""
    names = () if by is None else by if isinstance(by, list | tuple) else [by]
    if by is not None and not names:
        raise OptionError("by is an empty list. Name a column, or pass by=None.")
    for name in names:
        if names.count(require_column_name("by", name)) > 1:
            raise OptionError(f"by lists {quote(name)} twice. List it once.")
    return tuple(names)


def open_grouped_source(formula: str, data: Any, by: Sequence[str]) -> Source:
    """Open `data` so that ``.`` in `formula` skips the `by` columns and the responses."""
    mentioned, has_dot = inspect_formula(formula)
    source = open_source(data, [*mentioned, *by])
    if has_dot:
        source = copy(source) if source is data else source
        responses = get_column_names(parse_formula(formula)[:1])
        source.index_names = {*source.index_names, *by, *responses}
    return source


class _CombinedKey(SourceTransform):
    """One column that identifies the values of several."""

    def __init__(self, names: Sequence[str]) -> None:
        self.required, self.columns = names, {_UNIT_COLUMN: Column("category", NotImplemented)}

    def derive_columns(self, chunk: Chunk, names: Sequence[str]) -> Mapping[str, Values]:
        labels = factorize_rows([chunk.columns[name] for name in self.required])
        return {_UNIT_COLUMN: Categorical(labels.codes, list(map(repr, labels.levels)))}


@dataclass(frozen=True, eq=False)
class SharedModel:
    """One response's levels and transform states. `spec` is that of each member."""

    spec: ModelSpec
    inputs: Inputs
    design: Design
    notes: Sequence[str] = ()

    @classmethod
    def from_source(cls, spec: ModelSpec, source: Source, by: Sequence[str]) -> Self:
        """Rows that lack a `by` value are dropped, and lags run within each group."""
        shared_spec = spec
        if by and _has_lags(spec.formula):
            units = list(dict.fromkeys([*by, *filter(None, [spec.panel])]))
            if len(units) > 1:
                source.require_columns(dict.fromkeys(units, "label"))
                source = TransformedSource(source, _CombinedKey(units))
            shared_spec = replace(spec, panel=_UNIT_COLUMN if len(units) > 1 else units[0])
        required: dict[str, Role] = dict.fromkeys(by, "label")
        if spec.panel is not None:
            required[spec.panel] = "label"
        return build_frame(shared_spec, source, required, partial(cls, spec))

    @classmethod
    def from_groups(cls, spec: ModelSpec, source: Source, by: Sequence[str]) -> Self:
        """As `from_source`, but each group has its own frequency, and its times may be invalid."""
        if not (by and _has_lags(spec.formula)):
            return cls.from_source(spec, source, by)
        lags, required = GroupLags(by), dict.fromkeys(by, "label")
        model = build_frame(spec, source, required, partial(cls, spec), lags.attach_shifts)
        if len(lags.period_notes) < 2:
            return model
        return replace(model, notes=[*model._list_common_notes(), _MIXED_PERIODS_NOTE])

    def _list_common_notes(self) -> list[str]:
        """Return the notes, except those on the period of a lag."""
        history = self.design.history
        excluded = [_MIXED_PERIODS_NOTE, *(describe_lag_period(history) if history else ())]
        return [note for note in self.notes if note not in excluded]

    @cached_property
    def roles(self) -> dict[str, Role]:
        """The columns that a member's source must have open, lag columns included."""
        roles = get_column_roles(self.design.formula)
        return {n: roles.get(n, "any") for n in self.inputs.names if n != _UNIT_COLUMN}

    @cached_property
    def unshifted_roles(self) -> dict[str, Role]:
        """`roles`, with the column that each lag is taken from in place of the lag."""
        shifts = self.design.formula.shifts if self.design.history else {}
        return {shifts[n].column if n in shifts else n: role for n, role in self.roles.items()}

    @property
    def unshifted_source(self) -> Source:
        """The source with any dates parsed, but without the lags across all groups."""
        source: Any = self.inputs.source
        has_lags = self.design.history is not None and isinstance(source, TransformedSource)
        return source.parent if has_lags else source

    def get_batched_covariance(self) -> str | None:
        """Return the covariance's label, if the kernels for many fits can compute this model."""
        spec = self.spec
        others = (option for option in fields(spec) if option.name not in _BATCHED_OPTIONS)
        if self.design.formula.absorbed or any(getattr(spec, o.name) is not None for o in others):
            return None
        cov = "HC3" if spec.cov is spec.time is spec.panel is None else spec.cov
        return cov if isinstance(cov, str) and cov in NAMED_ESTIMATORS else None

    def fit_subset(self, source: Source, fit: Callable[..., Fit] = fit_frame) -> Fit:
        """Fit a subset of the rows. One without the lag columns computes its own."""
        model, spec, design = self, self.spec, self.design
        if design.history is not None:
            shifts = design.formula.shifts
            source, history = attach_shifts(source, shifts, spec.time_column, spec.panel)
            design = replace(design, history=history)
            period_notes = describe_lag_period(history) if history else []
            model = replace(self, notes=[*self._list_common_notes(), *period_notes])
        return fit(spec, model.make_frame(source, design))

    def make_frame(self, source: Source, design: Design) -> ModelFrame:
        source.require_columns(self.roles)
        auxiliary = tuple(name for name in self.inputs.auxiliary_columns if name in self.roles)
        inputs = replace(
            self.inputs, source=source, names=tuple(self.roles), auxiliary_columns=auxiliary
        )
        is_subset = source.size < self.inputs.source.size
        if is_subset and inputs.has_sampling_weights:
            # Their mean over all rows would make `sigma` depend on the other groups.
            inputs = replace(inputs, sampling_scale=None).with_sampling_weights()
        if is_subset and design.levels:
            find_levels = partial(ReduceAccumulator, partial(_find_first_levels, inputs, design))
            indices = source.fold(
                inputs.names, partial(find_levels, combine=np.minimum), ChunkingOptions()
            )
            design = design.with_first_levels(dict(zip(design.levels, indices, strict=True)))
        return ModelFrame(inputs, design, self.notes)


def _has_lags(formula: str) -> bool:
    nodes = (node for side in parse_formula(formula) for node in side.iter_nodes())
    return any(node.is_call_to("lag", "lead", "diff") for node in nodes)


def _find_first_levels(inputs: Inputs, design: Design, chunk: Chunk) -> list[int]:
    """Return the index of each factor's first level among the usable rows."""
    values, usable = design.evaluate_variables(chunk.columns), inputs.find_usable_rows(chunk)
    return [
        values[text].get_indices(indices).min(where=usable, initial=len(indices))
        for text, indices in design.level_indices.items()
    ]
