"""The prediction against each input, with the others at their median or mode."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.diagnostics.typical_row import TypicalRow
from hatmatrix.display.formatting import format_list, format_value
from hatmatrix.display.panels import CurvePanel, Series, SurfacePanel
from hatmatrix.errors import OptionError, quote, require_column_name, suggest_name, validate_level
from hatmatrix.formula.expressions import iter_row_inputs
from hatmatrix.formula.predictors import InputVariable
from hatmatrix.formula.syntax import Node

_MAX_RANKED_INPUTS, _MAX_RANKED_LEVELS = 200, 1_000
_MAX_LEVELS, _MAX_SERIES, _MIN_TRIMMED_POINTS = 12, 6, 200
_GRID_SIZE, _SURFACE_GRID_SIZE = 60, 24
_MAX_SURFACE_DISTANCE = 0.12  # from the nearest row, as a fraction of the axes


class EffectPanels(NamedTuple):
    """The panels, and a caption that says what they omit."""

    panels: list[CurvePanel | SurfacePanel]
    note: str


class _Group(NamedTuple):
    """One curve: its label, the sample row with its value of `by`, and the rows that it shows."""

    label: str
    row: int
    members: np.ndarray


def make_effect_panels(
    fit: Any,
    max_count: int,
    variables: str | Sequence[str] | None = None,
    by: str | None = None,
    *,
    original_units: bool = False,
    level: float = 0.95,
) -> EffectPanels:
    """Return panels of `variables`, or else of the `max_count` inputs with the largest effects."""
    validate_level(level)
    typical = TypicalRow(fit.predictor, fit.statistics.rows, original_units)
    builder = _PanelBuilder(typical, level, fit.inference() if fit.covariance_estimator else None)
    by_input = None
    if by is not None:
        by_input, *others = _find_inputs(typical, "by", require_column_name("by", by))
        if others:
            raise OptionError(f"by={quote(by)} has several columns. Pass {quote(by_input.label)}.")
    if variables is not None:
        is_list = isinstance(variables, Iterable) and not isinstance(variables, str)
        names = [
            require_column_name("variables", v) for v in (variables if is_list else [variables])
        ]
        inputs = list({v: 0 for name in names for v in _find_inputs(typical, "variables", name)})
        if not inputs or by_input in inputs:
            raise OptionError(f"variables must name an input other than by={by!r}, got {names}.")
        return EffectPanels(builder.make_panels(inputs, by_input), "")
    inputs = [variable for variable in typical.inputs if variable != by_input]
    if not inputs and by_input is not None:
        raise OptionError(f"by={quote(by)} is the formula's only input. Call plot({quote(by)}).")
    if not inputs:
        return EffectPanels([builder.make_constant_panel()], "")
    ranked = builder.rank_inputs(candidates := inputs[:_MAX_RANKED_INPUTS])
    shown, notes = (ranked or inputs)[:max_count], []
    if len(inputs) > max_count:
        scope = f" of the first {len(candidates)}" * (len(inputs) > len(candidates))
        notes.append(f"Of {len(inputs):,} inputs, the {len(shown)} strongest{scope} are shown.")
    if ranked and (collinear := [v.label for v in candidates if v not in ranked]):
        notes.append(f"Not shown, as they cannot change alone: {format_list(collinear, 6)}.")
    return EffectPanels(builder.make_panels(shown, by_input), " ".join(notes))


def _find_inputs(typical: TypicalRow, parameter: str, name: str) -> list[InputVariable]:
    """Return the input of this name, the columns of an array, or those that a term reads."""
    inputs = typical.inputs
    matches = [v for v in inputs if v.node and name in (v.label, v.node.label, v.node.text)]
    for node in typical.design.formula.variables:
        if not matches and node.text.replace(" ", "") == name.replace(" ", ""):
            matches = _list_node_inputs(typical, node)
    if not matches:
        raise OptionError(
            f"{parameter} names {quote(name)}, which no term of the formula reads. "
            + suggest_name(name, [variable.label for variable in inputs])
        )
    return matches


def _list_node_inputs(typical: TypicalRow, node: Node) -> list[InputVariable]:
    names = set(iter_row_inputs(node))
    return [v for v in typical.inputs if v.node and names.intersection(iter_row_inputs(v.node))]


class _PanelBuilder:
    """`inference`, of a linear fit, gives intervals where fixed effects leave the mean none."""

    def __init__(self, typical: TypicalRow, level: float, inference: Any) -> None:
        self._typical, self._level, self._inference = typical, level, inference
        self._by_inputs: dict[InputVariable, InputVariable] = {}
        self._surfaces: dict[InputVariable, tuple[InputVariable, InputVariable]] = {}
        for smooth in typical.design.formula.smooths:
            inputs = [v for node in smooth.variables for v in _list_node_inputs(typical, node)]
            if len(set(inputs)) == len(smooth.variables) == 2:
                first, second = dict.fromkeys(inputs)
                if not smooth.is_tensor or second.levels:
                    self._by_inputs[first] = second
                elif not first.levels:
                    self._surfaces[first] = self._surfaces[second] = first, second

    def rank_inputs(self, inputs: Sequence[InputVariable]) -> list[InputVariable]:
        """Sort the estimable inputs by their effect's mean absolute deviation, largest first."""
        typical = self._typical
        grids = {variable: self._select_grid_rows(variable) for variable in inputs}
        curves = typical.predict_means([{v: rows} for v, rows in grids.items()], as_fitted=True)
        sizes = {}
        for (variable, rows), curve in zip(grids.items(), curves, strict=True):
            if (is_finite := np.isfinite(curve)).sum() > 1:
                values = typical.inputs[variable]
                effects = np.interp(values, values[rows[is_finite]], curve[is_finite])
                size = np.abs(effects - effects.mean()).mean()
                is_smooth = variable in self._surfaces or variable in self._by_inputs
                sizes[variable] = (not is_smooth, -size)
        return sorted(sizes, key=sizes.__getitem__)

    def make_panels(
        self, inputs: Sequence[InputVariable], by: InputVariable | None
    ) -> list[CurvePanel | SurfacePanel]:
        panels: dict[Any, CurvePanel | SurfacePanel] = {}
        for variable in inputs:
            pair = self._surfaces.get(variable)
            if pair is None or by is not None or not set(pair) <= set(inputs):
                panels[variable] = self._make_curves(variable, by or self._by_inputs.get(variable))
            elif pair not in panels:
                panels[pair] = self._make_surface(*pair)
        return list(panels.values())

    def make_constant_panel(self) -> CurvePanel:
        typical, residuals = self._typical, self._typical.residuals
        (estimate,) = typical.predict_intervals([{}], self._level)
        (mean,) = typical.predict_means([{}], as_fitted=True)
        points = np.array([0 * residuals, typical.add_offsets(mean, residuals[:, None])[:, 0]])
        label = typical.response_label
        return CurvePanel("", label, np.zeros(1), estimate, points, levels=["all rows"])

    def _make_curves(self, variable: InputVariable, by: InputVariable | None) -> CurvePanel:
        typical, values = self._typical, self._typical.inputs[variable]
        observed, notes = typical.find_observed_rows(variable), list[str]()
        groups = [_Group("", 0, observed)] if by is None else self._make_groups(by, observed, notes)
        if variable.levels:
            grids = [self._select_levels(variable, _MAX_LEVELS, notes)] * len(groups)
        else:
            grids = [self._select_grid_rows(variable, group.members) for group in groups]
        settings = [
            {variable: rows} | ({} if by is None else {by: np.full(len(rows), group.row)})
            for group, rows in zip(groups, grids, strict=True)
        ]
        estimates = typical.predict_intervals(settings, self._level)
        if self._inference is not None and all(np.isnan(e.lower).all() for e in estimates):
            estimates = [
                typical.compute_contrast_interval(
                    s, variable, e.value, self._inference, self._level
                )
                for s, e in zip(settings, estimates, strict=True)
            ]
            if any((estimate.upper > estimate.lower).any() for estimate in estimates):
                notes.append("Intervals: for the change from the typical value.")
        if any(np.isnan(estimate.value).any() for estimate in estimates):
            notes.append("Some values are not estimable with the other inputs fixed.")
        series = []
        means = typical.predict_means(settings, as_fitted=True)
        for group, rows, estimate, mean in zip(groups, grids, estimates, means, strict=True):
            points = self._compute_partial_residuals(variable, group.members, values[rows], mean)
            grid = np.arange(len(rows)) if variable.levels else values[rows]
            series.append(Series(group.label, grid, estimate, points))
        panel = CurvePanel(
            variable.label,
            typical.response_label,
            levels=[variable.levels[k] for k in values[grids[0]]] if variable.levels else (),
            is_date=variable.is_date,
            is_discrete=len(np.unique(values[observed])) <= 2,
            note=" ".join(notes),
        )
        if by is not None:
            return panel._replace(series=series, legend_title=by.label)
        _, grid, estimate, points = series[0]
        return panel._replace(grid=grid, estimate=estimate, scatter_points=points)

    def _compute_partial_residuals(
        self, variable: InputVariable, rows: np.ndarray, grid: np.ndarray, mean: np.ndarray
    ) -> np.ndarray:
        """Return the position of each row on the axis, and the curve there plus its residual."""
        if not len(grid):
            return np.empty((2, 0))
        x, residuals = self._typical.inputs[variable][rows], self._typical.residuals[rows]
        (y,) = self._typical.add_offsets(np.interp(x, grid, mean), residuals[None])
        is_shown = np.isin(x, grid) if variable.levels else (grid[0] <= x) & (x <= grid[-1])
        points = np.array([grid.searchsorted(x) if variable.levels else x, y])
        is_shown &= np.isfinite(y)
        if is_shown.sum() > _MIN_TRIMMED_POINTS:
            # A few outliers would compress the curve and its intervals.
            low, high = np.quantile(residuals[is_shown], [0.01, 0.99])
            is_shown &= (low <= residuals) & (residuals <= high)
        return points[:, is_shown]

    def _make_groups(self, by: InputVariable, rows: np.ndarray, notes: list[str]) -> list[_Group]:
        """Split `rows` by level, by value, or by the nearest of three percentiles."""
        values, observed = self._typical.inputs[by], self._typical.find_observed_rows(by)
        if by.levels:
            return [
                _Group(by.levels[values[row]], row, rows[values[rows] == values[row]])
                for row in self._select_levels(by, _MAX_SERIES, notes).tolist()
            ]
        targets = np.unique(values[observed])
        if len(targets) > _MAX_SERIES:
            targets = np.unique(np.quantile(values[observed], [0.1, 0.5, 0.9], method="lower"))
            notes.append(f"{by.label} is at its 10th, 50th and 90th percentiles.")
        nearest = np.abs(values[rows, None] - targets).argmin(axis=1)
        sources = observed[(values[observed, None] == targets).argmax(axis=0)].tolist()
        return [
            _Group(format_value(values[row], 4, by.is_date), row, rows[nearest == k])
            for k, row in enumerate(sources)
        ]

    def _select_levels(self, factor: InputVariable, count: int, notes: list[str]) -> np.ndarray:
        """Return a sample row for each of `count` levels, and add a note if some are omitted."""
        rows, codes = self._select_grid_rows(factor), self._typical.inputs[factor]
        if len(rows) > count:
            (means,) = self._typical.predict_means([{factor: rows}], as_fitted=True)
            sizes = np.bincount(codes[codes >= 0])[codes[rows]]
            by_size = np.argsort(-sizes, kind="stable")
            by_mean = np.argsort(means, kind="stable")[: np.isfinite(means).sum()]
            extremes = np.column_stack([by_mean[::-1], by_mean]).ravel()
            order = dict.fromkeys([*by_size[: count // 2], *extremes, *by_size])
            rows = rows[sorted(list(order)[:count])]
        if (total := len(factor.levels)) > len(rows):
            notes.append(
                f"{len(rows)} of {total:,} levels of {factor.label} are shown: the most frequent, "
                "highest and lowest."
            )
        return rows

    def _select_grid_rows(
        self, variable: InputVariable, rows: np.ndarray | None = None, size: int = _GRID_SIZE
    ) -> np.ndarray:
        """Return those of `rows` that span the values of `variable`, in increasing order."""
        rows = self._typical.find_observed_rows(variable) if rows is None else rows
        values = self._typical.inputs[variable][rows]
        distinct, first, counts = np.unique(values, return_index=True, return_counts=True)
        if variable.levels or not len(rows):
            frequent = np.sort(np.argsort(-counts, kind="stable")[:_MAX_RANKED_LEVELS])
            return rows[first[frequent[distinct[frequent] >= 0]]]
        tail = 0.002 if len(values) > 2_000 and len(distinct) > size else 0.0
        quantiles = np.nanquantile(values, np.linspace(tail, 1 - tail, size // 2))
        grid = np.concatenate([quantiles, np.linspace(quantiles[0], quantiles[-1], size)])
        return rows[first[np.unique(distinct.searchsorted(grid).clip(max=len(first) - 1))]]

    def _make_surface(self, first: InputVariable, second: InputVariable) -> SurfacePanel:
        typical = self._typical
        a, b = (self._select_grid_rows(v, size=_SURFACE_GRID_SIZE) for v in (first, second))
        (means,) = typical.predict_means([{first: a.repeat(len(b)), second: np.tile(b, len(a))}])
        points = np.array([typical.inputs[first], typical.inputs[second]])
        grids = points[0, a], points[1, b]
        x, y = (
            ((grid[:, None] - values) / np.ptp(grid)) ** 2
            for grid, values in zip(grids, points, strict=True)
        )
        is_supported = np.array([(row + y).min(axis=1) for row in x]) <= _MAX_SURFACE_DISTANCE**2
        surface = np.where(is_supported, means.reshape(len(a), len(b)), np.nan)
        labels, is_date = (first.label, second.label), (first.is_date, second.is_date)
        return SurfacePanel(labels, grids, typical.response_label, surface, points, is_date)
