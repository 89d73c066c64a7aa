"""Bounded samples of the residuals of a fit, with the features that may predict their scale."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.data.columns import Values
from hatmatrix.engine.accumulators import ListAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.sampling import hash_to_uniform, sample_row_indices
from hatmatrix.formula.design import Design
from hatmatrix.formula.expressions import Evaluator, get_arguments
from hatmatrix.formula.syntax import Node
from hatmatrix.model.operator import Operator
from hatmatrix.prediction.coercion import get_input_roles
from hatmatrix.prediction.residual_model.additive import Features, Partition
from hatmatrix.prediction.residual_model.distribution import ResidualSample, StratifiedSample
from hatmatrix.prediction.residual_model.partitions import build_partitions, refine_tails
from hatmatrix.prediction.residual_model.subgroups import Subgroups

_UNIFORM_SAMPLE_SIZE = 20_000
_MIN_CELL_SAMPLE, _MAX_CELL_SAMPLE = 40, 400
_STRATIFIED_VALUES = 4_000_000
# Partitions, each with the sampling rates of its cells.
type Strata = Sequence[tuple[Partition, np.ndarray]]


class ClusterResiduals(NamedTuple):
    """The cluster columns, and a function from a block to its held-out residuals and clusters."""

    columns: tuple[str, ...]
    residuals: Callable[[Block], tuple[np.ndarray, np.ndarray]] | None


def build_features(
    design: Design,
    columns: Mapping[str, Values],
    variables: Mapping[str, Any],
    fitted: np.ndarray,
    weights: np.ndarray | None,
) -> Features:
    numbers = [fitted]
    for node in _list_numeric_features(design):
        if (value := variables.get(node.text)) is None:
            value = Evaluator(columns, design.states).evaluate_numeric(node)
        numbers += [value] if value.ndim == 1 else list(value)
    if weights is not None:
        numbers.append(np.log(np.where(weights > 0, weights, 1.0)))
    codes = [variables[text].get_indices(known) for text, known in design.level_indices.items()]
    return Features(numbers, codes, [len(levels) for levels in design.levels.values()])


def count_features(design: Design, is_weighted: bool) -> tuple[int, list[int]]:
    """Return the number of numeric features, and the level count of each factor."""
    width = sum(design.widths.get(node.text, 1) for node in _list_numeric_features(design))
    return 1 + width + is_weighted, [len(levels) for levels in design.levels.values()]


@lru_cache(maxsize=16)
def _list_numeric_features(design: Design) -> list[Node]:
    numeric = (v for v in design.formula.variables if v.text not in design.levels)
    return list(dict.fromkeys(map(_unwrap_basis, numeric)))


def _unwrap_basis(node: Node) -> Node:
    """The residual model is nonlinear in each feature, so a basis is replaced by its argument."""
    return get_arguments(node)["x"] if node.is_call_to("bs", "ns", "poly") else node


def _iter_interactions(design: Design) -> Iterator[list[tuple[bool, int]]]:
    """Yield the variables of each term as (is_factor, index in `Features`)."""
    keys, index = {text: (True, j) for j, text in enumerate(design.levels)}, 1
    for node in _list_numeric_features(design):
        keys.setdefault(node.text, (False, index))
        index += design.widths.get(node.text, 1)
    for term in design.formula.terms:
        yield [keys[_unwrap_basis(variable).text] for variable in term]


class ResidualSampler:
    """Draws samples that depend on row indices only, and so not on the partitioning."""

    def __init__(self, operator: Operator, n: int, clusters: ClusterResiduals | None) -> None:
        self._operator, self._design, self._clusters = operator, operator.design, clusters
        self._n, self._rate = n, min(_UNIFORM_SAMPLE_SIZE / n, 1.0)
        self._has_precisions = not operator.training.rows.inputs.has_sampling_weights

    def draw_sample(self, strata: Strata = ()) -> ResidualSample | None:
        """Return the uniform sample, extended by any `strata`; None if no row has a residual."""
        labels = dict.fromkeys(self._clusters.columns if self._clusters else (), "label")
        roles: Any = {**labels, **get_input_roles(self._design)}
        factory = partial(ListAccumulator, partial(self._sample_block, strata))
        if not (parts := self._operator.scan_blocks(factory, roles)):
            return None
        features, *others = zip(*parts, strict=True)
        numbers, codes, levels = zip(*features, strict=True)
        numeric, coded = ([*map(np.concatenate, zip(*x, strict=True))] for x in (numbers, codes))
        columns: Any = (None if x[0] is None else np.concatenate(x) for x in others)
        return ResidualSample(Features(numeric, coded, levels[0]), *columns)

    def stratify_sample(
        self, uniform: ResidualSample, level_sizes: Mapping[str, np.ndarray]
    ) -> StratifiedSample:
        """Extend the `uniform` sample so that it has rows of every small subgroup."""
        features, rate, sample = uniform.features, self._rate, uniform
        partitions = build_partitions(features, _iter_interactions(self._design), rate)
        strata = [(partition, np.ones(partition.size)) for partition in partitions]
        if rate < 1 and strata:
            budget = _STRATIFIED_VALUES / (10 + len(features.numbers) + len(features.codes))
            cell_count = sum(partition.size for partition in partitions)
            target = np.clip(budget / cell_count, _MIN_CELL_SAMPLE, _MAX_CELL_SAMPLE)
            exact = [level_sizes[text][0] for text in self._design.levels]
            for partition, rates in strata:
                (feature, edges), *others = partition.axes
                counts = np.bincount(partition.assign_cells(features), minlength=partition.size)
                is_factor = edges is None and not others
                sizes = exact[feature] if is_factor else np.maximum(counts, 0.25) / rate
                rates[:] = np.clip(target / np.maximum(sizes, 1), rate, 1)
            if oversampled := [pair for pair in strata if pair[1].max() > rate]:
                sample = self.draw_sample(oversampled) or uniform
        subgroups, features, magnitudes = [], sample.features, np.abs(sample.residuals)
        magnitudes = np.minimum(magnitudes / (np.quantile(magnitudes, 0.9) or 1), 2)
        for partition, rates in strata:
            refined, rows = (
                refine_tails(partition, features, magnitudes),
                np.arange(len(magnitudes)),
            )
            if rate < 1:
                rows = np.flatnonzero(sample.keys < rates[partition.assign_cells(features)])
            subgroups.append(Subgroups(refined, rows, refined.assign_cells(features)[rows]))
        return StratifiedSample(sample, rate, subgroups)

    def _build_features(self, block: Block, fitted: np.ndarray) -> Features:
        variables = self._design.evaluate_variables(block.extras)
        weights = block.weights if self._has_precisions else None
        return build_features(self._design, block.extras, variables, fitted, weights)

    def _select_rows(self, strata: Strata, block: Block) -> np.ndarray:
        """Sample each row at the highest rate among the cells that contain it."""
        if not strata:
            return sample_row_indices(block, self._rate)
        features, rates = self._build_features(block, block.response), np.zeros(block.size)
        for partition, cell_rates in strata:
            np.maximum(rates, cell_rates.take(partition.assign_cells(features)), out=rates)
        counts = 1 if block.counts is None else block.counts
        copies = np.ceil(counts * rates - hash_to_uniform(block.row_indices))
        return np.repeat(np.arange(block.size), copies.astype(np.intp))

    def _sample_block(self, strata: Strata, block: Block) -> ResidualSample | None:
        if not len(rows := self._select_rows(strata, block)):
            return None
        if self._rate < 1 or block.counts is not None:
            block = block.take(rows)
        keys, clusters = hash_to_uniform(block.row_indices), None
        if block.counts is not None:
            keys = (keys + np.arange(len(rows)) - rows.searchsorted(rows)) / block.counts
        fitted, residuals, leverage = self._operator.compute_calibration_data(block, self._n)
        if self._clusters is not None and self._clusters.residuals is not None:
            (residuals, clusters), leverage = self._clusters.residuals(block), None
        if block.weights is not None and self._has_precisions:
            residuals = residuals * np.sqrt(block.weights)
        if not (mask := np.isfinite(residuals)).any():
            return None
        offset = 0.0 if block.offset is None else block.offset
        numbers, codes, levels = self._build_features(block, fitted + offset)
        features = Features([x[mask] for x in numbers], [x[mask] for x in codes], levels)
        others = (
            x if x is None else x[mask] for x in (clusters, leverage, block.response + offset)
        )
        return ResidualSample(features, residuals[mask], *others, keys[mask])  # type: ignore[call-arg]
