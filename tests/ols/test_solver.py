"""The solver with several responses, degenerate designs and extreme weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hatmatrix as hm
from hatmatrix.engine.block import Block
from hatmatrix.engine.layout import ColumnGroup, Layout
from hatmatrix.linear.solver import solve_least_squares


class ArraySource:
    def __init__(self, x, responses):
        groups = [ColumnGroup([index + 1]) for index in range(len(x))]
        epsilon = np.full(1 + len(x) + len(responses), np.finfo(float).eps)
        self.layout, self.pass_count = Layout(groups, True, epsilon, x.shape[1]), 0
        matrix, stacked, _ = self.layout.assemble_block(x.shape[1], list(x), None, list(responses))
        self.block = Block(matrix, stacked, responses, range(x.shape[1]))

    def read_head(self):
        return self.block

    def scan_blocks(self, factory, view=None, extras=()):
        self.pass_count += 1
        accumulator = factory()
        accumulator.update(self.block if view is None else view.transform_block(self.block))
        return accumulator.finish()


@pytest.mark.parametrize("collinearity", [1.0, 1e-5])
def test_several_responses_share_one_factorization(engine, collinearity):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 300)) + 5
    x[2] = x[1] + collinearity * x[2]
    responses = np.array([x[0] + rng.normal(size=300), 3 - 2 * x[1], rng.normal(size=300) + 1e3])
    source = ArraySource(x, responses)
    results = solve_least_squares(source, np.arange(4))

    design = np.vstack([np.ones(300), x]).T
    expected = np.linalg.lstsq(design, responses.T)[0].T
    for (solution, totals), response, coefficients in zip(
        results, responses, expected, strict=True
    ):
        assert solution.factorization is results[0][0].factorization
        assert totals.mean == pytest.approx(response.mean())
        assert_allclose(solution.coefficients, coefficients, rtol=1e-7, atol=1e-8)
        predictions = solution.predict(solution.basis.apply(source.block.matrix))
        assert_allclose(predictions, design @ coefficients, rtol=1e-9)
    assert [solution.is_exact_fit for solution, _ in results] == [False, True, False]


def test_well_conditioned_responses_take_one_pass():
    rng = np.random.default_rng(0)
    source = ArraySource(rng.normal(size=(5, 8_000)), rng.normal(size=(20, 8_000)))
    assert len(solve_least_squares(source, np.arange(6))) == 20
    assert source.pass_count == 1


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(1)
    g, x = np.arange(400) % 12, rng.normal(size=400)
    return {"g": g, "x": x, "y": g + rng.normal(size=400), "w": rng.uniform(1, 2, 400)}


def test_design_without_dense_columns(engine, data):
    fit = hm.ols("y ~ 0 + C(g)", data)
    groups = [data["y"][data["g"] == level] for level in range(12)]
    assert_allclose(list(fit.coef.values()), [y.mean() for y in groups])
    assert_allclose(list(fit.se.values()), [y.std(ddof=1) / (len(y) - 1) ** 0.5 for y in groups])
    assert_allclose(fit.predict(data)["prediction"][:12], list(fit.coef.values()))


def test_design_of_rank_zero(engine, data):
    fit = hm.ols("y ~ 0 + I(0 * x)", data)
    assert fit.sigma == pytest.approx(np.mean(data["y"] ** 2) ** 0.5)
    assert (fit.predict(data)["prediction"] == 0).all()


def test_nearly_exact_ill_conditioned_fit_predicts_its_response(engine):
    year = np.arange(1990.0, 2021.0)
    table = {"year": year, "y": (year - 2000) ** 3 + 1e-7 * np.sin(year)}
    fit = hm.ols("y ~ year + I(year^2) + I(year^3)", table)
    expected = np.polynomial.Polynomial.fit(year, table["y"], 3)(year)
    assert_allclose(fit.predict(table)["prediction"], expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_hc3_is_invariant_to_the_scale_of_the_weights(engine, data, scale):
    expected = hm.ols("y ~ x + C(g)", data, weights="w")
    actual = hm.ols("y ~ x + C(g)", data | {"w": data["w"] * scale}, weights="w")
    for column in ("se", "df"):
        assert_allclose(actual.to_frame()[column], expected.to_frame()[column], rtol=1e-9)
    assert actual.cv_rmse == pytest.approx(expected.cv_rmse)
