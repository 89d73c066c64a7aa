"""Mean squared error, split into squared bias and variance: exactly, or by simulation."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from hatmatrix.engine.accumulators import ListAccumulator
from hatmatrix.engine.design_block import DesignBlock, iter_batch_indices
from hatmatrix.errors import LimitError, OptionError, validate_integer, validate_keywords
from hatmatrix.model.operator import BlockFunction, Operator
from hatmatrix.model.smoother import Smoother
from hatmatrix.smoothers.registry import as_smoother
from hatmatrix.theory.experiment import Experiment
from hatmatrix.theory.risk_result import BiasVariance, MseDecomposition, Risk
from hatmatrix.theory.validation import as_float_array

DEFAULT_DRAWS = 200
MAX_WEIGHTS = 10**10
MAX_PREDICTIONS = 5 * 10**7

type Estimates = tuple[np.ndarray, np.ndarray | None]
"""Predictions, and coefficients if there are any."""


@validate_keywords
def bias_variance(
    formula: str,
    data: Any,
    smoother: Any,
    truth: Any,
    sigma: Any = 1.0,
    *,
    new: Any = None,
    draws: int | None = None,
    seed: int = 0,
) -> BiasVariance:
    """Decompose estimators' MSE for a known mean, with fixed regressors and independent errors.

    Parameters
    ----------
    formula, data
        As for `ols`, except that the data need no response.
    smoother
        A smoother; a function of the design matrix and the response that returns coefficients, or
        something that predicts from a design matrix; or a list or mapping of those.
    truth
        The mean response: a function of the columns, a column's name, a value for each row, or a
        mapping of coefficients.
    sigma
        The error standard deviation: a number, a function, a column's name or an array.
    new : optional
        Where to evaluate predictions. By default, at the rows of `data`.
    draws : int, optional
        Simulate this many Gaussian samples, even where the answer could be exact. By default 200
        are drawn, and only for an estimator that is tuned or not linear.
    """
    draws, seed = (
        None if draws is None else validate_integer("draws", draws, 3),
        validate_integer("seed", seed, 0),
    )
    is_sequence = isinstance(smoother, Mapping | list | tuple)
    supplied = list(smoother.values()) if isinstance(smoother, Mapping) else smoother
    estimators = [
        item if callable(item) and not isinstance(item, type) else as_smoother(item)
        for item in (supplied if is_sequence else [smoother])
    ]
    if not estimators:
        raise OptionError("the list of smoothers is empty. Pass one or more.")
    labels = list(
        map(str, smoother) if isinstance(smoother, Mapping) else map(_format_label, estimators)
    )
    experiment = Experiment(formula, data, truth, sigma, new)
    risks = []
    for item in estimators:
        exact = (
            _compute_exact_risk(experiment, item, seed)
            if draws is None and _is_fixed(item)
            else None
        )
        risks.append(exact or _simulate_risk(experiment, item, draws or DEFAULT_DRAWS, seed))
    targets = experiment.new.mean + experiment.new.offset
    return BiasVariance(
        tuple(labels),
        risks,
        {"row": experiment.new.rows, "truth": targets},
        {"term": experiment.names, "truth": experiment.coefficients},
        _find_tuning_path(estimators),
        is_sequence,
        experiment.pandas,
    )


def _get_settings(estimator: Any) -> dict[str, Any]:
    return estimator.as_dict() if isinstance(estimator, Smoother) else {}


def _format_label(estimator: Any) -> str:
    if not isinstance(estimator, Smoother):
        return getattr(estimator, "__name__", type(estimator).__name__)
    nondefault = (
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in _get_settings(estimator).items()
        if value != getattr(type(estimator), name, None)
    )
    return f"{type(estimator).__name__}({', '.join(nondefault)})"


def _find_tuning_path(estimators: list[Any]) -> tuple[str, np.ndarray] | None:
    """Return the one numeric setting in which smoothers of one kind differ, and its values."""
    if len({type(item) for item in estimators}) > 1:
        return None
    settings = [_get_settings(item) for item in estimators]
    varying = [name for name in settings[0] if any(s[name] != settings[0][name] for s in settings)]
    if len(varying) != 1:
        return None
    values = np.array([s[varying[0]] for s in settings], object)
    return (varying[0], values.astype(float)) if all(map(np.isscalar, values)) else None


def _is_fixed(estimator: Any) -> bool:
    # An open factor_alpha may be unused. If it is tuned, the exact weights fail their own test.
    settings = _get_settings(estimator).items()
    tuned = any(value is None for name, value in settings if name != "factor_alpha")
    return isinstance(estimator, Smoother) and not (tuned or estimator.complexity_rank)


def _compute_exact_risk(experiment: Experiment, smoother: Smoother, seed: int) -> Risk | None:
    """With weights W, the mean is W μ and the variance W² σ². None if W proves to depend on y."""
    training, new = experiment.training, experiment.new
    if len(training.rows) * len(new.rows) > MAX_WEIGHTS:
        raise LimitError(
            f"{len(new.rows):,} predictions from {len(training.rows):,} rows take more than "
            f"{MAX_WEIGHTS:,} weights. Pass a sample of the rows as new."
        )
    generator = np.random.default_rng(seed)
    operator = smoother.fit(experiment.make_model_frame(experiment.draw_response(generator)))
    second_response = experiment.draw_response(generator)
    matrix = experiment.encode_new_rows(operator)
    means, variances, replayed = np.empty((3, matrix.size))
    for batch in iter_batch_indices(matrix.size, len(second_response), 1 << 22):
        weights = _collect_weights(operator, operator.make_weight_function(matrix.take(batch)))
        means[batch], replayed[batch] = weights @ training.mean, weights @ second_response
        variances[batch] = weights**2 @ experiment.sd**2
    refitted, _ = _refit_smoother(experiment, smoother, second_response)
    if (
        np.abs(refitted - replayed).max()
        > 1e-7 * np.ptp(second_response) + 1e-10 * np.abs(second_response).max()
    ):
        return None
    coefficients = None
    if (
        experiment.coefficients is not None
        and (coefficient_weights := _compute_coefficient_weights(operator)) is not None
    ):
        bias = coefficient_weights @ training.mean - experiment.coefficients
        coefficients = MseDecomposition.from_moments(
            bias, coefficient_weights**2 @ experiment.sd**2
        )
    return Risk(0, MseDecomposition.from_moments(means - new.mean, variances), coefficients)


def _simulate_risk(experiment: Experiment, estimator: Any, draws: int, seed: int) -> Risk:
    if draws * max(len(experiment.new.rows), len(experiment.names)) > MAX_PREDICTIONS:
        raise LimitError(
            f"{draws:,} draws at {len(experiment.new.rows):,} rows make more than "
            f"{MAX_PREDICTIONS:,} estimates. Lower draws, or pass a sample of the rows as new."
        )
    # Common random numbers reduce the variance of differences between estimators.
    generator = np.random.default_rng(seed)
    estimate = _refit_smoother if isinstance(estimator, Smoother) else _call_estimator
    estimates = [
        estimate(experiment, estimator, experiment.draw_response(generator)) for _ in range(draws)
    ]
    predictions, slopes = zip(*estimates, strict=True)
    coefficients = None
    if experiment.coefficients is not None and all(item is not None for item in slopes):
        coefficients = MseDecomposition.from_draws(np.array(slopes) - experiment.coefficients)
    return Risk(
        draws,
        MseDecomposition.from_draws(np.array(predictions) - experiment.new.mean),
        coefficients,
    )


def _refit_smoother(experiment: Experiment, smoother: Smoother, response: np.ndarray) -> Estimates:
    operator = smoother.fit(experiment.make_model_frame(response))
    weights = _compute_coefficient_weights(operator)
    predictions = operator.predict(experiment.encode_new_rows(operator))
    return predictions, None if weights is None else weights @ response


def _call_estimator(experiment: Experiment, estimator: Callable, response: np.ndarray) -> Estimates:
    design = experiment.new.design
    fitted = estimator(experiment.training.design.copy(), response)
    predict = getattr(fitted, "predict", fitted)
    if callable(predict):
        return _validate_result(predict(design.copy()), "predictions", len(design)), None
    coefficients = _validate_result(fitted, "coefficients", design.shape[1])
    return design @ coefficients, coefficients


def _validate_result(supplied: Any, description: str, size: int) -> np.ndarray:
    values = as_float_array(supplied, "the estimator's result").ravel()
    if len(values) != size:
        raise OptionError(
            f"the estimator returned {len(values):,} {description}. It must give {size:,}."
        )
    return values


def _compute_coefficient_weights(operator: Operator) -> np.ndarray | None:
    """Return the weights of the responses in each coefficient: shape (p, n), NaN if aliased."""
    if operator.get_coefficients() is None:
        return None
    basis: Any = operator.view
    # The prediction at the j-th unit row is the j-th coefficient of the working columns.
    raw = basis.to_raw(
        _collect_weights(operator, operator.make_weight_function(DesignBlock(np.eye(basis.width))))
    )
    raw[np.setdiff1d(np.arange(len(raw)), basis.columns)] = np.nan
    return raw[operator.layout.order.argsort()]


def _collect_weights(operator: Operator, weight_function: BlockFunction) -> np.ndarray:
    return np.concatenate(operator.scan_blocks(partial(ListAccumulator, weight_function)), axis=1)
