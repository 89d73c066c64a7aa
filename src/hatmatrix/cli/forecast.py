"""hatmatrix forecast"""

from argparse import ArgumentParser, Namespace

from hatmatrix.api import load
from hatmatrix.cli.options import add_json_option, add_level_option, add_reader_options, get_files
from hatmatrix.cli.output import print_message
from hatmatrix.cli.predict import parse_quantiles
from hatmatrix.errors import format_count
lazy from hatmatrix.cli.table_writers import select_writer, write_output

SUMMARY = "forecast later periods from a saved model"
EXAMPLE = "sales.json --steps 12 --level 0.9"


def add_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="a file that --save wrote")
    add("file", metavar="FILE", nargs="*", help="the future rows")
    add("--steps", metavar="N", type=int, help="forecast the next N periods, in place of FILE")
    add("--output", metavar="OUT", help="a .csv or .parquet file (default: CSV on standard output)")
    add_level_option(command)
    add("--quantiles", metavar="Q", action="append", help="such as 0.1,0.5,0.9")
    add("--original-units", action="store_true", help="invert the response's transformation")
    add_json_option(command)
    add_reader_options(command)


def run(options: Namespace) -> None:
    select_writer(options)
    forecasts = load(options.model).forecast(
        get_files(options) if options.file else None,
        steps=options.steps,
        level=options.level,
        quantiles=parse_quantiles(options.quantiles or []),
        original_units=options.original_units,
    )
    write_output(options, [forecasts])
    if count := (forecasts["flag"] == "uncalibrated").sum():
        rows = format_count(int(count), "row")
        print_message("note", f"the history is too short to calibrate the interval of {rows}.")
    if count := forecasts["prediction"].null_count():
        print_message("note", f"no forecast for {format_count(count, 'row')}: see 'flag'.")
