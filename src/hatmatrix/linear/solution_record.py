"""A `Solution` to and from its record, whose arrays hold the response as column 0."""

from typing import Any

import numpy as np

from hatmatrix.engine.layout import Layout
from hatmatrix.linear.basis import Basis
from hatmatrix.linear.factorization import Factorization, NullSpace
from hatmatrix.linear.solver import Solution
from hatmatrix.records import Record


def solution_to_record(solution: Solution) -> dict[str, Any]:
    basis, null_space = solution.basis, solution.null_space
    indices, combinations = (
        basis.residualized_indices + 1,
        np.insert(basis.residualization_coefficients, 0, 0.0, axis=1),
    )
    if basis.response_coefficients is not None:
        indices = np.append(indices, 0)
        combinations = np.vstack([combinations, np.append(1.0, -basis.response_coefficients)])
    return {
        "columns": np.append(0, basis.columns + 1),
        "centre": np.append(basis.response_centre, basis.centre),
        "derived": indices,
        "recipes": combinations,
        "cuts": basis.precision_level,
        "residual": np.append(1.0, -solution.working_coefficients),
        "whitener": np.insert(solution.whitener, 0, 0.0, axis=0),
        "coefficients": solution.coefficients,
        "perfect": solution.is_exact_fit,
        "relations": np.insert(null_space.directions, 0, 0.0, axis=1),
        "slack": null_space.tolerance,
    }


def solution_from_record(record: Record, layout: Layout) -> Solution:
    width, dense_width = layout.width + 1, layout.dense_width + 1
    columns = record.get_integers("columns", (None,), 0, width)
    centre = record.get_floats("centre", (None,))
    q, d = len(columns), len(centre)
    indices = record.get_integers("derived", (None,), 0, d)
    # The kernels index by these without bounds checks, so they must describe a valid basis.
    record.check(0 < d <= q and columns[0] == 0 and len(set(columns)) == q, "columns")
    record.check((np.delete(columns[:d], indices) < dense_width).all(), "columns")
    record.check((np.diff(columns[d:], prepend=dense_width - 1) > 0).all(), "columns")
    record.check(record.get("cuts", int) in (0, 1, 2), "cuts")
    combinations = record.get_floats("recipes", (len(indices), width))[:, 1:]
    is_response = indices == 0
    basis = Basis(
        columns[1:] - 1,
        centre[1:],
        layout.width,
        indices[~is_response] - 1,
        combinations[~is_response],
        record.get("cuts", int),
        centre[:1],
        -combinations[is_response][:1] if is_response.any() else None,
    )
    null_space = NullSpace(
        record.get_floats("relations", (width - q, width))[:, 1:],
        record.get_floats("slack", (width - q, 2)),
    )
    return Solution(
        Factorization(basis, record.get_floats("whitener", (q, q - 1))[1:], null_space),
        basis,
        -record.get_floats("residual", (q,))[1:],
        record.get_floats("coefficients", (q - 1,)),
        record.get("perfect", bool),
    )
