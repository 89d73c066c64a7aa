"""A prediction is a weighted sum of the responses."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import hatmatrix as hm
from hatmatrix.cli import main

rng = np.random.default_rng(0)
DATA = pl.DataFrame(
    {
        "x": np.where(np.arange(300) % 50 == 3, np.nan, rng.normal(size=300)),
        "g": rng.choice(list("abcdefghijk"), 300),
        "weight": rng.uniform(1, 2, 300),
        "c": rng.integers(1, 4, 300),
        "y": rng.normal(size=300),
    }
)


def test_simple_regression_weights_match_formula(table_b):
    x = np.array(table_b["x"])
    expected = (1 + (7.5 - x.mean()) * (x - x.mean()) / x.var()) / 8
    assert_allclose(hm.ols("y ~ x", table_b).prediction_weights({"x": 7.5}), [expected])


@pytest.mark.parametrize("options", [{}, {"weights": "weight"}, {"counts": "c"}])
def test_weights_times_response_equal_prediction(options, engine):
    fit = hm.ols("y ~ x + g + I(2 * x) + offset(weight)", DATA, **options)
    used = DATA[fit.observations()["row"]]
    actual = fit.prediction_weights(DATA[:70]) @ (used["y"] - used["weight"]).to_numpy()
    assert_allclose(actual + DATA["weight"][:70], fit.predict(DATA[:70])["prediction"], atol=1e-12)
    assert np.isnan(actual).sum() == 2


def test_explain_lists_largest_weights(engine):
    fit = hm.ols("y ~ x + g + weight", DATA)
    actual, weights = fit.explain(DATA[:5], top=4), fit.prediction_weights(DATA[:5])
    assert actual["query"].to_list() == [0] * 4 + [1] * 4 + [2] * 4 + [4] * 4
    order = np.argsort(-np.abs(weights[[0, 1, 2, 4]]), axis=1)[:, :4]
    rows = DATA[fit.observations()["row"].to_numpy()[order.ravel()]]
    assert (
        actual.select("response", "x", "g", "weight (regressor)").rows()
        == rows.select("y", "x", "g", "weight").rows()
    )
    assert_allclose(actual["weight"], weights[actual["query"], order.ravel()])
    assert_allclose(actual["contribution"], actual["weight"] * actual["response"])


def test_contributions_sum_to_prediction_and_ties_keep_row_order(engine):
    fit = hm.ols("y ~ 1", DATA)
    assert fit.explain(DATA[:1], top=3)["row"].to_list() == [0, 1, 2]
    assert fit.explain(DATA[:1], top=10**6)["contribution"].sum() == pytest.approx(DATA["y"].mean())


def test_explain_preserves_pandas_dates_and_arrays():
    data = {
        "day": pd.date_range("2020-01-01", periods=300),
        "X": DATA.select("weight", "c").to_numpy(),
    }
    actual = hm.ols("y ~ day + X", {**data, "y": DATA["y"]}).explain(
        {"day": "2020-01-01", "X": [[1.5, 2]]}, 1
    )
    assert actual.columns[5:] == ["day", "X[0]", "X[1]"]
    assert actual["day"][0] == data["day"][actual["row"][0]].date()
    new = pd.DataFrame({"x": [0.0, None]}, index=["first", "second"])
    assert list(hm.ols("y ~ x", DATA).explain(new, top=2).index) == ["first"] * 2
    assert hm.ols("y ~ x", DATA).explain(new[1:]).shape == (0, 6)


def test_oversized_weight_matrix_raises_limit_error():
    data = {"x": np.arange(20_000.0), "y": np.arange(20_000) % 3}
    with pytest.raises(hm.LimitError, match="explain"):
        hm.ols("y ~ x", data).prediction_weights(data)


def test_explain_command_reads_model_with_data(tmp_path, capsys):
    data, new, model = (str(tmp_path / name) for name in ("data.csv", "new.csv", "model.json"))
    DATA.write_csv(data)
    DATA[2:4].write_csv(new)
    assert main(["fit", data, "y ~ x + g", "--save", model]) == 0
    assert main(["explain", model, new]) == 2
    assert "--include-data" in capsys.readouterr().err
    main(["fit", data, "y ~ x + g", "--save", model, "--include-data"])
    capsys.readouterr()
    main(["explain", model, new, "--top", "3", "--json"])
    assert (
        json.loads(capsys.readouterr().out) == hm.ols("y ~ x + g", data).explain(new, 3).to_dicts()
    )
    assert main(["explain", model, new, "--output", new]) == 2
    main(["explain", model, new, "--output", str(tmp_path / "lines.csv")])
    assert pl.read_csv(tmp_path / "lines.csv").shape == (10, 7)
    main(["explain", model, new])
    assert "Line 3: no prediction (missing)." in capsys.readouterr().out


@pytest.mark.parametrize("gap", [False, True])
def test_multi_block_weights_match_definition(gap):
    x, y = np.random.default_rng(0).normal(size=(2, 500_000))
    y[200_000] = np.nan if gap else 0
    actual = hm.ols("y ~ x", {"x": x, "y": y}).prediction_weights({"x": [1.0, np.nan, -2.0]})
    design = np.column_stack([np.ones(len(x)), x])[~np.isnan(y)]
    expected = np.array([[1, 1], [1, np.nan], [1, -2]]) @ np.linalg.pinv(design)
    np.testing.assert_allclose(actual, expected, atol=1e-15)
