"""Best linear prediction from moments, and sampling properties of estimators."""

from hatmatrix.theory.best_linear import BestLinearPredictor, best_linear_predictor
from hatmatrix.theory.linear_estimators import GaussMarkov, gauss_markov
from hatmatrix.theory.moments import Moments
from hatmatrix.theory.posterior import Posterior, bayes
from hatmatrix.theory.prior import Prior
from hatmatrix.theory.proportions import BetaPosterior, beta_bernoulli
from hatmatrix.theory.risk import bias_variance
from hatmatrix.theory.risk_result import BiasVariance
from hatmatrix.theory.whitening import matrix_sqrt, whiten
from hatmatrix.theory.wiener_filter import WienerFilter, wiener, wiener_from_series

__all__ = [
    "BestLinearPredictor",
    "BetaPosterior",
    "BiasVariance",
    "GaussMarkov",
    "Moments",
    "Posterior",
    "Prior",
    "WienerFilter",
    "bayes",
    "best_linear_predictor",
    "beta_bernoulli",
    "bias_variance",
    "gauss_markov",
    "matrix_sqrt",
    "whiten",
    "wiener",
    "wiener_from_series",
]
