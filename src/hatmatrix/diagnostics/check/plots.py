"""Plots of smoothed residuals."""

import numpy as np

from hatmatrix.diagnostics.check.binning import GROUP_COUNT
from hatmatrix.diagnostics.check.residuals import ResidualBlock
from hatmatrix.diagnostics.check.term_result import TermResult
from hatmatrix.display.formatting import format_p_value
from hatmatrix.display.panels import CurvePanel, HeatmapPanel, IntervalEstimate

_MAX_LEVELS = 12


def make_residual_panel(term: TermResult, sample: ResidualBlock) -> CurvePanel | HeatmapPanel:
    (smooth, half_width), binnings = term.band, term.alternative.binnings
    title = f"{term.label}: {format_p_value(term.p)}"
    if term.is_pair:
        rows, columns = (
            [b.format_group(k, as_mean=True) for k in range(b.groups[-1] + 1)] for b in binnings
        )
        values = np.where(term.bin_weights > 0, smooth, np.nan).reshape(GROUP_COUNT, GROUP_COUNT)
        labels = binnings[0].regressor.label, binnings[1].regressor.label
        # Values within sampling error stay pale.
        limit = max(np.abs(smooth).max(), 2 * half_width.max())
        values = values[: len(rows), : len(columns)]
        return HeatmapPanel(labels, (rows, columns), "smoothed residual", values, limit, title)

    (binning,), (index,) = binnings, term.alternative.indices
    bins = np.flatnonzero(term.bin_weights)
    points = np.array([sample.values[index], sample.residual * term.scale])
    grid, levels, note = binning.means[bins], [], ""
    if binning.is_factor:
        if len(bins) > _MAX_LEVELS:
            # Bins are in order of frequency.
            worst = bins[np.argsort(-np.abs(smooth[bins]), kind="stable")]
            bins = np.sort([*dict.fromkeys([*bins[: _MAX_LEVELS // 2], *worst])][:_MAX_LEVELS])
            note = (
                f"{_MAX_LEVELS} of {len(binning.regressor.levels):,} levels are shown: the most "
                "frequent, and the largest residuals."
            )
        points = points[:, :0]
        grid, levels = np.arange(len(bins)), [binning.format_bins(k) for k in bins[:, None]]
    elif len(sample.residual) > 2_000:
        # The last few rows of a long tail would take most of the width.
        is_inner = np.abs(binning.ranks[bins] - 0.5) < 0.4985
        bins, grid = (bins[is_inner], grid[is_inner]) if is_inner.sum() > 2 else (bins, grid)
    estimate = IntervalEstimate(*(smooth[bins] + k * half_width[bins] for k in (0, -1, 1)))
    panel = CurvePanel(term.label, "residual", grid, estimate, points, levels=levels, baseline=0.0)
    is_date = binning.regressor.is_date
    return panel._replace(is_date=is_date, title=title, is_flagged=term.is_fault, note=note)
