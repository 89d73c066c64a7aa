"""Files written by 0.2.0 keep their meaning where formulas and module paths have changed."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import hatmatrix as hm

DIRECTORY = Path(__file__).parent / "format_1"


@pytest.mark.parametrize("name", ["ifelse", "sum"])
def test_saved_fit_keeps_its_rows(name, tmp_path):
    fit = hm.load(DIRECTORY / f"{name}.json")
    fit.save(tmp_path / "model.json", include_data=True)
    for loaded in (fit, hm.load(tmp_path / "model.json")):
        residuals = loaded.observations()["residual"]
        assert len(residuals) == loaded.n == 23
        assert residuals.sum() == pytest.approx(0, abs=1e-10)


def test_pickled_fits_estimators_and_settings_load():
    saved = pickle.loads((DIRECTORY / "objects.pickle").read_bytes())
    fit, spline, knn, *settings = saved["objects"]
    x = np.arange(-10.0, 20)[:, None]
    actual = [fit.predict({"X": x})["prediction"], spline.predict(x), knn.predict(x)]
    np.testing.assert_allclose(actual, saved["predictions"], atol=1e-10)
    covariances = [hm.Cluster("g"), hm.HAC("t"), hm.Bootstrap(), hm.AR1("t")]
    assert settings == [*covariances, hm.File("d.csv"), hm.Forest(), hm.KernelRidge()]
