"""missing="impute" equals filling by hand, and unseen="average" equals averaging by hand."""

import pickle

import numpy as np
import pandas as pd
import pytest

import hatmatrix as hm
from hatmatrix.cli import main
from hatmatrix.model.folds import assign_cluster_folds, make_splits
from hatmatrix.smoothers.registry import list_smoothers

FORMULA, FILLED = "y ~ log(x) + g + C(k) + z", "y ~ log(x) + g + C(k) + z + gap"


def make_data(size=150):
    rng = np.random.default_rng(0)
    d = pd.DataFrame(
        {
            "x": rng.lognormal(size=size),
            "g": rng.choice(list("abc"), size, p=[0.2, 0.5, 0.3]),
            "k": rng.integers(0, 3, size).astype(float),
            "z": rng.normal(size=size),
        }
    )
    d["y"] = np.log(d.x) + 2 * (d.g == "b") + rng.normal(size=size) / 2
    return d.assign(**{name: d[name].mask(rng.random(size) < 0.25) for name in "xgk"})


def fill_by_hand(d, training):
    return d.fillna({"x": training.x.mean(), "g": "zz", "k": 9}).assign(gap=d.x.isna() * 1.0)


def test_imputation_equals_filling_by_hand(engine):
    d = make_data()
    d.loc[:9, "y"] = np.nan
    fit = hm.ols(FORMULA, d, missing="impute")
    expected = hm.ols(FILLED, fill_by_hand(d, d[10:]))
    assert (fit.n, fit.dropped) == (140, 10)
    assert [*fit.coef][4::3] == ["g[(missing)]", "k[(missing)]"]
    assert fit.coef["is.na(x)"] == pytest.approx(expected.coef["gap"])
    np.testing.assert_allclose([*fit.se.values()], [*expected.se.values()])


def test_counts_weight_the_mean_and_zero_weights_do_not_count():
    d = make_data().assign(n=np.arange(150) % 3)
    repeated = hm.ols(FORMULA, d.loc[d.index.repeat(d.n)], missing="impute")
    assert hm.ols(FORMULA, d, counts="n", missing="impute").coef == pytest.approx(
        dict(repeated.coef)
    )


@pytest.mark.parametrize("smoother", list_smoothers(), ids=lambda smoother: smoother.__name__)
def test_every_smoother_replays_imputation_and_averages_unseen_levels(smoother):
    d = make_data(60)
    fit = hm.smooth("y ~ log(x) + g + z", d, smoother, missing="impute")
    predictions = fit.predict(d).prediction
    assert predictions.notna().all()
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(fit)).predict(d[::-1]).prediction[::-1], predictions
    )
    frequencies = d.g.value_counts(normalize=True, dropna=False)
    levels = d.loc[[0] * 4].assign(g=frequencies.index)
    actual = fit.predict(d[:1].assign(g="new"), unseen="average")
    assert actual.prediction[0] == pytest.approx(
        fit.predict(levels).prediction @ frequencies.values
    )
    assert actual.flag[0] == "unseen level"


def test_imputation_is_learned_inside_each_fold():
    d = make_data()
    # Without a main effect of the indicator alone, the fill value changes the predictions.
    actual = hm.compare("y ~ x:z", d, ["linear"], missing="impute").to_frame().rmse[0]
    residuals = []
    for train, test in make_splits(assign_cluster_folds(np.arange(150), 5, 0)):
        filled = fill_by_hand(d, d.loc[train])
        fit = hm.ols("y ~ gap + x:z", filled.loc[train])
        residuals += list(d.y[test] - fit.predict(filled.loc[test]).prediction)
    assert actual == pytest.approx(np.sqrt(np.mean(np.square(residuals))), rel=1e-10)


def test_a_gap_in_a_complete_column_is_filled_and_flagged():
    d = make_data().dropna(subset=["g"])
    fit = hm.ols("y ~ x + g + z", d, missing="impute")
    actual = fit.predict({"x": [None, 1, 1], "g": ["a", None, "a"], "z": [0, 0, None]})
    expected = fit.predict(
        {"x": [None, 1, 1], "g": ["a", d.g.mode()[0], "a"], "z": [0, 0, d.z.mean()]}
    )
    np.testing.assert_allclose(actual["prediction"], expected["prediction"])
    assert list(actual["flag"]) == [None, "imputed", "imputed"]
    assert fit.predict({"x": [None], "g": ["a"], "z": [0]})["flag"][0] is None


def test_the_response_and_its_lags_are_never_imputed():
    d = make_data().assign(t=np.arange(150), w=lambda d: d.x)
    assert hm.ols("x ~ z", d, missing="impute").n == d.x.count()
    assert hm.ols("y ~ lag(y) + lag(x)", d, time="t", missing="impute").n == 149
    assert hm.ols("y ~ x", d, weights="w", missing="impute").n == d.x.count()


def test_dropping_most_rows_names_the_columns_and_the_option():
    d = make_data()
    assert any("'x'" in note and "missing='impute'" in note for note in hm.ols(FORMULA, d).notes)
    assert not hm.ols("y ~ x", d).notes
    with pytest.raises(hm.DataError, match=r"'x' is missing.*missing='impute'"):
        hm.ols("y ~ x + z", d.assign(z=d.z.where(d.x.isna())))
    with pytest.raises(hm.OptionError, match="impute"):
        hm.ols(FORMULA, d, missing="imput")


@pytest.mark.parametrize("flags", [["--missing", "impute"], ["--impute"]])
def test_the_commands_save_and_replay_imputation(flags, tmp_path, capsys):
    d, paths = make_data(), [str(tmp_path / name) for name in ("d.csv", "m.json", "n.csv", "o.csv")]
    d.to_csv(paths[0], index=False, na_rep="refused")
    assert main(["fit", paths[0], FORMULA, "--missing", "refused", *flags, "--save", paths[1]]) == 0
    new = d[:20].assign(g=["new", *d.g[1:20]], z=[0, None, *d.z[2:20]])
    new.to_csv(paths[2], index=False)
    assert main(["predict", paths[1], paths[2], "--unseen", "average", "--output", paths[3]]) == 0
    expected = hm.ols(FORMULA, d, missing="impute").predict(new, unseen="average")
    actual = pd.read_csv(paths[3])
    np.testing.assert_allclose(actual.prediction, expected.prediction, equal_nan=False)
    assert list(actual.flag[:2]) == ["unseen level", "imputed"]
    assert "no prediction" not in capsys.readouterr().err


@pytest.mark.parametrize("original_units", [False, True])
@pytest.mark.parametrize("formula", ["log(y) ~ x + C(g)", "log(y) ~ x | g"])
def test_intervals_cover_rows_of_unseen_levels(formula, original_units):
    rng = np.random.default_rng(0)
    g = np.r_[rng.integers(0, 150, 3_000), np.arange(200, 1_200)]
    d = pd.DataFrame({"g": g, "x": rng.normal(size=4_000)})
    d["y"] = np.exp((d.x + 2 * rng.normal(size=1_200)[g] + rng.normal(size=4_000)) / 4)
    fit, new = hm.ols(formula, d[:3_000], cov="HC1"), d[3_000:]
    actual = fit.predict(
        new, interval="prediction", level=0.9, unseen="average", original_units=original_units
    )
    observed = new.y if original_units else np.log(new.y)
    assert 0.86 < observed.between(actual.lower, actual.upper).mean() < 0.94
    assert actual.prediction.mean() == pytest.approx(observed.mean(), abs=0.12)


def test_unseen_absorbed_levels_are_averaged_as_dummies_are():
    d = make_data().dropna()
    new = {"z": [0.0, 1, 2, 3], "g": ["new", "a", "new", None], "k": [0, 7, 7, 0]}
    actual, expected = (
        hm.ols(formula, d).predict(new, unseen="average")
        for formula in ("y ~ z | g + k", "y ~ z + g + C(k)")
    )
    np.testing.assert_allclose(actual["prediction"], expected["prediction"])
    assert list(actual["flag"]) == ["unseen level"] * 3 + ["missing"]


def test_an_unseen_combination_averages_the_estimable_neighbors():
    d = make_data().dropna().query("g != 'a' or k != 0")
    fit, row = hm.ols("y ~ g * C(k)", d), {"g": ["a"], "k": [0]}
    assert fit.predict(row)["flag"][0] == "not estimable"
    cells = [("b", 0), ("c", 0), ("a", 1), ("a", 2)]
    means = [d.y[(d.g == g) & (d.k == k)].mean() for g, k in cells]
    weights = [(d.g == g).sum() if k == 0 else (d.k == k).sum() for g, k in cells]
    actual = fit.predict(row, unseen="average")
    assert actual["prediction"][0] == pytest.approx(np.average(means, weights=weights))
    assert actual["flag"][0] == "unseen level"
    collinear = hm.ols("y ~ g + z + w", d.assign(w=d.z))
    actual = collinear.predict({"g": ["a"], "z": [0], "w": [1]}, unseen="average")
    assert actual.row(0) == (None, "not estimable")


def test_columns_that_were_missing_together_may_be_missing_alone(engine):
    d = make_data().assign(z=lambda d: d.z.mask(d.x.isna()))
    fit = pickle.loads(pickle.dumps(hm.ols("y ~ x + z + g", d, missing="impute")))
    assert fit.aliased == ("is.na(z)",)
    actual = fit.predict(
        {"x": [1, None, None], "z": [None, 0, None], "g": ["a"] * 3}, interval="prediction"
    )
    b, x, z = fit.coef, d.x.mean(), d.z.mean()
    expected = np.array([[1, z, 0], [x, 0, 1], [x, z, 1]]) @ [b["x"], b["z"], b["is.na(x)"]]
    np.testing.assert_allclose(actual["prediction"], expected + b["Intercept"])
    assert list(actual["flag"]) == ["imputed", "imputed", None]
