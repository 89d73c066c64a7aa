"""The entry points. Each builds a `ModelSpec` and calls `fit_model`."""

import os
from collections.abc import Sequence
from typing import Any

from hatmatrix.errors import OptionError, validate_keywords
from hatmatrix.inference.covariance.estimator import CovarianceEstimator
from hatmatrix.model.spec import ModelSpec
from hatmatrix.results.fit import Fit
from hatmatrix.results.fitting import fit_model
from hatmatrix.results.linear import LinearFit
lazy from hatmatrix.model.smoother import Smoother
lazy from hatmatrix.results import loading
lazy from hatmatrix.results.generalized import GeneralizedFit
lazy from hatmatrix.results.rolling import RollingFit
lazy from hatmatrix.serialization import model_file
lazy from hatmatrix.smoothers.registry import as_smoother


@validate_keywords
def ols(
    formula: str,
    data: Any,
    *,
    weights: str | None = None,
    counts: str | None = None,
    sampling_weights: str | None = None,
    time: str | None = None,
    panel: str | None = None,
    by: str | Sequence[str] | None = None,
    missing: str = "drop",
    cov: str | CovarianceEstimator | None = None,
    client: Any = None,
) -> LinearFit | Any:
    """Fit a formula by least squares.

    Parameters
    ----------
    formula : str
        Such as ``"log(wage) ~ education + region"``.
    data
        A path or a `File`, a list of them, or a directory; a pandas, Polars, Arrow or Dask frame;
        or a mapping of arrays. Large files are streamed. Rows with a missing value in any column
        used are dropped and counted.
    weights : str, optional
        A column of relative precisions. Rows of zero weight are left out.
    counts : str, optional
        A column of integers: how many times each row occurs.
    sampling_weights : str, optional
        A column of inverse inclusion probabilities, which say nothing about error variances.
    time, panel : str, optional
        The time index, of numbers or dates, and the unit that it runs within.
    by : str or list of str, optional
        Fit each group separately. The result is then a `FitCollection`, as it is for several
        responses, such as ``"cbind(a, b) ~ x"``.
    missing : {"drop", "impute"}
        "impute" keeps a row that lacks a regressor: a number gets the mean and an indicator, and
        a factor gets a level of its own.
    cov : optional
        The covariance estimator: "HC3", "HC2", "HC1", "HC0", "classical", or a `Cluster`, `HAC`
        or `Bootstrap`. The default is ``Cluster(panel)`` with 10 or more units, else
        ``HAC(time)`` with `time`, else "HC3".
    client : dask.distributed.Client, optional
        Its workers read the files or the Dask frame.
    """
    spec = ModelSpec(
        formula,
        weights=weights,
        counts=counts,
        sampling_weights=sampling_weights,
        time=time,
        panel=panel,
        by=by,
        missing=missing,
        cov=cov,
    )
    return fit_model(spec, data, client)


@validate_keywords
def smooth(
    formula: str,
    data: Any,
    smoother: Smoother | str,
    *,
    weights: str | None = None,
    counts: str | None = None,
    sampling_weights: str | None = None,
    time: str | None = None,
    panel: str | None = None,
    by: str | Sequence[str] | None = None,
    missing: str = "drop",
    cov: str | CovarianceEstimator | None = None,
    client: Any = None,
) -> Fit | Any:
    """Fit a formula with a smoother, tuning the settings that are None.

    Parameters
    ----------
    formula, data, weights, counts, sampling_weights, time, panel, by, missing, client
        As for `ols`.
    smoother
        Such as ``Spline()`` or ``KNN(k=5)``, or a name such as "spline" for its defaults.
    cov : optional
        As for `ols`, with the `Linear` smoother only.
    """
    spec = ModelSpec(
        formula,
        as_smoother(smoother),
        weights=weights,
        counts=counts,
        sampling_weights=sampling_weights,
        time=time,
        panel=panel,
        by=by,
        missing=missing,
        cov=cov,
    )
    return fit_model(spec, data, client)


@validate_keywords
def gls(
    formula: str,
    data: Any,
    noise: Any,
    *,
    weights: str | None = None,
    time: str | None = None,
    panel: str | None = None,
    by: str | Sequence[str] | None = None,
    missing: str = "drop",
    cov: str | CovarianceEstimator | None = None,
    client: Any = None,
) -> GeneralizedFit | Any:
    """Fit a formula by generalized least squares. By default the standard errors assume `noise`.

    Parameters
    ----------
    formula, data, time, panel, by, missing, client
        As for `ols`.
    noise : array or AR1
        The error covariance up to a factor. An array has a row and a column for every row of
        `data`, including those dropped for a missing value.
    weights : str, optional
        A column of relative precisions: each row's error is divided by the square root of its own.
    cov : optional
        As for `ols`, applied to the whitened rows. The default is "classical".
    """
    if noise is None:
        raise OptionError("noise is None. Pass hm.AR1(time) or a covariance matrix, or use ols().")
    spec = ModelSpec(
        formula,
        weights=weights,
        time=time,
        panel=panel,
        by=by,
        missing=missing,
        cov=cov,
        noise=noise,
    )
    return fit_model(spec, data, client)


@validate_keywords
def fit_rolling(
    formula: str,
    data: Any,
    *,
    window: Any,
    time: str,
    by: str | Sequence[str] | None = None,
    min_rows: int | None = None,
    weights: str | None = None,
    sampling_weights: str | None = None,
    cov: str | CovarianceEstimator | None = None,
) -> RollingFit:
    """Fit a formula by least squares to the window that ends at each period.

    Parameters
    ----------
    formula, data, by, weights, sampling_weights
        As for `ols`. The columns used are held in memory.
    window : int, str, timedelta or None
        A number of periods; a duration such as "90d", "12h" or "6mo"; or None to expand.
    time : str
        A column of numbers or dates. Each of its distinct values in a group is a period.
    min_rows : int, optional
        Fit every window with this many usable rows. By default, a window needs more rows than
        terms, and a window that is a count needs all of its periods.
    cov : optional
        As for `ols`, but the default is "HC3". It is computed by `to_frame` and `plot`.
    """
    spec = ModelSpec(
        formula, weights=weights, sampling_weights=sampling_weights, time=time, by=by, cov=cov
    )
    return RollingFit(spec, data, window, min_rows)


def load(path: str | os.PathLike[str]) -> Fit | Any:
    """Read a fit or a `FitCollection` that `save` wrote. Nothing in a model file runs as code."""
    return model_file.read(path, loading.load_model)
