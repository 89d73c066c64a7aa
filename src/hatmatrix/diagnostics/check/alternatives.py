"""The alternatives to a correct mean: a function of one regressor, or of a pair."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hatmatrix.diagnostics.check.binning import BIN_COUNT, GROUP_COUNT, Binning
from hatmatrix.diagnostics.check.residuals import ResidualBlock

_MAX_SINGLES, _MAX_PAIRS, _MAX_PAIRED_REGRESSORS = 40, 12, 100
_NESTED_BASIS_SIZES = (3, 6, 11, 25)  # each includes the constant
_GAUSSIAN_CENTRES = np.concatenate([np.linspace(0, 1, 26), np.linspace(0, 1, 11)])
_GAUSSIAN_WIDTHS = np.repeat([0.04, 0.1], [26, 11])
_PAIRS_ALPHA_FRACTION = 0.3


class Alternative(NamedTuple):
    """One or two binned regressors, at `indices` in `ResidualBlock.values`."""

    binnings: tuple[Binning, ...]
    indices: tuple[int, ...]
    bonferroni_factor: float

    @property
    def label(self) -> str:
        return ":".join(binning.regressor.label for binning in self.binnings)

    @property
    def is_fitted_value(self) -> bool:
        return self.binnings[0].regressor.node is None

    @property
    def is_pair(self) -> bool:
        return len(self.binnings) == 2

    @property
    def is_curve(self) -> bool:
        return not self.is_pair and not self.binnings[0].is_factor

    def make_basis(self, max_size: int) -> tuple[np.ndarray, list[int]]:
        """Return up to `max_size` functions of the bin, smoothest first, and the sizes to test."""
        if not self.is_curve:
            contrasts = (binning.contrasts for binning in self.binnings)
            basis = np.kron(*contrasts) if self.is_pair else np.eye(BIN_COUNT)
            return basis[:, :max_size], [min(max_size, basis.shape[1])]
        ranks = self.binnings[0].ranks
        size = min(max_size, len(ranks), _NESTED_BASIS_SIZES[-1])
        # Cosines, unlike polynomials of high degree, give no row in a tail high leverage.
        basis = np.zeros((BIN_COUNT, size))
        basis[: len(ranks)] = np.cos(np.pi * np.outer(ranks, np.arange(size)))
        basis[: len(ranks), :3] = (ranks[:, None] - 0.5) ** np.arange(min(size, 3))
        return basis, [*(k for k in _NESTED_BASIS_SIZES if 1.5 * k <= size), size]

    def make_shapes(self, size: int) -> list[np.ndarray]:
        """Return sinusoids and Gaussians that a basis of `size` resolves: shape (BIN_COUNT, k)."""
        if not self.is_curve or size < _NESTED_BASIS_SIZES[2]:
            return []
        ranks = np.resize(self.binnings[0].ranks, BIN_COUNT)[:, None]
        phases = np.pi * ranks * np.arange(3, size - 2)
        gaussians = np.exp(-0.5 * ((ranks - _GAUSSIAN_CENTRES) / _GAUSSIAN_WIDTHS) ** 2)
        return [np.hstack([np.cos(phases), np.sin(phases)]), gaussians]


def assign_alternative_bins(alternatives: Sequence[Alternative], rows: ResidualBlock) -> np.ndarray:
    """Return each row's bin under each alternative: shape (alternatives, rows)."""
    binnings = {k: b for a in alternatives for k, b in zip(a.indices, a.binnings, strict=True)}
    bins = {k: binning.assign_bins(rows.values[k]) for k, binning in binnings.items()}
    paired = {k for a in alternatives if a.is_pair for k in a.indices}
    groups = {k: binnings[k].groups.take(bins[k]) for k in paired}
    result = np.empty((len(alternatives), len(rows.residual)), np.uint8)
    for out, (_, (first, *second), _) in zip(result, alternatives, strict=True):
        out[:] = groups[first] * GROUP_COUNT + groups[second[0]] if second else bins[first]
    return result


def select_alternatives(binnings: Sequence[Binning], sample: ResidualBlock) -> list[Alternative]:
    """Screen regressors and pairs on a sample. Bonferroni factors count all that were screened."""
    varying = [k for k, binning in enumerate(binnings) if len(binning.sizes) > 1]
    groups = {k: binnings[k].groups[binnings[k].assign_bins(sample.values[k])] for k in varying}
    scores = sample.weights * sample.residual
    # Each alternative keeps sums of every column of the design.
    capacity = max(60_000 // sample.matrix.width, 6)

    def compute_statistic(k: int) -> float:
        sums, squares = np.bincount(groups[k], scores), np.bincount(groups[k], scores * scores)
        return (sums**2 / (squares + 1e-300)).sum() if binnings[k].regressor.node else np.inf

    max_singles = min(_MAX_SINGLES, capacity)
    if len(ranked := varying) > max_singles:
        ranked = sorted(varying, key=compute_statistic, reverse=True)
    paired = sorted(k for k in ranked[: _MAX_PAIRED_REGRESSORS + 1] if binnings[k].regressor.node)
    pairs = _rank_pairs({k: binnings[k].contrasts.T[:, groups[k]] for k in paired}, scores)
    factor = len(varying) / (1 - _PAIRS_ALPHA_FRACTION * bool(pairs))
    return [Alternative((binnings[k],), (k,), factor) for k in sorted(ranked[:max_singles])] + [
        Alternative((binnings[j], binnings[k]), (j, k), len(pairs) / _PAIRS_ALPHA_FRACTION)
        for j, k in pairs[: min(_MAX_PAIRS, capacity // 2)]
    ]


def _rank_pairs(contrasts: dict[int, np.ndarray], scores: np.ndarray) -> list[tuple[int, int]]:
    """Order the pairs by an approximate score test, with no projection off the design."""
    if len(contrasts) < 2:
        return []
    indices, widths = list(contrasts), np.array([len(rows) for rows in contrasts.values()])
    columns = np.concatenate(list(contrasts.values()))
    products = (columns * scores) @ columns.T
    columns *= columns
    statistics = products**2 / ((columns * scores**2) @ columns.T + 1e-300)
    starts = np.cumsum(widths) - widths
    totals = np.add.reduceat(np.add.reduceat(statistics, starts), starts, 1)
    j, k = np.triu_indices(len(indices), 1)
    keys = (np.sqrt(np.outer(widths, widths)) - np.sqrt(totals))[j, k].round(9)
    return [(indices[j[i]], indices[k[i]]) for i in np.argsort(keys, kind="stable")]
