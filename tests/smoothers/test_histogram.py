"""Exact quantiles from the adaptive histogram that also selects spline knots."""

from unittest.mock import patch

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hatmatrix.engine.driver import fold_partitions
from hatmatrix.formula import statistics

VALUES = st.one_of(st.integers(-2, 2).map(float), st.floats(-1e100, 1e100))


@settings(max_examples=100)
@given(
    st.lists(st.tuples(VALUES, st.integers(1, 4)), min_size=2, max_size=30),
    st.booleans(),
    st.sampled_from([0, 3, 1_000]),
)
def test_streamed_quantiles_match_numpy(pairs, has_counts, max_sorted):
    values, counts = np.transpose(pairs)
    blocks = [
        statistics.CountedValues(values[rows], counts[rows] if has_counts else None)
        for rows in np.array_split(np.arange(len(values)), 2)
    ]
    column = statistics.ColumnStatistics(lambda make: fold_partitions([blocks.__iter__], make))
    probabilities = np.arange(9) / 8
    with patch.object(statistics, "_MAX_SORTED_VALUES", max_sorted):
        actual = column.compute_quantiles(probabilities)
    repeated = values.repeat(counts.astype(int)) if has_counts else values
    np.testing.assert_allclose(actual, np.quantile(repeated, probabilities), 1e-12, 1e-300)
