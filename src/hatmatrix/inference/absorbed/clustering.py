"""The clusters of an absorbed fit, and which of its effects are nested in them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from hatmatrix.data.readers import Role
from hatmatrix.engine.accumulators import MappedAccumulator
from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import EMPTY
from hatmatrix.engine.kernels import effect_tables
from hatmatrix.formula.absorbed import AbsorbedFactor
from hatmatrix.formula.syntax import make_name
from hatmatrix.inference.covariance.groups import get_key_column, require_multiple_groups
from hatmatrix.linear.absorption.cells import CellAccumulator
from hatmatrix.linear.absorption.encoding import EffectEncoder, make_aligned
from hatmatrix.linear.absorption.levels import KeyReader, LevelIndex
from hatmatrix.linear.absorption.operator import AbsorbedOperator
from hatmatrix.linear.absorption.transform import CODES, get_entries, pad_width


class Clustering(NamedTuple):
    """`find_codes` numbers the clusters of a block that has `columns`, from 0 to `count` - 1."""

    model: AbsorbedOperator
    count: int  # type: ignore[assignment]
    find_codes: Callable[[Block], np.ndarray]
    columns: dict[str, Role]
    is_nested: np.ndarray  # for each absorbed factor

    @classmethod
    def from_column(cls, model: AbsorbedOperator, name: str, role: Role = "label") -> Self:
        encoder = model.encoder
        if name in (labels := [factor.label for factor in encoder.factors]):
            k = labels.index(name)
            count, is_nested = len(encoder.indexes[k]), model.transform.nesting[:, k]
            clustering = cls(model, count, partial(_get_factor_codes, k), {}, is_nested)
        else:
            factors = [AbsorbedFactor(factor.keys) for factor in encoder.factors]
            reader = KeyReader(model.design, [*factors, AbsorbedFactor((make_name(name),))])
            accumulator = partial(
                MappedAccumulator, partial(_require_values, name), partial(CellAccumulator, reader)
            )
            cells = model.scan_blocks(accumulator, {name: role})
            is_nested = np.array([cells.is_nested(k, len(factors)) for k in range(len(factors))])
            find_codes = partial(_look_up_codes, reader, cells.indexes[-1])
            clustering = cls(model, len(cells.indexes[-1]), find_codes, {name: role}, is_nested)
        require_multiple_groups(name, clustering.count)
        return clustering

    @property
    def nested_factor(self) -> int | None:
        """The largest factor that is nested in the clusters."""
        return next((k for k in self.model.encoder.order if self.is_nested[k]), None)

    @property
    def crossed_count(self) -> int:
        """The number of effects beside those of `nested_factor`."""
        encoder, nested = self.model.encoder, self.nested_factor
        return encoder.width - (0 if nested is None else encoder.widths[nested])

    @property
    def mean_leverage(self) -> float:
        """That of the effects that are not nested, within what the nested ones leave."""
        model, widths = self.model, np.array(self.model.encoder.widths)
        nested = widths[self.is_nested].max(initial=0)
        crossed = min(model.transform.added_df - nested, widths[~self.is_nested].sum())
        return max(crossed, 0) / max(model.totals.n - nested, 1)

    def sum_scores(
        self, directions: np.ndarray | None = None, other: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return Σ w e a and Σ w a² by cluster, where a is `directions` times the working row.

        Without `directions`, a is that row, and the second sum is empty. e is the residual, or
        `other` times the working row.
        """
        model, solution = self.model, self.model.solution
        basis, table = solution.basis, model.transform.table
        # The kernel subtracts the effects itself, unless the working columns need more precision.
        is_fused = not len(basis.residualized_indices) and basis.response_coefficients is None
        columns = 1 + (basis.columns if is_fused else np.arange(solution.rank))
        table = table if is_fused else np.empty((0, pad_width(1 + solution.rank)))
        combination, padded = np.zeros((1, table.shape[1])), np.zeros((columns.max() + 1, 0))
        if other is not None:
            combination[0, columns] = other
        elif not solution.is_exact_fit:
            combination[0, 0], combination[0, columns] = 1.0, -solution.working_coefficients
        if directions is not None:
            padded = np.zeros((len(padded), pad_width(len(directions))))
            padded[columns, : len(directions)] = directions.T
        operands = model.encoder, table, combination, padded
        accumulator = partial(_ScoreAccumulator, self.find_codes, self.count, *operands)
        sums = (model.scan_centred if is_fused else model.scan_blocks)(accumulator, self.columns)
        if directions is None:
            is_run = columns[-1] == len(columns)
            return sums[:, slice(1, 1 + len(columns)) if is_run else columns], sums[:, :0]
        return sums[:, : len(directions)], sums[:, padded.shape[1] :][:, : len(directions)]


def _get_factor_codes(factor: int, block: Block) -> np.ndarray:
    return np.ascontiguousarray(block.extras[CODES][:, factor])


def _require_values(name: str, block: Block) -> Block:
    get_key_column(block, name)
    return block


def _look_up_codes(reader: KeyReader, index: LevelIndex, block: Block) -> np.ndarray:
    keys = reader.read_keys(reader.factors[-1], block.extras)
    # The kernels do not check bounds, and data that were edited are detected only after the pass.
    return index.find_codes(keys, np.empty(block.size, np.int32)).clip(0)


class _ScoreAccumulator:
    """The arrays are those of `add_cluster_scores`. An empty `table` subtracts nothing."""

    def __init__(
        self,
        find_codes: Callable[[Block], np.ndarray],
        count: int,
        encoder: EffectEncoder,
        table: np.ndarray,
        combination: np.ndarray,
        directions: np.ndarray,
    ) -> None:
        self._find_codes, self._encoder = find_codes, encoder
        self._operands = table, combination, directions
        self._table = make_aligned((count, 2 * directions.shape[1] or table.shape[1]))

    def update(self, block: Block) -> None:
        index, values = get_entries(self._encoder, block)
        effect_tables.add_cluster_scores(
            *map(np.ascontiguousarray, (block.responses, block.matrix.dense)),
            EMPTY if block.total_weights is None else block.total_weights,
            index if len(self._operands[0]) else index[:0],
            values,
            *self._operands,
            self._find_codes(block),
            self._table,
        )

    def merge(self, other: Self) -> None:
        self._table += other._table

    def finish(self) -> np.ndarray:
        return self._table
