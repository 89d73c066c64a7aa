"""Time and peak memory of a fit from large Parquet and CSV files, and on Dask workers.

Usage: python benchmarks/streaming.py [ROWS ...]. The default is 10,000,000 and 30,000,000 rows of
10 columns; each 10,000,000 take 0.8 GB in the temporary directory. Memory is read on Linux only.
"""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import harness
import numpy as np
import polars as pl

import hatmatrix as hm
from hatmatrix.cli import main as command
from hatmatrix.data.partitioned import PartitionedSource

NAMES = [f"x{k}" for k in range(9)]
FORMULA = "y ~ " + " + ".join(NAMES)
BATCH_ROWS, TEXT_ROWS = 1_000_000, 5_000_000


def make_batch(seed: int, rows: int = BATCH_ROWS) -> pl.DataFrame:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(len(NAMES), rows))
    return pl.DataFrame({"y": x.sum(0) + rng.normal(size=rows), **dict(zip(NAMES, x, strict=True))})


def write_parquet(path: Path, rows: int) -> None:
    """Row groups of 125,000 and Zstandard: what Polars would write, without holding all rows."""
    import pyarrow.parquet as pq

    schema = make_batch(0, 1).to_arrow().schema
    with pq.ParquetWriter(path, schema, compression="zstd", use_dictionary=False) as writer:
        for seed in range(rows // BATCH_ROWS):
            writer.write_table(make_batch(seed).to_arrow(), 125_000)


def read_memory_megabytes(field: str) -> float:
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) / 1024 for line in lines if field in line), np.nan)


def measure_job(job) -> tuple[float, int, float, float]:
    """Return seconds, passes, and the peak memory in all and beyond that of a warm process."""
    hm.ols(FORMULA, make_batch(0, 50_000))
    passes, fold = [], PartitionedSource.fold
    PartitionedSource.fold = lambda *arguments: passes.append(1) or fold(*arguments)
    before, start_time = read_memory_megabytes("VmRSS"), time.perf_counter()
    job()
    peak = read_memory_megabytes("VmHWM")
    return time.perf_counter() - start_time, len(passes), peak, peak - before


def measure_in_subprocess(job) -> tuple[float, int, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_job, job).result()


def decode_file(path: Path) -> None:
    scan = pl.scan_parquet if path.suffix == ".parquet" else pl.scan_csv
    scan(path).select(pl.all().sum()).collect(engine="streaming")


def print_measurement(label: str, job, path: Path) -> None:
    seconds, passes, peak, extra = measure_in_subprocess(job)
    # Text is parsed once, however many passes follow.
    decoding = measure_in_subprocess(partial(decode_file, path))[0] * (
        passes if path.suffix == ".parquet" else 1
    )
    cells = [
        f"{seconds:.1f}",
        passes,
        f"{seconds / decoding:.2f}×",
        f"{peak:.0f}",
        f"{extra:.0f}",
    ]
    harness.print_row([label, *cells])


def time_on_workers(path: Path, count: int) -> tuple[float, list[float]]:
    from distributed import Client, LocalCluster

    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    scheduler_options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=count, scheduler_kwargs=scheduler_options, **settings) as cluster,
        Client(cluster) as client,
    ):
        times = []
        for _ in range(3):
            start_time = time.perf_counter()
            fit = hm.ols(FORMULA, path, client=client)
            times.append(time.perf_counter() - start_time)
    return min(times[1:]), list(fit.se.values())


def main(sizes: list[int]) -> None:
    with tempfile.TemporaryDirectory() as directory:
        text, path, model, output = (
            Path(directory, name) for name in ("d.csv", "d.parquet", "m.json", "out.csv")
        )
        harness.print_header(
            ["Job", "Seconds", "Passes", "Of decoding alone", "Peak (MB)", "Extra (MB)"]
        )
        with text.open("wb") as stream:
            for seed in range(TEXT_ROWS // BATCH_ROWS):
                make_batch(seed).write_csv(stream, include_header=not seed, float_precision=6)
        print_measurement(f"Fit, CSV, {TEXT_ROWS:,} × 10", partial(hm.ols, FORMULA, text), text)
        hm.ols(FORMULA, make_batch(0, 50_000)).save(model)
        arguments = ["predict", str(model), str(text), "--output", str(output)]
        print_measurement("hatmatrix predict, the same CSV", partial(command, arguments), text)
        text.unlink()
        output.unlink()
        for rows in sizes:
            write_parquet(path, rows)
            print_measurement(f"Fit, Parquet, {rows:,} × 10", partial(hm.ols, FORMULA, path), path)

        print()
        harness.print_header([f"Dask, {sizes[-1]:,} × 10", "One worker (s)", "Two (s)", "Ratio"])
        (one, expected), (two, actual) = time_on_workers(path, 1), time_on_workers(path, 2)
        np.testing.assert_allclose(actual, expected, rtol=1e-10)
        harness.print_row(["One thread each", f"{one:.1f}", f"{two:.1f}", f"{one / two:.2f}×"])


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or [10_000_000, 30_000_000])
