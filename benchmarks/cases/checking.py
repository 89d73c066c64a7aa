"""What follows a fit (rows, check, plot, report, table, file), and generalized least squares."""

import io
import re
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import statsmodels.api as sm
import statsmodels.formula.api as smf
from matplotlib.figure import Figure
from scipy.signal import lfilter
from statsmodels.iolib.summary2 import summary_col
from statsmodels.stats import diagnostic, stattools

import hatmatrix as hm
from cases.case import Case, Job, Peer
from cases.peers import STATSMODELS
from cases.tables import build_formula, extract_columns, make_correlated_table, make_survey_table

MIXED = "y ~ x0 + x1 + age + score + income + region"
USED = MIXED.replace("~", "+").split(" + ")
# Kept until the process ends.
_FOLDER = tempfile.TemporaryDirectory()


def add_intercept(data):
    return np.column_stack([np.ones(len(data.matrix)), data.matrix])


def make_observations_job(rows: int) -> Job:
    formula = build_formula(table := make_correlated_table(rows, 8))

    def run_hatmatrix(data):
        return extract_columns(hm.ols(formula, data).observations(), "cooks_distance")

    def run_peer(data):
        return sm.OLS(data["y"], add_intercept(data)).fit().get_influence().cooks_distance[0]

    return Job(table, run_hatmatrix, [Peer("statsmodels", run_peer, "arrays", "statsmodels.api")])


def find_max_cooks_distance(check: hm.Check) -> float:
    """It is read from the printed words, which give two digits."""
    return float(re.findall(r"distance is ([\d.e-]*\d)", repr(check))[0])


def make_check_job(rows: int) -> Job:
    """The peer is the usual set of tests, which does less: it looks along no regressor."""
    table = make_survey_table(rows)
    mean = pl.col("x0") + pl.col("age") / 20 + pl.col("income").fill_null(0) / 2e4
    table = table.with_columns(y=mean + np.random.default_rng(0).normal(size=rows))

    def run_peer(frame):
        fit = smf.ols(MIXED, frame).fit()
        diagnostic.linear_reset(fit, cov_type="HC3")
        diagnostic.het_breuschpagan(fit.resid, fit.model.exog)
        stattools.omni_normtest(fit.resid)
        return fit.get_influence().cooks_distance[0].max()

    return Job(
        table,
        lambda data: find_max_cooks_distance(hm.ols(MIXED, data).check()),
        [Peer("statsmodels, four tests", run_peer, "pandas", STATSMODELS)],
        ("check", "{data}", MIXED),
        rtol=0.05,
        used_columns=USED,
    )


def make_formula_search_job(rows: int) -> Job:
    """Here the mean curves in age and income, so the check tries other formulas."""
    return Job(
        make_survey_table(rows), lambda data: find_max_cooks_distance(hm.ols(MIXED, data).check())
    )


def make_plot_job(rows: int) -> Job:
    formula = build_formula(table := make_correlated_table(rows, 4))

    def compute_slopes(figure):
        figure.savefig(io.BytesIO(), format="png")
        ends = [axes.lines[-1].get_xydata()[[0, -1]] for axes in figure.axes]
        return np.sort([(y1 - y0) / (x1 - x0) for (x0, y0), (x1, y1) in ends])

    def run_peer(frame):
        fit, figure = smf.ols(formula, frame).fit(), Figure((7.8, 5.6))
        return compute_slopes(sm.graphics.plot_ccpr_grid(fit, table.columns[:4], (2, 2), figure))

    peers = [Peer("statsmodels", run_peer, "pandas", STATSMODELS)]
    return Job(table, lambda data: compute_slopes(hm.ols(formula, data).plot()), peers)


def make_report_job(rows: int) -> Job:
    def run_hatmatrix(data):
        hm.report(hm.ols(MIXED, data), path := Path(_FOLDER.name, "report.html"))
        return float(re.findall(r"off by <b>(.*?)<", path.read_text("utf-8"))[0])

    command = ("report", "{data}", MIXED, "--output", "{directory}/report.html")
    return Job(make_survey_table(rows), run_hatmatrix, (), command, used_columns=USED)


def make_table_job(rows: int) -> Job:
    formulas = ("y ~ x0 + x1", MIXED)

    def get_x0_value(text):
        return [*map(float, re.findall(r"-?\d+\.\d+", re.findall(r"x0.*\n.*", text)[0]))]

    def run_hatmatrix(data):
        return get_x0_value(
            hm.table([hm.ols(formula, data) for formula in formulas], "latex", digits=8)
        )

    def run_peer(frame):
        fits = [smf.ols(formula, frame).fit(cov_type="HC3") for formula in formulas]
        return get_x0_value(summary_col(fits, "%.10f").as_latex())

    return Job(
        make_survey_table(rows),
        run_hatmatrix,
        [Peer("statsmodels", run_peer, "pandas", STATSMODELS)],
        used_columns=USED,
    )


def make_model_file_job(rows: int) -> Job:
    path = Path(_FOLDER.name, "model")

    def run_hatmatrix(data):
        hm.ols(MIXED, data).save(path)
        return hm.load(path).se["x0"]

    def run_peer(frame):
        fit = smf.ols(MIXED, frame).fit(cov_type="HC3")
        fit.save(path, remove_data=True)
        return sm.load(path).bse["x0"]

    return Job(
        make_survey_table(rows),
        run_hatmatrix,
        [Peer("statsmodels", run_peer, "pandas", STATSMODELS)],
        used_columns=USED,
    )


def make_series(rows: int) -> pl.DataFrame:
    noise = lfilter([1], [1, -0.6], np.random.default_rng(rows).normal(size=rows))
    return make_correlated_table(rows, 8).with_columns(
        pl.col("y") + 2 * noise, t=pl.int_range(rows)
    )


def make_ar1_job(rows: int) -> Job:
    formula = build_formula(table := make_series(rows))

    def run_hatmatrix(data):
        return hm.gls(formula, data, hm.AR1("t")).to_frame()["se"].to_numpy()

    def run_peer(data):
        return sm.GLSAR(data["y"], add_intercept(data), 1).iterative_fit().bse

    # GLSAR drops the first row, and takes the correlation from residuals, not the likelihood.
    peers = [Peer("statsmodels", run_peer, "arrays", "statsmodels.api")]
    return Job(table, run_hatmatrix, peers, rtol=10 / rows + 1e-3)


def make_given_covariance_job(rows: int) -> Job:
    formula = build_formula(table := make_series(rows))
    noise = np.eye(rows) + 5 / (1 + np.abs(np.arange(rows) - np.arange(rows)[:, None])) ** 2

    def run_hatmatrix(data):
        return hm.gls(formula, data, noise).to_frame()["se"].to_numpy()

    def run_peer(data):
        return sm.GLS(data["y"], add_intercept(data), noise).fit().bse

    return Job(table, run_hatmatrix, [Peer("statsmodels", run_peer, "arrays", "statsmodels.api")])


_FEW = ("pandas", "Polars", "CSV")
CASES = [
    Case("Fit and observations", make_observations_job),
    Case("Fit and check", make_check_job, streams=True),
    Case("Fit, check and find a better formula", make_formula_search_job, interfaces=_FEW),
    Case("Fit and plot", make_plot_job, interfaces=_FEW),
    Case("Fit and report", make_report_job, interfaces=("command",)),
    Case("Two fits and a table", make_table_job, interfaces=_FEW),
    Case("Fit, save and load", make_model_file_job, interfaces=_FEW),
    Case("gls, AR(1) noise", make_ar1_job),
    Case("gls, a given matrix", make_given_covariance_job, (100, 3_000), _FEW),
]
