"""What a case of the wide benchmark is. A module here lists its own as `CASES`."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from harness import Timed

FRAMES = ("pandas", "Polars", "Arrow", "C", "F")
FILES = ("CSV", "Parquet")
INTERFACES = (*FRAMES, *FILES, "command")
SIZES = (100, 10_000, 1_000_000)


@dataclass(frozen=True)
class Peer:
    """Another tool for the same job. `run` maps the table in `input_format` to numbers.

    The format is "Polars", "pandas", or "arrays": a mapping whose `.matrix` holds the float64
    columns x0, x1 and so on. `imports` are the modules that a script for it needs, in `python`.
    """

    name: str
    run: Callable[[Any], Any]
    input_format: str = "Polars"
    imports: str = ""
    times_itself: bool = False
    python: str = sys.executable


@dataclass(frozen=True)
class Job:
    """A case at one size. `run_hatmatrix` maps the table, through any interface, to numbers.

    A peer's numbers must equal those to `rtol`, or else pass `validate(peer's, hatmatrix's)`.
    `command` is the same job in the shell, with "{data}" for a CSV file of the table and
    "{directory}" for a temporary directory. `used_columns` is None if the job reads all columns.
    """

    table: pl.DataFrame
    run_hatmatrix: Callable[[Any], Any]
    peers: Sequence[Peer] = ()
    command: Sequence[str] = ()
    rtol: float = 1e-6
    validate: Callable[[Any, Any], None] | None = None
    used_columns: Sequence[str] | None = None


@dataclass(frozen=True)
class Case:
    """`make` takes the number of rows. What `streams` is also timed on ten times the most rows."""

    name: str
    make: Callable[[int], Job]
    sizes: Sequence[int] = SIZES
    interfaces: Sequence[str] = INTERFACES
    streams: bool = False


def make_r_peer(name: str, package: str, expression: str) -> Peer:
    """Return a peer in R, whose `expression` turns the frame `data` into numbers.

    R times itself, so neither starting it nor handing it the table is counted.
    """
    script = f"""
    suppressMessages(library({package}))
    data <- read.csv("table.csv", stringsAsFactors = TRUE)
    once <- function() {{ began <- Sys.time(); answer <<- {{ {expression} }}
                          as.numeric(Sys.time() - began, units = "secs") }}
    seconds <- once()
    if (seconds < 1) seconds <- median(replicate(if (seconds < 0.1) 9 else 3, once()))
    cat(sprintf("%.17g", c(seconds, answer)))
    """

    def run(table: pl.DataFrame) -> Timed:
        with tempfile.TemporaryDirectory() as directory:
            table.write_csv(Path(directory, "table.csv"), null_value="NA")
            Path(directory, "peer.R").write_text(script)
            output = subprocess.check_output(["Rscript", "peer.R"], cwd=directory)
        seconds, *answer = map(float, output.split())
        return Timed(seconds, np.array(answer))

    return Peer(name, run, times_itself=True)
