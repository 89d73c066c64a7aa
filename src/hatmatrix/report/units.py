"""Express the errors of a transformed response in percent, or in the units of its column."""

import math
from contextlib import suppress

import numpy as np

from hatmatrix.diagnostics.cross_validation import sample_rows
from hatmatrix.display.formatting import format_approximate
from hatmatrix.display.panels import CurvePanel, HeatmapPanel, IntervalEstimate
from hatmatrix.display.summary import format_number
from hatmatrix.errors import OptionError
from hatmatrix.formula.expressions import Evaluator, iter_row_inputs
from hatmatrix.formula.syntax import Node
from hatmatrix.prediction.original_units import ResponseInverse
from hatmatrix.results.fit import Fit

_LOG_RATES = {"log": 1.0, "log2": math.log(2), "log10": math.log(10)}
_SAMPLE_ROWS = 5_000


class ResponseUnits:
    """The scale on which the report states errors.

    Attributes
    ----------
    label : str
        The response's column, or the response itself if it has no inverse.
    inverse : ResponseInverse or None
        None if the response is a column, or has no inverse.
    log_rate : float or None
        For a logarithm, that of its base. Errors are then in percent.
    slope : float
        Otherwise errors are multiplied by this, the derivative of `inverse` at the median.
    median : float or None
        The median of the column, if `slope` depends on it.
    """

    def __init__(self, fit: Fit) -> None:
        design, response = fit.operator.design, fit.operator.design.formula.response
        self.label, self.slope = response.label, 1.0
        self.inverse: ResponseInverse | None = None
        self.median: float | None = None
        self.log_rate = _find_log_rate(response)
        with suppress(OptionError):
            self.inverse = None if response.kind == "name" else ResponseInverse(design)
        if self.inverse is None:
            return
        self.label = next(iter_row_inputs(response))
        # A percentage of y + 1 is not one of y.
        if self.log_rate and not any(map(_is_sum, response.iter_nodes())):
            return
        sample = sample_rows(fit.operator.training.rows, _SAMPLE_ROWS / fit.statistics.rows)
        values = Evaluator(sample.values, design.states).evaluate_numeric(response)
        step = 1e-4 * (values.std() or 1.0)
        offsets = np.array([[-step], [0], [step]])
        centre = np.quantile(values, [0.5], method="lower")
        # At a bound of the column, such as sqrt(0), the derivative would be 0.
        centre = values.mean(keepdims=True) if centre in (values.min(), values.max()) else centre
        low, median, high = self.inverse.apply(centre, offsets)[:, 0].tolist()
        self.log_rate, self.slope = None, (high - low) / (2 * step)
        self.median = None if self.inverse.is_affine else median

    def convert_error(self, size: float) -> float:
        """Return the size of an error as a percentage, or in the column's units."""
        if self.log_rate is None:
            return abs(self.slope) * size
        return 100 * math.expm1(min(self.log_rate * size, 700))

    def format_error(self, size: float, digits: int = 4) -> str:
        if self.log_rate is None:
            return format_number(self.convert_error(size), digits)
        return f"{format_number(self.convert_error(size), min(digits, 3))}%"

    def format_gap(self, size: float, reference: float, se: float) -> str:
        """Format the difference between two errors, with its standard error."""
        gap = self.convert_error(size) - self.convert_error(reference)
        se = self.convert_error(size + se) - self.convert_error(size)
        return f"{format_number(gap, 2)} ± {format_number(se, 2)}"

    def format_residual(self, residual: float) -> str:
        if self.log_rate is None:
            return format_number(self.slope * residual, 3)
        return format_percent_change(self.log_rate * residual)

    def format_bias(self, residual: float) -> str:
        """Describe predictions that have this mean residual, as in 'too low by about 12%'."""
        direction = "low" if self.slope * residual > 0 else "high"
        if self.log_rate is None:
            return f"too {direction} by about {format_approximate(abs(self.slope * residual))}"
        percent = abs(self.convert_error(-residual))
        return f"too {direction} by about {format_approximate(percent)}%"

    def convert_panel(self, panel: CurvePanel | HeatmapPanel) -> CurvePanel | HeatmapPanel:
        """Return a panel of residuals on this scale."""
        slope, log_rate = self.slope, self.log_rate
        if isinstance(panel, HeatmapPanel):
            limit = abs(slope) * panel.color_limit
            return panel._replace(values=slope * panel.values, color_limit=limit, log_rate=log_rate)
        return panel._replace(
            estimate=panel.estimate and IntervalEstimate(*(slope * v for v in panel.estimate)),
            scatter_points=panel.scatter_points * [[1], [slope]],
            log_rate=log_rate,
        )


def format_percent_change(log_ratio: float) -> str:
    """Format the change that multiplies by ``exp(log_ratio)``; "" if it is NaN or above 10,000%."""
    if not log_ratio < math.log(101):
        return ""
    return f"{'+' if log_ratio > 0 else ''}{format_number(100 * math.expm1(log_ratio), 3)}%"


def _is_sum(node: Node) -> bool:
    return node.kind == "chain" and set(node.operators) <= {"+", "-"}


def _find_log_rate(node: Node) -> float | None:
    """Return the logarithm of the base, if `node` is a logarithm or a difference of logarithms."""
    if node.is_call_to(*_LOG_RATES) and len(node.children) == 1:
        return _LOG_RATES[node.name]
    if node.is_call_to("I") or _is_sum(node):
        rate, *others = set(map(_find_log_rate, node.children))
        return None if others else rate
    return None
