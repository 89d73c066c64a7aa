"""hatmatrix predict"""

import sys
from argparse import ArgumentParser, Namespace

from hatmatrix.api import load
from hatmatrix.cli.options import (
    add_file_arguments,
    add_json_option,
    add_level_option,
    add_reader_options,
    get_files,
)
from hatmatrix.cli.output import print_message
from hatmatrix.engine.dispatch import declare_single_job
from hatmatrix.errors import OptionError, format_count, quote
from hatmatrix.prediction.new_rows import collect_unseen_levels
from hatmatrix.prediction.predict import PredictionOptions
from hatmatrix.results.fit import Fit
from hatmatrix.results.linear import LinearFit
lazy from hatmatrix.cli.batches import FilePredictions
lazy from hatmatrix.cli.collection import RoutedPredictions
lazy from hatmatrix.cli.table_writers import select_writer, write_csv, write_output

SUMMARY = "predict each row of a file from a saved model"
EXAMPLE = "wages.json new.csv --interval prediction --output predicted.csv"


def add_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="a file that --save wrote")
    add_file_arguments(command, "the new rows")
    add("--output", metavar="OUT", help="a .csv or .parquet file (default: CSV on standard output)")
    add("--interval", metavar="KIND", help="prediction (for a new observation) or mean")
    add_level_option(command)
    add("--method", help="of intervals: local (default), classical or bootstrap")
    add(
        "--quantiles",
        metavar="Q",
        action="append",
        help="of a new observation, such as 0.1,0.5,0.9",
    )
    add("--original-units", action="store_true", help="invert the response's transformation")
    add("--unseen", metavar="average", help="predict unseen levels by averaging the known ones")
    add_json_option(command)
    add_reader_options(command)


def run(options: Namespace) -> None:
    quantiles = parse_quantiles(options.quantiles or [])
    prediction_options = PredictionOptions.parse(
        options.interval,
        options.level,
        options.method,
        quantiles,
        options.original_units,
        options.unseen,
    )
    files = get_files(options)
    writer = select_writer(options)
    fit = load(options.model)
    if isinstance(fit, Fit):
        predictions = FilePredictions(fit.predictor, files, prediction_options)
    else:
        predictions = RoutedPredictions(fit, files, prediction_options)
    # A progress bar would be drawn over rows that go to the same terminal.
    hide_progress = options.output is None and sys.stdout.isatty()
    batches = predictions.iter_batches(writer is not write_csv, hide_progress)
    with collect_unseen_levels(), declare_single_job(isinstance(fit, LinearFit)):
        write_output(options, batches)
    for note in predictions.notes:
        print_message("note", note)
    counts = predictions.flag_counts
    del counts["extrapolation"], counts["uncalibrated"]
    if count := counts.pop("imputed", 0):
        print_message(
            "note",
            f"{format_count(count, 'row')} flagged 'imputed': a column that was complete in "
            "training has a missing value.",
        )
    if options.unseen and (count := counts.pop("unseen level", 0)):
        print_message(
            "note",
            f"{format_count(count, 'row')} flagged 'unseen level': averaged over the known levels.",
        )
    if counts:
        reasons = ", ".join(f"{count:,} {flag}" for flag, count in counts.most_common())
        print_message(
            "note", f"no prediction for {format_count(counts.total(), 'row')}: {reasons}."
        )


def parse_quantiles(arguments: list[str]) -> list[float]:
    try:
        return [float(item) for argument in arguments for item in argument.split(",")]
    except ValueError:
        raise OptionError(
            f"--quantiles is {quote(' '.join(arguments))}. Give fractions, such as 0.1,0.5,0.9."
        ) from None
