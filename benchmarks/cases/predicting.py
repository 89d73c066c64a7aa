"""Predictions for the table's rows from a fit to others, and the weights behind them."""

import tempfile
from pathlib import Path

import numpy as np
import statsmodels.api as sm
import statsmodels.formula.api as smf
from harness import run_older_peer

import hatmatrix as hm
from cases.case import Case, Job, Peer
from cases.peers import STATSMODELS, make_older_peer
from cases.tables import build_formula, extract_columns, make_correlated_table, make_survey_table

# Kept until the process ends, for the command's model files.
_MODELS = tempfile.TemporaryDirectory()


def build_command(fit: hm.Fit, *flags: str) -> tuple[str, ...]:
    fit.save(path := Path(_MODELS.name, "model.json"))
    return ("predict", str(path), "{data}", "--output", "{directory}/predicted.parquet", *flags)


def make_numeric_job(rows: int) -> Job:
    formula = build_formula(train := make_correlated_table(20_000, 8, seed=1))
    fit = hm.ols(formula, train)
    run_older_peer("fit", train, formula=formula)
    by_formula = smf.ols(formula, train.to_pandas()).fit()
    peers = [
        make_older_peer("fereg", "predict"),
        Peer("statsmodels", by_formula.predict, "pandas", STATSMODELS),
    ]
    new = make_correlated_table(rows, 8).drop("y")
    return Job(
        new,
        lambda data: extract_columns(fit.predict(data), "prediction"),
        peers,
        build_command(fit),
    )


def make_mixed_job(rows: int, interval: str | None = None, method: str | None = None) -> Job:
    formula = "y ~ x0 + x1 * x2 + age + score + region + trade"
    train = make_survey_table(20_000, seed=1)
    fit = hm.ols(formula, train)
    run_older_peer("fit", train, formula=formula)
    by_formula = smf.ols(formula, train.to_pandas()).fit(
        cov_type="HC3" if interval == "mean" else "nonrobust"
    )
    new = make_survey_table(rows).drop("y", "x3", "income", "w")
    peers, flags = [make_older_peer("fereg", "predict")], ()
    if interval:

        def compute_upper_bound(frame):
            return by_formula.get_prediction(frame).conf_int(obs=interval == "prediction")[:, 1]

        peers = [Peer("statsmodels", compute_upper_bound, "pandas", STATSMODELS)]
        flags = ("--interval", interval, *(("--method", method) if method else ()))

    def run_hatmatrix(data):
        result = fit.predict(data, interval=interval, method=method)
        return extract_columns(result, "upper" if interval else "prediction")

    def validate(expected, actual):
        """Our default bounds allow for heteroskedasticity, or have their own df."""
        if interval == "mean":
            np.testing.assert_allclose(expected, actual, atol=0.01)
            return
        below = np.mean(make_survey_table(rows)["y"].to_numpy() <= [expected, actual], axis=1)
        np.testing.assert_allclose(below, 0.975, atol=0.01 + 0.5 / rows**0.5)

    exact = not interval or method == "classical"
    return Job(
        new, run_hatmatrix, peers, build_command(fit, *flags), 1e-4, None if exact else validate
    )


def make_explain_job(rows: int, is_full: bool = False) -> Job:
    table, new = make_correlated_table(rows, 8), make_correlated_table(20, 8, seed=1)
    formula, points = build_formula(table), sm.add_constant(new.drop("y").to_numpy())

    def run_hatmatrix(data):
        fit = hm.ols(formula, data)
        return (
            fit.prediction_weights(new)[:, :50]
            if is_full
            else extract_columns(fit.explain(new), "weight")
        )

    def run_peer(data):
        x = np.column_stack([np.ones(rows), data.matrix])
        weights = np.linalg.solve(x.T @ x, points.T).T @ x.T
        if is_full:
            return weights[:, :50]
        top = np.take_along_axis(weights, np.argpartition(-abs(weights), 10)[:, :10], 1)
        return np.take_along_axis(top, np.argsort(-abs(top)), 1).ravel()

    return Job(table, run_hatmatrix, [Peer("NumPy by hand", run_peer, "arrays")])


CASES = [
    Case("predict, 8 columns", make_numeric_job, streams=True),
    Case("predict, text factors", make_mixed_job),
    Case("predict, intervals for the mean", lambda rows: make_mixed_job(rows, "mean")),
    Case(
        "predict, prediction intervals",
        lambda rows: make_mixed_job(rows, "prediction"),
        streams=True,
    ),
    Case(
        "predict, classical intervals", lambda rows: make_mixed_job(rows, "prediction", "classical")
    ),
    Case("Fit and explain 20 rows", make_explain_job, streams=True),
    Case("Fit and weights for 20 rows", lambda rows: make_explain_job(rows, is_full=True)),
]
