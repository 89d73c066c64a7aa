"""Draw estimates with their intervals."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hatmatrix.display.labels import TEXT_COLOR, LabelFormatter
from hatmatrix.display.plots import PRIMARY_COLOR, NotebookFigure
from hatmatrix.display.summary import format_level

_MAX_PANELS, _MAX_ROWS = 9, 60
_MIN_CURVE_POINTS = 4


def plot_estimates(
    columns: Mapping[str, Any],
    keys: Mapping[str, Sequence[str]],
    title: str,
    level: float,
    has_baseline: bool,
) -> Figure:
    """`keys` has the text of `term` and of any other key columns, which give each term a panel."""
    terms, others = np.array(keys["term"]), [name for name in keys if name != "term"]
    bounds = np.array([columns[name] for name in ("estimate", "lower", "upper")])
    labels = np.array([*map(", ".join, zip(*(keys[n] for n in others or keys), strict=True))])
    names = list(dict.fromkeys(keys["term"])) if others else [""]
    panels = {name: np.flatnonzero((terms == name) | (not others)) for name in names[:_MAX_PANELS]}
    x = np.array(columns[others[0]]) if len(others) == 1 else labels
    size = len(panels[names[0]])
    is_curve = x.dtype.kind in "if" and size >= _MIN_CURVE_POINTS
    column_count = 2 if len(panels) == 4 else min(len(panels), 3)
    row_count = -(-len(panels) // column_count)
    height = 2.8 if is_curve else 0.9 + 0.3 * min(size, _MAX_ROWS)
    figure = NotebookFigure(
        (2.4 + 3.4 * column_count, 0.5 + height * row_count), layout="constrained"
    )
    text = LabelFormatter()
    labels = (
        labels
        if is_curve
        else np.array([text.format_label(label, 36) for label in labels.tolist()])
    )
    for k, (name, rows) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(row_count, column_count, k)
        if is_curve:
            _draw_against_numbers(axes, x[rows], bounds[:, rows], has_baseline)
        else:
            _draw_by_row(axes, bounds[:, rows[:_MAX_ROWS]], has_baseline)
            axes.set_yticks(
                range(min(len(rows), _MAX_ROWS)), labels[rows[:_MAX_ROWS]], **text.style
            )
        set_label = axes.set_xlabel if is_curve else axes.set_ylabel
        set_label(text.format_label(", ".join(others), 36), **text.style)
        axes.set_title(text.format_label(name, 36), fontsize=10, **text.style)
        axes.spines[["top", "right"]].set_visible(False)
    details = [f"{format_level(level)} intervals"] if np.isfinite(bounds[1]).any() else []
    shown = len(panels) * (size if is_curve else min(size, _MAX_ROWS))
    details += [f"the first {shown:,} of {len(terms):,} estimates"] * (shown < len(terms))
    heading = text.format_label(title, 56) + (f"\n{'; '.join(details)}" if details else "")
    figure.suptitle(heading, fontsize=11, **text.style)
    return figure


def _draw_against_numbers(
    axes: Axes, x: np.ndarray, bounds: np.ndarray, has_baseline: bool
) -> None:
    if has_baseline:
        axes.axhline(0, color=TEXT_COLOR, lw=0.8)
    axes.vlines(x, *bounds[1:], color=PRIMARY_COLOR, lw=2, alpha=0.6)
    axes.plot(x, bounds[0], "o", color=PRIMARY_COLOR, ms=5)
    axes.ticklabel_format(axis="x", useOffset=False)


def _draw_by_row(axes: Axes, bounds: np.ndarray, has_baseline: bool) -> None:
    if has_baseline:
        axes.axvline(0, color=TEXT_COLOR, lw=0.8)
    y = np.arange(bounds.shape[1])
    axes.hlines(y, *bounds[1:], color=PRIMARY_COLOR, lw=2, alpha=0.6)
    axes.plot(bounds[0], y, "o", color=PRIMARY_COLOR, ms=5)
    axes.set_ylim(len(y) - 0.4, -0.6)
