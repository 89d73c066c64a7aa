"""hatmatrix report"""

import shlex
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from pathlib import Path

from hatmatrix.cli.model import add_model_options, fit_from_options
from hatmatrix.cli.options import add_reader_options
from hatmatrix.engine.dispatch import declare_single_job
from hatmatrix.engine.threads import get_thread_count
from hatmatrix.errors import escape_nonprintable
lazy from hatmatrix.report.render import write_report
lazy from hatmatrix.report.svg_renderer import ChildSvgRenderer, SvgRenderer

SUMMARY = "write a self-contained HTML report on the fit"
EXAMPLE = 'wages.csv "log(wage) ~ education + region" --output wages.html'
_OMITTED = ("command", "scheduler", "seen_options")


def add_options(command: ArgumentParser) -> None:
    add_model_options(command)
    command.add_argument("--output", metavar="PAGE", required=True, help="the HTML file to write")
    add_reader_options(command)
    command.set_defaults(parser=command)


def run(options: Namespace) -> None:
    context = ChildSvgRenderer() if get_thread_count() > 1 else nullcontext(SvgRenderer())
    with context as renderer, declare_single_job():
        fit = fit_from_options(options)
        write_report(fit, options.output, None, _format_command(options), renderer)
    print(f"Wrote {escape_nonprintable(options.output)}")


def _format_command(options: Namespace) -> str:
    """Return the command line without directories or the scheduler, which can identify the user."""
    arguments = ["hatmatrix", "report"]
    for name, values in vars(options).items():
        if name in _OMITTED or values == options.parser.get_default(name):
            continue
        prefix = "" if name in ("file", "formula") else f"--{name.replace('_', '-')}="
        for value in values if isinstance(values, list) else [values]:
            is_path = name in ("file", "output", "noise")
            arguments.append(f"{prefix}{(Path(value).name or value) if is_path else value}")
    return shlex.join(arguments)
