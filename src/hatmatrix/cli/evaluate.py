"""hatmatrix evaluate"""

from argparse import ArgumentParser, Namespace

from hatmatrix.api import load
from hatmatrix.cli.options import (
    add_file_arguments,
    add_json_option,
    add_level_option,
    add_reader_options,
    get_files,
)
from hatmatrix.cli.output import print_json
from hatmatrix.display.formatting import to_row_dicts

SUMMARY = "score a saved model's predictions and intervals on held-out rows"
EXAMPLE = "wages.json holdout.csv --level 0.9 --by region"
_JSON_KEYS = ("n", "unscored", "rmse", "cv_rmse", "mae", "bias", "coverage", "level", "notes")


def add_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="a file that --save wrote")
    add_file_arguments(command, "held-out rows, with the response")
    add_level_option(command)
    add("--by", metavar="COLUMN", action="append", help="defines subgroups; repeatable")
    add("--original-units", action="store_true", help="invert the response's transformation")
    add("--unseen", metavar="average", help="score unseen levels by averaging the known ones")
    add_json_option(command)
    add_reader_options(command)


def run(options: Namespace) -> None:
    result = load(options.model).evaluate(
        get_files(options),
        level=options.level,
        by=options.by,
        original_units=options.original_units,
        unseen=options.unseen,
    )
    if options.json:
        figures = {key: getattr(result, key) for key in _JSON_KEYS}
        print_json(figures | {"subgroups": to_row_dicts(result.columns)})
    else:
        print(result)
