"""The prediction weights of one new row, against each regressor."""

from functools import partial
from typing import Any

import numpy as np

from hatmatrix.diagnostics.regressors import list_regressors
from hatmatrix.display.panels import CurvePanel
from hatmatrix.engine.accumulators import CompositeAccumulator, ListAccumulator, ReduceAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.sampling import hash_to_uniform
from hatmatrix.errors import DataError, OptionError
from hatmatrix.formula.predictors import InputVariable, evaluate_inputs
from hatmatrix.prediction.coercion import get_input_roles
from hatmatrix.prediction.explanation import open_queries
from hatmatrix.prediction.new_rows import FLAGS
from hatmatrix.prediction.predictor import Predictor

_SAMPLE_ROWS, _HIGHLIGHTED_ROWS = 20_000, 10
_MAX_PANELS, _MAX_LEVELS = 6, 12


def make_weight_panels(predictor: Predictor, new: Any, row_count: int) -> list[CurvePanel]:
    """Plot a sample of the training rows, and highlight those with the largest weights."""
    operator, design = predictor.operator, predictor.operator.design
    new_rows, make_weight_function = open_queries(predictor, new)
    if new_rows.source.size != 1:
        raise OptionError(f"new has {new_rows.source.size:,} rows. Pass one row to plot_weights.")
    (query,) = new_rows.map_blocks(lambda block: block)
    if not query.matrix.size:
        raise DataError(f"new has no prediction weights: it is flagged {FLAGS[query.flags[0]]!r}.")
    if not (regressors := list_regressors(design)[:_MAX_PANELS]):
        raise DataError("the formula has no regressor to plot the weights against.")
    compute_weights = make_weight_function(query.rows, query.matrix)

    def tabulate(block: Block) -> np.ndarray:
        values = evaluate_inputs(design, regressors, block.extras)
        return np.array([compute_weights(block)[0], *values])

    def tabulate_sample(block: Block) -> np.ndarray | None:
        rows = np.flatnonzero(hash_to_uniform(block.row_indices) < _SAMPLE_ROWS / row_count)
        return tabulate(block.take(rows)) if len(rows) else None

    accumulators = (
        partial(ListAccumulator, tabulate_sample),
        partial(ReduceAccumulator, lambda b: (_select_largest(tabulate(b)),), _select_largest),
    )
    tables, (largest,) = operator.scan_blocks(
        partial(CompositeAccumulator, *accumulators), get_input_roles(design)
    )
    sample, positions = np.hstack(tables), evaluate_inputs(design, regressors, query.columns)
    return [
        _make_panel(regressor, sample[[k, 0]], largest[[k, 0]], float(positions[k - 1][0]))
        for k, regressor in enumerate(regressors, 1)
    ]


def _make_panel(
    regressor: InputVariable, points: np.ndarray, largest: np.ndarray, position: float
) -> CurvePanel:
    levels, note = [], ""
    if regressor.levels:
        # The levels of the new row and of the largest weights are always shown.
        codes = np.concatenate([[position], largest[0], points[0]]).astype(int).tolist()
        shown = np.sort(list(dict.fromkeys(codes))[:_MAX_LEVELS])
        levels, position = [regressor.levels[k] for k in shown], float(shown.searchsorted(position))
        points = points[:, np.isin(points[0], shown)]
        points[0], largest[0] = shown.searchsorted(points[0]), shown.searchsorted(largest[0])
        if len(levels) < len(regressor.levels):
            note = f"{len(levels)} of {len(regressor.levels):,} levels are shown."
    panel = CurvePanel(regressor.label, "weight", scatter_points=points, highlighted_points=largest)
    return panel._replace(
        levels=levels, is_date=regressor.is_date, baseline=0.0, query_position=position, note=note
    )


def _select_largest(*tables: np.ndarray) -> np.ndarray:
    table = np.hstack(tables)
    return table[:, np.argsort(-np.abs(table[0]), kind="stable")[:_HIGHLIGHTED_ROWS]]
