"""hatmatrix explain"""

import warnings
from argparse import ArgumentParser, Namespace
from typing import Any

from hatmatrix.api import load
from hatmatrix.cli.options import add_file_arguments, add_json_option, add_reader_options, open_data
from hatmatrix.cli.output import print_json
from hatmatrix.data.in_memory import InMemorySource
from hatmatrix.data.opening import open_source
from hatmatrix.display.summary import Summary, format_number, truncate_middle
from hatmatrix.errors import OptionError, format_count
from hatmatrix.prediction.coercion import get_input_levels, get_input_roles
from hatmatrix.results.fit import Fit
lazy from hatmatrix.cli.table_writers import write_output

SUMMARY = "show the observations with the largest weight in each prediction"
EXAMPLE = "model.json new.csv --top 5"
_MAX_QUERIES = 20
_MAX_REGRESSORS = 5


def add_options(command: ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="written by fit --save --include-data")
    add_file_arguments(command, "the new rows")
    command.add_argument(
        "--output", metavar="OUT", help="write every row to a .csv or .parquet file"
    )
    command.add_argument("--top", type=int, default=10, help="observations for each (default 10)")
    add_json_option(command)
    add_reader_options(command)


def run(options: Namespace) -> None:
    fit = load(options.model)
    if not isinstance(fit, Fit):
        raise OptionError(
            "the model file holds several fits, and explain takes one. In Python, call "
            "hm.load(MODEL)[key].explain(new)."
        )
    design = fit.operator.design
    # Opened once, since standard input cannot be read twice.
    new = open_source(open_data(options), list(get_input_roles(design)), get_input_levels(design))
    if options.output is not None:
        write_output(options, [fit.explain(new, top=options.top)])
        return
    if options.json:
        print_json(fit.explain(new, top=options.top).to_dicts())
        return
    # Each explained row costs a pass over the training rows, so only those shown are explained.
    head = InMemorySource.from_source(new, _MAX_QUERIES)
    contributors = fit.explain(head, top=options.top)
    with warnings.catch_warnings(action="ignore"):  # explain() has issued them
        predictions = fit.predict(head).iter_rows()
    sections = [
        _format_query(
            new.describe_row_location(query),
            value,
            flag,
            contributors.filter(query=query).drop("query"),
        )
        for query, (value, flag) in enumerate(predictions)
    ]
    if new.size > head.size:
        sections.append(
            f"... and {format_count(new.size - head.size, 'more row')}. --json gives them all."
        )
    print("\n\n".join(sections))


def _format_query(
    location: str, prediction: float | None, flag: str | None, contributors: Any
) -> str:
    location = location[0].upper() + location[1:]
    if prediction is None:
        return Summary([f"{location}: no prediction ({flag})."], [], []).text()
    value = format_number(prediction) + (f" ({flag})" if flag else "")
    heading = (
        f"{location}: the prediction is {value}. These training rows (counting from 0) add "
        f"{format_number(contributors['contribution'].sum())} to it."
    )
    contributors = contributors[:, : 4 + _MAX_REGRESSORS]
    cells = [[_format_cell(value) for value in row] for row in contributors.iter_rows()]
    return Summary(
        [heading], [[truncate_middle(name, 20) for name in contributors.columns], *cells], []
    ).text()


def _format_cell(value: object) -> str:
    if not isinstance(value, float):
        return truncate_middle(str(value), 20)
    return f"{value:.0f}" if value.is_integer() and abs(value) < 1e7 else format_number(value)
