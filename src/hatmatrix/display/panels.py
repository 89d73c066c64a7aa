"""Plot contents as arrays and labels, independent of Matplotlib."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class IntervalEstimate(NamedTuple):
    """Values with the bounds of their intervals, which may be NaN."""

    value: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class Series(NamedTuple):
    """One of several curves in a panel, with its own colour and scatter points, shape (2, m)."""

    label: str
    grid: np.ndarray
    estimate: IntervalEstimate
    points: np.ndarray = np.empty((2, 0))


class CurvePanel(NamedTuple):
    """A value against a regressor: numbers, days since 1970, or indices into `levels`.

    Attributes
    ----------
    grid, estimate
        A curve with its band, or an interval for each level.
    scatter_points, highlighted_points : ndarray of shape (2, m)
        Rows as (regressor, value). Many scatter points become a density; highlighted ones never do.
    baseline, query_position : float or None
        Reference lines on the value axis and on the regressor axis.
    series : sequence of Series
        Further curves, named in a legend.
    is_discrete : bool
        Whether a numeric grid is drawn as points with error bars, as levels are.
    note : str
        A caption, such as the number of omitted levels.
    log_rate : float or None
        If given, a value v is labelled as the percentage ``100 * expm1(log_rate * v)``.
    """

    regressor: str
    value_label: str
    grid: np.ndarray = np.empty(0)
    estimate: IntervalEstimate | None = None
    scatter_points: np.ndarray = np.empty((2, 0))
    highlighted_points: np.ndarray = np.empty((2, 0))
    levels: Sequence[str] = ()
    is_date: bool = False
    baseline: float | None = None
    query_position: float | None = None
    title: str = ""
    is_flagged: bool = False
    series: Sequence[Series] = ()
    legend_title: str = ""
    is_discrete: bool = False
    note: str = ""
    log_rate: float | None = None


class HeatmapPanel(NamedTuple):
    """A signed value for each pair of bins of two regressors; NaN for an empty cell."""

    regressors: tuple[str, str]
    groups: tuple[Sequence[str], Sequence[str]]
    value_label: str
    values: np.ndarray
    color_limit: float  # the absolute value at which the colour saturates
    title: str = ""
    log_rate: float | None = None


class SurfacePanel(NamedTuple):
    """A value on a grid of two regressors, shape (len(x), len(y)), and the rows, shape (2, m)."""

    regressors: tuple[str, str]
    grids: tuple[np.ndarray, np.ndarray]
    value_label: str
    values: np.ndarray
    scatter_points: np.ndarray
    is_date: tuple[bool, bool] = (False, False)
    title: str = ""

    @property
    def regressor(self) -> str:
        return " and ".join(self.regressors)


type Panel = CurvePanel | HeatmapPanel | SurfacePanel
