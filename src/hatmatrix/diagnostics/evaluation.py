"""Score a fit's predictions and intervals on rows that it was not fitted to."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hatmatrix.data.categorical import Categorical
from hatmatrix.data.columns import Values, find_missing, to_categorical
from hatmatrix.data.in_memory import InMemorySource
from hatmatrix.data.output_frames import make_table
from hatmatrix.data.source import Source
from hatmatrix.data.times import to_wall_clock
from hatmatrix.diagnostics.fit_statistics import FitStatistics
from hatmatrix.diagnostics.subgroups import is_undercovered, iter_subgroups
from hatmatrix.display.summary import Summary, format_level, format_number, truncate_middle
from hatmatrix.errors import DataError, format_count, quote, require_column_name
from hatmatrix.formula.design import Design
from hatmatrix.formula.design_builder import get_column_roles
from hatmatrix.formula.expressions import Evaluator, iter_row_inputs
from hatmatrix.formula.predictors import InputVariable
from hatmatrix.prediction.coercion import coerce_column
from hatmatrix.prediction.new_rows import FLAGS, open_new_source
from hatmatrix.prediction.predict import PredictionOptions, compute_predictions
from hatmatrix.prediction.predictor import Predictor
lazy from hatmatrix.data.transformed import TransformedSource
lazy from hatmatrix.prediction.lagged_rows import compute_new_shifts

_COLUMNS = ("by", "subgroup", "n", "rmse", "mae", "bias", "coverage", "width", "undercovers")
_MAX_PRINTED_ROWS = 30
_MAX_DISCRETE_VALUES = 12


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """A fit's accuracy on held-out rows. Print it for a summary.

    Attributes
    ----------
    n, unscored : int
        The rows scored, and those that lack a response or a prediction.
    rmse, mae, bias : float
        Of the prediction minus the response, so a positive `bias` means overprediction.
    coverage, level : float
        The fraction of responses inside their prediction intervals, and the nominal fraction.
    cv_rmse : float
        The fit's own estimate of `rmse`. NaN with `original_units`, as its units then differ.
    columns : mapping
        Those of `to_frame`, as lists.
    """

    n: int
    rmse: float
    mae: float
    bias: float
    coverage: float
    level: float
    cv_rmse: float
    unscored: int
    columns: Mapping[str, list[Any]]
    notes: tuple[str, ...]
    _heading: Sequence[str]
    _printed_variables: Sequence[str]
    _uses_pandas: bool

    def to_frame(self) -> Any:
        """Return `by, subgroup, n, rmse, mae, bias, coverage, width, undercovers`, all rows first.

        `width` is the median width of the intervals. `undercovers` is true where `coverage` is
        over 3 points below `level`, and significantly so among all the subgroups.
        """
        return make_table(self.columns, self._uses_pandas)

    def summary(self) -> Summary:
        """Return what `print` shows."""
        table = [["", "rows", "rmse", "mae", "bias", "coverage", "width"]]
        for by, name, n, *errors, coverage, width, undercovers in zip(
            *self.columns.values(), strict=True
        ):
            if undercovers or by in self._printed_variables:
                label = f"{truncate_middle(by, 24)}: {truncate_middle(name, 24)}" if by else name
                cells = [*map(format_number, errors), f"{coverage:.1%}", format_number(width)]
                table.append([label + " *" * undercovers, f"{n:,}", *cells])
        promised = "" if math.isnan(self.cv_rmse) else f"; the fit estimated {self.cv_rmse:.4g}"
        header = [
            *self._heading,
            f"RMSE: {format_number(self.rmse)}{promised}.",
            f"Coverage: {self.coverage:.1%}; the intervals' level is {format_level(self.level)}.",
        ]
        footer = ["bias is the mean of prediction minus response; width, the median interval's."]
        if any(self.columns["undercovers"]):
            footer.append("* Coverage is significantly below the level.")
        if (omitted := len(table) - 1 - _MAX_PRINTED_ROWS) > 0:
            footer.append(f"{omitted:,} more are in to_frame() (--json).")
        return Summary(header, table[: 1 + _MAX_PRINTED_ROWS], footer, self.notes)

    def __repr__(self) -> str:
        return self.summary().text()

    def _repr_html_(self) -> str:
        return self.summary().html()


def evaluate(
    predictor: Predictor,
    statistics: FitStatistics,
    data: Any,
    options: PredictionOptions,
    by: str | Sequence[str] | None,
) -> Evaluation:
    """Return the result of `Fit.evaluate`. Weights and counts apply if `data` has their columns."""
    design = predictor.operator.design
    by = list(by) if isinstance(by, list | tuple) else [] if by is None else [by]  # type: ignore[list-item]
    by = [require_column_name("by", name) for name in by]
    response_inputs = list(dict.fromkeys(iter_row_inputs(design.formula.response)))
    source = _open_holdout(design, data, response_inputs, by)
    predictions = compute_predictions(predictor, source, options)[0]
    flags = predictions.pop("flag")
    prediction, lower, upper = predictions.values()

    names = [*response_inputs, *design.inputs]
    if design.history and (shifts := compute_new_shifts(design, source, names)).columns:
        source = TransformedSource(source, shifts)
    weight_names = [n for n in (statistics.weights, statistics.counts) if n and n in source.names]
    rows = InMemorySource.from_source(source)
    roles = {name: get_column_roles(design.formula)[name] for name in response_inputs}
    rows.require_columns(roles | dict.fromkeys(weight_names, "number"))
    response = _evaluate_response(design, rows, response_inputs, options.original_units)
    factors = {name: _read_weights(rows, name) for name in weight_names}
    weights = np.prod([np.ones(source.size), *factors.values()], axis=0)
    counts = factors.get(statistics.counts or "", np.ones(source.size))
    # Precisions already scale each row's interval, so only sampling weights apply to coverage.
    coverage_weights = counts if predictor.weights else weights
    scored = ~np.isnan(response) & ~np.isnan(prediction) & (weights > 0)
    notes = [*source.notes, *_describe_unscored_rows(response, prediction, weights, flags)]
    if not scored.any():
        raise DataError(f"no row of {source.label} can be scored. {' '.join(notes)}".strip())

    groupings = [] if by else [(InputVariable("prediction"), prediction)]
    if not by:
        groupings.append((InputVariable("flag", levels=("none", *FLAGS)), flags.codes + 1))
    names = by or [name for name in design.inputs if design.kinds[name] != "matrix"]
    groupings += [_read_grouping(source, name) for name in names]
    subgroups = [("", "all rows", np.flatnonzero(scored))] + [
        (variable.label, name, indices)
        for variable, values in groupings
        for name, indices in iter_subgroups(variable, values, scored, keeps_all=bool(by))
    ]
    is_covered, table = (lower <= response) & (response <= upper), []
    for label, name, indices in subgroups:
        errors, trials = prediction[indices] - response[indices], coverage_weights[indices]
        mse, mae, bias = np.average([errors**2, abs(errors), errors], 1, weights[indices]).tolist()
        coverage = float(np.average(is_covered[indices], weights=trials))
        # Kish's effective sample size.
        trial_count = trials.sum() ** 2 / (trials @ (trials / counts[indices]))
        is_low = is_undercovered(coverage, options.level, trial_count, len(subgroups))
        n, width = int(counts[indices].sum()), float(np.median(upper[indices] - lower[indices]))
        table.append((label, name, n, math.sqrt(mse), mae, bias, coverage, width, is_low))

    _, _, n, rmse, mae, bias, coverage, _, _ = table[0]
    is_inverted = options.original_units and design.formula.response.kind != "name"
    units = response_inputs[0] if is_inverted else design.formula.response.text
    heading = [
        statistics.format_heading(design.formula.text)[0],
        f"{format_count(n, 'row')} scored, in units of {truncate_middle(units, 60)}.",
    ]
    return Evaluation(
        n,
        rmse,
        mae,
        bias,
        coverage,
        options.level,
        math.nan if is_inverted else statistics.cv_rmse,
        int(np.count_nonzero(~scored)),
        dict(zip(_COLUMNS, map(list, zip(*table, strict=True)), strict=True)),
        tuple(notes),
        heading,
        ["", *(by or ["prediction", "flag"])],
        source.pandas_index is not None,
    )


def _open_holdout(
    design: Design, data: Any, response_inputs: Sequence[str], by: Sequence[str]
) -> Source:
    observed = [name for name in response_inputs if name not in design.formula.shifts]
    source = open_new_source(design, data, [*observed, *by])
    for name in observed:
        if name not in source.names:
            raise DataError(
                f"evaluate compares predictions with the response, but {source.label} has no "
                f"column {quote(name)}. Add that column, or use predict."
            )
    return source


def _evaluate_response(
    design: Design, rows: InMemorySource, names: Sequence[str], original_units: bool
) -> np.ndarray:
    """Return the response, with NaN where one of its columns, `names`, is missing."""
    columns = {name: coerce_column(design, rows, name, rows.values[name]) for name in names}
    node = design.formula.input_nodes[names[0]] if original_units else design.formula.response
    with np.errstate(all="ignore"):
        response = np.array(Evaluator(columns, design.states).evaluate_numeric(node), float)
    is_invalid = ~np.isfinite(response)
    for values in columns.values():
        if (is_missing := find_missing(values)) is not None:
            is_invalid &= ~is_missing
    if is_invalid.any():
        raise DataError(
            f"the response {quote(node.text)} is not finite in "
            f"{format_count(int(is_invalid.sum()), 'row')}, first at "
            f"{rows.describe_row_location(int(is_invalid.argmax()))}. Correct or remove them."
        )
    return response


def _read_weights(rows: InMemorySource, name: str) -> np.ndarray:
    weights = rows.get_numbers(name)
    if (is_invalid := (weights < 0) | (weights == np.inf)).any():
        location = rows.describe_row_location(int(is_invalid.argmax()))
        raise DataError(f"{quote(name)} is negative or infinite at {location}. Use zero or more.")
    return np.nan_to_num(weights)


def _read_grouping(source: Source, name: str) -> tuple[InputVariable, np.ndarray]:
    """Return a column as levels if it is categorical or has few values, and else as numbers."""
    rows = InMemorySource.from_source(source)
    rows.require_columns({name: "any"})
    values: Values = rows.values[name]
    kind, _, metadata = rows.columns[name]
    if kind == "date":
        return InputVariable(name, is_date=True), to_wall_clock(values, metadata.time_zone)  # type: ignore[arg-type]
    if not isinstance(values, Categorical):
        if values.ndim > 1:
            raise DataError(f"by={quote(name)} must be one column, got {values.shape[1]}.")
        if len(np.unique(values)) > _MAX_DISCRETE_VALUES:
            return InputVariable(name), np.asarray(values, float)
        values = to_categorical(values)
    order = sorted(
        range(len(values.levels)), key=lambda k: (isinstance(x := values.levels[k], str), x)
    )
    levels = (*(str(values.levels[k]) for k in order), "(missing)")
    ranks = np.append(np.argsort(order), len(order)).astype(np.intp)
    return InputVariable(name, levels=levels), ranks[np.maximum(values.codes, -1)]


def _describe_unscored_rows(
    response: np.ndarray, prediction: np.ndarray, weights: np.ndarray, flags: Categorical
) -> list[str]:
    has_response = ~np.isnan(response)
    unpredicted = flags.codes[has_response & np.isnan(prediction)]
    counts = Counter(f"flagged {FLAGS[code]!r}" for code in unpredicted.tolist())
    counts["without a response"] = int(np.count_nonzero(~has_response))
    counts["without a weight"] = int(np.sum(has_response & ~np.isnan(prediction) & (weights == 0)))
    if not counts.total():
        return []
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in (+counts).most_common())
    advice = " To score unseen levels, pass unseen='average' (--unseen average)."
    return [
        f"{format_count(counts.total(), 'row')} not scored: {reasons}."
        + advice * ("flagged 'unseen level'" in counts)
    ]
