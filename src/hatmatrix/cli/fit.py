"""hatmatrix fit"""

from argparse import ArgumentParser, Namespace
from typing import Any

from hatmatrix.cli.model import add_model_options, fit_from_options
from hatmatrix.cli.options import (
    add_by_option,
    add_json_option,
    add_level_option,
    add_reader_options,
)
from hatmatrix.cli.output import print_json
from hatmatrix.display.formatting import to_row_dicts
from hatmatrix.display.summary import wrap_lines
from hatmatrix.engine.dispatch import declare_single_job
from hatmatrix.errors import OptionError, validate_level
from hatmatrix.formula.responses import has_several_responses
from hatmatrix.results.fit import Fit
from hatmatrix.results.linear import LinearFit
lazy from hatmatrix.cli import collection

SUMMARY = "fit a formula, and print the coefficients with their standard errors"
EXAMPLE = 'wages.csv "log(wage) ~ education + region"'


def add_options(command: ArgumentParser) -> None:
    add_model_options(command)
    add_by_option(command)
    add_level_option(command)
    add = command.add_argument_group("with --by or cbind()").add_argument
    add("--output", metavar="OUT", help="write the whole table to a .csv or .parquet file")
    add("--adjust", metavar="METHOD", help="add p-values adjusted across the fits: holm or fdr")
    command.add_argument("--max-rows", type=int, metavar="N", help="print up to N coefficients")
    command.add_argument(
        "--save", metavar="MODEL", help="write a model file for predict and explain"
    )
    command.add_argument("--include-data", action="store_true", help="store the training rows too")
    command.add_argument(
        "--allow-identifying",
        action="store_true",
        help="save even if the file reproduces the response of a row with leverage 1",
    )
    add_json_option(command)
    add_reader_options(command)


def run(options: Namespace) -> None:
    validate_level(options.level)
    for option in ("--include-data", "--allow-identifying"):
        if options.save is None and getattr(options, option[2:].replace("-", "_")):
            raise OptionError(f"{option} applies to a model file. Add --save MODEL, or omit it.")
    if options.by or has_several_responses(options.formula):
        return collection.run_fit(options)
    for option in ("output", "adjust"):
        if getattr(options, option) is not None:
            raise OptionError(f"--{option} applies to several fits. Add --by COLUMN, or omit it.")
    # A saved model keeps its layout, and only the kernels' layout predicts many rows quickly.
    with declare_single_job(not (options.smoother or options.bootstrap or options.save)):
        _fit_and_print(options)


def _fit_and_print(options: Namespace) -> None:
    fit = fit_from_options(options)
    if options.save is not None:
        fit.save(
            options.save,
            include_data=options.include_data,
            allow_identifying=options.allow_identifying,
        )
    if options.json:
        print_json(_to_json_record(fit, options.level))
    else:
        if isinstance(fit, LinearFit):
            print(fit.summary(options.level, max_rows=options.max_rows), flush=True)
        else:
            print(fit.summary(), flush=True)
        if options.noise is None:  # The check cannot allow for a given covariance matrix.
            print(wrap_lines([fit.summarize_check()]))


def _to_json_record(fit: Fit, level: float) -> dict[str, Any]:
    results = {
        "formula": fit.formula,
        "n": fit.n,
        "dropped": fit.dropped,
        "cv_rmse": fit.cv_rmse,
        "constant_cv_rmse": fit.constant_cv_rmse,
        "effective_df": fit.effective_df,
        "notes": fit.notes,
    }
    if not isinstance(fit, LinearFit):
        return results
    inference = fit.inference()
    if hasattr(fit, "rho"):
        results["rho"] = fit.rho
    return results | {
        "sigma": fit.sigma,
        "loglik": fit.loglik,
        "r2": fit.r2,
        "aliased": fit.aliased,
        "errors": inference.description,
        "level": level,
        "coefficients": to_row_dicts(inference.columns(level)),
    }
