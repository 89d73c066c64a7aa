"""The result of `fit_rolling`."""

from dataclasses import replace
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

from hatmatrix.data.categorical import Categorical
from hatmatrix.data.groups import GroupIndex
from hatmatrix.data.output_frames import make_table
from hatmatrix.data.windows import parse_window
from hatmatrix.display.panels import CurvePanel, IntervalEstimate
from hatmatrix.display.summary import Summary, truncate_middle
from hatmatrix.errors import (
    DataError,
    FormulaError,
    OptionError,
    UnknownNameError,
    format_count,
    quote,
    quote_list,
    require_column_name,
    suggest_name,
    validate_integer,
    validate_keywords,
    validate_level,
    warn,
)
from hatmatrix.formula.responses import has_several_responses
from hatmatrix.model.spec import ModelSpec
from hatmatrix.results.fitting import normalize_spec
from hatmatrix.results.group_keys import GroupKeys, join_columns, make_date_column
from hatmatrix.results.rolling_fitting import WindowFits
from hatmatrix.results.shared_model import SharedModel, open_grouped_source, parse_by
lazy from hatmatrix.display.plots import plot_panels
lazy from hatmatrix.results.collection_summary import describe_failures, format_distributions

_MAX_PANELS, _MAX_PLOTTED_WINDOWS = 12, 5_000


class RollingFit:
    """Least squares on the window that ends at each period. Print it for a summary."""

    def __init__(self, spec: ModelSpec, data: Any, window: Any, min_rows: int | None) -> None:
        self.formula, self.window, self.by = spec.formula, window, parse_by(spec.by)
        self.time, parsed_window = require_column_name("time", spec.time), parse_window(window)
        if self.time in self.by:
            raise OptionError(f"time and by are both {quote(self.time)}. Name different columns.")
        if min_rows is not None:
            min_rows = validate_integer("min_rows", min_rows, 1)
        if has_several_responses(spec.formula):
            raise FormulaError("fit_rolling takes one response. Call it for each one in cbind().")
        spec = normalize_spec(replace(spec, by=None, cov="HC3" if spec.cov is None else spec.cov))
        source = open_grouped_source(spec.formula, data, self.by)
        model = SharedModel.from_source(spec, source, self.by)
        index = GroupIndex(source, self.by) if self.by else None
        if model.design.formula.absorbed:
            raise FormulaError(
                "fit_rolling does not absorb effects after '|'. Write them as factors, as in "
                "'y ~ x + C(firm)'."
            )
        with np.errstate(all="ignore"):
            self._fits = WindowFits(model, index, self.time, parsed_window, min_rows)
        self.terms = model.design.names
        """The names of the coefficients."""
        self._groups, self._pandas_index = GroupKeys.from_index(source, index), source.pandas_index
        self._uses_pandas, self._notes = (
            source.pandas_index is not None,
            (*source.notes, *model.notes),
        )
        if not self._fits.is_fitted.any():
            warn(
                f"no window is fitted: none is complete with {min_rows or len(self.terms) + 1:,} "
                "or more usable rows. Change window or min_rows."
            )

    @property
    def failures(self) -> dict[Any, str]:
        """The reason for each window that could not be fitted, by its `by` values and time."""
        failures = self._fits.failures
        table = make_table(self._make_keys(np.array(list(failures), int), False), False)
        keys = (key if self.by else key[0] for key in table.iter_rows())
        return dict(zip(keys, failures.values(), strict=True))

    def get_coefficients(self) -> Any:
        """Return the time, `by` and a column for each term, with a row for each period.

        A coefficient is null if its window is not fitted, or if it is aliased there.
        """
        # A pandas frame can be edited in place, and a Polars frame cannot.
        values = np.array(self._fits.coefficients, copy=self._uses_pandas)
        columns = dict(zip(self.terms, values, strict=True))
        return self._make_table(slice(None), columns, suffix="_coefficient")

    @validate_keywords
    def to_frame(self, level: float = 0.95) -> Any:
        """Return the coefficient table of each fitted window, after the time, `by` and its `n`.

        The first call computes the standard errors, in time proportional to the window.
        """
        validate_level(level)
        fits = self._fits
        windows, width = np.flatnonzero(fits.is_fitted), len(self.terms)
        numbers = fits.batch.compute_columns(windows, level)
        if fits.batch.failures:
            count, reason = len(fits.batch.failures), next(iter(fits.batch.failures.values()))
            warn(f"no standard errors for {format_count(count, 'window')}. In the first, {reason}")
        terms = Categorical(np.tile(np.arange(width), len(windows)), self.terms)
        sizes = (fits.stops - fits.starts)[windows].repeat(width)
        return self._make_table(windows.repeat(width), {"n": sizes, "term": terms, **numbers})

    def get_predictions(self) -> Any:
        """Return one-step-ahead predictions, with a row for each row of the data, in order.

        Each row is predicted by the window that ends at the previous period of its group. The
        columns are the time, `by`, `prediction` and `residual`.
        """
        windows, predictions, residuals = self._fits.predict_next_period()
        columns = {"prediction": predictions, "residual": residuals}
        return self._make_table(windows, columns, self._pandas_index)

    @validate_keywords
    def plot(self, group: Any = None, *, level: float = 0.95) -> Figure:
        """Draw each coefficient over time with its band. With `by`, `group` is a key.

        Without `group`, the first groups are drawn, up to 12 panels.
        """
        validate_level(level)
        fits, groups = self._fits, self._groups
        selected: Any = range(min(max(_MAX_PANELS // len(self.terms), 1), len(groups)))
        if group is not None:
            key = group if isinstance(group, tuple) else (group,)
            selected = [groups.find_group(key) if len(key) == len(self.by) else None]
            if selected == [None]:
                names = (", ".join(map(str, key)) for key in groups.tuples if key)
                raise UnknownNameError(
                    f"there is no group {quote(group)}. {suggest_name(group, names)}"
                )
        panels = []
        for index in selected:
            windows = np.flatnonzero(fits.is_fitted & (fits.windows.groups == index))
            windows = windows[:: len(windows) // _MAX_PLOTTED_WINDOWS + 1]
            columns = fits.batch.compute_columns(windows, level)
            curves = [
                columns[n].reshape(-1, len(self.terms)) for n in ("estimate", "lower", "upper")
            ]
            panels += [
                CurvePanel(
                    self.time,
                    term,
                    fits.windows.times[windows].astype(float),
                    IntervalEstimate(*(curve[:, k] for curve in curves)),
                    is_date=fits.time_column.kind == "date",
                    title=", ".join(map(str, groups.tuples[index])),
                )
                for k, term in enumerate(self.terms[:_MAX_PANELS])
                if len(windows)
            ]
        if not panels:
            raise DataError("no window is fitted, so there is nothing to plot. Lower min_rows.")
        return plot_panels(panels)

    def summary(self) -> Summary:
        """Return what `print` shows: the distribution of each coefficient over the windows."""
        fits, window = self._fits, self.window
        length = format_count(window, "period") if isinstance(window, int) else window
        header = [
            f"Rolling least squares: {truncate_middle(self.formula, 150)}",
            f"{'Expanding windows' if window is None else f'Windows of {length}'} along "
            f"{quote(self.time)}{f', by {quote_list(self.by, 3)}' * bool(self.by)}: "
            f"{np.count_nonzero(fits.is_fitted) - len(fits.failures):,} fitted, of "
            f"{format_count(len(fits.stops), 'period')}.",
        ]
        rows = {t: [v[:, None]] for t, v in zip(self.terms, fits.coefficients, strict=True)}
        footer = ["See get_coefficients(), get_predictions(), and to_frame() for standard errors."]
        notes = [*describe_failures(self.failures, "window"), *self._notes[:3]]
        return Summary(header, format_distributions(rows), footer, notes)

    def __repr__(self) -> str:
        return self.summary().text()

    def _repr_html_(self) -> str:
        return self.summary().html()

    def _make_keys(self, windows: Any, pandas: bool) -> dict[str, Any]:
        """Return the `by` and time columns of these windows. The window -1 has nulls."""
        all_windows, column = self._fits.windows, self._fits.time_column
        times, groups = all_windows.times[windows].copy(), all_windows.groups[windows]
        if not isinstance(windows, slice) and (windows < 0).any():
            times, groups = np.where(windows < 0, np.nan, times), np.where(windows < 0, -1, groups)
        if column.kind == "date":
            times = make_date_column(times, column.metadata.time_zone, pandas)
        return {**self._groups.make_columns(groups, pandas), self.time: times}

    def _make_table(
        self, windows: Any, columns: dict[str, Any], index: Any = None, suffix: str = "_value"
    ) -> Any:
        keys = self._make_keys(windows, self._uses_pandas)
        table = join_columns({self.time: keys.pop(self.time), **keys}, columns, suffix)
        return make_table(table, self._uses_pandas, index, nulls=True)
