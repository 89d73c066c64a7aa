"""The conjugate Gaussian linear model: least squares on the data and the prior's observations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from hatmatrix.display.summary import Summary, format_number, truncate_middle
from hatmatrix.engine.accumulators import AccumulatorFactory, MappedAccumulator, ReduceAccumulator
from hatmatrix.engine.block import Block, ColumnTransform
from hatmatrix.engine.design_block import DesignBlock
from hatmatrix.engine.transform import IDENTITY, BlockTransform
from hatmatrix.errors import DataError, format_count, quote_list, validate_keywords, validate_level
from hatmatrix.formula.design_builder import build_model_frame
from hatmatrix.formula.model_frame import ModelFrame
from hatmatrix.formula.names import CoefficientMapping
from hatmatrix.linear.least_squares import LeastSquaresOperator, fit_least_squares, to_dense_frame
from hatmatrix.linear.solver import Solution
from hatmatrix.prediction.intervals import compute_t_quantiles
from hatmatrix.prediction.predict import PredictionOptions, predict
from hatmatrix.prediction.predictor import Predictor
from hatmatrix.smoothers.penalized.ridge import Ridge
from hatmatrix.theory.prior import Prior, to_prior
from hatmatrix.theory.result import Columns, Result, format_table


@dataclass(frozen=True, eq=False, repr=False)
class Posterior(Result):
    """The coefficients are multivariate t about `map`: Gaussian if σ is known.

    Attributes
    ----------
    n, dropped : int
        The rows used, and the rows dropped for a missing value.
    sigma, df : float
        σ² is scaled inverse χ² with this scale and these degrees of freedom (infinite if known).
    """

    n: int
    dropped: int
    sigma: float
    df: float
    _flat_terms: list[str]
    _operator: LeastSquaresOperator
    _predictor: Predictor
    _pandas: bool = False

    @property
    def map(self) -> Mapping[str, float]:
        """The posterior mode and mean, by name. NaN if neither data nor prior determine it."""
        return CoefficientMapping(self._operator.design.names, self._location)

    mean = coef = map

    @property
    def cov(self) -> np.ndarray:
        """The posterior covariance of the coefficients. It is infinite unless `df` is above 2."""
        operator = self._operator
        factor = np.full((len(operator.design.names), operator.solution.rank), np.nan)
        factor[operator.design_indices] = (
            operator.solution.correlation_factor * operator.solution.unscaled_se[:, None]
        )
        with np.errstate(invalid="ignore"):
            return factor @ factor.T * (self.sigma * self._t_sd) ** 2

    def to_frame(self, level: float = 0.95) -> Any:
        """Return `term, map, sd, lower, upper`, with credible intervals at this level."""
        validate_level(level)
        return self._make_frame(self._get_columns(level))

    @validate_keywords
    def predict(self, new: Any, *, interval: str | None = None, level: float = 0.95) -> Any:
        """As `Fit.predict`: the "mean" interval is credible, the "prediction" one predictive."""
        method = interval and "classical"
        return predict(
            self._predictor, new, PredictionOptions.parse(interval, level, method, None, False)
        )

    def summary(self) -> Summary:
        design = self._operator.design
        formula = truncate_middle(" ".join(design.formula.text.split()), 200)
        dropped = f"; {self.dropped:,} dropped for missing values" if self.dropped else ""
        known = "known" if math.isinf(self.df) else f"estimated (df = {self.df:.10g})"
        aliased = [name for name, value in self.map.items() if math.isnan(value)]
        notes = [f"neither the data nor the prior determine {quote_list(aliased)}."] * bool(aliased)
        return Summary(
            [f"Bayesian linear model: {formula}", f"{format_count(self.n, 'row')} used{dropped}."],
            format_table(self._get_columns()),
            [
                "95% credible intervals, assuming a correct model and i.i.d. Gaussian errors.",
                *(
                    [f"The prior is flat for {quote_list(self._flat_terms, 4)}."]
                    if self._flat_terms
                    else []
                ),
                f"Error SD: {format_number(self.sigma)}, {known}.",
            ],
            [*self._operator.training.rows.notes, *notes],
        )

    @property
    def _location(self) -> np.ndarray:
        return self._operator.to_design_order(self._operator.solution.coefficients)

    @property
    def _t_sd(self) -> float:
        """The standard deviation of Student's t."""
        return (1 - 2 / self.df) ** -0.5 if self.df > 2 else math.inf

    def _get_columns(self, level: float = 0.95) -> Columns:
        operator, location = self._operator, self._location
        scale = self.sigma * operator.to_design_order(operator.solution.unscaled_se)
        (half_width,) = compute_t_quantiles(scale, self.df, [(1 + level) / 2])
        with np.errstate(invalid="ignore"):
            moments = {"map": location, "sd": scale * self._t_sd}
        bounds = {"lower": location - half_width, "upper": location + half_width}
        return {"term": list(operator.design.names), **moments, **bounds}


@validate_keywords
def bayes(
    formula: str, data: Any, prior: Prior | Ridge | str | None = None, *, weights: str | None = None
) -> Posterior:
    """Update a Gaussian prior on the coefficients, assuming independent Gaussian errors.

    Parameters
    ----------
    formula, data, weights
        As for `ols`.
    prior
        A `Prior`; a `Ridge`, for the prior whose mode is that fit; or "flat", the default, which
        gives least squares with its classical intervals.
    """
    frame = build_model_frame(formula, data, weights)
    with frame.layout.configure_execution():
        prior = to_prior(prior, frame)
        prior_rows = prior.make_pseudo_observations(frame.design)
        if np.count_nonzero(prior_rows[:, :-1]) > len(prior_rows):
            # A sparse slot holds one level, and a row of this prior may involve several.
            frame = to_dense_frame(frame)
        transform = PriorRows(frame, prior_rows) if len(prior_rows) else IDENTITY
        operator = fit_least_squares(frame, transform)
        (rss,) = operator.scan_blocks(
            partial(ReduceAccumulator, partial(_sum_squared_residuals, operator.solution))
        )
    n, df = operator.totals.n - len(prior_rows), operator.residual_df + prior.noise_df
    if not n:
        raise frame.inputs.make_no_rows_error()
    if not df:
        raise DataError(
            "the coefficients with a flat prior fit every row exactly, so the error variance is "
            "not estimable. Give the prior a sigma or a precision, or fit more rows."
        )
    sigma = float(prior.sigma or 0.0)
    if math.isfinite(df):
        sigma = math.sqrt((prior.noise_df * sigma**2 + rss) / df)
    # Predictions are flagged against the observed rows alone.
    operator = operator.with_transform(IDENTITY)
    predictor = Predictor(operator, n, weights, sigma, df)
    uses_pandas = frame.inputs.source.pandas_index is not None
    flat = [name for k, name in enumerate(frame.design.names) if not prior_rows[:, k].any()]
    dropped = frame.dropped_rows.missing
    return Posterior(n, dropped, sigma, df, flat, operator, predictor, uses_pandas)


def _sum_squared_residuals(solution: Solution, block: Block) -> tuple[float]:
    residuals, weights = solution.compute_residuals(block), block.total_weights
    return (residuals @ (residuals if weights is None else residuals * weights),)


class PriorRows(BlockTransform):
    """Appends a prior's pseudo-observations, shape (k, p + 1), to each pass."""

    # Their intercept column is not 1.
    allows_centring = False

    def __init__(self, frame: ModelFrame, rows: np.ndarray) -> None:
        layout, responses = frame.layout, rows[:, -1:].T.copy()
        dense, sparse = np.split(np.ascontiguousarray(rows.T[layout.order]), [layout.dense_width])
        matrix = DesignBlock(dense)
        if layout.sparse:
            edges = np.cumsum([0, *(len(frame.design.groups[k].columns) for k in layout.sparse)])
            levels = [a + (sparse[a:b] != 0).argmax(axis=0) for a, b in pairwise(edges)]
            index = np.array(levels, np.int32)
            matrix = DesignBlock(dense, index, np.take_along_axis(sparse, index, 0), len(sparse))
        self._block = Block(matrix, responses, responses, range(len(rows)))

    def wrap_accumulator(
        self, factory: AccumulatorFactory, view: ColumnTransform | None, extras: Sequence[str]
    ) -> AccumulatorFactory:
        block = self._block if view is None else view.transform_block(self._block)
        return partial(_AppendingAccumulator, block, factory)


class _AppendingAccumulator(MappedAccumulator):
    """Receives `last` once, after all merges."""

    def __init__(self, last: Block, factory: AccumulatorFactory) -> None:
        super().__init__(IDENTITY.transform_block, factory)
        self._last = last

    def finish(self) -> Any:
        with np.errstate(all="ignore"):
            self.update(self._last)
        return super().finish()
