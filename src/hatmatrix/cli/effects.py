"""hatmatrix effects"""

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import Any

from hatmatrix.cli.model import add_model_options, fit_from_options
from hatmatrix.cli.options import add_json_option, add_level_option, add_reader_options
from hatmatrix.cli.output import print_json
from hatmatrix.display.formatting import to_row_dicts
from hatmatrix.errors import OptionError, quote, validate_level

SUMMARY = "estimate average effects, adjusted means or contrasts of the coefficients"
EXAMPLE = 'wages.csv "log(wage) ~ female * ns(exper, 3)" --variable exper --by female'
_SHARED_OPTIONS = ("by", "at", "variance", "original_units")
# For each kind of estimate, the options that apply to it.
_OPTIONS = {
    "expression": (),
    "means": (*_SHARED_OPTIONS, "contrast"),
    "variables": (*_SHARED_OPTIONS, "width"),
}


def add_options(command: ArgumentParser) -> None:
    add_model_options(command)
    group = command.add_argument_group("what to estimate (default: the effects of all inputs)")
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "--variable",
        "--variables",
        dest="variables",
        metavar="COLUMN",
        action="append",
        help="its average effect; repeatable",
    )
    add("--means", metavar="COLUMN", help="the adjusted mean at each of its levels")
    add("--expression", action="append", help='of coefficients, such as "a - b"; repeatable')
    add = group.add_argument
    add("--contrast", metavar="KIND", help="with --means: pairwise or reference")
    add("--by", metavar="COLUMN", action="append", help="average within its groups; repeatable")
    add("--at", metavar="COLUMN=V1,V2", action="append", help="set it in every row; repeatable")
    add("--variance", metavar="KIND", help="unconditional (default) or conditional")
    add("--width", type=float, help="of a difference in place of each derivative")
    add(
        "--original-units", action="store_const", const=True, help="invert the response's transform"
    )
    add_level_option(command)
    add_json_option(command)
    add_reader_options(command)


def run(options: Namespace) -> None:
    validate_level(options.level)
    values = vars(options)
    kind = next((name for name in _OPTIONS if values[name] is not None), "variables")
    names = (*_SHARED_OPTIONS, "contrast", "width")
    keywords = {name: values[name] for name in names if values[name] is not None}
    for name in keywords.keys() - _OPTIONS[kind]:
        advice = "Add --means COLUMN" if name == "contrast" else f"Remove --{kind}"
        raise OptionError(f"--{name.replace('_', '-')} does not apply here. {advice}, or omit it.")
    # --by groups the averages of one fit, and does not ask for a fit for each group.
    fit = fit_from_options(Namespace(**{k: v for k, v in values.items() if k != "by"}))
    if options.at is not None:
        keywords["at"] = _parse_settings(options.at, fit.operator.design.kinds)
    if kind == "expression":
        estimates = fit.estimate_contrast(options.expression)
    elif kind == "means":
        estimates = fit.estimate_means(options.means, **keywords)
    else:
        estimates = fit.estimate_effects(options.variables, **keywords)
    if not options.json:
        print(estimates.summary(options.level).text())
        return
    print_json(
        {
            "formula": fit.formula,
            "n": fit.n,
            "errors": estimates.description or None,
            "level": options.level,
            "notes": estimates.notes,
            "estimates": to_row_dicts(estimates.columns(options.level)),
        }
    )


def _parse_settings(arguments: list[str], kinds: Any) -> dict[str, list[Any]]:
    settings: dict[str, list[Any]] = {}
    for argument in arguments:
        name, separator, text = argument.partition("=")
        if not separator or not text:
            raise OptionError(f"--at {quote(argument)} has no value. Write it as --at age=30,50.")
        values: list[Any] = [value.strip() for value in text.split(",")]
        if kinds.get(name := name.strip()) == "number":
            with suppress(ValueError):
                values = [int(v) if v.lstrip("-").isdecimal() else float(v) for v in values]
        settings.setdefault(name, []).extend(values)
    return settings
