"""Linear and nonlinear functions of the coefficients, by the delta method."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from hatmatrix.engine.block import Block
from hatmatrix.errors import LimitError, OptionError, quote
from hatmatrix.inference.hypothesis.expression import evaluate_expression
from hatmatrix.model.operator import BlockFunction
from hatmatrix.prediction.effects.estimates import Estimates
from hatmatrix.prediction.effects.functionals import (
    EstimationContext,
    LinearFunctionals,
    scan_influence,
)
from hatmatrix.prediction.effects.queries import MAX_ESTIMATES
from hatmatrix.prediction.effects.variance import Influence, InfluenceSums


def estimate_contrasts(context: EstimationContext, expressions: Any) -> Estimates:
    """`expressions` is a string, a list of them, or a mapping from labels to them."""
    operator = context.operator
    if (coefficients := operator.get_coefficients()) is None:
        raise OptionError(
            f"a {type(operator.settings).__name__} fit has no coefficients to contrast. Use "
            "estimate_effects() or estimate_means()."
        )
    if isinstance(expressions, str) or not isinstance(expressions, Iterable):
        expressions = [expressions]
    is_labelled = isinstance(expressions, Mapping)
    pairs = list(expressions.items()) if is_labelled else [(text, text) for text in expressions]
    if not pairs or not all(isinstance(text, str) for _, text in pairs):
        raise OptionError(
            f"expression is {quote(expressions)}. Pass text such as 'a - b', or a list of such."
        )
    if len(pairs) > MAX_ESTIMATES:
        raise LimitError(f"{len(pairs):,} expressions exceed the limit of {MAX_ESTIMATES:,}.")
    names, point = operator.design.names, np.nan_to_num(coefficients)
    with operator.layout.configure_execution(), np.errstate(all="ignore"):
        results = np.array([evaluate_expression(text, names, point) for _, text in pairs])
        functionals = LinearFunctionals(context, results[:, -1], results[:, :-1])
        statistics = functionals.compute_statistics(partial(_scan_weights, context))
    keys = {"term": [str(label).strip() for label, _ in pairs]}
    repeat = methodcaller("estimate_contrast", [text for _, text in pairs])
    return Estimates("Contrasts", keys, statistics, functionals, repeat, context.description)


def _scan_weights(context: EstimationContext, weight_function: BlockFunction) -> InfluenceSums:
    return scan_influence(context, partial(_iter_influence, context, weight_function))


def _iter_influence(
    context: EstimationContext, weight_function: BlockFunction, block: Block
) -> Iterator[Influence]:
    return (
        context.measure_influence(batch, weight_function) for batch in block.iter_batches(8_192)
    )
