"""Recognize a row of totals by its values, where its label is absent or inconclusive."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import polars as pl

from hatmatrix.data.readers.non_data_rows import SUBTOTAL_PATTERN, SummaryLabel
from hatmatrix.data.readers.partitions import FilePartition
from hatmatrix.data.readers.scanning import PartitionScan
from hatmatrix.data.readers.schema import ColumnSchema, iter_typed_batches
from hatmatrix.data.readers.text_column import Map
from hatmatrix.errors import DataError, quote


class TotalsDetector:
    """Tests the first and the last row of one delimited file against the other rows."""

    def __init__(
        self,
        partitions: Sequence[FilePartition],
        scans: Sequence[PartitionScan],
        schemas: Mapping[str, ColumnSchema],
        map_function: Map,
    ) -> None:
        self._partitions, self._scans, self._map = partitions, scans, map_function
        self._schemas = {name: s for name, s in schemas.items() if s.dtype.is_numeric()}
        self._starts = [0, *accumulate(scan.row_count for scan in scans)]

    def trim_rows(self) -> list[str]:
        """Exclude rows of totals from the partitions' `rows`, and return a note on each."""
        first_label, footer, row_count = (
            self._scans[0].first_label,
            self._scans[0].footer,
            self._starts[-1],
        )
        if footer is None:
            return []
        if label := footer.totals_label or footer.last_label:
            self._refuse_subtotals(label, footer.totals_label is not None)
        rows = []
        for row, label in (
            ((0, first_label), (row_count - 1, footer.last_label)) if row_count > 2 else ()
        ):
            is_labelled = label is not None and not label.is_repeated
            if (is_labelled or (row and self._may_end_in_sums())) and self._is_summary(
                row, row_count, is_labelled
            ):
                rows.append(row)
            elif label and label.is_explicit and (row or label.is_sum):
                raise DataError(
                    f"{self._describe_row(row, True)} is labelled {quote(label.text)} but does not "
                    "sum up the other rows. Delete it if it holds totals, or move it among the "
                    "other rows if it is an observation."
                )
        notes = [f"Left out {self._describe_row(row)}, which holds totals." for row in rows]
        for row in rows:
            partition, index = self._locate_row(row)
            partition.rows = slice(partition.rows.start, index) if row else slice(1, None)
        return notes

    def _may_end_in_sums(self) -> bool:
        """Exclude most files without another pass, from the sums that the scans took."""
        for name in self._schemas:
            total = sum(scan.columns[name].total for scan in self._scans)
            last = self._scans[-1].columns[name].last
            if math.isfinite(total) and not (
                last and math.isclose(total - last, last, rel_tol=1e-6)
            ):
                return False
        return bool(self._schemas)

    def _is_summary(self, row: int, stop: int, is_labelled: bool) -> bool:
        """Return whether `row`, the first or last before `stop`, sums up the other rows.

        With a label, rounded sums or means suffice. Without one, every sum must be exact.
        """
        values, is_present, _ = self._sum_rows(row, row + 1).T
        others = self._sum_rows(0, row) if row else self._sum_rows(1, stop)
        keep = (is_present > 0) & np.isfinite(values)
        values, (totals, counts, nonzero_counts) = values[keep], others[keep].T

        def is_close(expected: np.ndarray, tolerance: float) -> np.ndarray:
            return (values != 0) & np.isclose(values, expected, tolerance, 0)

        if not is_labelled:
            # Short columns, and those of a few small counts, add up by chance.
            return bool(is_close(totals, 1e-9).all() and (nonzero_counts - 2).clip(0).sum() >= 6)
        has_means = len(values) > 0 and is_close(totals / counts.clip(1), 2e-3).all()
        return bool(has_means or (is_close(totals, 2e-3) & (nonzero_counts > 1)).any())

    def _sum_rows(self, start: int, stop: int) -> np.ndarray:
        """Return the sum, count and nonzero count of each column, shape (k, 3)."""
        items = [
            (partition, slice(max(start - first, 0), stop - first))
            for partition, first, last in zip(
                self._partitions, self._starts, self._starts[1:], strict=False
            )
            if first < stop and start < last and self._schemas
        ]
        zero = np.zeros((len(self._schemas), 3))
        return (
            sum(self._map(partial(_sum_partition, self._schemas), items), zero) if items else zero
        )

    def _refuse_subtotals(self, label: SummaryLabel, is_certain: bool) -> None:
        """Raise if a row labelled as a subtotal precedes the closing total, or sums up a group."""
        matches = self._map(partial(_find_subtotal_labels, label.column_index), self._partitions)
        for start, labels in zip(self._starts, matches, strict=False):
            for index, text in labels:
                if 0 < (row := start + index) < self._starts[-1] - (not is_certain):
                    if is_certain or self._is_summary(row, row + 1, True):
                        raise DataError(
                            f"{self._partitions[0].file.name} has subtotals among its rows: "
                            f"{self._describe_row(row)} is labelled {quote(text)}. Delete the rows "
                            "of subtotals."
                        )
                    return

    def _locate_row(self, row: int) -> tuple[FilePartition, int]:
        index = int(np.searchsorted(self._starts, row, "right")) - 1
        return self._partitions[index], row - self._starts[index]

    def _describe_row(self, row: int, with_file: bool = False) -> str:
        partition, index = self._locate_row(row)
        return partition.describe_row(index, with_file)


def _sum_partition(
    schemas: Mapping[str, ColumnSchema], item: tuple[FilePartition, slice]
) -> np.ndarray:
    (columns,) = iter_typed_batches(schemas, item[0])
    arrays = (columns[name][item[1]].cast(pl.Float64).to_numpy() for name in schemas)
    with np.errstate(all="ignore"):
        return np.array([(np.nansum(a), (a == a).sum(), (abs(a) > 0).sum()) for a in arrays])


def _find_subtotal_labels(index: int, partition: FilePartition) -> list[tuple[int, str]]:
    with partition.file.guard_read():
        (labels,) = partition.open_reader().read({index: "text"})
    return [(row, labels[row]) for row in labels.str.contains(SUBTOTAL_PATTERN).arg_true().head(2)]
