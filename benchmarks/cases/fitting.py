"""Least squares, from the table to the coefficient table with default standard errors."""

import numpy as np
import polars as pl

from cases.case import Case, Job
from cases.peers import (
    make_fereg_peer,
    make_polars_ds_peer,
    make_polars_reg_peer,
    make_se_function,
    make_statsmodels_peer,
)
from cases.tables import build_formula, make_correlated_table, make_survey_table


def make_fit_job(table, formula, peers, *flags, used_columns=None, rtol=1e-6, **options) -> Job:
    command = ("fit", "{data}", formula, *flags)
    return Job(
        table, make_se_function(formula, **options), peers, command, rtol, used_columns=used_columns
    )


def make_all_peers(formula: str, **options) -> list:
    names = formula[4:].split(" + ")
    return [
        make_fereg_peer(formula),
        make_polars_ds_peer(names, **options),
        make_polars_reg_peer(formula),
    ]


def make_default_job(rows: int) -> Job:
    formula = build_formula(table := make_correlated_table(rows, 8))
    return make_fit_job(table, formula, make_all_peers(formula))


def make_wide_job(rows: int) -> Job:
    table = make_correlated_table(rows, 1000)
    # fereg and polars-reg are 6 and 40 times slower than this already at 300 columns.
    return make_fit_job(table, build_formula(table), [make_polars_ds_peer(table.columns[:-1])])


def make_classical_job(rows: int) -> Job:
    formula = build_formula(table := make_correlated_table(rows, 8))
    peers = [
        make_fereg_peer(formula, "iid"),
        make_polars_ds_peer(table.columns[:-1], "se"),
        make_polars_reg_peer(formula, "iid"),
    ]
    return make_fit_job(table, formula, peers, "--cov", "classical", cov="classical")


def make_matrix_term_job(rows: int) -> Job:
    table = make_correlated_table(rows, 8)

    def run_hatmatrix(data):
        matrix = table.drop("y").to_numpy() if data is table else data.matrix
        return make_se_function("y ~ X")({"X": matrix, "y": data["y"]})

    return Job(table, run_hatmatrix, make_all_peers(build_formula(table)))


def make_column_subset_job(rows: int) -> Job:
    table = make_survey_table(rows).drop("y", "^x\\d$").hstack(make_correlated_table(rows, 14))
    formula = "y ~ x0 + x1 + x9"
    return make_fit_job(
        table, formula, make_all_peers(formula), used_columns=["x0", "x1", "x9", "y"]
    )


def make_mixed_types_job(rows: int) -> Job:
    table = make_survey_table(rows).drop("region", "trade", "w")
    formula = build_formula(table) + " + age + income + score"
    return make_fit_job(table, formula, make_all_peers(formula, null_policy="skip"), rtol=1e-4)


def make_factors_job(rows: int) -> Job:
    table = make_survey_table(rows)
    numeric = build_formula(table) + " + age + income + score"
    peers = [make_fereg_peer(numeric + " | region + trade", weights="w")]
    formula = numeric + " + region + trade"
    return make_fit_job(table, formula, peers, "--weights", "w", weights="w", rtol=1e-5)


def make_counts_job(rows: int) -> Job:
    table = make_correlated_table(rows, 8).with_columns(
        k=np.random.default_rng(0).integers(1, 6, size=rows)
    )
    formula = build_formula(table)
    peers = [make_fereg_peer(formula, weights="k", weights_type="fweights")]
    return make_fit_job(table, formula, peers, "--counts", "k", counts="k")


def make_interactions_job(rows: int) -> Job:
    table = make_survey_table(rows).drop("trade", "w", "income")
    formula = "y ~ x0 + x1 + x2 * x3 + age * region + x2:score"
    return make_fit_job(
        table, formula, [make_fereg_peer(formula), make_statsmodels_peer(formula)], rtol=1e-5
    )


def make_transforms_job(rows: int) -> Job:
    table = make_survey_table(rows).select("x0", "x1", "x2", "income", "y")
    formula = "y ~ x0 + x1 + log(income) + poly(x2, 3)"
    powers = [pl.col("x2").pow(k).alias(f"power {k}") for k in (1, 2, 3)]
    by_hand = make_polars_ds_peer(["x0", "x1", pl.col("income").log(), *powers], null_policy="skip")
    return make_fit_job(table, formula, [make_fereg_peer(formula), by_hand], rtol=1e-5)


def make_splines_job(rows: int) -> Job:
    table = make_survey_table(rows).select("x0", "x1", "x2", "age", "y")
    formula = "y ~ x0 + x1 + bs(x2, df=7) + bs(age, df=5)"
    return make_fit_job(table, formula, [make_fereg_peer(formula), make_statsmodels_peer(formula)])


def make_ill_conditioned_job(rows: int) -> Job:
    year = np.random.default_rng(0).uniform(1950, 2020, size=rows)
    table = make_correlated_table(rows, 5).with_columns(
        x4=pl.col("x2") + pl.col("x3") + 1e-4 * pl.col("x4"), x5=year, x6=year**2, x7=year**3
    )
    formula = build_formula(table)
    # It keeps only two or three digits of the standard errors. The other peers keep fewer.
    return make_fit_job(table, formula, [make_fereg_peer(formula, collin_tol=1e-14)], rtol=1e-2)


CASES = [
    Case("ols, 8 correlated columns", make_default_job, streams=True),
    Case("ols, classical errors", make_classical_job),
    Case("ols, a 2-D array as one term", make_matrix_term_job, interfaces=("C", "F")),
    Case("ols, 3 of 20 columns", make_column_subset_job, interfaces=("CSV", "Parquet", "command")),
    Case("ols, integers, float32, gaps", make_mixed_types_job),
    Case("ols, those with text factors and weights", make_factors_job, streams=True),
    Case("ols, counts", make_counts_job),
    Case("ols, interactions", make_interactions_job),
    Case("ols, log and poly", make_transforms_job),
    Case("ols, B-splines", make_splines_job, streams=True),
    Case("ols, ill-conditioned", make_ill_conditioned_job),
    Case("ols, 1,000 columns", make_wide_job, sizes=(10_000,)),
]
