import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hatmatrix as hm
from hatmatrix.cli import main
from hatmatrix.inference.df import sampling


def test_point_estimates_are_those_of_weights(data):
    sampled, weighted = (hm.ols("y ~ x", data, **{k: "w"}) for k in ("sampling_weights", "weights"))
    assert sampled.coef == pytest.approx(dict(weighted.coef))
    assert "with sampling weights 'w'" in str(sampled)


def test_averages_are_weighted(data):
    fit = hm.ols("y ~ x * d", data, sampling_weights="w")
    expected = fit.coef["x"] + fit.coef["x:d"] * np.average(data.d, weights=data.w)
    assert fit.estimate_effects("x").to_frame().estimate[0] == pytest.approx(expected)


@pytest.mark.parametrize("smoother", ["linear", "spline", hm.KNN(k=9)], ids=str)
def test_prediction_needs_no_weight_and_ignores_their_scale(data, smoother):
    frames = [
        hm.smooth("y ~ x", data.assign(w=data.w * scale), smoother, sampling_weights="w").predict(
            data[["x"]], interval="prediction", level=0.9
        )
        for scale in (1.0, 2.0**20)
    ]
    pd.testing.assert_frame_equal(*frames)
    assert 0.85 < data.y.between(frames[0].lower, frames[0].upper).mean() < 0.96


@pytest.mark.parametrize("cov", ["HC2", hm.Cluster("unit")])
def test_equal_weights_give_the_unweighted_table(data, cov, engine):
    sampled = hm.ols("y ~ x + g", data.assign(w=7.0), sampling_weights="w", cov=cov)
    pd.testing.assert_frame_equal(sampled.to_frame(), hm.ols("y ~ x + g", data, cov=cov).to_frame())


def test_approximate_df_are_near_the_exact_ones(data, monkeypatch):
    exact = hm.ols("y ~ x + g", data, sampling_weights="w").to_frame().df
    monkeypatch.setattr(sampling, "_MAX_CELLS", 1)
    assert_allclose(hm.ols("y ~ x + g", data, sampling_weights="w").to_frame().df, exact, rtol=0.1)


@pytest.mark.parametrize("include_data", [False, True])
def test_saved_model_keeps_the_kind_of_weight(data, tmp_path, include_data):
    fit = hm.ols("y ~ x + g", data, sampling_weights="w", cov=hm.Cluster("unit"))
    fit.save(tmp_path / "model.json", include_data=include_data)
    loaded, new = hm.load(tmp_path / "model.json"), data[["x", "g"]]
    assert (loaded.spec.weights, loaded.spec.sampling_weights) == (None, "w")
    for interval in ("mean", "prediction"):
        pd.testing.assert_frame_equal(*(f.predict(new, interval=interval) for f in (loaded, fit)))
    assert loaded.refit(data).se == pytest.approx(dict(fit.se))


def test_methods_that_take_weights_as_precisions_are_refused(data):
    fit = hm.ols("y ~ x", data, sampling_weights="w")
    for call in (
        lambda: fit.refit(cov="classical"),
        lambda: fit.refit(weights="k"),
        lambda: fit.inference(hm.Bootstrap("residual")),
        lambda: fit.predict(data, interval="prediction", method="classical"),
    ):
        with pytest.raises(hm.OptionError, match="sampling_weights"):
            call()


def test_compare_weights_its_errors(data):
    sampled, weighted = (
        hm.compare("y ~ x", data, ["linear"], **{option: "w"}).to_frame()
        for option in ("sampling_weights", "weights")
    )
    pd.testing.assert_frame_equal(sampled.iloc[:, :3], weighted.iloc[:, :3])


def test_effects_command_equals_the_library(data, tmp_path, capsys):
    data.to_csv(path := tmp_path / "rows.csv", index=False)
    fit = hm.ols("y ~ x * g + d", data, sampling_weights="w")
    command = ["effects", str(path), fit.formula, "--sampling-weights", "w"]
    for arguments, expected in {
        "": fit.estimate_effects(),
        "--variable x --by d --at g=a,c": fit.estimate_effects("x", by="d", at={"g": ["a", "c"]}),
        "--means g --contrast pairwise --at x=-1,0.5": fit.estimate_means(
            "g", contrast="pairwise", at={"x": [-1, 0.5]}
        ),
        "--expression x/d": fit.estimate_contrast("x/d"),
    }.items():
        assert not main([*command, *arguments.split(), "--json"])
        actual = pd.DataFrame(json.loads(capsys.readouterr().out)["estimates"])
        pd.testing.assert_frame_equal(actual, expected.to_frame())
    assert not main(command)
    assert capsys.readouterr().out == f"{fit.estimate_effects()}\n"
    assert main([*command, "--contrast", "pairwise"])
    assert "Add --means" in capsys.readouterr().err


def test_groups_and_windows_equal_separate_fits(data):
    options = {"sampling_weights": "w", "cov": "HC3"}
    expected = hm.ols("y ~ x", data[data.d == 1], **options).to_frame()[["estimate", "se", "df"]]
    groups = hm.ols("y ~ x", data, by="d", **options).to_frame()
    windows = hm.fit_rolling("y ~ x", data[data.d == 1], window=None, time="t", **options)
    for frame in (groups, windows.to_frame()):
        assert_allclose(frame[expected.columns][-2:], expected)


def test_absorbed_effects_take_the_working_model_of_weights_and_say_so(data):
    sampled, weighted = (
        hm.ols("y ~ x | unit", data, **{option: "w"}) for option in ("sampling_weights", "weights")
    )
    pd.testing.assert_frame_equal(sampled.to_frame(), weighted.to_frame())
    assert any("as precisions" in note for note in sampled.notes)
