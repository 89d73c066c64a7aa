"""Draw panels with Matplotlib, without touching pyplot's figures or the user's settings."""

import io
import threading
import warnings
from collections.abc import Sequence
from itertools import batched, cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, PowerNorm, to_rgb
from matplotlib.figure import Figure

from hatmatrix.display.labels import TEXT_COLOR, LabelFormatter, wrap_label
from hatmatrix.display.panels import CurvePanel, HeatmapPanel, Panel, Series, SurfacePanel
from hatmatrix.display.ticks import get_date_offset, set_input_ticks, set_value_ticks

MAX_SCATTER_POINTS = 2_000
_WIDTH, _HEIGHT, _LINE_HEIGHT = 3.9, 2.8, 0.16  # inches
_LEVEL_WIDTH, _MAX_NOTE_LENGTH = 22, 600
PRIMARY_COLOR, _FLAGGED_COLOR, _POINT_COLOR = "#1a5fa8", "#c2410c", "#6b7480"
_BACKGROUND_POINT_COLOR = "#a3aab3"  # for points behind error bars
# Distinguishable with the common kinds of colour blindness.
_SERIES_COLORS = [PRIMARY_COLOR, "#d55e00", "#009e73", "#b8559b", "#c99700", "#56b4e9", "#30353b"]
_SERIES_MARKERS = "osD^v"
_DENSITY_COLORMAP = LinearSegmentedColormap.from_list("density", ["#eef0f2", "#7d8691"])
_DIVERGING_COLORMAP = LinearSegmentedColormap.from_list(
    "signed", [PRIMARY_COLOR, "#f7f7f7", _FLAGGED_COLOR]
)
_TRANSLITERATION_NOTE = "Names are transliterated, because no installed font has their script."
# Matplotlib's settings belong to the process: two threads would restore each other's.
_SETTINGS_LOCK = threading.Lock()


class NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """Notebooks show a plain figure only after pyplot has been started."""
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


def plot_panels(panels: Sequence[Panel], note: str = "") -> Figure:
    """Lay panels out in rows of up to three, above an optional caption."""
    column_count = 2 if len(panels) == 4 else min(len(panels), 3)
    scale = {1: 1.4, 2: 1.2}.get(len(panels), 1.0)
    return _draw_grid(panels, column_count, scale, LabelFormatter(), note)


def render_svg(panel: Panel) -> bytes:
    """Return one panel as an image whose text is left to the viewer's fonts."""
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "", "svg.image_inline": True}
    with _SETTINGS_LOCK, matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(settings)
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = _draw_grid([panel._replace(title="")], 1, 1.0, LabelFormatter(True))
        if isinstance(panel, CurvePanel) and not (panel.levels or panel.series or panel.note):
            _set_fixed_margins(figure)
        figure.savefig(image := io.BytesIO(), format="svg", dpi=130, metadata={"Date": None})
    return image.getvalue()


def _set_fixed_margins(figure: Figure) -> None:
    """Size the margins by counting characters. Constrained layout would triple the time."""
    (axes,), (width, height) = figure.axes, figure.get_size_inches()
    ticks = axes.yaxis.get_major_formatter().format_ticks(list(axes.get_yticks()))
    label_width = 0.22 + 0.18 * axes.get_ylabel().count("\n")
    left = label_width + 0.14 + 0.09 * max(map(len, ticks), default=0)
    bottom = 0.48 + 0.18 * axes.get_xlabel().count("\n")
    figure.set_layout_engine(None)
    figure.subplots_adjust(left / width, bottom / height, 1 - 0.25 / width, 1 - 0.16 / height)
    # Explicit coordinates save Matplotlib from measuring every tick label.
    box = axes.get_position()
    axes.xaxis.set_label_coords((box.x0 + box.x1) / 2, box.y0 - 0.26 / height, figure.transFigure)
    axes.yaxis.set_label_coords(label_width / width, (box.y0 + box.y1) / 2, figure.transFigure)


def _draw_grid(
    panels: Sequence[Panel], column_count: int, scale: float, labels: LabelFormatter, note: str = ""
) -> Figure:
    rows = batched(panels, column_count, strict=False)
    heights = [max(_HEIGHT * scale, *map(_compute_min_height, row)) for row in rows]
    figure = NotebookFigure((_WIDTH * column_count * scale, sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(heights), column_count, height_ratios=heights)
    for k, panel in enumerate(panels):
        axes = figure.add_subplot(grid[k])
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color("#aab0b7")
        axes.tick_params(labelsize=9, color="#aab0b7", labelcolor=TEXT_COLOR)
        painter = _PanelPainter(axes, labels, scale)
        match panel:
            case HeatmapPanel():
                painter.draw_heatmap(panel)
            case SurfacePanel():
                painter.draw_surface(panel)
            case _:
                (painter.draw_levels if panel.levels else painter.draw_curve)(panel)
                painter.annotate_panel(panel)
        if title := labels.format_label(panel.title, round(36 * scale)):
            axes.set_title(title, loc="left", fontsize=10, **labels.style)
    caption = labels.format_label(note, width := round(52 * column_count * scale), _MAX_NOTE_LENGTH)
    if labels.has_transliteration:
        caption = f"{caption}\n{wrap_label(_TRANSLITERATION_NOTE, width)}".strip()
    if caption:
        figure.supxlabel(caption, fontsize=8.5, **labels.style)
    return figure


def _compute_min_height(panel: Panel) -> float:
    """Return the height at which the labels of levels do not overlap."""
    if not isinstance(panel, CurvePanel) or not panel.levels:
        return 0.0
    line_count = max(wrap_label(level, _LEVEL_WIDTH).count("\n") + 1 for level in panel.levels)
    level_height = max(_LINE_HEIGHT * line_count, 0.08 * len(panel.series)) + 0.015
    return 0.65 + 0.35 * (bool(panel.note) + bool(panel.series)) + level_height * len(panel.levels)


class _PanelPainter:
    """Draws on one set of axes. `scale` is its width relative to the default."""

    def __init__(self, axes: Axes, labels: LabelFormatter, scale: float) -> None:
        self._axes, self._labels, self._scale = axes, labels, scale
        self._legend: list[tuple[Any, str]] = []

    def draw_curve(self, panel: CurvePanel) -> None:
        axes, offset = self._axes, get_date_offset(panel.is_date)
        x, y = panel.scatter_points[0] + offset, panel.scatter_points[1]
        if panel.is_discrete:
            x, y = _sample_points(np.array([x, y]))
            self._draw_points(
                _add_jitter(x, 0.15 * np.ptp(x) if len(x) else 0), y, _BACKGROUND_POINT_COLOR
            )
        elif len(x) > MAX_SCATTER_POINTS:
            counts, *edges = np.histogram2d(
                x, y, (_compute_bin_edges(x, 64), _compute_bin_edges(y, 44))
            )
            density = np.ma.masked_equal(counts.T, 0)
            axes.pcolormesh(
                *edges, density, cmap=_DENSITY_COLORMAP, norm=PowerNorm(0.5), rasterized=True
            )
            axes.use_sticky_edges = False
        else:
            self._draw_points(x, y, _POINT_COLOR)
        highlighted = panel.highlighted_points
        self._draw_points(highlighted[0] + offset, highlighted[1], _get_color(panel))
        if panel.baseline is not None:
            axes.axhline(panel.baseline, color=TEXT_COLOR, lw=0.8)
        if panel.query_position is not None:
            axes.axvline(
                panel.query_position + offset,
                color=_POINT_COLOR if panel.is_discrete else _FLAGGED_COLOR,
                lw=1,
                ls="--",
            )
        all_series = _list_series(panel)
        grid = np.unique(np.concatenate([[], *(series.grid for series, *_ in all_series)]))
        for series, color, marker, shift in all_series:
            value, lower, upper = series.estimate
            points = _sample_points(series.points, len(all_series))
            self._draw_points(points[0] + offset, points[1], _lighten_color(color))
            if panel.is_discrete:
                x = series.grid + offset + 0.7 * shift * min(np.diff(grid), default=1)
                axes.vlines(x, lower, upper, color=color, lw=1.6, zorder=3)
                (line,) = axes.plot(x, value, marker, color=color, ms=5, zorder=4)
            else:
                x = series.grid + offset
                axes.fill_between(x, lower, upper, color=color, alpha=0.22, lw=0, zorder=3)
                (line,) = axes.plot(x, value, "-" if len(x) > 1 else "o", c=color, lw=2, zorder=4)
            self._legend.append((line, series.label))
        values = panel.scatter_points[0] if panel.scatter_points.size else grid
        bin_count = 16 if panel.is_discrete and np.abs(grid).max(initial=0) < 100 else 7
        set_input_ticks(axes.xaxis, values, panel.is_date, bin_count)
        _limit_value_axis(axes.set_ylim, axes.get_ylim(), panel)
        set_value_ticks(axes.yaxis, panel.log_rate)
        self._label_axes(panel.regressor, panel.value_label)

    def draw_levels(self, panel: CurvePanel) -> None:
        """Draw levels on the y axis, which has room for long labels."""
        axes, all_series = self._axes, _list_series(panel)
        self._draw_jittered_points(_sample_points(panel.scatter_points), _BACKGROUND_POINT_COLOR)
        self._draw_jittered_points(panel.highlighted_points, _get_color(panel))
        if panel.baseline is not None:
            axes.axvline(panel.baseline, color=TEXT_COLOR, lw=0.8)
        if panel.query_position is not None:
            axes.axhline(panel.query_position, color=_FLAGGED_COLOR, lw=1, ls="--")
        for series, color, marker, shift in all_series:
            (value, lower, upper), y = series.estimate, series.grid + 0.7 * shift
            points = _sample_points(series.points, len(all_series)) + np.array([[0.7 * shift], [0]])
            self._draw_jittered_points(points, _lighten_color(color), 0.25 / len(all_series))
            axes.hlines(y, lower, upper, color=color, lw=2, zorder=3)
            # The caps keep an interval visible when it is hardly wider than its marker.
            axes.scatter([*lower, *upper], [*y, *y], 60, color, marker="|", lw=1.2, zorder=3)
            (line,) = axes.plot(value, y, marker, color=color, ms=4.5, zorder=4)
            self._legend.append((line, series.label))
        names = [self._labels.format_label(level, _LEVEL_WIDTH) for level in panel.levels]
        axes.set_yticks(range(len(names)), names, **self._labels.style)
        axes.set_ylim(len(names) - 0.4, -0.6)
        _limit_value_axis(axes.set_xlim, axes.get_xlim(), panel)
        set_value_ticks(axes.xaxis, panel.log_rate, round(4 * self._scale))
        self._label_axes(panel.value_label, panel.regressor)

    def annotate_panel(self, panel: CurvePanel) -> None:
        """Add the legend above the axes, and the note below them."""
        axes, labels = self._axes, self._labels
        if entries := [(line, labels.format_label(t, 30)) for line, t in self._legend if t]:
            handles, texts = zip(*entries, strict=True)
            title = labels.format_label(panel.legend_title, 40)
            column_count = int(44 * self._scale // (max(map(len, texts)) + 6))
            legend = axes.legend(
                handles,
                texts,
                title=title,
                loc="lower center",
                bbox_to_anchor=(0.5, 1.1 if panel.title else 1),
                ncols=max(column_count, 1),
                frameon=False,
                borderaxespad=0,
                columnspacing=1,
                handlelength=1.2,
                handletextpad=0.4,
            )
            for text in (*legend.get_texts(), legend.get_title()):
                text.set(fontsize=9, **labels.style)
        if note := labels.format_label(panel.note, round(44 * self._scale), _MAX_NOTE_LENGTH):
            position: Any = {"xycoords": ("axes fraction", axes.xaxis.label), "ha": "right"}
            style = {"textcoords": "offset points", "va": "top", "fontsize": 8, **labels.style}
            axes.annotate(note, (1, 0), (0, -3), **position, **style)

    def draw_heatmap(self, panel: HeatmapPanel) -> None:
        axes, labels, limit = self._axes, self._labels, panel.color_limit
        values = np.ma.masked_invalid(panel.values.T)
        mesh = axes.pcolormesh(values, cmap=_DIVERGING_COLORMAP, vmin=-limit, vmax=limit)
        self._draw_colorbar(mesh, panel.value_label, panel.log_rate)
        columns, rows = ([labels.format_label(g, 18) for g in groups] for groups in panel.groups)
        rotation: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
        style = {**labels.style, "fontsize": 8, "linespacing": 0.9}
        is_rotated = sum(map(len, columns)) > 20
        axes.set_xticks(
            np.arange(len(columns)) + 0.5, columns, **(rotation if is_rotated else {}), **style
        )
        axes.set_yticks(np.arange(len(rows)) + 0.5, rows, **style)
        self._label_axes(*panel.regressors)

    def draw_surface(self, panel: SurfacePanel) -> None:
        axes, offsets = self._axes, np.array([*map(get_date_offset, panel.is_date)])
        x, y = (grid + offset for grid, offset in zip(panel.grids, offsets, strict=True))
        contours = axes.contourf(x, y, np.ma.masked_invalid(panel.values.T), 14, cmap="viridis")
        points = _sample_points(panel.scatter_points) + offsets[:, None]
        axes.scatter(points[0], points[1], 1.5, "k", alpha=0.3, lw=0, rasterized=True)
        axes.set(xlim=x[[0, -1]], ylim=y[[0, -1]])
        self._draw_colorbar(contours, panel.value_label)
        for axis, values, is_date in zip(
            (axes.xaxis, axes.yaxis), panel.scatter_points, panel.is_date, strict=True
        ):
            set_input_ticks(axis, values, is_date, 4)
        self._label_axes(*panel.regressors)

    def _draw_colorbar(self, mappable: Any, label: str, log_rate: float | None = None) -> None:
        bar = self._axes.figure.colorbar(mappable, ax=self._axes, aspect=25, pad=0.02)
        bar.set_label(self._labels.format_label(label, 28), fontsize=9, **self._labels.style)
        set_value_ticks(bar.ax.yaxis, log_rate)
        bar.ax.tick_params(labelsize=8)
        bar.ax.spines[:].set_visible(False)

    def _draw_points(self, x: np.ndarray, y: np.ndarray, color: Any) -> None:
        if count := len(x):
            size = np.interp(count, [30, 1000], [20, 6])
            alpha = np.interp(count, [30, 1500], [0.7, 0.2])
            self._axes.scatter(x, y, size, color=color, alpha=alpha, lw=0, rasterized=count > 200)

    def _draw_jittered_points(self, points: np.ndarray, color: Any, width: float = 0.25) -> None:
        self._draw_points(points[1], _add_jitter(points[0], width), color)

    def _label_axes(self, x_label: str, y_label: str) -> None:
        axes, labels = self._axes, self._labels
        for set_label, text, width in (
            (axes.set_xlabel, x_label, 32),
            (axes.set_ylabel, y_label, 26),
        ):
            set_label(
                labels.format_label(text, round(width * self._scale)), size=10, **labels.style
            )


def _limit_value_axis(set_limits: Any, limits: tuple[float, float], panel: CurvePanel) -> None:
    """Let an interval run off the axes if it is far wider than the range of the data."""
    series = [each for each, *_ in _list_series(panel)]
    points = np.concatenate([panel.scatter_points[1], *(each.points[1] for each in series)])
    values = np.concatenate(
        [points, panel.highlighted_points[1], *(s.estimate.value for s in series)]
    )
    values = values[np.isfinite(values)]
    if len(points) and len(values) and (margin := np.ptp(values) / 2) > 0:
        set_limits(max(limits[0], values.min() - margin), min(limits[1], values.max() + margin))


def _get_color(panel: CurvePanel) -> str:
    return _FLAGGED_COLOR if panel.is_flagged else PRIMARY_COLOR


def _lighten_color(color: str) -> tuple[float, ...]:
    return tuple(0.5 + 0.5 * channel for channel in to_rgb(color))


def _list_series(panel: CurvePanel) -> list[tuple[Series, str, str, float]]:
    """Return each curve with its colour, its marker, and a shift between -0.5 and 0.5."""
    own = [] if panel.estimate is None else [Series("", panel.grid, panel.estimate)]
    series, colors = [*own, *panel.series], cycle([_get_color(panel), *_SERIES_COLORS[1:]])
    shifts = (np.arange(len(series)) + 0.5) / max(len(series), 1) - 0.5
    return list(zip(series, colors, cycle(_SERIES_MARKERS), shifts.tolist(), strict=False))


def _add_jitter(values: np.ndarray, width: float) -> np.ndarray:
    return values + np.random.default_rng(0).uniform(-width, width, len(values))


def _sample_points(points: np.ndarray, series_count: int = 1) -> np.ndarray:
    order = np.random.default_rng(0).permutation(points.shape[1])
    return points[:, order[: MAX_SCATTER_POINTS // series_count]]


def _compute_bin_edges(values: np.ndarray, bin_count: int) -> np.ndarray:
    # Without trimming, outliers would compress all other rows into one bin.
    low, high = np.quantile(values, [0.002, 0.998])
    steps = np.diff(np.unique(values[(low <= values) & (values <= high)]))
    if not len(steps):
        return low + np.array([-1, 1]) * max(abs(low), 1e-3) / 20
    # Rounded values would give stripes, unless the bin width is a multiple of their spacing.
    resolution = max(np.median(steps), (high - low) / 1e6)
    width = resolution * np.ceil((high - low) / bin_count / resolution)
    return low - resolution / 2 + width * np.arange((high - low + resolution / 2) // width + 2)
