"""The result of a covariance estimator.

Whitened coordinates are those of the orthonormalized regressors. A covariance loses no digits
there, and a contrast of unit length has the classical variance σ².
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from hatmatrix.engine.design_block import DesignBlock, iter_batch_indices
from hatmatrix.engine.quadratic_form import make_quadratic_form
from hatmatrix.engine.scipy_routines import special
from hatmatrix.errors import OptionError, quote_list
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.records import Record
lazy from hatmatrix.inference.absorbed.mean import MeanErrors
lazy from hatmatrix.inference.covariance.cluster_leverage import ClusterHoldout, compute_holdout
lazy from hatmatrix.inference.covariance.estimator import CovarianceEstimator
lazy from hatmatrix.inference.df.satterthwaite import Satterthwaite

# The smallest fraction of a contrast's classical variance that rounding cannot explain.
INFLUENCE_TOLERANCE = 1e-14

type MeanFunction = Callable[[DesignBlock], tuple[np.ndarray, np.ndarray | float]]
"""Maps working rows to the standard errors and df of the fitted mean."""


class WhitenedCovariance(NamedTuple):
    """A covariance in whitened coordinates.

    Attributes
    ----------
    matrix : ndarray of shape (rank, rank)
    nonestimable_directions : ndarray of shape (k, rank)
        A contrast with a component in one of these has no variance estimate.
    one_way : tuple of ndarray
        With two cluster columns, the covariance by each alone. `matrix` may then be indefinite.
    """

    matrix: np.ndarray
    nonestimable_directions: np.ndarray
    one_way: tuple[np.ndarray, ...] = ()

    def compute_variances(self, contrasts: np.ndarray) -> np.ndarray:
        """Return the variances of unit contrasts, with the larger one-way for a negative one."""
        variances, *one_way = (
            np.vecdot(contrasts @ matrix, contrasts) for matrix in (self.matrix, *self.one_way)
        )
        if one_way:
            variances = np.where(variances < 0, np.maximum(*one_way), variances)
        is_missing = is_nonestimable(contrasts, self.nonestimable_directions)
        return np.where(is_missing, np.nan, np.maximum(variances, 0))


def is_nonestimable(contrasts: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Mask the unit contrasts that have a component in any of `directions`."""
    return ((contrasts @ directions.T) ** 2).sum(axis=1) > INFLUENCE_TOLERANCE


def format_coefficient_names(model: LeastSquaresOperator, mask: np.ndarray) -> str:
    """List the working regressors in `mask`, in design order."""
    return quote_list(
        [model.design.names[index] for index in np.sort(model.design_indices[mask])], 4
    )


@dataclass(eq=False)
class CovarianceEstimate:
    """Standard errors and df in design order, and inference for any contrast.

    The cached properties cost a pass over the rows. An estimator that has them already, or a
    model file, assigns them.

    Attributes
    ----------
    description : str
        Completes "Standard errors: ".
    satterthwaite : Satterthwaite or None
        None if every contrast has the same df.
    """

    model: LeastSquaresOperator
    estimator: CovarianceEstimator
    se: np.ndarray
    df: np.ndarray
    description: str
    notes: Sequence[str]
    satterthwaite: Satterthwaite | None = None

    @classmethod
    def from_covariance(
        cls,
        model: LeastSquaresOperator,
        estimator: CovarianceEstimator,
        covariance: WhitenedCovariance,
        df: np.ndarray | float,
        description: str,
        notes: Sequence[str] = (),
    ) -> Self:
        variances = covariance.compute_variances(model.solution.correlation_factor)
        se = model.to_design_order(np.sqrt(variances) * model.solution.unscaled_se)
        df = model.to_design_order(np.where(np.isnan(variances), np.nan, df))
        estimate = cls(model, estimator, se, df, description, notes)
        estimate.covariance = covariance
        return estimate

    @cached_property
    def covariance(self) -> WhitenedCovariance:
        return self.estimator.estimate(self.model).covariance

    @cached_property
    def cluster_holdout(self) -> ClusterHoldout | None:
        """None without clusters, or if most have their own terms in the model."""
        columns = self.estimator.cluster_columns
        return compute_holdout(self.model, columns[0]) if columns else None

    @property
    def draws(self) -> np.ndarray:
        raise OptionError(
            f"cov={self.estimator.label!r} has no draws: only a bootstrap has. Use "
            "inference(hm.Bootstrap())."
        )

    @property
    def leverage_power(self) -> int:
        """The power of 1 - h that divides each row's squared residual."""
        return self.estimator.leverage_power

    @property
    def is_row_sum(self) -> bool:
        """Whether the variance and df of any contrast are sums over rows, with no pair terms."""
        return False

    @property
    def max_df(self) -> float:
        return float(np.fmax.reduce(self.df))

    def compute_contrast_statistics(self, contrasts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the variance and df of each whitened contrast, shape (k, rank).

        Both are NaN where the variance is not estimable. The contrasts of working rows are
        ``rows.multiply(solution.whitener.T).T``; for coefficients see `whiten_restrictions`.
        """
        lengths = np.linalg.norm(contrasts, axis=1)
        contrasts = contrasts / np.where(lengths > 0, lengths, 1.0)[:, None]
        variances = self.covariance.compute_variances(contrasts)
        df = np.where(np.isnan(variances), np.nan, self.max_df)
        if self.satterthwaite and (valid := np.isfinite(variances) & (lengths > 0)).any():
            df[valid] = self.satterthwaite.compute_contrast_df(contrasts[valid])
        return variances * lengths**2, df

    def make_mean_function(self) -> MeanFunction:
        """Return `compute_contrast_statistics` for working rows, at a cost independent of n."""
        if self.model.design.formula.absorbed:
            return MeanErrors(self)
        return self._make_mean_function()

    def _make_mean_function(self) -> MeanFunction:
        covariance, whitener = self.covariance, self.model.solution.whitener
        matrix = covariance.matrix
        if covariance.one_way:
            axes = np.linalg.eigh(matrix).eigenvectors.T
            matrix = (
                axes.T
                * covariance._replace(nonestimable_directions=axes[:0]).compute_variances(axes)
                @ axes
            )
        compute_df = self.satterthwaite and self.satterthwaite.make_df_function(whitener)
        compute_variances = make_quadratic_form(whitener @ matrix @ whitener.T)
        return self._mask_nonestimable(
            partial(_compute_variance_and_df, compute_variances, compute_df, self.max_df)
        )

    def _mask_nonestimable(self, compute_variance_and_df: MeanFunction) -> MeanFunction:
        directions = self.covariance.nonestimable_directions @ self.model.solution.whitener.T
        return partial(_compute_se_and_df, self.model, directions, compute_variance_and_df)

    def compute_joint_covariance(self, contrasts: np.ndarray) -> np.ndarray:
        """Return the covariance of orthonormal whitened contrasts, for a Wald test."""
        # A one-way substitute suits a single contrast, but distorts the size of a joint test.
        if len(contrasts) == 1:
            return self.covariance.compute_variances(contrasts)[None]
        return contrasts @ self.covariance.matrix @ contrasts.T

    def compute_joint_df(self, hypotheses: Sequence[np.ndarray]) -> list[tuple[float, float]]:
        """Return each Wald test's denominator df and the factor on its F statistic."""
        if self.satterthwaite:
            df = self.satterthwaite.compute_df([contrasts[None] for contrasts in hypotheses])
            return [to_hotelling(df[k][0], len(each)) for k, each in enumerate(hypotheses)]
        limit = np.inf if self.estimator.assumes_homoskedasticity else self.max_df
        return [(self.max_df if len(each) <= limit else 0.0, 1.0) for each in hypotheses]

    def compute_joint_p_value(self, contrasts: np.ndarray, distance: np.ndarray) -> float | None:
        """Return a p-value that replaces the F distribution's, if there is one."""
        return None

    def compute_p_values(self, distances: np.ndarray) -> np.ndarray:
        """Return two-sided p-values for coefficients this far above their null values."""
        t = distances / np.where(self.se > 0, self.se, np.nan)
        return 2 * special.stdtr(self.df, -np.abs(t))

    def compute_interval_offsets(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the bounds of the coefficients' intervals, less the estimates."""
        lower = self.se * special.stdtrit(self.df, (1 - level) / 2)
        return lower, -lower

    def to_record(self) -> dict[str, Any]:
        covariance, holdout = self.covariance, self.cluster_holdout
        return {
            **self.estimator.to_record(),
            "se": self.se,
            "df": self.df,
            "description": self.description,
            "notes": self.notes,
            "matrix": covariance.matrix,
            "blind": covariance.nonestimable_directions,
            "one_way": np.array(covariance.one_way) if covariance.one_way else None,
            "held_out": holdout and holdout.to_record(),
            "mean_df": self.satterthwaite and self.satterthwaite.to_record(),
        }

    @classmethod
    def from_record(
        cls,
        record: Record,
        model: LeastSquaresOperator,
        estimator: CovarianceEstimator,
        satterthwaite: Satterthwaite | None = None,
    ) -> Self:
        rank = model.solution.rank
        se, df = (record.get_floats(key, (len(model.design.names),), False) for key in ("se", "df"))
        description, notes = record.get("description", str), record.get_tuple("notes", str)
        estimate = cls(model, estimator, se, df, description, notes, satterthwaite)
        one_way = (
            record.get_floats("one_way", (2, rank, rank), False) if record.has("one_way") else ()
        )
        estimate.covariance = WhitenedCovariance(
            record.get_floats("matrix", (rank, rank), finite=False),
            record.get_floats("blind", (None, rank)),
            tuple(one_way),
        )
        # With the rows, these are recomputed: the file holds only a summary of each.
        if not record.has("held_out"):
            estimate.cluster_holdout = None
        elif not model.has_rows:
            estimate.cluster_holdout = ClusterHoldout.from_record(record.get_record("held_out"))
        if satterthwaite and not model.has_rows:
            satterthwaite.load_summary(record, df)
        return estimate


def to_hotelling(wishart_df: float, restriction_count: int) -> tuple[float, float]:
    """Return the denominator df and the factor that refer Hotelling's T² / q to F."""
    df = float(wishart_df - restriction_count + 1)
    return df, df / wishart_df


def _compute_variance_and_df(
    compute_variances: Callable[[DesignBlock], np.ndarray],
    compute_df: Any,
    df: float,
    rows: DesignBlock,
) -> tuple[np.ndarray, np.ndarray | float]:
    return compute_variances(rows), compute_df(rows) if compute_df else df


def _compute_se_and_df(
    model: LeastSquaresOperator,
    directions: np.ndarray,
    compute_statistics: MeanFunction,
    rows: DesignBlock,
) -> tuple[np.ndarray, np.ndarray | float]:
    variances, df = compute_statistics(rows)
    se = np.sqrt(np.maximum(variances, 0))
    if len(directions):
        thresholds = 1e-16 * model.compute_unscaled_variance(rows)
        for batch in iter_batch_indices(rows.size, len(directions)):
            components = (rows.take(batch).multiply(directions) ** 2).max(axis=0)
            se[batch[components > thresholds[batch]]] = np.nan
    return se, df
