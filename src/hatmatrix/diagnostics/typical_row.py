"""Predictions for a typical row in which some inputs are varied."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hatmatrix.data.categorical import Categorical
from hatmatrix.data.columns import Values, find_missing
from hatmatrix.data.in_memory import InMemorySource, concatenate_values
from hatmatrix.diagnostics.cross_validation import sample_rows
from hatmatrix.display.panels import IntervalEstimate
from hatmatrix.formula.design import Design
from hatmatrix.formula.expressions import Evaluator, iter_row_inputs
from hatmatrix.formula.inputs import take_rows
from hatmatrix.formula.predictors import InputVariable, evaluate_predictors
from hatmatrix.prediction.intervals import compute_t_quantiles
from hatmatrix.prediction.new_rows import collect_unseen_levels
from hatmatrix.prediction.original_units import ResponseInverse
from hatmatrix.prediction.predict import PredictionOptions, predict
from hatmatrix.prediction.predictor import Predictor

type Setting = Mapping[InputVariable, np.ndarray]
"""For each varied input, the indices of the sample rows that supply its values."""


class TypicalRow:
    """A sample of the training rows, and one row with each input at its median or mode.

    Varied inputs take their values from sample rows, since only those are certain to be valid.
    """

    def __init__(self, predictor: Predictor, row_count: int, original_units: bool) -> None:
        # A plot shows the regression, also at a time past the end of some unit's series.
        predictor = replace(predictor, forecaster=None) if predictor.forecaster else predictor
        self._predictor, operator = predictor, predictor.operator
        self.design = design = operator.design
        self._inverse = ResponseInverse(design) if original_units else None
        response = design.formula.response
        self.response_label = next(iter_row_inputs(response)) if original_units else response.label
        # Predictions of least squares, which has no settings, are the cheapest.
        sample_size = 20_000 if operator.settings is None else 5_000
        self._sample = sample = sample_rows(operator.training.rows, sample_size / row_count)
        observed = Evaluator(sample.values, design.states).evaluate_numeric(response)
        self.residuals = observed - self._predict_columns(sample.values)[0]
        self.inputs = evaluate_predictors(design, sample.values)
        self._row = {name: self._select_typical_value(name) for name in sample.values}
        if design.formula.absorbed:
            self._select_median_fixed_effects()
        if np.isnan(self._predict_columns(self._row)[0, 0]):
            self._select_estimable_row()

    def find_observed_rows(self, variable: InputVariable) -> np.ndarray:
        """Return the indices of the sample rows in which a numeric `variable` was not imputed."""
        values = self._sample.values[_get_column_name(variable)]
        missing = None if variable.levels else find_missing(values)
        return np.arange(self._sample.size) if missing is None else np.flatnonzero(~missing)

    def predict_means(
        self, settings: Sequence[Setting], *, as_fitted: bool = False
    ) -> list[np.ndarray]:
        """Return the predictions for each setting; with `as_fitted`, on the formula's scale."""
        return [values[0] for values in self._predict_settings(settings, None, not as_fitted)]

    def predict_intervals(
        self, settings: Sequence[Setting], level: float
    ) -> list[IntervalEstimate]:
        """Return the predictions with intervals for the mean, NaN where there are none."""
        # An absorbed level's own effect would dominate the interval, and it is of no interest.
        is_refused = self._predictor.operator.mean_interval_refusal or self.design.formula.absorbed
        batches = self._predict_settings(settings, None if is_refused else level, True)
        return [IntervalEstimate(*values) for values in batches]

    def compute_contrast_interval(
        self, setting: Setting, variable: InputVariable, value: Any, inference: Any, level: float
    ) -> IntervalEstimate:
        """Return `value` with intervals for its difference from that at the typical `variable`."""
        reference = {other: rows for other, rows in setting.items() if other != variable}
        contrasts = _encode_dense(self.design, self._make_columns(setting), len(value))
        contrasts -= _encode_dense(
            self.design, self._make_columns(reference, len(value)), len(value)
        )
        is_used = (np.nan_to_num(contrasts) != 0).any(axis=0)
        contrasts, vcov = contrasts[:, is_used], inference.vcov[np.ix_(is_used, is_used)]
        se = np.sqrt(np.maximum((contrasts @ np.nan_to_num(vcov) * contrasts).sum(axis=1), 0))
        se[(contrasts != 0) @ np.isnan(vcov.diagonal()) | ~is_used.any()] = np.nan
        df = np.nan_to_num(inference.columns()["df"][is_used], nan=np.inf).min(initial=np.inf)
        offsets = compute_t_quantiles(se, df, [(1 - level) / 2, (1 + level) / 2])
        centre = value
        if self._inverse is not None:
            evaluator = Evaluator({self.response_label: value}, self.design.states)
            centre = evaluator.evaluate_numeric(self.design.formula.response)
        return IntervalEstimate(value, *np.sort(self.add_offsets(centre, offsets), axis=0))

    def add_offsets(self, means: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return `means` (m,) plus `offsets` (k, m), both as fitted, in the units of the plot."""
        with np.errstate(all="ignore"):
            return means + offsets if self._inverse is None else self._inverse.apply(means, offsets)

    def _predict_settings(
        self, settings: Sequence[Setting], level: float | None, converts_units: bool
    ) -> list[np.ndarray]:
        if not (batches := [self._make_columns(setting) for setting in settings]):
            return []
        columns = {name: concatenate_values([b[name] for b in batches]) for name in self._row}
        sizes = [len(next(iter(batch.values()))) for batch in batches]
        values = self._predict_columns(columns, level, converts_units)
        return np.split(values, np.cumsum(sizes)[:-1], axis=1)

    def _predict_columns(
        self,
        columns: Mapping[str, Values],
        level: float | None = None,
        converts_units: bool = False,
    ) -> np.ndarray:
        """Return the predictions and their bounds, shape (3, m)."""
        original_units = converts_units and self._inverse is not None
        interval = None if level is None else "mean"
        options = PredictionOptions.parse(interval, level or 0.95, None, None, original_units)
        source = InMemorySource.from_values(columns, self._sample.columns)
        with collect_unseen_levels() as unseen:
            frame = predict(self._predictor, source, options, quiet=True)
            unseen.clear()  # These are the singletons that absorption removed.
        values = np.full((3, source.size), np.nan)
        for k, name in enumerate(["prediction", "lower", "upper"][: 3 if interval else 1]):
            values[k] = frame[name].to_numpy()
        return values

    def _make_columns(self, setting: Setting, size: int = 1) -> dict[str, Any]:
        size = max(map(len, setting.values()), default=size)
        columns: dict[str, Any] = take_rows(self._row, np.zeros(size, np.intp))
        for variable, rows in setting.items():
            name = _get_column_name(variable)
            values: Any = self._sample.values[name].take(rows, 0)
            if variable.column is None:
                columns[name] = values
            else:
                columns[name][:, variable.column] = values[:, variable.column]
        return columns

    def _select_typical_value(self, name: str) -> Values:
        """Return the mode of a factor, or the lower median of the numbers that are not missing."""
        values = self._sample.values[name]
        codes = values.codes if isinstance(values, Categorical) else None
        codes = next((c for v, c in self.inputs.items() if v.levels and v.label == name), codes)
        if codes is not None:
            mode = np.bincount(codes[codes >= 0], minlength=1).argmax()
            return values.take(np.array([np.argmax(codes == mode)]), 0)
        ordered = np.sort(np.asarray(values), axis=0)
        count = len(ordered) if (missing := find_missing(values)) is None else (~missing).sum()
        return ordered[[max(count - 1, 0) // 2]]

    def _select_median_fixed_effects(self) -> None:
        """Take the absorbed levels from one row, since an arbitrary combination may be unknown."""
        sample, factors = self._sample, self.design.formula.absorbed
        names = {name for f in factors for key in f.keys for name in iter_row_inputs(key)}
        keys = {name: sample.values[name] for name in names}
        means = self._predict_columns(self._make_columns({}, sample.size) | keys)[0]
        median_row = np.argsort(means, kind="stable")[[np.isfinite(means).sum() // 2]]
        self._row |= take_rows(keys, median_row)

    def _select_estimable_row(self) -> None:
        """Take collinear inputs from the most typical real row, as medians break the relation."""
        distance = np.where(np.isnan(self.residuals), np.inf, 0.0)
        for variable, values in self.inputs.items():
            if variable.levels:
                distance += values != np.bincount(values.clip(0)).argmax()
            else:
                distance += np.abs(values - np.median(values)) / (values.std() or 1.0)
        typical, real = self._row, take_rows(self._sample.values, distance.argmin(keepdims=True))
        # Trial k is the real row with its k-th column at the typical value.
        trials = {
            name: concatenate_values([(typical if k == name else real)[name] for k in real])
            for name in real
        }
        is_free = dict(zip(real, np.isfinite(self._predict_columns(trials)[0]), strict=True))
        self._row = {name: (typical if is_free[name] else real)[name] for name in real}
        if np.isnan(self._predict_columns(self._row)[0, 0]):
            self._row = dict(real)


def _get_column_name(variable: InputVariable) -> str:
    assert variable.node is not None
    return next(iter_row_inputs(variable.node))


def _encode_dense(design: Design, columns: Mapping[str, Values], size: int) -> np.ndarray:
    """Return the rows of the design matrix, with zeros for any intercept."""
    matrix = np.zeros((size, len(design.names)))
    for group, array in zip(design.groups, design.evaluate(columns)[0], strict=True):
        index, values = array if group.is_indicator else (0, array)
        matrix[np.arange(size), np.take(group.columns, index)] = values
    return matrix
