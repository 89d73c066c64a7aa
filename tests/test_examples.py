"""Each whole analysis in examples/ runs, and bears out what its comments say."""

import runpy
from pathlib import Path

import pytest

import hatmatrix as hm

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a script, check its report and its reloaded fit, and return its variables."""
    monkeypatch.chdir(tmp_path)

    def run_script(name):
        variables = runpy.run_path(str(EXAMPLES / name))
        (page,) = tmp_path.glob("*.html")
        assert variables["fit"].formula in page.read_text("utf-8")
        before, after = (
            variables[fit].predict(variables["new"], interval="prediction")[
                ["prediction", "lower", "upper"]
            ]
            for fit in ("fit", "reloaded")
        )
        assert after.to_numpy() == pytest.approx(before.to_numpy(), rel=1e-12)
        return variables

    return run_script


def test_suggested_formula_lowers_cv_rmse(run):
    variables = run("cross_section.py")
    assert variables["fit"].cv_rmse < variables["linear"].cv_rmse


def test_knn_beats_linear_on_new_rows_but_not_new_clusters(run):
    variables = run("panel.py")
    arguments = variables["formula"], variables["states"], variables["smoothers"]
    assert hm.compare(*arguments).to_frame()["smoother"][0] == "KNN"
    assert hm.compare(*arguments, cluster="state").to_frame()["smoother"][0] == "Linear"
    contributors = variables["fit"].explain(variables["new"], top=5)
    assert (contributors["state"] == "oh").mean() > 0.5


def test_seasons_lower_cv_rmse_and_forecasts_cover_later_months(run):
    variables = run("time_series.py")
    assert variables["fit"].cv_rmse < variables["linear"].cv_rmse
    predicted = variables["forecast"]
    assert predicted["horizon"].tolist() == [1, 2, 3]
    assert variables["new"]["drivers"].between(predicted["lower"], predicted["upper"]).all()
