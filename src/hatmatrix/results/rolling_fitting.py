"""Fit least squares to the window that ends at each period."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from hatmatrix.data.columns import Values
from hatmatrix.data.groups import GroupIndex
from hatmatrix.data.history import to_time_values
from hatmatrix.data.in_memory import InMemorySource, gather_columns
from hatmatrix.data.partitioned import without_values
from hatmatrix.data.source import Chunk, Source, split_range
from hatmatrix.data.subset import RowSelection, SubsetSource
from hatmatrix.data.windows import Duration, find_windows
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.driver import parallel_map
from hatmatrix.engine.progress import Progress
from hatmatrix.errors import OptionError, quote
from hatmatrix.formula.dense_rows import DenseEncoder, DenseRows
from hatmatrix.inference import batched
from hatmatrix.linear.least_squares import LeastSquaresOperator, fit_least_squares, to_dense_frame
from hatmatrix.results.fit import Fit
from hatmatrix.results.fit_batch import FIT_ERRORS, FitBatch
from hatmatrix.results.fitting import fit_frame
from hatmatrix.results.shared_model import SharedModel
lazy from hatmatrix.engine.kernels.rolling import solve_windows

_TASK_COUNT, _MIN_TASK_WINDOWS = 8, 20_000


class WindowFits:
    """The coefficients of every window, computed on construction, and what derives from them.

    Attributes
    ----------
    starts, stops : ndarray of shape (windows,)
        Each window's range of the sorted usable rows. It is empty if the window is not fitted.
    coefficients : ndarray of shape (p, windows)
    """

    def __init__(
        self,
        model: SharedModel,
        index: GroupIndex | None,
        time: str,
        window: int | Duration | None,
        min_rows: int | None,
    ) -> None:
        self.model, source = model, model.inputs.source
        self._encoder = encoder = DenseEncoder([model.inputs], [model.design])
        self.time_column = without_values(source.columns[time])
        if isinstance(window, Duration) and self.time_column.kind != "date":
            raise OptionError(
                f"window is a duration, but time={quote(time)} does not hold dates. Pass a number "
                "of periods, or convert the column."
            )
        # A copy, since the caller may edit the data before standard errors are requested.
        self._chunk = chunk = Chunk(0, source.size, gather_columns(source, encoder.names))
        times: Any = chunk.columns[time]
        if not (type(times) is np.ndarray and times.ndim == 1 and times.dtype.kind in "iu"):
            times = to_time_values(times, time)
        zone = self.time_column.metadata.time_zone
        self.windows = windows = find_windows(times, getattr(index, "codes", None), window, zone)
        if not len(windows.stops):
            raise model.inputs.make_no_rows_error()
        self._order, self.starts, self.stops = windows.order, windows.starts, windows.stops
        if (usable := encoder.find_usable_rows(chunk)) is not None:
            usable = usable if self._order is None else usable[self._order]
            self._order = np.flatnonzero(usable) if self._order is None else self._order[usable]
            if not len(self._order):
                raise model.inputs.make_no_rows_error()
            ranks = np.append(0, usable.cumsum())
            self.starts, self.stops = ranks[self.starts], ranks[self.stops]
        is_fitted = self.stops - self.starts >= (min_rows or encoder.width + 1)
        if min_rows is None:
            is_fitted &= windows.is_full
        self.is_fitted, self.starts = is_fitted, np.where(is_fitted, self.starts, self.stops)
        self._rows = self._arrange_rows(encoder.evaluate_columns(chunk)[0], self._order)
        self._is_batched = batched.should_batch(encoder, int(np.count_nonzero(is_fitted)))
        self.failures: dict[int, str] = {}
        self._aliased: dict[int, LeastSquaresOperator] = {}
        self._solve_windows()

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the columns that were copied, in place of their source."""
        model = self.model
        source = InMemorySource.from_values(self._chunk.columns, model.inputs.source.columns)
        model = replace(model, inputs=replace(model.inputs, source=source))
        state = {n: v for n, v in vars(self).items() if n not in ("batch", "_selection")}
        return state | {"model": model, "_encoder": DenseEncoder([model.inputs], [model.design])}

    def _arrange_rows(self, columns: list[Any], order: np.ndarray | None) -> DenseRows:
        """Return the rows in `order`. Entries after them are undefined."""
        ranks = None
        if order is not None:
            ranks = np.full(self._chunk.size, len(order))
            ranks[order] = np.arange(len(order))
        return self._encoder.arrange_rows(columns, ranks)[0]

    def _solve_windows(self) -> None:
        count, encoder = len(self.stops), self._encoder
        self.coefficients = np.empty((encoder.width, count))
        self._last_fitted, is_accepted = np.empty(count), np.zeros(count, bool)
        if self._is_batched:
            inputs = self._rows.values, self._rows.weights, self.starts, self.stops
            outputs = self.coefficients, self._last_fitted, is_accepted
            epsilon = batched.get_max_epsilon(encoder)
            tasks = split_range(count, min(count // _MIN_TASK_WINDOWS + 1, _TASK_COUNT))
            parallel_map(lambda task: solve_windows(*inputs, *task, epsilon, *outputs), tasks)
        unsolved = np.flatnonzero(~(is_accepted & self.is_fitted))
        self.coefficients[:, unsolved] = self._last_fitted[unsolved] = np.nan
        pending = unsolved[self.is_fitted[unsolved]].tolist()
        with Progress(len(pending), "Fitting") as progress:
            for done, window in enumerate(pending):
                progress.show(done)
                try:
                    self._solve_window(window)
                except FIT_ERRORS as error:
                    self.failures[window] = str(error)

    def _solve_window(self, window: int) -> None:
        frame = self._make_frame(window)
        with frame.layout.configure_execution():
            operator = fit_least_squares(frame)
        self.coefficients[:, window] = operator.get_coefficients()
        last = self._to_raw_block(operator, self._rows.values[:-1, [self.stops[window] - 1]])
        self._last_fitted[window] = operator.predict(operator.solution.basis.apply(last))[0]
        if operator.solution.rank < self._encoder.width:
            self._aliased[window] = LeastSquaresOperator(
                operator.design, operator.layout, None, operator.solution, operator.totals
            )

    def _to_raw_block(self, operator: LeastSquaresOperator, regressors: np.ndarray) -> DesignBlock:
        ones = np.ones((int(self._encoder.intercept), regressors.shape[1]))
        return DesignBlock(np.concatenate([ones, regressors])[operator.layout.order])

    @cached_property
    def _selection(self) -> RowSelection:
        source: Source = self.model.inputs.source
        order = np.arange(source.size) if self._order is None else self._order
        columns: Mapping[str, Values] = self._chunk.columns
        return RowSelection(source, order, {n: v.take(order, 0) for n, v in columns.items()})

    def _make_frame(self, window: int) -> Any:
        subset = SubsetSource(self._selection, int(self.starts[window]), int(self.stops[window]))
        return to_dense_frame(self.model.make_frame(subset, self.model.design))

    def build_fit(self, window: int) -> Fit:
        return fit_frame(self.model.spec, self._make_frame(window))

    @cached_property
    def batch(self) -> FitBatch:
        """The standard errors and df, which cost a pass over each window."""
        count, terms = len(self.stops), self.model.design.names
        table = np.full((count, 3, len(terms)), np.nan)
        batch = FitBatch(terms, table, np.zeros(count), self.build_fit)
        is_pending = self.is_fitted.copy()
        is_pending[list(self.failures)] = False
        if self._is_batched and (kind := self.model.get_batched_covariance()):
            tables = batched.fit_ranges(self._encoder, self._rows, self.starts, self.stops, kind)
            is_accepted = tables.is_accepted[:, 0] & is_pending
            table[is_accepted], batch.covariances = tables.table[is_accepted, 0], [kind]
            batch.sizes, is_pending = tables.sizes * is_accepted, is_pending & ~is_accepted
        batch.fit_each(np.flatnonzero(is_pending).tolist())
        if batch.first_error is not None and not batch.sizes.any():
            raise batch.first_error
        batch.covariances = batch.covariances or ["none"]
        table[:, 0] = self.coefficients.T
        return batch

    @np.errstate(all="ignore")
    def predict_next_period(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each input row's window or -1, its prediction by the one before, and its error."""
        windows, encoder, size = self.windows, self._encoder, self._chunk.size
        columns, offset = encoder.evaluate_columns(self._chunk)
        values = self._arrange_rows(columns, windows.order).values[:, : windows.stops[-1]]
        own = np.arange(len(windows.stops)).repeat(np.diff(windows.stops, prepend=0))
        previous = np.maximum(own - 1, 0)
        last_rows = np.maximum(self.stops[previous] - 1, 0)
        predictions = self._last_fitted[previous]
        is_estimable = (own > 0) & (windows.groups[previous] == windows.groups[own])
        is_constant = np.ones(len(own), bool)
        slopes = self.coefficients[encoder.intercept :]
        # Differences from the window's last row keep their digits under a large offset.
        for new, training, slope in zip(values, self._rows.values, slopes, strict=False):
            change, slope = new - training[last_rows], slope[previous]
            is_constant &= ~np.isnan(slope) | (change == 0)
            predictions += change * np.nan_to_num(slope)
        for window, operator in self._aliased.items():
            rows = slice(*previous.searchsorted([window, window + 1]))
            raw = self._to_raw_block(operator, values[:-1, rows])
            is_constant[rows] = operator.is_estimable(raw)
        predictions[~(is_estimable & is_constant & np.isfinite(predictions))] = np.nan
        order = slice(None) if windows.order is None else windows.order
        row_windows, (fitted, errors) = np.full(size, -1), np.full((2, size), np.nan)
        row_windows[order], fitted[order], errors[order] = (
            own,
            predictions,
            values[-1] - predictions,
        )
        return row_windows, fitted if offset is None else fitted + offset, errors
