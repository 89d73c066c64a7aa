"""The compiled checksum that detects in-place edits of large frames."""

import numpy as np
import pytest

import hatmatrix as hm
from hatmatrix.engine.kernels.checksum import compute_checksums, run_with_checksums
from hatmatrix.engine.kernels.gather import gather_columns


def test_checksums_of_chunks_add_up():
    values = np.random.default_rng(0).normal(size=1001)
    chunks = compute_checksums([values[:333]], 0) + compute_checksums([values[333:]], 333)
    assert chunks == compute_checksums([values], 0)


@pytest.mark.parametrize("step", [1, 2])
def test_gather_computes_the_same_checksums(step):
    read, unread, other = np.random.default_rng(2).normal(size=(3, 1001))
    read[5] = np.nan
    columns, out = [read, np.repeat(other, step)[::step]], np.empty((2, 1001))
    checksums = run_with_checksums(
        lambda: gather_columns(columns, np.ones(2), out), [read, unread], 77
    )
    assert checksums == compute_checksums([read, unread], 77).tolist()
    np.testing.assert_array_equal(out, np.array(columns) - 1)


def test_every_bit_flip_and_swap_changes_the_checksum():
    values = np.arange(40.0)
    variants = [values]
    for row in range(len(values)):
        for bit in range(64):
            variants.append(values.copy())
            variants[-1].view(np.uint64)[row] ^= np.uint64(1 << bit)
        for other in range(row):
            variants.append(values.copy())
            variants[-1][[row, other]] = values[[other, row]]
    assert len(set(compute_checksums(variants, 0).tolist())) == len(variants)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int32])
def test_edit_of_a_large_column_is_detected(dtype):
    generator = np.random.default_rng(1)
    x = generator.integers(0, 100, 200_000).astype(dtype)[::2]
    fit = hm.ols("y ~ x", {"x": x, "y": generator.normal(size=len(x))})
    fit.inference("HC1")
    x[-1] += 1
    with pytest.raises(hm.DataError, match="other values of"):
        fit.inference("HC0")
