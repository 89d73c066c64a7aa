"""A transform that projects out parameters reports their df and leverage."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hatmatrix as hm
from hatmatrix.engine.accumulators import ListAccumulator
from hatmatrix.engine.transform import BlockTransform
from hatmatrix.formula.design_builder import build_model_frame
from hatmatrix.inference.covariance.registry import resolve_estimator
from hatmatrix.linear.least_squares import fit_least_squares

ROW_COUNT, GROUP_SIZE = 280, 4


class WithinTransform(BlockTransform):
    """Subtracts the means of consecutive groups, none of which straddles two blocks."""

    added_df = ROW_COUNT // GROUP_SIZE

    def transform_block(self, block):
        def subtract_means(columns):
            groups = columns.reshape(len(columns), -1, GROUP_SIZE)
            return (groups - groups.mean(axis=2, keepdims=True)).reshape(columns.shape)

        matrix = block.matrix.with_dense(subtract_means(block.matrix.dense))
        block = block.with_columns(matrix, subtract_means(block.responses))
        block.added_leverage = np.full(block.size, 1 / GROUP_SIZE)
        return block


def test_within_transform_equals_the_dummy_fit(engine):
    x, z, error = np.random.default_rng(0).normal(size=(3, ROW_COUNT))
    group = np.arange(ROW_COUNT) // GROUP_SIZE
    data = {"x": x, "z": z, "g": group, "y": x + np.sin(group) + error}
    expected = hm.ols("y ~ x + z + C(g)", data)
    operator = fit_least_squares(build_model_frame("y ~ 0 + x + z", data), WithinTransform())

    assert_allclose(operator.get_coefficients(), [expected.coef["x"], expected.coef["z"]])
    for cov in ("classical", "HC1", "HC3"):
        se = expected.inference(cov).se
        assert resolve_estimator(cov).estimate(operator).se == pytest.approx([se["x"], se["z"]])
    diagnostics = operator.scan_blocks(lambda: ListAccumulator(operator.compute_row_diagnostics))
    for name, actual in zip(
        ("residual", "leverage", "loo_residual"), np.hstack(diagnostics), strict=True
    ):
        assert_allclose(actual, expected.observations()[name])
