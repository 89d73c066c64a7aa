"""The coefficient tables of many regressions on one design, under a classical or HC covariance.

The kernels accept only well-conditioned fits. The caller sends the rest to the general solver.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from hatmatrix.data.columns import find_missing
from hatmatrix.data.groups import GroupIndex, read_columns
from hatmatrix.data.source import Chunk
from hatmatrix.engine.accumulators import CompositeAccumulator
from hatmatrix.engine.dispatch import declare_workload, should_use_kernel
from hatmatrix.engine.driver import parallel_map
from hatmatrix.engine.primitives.group_sort import rank_by_code
from hatmatrix.formula.dense_rows import DenseEncoder, DenseRows
from hatmatrix.formula.rounding import compute_rounding_errors
from hatmatrix.inference.covariance.hc import LEVERAGE_POWERS
from hatmatrix.inference.df.hc import HIGH_LEVERAGE, has_exact_df
from hatmatrix.linear.residual_pass import MIN_SHORTCUT_COLUMNS
lazy from hatmatrix.engine.kernels.batched_solver import solve_lanes
lazy from hatmatrix.engine.kernels.range_sums import add_range_products, add_range_residuals

MAX_WIDTH = 64
# Up to about 1,300 small fits, the general solver takes a second or two and needs no compilation.
CELLS_PER_FIT = 100
# The moments lose a factor of (1 - h)² in relative accuracy.
_MAX_LEVERAGE = 0.995
_MIN_RESIDUAL_FRACTION = 1e-8
# With more groups, those of one chunk are too short to vectorize, so all rows are sorted first.
_MAX_UNSORTED_GROUPS = 500
_MAX_STREAMED_CELLS, _MAX_TASK_CELLS = 1 << 23, 1 << 18


class BatchedTables(NamedTuple):
    """The first axis is the fit. `table` has shape (fits, k, 3, p): estimate, se and df."""

    table: np.ndarray
    sizes: np.ndarray
    is_accepted: np.ndarray  # (fits, k)


def should_batch(encoder: DenseEncoder, fit_count: int) -> bool:
    return encoder.width <= MAX_WIDTH and should_use_kernel(
        encoder.cell_count + CELLS_PER_FIT * fit_count
    )


def get_max_epsilon(encoder: DenseEncoder) -> float:
    source = encoder.inputs.source
    return max(float(compute_rounding_errors(d, source)[1].max()) for d in encoder.designs)


class _Products:
    """The row count, the centre and the Gram matrix of each fit."""

    def __init__(self, count: int, width: int) -> None:
        self.sizes, self.centres = np.zeros(count), np.zeros((count, width))
        self.grams = np.zeros((count, width, width))

    def add_ranges(self, rows: DenseRows, starts: np.ndarray, stops: np.ndarray) -> None:
        add_range_products(*rows, starts, stops, self.sizes, self.centres, self.grams)

    def merge(self, other: Self) -> None:
        self.centres[self.sizes == 0] = other.centres[self.sizes == 0]
        shift = (other.centres - self.centres) * (other.sizes != 0)[:, None]
        sums = other.grams[:, :, 0] + other.grams[:, :1, 0] / 2 * shift
        correction = shift[:, :, None] * sums[:, None]
        self.grams += other.grams + np.tril(correction + correction.mT)
        self.sizes += other.sizes


class _ResidualSums:
    def __init__(self, settings: Sequence[Any], response_count: int) -> None:
        self._settings = _, directions, _, is_exact = settings
        count, _, width = directions.shape
        moment_count = width * (width + 1) // 2 * bool(is_exact.any())
        self.sums = np.zeros((count, 2 + response_count + moment_count, width))
        self.rss, self.max_leverage = np.zeros((count, response_count)), np.zeros(count)

    def add_ranges(self, rows: DenseRows, starts: np.ndarray, stops: np.ndarray) -> None:
        results = self.sums, self.rss, self.max_leverage
        add_range_residuals(*rows, starts, stops, *self._settings, *results)

    def merge(self, other: Self) -> None:
        self.sums += other.sums
        self.rss += other.rss
        self.max_leverage = np.maximum(self.max_leverage, other.max_leverage)


class _GroupAccumulator:
    """Sorts each chunk by group, and adds the rows of `groups` to the result of `make_sums`."""

    def __init__(
        self, encoder: DenseEncoder, index: GroupIndex | None, groups: range, make_sums: Any
    ) -> None:
        self._encoder, self._index, self._groups, self._sums = encoder, index, groups, make_sums()

    def update(self, chunk: Chunk) -> None:
        codes = None if self._index is None else self._index.encode_chunk(chunk)
        if codes is not None and self._groups != range(len(self._index.keys)):  # type: ignore[union-attr]
            codes = np.where(codes < self._groups.stop, codes - self._groups.start, -1)
        rows, bounds = _sort_rows(self._encoder, chunk, codes, len(self._groups))
        self._sums.add_ranges(rows, bounds[:-1], bounds[1:])

    def merge(self, other: Self) -> None:
        self._sums.merge(other._sums)

    def finish(self) -> Any:
        return self._sums


@np.errstate(all="ignore")
def _sort_rows(
    encoder: DenseEncoder, chunk: Chunk, codes: np.ndarray | None, count: int
) -> tuple[DenseRows, np.ndarray]:
    """Return the usable rows sorted by group, and the bounds of the groups."""
    columns = encoder.evaluate_columns(chunk)[0]
    auxiliary = (chunk.columns[name] for name in encoder.inputs.auxiliary_columns)

    def arrange_rows(codes: np.ndarray | None) -> tuple[DenseRows, bool, np.ndarray]:
        with declare_workload(encoder.cell_count):
            ranks, bounds = (None, [0, chunk.size]) if codes is None else rank_by_code(codes, count)
            return *encoder.arrange_rows(columns, ranks), np.asarray(bounds)

    rows, is_complete, bounds = arrange_rows(codes)
    if not is_complete or any(find_missing(values) is not None for values in auxiliary):
        usable = encoder.inputs.find_usable_rows(chunk)
        rows, _, bounds = arrange_rows(np.where(usable, 0 if codes is None else codes, -1))
    return rows, bounds


def fit_groups(encoder: DenseEncoder, index: GroupIndex | None, kind: str) -> BatchedTables:
    """Fit each group, or all rows if `index` is None. `kind` is the label of the covariance."""
    count = 1 if index is None else len(index.keys)
    if index is not None and index.codes is not None and count > _MAX_UNSORTED_GROUPS:
        source = encoder.inputs.source
        encoder.scan_chunks(CompositeAccumulator, is_verified=True)
        chunk = Chunk(0, source.size, read_columns(source, encoder.names))
        rows, bounds = _sort_rows(encoder, chunk, index.codes, count)
        return fit_ranges(encoder, rows, bounds[:-1], bounds[1:], kind)

    def scan_groups(groups: range, make_sums: Any) -> Any:
        factory = partial(_GroupAccumulator, encoder, index, groups, make_sums)
        return encoder.scan_chunks(factory, is_verified=make_sums.func is _Products)

    fit_batch = partial(_fit_batch, encoder, kind, get_max_epsilon(encoder))
    batches = _split_fits(encoder, count, _MAX_STREAMED_CELLS)
    return _concatenate([fit_batch(len(each), partial(scan_groups, each)) for each in batches])


def fit_ranges(
    encoder: DenseEncoder, rows: DenseRows, starts: np.ndarray, stops: np.ndarray, kind: str
) -> BatchedTables:
    """Fit each range of `rows`. They may overlap."""
    epsilon = get_max_epsilon(encoder)

    def fit_batch(fits: range) -> BatchedTables:
        def scan_ranges(make_sums: Any) -> Any:
            sums = make_sums()
            sums.add_ranges(rows, starts[fits.start : fits.stop], stops[fits.start : fits.stop])
            return sums

        return _fit_batch(encoder, kind, epsilon, len(fits), scan_ranges)

    batches = _split_fits(encoder, len(starts), _MAX_TASK_CELLS)
    return _concatenate(parallel_map(fit_batch, batches, "Fitting"))


def _split_fits(encoder: DenseEncoder, count: int, max_cells: int) -> list[range]:
    cells_per_fit = encoder.width**3 // 2 + 3 * (encoder.width + encoder.response_count) ** 2
    step = max(max_cells // cells_per_fit, 16)
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def _concatenate(parts: Sequence[BatchedTables]) -> BatchedTables:
    return BatchedTables(*map(np.concatenate, zip(*parts, strict=True)))


@np.errstate(all="ignore")
def _fit_batch(
    encoder: DenseEncoder, kind: str, epsilon: float, count: int, scan: Callable[[Any], Any]
) -> BatchedTables:
    """`scan` adds all rows to the sums that its argument creates, and returns them."""
    p, k, power = encoder.width, encoder.response_count, LEVERAGE_POWERS.get(kind, 0)
    products = scan(partial(_Products, count, p + k))
    sizes, centres, grams = products.sizes, products.centres, products.grams
    whitener, solution = np.zeros((p, p, count)), np.empty((k, p, count))
    is_constant, margin = np.empty((p, count)), np.empty(count)
    by_lane = np.array(np.moveaxis(grams, 0, -1), order="C"), np.array(centres.T, order="C")
    solve_lanes(*by_lane, encoder.intercept, epsilon, whitener, solution, is_constant, margin)

    # Row j of `factor` is raw coefficient j as a combination of the orthonormal ones.
    factor, estimates = whitener.swapaxes(0, 1).copy(), solution.copy()
    if encoder.intercept:
        factor[0] -= np.einsum("ji,jai->ai", by_lane[1][:p] * (1 - is_constant), factor)
        estimates[:, 0] += by_lane[1][p:] - np.einsum("ji,kji->ki", by_lane[1][:p], solution)
    unscaled_se = np.sqrt(np.einsum("jai,jai->ji", factor, factor))
    influence = np.einsum("jai,abi->jbi", factor / unscaled_se[:, None], whitener)
    directions = np.moveaxis(np.concatenate([whitener, influence, solution]), -1, 0).copy()
    rank = p - is_constant.sum(axis=0)
    is_exact = has_exact_df(sizes, rank) & (power > 0)
    residuals = scan(partial(_ResidualSums, (centres, directions, power, is_exact), k))

    sums, rss, residual_df = residuals.sums, residuals.rss, (sizes - rank)[:, None]
    variance, df = sums[:, 2 : 2 + k], residual_df
    is_accepted = (margin < 1) & (sizes > rank) & (rank > 0)
    if kind == "classical":
        variance = (rss / residual_df)[..., None]
    else:
        is_accepted &= residuals.max_leverage < _MAX_LEVERAGE
    if kind == "HC1":
        variance = variance * (sizes[:, None] / residual_df)[..., None]
    if power:
        moments = sums[:, 2 + k :]
        multiplicity = (2 - np.eye(p))[np.tril_indices(p)][: moments.shape[1]]
        df = np.minimum(sums[:, 1] ** 2 / (sums[:, 0] + multiplicity @ moments**2), residual_df)
        # The general solver refines the bound for these designs.
        indicator_count = sum(len(g.columns) for g in encoder.design.groups if g.is_indicator)
        is_bounded = residuals.max_leverage < HIGH_LEVERAGE - 1e-9
        is_accepted &= is_exact | (is_bounded & (indicator_count <= MIN_SHORTCUT_COLUMNS))

    # A nearly exact fit needs the general solver's refinement and its test for an exact one.
    squares = np.einsum("ijj->ij", grams)
    raw_squares = 2 * (squares + grams[:, :1, 0] * centres**2)
    term_squares = raw_squares[:, p:] + np.einsum("kji,ij->ik", solution**2, raw_squares[:, :p])
    min_rss = _MIN_RESIDUAL_FRACTION * squares[:, p:] + (40 * p * epsilon) ** 2 * term_squares
    is_accepted = is_accepted[:, None] & (rss > np.maximum(min_rss, 1e-200)) & (rss < 1e200)

    table = np.empty((count, k, 3, p))
    table[:, :, 0], table[:, :, 2] = np.moveaxis(estimates, -1, 0), df[:, None]
    table[:, :, 1] = np.sqrt(variance) * unscaled_se.T[:, None]
    table += np.where(is_constant.T, np.nan, 0.0)[:, None, None]
    return BatchedTables(table, sizes, is_accepted)
