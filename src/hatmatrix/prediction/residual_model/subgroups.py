"""Corrections for subgroups that the additive model misses: rare levels, tails, interactions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from hatmatrix.prediction.residual_model.additive import AdditiveModel, Features, Partition
from hatmatrix.prediction.residual_model.partitions import MIN_CELL_ROWS


class Subgroups(NamedTuple):
    """For each cell of a partition, a simple random sample: indices into the stratified sample."""

    partition: Partition
    rows: np.ndarray
    cells: np.ndarray


class SubgroupSample(NamedTuple):
    """The stratified sample. `is_uniform` marks the rows that are a sample of the whole."""

    features: Features
    residuals: np.ndarray
    inflation: np.ndarray
    clusters: np.ndarray | None
    is_uniform: np.ndarray
    subgroups: Sequence[Subgroups]


def add_corrections(
    model: AdditiveModel, sample: SubgroupSample, *, for_moments: bool, can_narrow: bool = True
) -> AdditiveModel:
    """Return `model` with a shift and new widths for each cell that its 90% interval misses.

    Partitions are corrected in order, each on the residuals that the earlier ones leave.
    """
    location, low, high = model.evaluate(sample.features)
    widths = np.array([low, low if for_moments else high])
    residuals = sample.residuals - location
    scores = _compute_scores(residuals * sample.inflation, widths)
    reference = np.sort(scores[sample.is_uniform])
    limits = _get_quantiles(reference, np.array([0.05, 0.95])) + np.array([-1e-9, 1e-9])
    expected = np.diff(reference.searchsorted([-np.inf, *limits, np.inf])) / len(reference)
    expected = np.maximum(expected, 0.01)
    log_widths = np.log(widths).mean(axis=0)
    log_widths -= log_widths[sample.is_uniform].mean()
    # A Bonferroni bound at 5% for chi-squared on 2 df.
    threshold = 2 * math.log(20 * max(sum(s.partition.size for s in sample.subgroups), 1))
    corrections = []
    for partition, rows, cells in sample.subgroups:
        cell_scores = scores[rows]
        sides = 3 * cells + (cell_scores >= limits[0]) + (cell_scores > limits[1])
        counts = np.bincount(sides, minlength=3 * partition.size).reshape(-1, 3)
        sizes = counts.sum(axis=1)
        fractions = counts / np.maximum(sizes, 1)[:, None]
        effective = (
            sizes
            if sample.clusters is None
            else _count_clusters(sample.clusters[rows], cells, sizes)
        )
        deviance = 2 * effective * scipy.special.xlogy(fractions, fractions / expected).sum(axis=1)
        is_miscovered = (deviance > threshold) & (np.abs(fractions - expected).sum(axis=1) > 0.06)
        # The scale of a small high-variance cell was shrunk, so its threshold is lower.
        excess = np.bincount(cells, log_widths[rows], len(sizes)) / np.maximum(sizes, 1)
        is_high_variance = (excess > 0.3) & (excess**2 * effective > threshold / 2) & (sizes < 300)
        is_factor = all(axis.edges is None for axis in partition.axes)
        is_miscovered |= is_high_variance & (fractions[:, 1] < 0.88) & (is_factor | (deviance > 4))
        is_miscovered &= effective >= MIN_CELL_ROWS
        if not is_miscovered.any():
            continue
        values = np.zeros((3, partition.size))
        by_cell, ends = rows[cells.argsort(kind="stable")], sizes.cumsum()
        for cell in np.flatnonzero(is_miscovered):
            members = by_cell[ends[cell] - sizes[cell] : ends[cell]]
            estimate = _estimate_moments if for_moments else _estimate_quantiles
            values[:, cell] = estimate(
                residuals[members], sample.inflation[members], widths[:, members], reference
            )
        if not can_narrow:
            values[1:] = np.maximum(values[1:], 0)
        all_values = values.take(partition.assign_cells(sample.features), axis=1)
        residuals -= all_values[0]
        widths *= np.exp(all_values[[1, 1 if for_moments else 2]])
        scores = _compute_scores(residuals * sample.inflation, widths)
        corrections.append((partition, values))
    constants = model.constants.copy()
    if corrections and not for_moments and can_narrow and np.mean(np.diff(reference) > 1e-9) > 0.5:
        # Corrections raise the overall coverage. Restore it, unless ties make it discontinuous.
        corrected = _get_quantiles(np.sort(scores[sample.is_uniform]), np.array([0.05, 0.95]))
        constants[1:] += np.log(np.clip(corrected / limits, 0.85, 1))
    return AdditiveModel(constants, model.effects, corrections)


def _compute_scores(deviations: np.ndarray, widths: np.ndarray) -> np.ndarray:
    return deviations / np.where(deviations < 0, *widths)


def _get_quantiles(ordered: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the bounds that a new value falls below with these probabilities."""
    ranks = probabilities * (len(ordered) + 1) - 1
    lower = np.clip(ranks.astype(int), 0, len(ordered) - 2)
    return ordered[lower] + (ranks - lower) * (ordered[lower + 1] - ordered[lower])


def _count_clusters(clusters: np.ndarray, cells: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return Kish's effective number of clusters in each cell."""
    pairs, counts = np.unique(clusters * len(sizes) + cells, return_counts=True)
    return sizes**2 / np.maximum(np.bincount(pairs % len(sizes), counts**2, len(sizes)), 1)


def _estimate_quantiles(
    residuals: np.ndarray, inflation: np.ndarray, widths: np.ndarray, reference: np.ndarray
) -> tuple[float, ...]:
    """Return a cell's shift, and the log factors that give its two tails the reference's."""
    count = len(residuals)
    is_shifted = abs(np.sign(residuals).mean() - np.sign(reference).mean()) > 2.5 / count**0.5
    shift = float(np.median(residuals)) if is_shifted else 0.0
    scores = np.sort(_compute_scores((residuals - shift) * inflation, widths))
    tails = np.maximum([0.05, 0.025, 0.1, 0.2], 1.5 / (count + 1))
    in_cell, overall = (
        _get_quantiles(part, np.array([tails, 1 - tails])) * [[-1], [1]]
        for part in (scores, reference)
    )
    ratios = np.divide(in_cell[:, 0], overall[:, 0], out=np.ones(2), where=overall[:, 0] > 0.05)
    # A small cell pools both tails and nearby quantiles, and gets a margin for sampling error.
    ratios += (in_cell.sum() / max(overall.sum(), 0.4) - ratios) / (1 + (count / 150) ** 2)
    ratios = np.maximum(ratios, 0.02) * (1 + 0.7 / count**0.5)
    # A bound must not land on tied residuals, and lose them all.
    floor = np.divide(
        1.2 * in_cell[:, 2], overall[:, 0], out=np.zeros(2), where=overall[:, 0] > 0.05
    )
    return shift, *np.log(np.maximum(ratios, floor * (count > 50)))


def _estimate_moments(
    residuals: np.ndarray, inflation: np.ndarray, widths: np.ndarray, reference: np.ndarray
) -> tuple[float, ...]:
    """Return a cell's shift, the log factor of its SD, and the variance of that logarithm."""
    shift = float(np.average(residuals, weights=1 / widths[0]))
    variance = np.var((residuals - shift) * inflation / widths[0], ddof=1)
    return shift, math.log(max(variance, 1e-4)) / 2, 0.5 / len(residuals)
