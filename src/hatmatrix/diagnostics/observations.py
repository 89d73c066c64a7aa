"""The table of fitted values, residuals and leverages of the training rows."""

from collections.abc import Callable
from functools import partial

import numpy as np

from hatmatrix.engine.accumulators import ListAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.model.operator import Operator, RowDiagnostics

type Columns = dict[str, np.ndarray]
type ColumnFunction = Callable[[Block, RowDiagnostics], Columns]


def compute_observations(operator: Operator, extra: ColumnFunction | None = None) -> Columns:
    """Return the columns that every fit has, followed by those that `extra` computes."""
    tabulate = partial(_tabulate_block, operator.make_exact_diagnostics_function(), extra)
    tables = operator.scan_blocks(partial(ListAccumulator, tabulate))
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def _tabulate_block(
    diagnose: Callable[[Block], RowDiagnostics], extra: ColumnFunction | None, block: Block
) -> Columns:
    rows, offset = diagnose(block), 0.0 if block.offset is None else block.offset
    return {
        "row": block.row_indices,
        "fitted": block.response - rows.residual + offset,
        "residual": rows.residual,
        "leverage": rows.leverage,
        "loo_residual": rows.held_out_residual,
        **(extra(block, rows) if extra else {}),
    }
