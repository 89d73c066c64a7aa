import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from public import table

import hatmatrix as hm
from hatmatrix.cli import main
from hatmatrix.model import folds
from hatmatrix.smoothers.registry import SMOOTHERS

EXAMPLES = Path(__file__).parents[2] / "examples"
FAST_SMOOTHERS = ["Constant", "Linear", "Ridge", "Spline", "KNN"]


def simulate_data(n, curvature=0.0, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, n))
    y = x + curvature * x**2 + rng.normal(size=n)
    return {"x": x, "z": z, "y": y, "w": rng.uniform(1, 3, n), "t": rng.permutation(n) // 2}


def get_rmse(result):
    return dict(zip(result.columns["smoother"], result.columns["rmse"], strict=True))


def test_all_smoothers_are_ranked_and_fitted():
    data = pd.DataFrame(simulate_data(200, curvature=1))
    result = hm.compare("y ~ x + z", data, list(SMOOTHERS))
    frame = result.to_frame()
    assert list(frame) == ["smoother", "rmse", "se_difference", "effective_df"]
    assert (len(frame), result.notes, result.scored) == (11, (), 200)
    assert frame["rmse"].is_monotonic_increasing
    assert list(frame["se_difference"] > 0) == [False] + [True] * 10
    assert list(frame["effective_df"]) == pytest.approx(
        [fit.effective_df for fit in result.fits.values()]
    )
    assert result.recommended in ("Spline", "Kernel", "KernelRidge")
    assert " ".join(repr(result).split()).endswith(result.recommendation)
    assert isinstance(result.fits["Linear"], hm.LinearFit)


def test_rmse_and_se_match_the_definition():
    data = simulate_data(90)
    x, y, w = data["x"], data["y"], data["w"]
    squares = np.empty((2, 90))
    for train, test in folds.make_splits(folds.assign_cluster_folds(np.arange(90), 5, seed=4)):
        for degree in (0, 1):
            slopes = np.polyfit(x[train], y[train], degree, w=w[train] ** 0.5)
            squares[degree, test] = (y[test] - np.polyval(slopes, x[test])) ** 2
    rmse = np.average(squares, 1, w) ** 0.5
    resamples = np.random.default_rng(0).multinomial(90, np.full(90, 1 / 90), 4_000) * w
    resampled = (resamples @ squares.T / resamples.sum(axis=1)[:, None]) ** 0.5

    actual = hm.compare("y ~ x", data, [hm.Constant(), hm.Linear()], weights="w", seed=4).columns
    np.testing.assert_allclose(actual["rmse"], rmse[::-1])
    assert actual["se_difference"][1] == pytest.approx(np.diff(resampled).std(), rel=0.05)


def test_linear_is_recommended_only_when_true():
    def count_linear(curvature):
        results = (
            hm.compare("y ~ x + z", simulate_data(150, curvature, k), FAST_SMOOTHERS)
            for k in range(15)
        )
        return sum(result.recommended == "Linear" for result in results)

    assert count_linear(0.0) >= 14
    assert count_linear(1.0) <= 1


def test_exact_linear_fit_is_not_beaten_by_rounding():
    x = np.arange(50.0)
    assert hm.compare("y ~ x", {"x": x, "y": 0.1 * x + 7}, FAST_SMOOTHERS).recommended == "Linear"


def test_no_smoother_finds_anything_in_noise():
    rng = np.random.default_rng(0)
    data = {"X": rng.normal(size=(200, 6)), "y": rng.normal(size=200)}
    result = hm.compare("y ~ X", data, [*FAST_SMOOTHERS, hm.KNN(k=1), hm.Tree()])
    errors = get_rmse(result)
    assert min(errors.values()) > 0.99 * errors["Constant"]
    assert errors["KNN(k=1)"] > 1.2 * errors["Constant"]
    assert "intercept-only" in result.recommendation


def test_holding_out_states_shows_that_a_forest_only_recognized_them():
    states, formula = table("plm", "Produc"), "log(gsp) ~ log(pcap) + log(pc) + log(emp) + unemp"
    by_row = hm.compare(formula, states, ["Linear", "Forest"])
    by_state = hm.compare(formula, states, ["Linear", "Forest"], cluster="state")
    assert (by_row.recommended, by_state.recommended) == ("Forest", "Linear")
    assert get_rmse(by_state)["Forest"] > 2 * get_rmse(by_row)["Forest"]


def test_clusters_are_never_split_and_time_never_runs_backward():
    values = np.random.default_rng(0).integers(0, 23, 300)
    clusters = folds.make_splits(folds.assign_cluster_folds(values, 5, seed=0))
    times = folds.make_splits(folds.assign_time_folds(values, 5, first_rank=8), forward=True)
    assert sorted(np.concatenate([test for _, test in clusters])) == list(range(300))
    assert not any(set(values[train]) & set(values[test]) for train, test in clusters)
    assert all(values[train].max() < values[test].min() for train, test in times)
    assert sum(len(test) for _, test in times) == np.sum(values >= 8)


def test_predicting_forward_shows_that_neighbours_cannot_follow_a_trend():
    data = simulate_data(300)
    data["y"] = data["y"] + data["t"] / 3
    assert get_rmse(hm.compare("y ~ t", data, hm.KNN()))["KNN"] < 2
    assert get_rmse(hm.compare("y ~ t", data, hm.KNN(), time="t"))["KNN"] > 3


def test_a_level_that_a_fold_lacks_is_scored_as_a_typical_one():
    rng = np.random.default_rng(0)
    g, x = np.arange(400) // 20, rng.normal(size=400)
    data = {"g": g, "x": x, "y": x + 10.0 * (g == 0) + rng.normal(size=400)}
    result = hm.compare("y ~ x + C(g)", data, FAST_SMOOTHERS, cluster="g")
    without = get_rmse(hm.compare("y ~ x", data, "Linear", cluster="g"))["Linear"]
    assert result.scored == 400
    assert get_rmse(result)["Linear"] == pytest.approx(without, rel=0.05)


def test_large_data_are_sampled_with_a_note_and_fitted_in_full(engine):
    data = simulate_data(3_000, curvature=1)
    data["x"][::3] = np.nan
    result = hm.compare("y ~ x + offset(z)", data, ["Linear", "Spline"], sample=400)
    assert "sample of 400 of the 2,000 rows" in result.notes[0]
    assert (result.scored, result.dropped, result.fit.n) == (400, 1_000, 2_000)
    assert get_rmse(result)["Spline"] == pytest.approx(2**0.5, rel=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cluster": "g", "time": "x"}, "mutually exclusive"),
        ({"time": "g"}, "no order in time"),
        ({"cluster": "gg"}, "Did you mean 'g'"),
        ({"cluster": [1, 2]}, "name of a column"),
        ({"clusters": "g"}, "Did you mean 'cluster'"),
        ({"seed": -1}, "whole number"),
        ({"smoothers": []}, "no smoothers"),
    ],
)
def test_invalid_arguments_raise(options, message, table_b):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.compare("y ~ x", table_b, **options)


@pytest.fixture
def run(tmp_path, capsys):
    path = tmp_path / "rows.csv"
    pd.DataFrame(simulate_data(120, curvature=1)).to_csv(path, index=False)

    def run(command, *options):
        status = main([command, str(path), "y ~ x", *options])
        return status, "".join(capsys.readouterr())

    return run


def test_the_commands_take_smoothers(run):
    _, text = run("compare", "--smoother", "linear", "--smoother", "spline(df=5)", "--json")
    actual = json.loads(text)
    assert [row["smoother"] for row in actual["smoothers"]] == ["Spline(df=5)", "Linear"]
    assert actual["recommended"] == "Spline(df=5)"
    _, text = run("fit", "--smoother", "Spline(df=5)", "--json")
    assert json.loads(text)["effective_df"] == pytest.approx(5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["splime"], "Did you mean 'Spline'"),
        (["spline(dff=4)"], "Did you mean 'df'"),
        (["spline(df=len('abc'))"], "cannot be parsed"),
        (["spline(df=4"], "cannot be parsed"),
        (["spline", "--cov", "HC1"], "apply to least squares"),
    ],
)
def test_the_command_explains_a_bad_smoother(run, options, message):
    status, text = run("fit", "--smoother", *options)
    assert status == 2
    assert message in " ".join(text.split())


def test_one_extreme_residual_counts_against_linear():
    x = np.append(np.linspace(1, 9, 59), 900)
    data = {"x": x, "y": np.log(x) + np.random.default_rng(0).normal(0, 0.1, 60)}
    assert hm.compare("y ~ x", data, ["Linear", "KNN"]).recommended == "KNN"


@pytest.mark.parametrize(
    "formula", ["y ~ ns(t, 12)", "y ~ bs(t, 5)", "y ~ 0 + center(t)", "y ~ I(t > median(t)) + z"]
)
def test_each_fold_learns_its_own_transform_states(formula):
    rng, t = np.random.default_rng(0), np.arange(600)
    data = pd.DataFrame({"t": t, "z": rng.normal(size=600), "y": 0.01 * t + rng.normal(size=600)})
    residuals = []
    for origin in range(200, 600, 80):
        test = data[origin : origin + 80]
        with warnings.catch_warnings(action="ignore", category=hm.HatmatrixWarning):
            residuals += list(test.y - hm.ols(formula, data[:origin]).predict(test).prediction)
    actual = hm.compare(formula, data, "Linear", time="t").columns["rmse"][0]
    assert actual == pytest.approx(np.sqrt(np.mean(np.square(residuals))))


@pytest.mark.parametrize(
    "term", ["scale(step)", "poly(step, 1)", "ns(t, knots = c(30, 80))", "C(step, ref = 1)"]
)
def test_term_that_an_early_fold_cannot_support_is_still_scored(term):
    t = np.arange(90)
    data = {"t": t, "step": 1.0 * (t > 70), "y": np.random.default_rng(0).normal(size=90)}
    result = hm.compare(f"y ~ {term}", data, "Linear", time="t")
    assert result.scored == 60
    assert 0.7 < result.columns["rmse"][0] < 3


def test_transformed_response_has_the_same_units_in_every_fold():
    data = simulate_data(300)
    data["y"] += data["t"] / 10
    raw, scaled = (hm.compare(f"{y} ~ x", data, "Linear", time="t") for y in ("y", "scale(y)"))
    assert get_rmse(scaled)["Linear"] * data["y"].std(ddof=1) == pytest.approx(
        get_rmse(raw)["Linear"]
    )


def test_learned_structure_is_not_recommended_over_spline_within_one_se():
    formula, path = "body_mass_g ~ flipper_length_mm + sex", EXAMPLES / "penguins.csv"
    result = hm.compare(formula, path, ["Linear", "Spline", "Network"])
    network, spline, _ = result.to_frame().rows(named=True)
    assert network["effective_df"] < spline["effective_df"]
    assert spline["rmse"] - network["rmse"] < spline["se_difference"]
    assert result.recommended == spline["smoother"] == "Spline"


def test_counts_equal_repeated_rows():
    data = {**simulate_data(60, curvature=1), "c": np.arange(60) % 4}
    repeated = {name: values.repeat(data["c"]) for name, values in data.items()}
    actual = hm.compare("y ~ x", data, ["Linear", "Ridge"], counts="c")
    expected = hm.compare("y ~ x", repeated, ["Linear", "Ridge"])
    assert (actual.n, actual.fit.n) == (90, 90)
    for name in ("rmse", "se_difference", "effective_df"):
        assert actual.columns[name] == pytest.approx(expected.columns[name], rel=1e-5)


@pytest.mark.parametrize(("option", "cov"), [("cluster", hm.Cluster("t")), ("time", hm.HAC("t"))])
def test_cov_and_holdout_column_imply_each_other(option, cov):
    data = simulate_data(120)
    by_cov = hm.compare("y ~ x", data, "Linear", cov=cov)
    by_column = hm.compare("y ~ x", data, "Linear", **{option: "t"})
    assert by_cov.columns == by_column.columns
    assert dict(by_column.fit.se) == pytest.approx(dict(hm.ols("y ~ x", data, cov=cov).se))
