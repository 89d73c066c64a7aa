"""The commands and their options. argparse, because it imports quickly."""

import argparse
import re
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any

import hatmatrix
from hatmatrix.errors import escape_nonprintable, quote, suggest_name

_COMMANDS = (
    "fit",
    "effects",
    "check",
    "compare",
    "report",
    "rolling",
    "predict",
    "evaluate",
    "forecast",
    "explain",
)


class _StoreOnce(argparse.Action):
    """Stores an option's value. argparse's own action keeps the last of several, silently."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        seen = vars(namespace).setdefault("seen_options", set())
        if self.dest in seen:
            parser.error(f"{option} is repeated, but takes one value here. Pass it once.")
        seen.add(self.dest)
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    """Suggests the closest name for a misspelt option or command."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)
        self.register("action", None, _StoreOnce)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        options, unrecognized = super().parse_known_args(args, namespace)
        for argument in unrecognized:
            if argument.startswith("--"):
                known = dict.fromkeys(re.findall(r"--[\w-]+", self.format_help()))
                argument = argument.partition("=")[0]
                self.error(f"there is no option {quote(argument)}. {suggest_name(argument, known)}")
        if unrecognized:
            self.error(f"{quote(unrecognized[0])} is unexpected. Put the whole formula in quotes.")
        return options, unrecognized

    def error(self, message: str) -> Any:
        self.exit(
            2, f"hatmatrix: error: {escape_nonprintable(message)}\nSee '{self.prog} --help'.\n"
        )


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="hatmatrix", description=hatmatrix.__doc__)
    parser.add_argument("--version", action="version", version=f"hatmatrix {hatmatrix.__version__}")
    add = parser.add_subparsers(dest="command", metavar="COMMAND", required=True).add_parser

    # Each command's module has its own imports, so only the one that will run is loaded.
    for name in arguments[:1] if arguments and arguments[0] in _COMMANDS else _COMMANDS:
        module = import_module(f"hatmatrix.cli.{name}")
        command = add(
            name,
            help=module.SUMMARY,
            description=f"{module.SUMMARY[0].upper()}{module.SUMMARY[1:]}.",
            epilog=f"example: hatmatrix {name} {module.EXAMPLE}",
        )
        module.add_options(command)
        command.set_defaults(run=module.run)
    if arguments and arguments[0] not in _COMMANDS and not arguments[0].startswith("-"):
        parser.error(
            f"there is no command {quote(arguments[0])}. {suggest_name(arguments[0], _COMMANDS)}"
        )
    return parser.parse_args(arguments)
