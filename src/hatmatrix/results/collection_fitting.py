"""Fit a model to each group and each response."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hatmatrix.data.columns import find_missing
from hatmatrix.data.groups import MAX_BATCH_CELLS, GroupIndex, GroupSources
from hatmatrix.data.source import Chunk, ChunkingOptions
from hatmatrix.engine.accumulators import CompositeAccumulator, ReduceAccumulator
from hatmatrix.engine.hashing import mix_bits
from hatmatrix.errors import DataError, OptionError, format_count, quote_list
from hatmatrix.formula.dense_rows import DenseEncoder
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.formula.responses import has_several_responses, split_responses
from hatmatrix.formula.terms import inspect_formula
from hatmatrix.inference import batched
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.linear.shared_factorization import solve_responses
from hatmatrix.model.spec import ModelSpec
from hatmatrix.results.collection import FitCollection
from hatmatrix.results.fit import Fit
from hatmatrix.results.fit_batch import FIT_ERRORS, FitBatch
from hatmatrix.results.fitting import fit_frame, make_fit
from hatmatrix.results.group_keys import GroupKeys
from hatmatrix.results.shared_model import SharedModel, open_grouped_source, parse_by


def fit_collection(spec: ModelSpec, data: Any) -> FitCollection:
    """Fit a normalized `spec` that has `by` or several responses."""
    by = parse_by(spec.by)
    if by and spec.noise is not None and not hasattr(spec.noise, "time"):
        raise OptionError("by does not combine with a noise matrix. Pass hm.AR1(time) instead.")
    source = open_grouped_source(spec.formula, data, by)
    formulas: dict[Any, str] = {None: spec.formula}
    if has_several_responses(spec.formula):
        formulas = split_responses(spec.formula)
    # Files choose between memory and streaming by the first columns opened, so `by` comes later.
    models: dict[Any, SharedModel] = {}
    errors: dict[Any, DataError] = {}
    for response, formula in formulas.items():
        try:
            models[response] = SharedModel.from_groups(
                replace(spec, formula=formula, by=None), source, by
            )
        except DataError as error:
            errors[response] = error
            is_misspelt = not set(inspect_formula(formula)[0]) <= {*source.names, "pi"}
            if is_misspelt or len(errors) == len(formulas):
                raise
    index, notes = None, list[str]()
    if by:
        cells = source.size * len(source.columns)
        is_streamed = source.is_distributed or (not source.is_mutable and cells > MAX_BATCH_CELLS)
        index = GroupIndex(source, by, is_streamed)
        if not index.keys:
            raise DataError(f"by={quote_list(by)} is missing in every row. Choose another column.")
        if missing_count := source.size - int(index.sizes.sum()):
            notes.append(f"Dropped {format_count(missing_count, 'row')} with a missing by value.")

    count = 1 if index is None else len(index.keys)
    batches = {response: _make_batch([], count, NotImplemented) for response in errors}
    for response, batch in batches.items():
        batch.failures = dict.fromkeys(range(count), str(errors[response]))
        batch.first_error = errors[response]
    roles = {n: role for model in models.values() for n, role in model.unshifted_roles.items()}
    sources = None
    if index is not None:
        sources = GroupSources(next(iter(models.values())).unshifted_source, index, roles)
    for responses in _group_by_usable_rows(models):
        fitted = _fit_responses([models[r] for r in responses], index, sources)
        batches |= zip(responses, fitted, strict=True)
    ordered = {response: batches[response] for response in formulas}
    if not any(batch.sizes.any() for batch in ordered.values()):
        raise next(iter(ordered.values())).first_error or AssertionError
    notes += dict.fromkeys(n for model in models.values() for n in (*source.notes, *model.notes))
    keys = GroupKeys.from_index(source, index)
    return FitCollection(spec, keys, ordered, notes, source)


def _make_batch(terms: Sequence[str], count: int, build_fit: Callable[[int], Fit]) -> FitBatch:
    return FitBatch(terms, np.full((count, 3, len(terms)), np.nan), np.zeros(count), build_fit)


def _group_by_usable_rows(models: dict[Any, SharedModel]) -> list[list[Any]]:
    """Return the sets of responses that have the same rows, and so the same design matrix."""
    shared = list(models.values())
    if len(shared) < 2 or any(model.design.history for model in shared):
        return [[response] for response in models]
    names = list({name: None for model in shared for name in model.inputs.names})
    factory = partial(ReduceAccumulator, partial(_hash_missing_rows, shared), np.bitwise_xor)
    hashes = shared[0].inputs.source.fold(names, factory, ChunkingOptions())
    sets: dict[Any, list[Any]] = {}
    for (response, model), digest in zip(models.items(), hashes, strict=True):
        sets.setdefault((int(digest), model.design.names), []).append(response)
    return list(sets.values())


def _hash_missing_rows(models: Sequence[SharedModel], chunk: Chunk) -> list[np.uint64]:
    incomplete = {n for n, values in chunk.columns.items() if find_missing(values) is not None}
    hashes = []
    for inputs in (model.inputs for model in models):
        is_complete = incomplete.isdisjoint(inputs.names)
        mask = None if is_complete else inputs.find_missing_rows(chunk.columns)
        rows = np.empty(0) if mask is None else np.flatnonzero(mask) + chunk.start + 1
        hashes.append(np.bitwise_xor.reduce(mix_bits(rows.astype(np.uint64))))
    return hashes


def _fit_responses(
    models: Sequence[SharedModel],
    index: GroupIndex | None,
    sources: GroupSources | None,
) -> list[FitBatch]:
    """Fit responses that have the same rows. Each group is factorized once for all of them."""
    first, count = models[0], 1 if index is None else len(index.keys)
    keys = index.names if index is not None and index.codes is None else []
    encoder = DenseEncoder([m.inputs for m in models], [m.design for m in models], keys)
    kind, tables, verify = first.get_batched_covariance(), None, None
    # A group infers the frequency of its lags from its own times.
    if kind and not first.design.history and batched.should_batch(encoder, count * len(models)):
        tables = batched.fit_groups(encoder, index, kind)
        verify = partial(encoder.scan_chunks, CompositeAccumulator, is_verified=True)
    is_pending = np.ones((count, len(models)), bool) if tables is None else ~tables.is_accepted
    solver, batches = _SharedSolver(models, is_pending), []
    for k, model in enumerate(models):
        smoother = model.spec.smoother
        terms = model.design.names if smoother is None else [smoother.name]
        builder = _MemberBuilder(model, sources, verify, partial(solver.fit_response, k))
        batch = _make_batch(terms, count, builder)
        if tables is not None and kind is not None:
            batch.table, batch.sizes = tables.table[:, k], tables.sizes.copy()
            batch.covariances = [kind]
        batch.fit_each(np.flatnonzero(is_pending[:, k]).tolist())
        batches.append(batch)
    return batches


class _SharedSolver:
    """Solves all of a group's pending responses when the first of them is fitted.

    `is_pending` has shape (groups, responses).
    """

    def __init__(self, models: Sequence[SharedModel], is_pending: np.ndarray) -> None:
        spec, is_absorbed = models[0].spec, bool(models[0].design.formula.absorbed)
        is_ordinary = spec.smoother is None and spec.noise is None and not is_absorbed
        self._models, self._is_unsolved = models, is_pending & is_ordinary
        self._solutions: dict[tuple[int, int], Any] = {}

    def fit_response(self, response: int, group: int, spec: ModelSpec, frame: ModelFrame) -> Fit:
        with frame.layout.configure_execution():
            if self._is_unsolved[group, response]:
                self._solve_group(group, frame)
            if (solved := self._solutions.pop((group, response), None)) is not None:
                operator = LeastSquaresOperator(frame.design, frame.layout, frame, *solved)
                return make_fit(spec, operator)
        return fit_frame(spec, frame)

    def _solve_group(self, group: int, frame: ModelFrame) -> None:
        source, designs = frame.inputs.source, {}
        for response in np.flatnonzero(self._is_unsolved[group]).tolist():
            model = self._models[response]
            source.require_columns(model.roles)
            # A response's own source may have parsed dates that are text in this one.
            if all(source.columns[n].kind == kind for n, kind in model.design.kinds.items()):
                designs[group, response] = model.design
        self._is_unsolved[group] = False
        if len(designs) > 1:
            # After an error each response is fitted alone, so that only the invalid one fails.
            with suppress(*FIT_ERRORS):
                solutions = solve_responses(frame, list(designs.values()))
                self._solutions |= zip(designs, solutions, strict=True)


class _MemberBuilder:
    """Fits a group on request. `verify` raises if the data changed since the kernels read them."""

    def __init__(
        self,
        model: SharedModel,
        sources: GroupSources | None,
        verify: Callable[[], object] | None,
        fit_group: Callable[[int, ModelSpec, ModelFrame], Fit],
    ) -> None:
        self._fit_group = fit_group
        self._model, self._source, self._sources, self._verify = (
            model,
            model.inputs.source,
            sources,
            verify,
        )
        self._fits: dict[int, Fit] = {}

    def __call__(self, group: int) -> Fit:
        if (fit := self._fits.get(group)) is not None:
            return fit
        sources = self._sources
        if self._verify is not None and self._source.is_mutable:
            self._verify()
            # The first group's source copies the rows of all.
            self._verify = None
        source = self._source if sources is None else sources.get_source(group)
        fit = self._model.fit_subset(source, partial(self._fit_group, group))
        if sources is not None and sources.is_streamed:
            self._fits.clear()  # A fit holds its batch of rows.
        self._fits[group] = fit
        return fit
