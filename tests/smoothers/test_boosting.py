"""Boosting against scikit-learn's own predictions and a dense hat matrix; binned trees."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from public import table
from sklearn.ensemble import HistGradientBoostingRegressor

import hatmatrix as hm
from hatmatrix.serialization import model_file
from hatmatrix.smoothers.learned import boosting_weights, tree


def simulate_rows(n, seed=0):
    """Each number has under 255 values, so that scikit-learn bins them as we do."""
    rng = np.random.default_rng(seed)
    a, b, g = rng.integers(40, size=n), rng.integers(25, size=n), rng.integers(7, size=n)
    y = np.sin(a / 5) * (g % 3) + b / 10 + 0.3 * rng.normal(size=n)
    levels, w = pd.Categorical.from_codes(g, list("tuvwxyz")), rng.choice([0.5, 1, 2], n)
    return pd.DataFrame({"a": a, "g": levels, "b": b, "w": w, "y": y})


FORMULA, TRAIN = "y ~ a + g + b", simulate_rows(400)
SETTINGS = hm.Boosting(trees=12, learning_rate=0.3, leaves=6, min_leaf=15)


def fit_peer(weights=None):
    peer = HistGradientBoostingRegressor(
        max_iter=12, learning_rate=0.3, max_leaf_nodes=6, min_samples_leaf=15
    )
    return peer.fit(TRAIN[["a", "g", "b"]], TRAIN.y, weights)


@pytest.mark.parametrize("weights", [None, "w"])
def test_predictions_match_sklearn(weights, engine):
    fit, new = hm.smooth(FORMULA, TRAIN, SETTINGS, weights=weights), simulate_rows(200, 1)
    expected = fit_peer(weights and TRAIN.w).predict(new[["a", "g", "b"]])
    np.testing.assert_allclose(fit.predict(new).prediction, expected, atol=1e-5)


def test_hat_matrix_is_the_product_of_leaf_projections(engine):
    fit, w = hm.smooth(FORMULA, TRAIN, SETTINGS, weights="w"), TRAIN.w.to_numpy()
    stages = np.array([*fit_peer(w).staged_predict(TRAIN[["a", "g", "b"]])])
    residual_maker = np.eye(400) - w / w.sum()
    for steps in np.diff(stages, axis=0, prepend=0):
        shares_leaf = np.isclose(steps[:, None], steps, 0, 1e-9) * w
        residual_maker -= 0.3 * shares_leaf / shares_leaf.sum(1)[:, None] @ residual_maker
    hat = np.eye(400) - residual_maker
    np.testing.assert_allclose(fit.prediction_weights(TRAIN), hat, atol=1e-10)
    np.testing.assert_allclose(fit.observations().leverage, hat.diagonal(), atol=1e-10)


def test_large_fit_estimates_df_and_still_reports_exact_leverages(monkeypatch):
    exact = hm.smooth(FORMULA, TRAIN, SETTINGS, weights="w")
    monkeypatch.setattr(boosting_weights, "_MAX_EXACT_LEVERAGE_COST", 0)
    estimated = hm.smooth(FORMULA, TRAIN, SETTINGS, weights="w")
    assert 0 < abs(estimated.effective_df / exact.effective_df - 1) < 0.15
    pd.testing.assert_frame_equal(estimated.observations(), exact.observations())


def test_early_stopping_fits_few_trees_to_noise():
    fit = hm.smooth(FORMULA, TRAIN.assign(y=np.random.default_rng(3).normal(size=400)), "boosting")
    assert fit.smoother.trees <= 6
    assert fit.cv_rmse == pytest.approx(fit.constant_cv_rmse, rel=0.02)


def test_cross_validated_rmse_is_within_one_percent_of_default_sklearn():
    concrete, squares = table("modeldata", "concrete"), []
    x, y = concrete.drop(columns="compressive_strength"), concrete.compressive_strength
    folds = np.random.default_rng(0).permutation(len(y)) % 4
    for is_test in folds == np.arange(4)[:, None]:
        peer = HistGradientBoostingRegressor().fit(x[~is_test], y[~is_test]).predict(x[is_test])
        fit = hm.smooth("compressive_strength ~ .", concrete[~is_test], hm.Boosting())
        predictions = np.array([fit.predict(x[is_test]).prediction, peer])
        squares.append(np.mean((predictions - y[is_test].to_numpy()) ** 2, axis=1))
    actual, expected = np.sqrt(np.mean(squares, axis=0))
    assert actual < 1.01 * expected


def test_factor_with_more_levels_than_bins_is_saved(tmp_path):
    rng = np.random.default_rng(0)
    g = np.append(np.arange(300), rng.integers(20, size=900))
    data = {"g": g, "y": (g < 10) + 0.1 * rng.normal(size=1_200)}
    fit = hm.smooth("y ~ C(g)", data, hm.Boosting(trees=30, leaves=2))
    with pytest.warns(hm.HatmatrixWarning, match="under 5 rows"):
        fit.save(tmp_path / "model.json")
    actual = hm.load(tmp_path / "model.json").predict({"g": [3, 15, 299]})["prediction"]
    np.testing.assert_allclose(actual, [1, 0, 0], atol=0.05)


def test_loaded_fit_reproduces_observations(tmp_path):
    fit = hm.smooth(FORMULA, TRAIN[:100], "boosting")
    fit.save(tmp_path / "model.json", include_data=True)
    np.testing.assert_allclose(hm.load(tmp_path / "model.json").observations(), fit.observations())


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (["splits", "level_masks"], {"shape": [0], "values": []}),
        (["splits", "children", "values", 2], 5),
        (["splits", "coordinate", "values", 1], 3),
        (["settings", "trees"], 3),
        (["leaves", "values", 0], "nan"),
    ],
)
def test_invalid_record_is_rejected_on_load(path, value, tmp_path):
    file = tmp_path / "model.json"
    hm.smooth("y ~ g", TRAIN, hm.Boosting(trees=2, leaves=2)).save(file)
    model = json.loads(file.read_text())["model"]
    part = model["operator"]
    for key in path[:-1]:
        part = part[key]
    part[path[-1]] = value
    model_file.write(file, model)
    with pytest.raises(hm.ModelFileError, match="damaged"):
        hm.load(file)


@pytest.mark.parametrize("settings", [{"learning_rate": 0}, {"leaves": 1}, {"trees": -1}])
def test_invalid_setting_raises(settings):
    with pytest.raises(hm.OptionError, match=next(iter(settings))):
        hm.Boosting(**settings)


def test_threaded_fit_with_factors_works_in_a_process_without_pandas():
    script = """if 1:
        import sys, numpy as np, hatmatrix as hm
        x = np.arange(12_000)
        hm.smooth("y ~ x + C(g)", {"x": x, "g": x % 5, "y": x % 7}, hm.Boosting(trees=2))
        assert "pandas" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("leaves", [9, None])
def test_binned_tree_equals_exact_tree_when_grids_hold_every_value(leaves, monkeypatch):
    data = simulate_rows(2_000)
    data["a"] += np.random.default_rng(1).integers(20, size=2_000) / 20
    exact = hm.smooth("y ~ a + b", data, hm.Tree(leaves, min_leaf=20), weights="w")
    monkeypatch.setattr(tree, "_MIN_BINNED_ROWS", 0)
    binned = hm.smooth("y ~ a + b", data, hm.Tree(leaves, min_leaf=20), weights="w")
    np.testing.assert_allclose(binned.predict(data).prediction, exact.predict(data).prediction)
    assert binned.cv_rmse == pytest.approx(exact.cv_rmse, rel=0.01)
