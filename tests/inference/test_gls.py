import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import hatmatrix as hm
from hatmatrix.linear.whitening import context


def solve_gls(x, y, noise):
    precision = np.linalg.inv(noise)
    bread = np.linalg.inv(x.T @ precision @ x)
    return bread @ x.T @ precision @ y, bread, bread @ x.T @ precision


@pytest.mark.parametrize("is_matrix", [True, False])
def test_gls_matches_dense_formulas(engine, panel, is_matrix):
    data = panel[:120].assign(t=np.random.default_rng(0).permutation(120))
    data.loc[5, "x"] = np.nan
    noise = 7 * (-0.6) ** np.abs(data["t"].to_numpy() - data["t"].to_numpy()[:, None])
    noise *= np.outer(data["w"], data["w"]) if is_matrix else 1
    fit = hm.gls("y ~ x + C(year)", data, noise if is_matrix else hm.AR1("t", -0.6))

    used, noise = data.drop(5), np.delete(np.delete(noise, 5, 0), 5, 1)
    x = np.column_stack([np.ones(119), used["x"], pd.get_dummies(used["year"], drop_first=True)])
    y = used["y"].to_numpy()
    coefficients, bread, weights = solve_gls(x, y, noise)
    residual = y - x @ coefficients
    rss = residual @ np.linalg.solve(noise, residual)
    assert_allclose(list(fit.coef.values()), coefficients)
    assert_allclose(fit.inference().vcov, bread * rss / (119 - 12), atol=1e-12)
    density = stats.multivariate_normal(cov=noise * rss / 119)
    assert fit.loglik == pytest.approx(density.logpdf(residual))
    about_mean = y - solve_gls(x[:, :1], y, noise)[0]
    assert fit.r2 == pytest.approx(1 - rss / (about_mean @ np.linalg.solve(noise, about_mean)))
    assert_allclose(fit.predict(used)["prediction"], x @ coefficients)
    assert_allclose(fit.prediction_weights(used[:3]), x[:3] @ weights, atol=1e-12)

    rows = fit.observations()
    assert_allclose(rows["residual"], residual)
    assert_allclose(rows["leverage"], np.diag(x @ weights))
    for i in (0, 50, 118):
        rest = np.arange(119) != i
        refit = solve_gls(x[rest], y[rest], noise[rest][:, rest])[0]
        assert rows["loo_residual"].iloc[i] == pytest.approx(y[i] - x[i] @ refit)


def test_diagonal_matrix_equals_weighted_least_rss(panel):
    fit, weighted = (
        hm.gls("y ~ x", panel, np.diag(1 / panel["w"])),
        hm.ols("y ~ x", panel, weights="w"),
    )
    for cov in ("classical", "HC3", hm.Cluster("firm")):
        expected = weighted.inference(cov).to_frame().iloc[:, 1:]
        assert_allclose(fit.inference(cov).to_frame().iloc[:, 1:], expected)
    assert_allclose(fit.influence(), weighted.influence(), atol=1e-12)


def test_ar1_fit_saves_predicts_and_checks(panel, tmp_path):
    fit = hm.gls("y ~ x", panel.assign(t=panel.index), hm.AR1("t"))
    fit.save(tmp_path / "fit.json")
    loaded = hm.load(tmp_path / "fit.json")
    assert str(loaded) == str(fit)
    for interval in ("mean", "prediction"):
        assert loaded.predict(panel, interval=interval).equals(
            fit.predict(panel, interval=interval)
        )
    assert fit.check().p == hm.ols("y ~ x", panel.assign(t=panel.index), cov=hm.HAC("t")).check().p
    assert loaded.rho == fit.rho
    assert dict(loaded.refit(panel.assign(t=panel.index)).coef) == dict(fit.coef)


@pytest.mark.parametrize("order", ["sorted", "reversed", "shuffled"])
def test_weighted_ar1_equals_its_covariance_matrix(engine, panel, order, monkeypatch):
    rng = np.random.default_rng(0)
    t = np.cumsum(rng.choice([1, 3], 200, p=[0.8, 0.2]))
    t = {"sorted": t, "reversed": t[::-1], "shuffled": rng.permutation(t)}[order]
    data = panel[:200].assign(t=t)
    data.loc[[55, 56, 111], "x"] = np.nan
    with monkeypatch.context() as patch:
        if engine == "kernels" and order != "shuffled":
            patch.setattr(context, "MAX_IN_MEMORY_CELLS", 0)
        fit = hm.gls("y ~ x + z", data, hm.AR1("t"), weights="w")
        observations, weights = fit.observations(), fit.prediction_weights(data[:2])
    shuffled = hm.gls("y ~ x + z", data.sample(frac=1, random_state=0), hm.AR1("t"), weights="w")
    assert fit.rho == pytest.approx(shuffled.rho, abs=1e-6)

    noise = fit.rho ** np.abs(t - t[:, None]) / np.sqrt(np.outer(data["w"], data["w"]))
    expected = hm.gls("y ~ x + z", data, noise)
    assert_allclose(fit.to_frame().iloc[:, 1:], expected.to_frame().iloc[:, 1:], rtol=1e-7)
    assert (fit.loglik, fit.r2) == pytest.approx((expected.loglik, expected.r2))
    columns = ["residual", "leverage", "loo_residual"]
    assert_allclose(observations[columns], expected.observations()[columns], atol=1e-10)
    assert_allclose(weights, expected.prediction_weights(data[:2]), atol=1e-12)


@pytest.mark.parametrize("noise", [hm.AR1("t"), np.eye(100) + 0.5])
@pytest.mark.parametrize("cov", [None, "HC3", hm.Cluster("firm")])
def test_model_file_with_data_restores_the_whole_fit(panel, tmp_path, noise, cov):
    data = panel[:100].assign(t=np.arange(100))
    fit = hm.gls("y ~ x", data, noise, weights="w", cov=cov)
    fit.save(tmp_path / "fit.json", include_data=True)
    expected = fit.predict(data, interval="prediction")
    for loaded in (hm.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        assert str(loaded) == str(fit) == str(loaded.refit())
        assert_allclose(loaded.observations(), fit.observations(), atol=1e-12)
        assert dict(loaded.inference("HC1").se) == pytest.approx(dict(fit.inference("HC1").se))
        assert_allclose(loaded.predict(data, interval="prediction")["upper"], expected["upper"])


def test_refit_without_the_saved_matrix_is_refused(panel, tmp_path):
    hm.gls("y ~ x", panel[:50], np.eye(50) + 1).save(tmp_path / "fit.json")
    with pytest.raises(hm.HatmatrixError, match="does not hold the error covariance"):
        hm.load(tmp_path / "fit.json").refit(panel[:50])


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        (np.eye(7), "each of the data's 8 rows"),
        (np.ones((8, 8)), "not positive definite"),
        (np.tril(np.ones((8, 8))), r"not symmetric: \[0, 1\]"),
        (np.eye(8) * np.nan, "finite"),
        ("AR1", "covariance matrix"),
        (hm.AR1("w"), "one series"),
    ],
)
def test_invalid_noise_raises(table_b, noise, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.gls("y ~ x", table_b, noise)


def test_rho_maximizes_the_restricted_likelihood_with_irregular_and_shuffled_times(engine):
    rng = np.random.default_rng(1)
    t = rng.permutation(np.cumsum(rng.choice([1, 2, 7], 150, p=[0.7, 0.25, 0.05])))
    gaps, x = np.abs(t - t[:, None]), np.column_stack([np.ones(150), rng.normal(size=150)])
    y = x[:, 1] + rng.multivariate_normal(np.zeros(150), 0.7**gaps)

    def compute_deviance(rho):
        coefficients, bread, _ = solve_gls(x, y, rho**gaps)
        residual = y - x @ coefficients
        rss = residual @ np.linalg.solve(rho**gaps, residual)
        return 148 * np.log(rss) + np.linalg.slogdet(rho**gaps)[1] - np.linalg.slogdet(bread)[1]

    best = optimize.minimize_scalar(compute_deviance, bounds=(0, 0.99), options={"xatol": 1e-8})
    fit = hm.gls("y ~ x", {"x": x[:, 1], "y": y, "t": t}, hm.AR1("t"))
    assert fit.rho == pytest.approx(best.x, abs=1e-6)


def test_large_matrix_is_fully_validated_and_not_mutated(panel):
    data, noise = panel[:200], np.asfortranarray(np.eye(200) + 1)
    hm.gls("y ~ x", data, noise)
    assert (noise == np.eye(200) + 1).all()
    noise[190, 140] = 0
    with pytest.raises(hm.OptionError, match=r"\[140, 190\] and \[190, 140\] differ"):
        hm.gls("y ~ x", data, noise)
