"""The record of a call, from which every entry point fits and every fit refits."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """What to fit, apart from the data. `Fit.spec` returns it, and `Fit.refit` changes it.

    Attributes
    ----------
    formula : str
    smoother : Smoother or None
        As requested, before tuning. None means least squares.
    weights, counts : str or None
        The names of those columns.
    cov : str, Cluster, HAC, Bootstrap or None
        The covariance estimator of a least-squares fit. None selects the default.
    noise : AR1, array or None
        The error covariance of generalized least squares.
    time, panel : str or None
        The time index, and the unit that it runs within.
    missing : {"drop", "impute"}
    sampling_weights : str or None
        The name of a column of inverse inclusion probabilities.
    by : str, sequence of str or None
        The columns whose groups are fitted separately.
    """

    formula: str
    smoother: Any = None
    weights: str | None = None
    counts: str | None = None
    cov: Any = None
    noise: Any = None
    time: str | None = None
    panel: str | None = None
    missing: str = "drop"
    sampling_weights: str | None = None
    by: Any = None

    @property
    def weight_column(self) -> str | None:
        """The column by which squared residuals are weighted, of either kind."""
        return self.weights if self.sampling_weights is None else self.sampling_weights

    @property
    def time_column(self) -> str | None:
        """`time`, or else the time of an `AR1` or a `HAC`."""
        return self.time or getattr(self.noise, "time", None) or getattr(self.cov, "time", None)
