"""The leverage of the effects, d'(D'WD)⁻d.

That of the largest factor is exact from its levels' sums. The rest takes the inverse of the Schur
complement or, where that is too large, random projections (Kline, Saggio and Sølvsten, 2020).
"""

import threading
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
from scipy.linalg import lapack

from hatmatrix.engine.block import Block
from hatmatrix.engine.design_block import iter_batch_indices, symmetrize_lower
from hatmatrix.engine.hashing import mix_bits
from hatmatrix.engine.kernels import schur
from hatmatrix.linear.absorption.envelope import Envelope
from hatmatrix.linear.absorption.transform import Absorption, get_entries, multiply_table, pad_width

MAX_EXACT_EFFECTS = 5_000
"""The most effects, beside those of the largest factor, for which leverage is exact."""
_MAX_PROJECTIONS, _MIN_PROJECTIONS, _NEW_ROW_PROJECTIONS = 256, 16, 64
_MAX_TABLE_CELLS = 100_000_000
_PREPARATION_LOCK = threading.RLock()


def compute_inverse_root(
    gram: np.ndarray, norms: np.ndarray, min_pivot: float = 1e-10
) -> np.ndarray:
    """Return R, shape (size, rank), for which R R' is a generalized inverse of `gram`.

    `norms` holds the squared norms against which a pivot counts as zero.
    """
    scale = 1 / np.sqrt(np.where(norms > 0, norms, np.inf))
    scaled = gram * scale * scale[:, None]
    if scaled.diagonal().max(initial=0) <= min_pivot:
        return np.empty((len(gram), 0))
    factor, pivots, rank, _ = lapack.dpstrf(scaled.T, tol=min_pivot, overwrite_a=True)
    root = np.zeros((len(gram), rank))
    root[pivots[:rank] - 1] = np.triu(lapack.dtrtri(factor[:rank, :rank])[0])
    return root * scale[:, None]


class EffectLeverage:
    """`fit_effects` is the method of `AbsorbedOperator`."""

    def __init__(self, absorption: Absorption, fit_effects: Callable[..., np.ndarray]) -> None:
        self.absorption, self.system, self._fit_effects = absorption, absorption.system, fit_effects
        self.is_exact = self.system.size <= MAX_EXACT_EFFECTS
        count = _MAX_TABLE_CELLS // absorption.encoder.width // 4 * 4
        self.projection_count = min(max(count, _MIN_PROJECTIONS), _MAX_PROJECTIONS)

    @cached_property
    def root(self) -> np.ndarray:
        """R R' is a generalized inverse of the Schur complement, exactly or in expectation."""
        system = self.system
        if not self.is_exact:
            count = min(self.projection_count, _NEW_ROW_PROJECTIONS)
            rows = slice(system.eliminated_count, system.eliminated_count + system.size)
            return self._projections[rows, :count] / np.sqrt(count)
        lower = np.zeros((system.size, system.size))
        if system.size:
            lower[np.tri(system.size, dtype=bool)] = Envelope.make_dense(system).assemble()
        min_pivot = system.min_pivot_fractions.max(initial=1e-10)
        return compute_inverse_root(symmetrize_lower(lower), system.diagonal, min_pivot)

    @cached_property
    def root_table(self) -> np.ndarray:
        """D times this gives the other effects' columns, off the largest factor and whitened."""
        root = np.pad(self.root, ((0, 0), (0, pad_width(self.root.shape[1]) - self.root.shape[1])))
        table = np.zeros((len(self.absorption.table), root.shape[1]))
        self.system.back_substitute(table[: self.absorption.encoder.width], root)
        return table

    def compute_tables(self, for_training: bool) -> None:
        """Compute the tables once, however many threads of a pass ask for them."""
        with _PREPARATION_LOCK:
            if self.is_exact:
                _ = self._forms
            else:
                _ = self._projections if for_training else self.root_table

    def whiten_largest(
        self, index: np.ndarray, values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's orthogonalized terms of the largest factor, and their `scales`."""
        orthogonalizer = self.system.orthogonalizer
        if (count := len(orthogonalizer)) == 1:
            terms = values[:1] if len(values) else np.ones((1, index.shape[1]))
        else:
            terms = np.einsum("tui,ui->ti", orthogonalizer[:, :, index[0]], values[:count])
        return terms, self.system.scales.take(index[:count])

    def compute_variances(self, index: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return d'(D'WD)⁻d for rows of known levels."""
        system, (terms, scales) = self.system, self.whiten_largest(index, values)
        means, count = terms * scales, len(terms)
        total = (terms * means).sum(axis=0)
        if not system.size:
            return total
        if not self.is_exact:
            whitened = multiply_table(self.root_table, index, values, self.root.shape[1])
            return total + np.einsum("ij,ij->j", whitened, whitened)
        (inverse, forms), columns = self._forms, index[count:] - system.eliminated_count
        entries = values[count:] if len(values) else np.ones(columns.shape)
        total += np.einsum("tui,ti,ui->i", forms[:, :, index[0]], means, means)
        for column, entry in zip(columns, entries, strict=True):
            product = (inverse[column, columns] * entries).sum(axis=0)
            for row, mean in zip(index, means, strict=False):
                product -= 2 * mean * schur.compute_cross_forms(*system.cross, inverse, row, column)
            total += entry * product
        return total

    def compute_leverages(self, block: Block) -> np.ndarray:
        """Return the leverage of each training row; with counts, of one copy."""
        encoder = self.absorption.encoder
        self.compute_tables(for_training=True)
        if self.is_exact:
            variances = self.compute_variances(*get_entries(encoder, block))
            return variances if block.weights is None else variances * block.weights
        leverages, count = np.empty(block.size), self.projection_count
        for rows in iter_batch_indices(block.size, count):
            batch = block.take(rows)
            fitted = multiply_table(self._projections, *get_entries(encoder, batch), count)
            residuals = _draw_responses(count, batch) - fitted
            # Unlike the mean square, this ratio stays within [0, 1] and is exact at both ends.
            explained = np.einsum("ij,ij->j", fitted, fitted)
            leverages[rows] = explained / (explained + np.einsum("ij,ij->j", residuals, residuals))
        return leverages if block.counts is None else leverages / block.counts

    @cached_property
    def _forms(self) -> tuple[np.ndarray, np.ndarray]:
        inverse, forms = self.root @ self.root.T, np.empty(self.system.orthogonalizer.shape)
        schur.compute_level_forms(*self.system.cross, inverse, forms)
        return inverse, forms

    @cached_property
    def _projections(self) -> np.ndarray:
        return self._fit_effects(
            partial(_draw_responses, self.projection_count), self.projection_count
        )


def _draw_responses(count: int, block: Block) -> np.ndarray:
    """Return random signs over √weight, shape (count, rows), which depend on the row index only."""
    words = -(-count // 64)
    counters = (block.row_indices[:, None] * words + np.arange(1, words + 1)).astype(np.uint64)
    bits = mix_bits(counters * np.uint64(0x9E3779B97F4A7C15)).view(np.uint8)
    signs = 1.0 - 2.0 * np.ascontiguousarray(np.unpackbits(bits, axis=1, count=count).T)
    return signs if block.total_weights is None else signs / np.sqrt(block.total_weights)
