"""Look up estimators by name. Each is imported on use, so that a default fit starts sooner."""

from hatmatrix.errors import OptionError, quote, validate_choice
from hatmatrix.inference.covariance.classical import Classical
from hatmatrix.inference.covariance.estimate import CovarianceEstimate
from hatmatrix.inference.covariance.estimator import CovarianceEstimator
from hatmatrix.inference.covariance.hc import HC, LEVERAGE_POWERS
from hatmatrix.linear.least_squares import LeastSquaresOperator
from hatmatrix.records import Record
lazy from hatmatrix.inference.absorbed import estimate as absorbed
lazy from hatmatrix.inference.covariance.bootstrap import Bootstrap
lazy from hatmatrix.inference.covariance.cluster import Cluster
lazy from hatmatrix.inference.covariance.hac import HAC

NAMED_ESTIMATORS: dict[str, CovarianceEstimator] = {
    **{name: HC(name) for name in LEVERAGE_POWERS},
    "classical": Classical(),
}
_USAGE_EXAMPLES = {
    **dict.fromkeys(
        ["cluster", "clustered", "cr1", "cr2", "cr3"], "hm.Cluster('firm') (--cluster)"
    ),
    "hac": "hm.HAC('year') (--time)",
    "bootstrap": "hm.Bootstrap() (--bootstrap)",
}


def resolve_estimator(cov: object) -> CovarianceEstimator:
    """Return the estimator that the argument `cov` stands for."""
    if isinstance(cov, CovarianceEstimator):
        return cov
    name = str(getattr(cov, "__name__", cov))
    if example := _USAGE_EXAMPLES.get(name.casefold()):
        raise OptionError(f"cov={quote(name)} requires settings. Pass, for example, {example}.")
    return NAMED_ESTIMATORS[validate_choice("covariance", cov, list(NAMED_ESTIMATORS))]


def load_estimate(record: Record, model: LeastSquaresOperator) -> CovarianceEstimate:
    name = record.get("covariance", str)
    if not record.has("settings"):
        return _load_estimate(resolve_estimator(name), record, model)
    classes: dict[str, type[CovarianceEstimator]] = {
        "Cluster": Cluster,
        "HAC": HAC,
        "Bootstrap": Bootstrap,
    }
    record.check(name in classes, "covariance")
    return _load_estimate(classes[name].from_record(record), record, model)


def _load_estimate(
    estimator: CovarianceEstimator, record: Record, model: LeastSquaresOperator
) -> CovarianceEstimate:
    if model.design.formula.absorbed:
        return absorbed.load_estimate(estimator, record, model)
    return estimator.load_estimate(record, model)
