"""Time a fit from a file against Polars' reader plus a peer, and messy against clean.

Usage: python benchmarks/files.py [WORD ...] runs the cases whose names hold any of the words.
"""

import gzip
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import harness
import numpy as np
import polars as pl
from ols import make_columns, make_contenders

import hatmatrix as hm

ROWS, WIDTH = 1_000_000, 20
NAMES = [f"x{k}" for k in range(WIDTH)]
GROUPED = pl.all().str.replace(r"(\d)(\d{3}\.)", "$1,$2")


def format_csv(frame: pl.DataFrame, cells: pl.Expr | None = None, **options) -> bytes:
    output = frame if cells is None else frame.cast(pl.String).select(cells.name.store())
    return output.write_csv(**options).encode()


def format_with_totals(frame: pl.DataFrame) -> bytes:
    totals = format_csv(frame.sum(), include_header=False)
    return b"Survey\n\n" + format_csv(frame) + totals + b"\nSource: simulated\n"


def format_aligned(frame: pl.DataFrame) -> bytes:
    return format_csv(frame, pl.all().str.pad_start(11), separator="\t").replace(b"\t", b" ")


# Each form is applied to every column.
MESSY = {
    "semicolons and decimal commas": partial(format_csv, separator=";", decimal_comma=True),
    "all fields quoted, CRLF": partial(format_csv, quote_style="always", line_terminator="\r\n"),
    "title, totals and footnote": format_with_totals,
    "a late NA": lambda frame: format_csv(frame) + b"NA" + b",1" * WIDTH + b"\n",
    "blank rows": partial(format_csv, line_terminator="\n\n"),
    "UTF-16": lambda frame: frame.write_csv().encode("utf-16"),
    "cp1252": lambda frame: "Enquête\n".encode("cp1252") + format_csv(frame),
    "gzip": lambda frame: gzip.compress(format_csv(frame), 1),
    "padded cells": partial(format_csv, cells=" " + pl.all() + " "),
    "currency signs": partial(format_csv, cells="$" + pl.all()),
    "thousands separators": partial(format_csv, cells=GROUPED),
    "aligned with spaces": format_aligned,
}


def fit_hatmatrix(path: Path, names: list[str]):
    fit = hm.ols("y ~ " + " + ".join(names), path)
    return fit.inference().to_frame()["se"].to_numpy()[1:]


def fit_peer(peer: str, reader, path: Path, names: list[str]):
    reading, frame = harness.time_call(partial(reader, path, columns=[*names, "y"]))
    fitting, se = harness.time_call(make_contenders(frame, names, "")[1][peer])
    return harness.Timed(reading + fitting, se)


def read_complete_rows(path: Path, columns: list[str]) -> pl.DataFrame:
    return pl.read_csv(path, columns=columns).drop_nulls()


def main(words: list[str]) -> None:
    warnings.simplefilter("ignore")
    exact = pl.DataFrame(make_columns(ROWS, WIDTH, ""))
    amounts = exact.select((pl.all() * 3000).round(2))
    rng = np.random.default_rng(0)
    phrases = pl.Series(["delivered late", "no remarks, thanks", 'said "fine"', "will order again"])
    remarks = phrases.gather(rng.integers(4, size=ROWS)) + pl.int_range(ROWS, eager=True).cast(str)
    with_nulls = pl.when(pl.lit(rng.random(ROWS) > 0.01)).then(pl.col("x1", "x7"))
    clean = {
        "Parquet": (exact.write_parquet, pl.read_parquet, NAMES),
        "CSV, 17 digits": (exact.write_csv, pl.read_csv, NAMES),
        "CSV, 2 decimals": (amounts.write_csv, pl.read_csv, NAMES),
        "CSV, 4 of the columns": (exact.write_csv, pl.read_csv, NAMES[:3]),
        "Parquet, float32": (exact.cast(pl.Float32).write_parquet, pl.read_parquet, NAMES),
        "CSV, integers": (amounts.cast(pl.Int64).write_csv, pl.read_csv, NAMES),
        "CSV, missing values": (
            amounts.with_columns(with_nulls).write_csv,
            read_complete_rows,
            NAMES,
        ),
        "CSV, unused free text": (amounts.with_columns(note=remarks).write_csv, pl.read_csv, NAMES),
    }

    def select_cases(cases: dict) -> dict:
        return {k: v for k, v in cases.items() if not words or any(word in k for word in words)}

    with tempfile.TemporaryDirectory() as directory:
        path, reference = Path(directory, "data"), Path(directory, "clean.csv")
        harness.print_header(
            ["1,000,000 × 20", "hatmatrix (ms)", "Polars, then", "Peer (ms)", "Ratio"]
        )
        for label, (write, reader, names) in select_cases(clean).items():
            write(path)
            peers = {
                peer: partial(fit_peer, peer, reader, path, names)
                for peer in ("fereg", "polars-ds", "polars-reg")
            }
            harness.print_comparison(
                [label],
                harness.compare_timings(partial(fit_hatmatrix, path, names), peers, rtol=1e-4),
            )

        print()
        harness.print_header(["Form, 2 decimals", "Messy (ms)", "Clean (ms)", "Cost"])
        amounts.write_csv(reference)
        for label, write in select_cases(MESSY).items():
            path.write_bytes(write(amounts))
            baseline = {"clean": partial(fit_hatmatrix, reference, NAMES)}
            cost, _, base = harness.compare_timings(
                partial(fit_hatmatrix, path, NAMES), baseline, rtol=1e-12, rounds=3
            )
            harness.print_row(
                [label, *map(harness.format_milliseconds, (cost, base)), f"{cost / base:.1f}×"]
            )


if __name__ == "__main__":
    main(sys.argv[1:])
