"""Each prediction as a weighted sum of the observed responses."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from hatmatrix.data.categorical import Categorical, concatenate_categoricals
from hatmatrix.data.columns import Values
from hatmatrix.data.integers import concatenate_numbers, get_exact_values
from hatmatrix.data.output_frames import make_table
from hatmatrix.data.source import Chunk, ChunkingOptions
from hatmatrix.data.times import to_wall_clock
from hatmatrix.engine.accumulators import ListAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import iter_batch_indices
from hatmatrix.errors import LimitError, validate_integer
from hatmatrix.formula.inputs import take_rows
from hatmatrix.model.operator import BlockFunction, Operator
from hatmatrix.prediction.coercion import get_input_roles
from hatmatrix.prediction.new_rows import NewRows, open_new_source
from hatmatrix.prediction.predictor import Predictor
lazy from hatmatrix.prediction.forecast.weights import ForecastWeights

MAX_WEIGHTS = 250_000_000
MAX_OUTPUT_ROWS = 20_000_000
_MAX_WEIGHTS_SEARCHED = 5e11
_MAX_BATCHES_PER_PASS = 64

type WeightFactory = Callable[[np.ndarray, Any], BlockFunction]
"""Maps the indices and the matrix of a batch of new rows to their weight function."""
type Queries = Sequence[tuple[np.ndarray, BlockFunction]]
"""Batches of new rows: their indices, and their weight function."""


def _split_queries(operator: Operator, new: NewRows) -> list[tuple[np.ndarray, Any]]:
    results = new.map_blocks(lambda block: (block.rows, block.matrix))
    block_rows = min(operator.layout.block_rows, operator.training.source.size)
    return [
        (rows[batch], matrix.take(batch))
        for rows, matrix in results
        for batch in iter_batch_indices(len(rows), block_rows, 1 << 21)
    ]


def open_queries(predictor: Predictor, new: Any) -> tuple[NewRows, WeightFactory]:
    """Return the new rows, and what makes the weight function of a batch of them."""
    operator, forecaster = predictor.operator, predictor.forecaster
    if forecaster and forecaster.time in (new := open_new_source(operator.design, new)).names:
        weights = ForecastWeights(forecaster, new)
        return NewRows(operator, weights.source), weights.make_weight_function
    return NewRows(operator, new), lambda _, matrix: operator.make_weight_function(matrix)


def compute_prediction_weights(predictor: Predictor, new: Any, row_count: int) -> np.ndarray:
    """Return shape (new rows, `row_count`), with NaN for a row that cannot be predicted."""
    operator, (rows, make_weight_function) = predictor.operator, open_queries(predictor, new)
    if rows.source.size * row_count > MAX_WEIGHTS:
        raise LimitError(
            f"the weights of {rows.source.size:,} new rows on {row_count:,} observations would "
            f"take {rows.source.size * row_count * 8e-9:,.1f} GB, and the limit is "
            f"{MAX_WEIGHTS * 8e-9:g} GB. Use explain(), which streams and keeps the largest, or "
            "pass fewer new rows."
        )
    weights, is_unusable = np.empty((rows.source.size, row_count)), np.ones(rows.source.size, bool)
    source = operator.training.source
    # If no row was dropped, each block writes its own columns, which halves the memory.
    is_contiguous = row_count == source.size and not source.is_distributed
    for indices, matrix in _split_queries(operator, rows):
        is_unusable[indices] = False
        weight_function = make_weight_function(indices, matrix)
        if is_contiguous:
            operator.scan_blocks(
                partial(ListAccumulator, partial(_write_weights, weights, indices, weight_function))
            )
        else:
            first = 0
            for part in operator.scan_blocks(partial(ListAccumulator, weight_function)):
                weights[indices, first : first + part.shape[1]] = part
                first += part.shape[1]
    weights[is_unusable] = np.nan
    return weights


def _write_weights(
    weights: np.ndarray, indices: np.ndarray, weight_function: BlockFunction, block: Block
) -> None:
    first = block.positions[0]
    weights[indices, first : first + block.size] = weight_function(block)


class _Entries(NamedTuple):
    query: np.ndarray
    row: np.ndarray
    weight: np.ndarray
    response: np.ndarray


_NO_ENTRIES = _Entries(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0), np.empty(0))


def _concatenate_entries(parts: Sequence[_Entries]) -> _Entries:
    return _Entries(*map(np.concatenate, zip(_NO_ENTRIES, *parts, strict=True)))


class _TopWeightsAccumulator:
    """Accumulates the `top` largest absolute weights of each query. Ties go to earlier rows."""

    def __init__(self, queries: Queries, top: int) -> None:
        self._queries, self._top = queries, top
        self._entries = [_NO_ENTRIES] * len(queries)
        self._thresholds = [np.zeros(len(indices)) for indices, _ in queries]

    def update(self, block: Block) -> None:
        for k, (_, weight_function) in enumerate(self._queries):
            weights = weight_function(block)
            magnitudes = np.abs(weights)
            thresholds = self._thresholds[k]
            if block.size > 8 * self._top and not thresholds.all():
                # At least `top` weights reach the minimum of the maxima of `top` segments.
                starts = np.linspace(0, block.size, self._top, endpoint=False).astype(np.intp)
                lower_bound = np.maximum.reduceat(magnitudes, starts, axis=1).min(axis=1)
                thresholds = np.maximum(thresholds, np.nextafter(lower_bound, 0))
            is_candidate = magnitudes > thresholds[:, None]
            if block.size > self._top and np.count_nonzero(is_candidate) > 20 * self._top * len(
                magnitudes
            ):
                is_candidate &= (
                    magnitudes >= np.partition(magnitudes, -self._top, axis=1)[:, -self._top, None]
                )
            query, offsets = np.divmod(np.flatnonzero(is_candidate), block.size)
            if len(offsets):
                self._add_entries(
                    k,
                    _Entries(
                        query,
                        block.row_indices[offsets],
                        weights[query, offsets],
                        block.response[offsets],
                    ),
                )

    def merge(self, other: Self) -> None:
        for k, entries in enumerate(other._entries):
            self._add_entries(k, entries)

    def finish(self) -> _Entries:
        pairs = zip(self._queries, self._entries, strict=True)
        return _concatenate_entries(
            [entries._replace(query=rows[entries.query]) for (rows, _), entries in pairs]
        )

    def _add_entries(self, k: int, additional: _Entries) -> None:
        entries = _concatenate_entries([self._entries[k], additional])
        order = np.lexsort((entries.row, -np.abs(entries.weight), entries.query))
        query = entries.query[order]
        rank = np.arange(len(order)) - query.searchsorted(query)
        self._entries[k] = _Entries(*(column[order[rank < self._top]] for column in entries))
        last = order[rank == self._top - 1]
        self._thresholds[k][entries.query[last]] = np.abs(entries.weight[last])


def explain(predictor: Predictor, new: Any, top: Any, row_count: int) -> Any:
    """Return the frame of `Fit.explain`, in passes whose memory does not grow with the rows."""
    top = min(validate_integer("top", top, 1, 2**63 - 1), row_count)
    operator, (rows, make_weight_function) = predictor.operator, open_queries(predictor, new)
    if rows.source.size * top > MAX_OUTPUT_ROWS:
        raise LimitError(
            f"explaining {rows.source.size:,} rows with top={top:,} exceeds the limit "
            f"of {MAX_OUTPUT_ROWS:,} output rows. Pass fewer new rows, or lower top."
        )
    if rows.source.size * row_count > _MAX_WEIGHTS_SEARCHED:
        raise LimitError(
            f"explaining {rows.source.size:,} rows searches {row_count:,} weights for each, above "
            f"the limit of {_MAX_WEIGHTS_SEARCHED:.0e} in total. Pass fewer new rows."
        )
    queries = _split_queries(operator, rows)
    functions = ((indices, make_weight_function(indices, matrix)) for indices, matrix in queries)
    columns, index = find_top_weights(operator, functions, top), rows.source.pandas_index
    return make_table(
        columns, index is not None, None if index is None else index[columns["query"]]
    )


def find_top_weights(
    operator: Operator, queries: Iterable[tuple[np.ndarray, BlockFunction]], top: int
) -> dict[str, Any]:
    """Return the columns of `explain` for batches of queries."""
    roles, results = get_input_roles(operator.design), []
    for functions in itertools.batched(queries, _MAX_BATCHES_PER_PASS, strict=False):
        # Requesting the inputs verifies that they are unchanged, for `_read_regressors`.
        results.append(operator.scan_blocks(partial(_TopWeightsAccumulator, functions, top), roles))
    entries = _concatenate_entries(results)
    columns: dict[str, Any] = {
        **entries._asdict(),
        "contribution": entries.weight * entries.response,
    }
    for name, values in _read_regressors(operator, entries.row).items():
        while name in columns:
            name += " (regressor)"
        columns[name] = values
    return columns


def _read_regressors(operator: Operator, rows: np.ndarray) -> dict[str, Any]:
    """Return the input columns of these training rows, in their original types."""
    design, (requested, inverse) = operator.design, np.unique(rows, return_inverse=True)
    source = operator.training.source
    results = source.fold(
        design.inputs, partial(ListAccumulator, partial(_select_rows, requested)), ChunkingOptions()
    )
    columns: dict[str, Any] = {}
    for name in design.inputs:
        parts: list[Any] = [part[name] for part in results]
        if isinstance(parts[0], Categorical):
            columns[name] = concatenate_categoricals(parts).take(inverse)
            continue
        values = concatenate_numbers(parts)[inverse]
        if (exact := get_exact_values(values)).dtype.kind != "f":
            values = np.array(exact.tolist()) if exact.dtype == object else exact
        if design.kinds[name] == "date":
            values = to_wall_clock(values, source.columns[name].metadata.time_zone)
            timestamps = np.round(values * 86_400e3).astype("datetime64[ms]")
            values = timestamps if (values % 1).any() else timestamps.astype("datetime64[D]")
        if values.ndim == 2:
            columns |= {f"{name}[{k}]": column.copy() for k, column in enumerate(values.T)}
        else:
            columns[name] = values
    return columns


def _select_rows(requested: np.ndarray, chunk: Chunk) -> Mapping[str, Values] | None:
    first, last = requested.searchsorted([chunk.start, chunk.start + chunk.size])
    # The first chunk is always returned, so that an empty result has column types.
    if first == last and chunk.start:
        return None
    return take_rows(chunk.columns, requested[first:last] - chunk.start)
