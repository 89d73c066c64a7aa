"""Every NumPy, pandas, Polars and Arrow type is read correctly or refused by name."""

import datetime as dt
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

import hatmatrix as hm
from hatmatrix.cli import main
from hatmatrix.data.categorical import Categorical
from hatmatrix.data.in_memory import gather_columns
from hatmatrix.data.opening import open_source

NUMBERS, BOOLEANS, TEXTS = [1, None, 3], [True, None, False], ["b", None, "a"]
DATES = [dt.date(1970, 1, 2), None, dt.date(1970, 1, 4)]
TIMESTAMPS = [dt.datetime(1970, 1, 2), None, dt.datetime(1970, 1, 4)]
DURATIONS = [dt.timedelta(1), None, dt.timedelta(3)]
TIMES, DAY_FRACTIONS = [dt.time(0), None, dt.time(18)], [0, None, 0.75]
UUIDS = [uuid.UUID(int=2**100), None, uuid.UUID(int=5)]
UUID_TEXTS = [value and str(value) for value in UUIDS]
MATRIX = [[1, 2], [None, None], [5, 6]]
DECIMALS = [Decimal(1), None, Decimal(3)]
MONTHS = pd.PeriodIndex(["1970-01", None, "1970-03"], freq="M")
WIDTHS, UNITS = (8, 16, 32, 64), ("s", "ms", "us", "ns")
INTEGER_NAMES = [f"{sign}int{width}" for sign in ("", "u") for width in WIDTHS]

# Each case is (values, logical type, expected values).
ARROW_CASES = [
    *((pa.array(NUMBERS).cast(name), "number", NUMBERS) for name in INTEGER_NAMES),
    *((pa.array([1.0, None, 3.0]).cast(f"float{w}"), "number", NUMBERS) for w in WIDTHS[1:]),
    *(
        (pa.array(DECIMALS, make_type(9, scale)), "number", NUMBERS)
        for make_type in (pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256)
        for scale in (0, 2)
    ),
    (pa.array(DECIMALS, pa.decimal256(76, 38)), "number", NUMBERS),
    (pa.nulls(3), "number", [None] * 3),
    (pa.array(BOOLEANS), "boolean", BOOLEANS),
    (pa.array([1, None, 0], pa.int8()).cast(pa.bool8()), "boolean", BOOLEANS),
    *(
        (pa.array(TEXTS, t), "category", TEXTS)
        for t in ("string", "large_string", pa.string_view())
    ),
    (pa.array(TEXTS, pa.json_()), "category", TEXTS),
    (pa.array([u and u.bytes for u in UUIDS], pa.uuid()), "category", UUID_TEXTS),
    (pa.array(TEXTS).dictionary_encode(), "category", TEXTS),
    *((pa.array(DATES, date_type), "date", NUMBERS) for date_type in (pa.date32(), pa.date64())),
    *(
        (pa.array(TIMESTAMPS, pa.timestamp(unit, zone)), "date", NUMBERS)
        for unit, zone in zip(UNITS, ("+05:30", "Asia/Tokyo", "UTC", None), strict=True)
    ),
    *((pa.array(DURATIONS, pa.duration(unit)), "number", NUMBERS) for unit in UNITS),
    *((pa.array(TIMES, pa.time32(unit)), "number", DAY_FRACTIONS) for unit in UNITS[:2]),
    *((pa.array(TIMES, pa.time64(unit)), "number", DAY_FRACTIONS) for unit in UNITS[2:]),
    (pa.array(pd.Series(MONTHS)), "date", [0, None, 59]),
    (pa.array(MATRIX, pa.list_(pa.int8(), 2)), "matrix", MATRIX),
    (
        pa.ExtensionArray.from_storage(
            pa.fixed_shape_tensor(pa.float32(), [2]), pa.array(MATRIX, pa.list_(pa.float32(), 2))
        ),
        "matrix",
        MATRIX,
    ),
]
# Parquet has no encoding for these.
IPC_CASES = [
    (pa.array(NUMBERS).dictionary_encode(), "category", NUMBERS),
    (pa.array(DATES).dictionary_encode(), "category", ["1970-01-02", None, "1970-01-04"]),
    (pa.array(NUMBERS, pa.run_end_encoded(pa.int32(), pa.int64())), "number", NUMBERS),
    (
        pa.array([Decimal(100), None, Decimal(300)], pa.decimal128(5, -2)),
        "number",
        [100, None, 300],
    ),
]
POLARS_CASES = [
    *(
        (pl.Series(NUMBERS).cast(dtype), "number", NUMBERS)
        for dtype in [
            *(getattr(pl, f"{sign}Int{w}") for sign in ("", "U") for w in (*WIDTHS, 128)),
            *(pl.Float16, pl.Float32, pl.Float64, pl.Decimal(9, 2)),
        ]
    ),
    (pl.Series([None] * 3), "number", [None] * 3),
    (pl.Series(BOOLEANS), "boolean", BOOLEANS),
    *(
        (pl.Series(TEXTS, dtype=t), "category", TEXTS)
        for t in (pl.Categorical, pl.Enum(["b", "a"]))
    ),
    (pl.Series(DATES), "date", NUMBERS),
    (pl.Series(TIMESTAMPS).dt.convert_time_zone("Asia/Tokyo"), "date", NUMBERS),
    (pl.Series(DURATIONS), "number", NUMBERS),
    (pl.Series(TIMES), "number", DAY_FRACTIONS),
    (pl.Series([[1, 2], None, [5, 6]], dtype=pl.Array(pl.Int8, 2)), "matrix", MATRIX),
]
OTHER_CASES = [
    *(
        (np.array([1, 2, 3], code), "number", [1, 2, 3])
        for code in [*"bhilqBHILQefdg", ">f4", ">i8"]
    ),
    *((np.array(TIMESTAMPS, f"M8[{unit}]"), "date", NUMBERS) for unit in ("D", "h", "ps", *UNITS)),
    (np.array(["1970-01", "NaT", "1970-03"], "M8[M]"), "date", [0, None, 59]),
    *((np.array(DURATIONS, f"m8[{unit}]"), "number", NUMBERS) for unit in ("D", *UNITS)),
    *((np.array(list("bca"), code), "category", list("bca")) for code in "SUT"),
    (np.array(TEXTS, np.dtypes.StringDType(na_object=None)), "category", TEXTS),
    *(
        (np.ma.array(np.array([1, 2, 3], code), mask=[0, 1, 0]), kind, NUMBERS)
        for code, kind in [("u8", "number"), ("f4", "number"), ("M8[D]", "date")]
    ),
    (np.ma.array([True, True, False], mask=[0, 1, 0]), "boolean", BOOLEANS),
    *((pd.array(NUMBERS, name), "number", NUMBERS) for name in ("Int8", "UInt64", "Float32")),
    (pd.Series(NUMBERS, dtype="Sparse[float]"), "number", NUMBERS),
    (pd.array(BOOLEANS), "boolean", BOOLEANS),
    *(
        (pd.array(TEXTS, t), "category", TEXTS)
        for t in ("str", "string[python]", "category", object)
    ),
    (pd.Series(TIMESTAMPS).dt.tz_localize("UTC").dt.tz_convert("+05:30"), "date", NUMBERS),
    (MONTHS, "date", [0, None, 59]),
    (list(MONTHS), "date", [0, None, 59]),
    (pd.cut([1, 9, 3], [0, 2, 4]), "category", ["(0, 2]", None, "(2, 4]"]),
    ([Decimal(1), Decimal("NaN"), Decimal(3)], "number", NUMBERS),
    ([Fraction(1), pd.NA, np.int8(3)], "number", NUMBERS),
    ([np.datetime64(86_400 * 10**9, "ns"), pd.NaT, pd.Timestamp("1970-01-04")], "date", NUMBERS),
    ([t and t.replace(tzinfo=dt.UTC) for t in TIMESTAMPS], "date", NUMBERS),
    (DURATIONS, "number", NUMBERS),
    (TIMES, "number", DAY_FRACTIONS),
    (UUIDS, "category", UUID_TEXTS),
]

# Each case is (values, the name in the error message).
REFUSED_ARROW_CASES = [
    *((pa.array([b"a"] * 3, t), "binary") for t in ("binary", "large_binary", pa.binary(1))),
    *((pa.array([[1]] * 3, f(pa.int8())), "list") for f in (pa.list_, pa.large_list)),
    (pa.array([["a"]] * 3, pa.list_(pa.string(), 1)), "list"),
    (pa.array([{"a": 1}] * 3), "struct"),
    (pa.array([[("a", 1)]] * 3, pa.map_(pa.string(), pa.int8())), "map"),
    (pa.array(pd.Series(pd.interval_range(0, 3))), "interval"),
    (pa.array([1] * 3).cast(pa.opaque(pa.int64(), "money", "vendor")), "opaque"),
]
REFUSED_IPC_CASES = [
    (pa.array([b"a"] * 3, pa.binary_view()), "binary"),
    *((pa.array([[1]] * 3, f(pa.int8())), "list") for f in (pa.list_view, pa.large_list_view)),
    (pa.array([(1, 1, 1)] * 3, pa.month_day_nano_interval()), "interval"),
    (pa.UnionArray.from_sparse(pa.array([0] * 3, pa.int8()), [pa.array([1] * 3)]), "union"),
]
REFUSED_OTHER_CASES = [
    (np.array([1j] * 3), "complex"),
    (np.zeros(3, "V4"), "V4"),
    (np.zeros((3, 2, 2)), "shape"),
    (np.array([["a", "b"]] * 3), "shape"),
    (scipy.sparse.eye_array(3, format="csr"), "scipy.sparse"),
    (scipy.sparse.dok_matrix((3, 1)), "scipy.sparse"),
    (pd.interval_range(0, 3), "interval"),
    ([b"a", None, b"c"], "bytes"),
    ([{}] * 3, "dict"),
    ({1, 2, 3}, "set"),
    (iter([1, 2, 3]), "iterator"),
    (pl.Series([[1]] * 3), "List"),
    (pl.Series([b"a"] * 3), "Binary"),
    (pl.Series([{"a": 1}] * 3), "Struct"),
    (pl.Series([object()] * 3, dtype=pl.Object), "Object"),
]


def iter_containers(values, directory, supports_parquet=True):
    """Yield each kind of table that can hold `values` as the column x, beside a column y."""
    y = [1.0, 2.0, 6.0]
    yield {"x": values, "y": y}
    if isinstance(values, pl.Series):
        frame = pl.DataFrame({"x": values, "y": y})
        yield from (frame, frame.lazy())
        if values.dtype != pl.Object:
            frame.write_parquet(directory / "a.parquet")
            frame.write_ipc(directory / "a.arrow")
            yield from (directory / "a.parquet", directory / "a.arrow")
    elif isinstance(values, pa.Array):
        table = pa.table({"x": values, "y": y})
        yield from (table, pd.DataFrame({"x": pd.arrays.ArrowExtensionArray(values), "y": y}))
        for name, open_writer in [("a.arrow", pa.ipc.new_file), ("a.arrows", pa.ipc.new_stream)]:
            with open_writer(directory / name, table.schema) as writer:
                writer.write_table(table)
            yield directory / name
        if supports_parquet:
            pq.write_table(table, directory / "a.parquet")
            yield directory / "a.parquet"


def read_column(data):
    source = open_source(data, ["x"])
    source.require_columns({"x": "any"})
    values = gather_columns(source, ["x"])["x"]
    if isinstance(values, Categorical):
        return source.columns["x"].kind, values.map_levels(values.levels, None, object).tolist()
    return source.columns["x"].kind, np.where(np.isnan(values), None, values).tolist()


def get_case_id(value):
    return str(getattr(value, "type", getattr(value, "dtype", "")))[:40]


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [*ARROW_CASES, *IPC_CASES, *POLARS_CASES, *OTHER_CASES],
    ids=get_case_id,
)
def test_supported_type_is_read(values, kind, expected, tmp_path):
    supports_parquet = not any(values is case[0] for case in IPC_CASES)
    for data in iter_containers(values, tmp_path, supports_parquet):
        assert read_column(data) == (kind, expected), data
        assert hm.ols("y ~ 1", data).coef["Intercept"] == 3


@pytest.mark.parametrize(
    ("values", "type_name"),
    [*REFUSED_ARROW_CASES, *REFUSED_IPC_CASES, *REFUSED_OTHER_CASES],
    ids=get_case_id,
)
def test_unsupported_type_is_refused_only_if_used(values, type_name, tmp_path):
    supports_parquet = not any(values is case[0] for case in REFUSED_IPC_CASES)
    for data in iter_containers(values, tmp_path, supports_parquet):
        with pytest.raises(hm.DataError, match=f"(?i)'x' has the unsupported type .*{type_name}"):
            hm.ols("y ~ x", data)
        assert hm.ols("y ~ 1", data).coef["Intercept"] == 3
        if isinstance(data, Path):
            model, output = tmp_path / "model.json", tmp_path / "output.parquet"
            hm.ols("y ~ 1", data).save(model)
            assert main(["predict", str(model), str(data), "--output", str(output)]) == 0
            assert pl.read_parquet(output)["x"].count() == 3


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([dt.datetime(2020, 1, 1), dt.datetime(2020, 1, 1, tzinfo=dt.UTC)], "date and zoned"),
        ([1, dt.date(2020, 1, 1)], "number and date"),
    ],
)
def test_mixed_objects_are_refused(values, message):
    with pytest.raises(hm.DataError, match=message):
        read_column({"x": values})
