import pickle

import numpy as np
import pytest
from sklearn import config_context
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import hatmatrix as hm
from hatmatrix.sklearn import Regressor
from hatmatrix.smoothers.registry import list_smoothers

RNG = np.random.default_rng(0)
X = RNG.uniform(0, 6, (200, 2))
Y = np.sin(X[:, 0]) + 0.2 * RNG.normal(size=200)


# The checks fit about a hundred times, and tuning is no part of what they check.
FAST_SETTINGS = {
    "Kernel": {"bandwidth": 2},
    "KernelRidge": {"bandwidth": 3},
    "Forest": {"trees": 5},
    "Boosting": {"trees": 15},
    "Network": {"hidden": 4, "iterations": 10},
}


@pytest.mark.parametrize("smoother_class", list_smoothers())
def test_regressor_passes_estimator_checks(smoother_class):
    smoother = smoother_class(**FAST_SETTINGS.get(smoother_class.__name__, {}))
    results = check_estimator(Regressor(smoother), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_smoothers_and_their_settings_can_be_searched():
    grid = [
        {"regressor__smoother": [hm.Linear()]},
        {"regressor__smoother": [hm.Spline()], "regressor__smoother__df": [2.5, 7, 35]},
    ]
    search = GridSearchCV(make_pipeline(StandardScaler(), Regressor()), grid).fit(X, Y)
    assert search.best_estimator_[-1].smoother == hm.Spline(df=7)
    direct = hm.smooth("y ~ X", {"X": X, "y": Y}, hm.Spline(df=7)).predict({"X": X})
    np.testing.assert_allclose(search.predict(X), direct["prediction"], atol=1e-8)


def test_weights_are_those_of_least_squares():
    w = X[:, 1] + 1
    actual = Regressor().fit(X[:, :1], Y, weights=w).predict(X[:, :1])
    np.testing.assert_allclose(actual, np.polyval(np.polyfit(X[:, 0], Y, 1, w=w**0.5), X[:, 0]))


@pytest.mark.parametrize("routed", [False, True])
def test_weighted_pipeline_matches_linear_regression(routed):
    w, scaler, regressor = X[:, 1] + 1, StandardScaler(), Regressor()
    with config_context(enable_metadata_routing=routed):
        if routed:
            scaler.set_fit_request(sample_weight=False)
            regressor.set_fit_request(sample_weight=True)
        weights = {"sample_weight" if routed else "regressor__sample_weight": w}
        make_pipeline(scaler, regressor).fit(X, Y, **weights)
    peer = LinearRegression().fit(scaler.transform(X), Y, w)
    np.testing.assert_allclose(
        [regressor.intercept_, *regressor.coef_], [peer.intercept_, *peer.coef_]
    )


@pytest.mark.parametrize("smoother", ["linear", "ridge"])
def test_coefficients_give_the_predictions_even_if_aliased(smoother):
    x = np.column_stack([X, 2 * X[:, 0]])
    model = Regressor(smoother).fit(x, Y)
    np.testing.assert_allclose(x @ model.coef_ + model.intercept_, model.predict(x))


def test_coef_requires_a_fitted_linear_model():
    assert not hasattr(Regressor(), "coef_")
    assert not hasattr(Regressor("spline").fit(X, Y), "coef_")


@pytest.mark.parametrize(
    ("params", "message"),
    [({"sample_weights": Y**2}, "Did you mean"), ({"weights": Y**2, "sample_weight": Y**2}, "one")],
)
def test_weights_are_never_ignored(params, message):
    with pytest.raises(hm.OptionError, match=message):
        Regressor().fit(X, Y, **params)


def test_a_pickle_holds_no_rows_unless_predicting_needs_them():
    restored = pickle.loads(pickle.dumps(Regressor(hm.Spline()).fit(X, Y)))
    with pytest.raises(hm.NeedsRowsError):
        restored.fit_.observations()
