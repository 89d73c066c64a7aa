"""Out-of-sample coverage of prediction intervals, by subgroup."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.data.columns import to_categorical
from hatmatrix.data.in_memory import InMemorySource
from hatmatrix.data.time_values import to_time_values
from hatmatrix.diagnostics.check.formula_edits import format_formula, get_term_texts
from hatmatrix.diagnostics.cross_validation import sample_rows
from hatmatrix.diagnostics.subgroups import is_undercovered, iter_subgroups
from hatmatrix.errors import DataError, HatmatrixWarning
from hatmatrix.formula.expressions import Evaluator
from hatmatrix.formula.inputs import take_rows
from hatmatrix.formula.predictors import InputVariable, evaluate_predictors
from hatmatrix.model.folds import assign_cluster_folds, assign_time_folds, make_splits
from hatmatrix.prediction.original_units import ResponseInverse
from hatmatrix.results.fit import Fit
from hatmatrix.results.linear import LinearFit

LEVEL = 0.9
_FOLD_COUNT = 5
_MIN_ROWS, _MAX_PREDICTORS = 40, 6


class Subgroup(NamedTuple):
    """`undercovers` is true if `covered` is significantly and materially below `LEVEL`."""

    by: str
    name: str
    rows: int
    covered: float
    width: float
    undercovers: bool


class Coverage(NamedTuple):
    """`held_out` describes a fold, which with `is_forward` is forecast from the earlier ones.

    The first subgroup is all rows.
    """

    held_out: str
    subgroups: list[Subgroup]
    unscored: int
    is_forward: bool = False


def measure_coverage(
    fit: Fit, predictors: list[str], inverse: ResponseInverse | None = None
) -> Coverage:
    """Refit without each fifth of a sample of the rows. `predictors` define the subgroups.

    With `inverse`, predictions and widths are in the units of the response's column.
    """
    design, statistics = fit.operator.design, fit.statistics
    if fit.spec.noise is not None and fit.spec.time_column is None:
        raise DataError("rows with a given covariance matrix do not split into independent parts.")
    max_rows = 10_000 if isinstance(fit, LinearFit) else 4_000
    sample = sample_rows(fit.operator.training.rows, max_rows / statistics.rows)
    if sample.size < _MIN_ROWS:
        raise DataError(f"it takes {_MIN_ROWS} rows to measure.")
    held_out, units, folds = _assign_folds(fit, sample)
    is_forward = fit.forward_statistics is not None
    # A forecast must iterate the lags of the response, unless sampling has broken the series.
    forecaster = fit.predictor.forecaster if sample.size == statistics.rows else None
    hidden = forecaster.recursion.lags if forecaster and is_forward else {}
    visible = {name: values for name, values in sample.values.items() if name not in hidden}
    centre, lower, upper = bounds = np.full((3, sample.size), np.nan)
    observed = np.full(sample.size, np.nan)
    with warnings.catch_warnings():
        # Rows that a fold cannot predict are counted instead.
        warnings.simplefilter("ignore", HatmatrixWarning)
        for train, test in make_splits(folds, forward=is_forward):
            refitted, test_rows = _refit_fold(fit, sample.take(train)), sample.take(test)
            new = InMemorySource.from_values(take_rows(visible, test), sample.columns)
            frame = refitted.predict(new, interval="prediction", level=LEVEL)
            bounds[:, test] = frame["prediction", "lower", "upper"].to_numpy().T
            # A response such as scale(y) is in the units of this fold.
            evaluator = Evaluator(test_rows.values, refitted.operator.design.states)
            observed[test] = evaluator.evaluate_numeric(design.formula.response)
    scored, is_covered = np.isfinite(upper - lower), (lower <= observed) & (observed <= upper)
    if not scored.any():
        raise DataError("no held-out row could be predicted from the others.")
    if inverse is not None:
        with np.errstate(all="ignore"):
            centre, lower, upper = inverse.invert(bounds)
    counts = (
        np.ones(sample.size) if statistics.counts is None else sample.get_numbers(statistics.counts)
    )

    inputs = {item[0].label: item for item in evaluate_predictors(design, sample.values).items()}
    groupings = [(InputVariable("prediction"), centre)]
    groupings += [inputs[label] for label in predictors[:_MAX_PREDICTORS]]
    members = [("", "all rows", np.flatnonzero(scored))] + [
        (predictor.label, name, rows)
        for predictor, values in groupings
        for name, rows in iter_subgroups(predictor, values, scored)
    ]
    subgroups = []
    for by, name, rows in members:
        row_counts = counts[rows]
        covered = float(np.average(is_covered[rows], weights=row_counts))
        # Kish's effective sample size, since coverage is correlated within a cluster.
        unit_sizes = np.bincount(units[rows], row_counts)
        trials = unit_sizes.sum() ** 2 / (unit_sizes @ unit_sizes)
        undercovers = is_undercovered(covered, LEVEL, float(trials), len(members))
        width = float(np.median(np.abs(upper[rows] - lower[rows])))
        subgroups.append(Subgroup(by, name, len(rows), covered, width, undercovers))
    return Coverage(held_out, subgroups, int((~scored)[folds >= 0].sum()), is_forward)


def get_holdout_columns(fit: Fit) -> tuple[str | None, str | None]:
    """Return the cluster column and the time column that folds must respect, if any."""
    if fit.forward_statistics is not None:
        return None, fit.time_column
    estimator = fit.covariance_estimator
    cluster = next(iter(estimator.cluster_columns if estimator else ()), fit.spec.panel)
    # With cluster fixed effects, a held-out cluster cannot be predicted.
    return None if cluster in fit.operator.design.inputs else cluster, fit.time_column


def _assign_folds(fit: Fit, sample: InMemorySource) -> tuple[str, np.ndarray, np.ndarray]:
    """Return a description of a fold, and each row's independent unit and fold index."""
    cluster, time = get_holdout_columns(fit)
    if time is not None:
        ranks = np.unique(to_time_values(sample.values[time], time), return_inverse=True)[1]
        if fit.forward_statistics is not None:
            folds = assign_time_folds(ranks, _FOLD_COUNT, -(-(int(ranks.max()) + 1) // 3))
            return f"the later two thirds of {time}", ranks, folds
        return "a fifth of the period", ranks, assign_time_folds(ranks, _FOLD_COUNT)
    description, units = "a fifth of the rows", np.arange(sample.size)
    if cluster is not None:
        description = f"a fifth of the groups of {cluster}"
        units = np.unique(to_categorical(sample.values[cluster]).codes, return_inverse=True)[1]
    return description, units, assign_cluster_folds(units, _FOLD_COUNT, seed=0)


def _refit_fold(fit: Fit, rows: InMemorySource) -> Fit:
    formula = fit.operator.design.formula
    changes: dict[str, Any] = {"formula": format_formula(formula, get_term_texts(formula))}
    if (estimator := fit.covariance_estimator) is not None and fit.spec.noise is None:
        # Only clustering changes prediction intervals, so skip any costlier estimator.
        independent = "classical" if fit.spec.sampling_weights is None else "HC1"
        changes["cov"] = estimator.dependence if estimator.cluster_columns else independent
    return fit.refit(rows, time=fit.time_column, **changes)
