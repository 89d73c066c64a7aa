"""The interface of each format's reader."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from hatmatrix.data.columns import Column
from hatmatrix.data.readers.non_data_rows import Footer, SummaryLabel
from hatmatrix.data.readers.options import Role


class Reader(ABC):
    """The columns of a file, or of one of its partitions, by index.

    Attributes
    ----------
    has_stored_types : bool
        Whether the format stores types, so that a column of digits can be text.
    index_names : sequence of str
        Columns that hold a stored frame's index.
    missing_tokens : dict
        For each column index, the tokens that `read` converted to null.
    is_portable : bool
        Whether its partitions depend only on the file, so that other machines can read them.
    is_point_ambiguous : bool
        Whether the point in 1.234 might be a thousands separator.
    first_label, footer
        What may be summary rows at the start and at the end of the file.
    """

    names: Sequence[str]
    index_names: Sequence[str] = ()
    has_stored_types = False
    is_portable = True
    first_label: SummaryLabel | None = None
    footer: Footer | None = None

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.missing_tokens: dict[int, set[str]] = {}

    @abstractmethod
    def read(self, roles: Mapping[int, Role]) -> Sequence[pl.Series]:
        """Return the columns in `roles`. Strings go on to type inference; other types are final."""

    def split(self, max_rows: int) -> Sequence[Reader]:
        """Return a reader for each partition: ``[self]`` if the file must be read whole."""
        return [self]

    def iter_batches(self, roles: Mapping[int, Role]) -> Iterator[Sequence[pl.Series]]:
        yield self.read(roles)

    def iter_verbatim_batches(self, column_count: int) -> Iterator[Sequence[pl.Series]]:
        """Yield every column for copying to an output, whether or not a model could use it."""
        return self.iter_batches(dict.fromkeys(range(column_count), "text"))

    def get_row_count(self) -> int | None:
        """Return the row count, if it is known without reading the rows."""
        return None

    def estimate_row_count(self) -> float:
        return self.get_row_count() or 0

    def get_empty_column(self, index: int) -> pl.Series:
        """Return a column with no rows. Only a reader with a row count need support this."""
        raise NotImplementedError

    def add_metadata(self, index: int, column: Column) -> Column:
        """Add the metadata that a dtype cannot carry, such as value labels."""
        return column

    def describe_row_location(self, row: int) -> str:
        """Describe the location of the zero-based `row`."""
        return f"row {row + 1}"

    @property
    def is_point_ambiguous(self) -> bool:
        return False

    def has_unquoted_na(self) -> bool:
        """Return whether the file quotes its text but not NA, as R does."""
        return False


def collect_columns(scan: pl.LazyFrame, indices: Sequence[int], width: int) -> list[pl.Series]:
    """Collect the columns at `indices` from a scan of `width` columns."""
    is_complete = len(indices) == width
    frame = (scan if is_complete else scan.select(pl.nth(list(indices)))).collect()
    # Rechunking short columns once is cheaper than joining their chunks in every pass.
    columns = (frame.rechunk() if frame.height < 65_000 else frame).get_columns()
    return [columns[index] for index in indices] if is_complete else columns


def clear_name(series: pl.Series) -> pl.Series:
    """Polars interprets a name such as * or ^x$ as a pattern, even in the methods of a Series."""
    return series.alias("")


def evaluate_on(series: pl.Series, expression: pl.Expr) -> pl.Series:
    """Evaluate `expression` of ``pl.first()``, in half the time of the default engine."""
    return series.to_frame().lazy().select(expression).collect(engine="in-memory").to_series()
