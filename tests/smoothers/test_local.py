"""KNN, Kernel and KernelRidge against dense implementations of their definitions."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hatmatrix as hm
from hatmatrix.engine import dispatch
from hatmatrix.formula.design_builder import build_model_frame
from hatmatrix.prediction.new_rows import NewRows
from hatmatrix.smoothers import in_memory
from hatmatrix.smoothers.local import kernel, neighbor_index

IN_MEMORY_SMOOTHERS = ["KNN", "Kernel", "KernelRidge", "Tree", "Forest", "Network"]


def predict_values(fit, new):
    return fit.predict(new)["prediction"].to_numpy()


def get_column(fit, name):
    return fit.observations()[name].to_numpy()


def simulate_data(n, width, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 4, (n, width))
    y = np.sin(2 * x[:, 0]) + x[:, -1] + 0.2 * rng.normal(size=n)
    return {"X": x, "y": y, "w": rng.uniform(0.2, 3, n)}


def compute_neighbor_weights(squared_distances, k, w):
    """Distances are integers or all distinct, so ties are exact."""
    edge = np.sort(squared_distances)[k - 1]
    is_closer, is_tied = squared_distances < edge, squared_distances == edge
    weights = w * (is_closer + is_tied * (k - is_closer.sum()) / is_tied.sum())
    return weights / weights.sum()


def compute_polynomial_weights(x, w, query, degree, bandwidth):
    offsets = x - query
    products = itertools.chain.from_iterable(
        itertools.combinations_with_replacement(range(x.shape[1]), d) for d in range(degree + 1)
    )
    terms = np.column_stack([offsets[:, list(p)].prod(axis=1) for p in products])
    root = np.sqrt(w * np.exp(-0.5 * ((offsets / bandwidth) ** 2).sum(axis=1)))
    return np.linalg.pinv(terms * root[:, None])[0] * root


@settings(max_examples=60)
@given(st.lists(st.integers(0, 6), min_size=2, max_size=25), st.integers(1, 24), st.integers(0, 99))
def test_tied_neighbors_share_remaining_weight(steps, k, seed):
    steps, rng = np.array(steps), np.random.default_rng(seed)
    n, k = len(steps), min(k, len(steps) - 1)
    y, w = rng.normal(size=n), rng.uniform(0.1, 5, n)
    # Tenths on a large offset are not evenly spaced in binary, yet they must tie.
    fit = hm.smooth("y ~ x", {"x": 1e6 + steps / 10, "y": y, "w": w}, hm.KNN(k), weights="w")
    halves = np.arange(13)
    expected = np.array(
        [compute_neighbor_weights((2 * steps - query) ** 2, k, w) for query in halves]
    )
    new = {"x": 1e6 + halves / 20}
    np.testing.assert_allclose(fit.prediction_weights(new), expected, atol=1e-12)
    np.testing.assert_allclose(predict_values(fit, new), expected @ y, atol=1e-12)
    np.testing.assert_allclose(get_column(fit, "leverage"), expected[2 * steps, np.arange(n)])
    for i, error in enumerate(get_column(fit, "loo_residual")):
        rest = np.arange(n) != i
        weights = compute_neighbor_weights((steps[rest] - steps[i]) ** 2, k, w[rest])
        assert error == pytest.approx(y[i] - weights @ y[rest], abs=1e-10)


@pytest.mark.parametrize("width", [3, 14])
def test_neighbors_use_standardized_distance(width, engine):
    data, new = simulate_data(200, width), simulate_data(20, width, 1)
    for each in (data, new):
        each["X"] *= 10.0 ** np.arange(width)
    fit = hm.smooth("y ~ X", data, hm.KNN(7), weights="w")
    distances = (((new["X"][:, None] - data["X"]) / data["X"].std(axis=0)) ** 2).sum(axis=2)
    expected = [compute_neighbor_weights(row, 7, data["w"]) for row in distances]
    np.testing.assert_allclose(fit.prediction_weights(new), expected, atol=1e-12)


@pytest.mark.parametrize("degree", [0, 1, 2])
@pytest.mark.parametrize("bandwidth", [[0.1], [0.5, 1.5]])
def test_kernel_equals_pointwise_weighted_least_squares(degree, bandwidth):
    data, new = simulate_data(300, len(bandwidth)), simulate_data(15, len(bandwidth), 1)
    x, y, w = data["X"], data["y"], data["w"]
    fit = hm.smooth("y ~ X", data, hm.Kernel(degree, bandwidth), weights="w")
    expected = np.array(
        [compute_polynomial_weights(x, w, query, degree, bandwidth) for query in new["X"]]
    )
    np.testing.assert_allclose(fit.prediction_weights(new), expected, atol=1e-8)
    np.testing.assert_allclose(predict_values(fit, new), expected @ y, atol=1e-8)
    for i, error in enumerate(get_column(fit, "loo_residual")[:10]):
        weights = compute_polynomial_weights(x, w * (np.arange(300) != i), x[i], degree, bandwidth)
        assert error == pytest.approx(y[i] - weights @ y, abs=1e-8)


@pytest.mark.parametrize("degree", [0, 1, 2])
def test_kernel_loo_is_exact_for_isolated_rows(degree):
    rng = np.random.default_rng(4)
    data = {"x": rng.lognormal(0, 2, 30), "y": rng.normal(size=30), "w": rng.lognormal(0, 2, 30)}
    smoother = hm.Kernel(degree, 0.5)
    errors = get_column(hm.smooth("y ~ x", data, smoother, weights="w"), "loo_residual")
    for i in range(30):
        rest = {name: np.delete(values, i) for name, values in data.items()}
        (actual,) = predict_values(
            hm.smooth("y ~ x", rest, smoother, weights="w"), {"x": data["x"][[i]]}
        )
        assert errors[i] == pytest.approx(data["y"][i] - actual, abs=1e-5)


@pytest.mark.parametrize("degree", [0, 1, 2])
@pytest.mark.parametrize("n", [100, 6_000])
def test_kernel_prediction_is_bounded_in_empty_regions(degree, n):
    rng = np.random.default_rng(0)
    x = rng.random(n) + 100 * (np.arange(n) % 2)
    y = (x > 50) + 0.1 * rng.normal(size=n)
    fit = hm.smooth("y ~ x", {"x": x, "y": y}, hm.Kernel(degree, 0.05))
    new = {"x": np.append(np.linspace(-5, 105, 1_101), [-1e9, 1e100])}
    actual = predict_values(fit, new)
    assert np.abs(actual - 0.5).max() < 1.5
    assert actual[[250, 850]] == pytest.approx([0, 1], abs=0.35)


def test_infinite_bandwidth_equals_ols_with_factors(table_b):
    wide = hm.Kernel(bandwidth={"x": np.inf, "g": np.inf})
    actual = predict_values(hm.smooth("y ~ x + g", table_b, wide, weights="w"), table_b)
    np.testing.assert_allclose(
        actual, predict_values(hm.ols("y ~ x + g", table_b, weights="w"), table_b)
    )


@pytest.mark.parametrize(("degree", "width"), [(0, 1), (1, 1), (2, 1), (1, 2)])
def test_binned_kernel_matches_its_weights_and_exact_fit(degree, width):
    data, new = simulate_data(8_000, width), simulate_data(25, width, 1)
    x, y, w = data["X"], data["y"], data["w"]
    fit = hm.smooth("y ~ X", data, hm.Kernel(degree, 0.2), weights="w")
    assert "bins" in repr(fit)
    np.testing.assert_allclose(fit.prediction_weights(new) @ y, predict_values(fit, new), atol=1e-9)
    exact = [compute_polynomial_weights(x, w, query, degree, 0.2) @ y for query in new["X"]]
    np.testing.assert_allclose(predict_values(fit, new), exact, atol=0.01)
    own = fit.prediction_weights({"X": x[:20]})
    np.testing.assert_allclose(own.diagonal(), get_column(fit, "leverage")[:20], atol=1e-12)
    np.testing.assert_allclose(own @ y, get_column(fit, "fitted")[:20], atol=1e-9)


def test_binned_kernel_reproduces_polynomial():
    x = np.random.default_rng(0).normal(size=7_000)
    fit = hm.smooth("y ~ x", {"x": x + 1e4, "y": 3 * x**2 - x}, hm.Kernel(2, 0.3))
    query = np.linspace(-3, 3, 50)
    np.testing.assert_allclose(
        predict_values(fit, {"x": query + 1e4}), 3 * query**2 - query, atol=1e-7
    )


@pytest.mark.parametrize("name", ["KNN", "Kernel", "KernelRidge"])
def test_large_fit_is_invariant_to_order_units_and_saving(name, tmp_path):
    data, new = simulate_data(6_000, 1), simulate_data(50, 1, 1)
    data["X"] = data["X"].round(3)
    fit = hm.smooth("y ~ X", data, name, weights="w")
    order = np.random.default_rng(1).permutation(6_000)
    other = {"X": data["X"][order] * 37 + 1e3, "y": data["y"][order], "w": data["w"][order] * 9}
    actual = predict_values(
        hm.smooth("y ~ X", other, name, weights="w"), {"X": new["X"] * 37 + 1e3}
    )
    np.testing.assert_allclose(actual, predict_values(fit, new), atol=1e-6)
    fit.save(tmp_path / "fit.json", include_data=True)
    np.testing.assert_allclose(
        predict_values(hm.load(tmp_path / "fit.json"), new), predict_values(fit, new)
    )


@pytest.mark.parametrize("name", ["KNN", "Kernel", "KernelRidge"])
@pytest.mark.parametrize("n", [400, 8_000])
def test_outlier_does_not_cause_oversmoothing(name, n):
    data = simulate_data(n, 1)
    data["X"][0] = 1e6
    query = np.linspace(0.2, 3.8, 100)
    errors = (
        predict_values(hm.smooth("y ~ X", data, name), {"X": query[:, None]})
        - np.sin(2 * query)
        - query
    )
    assert np.sqrt(np.mean(errors**2)) < 0.1


@pytest.mark.parametrize(
    "family",
    [
        [hm.KNN(), *map(hm.KNN, range(1, 60, 2))],
        [hm.Kernel(), *(hm.Kernel(1, h) for h in np.geomspace(0.02, 2, 30))],
        [hm.Kernel(0), *(hm.Kernel(0, h) for h in np.geomspace(0.02, 2, 30))],
    ],
)
def test_tuned_rmse_is_within_one_percent_of_grid_minimum(family):
    data = simulate_data(400, 1)
    tuned, *fixed = (hm.smooth("y ~ X", data, each, weights="w").cv_rmse for each in family)
    assert tuned < 1.01 * min(fixed)


@pytest.mark.parametrize("name", ["Kernel", "KernelRidge"])
def test_irrelevant_regressor_gets_large_bandwidth(name):
    data = simulate_data(500, 3)
    widths = hm.smooth("y ~ X", data, name).smoother.bandwidth
    assert widths["X[1]"] > 3 * widths["X[0]"]


def test_kernel_ridge_solves_dual_with_unpenalized_intercept():
    data, new, bandwidth = simulate_data(80, 2), simulate_data(10, 2, 1), np.array([0.7, 2.0])
    x, y, w = data["X"], data["y"], data["w"] / data["w"].mean()

    def compute_weights(rows, query):
        def compute_gram(a):
            return np.exp(-0.5 * (((a[:, None] - x[rows]) / bandwidth) ** 2).sum(axis=2))

        system = np.pad(compute_gram(x[rows]) + np.diag(0.3 / w[rows]), (0, 1), constant_values=1)
        system[-1, -1] = 0
        return np.linalg.solve(system, np.vstack([compute_gram(query).T, np.ones(len(query))]))[
            :-1
        ].T

    fit = hm.smooth("y ~ X", data, hm.KernelRidge(0.3, bandwidth), weights="w")
    every = np.arange(80)
    np.testing.assert_allclose(
        fit.prediction_weights(new), compute_weights(every, new["X"]), atol=1e-7
    )
    refitted = [compute_weights(every != i, x[[i]])[0] @ y[every != i] for i in every]
    np.testing.assert_allclose(get_column(fit, "loo_residual"), y - refitted, atol=1e-7)


def test_low_rank_kernel_ridge_approximates_exact_fit():
    data, new = simulate_data(600, 2), simulate_data(50, 2, 1)
    exact, low = (hm.smooth("y ~ X", data, hm.KernelRidge(0.1, 1.0, k)) for k in (600, 100))
    assert "100 centres" in repr(low)
    np.testing.assert_allclose(predict_values(low, new), predict_values(exact, new), atol=0.01)


@pytest.mark.parametrize("smoother", [hm.KNN(), hm.KNN(4), hm.KNN(8), hm.Kernel(), hm.Kernel(0, 1)])
def test_tied_rows_are_invariant_to_order(smoother):
    x = np.repeat([1, 2, 3], 6)
    y = 10 * x + np.tile([-3, -2, -1, 1, 2, 3], 3)
    new = {"x": [1, 1.5, 2, 2.5, 3]}
    orders = [np.random.default_rng(seed).permutation(18) for seed in range(4)]
    fits = [hm.smooth("y ~ x", {"x": x[k], "y": y[k]}, smoother) for k in orders]
    for fit in fits:
        np.testing.assert_allclose(
            predict_values(fit, new), predict_values(fits[0], new), atol=1e-9
        )
        assert predict_values(fit, new)[2] == pytest.approx(20)
        assert fit.cv_rmse == pytest.approx(fits[0].cv_rmse)


@pytest.mark.parametrize("name", IN_MEMORY_SMOOTHERS)
def test_fit_is_invariant_to_weight_scale(name):
    data = {"x": np.arange(30), "y": np.sin(np.arange(30) / 2)}
    new = {"x": np.arange(59) / 2}
    plain = predict_values(hm.smooth("y ~ x", data, name), new)
    for w in (0.01, 100):
        fit = hm.smooth("y ~ x", {**data, "w": np.full(30, w)}, name, weights="w")
        np.testing.assert_allclose(predict_values(fit, new), plain, atol=1e-6)


@pytest.mark.parametrize("name", ["KNN", "Kernel", "KernelRidge"])
@pytest.mark.parametrize("formula", ["y ~ X + g", "y ~ X * g", "y ~ X + g:h"])
def test_fit_is_invariant_to_reference_level(name, formula, engine):
    rng, data = np.random.default_rng(2), simulate_data(120, 1)
    codes, data["h"] = rng.integers(10 if "*" in formula else 4, size=120), ["p", "q"] * 60
    data["y"] += codes % 3
    actual = []
    for labels in ("abcdefghij", "jihgfedcba"):
        named = {**data, "g": np.array(list(labels))[codes]}
        actual.append(predict_values(hm.smooth(formula, named, name), named))
    np.testing.assert_allclose(*actual, atol=1e-6)


@pytest.mark.parametrize("name", IN_MEMORY_SMOOTHERS)
def test_dropped_rows_keep_remaining_rows_aligned(name):
    data = simulate_data(60, 1)
    data["y"][3], data["w"][10] = np.nan, 0
    kept = {key: np.delete(values, [3, 10], axis=0) for key, values in data.items()}
    fit, clean = (hm.smooth("y ~ X", each, name, weights="w") for each in (data, kept))
    np.testing.assert_allclose(get_column(fit, "loo_residual"), get_column(clean, "loo_residual"))
    np.testing.assert_allclose(fit.prediction_weights(kept), clean.prediction_weights(kept))
    lost = fit.predict({"X": np.full((2, 1), np.nan), "w": [1, 1]}, interval="prediction")
    assert lost["flag"].to_list() == ["missing"] * 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hm.KNN(0), r"\bk\b.*'0'"),
        (lambda: hm.KNN(2.5), "whole number|integer"),
        (lambda: hm.KNN(9), "8 usable rows"),
        (lambda: hm.Kernel(3), "from 0 to 2"),
        (lambda: hm.Kernel(1, -1), "positive number"),
        (lambda: hm.Kernel(1, "wide"), "positive number"),
        (lambda: hm.Kernel(1, [np.nan]), "positive number"),
        (lambda: hm.Kernel(1, [1, 2]), "2 values for 1 numeric"),
        (lambda: hm.Kernel(1, {"xx": 1}), "Did you mean 'x'"),
        (lambda: hm.KernelRidge(0), "alpha"),
        (lambda: hm.Tree(True), "leaves"),
        (lambda: hm.Forest(features=2), "fraction"),
        (lambda: hm.Network(hidden=[]), "layers"),
    ],
)
def test_invalid_settings_are_rejected(make, message, table_b):
    with pytest.raises(hm.OptionError, match=message):
        hm.smooth("y ~ x", table_b, make())


@pytest.mark.parametrize("name", IN_MEMORY_SMOOTHERS)
def test_distributed_or_oversized_data_is_rejected(name, table_b, monkeypatch):
    rows = build_model_frame("y ~ x", table_b)
    rows.inputs.source.is_distributed = True
    with pytest.raises(hm.LimitError, match=f"{name} needs all rows.*distributed"):
        getattr(hm, name)().fit(rows)
    monkeypatch.setattr(in_memory, "MAX_CELLS", 23)
    with pytest.raises(hm.LimitError, match="8 rows of 3 columns"):
        hm.smooth("y ~ x", table_b, name)


def test_term_and_brute_force_limits_are_enforced(monkeypatch):
    data = simulate_data(50, 12)
    with pytest.raises(hm.LimitError, match="91 terms"):
        hm.smooth("y ~ X", data, hm.Kernel(2))
    monkeypatch.setattr(neighbor_index, "MAX_BRUTE_FORCE_POINTS", 49)
    with pytest.raises(hm.LimitError, match="every pair"):
        hm.smooth("y ~ X", data, hm.KNN())


def test_few_distinct_values_are_binned_without_loss(monkeypatch):
    rng = np.random.default_rng(0)
    data = {"x": rng.integers(5, size=600), "y": rng.normal(size=600)}
    new = {"x": np.linspace(0, 4, 17)}
    exact = hm.smooth("y ~ x", data, hm.Kernel(1, 0.7))
    monkeypatch.setattr(kernel, "MAX_EXACT_ROWS", 100)
    binned = hm.smooth("y ~ x", data, hm.Kernel(1, 0.7))
    assert "5 bins" in repr(binned)
    np.testing.assert_allclose(predict_values(binned, new), predict_values(exact, new), atol=1e-10)
    assert binned.cv_rmse == pytest.approx(exact.cv_rmse)


@pytest.mark.parametrize("degree", [1, 2])
def test_kernel_is_accurate_with_collinear_terms(degree):
    data = simulate_data(300, 1)
    data |= {"twice": 2 * data["X"][:, 0], "coin": np.arange(300) % 2}
    fit = hm.smooth("y ~ X + twice + coin", data, hm.Kernel(degree, [0.5, np.inf, 1]))
    plain = hm.smooth("y ~ X + coin", data, hm.Kernel(degree, [0.5, 1]))
    np.testing.assert_allclose(predict_values(fit, data), predict_values(plain, data), atol=1e-8)
    np.testing.assert_allclose(
        fit.prediction_weights(data) @ data["y"], predict_values(fit, data), atol=1e-8
    )


@pytest.mark.parametrize("k", [1, 9, 120])
@pytest.mark.parametrize("shape", ["heavy tails", "lattice", "clusters"])
def test_compiled_search_matches_scipy(shape, k, monkeypatch):
    rng = np.random.default_rng(k)
    x = {
        "heavy tails": rng.standard_cauchy((1_500, 2)),
        "lattice": rng.integers(12, size=(1_500, 3)),
        "clusters": rng.integers(3, size=(1_500, 1)) + 1e-6 * rng.normal(size=(1_500, 2)),
    }[shape]
    data, new = {"X": x, "y": rng.normal(size=1_500)}, {"X": np.vstack([x[:99] + 0.5, x[:9] * 1e4])}
    actual = []
    for cells in (10**9, 0):
        monkeypatch.setattr(dispatch, "KERNEL_MIN_CELLS", cells)
        fit = hm.smooth("y ~ X", data, hm.KNN(k))
        actual.append(np.append(predict_values(fit, new), get_column(fit, "loo_residual")))
    np.testing.assert_allclose(*actual, atol=1e-12)


@pytest.mark.parametrize(
    "smoother", [hm.KNN(9), hm.Forest(5, 3, 1), hm.Tree(30), hm.Kernel(1, 0.3), hm.Kernel(2, 0.02)]
)
def test_fit_responses_matches_weights_above_memory_limit(smoother, monkeypatch, engine):
    monkeypatch.setattr(in_memory, "MAX_RESPONSE_SUMS", 0)
    monkeypatch.setattr(kernel, "MAX_EXACT_ROWS", 0)
    data, new = simulate_data(1_200, 1), simulate_data(12, 1, 1)
    others = np.random.default_rng(0).normal(size=(1_200, 3))
    fit = hm.smooth("y ~ X", data, smoother, weights="w")
    refitted = fit.operator.fit_responses(lambda block: others[block.row_indices])
    (actual,) = NewRows(fit.operator, new).map_blocks(lambda rows: refitted(rows.matrix))
    np.testing.assert_allclose(actual, fit.prediction_weights(new) @ others, atol=1e-8)


def test_knn_pair_limit_is_enforced():
    with pytest.raises(hm.LimitError, match="Lower k"):
        hm.smooth("y ~ X", simulate_data(30_000, 1), hm.KNN(20_000))
