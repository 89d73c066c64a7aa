"""The test result for one alternative: its p-value, its gain, and where the fit is biased."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hatmatrix.diagnostics.check.alternatives import Alternative
from hatmatrix.diagnostics.check.binning import GROUP_COUNT
from hatmatrix.diagnostics.check.score_test import Scores
from hatmatrix.display.formatting import format_approximate, format_list, truncate_end

ALPHA = 0.05
MIN_GAIN = 0.01
"""A smaller fraction of the mean squared error does not justify a more complex model."""
_DEFAULT_PLOT_SIZE = 6


@dataclass(frozen=True, eq=False)
class TermResult:
    """`p` is adjusted for multiplicity. `scale` converts residuals to the response's units."""

    alternative: Alternative
    bin_weights: np.ndarray
    scores: Scores
    p: float
    gain: float
    basis_size: int
    scale: float

    @property
    def label(self) -> str:
        return self.alternative.label

    @property
    def is_pair(self) -> bool:
        return self.alternative.is_pair

    @property
    def is_significant(self) -> bool:
        return self.p < ALPHA

    @property
    def is_fault(self) -> bool:
        return self.is_significant and self.gain >= MIN_GAIN

    def get_sort_key(self) -> tuple[int, float, float]:
        """Sort the worst first. The fitted value reflects any fault, so it loses near ties."""
        if not self.is_significant:
            return 1, self.p, -round(self.gain, 9)
        return 0, -self.gain * (0.8 if self.alternative.is_fitted_value else 1), self.p

    @cached_property
    def band(self) -> tuple[np.ndarray, np.ndarray]:
        """The smoothed residual in each bin, and the half-width of a simultaneous 95% band."""
        sizes, size = self.scores.sizes, self.basis_size
        if not self.is_significant:
            size = min(sizes, key=lambda k: abs(k - _DEFAULT_PLOT_SIZE))
        basis = self.scores.basis[:, :size] * (self.bin_weights > 0)[:, None]
        draws = np.random.default_rng(0).standard_normal((size, 4_000))
        # The size may be selected from the data, so the band holds for all sizes at once.
        level, half_width = 1 - ALPHA / len(sizes), np.zeros(len(basis))
        for variance in self.scores.variances:
            eigenvalues, vectors = np.linalg.eigh(variance[:size, :size])
            factor = basis @ (vectors * np.sqrt(np.maximum(eigenvalues, 0))) @ vectors.T
            se = np.linalg.norm(factor, axis=1)
            maxima = np.abs(factor @ draws / np.where(se > 0, se, 1)[:, None]).max(axis=0)
            half_width = np.maximum(half_width, se * np.quantile(maxima, level))
        return self.scale * basis @ self.scores.score[:size], self.scale * half_width

    def describe_pattern(self) -> str:
        names = format_list([binning.regressor.label for binning in self.alternative.binnings])
        if self.alternative.is_curve:
            return f"a curve in {'the ' * self.alternative.is_fitted_value}{names}"
        return f"an interaction of {names}" if self.is_pair else f"differences by {names}"

    def describe_location(self, format_bias: Callable[[float], str] | None = None) -> str:
        """Describe the largest bias, as in 'too low by about 2 where x is 5 to 9'."""
        (smooth, half_width), weights = self.band, self.bin_weights
        binnings, is_curve = self.alternative.binnings, self.alternative.is_curve
        is_nonzero = np.abs(smooth) > half_width
        if is_curve:
            signs = np.sign(smooth) * (is_nonzero if is_nonzero.any() else 1)
            runs = np.split(np.arange(len(signs)), np.flatnonzero(np.diff(signs)) + 1)
            runs = [run for run in runs if signs[run[0]]] or runs
        else:
            runs = list(np.flatnonzero(is_nonzero if is_nonzero.any() else weights)[:, None])
        run = max(runs, key=lambda run: weights[run] @ smooth[run] ** 2 / weights[run].sum() ** 0.5)
        if is_curve and weights[run].sum() < 0.05 * weights.sum():
            # The significant bins are only the peak, so extend them to the sign changes.
            run_indices = np.cumsum(np.diff(np.sign(smooth), prepend=0) != 0)
            run = np.flatnonzero(run_indices == run_indices[run[0]])
        groups = divmod(int(run[0]), GROUP_COUNT)
        location = " and ".join(
            f"{truncate_end(binning.regressor.label)} is "
            + (binning.format_group(group) if self.is_pair else binning.format_bins(run))
            for binning, group in zip(binnings, groups, strict=False)
        )
        bias = weights[run] @ smooth[run] / weights[run].sum()
        if format_bias is not None:
            return f"{format_bias(bias)} where {location}"
        direction = "low" if bias > 0 else "high"
        return f"too {direction} by about {format_approximate(abs(bias))} where {location}"
