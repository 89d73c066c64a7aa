"""Claims about tuned smoothers: the out-of-sample RMSE, and the interval for the mean."""

import numpy as np
import pytest
from public import table

import hatmatrix as hm


def predict_values(fit, x):
    return fit.predict({"X": x})["prediction"].to_numpy()


@pytest.mark.parametrize("name", ["Ridge", "Spline", "KNN", "Kernel", "KernelRidge"])
def test_cv_rmse_is_unbiased_after_tuning(name):
    rng, totals = np.random.default_rng(0), np.zeros(2)
    for _ in range(40):
        x, errors = rng.uniform(size=(160, 4)), rng.normal(size=60)
        mean = x.sum(axis=1)
        fit = hm.smooth("y ~ X", {"X": x[:60], "y": mean[:60] + errors}, name)
        bias = predict_values(fit, x[60:]) - mean[60:]
        totals += fit.cv_rmse**2, np.mean(errors**2) + np.mean(bias**2)
    # The simulation's standard error is about 0.012.
    assert np.sqrt(totals[0] / totals[1]) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("name", "row_count", "compute_mean"),
    [
        ("Spline", 300, lambda x: np.sin(6 * x[0]) + x[0] * x[1]),
        ("Spline", 20_000, lambda x: np.sin(6 * x[0]) + x[0] * x[1]),
        ("Spline", 2_000, lambda x: np.sin(6 * x[0]) * np.cos(3 * x[1])),
        ("Kernel", 200, lambda x: np.sin(20 * x[0])),
    ],
)
def test_mean_interval_covers_truth_that_is_hard_to_detect(name, row_count, compute_mean):
    rng, covered = np.random.default_rng(0), []
    for _ in range(8 if row_count < 1_000 else 2):
        x, new = np.split(rng.uniform(size=(row_count + 500, 4)), [row_count])
        fit = hm.smooth("y ~ X", {"X": x, "y": rng.normal(compute_mean(x.T), 0.3)}, name)
        bounds, mean = fit.predict({"X": new}, interval="mean"), compute_mean(new.T)
        covered.append((bounds["lower"].to_numpy() < mean) & (mean < bounds["upper"].to_numpy()))
    assert np.mean(covered) > 0.9


@pytest.mark.filterwarnings("ignore::hatmatrix.HatmatrixWarning")
def test_curves_do_not_swing_between_outlying_rows():
    # Three very large houses sold cheaply, and one of them has the extreme of several columns.
    data = table("openintro", "ames").drop(columns=["Order", "PID"])
    is_test = np.random.default_rng(0).permutation(len(data)) % 4 == 3
    ridge, spline = (
        hm.smooth("price ~ .", data[~is_test], name, missing="impute").predict(
            data[is_test], unseen="average"
        )["prediction"]
        for name in ("Ridge", "Spline")
    )
    assert np.std(data.price[is_test] - spline) < np.std(data.price[is_test] - ridge)
