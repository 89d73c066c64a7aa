import copy
import json
import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import hatmatrix as hm
from hatmatrix.engine.dispatch import declare_workload
from hatmatrix.prediction.residual_model.additive import AdditiveModel, Axis, Features, Partition
from hatmatrix.prediction.residual_model.distribution import ResidualDistribution, ResidualSample

PROBABILITIES = [1e-9, 0.005, 0.05, 0.25, 0.5, 0.75, 0.95, 0.995, 1 - 1e-9]


def simulate_residuals(n, seed=0):
    """Return features, Gaussian errors, and the errors' true mean and SD."""
    rng = np.random.default_rng(seed)
    x, z, g = rng.normal(size=n), rng.integers(0, 40, n), rng.integers(3, size=n)
    mean, sd = 0.2 * (x**2 - 1), 0.3 * np.exp(x / 3) * np.array([1, 2, 0.7])[g]
    return Features([x + z / 10, x, z], [g], [4]), mean + sd * rng.normal(size=n), mean, sd


def fit_distribution(*sample):
    return ResidualDistribution.fit(ResidualSample(*sample))


def take_rows(features, rows):
    numbers, codes = ([column[rows] for column in part] for part in features[:2])
    return Features(numbers, codes, features.levels)


def compute_coverage(table, features, errors):
    lower, upper = table.compute_quantiles(features, [0.05, 0.95])
    return np.mean((lower <= errors) & (errors <= upper))


@pytest.fixture(scope="module")
def table():
    return fit_distribution(*simulate_residuals(20_000)[:2])


@pytest.mark.parametrize("probability", [0.005, 0.05, 0.25, 0.5, 0.9, 0.975])
def test_conditional_quantiles_match_true_values(table, probability):
    new, _, mean, sd = simulate_residuals(2_000, seed=1)
    true_probabilities = stats.norm.cdf(table.compute_quantiles(new, [probability])[0], mean, sd)
    assert np.mean(abs(true_probabilities - probability)) < 0.05 * np.sqrt(
        probability * (1 - probability)
    )


def test_conditional_expectations_match_true_values(table):
    new, _, mean, sd = simulate_residuals(2_000, seed=1)
    assert (
        np.mean(abs(table.compute_expectation(new, np.exp) / np.exp(mean + sd**2 / 2) - 1)) < 0.015
    )
    assert np.mean(abs(table.compute_expectation(new, np.square) / (mean**2 + sd**2) - 1)) < 0.06


def test_binary_response_has_bernoulli_variance():
    rng = np.random.default_rng(0)
    p = rng.uniform(0.05, 0.95, 20_000)
    fitted = fit_distribution(Features([p], [], []), (rng.uniform(size=len(p)) < p) - p)
    grid = np.linspace(0.15, 0.85, 8)
    actual = fitted.compute_expectation(Features([grid], [], []), np.square)
    np.testing.assert_allclose(actual, grid * (1 - grid), rtol=0.1)


def test_small_sample_gives_conformal_order_statistics():
    errors = np.random.default_rng(0).normal(size=19)
    features = Features([np.arange(19.0)], [], [])
    # Halfway between ranks, because the table's grid rounds off the corner at each rank.
    probabilities = np.array([2.5, 10.5, 17.5]) / 20
    actual = fit_distribution(features, errors).compute_quantiles(features, probabilities)[:, 0]
    np.testing.assert_allclose(
        actual, np.quantile(errors, probabilities, method="weibull"), atol=0.005
    )


def test_tail_beyond_sample_warns_and_extrapolates():
    features, errors, *_ = simulate_residuals(19)
    fitted = fit_distribution(features, errors)
    with warnings.catch_warnings(action="error"):
        fitted.warn_of_short_tails([0.05, 0.95])
    with pytest.warns(hm.HatmatrixWarning, match="199 rows"):
        fitted.warn_of_short_tails([0.5, 0.995])
    lower, upper = fitted.compute_quantiles(features, [0.005, 0.995])[:, 0]
    assert lower < 1.5 * errors.min()
    assert upper > 1.5 * errors.max()


def test_factor_scales_quantiles_about_location(table):
    new = simulate_residuals(50, seed=1)[0]
    unscaled, doubled, centre = (
        table.compute_quantiles(new, [0.05, 0.95], factor=np.full(50, factor))
        for factor in (1, 2, 0)
    )
    np.testing.assert_allclose(doubled - centre, 2 * (unscaled - centre))
    np.testing.assert_allclose(centre[0], table.compute_quantiles(new, [0.5])[0], atol=0.05)


def test_single_row_batch_and_kernel_agree(table):
    new = simulate_residuals(1_500, seed=1)[0]
    new.numbers[1][:2] = -1e300, 1e300
    together = table.compute_quantiles(new, PROBABILITIES)
    for i in range(5):
        single_row = table.compute_quantiles(take_rows(new, [i]), PROBABILITIES[2:3])
        assert single_row[0, 0] == together[2, i]
    strided = take_rows(new, slice(None, None, -2))
    with declare_workload(10**9):
        compiled = table.compute_quantiles(strided, PROBABILITIES)
    np.testing.assert_allclose(compiled, together[:, ::-2], rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("n", [25, 300, 6_000])
@pytest.mark.parametrize("grouped", [False, True])
def test_fit_is_invariant_to_units_offsets_and_row_order(n, grouped):
    features, errors, *_ = simulate_residuals(n)
    errors, groups = errors.round(1), np.arange(n) // 3 if grouped else None
    expected = fit_distribution(features, errors, groups)
    order = np.random.default_rng(1).permutation(n)
    changes = zip(features.numbers, [1e12, 7.3, 1e-10], [0, 1e4, -3e-9], strict=True)
    moved = take_rows(features._replace(numbers=[a * x + b for x, a, b in changes]), order)
    actual = fit_distribution(moved, 1e12 * errors[order], -groups[order] if grouped else None)
    np.testing.assert_allclose(
        actual.compute_quantiles(moved, PROBABILITIES) / 1e12,
        expected.compute_quantiles(features, PROBABILITIES)[:, order],
        atol=1e-7,
    )
    np.testing.assert_allclose(
        actual.compute_expectation(moved, np.square) / 1e24,
        expected.compute_expectation(features, np.square)[order],
        1e-6,
    )


def test_duplicated_rows_do_not_overfit():
    copies = np.repeat(np.arange(200), 10)
    new, new_errors, *_ = simulate_residuals(5_000, seed=99)
    actual = []
    for seed in range(10):
        features, errors, *_ = simulate_residuals(200, seed)
        fitted = fit_distribution(take_rows(features, copies), errors[copies], copies)
        actual.append(compute_coverage(fitted, new, new_errors))
    assert 0.88 < np.mean(actual) < 0.92


def test_new_clusters_are_covered_at_true_width():
    rng = np.random.default_rng(0)

    def clusters(count, size):
        ids = np.repeat(np.arange(count), size)
        errors = (rng.normal(size=count)[ids] + rng.normal(size=len(ids))) / np.sqrt(2)
        return Features(list(rng.normal(size=(3, count))[:, ids]), [], []), errors, ids

    new, errors, _ = clusters(5_000, 1)
    tables = [fit_distribution(*clusters(40, 25)) for _ in range(10)]
    assert 0.88 < np.mean([compute_coverage(t, new, errors) for t in tables]) < 0.92
    assert (
        np.mean([np.diff(t.compute_quantiles(new, [0.05, 0.95]), axis=0) for t in tables])
        < 1.1 * 3.29
    )


def test_clusters_equal_to_factor_get_own_scales():
    features, errors, *_ = simulate_residuals(2_000)
    fitted = fit_distribution(features, errors, features.codes[0])
    new, new_errors, *_ = simulate_residuals(20_000, seed=1)
    noisy = new.codes[0] == 1
    assert compute_coverage(fitted, take_rows(new, noisy), new_errors[noisy]) > 0.87


def test_relevant_feature_is_selected_among_hundreds():
    rng = np.random.default_rng(0)
    x, new = rng.normal(size=(2, 300, 5_000))
    fitted = fit_distribution(Features(x, [], []), np.exp(x[200] / 2) * rng.normal(size=5_000))
    probabilities = stats.norm.cdf(
        fitted.compute_quantiles(Features(new, [], []), [0.95]) / np.exp(new[200] / 2)
    )
    assert np.mean(abs(probabilities - 0.95)) < 0.015


SHAPES = {
    "constant": lambda rng, n: np.zeros(n),
    "binary": lambda rng, n: rng.integers(2, size=n),
    "rare": lambda rng, n: 1.0 * (np.arange(n) == 0),
    "rounding": lambda rng, n: 1 + rng.integers(3, size=n) * 2.0**-52,
    "single precision": lambda rng, n: rng.normal(size=n).astype(np.float32),
    "outliers": lambda rng, n: rng.standard_cauchy(n) ** 5,
    "tiny": lambda rng, n: 1e-120 * rng.normal(size=n),
}
shapes = st.sampled_from(list(SHAPES))


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    st.sampled_from([1, 2, 3, 29, 30, 31, 100, 400]),
    st.lists(shapes, min_size=1, max_size=3),
    shapes,
    st.sampled_from([1, 2, 500]),
    st.sampled_from([None, 1, 2, 50]),
    st.integers(0, 99),
)
def test_any_sample_gives_finite_sorted_quantiles_that_round_trip(
    n, columns, error_term, levels, groups, seed
):
    rng = np.random.default_rng(seed)
    numbers = [SHAPES[name](rng, n) for name in columns]
    features = Features(numbers, [rng.integers(levels, size=n)], [levels])
    ids = None if groups is None else rng.geometric(1 / groups, n)
    leverage = rng.choice([0, 0.1, 1], n, p=[0.5, 0.48, 0.02]) if seed % 2 else None
    fitted = fit_distribution(features, SHAPES[error_term](rng, n).astype(float), ids, leverage)
    quantiles, squares = (
        fitted.compute_quantiles(features, PROBABILITIES),
        fitted.compute_expectation(features, np.square),
    )
    assert np.isfinite(quantiles).all()
    assert np.isfinite(squares).all()
    assert (np.diff(quantiles, axis=0) >= 0).all()
    record = json.loads(json.dumps(fitted.to_record(), allow_nan=False))
    loaded = ResidualDistribution.from_record(record, len(numbers), [levels])
    for other in loaded, pickle.loads(pickle.dumps(fitted)):
        np.testing.assert_array_equal(other.compute_quantiles(features, PROBABILITIES), quantiles)
        np.testing.assert_array_equal(other.compute_expectation(features, np.square), squares)


def test_exact_fit_has_zero_width():
    features = simulate_residuals(100)[0]
    fitted = fit_distribution(features, np.zeros(100))
    assert not fitted.compute_quantiles(features, PROBABILITIES).any()
    np.testing.assert_allclose(fitted.compute_expectation(features, np.exp), 1)


def test_record_size_is_bounded(table):
    assert len(json.dumps(table.to_record())) < 15_000


def iter_paths(node, path=()):
    yield path
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else (0, -1)[: len(node)]:
            yield from iter_paths(node[key], (*path, key))


@pytest.mark.parametrize("corruption", ["1", True, float("nan"), 10**400, {"a": 1}, [[1.0], 2]])
def test_corrupt_record_is_rejected(table, corruption):
    record = table.to_record()
    correction = {"axes": [[0, None], [1, [0.5]]], "values": np.zeros((3, 8)).tolist()}
    record["envelope"]["corrections"] = record["moments"]["corrections"] = [correction]
    record = json.loads(json.dumps(record))
    ResidualDistribution.from_record(record, 3, [4])
    for path in iter_paths(record):
        holder = {"root": copy.deepcopy(record)}
        node, key = holder, "root"
        for step in path:
            node, key = node[key], step
        node[key] = corruption
        with pytest.raises(ValueError, match="residual model"):
            ResidualDistribution.from_record(holder["root"], 3, [4])


@pytest.mark.parametrize(("numbers", "levels"), [(1, [4]), (3, []), (3, [5])])
def test_record_of_other_design_is_rejected(table, numbers, levels):
    with pytest.raises(ValueError, match="residual model"):
        ResidualDistribution.from_record(table.to_record(), numbers, levels)


def test_unsorted_knots_and_scores_are_rejected(table):
    for part in lambda r: r["scores"], lambda r: r["envelope"]["pieces"][0]["knots"]:
        record = table.to_record()
        part(record).reverse()
        with pytest.raises(ValueError, match="residual model"):
            ResidualDistribution.from_record(record, 3, [4])


@pytest.mark.parametrize("corrected", [[0], [5], [1, 4], [0, 1, 3], [2], []])
def test_numeric_correction_matches_table_lookup(corrected):
    edges, x, values = np.arange(5.0), np.arange(-1, 5.5, 0.5), np.zeros((3, 6))
    values[0, corrected] = 1 + np.array(corrected)
    model = AdditiveModel(np.zeros(3), [], [(Partition([Axis(0, edges)], []), values)])
    actual = model.evaluate(Features([x], [], []))[0]
    np.testing.assert_array_equal(actual, values[0, np.digitize(x, edges)])
