"""`interval="mean"` reaches its coverage, averaged over x, or is refused."""

import tracemalloc

import numpy as np
import pytest

import hatmatrix as hm

# For each design: the number of regressors, the mean function and the error SD.
DESIGNS = {
    "constant": (1, lambda x: 0 * x[:, 0], lambda x: x[:, 0] ** 2),
    "linear": (8, lambda x: 0.2 * x.sum(axis=1), lambda x: 1.0),
    "heteroskedastic": (1, lambda x: x[:, 0], lambda x: x[:, 0] ** 2),
    "sine": (1, lambda x: np.sin(9 * x[:, 0]), lambda x: 0.4),
    "weak": (1, lambda x: 0.3 * np.sin(6 * x[:, 0]), lambda x: 1.0),
    "additive": (3, lambda x: np.sin(6 * x[:, 0]) + 4 * (x[:, 1] - 0.5) ** 2, lambda x: 0.3),
    "interaction": (2, lambda x: np.sin(6 * x[:, 0]) * np.cos(3 * x[:, 1]), lambda x: 0.2),
}
NONLINEAR = ["sine", "weak", "additive"]
CASES = [
    ("Constant", "constant", 200, 40),
    ("Ridge", "linear", 200, 20),
    ("Ridge", "heteroskedastic", 200, 20),
    *(("Spline", design, 200, 8) for design in NONLINEAR),
    *(
        (name, design, 200, 4 if name == "KernelRidge" else 8)
        for name in ("KNN", "Kernel", "KernelRidge")
        for design in (*NONLINEAR, "interaction")
    ),
    *((name, "additive", 12_000, 1) for name in ("Spline", "KNN", "Kernel", "KernelRidge")),
]


def simulate_data(design, row_count, seed=0):
    (width, mean, sd), rng = DESIGNS[design], np.random.default_rng(seed)
    x = rng.uniform(size=(row_count, width))
    return {"X": x, "mean": mean(x), "y": mean(x) + sd(x) * rng.normal(size=row_count)}


@pytest.mark.parametrize(("name", "design", "row_count", "replicates"), CASES)
def test_interval_covers_true_mean(name, design, row_count, replicates):
    new, errors, half_widths = simulate_data(design, 200, 999), [], []
    for seed in range(replicates):
        fit = hm.smooth("y ~ X", simulate_data(design, row_count, seed), name)
        table = fit.predict(new, interval="mean")
        errors.append(table["prediction"].to_numpy() - new["mean"])
        half_widths.append((table["upper"] - table["prediction"]).to_numpy())
    assert np.mean(np.abs(errors) < half_widths) >= 0.9
    # Coverage must not come from width alone: a calibrated interval has a ratio of 2.
    assert np.mean(half_widths) < 4.5 * np.sqrt(np.mean(np.square(errors)))


@pytest.mark.parametrize(
    ("name", "row_count"),
    [("Tree", 60), ("Forest", 60), ("Network", 60), ("KNN", 60), ("Kernel", 60), ("Ridge", 8)],
)
def test_refusal_names_cause_and_plot_has_no_band(name, row_count, tmp_path):
    data = simulate_data("linear", row_count)
    fit = hm.smooth("y ~ X", data, name)
    fit.save(tmp_path / "fit.json", include_data=True)
    for model in (fit, hm.load(tmp_path / "fit.json")):
        for method in (None, "classical", "bootstrap"):
            with pytest.raises(hm.OptionError, match=f"interval='mean' .* {name} fit: .*bias"):
                model.predict(data, interval="mean", method=method)
    collections = [item for axes in fit.plot().axes for item in axes.collections]
    bands = [item for item in collections if "Poly" in type(item).__name__]
    assert not any(len(path.vertices) for band in bands for path in band.get_paths())


@pytest.mark.parametrize("name", ["Constant", "Ridge", "Spline"])
def test_interval_is_saved_without_rows(name, tmp_path, engine):
    data = simulate_data("additive", 150) | {"g": np.arange(150) % 12}
    fit = hm.smooth("y ~ X + C(g)", data, name)
    fit.save(tmp_path / "fit.json")
    actual = hm.load(tmp_path / "fit.json").predict(data, interval="mean")
    np.testing.assert_allclose(actual["upper"], fit.predict(data, interval="mean")["upper"])


def test_knn_interval_does_not_expand_tied_rows():
    rng = np.random.default_rng(0)
    data = {"x": rng.integers(15, size=30_000), "y": rng.normal(size=30_000)}
    fit = hm.smooth("y ~ x", data, hm.KNN())
    fit.predict({"x": data["x"][:9]}, interval="mean")
    tracemalloc.start()
    table = fit.predict({"x": data["x"][:400]}, interval="mean")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # A weight for each pair of a new row and one of its 2,000 tied rows would take 6.4 MB.
    assert peak < 2e6
    half_width = (table["upper"] - table["prediction"]).to_numpy()
    np.testing.assert_allclose(half_width, 1.96 / np.sqrt(2_000), rtol=0.25)
