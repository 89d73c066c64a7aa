"""HAC without lags."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import hatmatrix as hm

HAC = hm.HAC("t")


def simulate_ar1(rng, rho, *shape):
    return lfilter([1], [1, -rho], rng.normal(size=shape))


def measure_coverage(make_x, rho, length, sample_count=250):
    """Return how often the 95% interval for the slope contains its true value, zero."""
    rng, t, p_values = np.random.default_rng(0), np.arange(length), []
    for _ in range(sample_count):
        data = {"x": make_x(rng, t) * 1.0, "y": simulate_ar1(rng, rho, length), "t": t}
        p_values.append(hm.ols("y ~ x", data, cov=HAC).inference().columns()["p"][1])
    return np.mean(np.array(p_values) > 0.05)


@pytest.mark.parametrize("rows_per_time", [1, 3])
def test_standard_errors_match_refits_without_each_block(engine, rows_per_time):
    rng = np.random.default_rng(0)
    t = np.arange(150).repeat(rows_per_time)
    slow, y = simulate_ar1(rng, 0.7, 2, 150)[:, t]
    x, w, noise = rng.uniform(1, 2, size=(3, len(t)))
    data = pd.DataFrame({"slow": slow, "x": x, "y": y + noise, "w": w, "t": t**2})
    table = hm.ols(
        "y ~ slow + x", data.sample(frac=1, random_state=0), weights="w", cov=HAC
    ).to_frame()
    scaled = np.column_stack([np.ones(len(t)), slow, x, data["y"]]) * np.sqrt(w)[:, None]
    assert table["df"][1] < table["df"][2]
    for index, (estimate, se, df) in table[["estimate", "se", "df"]].iterrows():
        count = int(df) + 1
        blocks = (np.arange(count) * 150 // count).searchsorted(t, "right") - 1
        subsets = [scaled[blocks != block] for block in range(count)]
        refits = np.array([np.linalg.lstsq(rows[:, :3], rows[:, 3])[0][index] for rows in subsets])
        assert se**2 == pytest.approx(((refits - estimate) ** 2).sum() * df / count, 1e-9)


@pytest.mark.parametrize(
    ("make_x", "rho", "length"),
    [
        pytest.param(lambda rng, t: simulate_ar1(rng, 0.8, len(t)), 0.8, 100, id="AR"),
        pytest.param(lambda rng, t: simulate_ar1(rng, 1, len(t)), 1, 200, id="random walks"),
        pytest.param(lambda rng, t: t, 0.95, 120, id="trend"),
        pytest.param(lambda rng, t: t >= 114, 0.5, 120, id="late step"),
        pytest.param(lambda rng, t: t == 70, 0.5, 120, id="one-time dummy"),
    ],
)
def test_interval_covers(make_x, rho, length):
    assert 0.9 <= measure_coverage(make_x, rho, length) <= 0.995


def test_interval_is_little_wider_than_newey_west_without_autocorrelation():
    rng, widths = np.random.default_rng(0), []
    for _ in range(150):
        x, y = rng.normal(size=(2, 100))
        fit = hm.ols("y ~ x", {"x": x, "y": y, "t": np.arange(100)}, cov=HAC)
        tables = [fit.inference(cov).columns() for cov in (HAC, hm.HAC("t", 12))]
        widths.append([table["upper"][1] - table["lower"][1] for table in tables])
    assert np.divide(*np.mean(widths, axis=0)) < 1.15


def test_panel_with_time_effects_covers_and_leaves_them_undefined():
    rng, p_values = np.random.default_rng(0), []
    unit, t = np.divmod(np.arange(20 * 8), 8)
    for _ in range(150):
        data = {"x": (unit < 10) & (t >= 4), "y": simulate_ar1(rng, 1, 20, 8).ravel(), "t": t}
        fit = hm.ols("y ~ x + I(unit < 10) + C(t)", data | {"unit": unit}, cov=HAC)
        p_values.append(fit.inference().columns()["p"])
    assert np.mean(np.array(p_values)[:, 1] > 0.05) >= 0.9
    assert np.isnan(np.array(p_values)[:, 3:]).all()
    assert "only one value of 't'" in " ".join(fit.notes)


@pytest.mark.parametrize("rho", [0, 0.8])
def test_joint_test_of_month_dummies_has_size_and_power(rho):
    rng, t, p_values = np.random.default_rng(0), np.arange(120), []
    for amplitude in [0] * 100 + [4] * 20:
        y = simulate_ar1(rng, rho, 120) + amplitude * (t % 12 == 11)
        fit = hm.ols("y ~ C(month) + t", {"month": t % 12, "y": y, "t": t}, cov=HAC)
        p_values.append(fit.inference().anova()["p"][0])
    rejected = np.array(p_values) < 0.05
    assert rejected[:100].mean() <= 0.1
    assert rejected[100:].mean() >= 0.5


def test_mean_interval_matches_shifted_intercept(engine, tmp_path):
    rng = np.random.default_rng(2)
    data = {"x": rng.normal(size=200), "y": simulate_ar1(rng, 0.8, 200), "t": np.arange(200)}
    hm.ols("y ~ x", data, cov=HAC).save(tmp_path / "fit.json")
    actual = hm.load(tmp_path / "fit.json").predict({"x": [0, 2]}, interval="mean")
    tables = [hm.ols(f"y ~ I(x - {shift})", data, cov=HAC).to_frame() for shift in (0, 2)]
    assert tables[0]["df"][0] < tables[1]["df"][0]
    assert_allclose(actual["upper"], [table["upper"][0] for table in tables], rtol=1e-9)


@pytest.mark.parametrize("lags", [None, 3])
def test_large_integer_times_stay_distinct(engine, lags):
    x, y = simulate_ar1(np.random.default_rng(0), 0.5, 2, 100)
    actual, expected = (
        hm.ols("y ~ x", {"x": x, "y": y, "t": start + np.arange(100)}, cov=hm.HAC("t", lags)).se
        for start in (1_700_000_000_000_000_000, 0)
    )
    assert actual["x"] == pytest.approx(expected["x"])
