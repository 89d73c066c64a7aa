"""Every covariance through model files, intervals, the command line and degenerate data."""

import json
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hatmatrix as hm
from hatmatrix.cli import main

OPTIONS = {
    "--cluster firm": hm.Cluster("firm"),
    "--cluster firm --cov cr1": hm.Cluster("firm", kind="CR1"),
    "--cluster firm --cluster year": hm.Cluster("firm", "year"),
    "--time year": hm.HAC("year"),
    "--cov HAC --time year --lags 1": hm.HAC("year", 1),
    "--cov bootstrap --draws 99 --seed 4": hm.Bootstrap(draws=99, seed=4),
    "--bootstrap residual --intervals studentized": hm.Bootstrap(
        "residual", intervals="studentized"
    ),
    "--bootstrap wild --cluster firm": hm.Bootstrap("wild", cluster="firm"),
}
each_covariance = pytest.mark.parametrize("cov", OPTIONS.values(), ids=list(OPTIONS))


@each_covariance
@pytest.mark.parametrize("include_data", [False, True])
def test_loaded_fit_matches_original(panel, tmp_path, cov, include_data):
    fit = hm.ols("y ~ x + z", panel, cov=cov)
    fit.save(tmp_path / "fit.json", include_data=include_data)
    loaded = hm.load(tmp_path / "fit.json")
    assert (str(loaded), loaded.cv_rmse, loaded.spec.cov) == (
        str(fit),
        pytest.approx(fit.cv_rmse, 1e-12),
        cov,
    )
    assert loaded.summary(0.8) == fit.summary(0.8)
    assert_array_equal(loaded.inference().vcov, fit.inference().vcov)
    for interval in ("mean", "prediction"):
        assert loaded.predict(panel, interval=interval).equals(
            fit.predict(panel, interval=interval)
        )
    assert ('"f11"' in (tmp_path / "fit.json").read_text()) <= include_data
    if include_data:
        assert loaded.inference().test("x, z").p == pytest.approx(fit.inference().test("x, z").p)
    else:
        with pytest.raises(hm.NeedsRowsError):
            loaded.inference(hm.Cluster("year"))


@pytest.mark.parametrize("cov", list(OPTIONS.values())[:6], ids=str)
def test_intercept_only_mean_interval_equals_coefficient_interval(panel, cov):
    fit = hm.ols("y ~ 1", panel, cov=cov)
    actual = fit.predict(panel[:1], interval="mean")[["lower", "upper"]]
    assert_allclose(actual, fit.to_frame()[["lower", "upper"]])


@each_covariance
@pytest.mark.parametrize(
    ("formula", "rows"), [("I(2 * x) ~ x + z", 200), ("y ~ x + z", 3), ("y ~ 0 + I(0 * x)", 200)]
)
def test_degenerate_fit_has_nan_p_values(panel, cov, formula, rows):
    fit = hm.ols(formula, panel[:rows], cov=cov)
    assert fit.to_frame()["p"].isna().all()
    assert fit.inference().anova()["p"].isna().all()
    assert "Note:" in str(fit)


@pytest.mark.parametrize("options", OPTIONS)
def test_command_matches_python_api(panel, tmp_path, capsys, options):
    panel.to_csv(path := tmp_path / "panel.csv", index=False)
    assert not main(["fit", str(path), "y ~ x", "--json", *options.split()])
    actual, expected = (
        json.loads(capsys.readouterr().out),
        hm.ols("y ~ x", panel, cov=OPTIONS[options]),
    )
    assert actual["errors"] == expected.inference().description
    assert_allclose([row["upper"] for row in actual["coefficients"]], expected.to_frame()["upper"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--cov CR2", "needs --cluster"),
        ("--cov hac", "needs --time"),
        ("--cov HC1 --cluster firm", "--cov does not go"),
        ("--draws 9", "--draws does not go"),
        ("--bootstrap wlid", "Did you mean 'wild'"),
    ],
)
def test_conflicting_flags_are_rejected(capsys, options, message):
    assert main(["fit", "panel.csv", "y ~ x", *options.split()]) == 2
    assert message in capsys.readouterr().err


def test_small_data_do_not_load_numba():
    script = """
import sys, numpy as np, hatmatrix as hm
data = {"x": np.arange(40.0), "y": np.sin(np.arange(40)), "g": np.arange(40) % 5}
for cov in [hm.Cluster("g"), hm.Cluster("g", "x"), hm.HAC("x"), hm.Bootstrap(cluster="g")]:
    hm.ols("y ~ x", data, cov=cov).inference().test("Intercept, x")
print("numba" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_cr2_covers_with_ten_unequal_clusters():
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(10), [2, 3, 4, 5, 6, 8, 12, 20, 40, 100])
    p = []
    for _ in range(600):
        x, y = rng.normal(size=(2, 10))[:, g] + rng.normal(size=(2, len(g)))
        p.append(hm.ols("y ~ x", {"x": x, "y": y, "g": g}, cov=hm.Cluster("g")).to_frame()["p"][1])
    assert 0.93 <= np.mean(np.array(p) > 0.05) <= 0.985


@pytest.mark.parametrize("dated", [False, True])
def test_file_time_column_can_be_date_and_factor(panel, tmp_path, dated):
    written = panel.assign(year=panel["year"].astype(str) + "-06-30") if dated else panel
    written.to_csv(path := tmp_path / "panel.csv", index=False)
    for cov in (hm.HAC("year"), hm.Cluster("year")):
        actual, expected = (hm.ols("y ~ x + C(year)", data, cov=cov) for data in (path, panel))
        assert actual.se["x"] == pytest.approx(expected.se["x"])
    later = hm.ols("y ~ x", path)
    later.inference(hm.Cluster("year"))
    expected = hm.ols("y ~ x", panel, cov=hm.HAC("year"))
    assert later.inference(hm.HAC("year")).se["x"] == pytest.approx(expected.se["x"])
