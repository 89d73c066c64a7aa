"""Coverage and interval score of 90% forecast intervals on public series, at rolling origins.

Usage: python benchmarks/studies/forecast_coverage.py [test | development] [--sarimax]

The textbook interval is that of the same regression. SARIMAX has the same regressors and AR(p)
errors, with p up to 3 chosen by BIC. Scores and RMSEs are ratios to the textbook interval's.
"""

import sys
import warnings

import numpy as np
from forecast_data import iter_cases, list_origins

import hatmatrix as hm

LEVEL = 0.9
COLUMNS = ["prediction", "lower", "upper"]


def forecast_hatmatrix(case, train, test):
    fit = hm.ols(case.formula, train, time="t", panel=case.panel, cov="classical")
    return fit.forecast(test, level=LEVEL)[COLUMNS].to_numpy()


def forecast_textbook(case, train, test):
    fit = hm.ols(case.formula, train, cov="classical")
    frame = fit.predict(test, interval="prediction", level=LEVEL, method="classical")
    return frame[COLUMNS].to_numpy()


def forecast_sarimax(case, train, test):
    from patsy import dmatrix
    from statsmodels.tsa.ar_model import ar_select_order
    from statsmodels.tsa.statespace.sarimax import SARIMAX

    if case.panel:
        return np.full((len(test), 3), np.nan)
    terms = case.formula.partition("~")[2].replace("^", "**").replace("log(", "np.log(")
    regressors = np.asarray(dmatrix(terms, case.data))
    # The optimizer converges more reliably on orthonormal regressors and a response of unit scale.
    triangle = np.linalg.qr(regressors[train["t"]], mode="r") / np.sqrt(len(train))
    regressors = regressors @ np.linalg.inv(triangle)
    past, future = regressors[train["t"]], regressors[test["t"]]
    response = train["y"].to_numpy()
    residuals = response - past @ np.linalg.lstsq(past, response)[0]
    order = len(ar_select_order(residuals, 3, trend="n").ar_lags or ())
    scale = residuals.std()
    model = SARIMAX(response / scale, past, order=(order, 0, 0), concentrate_scale=order > 0)
    result = model.fit(disp=False, cov_type="none")
    forecast = result.get_forecast(len(test), exog=future)
    return scale * np.column_stack([forecast.predicted_mean, forecast.conf_int(alpha=1 - LEVEL)])


def score_method(method, case):
    """Return the coverage in percent, the mean interval score and the RMSE."""
    periods, observed, forecasts = case.data["t"], [], []
    for origin in list_origins(case):
        test = case.data[(periods > origin) & (periods <= origin + case.max_horizon)]
        forecasts.append(method(case, case.data[periods <= origin], test))
        observed.append(test["y"])
    y, (centre, lower, upper) = np.concatenate(observed), np.concatenate(forecasts).T
    distance = np.maximum(lower - y, 0) + np.maximum(y - upper, 0)
    score = upper - lower + 2 / (1 - LEVEL) * distance
    coverage = np.mean(np.where(np.isnan(distance), np.nan, distance == 0))
    return 100 * coverage, score.mean(), np.sqrt(np.mean((y - centre) ** 2))


def print_row(name, scores):
    """`scores` has a row for each method, textbook first."""
    cells = [f"{x:.0f}" for x in scores[:, 0]] + [f"{x:.2f}" for x in scores[1:, 1:].T.ravel()]
    print("|", " | ".join([name, *cells]).replace("nan", ""), "|", flush=True)


def main(half, with_sarimax):
    methods = {"textbook": forecast_textbook, "hatmatrix": forecast_hatmatrix}
    methods |= {"SARIMAX": forecast_sarimax} if with_sarimax else {}
    header = [f"{name} coverage" for name in methods]
    header += [f"{name} {measure}" for measure in ("score", "RMSE") for name in list(methods)[1:]]
    print("| Data |", " | ".join(header), "|\n" + "| --- " * (len(header) + 1) + "|")
    series = []
    for case in iter_cases(half):
        scores = np.array([score_method(method, case) for method in methods.values()])
        scores[:, 1:] /= scores[0, 1:].copy()
        print_row(case.name, scores)
        series += [] if case.panel else [scores]
    print_row(f"Mean of {len(series)} series", np.mean(series, axis=0))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main("development" if "development" in sys.argv else "test", "--sarimax" in sys.argv)
