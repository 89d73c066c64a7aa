"""hatmatrix compare"""

import os
from argparse import ArgumentParser, Namespace

from hatmatrix.cli.options import (
    add_data_options,
    add_json_option,
    add_reader_options,
    get_data_keywords,
    open_data,
)
from hatmatrix.cli.output import print_json
from hatmatrix.display.formatting import to_row_dicts
from hatmatrix.smoothers.registry import parse_smoother
lazy from hatmatrix.model_selection import compare

SUMMARY = "rank smoothers, for one FORMULA or several, by out-of-sample RMSE"
EXAMPLE = 'wages.csv "log(wage) ~ education" "log(wage) ~ education + age" --cluster firm'


def add_options(command: ArgumentParser) -> None:
    add_data_options(command)
    add = command.add_argument
    add(
        "--smoother", action="append", help='such as spline or "knn(k=5)"; repeatable (default all)'
    )
    add("--cluster", metavar="COLUMN", help="hold out whole clusters")
    add("--seed", type=int, default=0, help="of the fold assignment")
    add("--sample", metavar="ROWS", type=int, help="the maximum number of rows to use")
    add_json_option(command)
    add_reader_options(command)


def _is_formula(argument: str) -> bool:
    response, _, terms = argument.partition("~")
    return bool(response.strip() and terms.strip()) and not os.path.exists(argument)


def run(options: Namespace) -> None:
    formulas = [options.formula]
    # argparse takes all but the last formula for files.
    while len(options.file) > 1 and _is_formula(options.file[-1]) and _is_formula(formulas[0]):
        formulas.insert(0, options.file.pop())
    result = compare(
        formulas if len(formulas) > 1 else formulas[0],
        open_data(options),
        options.smoother and [parse_smoother(text) for text in options.smoother],
        **get_data_keywords(options),
        cluster=options.cluster,
        seed=options.seed,
        sample=options.sample,
    )
    if options.json:
        print_json(
            {
                "formula": result.formula,
                "n": result.n,
                "dropped": result.dropped,
                "scored": result.scored,
                "method": result.method,
                "recommended": result.recommended,
                "recommendation": result.recommendation,
                "eliminated": result.eliminated,
                "notes": result.notes,
                "smoothers": to_row_dicts(result.columns),
            }
        )
    else:
        print(result)
