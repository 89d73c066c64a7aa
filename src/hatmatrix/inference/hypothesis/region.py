"""A joint confidence region for some coefficients."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from hatmatrix.data.output_frames import make_table
from hatmatrix.display.summary import Summary, format_level, format_number, truncate_middle
from hatmatrix.errors import (
    DataError,
    OptionError,
    escape_nonprintable,
    quote,
    quote_list,
    validate_level,
)
from hatmatrix.formula.names import CoefficientMapping
from hatmatrix.inference.covariance.estimate import CovarianceEstimate
from hatmatrix.inference.hypothesis.parser import find_coefficient_index
from hatmatrix.inference.hypothesis.results import make_selection_matrix
from hatmatrix.inference.hypothesis.wald import run_wald_tests, whiten_restrictions
lazy from hatmatrix.display.ellipse import plot_ellipse


class Region:
    """The ellipse, or ellipsoid, of the values that a joint F test does not reject.

    Attributes
    ----------
    names : tuple of str
    center : mapping
        The estimates.
    level : float
    """

    def __init__(
        self,
        estimate: CovarianceEstimate,
        names: Sequence[str],
        level: float,
        pandas: bool,
    ) -> None:
        validate_level(level)
        model = estimate.model
        all_names = model.design.names
        columns = [
            find_coefficient_index(name, all_names)
            for name in ([names] if isinstance(names, str) else names)
        ]
        if not columns or len(set(columns)) < len(columns):
            raise OptionError(
                f"names must be distinct coefficients, such as ['a', 'b']; got {quote(names)}."
            )
        self.names, self.level = tuple(all_names[k] for k in columns), level
        self._estimates = model.to_design_order(model.solution.coefficients)[columns]
        self.center = CoefficientMapping(self.names, self._estimates)
        self._description, self._pandas = estimate.description, pandas

        contrasts = whiten_restrictions(model, make_selection_matrix(columns, len(all_names)), 0.0)
        (test,) = run_wald_tests(estimate, [contrasts], use_draws=False)
        self.notes: tuple[str, ...] = (f"There is no region: {test.note}.",) if test.note else ()
        self._to_unit_ball = self._from_unit_ball = np.full((len(columns),) * 2, np.nan)
        if test.standardizer is not None:
            radius = math.sqrt(special.fdtri(test.df_num, test.df_denom, level))
            self._to_unit_ball = test.standardizer / radius @ contrasts.transform
            self._from_unit_ball = np.linalg.inv(contrasts.transform) @ np.linalg.inv(
                test.standardizer / radius
            )

    def contains(self, point: Mapping[str, float] | Sequence[float]) -> bool:
        """Return whether it contains a point, given by name or in the order of `names`."""
        self._require_region()
        if isinstance(point, Mapping):
            by_index = {
                find_coefficient_index(name, self.names): value for name, value in point.items()
            }
            point = [by_index[k] for k in sorted(by_index)]
        try:
            values = np.array(point, float).reshape(len(self.names))
        except TypeError, ValueError:
            values = np.array(np.nan)
        if np.isnan(values).any():
            raise OptionError(f"a point needs one number for each of {quote_list(self.names)}.")
        return bool(np.linalg.norm(self._to_unit_ball @ (values - self._estimates)) <= 1)

    __contains__ = contains

    def to_frame(self) -> Any:
        """Return `term, estimate, lower, upper`: the projection of the region on each axis."""
        return make_table(self._compute_extent(), self._pandas)

    def boundary(self) -> Any:
        """Return a closed curve around a region of two coefficients, with a column for each."""
        return make_table(
            dict(zip(self.names, self._compute_boundary(), strict=True)), self._pandas
        )

    def plot(self) -> Any:
        """Return a Matplotlib figure of a region of two coefficients."""
        labels = [escape_nonprintable(truncate_middle(name, 60)) for name in self.names]
        return plot_ellipse(self._compute_boundary(), self._estimates, labels, self._title)

    def summary(self) -> Summary:
        table = [["term", "estimate", "lower", "upper"]]
        for name, *values in zip(*self._compute_extent().values(), strict=True):
            table.append([truncate_middle(name, 48), *map(format_number, values)])
        return Summary([self._title], table, [f"Standard errors: {self._description}."], self.notes)

    def __repr__(self) -> str:
        return self.summary().text()

    def _repr_html_(self) -> str:
        return self.summary().html()

    @property
    def _title(self) -> str:
        return f"Joint {format_level(self.level)} confidence region"

    def _compute_extent(self) -> dict[str, Any]:
        centre, half_widths = self._estimates.copy(), np.linalg.norm(self._from_unit_ball, axis=1)
        bounds = {"lower": centre - half_widths, "upper": centre + half_widths}
        return {"term": list(self.names), "estimate": centre, **bounds}

    def _compute_boundary(self) -> np.ndarray:
        self._require_region()
        if len(self.names) != 2:
            raise OptionError(
                f"the region has {len(self.names)} coefficients, and a boundary requires 2. "
                "Pass two names to region()."
            )
        angles = np.linspace(0, 2 * np.pi, 201)
        return self._estimates[:, None] + self._from_unit_ball @ [np.cos(angles), np.sin(angles)]

    def _require_region(self) -> None:
        if self.notes:
            raise DataError(f"{self.notes[0]} Choose other coefficients or another cov.")
