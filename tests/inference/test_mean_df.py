"""The interval for a mean uses the Satterthwaite df of its own contrast."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import hatmatrix as hm

ESTIMATORS = ["HC2", "HC3", hm.Cluster("g")]
each_estimator = pytest.mark.parametrize("cov", ESTIMATORS, ids=["HC2", "HC3", "CR2"])


def make_data(rng, size, level_count):
    """Return skewed regressors and levels of very different sizes, each with 5 rows or more."""
    probabilities = rng.dirichlet(np.full(level_count, 0.7))
    levels = rng.choice(level_count, size - 5 * level_count, p=probabilities)
    x, z, y, w = rng.lognormal(size=(4, size))
    f = np.append(np.arange(level_count).repeat(5), levels)
    return pd.DataFrame({"x": x, "z": z, "y": y, "w": w, "f": f, "g": rng.integers(12, size=size)})


def compute_expected_half_widths(data, new, cov, weights=1.0):
    """Apply the definitions, with n × n matrices."""
    levels, scale = np.unique(data["f"]), np.sqrt(np.broadcast_to(weights, len(data)))
    x, contrasts = (
        np.column_stack([each["x"], each["z"], each["f"].to_numpy()[:, None] == levels])
        for each in (data, new)
    )
    x, y = x * scale[:, None], data["y"].to_numpy() * scale
    units = np.arange(len(y)) if cov in ("HC2", "HC3") else data["g"].to_numpy()
    residualizer = np.eye(len(y)) - x @ np.linalg.pinv(x)
    values, vectors = np.linalg.eigh(residualizer * (units == units[:, None]))
    adjustment = vectors / values ** (1 if cov == "HC3" else 0.5) @ vectors.T
    influence = contrasts @ np.linalg.pinv(x) @ adjustment
    parts = influence[:, None] * (units == np.unique(units)[:, None]) @ residualizer
    k = parts @ parts.mT
    df = np.trace(k, axis1=1, axis2=2) ** 2 / (k**2).sum(axis=(1, 2))
    return np.linalg.norm(parts @ y, axis=1) * stats.t.ppf(0.975, df)


def get_half_widths(fit, new):
    result = fit.predict(new, interval="mean")
    return np.asarray(result["upper"]) - np.asarray(result["prediction"])


@each_estimator
def test_weighted_interval_matches_definition(engine, cov):
    rng = np.random.default_rng(0)
    data, new = make_data(rng, 120, 11), make_data(rng, 60, 11)[::6]
    data.loc[100, "x"] = 3_000  # a leverage near 1
    fit = hm.ols("y ~ x + z + C(f)", data, weights="w", cov=cov)
    expected = compute_expected_half_widths(data, new, cov, data["w"])
    assert_allclose(get_half_widths(fit, new), expected, rtol=1e-6)


@settings(max_examples=15)
@given(st.integers(0, 999), st.sampled_from(ESTIMATORS))
def test_counts_match_repeated_rows(seed, cov):
    rng = np.random.default_rng(seed)
    data = make_data(rng, 40, 2).assign(copies=rng.integers(1, 4, 40))
    fit = hm.ols("y ~ x + z + C(f)", data, counts="copies", cov=cov)
    expected = compute_expected_half_widths(
        data.loc[data.index.repeat(data["copies"])], data[:3], cov
    )
    assert_allclose(get_half_widths(fit, data[:3]), expected, rtol=1e-7)


@each_estimator
def test_wide_design_is_approximated_closely(engine, cov):
    rng = np.random.default_rng(1)
    data, new = make_data(rng, 260, 30), make_data(rng, 150, 30)[::10]
    actual = get_half_widths(hm.ols("y ~ x + z + C(f)", data, cov=cov), new)
    ratios = actual / compute_expected_half_widths(data, new, cov)
    assert 0.96 < ratios.min() < ratios.max() < 1.15


@pytest.mark.parametrize("sizes", [[3, 100, 100, 100], [3, *[20] * 40], [3, 40_000, 40_000]])
def test_level_mean_has_one_sample_interval_for_any_reference(sizes, tmp_path):
    f = np.arange(len(sizes)).repeat(sizes)
    y = np.random.default_rng(0).normal(size=len(f))
    expected = [stats.sem(y[f == k]) * stats.t.ppf(0.975, sizes[k] - 1) for k in (0, 1)]
    for reference in (0, 2):
        fit = hm.ols(f"y ~ C(f, ref={reference})", {"f": f, "y": y}, cov="HC2")
        with pytest.warns(hm.HatmatrixWarning, match="under 5 rows"):
            fit.save(tmp_path / "fit.json")
        for each in (fit, hm.load(tmp_path / "fit.json")):
            assert_allclose(get_half_widths(each, {"f": [0, 1]}), expected, rtol=1e-7)


@pytest.mark.parametrize(("size", "is_saved"), [(20, False), (200, True)])
def test_fourth_moments_are_not_saved_if_they_determine_rows(tmp_path, size, is_saved):
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=(size, 6)), "y": rng.normal(size=size)}
    fit = hm.ols("y ~ x", data)
    fit.save(path := tmp_path / "fit.json")
    assert ('"polynomial"' in json.dumps(json.loads(path.read_text()))) == is_saved
    expected = get_half_widths(fit, data)
    assert_allclose(get_half_widths(hm.load(path), data), expected, rtol=1e-12 if is_saved else 0.2)


@pytest.mark.parametrize(
    "cov",
    [*ESTIMATORS, "classical", "HC1", hm.HAC("g"), hm.HAC("g", 2), hm.Cluster("g", "f")],
    ids=str,
)
def test_contrast_statistics_match_coefficient_table(cov, tmp_path):
    fit = hm.ols("y ~ x + z", make_data(np.random.default_rng(0), 150, 8), cov=cov)
    fit.save(tmp_path / "fit.json")
    for each in (fit, hm.load(tmp_path / "fit.json")):
        estimate = each._covariance_estimate
        solution = estimate.model.solution
        contrasts = solution.correlation_factor * solution.unscaled_se[:, None]
        variances, df = estimate.compute_contrast_statistics(contrasts)
        assert_allclose(np.transpose([variances**0.5, df]), fit.to_frame()[["se", "df"]], rtol=1e-9)


@each_estimator
def test_row_has_same_interval_alone_and_in_large_batch(engine, cov):
    rng = np.random.default_rng(0)
    data, new = make_data(rng, 100, 3), make_data(rng, 1_001, 3)
    fit = hm.ols("y ~ x + z + C(f)", data, cov=cov)
    # A large batch interpolates the t quantiles.
    assert_allclose(get_half_widths(fit, new)[-5:], get_half_widths(fit, new[-5:]), rtol=1e-7)
