"""The order of the design columns within a block, and block assembly."""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np

from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.dispatch import declare_workload, should_use_kernel
from hatmatrix.engine.threads import get_thread_count, limit_blas_threads
lazy from hatmatrix.engine.kernels.gather import gather_columns

# Below this many cells the encoded blocks are cached, and the solver's tolerances are strict.
MAX_CACHED_CELLS = 1 << 17
# Fewer indicator columns than this are cheaper dense than sparse.
_MIN_SPARSE_COLUMNS = 9
_BLOCK_CELLS = 1_000_000
# BLAS starts no threads for a product of fewer terms than this.
_BLAS_THREADING_THRESHOLD = 1 << 18
_ONE = np.ones(1)
# Freeing one large array raises malloc's mmap threshold. Otherwise each medium array is mapped
# anew, and the page faults double the time of a fit to 10,000 rows.
np.empty(1 << 21)


class IndicatorColumns(NamedTuple):
    """Columns of which each row has at most one that is not zero.

    Attributes
    ----------
    index : ndarray of shape (m,)
        That column, from 0 to ``width - 1``.
    values : ndarray of shape (m,)
        Its value: 0 at a reference level, NaN in a row with something missing.
    """

    index: np.ndarray  # type: ignore[assignment]
    values: np.ndarray


class ColumnGroup(NamedTuple):
    """One array of a design's output: a numeric column, or `IndicatorColumns`."""

    columns: Sequence[int]
    is_indicator: bool = False


class Layout:
    """The order of columns in a raw block: intercept, other dense, sparse.

    Parameters
    ----------
    groups : sequence of ColumnGroup
        The regressors. The intercept, if there is one, is column 0 and is not among them.
    epsilon : ndarray of shape (p + k,)
        The relative rounding error of each regressor and then of each response.
    rows : int
        The approximate row count.
    sparse : sequence of int, optional
        The groups to keep sparse. By default, the wide ones of large data.
    rounding : ndarray of shape (p + k,), optional
        As `epsilon`, but that of float64 for a narrower column whose values are exact.

    Attributes
    ----------
    order : ndarray of shape (p,)
        For each column of a raw block, its index in the design.
    """

    def __init__(
        self,
        groups: Sequence[ColumnGroup],
        intercept: bool,
        epsilon: np.ndarray,
        rows: int,
        sparse: Collection[int] | None = None,
        rounding: np.ndarray | None = None,
    ) -> None:
        self.intercept = intercept
        self.width = intercept + sum(len(group.columns) for group in groups)
        self.response_epsilon = epsilon[self.width :]
        self.response_count = len(self.response_epsilon)
        self.cell_count = rows * len(epsilon)
        self.is_small = self.cell_count < MAX_CACHED_CELLS
        self._is_below_blas_threshold = rows * len(epsilon) ** 2 < _BLAS_THREADING_THRESHOLD
        self._groups = groups
        if sparse is None:
            max_columns = max((len(group.columns) for group in groups), default=0)
            # With one sparse factor, each further one costs less.
            min_columns = (
                _MIN_SPARSE_COLUMNS
                if max_columns < _MIN_SPARSE_COLUMNS
                else _MIN_SPARSE_COLUMNS // 2
            )
            wide = (k for k, group in enumerate(groups) if len(group.columns) >= min_columns)
            sparse = tuple(wide) if should_use_kernel(self.cell_count) else ()
        self._numeric_groups: list[int] = []
        self._dense_indicator_groups: list[int] = []
        self.sparse: list[int] = []
        for k, group in enumerate(groups):
            if not group.is_indicator:
                self._numeric_groups.append(k)
            elif k not in sparse:
                self._dense_indicator_groups.append(k)
            else:
                self.sparse.append(k)
        order = [0] if intercept else []
        for k in self._numeric_groups + self._dense_indicator_groups + self.sparse:
            order.extend(groups[k].columns)
        self.order = np.array(order, np.intp)
        self.epsilon = epsilon[self.order]
        rounding = epsilon if rounding is None else rounding
        self.rounding, self.response_rounding = rounding[self.order], rounding[self.width :]
        self.sparse_width = sum(len(groups[k].columns) for k in self.sparse)
        self.dense_width = self.width - self.sparse_width

    def with_row_count(self, rows: int) -> Layout:
        """Return the same order of columns, for a job of another size."""
        layout = copy.copy(self)
        layout.cell_count = rows * (self.width + self.response_count)
        layout.is_small = layout.cell_count < MAX_CACHED_CELLS
        return layout

    def find_design_index(self, mask: np.ndarray) -> int:
        """Return the design index of the first True in a mask of raw columns, then responses."""
        first = int(mask.argmax())
        return int(self.order[first]) if first < self.width else first

    @contextmanager
    def configure_execution(self) -> Iterator[None]:
        """Declare the workload, and limit BLAS to one thread unless p × p work dominates."""
        limit = get_thread_count() if self.width > 1_000 else 1
        blas_limit = nullcontext() if self._is_below_blas_threshold else limit_blas_threads(limit)
        with blas_limit, declare_workload(self.cell_count):
            yield

    @property
    def block_rows(self) -> int:
        """The rows in a block: enough to amortize Python's overhead, few enough for the cache."""
        cells = self.response_count + self.dense_width + 2 * len(self.sparse) + 4
        return max(_BLOCK_CELLS // cells, 250)

    def assemble_block(
        self,
        size: int,
        arrays: Sequence[np.ndarray | IndicatorColumns],
        shift: np.ndarray | None = None,
        responses: Sequence[np.ndarray] = (),
    ) -> tuple[DesignBlock, np.ndarray, bool]:
        """Return the groups' arrays as a matrix, the stacked responses, and whether all is finite.

        `shift` is subtracted: it has an entry for each response, then for each dense column.
        """
        buffer = np.empty((len(responses) + self.dense_width, size))
        stacked, dense = buffer[: len(responses)], buffer[len(responses) :]
        shift = None if shift is None else shift[len(shift) - len(buffer) :]
        numeric: list = [*responses, _ONE] if self.intercept else [*responses]
        numeric += [arrays[k] for k in self._numeric_groups]
        row = len(numeric)
        total = self._copy_columns(numeric, None if shift is None else shift[:row], buffer[:row])
        for k in self._dense_indicator_groups:
            index, values = arrays[k]
            levels = np.arange(len(self._groups[k].columns), dtype=index.dtype)
            columns = slice(row, row + len(levels))
            np.multiply(index == levels[:, None], values, out=buffer[columns])
            if shift is not None:
                buffer[columns] -= shift[columns, None]
            total += values.sum()
            row = columns.stop
        if not self.sparse:
            return DesignBlock(dense), stacked, total - total == 0

        index = np.empty((len(self.sparse), size), np.int32)
        values = np.empty(index.shape)
        first = 0
        for slot, k in enumerate(self.sparse):
            np.add(arrays[k][0], first, out=index[slot])
            values[slot] = arrays[k][1]
            first += len(self._groups[k].columns)
        total += values.sum()
        return DesignBlock(dense, index, values, first), stacked, total - total == 0

    def _copy_columns(
        self, columns: list[np.ndarray], shift: np.ndarray | None, out: np.ndarray
    ) -> float:
        """Fill `out` and return its sum, which is not finite if an entry is not."""
        if should_use_kernel(self.cell_count):
            return gather_columns(columns, np.zeros(len(out)) if shift is None else shift, out)
        for row, column in enumerate(columns):
            out[row] = column
        if shift is not None:
            out -= shift[:, None]
        return float(out.sum())
