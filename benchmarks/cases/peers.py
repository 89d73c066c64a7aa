"""Other tools' least squares. Each returns the standard errors of x0 and x1."""

from functools import partial
from typing import Any

import numpy as np
import polars as pl
import polars_ds
import statsmodels.formula.api as smf
from harness import run_older_peer

import hatmatrix as hm
from cases.case import Peer

STATSMODELS = "statsmodels.formula.api"


def make_se_function(formula: str, **options: Any):
    return lambda data: hm.ols(formula, data, **options).to_frame()["se"].to_numpy()[1:3]


def make_older_peer(name: str, job: str = "", **options: Any) -> Peer:
    run, python = partial(run_older_peer, job or name, **options), run_older_peer("python").answer
    return Peer(name, run, imports=name.replace("-", "_"), python=python)


def make_fereg_peer(formula: str, vcov: Any = "HC3", **options: Any) -> Peer:
    first = int("|" not in formula)
    return make_older_peer(
        "fereg", keep=slice(first, first + 2), formula=formula, vcov=vcov, **options
    )


def make_polars_ds_peer(terms: list[Any], std_err: str = "hc3", **options: Any) -> Peer:
    def run(table: pl.DataFrame) -> np.ndarray:
        report = polars_ds.lin_reg_report(
            *terms, target="y", add_bias=True, std_err=std_err, **options
        )
        return table.select(report.alias("r")).unnest("r").to_series(2).to_numpy()[:2]

    return Peer("polars-ds", run, imports="polars_ds")


def make_polars_reg_peer(formula: str, vcov: str = "HC3", **options: Any) -> Peer:
    return make_older_peer("polars-reg", keep=slice(2), formula=formula, vcov=vcov, **options)


def make_statsmodels_peer(formula: str, cov_type: str = "HC3", **options: Any) -> Peer:
    def run(table: Any) -> np.ndarray:
        fit = smf.ols(formula, table).fit(cov_type=cov_type, **options)
        return fit.bse[["x0", "x1"]].to_numpy()

    return Peer("statsmodels", run, "pandas", STATSMODELS)
