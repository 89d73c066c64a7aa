"""hatmatrix rolling"""

from argparse import ArgumentParser, Namespace

import hatmatrix as hm
from hatmatrix.cli.covariance import add_covariance_options, parse_covariance
from hatmatrix.cli.options import (
    add_by_option,
    add_file_arguments,
    add_json_option,
    add_level_option,
    add_reader_options,
    open_data,
)
from hatmatrix.cli.output import print_message
from hatmatrix.errors import OptionError, format_count, validate_level
lazy from hatmatrix.cli.table_writers import select_writer, write_output

SUMMARY = "fit a formula to a moving window, and write the coefficients of each period"
EXAMPLE = 'returns.csv "ret ~ market" --window 250 --time day --by stock'


def add_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add_file_arguments(command, "the data")
    add("formula", metavar="FORMULA", help='in quotes, such as "y ~ x + log(z)"')
    add("--time", metavar="COLUMN", required=True, help="the time index, of numbers or dates")
    add("--window", required=True, help="a number of periods, a duration such as 90d, or expanding")
    add("--min-rows", type=int, metavar="N", help="fit every window with N or more usable rows")
    add_by_option(command)
    add("--weights", metavar="COLUMN", help="the relative precision of each row")
    add("--sampling-weights", metavar="COLUMN", help="each row's inverse inclusion probability")
    add("--predictions", action="store_true", help="write one-step-ahead predictions instead")
    add("--output", metavar="OUT", help="a .csv or .parquet file (default: CSV on standard output)")
    add_covariance_options(command)
    add_level_option(command)
    add_json_option(command)
    add_reader_options(command)
    command.set_defaults(panel=None)


def run(options: Namespace) -> None:
    validate_level(options.level)
    select_writer(options)
    window, cov = options.window, parse_covariance(options)
    if window.isascii() and window.isdigit():
        window = int(window[:20])
    if cov is not None and options.predictions:
        raise OptionError("--predictions has no standard errors. Omit it, or omit their options.")
    if cov is None and options.level != 0.95:
        raise OptionError("--level applies to standard errors. Add --cov HC3, or omit it.")
    if "impute" in options.missing:
        raise OptionError("rolling does not impute, which would use later rows. Omit --missing.")
    fit = hm.fit_rolling(
        options.formula,
        open_data(options),
        window=None if window in ("expanding", "none", "None") else window,
        time=options.time,
        by=options.by,
        min_rows=options.min_rows,
        weights=options.weights,
        sampling_weights=options.sampling_weights,
        cov=cov,
    )
    if options.predictions:
        table = fit.get_predictions()
    else:
        table = fit.get_coefficients() if cov is None else fit.to_frame(options.level)
    write_output(options, [table])
    if failures := list(fit.failures.values()):
        count = format_count(len(failures), "window")
        print_message("note", f"{count} failed. In the first, {failures[0]}")
