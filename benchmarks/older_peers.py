# /// script
# requires-python = ">=3.13,<3.15"
# dependencies = [
#     "fereg>=0.4.1",
#     "pandas>=3.1.2",
#     "polars>=2.2",
#     "polars-reg>=0.1.4; python_version < '3.14'",
#     "pyarrow>=27",
#     "pyfixest>=0.60",
# ]
# ///
"""Peers that time themselves in an older Python: fereg needs 3.14 or less, polars-reg 3.13.

`harness.run_older_peer` starts this script, and sends it pickled requests on standard input.
"""

import functools
import importlib
import pickle
import sys
import time
import warnings

import fereg
import numpy as np
import pyfixest


def run_fereg(table, formula, ssc=None, **options):
    # By default it multiplies even HC3 by n / (n - p).
    corrections = fereg.ssc(**(ssc or {"k_adj": options["vcov"] != "HC3"}))
    return fereg.feols(formula, table, ssc=corrections, **options).tidy()["Std. Error"].to_numpy()


def run_polars_reg(table, formula, **options):
    return (
        importlib.import_module("polars_reg")
        .ols(formula, table, **options)
        .coef_table()["se"]
        .to_numpy()
    )


def run_pyfixest(table, formula, vcov):
    corrections = pyfixest.ssc(k_adj=vcov != "HC3")
    return pyfixest.feols(formula, table, vcov, ssc=corrections).tidy()["Std. Error"].to_numpy()


def run_joint_test(table, formula, restrictions):
    fit = fereg.feols(formula, table, vcov="HC1")
    statistic = fit.wald_test(restrictions, np.zeros(len(restrictions)), "chi2")["statistic"]
    return [statistic / len(restrictions)]


def main():
    warnings.simplefilter("ignore")
    requests, replies, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    table, kept = None, {}
    jobs = {
        "fereg": run_fereg,
        "polars-reg": run_polars_reg,
        "pyfixest": run_pyfixest,
        "joint_test": run_joint_test,
        "fit": lambda table, formula: kept.update(fit=fereg.feols(formula, table)),
        "predict": lambda table: kept["fit"].predict(table),
        "python": lambda _: sys.executable,
    }
    while requests.peek(1):
        name, sent, options = pickle.load(requests)
        table = table if sent is None else sent
        job = functools.partial(jobs[name], table, **options)
        began = time.perf_counter()
        try:
            answer = job()
        except ImportError as error:
            answer = error
        pickle.dump((time.perf_counter() - began, answer), replies)
        replies.flush()


if __name__ == "__main__":
    main()
