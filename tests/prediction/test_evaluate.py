"""`evaluate` against the same figures computed from `predict`."""

import json

import numpy as np
import pandas as pd
import pytest

import hatmatrix as hm
from hatmatrix.cli import main


def simulate_rows(n, seed=0):
    rng = np.random.default_rng(seed)
    x, g, w = rng.uniform(0, 3, n), rng.choice(list("abc"), n), rng.uniform(1, 3, n)
    y = np.exp(x + (g == "b") + 0.3 * rng.normal(size=n))
    store, count = rng.choice(["north", "south"], n), rng.integers(1, 4, n)
    return pd.DataFrame({"x": x, "g": g, "w": w, "y": y, "store": store, "count": count})


TRAIN, HOLDOUT = simulate_rows(400), simulate_rows(300, 1)
FORMULA = "log(y) ~ x + g"


def compute_scores(predicted, y, weights=None):
    errors, is_covered = predicted.prediction - y, y.between(predicted.lower, predicted.upper)
    mse, mae, bias = np.average([errors**2, errors.abs(), errors], 1, weights)
    return mse**0.5, mae, bias, is_covered.mean()


@pytest.mark.parametrize("original_units", [False, True])
@pytest.mark.parametrize("weights", [None, "w"])
def test_scores_match_predictions_overall_and_by_subgroup(weights, original_units):
    fit, options = hm.ols(FORMULA, TRAIN, weights=weights), {"level": 0.8}
    options["original_units"] = original_units
    predicted = fit.predict(HOLDOUT, interval="prediction", **options)
    y = HOLDOUT.y if original_units else np.log(HOLDOUT.y)
    result = fit.evaluate(HOLDOUT, by="store", **options)
    frame = result.to_frame()
    assert list(frame.subgroup) == ["all rows", "north", "south"]
    for row in frame.itertuples():
        mask = (HOLDOUT.store == row.subgroup) | (row.Index == 0)
        expected = compute_scores(predicted[mask], y[mask], weights and HOLDOUT.w[mask])
        assert (row.rmse, row.mae, row.bias, row.coverage) == pytest.approx(expected)
        assert row.n == mask.sum()
    assert (result.n, result.rmse, result.coverage) == (300, frame.rmse[0], frame.coverage[0])
    assert np.isnan(result.cv_rmse) if original_units else result.cv_rmse == fit.cv_rmse


def test_default_subgroups_partition_the_rows_and_reveal_a_shift():
    shifted = HOLDOUT.assign(y=HOLDOUT.y * np.where(HOLDOUT.g == "c", 2, 1))
    result = hm.ols(FORMULA, TRAIN).evaluate(shifted)
    frame = result.to_frame()
    assert frame.groupby("by").n.sum().to_dict() == dict.fromkeys(["", "g", "prediction", "x"], 300)
    levels = frame[frame.by == "g"]
    assert list(levels.undercovers) == [False, False, True]
    assert levels.bias.iloc[2] == pytest.approx(-np.log(2), abs=0.1)
    assert "g: c *" in repr(result)


def test_counts_equal_repeated_rows():
    fit = hm.ols(FORMULA, TRAIN, counts="count")
    repeated = HOLDOUT.loc[HOLDOUT.index.repeat(HOLDOUT["count"])].drop(columns="count")
    actual, expected = (fit.evaluate(rows, by="g").columns for rows in (HOLDOUT, repeated))
    for name in ("n", "rmse", "mae", "bias", "coverage"):
        assert actual[name] == pytest.approx(expected[name])


def test_unscored_rows_are_counted():
    holdout, fit = HOLDOUT.copy(), hm.ols(FORMULA, TRAIN)
    holdout.loc[:1, "y"], holdout.loc[2, "x"], holdout.loc[3:5, "g"] = np.nan, np.nan, "new"
    with pytest.warns(hm.HatmatrixWarning, match="never saw"):
        result = fit.evaluate(holdout)
    assert (result.n, result.unscored) == (294, 6)
    assert "3 flagged 'unseen level', 2 without a response, 1 flagged 'missing'" in result.notes[0]
    assert fit.evaluate(holdout, unseen="average").n == 297


def test_differenced_response_takes_its_first_lag_from_training():
    rng = np.random.default_rng(0)
    series = pd.DataFrame({"t": np.arange(120), "x": rng.normal(size=120)})
    series["y"] = (series.x + rng.normal(size=120)).cumsum()
    fit, holdout = hm.ols("diff(y) ~ x", series[:100], time="t"), series[100:]
    errors = fit.predict(holdout).prediction - series.y.diff()[100:]
    result = fit.evaluate(holdout)
    assert (result.n, result.mae) == (20, pytest.approx(errors.abs().mean()))


@pytest.mark.parametrize(
    ("holdout", "options", "message"),
    [
        (HOLDOUT.drop(columns="y"), {}, "has no column 'y'"),
        (HOLDOUT.assign(y=HOLDOUT.y * (HOLDOUT.index != 7)), {}, "not finite in 1 row, first at"),
        (HOLDOUT.assign(y=np.nan), {}, "no row .* can be scored"),
        (HOLDOUT[:0], {}, "no row .* can be scored"),
        (HOLDOUT, {"by": "stor"}, "Did you mean 'store'"),
        (HOLDOUT, {"level": 90}, "level"),
    ],
)
def test_invalid_input_raises(holdout, options, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.ols(FORMULA, TRAIN).evaluate(holdout, **options)


def test_command_matches_method(tmp_path, capsys):
    fit, model, path = hm.smooth(FORMULA, TRAIN, "ridge"), tmp_path / "m.json", tmp_path / "h.csv"
    fit.save(model)
    HOLDOUT.to_csv(path, index=False)
    assert main(["evaluate", str(model), str(path), "--level", "0.9", "--by", "g", "--json"]) == 0
    actual, expected = json.loads(capsys.readouterr().out), fit.evaluate(HOLDOUT, level=0.9, by="g")
    assert [row["rmse"] for row in actual["subgroups"]] == pytest.approx(expected.columns["rmse"])
    assert (actual["coverage"], actual["cv_rmse"]) == (expected.coverage, fit.cv_rmse)
