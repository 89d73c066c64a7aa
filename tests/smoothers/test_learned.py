"""Tree, Forest and Network: prediction weights, out-of-sample RMSE and model files."""

import json
import sys

import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.tree import DecisionTreeRegressor

import hatmatrix as hm
from hatmatrix.serialization import model_file

LEARNED_SMOOTHERS = ["Tree", "Forest", "Network"]


def predict_values(fit, new):
    return fit.predict(new)["prediction"].to_numpy()


def simulate_data(n, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (n, 4))
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + 0.5 * rng.normal(size=n)
    return {"X": x, "y": y, "w": rng.choice([0.5, 1, 4], n)}


def compute_rmse(actual, data):
    return np.sqrt(np.mean((actual - data["y"]) ** 2))


@pytest.mark.parametrize("leaves", [2, 7, 25])
def test_tree_matches_sklearn_on_raw_values(leaves, engine):
    data = simulate_data(400)
    fit = hm.smooth("y ~ X", data, hm.Tree(leaves), weights="w")
    peer = DecisionTreeRegressor(max_leaf_nodes=leaves, min_samples_leaf=5, random_state=0)
    peer.fit(data["X"], data["y"], data["w"])
    np.testing.assert_allclose(predict_values(fit, data), peer.predict(data["X"]))
    leaf_indices = peer.apply(data["X"])
    weights = (leaf_indices[:, None] == leaf_indices) * data["w"]
    np.testing.assert_allclose(fit.prediction_weights(data), weights / weights.sum(1)[:, None])
    assert fit.effective_df == pytest.approx(leaves)


def test_tuned_tree_recovers_step_function():
    rng = np.random.default_rng(1)
    x = rng.random(600)
    data = {"x": x, "z": rng.random(600), "y": np.floor(3 * x) + 0.2 * rng.normal(size=600)}
    fit = hm.smooth("y ~ x + z", data, hm.Tree())
    assert 3 <= fit.smoother.leaves <= 5
    assert predict_values(fit, {"x": [0.1, 0.5, 0.9], "z": [0.5] * 3}) == pytest.approx(
        [0, 1, 2], abs=0.1
    )


def test_forest_rmse_matches_sklearn():
    data, new = simulate_data(500), simulate_data(2_000, 1)
    peer = RandomForestRegressor(random_state=0).fit(data["X"], data["y"]).predict(new["X"])
    fit = hm.smooth("y ~ X", data, hm.Forest())
    assert compute_rmse(predict_values(fit, new), new) < 1.05 * compute_rmse(peer, new)
    assert fit.prediction_weights(simulate_data(20, 2)).min() >= 0


def test_network_fits_interaction():
    data, new = simulate_data(800), simulate_data(2_000, 1)
    assert (
        compute_rmse(predict_values(hm.smooth("y ~ X", data, hm.Network()), new), new) < 0.6
    )  # noise: 0.5


@pytest.mark.parametrize("name", LEARNED_SMOOTHERS)
def test_cv_rmse_approximates_out_of_sample_rmse(name):
    new = simulate_data(3_000, 99)
    fits = [hm.smooth("y ~ X", simulate_data(500, seed), name) for seed in range(3)]
    ratio = np.mean([fit.cv_rmse / compute_rmse(predict_values(fit, new), new) for fit in fits])
    # Folds train on fewer rows, so their RMSE is biased upward.
    assert 0.95 < ratio < 1.15


@pytest.mark.parametrize(
    "smoother", [hm.Tree(100, min_leaf=1), hm.Forest(min_leaf=1), hm.Network((32, 16), 1e-3)]
)
def test_cv_rmse_exposes_overfitting(smoother):
    data = {**simulate_data(150), "y": np.random.default_rng(5).normal(size=150)}
    fit = hm.smooth("y ~ X", data, smoother)
    assert compute_rmse(predict_values(fit, data), data) < fit.constant_cv_rmse < fit.cv_rmse


@pytest.mark.parametrize("name", LEARNED_SMOOTHERS)
def test_fit_depends_on_seed_and_not_on_thread_count(name, monkeypatch):
    data, make = simulate_data(100), getattr(hm, name)
    first, other = (hm.smooth("y ~ X", data, make(seed=seed)).cv_rmse for seed in (3, 4))
    monkeypatch.setenv("HATMATRIX_THREADS", "1")
    assert hm.smooth("y ~ X", data, make(seed=3)).cv_rmse == first != other


@pytest.mark.parametrize("name", LEARNED_SMOOTHERS)
def test_model_file_loads_without_sklearn(name, tmp_path, monkeypatch):
    data, new = simulate_data(120), simulate_data(30, 1)
    fit = hm.smooth("y ~ X", data, name, weights="w")
    fit.save(tmp_path / "fit.json", include_data=True)
    for module in [module for module in sys.modules if module.startswith("sklearn")]:
        monkeypatch.setitem(sys.modules, module, None)
    loaded = hm.load(tmp_path / "fit.json")
    np.testing.assert_allclose(
        loaded.prediction_weights(new), fit.prediction_weights(new), atol=1e-12
    )
    np.testing.assert_allclose(loaded.observations(), fit.observations(), atol=1e-12)


@pytest.mark.parametrize("name", ["Tree", "Network"])
def test_tree_and_network_predict_without_training_rows(name, tmp_path):
    fit, new = hm.smooth("y ~ X", simulate_data(120), name), simulate_data(30, 1)
    fit.save(tmp_path / "fit.json")
    loaded = hm.load(tmp_path / "fit.json")
    before, after = (each.predict(new, interval="prediction")["upper"] for each in (fit, loaded))
    np.testing.assert_allclose(after, before)
    with pytest.raises(hm.NeedsRowsError):
        loaded.explain(new)


@pytest.mark.parametrize("name", ["KNN", "Kernel", "KernelRidge", "Forest"])
def test_row_dependent_fit_requires_include_data(name, table_b, tmp_path):
    with pytest.raises(hm.NeedsRowsError, match="include_data"):
        hm.smooth("y ~ x", table_b, name).save(tmp_path / "fit.json")


@pytest.mark.parametrize(
    ("smoother", "path", "value"),
    [
        (hm.Tree(6), ["trees", 0, "children", "values", 2], 0),
        (hm.Tree(6), ["trees", 1, "children", "values", 0], 10**6),
        (hm.Tree(6), ["trees", 0, "coordinate", "values", 0], 4),
        (hm.Tree(6), ["trees"], []),
        (hm.Tree(6), ["settings", "depth"], 3),
        (hm.Forest(3, 5, 1), ["splits", "roots", "values", 1], -1),
        (hm.Forest(3, 5, 1), ["splits", "threshold", "values", 0], 1e9),
        (hm.Forest(3, 5, 1), ["settings", "trees"], 10**12),
        (hm.Network(4, iterations=3), ["settings", "hidden"], [5]),
        (hm.Network(4, iterations=3), ["networks", 0, "layer 0", "values", 0], "nan"),
        (hm.Network(4, iterations=3), ["deviation", "values", 0], -1),
        (hm.KNN(3), ["k"], 10**9),
        (hm.Kernel(1, 1), ["degree"], 50),
        (hm.Kernel(1, 1), ["sharpness", "values", 0], 1e300),
        (hm.KernelRidge(1, 1), ["readout", "shares", "values", 0], -1),
    ],
)
def test_invalid_record_is_rejected_on_load(smoother, path, value, tmp_path):
    file = tmp_path / "fit.json"
    hm.smooth("y ~ X", simulate_data(60), smoother).save(file, include_data=True)
    model = json.loads(file.read_text())["model"]
    part = model["operator"]
    for key in path[:-1]:
        part = part[key]
    part[path[-1]] = value
    model_file.write(file, model)
    with pytest.raises(hm.ModelFileError, match="damaged"):
        hm.load(file)


@pytest.mark.parametrize("smoother", [hm.Tree(9, min_leaf=1), hm.Forest(5, min_leaf=1)])
def test_values_that_differ_by_rounding_leave_no_leaf_empty(smoother):
    x = np.repeat([-1.0, *(0.7 + np.arange(6) * 2.0**-53)], 10)
    fit = hm.smooth("y ~ x", {"x": x, "y": np.arange(70.0)}, smoother)
    np.testing.assert_allclose(fit.prediction_weights({"x": [*x, 2.0]}).sum(axis=1), 1)


@pytest.mark.parametrize("seed", range(4))
def test_tree_factor_splits_match_one_hot_encoding(seed):
    data, rng = simulate_data(300, seed), np.random.default_rng(seed)
    codes = rng.integers(6, size=300)
    data |= {"g": codes, "X": data["X"].round(1), "y": data["y"] + rng.normal(size=6)[codes]}
    x = np.hstack([data["X"], np.eye(6)[codes]])
    peer = DecisionTreeRegressor(max_leaf_nodes=20, min_samples_leaf=5).fit(x, data["y"], data["w"])
    fit = hm.smooth("y ~ X + C(g)", data, hm.Tree(20), weights="w")
    np.testing.assert_allclose(predict_values(fit, data), peer.predict(x))


def test_tree_fits_xor():
    a, b = np.repeat([[0, 0, 1, 1], [0, 1, 0, 1]], 5, axis=1)
    data = {"a": a, "b": b, "y": a ^ b}
    np.testing.assert_allclose(
        predict_values(hm.smooth("y ~ a + b", data, hm.Tree(4)), data), a ^ b
    )


def test_oob_residuals_use_trees_without_the_row():
    data = simulate_data(40)
    fit = hm.smooth("y ~ X", data, hm.Forest(30, 2, 1), weights="w")
    ensemble, y, w = fit.operator._ensemble, data["y"], data["w"]
    points, predictions = fit.operator.arrays.points, np.full((30, 40), np.nan)
    leaf_indices = np.array([ensemble.trees.find_leaves(points, k) for k in range(30)])
    for k, bag in enumerate(ensemble.rows.reshape(30, -1)):
        for i in set(range(40)) - set(bag):
            predictions[k, i] = np.average(
                y[bag], weights=w[bag] * (leaf_indices[k, bag] == leaf_indices[k, i])
            )
    np.testing.assert_allclose(
        fit.observations()["loo_residual"], y - np.nanmean(predictions, axis=0)
    )


@pytest.mark.parametrize("name", LEARNED_SMOOTHERS)
def test_maximum_seed_is_accepted(name):
    assert hm.smooth("y ~ X", simulate_data(30), getattr(hm, name)(seed=2**31 - 1)).cv_rmse > 0
