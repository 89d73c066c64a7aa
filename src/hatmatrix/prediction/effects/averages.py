"""Average the scenarios of a query over the training rows, in two passes."""

from collections.abc import Iterator
from functools import cached_property, partial
from operator import methodcaller
from typing import Any

import numpy as np

from hatmatrix.engine.accumulators import ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.errors import OptionError, quote, validate_choice
from hatmatrix.model.operator import BlockFunction
from hatmatrix.prediction.coercion import get_input_roles
from hatmatrix.prediction.effects.estimates import COLUMN_NAMES, Estimates
from hatmatrix.prediction.effects.functionals import (
    EstimationContext,
    Functionals,
    LinearFunctionals,
    scan_influence,
)
from hatmatrix.prediction.effects.grouping import Grouping
from hatmatrix.prediction.effects.queries import MAX_ESTIMATES, Query, QueryBuilder
from hatmatrix.prediction.effects.scenarios import RowEvaluator, RowWeights, TermEvaluator
from hatmatrix.prediction.effects.variance import Influence
from hatmatrix.prediction.predictor import Predictor
lazy from hatmatrix.prediction.effects.retransformation import Retransformation

_BATCH_CELLS = 1 << 21


class Averager:
    """Estimates the averages of a query within each group of `by`.

    Estimates are ordered by the query's row, then by group.
    """

    def __init__(
        self,
        context: EstimationContext,
        predictor: Predictor,
        by: Any,
        variance: str,
        original_units: bool,
    ) -> None:
        self._context, self._operator, self._by = context, context.operator, by
        self._options = {"by": by, "original_units": original_units}
        choice = validate_choice("variance", variance, ["unconditional", "conditional"])
        self._is_unconditional = choice == "unconditional"
        self._has_sampling_weights = self._operator.training.rows.inputs.has_sampling_weights
        self._retransformation = Retransformation(predictor) if original_units else None
        self._is_linear = not original_units and self._operator.get_coefficients() is not None

    def estimate_effects(self, variables: Any, at: Any, width: Any) -> Estimates:
        builder = QueryBuilder(self._operator, at, self._is_linear)
        repeat = methodcaller("estimate_effects", variables, at=at, width=width, **self._options)
        return self._estimate_query(builder.build_effects(variables, width), repeat)

    def estimate_means(self, variable: Any, at: Any, contrast: Any) -> Estimates:
        builder = QueryBuilder(self._operator, at, self._is_linear)
        repeat = methodcaller("estimate_means", variable, at=at, contrast=contrast, **self._options)
        return self._estimate_query(builder.build_means(variable, contrast), repeat)

    def _estimate_query(self, query: Query, repeat: Any) -> Estimates:
        operator, context = self._operator, self._context
        self._query = query
        self._grouping = Grouping.from_columns(
            operator, self._by, MAX_ESTIMATES // len(query.terms)
        )
        if shared := self._grouping.levels.keys() & query.settings.keys():
            raise OptionError(f"{quote(shared.pop())} is both in by and in at. Remove it from one.")
        self._roles = {**get_input_roles(operator.design), **self._grouping.roles}
        with operator.layout.configure_execution(), np.errstate(all="ignore"):
            functionals = self._average_terms() if query.is_linear else self._average_rows()
            statistics = functionals.compute_statistics(
                self._scan_influence, self._has_deviations, self._is_unconditional
            )
        description = context.description
        if description:
            role = "allow for the sampling of" if self._is_unconditional else "are conditional on"
            description += f". They {role} the covariates"
        units = " in original units" * (self._retransformation is not None)
        return Estimates(
            f"{query.title}{units}",
            self._make_keys(),
            statistics,
            functionals,
            repeat,
            description,
            query.notes,
            query.mean_count,
        )

    @property
    def _has_deviations(self) -> bool:
        outcome = self._retransformation
        return self._is_unconditional or (outcome is not None and outcome.is_smeared)

    def _make_keys(self) -> dict[str, list[Any]]:
        query, count = self._query, self._grouping.size
        groups = self._grouping.list_values(self._operator.training.source.columns)
        columns = {name: values * len(query.terms) for name, values in groups.items()}
        columns |= {
            n: [v for v in values for _ in range(count)] for n, values in query.settings.items()
        }
        keys = {"term": [term for term in query.terms for _ in range(count)]}
        return keys | {f"{n} (value)" if n in COLUMN_NAMES else n: v for n, v in columns.items()}

    def _average_terms(self) -> Functionals:
        self._terms = TermEvaluator(self._operator, self._query.scenarios)
        self._evaluator: TermEvaluator | RowEvaluator = self._terms
        averages = self._compute_averages(self._terms.sum_columns)
        values = averages @ self._terms.coefficients
        functionals = LinearFunctionals(self._context, values, averages[:, :-1])
        self._values = functionals.values
        return functionals

    def _average_rows(self) -> Functionals:
        self._rows = RowEvaluator(self._operator, self._query.scenarios, self._retransformation)
        self._evaluator = self._rows
        self._values = self._compute_averages(self._sum_values)[:, 0]
        return Functionals(
            self._context, self._values, partial(self._compute_averages, self._rows.sum_rows)
        )

    def _sum_values(self, block: Block, rows: RowWeights) -> np.ndarray:
        values = self._rows.compute_values(block)
        return np.array([rows.sum_by_group(each) for each in values])[..., None]

    def _compute_averages(self, sum_block: Any) -> np.ndarray:
        """Average a function that returns shape (scenarios, groups, q). Return (estimates, q)."""
        sums, self._sizes = self._operator.scan_blocks(
            partial(ReduceAccumulator, partial(self._sum_batches, sum_block)), self._roles
        )
        averages = self._query.subtract_scenarios(sums) / self._sizes[:, None]
        return averages.reshape(len(averages) * len(self._sizes), -1)

    def _sum_batches(self, sum_block: Any, block: Block) -> tuple[Any, Any]:
        sums = sizes = 0.0
        for batch in block.iter_batches(block.size if self._query.is_linear else self._batch_rows):
            rows = self._get_row_weights(batch)
            sums = sums + sum_block(batch, rows)
            sizes = sizes + rows.sum_by_group(np.ones(batch.size))
        return sums, sizes

    @cached_property
    def _batch_rows(self) -> int:
        count = max(len(self._query.terms), len(self._query.scenarios)) * self._grouping.size
        return max(_BATCH_CELLS // count, 256)

    def _get_row_weights(self, block: Block) -> RowWeights:
        weights = block.total_weights if self._has_sampling_weights else block.counts
        return RowWeights(self._grouping.find_groups(block.extras), self._grouping.size, weights)

    def _scan_influence(self, weight_function: BlockFunction) -> Any:
        measure = partial(self._iter_influence, weight_function)
        return scan_influence(self._context, measure, self._roles)

    def _iter_influence(self, weight_function: BlockFunction, block: Block) -> Iterator[Influence]:
        outcome = self._retransformation
        for batch in block.iter_batches(self._batch_rows):
            influence = self._context.measure_influence(batch, weight_function)
            rows, deviations = self._get_row_weights(batch), None
            if self._is_unconditional:
                values = self._query.subtract_scenarios(self._evaluator.compute_values(batch))
                averages = np.nan_to_num(self._values).reshape(len(values), -1)
                values -= averages if rows.groups is None else averages[:, rows.groups]
                values *= 1 / self._sizes[0 if rows.groups is None else rows.groups]
                deviations = rows.expand_groups(values).reshape(-1, batch.size)
            if outcome is not None and outcome.is_smeared:
                # The smearing factors depend on the residuals too, as the mean of a GLM would.
                working = outcome.compute_working_residuals(batch, influence.residuals)
                added = (working - influence.residuals) * np.sqrt(influence.inflation)
                deviations = influence.weights * added + (0.0 if deviations is None else deviations)
                influence = influence._replace(bias_residuals=working)
            shares = rows.expand_groups(np.ones(batch.size)) / self._sizes[:, None]
            yield influence._replace(deviations=deviations, shares=shares)
