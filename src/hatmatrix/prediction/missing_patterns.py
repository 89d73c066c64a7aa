"""Let least squares predict a pattern of missing values that training never had.

Columns that were always missing together have collinear indicators, and all but one are aliased.
A new row that lacks only some of them would not be estimable.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hatmatrix.engine.layout import Layout
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.model.operator import Operator


def infer_aliased_indicators(
    operator: Operator,
    layout: Layout,
    arrays: Sequence[Any],
    variables: Mapping[str, Any],
    is_valid: np.ndarray,
) -> dict[str, np.ndarray]:
    """Return each aliased indicator, set in the invalid rows to what the other columns imply."""
    design = operator.design
    if not isinstance(operator, LeastSquaresOperator) or design.formula.absorbed:
        return {}
    directions, coefficients = operator.solution.null_space.directions, operator.get_coefficients()
    indices = {
        node.text: design.term_columns[node.text][0] for (node,) in design.formula.indicators
    }
    if not (aliased := {text: k for text, k in indices.items() if np.isnan(coefficients[k])}):
        return {}
    residuals = layout.assemble_block(len(is_valid), arrays, None)[0].multiply(directions)
    residuals = np.where(is_valid | ~np.isfinite(residuals), 0.0, residuals)
    indicators = {}
    for text, index in aliased.items():
        loadings = directions[:, np.flatnonzero(layout.order == index)[0]]
        k = np.abs(loadings).argmax()
        indicators[text] = variables[text] - residuals[k] / loadings[k]
    return indicators
