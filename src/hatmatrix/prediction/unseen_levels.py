"""Predict a row with an unseen level by averaging its predictions over the training levels."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from hatmatrix.data.categorical import UNSEEN, Categorical
from hatmatrix.data.columns import Values
from hatmatrix.engine.design_block import iter_batch_indices
from hatmatrix.formula.design import Design
from hatmatrix.formula.inputs import take_rows
from hatmatrix.model.operator import Operator
from hatmatrix.prediction.intervals import rescale_se
from hatmatrix.prediction.new_rows import NOT_ESTIMABLE, UNSEEN_LEVEL, NewBlock, NewRows
from hatmatrix.prediction.original_units import ResponseInverse

_MAX_BATCH_ROWS = 1 << 15
type BlockPredictor = Callable[[NewBlock], list[np.ndarray]]


class _Substitutions(NamedTuple):
    """For each copy of a row: level codes, which replace unseen or forced levels, and a weight."""

    codes: Mapping[str, np.ndarray]
    is_forced: Mapping[str, np.ndarray | bool]
    weights: np.ndarray


class LevelAverager(NamedTuple):
    """Weights each level by its training rows, and widens the bounds by the variance over levels.

    Attributes
    ----------
    predict, predict_response
        Return the result's columns and flags: as requested, and on the scale of the response.
    probabilities
        That of each column after the first. The first `mean_bound_count` bound the mean.
    """

    operator: Operator
    rows: NewRows
    level_sizes: Mapping[str, np.ndarray]
    predict: BlockPredictor
    predict_response: BlockPredictor
    inverse: ResponseInverse | None
    probabilities: Sequence[float]
    mean_bound_count: int

    @property
    def design(self) -> Design:
        return self.operator.design

    def predict_block(self, new: NewBlock) -> list[np.ndarray]:
        *columns, flags = self.predict(new)
        values, is_candidate = np.array(columns), np.isin(flags, (UNSEEN_LEVEL, NOT_ESTIMABLE))
        plans = [self._substitute_unseen, self._substitute_each_factor]
        for plan in plans if self.design.levels else plans[:1]:
            indices = np.flatnonzero(is_candidate & np.isnan(values[0]))
            if len(indices):
                substitutions = plan(take_rows(new.all_columns, indices))
                width = len(substitutions.weights)
                for batch in iter_batch_indices(len(indices), width, _MAX_BATCH_ROWS):
                    values[:, indices[batch]] = self._average_copies(
                        new, indices[batch], substitutions
                    )
        flags[is_candidate & ~np.isnan(values[0])] = UNSEEN_LEVEL
        return [*values, flags]

    def _get_frequencies(self) -> dict[str, np.ndarray]:
        return {text: sizes[0] / sizes[0].sum() for text, sizes in self.level_sizes.items()}

    def _substitute_unseen(self, columns: Mapping[str, Values]) -> _Substitutions:
        """Select every factor's level by one uniform variable, to avoid a product of levels."""
        variables, known = self.design.evaluate_variables(columns), self.design.level_indices
        cumulative = {
            text: frequencies.cumsum()
            for text, frequencies in self._get_frequencies().items()
            if (variables[text].get_indices(known[text]) == UNSEEN).any()
        }
        edges = np.unique(np.concatenate([[0.0, 1.0], *cumulative.values()]).round(12))
        codes = {t: c.searchsorted((edges[1:] + edges[:-1]) / 2) for t, c in cumulative.items()}
        return _Substitutions(codes, dict.fromkeys(codes, False), np.diff(edges))

    def _substitute_each_factor(self, columns: Mapping[str, Values]) -> _Substitutions:
        """For an unseen combination of levels, try each level of each factor in turn."""
        frequencies = self._get_frequencies()
        owners = np.repeat(range(len(frequencies)), [len(f) for f in frequencies.values()])
        levels = np.concatenate([np.arange(len(f)) for f in frequencies.values()])
        is_forced = {text: owners == k for k, text in enumerate(frequencies)}
        codes = {t: np.where(is_forced[t], levels, f.argmax()) for t, f in frequencies.items()}
        return _Substitutions(codes, is_forced, np.concatenate([*frequencies.values()]))

    def _average_copies(
        self, new: NewBlock, rows: np.ndarray, substitutions: _Substitutions
    ) -> np.ndarray:
        codes, is_forced, weights = substitutions
        columns = take_rows(new.all_columns, rows.repeat(len(weights)))
        variables = self.design.evaluate_variables(columns)
        for text, substitutes in codes.items():
            own = variables[text].get_indices(self.design.level_indices[text])
            own = own.reshape(len(rows), -1)
            merged = np.where((own == UNSEEN) | is_forced[text], substitutes, own).ravel()
            variables[text] = Categorical(merged, self.design.levels[text])
        copies = self.rows.encode_block(0, len(rows) * len(weights), columns, variables)[0]
        shape = (-1, len(rows), len(weights))
        mean, *bounds = np.reshape(self.predict_response(copies)[:-1], shape)
        # A combination of levels that is not estimable is left out.
        weights = weights * ~np.isnan(mean)
        weights = weights / weights.sum(axis=1, keepdims=True)

        def average(values: np.ndarray) -> np.ndarray:
            return np.asarray((np.where(weights == 0, 0.0, values) * weights).sum(axis=-1))

        center = average(mean)
        absorbed = np.zeros(mean.size)
        absorbed[copies.usable] = self.operator.compute_level_variance(copies.matrix)
        absorbed = average(absorbed.reshape(mean.shape))
        level_sd = np.sqrt(average((mean - center[:, None]) ** 2) + absorbed)
        se = [np.hypot(average(bounds.pop()), level_sd)] if self.mean_bound_count else []
        offsets = average(np.reshape(bounds, shape) - mean)
        spread = ndtri(self.probabilities)[:, None] * level_sd
        offsets += np.sign(spread) * (np.hypot(offsets, spread) - np.abs(offsets))
        offsets = np.vstack([np.zeros_like(center), offsets])
        if self.inverse is None:
            return np.vstack([center + offsets, *se])
        values = self.inverse.apply(center, offsets)
        if not self.inverse.is_affine:
            smeared = average(self.predict(copies)[0].reshape(mean.shape))
            # Three-point Gauss-Hermite quadrature over the absorbed effects.
            nodes = self.inverse.apply(center, np.outer([-1, 1], np.sqrt(3 * absorbed)))
            smeared *= 1 + np.nan_to_num((nodes - values[0]).sum(axis=0) / 6 / values[0])
            values[1 : 1 + self.mean_bound_count] *= smeared / values[0]
            values[0] = smeared
        return np.vstack([values, *(rescale_se(each, offsets[1:], values[1:]) for each in se)])
