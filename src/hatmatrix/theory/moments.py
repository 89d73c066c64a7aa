"""Streaming means and covariances, which can be pooled without the rows."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from hatmatrix.data.opening import open_source
from hatmatrix.data.source import Chunk, ChunkingOptions, Source
from hatmatrix.display.summary import Summary
from hatmatrix.engine import extended_precision, layout
from hatmatrix.engine.accumulators import MappedAccumulator
from hatmatrix.engine.block import Block, GramAccumulator
from hatmatrix.engine.layout import ColumnGroup, Layout
from hatmatrix.errors import (
    DataError,
    LimitError,
    OptionError,
    format_count,
    quote,
    quote_list,
    suggest_name,
    validate_integer,
    validate_keywords,
)
from hatmatrix.formula.terms import MAX_COLUMNS
from hatmatrix.theory.best_linear import BestLinearPredictor
from hatmatrix.theory.columns import as_numbers, require_numbers
from hatmatrix.theory.result import Columns, Result, format_table
from hatmatrix.theory.validation import align_moments, as_float_array, check_elements

_HEAD_ROWS = 64
_RECORD_KEYS = ("names", "n", "dropped", "mean", "mean_remainder", "products")


@dataclass(frozen=True, eq=False, repr=False)
class Moments(Result):
    """The means and covariances of some columns. ``a + b`` has those of the rows of both.

    Attributes
    ----------
    names : tuple of str
    n, dropped : int
        The rows used, and the rows left out for a missing value.
    """

    names: tuple[str, ...]
    n: int
    dropped: int
    # Rounded to one float, a mean near 1e9 would cost the pooled covariance half its digits.
    _mean: extended_precision.DoubleDouble
    _products: np.ndarray  # about the means
    _pandas: bool = False

    @classmethod
    @validate_keywords
    def of(cls, data: Any, columns: Sequence[str] | str | None = None) -> Self:
        """Read some columns (by default all) of any data that `ols` takes, in bounded memory.

        A row with a missing value in any of them is left out of all.
        """
        is_sequence = isinstance(columns, Iterable) and not isinstance(columns, str)
        requested = [] if columns is None else [*map(str, columns if is_sequence else [columns])]
        source = open_source(data, requested)
        column_names = list(source.names) if columns is None else requested
        if not column_names or len(set(column_names)) < len(column_names):
            raise OptionError(f"columns is {quote(column_names)}. Name one or more, each once.")
        require_numbers(source, column_names)
        head = source.head(column_names, _HEAD_ROWS)
        names = tuple(
            f"{name}[{k}]" if source.columns[name].kind == "matrix" else name
            for name in column_names
            for k in range(math.prod(getattr(head.columns[name], "shape", ())[1:]))
        )
        if len(names) > MAX_COLUMNS:
            raise LimitError(f"there are {len(names):,} columns. Choose at most {MAX_COLUMNS:,}.")

        if source.size * len(names) < layout.MAX_CACHED_CELLS and head.size < source.size:
            head = source.head(column_names, source.size)
        with np.errstate(all="ignore"):
            n, mean, centred = _centre_columns(np.array(as_numbers(head, column_names), float))
            if head.size == source.size:
                products = centred @ centred.T
            else:
                n, mean, products = _stream_moments(mean[0] + mean[1], source, column_names)
        if not (finite := np.isfinite(products.diagonal())).all():
            raise DataError(
                f"column {quote(names[finite.argmin()])} has values that are infinite, or too "
                "large to square. Correct them, mark them as missing, or change their units."
            )
        return cls(names, n, source.size - n, mean, products, source.pandas_index is not None)

    @classmethod
    @validate_keywords
    def from_summary(cls, n: int, mean: Any, cov: Any, names: Sequence[str] | None = None) -> Self:
        """Build from summary statistics: the row count, and `cov` with the divisor n − 1."""
        n = validate_integer("n", n, 2)
        centre, matrix, labels = align_moments(mean, cov, names)
        if not labels:
            raise OptionError("moments are pooled by the names of their columns. Pass names.")
        return cls(labels, n, 0, (centre, 0 * centre), matrix * (n - 1), hasattr(cov, "iloc"))

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-compatible record that `from_dict` restores exactly."""
        arrays = (array.tolist() for array in (*self._mean, self._products))
        return dict(
            zip(_RECORD_KEYS, (list(self.names), self.n, self.dropped, *arrays), strict=True)
        )

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        """Restore and validate a record from `to_dict`."""
        if not isinstance(record, Mapping) or any(record.get(key) is None for key in _RECORD_KEYS):
            raise OptionError(
                f"record must come from to_dict(), with keys {quote_list(_RECORD_KEYS)}."
            )
        mean, products, names = align_moments(record["mean"], record["products"], record["names"])
        remainder = as_float_array(record["mean_remainder"], "mean_remainder", 1).copy()
        if remainder.shape != mean.shape:
            raise OptionError("mean and mean_remainder differ in length. Pass to_dict() unedited.")
        n, dropped = (
            validate_integer("n", record["n"], 0),
            validate_integer("dropped", record["dropped"], 0),
        )
        check_elements(n > 1 or products == 0, products, "products", "It must be 0 when n < 2.")
        return cls(names, n, dropped, (mean, remainder), products)

    @property
    def mean(self) -> np.ndarray:
        self._require_rows(1, "a mean")
        return self._mean[0] + self._mean[1]

    @property
    def cov(self) -> np.ndarray:
        """The covariance matrix, with the divisor n − 1."""
        self._require_rows(2, "a covariance")
        return self._products / (self.n - 1)

    def best_linear_predictor(self, response: str | None = None) -> BestLinearPredictor:
        """Regress one column (by default the last) on the others, as least squares would."""
        response = self.names[-1] if response is None else response
        if response not in self.names:
            raise DataError(
                f"there is no column {quote(response)}. {suggest_name(response, self.names)}"
            )
        reordered = self._reorder([*(name for name in self.names if name != response), response])
        return BestLinearPredictor._from_moments(
            reordered.names, reordered.mean, reordered.cov, self._pandas
        )

    def __add__(self, other: Moments) -> Moments:
        if not isinstance(other, Moments):
            return NotImplemented
        if unmatched := sorted(set(self.names) ^ set(other.names)):
            raise DataError(
                f"only one side has {quote_list(unmatched)}. Pool moments of the same columns."
            )
        # Starting from the larger side keeps the step small, and lets the other be empty.
        large, small = sorted([self, other._reorder(self.names)], key=lambda side: -side.n)
        n = large.n + small.n
        difference = (small._mean[0] - large._mean[0]) + (small._mean[1] - large._mean[1])
        step = difference * (small.n / max(n, 1))
        between = np.outer(difference, difference) * (large.n * small.n / max(n, 1))
        return replace(
            self,
            n=n,
            dropped=self.dropped + other.dropped,
            _mean=extended_precision.add_exactly(large._mean, (step, 0 * step)),
            _products=large._products + small._products + between,
        )

    def __radd__(self, other: object) -> Moments:
        """Let `sum` start from 0."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def summary(self) -> Summary:
        dropped = f"; {self.dropped:,} dropped for missing values" if self.dropped else ""
        return Summary(
            [f"Moments of {format_count(self.n, 'row')}{dropped}"],
            format_table(self._get_columns()),
            [],
        )

    def _get_columns(self) -> Columns:
        unknown = np.full(len(self.names), np.nan)
        return {
            "column": list(self.names),
            "mean": self.mean if self.n else unknown,
            "sd": np.sqrt(self.cov.diagonal()) if self.n > 1 else unknown,
        }

    def _reorder(self, names: Sequence[str]) -> Moments:
        order = [self.names.index(name) for name in names]
        mean = self._mean[0][order], self._mean[1][order]
        products = self._products[np.ix_(order, order)]
        return replace(self, names=tuple(names), _mean=mean, _products=products)

    def _require_rows(self, min_rows: int, statistic: str) -> None:
        if self.n < min_rows:
            raise DataError(
                f"{statistic} needs {format_count(min_rows, 'complete row')}, and n is {self.n} "
                f"({self.dropped:,} dropped for missing values). Add the moments of more rows."
            )


def _centre_columns(columns: np.ndarray) -> tuple[int, extended_precision.DoubleDouble, np.ndarray]:
    """Return the count, means and deviations of the complete rows. A constant's are exactly 0."""
    if np.isnan(columns.sum()):
        columns = columns.compress(~np.isnan(columns).any(axis=0), axis=1)
    n = columns.shape[1]
    columns -= (centre := columns.sum(axis=1) / max(n, 1))[:, None]
    columns -= (remainder := columns.sum(axis=1) / max(n, 1))[:, None]
    return n, (centre, remainder), columns


def _stream_moments(
    centre: np.ndarray, source: Source, column_names: Sequence[str]
) -> tuple[int, extended_precision.DoubleDouble, np.ndarray]:
    """Return the count, the means and the cross-products about them, given an initial `centre`."""
    # An intercept makes the count and the sums cross-products too.
    groups = [ColumnGroup([k + 1]) for k in range(len(centre))]
    plan = Layout(groups, True, np.zeros(len(centre) + 1), source.size)
    for _ in range(3):
        centre = np.where(np.isfinite(centre), centre, 0.0)
        blocks = partial(_assemble_complete_rows, plan, np.append(0.0, centre), column_names)
        sums = partial(MappedAccumulator, blocks, partial(GramAccumulator, plan.width))
        with plan.configure_execution():
            shifted_products = source.fold(column_names, sums, ChunkingOptions(plan.block_rows, 8))
        n = int(shifted_products[0, 0])
        shift = shifted_products[0, 1:] / max(n, 1)
        mean = extended_precision.add_exactly((centre, 0 * centre), (shift, 0 * shift))
        products = shifted_products[1:, 1:] - n * np.outer(shift, shift)
        if not (n * shift**2 > 100 * products.diagonal()).any():
            break
        # The initial centre was far from the mean, which caused cancellation: repeat.
        centre = mean[0]
    return n, mean, products


def _assemble_complete_rows(
    plan: Layout, shift: np.ndarray, column_names: Sequence[str], chunk: Chunk
) -> Block:
    matrix, responses, finite = plan.assemble_block(
        chunk.size, as_numbers(chunk, column_names), shift
    )
    if not finite:
        # A row of zeros adds nothing to any sum, and is cheaper than a copy of the others.
        nonfinite_rows = np.flatnonzero(~matrix.find_finite_rows())
        matrix.dense[:, nonfinite_rows[np.isnan(matrix.dense[:, nonfinite_rows]).any(axis=0)]] = 0.0
    return Block(matrix, responses, responses, range(chunk.start, chunk.start + chunk.size))
