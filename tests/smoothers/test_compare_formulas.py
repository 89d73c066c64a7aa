"""`compare` across formulas, and its early elimination of smoothers."""

import json

import numpy as np
import pandas as pd
import pytest

import hatmatrix as hm
from hatmatrix.cli import main
from hatmatrix.model.folds import assign_cluster_folds

FORMULAS = {"line": "y ~ x", "curve": "y ~ x + I(x^2)", "padded": "y ~ x + I(x^2) + z"}


def simulate_rows(n=200, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, n))
    y = x + x**2 + 0.5 * rng.normal(size=n)
    return pd.DataFrame({"x": x, "z": z, "y": y, "t": np.arange(n), "c": np.arange(n) % 3})


@pytest.mark.parametrize("options", [{}, {"counts": "c"}, {"sampling_weights": "c"}, {"time": "t"}])
def test_formulas_are_scored_on_their_common_rows_and_folds(options):
    data = simulate_rows()
    data.loc[::7, "z"] = np.nan
    result = hm.compare(FORMULAS, data, ["Linear", "Ridge"], **options)
    frame = result.to_frame()
    assert list(frame) == ["formula", "smoother", "rmse", "se_difference", "effective_df"]
    assert len(frame) == 6
    for name, smoother, rmse, *_ in frame.itertuples(index=False):
        alone = hm.compare(FORMULAS[name], data.dropna(), smoother, **options)
        assert (rmse, result.n) == (pytest.approx(alone.columns["rmse"][0]), alone.n)
    assert result.recommended == "curve: Linear"
    assert (result.formula, result.fit.formula) == (FORMULAS["curve"],) * 2
    assert result.fit.n > result.n == result.fits["padded: Ridge"].n


def test_lagged_and_plain_formulas_share_a_sample():
    formulas = ["y ~ x", "y ~ x + lag(x, 3)"]
    result = hm.compare(formulas, simulate_rows(), "Linear", time="t", sample=90)
    assert (result.n, result.dropped, result.scored) == (197, 3, 60)
    assert sorted(result.fits) == sorted(result.columns["formula"]) == formulas


@pytest.mark.parametrize(
    ("formulas", "message"),
    [
        (["y ~ x", "exp(y) ~ x"], "different responses"),
        (["y ~ x", "y ~ z"], "no row is complete for every formula"),
        ({}, "formula is empty"),
        ({"a": 3}, "of type int"),
    ],
)
def test_incomparable_formulas_raise(formulas, message):
    data = simulate_rows()
    data.loc[:99, "x"], data.loc[100:, "z"] = np.nan, np.nan
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.compare(formulas, data, "Linear")


def test_command_takes_several_formulas(tmp_path, capsys):
    simulate_rows().to_csv(path := tmp_path / "rows.csv", index=False)
    assert main(["compare", str(path), *FORMULAS.values(), "--smoother", "linear", "--json"]) == 0
    actual = json.loads(capsys.readouterr().out)
    assert actual["recommended"] == actual["formula"] == FORMULAS["curve"]
    assert {row["formula"] for row in actual["smoothers"]} == set(FORMULAS.values())


@pytest.fixture
def few_defaults(monkeypatch):
    smoothers = [hm.Linear(), hm.Spline(), hm.KNN(), hm.Tree()]
    monkeypatch.setitem(hm.compare.__wrapped__.__globals__, "list_smoothers", lambda: smoothers)
    return smoothers


def test_elimination_is_noted_and_keeps_the_recommendation(few_defaults):
    data = simulate_rows(300)
    data["y"] += 3 * data["z"]
    raced, full = (hm.compare("y ~ x + z", data, s) for s in (None, few_defaults))
    assert "Dropped after the first folds" in raced.notes[0]
    assert "Tree" in raced.notes[0]
    assert "Tree" in raced.eliminated
    assert repr(raced).count("~") == len(raced.eliminated) + 2  # The formula and the note have one.
    assert (raced.recommendation, full.notes) == (full.recommendation, ())
    assert raced.columns["rmse"] == pytest.approx(full.columns["rmse"], rel=0.3)
    assert raced.fits["Tree"].cv_rmse == full.fits["Tree"].cv_rmse


def test_eliminated_smoothers_resume_when_the_leader_fails_later(few_defaults):
    data = simulate_rows(300)
    data["y"] += 3 * data["z"]
    # A row of the last fold, too light to affect training, at which linear extrapolation fails.
    folds = assign_cluster_folds(np.arange(300), 5, seed=0)
    row = np.flatnonzero(folds == 4)[0]
    data["w"] = np.where(data.index == row, 1e-9, 1.0)
    data.loc[row, "z"] = 1e6
    raced, full = (hm.compare("y ~ x + z", data, s, weights="w") for s in (None, few_defaults))
    assert raced.recommended == full.recommended
    assert raced.recommended in ("KNN", "Tree")
