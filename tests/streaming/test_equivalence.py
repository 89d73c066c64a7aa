"""A random table of mixed types gives one fit and one prediction from every container."""

import tempfile
from decimal import Decimal
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import hatmatrix as hm

ROW_COUNT = 160
GRADES = ["low", "mid", "high"]
START = pd.Timestamp("2023-10-20")

# For each column: its term, its pandas values given integer codes k, and the regressors that the
# term stands for.
COLUMNS = {
    "real": ("real", lambda k: k / 8, lambda k: [k / 8]),
    "small": ("small", lambda k: pd.array(k, "Int8"), lambda k: [k]),
    "single": ("I(single > 0.2)", lambda k: np.float32(k % 5 / 10), lambda k: [k % 5 > 2]),
    "id": (
        "C(id)",
        lambda k: pd.array(10**17 + k % 3, "Int64"),
        lambda k: [k % 3 == 1, k % 3 == 2],
    ),
    "money": ("money", lambda k: [Decimal(int(v)) / 4 for v in k], lambda k: [k / 4]),
    "flag": ("flag", lambda k: pd.array(k % 2 == 1), lambda k: [k % 2]),
    "text": ("text", lambda k: np.array(["b c", "é"])[k % 2], lambda k: [k % 2]),
    "grade": (
        "grade",
        lambda k: pd.Categorical.from_codes(k % 3, GRADES, ordered=True),
        lambda k: [k % 3 == 1, k % 3 == 2],
    ),
    "cylinders": (
        "cylinders",
        lambda k: pd.Categorical.from_codes(k % 3, [4, 6, 12], ordered=True),
        lambda k: [k % 3 == 1, k % 3 == 2],
    ),
    "day": ("day", lambda k: (START + pd.to_timedelta(k, "D")).date, lambda k: [k]),
    "instant": (
        "instant",
        lambda k: (
            (START + pd.to_timedelta(9 * k, "h")).tz_localize("UTC").tz_convert("Europe/Oslo")
        ),
        lambda k: [9 * k / 24],
    ),
    "duration": ("duration", lambda k: pd.to_timedelta(6 * k, "h"), lambda k: [k / 4]),
}


def write_parts(frame, path):
    path.mkdir()
    for start in range(0, ROW_COUNT, 60):
        frame[start : start + 60].to_parquet(path / f"{start}.parquet")


def write_stream(frame, path):
    table = pa.table(frame)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 50)


def write_labelled(write):
    def write_file(frame, path):
        labels = {}
        if "grade" in frame:
            frame = frame.assign(grade=frame["grade"].cat.codes.replace(-1, np.nan))
            labels = {"grade": dict(enumerate(GRADES))}
        write(frame, str(path), variable_value_labels=labels)

    return write_file


def to_polars(frame):
    return pl.from_pandas(frame).cast({pl.selectors.categorical(): pl.Enum(GRADES)})


IN_TEXT = {*COLUMNS} - {"grade", "cylinders", "duration"}
IN_STATISTICAL = {"real", "small", "text", "grade", "day"}
# For each container: the columns that it can hold, and how to make it.
FRAMES = {
    "pandas": ({*COLUMNS}, lambda frame: frame),
    "series": ({*COLUMNS}, dict),
    "arrow": ({*COLUMNS}, pa.table),
    "arrow-backed": (
        {*COLUMNS},
        lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    ),
    "dask": ({*COLUMNS} - {"money", "day"}, lambda frame: dd.from_pandas(frame, npartitions=3)),
    "polars": ({*COLUMNS} - {"cylinders"}, to_polars),
    "lazy": ({*COLUMNS} - {"cylinders"}, lambda frame: to_polars(frame).lazy()),
    "records": (
        {*COLUMNS} - {"grade", "cylinders", "single"},
        lambda frame: frame.to_dict("records"),
    ),
}
FILES = {
    "parquet": ({*COLUMNS}, lambda frame, path: pq.write_table(pa.table(frame), path, 50)),
    "parts": ({*COLUMNS}, write_parts),
    "feather": ({*COLUMNS}, lambda frame, path: frame.to_feather(path, chunksize=50)),
    "arrows": ({*COLUMNS}, write_stream),
    "polars.parquet": (
        {*COLUMNS} - {"cylinders"},
        lambda f, path: to_polars(f).write_parquet(path),
    ),
    "csv": (IN_TEXT, lambda frame, path: frame.to_csv(path)),
    "csv.gz": (IN_TEXT, lambda frame, path: frame.to_csv(path, sep="\t")),
    "jsonl": (IN_TEXT, lambda frame, path: to_polars(frame).write_ndjson(path)),
    "xlsx": (
        {"real", "small", "money", "flag", "text", "day"},
        lambda frame, path: frame.to_excel(path, index=False),
    ),
    "dta": (IN_STATISTICAL, write_labelled(pyreadstat.write_dta)),
    "sav": (IN_STATISTICAL, write_labelled(pyreadstat.write_sav)),
    "xpt": (
        {"real", "text", "day"},
        lambda frame, path: pyreadstat.write_xport(frame, str(path)),
    ),
}


def make_table(names, seed):
    """Return a frame with missing values, and its least squares slopes and fitted values."""
    rng = np.random.default_rng(seed)
    columns, regressors, is_used = {"y": rng.integers(999, size=ROW_COUNT) / 8}, [], True
    for name in names:
        _, make_values, make_regressors = COLUMNS[name]
        codes, is_present = rng.integers(60, size=ROW_COUNT), rng.random(ROW_COUNT) > 0.03
        # A missing first row is where type inference usually goes wrong.
        is_present[0] = rng.random() > 0.3
        columns[name] = pd.Series(make_values(codes)).where(is_present, None)
        regressors += make_regressors(codes)
        is_used &= is_present
    design = np.column_stack([np.ones(ROW_COUNT), *regressors])
    coefficients = np.linalg.lstsq(design[is_used], columns["y"][is_used])[0]
    return pd.DataFrame(columns), coefficients[1:], np.where(is_used, design @ coefficients, np.nan)


@pytest.mark.parametrize(
    ("container", "is_streamed"),
    [*((key, False) for key in (*FRAMES, *FILES)), *((key, True) for key in ("lazy", *FILES))],
)
@settings(max_examples=2, phases=[Phase.generate])
@given(data=st.data())
def test_container_does_not_change_the_fit(container, is_streamed, request, data):
    if is_streamed:
        request.getfixturevalue("streamed")
    supported, convert = (FRAMES | FILES)[container]
    names = data.draw(st.permutations(sorted(supported)))
    frame, slopes, fitted = make_table(names, data.draw(st.integers(0, 2**32)))
    formula = "y ~ " + " + ".join(COLUMNS[name][0] for name in names)
    with tempfile.TemporaryDirectory() as directory:
        if container in FILES:
            convert(frame, source := Path(directory) / f"table.{container}")
        else:
            source = convert(frame)
        fit, reference = hm.ols(formula, source), hm.ols(formula, frame)
        assert list(fit.coef) == list(reference.coef)
        assert_allclose(list(fit.coef.values())[1:], slopes, rtol=1e-7, atol=1e-9)
        assert fit.se == pytest.approx(dict(reference.se), rel=1e-8)
        for model, new in [(fit, source), (fit, frame), (reference, source)]:
            assert_allclose(model.predict(new)["prediction"].to_numpy(), fitted, atol=1e-7)
