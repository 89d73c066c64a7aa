"""Plot a joint confidence region."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from hatmatrix.display.labels import LITERAL_TEXT
from hatmatrix.display.plots import PRIMARY_COLOR, NotebookFigure


def plot_ellipse(
    boundary: np.ndarray, centre: np.ndarray, labels: Sequence[str], title: str
) -> Figure:
    """Draw a closed curve, shape (2, points), about its centre."""
    figure = NotebookFigure((5.5, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.fill(*boundary, facecolor=(PRIMARY_COLOR, 0.2), edgecolor=PRIMARY_COLOR)
    axes.plot(*centre, "o", color=PRIMARY_COLOR)
    # Zero is marked only where it is already in view.
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
    axes.set_title(title, **LITERAL_TEXT)
    for line in (axes.axhline, axes.axvline):
        line(0, color="0.6", linewidth=0.8, zorder=0)
    axes.set_xlabel(labels[0], **LITERAL_TEXT)
    axes.set_ylabel(labels[1], **LITERAL_TEXT)
    axes.spines[["top", "right"]].set_visible(False)
    return figure
