"""The contract that every smoother satisfies."""

import pickle
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

import hatmatrix as hm
from hatmatrix.prediction.new_rows import NewRows
from hatmatrix.smoothers.registry import list_smoothers


class Contract(NamedTuple):
    """`refit_settings` holds settings under which a refit without one row changes nothing else."""

    is_deterministic: bool = True  # whether it uses no randomness
    needs_rows: bool = False
    refit_settings: dict | None = None


# Ridge and Spline learn scales and knots from the rows: test_penalized.py holds those fixed.
CONTRACTS = {
    "Constant": Contract(refit_settings={}),
    "Linear": Contract(refit_settings={}),
    "Ridge": Contract(),
    "Spline": Contract(),
    "KNN": Contract(needs_rows=True, refit_settings={"k": 4}),
    "Kernel": Contract(needs_rows=True, refit_settings={"bandwidth": 0.8}),
    "KernelRidge": Contract(needs_rows=True),
    "Tree": Contract(is_deterministic=False, needs_rows=True),
    "Forest": Contract(is_deterministic=False, needs_rows=True),
    "Boosting": Contract(is_deterministic=False),
    "Network": Contract(is_deterministic=False, needs_rows=True),
}
FORMULA = "y ~ a + b + g"


def simulate_rows(n, seed):
    rng = np.random.default_rng(seed)
    a, b, g = rng.uniform(0, 6, n), rng.normal(size=n), rng.choice(list("uvw"), n)
    y = 2 * np.sin(a) + b + (g == "v") + 0.3 * rng.normal(size=n)
    return {"a": a, "b": b, "g": g, "w": rng.uniform(0.5, 2, n), "y": y}


TRAIN, NEW = simulate_rows(150, 0), simulate_rows(60, 1)


def take_rows(data, indices):
    return {column: values[indices] for column, values in data.items()}


def predict_values(fit, new=NEW):
    return fit.predict(new)["prediction"].to_numpy()


@cache
def fit_cached(name, weights="w"):
    return hm.smooth(FORMULA, TRAIN, name, weights=weights)


@pytest.fixture(params=CONTRACTS)
def name(request):
    return request.param


def test_every_smoother_has_a_contract():
    assert set(CONTRACTS) == {kind.__name__ for kind in list_smoothers()}


@pytest.mark.parametrize("weights", [None, "w"])
def test_weights_sum_to_one_and_reproduce_prediction(name, weights):
    fit = fit_cached(name, weights)
    actual = fit.prediction_weights(NEW)
    np.testing.assert_allclose(actual @ TRAIN["y"], predict_values(fit), atol=1e-8)
    np.testing.assert_allclose(actual.sum(axis=1), 1, atol=1e-8)


def test_hat_diagonal_is_leverage_and_trace_is_effective_df(name):
    fit = fit_cached(name)
    hat, table = fit.prediction_weights(TRAIN), fit.observations()
    np.testing.assert_allclose(table["leverage"], hat.diagonal(), atol=1e-8)
    np.testing.assert_allclose(table["fitted"], hat @ TRAIN["y"], atol=1e-8)
    assert fit.effective_df == pytest.approx(hat.trace())


def test_cv_rmse_at_fixed_settings_is_rms_of_held_out_residuals(name):
    fit = hm.smooth(FORMULA, TRAIN, fit_cached(name).smoother, weights="w")
    errors = fit.observations()["loo_residual"].to_numpy()
    assert fit.cv_rmse == pytest.approx(np.average(errors**2, weights=TRAIN["w"]) ** 0.5)


def test_unscaled_variance_is_sum_of_squared_weights(name):
    fit = fit_cached(name)
    (spread,) = NewRows(fit.operator, NEW).map_blocks(
        lambda new: fit.operator.compute_unscaled_variance(new.matrix)
    )
    np.testing.assert_allclose(spread, fit.prediction_weights(NEW) ** 2 @ (1 / TRAIN["w"]), 1e-6)


@pytest.mark.parametrize(
    "name", [k for k, contract in CONTRACTS.items() if contract.refit_settings is not None]
)
def test_leave_one_out_equals_refitting(name):
    data, smoother = simulate_rows(25, 2), getattr(hm, name)(**CONTRACTS[name].refit_settings)
    refitted = [
        predict_values(
            hm.smooth("y ~ a", take_rows(data, np.arange(25) != i), smoother, weights="w"),
            take_rows(data, [i]),
        )[0]
        for i in range(25)
    ]
    actual = hm.smooth("y ~ a", data, smoother, weights="w").observations()["loo_residual"]
    np.testing.assert_allclose(actual, data["y"] - refitted, atol=1e-8)


def test_fit_is_invariant_to_units(name):
    def rescale_units(data):
        changed = {"a": data["a"] * 1e6 - 3e7, "b": data["b"] * 1e-5, "w": data["w"] * 0.01}
        return {**data, **changed, "y": data["y"] * 1e3 + 5e4}

    fit = hm.smooth(FORMULA, rescale_units(TRAIN), name, weights="w")
    actual = (predict_values(fit, rescale_units(NEW)) - 5e4) / 1e3
    np.testing.assert_allclose(actual, predict_values(fit_cached(name)), atol=1e-6)
    assert fit.cv_rmse == pytest.approx(1e3 * fit_cached(name).cv_rmse, 1e-6)


@pytest.mark.parametrize(
    "name", [k for k, contract in CONTRACTS.items() if contract.is_deterministic]
)
def test_fit_is_invariant_to_row_order(name):
    shuffled = take_rows(TRAIN, np.random.default_rng(3).permutation(150))
    fit = hm.smooth(FORMULA, shuffled, name, weights="w")
    np.testing.assert_allclose(predict_values(fit), predict_values(fit_cached(name)), atol=1e-7)


@pytest.mark.parametrize("engine", ["kernels"], indirect=True)
def test_fit_is_invariant_to_block_size_and_kernels(name, request, engine):
    actual = hm.smooth(FORMULA, TRAIN, name, weights="w")
    answers = predict_values(actual), actual.cv_rmse, actual.effective_df
    request.getfixturevalue("monkeypatch").undo()
    fit = fit_cached(name)
    for answer, expected in zip(
        answers, (predict_values(fit), fit.cv_rmse, fit.effective_df), strict=True
    ):
        np.testing.assert_allclose(answer, expected, atol=1e-6)


def test_saved_fit_gives_equal_predictions(name, tmp_path):
    fit, path = fit_cached(name), tmp_path / "model.json"
    fit.save(path, include_data=CONTRACTS[name].needs_rows)
    loaded = hm.load(path)
    before, after = (each.predict(NEW, interval="prediction") for each in (fit, loaded))
    for column in ("prediction", "lower", "upper"):
        np.testing.assert_allclose(after[column], before[column], atol=1e-9)
    assert after["flag"].to_list() == before["flag"].to_list()
    assert (repr(loaded), loaded.smoother) == (repr(fit), fit.smoother)


def test_tuned_settings_reproduce_fit(name):
    settings = pickle.loads(pickle.dumps(fit_cached(name).smoother))
    again = hm.smooth(FORMULA, TRAIN, settings, weights="w")
    np.testing.assert_allclose(predict_values(again), predict_values(fit_cached(name)), atol=1e-6)


@pytest.mark.parametrize(
    ("interval", "method"), [("prediction", None), ("prediction", "bootstrap")]
)
def test_prediction_intervals_cover_new_rows(name, interval, method):
    table = fit_cached(name).predict(NEW, interval=interval, method=method, level=0.9)
    lower, upper = table["lower"].to_numpy(), table["upper"].to_numpy()
    assert (lower < upper).all()
    assert np.mean((lower < NEW["y"]) & (NEW["y"] < upper)) > 0.75


def test_fit_responses_matches_weights(name):
    fit, others = fit_cached(name), np.random.default_rng(0).normal(size=(150, 3))
    refitted = fit.operator.fit_responses(lambda block: others[block.row_indices])
    (actual,) = NewRows(fit.operator, NEW).map_blocks(lambda new: refitted(new.matrix))
    np.testing.assert_allclose(actual, fit.prediction_weights(NEW) @ others, atol=1e-8)


def test_extrapolated_missing_and_unseen_rows_are_flagged(name):
    new = {"a": [3, 60, np.nan, 3], "b": [0, 0, 0, 0], "g": ["u", "u", "u", "q"]}
    with pytest.warns(hm.HatmatrixWarning, match="never saw"):
        table = fit_cached(name).predict(new)
    assert table["flag"].to_list() == [None, "extrapolation", "missing", "unseen level"]
    assert table["prediction"].is_null().to_list() == [False, False, True, True]


def test_explain_lists_largest_weights(name):
    fit, new = fit_cached(name), take_rows(NEW, [0])
    largest = np.sort(np.abs(fit.prediction_weights(new)[0]))[::-1]
    actual = np.abs(fit.explain(new, top=2)["weight"].to_numpy())
    assert len(actual) == 2
    np.testing.assert_allclose(actual, largest[:2])


def test_offset_is_subtracted_and_added_to_predictions(name):
    shifted = {**TRAIN, "y": TRAIN["y"] + 4 * TRAIN["w"]}
    fit = hm.smooth(f"{FORMULA} + offset(4 * w)", shifted, name, weights="w")
    np.testing.assert_allclose(
        predict_values(fit), predict_values(fit_cached(name)) + 4 * NEW["w"], atol=1e-6
    )


@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ g", "y ~ x + c", "c ~ x"])
@pytest.mark.parametrize("size", [1, 2, 8])
def test_tiny_and_constant_data_are_fitted(name, formula, size, table_b):
    data = {k: v[:size] for k, v in {**table_b, "c": [0.1] * 8}.items()}
    response = np.array(data[formula[0]])
    actual = predict_values(hm.smooth(formula, data, name), data)
    assert np.abs(actual - response.mean()).max() <= np.ptp(response) + 1e-9


@pytest.mark.parametrize("weights", [None, "w"])
def test_counts_equal_repeated_rows(name, weights, tmp_path):
    counts = np.random.default_rng(4).integers(0, 4, 60)
    data = take_rows(TRAIN, np.arange(60)) | {"count": counts}
    rows = np.repeat(np.arange(60), counts)
    fit = hm.smooth(FORMULA, data, name, weights=weights, counts="count")
    expected = hm.smooth(FORMULA, take_rows(data, rows), name, weights=weights)
    for statistic in ("n", "cv_rmse", "effective_df"):
        assert getattr(fit, statistic) == pytest.approx(getattr(expected, statistic), 1e-6)
    summed = np.add.reduceat(expected.prediction_weights(NEW), np.unique(rows, True)[1], axis=1)
    np.testing.assert_allclose(fit.prediction_weights(NEW), summed, atol=1e-7)
    assert len(fit.observations()) == np.count_nonzero(counts)
    fit.save(tmp_path / "model.json", include_data=True)
    for model in (fit, hm.load(tmp_path / "model.json")):
        np.testing.assert_allclose(predict_values(model), predict_values(expected), atol=1e-7)
    if not fit.operator.mean_interval_refusal:
        errors = [
            NewRows(operator, NEW).map_blocks(
                lambda new, operator=operator: operator.estimate_mean_squared_error(new.matrix, 0.1)
            )
            for operator in (fit.operator, expected.operator)
        ]
        np.testing.assert_allclose(*errors, rtol=1e-5)
