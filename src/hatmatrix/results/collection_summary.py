"""The one-screen summary of a collection."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from hatmatrix.display.summary import Summary, format_number, truncate_middle
from hatmatrix.errors import format_count, quote, quote_list
from hatmatrix.results.collection import FitCollection
from hatmatrix.results.fit_batch import SMOOTHER_COLUMNS

_MAX_TABLE_ROWS, _MAX_FAILURES = 12, 2


def summarize_collection(collection: FitCollection) -> Summary:
    batches = {r: batch for r, batch in collection._batches.items() if batch.sizes.any()}
    sizes = np.concatenate([batch.sizes[batch.sizes > 0] for batch in batches.values()])
    covariances = list({label: None for batch in batches.values() for label in batch.covariances})
    method = "Least squares" if covariances else next(iter(batches.values())).terms[0]
    if collection.spec.noise is not None:
        method = "Generalized least squares"
    units = [f"group of {quote_list(collection.by, 3)}"] * bool(collection.by)
    units += ["response"] * bool(collection.responses)
    low, high = int(sizes.min()), int(sizes.max())
    header = [
        f"{method}: {truncate_middle(collection.formula, 150)}",
        f"{format_count(len(collection), 'fit')}, one for each {' and '.join(units)}, on "
        f"{f'{low:,} to ' * (low < high)}{format_count(high, 'row')} each.",
    ]
    # For each term, the estimates and standard errors of all members, with shape (members, 2).
    rows: dict[str, list[np.ndarray]] = {}
    for response, batch in batches.items():
        table = batch.table[batch.sizes > 0]
        prefix = f"{response}: " if response is not None and len(batches) <= 3 else ""
        for k, name in enumerate(batch.terms if covariances else SMOOTHER_COLUMNS):
            values = table[:, :2, k] if covariances else table[:, k]
            rows.setdefault(prefix + name, []).append(values)
    footer = [f"Standard errors: {', '.join(covariances[:3])}."] if covariances else []
    footer.append("to_frame() has the whole table, and fits[key] is one member.")
    notes = [*describe_failures(collection.failures, "fit"), *collection.notes[:3]]
    return Summary(header, format_distributions(rows), footer, notes)


def format_distributions(rows: Mapping[str, list[np.ndarray]]) -> list[list[str]]:
    """Tabulate the first column of each name's arrays, and the median of any second column."""
    table = []
    # A single excess row takes no more space than the line that would count it.
    row_count = _MAX_TABLE_ROWS + (len(rows) == _MAX_TABLE_ROWS + 1)
    for name, parts in islice(rows.items(), row_count):
        estimates, *errors = (column[~np.isnan(column)] for column in np.concatenate(parts).T)
        figures = [*_compute_quantiles(estimates, [0, 0.25, 0.5, 0.75, 1])]
        figures += (_compute_quantiles(se, [0.5])[0] for se in errors)
        cells = (format_number(figure, 3) for figure in figures)
        table.append([truncate_middle(name, 22), f"{len(estimates):,}", *cells])
    heading = ["", "fits", "min", "25%", "median", "75%", "max", "median se"][: len(table[0])]
    hidden = len(rows) - len(table)
    return [heading, *table, *[[f"... and {hidden:,} more"]] * bool(hidden)]


def _compute_quantiles(values: np.ndarray, probabilities: list[float]) -> np.ndarray:
    return np.quantile(values if len(values) else [np.nan], probabilities)


def _format_key(key: Any) -> str:
    return quote(", ".join(map(str, key)) if isinstance(key, tuple) else key, 40)


def describe_failures(failures: Mapping[Any, str], noun: str) -> list[str]:
    examples = [
        f"{_format_key(key)}: {truncate_middle(reason, 200)}"
        for key, reason in islice(failures.items(), _MAX_FAILURES)
    ]
    count = format_count(len(failures), noun)
    return [f"{count} failed; see failures. {' '.join(examples)}"] if failures else []
