"""The command line."""

import functools
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress

from hatmatrix.data.polars_runtime import import_polars_lazily
from hatmatrix.engine.scipy_routines import load_scipy_extensions
from hatmatrix.engine.threads import get_thread_count
from hatmatrix.errors import HatmatrixError, HatmatrixWarning
lazy from hatmatrix.cli.options import check_outputs
lazy from hatmatrix.cli.output import check_stdout_writes, print_message
lazy from hatmatrix.cli.parser import parse_arguments


def program() -> int:
    """The console entry point: `main`, with process-wide settings that shorten start-up."""
    # Imports allocate many objects and no garbage, which the collector would scan repeatedly.
    gc.disable()
    try:
        # Polars sizes its thread pool on import, and ignores PYTHON_CPU_COUNT. An invalid
        # HATMATRIX_THREADS is reported when the command runs.
        with suppress(HatmatrixError):
            os.environ.setdefault("POLARS_MAX_THREADS", str(get_thread_count()))
        import_polars_lazily()
        load_scipy_extensions()
        import hatmatrix.cli.parser  # noqa: F401
    except KeyboardInterrupt:
        return 130
    gc.freeze()
    gc.enable()
    status = main()
    gc.freeze()  # The collections at exit would scan every module that the command imported.
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. A `HatmatrixError` prints its message and returns status 2."""
    stdout = sys.stdout
    try:
        with check_stdout_writes(), warnings.catch_warnings():
            options = parse_arguments(sys.argv[1:] if arguments is None else arguments)
            check_outputs(options, stdout)
            warnings.simplefilter("always", HatmatrixWarning)
            # Rows are predicted in batches, and each would repeat the same warning.
            warn_once = functools.cache(lambda text: print_message("warning", text))
            warnings.showwarning = lambda message, *_: warn_once(str(message))
            options.run(options)
    except HatmatrixError as error:
        print_message("error", error)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        pass  # The reader, such as `head`, needs no more.
    return 0
