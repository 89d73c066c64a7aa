"""Best linear prediction, square roots and Wiener filters, against closed forms."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import linalg, signal

import hatmatrix as hm
from hatmatrix.theory import best_linear_predictor, matrix_sqrt, whiten, wiener, wiener_from_series

COV = [[4, 2, 3], [2, 3, 1], [3, 1, 5]]
FORMS = ["symmetric", "principal", "cholesky"]


def test_coefficients_match_worked_example():
    best = best_linear_predictor([1, 2, 3], COV)
    assert_allclose(best.slopes, [7 / 8, -1 / 4])
    assert best.intercept == pytest.approx(21 / 8)
    assert best.error_variance == pytest.approx(21 / 8)
    assert best.predict([1, 2]) == pytest.approx(3)
    assert_allclose(best.predict([[1, 2], [9, 6]]), [3, 9])
    assert best.to_frame()["term"].to_list() == ["Intercept", "x1", "x2"]


def test_best_linear_predictor_of_squared_uniform_is_x_minus_one_sixth():
    best = best_linear_predictor([1 / 2, 1 / 3], [[1 / 12, 1 / 12], [1 / 12, 4 / 45]])
    assert best.error_variance == pytest.approx(1 / 180)
    assert best.predict(1) == pytest.approx(5 / 6)
    assert_allclose(best.predict([0, 1, 2]), np.arange(3) - 1 / 6)


def test_intercept_only_predictor_is_the_mean():
    best = best_linear_predictor([3], [[2]])
    assert (best.intercept, best.error_variance, best.component_slopes.size) == pytest.approx(
        (3, 2, 0)
    )


def test_tables_are_matched_by_name(tmp_path):
    names = ["a", "b", "y"]
    best = best_linear_predictor(pd.Series([1, 2, 3], names), pd.DataFrame(COV, names, names))
    new = {"b": [2, 6], "other": ["p", "q"], "a": [1, 9]}
    pl.DataFrame(new).write_csv(tmp_path / "new.csv")
    for table in (new, pd.DataFrame(new), pl.LazyFrame(new), [tmp_path / "new.csv"]):
        assert_allclose(best.predict(table), [3, 9])
    assert best.predict(pd.Series({"b": 6, "a": 9})) == pytest.approx(9)
    assert isinstance(best.to_frame(), pd.DataFrame)
    other = best_linear_predictor([1, 2, 3], pd.DataFrame(COV, names, names), ["y", "b", "a"])
    assert_allclose(other.slopes, np.linalg.solve([[5, 1], [1, 3]], [3, 2]))


@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(1, 6))
def test_errors_are_uncorrelated_with_x_at_any_rank_and_in_any_units(seed, p, rank):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(40, rank)) @ rng.normal(size=(rank, p))
    y = np.sin(x.sum(axis=1)) + rng.normal(size=40)
    table = np.column_stack([x * 10.0 ** rng.integers(-9, 9, p), y])
    best = best_linear_predictor(table.mean(axis=0), np.cov(table.T, ddof=0))
    errors = y - best.predict(table[:, :-1])
    assert_allclose([errors.mean(), *errors @ x], 0, atol=1e-6)
    assert best.error_variance == pytest.approx(errors.var())
    assert len(best.aliased) == max(p - rank, 0)


def test_point_outside_range_of_singular_covariance_is_not_estimable():
    best = best_linear_predictor([0, 0, 0], [[1, 2, 1], [2, 4, 2], [1, 2, 3]])
    assert best.aliased == ("x2",)
    assert "not unique" in repr(best)
    with pytest.warns(hm.HatmatrixWarning, match="1 point"):
        assert_allclose(best.predict([[1, 2], [1, 10]]), [1, np.nan])


def test_constant_column_with_rounding_variance_is_aliased():
    table = np.array([[0.1] * 3, [1, 2, 4], [1, 3, 2]])
    assert np.cov(table)[0, 0] > 0
    best = best_linear_predictor(table.mean(axis=1), np.cov(table))
    assert_allclose(best.slopes, [0, 3 / 14])


def test_component_slopes_are_covariances_with_the_whitened_components():
    best = best_linear_predictor([1, 2, 3], COV)
    sizes, axes = np.linalg.eigh(np.array(COV)[:2, :2])
    assert_allclose(abs(best.component_slopes), abs(axes.T @ [3, 1] / np.sqrt(sizes))[::-1])
    assert_allclose(best.component_slopes @ whiten([[4, 2], [2, 3]], "principal"), best.slopes)
    assert 5 - best.component_slopes @ best.component_slopes == pytest.approx(best.error_variance)


def test_matrix_roots_match_their_definitions():
    assert_allclose(matrix_sqrt(COV), linalg.sqrtm(np.array(COV, float)))
    assert_allclose(matrix_sqrt(COV, "cholesky"), np.linalg.cholesky(COV))
    sizes, axes = np.linalg.eigh(COV)
    assert_allclose(abs(matrix_sqrt(COV, "principal")), abs(axes * np.sqrt(sizes))[:, ::-1])
    for form in FORMS:
        assert_allclose(whiten(COV, form) @ matrix_sqrt(COV, form), np.eye(3), atol=1e-14)


@pytest.mark.parametrize("form", FORMS)
@given(seed=st.integers(0, 10**6), p=st.integers(1, 5))
def test_roots_and_whiteners_work_in_any_units(form, seed, p):
    rng = np.random.default_rng(seed)
    correlations = np.atleast_2d(np.corrcoef(rng.normal(size=(p, 12))))
    units = 10.0 ** rng.integers(-8, 8, p)
    cov = correlations * np.outer(units, units)
    root, whitener = matrix_sqrt(cov, form), whiten(cov, form)
    assert_allclose(root @ root.T / np.outer(units, units), correlations, atol=1e-12)
    assert_allclose(whitener @ cov @ whitener.T, np.eye(p), atol=1e-12)


@pytest.mark.parametrize("form", FORMS)
def test_singular_covariances_have_roots(form):
    factor = np.array([[1.0, 0], [2, 0], [0, 0], [1, 3]])
    cov = factor @ factor.T
    root, whitener = matrix_sqrt(cov, form), whiten(cov, form)
    assert_allclose(root @ root.T, cov, atol=1e-13)
    if form == "symmetric":
        assert_allclose(whitener, np.linalg.pinv(root, 1e-9), atol=1e-13)
    else:
        assert_allclose(whitener @ cov @ whitener.T, np.eye(2), atol=1e-13)
    assert not matrix_sqrt([[0, 0], [0, 0]], form).any()


@pytest.mark.parametrize("horizon", [1, 3])
def test_an_ar1_series_needs_only_its_latest_value(horizon):
    actual = wiener(2 * 0.7 ** np.arange(6), horizon)
    assert_allclose(actual.weights, [0.7**horizon] + [0] * (5 - horizon), atol=1e-14)
    assert actual.error_variance == pytest.approx(2 * (1 - 0.49**horizon))
    assert actual.predict([np.nan, 5, 5, 5, 5, 10]) == pytest.approx(10 * 0.7**horizon)


def test_an_ma1_series_has_geometric_weights():
    actual = wiener([1.25, 0.5] + [0] * 60)
    assert_allclose(actual.weights[:8], -((-0.5) ** np.arange(1, 9)))
    assert actual.error_variance == pytest.approx(1)


def test_a_sinusoid_is_predicted_without_error():
    actual = wiener(np.cos(0.3 * np.arange(9)))
    assert actual.error_variance == pytest.approx(0, abs=1e-12)
    assert actual.predict(np.sin(0.3 * np.arange(20))) == pytest.approx(np.sin(6))


def test_a_signal_is_filtered_from_noise():
    actual = wiener([5, 0, 0], 0, cross_covariance=[4, 0, 0], target_variance=4)
    assert_allclose([*actual.weights, actual.error_variance], [0.8, 0, 0, 0.8])


def test_estimates_from_a_series_solve_the_yule_walker_equations():
    rng = np.random.default_rng(0)
    x = 100 + signal.lfilter([1], [1, -0.6, 0.3], rng.normal(size=40_000))
    actual = wiener_from_series(x.tolist(), 3)
    sample = signal.correlate(x - x.mean(), x - x.mean())[len(x) - 1 :]
    assert_allclose(actual.weights, linalg.solve_toeplitz(sample[:3], sample[1:4]), rtol=1e-8)
    assert_allclose([*actual.weights, actual.error_variance], [0.6, -0.3, 0, 1], atol=0.02)
    assert actual.predict([x.mean()] * 3) == pytest.approx(x.mean())

    y = 5 + 2 * np.roll(x, 3) + rng.normal(size=len(x))
    other = wiener_from_series(x, 3, horizon=2, target=y)
    assert_allclose([*other.weights, other.error_variance], [0, 2, 0, 1], atol=0.03)
    assert other.predict(x[:100]) == pytest.approx(5 + 2 * x[98], abs=0.1)


@pytest.mark.parametrize(("order", "horizon"), [(4, 1), (4, 3), (2, 9)])
def test_a_long_series_gives_the_predictor_of_its_sample_covariances(order, horizon):
    x = 1e6 + signal.lfilter([1], [1, -0.9], np.random.default_rng(1).normal(size=20_001))
    sample = signal.correlate(x - x.mean(), x - x.mean())[len(x) - 1 :] / len(x)
    times = np.append(-np.arange(order), horizon)
    best = best_linear_predictor(np.zeros(order + 1), sample[np.abs(times - times[:, None])])
    actual = wiener_from_series(x, order, horizon)
    assert_allclose([*actual.weights, actual.error_variance], [*best.slopes, best.error_variance])


def test_a_constant_series_predicts_itself():
    actual = wiener_from_series([0.1] * 77, 3)
    assert (actual.predict([0.1] * 3), actual.error_variance, *actual.weights) == (0.1, 0, 0, 0, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: whiten([[1, 0, 0], [0, 1, 0]]), "square"),
        (lambda: whiten([[1, 0], [0]]), "Give a matrix"),
        (lambda: whiten([[1, 0.5], [0.2, 1]]), r"cov\[0, 1\].*symmetric"),
        (lambda: whiten([[1e12, 0], [0, -1e-12]]), r"cov\[1, 1\].*negative"),
        (lambda: whiten([[1e12, 2], [2, 1e-12]]), "exceeds"),
        (lambda: whiten([[1, np.nan], [np.nan, 1]]), "finite"),
        (lambda: whiten([[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]]), "first 3 variables"),
        (lambda: matrix_sqrt(COV, "choleski"), "Did you mean 'cholesky'"),
        (lambda: best_linear_predictor([0, 0], COV), "2 values"),
        (lambda: best_linear_predictor([0, 0, 0], COV, ["a", "a", "b"]), "3 different names"),
        (lambda: best_linear_predictor([0, 0, 0], COV).predict([1, 2, 3]), "2 regressors"),
        (lambda: best_linear_predictor([0, 0, 0], COV).predict({"x1": 1, "x3": 2}), "no column"),
        (lambda: wiener([1, 2]), "no stationary series"),
        (lambda: wiener([1, 0.9, 0], 2), "no stationary series"),
        (lambda: wiener([1], 0, cross_covariance=[2], target_variance=1), "no stationary"),
        (lambda: wiener([1, 0.5], 2), "up to lag 2"),
        (lambda: wiener([1, 0.5], 0), "horizon"),
        (lambda: wiener([1, 0.5], cross_covariance=[0, 0]), "target_variance"),
        (lambda: wiener(np.eye(1, 9_000)[0]), "at most 5,000"),
        (lambda: wiener([1, 0.5, 0.2]).predict([1]), "last 2"),
        (lambda: wiener_from_series([1, 2, None, 4], 1), r"series\[2\] is nan"),
        (lambda: wiener_from_series([1, 2, 3], 3), "longer series"),
    ],
)
def test_invalid_input_raises_specific_error(call, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        call()
