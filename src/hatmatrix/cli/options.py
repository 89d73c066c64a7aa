"""The options that several commands share."""

import atexit
import os
import stat
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import IO, Any

from hatmatrix.data.opening import attach_client
from hatmatrix.data.provenance import Provenance
from hatmatrix.data.readers import File
from hatmatrix.errors import OptionError, escape_nonprintable, quote
from hatmatrix.serialization.atomic import check_output_path, collect_file_ids, get_file_id

_CONNECT_TIMEOUT_SECONDS = 10


def add_file_arguments(command: ArgumentParser, description: str) -> None:
    command.add_argument(
        "file",
        metavar="FILE",
        nargs="+",
        help=f"{description}: files, a directory, or - for standard input",
    )


def add_data_options(command: ArgumentParser) -> None:
    add_file_arguments(command, "the data")
    command.add_argument("formula", metavar="FORMULA", help='in quotes, such as "y ~ x + log(z)"')
    command.add_argument("--weights", metavar="COLUMN", help="the relative precision of each row")
    command.add_argument(
        "--sampling-weights", metavar="COLUMN", help="each row's inverse inclusion probability"
    )
    command.add_argument("--counts", metavar="COLUMN", help="how many times each row occurs")
    command.add_argument("--time", metavar="COLUMN", help="the time index, of numbers or dates")
    command.add_argument("--panel", metavar="COLUMN", help="the unit that --time runs within")
    command.add_argument(
        "--impute",
        dest="missing",
        action="append_const",
        const="impute",
        default=[],
        help="keep rows that lack a regressor; the same as --missing impute",
    )
    command.add_argument(
        "--scheduler", metavar="ADDRESS", help="of a Dask cluster whose workers can read FILE"
    )


def get_data_keywords(options: Namespace) -> dict[str, Any]:
    """Return the keywords of an entry point for the options of `add_data_options` that are set."""
    names = ("weights", "sampling_weights", "counts", "time", "panel")
    keywords = {name: getattr(options, name) for name in names}
    keywords["missing"] = "impute" if "impute" in options.missing else None
    return {name: value for name, value in keywords.items() if value is not None}


def add_by_option(command: ArgumentParser) -> None:
    command.add_argument(
        "--by", metavar="COLUMN", action="append", help="fit each group separately; repeatable"
    )


def add_json_option(command: ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print the results alone, as JSON")


def add_level_option(command: ArgumentParser) -> None:
    command.add_argument("--level", type=float, default=0.95, help="of intervals (default 0.95)")


def add_reader_options(command: ArgumentParser) -> None:
    add = command.add_argument_group("reading FILE (needed only if a message says so)").add_argument
    add("--encoding", help="such as utf-8 or cp1250")
    add("--sheet", help="the sheet of a workbook")
    add("--decimal", metavar="MARK", help="the decimal separator: . or ,")
    add("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y")
    add(
        "--missing",
        metavar="TEXT",
        action="append",
        default=[],
        help='a missing-value token; repeatable. The word "impute" selects imputation instead',
    )


def check_outputs(options: Namespace, stdout: IO[str]) -> None:
    """Before any work, refuse a --save, --output or shell redirection that would alter an input."""
    values = vars(options)
    inputs = Provenance([*options.file, *filter(None, map(values.get, ("model", "noise")))]).paths
    for path in (values.get("save"), values.get("output")):
        if path is not None:
            check_output_path(path, inputs)
    # A terminal or a socket can be both standard input and standard output.
    if _is_regular_file(stdout) and get_file_id(stdout) in collect_file_ids(inputs):
        raise OptionError(
            "standard output is redirected to an input file, or into an input directory. "
            "Redirect it elsewhere."
        )


def _is_regular_file(stream: IO[str]) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        return stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    return False


def get_files(options: Namespace) -> list[File]:
    """Return each FILE with the reading options."""
    keywords = {
        name: getattr(options, name) for name in ("encoding", "sheet", "decimal", "date_format")
    }
    tokens = [token for token in options.missing if token != "impute"]
    return [File(path, missing=tokens, **keywords) for path in options.file]


def open_data(options: Namespace) -> Any:
    """Return the data that FILE, the reading options and any --scheduler describe."""
    files, address = get_files(options), getattr(options, "scheduler", None)
    if hasattr(options, "formula") and any(map(_is_formula_fragment, files[1:])):
        raise OptionError(
            "the formula was split into several arguments. Put the whole formula in quotes."
        )
    return attach_client(files, None if address is None else _connect_scheduler(address))


def _is_formula_fragment(file: File) -> bool:
    path = os.fspath(file.path)
    # A shell expands a bare ~ to the home directory.
    is_home_directory = os.path.expanduser(path) == os.path.expanduser("~")
    return is_home_directory or (not os.path.exists(path) and "~" in path[1:])


def _connect_scheduler(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise OptionError('--scheduler needs an extra: pip install "hatmatrix[dask]".') from None
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        reason = escape_nonprintable(str(error)[:200])
        raise OptionError(
            f"there is no Dask scheduler at {quote(address, 200)} ({reason}). "
            "Check that it is running, and give its address as tcp://HOST:PORT."
        ) from None
    atexit.register(client.close)
    return client
