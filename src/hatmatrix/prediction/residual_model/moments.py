"""Conditional expectations: a fitted mean and SD, and one standardized distribution.

The quantile model cannot give these, because it is robust to outliers that a mean must include.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from hatmatrix.prediction.residual_model.additive import AdditiveModel
from hatmatrix.prediction.residual_model.backfitting import (
    AdditiveFit,
    FoldData,
    TrainingResiduals,
    combine_fits,
    fit_location_scale,
)
from hatmatrix.prediction.residual_model.subgroups import SubgroupSample, add_corrections

# Probability bins, narrowest in the tails.
_EDGES = np.array([0, *map(NormalDist().cdf, np.linspace(-3.75, 3.75, 31)), 1])
QUADRATURE_WEIGHTS = np.diff(_EDGES)


class MomentModel(NamedTuple):
    """`model` gives the mean, the log SD, and the sampling variance of the log SD.

    `nodes` are the mean standardized residual in each bin, and `limits` the residual range.
    """

    model: AdditiveModel
    nodes: np.ndarray
    limits: np.ndarray

    @classmethod
    def fit(cls, data: TrainingResiduals, stratified: SubgroupSample | None) -> MomentModel:
        sample = FoldData(data, slice(None))
        mean, log_scale = fit_location_scale(sample, cap=np.inf, floor=0.12)
        deviations = sample.compute_deviations(mean.values)
        standardized = deviations * np.exp(-log_scale.values)
        # Where the distribution changes shape, its SD is not proportional to the robust scale.
        excess = AdditiveFit(sample, np.log(max(np.mean(standardized**2), 1e-12)) / 2, max_step=0.5)
        excess.fit(lambda values: (standardized**2 * np.exp(-2 * values) - 1, 2.0))
        standardized *= np.exp(-excess.values)
        excess.constant += np.log(max(np.mean(standardized**2), 1e-24)) / 2
        cumulative = np.r_[0, np.sort(standardized).cumsum()] / len(standardized)
        integrals = np.interp(_EDGES, np.linspace(0, 1, len(cumulative)), cumulative)
        nodes = np.diff(integrals) / QUADRATURE_WEIGHTS
        variances = [log_scale.compute_variance(), excess.compute_variance()]
        model = combine_fits(data.terms, [(1, [[mean], [log_scale, excess], variances])])
        errors = mean.values + deviations
        if stratified is not None:
            model = add_corrections(model, stratified, for_moments=True)
            if model.corrections:
                errors = np.r_[errors, stratified.residuals * stratified.inflation]
        return cls(model, nodes, np.array([errors.min(), errors.max()]))

    def compute_nodes(self, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """Return quadrature nodes with this mean and SD, shape (32, m)."""
        # A standardized outlier from a low-variance region would dominate E[exp(e)] where the
        # variance is high. Clip the nodes to the residual range, then restore their moments.
        low, high = (self.limits[:, None] - mean) / sd
        nodes = np.maximum(self.nodes[:, None], np.minimum(low, -1))
        np.minimum(nodes, np.maximum(high, 1), out=nodes)
        nodes -= QUADRATURE_WEIGHTS @ nodes
        nodes *= sd / np.sqrt(np.maximum(QUADRATURE_WEIGHTS @ nodes**2, 1e-4))
        nodes += mean
        return nodes
