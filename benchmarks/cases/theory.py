"""The functions of `hatmatrix.theory` that take rows. Those of plain arrays have one interface."""

import numpy as np
import polars as pl
from scipy import linalg, stats
from sklearn.linear_model import Ridge
from statsmodels.regression.linear_model import yule_walker

import hatmatrix as hm
from cases.case import Case, Job, Peer
from cases.checking import make_series
from cases.tables import build_formula, make_correlated_table, make_survey_table
from hatmatrix import theory


def make_moments_job(table: pl.DataFrame) -> Job:
    gaps = any(table.null_count().row(0))

    def run_hatmatrix(data):
        result = theory.Moments.of(data)
        return np.vstack([result.mean, result.cov])

    def run_numpy(data):
        array = data.matrix
        if gaps:
            array = np.column_stack([*data.values()])
            array = array[~np.isnan(array).any(axis=1)]
        return np.vstack([array.mean(axis=0), np.cov(array.T)])

    def run_pandas(frame):
        complete = frame.dropna().astype(float) if gaps else frame
        return np.vstack([complete.mean(), complete.cov()])

    peers = [Peer("numpy.cov", run_numpy, "arrays"), Peer("pandas", run_pandas, "pandas")]
    return Job(table, run_hatmatrix, peers)


def make_bayes_job(rows: int) -> Job:
    """scikit-learn gives the mode alone, with no intervals."""
    formula, prior = (
        build_formula(table := make_correlated_table(rows, 8)),
        theory.Prior(precision=50),
    )

    def run_hatmatrix(data):
        return theory.bayes(formula, data, prior).to_frame()["map"].to_numpy()[1:]

    def run_peer(data):
        return Ridge(50).fit(data.matrix, data["y"]).coef_

    return Job(table, run_hatmatrix, [Peer("scikit-learn", run_peer, "arrays")])


def make_wiener_from_series_job(rows: int) -> Job:
    def run_hatmatrix(data):
        return theory.wiener_from_series(data["y"], 12).weights

    def run_peer(data):
        return yule_walker(data["y"], 12, "mle")[0]

    return Job(
        make_series(rows).select("y"), run_hatmatrix, [Peer("statsmodels", run_peer, "arrays")]
    )


def make_wiener_job(lags: int) -> Job:
    """SciPy does not check that any series has these covariances."""

    def run_peer(data):
        return linalg.solve_toeplitz(data["c"][:-1], data["c"][1:])

    table = pl.DataFrame({"c": (1.0 + np.arange(lags)) ** -0.7})
    return Job(
        table, lambda data: theory.wiener(data["c"]).weights, [Peer("SciPy", run_peer, "arrays")]
    )


def make_proportions_job(rows: int) -> Job:
    rng = np.random.default_rng(rows)
    trials = rng.geometric(0.01, rows)
    table = pl.DataFrame({"hits": rng.binomial(trials, rng.beta(2, 9, rows)), "trials": trials})

    def run_hatmatrix(data):
        return np.array(theory.beta_bernoulli(data["hits"], data["trials"]).interval())

    def run_peer(data):
        return stats.beta.interval(0.95, 1 + data["hits"], 1 + data["trials"] - data["hits"])

    return Job(table, run_hatmatrix, [Peer("SciPy", run_peer, "arrays")])


def make_gauss_markov_job(rows: int) -> Job:
    table = make_correlated_table(rows, 4)
    design = np.column_stack([np.ones(rows), table.drop("y").to_numpy()])
    every_other = np.linalg.pinv(design * (np.arange(rows) % 2)[:, None])

    return Job(table, lambda _: theory.gauss_markov(design, every_other).excess)


def make_bias_variance_job(rows: int) -> Job:
    formula, new = (
        build_formula(table := make_correlated_table(rows, 4)),
        make_correlated_table(50, 4, seed=1),
    )
    smoothers = [hm.Linear(), hm.Ridge(1.0)]

    def run_hatmatrix(data):
        return theory.bias_variance(formula, data, smoothers, {"x0": 1}, new=new).mse

    return Job(table.drop("y"), run_hatmatrix)


CASES = [
    Case(
        "Moments, 8 columns",
        lambda n: make_moments_job(make_correlated_table(n, 8).drop("y")),
        streams=True,
    ),
    Case(
        "Moments, mixed types and gaps",
        lambda n: make_moments_job(make_survey_table(n).drop("region", "trade")),
    ),
    Case("bayes", make_bayes_job),
    Case("wiener_from_series", make_wiener_from_series_job, interfaces=("pandas", "Polars", "C")),
    Case("wiener, rows as lags", make_wiener_job, (100, 5_000), ("C",)),
    Case("beta_bernoulli, rows as groups", make_proportions_job, interfaces=("C",)),
    Case("gauss_markov", make_gauss_markov_job, interfaces=("C",)),
    Case("bias_variance", make_bias_variance_job, interfaces=("Polars",)),
]
