"""Tables like those that analysts bring, and each interface that passes one."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import polars as pl


def make_correlated_table(rows: int, width: int, seed: int = 0) -> pl.DataFrame:
    """Return x0, x1, ... with AR(1) correlation 0.7 and mixed scales, and a heteroskedastic y."""
    rng = np.random.default_rng([seed, rows, width])
    z, y, columns = rng.normal(size=rows), np.zeros(rows), {}
    for k in range(width):
        z = 0.7 * z + 0.71 * rng.normal(size=rows)
        y += z * (-1) ** k / (1 + k % 3)
        columns[f"x{k}"] = (z + k % 4) * 10.0 ** (k % 3)
    return pl.DataFrame({**columns, "y": y + rng.normal(size=rows) * np.exp(0.3 * z)})


def make_survey_table(rows: int, seed: int = 0) -> pl.DataFrame:
    """Return four floats, and text, integer, float32, skewed and weight columns, with nulls."""
    rng = np.random.default_rng([seed, rows])
    # Small tables have fewer levels, so that each has rows enough to be estimated.
    regions, trades = (3, 4) if rows < 1000 else (9, 40)
    region, trade = rng.integers(regions, size=rows), rng.integers(trades, size=rows)
    age, income = rng.integers(18, 80, size=rows), rng.lognormal(10, 0.6, size=rows)
    score = rng.normal(50, 10, size=rows).astype(np.float32)
    extra = np.sin(region) + np.cos(trade) + np.sin(age / 15) + np.log(income) + score / 20
    return make_correlated_table(rows, 4, seed).with_columns(
        pl.col("y") + extra,
        region=pl.Series([f"region {k}" for k in range(regions)]).gather(region),
        trade=pl.Series([f"a longer name of trade {k:02}" for k in range(trades)]).gather(trade),
        age=age,
        income=pl.Series(income.round(2)).set(pl.Series(rng.random(rows) < 0.03), None),
        score=score,
        w=rng.uniform(0.5, 3, size=rows),
    )


def build_formula(table: pl.DataFrame) -> str:
    """Return y on each of x0, x1, ..."""
    return "y ~ " + " + ".join(table.select("^x\\d+$").columns)


def extract_columns(frame: Any, *columns: str) -> np.ndarray:
    """Return these columns of a pandas or Polars frame, end to end."""
    parts = [frame[name].to_numpy() for name in columns]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


class Arrays(dict):
    """A mapping whose float64 columns x0, x1, ... are views of one `matrix`."""

    def __init__(self, table: pl.DataFrame, order: str) -> None:
        matrix_columns = [
            n for n, t in table.schema.items() if re.fullmatch(r"x\d+", n) and t == pl.Float64
        ]
        self.matrix = table.select(matrix_columns).to_numpy(order=order)
        self.matrix_columns = matrix_columns
        views = {name: self.matrix[:, k] for k, name in enumerate(matrix_columns)}
        super().__init__(
            {n: views[n] if n in views else table[n].to_numpy() for n in table.columns}
        )


def to_interface(table: pl.DataFrame, interface: str, directory: Path) -> Any:
    match interface:
        case "pandas":
            return table.to_pandas()
        case "Arrow":
            return table.to_arrow()
        case "C" | "F":
            return Arrays(table, "c" if interface == "C" else "fortran")
        case "arrays":
            return Arrays(table, "c")
        case "CSV" | "command":
            path = directory / "table.csv"
            if not path.exists():
                table.write_csv(path)
            return path
        case "Parquet":
            table.write_parquet(path := directory / "table.parquet")
            return path
    return table


def convert_for_peer(data: Any, input_format: str, used_columns: Any = None) -> Any:
    """Return the data in the `input_format` of a peer, by the fastest conversion."""
    if isinstance(data, Arrays):
        if input_format == "arrays":
            return data
        if input_format == "pandas":
            return pd.DataFrame(data, copy=False)
        data = pl.DataFrame(dict(data), nan_to_null=True)
    elif isinstance(data, pd.DataFrame):
        if input_format == "pandas":
            return data
        data = pl.from_pandas(data[list(used_columns)] if used_columns else data)
    elif isinstance(data, Path):
        data = (pl.read_csv if data.suffix == ".csv" else pl.read_parquet)(
            data, columns=used_columns
        )
    elif not isinstance(data, pl.DataFrame):
        if input_format == "pandas":
            return data.to_pandas()
        data = pl.from_arrow(data, rechunk=False)
    return to_interface(data, input_format, Path())
