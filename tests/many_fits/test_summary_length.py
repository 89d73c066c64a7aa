import numpy as np
import pytest

import hatmatrix as hm


@pytest.mark.parametrize(("regressor_count", "expected"), [(12, "X[11]"), (13, "... and 2 more")])
def test_summary_never_replaces_one_row_with_a_count(regressor_count, expected):
    rng = np.random.default_rng(0)
    data = {"X": rng.normal(size=(60, regressor_count)), "y": rng.normal(size=60)}
    summary = str(hm.ols("y ~ X", data | {"g": np.arange(60) % 2}, by="g"))
    assert summary.split("\n\n")[1].splitlines()[-1].startswith(expected)
