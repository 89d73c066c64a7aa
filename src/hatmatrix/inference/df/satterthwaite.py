"""The df of any contrast under a bias-reduced sandwich estimator.

A sampling unit g is a row or a cluster. With a_g its leverage-adjusted influence on the contrast
and K_gh = a_g'(I - H)_gh a_h, df = (tr K)² / tr K². Joint tests use the HTZ generalization
(Pustejovsky and Tipton, 2018).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from hatmatrix.data.readers import Role
from hatmatrix.engine.accumulators import MappedAccumulator
from hatmatrix.engine.block import Block, GramAccumulator
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.records import Record
lazy from hatmatrix.inference.covariance.estimate import (
    CovarianceEstimate,
    format_coefficient_names,
)
lazy from hatmatrix.inference.df import summaries


class Satterthwaite(ABC):
    """Computes df exactly from the rows, or from a summary whose size is independent of n."""

    power = 1  # of 1 - h, dividing the squared residuals
    max_leverage = np.inf  # over the units; infinite if unknown

    def __init__(self, model: LeastSquaresOperator) -> None:
        self.model, self.unit_count = model, model.totals.row_count

    @abstractmethod
    def compute_df(self, contrast_sets: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Map each array of orthonormal whitened contrasts, shape (sets, q, rank), to its df."""

    @abstractmethod
    def read_units(self) -> Callable[..., Sequence[Any]]:
        """Set `max_leverage` and `unit_count`. Return a function that sums a measure over units.

        The measure maps a `UnitBatch` to a tuple of values.
        """

    @cached_property
    def summary(self) -> summaries.DfSummary:
        with self.model.layout.configure_execution():
            return summaries.build_summary(self)

    def compute_contrast_df(self, contrasts: np.ndarray) -> np.ndarray | float:
        if self.model.has_rows:
            with self.model.layout.configure_execution():
                return self.compute_df([contrasts[:, None]])[0]
        compute_df = self.make_df_function(np.eye(contrasts.shape[1]))
        return compute_df(DesignBlock(np.ascontiguousarray(contrasts.T)))

    def make_df_function(self, whitener: np.ndarray) -> Callable[[DesignBlock], np.ndarray | float]:
        """Return the df of rows that `whitener` maps to whitened contrasts."""
        return self.summary.make_function(whitener)

    def to_record(self) -> dict[str, Any] | None:
        if self.summary.identifies_rows:
            with self.model.layout.configure_execution():
                return summaries.build_approximation(self).to_record()
        return self.summary.to_record()

    def load_summary(self, record: Record, coefficient_df: np.ndarray) -> None:
        self.summary = summaries.load_summary(record, self.model, coefficient_df)


def find_low_df_reason(
    reference: CovarianceEstimate, method: str, units: str, suggestion: str, min_df: float = 10.0
) -> str | None:
    """Judge a method that ignores Satterthwaite's df by the df of a `reference` estimate."""
    model = reference.model
    df = reference.df[model.design_indices]
    if not (mask := df < min_df).any():
        return None
    return (
        f"few {units} determine {format_coefficient_names(model, mask)} ({df[mask].min():.1f} "
        f"Satterthwaite df), so {method} undercovers; use {suggestion}"
    )


def sum_outer_products(
    model: LeastSquaresOperator,
    compute_weights: Callable[[Block], np.ndarray],
    columns: Mapping[str, Role] = {},
) -> np.ndarray:
    """Return Σ weight · u u' over the whitened rows u, at the cost of their nonzero entries."""
    whitener = model.solution.whitener
    accumulator = partial(GramAccumulator, len(whitener))
    total = model.scan_blocks(
        partial(MappedAccumulator, partial(_replace_weights, compute_weights), accumulator), columns
    )
    return whitener.T @ total @ whitener


def _replace_weights(compute_weights: Callable[[Block], np.ndarray], block: Block) -> Block:
    return replace(block, weights=compute_weights(block), counts=None)
