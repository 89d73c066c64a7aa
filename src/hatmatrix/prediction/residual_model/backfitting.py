"""Fit additive functions to any loss, one term at a time, by Fisher scoring."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hatmatrix.prediction.residual_model.additive import AdditiveModel, Effect
from hatmatrix.prediction.residual_model.terms import Term, TermSmoother

# Maps the values of a function to the negative gradient of a loss, and its Fisher information.
type Score = Callable[[np.ndarray], tuple[np.ndarray, float]]
# For each of three functions, the fits that sum to it.
type Summands = Sequence[Sequence[AdditiveFit]]

MIN_ROWS = 30
_MAX_ITERATIONS = 12
_MAX_NEW_TERMS = 12


class TrainingResiduals(NamedTuple):
    """Raw residuals, their factors 1 / sqrt(1 - leverage), and any cluster codes."""

    terms: Sequence[Term]
    residuals: np.ndarray
    inflation: np.ndarray
    clusters: np.ndarray | None


class FoldData:
    """A subset of the training residuals, with a smoother for each term."""

    def __init__(self, data: TrainingResiduals, rows: np.ndarray | slice) -> None:
        self.terms = data.terms
        self.residuals, self.inflation = data.residuals[rows], data.inflation[rows]
        self.smoothers = [TermSmoother(t, t.cells[rows].astype(np.intp)) for t in self.terms]
        # A selection penalty, plus one that ignores negligible effects at large n.
        self.min_gain = np.log(1 + len(self.terms)) + len(self.residuals) / 2_000
        self.clusters = None if data.clusters is None else data.clusters[rows]
        if self.clusters is not None:
            self._cluster_size = self._compute_cluster_covariance(np.ones(len(self.clusters)))
            self._term_covariances = np.array(
                [self._compute_cluster_covariance(s.build_contrast()) for s in self.smoothers]
            )

    def _compute_cluster_covariance(self, values: np.ndarray) -> float:
        """Return the sum of within-cluster cross-products, relative to the sum of squares."""
        assert self.clusters is not None
        sums = np.bincount(self.clusters, values)
        return max(float(sums @ sums) / len(values) / _compute_mean_square(values) - 1, 0.0)

    def compute_design_effects(self, gradient: np.ndarray) -> np.ndarray:
        """Return each term's Moulton factor: the variance inflation due to clustering."""
        if self.clusters is None or self._cluster_size < 1e-6:
            return np.ones(len(self.terms))
        covariance = self._compute_cluster_covariance(gradient - gradient.mean())
        return 1 + self._term_covariances * covariance / self._cluster_size

    def compute_deviations(self, location: np.ndarray) -> np.ndarray:
        # Leverage shrinks the error term in a residual, but not the lack of fit.
        return (self.residuals - location) * self.inflation


class AdditiveFit:
    """An additive function during backfitting. `effects` are indexed by term, then by cell."""

    def __init__(self, sample: FoldData, constant: float, max_step: float = np.inf) -> None:
        self.sample, self.constant, self.max_step = sample, constant, max_step
        self.effects: dict[int, np.ndarray] = {}
        self.values = np.full(len(sample.residuals), constant)
        self._min_priors: dict[int, float] = {}
        self._variances: dict[int, np.ndarray] = {}

    def compute_variance(self) -> AdditiveFit:
        """Return the posterior variance of the effects, as an additive function."""
        result = AdditiveFit(self.sample, 0.0)
        for j, variances in self._variances.items():
            basis = self.sample.smoothers[j].basis
            result.effects[j] = variances if basis is None else basis**2 @ variances
        return result

    def include_factors(self, variance: float) -> None:
        """Include every factor unconditionally, with this total minimum prior variance."""
        factors = [j for j, term in enumerate(self.sample.terms) if term.knots is None]
        for j in factors:
            self.effects[j] = np.zeros(self.sample.terms[j].size)
            self._min_priors[j] = variance / len(factors)

    def update(self, score: Score, scale: np.ndarray | None = None) -> bool:
        """Take one scoring step for each selected term, and return whether to iterate again.

        `scale` is the local scale, for a function in the units of the residuals.
        """
        sample, n, previous = self.sample, len(self.values), self.values.copy()
        precision = 1.0 if scale is None else 1 / scale
        weights = None if scale is None else np.square(precision)
        gradient, information = score(self.values)
        design_effects = sample.compute_design_effects(gradient)
        for j in [*self._select_new_terms(gradient, design_effects), *self.effects]:
            smoother, old = sample.smoothers[j], self.effects.get(j, 0.0)
            if weights is not None:
                smoother = TermSmoother(sample.terms[j], smoother.cells, weights)
            sums = (
                smoother.sum_by_cell(gradient * precision) / information
                + smoother.cell_weights * old
            )
            variance = design_effects[j] * _compute_mean_square(gradient) / information**2
            gain, new, shrinkage = smoother.smooth(sums, variance, self._min_priors.get(j, 0.0))
            if gain > sample.min_gain or j in self.effects:
                step = new - old
                step /= max(1.0, np.abs(step).max() / self.max_step)
                self.effects[j], self._variances[j] = old + step, variance * shrinkage
                self.values += step.take(smoother.cells)
                gradient, information = score(self.values)
        shift = (
            (gradient * precision).sum() / information / (n if weights is None else weights.sum())
        )
        shift = min(max(shift, -self.max_step), self.max_step)
        self.constant += shift
        self.values += shift
        # Converged if the change is within the standard error of the constant.
        change = _compute_mean_square((self.values - previous) * precision)
        return change > max(0.03**2, _compute_mean_square(gradient) / information**2 / n)

    def fit(self, score: Score) -> AdditiveFit:
        for _ in range(_MAX_ITERATIONS // 2):
            if not self.update(score):
                break
        return self

    def _select_new_terms(self, gradient: np.ndarray, design_effects: np.ndarray) -> list[int]:
        """Return the unselected terms whose gain exceeds `min_gain`, in decreasing order."""
        variances = design_effects * _compute_mean_square(gradient)
        # Rounded, so that floating-point error does not choose between duplicate features.
        gains = {
            j: round(smoother.smooth(smoother.sum_by_cell(gradient), variances[j])[0], 4)
            for j, smoother in enumerate(self.sample.smoothers)
            if j not in self.effects
        }
        best = sorted(gains, key=lambda j: -gains[j])[:_MAX_NEW_TERMS]
        return [j for j in best if gains[j] > self.sample.min_gain]


def fit_location_scale(
    sample: FoldData, cap: float, floor: float
) -> tuple[AdditiveFit, AdditiveFit]:
    """Return the Huber location with threshold `cap`, and the log of a scale of at least `floor`.

    The scale s solves E log(1 + (d / s)^2) = 0.53. That is the SD for Gaussian errors, and is
    robust to heavy tails.
    """
    location, log_scale = AdditiveFit(sample, 0.0), AdditiveFit(sample, 0.0, max_step=2.0)
    # A level can be heteroskedastic enough to lose coverage, yet too small to be selected.
    log_scale.include_factors(0.01 + 5 / len(sample.residuals))

    def compute_location_score(values: np.ndarray) -> tuple[np.ndarray, float]:
        standardized = (sample.residuals - values) / scale
        gradient = standardized.clip(-cap, cap)
        return gradient, max(np.count_nonzero(gradient == standardized) / len(gradient), 0.7)

    def compute_scale_score(values: np.ndarray) -> tuple[np.ndarray, float]:
        return np.log(1 + squares * np.exp(-2 * values)) - 0.53, 0.69

    for _ in range(_MAX_ITERATIONS):
        # With the local scale only, the lowest-variance rows would dominate the location.
        scale = np.exp(log_scale.values) + np.exp(log_scale.values.mean())
        scale /= 2
        change = location.update(compute_location_score, scale)
        squares = sample.compute_deviations(location.values) ** 2 + floor**2
        if not (log_scale.update(compute_scale_score) or change):
            break
    return location, log_scale


def _compute_mean_square(values: np.ndarray) -> float:
    return max(float(values @ values) / len(values), 1e-12)


def combine_fits(terms: Sequence[Term], fits: Iterable[tuple[float, Summands]]) -> AdditiveModel:
    """Return a weighted sum of fits."""
    constants = np.zeros(3)
    effects: dict[int, np.ndarray] = {}
    for weight, summands in fits:
        for row, components in enumerate(summands):
            for component in components:
                constants[row] += weight * component.constant
                for j, by_cell in component.effects.items():
                    effect = terms[j].select_knot_values(by_cell)
                    effects.setdefault(j, np.zeros((3, len(effect))))[row] += weight * effect
    combined = [Effect(terms[j].feature, terms[j].knots, effects[j]) for j in sorted(effects)]
    return AdditiveModel(constants, combined)
