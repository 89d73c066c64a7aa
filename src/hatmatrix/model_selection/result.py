"""What `compare` returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from hatmatrix.data.output_frames import make_table
from hatmatrix.display.summary import Summary, format_number, truncate_middle
from hatmatrix.errors import UnknownNameError, quote, suggest_name
from hatmatrix.results.fit import Fit


class LazyFits(Mapping[str, Fit]):
    """Each smoother's fit to all the rows, by name. Each is made on first use."""

    def __init__(self, names: Sequence[str], fit: Callable[[str], Fit]) -> None:
        self._names, self._fit = names, cache(fit)

    def __getitem__(self, name: str) -> Fit:
        if name not in self:
            raise UnknownNameError(f"{quote(name)} was not compared. {suggest_name(name, self)}")
        return self._fit(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<fits of {', '.join(self)}>"


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Smoothers ranked by cross-validated RMSE. Print it for a summary.

    Attributes
    ----------
    formula : str
        That of the recommended model.
    columns : mapping
        Those of `to_frame`, as lists.
    recommended, recommendation : str
        The name of the model to use, and the reason. With several formulas a name is
        "formula: smoother", or the formula's alone if there is one smoother.
    fits : mapping
        From each name to its fit on all the rows, best first.
    n, dropped, scored : int
        The usable rows, the rows dropped for a missing value, and the test rows.
    method : str
        How rows were held out.
    eliminated : tuple of str
        The models that were dropped after the first folds, whose `rmse` is an estimate.
    """

    formula: str
    columns: Mapping[str, list[Any]]
    recommended: str
    recommendation: str
    fits: Mapping[str, Fit]
    n: int
    dropped: int
    scored: int
    method: str
    notes: tuple[str, ...]
    eliminated: tuple[str, ...]
    _heading: Sequence[str]
    _uses_pandas: bool

    @property
    def fit(self) -> Fit:
        """The recommended smoother, fitted to all the rows."""
        return self.fits[self.recommended]

    def to_frame(self) -> Any:
        """Return `smoother, rmse, se_difference, effective_df`, best first.

        With several formulas, a column `formula` comes first.
        `se_difference` is the standard error of the difference in `rmse` from the first row.
        """
        return make_table(self.columns, self._uses_pandas)

    def summary(self) -> Summary:
        """Return what `print` shows."""
        best = self.columns["rmse"][0]
        label, max_length = ("model", 100) if "formula" in self.columns else ("smoother", 40)
        table = [[label, "rmse", "above best", "se", "effective df"]]
        rows = zip(self.fits, *self.columns.values(), strict=True)
        for k, (name, *_, rmse, se, df) in enumerate(rows):
            difference = [format_number(rmse - best, 3), format_number(se, 3)] if k else ["", ""]
            cell = "~" * (name in self.eliminated) + format_number(rmse)
            table.append([truncate_middle(name, max_length), cell, *difference, f"{df:.1f}"])
        above = [*self._heading, f"Out-of-sample RMSE: {self.method}."]
        below = [*(f"Note: {note}" for note in self.notes), self.recommendation]
        return Summary(above, table, below)

    def __repr__(self) -> str:
        return self.summary().text()

    def _repr_html_(self) -> str:
        return self.summary().html()
