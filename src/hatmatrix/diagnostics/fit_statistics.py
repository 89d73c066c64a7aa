"""The statistics and notes of any fit, and their lines in the summary."""

import math
from typing import Any, NamedTuple

from hatmatrix.display.summary import format_number, truncate_middle
from hatmatrix.errors import format_count, quote
from hatmatrix.formula.inputs import DroppedRowCounts
from hatmatrix.records import Record


class FitStatistics(NamedTuple):
    """Values that are stored with a fit, and so need no training rows.

    Attributes
    ----------
    method : str
        The smoother and its settings, as the summary's first words.
    n, rows : int
        The rows used, with and without their counts.
    cv_method : str
        How `cv_rmse` was estimated.
    """

    method: str
    n: int
    rows: int
    dropped_rows: DroppedRowCounts
    weights: str | None
    counts: str | None
    effective_df: float
    sigma: float
    cv_rmse: float
    constant_cv_rmse: float
    cv_method: str
    notes: tuple[str, ...]
    has_sampling_weights: bool = False

    def to_record(self) -> dict[str, Any]:
        missing, by_column, zero_weight = self.dropped_rows
        return {
            "method": self.method,
            "n": self.n,
            "rows": self.rows,
            "losses": {"missing": missing, "by_column": by_column, "weightless": zero_weight},
            "weights": self.weights,
            "counts": self.counts,
            "effective_df": self.effective_df,
            "sigma": self.sigma,
            "cv_rmse": self.cv_rmse,
            "constant_cv_rmse": self.constant_cv_rmse,
            "cv_method": self.cv_method,
            "notes": self.notes,
            "has_sampling_weights": self.has_sampling_weights,
        }

    @classmethod
    def from_record(cls, record: Record) -> FitStatistics:
        dropped = record.get_record("losses")
        keys = ("effective_df", "sigma", "cv_rmse", "constant_cv_rmse")
        effective_df, sigma, cv_rmse, constant_cv_rmse = (record.get(k, float) for k in keys)
        return cls(
            record.get("method", str),
            record.get("n", int),
            record.get("rows", int),
            DroppedRowCounts(
                dropped.get("missing", int),
                dropped.get_mapping("by_column", int),
                dropped.get("weightless", int),
            ),
            record.get_optional("weights", str),
            record.get_optional("counts", str),
            effective_df,
            sigma,
            cv_rmse,
            constant_cv_rmse,
            record.get("cv_method", str),
            record.get_tuple("notes", str),
            bool(record.get_optional("has_sampling_weights", bool)),
        )

    def format_heading(self, formula: str) -> list[str]:
        """Return a line on the model and a line on the rows used."""
        kind = "with sampling weights" if self.has_sampling_weights else "weighted by"
        weighted = "" if self.weights is None else f" {kind} {quote(self.weights)}"
        used = f"{format_count(self.n, 'row')} used"
        if self.counts is not None:
            used += f" ({self.rows:,} repeated by {quote(self.counts)})"
        missing, by_column, zero_weight = self.dropped_rows
        if missing:
            ranked = sorted(by_column.items(), key=lambda item: (-item[1], item[0]))
            counts = [f"{truncate_middle(name, 30)} {count:,}" for name, count in ranked]
            shown = ", ".join(counts[:4] + ["..."] * (len(counts) > 4))
            used += f"; {missing:,} dropped for missing values ({shown})"
        if zero_weight:
            used += f"; {zero_weight:,} left out for a weight or count of zero"
        return [
            f"{self.method}{weighted}: {truncate_middle(' '.join(formula.split()), 200)}",
            f"{used}.",
        ]

    def format_cv_rmse(self) -> str:
        if math.isnan(self.cv_rmse):
            return "Out-of-sample RMSE: not estimable from so few rows."
        rmse, baseline = format_number(self.cv_rmse), format_number(self.constant_cv_rmse)
        return (
            f"Out-of-sample RMSE: {rmse}, against {baseline} for the intercept-only model "
            f"({self.cv_method})."
        )
