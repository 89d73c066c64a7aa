"""The quadratic form z'Sz of each row z: a leverage, or the variance of a prediction."""

from collections.abc import Callable
from functools import partial

import numpy as np

from hatmatrix.engine.design_block import MAX_KERNEL_WIDTH, DesignBlock
from hatmatrix.engine.dispatch import should_use_kernel
lazy from hatmatrix.engine.kernels.new_rows import add_sparse_terms, evaluate_quadratic_form


def make_quadratic_form(matrix: np.ndarray) -> Callable[[DesignBlock], np.ndarray]:
    """Return the function from rows to their forms, for a symmetric `matrix`."""
    corner = matrix[:MAX_KERNEL_WIDTH, :MAX_KERNEL_WIDTH]
    upper = np.zeros((len(corner), len(corner) + -len(corner) % 4))
    upper[:, : len(corner)] = np.triu(corner) + np.triu(corner, 1)
    return partial(_evaluate_form, np.require(matrix, requirements=["C", "W"]), upper)


def _evaluate_form(matrix: np.ndarray, upper: np.ndarray, rows: DesignBlock) -> np.ndarray:
    d = len(rows.dense)
    if d <= MAX_KERNEL_WIDTH and should_use_kernel(rows.dense.size):
        evaluate_quadratic_form(rows.dense, upper, out := np.empty((1, rows.size)))
        forms = out[0]
    else:
        forms = np.einsum("ji,ji->i", matrix[:d, :d] @ rows.dense, rows.dense)
    if rows.sparse_width:
        add_sparse_terms(rows.dense, rows.index, rows.values, matrix, forms)
    return forms
